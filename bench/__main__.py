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
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

from . import tables, times
from .cases import SECTIONS, SETS, Case
from .measure import machine, measure, prepare, run_task, start_worker
from .peers import PEERS, is_ours
from .times import Times

MOST_WORKERS = 12  # each holds a CUDA context and one case's tensors


class Worker:
    """A process. A case stays with one, because that is where its compiled kernels are."""

    def __init__(self, timeout: int) -> None:
        self.timeout = timeout
        self.start()

    def start(self) -> None:
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_worker)

    def submit(self, task: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return self.process.submit(run_task, self.timeout, task, *arguments)

    def run(self, task: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self.submit(task, *arguments).result()
        except Exception:  # a crashed kernel leaves its whole process unusable
            self.process.shutdown()
            self.start()
            raise

    def measure(self, case: Case, names: list[str]) -> Any:
        with suppress(Exception):  # the fault may be another case's, so a new process tries again
            return self.run(measure, case, names)
        try:
            return self.run(measure, case, names)
        except Exception as error:
            why = f"the case crashed, or took over {self.timeout} s: {error}".partition("\n")[0]
            return Times(case, [], {}, {case.ours: why})


def parse_arguments() -> argparse.Namespace:
    peers = [name for name in PEERS if name != "flash"]
    on_cpu, has_gpu = ["cpu", "cpu-decode", "overhead"], torch.cuda.device_count() > 0
    sections = [name for name in SECTIONS if not SETS[name][0].on_cpu] if has_gpu else on_cpu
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
    if not has_gpu and set(arguments.sections) - set(on_cpu):
        parser.error(f"without a GPU, the sections are {', '.join(on_cpu)}")
    if arguments.timeout < 1:
        parser.error("--timeout must be at least 1")
    cases = []
    for section in arguments.sections:
        matching = [case for case in SETS[section] if arguments.match in case.label]
        if section == "overhead" and not has_gpu:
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
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # no pool inside each worker
    count = max(1, min((os.cpu_count() or 1) - 1, MOST_WORKERS))
    workers = [Worker(timeout) for _ in range(count)]
    # The masks share a worker, so that FlexAttention compiles once.
    masks = {case: workers[-1] for case in cases if case.section == "masks"}
    others = workers[:-1] if masks and count > 1 else workers
    return {case: masks.get(case, others[i % len(others)]) for i, case in enumerate(cases)}


def current_commit() -> str:
    command = "git describe --always --dirty || echo unknown"
    output = subprocess.run(command, shell=True, capture_output=True, cwd=Path(__file__).parent)
    return output.stdout.decode().strip()


def changes(lines: list[Times], records: dict[Case, Times]) -> list[str]:
    """Each one's speed now over its earlier speed. A peer's shows how far two runs differ."""
    ratios: dict[tuple[str, str], list[list[float]]] = {}
    for t in lines:
        then = records[t.case].ms if t.case in records else {}
        for name in (name for name in t.ms if name in then and name not in t.recorded):
            ratio = [a / b for a, b in zip(then[name], t.ms[name], strict=True)]
            ratios.setdefault((t.case.section, name), []).append(ratio)
    return [
        f"- {section}, {name}: {tables.pair(map(geometric_mean, zip(*own, strict=True)))}"
        for (section, name), own in ratios.items()
    ]


def main() -> int:
    began, arguments = time.monotonic(), parse_arguments()

    def report(*words: object) -> None:
        print(f"{time.monotonic() - began:4.0f} s ", *words, file=sys.stderr, flush=True)

    saved = times.load(arguments.out) if arguments.out.exists() else []
    workers = assign_workers(arguments.cases, arguments.timeout)
    machines = [worker.submit(machine) for worker in set(workers.values())]  # starts them all
    device, versions = machines[0].result()
    origin = f"{versions}, commit {arguments.commit or current_commit()}"
    records = {t.case: t for t in times.load(times.PUBLISHED) + saved if t.device == device}
    names = {case: peers_to_run(case, records.get(case), arguments) for case in workers}
    report(f"Checking and compiling {len(workers)} cases")
    wait([workers[case].submit(prepare, case, name) for case in workers for name in names[case]])

    lines: list[Times] = []
    for case, worker in workers.items():
        t = worker.measure(case, names[case])
        ms = ", ".join(f"{name} {tables.pair(passes, '.4f')}" for name, passes in t.ms.items())
        report(case.section, case.label, ms, f"FAILED: {t.errors}" if t.errors else "")
        t.device, t.origin = device, origin
        if case in records:
            t.keep_peers_of(records[case])
        lines.append(t)
        times.save(saved + lines, arguments.out)

    for section, table in tables.all_tables(lines).items():
        print(f"\n## {section}\n\n{table}")
    if ratios := changes(lines, records):
        print("\n## Speed now over the record's, as a geometric mean\n", *ratios, sep="\n")
    print(f"\nTimes: {arguments.out}")
    if find_spec("matplotlib"):
        from .chart import draw

        draw(next(iter(tables.by_section(lines).values())), arguments.out.with_suffix(".png"))
        print(f"Chart: {arguments.out.with_suffix('.png')}")
    return int(any(is_ours(name) for t in lines for name in t.errors))


if __name__ == "__main__":
    sys.exit(main())
