"""What a forward loop stores for its backward loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from symgraph.control.bodies import has_effects, is_expensive_function, ragged, varying
from symgraph.graph import Apply, Graph, Variable, toposort
from symgraph.graph.reads import Access
from symgraph.ops.constants import constant
from symgraph.ops.scalar.arithmetic import add, sub
from symgraph.ops.scan import Scan
from symgraph.ops.views import Reshape, length_of


def worth_saving(op: Scan, backward_outputs: Sequence[Variable]) -> list[Variable]:
    """What the forward loop stores at each step: the states, and the expensive results that the backward step reads."""
    expensive: set[Variable] = set()
    linear: set[Variable] = set()
    changing = varying(op) - ragged(op) - _from_shapes(op)
    for node in op.body.nodes:
        # A product is stored after whatever is added to it, since two products are often summed.
        continues = isinstance(node.op, Reshape) or node.primitive.rearranges_axes or node.op in (add, sub)
        if any(read.access is Access.FACTOR for read in node.reads) or (
            continues and not linear.isdisjoint(node.inputs)
        ):
            linear.add(node.out)
        if has_effects(node) if op.low_memory else node.out in linear or _is_expensive(node):
            expensive.update(output for output in node.outputs if output in changing)

    _, states, _ = op.split_inputs(op.body.inputs)
    nodes = toposort(backward_outputs, stop=expensive)
    read = dict.fromkeys([*(variable for node in nodes for variable in node.inputs), *backward_outputs])
    by_value = {*backward_outputs, *(v for node in nodes if not node.primitive.reads_only_shape for v in node.inputs)}
    # Unread states are dropped later, with the loop's other unused outputs.
    return [*states, *(variable for variable in read if variable in expensive and variable in by_value)]


def _from_shapes(op: Scan) -> set[Variable]:
    """Integers such as `h.shape[1] // 2`. If they were stored, the backward step's shapes would seem to vary."""
    found: set[Variable] = set()
    changing = varying(op)
    for node in op.body.nodes:
        is_fixed = node.primitive.reads_only_shape or all(v in found or v not in changing for v in node.inputs)
        if is_fixed and not has_effects(node):
            found.update(node.outputs)
    return {variable for variable in found if not variable.dtype.is_float}


def _is_expensive(node: Apply) -> bool:
    op = node.primitive
    # A nested loop has to run again in any case, for its own gradient.
    return (
        has_effects(node) or is_expensive_function(node) or not (op.is_cheap or op.moves_data or op.scalar or op.graphs)
    )


def run_saving(node: Apply, op: Scan, saved: Sequence[Variable]) -> tuple[Variable, Sequence[Variable]]:
    """The number of steps that the forward loop takes, and the stacks of `saved`."""
    new_states, _ = op.split_outputs(op.body.outputs)
    ending = [constant(False), op.body.outputs[-1]] if op.until else []
    saving = replace(op, body=Graph(op.body.inputs, [*new_states, *saved, *ending]))
    _, stacks = saving.split_outputs(saving.make_node(*node.inputs).outputs)
    return (length_of(stacks[-1], 0), stacks[:-1]) if op.until else (node.inputs[0], stacks)
