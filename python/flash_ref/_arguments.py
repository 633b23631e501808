"""Turns a caller's arguments into the inputs, masks and options of a pass, or refuses them.

The library cannot check these for itself, since it is told nothing of devices or of broadcasting.
Sizes may be symbolic, and comparing one with anything that it need not equal would stop an export.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._library import BACKENDS, DTYPES, Masks, Options

# The dtypes that each kind of mask may have. The first is what the library reads.
BOOLS = (torch.bool,)
INTEGERS = torch.int32, torch.int64
FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64

Settings = tuple[float | None, bool, bool, str]  # scale, causal, deterministic and backend
Arguments = tuple[Sequence[Tensor], Masks, Options]


def dense(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}, not a torch.Tensor")
    if x.is_nested:
        raise TypeError(f"{name} is a nested tensor: pad it, or pack it and give cu_seqlens")
    if x.layout is not torch.strided:
        raise TypeError(f"{name} has the layout {x.layout}: convert it with to_dense()")


def cast(*tensors: Tensor) -> Sequence[Tensor]:
    """The tensors, cast as autocast asks, with one dtype and device."""
    for x in tensors:
        dense("an input", x)
    first = tensors[0]
    device = first.device
    kind = "cuda" if first.is_cuda else device.type  # the latter is slow
    if kind not in ("cuda", "cpu", "meta"):
        raise ValueError(f"flash_ref takes CPU and CUDA tensors, not {kind} ones")
    if kind != "meta" and torch.is_autocast_enabled(kind):
        narrow = torch.get_autocast_dtype(kind)
        tensors = (*[x.to(narrow) if narrow != x.dtype in DTYPES else x for x in tensors],)
    dtype = tensors[0].dtype
    if dtype not in DTYPES:
        raise TypeError(f"the input is {dtype}: it must be bfloat16, float16 or float32")
    for x in tensors[1:]:
        if x.dtype is not dtype or x.device != device:
            raise TypeError(f"inputs differ: {dtype} on {device}, and {x.dtype} on {x.device}")
    return tensors


def _sizes(q: Tensor, k: Tensor, v: Tensor, heads_first: bool) -> tuple[int, ...]:
    """batch, heads, seq, dim, kv_heads and seq_k."""
    a, b, c = q.shape, k.shape, v.shape
    if not (len(a) == len(b) == 4 and a[0] == b[0] and a[3] == b[3] and b == c):
        if len(c) == 4 and b[:3] == c[:3] and b[3:] != c[3:] and a[3:] == b[3:]:
            raise ValueError(
                f"headdim != headdim_v ({b[3]} and {c[3]}): Q, K and V must have the same head"
                " size, so pad the smaller with zeros"
            )
        axes = "heads, seq" if heads_first else "seq, heads"
        raise ValueError(
            f"q, k and v are {[*a]}, {[*b]} and {[*c]}: they must fit [batch, {axes}, dim]"
        )
    batch, heads, seq, dim = a
    _, kv_heads, seq_k, _ = b
    if not heads_first:
        heads, seq, kv_heads, seq_k = seq, heads, seq_k, kv_heads
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads != 0):
        raise ValueError(f"heads ({heads}) must be a multiple of kv_heads ({kv_heads})")
    return batch, heads, seq, dim, kv_heads, seq_k


def lse_shape(o: Tensor) -> tuple[int, ...]:
    """[batch, heads, seq] for an O of [batch, seq, heads, dim], and likewise if it is packed."""
    if o.dim() not in (3, 4):
        raise ValueError(f"{[*o.shape]} is not [batch, seq, heads, dim] or [tokens, heads, dim]")
    return *o.shape[:-3], o.shape[-2], o.shape[-3]


def check_saved(q: Tensor, o: Tensor, d_o: Tensor, lse: Tensor, d_lse: Tensor | None) -> None:
    """What the backward pass reads beside the inputs."""
    if not q.shape == o.shape == d_o.shape:
        raise ValueError(f"q, o and d_o differ: {[*q.shape]}, {[*o.shape]} and {[*d_o.shape]}")
    for name, x in ("lse", lse), ("d_lse", lse if d_lse is None else d_lse):
        dense(name, x)
        if x.dtype != torch.float32 or x.device != q.device:
            raise TypeError(f"{name} is {x.dtype} on {x.device}, not float32 on {q.device}")
        if x.shape != lse_shape(q):
            raise ValueError(f"{name} is {[*x.shape]}, not {[*lse_shape(q)]}")


def with_axes(x: Tensor, count: int) -> Tensor:
    return x[(None,) * (count - x.dim())] if x.dim() < count else x


def _broadcast(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
) -> tuple[tuple[int, ...], Tensor, Tensor, Tensor, Tensor | None]:
    """PyTorch broadcasts every axis before the last two. Returns O's, and the tensors in 4-D."""
    if min(q.dim(), k.dim(), v.dim()) < 2:
        raise ValueError("query, key and value must be [..., seq, dim]")
    rank = max(q.dim(), k.dim(), v.dim())
    shapes = f"query, key and value are {[*q.shape]}, {[*k.shape]} and {[*v.shape]}"
    q, k, v = (with_axes(x, max(rank, 4)) for x in (q, k, v))
    axes = [_common_size(shapes, *n) for n in zip(*(x.shape[:-3] for x in (q, k, v)), strict=True)]
    kv_heads = _common_size(shapes, k.shape[-3], v.shape[-3])
    heads = kv_heads if q.shape[-3] == 1 else q.shape[-3]

    def flat(x: Tensor, heads: int) -> Tensor:
        return x.expand(*axes, heads, -1, -1).flatten(0, -4)

    if mask is not None and len(axes) > 1:
        mask = flat(_fitted("attn_mask", mask, (*axes, heads, q.shape[-2], k.shape[-2])), -1)
    outer = (*axes, heads)[len(axes) + 3 - rank :]
    return outer, flat(q, heads), flat(k, kv_heads), flat(v, kv_heads), mask


