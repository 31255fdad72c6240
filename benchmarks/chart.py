"""Draws the README's chart, as SVG, from the figures that whole_runs.py wrote."""

from __future__ import annotations

import argparse
import json
from html import escape
from pathlib import Path
from typing import Any

GREY, LIGHT_BLUE, BLUE = "#a8b0b9", "#6cb0f5", "#0a5fc2"
BARS = {
    "stock": ("ComfyUI alone", GREY),
    "--use-ck-attention": ("--use-ck-attention", GREY),
    "--use-sage-attention": ("--use-sage-attention", GREY),
    "default": ("This pack, as installed", LIGHT_BLUE),
    "sparse": ("This pack, with sparse", BLUE),
}
LABELS, PANEL, LONGEST_BAR, ROW, TOP = 170, 170, 122, 24, 72


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {style}>{escape(words)}</text>'


def chart(record: dict[str, Any]) -> str:
    """Returns one panel of bars for each model and size, all on one scale."""
    works, bold = record["works"], 'font-weight="600"'
    width, height = LABELS + PANEL * len(works), TOP + ROW * len(BARS) + 12
    highest = max(way["speed"] for work in works.values() for way in work["ways"].values())
    title = f"Speed of {record['steps']}-step sampling, as times ComfyUI's own. Longer is better."
    parts = [_text(16, 26, title, f'font-size="15" {bold}')]
    for column, name in enumerate(works):
        parts.append(_text(LABELS + PANEL * column, TOP - 12, name, bold))
    for row, (way, (label, colour)) in enumerate(BARS.items()):
        y = TOP + ROW * row
        parts.append(_text(LABELS - 10, y + 13, label, 'text-anchor="end"'))
        for column, work in enumerate(works.values()):
            x, speed = LABELS + PANEL * column, work["ways"][way]["speed"]
            length = round(LONGEST_BAR * speed / highest, 1)
            parts.append(f'<rect x="{x}" y="{y}" width="{length}" height="17" fill="{colour}"/>')
            parts.append(_text(x + length + 5, y + 13, f"{speed:.2f}"))
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" viewBox="0 0 {width} {height}"'
        ' font-family="Segoe UI, Helvetica, Arial, sans-serif" font-size="13" fill="#1f2328">',
        f'<rect width="{width}" height="{height}" rx="6" fill="white"/>',
        *parts,
        "</svg>\n",
    ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path, help="the SVG is written beside it")
    path = parser.parse_args().json
    path.with_suffix(".svg").write_text(chart(json.loads(path.read_text())))


if __name__ == "__main__":
    main()
