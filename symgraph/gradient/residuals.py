"""What a forward loop stores for its backward loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from symgraph.control.bodies import has_effects, is_dear_function, ragged, varying
from symgraph.graph import Apply, Graph, Primitive, Variable, toposort
from symgraph.ops.constants import constant
from symgraph.ops.products import MatMul
from symgraph.ops.scalar.arithmetic import add, sub
from symgraph.ops.scan import Scan
from symgraph.ops.views import DimShuffle, Rebroadcast, Reshape, ShapeReader, length_of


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
        if node.out in linear or _is_dear(node):
            dear.update(output for output in node.outputs if output in changing)

    _, states, _ = op.split_inputs(op.body.inputs)
    nodes = toposort(backward_outputs, stop=dear)
    read = dict.fromkeys([*(variable for node in nodes for variable in node.inputs), *backward_outputs])
    by_value = {*backward_outputs, *(v for node in nodes if not isinstance(node.op, ShapeReader) for v in node.inputs)}
    # Unread states are dropped later, with the loop's other unused outputs.
    return [*states, *(variable for variable in read if variable in dear and variable in by_value)]


def _is_dear(node: Apply) -> bool:
    if not isinstance(node.op, Primitive) or has_effects(node):
        return True
    return is_dear_function(node) or type(node.op).expand is not Primitive.expand


def run_saving(node: Apply, op: Scan, saved: Sequence[Variable]) -> tuple[Variable, Sequence[Variable]]:
    """The number of steps that the forward loop takes, and the stacks of `saved`."""
    new_states, _ = op.split_outputs(op.body.outputs)
    ending = [constant(False), op.body.outputs[-1]] if op.until else []
    saving = replace(op, body=Graph(op.body.inputs, [*new_states, *saved, *ending]))
    _, stacks = saving.split_outputs(saving.make_node(*node.inputs).outputs)
    return (length_of(stacks[-1], 0), stacks[:-1]) if op.until else (node.inputs[0], stacks)