def _common_size(shapes: str, *given: int) -> int:
    larger = [size for size in given if size != 1] or [1]
    if any(size != larger[0] for size in larger):
        raise ValueError(f"{shapes}: they must broadcast, and key and value must share their heads")
    return larger[0]


def _fitted(name: str, x: Tensor, shape: Sequence[int]) -> Tensor:
    """x with as many axes as `shape`, to which it must broadcast."""
    x = with_axes(x, len(shape))
    if x.dim() > len(shape) or any(n != 1 and n != shape[i] for i, n in enumerate(x.shape)):
        raise ValueError(f"{name} is {[*x.shape]}: it must broadcast to {[*shape]}")
    return x


def is_causal_bias(x: Tensor) -> bool:
    """Whether x is one of PyTorch's causal mask objects, whose storage is never filled in."""
    if type(x) is Tensor:
        return False
    from torch.nn.attention.bias import CausalBias  # slow to import

    return isinstance(x, CausalBias)


def _is_bottom_right(bias: Any, q: Tensor, k: Tensor, is_causal: bool) -> bool:
    """How a CausalBias is aligned."""
    if not hasattr(bias, "variant"):
        raise TypeError("a copy or a view of a CausalBias holds no mask: pass the original")
    if is_causal:
        raise ValueError("attn_mask is a CausalBias: leave is_causal out")
    if (bias.seq_len_q, bias.seq_len_kv) != (*q.shape[-2:-1], *k.shape[-2:-1]):
        raise ValueError(
            f"attn_mask is a CausalBias of {bias.seq_len_q} by {bias.seq_len_kv}: it must have the"
            " lengths of query and key"
        )
    return bool(bias.variant.name == "LOWER_RIGHT")


def has_own_attention(x: Tensor | None) -> bool:
    """Whether x's class intercepts PyTorch functions, and so may redefine attention."""
    if not isinstance(x, Tensor) or x.is_nested or is_causal_bias(x):
        return False
    handler = type(x).__torch_function__
    inherited = getattr(handler, "__func__", None) is Tensor.__torch_function__.__func__  # type: ignore[attr-defined]
    return not inherited and handler is not torch._C._disabled_torch_function_impl


def mask(
    name: str, x: Tensor, dtypes: Sequence[torch.dtype], shape: Sequence[int], like: Tensor
) -> Tensor:
    """x as the library reads it, broadcastable to `shape`. An expanded axis is never copied."""
    dense(name, x)
    if is_causal_bias(x):
        raise TypeError(f"{name} is a CausalBias, which only the drop-in takes: pass causal=True")
    if x.dtype not in dtypes or x.device != like.device:
        raise TypeError(f"{name} is {x.dtype} on {x.device}, not {dtypes} on {like.device}")
    if x.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(f"flash_ref has no gradient for {name}: detach it")
    x = _fitted(name, x, shape)
    if x.dtype in (dtypes[0], like.dtype):
        return x
    compact = x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]
    if x.dtype == torch.int64:  # a huge index must stay huge
        compact = compact.clamp(torch.iinfo(torch.int32).min, torch.iinfo(torch.int32).max)
    return compact.to(dtypes[0]).expand(x.shape)


