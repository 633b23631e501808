"""The check of docs/checking.md, for PyTorch tensors.

They are [batch, heads, seq, dim], with any strides and on any device. They are copied to the host,
and never changed.
"""

import ctypes
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ._library import DTYPES, Options, ask, record

Results = Mapping[str, Tensor | None]


def on_host(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or (x.dtype if x.dtype in DTYPES else torch.float32)
    return x.detach().to("cpu", dtype).resolve_neg().contiguous()


def _check(
    results: Results,
    slots: Mapping[str, tuple[str, Sequence[int]]],
    inputs: Mapping[str, tuple[Tensor | None, torch.dtype, Sequence[int]]],
    options: Options,
    effort: float,
) -> dict[str, Any]:
    """`slots` has each result's slot and shape. Each input is cast and broadcast as it says."""
    tensors: dict[str, Tensor | None] = {}
    for name, x in results.items():
        if name not in slots:
            raise ValueError(f"cannot check {name}: the results are {', '.join(slots)}")
        slot, shape = slots[name]
        if name.startswith("d") and inputs["dO"][0] is None:
            raise ValueError(f"cannot check {name} without the output's gradient")
        if x is not None and x.shape != tuple(shape):
            raise ValueError(f"{name} has shape {list(x.shape)}, not {list(shape)}")
        tensors[slot] = None if x is None else on_host(x)
    if all(x is None for x in tensors.values()):
        raise ValueError("there is no result to check")
    for slot, (x, dtype, shape) in inputs.items():
        tensors[slot] = None if x is None else on_host(x, dtype).expand(shape)
    verdict: dict[str, Any] = ask("flash_check", *record(tensors, options), ctypes.c_double(effort))
    return verdict


def check_attention(
    results: Results,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    d_o: Tensor | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    effort: float = math.inf,
    **masks: Tensor | None,
) -> dict[str, Any]:
    """Checks whichever of "O", "LSE", "dQ", "dK" and "dV" are in `results`, at Q's precision.

    `masks` are flash.h's, by the same names, and `d_lse`. Above about `effort` scores the check
    samples. The verdict's "failure" is one line, which is empty after a pass.
    """
    scores, dim = (*q.shape[:3], k.shape[2]), q.shape[3]
    ranges, starts, d_lse = map(masks.get, ("ranges", "cu_seqlens_q", "d_lse"))
    columns, count = 0 if ranges is None else ranges.shape[-1], 0 if starts is None else len(starts)
    inputs = {
        "Q": (q, q.dtype, q.shape),
        "K": (k, q.dtype, (len(q), *k.shape[1:3], dim)),
        "V": (v, q.dtype, (len(q), *k.shape[1:3], dim)),
        "dO": (d_o, q.dtype, q.shape),
        "ranges": (ranges, torch.int32, (*k.shape[:3], columns)),
        "bias": (masks.get("bias"), torch.float32, scores),
        "mask": (masks.get("hidden"), torch.bool, scores),
        "cu_seqlens_q": (starts, torch.int32, (count,)),
        "cu_seqlens_k": (masks.get("cu_seqlens_k"), torch.int32, (count,)),
        "dLSE": (None if d_lse is None else d_lse.expand(scores[:3]), torch.float32, scores[:3]),
    }
    shapes = {"O": q.shape, "LSE": scores[:3], "dQ": q.shape, "dK": k.shape, "dV": k.shape}
    options = Options(dim**-0.5 if scale is None else scale, causal)
    return _check(results, {name: (name, shapes[name]) for name in shapes}, inputs, options, effort)


def check_softmax(
    results: Results,
    x: Tensor,
    dy: Tensor | None = None,
    *,
    scale: float = 1,
    hidden: Tensor | None = None,
    effort: float = math.inf,
) -> dict[str, Any]:
    """Likewise for "y" and "dx". `x` is [batch, heads, seq, seq_k]."""
    inputs = {"Q": (x, x.dtype, x.shape), "dO": (dy, x.dtype, x.shape)}
    inputs["mask"] = hidden, torch.bool, x.shape
    slots = {"y": ("O", x.shape), "dx": ("dQ", x.shape)}
    return _check(results, slots, inputs, Options(scale), effort)
