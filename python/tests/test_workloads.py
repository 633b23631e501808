"""The five workloads, each by its own accuracy rule, with PyTorch as the judge.

A GPU runs real shapes, and a CPU their smaller twins.
"""

import itertools
from functools import partial

import pytest
import torch
import written_out
from conftest import assert_passes, with_gradients
from torch.testing import assert_close

from flash_ref import PATTERNS, attention, masked_softmax, pattern, scaled_dot_product_attention


def bias_of(ranges, causal, seq, seq_k):
    columns = written_out.four_columns(ranges, causal, seq, seq_k)
    return lambda rows: written_out.hiding(written_out.is_hidden(columns, rows))


def test_long_causal_backward_in_bhds(device):
    seq = 4096 if device == "cuda" else 300
    torch.manual_seed(0)
    inputs = [(2 * torch.rand(1, 4, 128, seq, device=device) - 1).mT for _ in range(4)]
    results = with_gradients(partial(scaled_dot_product_attention, is_causal=True), *inputs)
    bias = bias_of(None, True, seq, seq)
    exact = written_out.expected(inputs, torch.float64, 128**-0.5, bias)
    assert_close(results, exact, atol=1e-2, rtol=0, check_dtype=False)
    assert_passes(results, inputs, causal=True)


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("dim", [64, 80, 128, 256])
def test_flashmask(device, randn, name, dim):
    seq, seq_k = (1000, 1000) if device == "cuda" else (127, 128)
    inputs = [
        randn(2, n, heads, dim, dtype=torch.bfloat16)
        for n, heads in [(seq, 4), (seq_k, 1), (seq_k, 1), (seq, 4)]
    ]
    ranges, causal = pattern(name, seq, seq_k, device=device)
    results = with_gradients(partial(attention, ranges=ranges, causal=causal), *inputs)

    inputs, bias = [x.transpose(1, 2) for x in inputs], bias_of(ranges, causal, seq, seq_k)
    plain = written_out.expected(inputs, torch.bfloat16, dim**-0.5, bias)
    exact = written_out.expected(inputs, torch.float64, dim**-0.5, bias)
    for ours, theirs, x in zip(results, plain, exact, strict=True):
        rounded = x.bfloat16()
        floor = 2 * (rounded + 0.3 - 0.3 - rounded).abs().max()
        assert (ours.transpose(1, 2) - x).abs().max() <= 2 * (theirs - x).abs().max() + floor


def test_patterns_leave_their_share_visible():
    seq = 8192
    rows = torch.arange(4, seq, 8)
    percents = [100, 50, 12, 18, 37, 40, 12, 43, 22, 51, 48, 100 * 19 / 48]  # the last on average
    for name, percent in zip(PATTERNS, percents, strict=True):
        columns = written_out.four_columns(*pattern(name, seq, seq), seq, seq)
        visible = 1 - written_out.is_hidden(columns, rows).float().mean().item()
        assert 100 * visible == pytest.approx(percent, abs=0.6), name


@pytest.mark.parametrize("mask", ["none", "padding", "dense"])
@pytest.mark.parametrize("causal", [False, True])
def test_inference_on_packed_qkv_agrees_with_the_unfused_route(device, randn, causal, mask):
    for seq, dim in itertools.product([16, 128], [64, 128]):
        q, k, v = (0.5 * randn(1, seq, 3, 12, dim, dtype=torch.half)).unbind(2)
        hidden = randn(*((1, 12, seq, seq) if mask == "dense" else (1, 1, 1, seq))) > 0
        hidden[..., 0] = False
        hidden &= mask != "none"
        bias = None if mask == "none" else hidden.half() * -65504
        o = attention(q, k, v, causal=causal, scale=0.3, bias=bias).transpose(1, 2)

        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        unfused = masked_softmax(q @ k.mT, hidden, 0.3, causal) @ v
        total = written_out.hiding(hidden) + bias_of(None, causal, seq, seq)(
            torch.arange(seq).to(device)
        )
        exact = written_out.by_hand(q.double(), k.double(), v.double(), 0.3, total)
        plain = written_out.by_hand(q, k, v, 0.3, total)
        limit = 2 * (plain - exact).abs().max() + 2**-10 * exact.abs().max()  # and two roundings
        assert all((result - exact).abs().max() <= limit for result in (o, unfused))


def softmax_in_float32(x, hidden, scale):
    scores = (x.float() * scale).masked_fill(hidden, -1e4)
    return (scores.softmax(-1) * ~hidden).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(4, 12, 24, 24), (32, 12, 4, 214)])
@pytest.mark.parametrize("mask", ["none", "random", "causal"])
def test_softmax(device, randn, dtype, shape, mask):
    batch, _, seq, seq_k = shape
    hidden = (randn(batch, 1, seq, seq_k) > 0) & (mask == "random")
    hidden[0, 0, 1] = mask == "random"
    given = hidden if mask == "random" else None
    if mask == "causal":
        hidden = torch.ones(seq, seq_k, dtype=torch.bool, device=device).triu(1 + seq_k - seq)
    x, dy = randn(*shape, dtype=dtype), randn(*shape, dtype=dtype)
    for scale in 1, 2:
        fused = partial(masked_softmax, hidden=given, scale=scale, causal=mask == "causal")
        y, dx = with_gradients(fused, x, dy)
        assert_close(y, softmax_in_float32(x, hidden, scale))
        # The backward is defined on the rounded y.
        exact = scale * torch._softmax_backward_data(dy.double(), y.double(), -1, torch.float64)
        assert_close(dx, exact.to(dtype))


@pytest.mark.parametrize("seq_k", [1, 2, 3, 5, 13, 128, 1234, 3123, 4128, 7234, 8192])
def test_softmax_row_lengths(device, randn, seq_k):
    for seq in (1, 2, 1234) if device == "cuda" else (1, 2):
        x, dy = (2 * randn(2, 16, seq, seq_k, dtype=torch.half) for _ in range(2))
        hidden = randn(2, 1, seq, seq_k) > 0
        y, dx = with_gradients(partial(masked_softmax, hidden=hidden, scale=2), x, dy)
        theirs = with_gradients(partial(softmax_in_float32, hidden=hidden, scale=2), x, dy)
        assert_close(y, theirs[0], atol=1e-3, rtol=1e-3)
        assert_close(dx, theirs[1], atol=0.15, rtol=5e-3)


@pytest.mark.parametrize("causal", [False, True])
def test_teaching_benchmark_at_scale_one(device, randn, causal):
    seq = 8192 if device == "cuda" else 300
    inputs = [randn(8, seq, 64) for _ in range(4)]
    ours = partial(scaled_dot_product_attention, is_causal=causal, scale=1)
    results = [x[None] for x in with_gradients(ours, *inputs)]
    assert_passes(results, [x[None] for x in inputs], scale=1, causal=causal)


@pytest.mark.parametrize("fault", [1.05, torch.nan])
def test_the_judge_can_fail(randn, fault):
    inputs = [randn(1, 2, 64, 32, dtype=torch.half) for _ in range(4)]
    results = with_gradients(scaled_dot_product_attention, *inputs)
    assert_passes(results, inputs)
    results[2] *= fault
    with pytest.raises(AssertionError, match="dK"):
        assert_passes(results, inputs)
