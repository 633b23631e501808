"""Loads libflash, and calls its C interface (c_api.cpp) on PyTorch's device and stream."""

import ctypes
import json
import struct
from collections.abc import Sequence
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

# What compiled PyTorch code allocates with. It takes a quarter of the time of torch.empty.
from torch._C._dynamo.guards import _empty_strided_cpu, _empty_strided_cuda  # type: ignore[attr-defined]

# Both in the order of flash.h's enums.
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
BACKENDS = ("auto", "cpu", "cuda", "hopper", "emulated", "simple")
BAD_INPUT = -1

# The record of record.h has a slot for each of these tensors. Every layer keeps them in this order.
SLOTS = ["Q", "K", "V", "O", "LSE", "dO", "dQ", "dK", "dV"]
SLOTS += ["ranges", "bias", "mask", "cu_seqlens_q", "cu_seqlens_k", "dLSE"]
FIRST_MASK = SLOTS.index("ranges")
Masks = tuple[Tensor | None, ...]  # the slots from there on, or () if all are empty

_HEADER, _TENSOR = struct.Struct("d5q"), struct.Struct("9q")


class Options(NamedTuple):
    scale: float
    causal: bool = False
    drop_in: bool = False  # the tensors have their heads first, and true in a mask means visible
    deterministic: bool = False
    backend: str = "auto"


_path = Path(__file__).with_name("libflash_ref.so")
if not _path.exists():
    raise ImportError(f"{_path} is missing: run `make python`, or install the package with pip")
c_api = ctypes.CDLL(str(_path))
c_api.flash_version.restype = c_api.flash_last_error.restype = ctypes.c_char_p
c_api.flash_attention.restype = c_api.flash_softmax.restype = ctypes.c_int64


def ask(name: str, *arguments: object) -> Any:
    """Calls one of the functions that answer in JSON."""
    function = getattr(c_api, name)
    function.restype = ctypes.c_char_p
    return json.loads(function(*arguments))


def layout(tensors: dict[str, Tensor | None], options: Options, heads_first: bool = True) -> bytes:
    """The first part of a record. `tensors` has the names of SLOTS."""
    slots, on_gpu = [bytes(_TENSOR.size)] * len(SLOTS), False
    for name, x in tensors.items():
        if x is not None:
            slot, on_gpu = SLOTS.index(name), x.is_cuda
            sizes, strides = (*x.shape, 1, 1, 1)[:4], (*x.stride(), 0, 0, 0)[:4]
            if slot >= FIRST_MASK:  # it is broadcast
                strides = tuple(0 if n == 1 else strides[i] for i, n in enumerate(sizes))
            elif not heads_first:
                sizes, strides = _swap_heads(sizes), _swap_heads(strides)
            dtype = DTYPES.index(x.dtype) if x.dtype in DTYPES else 0
            slots[slot] = _TENSOR.pack(dtype, *sizes, *strides)
    return _HEADER.pack(*options[:-1], BACKENDS.index(options.backend), on_gpu) + b"".join(slots)


def record(tensors: dict[str, Tensor | None], options: Options, gpu: int = -1) -> list[bytes]:
    """Both parts of a record, for a call that needs no workspace."""
    addresses = [0 if (x := tensors.get(name)) is None else x.data_ptr() for name in SLOTS]
    packed = struct.pack(f"{3 + len(SLOTS)}P", _executor(gpu), 0, 0, *addresses)
    return [layout(tensors, options), packed]


def _swap_heads(axes: Sequence[int]) -> tuple[int, ...]:
    return axes[0], axes[2], axes[1], axes[3]


def _executor(gpu: int) -> int:
    """`gpu` is a tensor's get_device(), which is -1 on the CPU."""
    return torch._C._cuda_getCurrentRawStream(gpu) if gpu >= 0 else torch.get_num_threads()


def _error(result: int) -> Exception:
    return (ValueError if result == BAD_INPUT else RuntimeError)(c_api.flash_last_error().decode())


def _has_dense_rows(x: Tensor) -> bool:
    """The fastest kernels take neither gaps in a row nor a broadcast, such as out.sum()'s dO."""
    return x.stride(-1) == 1 and all(stride != 0 for stride in x.stride())


