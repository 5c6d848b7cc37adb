"""One step back: which elements an element was made from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from symgraph.graph import Apply, Nested, Variable
from symgraph.guard import blocks
from symgraph.guard.blocks import Index, Key, stretched, whole
from symgraph.guard.replay import Element, Frame
from symgraph.ops.assembly import Concatenate
from symgraph.ops.effects import PassThrough
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.gathering import Put, Take, selection_shape
from symgraph.ops.normalizers import Normalizer
from symgraph.ops.products import MatMul
from symgraph.ops.reduction import ArgReduce, Cumulative, Recurrence, Reduce
from symgraph.ops.scan import Scan
from symgraph.ops.slicing import SetSlice
from symgraph.ops.views import Movement, Reshape, ShapeReader
from symgraph.ops.windows import OverlapAdd

Test = Callable[[np.ndarray], Any]


class Region(NamedTuple):
    """Some elements of one variable."""

    frame: Frame
    variable: Variable
    key: Key

    def _element(self, at: Index | None) -> Element | None:
        return None if at is None else Element(self.frame, self.variable, at)

    def first(self, test: Test) -> Element | None:
        return self._element(blocks.find(self.frame.value(self.variable), test, self.key))

    def best(self, score: Test) -> Element | None:
        return self._element(blocks.best(self.frame.value(self.variable), score, self.key))

    def count(self, test: Test = np.ones_like) -> int:
        return blocks.count(self.frame.value(self.variable), test, self.key)

    @property
    def values(self) -> np.ndarray:
        return np.asarray(self.frame.value(self.variable)[self.key])


def operands(element: Element) -> list[Element]:
    """The operands of an elementwise result."""
    frame, node = element.frame, element.node
    assert node is not None
    return [Element(frame, variable, stretched(element.at, frame.shape(variable))) for variable in node.inputs]


def copied_from(element: Element) -> Element | None:
    """The element of which this is a mere copy: through a view, an index, or the boundary of a scan or a branch."""
    frame, node, at = element.frame, element.node, element.at
    if node is None:
        return _outside(element) if frame.parent is not None and element.variable in frame.arguments else None
    op = node.op
    if isinstance(op, Nested):
        return _inside(element, node)
    if isinstance(op, Movement):
        return Element(frame, node.inputs[0], _moved_from(frame, node, at))
    if isinstance(op, Concatenate):
        position = at[op.axis]
        for part in node.inputs:
            if position < frame.shape(part)[op.axis]:
                return Element(frame, part, (*at[: op.axis], position, *at[op.axis + 1 :]))
            position -= frame.shape(part)[op.axis]
    if isinstance(op, SetSlice | Put):
        written = _written_to(frame, node, at)
        if not written:
            return Element(frame, node.inputs[0], at)
        if op.mode == "set":
            return Element(frame, node.inputs[1], written[-1])
    if isinstance(op, PassThrough) or (isinstance(op, Elemwise) and op.scalar.name == "identity"):
        return Element(frame, node.inputs[0], at)
    return None


def copies(element: Element) -> list[Element]:
    """The element, then each that it is a copy of, back to the one that was computed or given."""
    chain = [element]
    while (earlier := copied_from(chain[-1])) is not None:
        chain = [*chain[:16], earlier]  # frames are heavy, and a state can be handed through a long scan
    return chain


def regions(element: Element) -> list[Region]:
    """What went into an element that is not a copy. For an op that is not known, that is all of each input."""
    frame, node, at = element.frame, element.node, element.at
    assert node is not None
    op, everything = node.op, slice(None)
    keys: list[tuple[int, Key]]
    if isinstance(op, Elemwise):
        return [Region(*operand) for operand in operands(element)]
    if isinstance(op, ShapeReader):
        keys = []
    elif isinstance(op, Reduce | ArgReduce | Normalizer):
        axes, ndim = (op.axis,) if isinstance(op, ArgReduce) else op.axes, node.inputs[0].ndim
        kept = iter(at if len(at) < ndim else [i for axis, i in enumerate(at) if axis not in axes])
        keys = [(0, tuple(everything if axis in axes else next(kept) for axis in range(ndim)))]
    elif isinstance(op, Cumulative | Recurrence):
        prefix: Key = (*at[: op.axis], slice(0, at[op.axis] + 1), *at[op.axis + 1 :])
        keys = [(position, prefix) for position in range(len(node.inputs))]
    elif isinstance(op, MatMul):
        a, b = (stretched(at[:-2], frame.shape(variable)) for variable in node.inputs)
        keys = [(0, (*a, at[-2], everything)), (1, (*b, everything, at[-1]))]
    elif isinstance(op, SetSlice | Put):
        keys = [(0, at), *((1, place) for place in _written_to(frame, node, at))]
    elif isinstance(op, OverlapAdd):
        keys = [(0, place) for place in _overlapping(op, frame.shape(node.inputs[0]), at)]
    else:
        shapes = [frame.shape(variable) for variable in node.inputs]
        alike: list[tuple[int, Key]] = [
            (position, at) for position, shape in enumerate(shapes) if shape == frame.shape(element.variable)
        ]
        keys = [*alike, *enumerate(map(whole, shapes))]
    return [Region(frame, node.inputs[position], key) for position, key in keys]


def chosen_operands(element: Element) -> list[Element] | None:
    """For a function that returns one of its operands, those that it may have returned."""
    node = element.node
    if node is None or not isinstance(node.op, Elemwise) or node.op.scalar.selects is None:
        return None
    given = operands(element)
    if node.op.scalar.name == "switch":
        return [given[1] if given[0].value else given[2]]
    result = element.value
    return [operand for operand in given if np.array_equal(operand.value, result, equal_nan=True)]


def _coordinates(shape: Index) -> list[np.ndarray]:
    """For each axis, every element's position along it, in views that take no room."""
    return [np.broadcast_to(line, shape) for line in np.indices(shape, sparse=True)]


