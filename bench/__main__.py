"""Checks flash, times it beside its peers, and writes the times as CSV, tables and a chart.

The peers spend far longer compiling than running. So worker processes first get all the cases
ready at once, and then take turns to be timed, with nothing else running.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, wait
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from . import tables, times
from .cases import SECTIONS, SETS, Case
from .measure import measure, prepare, run_task
from .peers import PEERS, is_ours
from .times import Times

MOST_WORKERS = 12  # each holds a CUDA context and one case's tensors
HAS_GPU = torch.cuda.device_count() > 0


class Worker:
    """A process. A case stays with one, because that is where its compiled kernels are."""

    def __init__(self, timeout: int) -> None:
        self.timeout, self.process = timeout, self.new_process()

    def new_process(self) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def submit(self, task: Callable[..., Any], case: Case, *arguments: Any) -> Future[Any]:
        return self.process.submit(run_task, self.timeout, task, case, *arguments)

    def measure(self, case: Case, names: list[str]) -> Any:
        for _ in range(2):  # the fault may be another case's, so a new process tries again
            try:
                return self.submit(measure, case, names).result()
            except Exception as error:  # a crashed kernel leaves its whole process unusable
                why = f"the case crashed, or took over {self.timeout} s: {error}"
                self.process.shutdown()
                self.process = self.new_process()
        return Times(case, [], {}, {case.ours: why.partition("\n")[0]})


def parse_arguments() -> argparse.Namespace:
    peers, on_cpu = [name for name in PEERS if name != "flash"], ["cpu", "cpu-decode", "overhead"]
    sections = [name for name in SECTIONS if not SETS[name][0].on_cpu] if HAS_GPU else on_cpu
    parser = argparse.ArgumentParser(prog="make compare", description=__doc__)
    option = parser.add_argument
    option("--sections", nargs="+", choices=SETS, default=sections)
    option("--peers", nargs="*", choices=peers, default=peers, help="only these, or none")
    option("--recorded", nargs="+", choices=peers, default=[], help="use their records, if any")
    option("--match", default="", help="only cases whose label contains this")
    option("--limit", type=int, help="only the first few cases of each section")
    option("--timeout", type=int, default=600, help="seconds before a case counts as hung")
    option("--commit", help="the commit to record, where there is no git checkout")
    option("--out", type=Path, default=Path("compare.csv"), help="the CSV file to update")
    arguments = parser.parse_args()
    if not HAS_GPU and set(arguments.sections) - set(on_cpu):
        parser.error(f"without a GPU, the sections are {', '.join(on_cpu)}")
    if arguments.timeout < 1:
        parser.error("--timeout must be at least 1")
    cases = []
    for section in arguments.sections:
        matching = [case for case in SETS[section] if arguments.match in case.label]
        if section == "overhead" and not HAS_GPU:
            matching = matching[:1]  # a CPU call waits for its work, so only the tiny one tells
        cases += matching[: arguments.limit]
    arguments.cases = list(dict.fromkeys(cases))
    if not arguments.cases:
        parser.error("no case is left to compare")
    return arguments


def peers_to_run(case: Case, record: Times | None, arguments: argparse.Namespace) -> list[str]:
    spared = set(arguments.recorded) & set(record.ms if record else ())
    chosen = {case.ours, *(set(arguments.peers) - spared)}
    return [n for n, peer in PEERS.items() if n in chosen and case.section in peer.sections.split()]


def assign_workers(cases: list[Case], timeout: int) -> dict[Case, Worker]:
    """The masks share a worker, so that FlexAttention compiles once."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # no pool inside each worker
    count = max(1, min((os.cpu_count() or 1) - 1, MOST_WORKERS))
    workers = [Worker(timeout) for _ in range(count)]
    masks = {case: workers[-1] for case in cases if case.section == "masks"}
    others = workers[:-1] if masks and count > 1 else workers
    return {case: masks.get(case, others[i % len(others)]) for i, case in enumerate(cases)}


def device_of(case: Case) -> str:
    on_gpu = HAS_GPU and not case.on_cpu
    return torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"


def versions(commit: str | None) -> str:
    describe = "git describe --always --dirty 2>/dev/null || echo unknown"
    cudnn = f"cuDNN {torch.backends.cudnn.version()}, " if HAS_GPU else ""
    return f"PyTorch {torch.__version__}, {cudnn}commit {commit or subprocess.getoutput(describe)}"


def main() -> int:
    began, arguments = time.monotonic(), parse_arguments()

    def report(*words: object) -> None:
        print(f"{time.monotonic() - began:4.0f} s ", *words, file=sys.stderr, flush=True)

    saved = times.load(arguments.out) if arguments.out.exists() else []
    earlier = times.load(times.PUBLISHED) + saved
    records = {t.case: t for t in earlier if t.device == device_of(t.case)}
    workers = assign_workers(arguments.cases, arguments.timeout)
    names = {case: peers_to_run(case, records.get(case), arguments) for case in workers}
    report(f"Checking and compiling {len(workers)} cases")
    jobs = [workers[case].submit(prepare, case, name) for case in workers for name in names[case]]
    origin = versions(arguments.commit)
    wait(jobs)

    lines: list[Times] = []
    for case, worker in workers.items():
        t = worker.measure(case, names[case])
        ms = ", ".join(f"{name} {tables.pair(passes, '.4f')}" for name, passes in t.ms.items())
        report(case.section, case.label, ms, f"FAILED: {t.errors}" if t.errors else "")
        t.device, t.origin = device_of(case), origin
        if case in records:
            t.keep_peers_of(records[case])
        lines.append(t)
        times.save(saved + lines, arguments.out)

    for section, table in tables.all_tables(lines).items():
        print(f"\n## {section}\n\n{table}")
    if ratios := tables.changes(lines, records):
        print("\n## Speed now over the record's, as a geometric mean\n", *ratios, sep="\n")
    print(f"\nTimes: {arguments.out}")
    if find_spec("matplotlib"):
        from .chart import draw

        draw(next(iter(tables.by_section(lines).values())), arguments.out.with_suffix(".png"))
        print(f"Chart: {arguments.out.with_suffix('.png')}")
    return int(any(is_ours(name) for t in lines for name in t.errors))


if __name__ == "__main__":
    sys.exit(main())