def _sequence_starts(cu_q: Tensor | None, cu_k: Tensor | None, like: Tensor) -> list[Tensor]:
    for x in cu_q, cu_k:
        if x is not None:
            dense("cu_seqlens", x)
    if cu_q is None or cu_k is None or cu_q.dim() != 1 or cu_q.shape != cu_k.shape:
        raise ValueError("cu_seqlens_q and cu_seqlens_k must both be [sequences + 1]")
    if cu_q.shape[0] < 2:
        raise ValueError("cu_seqlens_q and cu_seqlens_k must both be of 1 sequence or more")
    return [mask("cu_seqlens", x, INTEGERS, x.shape, like) for x in (cu_q, cu_k)]


def _options(dim: int, settings: Settings, drop_in: bool) -> Options:
    scale, causal, deterministic, backend = settings
    if backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}: choose from {', '.join(BACKENDS)}")
    scale = 1 / math.sqrt(max(dim, 1)) if scale is None else float(scale)
    deterministic = bool(deterministic) or torch.are_deterministic_algorithms_enabled()
    return Options(scale, bool(causal), drop_in, deterministic, backend)


def of_attention(inputs: Sequence[Tensor], masks: Masks, settings: Settings) -> Arguments:
    """For `attention`. Packed inputs gain a batch axis."""
    ranges, bias, _, cu_q, cu_k = masks
    inputs = cast(*inputs)
    if cu_q is not None and inputs[0].dim() == 3:
        inputs = [x[None] for x in inputs]
    q, k, v = inputs[:3]
    batch, heads, seq, dim, kv_heads, seq_k = _sizes(q, k, v, heads_first=False)
    if ranges is not None:
        dense("ranges", ranges)
        if ranges.dim() != 4 or ranges.shape[2] != seq_k or ranges.shape[3] == 0:
            raise ValueError(f"ranges is {[*ranges.shape]}, not [batch, kv heads, {seq_k}, n]")
        ranges = mask("ranges", ranges, INTEGERS, (batch, kv_heads, *ranges.shape[2:]), q)
    if bias is not None:
        bias = mask("bias", bias, FLOATS, (batch, heads, seq, seq_k), q)
    if cu_q is not None or cu_k is not None:
        cu_q, cu_k = _sequence_starts(cu_q, cu_k, q)
    return inputs, unless_empty(ranges, bias, None, cu_q, cu_k), _options(dim, settings, False)


def unless_empty(*masks: Tensor | None) -> Masks:
    return masks if any(x is not None for x in masks) else ()


def drop_in_masks(attn_mask: Tensor | None, ranges: Tensor | None = None) -> Masks:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        return ranges, None, attn_mask, None, None
    return unless_empty(ranges, attn_mask, None, None, None)


def _are_always_equal(a: int, b: int) -> bool:
    if not torch.compiler.is_compiling():
        return a == b
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(a == b)


def of_drop_in(
    inputs: Sequence[Tensor],
    attn_mask: Tensor | None,
    scale: float | None,
    causal: bool,
    enable_gqa: bool,
) -> tuple[Arguments, tuple[int, ...] | None]:
    """For the drop-in. If that had to broadcast, O's axes before the last two follow."""
    q, k, v = cast(*inputs)
    bottom_right, ranges = False, None
    if attn_mask is not None:
        dense("attn_mask", attn_mask)
        if is_causal_bias(attn_mask):
            bottom_right = _is_bottom_right(attn_mask, q, k, causal)
            attn_mask, causal = None, True

    outer, a, b, c = None, q.shape, k.shape, v.shape
    if not (len(a) == len(b) == 4 and b == c and a[0] == b[0] and (a[1] != 1 or b[1] == 1)):
        outer, q, k, v, attn_mask = _broadcast(q, k, v, attn_mask)
    batch, heads, seq, dim, kv_heads, seq_k = _sizes(q, k, v, heads_first=True)
    if kv_heads != heads and kv_heads != 1 and not enable_gqa:
        raise ValueError(f"query has {heads} heads and key has {kv_heads}: pass enable_gqa=True")

    if attn_mask is not None:
        dtypes = BOOLS if attn_mask.dtype == torch.bool else FLOATS
        attn_mask = mask("attn_mask", attn_mask, dtypes, (batch, heads, seq, seq_k), q)
    if causal and not bottom_right and not _are_always_equal(seq, seq_k):
        j = torch.arange(seq_k, dtype=torch.int32, device=q.device)  # hidden from rows [0, j)
        ranges, causal = torch.stack([torch.full_like(j, seq), j], -1)[None, None], False
    options = _options(dim, (scale, causal, False, "auto"), True)
    return ((q, k, v), drop_in_masks(attn_mask, ranges), options), outer
