"""The check, called from Python: it passes PyTorch's own results, and reads every kind of mask."""

import pytest
import torch

from flash_ref._check import check_attention, check_softmax

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
ROWS, KEYS = torch.arange(40)[:, None], torch.arange(40)
CUTS = torch.tensor([0, 15, 40])
SCATTERED = (3 * ROWS + KEYS) % 7 == 0


def inputs(dtype, seq=40):
    torch.manual_seed(0)
    return [torch.randn(1, seq, heads, 32).to(dtype).transpose(1, 2) for heads in (4, 2, 2, 4)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("causal", [False, True])
def test_pytorchs_fused_cpu_kernel_passes(dtype, causal):
    *qkv, d_o = inputs(dtype, 150)
    qkv = [x.requires_grad_() for x in qkv]
    o, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*qkv, is_causal=causal)
    dq, dk, dv = torch.autograd.grad(o, qkv, d_o)
    results = {"O": o, "LSE": lse, "dQ": dq, "dK": dk, "dV": dv}
    verdict = check_attention(results, *qkv, d_o, causal=causal)
    assert verdict["failure"] == ""
    assert list(verdict["outputs"]) == list(results)
    assert (verdict["rows"], verdict["keys"]) == ([600, 600], [300, 300])

    dk[0, 1, 77] *= 1.1
    wrong = check_attention({"dK": dk.float()}, *qkv, d_o, causal=causal)["outputs"]["dK"]
    assert wrong["where"] == "batch 0, head 1, key 77"
    assert wrong["error"] > wrong["limit"]


@pytest.mark.parametrize(
    ("mask", "hidden"),
    [
        ({"hidden": SCATTERED}, SCATTERED),
        ({"bias": torch.where(SCATTERED, -torch.inf, 0)}, SCATTERED),
        ({"causal": True, "ranges": KEYS[:, None] + 5}, (ROWS < KEYS) | (ROWS >= KEYS + 5)),
        ({"cu_seqlens_q": CUTS, "cu_seqlens_k": CUTS}, (ROWS < 15) != (KEYS < 15)),
    ],
)
def test_masks_and_a_gradient_at_lse(mask, hidden):
    q, k, v, d_o = inputs(torch.float32)
    exact = q.double().requires_grad_()
    keys, values = (x.double().repeat_interleave(2, 1) for x in (k, v))
    scores = (exact @ keys.mT * 32**-0.5).masked_fill(hidden, -torch.inf)
    o, d_lse = scores.softmax(-1) @ values, torch.randn(1, 4, 40)
    (dq,) = torch.autograd.grad((o, scores.logsumexp(-1)), exact, (d_o.double(), d_lse.double()))
    assert check_attention({"O": o, "dQ": dq}, q, k, v, d_o, d_lse=d_lse, **mask)["failure"] == ""
    assert check_attention({"O": o, "dQ": dq}, q, k, v, d_o, **mask)["failure"].startswith(
        "dQ is wrong"
    )
    assert check_attention({"O": o}, q, k, v)["failure"].startswith("O is wrong")


@pytest.mark.parametrize("dtype", DTYPES)
def test_pytorchs_softmax_passes(dtype):
    x, _, _, dy = inputs(dtype)
    hidden = SCATTERED[:, :32]
    y = x.requires_grad_().masked_fill(hidden, -torch.inf).softmax(-1)
    results = {"y": y, "dx": torch.autograd.grad(y, x, dy)[0]}
    assert check_softmax(results, x, dy, hidden=hidden)["failure"] == ""
    assert check_softmax(results, x, dy)["failure"].startswith("y is wrong")


def test_results_that_cannot_be_judged_are_refused():
    q, k, v, _ = inputs(torch.float32)
    for results, message in [
        ({}, "no result"),
        ({"out": q}, "the results are O, LSE"),
        ({"O": k}, "has shape"),
        ({"dQ": q}, "without the output's gradient"),
    ]:
        with pytest.raises(ValueError, match=message):
            check_attention(results, q, k, v)
