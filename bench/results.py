"""Reads the JSON of one or more runs, and adds the recorded times of peers that did not run."""

import csv
import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from .cases import CASES, Case

# One run of every peer, on this card. docs/performance.md gives their versions.
RECORD = Path(__file__).with_name("peers-h100.csv")
RECORDED_DEVICE = "NVIDIA H100 80GB HBM3"

PASSES = "Forward", "Backward"
TITLES = {
    "flash": "flash",
    "flash-cuda": "flash, cuda back end",
    "flash-no-bias": "flash, no bias",
    "fa3": "FA3",
    "fa4": "FA4",
    "cudnn": "cuDNN",
    "fa2": "FA2",
    "flex-fa4": "FlexAttention on FA4",
    "flex": "FlexAttention",
    "compiled": "torch.compile",
    "eager": "PyTorch, eager",
    "efficient": "PyTorch, memory-efficient",
    "by-hand": "PyTorch, by hand",
    "pytorch": "PyTorch",
}


@dataclass
class Result:
    case: Case
    origin: str  # the device and the commit
    work: list[float]  # each pass's FLOPs, or bytes for softmax
    live: dict[str, list[float]]  # each contender's milliseconds in this run
    record: dict[str, list[float]]
    errors: dict[str, str]

    @property
    def ms(self) -> dict[str, list[float]]:
        return self.record | self.live

    def is_recorded(self, name: str) -> bool:
        return name in self.record and name not in self.live

    def rate(self, name: str, direction: int) -> float:
        """TFLOP/s, or TB/s for softmax."""
        return self.work[direction] / self.ms[name][direction] / 1e9


def names_in(results: Sequence[Result]) -> list[str]:
    return [name for name in TITLES if any(name in r.ms or name in r.errors for r in results)]


def peers_in(results: Sequence[Result]) -> list[str]:
    return [name for name in names_in(results) if not name.startswith("flash")]


def title(name: str, results: Sequence[Result]) -> str:
    """A contender's name in a table or a chart, which says whether its times are recorded ones."""
    recorded = [r.is_recorded(name) for r in results if name in r.ms]
    if not any(recorded):
        return TITLES[name]
    return TITLES[name] + (" (recorded)" if all(recorded) else " (partly recorded)")


def recorded_times(case: Case, device: str) -> dict[str, list[float]]:
    return {
        row["contender"]: [float(ms) for ms in (row["fwd_ms"], row["bwd_ms"]) if ms]
        for row in csv.DictReader(RECORD.read_text().splitlines())
        if (device, row["section"], row["case"]) == (RECORDED_DEVICE, case.section, case.label)
    }


def load(paths: Sequence[Path]) -> list[Result]:
    """In the order of CASES. A case in a later file replaces the same case in an earlier one."""
    results = {}
    for path in paths:
        run = json.loads(path.read_text())
        origin = f"{run['device']}, PyTorch {run['pytorch']}, commit {run['commit']}"
        for row in run["rows"]:
            case = Case(**{key.name: row[key.name] for key in fields(Case) if key.name in row})
            record = recorded_times(case, run["device"])
            results[case] = Result(case, origin, row["work"], row["ms"], record, row["errors"])
    return [results[case] for case in CASES if case in results]
