"""Bounds that hold because a node's operands are related, which their intervals alone do not show."""

from __future__ import annotations

from collections import Counter

import numpy as np

from symgraph.analysis.conditions import Seen, seen
from symgraph.analysis.shapes import Axis
from symgraph.analysis.tensor_ranges import Lookup, count
from symgraph.graph import Apply, Constant, Variable, is_float
from symgraph.graph.interval import Interval, Numbers, padded
from symgraph.ops.products import MatMul
from symgraph.ops.reduction import Reduce
from symgraph.ops.scalar.arithmetic import add, mul, neg, sub, true_div
from symgraph.ops.scalar.casts import CASTS
from symgraph.ops.scalar.transcendental import exp
from symgraph.ops.views import Dim, DimShuffle, Rebroadcast

_MAX_FACTORS = 16
_NON_NEGATIVE, _NON_POSITIVE = Interval(lo=0.0), Interval(hi=0.0)


def related_bound(node: Apply, of: Lookup, numbers: Numbers) -> Interval | None:
    """A bound on the node's float result, NaN aside."""
    if node.op in (add, sub) and numbers is not Numbers.FLOATS and (between := _interpolated(node, of)):
        return between
    if node.op == sub:
        x, y = node.inputs
        kinds = _reduction_of(y, x), _reduction_of(x, y)
        return {("max", None): _NON_POSITIVE, ("min", None): _NON_NEGATIVE, (None, "max"): _NON_NEGATIVE}.get(kinds)
    if isinstance(node.op, MatMul):  # of a vector with itself
        a, b = (behind_views(_before_widening(x)) for x in node.inputs)
        return _NON_NEGATIVE if a is b and a.ndim == 1 and all(node.out.broadcastable) else None
    if isinstance(node.op, Reduce) and node.op.kind == "sum":
        return Interval(lo=1.0) if _sums_shifted_exponentials(node.inputs[0], node.op.axes) else None
    if node.op == true_div:
        x, y = node.inputs
        if _reduction_of(y, x) == "sum" and of(x).lo >= 0:
            return Interval(0.0, 1.0)
        return _mean(node, of, numbers) or _sign_of_product(node, of)
    return _sign_of_product(node, of) if node.op == mul else None


def behind_views(variable: Variable) -> Variable:
    while variable.owner is not None and isinstance(variable.owner.op, DimShuffle | Rebroadcast):
        variable = variable.owner.inputs[0]
    return variable


def _interpolated(node: Apply, of: Lookup) -> Interval | None:
    """The moving average `a + k * (b - a)`, or `a - k * (a - b)`, lies between `a` and `b` for k in [0, 1]."""
    for a, move in (node.inputs, node.inputs[::-1]) if node.op == add else (node.inputs,):
        factors = move.owner.inputs if move.owner is not None and move.owner.op == mul else []
        for k, gap in zip(factors, reversed(factors), strict=True):
            if gap.owner is not None and gap.owner.op == sub and 0 <= of(k).lo and of(k).hi <= 1:
                b, start = gap.owner.inputs if node.op == add else gap.owner.inputs[::-1]
                if start is a:
                    return of(a).join(of(b))._replace(skips_zero=False, open_lo=False, open_hi=False)
    return None


def _sums_shifted_exponentials(terms: Variable, axes: tuple[int, ...]) -> bool:
    """Whether the terms are `exp(x - max(x))`, of which one is then 1."""
    shifted = terms.owner.inputs[0].owner if terms.owner is not None and terms.owner.op == exp else None
    if shifted is None or shifted.op != sub or _reduction_of(shifted.inputs[1], shifted.inputs[0]) != "max":
        return False
    peak = behind_views(shifted.inputs[1]).owner
    return peak is not None and peak.op == Reduce("max", axes)


def _before_widening(x: Variable) -> Variable:
    return x.owner.inputs[0] if x.owner is not None and x.owner.op == CASTS["float64"] else x


def _sign_of_product(node: Apply, of: Lookup) -> Interval | None:
    """In `0.001 * g * g` the factors of unknown sign come in pairs."""
    unpaired: set[Seen] = set()
    factors, is_negative = [(node.out, False)], False
    for factor, is_in_divisor in factors:
        inner = factor.owner
        if inner is not None and inner.op in (mul, true_div, neg) and is_float(factor.dtype):
            if len(factors) < _MAX_FACTORS:
                factors += [(x, is_in_divisor or (inner.op == true_div and i == 1)) for i, x in enumerate(inner.inputs)]
                is_negative ^= inner.op == neg
                continue
        interval = of(factor)
        # In a divisor, the sign of a zero counts.
        if interval.is_positive or interval.is_negative:
            is_negative ^= interval.is_negative
        elif interval.lo < 0 or is_in_divisor:
            unpaired ^= {seen(factor, None)}
    return None if unpaired else _NON_POSITIVE if is_negative else _NON_NEGATIVE


def _mean(node: Apply, of: Lookup, numbers: Numbers) -> Interval | None:
    """A sum over the number of its terms lies among them."""
    total = behind_views(node.inputs[0]).owner
    if total is None or not isinstance(total.op, Reduce) or total.op.kind != "sum":
        return None
    x, axes = total.inputs[0], total.op.axes
    if _counted_axes(node.inputs[1]) != Counter(Axis(x, axis) for axis in axes if not x.broadcastable[axis]):
        return None
    mean = of(x)._replace(skips_zero=False)
    if numbers is Numbers.FLOATS:
        error = 1e-5 + count(x, axes, of).hi * float(np.finfo("float64").eps)
        if error > 0.5 or not of(total.out).is_finite or not is_float(x.dtype):
            return None
        mean = padded(mean, error)
    return numbers.stored(mean, node.out.dtype)


def _reduction_of(reduced: Variable, x: Variable) -> str | None:
    """The kind of reduction, if each element of `reduced` lines up with the elements of `x` that it came from."""
    source, view = seen(reduced, None)
    node = source.owner
    if node is None or not isinstance(node.op, Reduce) or node.inputs[0] is not x:
        return None
    kept = iter(range(x.ndim))
    restored = tuple("x" if axis in node.op.axes else next(kept) for axis in range(x.ndim))
    return node.op.kind if source.ndim == 0 or (view is not None and view.order == restored) else None


def _counted_axes(size: Variable) -> Counter[Axis] | None:
    """The axes whose lengths `size` is the product of."""
    axes: Counter[Axis] = Counter()
    factors = [size]
    for factor in factors:
        node = behind_views(factor).owner
        if node is not None and isinstance(node.op, Dim):
            axes[Axis(node.inputs[0], node.op.axis)] += 1
        elif node is not None and len(factors) < 64 and node.op in (mul, CASTS["float32"], CASTS["float64"]):
            factors += node.inputs
        elif not (isinstance(factor, Constant) and (factor.data == 1).all()):
            return None
    return axes
