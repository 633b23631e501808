"""What a worker process does: it gets a case's peers ready, and later times them in turn."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from statistics import median
from typing import Any

import torch
import torch._functorch.config

from .cases import Case
from .peers import PEERS, is_ours
from .problems import Attention, Pass, Softmax, passes_of, problem_of
from .times import Times

ROUNDS = 3
REST_SECONDS = 0.06  # a busy GPU meets its power limit, and this lets its clock recover
REPLAY_MS, HOST_MS = 20, 200  # the length of one turn on a GPU, and on the host
FEWEST_CALLS = 3  # in one turn
FLUSH_BYTES, FLUSH_MS = 256 << 20, 0.1  # several times L2, and roughly how long zeroing it takes
CROWDED_REPLAYS, SPIN_BYTES = 8, 200 << 10  # its shared memory keeps other blocks off its SM
SPIN = """extern "C" __global__ void spin(double clocks) {
  for (long long start = clock64(); clock64() - start < clocks;) {}
}"""
CLOCKS_PER_MS = 3e6  # no card is faster

Timer = Callable[[], float]  # takes one turn, and gives its milliseconds


@cache
def flush_buffer() -> torch.Tensor:
    return torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")


class GraphTimer:
    """Replays a pass from a CUDA graph, so that the host's time to launch it is never measured."""

    def __init__(self, function: Pass) -> None:
        self.function = function  # it owns the tensors that the graph reads
        self.flush, self.graph = flush_buffer(), torch.cuda.CUDAGraph()
        function()
        with torch.cuda.graph(self.graph, stream=torch.cuda.current_stream()):
            function()
        self.rough_ms = min(self.replay(2))

    def replay(self, count: int) -> list[float]:
        starts = [torch.cuda.Event(enable_timing=True) for _ in range(count)]
        stops = [torch.cuda.Event(enable_timing=True) for _ in range(count)]
        for start, stop in zip(starts, stops, strict=True):
            self.flush.zero_()
            start.record()
            self.graph.replay()
            stop.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(stop) for start, stop in zip(starts, stops, strict=True)]

    def __call__(self) -> float:
        time.sleep(REST_SECONDS)
        return median(self.replay(max(FEWEST_CALLS, int(REPLAY_MS / (self.rough_ms + FLUSH_MS)))))


@cache
def spinner() -> Any:
    card: Any = torch.cuda.get_device_properties()
    size = min(SPIN_BYTES, card.shared_memory_per_block_optin)
    kernel = torch.cuda._compile_kernel(SPIN, "spin")
    kernel.set_shared_memory_config(size)
    return partial(kernel, shared_mem=size)


class CrowdedTimer(GraphTimer):
    """Replays back to back, with no flush, while a block on another stream holds one SM."""

    def __call__(self) -> float:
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
        ended_early = other.query()
        other.synchronize()
        if ended_early:
            raise RuntimeError("the replays outlasted the other stream's kernel, or waited for it")
        return float(start.elapsed_time(stop)) / CROWDED_REPLAYS


def wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def host_ms(function: Pass) -> float:
    """The median time that a call keeps the host busy. The GPU is idle when each call starts."""
    times: list[float] = []
    deadline = time.perf_counter() + HOST_MS / 1e3
    while len(times) < FEWEST_CALLS or time.perf_counter() < deadline:
        wait_for_gpu()
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return 1e3 * median(times)


def timer_for(case: Case, function: Pass) -> Timer:
    if case.on_cpu or case.section == "overhead":
        return partial(host_ms, function)
    return (CrowdedTimer if case.section == "crowded" else GraphTimer)(function)


def take_turns(timers: dict[str, list[Timer]]) -> dict[str, list[float]]:
    """For each peer and pass, the median of its rounds."""
    turns = [timer for own in timers.values() for timer in own]
    rounds = [{timer: timer() for timer in turns} for _ in range(ROUNDS)]
    return {name: [median(r[timer] for r in rounds) for timer in timers[name]] for name in timers}


@contextmanager
def one_thread(wanted: bool) -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1 if wanted else threads)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def passes(problem: Attention | Softmax, name: str) -> list[Pass]:
    return passes_of(PEERS[name].function_for(problem), problem.inputs, problem.d_out)


@cache
def prepare(case: Case, name: str) -> str:
    """Lets a peer compile, or checks ours and returns why it is wrong.

    An exception is not cached, so `measure` tries again when it has the GPU's memory to itself.
    """
    problem = problem_of(case)
    if is_ours(name):
        function = PEERS[name].function_for(problem)
        if name == "flash-no-bias" and isinstance(problem, Attention):
            problem.bias = None
        with one_thread(not case.on_cpu):  # the other cores have their own workers
            return problem.check(function)
    for run in passes(problem, name):
        run()
    return ""


def measure(case: Case, names: Sequence[str]) -> Times:
    """Each pass's work, each peer's times, and why any peer has none."""
    problem, timers, errors = problem_of(case), {}, {}
    for name in names:
        try:
            if failure := prepare(case, name):
                errors[name] = failure
            else:
                timers[name] = [timer_for(case, run) for run in passes(problem, name)]
        except Exception as error:
            if is_ours(name) or not isinstance(error, ImportError):
                errors[name] = str(error).partition("\n")[0] or repr(error)
        wait_for_gpu()  # raises if a kernel has crashed, which ends this process's use

    with one_thread(case.section == "overhead"):  # waking threads would swamp what is measured
        return Times(case, problem.work(), take_turns(timers), errors)


def start_worker() -> None:
    torch._functorch.config.donated_buffer = False  # or a compiled backward could run only once
    if torch.cuda.is_available():
        # A backward runs on its forward's stream, and the default stream cannot be captured.
        torch.cuda.set_stream(torch.cuda.Stream())


def run_task(seconds: int, task: Callable[..., Any], *arguments: Any) -> Any:
    """Leaves the GPU idle and its memory free. A task that hangs ends its process."""
    signal.alarm(seconds)
    try:
        return task(*arguments)
    finally:
        wait_for_gpu()
        torch.cuda.empty_cache()
        signal.alarm(0)


def machine() -> tuple[str, str]:
    """The device, and the versions of what runs on it."""
    if not torch.cuda.is_available():
        return f"CPU, {torch.get_num_threads()} threads", f"PyTorch {torch.__version__}"
    versions = f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    return torch.cuda.get_device_name(), versions
