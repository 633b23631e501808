"""`make judge` for a Python function: the same trials, judged by the same rule, then timed."""

import ctypes
import itertools
import math
import statistics
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

import flash_ref

from ._check import on_host
from ._library import DTYPES, Options, ask, record

Results = dict[str, Tensor]
Attention = Callable[[Tensor, Tensor, Tensor, bool, float], Tensor | tuple[Tensor, Tensor]]

_GUARD_ELEMENTS = 1 << 16
_FLUSH_BYTES = 256 << 20
_SYNC_MS = 0.05  # more than it takes to launch work on an idle GPU and to learn that it has ended


@dataclass
class Verification:
    """What `verify` found. It is true if every trial passed."""

    trial: str = ""  # the one that failed
    fault: str = ""
    cause: str = ""
    ms: dict[str, float] = field(default_factory=dict)  # for "forward" and "backward"
    our_ms: dict[str, float] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return not self.fault


class _TrialError(Exception):
    """Holds a fault and its likely cause."""


def _wait(device: torch.device) -> None:
    """For every stream, since a function may use its own."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class _Trial:
    """One of support/check/trials.h's, and a function's two passes on its inputs."""

    def __init__(self, index: int, like: Tensor, timed: tuple[int, ...], earlier: Any) -> None:
        trial = ask("flash_trial", index, like.shape[-1], DTYPES.index(like.dtype), *timed)
        self.name, self.is_last, self.causal = trial["name"], trial["is_last"], trial["causal"]
        self.scale, self.shape, self.device = float(trial["scale"]), trial["shape"], like.device
        self.inputs: list[Tensor] = []  # Q, K, V and dO
        for i, address in enumerate(trial["inputs"]):
            values = torch.empty(self.shape, dtype=like.dtype, device="cpu")
            ctypes.memmove(values.data_ptr(), address, values.nbytes)
            x = earlier.inputs[i] if trial["refills"] else self.guarded(like)
            x.detach().copy_(values)
            self.inputs.append(x.requires_grad_(like.requires_grad and i < 3))
        self.is_judged = True
        self.originals = [x.detach().clone() for x in self.inputs]
        _wait(self.device)

    def guarded(self, like: Tensor) -> Tensor:
        """Room for an input, between NaNs that spoil the result of a stray read."""
        memory = like.new_full((math.prod(self.shape) + 2 * _GUARD_ELEMENTS,), math.nan)
        return memory[_GUARD_ELEMENTS:-_GUARD_ELEMENTS].view(self.shape).detach()

    def forward(self, fn: Attention) -> Results:
        q, k, v, _ = self.inputs
        result = fn(q, k, v, self.causal, self.scale)
        o, lse = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
        if not isinstance(o, Tensor) or o.shape != q.shape:
            got = list(o.shape) if isinstance(o, Tensor) else type(o).__name__
            raise _TrialError(f"It returned {got}", "It must return O, shaped like q, or (O, LSE).")
        if lse is not None and not (isinstance(lse, Tensor) and lse.shape == q.shape[:3]):
            raise _TrialError("Its second result is not LSE", "LSE is [batch, heads, seq].")
        return {"O": o} if lse is None else {"O": o, "LSE": lse}

    def backward(self, o: Tensor) -> Results:
        *qkv, d_o = self.inputs
        gradients = torch.autograd.grad(o, qkv, d_o, retain_graph=True, materialize_grads=True)
        return dict(zip(("dQ", "dK", "dV"), gradients, strict=True))

    def judge(self, results: Results) -> Results:
        """Raises unless they pass. Returns copies, since a function may use its buffers again."""
        _wait(self.device)
        if not all(map(torch.equal, self.inputs, self.originals)):
            raise _TrialError("It changed an input", "Inputs must be left as they are.")
        if self.is_judged:
            as_heads = {name: on_host(x).flatten(0, 1)[None] for name, x in results.items()}
            fault = ask("flash_judge", *record({**as_heads}, Options(self.scale)))
            if fault["what"]:
                raise _TrialError(fault["what"], fault["cause"])
        return {name: x.detach().clone() for name, x in results.items()}

    def run(self, fn: Attention) -> dict[str, float]:
        """Raises unless the function passes. The last trial gives each pass's milliseconds."""
        *_, v, d_o = self.inputs
        ms, results = {}, self.forward(fn)
        passed = self.judge(results)
        if self.is_last:
            ms["forward"] = self.time(partial(self.forward, fn), v, passed)
            results = self.forward(fn)  # because V has been written to
            _wait(self.device)
        if results["O"].requires_grad:
            passed = self.judge(results | self.backward(results["O"]))
            if self.is_last:
                ms["backward"] = self.time(partial(self.backward, results["O"]), d_o, passed)
        return ms

    def time(self, work: Callable[[], Results], linear: Tensor, passed: Results) -> float:
        """Times a pass, and judges the timed call whose results are furthest from `passed`.

        The input `linear` is negated before each call, so that no call can repeat the one before.
        That negates every result but LSE, exactly.
        """
        sign, furthest, distance = 1, passed, 0.0

        def call(timer: Callable[..., tuple[Any, Results]]) -> Any:
            nonlocal sign, furthest, distance
            sign = -sign
            linear.detach().neg_()
            _wait(self.device)
            ms, results = timer(work, self.device)
            results = {n: x.detach() * (1 if n == "LSE" else sign) for n, x in results.items()}
            for name in results:
                gap = (results[name] - passed[name]).abs().nan_to_num(math.inf).max().item()
                if gap > distance:
                    furthest, distance = results, gap
            return ms

        times: list[float] = []
        while len(times) < 22 and sum(times[1:]) < 300:  # the first one warms up
            ms, after_return = call(_host_ms)
            if self.device.type == "cuda":
                on_stream = call(_stream_ms)
                # The events are more exact, but see no other stream. If the GPU stayed busy for
                # longer than they show, the host's clock counts.
                ms = ms if after_return > 1.1 * on_stream + _SYNC_MS else on_stream
            times.append(ms)
        linear.detach().mul_(sign)
        if furthest is not passed:
            self.judge(furthest)
        return statistics.median(times[1:])


