"""flash's attention and fused softmax for PyTorch, on CPU and CUDA tensors, with autograd.

A call goes one way down: _arguments checks it, _ops routes and differentiates it, _library runs it.
"""

from collections.abc import Hashable, Sequence
from typing import Any, Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from . import _arguments, _ops
from ._library import c_api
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


def _if_unchanged(call: Hashable, given: Sequence[Any], checked: _arguments.Arguments) -> Hashable:
    """If the checks changed no tensor, the next call with this signature can skip them."""
    if call is None:
        return None
    inputs, masks, _ = checked
    before, after = ([id(x) for x in each if x is not None] for each in (given, (*inputs, *masks)))
    return call if before == after else None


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
    inputs, masks = (q, k, v), (ranges, bias, None, cu_seqlens_q, cu_seqlens_k)
    settings = None if scale is None else float(scale), bool(causal), bool(deterministic), backend
    call = _ops.signature(settings, *inputs, *masks)
    if call is not None and (plan := _ops.plans.get(call)):
        return _ops.run_forward(plan, inputs, masks if plan.has_masks else (), return_lse)  # type: ignore[no-any-return]

    checked = _arguments.of_attention(inputs, masks, settings)
    if return_lse and q.shape[-1] == 0:
        raise ValueError("dim is 0: LSE needs a head size from 1 to 256")
    output = _ops.forward(*checked, return_lse, _if_unchanged(call, (*inputs, *masks), checked))
    if q.dim() == 3:  # indexing would do the same, but its derivative copies the gradient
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
    masks = ranges, bias, None, cu_seqlens_q, cu_seqlens_k
    settings = scale, causal, deterministic, backend
    inputs, checked_masks, options = _arguments.of_attention((q, k, v, o, d_o), masks, settings)
    _arguments.check_saved(q, o, d_o, lse, d_lse)
    if packed := q.dim() == 3:
        lse, d_lse = lse[None], None if d_lse is None else d_lse[None]
    dq, dk, dv = _ops.backward((*inputs[:4], lse, inputs[4]), checked_masks, options, d_lse)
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
    inputs, given = (query, key, value), (query, key, value, attn_mask)
    settings = None if scale is None else float(scale), bool(is_causal), bool(enable_gqa)
    call = _ops.signature(settings, *given)
    if call is not None and (plan := _ops.plans.get(call)):
        masks = () if attn_mask is None else _arguments.drop_in_masks(attn_mask)
        return _ops.run_forward(plan, inputs, masks, False)  # type: ignore[no-any-return]

    if torch.overrides.has_torch_function(given) and any(map(_arguments.has_own_attention, given)):
        return torch._C._nn.scaled_dot_product_attention(
            *given, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    checked, outer = _arguments.of_drop_in(inputs, attn_mask, *settings)
    o: Tensor = _ops.forward(*checked, False, _if_unchanged(call, given, checked))
    return o if outer is None else o.reshape(*outer, *o.shape[2:])


def masked_softmax(
    x: Tensor, hidden: Tensor | None = None, scale: float | None = 1.0, causal: bool = False
) -> Tensor:
    """softmax(scale · x) along the last axis of [batch, heads, seq, seq_k], or of fewer axes.

    `hidden` is bool and broadcasts to x; true hides. A wholly hidden row gives zeros.
    Under autocast the result has autocast's dtype, where torch.softmax on a GPU gives float32.
    """
    (x,) = _arguments.cast(x)
    if not 1 <= x.dim() <= 4:
        raise ValueError(f"x has {x.dim()} axes: it must have from 1 to 4")
    rows = _arguments.with_axes(x, 4)
    if hidden is not None:
        hidden = _arguments.mask("hidden", hidden, _arguments.BOOLS, rows.shape, x)
    y = _ops.softmax_forward(rows, hidden, 1.0 if scale is None else float(scale), bool(causal))
    return y.view(x.shape)
