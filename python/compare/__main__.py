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
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from . import chart, tables
from .cases import CASES, SECTIONS, Case
from .measure import machine, measure, prepare, tidily
from .results import load

WORKERS = {"dense": 6, "softmax": 2}  # any other section has one


def parse_arguments() -> argparse.Namespace:
    peers = sorted({name for names in SECTIONS.values() for name in names} - {"flash"})
    on_gpu = [section for section in SECTIONS if section != "cpu"]
    sections = on_gpu if torch.cuda.device_count() else ["cpu", "overhead"]
    parser = argparse.ArgumentParser(prog="compare", description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=sections)
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--match", default="", help="only cases whose label contains this")
    parser.add_argument("--limit", type=int, help="only the first few cases of each section")
    parser.add_argument("--commit", help="the commit to record, where there is no git checkout")
    parser.add_argument("--out", type=Path, default=Path("compare.json"), help="the JSON file")
    arguments = parser.parse_args()
    if not torch.cuda.device_count() and set(arguments.sections) - set(sections):
        parser.error("without a GPU, the sections are cpu and overhead")
    arguments.cases = []
    for section in arguments.sections:
        matching = [c for c in CASES if c.section == section and arguments.match in c.label]
        if section == "overhead" and not torch.cuda.device_count():
            matching = matching[:1]  # a CPU call waits for its work, so only the tiny one tells
        arguments.cases += matching[: arguments.limit]
    if not arguments.cases:
        parser.error("no case is left to compare")
    return arguments


def current_commit() -> str:
    command = "git describe --always --dirty || echo unknown"
    output = subprocess.run(command, shell=True, capture_output=True, cwd=Path(__file__).parent)
    return output.stdout.decode().strip()


def assign_workers(cases: list[Case]) -> dict[Case, ProcessPoolExecutor]:
    """A case stays with one process, because that is where its compiled kernels are."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # no pool inside each worker
    spawn = multiprocessing.get_context("spawn")
    pools = [ProcessPoolExecutor(1, spawn) for _ in range(max(1, (os.cpu_count() or 1) - 1))]
    slots = [(case.section, i % WORKERS.get(case.section, 1)) for i, case in enumerate(cases)]
    order = list(dict.fromkeys(slots))
    return {case: pools[order.index(slots[i]) % len(pools)] for i, case in enumerate(cases)}


def save(run: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(run, indent=1) + "\n")
    partial.replace(path)


def main() -> int:
    arguments = parse_arguments()
    workers = assign_workers(arguments.cases)
    chosen = "flash", *arguments.peers
    names = {case: [name for name in SECTIONS[case.section] if name in chosen] for case in workers}

    print(f"Checking and compiling {len(workers)} cases", file=sys.stderr)
    ready = {case: workers[case].submit(tidily, prepare, case, names[case]) for case in workers}
    run = workers[arguments.cases[0]].submit(machine).result()
    run |= {"commit": arguments.commit or current_commit(), "rows": []}
    wait(ready.values())

    for case, worker in workers.items():
        row: dict[str, Any] = asdict(case) | {"ms": {}, "work": [0, 0]}
        try:
            row["errors"] = ready[case].result()
            usable = [name for name in names[case] if name not in row["errors"]]
            row |= worker.submit(tidily, measure, case, usable).result()
        except Exception as error:  # one lost case must not cost the others
            row["errors"] = {"flash": repr(error)}
        times = {name: [round(ms, 4) for ms in passes] for name, passes in row["ms"].items()}
        print(case.section, case.label, times, row["errors"] or "", file=sys.stderr, flush=True)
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
