"""`make judge` for a Python function: the same trials, judged by the same rule, then timed."""

import ctypes
import itertools
import math
import statistics
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _arguments, _ops
from ._check import on_host
from ._library import DTYPES, Options, ask, record
from ._timer import host_ms, stream_ms, wait_for_gpu

Results = dict[str, Tensor]
Attention = Callable[[Tensor, Tensor, Tensor, bool, float], Tensor | tuple[Tensor, Tensor]]

_GUARD_ELEMENTS = 1 << 16
_TIMED_CALLS, _TIMED_MS = 21, 300  # at most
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


class _Trial:
    """One of support/check/trials.h's, and a function's two passes on its inputs."""

    def __init__(self, index: int, like: Tensor, timed: tuple[int, ...], earlier: Any) -> None:
        trial = ask("flash_trial", index, like.shape[-1], DTYPES.index(like.dtype), *timed)
        self.name, self.is_last, self.causal = trial["name"], trial["is_last"], trial["causal"]
        self.scale, self.shape = float(trial["scale"]), trial["shape"]
        self.inputs: list[Tensor] = []  # Q, K, V and dO
        for i, address in enumerate(trial["inputs"]):
            values = torch.empty(self.shape, dtype=like.dtype, device="cpu")
            ctypes.memmove(values.data_ptr(), address, values.nbytes)
            x = earlier.inputs[i] if trial["refills"] else self.guarded(like)
            x.detach().copy_(values)
            self.inputs.append(x.requires_grad_(like.requires_grad and i < 3))
        self.is_judged = True
        self.originals = [x.detach().clone() for x in self.inputs]
        wait_for_gpu()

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
        wait_for_gpu()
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
            wait_for_gpu()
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

        def call(timer: Callable[..., Any]) -> Any:
            nonlocal sign, furthest, distance
            sign, results = -sign, Results()
            linear.detach().neg_()
            wait_for_gpu()
            ms = timer(lambda: results.update(work()))
            results = {n: x.detach() * (1 if n == "LSE" else sign) for n, x in results.items()}
            for name in results:
                gap = (results[name] - passed[name]).abs().nan_to_num(math.inf).max().item()
                if gap > distance:
                    furthest, distance = results, gap
            return ms

        times: list[float] = []
        while len(times) <= _TIMED_CALLS and sum(times[1:]) < _TIMED_MS:  # the first one warms up
            in_call, after_return = call(host_ms)
            times.append(in_call + after_return)
            # Events are more exact, but see no other stream. So they count unless the GPU stayed
            # busy for longer than they show.
            if linear.is_cuda:
                (on_stream,) = call(partial(stream_ms, runs=1))
                if after_return <= 1.1 * on_stream + _SYNC_MS:
                    times[-1] = on_stream
        linear.detach().mul_(sign)
        if furthest is not passed:
            self.judge(furthest)
        return statistics.median(times[1:])


def _ours(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    checked, _ = _arguments.of_drop_in((q, k, v), None, scale, causal, False)
    o: Tensor = _ops.forward(*checked)
    return o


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
    with torch.enable_grad(), torch.cuda.device(like.get_device()):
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
