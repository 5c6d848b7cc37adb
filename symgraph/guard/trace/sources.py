"""One step back: which elements an element was made from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from symgraph.graph import Variable
from symgraph.graph.reads import UNKNOWN, Access, Index, Key, stretched
from symgraph.guard.replay import blocks
from symgraph.guard.replay.interpreter import Element, Frame
from symgraph.ops.scalar.arithmetic import identity

Test = Callable[[np.ndarray], Any]

_FEWEST_STEPS_SKIPPED = 32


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
    if len(at) != element.variable.ndim:  # a fact about a shape names a whole variable, which may have no elements
        return None
    if node is None:
        if frame.parent is None or element.variable not in frame.arguments:
            return None
        outer, step = frame.path[-1]
        return Element(*frame.parent.nested(outer).outside(step, frame.graph.inputs.index(element.variable), at))
    op = node.primitive
    if op.graphs:
        return Element(*frame.nested(node).inside(element.variable.index, at))
    is_routed = any(read.access is Access.ROUTED for read in node.reads)
    sources = op.sources(node, at, frame) if op.moves_data or op == identity or is_routed else []
    return Element(frame, node.inputs[sources[0][0]], cast(Index, sources[0][1])) if len(sources) == 1 else None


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
    keys = node.primitive.sources(node, at, frame)
    if UNKNOWN in node.reads:  # the element at the same place is the likeliest, so it comes first
        shape = frame.shape(element.variable)
        keys = [*((k, at) for k, variable in enumerate(node.inputs) if frame.shape(variable) == shape), *keys]
    return [Region(frame, node.inputs[position], key) for position, key in keys]


def chosen_operands(element: Element) -> list[Element] | None:
    """For a function that returns one of its operands, those that it may have returned."""
    scalar = element.node.primitive.scalar if element.node else None
    if scalar is None or scalar.selects is None:
        return None
    given = operands(element)
    if scalar.name == "switch":
        return [given[1] if given[0].value else given[2]]
    result = element.value
    return [operand for operand in given if np.array_equal(operand.value, result, equal_nan=True)]


def state_number(frame: Frame, variable: Variable) -> int | None:
    """Which state of its scan a variable is, if it is one."""
    if frame.parent is None or variable not in frame.arguments:
        return None
    return frame.parent.nested(frame.path[-1][0]).state_number(frame.graph.inputs.index(variable))


def start_of_run(element: Element, test: Test) -> Element:
    """For a scan's state that has long passed `test` without a break, the same element where that began.

    Otherwise it is the element itself. Tracing takes such a state to have carried its bad value all the way.
    """
    frame, variable, at = element
    if frame.parent is None or (state := state_number(frame, variable)) is None:
        return element
    node, step = frame.path[-1]
    first = frame.parent.loop(node).start_of_run(step, state, at, test)
    return (
        element if abs(step - first) < _FEWEST_STEPS_SKIPPED else Element(frame.parent.enter(node, first), variable, at)
    )
