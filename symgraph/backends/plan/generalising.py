"""Chooses how much of a call a new version of a segment may take for granted.

| Version | Numbers that are arguments | Questions about them |
|---|---|---|
| 1 | None | |
| 2 | Those that have changed. Those that have always been equal are one argument | Answered now |
| 3 | The same | Put off until the call, if one has been answered differently |
| 4 | All but unchanged lengths of shared variables. Only those that must be equal are one | Put off |
| 5 | All | Put off, and fusion relies only on what is proved |
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from symgraph.backends.loops.polynomial import Expr
from symgraph.backends.loops.shapes import Shapes
from symgraph.backends.loops.sizes import Sizes
from symgraph.graph import Graph, SharedVariable

_GENERAL_FROM, _ARGUMENTS_FREE_FROM, _STATE_FREE_FROM = 3, 4, 5
_TINY_LENGTH, _LONGEST_LIKE_TINY = 8, 64
_SHORTEST_TYPICAL_LENGTH = 16
_SAMPLES = 16

# The inputs' lengths, then the values of those that decide shapes.
Numbers = tuple[int, ...]


class Pattern(NamedTuple):
    """For each position in the numbers of a call: the value that it must have, or which of the sizes it is."""

    fixed: dict[int, int]
    variable: dict[int, int]

    def match(self, numbers: Numbers) -> list[int] | None:
        """The sizes, if the numbers fit."""
        given: dict[int, int] = {}
        if any(numbers[position] != value for position, value in self.fixed.items()) or any(
            given.setdefault(size, numbers[position]) != numbers[position] for position, size in self.variable.items()
        ):
            return None
        return list(given.values())


def generalise(
    graph: Graph, sizing: Sequence[int], history: Sequence[Numbers], answers_differ: bool
) -> tuple[Pattern, Shapes]:
    """For a version that serves the last of the calls that needed one. It raises if that call's shapes are invalid."""
    pasts, count = list(zip(*history, strict=True)), len(history)
    # Positions with equal keys are one size, and None stands for a constant.
    keys: list[Hashable] = [past if len(set(past)) > 1 else None for past in pasts]
    if count < _ARGUMENTS_FREE_FROM:
        return _shapes(graph, sizing, pasts, keys, general=answers_differ and count >= _GENERAL_FROM)

    stays = [
        unit or (isinstance(variable, SharedVariable) and count < _STATE_FREE_FROM)
        for variable in graph.inputs
        for unit in variable.broadcastable
    ] + [False] * len(sizing)
    keys = [None if stays[position] and key is None else position for position, key in enumerate(keys)]
    # A trial with a size for each shows which must be equal. Loops fuse only if those are the same size.
    pattern, trial = _shapes(graph, sizing, pasts, keys, general=True)
    from networkx.utils import UnionFind

    groups = UnionFind()
    for pair in trial.sizes.equalities():
        groups.union(*pair)
    for position, size in pattern.variable.items():
        keys[position] = None if groups[size] == groups[None] else groups[size]
    return _shapes(graph, sizing, pasts, keys, general=True)


def _shapes(
    graph: Graph, sizing: Sequence[int], pasts: Sequence[Numbers], keys: Sequence[Hashable], general: bool
) -> tuple[Pattern, Shapes]:
    is_early = all(len(past) < _STATE_FREE_FROM for past in pasts)
    sizes, pattern = Sizes(general, _SAMPLES if general and is_early else 0), Pattern({}, {})
    symbols: dict[Hashable, tuple[int, Expr]] = {}
    exprs: list[Expr] = []
    for position, (past, key) in enumerate(zip(pasts, keys, strict=True)):
        if key is None:
            pattern.fixed[position] = past[-1]
            exprs.append(past[-1])
            continue
        if key not in symbols:
            symbols[key] = len(symbols), _new_size(sizes, past, is_length=position < len(pasts) - len(sizing))
        pattern.variable[position] = symbols[key][0]
        exprs.append(symbols[key][1])
    remaining = iter(exprs)
    input_shapes = [tuple(next(remaining) for _ in range(v.ndim)) for v in graph.inputs]
    return pattern, Shapes(sizes, graph, input_shapes, dict(zip(sizing, remaining, strict=True)))


def _new_size(sizes: Sizes, past: Numbers, is_length: bool) -> Expr:
    """Loops that suit a tiny length would be slow for a much longer one."""
    if sizes.general:
        typical = max(*past, _SHORTEST_TYPICAL_LENGTH) if len(set(past)) > 1 else past[-1]
        return sizes.given(past[-1], typical, is_length)
    size = sizes.given(past[-1], is_length=is_length)
    if past[-1] < _TINY_LENGTH:
        sizes.assume_at_least(_LONGEST_LIKE_TINY, size)
    return size
