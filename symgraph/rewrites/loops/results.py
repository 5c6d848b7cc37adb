"""Reading a loop's results without storing every step."""

from __future__ import annotations

from symgraph.analysis.shapes import Axis, Lengths
from symgraph.graph import Apply, Constant, Variable
from symgraph.ops.constants import scalar_value
from symgraph.ops.scan import Scan
from symgraph.ops.slicing import INDEX, Slice
from symgraph.ops.views import Dim, length_of, repeated
from symgraph.rewrites.engine import Context, rule
from symgraph.rewrites.loops.editing import Loop
from symgraph.rewrites.loops.hoisting import TAGS, fixed_values


def _row_of(stack: Variable) -> Variable | None:
    """The body's variable that `stack` holds, if it is a loop's stack."""
    node = stack.owner
    if node is None or not isinstance(node.op, Scan) or stack.index < node.op.n_states:
        return None
    return node.op.body.outputs[stack.index]


@rule(Slice, tags=TAGS)
def last_step(node: Apply, context: Context) -> Variable | None:
    """`result[-1]` is the loop's final state."""
    assert isinstance(node.op, Slice)
    stack, *numbers = node.inputs
    row = _row_of(stack)
    if row is None or node.op.entries[0] is not INDEX or scalar_value(numbers[0]) != -1:
        return None
    scan = stack.owner
    assert scan is not None and isinstance(scan.op, Scan)
    new_states, _ = scan.op.split_outputs(scan.op.body.outputs)
    if scan.op.reverse or row not in new_states:
        return None
    # Indexing a broadcast is free, and still raises IndexError if there were no steps.
    return node.rebuilt([repeated(scan.outputs[new_states.index(row)], scan.inputs[0]), *numbers]).out


@rule(Dim, tags=TAGS)
def length_of_row(node: Apply, context: Context) -> Variable | None:
    """The shape of a stack's rows comes from the loop's inputs."""
    assert isinstance(node.op, Dim)
    (stack,) = node.inputs
    row = _row_of(stack)
    if row is None or stack.owner is None or node.op.axis == 0:
        return None
    loop, source = Loop(stack.owner), Lengths().source(Axis(row, node.op.axis - 1))
    if not isinstance(source, Axis):
        return source if isinstance(source, Constant) else fixed_values(loop).get(source)
    variable, axis = source
    if variable in loop.sequences:
        return length_of(loop.sequences[variable], axis + 1)
    if variable in loop.states:
        return length_of(loop.states[variable].initial, axis)
    return length_of(loop.invariants[variable], axis) if variable in loop.invariants else None
