"""The ranges of sums, products and the other ops that combine many elements."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from symgraph.analysis.interval import FINITE, INF, Hazard, Interval, Numbers, join_all, limits, padded, point
from symgraph.analysis.scalar_ranges import Outcome, scalar_range
from symgraph.analysis.shapes import Axis
from symgraph.graph import Apply, Variable, is_float
from symgraph.ops.elemwise import SCALARS
from symgraph.ops.gathering import Put
from symgraph.ops.normalizers import LogSoftmax, Normalizer, Peak, Softmax
from symgraph.ops.products import MatMul
from symgraph.ops.reduction import ArgReduce, Cumulative, Reduce
from symgraph.ops.slicing import SetSlice
from symgraph.ops.views import Dim, Iota, ShapeOf
from symgraph.ops.windows import OverlapAdd

Lookup = Callable[[Variable | Axis], Interval]


def tensor_range(node: Apply, of: Lookup, numbers: Numbers) -> Outcome | None:
    """The range of a node that is not elementwise and has one output, or None if there is no rule for it."""
    op, dtype = node.op, node.out.dtype
    if not node.inputs:
        return None
    x = node.inputs[0]
    if isinstance(op, Dim):
        return of(Axis(x, op.axis)), ()
    if isinstance(op, ShapeOf):
        return join_all([of(Axis(x, axis)) for axis in range(x.ndim)] or [point(0)]), ()
    if isinstance(op, Iota | ArgReduce):
        n = of(Axis(x, op.axis) if isinstance(op, ArgReduce) else x)
        return Interval(0.0, max(n.hi - 1, 0.0), open_hi=n.hi == INF), ()
    if getattr(op, "moves_data", False):
        sources = [v for v, (connected,) in zip(node.inputs, op.connection_pattern(node), strict=True) if connected]
        return join_all(map(of, sources)), ()
    if isinstance(op, Normalizer):
        return _normalized(op, of(x), count(x, op.axes, of), dtype, numbers)
    if isinstance(op, Reduce | Cumulative):
        n = count(x, op.axes, of) if isinstance(op, Reduce) else _up_to(of(Axis(x, op.axis)), 1)
        if op.kind in ("max", "min"):
            return (of(x).join(point(-INF)) if isinstance(op, Peak) and n.lo == 0 else of(x)), ()
        if op.kind == "sum":
            return summed(of(x), n, dtype, numbers, "float64" if isinstance(op, Reduce) else dtype)
        return _multiplied(of(x), n, dtype, numbers)
    if isinstance(op, MatMul):
        terms, hazards = apply("mul", dtype, numbers, of(x), of(node.inputs[1]))
        n = of(Axis(x, x.ndim - 1)).meet(of(Axis(node.inputs[1], x.ndim - 2)))
        total, more = summed(terms, of(Axis(x, x.ndim - 1)) if n.is_empty else n, dtype, numbers, dtype)
        return total, hazards or more
    if isinstance(op, SetSlice | Put):
        index = node.inputs[-1]
        n = point(1) if isinstance(op, SetSlice) else count(index, range(index.ndim), of)
        if isinstance(op, Put) and len(node.inputs) > 3:
            n = _any_count(numbers)
        added, hazards = summed(of(node.inputs[1]), _up_to(n, 0), dtype, numbers, dtype)
        total, more = apply("add", dtype, numbers, of(x), added)
        if isinstance(op, Put):
            total = _with_rounding(total, n, dtype, numbers, of(x).join(of(node.inputs[1])))
        return total, hazards or more
    if isinstance(op, OverlapAdd):
        n = count(x, range(x.ndim - 2 * op.rank, x.ndim - op.rank), of)
        return summed(of(x), _up_to(n, 0), dtype, numbers, dtype)
    return None


def apply(name: str, dtype: str, numbers: Numbers, *operands: Interval) -> Outcome:
    return scalar_range(SCALARS[name], operands, (dtype,) * len(operands), dtype, numbers)


def count(x: Variable, axes: tuple[int, ...] | range, of: Lookup) -> Interval:
    """How many elements lie along `axes`."""
    lengths = [of(Axis(x, axis)) for axis in axes]
    most = math.prod(n.hi for n in lengths) if all(n.hi for n in lengths) else 0.0
    most = min(most, max([limits("int64").hi, *(n.hi for n in lengths)]))
    return Interval(float(math.prod(n.lo for n in lengths)), float(most), open_hi=most == INF)


def _any_count(numbers: Numbers) -> Interval:
    return numbers.unknown("int64")._replace(lo=0.0, open_lo=False)


def _up_to(n: Interval, least: float) -> Interval:
    return n._replace(lo=least, hi=max(n.hi, least))


def summed(terms: Interval, n: Interval, dtype: str, numbers: Numbers, accumulator: str) -> Outcome:
    """The sum of `n` terms, which are added up in the dtype `accumulator`."""
    if not is_float(dtype):
        return apply("mul", dtype, numbers, terms._replace(skips_zero=False), n)
    some = n._replace(lo=max(n.lo, 1.0), hi=max(n.hi, 1.0))
    total, hazards = apply("mul", dtype, numbers, terms._replace(skips_zero=False), numbers.stored(some, dtype))
    total = _with_rounding(total, n, dtype if n.hi <= 64 else accumulator, numbers, terms)
    total = numbers.stored(padded(total, 0 if numbers is not Numbers.FLOATS else 64 * _epsilon(dtype)), dtype)
    if numbers is Numbers.FLOATS and terms.lo >= 0:  # adding what is not negative never rounds a sum down
        total = total._replace(lo=max(total.lo, terms.lo))
    if n.lo == 0:
        total = total.join(point(0))
    cancels = (terms if numbers is Numbers.ORDINARY else total).holds
    if cancels(INF) and cancels(-INF):
        hazards += (Hazard("indeterminate"),)
        total = total._replace(may_be_nan=total.may_be_nan or numbers is not Numbers.ORDINARY)
    return total, tuple(hazard._replace(operand=0) for hazard in hazards)


def _epsilon(dtype: str) -> float:
    return float(np.finfo(dtype).eps)


def _with_rounding(total: Interval, n: Interval, dtype: str, numbers: Numbers, terms: Interval) -> Interval:
    """Room for the error of `n` roundings in a row. A long sum can stall, but is at most twice the true one."""
    if numbers is not Numbers.FLOATS or not is_float(dtype):
        return total
    error = n.hi * _epsilon(dtype)
    wider = padded(total, min(error, 1.0) if error < 0.5 else 1.0 - 2.0**-20)
    if error >= 0.5:
        wider = wider.join(terms)
    return numbers.stored(wider, dtype)


def _multiplied(factors: Interval, n: Interval, dtype: str, numbers: Numbers) -> Outcome:
    if not is_float(dtype):
        is_small = factors.lo >= 0 and factors.hi <= 1
        whole = numbers.unknown(dtype)
        if numbers is not Numbers.FLOATS and factors.lo >= 0:
            whole = whole._replace(lo=float(factors.lo >= 1), open_lo=False)
        return Interval(0.0, 1.0) if is_small else whole, ()
    sizes = apply("abs", dtype, numbers, factors)[0]
    product, hazards = apply("pow", dtype, numbers, sizes, numbers.stored(n, dtype))
    if numbers is Numbers.FLOATS:
        # Partial products may underflow or overflow where the whole does not, and every step rounds.
        product = Interval(0.0 if sizes.lo < 1 else 1.0, INF if sizes.hi > 1 else 1.0)
    if factors.lo < 0:
        product = product.join(product.negated())
    may_be_nan = factors.may_be_nan or (product.may_be_infinite and sizes.lo < 1 and numbers is Numbers.FLOATS)
    return product._replace(may_be_nan=may_be_nan), tuple(Hazard(hazard.kind) for hazard in hazards)


def _normalized(op: Normalizer, x: Interval, n: Interval, dtype: str, numbers: Numbers) -> Outcome:
    """Softmax, its log or logsumexp, from the largest gap between two elements and the most terms in the sum."""
    # A rough bound of one part in a thousand leaves room for every rounding.
    gap, terms = (x.hi - x.lo if x.lo < x.hi else 0.0) * 1.001, math.log(max(n.hi, 1)) + 0.001
    hazards: tuple[Hazard, ...] = ()
    if isinstance(op, Softmax | LogSoftmax):
        is_open = numbers is not Numbers.FLOATS and not x.holds(-INF)
        result = Interval(-gap - terms, 0.0, open_lo=is_open and gap + terms == INF)
        if isinstance(op, Softmax):
            # A share is at least 1 / n times exp(-gap). An ordinary n does not make that underflow.
            shares = apply("exp", dtype, numbers, result)[0]
            floor = apply("exp", dtype, numbers, Interval(-gap - 22, 0.0, open_lo=is_open and gap == INF))[0]
            is_above_zero = numbers is Numbers.ORDINARY and floor.lo > 0 and shares.lo == 0
            result = Interval(shares.lo, 1.0, open_lo=shares.open_lo or is_above_zero)
        hazards = (Hazard("masked"),) * x.holds(-INF) + (Hazard("indeterminate"),) * x.holds(INF)
    else:
        spread = Interval(-0.001, terms, open_hi=terms == INF)
        result = apply("add", dtype, numbers, x._replace(skips_zero=False), spread)[0]
        if n.lo == 0 and numbers is Numbers.FLOATS:
            result = result.join(point(-INF))
    may_be_nan = x.may_be_nan or (bool(hazards) and numbers is not Numbers.ORDINARY)
    return numbers.stored(result, dtype)._replace(may_be_nan=may_be_nan), hazards


def opaque_range(dtype: str, numbers: Numbers) -> Interval:
    """The range of an op that nothing is known of."""
    if not is_float(dtype):
        return numbers.unknown(dtype)
    return Interval(may_be_nan=True) if numbers is Numbers.FLOATS else FINITE
