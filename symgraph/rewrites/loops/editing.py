"""A scan node taken apart, so that a rule can change it and put it together again."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from symgraph.analysis.shapes import Axis, Lengths
from symgraph.control.bodies import closed
from symgraph.graph import Apply, Constant, Variable, substitute, toposort
from symgraph.ops.scalar.logic import minimum
from symgraph.ops.scan import Scan
from symgraph.ops.slicing import take_slice
from symgraph.ops.views import length_of


class State(NamedTuple):
    initial: Variable  # outside the loop
    new: Variable  # in the body


class Built(NamedTuple):
    finals: dict[Variable, Variable]  # by state
    stacks: dict[Variable, Variable]  # by row


class ScanParts:
    """The dicts map variables of the body to what feeds them. Any variable of the body can be made such a key."""

    def __init__(self, node: Apply[Scan]) -> None:
        self.op, self.steps = node.op, node.inputs[0]
        pairs = list(zip(self.op.body.inputs, node.inputs[1:], strict=True))
        sequences, states, invariants = self.op.split_inputs(pairs)
        new_states, rows = self.op.split_outputs(self.op.body.outputs)
        self.sequences, self.invariants = dict(sequences), dict(invariants)
        self.states = {inner: State(initial, new) for (inner, initial), new in zip(states, new_states, strict=True)}
        self.rows = list(rows)
        self.condition = [self.op.body.outputs[-1]] if self.op.until else []

    def read_by(self, outputs: Iterable[Variable]) -> set[Variable]:
        """`outputs` and every variable of the body that they need within one step."""
        outputs = list(outputs)
        nodes = toposort(outputs, stop={*self.sequences, *self.invariants})
        return {*outputs, *(variable for node in nodes for variable in node.inputs)}

    def unreduced(self) -> set[Variable]:
        """The variables that reach a state or an output whole.

        Only these are worth a stack. A loop that reduces a large product at once may have been written to save memory.
        """
        found = {*self.rows, *(state.new for state in self.states.values())}
        for node in reversed(self.op.body.nodes):
            if not found.isdisjoint(node.outputs):
                found.update(
                    x for x, read in zip(node.inputs, node.reads, strict=True) if read.is_data and not read.reduces
                )
        return found

    def build(self) -> Built:
        """A new node, without the inputs that the body does not read, or reads twice, or that are single numbers."""
        rows = list(dict.fromkeys(self.rows))
        outputs = [*(state.new for state in self.states.values()), *rows, *self.condition]
        read = self.read_by(outputs)
        same: dict[Variable, Variable] = {}

        def distinct(feeds: dict[Variable, Variable]) -> dict[Variable, Variable]:
            first: dict[Variable, Variable] = {}
            same.update({inner: first.setdefault(outer, inner) for inner, outer in feeds.items() if inner in read})
            return first

        sequences = distinct(self.sequences)
        invariants = distinct({inner: outer for inner, outer in self.invariants.items() if not is_number(outer)})
        same.update({inner: outer for inner, outer in self.invariants.items() if is_number(outer)})
        body = closed([*sequences.values(), *self.states, *invariants.values()], substitute(outputs, same))
        op = replace(self.op, body=body, n_sequences=len(sequences), n_states=len(self.states))
        initials = [state.initial for state in self.states.values()]
        finals, stacks = op.split_outputs(op.make_node(self.steps, *sequences, *initials, *invariants).outputs)
        return Built(dict(zip(self.states, finals, strict=True)), dict(zip(rows, stacks, strict=True)))

    def replacement(self, built: Built) -> list[Variable]:
        """What stands for each output of the original node."""
        _, states, _ = self.op.split_inputs(self.op.body.inputs)
        _, rows = self.op.split_outputs(self.op.body.outputs)
        return [*(built.finals[state] for state in states), *(built.stacks[row] for row in rows)]

    def outer_length(self, inner: Axis) -> Variable | None:
        """The length of an axis of a row or a state, read from what feeds it."""
        if inner.variable in self.sequences:
            return length_of(self.sequences[inner.variable], inner.axis + 1)
        return length_of(self.states[inner.variable].initial, inner.axis) if inner.variable in self.states else None

    def visited(self, sequence: Variable, lengths: Lengths) -> Variable:
        """The rows of an outer sequence that the loop reads."""
        if lengths.equal(self.steps, Axis(sequence, 0)):
            return sequence
        return take_slice(sequence, [slice(None, self.steps)])

    def is_long_enough(self, sequence: Variable, lengths: Lengths) -> bool:
        """Whether the number of steps is known not to exceed the sequence's length, so that nothing need check it."""
        bounds = [self.steps]
        for bound in bounds:  # grows as it goes
            if bound.owner is not None and bound.owner.op == minimum:
                bounds += bound.owner.inputs
        return any(lengths.equal(bound, Axis(sequence, 0)) for bound in bounds)


def is_number(variable: Variable) -> bool:
    return isinstance(variable, Constant) and variable.data.size == 1
