"""The ranges of the ops that are not elementwise, from what each declares.

An op's own `bounds` come first. Otherwise one that moves data has the range of that data, and one with a `combiner`
combines as many elements as its `reads` say: a sum over an axis of length 3 to 5, of elements in [1, 2], is in [3, 10].
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from symgraph.analysis.scalar_ranges import scalar_range
from symgraph.graph import Apply, Variable, as_dtype, is_float
from symgraph.graph.interval import FINITE, INF, Hazard, Interval, Numbers, Outcome, join_all, limits, padded, point
from symgraph.graph.reads import Access, Axis
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.scalar.arithmetic import abs_, add, mul, pow_

Lookup = Callable[[Variable | Axis], Interval]


@dataclass
class _Known:
    """The `Intervals` that an op's `bounds` is given."""

    lookup: Lookup
    numbers: Numbers
    dtype: str

    def of(self, key: Variable | Axis) -> Interval:
        return self.lookup(key)

    def count(self, x: Variable, axes: Iterable[int]) -> Interval:
        return count(x, axes, self.lookup)

    def apply(self, op: Elemwise, *operands: Interval) -> Outcome:
        return apply(op, self.dtype, self.numbers, *operands)

    def summed(self, terms: Interval, n: Interval, start: Interval | None = None) -> Outcome:
        added, hazards = summed(terms, _up_to(n, 0), self.dtype, self.numbers, self.dtype)
        if start is None:
            return added, hazards
        total, more = self.apply(add, start, added)
        return _with_rounding(total, n, self.dtype, self.numbers, start.join(terms)), hazards or more


def tensor_range(node: Apply, of: Lookup, numbers: Numbers) -> Outcome | None:
    """The range of a node that has one output, or None if its op declares nothing that gives one."""
    op, dtype = node.primitive, node.out.dtype
    if (declared := op.bounds(node, _Known(of, numbers, dtype))) is not None:
        return declared
    data = [(x, read) for x, read in zip(node.inputs, node.reads, strict=True) if read.is_data]
    if op.moves_data or op.combiner in ("max", "min"):
        return join_all(of(x) for x, _ in data), ()
    if op.combiner is None:
        return None
    # How many elements each input gives to one result. The factors of a product give equally many.
    counts = [count(x, set(range(x.ndim)) - read.parallel().keys(), of) for x, read in data]
    (x, read), n = data[0], counts[0] if counts[0].meet(counts[-1]).is_empty else counts[0].meet(counts[-1])
    terms, hazards = apply(mul, dtype, numbers, of(x), of(data[1][0])) if read.access is Access.FACTOR else (of(x), ())
    n = _up_to(n, 1) if read.access is Access.PREFIX else n
    if op.combiner == "prod":
        return _multiplied(terms, n, dtype, numbers)
    total, more = summed(terms, n, dtype, numbers, "float64" if op.accumulates_in_float64 else dtype)
    return total, hazards or more


def apply(op: Elemwise, dtype: str, numbers: Numbers, *operands: Interval) -> Outcome:
    return scalar_range(op.scalar, operands, (dtype,) * len(operands), dtype, numbers)


def count(x: Variable, axes: Iterable[int], of: Lookup) -> Interval:
    """How many elements lie along `axes`."""
    lengths = [of(Axis(x, axis)) for axis in axes]
    most = math.prod(n.hi for n in lengths) if all(n.hi for n in lengths) else 0.0
    most = min(most, max([limits("int64").hi, *(n.hi for n in lengths)]))
    return Interval(float(math.prod(n.lo for n in lengths)), float(most), open_hi=most == INF)


def _up_to(n: Interval, least: float) -> Interval:
    return n._replace(lo=least, open_lo=False, hi=max(n.hi, least))


def summed(terms: Interval, n: Interval, dtype: str, numbers: Numbers, accumulator: str) -> Outcome:
    """The sum of `n` terms, which are added up in the dtype `accumulator`."""
    if not is_float(dtype):
        return apply(mul, dtype, numbers, terms._replace(skips_zero=False), n)
    some = n._replace(lo=max(n.lo, 1.0), hi=max(n.hi, 1.0))
    total, hazards = apply(mul, dtype, numbers, terms._replace(skips_zero=False), numbers.stored(some, dtype))
    total = _with_rounding(total, n, dtype if n.hi <= 64 else accumulator, numbers, terms)
    total = numbers.stored(padded(total, 0 if numbers is not Numbers.FLOATS else 64 * as_dtype(dtype).eps), dtype)
    if numbers is Numbers.FLOATS and terms.lo >= 0:  # adding what is not negative never rounds a sum down
        total = total._replace(lo=max(total.lo, terms.lo))
    if n.lo == 0:
        total = total.join(point(0))
    cancels = (terms if numbers is Numbers.ORDINARY else total).holds
    if cancels(INF) and cancels(-INF):
        hazards += (Hazard("indeterminate"),)
        total = total._replace(may_be_nan=total.may_be_nan or numbers is not Numbers.ORDINARY)
    return total, tuple(hazard._replace(operand=0) for hazard in hazards)


def _with_rounding(total: Interval, n: Interval, dtype: str, numbers: Numbers, terms: Interval) -> Interval:
    """Room for the error of `n` roundings in a row. A long sum can stall, but is at most twice the true one."""
    if numbers is not Numbers.FLOATS or not is_float(dtype):
        return total
    error = n.hi * as_dtype(dtype).eps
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
    sizes = apply(abs_, dtype, numbers, factors)[0]
    product, hazards = apply(pow_, dtype, numbers, sizes, numbers.stored(n, dtype))
    if numbers is Numbers.FLOATS:
        # Partial products may underflow or overflow where the whole does not, and every step rounds.
        product = Interval(0.0 if sizes.lo < 1 else 1.0, INF if sizes.hi > 1 else 1.0)
    if factors.lo < 0:
        product = product.join(product.negated())
    may_be_nan = factors.may_be_nan or (product.may_be_infinite and sizes.lo < 1 and numbers is Numbers.FLOATS)
    return product._replace(may_be_nan=may_be_nan), tuple(Hazard(hazard.kind) for hazard in hazards)


def opaque_range(node: Apply, dtype: str, numbers: Numbers) -> Interval:
    """For one result of an op that declares no more than its `image`."""
    op = node.primitive
    whole = Interval(may_be_nan=True) if numbers is Numbers.FLOATS else FINITE
    image = numbers.stored(Interval(*op.image, may_be_nan=True), dtype) if is_float(dtype) else Interval(*op.image)
    return (whole if is_float(dtype) else numbers.unknown(dtype)).meet(image)
