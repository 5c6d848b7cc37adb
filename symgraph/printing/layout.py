"""A layered layout, so that pictures need no Graphviz."""

from __future__ import annotations

import graphlib
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

_GAP = 16.0
_SWEEPS = 6
# Beyond this many, long arrows are drawn straight instead of being led between the boxes.
_MAX_BENDS = 20_000


class Placement(NamedTuple):
    """`places` has the centre and the row of each box, then of each bend. A route lists the places on one arrow."""

    places: list[tuple[float, int]]
    routes: list[list[int]]
    width: float


def lay_out(widths: Sequence[float], arrows: Sequence[tuple[int, int]]) -> Placement:
    """Arrows point down. Each sweep moves every box towards the mean of its neighbours."""
    rows, widths = _rows(len(widths), arrows), list(widths)
    bend = sum(rows[target] - rows[source] - 1 for source, target in arrows) <= _MAX_BENDS
    routes = []
    for source, target in arrows:
        crossed = range(rows[source] + 1, rows[target]) if bend else ()
        routes.append([source, *range(len(rows), len(rows) + len(crossed)), target])
        rows += crossed
        widths += [0.0] * len(crossed)

    above: list[list[int]] = [[] for _ in rows]
    below: list[list[int]] = [[] for _ in rows]
    for upper, lower in (pair for route in routes for pair in pairwise(route)):
        above[lower].append(upper)
        below[upper].append(lower)
    layers: list[list[int]] = [[] for _ in range(max(rows, default=-1) + 1)]
    for item, row in enumerate(rows):
        layers[row].append(item)

    centres = [0.0] * len(rows)
    for sweep in range(2 * _SWEEPS + 1):
        neighbours = above if sweep % 2 else below
        for layer in layers if sweep % 2 else reversed(layers):
            for item in layer:
                if neighbours[item]:
                    centres[item] = sum(centres[other] for other in neighbours[item]) / len(neighbours[item])
            _separate(layer, centres, widths)
    left = min((x - width / 2 for x, width in zip(centres, widths, strict=True)), default=0.0)
    right = max((x + width / 2 for x, width in zip(centres, widths, strict=True)), default=0.0)
    return Placement([(x - left, row) for x, row in zip(centres, rows, strict=True)], routes, right - left)


def _rows(count: int, arrows: Sequence[tuple[int, int]]) -> list[int]:
    """Each box as far up as its operands allow, except that one without any sits just above its first reader."""
    sources: dict[int, list[int]] = {item: [] for item in range(count)}
    for source, target in arrows:
        sources[target].append(source)
    rows = [0] * count
    for item in graphlib.TopologicalSorter(sources).static_order():
        rows[item] = max((rows[source] + 1 for source in sources[item]), default=0)
    for source, target in sorted(arrows, key=lambda arrow: -rows[arrow[1]]):
        if not sources[source]:
            rows[source] = rows[target] - 1
    return rows


def _separate(layer: list[int], centres: list[float], widths: Sequence[float]) -> None:
    """Move the boxes of one row as little as possible so that none overlap, by pooling those that collide."""
    layer.sort(key=centres.__getitem__)
    offsets, end = [], 0.0
    for item in layer:
        offsets.append(end + widths[item] / 2)
        end += widths[item] + _GAP
    pools: list[tuple[float, int]] = []  # a shift, and how many boxes have it
    for item, offset in zip(layer, offsets, strict=True):
        shift, size = centres[item] - offset, 1
        while pools and pools[-1][0] > shift:
            other_shift, other_size = pools.pop()
            shift, size = (shift * size + other_shift * other_size) / (size + other_size), size + other_size
        pools.append((shift, size))
    shifts = [shift for shift, size in pools for _ in range(size)]
    for item, offset, shift in zip(layer, offsets, shifts, strict=True):
        centres[item] = offset + shift
