"""The most bytes that a run of a graph holds at once, counted from its arrays so that the figure repeats exactly.

Views and elementwise results count only once a product, a loop or the caller needs them, since back ends fuse the rest.
"""

import numpy as np

from symgraph.graph import Constant, Nested, evaluate_node
from symgraph.ops.branch import Branch
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.products import MatMul
from symgraph.ops.scan import Scan
from symgraph.ops.views import Movement


def peak_bytes(graph, arguments):
    with np.errstate(all="ignore"):
        return sum(argument.nbytes for argument in arguments) + _run(graph, arguments)[1]


def _run(graph, arguments):
    """The outputs, and the peak beyond the arguments."""
    values = dict(zip(graph.inputs, arguments, strict=True))
    last_reader, stored = _last_readers(graph), {}
    peak = 0
    for turn, node in enumerate(graph.nodes):
        operands = [v.data if isinstance(v, Constant) and v not in values else values[v] for v in node.inputs]
        results, inner_peak = _evaluate(node, operands)
        for variable, result in zip(node.outputs, results, strict=True):
            values[variable] = result
            is_view = any(np.may_share_memory(result, operand) for operand in operands)
            if _is_stored(variable, graph) and not is_view:
                stored[variable] = result.nbytes
        peak = max(peak, sum(stored.values()) + inner_peak)
        stored = {variable: size for variable, size in stored.items() if last_reader[variable] > turn}
    return [values[v] if v in values else v.data for v in graph.outputs], peak


def _evaluate(node, operands):
    op, peaks = node.op, [0]

    def inside(graph, arguments):
        results, peak = _run(graph, arguments)
        peaks.append(peak)
        return results

    if isinstance(op, Scan):
        results = op.run(node, operands, lambda step: inside(op.body, step))
    elif isinstance(op, Branch):
        results = inside(op.if_true if operands[0] else op.if_false, operands[1:])
    else:
        results = evaluate_node(node, operands)
    return results, max(peaks)


def _is_stored(variable, graph):
    if not isinstance(variable.owner.op, Elemwise | Movement) or variable in graph.outputs:
        return True
    return any(isinstance(reader.op, MatMul | Nested) for reader in graph.readers.get(variable, ()))


def _last_readers(graph):
    """For each value, the turn after which nothing needs it, not even through values that are not stored."""
    last = dict.fromkeys(graph.outputs, len(graph.nodes))
    for turn, node in reversed(list(enumerate(graph.nodes))):
        for variable in node.outputs:
            last.setdefault(variable, turn)
        is_fused = not _is_stored(node.outputs[0], graph) or isinstance(node.op, Movement)
        until = max(last[variable] for variable in node.outputs) if is_fused else turn
        for variable in node.inputs:
            last[variable] = max(last.get(variable, 0), until)
    return last
