"""What a worker process does: it gets a case's peers ready, and later times them in turn."""

import math
import signal
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from statistics import median
from typing import Any

import torch
import torch._functorch.config

from flash_ref._timer import host_ms, stream_ms, wait_for_gpu

from .cases import Case
from .peers import PEERS, is_ours
from .problems import Pass, passes_of, problem_of
from .times import Times

REST_SECONDS = 0.06  # a busy GPU meets its power limit, and this lets its clock recover
REPLAY_MS, HOST_MS = 20, 200  # the length of one turn on a GPU, and on the host
FEWEST_CALLS = 3  # in one turn
FLUSH_MS = 0.1  # roughly how long it takes to empty L2
CROWDED_REPLAYS, SPIN_BYTES = 8, 200 << 10  # its shared memory keeps other blocks off its SM
SPIN = """extern "C" __global__ void spin(double clocks) {
  for (long long start = clock64(); clock64() - start < clocks;) {}
}"""
CLOCKS_PER_MS = 3e6  # no card is faster
ALL_THREADS = torch.get_num_threads()

Timer = Callable[[], float]  # takes one turn, and gives its milliseconds


class Graph:
    """A pass as a CUDA graph, so that the host's time to launch it is never measured."""

    def __init__(self, function: Pass) -> None:
        self.function, self.graph = function, torch.cuda.CUDAGraph()  # the first owns the tensors
        function()
        with torch.cuda.graph(self.graph, stream=torch.cuda.current_stream()):
            function()
        self.rough_ms = min(stream_ms(self.graph.replay, 2))

    def idle_turn(self) -> float:
        time.sleep(REST_SECONDS)
        runs = max(FEWEST_CALLS, int(REPLAY_MS / (self.rough_ms + FLUSH_MS)))
        return median(stream_ms(self.graph.replay, runs))

    def crowded_turn(self) -> float:
        """Replays back to back, with no flush, while a block on another stream holds one SM."""
        other = torch.cuda.Stream(priority=-1)  # from another pool than the worker's own
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        spin_ms = REPLAY_MS + 3 * CROWDED_REPLAYS * self.rough_ms
        time.sleep(REST_SECONDS)
        spinner()(args=[spin_ms * CLOCKS_PER_MS], stream=other)
        time.sleep(0.002)  # so that it has its SM
        self.graph.replay()  # the host queues the rest meanwhile
        start.record()
        for _ in range(CROWDED_REPLAYS):
            self.graph.replay()
        stop.record()
        stop.synchronize()
        if other.query():
            raise RuntimeError("the replays outlasted the other stream's kernel, or waited for it")
        other.synchronize()
        return float(start.elapsed_time(stop)) / CROWDED_REPLAYS


@cache
def spinner() -> Any:
    card: Any = torch.cuda.get_device_properties()
    size = min(SPIN_BYTES, card.shared_memory_per_block_optin)
    kernel = torch.cuda._compile_kernel(SPIN, "spin")
    kernel.set_shared_memory_config(size)
    return partial(kernel, shared_mem=size)


def host_turn(function: Pass) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + HOST_MS / 1e3
    while len(times) < FEWEST_CALLS or time.perf_counter() < deadline:
        times.append(host_ms(function)[0])
    return median(times)


def timer_for(case: Case, function: Pass) -> Timer:
    if case.on_cpu or case.section == "overhead":
        return partial(host_turn, function)
    return Graph(function).crowded_turn if case.section == "crowded" else Graph(function).idle_turn


def take_turns(timers: dict[str, list[Timer]]) -> dict[str, list[float]]:
    """For each peer and pass, the median of three rounds.

    That lies between the first two, so where they agree within 1% the third is left out.
    """
    turns = {timer: [timer()] for own in timers.values() for timer in own}
    for _ in range(2):
        for timer, ms in turns.items():
            if len(ms) == 1 or not math.isclose(*ms, rel_tol=0.01):
                ms.append(timer())
    return {name: [median(turns[timer]) for timer in own] for name, own in timers.items()}


@cache
def prepare(case: Case, name: str) -> str:
    """Lets a peer compile, or checks ours and returns why it is wrong.

    An exception is not cached, so `measure` tries again when it has the GPU's memory to itself.
    """
    problem = problem_of(case)
    function = PEERS[name].function_for(problem)
    if is_ours(name):
        return problem.check(function, with_bias=name != "flash-no-bias")
    for run in passes_of(function, problem.inputs, problem.d_out):
        run()
    return ""


def measure(case: Case, names: Sequence[str]) -> Times:
    """Each pass's work, each peer's times, and why any peer has none."""
    problem, timers, errors = problem_of(case), {}, {}
    for name in names:
        try:
            if failure := prepare(case, name):
                errors[name] = failure
                continue
            passes = passes_of(PEERS[name].function_for(problem), problem.inputs, problem.d_out)
            timers[name] = [timer_for(case, run) for run in passes]
        except Exception as error:
            if is_ours(name) or not isinstance(error, ImportError):
                errors[name] = str(error).partition("\n")[0] or repr(error)
        wait_for_gpu()  # raises if a kernel has crashed, which ends this process's use
    return Times(case, problem.work(), take_turns(timers), errors)


def run_task(seconds: int, task: Callable[..., Any], case: Case, *arguments: Any) -> Any:
    """Leaves the GPU idle and its memory free. A task that hangs ends its process."""
    signal.alarm(seconds)
    torch._functorch.config.donated_buffer = False  # or a compiled backward could run only once
    torch.set_num_threads(ALL_THREADS if case.on_cpu else 1)  # the other cores have other workers
    if torch.cuda.is_available() and torch.cuda.current_stream() == torch.cuda.default_stream():
        # A backward runs on its forward's stream, and the default stream cannot be captured.
        torch.cuda.set_stream(torch.cuda.Stream())
    try:
        return task(case, *arguments)
    finally:
        wait_for_gpu()
        torch.cuda.empty_cache()
        signal.alarm(0)