def allocate_outputs(inputs: Sequence[Tensor], options: Options) -> tuple[Tensor, ...]:
    """O and LSE for Q, K and V; or dQ, dK and dV if O, LSE and dO follow those."""

    def like(x: Tensor) -> Tensor:
        return torch.empty_like(x) if _has_dense_rows(x) else x.new_empty(x.shape)

    q = inputs[0]
    if len(inputs) == 3:
        rows = q.shape if options.drop_in else _swap_heads(q.shape)
        return like(q), q.new_empty(rows[:3], dtype=torch.float32)
    return tuple(map(like, inputs[:3]))


class Plan:
    """One pass of attention, for any inputs with these shapes, strides, dtypes and device."""

    def __init__(self, inputs: Sequence[Tensor], masks: Masks, options: Options) -> None:
        q, k = inputs[:2]
        self.options, self.has_masks = options, bool(masks)
        self.is_empty = q.numel() == 0 or k.numel() == 0
        self.gpu = q.get_device()
        self.empty = _empty_strided_cuda if q.is_cuda else _empty_strided_cpu
        self.workspace_bytes = 0  # the library says how many it needs when the plan first runs

        outputs = allocate_outputs(inputs, options)
        self.outputs = [(tuple(x.shape), x.stride(), x.dtype) for x in outputs]
        usable = [_has_dense_rows(x) if x.dim() == 4 else x.is_contiguous() for x in inputs]
        self.copied = [i for i, is_usable in enumerate(usable) if not is_usable]
        as_read = [x.new_empty(x.shape) if i in self.copied else x for i, x in enumerate(inputs)]
        count = len(inputs) + len(outputs)
        tensors = [*as_read, *outputs, *[None] * (FIRST_MASK - count), *masks]
        self.layout = layout(dict(zip(SLOTS, tensors, strict=False)), options, options.drop_in)
        gaps = 8 * (FIRST_MASK - count), 8 * (len(SLOTS) - len(tensors))  # these are packed as null
        self.addresses = struct.Struct(f"{3 + count}P{gaps[0]}x{len(masks)}P{gaps[1]}x")

    def run(self, inputs: Sequence[Tensor], masks: Masks) -> list[Tensor]:
        gpu = self.gpu
        if gpu >= 0 and gpu != torch._C._cuda_getDevice():
            with torch.cuda.device(gpu):
                return self.run(inputs, masks)
        outputs = [*starmap(self.empty, self.outputs)]
        if self.is_empty:  # no row sees a key
            return [x.fill_(0 if x.dim() == 4 else -torch.inf) for x in outputs]
        if self.copied:
            inputs = [x.contiguous() if i in self.copied else x for i, x in enumerate(inputs)]
        addresses = [*map(Tensor.data_ptr, (*inputs, *outputs))]
        if masks:
            masks = *masks[:3], *[None if x is None else x.contiguous() for x in masks[3:]]
            addresses += [0 if x is None else x.data_ptr() for x in masks]
            # The library takes earlier tokens for padding, but a forgotten 0 is likelier. On a GPU,
            # looking would stall the stream.
            if gpu < 0 and any(x is not None and x[0] != 0 for x in masks[3:5]):
                raise ValueError("cu_seqlens must rise from 0")
        size = self.workspace_bytes
        while True:
            workspace = self.empty((size,), (1,), torch.uint8)
            packed = self.addresses.pack(_executor(gpu), workspace.data_ptr(), size, *addresses)
            result = c_api.flash_attention(self.layout, packed)
            if result == 0:
                return outputs
            if result < 0:
                raise _error(result)
            self.workspace_bytes = size = result


def run_softmax(output: Tensor, tensors: dict[str, Tensor | None], options: Options) -> Tensor:
    """Fills `output`, which is among `tensors`. Their slots are as in record.h."""
    gpu = output.get_device()
    if gpu >= 0 and gpu != torch._C._cuda_getDevice():
        with torch.cuda.device(gpu):
            return run_softmax(output, tensors, options)
    if output.numel() > 0 and (result := c_api.flash_softmax(*record(tensors, options, gpu))):
        raise _error(result)
    return output