def _moved_from(frame: Frame, node: Apply, at: Index) -> Index:
    shape, others = frame.shape(node.inputs[0]), [np.asarray(frame.value(v)) for v in node.inputs[1:]]
    if isinstance(node.op, Reshape):
        flat = np.ravel_multi_index(at, frame.shape(node.out)) if at else 0
        return tuple(map(int, np.unravel_index(flat, shape)))
    if isinstance(node.op, Take):
        leading = [int(index[stretched(at, index.shape)]) % n for index, n in zip(others, shape, strict=False)]
        return (*leading, *at[others[0].ndim :])
    op: Any = node.op
    return tuple(int(op.evaluate(node, line, *others)[at]) for line in _coordinates(shape))


def _written_to(frame: Frame, node: Apply, at: Index) -> list[Index]:
    """The elements of the value that an indexed write puts at `at`, in the order of writing."""
    shape, numbers = frame.shape(node.inputs[0]), [np.asarray(frame.value(v)) for v in node.inputs[2:]]
    if isinstance(node.op, SetSlice):
        place = []
        for entry, n, i in zip(node.op.key_from([int(number) for number in numbers]), shape, at, strict=True):
            covered = range(n)[entry] if isinstance(entry, slice) else [entry % n]
            if i not in covered:
                return []
            place += [covered.index(i)] if isinstance(entry, slice) else []
        places = [tuple(place)]
    else:
        hits = np.ones(selection_shape(shape[: len(numbers)], [index.shape for index in numbers]), bool)
        for index, n, i in zip(numbers, shape, at, strict=False):
            hits &= index.astype("int64") % n == i
        places = [(*map(int, hit), *at[len(numbers) :]) for hit in np.argwhere(hits)]
    return [stretched(place, frame.shape(node.inputs[1])) for place in places]


def _overlapping(op: OverlapAdd, shape: Index, at: Index) -> list[Index]:
    window, positions = shape[-2 * op.rank : -op.rank], shape[-op.rank :]
    places = []
    for cell in np.ndindex(*window):
        steps = zip(at[-op.rank :], cell, op.dilations, op.strides, strict=True)
        found = [divmod(i - k * dilation, stride) for i, k, dilation, stride in steps]
        if all(rest == 0 and 0 <= p < n for (p, rest), n in zip(found, positions, strict=True)):
            places.append((*at[: -op.rank], *cell, *(p for p, _ in found)))
    return places


def _inside(element: Element, node: Apply) -> Element:
    frame, position, at = element.frame, element.variable.index, element.at
    if not isinstance(node.op, Scan):
        inner = frame.enter(node)
    elif position >= node.op.n_states:
        inner, at = frame.enter(node, at[0]), at[1:]
    elif times := frame.loop(node).times:
        inner = frame.enter(node, times[-1])
    else:
        return Element(frame, node.inputs[1 + node.op.n_sequences + position], at)
    return Element(inner, inner.graph.outputs[position], at)


def state_number(frame: Frame, variable: Variable) -> int | None:
    """Which state of its scan a variable is, if it is one."""
    op = frame.path[-1][0].op if frame.path else None
    states = list(op.split_inputs(frame.graph.inputs)[1]) if isinstance(op, Scan) else []
    return states.index(variable) if variable in states else None


def _outside(element: Element) -> Element:
    frame, at = element.frame, element.at
    assert frame.parent is not None
    (node, step), position = frame.path[-1], frame.graph.inputs.index(element.variable)
    if isinstance(node.op, Scan) and position < node.op.n_sequences:
        at = (step, *at)
    elif (state := state_number(frame, element.variable)) is not None:
        times = frame.parent.loop(node).times
        if step != times[0]:
            return Element(frame.parent.enter(node, step - times.step), frame.graph.outputs[state], at)
    return Element(frame.parent, node.inputs[1 + position], at)
