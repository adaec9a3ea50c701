#!/usr/bin/env python3
"""Plots word errors against throughput as SVG, from the first three columns of the table that models.py prints:

bench/scatter.py <table.md >models.svg

A row without word errors is a dashed line at its throughput.
"""

import html
import math
import sys

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 800, 460, 50, 780, 36, 410
LETTER, LINE = 7, 15

Box = tuple[float, float, float]
"""The left edge, the middle height and the width of a line of text or a dot."""


def place(x: float, y: float, width: float, taken: list[Box]) -> Box:
    """The nearest free place for a point's label, to its right or left."""

    def clashes(box: Box) -> int:
        left, middle, _ = box
        outside = not (LEFT <= left <= WIDTH - width and TOP <= middle <= BOTTOM - LINE / 2)
        return outside + sum(left < a + w and a < left + width and abs(middle - b) < LINE for a, b, w in taken)

    rises = sorted(range(-4 * LINE, 4 * LINE + 1, 5), key=abs)
    return min(((left, y + rise, width) for rise in rises for left in (x + 9, x - 9 - width)), key=clashes)


def draw(markdown: str) -> str:
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:4]] for line in markdown.replace("`", "").strip().splitlines()
    )
    speeds = [float(speed) for _, speed, _ in rows]
    worst = max((float(rate) for _, _, rate in rows if rate), default=0)
    slowest, fastest = min(speeds) / 1.4, max(speeds) * 1.4
    step = math.ceil(worst / 8) or 1
    most = step * (int(worst / step) + 1)

    def across(speed: float) -> int:
        return round(LEFT + (RIGHT - LEFT) * math.log(speed / slowest) / math.log(fastest / slowest))

    def down(rate: float) -> int:
        return round(BOTTOM - (BOTTOM - TOP) * rate / most)

    def text(x: float, y: float, words: str, anchor: str, colour: str = "#57606a") -> str:
        return f'<text x="{x:.0f}" y="{y + 4:.0f}" text-anchor="{anchor}" fill="{colour}">{html.escape(words)}</text>'

    size = f'width="{WIDTH}" height="{HEIGHT}"'
    svg = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">']
    svg += [f'<rect {size} fill="white"/>', text(LEFT, 16, header[2], "start"), text(RIGHT, 16, header[0], "end")]
    svg += [text((LEFT + RIGHT) / 2, HEIGHT - 14, f"{header[1]} (log scale)", "middle")]
    for speed in (digit * 10.0**power for power in range(-2, 5) for digit in (1, 2, 5)):
        if slowest <= speed <= fastest:
            svg += [f'<path d="M{across(speed)} {TOP}V{BOTTOM}" stroke="#eaeef2"/>']
            svg += [text(across(speed), BOTTOM + 14, f"{speed:g}", "middle")]
    for rate in range(0, most + 1, step):
        svg += [f'<path d="M{LEFT} {down(rate)}H{RIGHT}" stroke="#eaeef2"/>']
        svg += [text(LEFT - 8, down(rate), str(rate), "end")]

    points = [(across(float(speed)), down(float(rate)) if rate else TOP + LINE) for _, speed, rate in rows]
    taken: list[Box] = [(x - 5, y, 10) for x, y in points]
    for (name, _, scored), (x, y) in zip(rows, points, strict=True):
        taken.append(place(x, y, LETTER * len(name), taken))
        left, middle, width = taken[-1]
        edge, anchor = (left, "start") if left > x else (left + width, "end")
        colour = "#1f6feb" if name.startswith("whisperq") else "#57606a"
        if not scored:
            svg += [f'<path d="M{x} {TOP}V{BOTTOM}" stroke="{colour}" stroke-dasharray="4"/>']
        else:
            svg += [f'<circle cx="{x}" cy="{y}" r="5" fill="{colour}"/>']
        if scored and middle != y:
            svg += [f'<path d="M{x} {y}L{edge:.0f} {middle:.0f}" stroke="{colour}"/>']
        svg += [text(edge, middle, name, anchor, colour)]
    return "\n".join([*svg, "</svg>\n"])


if __name__ == "__main__":
    print(draw(sys.stdin.read()), end="")
