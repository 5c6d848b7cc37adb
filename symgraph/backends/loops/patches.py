"""Adds several overlapping slices into a tensor in one pass, as the gradient of a stencil needs.

One after another, each would be a pass over the memory, since their rows are shifted against each other. So the result
is cut along every edge of a slice, into boxes within which the same terms apply. They are added in the same order.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from symgraph.backends.loops.builder import Builder
from symgraph.backends.loops.movement import Site, stretched
from symgraph.backends.loops.polynomial import Expr
from symgraph.backends.loops.sizes import untraced
from symgraph.backends.loops.tensors import Index, Tensor, new_tensor
from symgraph.backends.loops.values import Value, compute
from symgraph.graph import Apply
from symgraph.ops.scalar.arithmetic import add
from symgraph.ops.slicing import INDEX, SetSlice

_FEWEST_ELEMENTS = 1 << 15  # fewer stay in the cache between the passes
_MOST_BOXES = 27
_LARGEST_REPEATED_FORMULA = 16

Edges = tuple[Expr, Expr]


class Patch(NamedTuple):
    node: Apply
    edges: list[Edges]  # along each axis
    value: Tensor


def adds_a_slice(node: Apply) -> bool:
    return isinstance(node.op, SetSlice) and node.op.mode != "set" and INDEX not in node.op.entries


def patch_of(site: Site[SetSlice]) -> Patch | None:
    """For a node that `adds_a_slice`, unless that skips elements."""
    lengths = tuple(map(site.builder.sizes.traced, site.shape))
    spans = [span for span in site.op.spans(lengths, site.shapes.traced_sizes(site.node)) if span is not None]
    shape = tuple(site.shapes.extent(span.length) for span in spans)
    if 0 in shape or any(untraced(span.step) != 1 for span in spans):
        return None
    edges = [(untraced(span.start), untraced(span.start) + length) for span, length in zip(spans, shape, strict=True)]
    return Patch(site.node, edges, stretched(site, site.input(1), shape))


def patched(builder: Builder, base: Tensor, patches: Sequence[Patch]) -> Tensor:
    node = patches[-1].node
    if (pieces := _pieces(builder, base, patches)) is None:
        result = builder.copy(base, node, builder.order_of(base) or builder.order_of(patches[0].value))
        for patch in patches:
            builder.assign(_part(result, patch.edges), _sum(result, [patch], patch.edges), patch.node)
        return result
    stored = [
        patch._replace(value=builder.copy(patch.value, patch.node))
        if patch.value.weight.size > _LARGEST_REPEATED_FORMULA
        else patch
        for patch in patches
    ]
    result, hint = new_tensor(base.dtype, base.shape), builder.sizes.hint
    for box in itertools.product(*pieces):
        covering = [
            patch
            for patch in stored
            if all(hint(a) <= hint(start) < hint(b) for (a, b), (start, _) in zip(patch.edges, box, strict=True))
        ]
        builder.assign(_part(result, box), _sum(base, covering, box), node)
    return result


def _pieces(builder: Builder, base: Tensor, patches: Sequence[Patch]) -> list[list[Edges]] | None:
    """Each axis, cut at every edge. None if adding the slices in turn is as good."""
    sizes, pieces = builder.sizes, []
    if len(patches) < 2 or sizes.hint(base.size) < _FEWEST_ELEMENTS or base.weight.size > _LARGEST_REPEATED_FORMULA:
        return None
    for axis, extent in enumerate(base.shape):
        cuts = dict.fromkeys([0, extent, *(edge for patch in patches for edge in patch.edges[axis])])
        pieces.append(list(itertools.pairwise(sorted(cuts, key=sizes.hint))))
    rows = next(along for along, extent in zip(pieces, base.shape, strict=True) if extent != 1)
    if len(rows) == 1 or math.prod(map(len, pieces)) > _MOST_BOXES:
        return None
    return pieces if all(sizes.assume_at_least(end - start, 1) for along in pieces for start, end in along) else None


def _part(tensor: Tensor, box: Sequence[Edges]) -> Tensor:
    for axis, (start, end) in enumerate(box):
        tensor = tensor.section(axis, start, end - start)
    return tensor


def _sum(base: Tensor, patches: Sequence[Patch], box: Sequence[Edges]) -> Tensor:
    part = _part(base, box)

    def element(index: Index) -> Value:
        total = part.at(index)
        for patch in patches:
            within = [at + ours[0] - theirs[0] for at, ours, theirs in zip(index, box, patch.edges, strict=True)]
            total = compute(add, total, patch.value.at(within), node=patch.node)
        return total

    return Tensor(base.dtype, part.shape, element)
