"""The README's chart, as SVG: for each shape, a bar for flash and a mark for each peer."""

import math
from html import escape

from .results import PASSES, TITLES, Result

WIDTH, LEFT, TOP, ROW, PANEL, GAP, FOOT = 900, 225, 72, 19, 315, 30, 52  # pixels
OURS, INK, FAINT = "#8ec1ee", "#1f2328", "#e3e6ea"
MARKS = (  # a colour and an outline around the origin: peers can be told apart in grey too
    ("#c2341d", "M-1.5 -8h3v16h-3z"),
    ("#17692f", "M0 -5l5 5l-5 5l-5 -5z"),
    ("#57606a", "M-3.5 0a3.5 3.5 0 1 0 7 0a3.5 3.5 0 1 0 -7 0z"),
)


def text(x: float, y: float, words: str, anchor: str = "start", weight: str = "normal") -> str:
    style = f'text-anchor="{anchor}" font-weight="{weight}"'
    return f'<text x="{x:.1f}" y="{y + 4:.1f}" {style}>{escape(words)}</text>'


def bar(x: float, y: float, width: float, height: float = 12, colour: str = OURS) -> str:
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


def panel(rows: list[Result], peers: list[str], direction: int, axis: list[float]) -> list[str]:
    left, scale, height = LEFT + direction * (PANEL + GAP), PANEL / axis[-1], ROW * len(rows)
    parts = [text(left, TOP - 16, f"{PASSES[direction]}, TFLOP/s", weight="bold")]
    for tick in axis:
        parts.append(bar(left + tick * scale, TOP + height / 2, 1, height, FAINT))
        parts.append(text(left + tick * scale, TOP + height + 10, f"{tick:g}", "middle"))
    for i, row in enumerate(rows):
        y = TOP + (i + 0.5) * ROW
        parts.append(bar(left, y, row.rate("flash", direction) * scale))
        for peer, name in enumerate(peers):
            if name in row.ms:
                parts.append(mark(left + row.rate(name, direction) * scale, y, peer))
    return parts


def draw(results: list[Result]) -> str:
    """Draws the dense section, or else the first that has attention's times."""
    timed = [r for r in results if "flash" in r.ms and r.case.section != "softmax"]
    rows = [r for r in timed if r.case.section == timed[0].case.section]
    if not rows:
        return ""
    peers = [n for n in TITLES if not n.startswith("flash") and any(n in r.ms for r in rows)]
    axis = ticks(max(r.rate(name, i) for r in rows for name in r.ms for i in (0, 1)))
    height = TOP + ROW * len(rows) + FOOT

    parts = [bar(0, height / 2, WIDTH, height, "white")]  # readable on a dark page too
    parts += [bar(LEFT, 22, 26), text(LEFT + 32, 22, TITLES["flash"], weight="bold")]
    for peer, name in enumerate(peers):
        x = LEFT + 110 + 140 * peer
        parts += [mark(x, 22, peer), text(x + 12, 22, TITLES[name])]
    for i, row in enumerate(rows):
        parts.append(text(LEFT - 10, TOP + (i + 0.5) * ROW, row.case.label, "end"))
    parts += panel(rows, peers, 0, axis) + panel(rows, peers, 1, axis)
    parts.append(text(LEFT, height - 16, f"Longer is faster. {rows[0].origin}."))
    frame = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}"'
    style = f'font-family="Helvetica, Arial, sans-serif" font-size="12" fill="{INK}"'
    return "\n".join([f"<svg {frame} {style}>", *parts, "</svg>\n"])
