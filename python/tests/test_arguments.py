"""What each argument means, beside PyTorch's own attention, and what is refused."""

import itertools
from functools import partial

import pytest
import torch
import written_out
from conftest import assert_passes, with_gradients
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention
from torch.testing import assert_close

from flash_ref import (
    attention,
    attention_backward,
    masked_softmax,
    merge,
    scaled_dot_product_attention,
)


def assert_drop_in(q, k, v, **arguments):
    with sdpa_kernel(SDPBackend.MATH):
        d_o = torch.randn_like(pytorch_attention(q, k, v, **arguments))
        theirs = with_gradients(partial(pytorch_attention, **arguments), q, k, v, d_o)
    ours = with_gradients(partial(scaled_dot_product_attention, **arguments), q, k, v, d_o)
    assert_close(ours, theirs, atol=3e-5, rtol=3e-5)


@pytest.mark.parametrize(("seq", "seq_k"), [(70, 70), (5, 131), (131, 5), (1, 9)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_causal_is_aligned_top_left(randn, seq, seq_k, is_causal):
    q, k, v = randn(2, 6, seq, 24), randn(2, 2, seq_k, 24), randn(2, 2, seq_k, 24)
    assert_drop_in(q, k, v, is_causal=is_causal, enable_gqa=True, scale=-0.2)


@pytest.mark.parametrize("shape", [(9, 70), (2, 1, 1, 70), (3, 9, 70), (2, 3, 9, 70), (2, 1, 9, 1)])
def test_masks_broadcast_and_true_means_visible(randn, shape):
    q, k, v = randn(2, 3, 9, 16), randn(2, 3, 70, 16), randn(2, 3, 70, 16)
    bias = randn(*shape)
    for mask in bias, bias > 0, bias.masked_fill(bias > 0, -torch.inf):
        assert_drop_in(q, k, v, attn_mask=mask)
        assert_drop_in(q, k, v, attn_mask=mask.expand(2, 3, 9, 70))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half, torch.float32])
def test_padding_hidden_by_the_lowest_finite_number(device, randn, dtype):
    """As Transformers makes it. The padding's own rows see nothing, and must do no harm."""
    q, k, v, d_o = inputs = [randn(1, 2, 200, 64, dtype=dtype) for _ in range(4)]
    hidden = torch.ones(200, 200, dtype=torch.bool, device=device).triu(1)
    hidden[:, :150], d_o[:, :, :150] = True, 0
    bias = hidden.to(dtype) * torch.finfo(dtype).min
    results = with_gradients(partial(scaled_dot_product_attention, attn_mask=bias), q, k, v, d_o)
    assert results[0].isfinite().all()
    results[0][:, :, :150] = 0
    assert_passes(results, inputs, hidden=hidden)


@pytest.mark.parametrize(
    ("q_axes", "kv_axes"),
    [
        ((), ()),
        ((3,), (3,)),
        ((2, 3, 2), (2, 3, 2)),
        ((2, 3), (1, 3)),
        ((2, 3), (2, 1)),
        ((1, 3), (2, 3)),
        ((2, 3), ()),
        ((2, 1), (2, 3)),
    ],
)
def test_any_batch_axes(randn, q_axes, kv_axes):
    q, k, v = randn(*q_axes, 9, 16), randn(*kv_axes, 11, 16), randn(*kv_axes, 11, 16)
    assert_drop_in(q, k, v)
    assert_drop_in(q, k, v, attn_mask=randn(9, 11))


