"""Which finite-looking results are wrong, because a NaN decided something or an overflow was absorbed on the way.

A *site* is a node that lost a non-finite operand. Each variable downstream of one gets a boolean *mark*, true at
the elements that the loss tainted. Marks are ordinary variables, which NumPy can replay and a back end can compile.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import reduce as fold
from typing import Any, NamedTuple

import numpy as np

from symgraph.graph import Apply, Constant, Graph, Origin, Variable, inheriting, is_float, rebuild
from symgraph.graph.reads import Access, Read
from symgraph.guard.options import GuardOptions
from symgraph.guard.replay.hosts import StandIn
from symgraph.ops.branch import Branch
from symgraph.ops.constants import constant, like
from symgraph.ops.effects import PassThrough
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.gathering import Take
from symgraph.ops.products import MatMul
from symgraph.ops.reduction import ArgReduce, Cumulative, Reduce, reduce
from symgraph.ops.scalar.casts import cast
from symgraph.ops.scalar.logic import clip, eq, isinf, isnan, neq, switch
from symgraph.ops.scan import Scan
from symgraph.ops.views import Movement, broadcast_like, dimshuffle, pad_right, with_pattern

Mark = Variable | None  # None: no element can be tainted

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "neq")
_ESTIMATE_DEPTH = 8


def losable_inputs(node: Apply, options: GuardOptions) -> tuple[list[int], list[int]]:
    """The positions of the inputs whose NaN, and of those whose infinity, the node can lose."""
    op = node.op
    if tests_finiteness(node) or (isinstance(op, StandIn) and any(is_float(v.dtype) for v in node.outputs)):
        return [], []  # a host step that returns floats and no NaN has dealt with it
    absorbing = [i for i in (op.scalar.absorbs if isinstance(op, Elemwise) else ()) if is_float(node.inputs[i].dtype)]
    deciding = range(len(node.inputs)) if isinstance(op, StandIn) else node.primitive.deciding_inputs(node)
    nans = sorted({*absorbing, *(i for i in deciding if is_float(node.inputs[i].dtype))})
    return nans if options.nan_is_error else [], absorbing if options.inf_is_error else []


def tests_finiteness(node: Apply) -> bool:
    """`x != x` and `abs(x) < inf` are ways to write isnan and isfinite."""
    if not isinstance(node.op, Elemwise) or node.op.scalar.name not in _COMPARISONS:
        return False
    against_infinity = any(isinstance(x, Constant) and np.isposinf(x.data).all() for x in node.inputs)
    return node.inputs[0] is node.inputs[1] or (against_infinity and node.op.scalar.name not in ("eq", "neq"))


def _union(marks: Iterable[Mark]) -> Mark:
    present = [mark for mark in marks if mark is not None]
    return fold(lambda a, b: a | b, present) if present else None


def _anywhere(mark: Mark, axes: Sequence[int] | None = None) -> Mark:
    return None if mark is None else reduce("sum", mark, axes) > 0


def _spread(mark: Mark, model: Variable) -> Variable:
    """`mark` with the shape and broadcast pattern of `model`."""
    if mark is not None and mark.broadcastable == model.broadcastable:
        return mark
    return broadcast_like(constant(False) if mark is None else mark, model)


class _Marked(NamedTuple):
    outputs: list[Variable]
    marks: list[Mark]
    alarm: Mark


class Taint:
    """Builds a copy of a graph that also computes marks for the given sites.

    With `alarms`, it also computes one boolean: whether any other node lost a non-finite operand.
    Without `follows_products`, a mark that reaches a matrix product sets that alarm, which is far cheaper.
    """

    def __init__(
        self,
        graph: Graph,
        sites: Collection[Apply],
        options: GuardOptions,
        alarms: bool = False,
        follows_products: bool = True,
    ) -> None:
        self._sites, self._options, self._alarms = sites, options, alarms
        self._follows_products = follows_products
        self._given = set(graph.inputs)
        self._estimates: dict[Variable, Variable] = {}
        self.marks: dict[Variable, Variable] = {}  # keyed by the variables of the copy
        self.losses: dict[Variable, Variable] = {}  # for a site's output, the elements tainted at the site itself
        with inheriting(Origin()):
            self.outputs, self.output_marks, alarm = self._copy(graph, graph.inputs)
            self.verdict = _spread(_union([alarm, *map(_anywhere, self.output_marks)]), constant(False))

    def _copy(self, graph: Graph, inputs: Sequence[Variable]) -> _Marked:
        alarm: Mark = None

        def visit(original: Apply, operands: list[Variable]) -> Sequence[Variable]:
            nonlocal alarm
            node = original.rebuilt(operands)
            given = [self.marks.get(variable) for variable in node.inputs]
            marks: Sequence[Mark]
            if isinstance(node.op, Scan | Branch):
                node, marks, inner_alarm = (self._scan if isinstance(node.op, Scan) else self._branch)(node, given)
                alarm = _union([alarm, inner_alarm])
            elif isinstance(node.op, MatMul) and not self._follows_products:
                marks, alarm = [None], _union([alarm, *map(_anywhere, given)])
            else:
                marks = [_propagate(node, given) if any(m is not None for m in given) else None] * len(node.outputs)
            lost = self._lost(node, refine=True) if original in self._sites else None
            if self._alarms and original not in self._sites:
                alarm = _union([alarm, _anywhere(self._lost(node, refine=False))])
            outputs = node.outputs[: len(original.outputs)]
            for output, mark in zip(outputs, marks, strict=False):
                if lost is not None:
                    self.losses[output] = _spread(lost, output)
                if mark is not None or lost is not None:
                    self.marks[output] = _spread(_union([mark, lost]), output)
            return outputs

        outputs = list(rebuild(graph, visit, new=dict(zip(graph.inputs, inputs, strict=True))).outputs)
        return _Marked(outputs, [self.marks.get(output) for output in outputs], alarm)

    def _lost(self, node: Apply, refine: bool) -> Mark:
        op, (nans, infinities) = node.op, losable_inputs(node, self._options)
        if not isinstance(op, Elemwise):
            axes = [op.axis] if isinstance(op, ArgReduce) else None
            return _union(_anywhere(isnan(node.inputs[i]), axes) for i in nans)
        lost = _union(isnan(node.inputs[i]) for i in nans)
        absorbed = _union(isinf(node.inputs[i]) for i in infinities)
        if not is_float(node.out.dtype):
            return _union([lost, absorbed])
        if absorbed is not None and refine:
            # 1 / (2 + exp(200)) is rightly 0. Only a result that a larger float would have changed is wrong.
            limits = np.finfo(node.out.dtype)
            truth = op(*(self._estimate(x, _ESTIMATE_DEPTH) for x in node.inputs))
            absorbed &= abs(truth - node.out) > like(float(limits.tiny / limits.eps), truth) + 1e-3 * abs(node.out)
        lost = _union([lost, absorbed])
        if lost is not None and op.scalar.name == "switch":
            return lost & neq(*node.inputs[1:])
        return None if lost is None else lost & ~(isnan(node.out) | isinf(node.out))

    def _estimate(self, x: Variable, depth: int) -> Variable:
        """`x` in float64, with a finite number, no larger than the true one, in place of each overflow."""
        if not is_float(x.dtype):
            return x
        if x not in self._estimates:
            self._estimates[x] = self._new_estimate(x, depth)
        return self._estimates[x]

    def _new_estimate(self, x: Variable, depth: int) -> Variable:
        node, wide = x.owner, cast(x, "float64")
        if isinstance(x, Constant) or x in self._given:
            return wide  # an infinity here was meant
        if node is None or depth == 0 or not isinstance(node.op, Elemwise | Reduce | Movement):
            return _saturated(wide, x.dtype)
        inputs = [self._estimate(operand, depth - 1) for operand in node.inputs]
        if not isinstance(node.op, Elemwise):
            again = node.op(*inputs)
            return with_pattern(_saturated(again) if isinstance(node.op, Reduce) else again, x.broadcastable)
        again = cast(inputs[0] if node.op.scalar.name.startswith("cast_") else node.op(*inputs), "float64")
        exact = _union(isinf(v) | eq(v, pole) for v in inputs for pole in {0.0, *node.op.scalar.poles})
        return switch(isinf(x), switch(exact, again, _saturated(again)), wide)

    def _inner_inputs(self, graph: Graph, marked: Sequence[bool]) -> tuple[list[Variable], list[Variable]]:
        """Fresh inputs for a nested graph, and inputs for the marks of those that are `marked`."""
        inputs = [variable.type(variable.name) for variable in graph.inputs]
        self.marks.update({v: v.type.clone("bool")() for v, wanted in zip(inputs, marked, strict=True) if wanted})
        return inputs, [self.marks[variable] for variable in inputs if variable in self.marks]

    def _scan(self, node: Apply, given: Sequence[Mark]) -> tuple[Apply, list[Mark], Mark]:
        op: Any = node.op
        outer, marked = op.split_inputs(node.inputs[1:]), op.split_inputs([m is not None for m in given[1:]])
        inputs, _ = self._inner_inputs(op.body, [*marked[0], *[True] * op.n_states, *marked[2]])
        inner, body = op.split_inputs(inputs), self._copy(op.body, inputs)
        (states, rows), (state_marks, row_marks) = op.split_outputs(body.outputs), op.split_outputs(body.marks)
        stop = body.outputs[-1:] if op.until else []

        def with_marks(variables: Sequence[Variable]) -> list[Variable]:
            return [*variables, *(self.marks[variable] for variable in variables if variable in self.marks)]

        def spread(marks: Sequence[Mark], models: Sequence[Variable]) -> list[Variable]:
            return [_spread(mark, model) for mark, model in zip(marks, models, strict=True)]

        # Two more states: whether an alarm has gone, and whether the decision to stop has been tainted.
        flags = [constant(False).type(), constant(False).type()]
        new_flags = [_union([flags[0], body.alarm]), _union([flags[1], body.marks[-1] if op.until else None])]
        body_inputs = [*with_marks(inner[0]), *with_marks(inner[1]), *flags, *with_marks(inner[2])]
        new_states: list[Any] = [*states, *spread(state_marks, states), *new_flags]
        graph = Graph(body_inputs, [*new_states, *rows, *spread(row_marks, rows), *stop])
        longer = replace(op, body=graph, n_sequences=len(with_marks(inner[0])), n_states=len(new_states))
        initial = [*outer[1], *spread(op.split_inputs(given[1:])[1], outer[1]), constant(False), constant(False)]
        with inheriting(node.origin):
            results = longer.make_node(node.inputs[0], *with_marks(outer[0]), *initial, *with_marks(outer[2])).outputs
        n, first_row = op.n_states, len(new_states)
        outputs = [*results[:n], *results[first_row : first_row + len(rows)]]
        everything = _union([given[0], results[first_row - 1] if op.until else None])
        marks = [_union([mark, everything]) for mark in (*results[n : 2 * n], *results[first_row + len(rows) :])]
        return _presenting(node, outputs), marks, results[first_row - 2]

    def _branch(self, node: Apply, given: Sequence[Mark]) -> tuple[Apply, list[Mark], Mark]:
        graphs = []
        for side in node.op.graphs:  # type: ignore[attr-defined]
            inputs, input_marks = self._inner_inputs(side, [mark is not None for mark in given[1:]])
            copy = self._copy(side, inputs)
            marks = [_spread(mark, output) for mark, output in zip(copy.marks, copy.outputs, strict=True)]
            graphs.append(Graph([*inputs, *input_marks], [*copy.outputs, *marks, _spread(copy.alarm, constant(False))]))
        with inheriting(node.origin):
            results = Branch(*graphs).make_node(*node.inputs, *(mark for mark in given[1:] if mark is not None)).outputs
        n = len(node.outputs)
        return _presenting(node, results[:n]), [_union([mark, given[0]]) for mark in results[n:-1]], results[-1]


def _presenting(node: Apply, outputs: Sequence[Variable]) -> Apply:
    """A node like `node` whose outputs are those of the longer node that replaces it. It belongs to no graph."""
    for old, output in zip(node.outputs, outputs, strict=True):
        output.name = old.name
    view = Apply(node.op, node.inputs, [], node.origin)
    view.outputs = list(outputs)
    return view


def _saturated(x: Variable, dtype: str = "float64") -> Variable:
    largest = float(np.finfo(dtype).max)
    return clip(x, like(-largest, x), like(largest, x))


def _propagate(node: Apply, given: Sequence[Mark]) -> Mark:
    """The mark of a node's outputs, given its inputs'. It may still have to be broadcast."""
    op = node.primitive
    if op.scalar is not None:
        return _propagate_elementwise(op.scalar.name, node.inputs, given)
    triples = list(zip(node.inputs, given, node.reads, strict=True))
    accesses = {read.access for _, mark, read in triples if mark is not None}
    if Access.FACTOR in accesses:
        # A tainted factor does no harm where it meets a true zero.
        live = [cast(_union([neq(x, 0), mark]), "float32") for x, mark, _ in triples]
        left = None if given[0] is None else op(cast(given[0], "float32"), live[1]) > 0
        return _union([left, None if given[1] is None else op(live[0], cast(given[1], "float32")) > 0])
    moved = None
    if isinstance(op, PassThrough):  # which must not run again
        return given[0]
    if Access.ROUTED in accesses:
        # The op is linear in its data, so it moves marks as it moves values.
        moved = op(*(cast(_spread(mark, x), "float32") if read.is_data else x for x, mark, read in triples)) > 0
    if isinstance(op, Take):  # each index chooses one element, even where `reads` cannot vouch for its length
        return _union([moved, *(pad_right(mark, node.out.ndim) for mark in given[1:] if mark is not None)])
    others = [(mark, read) for _, mark, read in triples if read.access not in (Access.ROUTED, Access.NOTHING)]
    return _union([moved, *(_along_lanes(mark, read, node) for mark, read in others if mark is not None)])


def _along_lanes(mark: Variable, read: Read, node: Apply) -> Mark:
    kept = read.parallel()
    for own in read.across if read.access is Access.PREFIX else ():
        mark, kept[own] = Cumulative("sum", own)(cast(mark, "float32")) > 0, read.axes[own] or 0
    if not kept or len({output.ndim for output in node.outputs}) > 1:
        return _anywhere(mark)
    if whole := [own for own in range(mark.ndim) if own not in kept]:
        mark = reduce("sum", mark, whole, keepdims=True) > 0
    sources = {axis: own for own, axis in kept.items()}
    return dimshuffle(mark, [sources.get(axis, "x") for axis in range(node.out.ndim)])


def _propagate_elementwise(name: str, inputs: Sequence[Variable], given: Sequence[Mark]) -> Mark:
    if name in ("isnan", "isinf"):
        return None
    if name == "switch":
        sides = [constant(False) if mark is None else mark for mark in given[1:]]
        if given[0] is None:
            return switch(inputs[0], *sides)
        return switch(given[0], neq(*inputs[1:]) | sides[0] | sides[1], switch(inputs[0], *sides))
    mark: Any = _union(given)
    if name in ("mul", "and") or (name == "or" and all(x.dtype == "bool" for x in inputs)):
        # An unspoilt operand can settle the result alone.
        for x, own in zip(inputs, given, strict=True):
            leaves_open = ~x if name == "or" else neq(x, 0)
            mark = mark & _union([leaves_open, own])
    return mark
