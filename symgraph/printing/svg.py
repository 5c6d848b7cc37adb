"""Boxes and arrows as SVG, for pictures of graphs and for the guard's page. `layout` places them."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from itertools import pairwise
from typing import NamedTuple

from symgraph.printing.diagram import Arrow
from symgraph.printing.layout import lay_out

_CHARACTER_WIDTH, _BOX_HEIGHT, _ROW_HEIGHT, _MARGIN = 7.3, 36, 64, 8
_GREY, HIGHLIGHT = "#666", "#c21f30"


class Shape(NamedTuple):
    """A box with two lines of text. An arrow between two highlighted boxes is highlighted too."""

    title: str
    detail: str
    fill: str
    tooltip: str = ""
    is_highlighted: bool = False


def draw(shapes: Sequence[Shape], arrows: Sequence[Arrow]) -> str:
    """The arrows must form no cycle. They enter a box in the order of its operands, from the left."""
    widths = [max(len(shape.title), len(shape.detail) * 0.84) * _CHARACTER_WIDTH + 16 for shape in shapes]
    layout = lay_out(widths, [(arrow.source, arrow.target) for arrow in arrows])
    tops = [(x + _MARGIN, row * _ROW_HEIGHT + _MARGIN) for x, row in layout.places]
    width, height = layout.width + 2 * _MARGIN, max((y for _, y in tops), default=0) + _BOX_HEIGHT + _MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{width:.0f}" height="{height}" '
        f'viewBox="0 0 {width:.0f} {height}" font-family="monospace" text-anchor="middle">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    counts = {arrow.target: arrow.operand + 1 for arrow in arrows}
    for (source, target, operand), route in zip(arrows, layout.routes, strict=True):
        x, y = tops[target]
        entry = x + widths[target] * ((operand + 1) / (counts[target] + 1) - 0.5)
        colour = HIGHLIGHT if shapes[source].is_highlighted and shapes[target].is_highlighted else _GREY
        parts.append(_arrow([*(tops[place] for place in route[:-1]), (entry, y)], colour))
    parts += map(_box, shapes, widths, tops)
    return "\n".join([*parts, "</svg>", ""])


def _box(shape: Shape, width: float, top: tuple[float, int]) -> str:
    x, y = top
    ink, faint_ink = ("white", "white") if shape.fill == HIGHLIGHT else ("black", _GREY)
    return (
        f'<g><title>{escape(shape.tooltip)}</title><rect x="{x - width / 2:.1f}" y="{y}" width="{width:.1f}" '
        f'height="{_BOX_HEIGHT}" rx="6" fill="{shape.fill}" stroke="{HIGHLIGHT if shape.is_highlighted else _GREY}"/>'
        f'<text x="{x:.1f}" y="{y + 15}" font-size="12" fill="{ink}">{escape(shape.title)}</text>'
        f'<text x="{x:.1f}" y="{y + 29}" font-size="10" fill="{faint_ink}">{escape(shape.detail)}</text></g>'
    )


def _arrow(tops: list[tuple[float, int]], colour: str) -> str:
    """A curve from the bottom of the first place to the top of the last, straight down through those between."""
    path = f"M{tops[0][0]:.1f} {tops[0][1] + _BOX_HEIGHT}"
    for (x, y), (next_x, next_y) in pairwise(tops):
        middle = (y + _BOX_HEIGHT + next_y) / 2
        path += f"V{y + _BOX_HEIGHT}C{x:.1f} {middle} {next_x:.1f} {middle - 5} {next_x:.1f} {next_y - 5}"
    x, y = tops[-1]
    return f'<path d="{path}" fill="none" stroke="{colour}"/><path d="M{x:.1f} {y}l-3 -6h6z" fill="{colour}"/>'