@pytest.mark.parametrize(("batch", "seq", "seq_k"), [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_empty_tensors(randn, batch, seq, seq_k):
    assert_drop_in(randn(batch, 2, seq, 8), randn(batch, 2, seq_k, 8), randn(batch, 2, seq_k, 8))
    assert masked_softmax(randn(batch, 2, seq, seq_k)).shape == (batch, 2, seq, seq_k)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_strided_misaligned_and_broadcast_tensors(randn, dtype):
    q = randn(2, 3, 64, 90, dtype=dtype).mT
    k = randn(2 * 3 * 90 * 64 + 1, dtype=dtype)[1:].view(2, 3, 90, 64)
    v = randn(1, 3, 90, 64, dtype=dtype).expand(2, -1, -1, -1)
    inputs = q, k, v, q.new_ones(()).expand(q.shape)
    assert_passes(with_gradients(scaled_dot_product_attention, *inputs), inputs)


def test_ranges_for_each_batch_and_kv_head(device, randn):
    inputs = [randn(2, heads, n, 16) for heads, n in [(4, 50), (2, 70), (2, 70), (4, 50)]]
    for causal, count in (True, 1), (True, 2), (False, 2), (False, 4):
        ranges = torch.randint(60, (2, 2, 70, count), device=device)
        ranges[0, 0, :9] = 2**32  # would be 0 as an int32
        columns = written_out.four_columns(ranges.repeat_interleave(2, 1), causal, 50, 70)
        bias = written_out.hiding(written_out.is_hidden(columns, torch.arange(50, device=device)))
        ours = partial(attention, ranges=ranges, causal=causal)
        results = with_gradients(ours, *(x.transpose(1, 2) for x in inputs))
        theirs = with_gradients(partial(written_out.by_hand, scale=1 / 4, bias=bias), *inputs)
        assert_close([x.transpose(1, 2) for x in results], theirs, atol=3e-5, rtol=3e-5)


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences_are_separate_problems(device, randn, causal):
    starts_q, starts_k = [0, 3, 3, 80, 90], [0, 5, 9, 70, 70]
    q, k, v = randn(90, 4, 16), randn(70, 2, 16), randn(70, 2, 16)
    cu_q, cu_k = (torch.tensor(starts, device=device) for starts in (starts_q, starts_k))
    packed = partial(attention, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, causal=causal)

    def one_by_one(q, k, v):
        spans = zip(itertools.pairwise(starts_q), itertools.pairwise(starts_k), strict=True)
        parts = [
            attention(q[None, a:b], k[None, c:d], v[None, c:d], causal=causal)[0]
            for (a, b), (c, d) in spans
        ]
        return torch.cat(parts)

    d_o = randn(*q.shape)
    assert_close(with_gradients(packed, q, k, v, d_o), with_gradients(one_by_one, q, k, v, d_o))
    assert packed(q, k, v, return_lse=True)[1].shape == (4, 90)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("shape", [(1, 1, 8, 1), (1, 1, 1, 2), (2, 1, 1, 1)])
def test_expanded_ranges_mean_what_their_copy_means(device, randn, dtype, shape):
    x = randn(2, 8, 2, 16)
    ranges = torch.randint(2, 7, shape, dtype=dtype, device=device).expand(2, 2, 8, 2)
    for causal in False, True:
        both = [attention(x, x, x, ranges=r, causal=causal) for r in (ranges, ranges.contiguous())]
        assert_close(*both, atol=0, rtol=0)


def test_expanded_and_strided_sequence_starts(device, randn):
    x, starts = randn(6, 2, 8), torch.tensor([0, 9, 2, 9, 6], dtype=torch.int32, device=device)[::2]
    both = [attention(x, x, x, cu_seqlens_q=c, cu_seqlens_k=c) for c in (starts, starts.long())]
    assert_close(*both, atol=0, rtol=0)
    none = starts[:1].expand(3)
    assert not attention(x, x, x, cu_seqlens_q=none, cu_seqlens_k=none).any()


def test_merging_parts_gives_the_whole_and_its_gradients(randn):
    """Some rows see no key in one part, and row 3 sees none in any."""
    bias = randn(30, 50).masked_fill(randn(30, 50) > 0, -torch.inf)
    bias[3], bias[4:9, :20] = -torch.inf, -torch.inf

    def as_one(o, lse):
        return o + lse.nan_to_num(neginf=7).mT[..., None]

    def merged(q, k, v):
        parts = [
            attention(q, k[:, keys], v[:, keys], bias=bias[:, keys], return_lse=True)
            for keys in (slice(20), slice(20, 21), slice(21, None), slice(0))
        ]
        return as_one(*merge(*zip(*parts, strict=True)))

    def whole(q, k, v):
        return as_one(*attention(q, k, v, bias=bias, return_lse=True))

    inputs = randn(2, 30, 4, 16), randn(2, 50, 2, 16), randn(2, 50, 2, 16), randn(2, 30, 4, 16)
    results = with_gradients(merged, *inputs)
    assert_close(results, with_gradients(whole, *inputs), atol=3e-5, rtol=3e-5)
    assert (results[0][:, 3] == 7).all()


@pytest.mark.parametrize("bias", [-1e9, torch.finfo(torch.float32).min, 1e9])
@pytest.mark.parametrize("parts", [1, 2])
def test_a_huge_bias_on_every_key_whole_or_merged(device, bias, parts):
    """The weights are equal. The gradient at LSE adds P K = 0.5 to dQ."""
    q, k, v = (
        torch.tensor(values, device=device).view(1, -1, 1, 1).requires_grad_()
        for values in ([0.0], [0.0, 1], [0.0, 4])
    )
    attend = partial(attention, q, bias=q.new_full([1], bias), return_lse=True)
    o, lse = merge(*zip(*map(attend, k.chunk(parts, 1), v.chunk(parts, 1)), strict=True))
    assert (o.item(), lse.item()) == pytest.approx((2, bias))
    dq, dv = torch.autograd.grad(o, (q, v), retain_graph=True)
    assert [dq.item(), *dv.flatten().tolist()] == pytest.approx([1, 0.5, 0.5])
    assert torch.autograd.grad(lse, q)[0].item() == pytest.approx(0.5)


@pytest.mark.parametrize("bias", [0, -3000])
def test_shares_of_the_backward_add_up_under_a_large_bias(randn, bias):
    q, k, v, d_o = (randn(1, 12, 2, 8) for _ in range(4))
    masks = {"bias": q.new_full([1], bias)}
    saved = attention(q, k, v, return_lse=True, **masks)
    whole = attention_backward(q, k, v, *saved, d_o, **masks)
    a, b = (
        attention_backward(q, k[:, s], v[:, s], *saved, d_o, **masks)
        for s in (slice(5), slice(5, 12))
    )
    shares = a[0] + b[0], torch.cat([a[1], b[1]], 1), torch.cat([a[2], b[2]], 1)
    assert_close(shares, whole, atol=1e-5 + abs(bias) * 2**-22, rtol=0)  # LSE's own rounding


def test_merge_by_hand():
    """Three packed rows: weights of 1 and 3, a part that saw nothing and left a NaN, and no key."""
    outputs = torch.tensor([[4, 2, torch.nan], [8, torch.nan, 1]]).half().view(2, 3, 1, 1)
    lses = 1000 + torch.tensor([[1.0, 1, 0], [3, 0, 0]]).log().view(2, 1, 3)
    o, lse = merge(outputs.requires_grad_(), lses.requires_grad_())
    assert_close(o.flatten(), torch.tensor([7, 2, 0]).half())
    assert_close(lse, 1000 + torch.tensor([[4.0, 1, 0]]).log())
    gradients = torch.autograd.grad([o, lse], [outputs, lses], [o**0, lse**0])
    assert_close(gradients[0].flatten(), torch.tensor([0.25, 1, 0, 0.75, 0, 0]).half())
    assert_close(gradients[1].flatten(), torch.tensor([-0.5, 1, 0, 1.5, 0, 0]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("packed", [False, True])
def test_the_backward_by_itself_is_autograds(device, randn, packed):
    q, k, v, d_o = (randn(1, 20, heads, 16) for heads in (4, 2, 2, 4))
    d_lse, settings = randn(1, 20, 4).mT, {"causal": True, "scale": 0.3, "deterministic": True}
    if packed:
        q, k, v, d_o, d_lse = q[0], k[0], v[0], d_o[0], d_lse[0]
        starts = torch.tensor([0, 7, 20], device=device)
        settings |= {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    o, lse = attention(*leaves, return_lse=True, **settings)
    expected = torch.autograd.grad([o, lse], leaves, [d_o, d_lse])
    saved = o.detach(), lse.detach().mT.contiguous().mT
    for mode in torch.no_grad, torch.enable_grad:
        with mode():
            ours = attention_backward(q, k, v, *saved, d_o, d_lse=d_lse, **settings)
        assert_close(ours, expected, atol=0, rtol=0)


def test_softmax_takes_none_for_a_scale_of_one(randn):
    x = randn(3, 9)
    assert_close(masked_softmax(x, scale=None), x.softmax(-1))


def test_lse_alone(randn):
    inputs = randn(2, 30, 4, 16), randn(2, 50, 4, 16), randn(2, 4, 30)
    ours = with_gradients(lambda q, k: attention(q, k, k, return_lse=True)[1], *inputs)
    theirs = with_gradients(
        lambda q, k: torch.einsum("bihd,bjhd->bhij", q, k / 4).logsumexp(-1), *inputs
    )
    assert_close(ours, theirs)


def test_deterministic_gradients_repeat(randn):
    inputs = [randn(1, 700, 2, 64, dtype=torch.bfloat16) for _ in range(4)]
    runs = [with_gradients(partial(attention, deterministic=True), *inputs) for _ in range(5)]
    assert_close(runs[1:], runs[:-1], atol=0, rtol=0)


def test_a_named_back_end_runs_or_refuses():
    q = torch.randn(1, 20, 1, 16)
    assert_close(attention(q, q, q, backend="emulated"), attention(q, q, q, backend="cpu"))
    with pytest.raises((RuntimeError, ValueError), match=r"GPU|nvcc"):
        attention(q, q, q, backend="cuda")


def test_refusals(device, randn):
    x = randn(1, 4, 4, 8)
    starts = torch.tensor([0, 2, 4], device=device)
    ranges = torch.zeros(1, 1, 4, 4, dtype=torch.int32, device=device)
    plain, drop_in = partial(attention, x, x, x), partial(scaled_dot_product_attention, x, x, x)
    backward, lse = partial(attention_backward, x, x, x), randn(1, 4, 4)
    refusals = [
        (ValueError, "headdim_v", lambda: attention(x, x[:, :0], x[:, :0, :, :4])),
        (ValueError, "headdim_v", lambda: attention(x[:, :0], x, x[..., :4])),
        (ValueError, "headdim_v", lambda: attention(x[..., :0], x[..., :0], x)),
        (
            ValueError,
            "headdim_v",
            lambda: scaled_dot_product_attention(x[:0], x[:0], x[:0, ..., :4]),
        ),
        (ValueError, "multiple of kv_heads", lambda: attention(x, x[:, :, :0], x[:, :, :0])),
        (ValueError, "dim is 0", lambda: attention(*[x[..., :0]] * 3, return_lse=True)),
        (ValueError, "d_o differ", lambda: backward(x[:, :2], lse, x)),
        (ValueError, "lse is", lambda: backward(x, lse[:, :2], x)),
        (TypeError, "d_lse is torch.float16", lambda: backward(x, lse, x, d_lse=lse.half())),
        (ValueError, "one of each", lambda: merge([x, x], [lse])),
        (ValueError, "one of each", lambda: merge([], [])),
        (ValueError, "as `attention` returns", lambda: merge([x, x], [lse, lse[:, :1]])),
        (TypeError, "not a torch.Tensor", lambda: attention(x, x, x.tolist())),
        (TypeError, "not a torch.Tensor", lambda: plain(cu_seqlens_q=[0, 4], cu_seqlens_k=[0, 4])),
        (NotImplementedError, "dropout", lambda: drop_in(dropout_p=0.1)),
        (NotImplementedError, "gradient for attn_mask", lambda: drop_in(randn(4).requires_grad_())),
        (NotImplementedError, "gradient for bias", lambda: plain(bias=randn(4).requires_grad_())),
        (ValueError, "headdim != headdim_v", lambda: attention(x, x, x[..., :4])),
        (ValueError, "enable_gqa", lambda: scaled_dot_product_attention(x, x[:, :2], x[:, :2])),
        (ValueError, "multiple of kv_heads", lambda: attention(x, x[:, :, :3], x[:, :, :3])),
        (ValueError, "must fit", lambda: attention(x, x, x[:, :3])),
        (ValueError, "must fit", lambda: attention(x[0], x[0], x[0])),
        (ValueError, "from 1 to 256", lambda: attention(*[randn(1, 1, 1, 257)] * 3)),
        (ValueError, "finite", lambda: plain(scale=torch.inf)),
        (ValueError, "choose from", lambda: plain(backend="fast")),
        (ValueError, "must broadcast", lambda: plain(bias=randn(5))),
        (ValueError, "must broadcast", lambda: masked_softmax(x, randn(2, 1, 4, 8) > 0)),
        (ValueError, "4 columns", lambda: plain(ranges=ranges, causal=True)),
        (ValueError, "ranges is", lambda: plain(ranges=ranges[:, :, :1])),
        (ValueError, "must both be", lambda: plain(cu_seqlens_q=starts)),
        (ValueError, "must both be", lambda: plain(cu_seqlens_q=starts, cu_seqlens_k=starts[:2])),
        (TypeError, "bias is torch.bool", lambda: plain(bias=randn(4) > 0)),
        (TypeError, "hidden is torch.float32", lambda: masked_softmax(x, x)),
        (TypeError, "float64", lambda: masked_softmax(x.double())),
        (TypeError, "inputs differ", lambda: attention(x, x.half(), x)),
        (TypeError, "inputs differ", lambda: attention(x, x.to("meta"), x)),
    ]
    for error, message, call in refusals:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("starts", [[0, 6, 2, 8], [0, 3, 12]])
def test_bad_sequence_starts_are_refused_on_the_cpu_and_give_nan_on_a_gpu(device, randn, starts):
    inputs, starts = [randn(8, 2, 64, dtype=torch.half)] * 4, torch.tensor(starts, device=device)
    packed = partial(attention, cu_seqlens_q=starts, cu_seqlens_k=starts)
    if device == "cpu":
        with pytest.raises(ValueError, match=r"must rise,? from 0"):
            packed(*inputs[:3])
        with pytest.raises(ValueError, match="must rise from 0"):
            packed(*inputs[:3], cu_seqlens_q=starts[:2] + 1, cu_seqlens_k=starts[:2])
        packed = partial(packed, backend="emulated")
    else:
        torch.cuda.set_sync_debug_mode("error")
    try:
        results = [packed(*inputs[:3], return_lse=True)[1], *with_gradients(packed, *inputs)]
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert all(x.isnan().all() for x in results)
