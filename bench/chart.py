"""The README's chart: for each shape, bars for flash and a mark for each peer."""

from pathlib import Path

from matplotlib.figure import Figure

from .tables import names_in, origin, title
from .times import Times

BARS = {"flash": ("#a5cff5", 0.7), "flash-cuda": ("#2f6fb3", 0.25), "flash-no-bias": ("grey", 0.25)}
MARKS = ("#c2341d", "X"), ("#b06f00", "^"), ("#17692f", "D"), ("#1f2328", "o")  # clear in grey too


def draw(lines: list[Times], path: Path) -> None:
    passes = ["Forward", "Backward"][: 1 + lines[0].case.has_backward]
    figure = Figure(figsize=(11, 1.6 + 0.24 * len(lines)), layout="constrained")
    panels = figure.subplots(1, len(passes), sharex=True, sharey=True, squeeze=False)[0]
    for direction, panel in enumerate(panels):
        marks = iter(MARKS)
        for name in names_in(lines):
            rows = [i for i, t in enumerate(lines) if name in t.ms]
            rates = [lines[i].rate(name, direction) for i in rows]
            label = title(name, lines) if direction == 0 else None
            if name in BARS:
                colour, height = BARS[name]
                panel.barh(rows, rates, height, color=colour, label=label)
            else:
                colour, marker = next(marks)
                panel.scatter(rates, rows, 22, colour, marker=marker, label=label, zorder=3)
        panel.set_title(
            f"{passes[direction]}, {lines[0].case.rate_unit}", loc="left", weight="bold"
        )
        panel.grid(axis="x", alpha=0.3)
    panels[0].set_yticks(range(len(lines)), [t.case.label for t in lines])
    panels[0].set_ylim(len(lines) - 0.4, -0.6)
    figure.legend(loc="outside upper center", ncols=6, frameon=False)
    figure.supxlabel(f"Further right is faster. {origin(lines)}", size="small")
    figure.savefig(path, dpi=110)