def _host_ms(work: Callable[[], Results], device: torch.device) -> tuple[Any, Results]:
    """The time until the device is idle again: from the call's start, and from its return."""
    began = time.perf_counter()
    results = work()
    returned = time.perf_counter()
    _wait(device)
    ended = time.perf_counter()
    return (1000 * (ended - began), 1000 * (ended - returned)), results


def _stream_ms(work: Callable[[], Results], device: torch.device) -> tuple[float, Results]:
    """Clearing a buffer first empties L2, and keeps the GPU busy while the host launches."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    stream = torch.cuda.current_stream(device)
    torch.zeros(_FLUSH_BYTES, dtype=torch.uint8, device=device)
    start.record(stream)
    results = work()
    stop.record(stream)
    _wait(device)
    return start.elapsed_time(stop), results


def _ours(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    return flash_ref.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale)


def verify(
    fn: Attention,
    *,
    dim: int = 64,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str | None = None,
    backward: bool = True,
    heads: int | None = None,
    seq: int | None = None,
    causal: bool = False,
) -> Verification:
    """Checks `fn(q, k, v, causal, scale)` against float64, times it beside ours, and prints both.

    q, k and v are contiguous [batch, heads, seq, dim]. `fn` returns O, or O and LSE. Its gradients
    are judged too if autograd can find them, unless `backward` is false.

    device: the GPU if there is one, unless given.
    heads, seq, causal: the last trial, which is timed. 32 and 2048 on a GPU, or else 4 and 512.
    """
    if not callable(fn):
        raise TypeError(f"verify takes a function, not {type(fn).__name__}")
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    on_gpu = device.type == "cuda"
    heads = (32 if on_gpu else 4) if heads is None else heads
    seq = (2048 if on_gpu else 512) if seq is None else seq
    if min(heads, seq, dim) < 1:
        raise ValueError("heads, seq and dim must be at least 1")
    like = torch.zeros(1, 1, 1, dim, dtype=dtype, device=device)
    _ours(like, like, like, False, 1)  # which refuses a dtype or a head size that we cannot judge

    like.requires_grad_(backward)
    print(f"On {device}: {dtype}, dim {dim}")
    trial = None
    with torch.enable_grad():
        for index in itertools.count():
            trial = _Trial(index, like, (heads, seq, bool(causal)), trial)
            row = "{:34}batch {}, heads {}, seq {}".format(trial.name, *trial.shape)
            try:
                ms = trial.run(fn)
            except _TrialError as error:
                result = Verification(trial.name, *error.args)
            except Exception as error:
                traceback.print_exc()
                cause = "Its traceback is above. Does it take this dtype, head size and length?"
                result = Verification(trial.name, f"It raised {error!r}", cause)
            else:
                print(f"  ok    {row}")
                if trial.is_last:
                    break
                continue
            print(f"  FAIL  {row}\n\n{result.fault}.\nLikely cause: {result.cause}")
            return result
        assert trial is not None
        trial.is_judged = False  # ours is only timed
        our_ms = {name: ours for name, ours in trial.run(_ours).items() if name in ms}

    for name, yours in ms.items():
        ours = our_ms[name]
        print(f"  {name:10}yours {yours:.3f} ms, ours {ours:.3f} ms: {yours / ours:.3g} times ours")
    print("Passed." if "backward" in ms else "Passed. Only the forward pass was judged.")
    return Verification(ms=ms, our_ms=our_ms)
