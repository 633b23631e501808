"""The README's chart, as SVG: for each shape, bars for flash and a mark for each peer."""

import math
from html import escape

from .results import PASSES, Result, names_in, peers_in, title

WIDTH, LEFT, TOP, ROW, PANEL, GAP, FOOT = 900, 225, 96, 19, 310, 30, 52  # pixels
INK, FAINT = "#1f2328", "#e3e6ea"
BARS = {  # a colour, a height, and what the key says
    "flash": ("#a5cff5", 13, "flash, on its fastest back end"),
    "flash-cuda": ("#2f6fb3", 5, "flash.cu and backward.cu (--backend cuda)"),
}
MARKS = (  # a colour and an outline around the origin: peers can be told apart in grey too
    ("#c2341d", "M-1.5 -8h3v16h-3z"),
    ("#b06f00", "M0 -5.5l5 9.5h-10z"),
    ("#17692f", "M0 -5l5 5l-5 5l-5 -5z"),
    ("#1f2328", "M-3.5 0a3.5 3.5 0 1 0 7 0a3.5 3.5 0 1 0 -7 0z"),
)


def text(x: float, y: float, words: str, anchor: str = "start", weight: str = "normal") -> str:
    style = f'text-anchor="{anchor}" font-weight="{weight}"'
    return f'<text x="{x:.1f}" y="{y + 4:.1f}" {style}>{escape(words)}</text>'


def bar(x: float, y: float, width: float, height: float, colour: str) -> str:
    size = f'width="{width:.1f}" height="{height}"'
    return f'<rect x="{x:.1f}" y="{y - height / 2:.1f}" {size} fill="{colour}"/>'


def mark(x: float, y: float, peer: int) -> str:
    colour, outline = MARKS[peer]
    return f'<path transform="translate({x:.1f} {y:.1f})" d="{outline}" fill="{colour}"/>'


def ticks(largest: float) -> list[float]:
    """Up to five round steps from 0 to at least `largest`."""
    power = 10 ** math.floor(math.log10(largest / 5))
    step = next(n * power for n in (1, 2, 5, 10) if 5 * n * power >= largest)
    return [i * step for i in range(math.ceil(largest / step) + 1)]


def key(rows: list[Result]) -> list[str]:
    """A line for our bars, and a line for the peers' marks."""
    parts, step = [], (WIDTH - LEFT) / len(MARKS)
    for i, name in enumerate(name for name in names_in(rows) if name in BARS):
        colour, height, words = BARS[name]
        x = LEFT + 2 * i * step
        parts += [bar(x, 22, 26, height, colour), text(x + 34, 22, words, weight="bold")]
    for peer, name in enumerate(peers_in(rows)):
        x = LEFT + peer * step
        parts += [mark(x + 13, 46, peer), text(x + 34, 46, title(name, rows))]
    return parts


def panel(rows: list[Result], direction: int, axis: list[float]) -> list[str]:
    left, scale, height = LEFT + direction * (PANEL + GAP), PANEL / axis[-1], ROW * len(rows)
    parts = [text(left, TOP - 16, f"{PASSES[direction]}, TFLOP/s", weight="bold")]
    for tick in axis:
        parts.append(bar(left + tick * scale, TOP + height / 2, 1, height, FAINT))
        parts.append(text(left + tick * scale, TOP + height + 10, f"{tick:g}", "middle"))
    for i, row in enumerate(rows):
        y = TOP + (i + 0.5) * ROW
        for name, (colour, thickness, _) in BARS.items():
            if name in row.ms:
                parts.append(bar(left, y, row.rate(name, direction) * scale, thickness, colour))
        for peer, name in enumerate(peers_in(rows)):
            if name in row.ms:
                parts.append(mark(left + row.rate(name, direction) * scale, y, peer))
    return parts


def draw(results: list[Result]) -> str:
    """Draws the dense section, or else the first that has attention's times."""
    timed = [r for r in results if r.case.ours in r.ms and r.case.section != "softmax"]
    rows = [r for r in timed if r.case.section == timed[0].case.section]
    if not rows:
        return ""
    directions = range(2 if rows[0].case.has_backward else 1)
    axis = ticks(max(r.rate(name, i) for r in rows for name in r.ms for i in directions))
    height = TOP + ROW * len(rows) + FOOT

    parts = [bar(0, height / 2, WIDTH, height, "white"), *key(rows)]  # white, for a dark page
    for i, row in enumerate(rows):
        parts.append(text(LEFT - 10, TOP + (i + 0.5) * ROW, row.case.label, "end"))
    for direction in directions:
        parts += panel(rows, direction, axis)
    parts.append(text(LEFT, height - 16, f"Further right is faster. {rows[0].origin}."))
    frame = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}"'
    style = f'font-family="Helvetica, Arial, sans-serif" font-size="12" fill="{INK}"'
    return "\n".join([f"<svg {frame} {style}>", *parts, "</svg>\n"])
