"""Draws the rates in docs/performance.md: python -m tests.benchmarks.chart."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
RATE_ROW = re.compile(r"^\| ([^|]+/s\)) \| ([\d,]+)[^|]*\| ([\d,]+)[^|]*\| [\d.]+ \|", re.M)
SIDES = ("mini-broker", "#2563eb"), ("RabbitMQ", "#94a3b8")
WIDTH, LABELS, BARS, ROW, BAR = 900, 440, 390, 44, 16


def text(x, y, content, anchor="start"):
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(content)}</text>'


def bar(x, y, width, colour):
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{BAR}" rx="2" fill="{colour}"/>'


def draw(page):
    rows = [
        (work.replace("`", ""), [int(rate.replace(",", "")) for rate in rates])
        for work, *rates in RATE_ROW.findall(page)
    ]
    height = ROW * (len(rows) + 1) + 8
    parts = [text(LABELS - 10, 25, "Each pair has its own scale", "end")]
    for side, (name, colour) in enumerate(SIDES):
        x = LABELS + 130 * side
        parts += bar(x, 12, BAR, colour), text(x + BAR + 6, 25, name)
    for place, (work, rates) in enumerate(rows, 1):
        parts.append(text(LABELS - 10, ROW * place + BAR + 5, work, "end"))
        scale = BARS / max(rates)
        for side, rate in enumerate(rates):
            y = ROW * place + (BAR + 2) * side
            parts.append(bar(LABELS, y, rate * scale, SIDES[side][1]))
            parts.append(text(LABELS + rate * scale + 6, y + 13, f"{rate:,}"))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"'
            ' font-family="sans-serif" font-size="13" fill="#1e293b">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    (DOCS / "images" / "rates.svg").write_text(draw((DOCS / "performance.md").read_text()))
