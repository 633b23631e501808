"""What the library cannot check for itself: it sees addresses, not shapes, dtypes or devices."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ._library import BACKENDS, DTYPES


def inputs(*tensors: Tensor) -> Sequence[Tensor]:
    """The tensors, cast as autocast asks, with one dtype and device."""
    device = tensors[0].device
    kind = "cuda" if tensors[0].is_cuda else device.type  # the latter is slow
    if kind not in ("cpu", "cuda", "meta"):
        raise ValueError(f"flash_ref takes CPU and CUDA tensors, not {kind} ones")
    if kind != "meta" and torch.is_autocast_enabled(kind):
        narrow = torch.get_autocast_dtype(kind)
        tensors = tuple(x.to(narrow) if x.dtype in DTYPES else x for x in tensors)
    dtype = tensors[0].dtype
    if dtype not in DTYPES:
        raise TypeError(f"the input is {dtype}: it must be bfloat16, float16 or float32")
    for x in tensors[1:]:
        if x.dtype != dtype or x.device != device:
            raise TypeError(f"inputs differ: {dtype} on {device}, and {x.dtype} on {x.device}")
    return tensors


def sizes(q: Tensor, k: Tensor, v: Tensor, heads_first: bool) -> tuple[int, int, int, int, int]:
    """batch, heads, kv_heads, seq and seq_k. V's head size is the library's to refuse."""
    a, b, c = tuple(q.shape), tuple(k.shape), tuple(v.shape)
    if not (len(a) == len(b) == len(c) == 4 and a[0] == b[0] and a[3] == b[3] and b[:3] == c[:3]):
        axes = "heads, seq" if heads_first else "seq, heads"
        raise ValueError(f"q, k and v are {a}, {b} and {c}: they must fit (batch, {axes}, dim)")
    return (a[0], a[1], b[1], a[2], b[2]) if heads_first else (a[0], a[2], b[2], a[1], b[1])


def with_axes(x: Tensor, count: int) -> Tensor:
    return x[(None,) * (count - x.dim())] if x.dim() < count else x


def one_batch_axis(*given: Tensor | None) -> tuple[torch.Size, list[Tensor]]:
    """PyTorch broadcasts any number of batch axes. Returns them, and the tensors in 4-D."""
    tensors = [x for x in given if x is not None]
    if any(x.dim() < 2 for x in tensors[:3]):
        raise ValueError("query, key and value must be [..., seq, dim]")
    tensors = [with_axes(x, 4) for x in tensors]
    axes = torch.broadcast_shapes(*(x.shape[:-3] for x in tensors))
    return axes, [x.expand(*axes, -1, -1, -1).flatten(0, -4) for x in tensors]


def mask(name: str, x: Tensor, dtype: torch.dtype, shape: Sequence[int], like: Tensor) -> Tensor:
    """x as `dtype`, broadcastable to `shape`. An axis that was expanded is not copied."""
    kinds = {torch.int32: (torch.int32, torch.int64), torch.float32: (*DTYPES, torch.float64)}
    allowed = kinds.get(dtype, (dtype,))
    if x.dtype not in allowed or x.device != like.device:
        raise TypeError(f"{name} is {x.dtype} on {x.device}, not {allowed} on {like.device}")
    if x.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(f"flash_ref has no gradient for {name}: detach it")
    x = with_axes(x, len(shape))
    if x.dim() > len(shape) or any(n != 1 and n != shape[i] for i, n in enumerate(x.shape)):
        raise ValueError(f"{name} is {tuple(x.shape)}: it must broadcast to {tuple(shape)}")
    if 0 in x.stride():
        x = x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]
    if x.dtype == torch.int64:  # a huge index must stay huge
        x = x.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return x if x.dtype == dtype else x.to(dtype)


def sequence_starts(
    cu_q: Tensor | None, cu_k: Tensor | None, like: Tensor
) -> Sequence[Tensor | None]:
    if cu_q is None and cu_k is None:
        return None, None
    if cu_q is None or cu_k is None or cu_q.dim() != 1 or cu_q.shape != cu_k.shape or len(cu_q) < 2:
        raise ValueError("cu_seqlens_q and cu_seqlens_k must both be [sequences + 1]")
    return [
        mask("cu_seqlens", x, torch.int32, x.shape, like).expand(x.shape).contiguous()
        for x in (cu_q, cu_k)
    ]


def options(
    q: Tensor, scale: float | None, causal: bool, heads_first: bool, repeatable: bool, backend: str
) -> tuple[float, bool, bool, bool, str]:
    if backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}: choose from {', '.join(BACKENDS)}")
    scale = 1 / math.sqrt(max(q.shape[3], 1)) if scale is None else float(scale)
    repeatable = bool(repeatable) or torch.are_deterministic_algorithms_enabled()
    return scale, bool(causal), heads_first, repeatable, backend
