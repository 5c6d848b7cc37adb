"""Finding the loops that are there to save memory."""

from __future__ import annotations

from symgraph.analysis.concrete import ConcreteShapes
from symgraph.control.bodies import varying
from symgraph.control.open_loop import OpenLoop
from symgraph.control.transient import Deferred
from symgraph.graph import Apply, Graph, Variable
from symgraph.ops.constants import scalar_value
from symgraph.ops.scan import Scan
from symgraph.ops.slicing import INDEX, Slice
from symgraph.ops.views import DimShuffle, Rebroadcast, Reshape

# A value may be stored for all steps at once if that takes no more than this, ...
LARGEST_FREE_STACK = 64 << 20
# ... or no more than this many times what the loop holds in any case. An LSTM's gates are four times its state.
_MOST_GROWTH = 4


def needs_low_memory(
    loop: Apply[Scan | OpenLoop], graph: Graph, shapes: ConcreteShapes, is_differentiated: bool
) -> bool:
    """Whether storing some value of the loop's body for every step would multiply the memory that the loop needs."""
    op = loop.op
    steps = shapes.integer(loop.inputs[0])
    if steps is None:
        return False
    if isinstance(op, Scan):
        inner, changing = shapes.bodies[loop], varying(op)
        values = [v for node in op.body.nodes if not _is_view(node) for v in node.outputs if v in changing]
    else:
        inner, spanned = shapes, op.spanned(loop)
        values = [v for node in spanned if not _is_view(node) for v in node.outputs]
        # A gradient that the step takes goes back through the graph around the loop, and is as large as that.
        behind = (found for node in spanned if isinstance(node.op, Deferred) for found in node.op.spanned(node))
        values += [v for node in behind for v in node.outputs]
    largest = max((_bytes(variable, inner) for variable in values), default=0)
    held = sum(_bytes(sequence, shapes) for sequence in loop.inputs[1 : 1 + op.n_sequences])
    held += sum(_bytes(stack, shapes) for stack in loop.outputs[op.n_states :] if _is_stored(stack, graph))
    if is_differentiated:
        held += steps * sum(_bytes(state, shapes) for state in loop.outputs[: op.n_states])
    return steps * largest > max(LARGEST_FREE_STACK, _MOST_GROWTH * held)


def _is_view(node: Apply) -> bool:
    return isinstance(node.op, DimShuffle | Rebroadcast | Reshape | Slice)


def _bytes(variable: Variable, shapes: ConcreteShapes) -> int:
    return shapes.elements(variable) * variable.dtype.itemsize


def _is_stored(stack: Variable, graph: Graph) -> bool:
    """Whether anything reads more of a stack than its shape and its last row."""

    def reads_little(node: Apply) -> bool:
        is_row = isinstance(node.op, Slice) and node.op.entries[0] is INDEX
        return node.primitive.reads_only_shape or (is_row and scalar_value(node.inputs[1]) == -1)

    return stack in graph.outputs or not all(map(reads_little, graph.readers.get(stack, ())))
