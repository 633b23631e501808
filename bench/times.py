"""The CSV of times. It has a line for each case on each device, with the latest run's lines last.

A peer has a column of milliseconds for each pass. `recorded` lists the peers that did not run
beside flash: their times are from an earlier run on the same model of device.
"""

import csv
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from .cases import CASES, Case
from .peers import PEERS, is_ours

PUBLISHED = Path(__file__).parents[1] / "docs/times.csv"
COLUMNS = ["section", "case", "device", "origin", "recorded", "errors"]
COLUMNS += [f"{name} {side}" for name in ("work", *PEERS) for side in ("fwd", "bwd")]


@dataclass
class Times:
    case: Case
    work: list[float]  # each pass's FLOPs, or bytes for softmax
    ms: dict[str, list[float]]
    errors: dict[str, str]
    device: str = ""
    origin: str = ""  # the versions and the commit
    recorded: list[str] = field(default_factory=list)

    def keep_peers_of(self, earlier: "Times") -> None:
        """Our own earlier times are not kept, since they are another commit's."""
        self.recorded = [name for name in earlier.ms if name not in self.ms and not is_ours(name)]
        self.ms |= {name: earlier.ms[name] for name in self.recorded}
        self.work = self.work or earlier.work  # a case that crashed has none

    def rate(self, name: str, direction: int) -> float:
        """TFLOP/s, or TB/s for softmax."""
        return self.work[direction] / self.ms[name][direction] / 1e9


def parse(line: dict[str, str]) -> Times:
    def numbers(name: str) -> list[float]:
        return [float(cell) for side in ("fwd", "bwd") if (cell := line.get(f"{name} {side}"))]

    key = line.get("section"), line.get("case")
    case = next((case for case in CASES if (case.section, case.label) == key), None)
    if case is None:
        raise ValueError(f"a line of the CSV has the section and case {key}, which cases.py lacks")
    ms = {name: numbers(name) for name in PEERS if numbers(name)}
    errors, recorded = json.loads(line["errors"] or "{}"), line["recorded"].split()
    return Times(case, numbers("work"), ms, errors, line["device"], line["origin"], recorded)


def load(*paths: Path) -> list[Times]:
    texts = (path.read_text("utf-8-sig") for path in paths)
    return latest(parse(line) for text in texts for line in csv.DictReader(text.splitlines()))


def latest(lines: Iterable[Times]) -> list[Times]:
    """A later line replaces an earlier one for the same case and device."""
    kept: dict[tuple[Case, str], Times] = {}
    for line in lines:
        kept.pop((line.case, line.device), None)
        kept[line.case, line.device] = line
    return list(kept.values())


def save(lines: Iterable[Times], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    with partial.open("w", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(COLUMNS)
        for t in latest(lines):
            cells = [t.case.section, t.case.label, t.device, t.origin, " ".join(t.recorded)]
            cells.append(json.dumps(t.errors) if t.errors else "")
            for numbers in t.work, *(t.ms.get(name, []) for name in PEERS):
                cells += [*(f"{x:.7g}" for x in numbers), "", ""][:2]
            writer.writerow(cells)
    partial.replace(path)
