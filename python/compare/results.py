"""Reads the JSON of one or more runs, and adds FlashAttention-3's recorded times."""

import csv
import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from .cases import CASES, Case

# FlashAttention-3 does not come with PyTorch. Its times at commit 0251105 were recorded once, on
# this card, beside cuDNN's. Where cuDNN's time has since moved by over 3%, FA3's is scaled with it.
RECORD = Path(__file__).with_name("recorded-h100.csv")
RECORDED_DEVICE = "NVIDIA H100 80GB HBM3"
TOLERATED_DRIFT = 0.03

PASSES = "Forward", "Backward"
TITLES = {
    "flash": "flash",
    "flash-cuda": "flash, cuda rung",
    "flash-no-bias": "flash, no bias",
    "fa3": "FA3 (recorded)",
    "cudnn": "cuDNN",
    "fa2": "FA2",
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
    ms: dict[str, list[float]]
    errors: dict[str, str]

    def rate(self, name: str, direction: int) -> float:
        """TFLOP/s, or TB/s for softmax."""
        return self.work[direction] / self.ms[name][direction] / 1e9


def recorded_fa3(case: Case, cudnn_now: list[float]) -> list[float]:
    keys = "batch", "heads", "kv_heads", "seq", "dim", "causal"
    shape = [case.batch, case.heads, case.kv_heads, case.seq, case.dim, case.mask == "causal"]
    rows = csv.DictReader(RECORD.read_text().splitlines())
    row = next(row for row in rows if [int(row[key]) for key in keys] == shape)
    times = []
    for direction, now in zip(("fwd", "bwd"), cudnn_now, strict=True):
        drift = now / float(row[f"cudnn_{direction}_ms"])
        factor = drift if abs(drift - 1) > TOLERATED_DRIFT else 1
        times.append(factor * float(row[f"fa3_{direction}_ms"]))
    return times


def load(paths: Sequence[Path]) -> list[Result]:
    """In the order of CASES. A case in a later file replaces the same case in an earlier one."""
    results = {}
    for path in paths:
        run = json.loads(path.read_text())
        origin = f"{run['device']}, PyTorch {run['pytorch']}, commit {run['commit']}"
        for row in run["rows"]:
            case, ms = Case(*(row[field.name] for field in fields(Case))), row["ms"]
            if case.section == "dense" and "cudnn" in ms and run["device"] == RECORDED_DEVICE:
                ms["fa3"] = recorded_fa3(case, ms["cudnn"])
            results[case] = Result(case, origin, row["work"], ms, row["errors"])
    return [results[case] for case in CASES if case in results]
