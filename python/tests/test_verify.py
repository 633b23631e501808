"""flash_ref.verify passes a right function, and names the cause of each planted fault."""

import itertools

import pytest
import torch
import torch.nn.functional as functional
from conftest import needs_gpu

from flash_ref import verify

SMALL = {"heads": 2, "seq": 96}


def tiled(fault=""):
    """Attention by tiles of 32 keys, in fp32, with one fault or none."""

    def attention(q, k, v, causal, scale):
        dtype, seq = q.dtype, q.shape[2]
        if fault == "changes q":
            q.detach().add_(1)
        if fault == "first batch only":
            k = k[:1]
        if fault == "own scale":
            scale = q.shape[3] ** -0.5
        if fault == "no gradient for k":
            k = k.detach()
        q, k, v = q.float(), k.float(), v.float()
        if fault == "unguarded tail":
            k, v = (functional.pad(x, (0, 0, 0, -seq % 32)) for x in (k, v))
        rows = torch.arange(seq, device=q.device)[:, None]
        m = torch.full_like(q[..., :1], 0 if fault == "maximum starts at 0" else -torch.inf)
        total, o = 0, 0
        for first in range(0, seq, 32):
            s = scale * q @ k[:, :, first : first + 32].mT
            if causal:
                keys = first + torch.arange(s.shape[3], device=q.device)
                s = s.masked_fill(keys > rows + (fault == "sees one key ahead"), -torch.inf)
            new_m = torch.maximum(m, s.detach().amax(3, keepdim=True))
            p, rescale, m = (s - new_m).exp(), (m - new_m).exp(), new_m
            total = rescale * total + p.sum(3, keepdim=True)
            o = (1 if fault == "no rescale" else rescale) * o + p @ v[:, :, first : first + 32]
        lse = m + (total.log2() if fault == "base 2" else total.log())
        return (o / total).to(dtype), lse[..., 0]

    return attention


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_right_function_passes_and_is_timed(device, dtype):
    result = verify(tiled(), dtype=dtype, device=device, **SMALL)
    assert result, result.fault
    assert result.ms.keys() == result.our_ms.keys() == {"forward", "backward"}
    assert min(*result.ms.values(), *result.our_ms.values()) > 0


@pytest.mark.parametrize(
    ("fault", "trial", "cause"),
    [
        ("no rescale", "a maximum that rises", "rescale is missing"),
        ("unguarded tail", "a partial tile", "not guarded"),
        ("sees one key ahead", "causal", "causal mask"),
        ("maximum starts at 0", "very negative scores", "start at -inf"),
        ("first batch only", "several heads", "offset"),
        ("own scale", "another scale", "scale"),
        ("base 2", "equal scores", "only LSE"),
        ("changes q", "equal scores", "Inputs must be left"),
        ("no gradient for k", "the first key scores highest", "dK"),
    ],
)
def test_each_fault_gets_its_cause(device, fault, trial, cause):
    result = verify(tiled(fault), device=device, **SMALL)
    assert not result
    assert result.trial == trial
    assert cause in result.cause


def pytorch(q, k, v, causal, scale):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale)


@pytest.mark.parametrize("fault", ["cached", "never cleared"])
@pytest.mark.parametrize(("seq", "trial"), [(128, "a second call"), (96, "the timed size")])
def test_what_is_kept_from_an_earlier_call_is_caught(device, fault, seq, trial):
    kept = {}

    def attention(q, *rest):
        o = pytorch(q, *rest)
        if q.shape[2] != seq:
            return o
        buffer = kept.setdefault(q.data_ptr(), torch.zeros_like(o))
        return buffer if fault == "cached" and buffer.any() else buffer.add_(o)

    result = verify(attention, device=device, backward=False, **SMALL)
    assert (result.trial, result.ms) == (trial, {})
    assert "kept from" in result.cause


@pytest.mark.parametrize("name", ["O", "dK"])
def test_one_wrong_row_in_one_timed_call_is_caught(device, name):
    calls = itertools.count()

    def spoil(x):
        wrong = x.shape[2] == SMALL["seq"] and next(calls) == 2
        return x.index_add(2, x.new_tensor([50]).long(), 0.2 * x[:, :, 50:51]) if wrong else x

    def attention(q, k, *rest):
        if name == "O":
            return spoil(pytorch(q, k, *rest))
        k = k.clone()
        k.register_hook(spoil)
        return pytorch(q, k, *rest)

    result = verify(attention, device=device, backward=name != "O", **SMALL)
    assert (result.trial, result.fault.split()[0]) == ("the timed size", name)


@needs_gpu
def test_work_on_a_side_stream_is_waited_for_and_timed():
    side, clocks = torch.cuda.Stream(), 10_000_000  # over 3 ms on any card

    def attention(*arguments):
        with torch.cuda.stream(side):
            torch.cuda._sleep(clocks)
            return pytorch(*arguments)

    result = verify(attention, backward=False, **SMALL)
    assert result, result.fault
    assert result.ms["forward"] > 3


def test_a_function_with_no_backward_is_judged_forward(capsys):
    result = verify(lambda *args: tiled()(*args)[0].detach(), **SMALL)
    assert result.ms.keys() == {"forward"}
    assert "Only the forward" in capsys.readouterr().out
    assert verify(tiled("no gradient for k"), backward=False, **SMALL)


def test_misuse_gets_a_clear_message():
    assert "ZeroDivisionError" in verify(lambda *_: 1 / 0).fault
    assert "returned NoneType" in verify(lambda *_: None).fault
    assert "returned [1, 128, 1, 64]" in verify(lambda q, *_: q.transpose(1, 2)).fault
    assert "not LSE" in verify(lambda q, *_: (q, q)).fault
    with pytest.raises(TypeError, match="function"):
        verify(3)
    with pytest.raises(TypeError, match="float64"):
        verify(tiled(), dtype=torch.float64)
    with pytest.raises(ValueError, match="at least 1"):
        verify(tiled(), seq=0)


@needs_gpu
def test_the_triton_example():
    example = pytest.importorskip("triton_attention")
    assert verify(example.attention, dtype=torch.float16)
