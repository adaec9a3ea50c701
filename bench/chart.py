#!/usr/bin/env python3
"""Draws the first table of a Markdown page, with names and speeds in its first two columns, as SVG:

bench/chart.py <docs/performance.md >docs/throughput.svg
"""

import html
import itertools
import sys

ROW, LEFT, SPAN = 28, 330, 340


def main() -> None:
    lines = itertools.dropwhile(lambda line: not line.startswith("|"), sys.stdin)
    header, _, *rows = (line.split("|")[1:3] for line in itertools.takewhile(lambda line: line.startswith("|"), lines))
    bars = [(name.strip().replace("`", ""), float(speed)) for name, speed in rows]
    scale = SPAN / max(speed for _, speed in bars)
    size = f'width="{LEFT + SPAN + 60}" height="{ROW * (len(bars) + 1) + 12}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">')
    print(f'<rect {size} fill="white"/><text x="{LEFT}" y="20">{html.escape(header[1].strip())}</text>')
    for row, (name, speed) in enumerate(bars, 1):
        top, colour = ROW * row + 4, "#1f6feb" if name.startswith("whisperq") else "#8c959f"
        print(f'<text x="{LEFT - 8}" y="{top + 15}" text-anchor="end">{html.escape(name)}</text>')
        print(f'<rect x="{LEFT}" y="{top}" width="{speed * scale:.0f}" height="20" fill="{colour}"/>')
        print(f'<text x="{LEFT + 6 + speed * scale:.0f}" y="{top + 15}">{speed}</text>')
    print("</svg>")


if __name__ == "__main__":
    main()
