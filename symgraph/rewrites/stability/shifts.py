"""Averages, running sums and matrix products of `Scaled` numbers, whose shifts take more care than that of a sum."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from functools import reduce as fold

from symgraph.graph import Variable
from symgraph.graph.dtypes import FLOAT64, DType
from symgraph.ops.constants import like
from symgraph.ops.normalizers import finite_peak
from symgraph.ops.products import matmul
from symgraph.ops.reduction import Cumulative, Recurrence, restore_axes, shifted_along
from symgraph.ops.scalar.logic import clip, eq, isnan, maximum, minimum, only_where, switch
from symgraph.ops.scalar.stable import barrier, kept_finite, stop_gradient, weighted_share
from symgraph.ops.scalar.transcendental import log
from symgraph.ops.views import dimshuffle
from symgraph.rewrites.stability.scaled import Scaled, exp_of_sum, live_exponent, product, relative_to, sum_of, summed

# Terms whose largest is no further below 1 than exp(-this) are not scaled up, since large weights could then overflow.
_SLACK = 4.0


def _reach(dtype: DType) -> float:
    """The natural exponent of the largest number."""
    return math.log(dtype.max)


def _sizes(terms: Scaled) -> Variable:
    """The logarithms of the terms' magnitudes, to choose shifts by. A weight can outweigh an exponent.

    A NaN has no say in a shift, through which it would spread to the gradients of its neighbours.
    """
    sizes = live_exponent(terms)
    if terms.mantissa is not None and terms.is_unbounded:
        weight = abs(stop_gradient(terms.mantissa))
        sizes = sizes + log(switch(eq(weight, 0), like(1, weight), weight))
    return stop_gradient(terms.spread(switch(isnan(sizes), like(-math.inf, sizes), sizes)))


def _least_shift(peak: Variable, lowest: float, highest: float) -> Variable:
    """The shift that brings a peak between two bounds. It is 0 for a peak that is there, or that is a term of 0."""
    largest = peak.dtype.max
    shift = clip(peak, like(-largest, peak), like(largest, peak)) - clip(peak, like(lowest, peak), like(highest, peak))
    return stop_gradient(only_where(~(peak <= like(-largest, peak)), shift))


def in_range(terms: Scaled, axes: tuple[int, ...], is_weighted_later: bool) -> Variable:
    """The terms times one factor for each lane along `axes`, such that their sum is in range.

    Terms that are weighted later are scaled down as little as may be, since a large weight can make a small term count.
    """
    peak = restore_axes(finite_peak(_sizes(terms), axes), axes)
    top = _reach(peak.dtype) / 2 if is_weighted_later else 0
    return relative_to(replace(terms, coefficient=1.0), _least_shift(peak, -_SLACK, top), weighted_share)


def running_sum(terms: Scaled, axis: int) -> Scaled:
    """Each sum is shifted by the largest term so far, and the sum before it is rescaled whenever that shift changes."""
    if terms.exponent is None:
        return Scaled.plain(barrier(Cumulative("sum", axis)(terms.factor())))
    peak = Cumulative("max", axis)(_sizes(terms))
    shift = _least_shift(peak, -_SLACK, _reach(peak.dtype) / 2)
    before = shifted_along(shift, axis, 0)
    # The shift falls only after terms that are all 0. Their sum needs no rescaling, but its gradient does.
    carry = stop_gradient(clip(exp_of_sum(before, -shift), like(0, shift), like(shift.dtype.max, shift)))
    scaled_terms = relative_to(replace(terms, coefficient=1.0), shift)
    sums = Recurrence(axis)(barrier(carry), barrier(scaled_terms))
    return Scaled(terms.dtype, barrier(sums), shift, terms.coefficient, is_unbounded=True)


def _bands(terms: Scaled, axis: int, against_exponentials: bool) -> list[tuple[Variable, Variable | None]]:
    """Tensors and shifts, one for each lane along `axis`, such that the terms are the sum of tensor * exp(shift).

    The terms that a product leaves out by weights of 0 may be the large ones. So those far below a lane's peak form a
    second band with a shift of its own. A term that is in range as written is never made smaller than 1 by its shift.
    """
    if terms.exponent is None:
        return [(terms.spread(terms.factor()), None)]
    sizes = _sizes(terms)
    reach = _reach(sizes.dtype)

    def peak_of(among: Variable) -> Variable:
        return restore_axes(finite_peak(among, (axis,)), (axis,))

    # Against exponentials, each side has half the range, and has to use it on both sides of 1.
    top, depth = (0.45 * reach, 0.5 * reach) if against_exponentials else (0.5 * reach, 0.75 * reach)
    peak = peak_of(sizes)
    upper = _least_shift(peak, -_SLACK, top)
    if against_exponentials and terms.dtype != sizes.dtype:  # float32 in float64, which has range enough for one band
        return [(barrier(relative_to(terms, upper)), upper)]
    floor = upper - like(depth, upper)
    if not against_exponentials:
        floor = switch(upper > 0, maximum(floor, like(top, floor)), floor)
    nothing = like(-math.inf, sizes)
    is_low = (sizes < floor) & (sizes > nothing)
    lower = _least_shift(peak_of(switch(is_low, sizes, nothing)), top if against_exponentials else -_SLACK, top)
    if against_exponentials:
        # A gradient underflows by as much as its term is scaled up, so the band rises no more than it must.
        smallest = -peak_of(switch(is_low, -sizes, nothing))
        enough = minimum(smallest + like(depth, smallest), maximum(lower, like(0, lower)))
        lower = stop_gradient(maximum(lower, enough))
    values = barrier(relative_to(terms, switch(is_low, lower, upper)))
    return [(barrier(only_where(~is_low, values)), upper), (barrier(only_where(is_low, values)), lower)]


def matrix_product(left: Scaled, right: Scaled, result: Variable) -> Scaled:
    """left @ right, where `result` is that product as written. An ordinary operand is used as it is, without a copy."""
    rank, (one_row, one_column) = result.ndim, result.broadcastable[-2:]
    if (one_column and left.exponent is not None) or (one_row and right.exponent is not None):
        # There are no more terms than the matrix has exponentials, and each sum can have the shift that suits it.
        rows = left.map(lambda part: dimshuffle(left.spread(part), [*range(rank), "x"]))
        columns = right.map(lambda part: dimshuffle(right.spread(part), [*range(rank - 2), "x", rank - 2, rank - 1]))
        return summed(product(rows, columns), (rank - 1,))
    both = left.exponent is not None and right.exponent is not None
    sides = [replace(side, coefficient=1.0, dtype=result.dtype) for side in (left, right)]
    if both:
        sides = [replace(side.widened(FLOAT64), dtype=result.dtype) for side in sides]
    parts = []
    for (a, a_shift), (b, b_shift) in itertools.product(
        _bands(sides[0], rank - 1, both), _bands(sides[1], rank - 2, both)
    ):
        sums = Scaled.plain(barrier(kept_finite(matmul(a, b))))
        shifts = (Scaled.exp(shift) for shift in (a_shift, b_shift) if shift is not None)
        parts.append(fold(product, shifts, sums))
    return (parts[0] if len(parts) == 1 else sum_of(parts)).times(left.coefficient).times(right.coefficient)
