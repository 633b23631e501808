"""flash's attention and fused softmax for PyTorch, on CPU and CUDA tensors, with autograd."""

from typing import Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from . import _check, _ops
from ._library import Masks, c_api
from ._merge import merge
from ._patterns import PATTERNS, pattern
from ._verify import verify

__all__ = [
    "PATTERNS",
    "attention",
    "attention_backward",
    "masked_softmax",
    "merge",
    "pattern",
    "scaled_dot_product_attention",
    "verify",
]
__version__: str = c_api.flash_version().decode()


class _Options(TypedDict, total=False):
    causal: bool
    scale: float | None
    ranges: Tensor | None
    bias: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    deterministic: bool
    backend: str


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = ..., **rest: Unpack[_Options]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **rest: Unpack[_Options]
) -> tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    ranges: Tensor | None = None,
    bias: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(scale · Q Kᵀ + bias) V on [batch, seq, heads, dim]. K and V may have fewer heads.

    causal: row i sees keys j <= i + seq_k - seq.
    scale: 1/√dim unless given.
    ranges: FlashMask's hidden rows for each key, [batch or 1, kv heads or 1, seq_k, 1, 2 or 4].
    bias: floats that broadcast to [batch, heads, seq, seq_k]; -inf hides.
    cu_seqlens_q, cu_seqlens_k: where packed sequences start; q, k, v are then [tokens, heads, dim].
    deterministic: the same gradient bits on every run.
    return_lse: also return each row's log-sum-exp, [batch, heads, seq] or [heads, tokens].
    backend: "cpu", "emulated", "simple", "cuda" or "hopper" runs that back end or raises.
    """
    given = q, k, v, ranges, bias, None, cu_seqlens_q, cu_seqlens_k
    scale = None if scale is None else float(scale)
    call = _ops.signature(("attention", scale, bool(causal), bool(deterministic), backend), *given)
    if call is not None and (plan := _ops.plans.get(call)):
        masks: Masks = given[3:] if plan.has_masks else ()
        return _ops.planned_forward(plan, q, k, v, masks, return_lse)  # type: ignore[no-any-return]

    q, k, v = _check.inputs(q, k, v)
    packed = cu_seqlens_q is not None and q.dim() == 3
    if packed:
        q, k, v = q[None], k[None], v[None]
    sizes = _check.sizes(q.shape, k.shape, v.shape, heads_first=False)
    if return_lse and sizes[3] == 0:
        raise ValueError("dim is 0: LSE needs a head size from 1 to 256")
    masks = _check.masks(ranges, bias, cu_seqlens_q, cu_seqlens_k, sizes, q)
    options = _check.options(sizes[3], scale, causal, False, deterministic, backend)
    output = _ops.attention_forward((q, k, v), masks, options, return_lse, call, given)
    if packed:  # indexing would do the same, but its derivative copies the gradient
        output = tuple(x.squeeze(0) for x in output) if return_lse else output.squeeze(0)
    return output  # type: ignore[no-any-return]


def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    lse: Tensor,
    d_o: Tensor,
    *,
    d_lse: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    ranges: Tensor | None = None,
    bias: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    deterministic: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """dQ, dK and dV from a saved O and LSE, with no autograd. The rest is as in `attention`.

    If O and LSE were merged over more keys than k holds, the results are those keys' share.
    """
    q, k, v, o, d_o = _check.inputs(q, k, v, o, d_o)
    _check.saved(q, o, d_o, lse, d_lse)
    packed = cu_seqlens_q is not None and q.dim() == 3
    if packed:
        q, k, v, o, lse, d_o = (x[None] for x in (q, k, v, o, lse, d_o))
        d_lse = None if d_lse is None else d_lse[None]
    sizes = _check.sizes(q.shape, k.shape, v.shape, heads_first=False)
    masks = _check.masks(ranges, bias, cu_seqlens_q, cu_seqlens_k, sizes, q)
    options = _check.options(sizes[3], scale, causal, False, deterministic, backend)
    dq, dk, dv = _ops.attention_backward((q, k, v, o, lse, d_o), masks, d_lse, options)
    return (dq[0], dk[0], dv[0]) if packed else (dq, dk, dv)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch.nn.functional.scaled_dot_product_attention: it gives that answer, or raises."""
    if dropout_p != 0:
        raise NotImplementedError("flash_ref has no dropout: pass dropout_p=0")
    given = query, key, value, attn_mask
    scale = None if scale is None else float(scale)
    call = _ops.signature(("drop-in", scale, bool(is_causal), bool(enable_gqa)), *given)
    if call is not None and (plan := _ops.plans.get(call)):
        masks = () if attn_mask is None else _check.drop_in_masks(None, attn_mask)
        return _ops.planned_forward(plan, query, key, value, masks)  # type: ignore[no-any-return]

    if torch.overrides.has_torch_function(given) and any(map(_check.has_own_attention, given)):
        return torch._C._nn.scaled_dot_product_attention(
            *given, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    q, k, v = _check.inputs(query, key, value)
    bottom_right = False
    if attn_mask is not None:
        _check.dense("attn_mask", attn_mask)
        if _check.is_causal_bias(attn_mask):
            bottom_right = _check.is_bottom_right(attn_mask, q, k, is_causal)
            attn_mask, is_causal = None, True

    outer, a, b, c = None, q.shape, k.shape, v.shape
    if not (len(a) == len(b) == 4 and b == c and a[0] == b[0] and (a[1] != 1 or b[1] == 1)):
        outer, q, k, v, attn_mask = _check.broadcast(q, k, v, attn_mask)
        a, b, c = q.shape, k.shape, v.shape
    batch, heads, seq, dim, kv_heads, seq_k = _check.sizes(a, b, c, heads_first=True)
    if kv_heads != heads and kv_heads != 1 and not enable_gqa:
        raise ValueError(f"query has {heads} heads and key has {kv_heads}: pass enable_gqa=True")

    if attn_mask is not None:
        dtypes = _check.BOOLS if attn_mask.dtype == torch.bool else _check.FLOATS
        attn_mask = _check.mask("attn_mask", attn_mask, dtypes, (batch, heads, seq, seq_k), q)
    ranges = None
    if is_causal and seq != seq_k and not bottom_right:  # key j is hidden from rows [0, j)
        j = torch.arange(seq_k, dtype=torch.int32, device=q.device)
        ranges, is_causal = torch.stack([torch.full_like(j, seq), j], -1)[None, None], False
    masks = () if ranges is None and attn_mask is None else _check.drop_in_masks(ranges, attn_mask)
    options = _check.options(dim, scale, is_causal, True)
    o: Tensor = _ops.attention_forward((q, k, v), masks, options, False, call, given)
    return o if outer is None else o.reshape(*outer, seq, dim)


def masked_softmax(
    x: Tensor, hidden: Tensor | None = None, scale: float | None = 1.0, causal: bool = False
) -> Tensor:
    """softmax(scale · x) along the last axis of [batch, heads, seq, seq_k], or of fewer axes.

    `hidden` is bool and broadcasts to x; true hides. A wholly hidden row gives zeros.
    Under autocast the result has autocast's dtype, where torch.softmax on a GPU gives float32.
    """
    (x,) = _check.inputs(x)
    if not 1 <= x.dim() <= 4:
        raise ValueError(f"x has {x.dim()} axes: it must have from 1 to 4")
    rows = _check.with_axes(x, 4)
    if hidden is not None:
        hidden = _check.mask("hidden", hidden, _check.BOOLS, rows.shape, x)
    y = _ops.softmax_forward(rows, hidden, 1.0 if scale is None else float(scale), bool(causal))
    return y.view(x.shape)
