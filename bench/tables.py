"""Results as Markdown: one table for each section and a summary, with both passes in each cell."""

from collections.abc import Iterable
from statistics import geometric_mean

from .cases import DENSE_BIAS, GRID, NAMED, PADDED, SECTIONS, SETS
from .results import Result, names_in, peers_in, title

RATES = {  # elsewhere, whole TFLOP/s
    "softmax": ("TB/s", ".2f"),
    "decode": ("TFLOP/s", ".1f"),
    "cpu": ("TFLOP/s", ".3f"),
    "cpu-decode": ("TFLOP/s", ".3f"),
}

# The summary's rows: a title, the cases, and the one rival. With none, it is the best peer.
SUMMARY = [
    ("The headline shape", NAMED[:1], None),
    ("The grid", GRID, None),
    ("The named shapes", NAMED, None),
    ("Models' shapes", SETS["models"], None),
    ("The twelve masks", SETS["masks"], None),
    ("A dense bool mask", [case for case in SETS["dense-mask"] if case.mask == PADDED], None),
    ("A dense bias", [case for case in SETS["dense-mask"] if case.mask == DENSE_BIAS], None),
    ("Decoding", SETS["decode"], None),
    ("Packed sequences, roughly", SETS["packed"], None),
    ("Deterministic", SETS["deterministic"], None),
    ("The cuda back end", SETS["portable"], None),
    ("ALiBi", SETS["alibi"], "flash-no-bias"),
    ("Softmax", SETS["softmax"], None),
    ("On a CPU", SETS["cpu"], None),
    ("Decoding on a CPU", SETS["cpu-decode"], None),
    *(("The grid", GRID, peer) for peer in ("fa3", "fa4", "cudnn", "fa2")),
    ("The twelve masks", SETS["masks"], "flex"),
]


def pair(values: Iterable[float], style: str = ".2f") -> str:
    return " / ".join(format(value, style) for value in values)


def speedups(result: Result, rivals: list[str]) -> list[float]:
    """Ours over the fastest of `rivals`, in each pass. Empty if either side has no time."""
    times = [result.ms[name] for name in rivals if name in result.ms]
    ours = result.ms.get(result.case.ours, []) if times else []
    return [min(ms[i] for ms in times) / mine for i, mine in enumerate(ours)]


def markdown(header: list[str], rows: list[list[str]], text_columns: int = 1) -> str:
    rule = ["---" if i < text_columns else "--:" for i in range(len(header))]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def section_table(results: list[Result]) -> str:
    first, names, peers = results[0].case, names_in(results), peers_in(results)
    overhead = first.section == "overhead"
    unit, per_ms, style = ("µs", 1e3, ".0f") if overhead else ("ms", 1, ".3f")
    rate_unit, rate_style = RATES.get(first.section, ("TFLOP/s", ".0f"))

    passes = "Forward / backward" if first.has_backward else "Forward"
    header = [f"{passes}, {unit}", *(title(name, results) for name in names)]
    header += [] if overhead else [f"flash, {rate_unit}"]
    header += ["Over the best peer"] if peers else []
    rows = []
    for r in results:
        row = [r.case.label]
        for name in names:
            times = pair((per_ms * ms for ms in r.ms.get(name, [])), style)
            row.append(times or ("failed" if name in r.errors else "none"))
        rates = [r.rate(first.ours, i) for i in range(len(r.ms.get(first.ours, [])))]
        row += [] if overhead else [pair(rates, rate_style)]
        row += [pair(speedups(r, peers))] if peers else []
        rows.append(row)
    notes = [f"- {r.case.label}, {name}: {why}" for r in results for name, why in r.errors.items()]
    origins = "; ".join(dict.fromkeys(r.origin for r in results))
    return "\n\n".join(filter(None, [markdown(header, rows), "\n".join(notes), f"On {origins}."]))


def statistics_of(ratios: list[list[float]], cases: int) -> list[str]:
    """How many cases have a ratio, and each pass's geometric mean and worst."""
    passes = list(zip(*ratios, strict=True))
    count = str(cases) if len(ratios) == cases else f"{len(ratios)} of {cases}"
    return [count, pair(map(geometric_mean, passes)), pair(map(min, passes))]


def summary_table(results: list[Result]) -> str:
    rows = []
    for name, cases, rival in SUMMARY:
        group = [r for r in results if r.case in cases]
        rivals = [rival] if rival else peers_in(group)
        if ratios := [ratio for r in group if (ratio := speedups(r, rivals))]:
            over = "; ".join(title(rival, group) for rival in rivals)
            rows.append([name, over, *statistics_of(ratios, len(cases))])

    # If this is not 1, the card or the run differs from the record's by about that much.
    both = [(r.record["cudnn"], r.live["cudnn"]) for r in results if has_cudnn_twice(r)]
    if drifts := [[then / now for then, now in zip(*times, strict=True)] for times in both]:
        rows.append(["Control: cuDNN now", "cuDNN (recorded)", *statistics_of(drifts, len(both))])
    header = [
        "Speed-up, forward / backward",
        "Over the best of",
        "Cases",
        "Geometric mean",
        "Worst",
    ]
    return markdown(header, rows, text_columns=2) if rows else ""


def has_cudnn_twice(result: Result) -> bool:
    return result.case.section == "dense" and "cudnn" in result.live and "cudnn" in result.record


def by_section(results: list[Result]) -> dict[str, str]:
    groups = {section: [r for r in results if r.case.section == section] for section in SECTIONS}
    tables = {section: section_table(group) for section, group in groups.items() if group}
    summary = summary_table(results)
    return tables | ({"summary": summary} if summary else {})
