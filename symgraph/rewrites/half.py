"""Half precision: float16 and bfloat16 are stored in 16 bits and computed in float32.

`compute_in_float32` spells each op on them as `round(op(widen(x)))`, whatever the optimizer. So the other rules, the
guard and the back ends meet half precision only in casts and in ops that move data. That is the program as written.
The stability rule `keep_float32` then drops each rounding that is widened again at once.

The gradient sees the same spelling, with two exceptions: products are spelled only after it, and so is plain arithmetic
when no stability rule runs.
"""

from __future__ import annotations

from collections.abc import Sequence

from symgraph.control.transient import Marker
from symgraph.graph import Apply, Constant, Graph, Variable, all_nodes, inheriting, substitute
from symgraph.graph.dtypes import FLOAT32, FLOAT64
from symgraph.ops.gathering import Put
from symgraph.ops.products import MatMul
from symgraph.ops.scalar.arithmetic import inv, mul, pow_, sqr, sqrt, true_div
from symgraph.ops.scalar.casts import ROUNDINGS, cast, is_float_cast, pinned
from symgraph.ops.scalar.logic import isinf, isnan
from symgraph.ops.scalar.transcendental import exp, log
from symgraph.ops.scan import Scan
from symgraph.ops.slicing import SetSlice
from symgraph.rewrites.engine import Context, Replacement, rule

_PLAIN_ARITHMETIC = (mul, true_div, inv, pow_, sqr, sqrt, exp, log)


def has_half(graph: Graph) -> bool:
    return any(v.dtype.is_half for node in all_nodes(graph) for v in (*node.inputs, *node.outputs))


@rule(tags=())
def compute_in_float32(node: Apply, context: Context) -> Replacement:
    """Spell an op on half-precision tensors as one on float32, with its results rounded."""
    if not any(v.dtype.is_half for v in (*node.inputs, *node.outputs)) or isinstance(node.op, MatMul):
        return None
    if is_float_cast(node):
        return None
    if node.primitive.keeps_half and not _accumulates_afresh(node):
        return None
    if node.primitive.scalar is not None and node.out.dtype == FLOAT64:
        # Not by way of float32, to which the gradient would be rounded on its way back.
        return _retyped(node, [cast(x, FLOAT64) if x.dtype.is_half else x for x in node.inputs])
    # A test for overflow asks about the number that would be stored.
    operands = map(pinned, node.inputs) if node.op in (isinf, isnan) else node.inputs
    return _rounded(node, _retyped(node, [_widened(x) for x in operands]))


@rule(tags=())
def differentiate_in_float32(node: Apply, context: Context) -> Replacement:
    """The same before a gradient is taken as written, except for plain arithmetic.

    Its derivatives are then ops that each round, and overflow where PyTorch's do. That of a softmax rounds once.
    """
    return None if node.op in _PLAIN_ARITHMETIC else compute_in_float32.apply(node, context)


@rule(MatMul, tags=())
def multiply_in_float32(node: Apply, context: Context) -> Replacement:
    """The same for a product. Its operands always round, so that it can run on a processor's 16-bit instructions.

    This waits until gradients are taken, since the products of the gradient are to have such operands too.
    """
    if not node.out.dtype.is_half:
        return None
    return _rounded(node, _retyped(node, [cast(pinned(x), FLOAT32) for x in node.inputs]))


@rule(tags=["half"])
def keep_float32(node: Apply, context: Context) -> Replacement:
    """Keep an intermediate result in float32, instead of rounding it to half precision before the next op."""
    op = node.primitive
    leaves_half = is_float_cast(node) and not node.out.dtype.is_half
    if not (leaves_half or isinstance(op, Scan) or (isinstance(op, Marker) and not op.has_effects)):
        return None
    memo = context.memo.setdefault(__name__, {})
    if isinstance(op, Scan):
        return _with_wide_invariants(node, op, memo)
    made = node.inputs[0].owner if leaves_half else None
    if made is not None and made.op in ROUNDINGS.values() and made.inputs[0].dtype == node.out.dtype == FLOAT64:
        return made.inputs[0]
    sources = [_unrounded(x, memo) for x in node.inputs]
    if all(source is None for source in sources):
        return None
    inputs = [x if source is None else source for x, source in zip(node.inputs, sources, strict=True)]
    if leaves_half:
        return cast(inputs[0], node.out.dtype)
    # The copy of the graph that is differentiated still has its markers. It must round where the original does.
    results = [x.type(old.name) for x, old in zip(inputs, node.outputs, strict=False)]
    return _rounded(node, Apply(op, inputs, results).outputs)


def _accumulates_afresh(node: Apply) -> bool:
    """Whether it adds into a new tensor, as a gather's gradient does. Adding into stored rows widens only those."""
    if not isinstance(node.op, Put | SetSlice) or node.op.moves_data:
        return False
    base = node.inputs[0]
    while base.owner is not None and base.owner.primitive.moves_data:
        base = base.owner.inputs[0]
    return isinstance(base, Constant) or (base.owner is not None and base.owner.op in ROUNDINGS.values())


def _widened(x: Variable) -> Variable:
    if not x.dtype.is_half:
        return x
    # A constant that lost digits stays behind its cast, so that a report can say in which dtype it lost them.
    if isinstance(x, Constant) and (x.written is None or (x.data.astype(float) == x.written).all()):
        return Constant(x.type.clone(FLOAT32), x.data, x.name, x.written)
    return cast(x, FLOAT32)


def _retyped(node: Apply, inputs: Sequence[Variable]) -> Sequence[Variable]:
    return Apply(node.op, inputs, [v.type.clone(v.dtype.compute)() for v in node.outputs]).outputs


def _rounded(node: Apply, results: Sequence[Variable]) -> list[Variable]:
    return [cast(result, old.dtype) for result, old in zip(results, node.outputs, strict=True)]


def _unrounded(variable: Variable, memo: dict[Variable, Variable | None]) -> Variable | None:
    """A half-precision variable in float32 from before its rounding, through any moves. None if none can be dropped."""
    pending = [variable]
    while pending:
        x = pending[-1]
        node = x.owner
        if x in memo:
            pending.pop()
        elif node is None or not x.dtype.is_half or not (node.op in ROUNDINGS.values() or node.primitive.moves_data):
            memo[x] = None
        elif node.op in ROUNDINGS.values():
            with inheriting(node.origin):
                memo[x] = cast(node.inputs[0], FLOAT32)
        elif missing := [v for v in node.inputs if v not in memo]:
            pending += missing
        elif all(memo[v] is None for v in node.inputs):
            memo[x] = None
        else:
            with inheriting(node.origin):
                inputs = [_widened(v) if (source := memo[v]) is None else source for v in node.inputs]
                memo[x] = _retyped(node, inputs)[x.index]
    return memo[variable]


def _with_wide_invariants(node: Apply, op: Scan, memo: dict[Variable, Variable | None]) -> Replacement:
    """What no step changes is computed before the loop, even a number that the step spells out. It enters unrounded."""
    _, _, invariants = op.split_inputs(op.body.inputs)
    outer = dict(zip(op.body.inputs, node.inputs[1:], strict=True))
    sources = {inner: source for inner in invariants if (source := _unrounded(outer[inner], memo)) is not None}
    if not sources:
        return None
    wide = {inner: inner.type.clone(FLOAT32)(inner.name) for inner in sources}
    outputs = substitute(op.body.outputs, {inner: cast(x, inner.dtype) for inner, x in wide.items()})
    loop = op.with_graphs([Graph([wide.get(v, v) for v in op.body.inputs], outputs)])
    return loop.make_node(node.inputs[0], *(outer | sources).values()).outputs
