"""What a forward loop stores for its backward loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from symgraph.control.bodies import has_effects, is_dear_function, ragged, varying
from symgraph.control.transient import Marker
from symgraph.graph import Apply, Graph, Nested, Variable, toposort
from symgraph.ops.constants import constant
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.gathering import Put
from symgraph.ops.products import MatMul
from symgraph.ops.reduction import ArgReduce, Cumulative, Reduce
from symgraph.ops.scalar.arithmetic import add, sub
from symgraph.ops.scan import Scan
from symgraph.ops.slicing import SetSlice
from symgraph.ops.views import DimShuffle, Iota, Rebroadcast, Reshape, ShapeReader, length_of

# Besides ops that only move data. A nested loop has to run again in any case, for its own gradient.
_REDONE = (Elemwise, Reduce, ArgReduce, Cumulative, SetSlice, Put, ShapeReader, Iota, Marker, Nested)


def worth_saving(op: Scan, backward_outputs: Sequence[Variable]) -> list[Variable]:
    """What the forward loop stores at each step: the states, and the dear results that the backward step reads."""
    dear: set[Variable] = set()
    linear: set[Variable] = set()
    changing = varying(op) - ragged(op)
    for node in op.body.nodes:
        # A product is stored after whatever is added to it, since two products are often summed.
        continues = isinstance(node.op, DimShuffle | Rebroadcast | Reshape) or node.op in (add, sub)
        if isinstance(node.op, MatMul) or (continues and not linear.isdisjoint(node.inputs)):
            linear.add(node.out)
        if has_effects(node) if op.low_memory else node.out in linear or _is_dear(node):
            dear.update(output for output in node.outputs if output in changing)

    _, states, _ = op.split_inputs(op.body.inputs)
    nodes = toposort(backward_outputs, stop=dear)
    read = dict.fromkeys([*(variable for node in nodes for variable in node.inputs), *backward_outputs])
    by_value = {*backward_outputs, *(v for node in nodes if not isinstance(node.op, ShapeReader) for v in node.inputs)}
    # Unread states are dropped later, with the loop's other unused outputs.
    return [*states, *(variable for variable in read if variable in dear and variable in by_value)]


def _is_dear(node: Apply) -> bool:
    is_cheap = isinstance(node.op, _REDONE) or getattr(node.op, "moves_data", False)
    return not is_cheap or is_dear_function(node) or has_effects(node)


def run_saving(node: Apply, op: Scan, saved: Sequence[Variable]) -> tuple[Variable, Sequence[Variable]]:
    """The number of steps that the forward loop takes, and the stacks of `saved`."""
    new_states, _ = op.split_outputs(op.body.outputs)
    ending = [constant(False), op.body.outputs[-1]] if op.until else []
    saving = replace(op, body=Graph(op.body.inputs, [*new_states, *saved, *ending]))
    _, stacks = saving.split_outputs(saving.make_node(*node.inputs).outputs)
    return (length_of(stacks[-1], 0), stacks[:-1]) if op.until else (node.inputs[0], stacks)
