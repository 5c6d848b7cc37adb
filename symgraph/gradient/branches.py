"""The gradient of a branch is a branch on the same condition."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from symgraph.gradient.masks import Masked, full_mask
from symgraph.gradient.summation import in_own_type
from symgraph.graph import Apply, Graph, Variable
from symgraph.ops.branch import Branch

Gradients = Sequence[Masked | None]
Backpropagate = Callable[..., list[Masked | None]]


def branch_gradient(
    node: Apply[Branch], grads: Gradients, wanted: Sequence[bool], backpropagate: Backpropagate
) -> Gradients:
    given = {position: part for position, part in enumerate(grads) if part is not None}
    seeds = {p: Masked(g.type(), None if mask is None else mask.type(), drops) for p, (g, mask, drops) in given.items()}
    positions = [position for position, is_wanted in enumerate(wanted[1:]) if is_wanted]
    found = [
        backpropagate([(side.outputs[p], seed) for p, seed in seeds.items()], [side.inputs[p] for p in positions])
        for side in node.op.graphs
    ]
    # An argument is masked if a side selects within it, or does not read it at all.
    masked = [
        i for i, pair in enumerate(zip(*found, strict=True)) if any(p is None or p.mask is not None for p in pair)
    ]
    sides = []
    for side, parts in zip(node.op.graphs, found, strict=True):
        wrt = [side.inputs[position] for position in positions]
        outputs = [*map(in_own_type, parts, wrt), *(full_mask(parts[i], wrt[i]) for i in masked)]
        sides.append(Graph([*side.inputs, *_flat(seeds)], outputs))
    outputs = Branch(*sides).make_node(*node.inputs, *_flat(given)).outputs
    masks = dict(zip(masked, outputs[len(positions) :], strict=True))
    drops_data = all(part.drops_data for part in given.values())
    results = {position: Masked(outputs[i], masks.get(i), drops_data) for i, position in enumerate(positions)}
    return [None, *(results.get(position) for position in range(len(node.inputs) - 1))]


def _flat(parts: dict[int, Masked]) -> list[Variable]:
    return [variable for part in parts.values() for variable in (part.gradient, part.mask) if variable is not None]
