"""Checks flash, times it beside its peers, and writes the results as JSON, tables and a chart.

The peers spend far longer compiling than running. So worker processes first get all the cases
ready at once, and then take turns to be timed, with nothing else running.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, wait
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from . import chart, tables
from .cases import SECTIONS, SETS, Case
from .measure import machine, measure, prepare, run_task, start_worker
from .results import load, recorded_times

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
            return {"ms": {}, "work": [0, 0], "errors": {case.ours: why}}


def parse_arguments() -> argparse.Namespace:
    peers = sorted({name for names in SECTIONS.values() for name in names} - {"flash"})
    on_cpu, has_gpu = ["cpu", "cpu-decode", "overhead"], torch.cuda.device_count() > 0
    sections = [name for name in SECTIONS if not SETS[name][0].on_cpu] if has_gpu else on_cpu
    parser = argparse.ArgumentParser(prog="compare", description=__doc__)
    option = parser.add_argument
    option("--sections", nargs="+", choices=SETS, default=sections)
    option("--peers", nargs="*", choices=peers, default=peers, help="run only these")
    option("--recorded", nargs="+", choices=peers, default=[], help="use their records, if any")
    option("--match", default="", help="only cases whose label contains this")
    option("--limit", type=int, help="only the first few cases of each section")
    option("--timeout", type=int, default=600, help="seconds before a case counts as hung")
    option("--commit", help="the commit to record, where there is no git checkout")
    option("--out", type=Path, default=Path("compare.json"), help="the JSON file")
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


def contenders(case: Case, device: str, arguments: argparse.Namespace) -> list[str]:
    recorded = set(arguments.recorded) & set(recorded_times(case, device))
    chosen = {case.ours, *arguments.peers} - recorded
    return [name for name in SECTIONS[case.section] if name in chosen]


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


def save(run: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(run, indent=1) + "\n")
    partial.replace(path)


def main() -> int:
    began, arguments = time.monotonic(), parse_arguments()

    def report(*words: object) -> None:
        print(f"{time.monotonic() - began:4.0f} s ", *words, file=sys.stderr, flush=True)

    workers = assign_workers(arguments.cases, arguments.timeout)
    machines = [worker.submit(machine) for worker in set(workers.values())]  # starts them all
    run = machines[0].result() | {"commit": arguments.commit or current_commit(), "rows": []}
    names = {case: contenders(case, run["device"], arguments) for case in workers}
    report(f"Checking and compiling {len(workers)} cases")
    wait([workers[case].submit(prepare, case, name) for case in workers for name in names[case]])

    for case, worker in workers.items():
        row = asdict(case) | worker.measure(case, names[case])
        times = {name: [round(ms, 4) for ms in passes] for name, passes in row["ms"].items()}
        report(case.section, case.label, times, f"FAILED: {row['errors']}" if row["errors"] else "")
        run["rows"].append(row)
        save(run, arguments.out)

    results = load([arguments.out])
    for section, table in tables.by_section(results).items():
        print(f"\n## {section}\n\n{table}")
    print(f"\nResults: {arguments.out}")
    if picture := chart.draw(results):
        arguments.out.with_suffix(".svg").write_text(picture, "utf-8")
        print(f"Chart: {arguments.out.with_suffix('.svg')}")
    return int(any(name.startswith("flash") for row in run["rows"] for name in row["errors"]))


if __name__ == "__main__":
    sys.exit(main())
