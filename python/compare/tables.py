"""Results as Markdown: one table for each section, with both passes in each cell."""

from collections.abc import Iterable
from statistics import geometric_mean

from .cases import GRID, SECTIONS
from .results import TITLES, Result

RATES = {"softmax": ("TB/s", ".2f"), "cpu": ("TFLOP/s", ".3f")}  # elsewhere, whole TFLOP/s


def pair(values: Iterable[float], style: str) -> str:
    return " / ".join(format(value, style) for value in values)


def speedups(result: Result, ours: str, peers: list[str]) -> list[float]:
    """Ours over the fastest of `peers`, in each pass. Empty if either side has no time."""
    times = [result.ms[name] for name in peers if name in result.ms]
    if ours not in result.ms or not times:
        return []
    return [min(ms[i] for ms in times) / mine for i, mine in enumerate(result.ms[ours])]


def markdown(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def section_table(results: list[Result]) -> str:
    section = results[0].case.section
    names = [name for name in TITLES if any(name in r.ms or name in r.errors for r in results)]
    peers = [name for name in names if not name.startswith("flash")]
    overhead = section == "overhead"
    unit, per_ms, style = ("µs", 1e3, ".0f") if overhead else ("ms", 1, ".3f")
    rate_unit, rate_style = RATES.get(section, ("TFLOP/s", ".0f"))

    header = [f"Forward / backward, {unit}", *(TITLES[name] for name in names)]
    if not overhead:
        header += [f"flash, {rate_unit}", "Over the best peer"]
    rows = []
    for r in results:
        times = [pair((per_ms * ms for ms in r.ms.get(name, [])), style) for name in names]
        rows.append([r.case.label, *(cell or "none" for cell in times)])
        if not overhead:
            rate = pair((r.rate("flash", i) for i in range(len(r.ms.get("flash", [])))), rate_style)
            rows[-1] += [rate, pair(speedups(r, "flash", peers), ".2f")]
    notes = [f"- {r.case.label}, {name}: {why}" for r in results for name, why in r.errors.items()]
    origins = "; ".join(dict.fromkeys(r.origin for r in results))
    return "\n\n".join(filter(None, [markdown(header, rows), "\n".join(notes), f"On {origins}."]))


def summary_table(results: list[Result]) -> str:
    grid = [r for r in results if r.case in GRID]
    narrow = [r for r in grid if r.case.dim <= 128]
    masks = [r for r in results if r.case.section == "masks"]
    comparisons = [
        ("The grid, over the best peer", grid, "flash", ["fa3", "cudnn", "fa2"]),
        ("The grid, over FA3 (recorded)", grid, "flash", ["fa3"]),
        ("The grid, over cuDNN", grid, "flash", ["cudnn"]),
        ("The grid, over FA2", grid, "flash", ["fa2"]),
        ("The grid's d64 and d128, over FA3 (recorded)", narrow, "flash", ["fa3"]),
        ("The grid's d64 and d128, the cuda rung over FA2", narrow, "flash-cuda", ["fa2"]),
        ("The masks, over FlexAttention", masks, "flash", ["flex"]),
    ]
    rows = []
    for title, group, ours, peers in comparisons:
        if ratios := [ratio for r in group if (ratio := speedups(r, ours, peers))]:
            passes = list(zip(*ratios, strict=True))
            means, worst = pair(map(geometric_mean, passes), ".2f"), pair(map(min, passes), ".2f")
            rows.append([title, str(len(ratios)), means, worst])
    header = ["Speed-up, forward / backward", "Cases", "Geometric mean", "Worst"]
    return markdown(header, rows) if rows else ""


def by_section(results: list[Result]) -> dict[str, str]:
    groups = {section: [r for r in results if r.case.section == section] for section in SECTIONS}
    tables = {section: section_table(group) for section, group in groups.items() if group}
    summary = summary_table(results)
    return tables | ({"summary": summary} if summary else {})
