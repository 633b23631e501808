"""Times as Markdown: a table for each section and a summary, with both passes in each cell."""

from collections.abc import Iterable
from statistics import geometric_mean

from .cases import CASES, DENSE_BIAS, GRID, LEFT_PADDED, NAMED, PADDED, SECTIONS, Case
from .peers import PEERS, is_ours
from .times import Times

RATES = {"softmax": ".2f", "decode": ".1f", "cpu": ".3f", "cpu-decode": ".3f"}  # elsewhere, whole

# The summary's rows: a title, the cases, and the one rival. With none, it is the best peer.
SUMMARY = [
    ("The headline shape", NAMED[:1], None),
    ("The grid", GRID, None),
    ("The named shapes", NAMED, None),
    ("Models' shapes", SECTIONS["models"], None),
    ("Trained models' scores", SECTIONS["trained"], None),
    ("A shared GPU", SECTIONS["crowded"], None),
    ("The twelve masks", SECTIONS["masks"], None),
    ("A dense bool mask", [case for case in CASES if case.mask == PADDED], None),
    ("Left padding", [case for case in CASES if case.mask == LEFT_PADDED], None),
    ("A dense bias", [case for case in CASES if case.mask == DENSE_BIAS], None),
    ("Decoding", SECTIONS["decode"], None),
    ("Packed sequences", SECTIONS["packed"], None),
    ("Deterministic", SECTIONS["deterministic"], None),
    ("The cuda back end", SECTIONS["portable"], None),
    ("ALiBi", SECTIONS["alibi"], "flash-no-bias"),
    ("Softmax", SECTIONS["softmax"], None),
    ("On a CPU", SECTIONS["cpu"], None),
    ("Decoding on a CPU", SECTIONS["cpu-decode"], None),
    *(("The grid", GRID, peer) for peer in ("fa3", "fa4", "cudnn", "fa2")),
    ("The twelve masks", SECTIONS["masks"], "flex"),
]


def names_in(lines: list[Times]) -> list[str]:
    return [name for name in PEERS if any(name in t.ms or name in t.errors for t in lines)]


def rivals_in(lines: list[Times]) -> list[str]:
    return [name for name in names_in(lines) if not is_ours(name)]


def title(name: str, lines: list[Times]) -> str:
    """A peer's name in a table or a chart, which says whether its times are recorded ones."""
    recorded = [name in t.recorded for t in lines if name in t.ms]
    if not any(recorded):
        return PEERS[name].title
    return PEERS[name].title + (" (recorded)" if all(recorded) else " (partly recorded)")


def origin(lines: list[Times]) -> str:
    return f"On {lines[0].device}, {'; '.join(dict.fromkeys(t.origin for t in lines))}."


def pair(values: Iterable[float], style: str = ".2f") -> str:
    return " / ".join(format(value, style) for value in values)


def speedups(t: Times, rivals: list[str]) -> list[float]:
    """Ours over the fastest of `rivals`, in each pass. Empty if either side has no time."""
    theirs = [t.ms[name] for name in rivals if name in t.ms]
    ours = t.ms.get(t.case.ours, []) if theirs else []
    return [min(ms[i] for ms in theirs) / mine for i, mine in enumerate(ours)]


def markdown(header: list[str], rows: list[list[str]], text_columns: int = 1) -> str:
    rule = ["---" if i < text_columns else "--:" for i in range(len(header))]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def section_table(lines: list[Times]) -> str:
    first, names, rivals = lines[0].case, names_in(lines), rivals_in(lines)
    overhead = first.section == "overhead"
    unit, per_ms, style = ("µs", 1e3, ".0f") if overhead else ("ms", 1, ".3f")

    passes = "Forward / backward" if first.has_backward else "Forward"
    header = [f"{passes}, {unit}", *(title(name, lines) for name in names)]
    header += [] if overhead else [f"flash, {first.rate_unit}"]
    header += ["Over the best peer"] if rivals else []
    rows = []
    for t in lines:
        row = [t.case.label]
        for name in names:
            times = pair((per_ms * ms for ms in t.ms.get(name, [])), style)
            row.append(times or ("failed" if name in t.errors else "none"))
        rates = [t.rate(first.ours, i) for i in range(len(t.ms.get(first.ours, [])))]
        row += [] if overhead else [pair(rates, RATES.get(first.section, ".0f"))]
        row += [pair(speedups(t, rivals))] if rivals else []
        rows.append(row)
    notes = [f"- {t.case.label}, {name}: {why}" for t in lines for name, why in t.errors.items()]
    return "\n\n".join(filter(None, [markdown(header, rows), "\n".join(notes), origin(lines)]))


def summary_table(lines: list[Times]) -> str:
    rows = []
    for name, cases, rival in SUMMARY:
        group = [t for t in lines if t.case in cases]
        rivals = [rival] if rival else rivals_in(group)
        if ratios := [ratio for t in group if (ratio := speedups(t, rivals))]:
            over = "; ".join(title(rival, group) for rival in rivals)
            count = f"{len(ratios)}" + (f" of {len(cases)}" if len(ratios) < len(cases) else "")
            passes = list(zip(*ratios, strict=True))
            rows.append([name, over, count, *(pair(map(f, passes)) for f in (geometric_mean, min))])
    header = ["Speed-up, forward / backward", "Over the best of", "Cases", "Geometric mean"]
    return f"{markdown([*header, 'Worst'], rows, 2)}\n\n{origin(lines)}" if rows else ""


def changes(lines: list[Times], records: dict[Case, Times]) -> list[str]:
    """Each one's speed now over its earlier speed. A peer's shows how far two runs differ."""
    ratios: dict[str, list[list[float]]] = {}
    for t in lines:
        then = records[t.case].ms if t.case in records else {}
        for name in (name for name in t.ms if name in then and name not in t.recorded):
            ratio = [a / b for a, b in zip(then[name], t.ms[name], strict=True)]
            ratios.setdefault(f"{t.case.section}, {name}", []).append(ratio)
    means = {key: map(geometric_mean, zip(*own, strict=True)) for key, own in ratios.items()}
    return [f"- {key}: {pair(mean)}" for key, mean in means.items()]


def by_section(lines: list[Times]) -> dict[str, list[Times]]:
    """Each section's lines in the order of its cases, from the device that ran it last."""
    devices = {t.case.section: t.device for t in lines}
    shown = {t.case: t for t in lines if t.device == devices[t.case.section]}
    return {s: [shown[c] for c in SECTIONS[s] if c in shown] for s in SECTIONS if s in devices}


def all_tables(lines: list[Times]) -> dict[str, str]:
    """The summary has a table for each device."""
    tables = {section: section_table(group) for section, group in by_section(lines).items()}
    devices = sorted({t.device for t in lines}, reverse=True)
    ours = [t for t in lines if t.case.ours in t.ms]  # the rest hold only the peers' records
    summaries = (summary_table([t for t in ours if t.device == device]) for device in devices)
    return tables | {"summary": "\n\n".join(filter(None, summaries))}
