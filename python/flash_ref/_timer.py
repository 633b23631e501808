"""The timers of `verify` and of the benchmark, for the current device."""

import time
from collections.abc import Callable

import torch

FLUSH_BYTES = 256 << 20  # several times the size of L2


def wait_for_gpu() -> None:
    """For every stream, since a function may use its own."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def host_ms(work: Callable[[], object]) -> tuple[float, float]:
    """How long a call keeps the host busy, and how much longer it keeps an idle GPU busy."""
    wait_for_gpu()
    began = time.perf_counter()
    work()
    returned = time.perf_counter()
    wait_for_gpu()
    return 1000 * (returned - began), 1000 * (time.perf_counter() - returned)


def stream_ms(work: Callable[[], object], runs: int) -> list[float]:
    """Each run's time on the current stream.

    Clearing a buffer first empties L2, and keeps the GPU busy while the host launches the run.
    """
    flush = torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
    for start, stop in events:
        flush.zero_()
        start.record()
        work()
        stop.record()
    wait_for_gpu()
    return [start.elapsed_time(stop) for start, stop in events]
