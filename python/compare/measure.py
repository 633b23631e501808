"""A worker process's two jobs: get a case ready, and later time it."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .cases import Case
from .contenders import Attention, Softmax

REST_SECONDS = 0.1  # lets the clock recover from whatever ran last
WARMUP_MS, REPLAY_MS = 5, 40


def graph_ms(function: Callable[[], Any]) -> float:
    """The median of 40 ms of CUDA-graph replays, with the L2 cache flushed before each."""
    from triton.testing import do_bench  # only PyTorch's CUDA builds bring Triton

    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    time.sleep(REST_SECONDS)
    return float(do_bench(graph.replay, WARMUP_MS, REPLAY_MS, return_mode="median"))


def host_ms(function: Callable[[], Any], calls: int) -> float:
    """The median time that a call keeps the host busy. The GPU is idle when each call starts."""
    times = []
    for _ in range(calls):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def milliseconds(case: Case, function: Callable[[], Any]) -> float:
    if case.section != "overhead":
        return host_ms(function, calls=7) if case.section == "cpu" else graph_ms(function)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # waking other threads would swamp what is being measured
    ms = host_ms(function, calls=1000)
    torch.set_num_threads(threads)
    return ms


def problem_of(case: Case) -> Attention | Softmax:
    torch.manual_seed(0)  # so that the tensors timed are the tensors checked
    device = "cuda" if torch.cuda.is_available() and case.section != "cpu" else "cpu"
    return (Softmax if case.section == "softmax" else Attention)(case, device)


def prepare(case: Case, names: Sequence[str]) -> dict[str, str]:
    """Checks our output, and lets the peers compile. Returns why any contender cannot be timed."""
    problem, errors = problem_of(case), {}
    for name in names:
        try:
            if name.startswith("flash"):
                problem.check(name)
            else:
                problem.passes(name).backward()
        except (AssertionError, RuntimeError, ValueError) as error:
            errors[name] = str(error).partition("\n")[0]
    return errors


def measure(case: Case, names: Sequence[str]) -> dict[str, Any]:
    """Each pass's work, and each contender's forward and backward time."""
    problem, times = problem_of(case), {}
    for name in names:
        passes = problem.passes(name)
        forward, backward = (milliseconds(case, run) for run in (passes.forward, passes.backward))
        times[name] = [forward, backward - forward if passes.backward_runs_forward else backward]
    return {"work": problem.work(), "ms": times}


def tidily(job: Callable[..., Any], case: Case, names: Sequence[str]) -> Any:
    """Runs a job, and leaves the GPU idle and its memory free for the other workers."""
    result = job(case, names)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    return result


def machine() -> dict[str, Any]:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    return {
        "device": gpu or f"CPU, {torch.get_num_threads()} threads",
        "pytorch": torch.__version__,
        "cudnn": torch.backends.cudnn.version() if gpu else None,
    }
