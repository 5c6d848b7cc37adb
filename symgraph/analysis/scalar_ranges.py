"""The range of a scalar function, and how it can fail, given the ranges of its operands."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from symgraph.analysis.interval import FINITE, INF, Hazard, Interval, Numbers, join_all, padded, point
from symgraph.graph import is_float
from symgraph.ops.elemwise import SCALARS, Scalar
from symgraph.ops.scalar.residues import LARGEST_RESIDUE

Outcome = tuple[Interval, tuple[Hazard, ...]]

# Besides those that the table calls monotone: functions that are monotone in each operand between 0, 1 and -1.
_PIECEWISE_MONOTONE = frozenset({"add", "sub", "mul", "true_div", "inv", "pow", "hypot", "log_add_exp", "times_exp"})
# Functions that do not pass through 0 between those points.
_KEEPS_SIGN = frozenset({"mul", "true_div", "inv", "pow", "neg", "sgn", "identity", "cast_float32", "cast_float64"})
# Functions that cost more than this in the table are not rounded correctly, but to within a few ulp.
_EXACT_COST, _ULPS = 6, 8
# The size up to which a number is ordinary. As the base of a power it is less, so that polynomials stay quiet.
_LARGE_BASE = 1e3
_LARGE = {"float32": 1e9, "float64": 1e70}
_EXACT_INTEGERS = 2.0**53


@functools.lru_cache(maxsize=4096)
def scalar_range(
    scalar: Scalar, operands: tuple[Interval, ...], dtypes: tuple[str, ...], result: str, numbers: Numbers
) -> Outcome:
    """`operands` have been converted to `dtypes`."""
    if scalar.name in _BY_CASES:
        interval = _BY_CASES[scalar.name](*operands)
        return numbers.stored(interval, result), ()
    with np.errstate(all="ignore"):
        if not is_float(result):
            return _integer_range(scalar, operands, dtypes, result, numbers)
        if scalar.name in ("mod", "int_div"):
            return _float_remainder(scalar, operands, result, numbers)
        if scalar.name in ("corrected", "corrected_slope"):  # which only make up for rounding
            if numbers is not Numbers.FLOATS or scalar.name == "corrected_slope":
                return operands[0], ()
            factor = Interval(1 - LARGEST_RESIDUE, 1 + LARGEST_RESIDUE)
            return _float_range(SCALARS["mul"], (operands[0], factor), dtypes, result, numbers)[0], ()
        if scalar.name == "weighted":
            scalar = SCALARS["mul"]
        if scalar.arity > 1 and scalar.name not in _PIECEWISE_MONOTONE:
            return _declared_range(scalar, operands, dtypes, result, numbers), ()
        return _float_range(scalar, operands, dtypes, result, numbers)


def _image(scalar: Scalar) -> Interval:
    return Interval(float(scalar.image[0]), float(scalar.image[1]))


def _declared_range(
    scalar: Scalar, operands: Sequence[Interval], dtypes: Sequence[str], result: str, numbers: Numbers
) -> Interval:
    """The image in the table, for a function of which no more is known."""
    whole = Interval() if numbers is Numbers.FLOATS else FINITE
    may_fail = numbers is Numbers.FLOATS and any(map(is_float, dtypes))
    image = padded(_image(scalar), 1e-6 if may_fail else 0)
    interval = numbers.stored(whole.meet(image), result)
    return interval._replace(may_be_nan=may_fail or any(x.may_be_nan for x in operands))


def _probe(scalar: Scalar, position: int, dtype: str, result: str) -> float | None:
    """The size at which an operand of unknown size is tried, to see whether the function overflows or saturates."""
    if (scalar.name, position) == ("pow", 0):
        return _LARGE_BASE
    is_transcendental = scalar.cost > _EXACT_COST and position == scalar.arity - 1
    return _LARGE.get(dtype, 1e9) if is_transcendental or (dtype, result) == ("float64", "float32") else None


def _marks(
    x: Interval, splits: Sequence[float], dtype: str, numbers: Numbers, probe: float | None
) -> dict[float, bool]:
    """Points of `x` between which a function is monotone, each with whether it is only approached."""
    marks = [(x.lo, x.open_lo), (x.hi, x.open_hi)]
    inside = [*splits, 1.0, -1.0]
    if numbers is Numbers.FLOATS and is_float(dtype):
        info = np.finfo(dtype)
        inside += [sign * float(end) for end in (info.smallest_subnormal, info.max) for sign in (1, -1)]
    elif probe is not None:
        inside += [probe, -probe]
    if x.open_lo or x.open_hi:
        inside.append(x.lo + 1 if x.hi == INF else x.hi - 1 if x.lo == -INF else x.lo / 2 + x.hi / 2)
    return dict([*marks, *((value, False) for value in inside if x.holds(value))])


def _points(x: Interval, marks: dict[float, bool], signed_zero: bool) -> tuple[list[float], list[bool]]:
    """The marks, with 0 also approached from each side that `x` has."""
    points = [(value, is_open) for value, is_open in marks.items() if value != 0]
    points += [(-0.0, True)] * (x.lo < 0 <= x.hi) + [(0.0, True)] * (x.lo <= 0 < x.hi)
    if x.holds(0):
        points += [(0.0, False)] + [(-0.0, False)] * signed_zero
    points = points or [(x.lo, False)]
    return [value for value, _ in points], [is_open for _, is_open in points]


def _float_range(
    scalar: Scalar, operands: tuple[Interval, ...], dtypes: tuple[str, ...], result: str, numbers: Numbers
) -> Outcome:
    """Evaluate the function on a grid of its operands' marks. If it is monotone between them, they bound it."""
    splits = [end for end in (*scalar.domain, *scalar.poles) if math.isfinite(end)]
    is_rounded = scalar.cost > _EXACT_COST
    grid, approached = [], np.zeros((), bool)
    for position, (x, dtype) in enumerate(zip(operands, dtypes, strict=True)):
        probe = _probe(scalar, position, dtype, result) if numbers is Numbers.ORDINARY else None
        points, is_open = _points(x, _marks(x, splits, dtype, numbers, probe), numbers is Numbers.FLOATS)
        shape = [-1 if axis == position else 1 for axis in range(scalar.arity)]
        working = dtype if is_float(dtype) and numbers is not Numbers.REALS else "float64"
        grid.append(np.array(points, working).reshape(shape))
        approached = approached | np.array(is_open).reshape(shape)
    is_cast = scalar.name.startswith("cast_")
    values = np.asarray(grid[0] if is_cast and numbers is Numbers.REALS else scalar.numpy(*grid), "float64")

    reached = ~approached
    from_finite = functools.reduce(np.logical_and, [np.isfinite(axis) for axis in grid])
    is_nan, blown_up = np.isnan(values) & reached, np.isinf(values) & reached & from_finite
    hazards = _hazards(scalar, operands, grid, is_nan, blown_up, from_finite)
    if numbers is Numbers.FLOATS:
        approached = np.zeros_like(approached)
    elif numbers is Numbers.ORDINARY:
        approached = approached | blown_up
    else:
        hazards = tuple(hazard for hazard in hazards if hazard.kind != "overflow")
        approached = approached | _out_of_range(scalar, grid, values, from_finite)
    if scalar.derivative is None or scalar.selects is not None:  # flat in places, so a limit can be reached
        approached = approached & np.isinf(values)

    if scalar.monotone is None and scalar.name not in _PIECEWISE_MONOTONE:
        interval = Interval() if numbers is Numbers.FLOATS or operands[0].may_be_infinite else FINITE
        if scalar.poles and operands[0].lo < min(scalar.poles):  # the gamma functions have more than they list
            hazards = (Hazard("pole"), Hazard("indeterminate"))
    else:
        exact = functools.reduce(np.logical_or, [(axis == 0) | np.isinf(axis) for axis in grid])
        if scalar.name == "pow":
            exact = exact | (np.abs(grid[0]) == 1)
        error = np.where(exact & (values == np.round(values)), 0, _error(result, numbers)) if is_rounded else 0
        interval = _hull(values, approached, error, result if is_rounded else None, scalar.name in _KEEPS_SIGN)
        if scalar.name == "pow" and operands[0].lo < 0 and operands[1].lo != operands[1].hi:
            # A negative base has a result at each whole power, and the grid may hold none of those.
            base = scalar_range(SCALARS["abs"], operands[:1], dtypes[:1], result, numbers)[0]
            sizes = scalar_range(scalar, (base, operands[1]), dtypes, result, numbers)[0]
            interval = sizes.join(sizes.negated())
    interval = numbers.stored(interval.meet(_image(scalar)), result)
    makes_nan = numbers is not Numbers.ORDINARY and any(hazard.makes_nan for hazard in hazards)
    return interval._replace(may_be_nan=makes_nan or any(x.may_be_nan for x in operands)), hazards


def _out_of_range(
    scalar: Scalar, grid: Sequence[np.ndarray], values: np.ndarray, from_finite: np.ndarray
) -> np.ndarray:
    """Where a real result is neither 0 nor infinite, although float64 makes it so."""
    is_plain = functools.reduce(np.logical_and, [(axis != 0) & ~np.isin(axis, scalar.poles) for axis in grid])
    is_exponential = scalar.cost > _EXACT_COST and scalar.image[0] == 0 and scalar.domain == (-INF, INF)
    underflows = is_exponential or scalar.name in ("mul", "true_div", "inv", "pow", "sqr", "times_exp")
    return from_finite & is_plain & (np.isinf(values) | (underflows & (values == 0)))


def _error(dtype: str, numbers: Numbers) -> float:
    return _ULPS * float(np.finfo("float64" if numbers is Numbers.REALS else dtype).eps)


def _hull(
    values: np.ndarray, approached: np.ndarray, error: np.ndarray | int, inexact_in: str | None, keeps_sign: bool
) -> Interval:
    known = ~np.isnan(values)
    if not known.any():
        return FINITE
    slack = np.where(np.isfinite(values), np.abs(values) * error, 0)
    if inexact_in is not None:  # a subnormal result may come out as 0
        slack = np.where(np.abs(values) < np.finfo(inexact_in).tiny, np.abs(values), slack)
    lows, highs, is_open = (values - slack)[known], (values + slack)[known], approached[known]
    lo, hi = float(lows.min()), float(highs.max())
    skips_zero = keeps_sign and lo < 0 < hi and bool(is_open[(lows == 0) | (highs == 0)].all())
    return Interval(
        lo + 0, hi + 0, False, bool(is_open[lows == lo].all()), bool(is_open[highs == hi].all()), skips_zero
    )


def _hazards(
    scalar: Scalar,
    operands: Sequence[Interval],
    grid: Sequence[np.ndarray],
    is_nan: np.ndarray,
    blown_up: np.ndarray,
    from_finite: np.ndarray,
) -> tuple[Hazard, ...]:
    x, hazards = operands[0], []
    singular = 1 if scalar.name == "true_div" else 0
    at_pole = np.isin(grid[singular], (0.0,) if scalar.name in ("true_div", "pow") else scalar.poles)
    if scalar.name == "pow":
        y = operands[1]
        outside = x.lo < 0 and not (y.lo == y.hi and y.lo.is_integer())
    else:
        outside = x.lo < scalar.domain[0] or x.hi > scalar.domain[1]
    if outside:
        hazards.append(Hazard("domain"))
    if ((blown_up | (is_nan & from_finite)) & at_pole).any():
        hazards.append(Hazard("pole", singular))
    if (blown_up & ~at_pole).any():
        hazards.append(Hazard("overflow", int(np.argmax([operand.magnitude for operand in operands]))))
    if is_nan.any() and not outside:
        infinite = [position for position, operand in enumerate(operands) if operand.may_be_infinite]
        hazards.append(Hazard("indeterminate", infinite[0] if infinite else singular))
    return tuple(hazards)


def _float_remainder(scalar: Scalar, operands: Sequence[Interval], result: str, numbers: Numbers) -> Outcome:
    x, y = operands
    hazards = (Hazard("pole", 1),) * y.holds(0) + (Hazard("indeterminate"),) * x.may_be_infinite
    interval = y.join(point(0)) if scalar.name == "mod" else Interval() if numbers is Numbers.FLOATS else FINITE
    may_be_nan = x.may_be_nan or y.may_be_nan or (bool(hazards) and numbers is not Numbers.ORDINARY)
    interval = interval._replace(may_be_nan=may_be_nan, skips_zero=False)
    return numbers.stored(interval, result), hazards


def _integer_range(
    scalar: Scalar, operands: tuple[Interval, ...], dtypes: tuple[str, ...], result: str, numbers: Numbers
) -> Outcome:
    x, y = operands[0], operands[-1]
    interval = None
    if scalar.name == "cast_bool":
        interval = _truth(not x.lo == x.hi == 0 or x.may_be_nan, x.holds(0))
    elif scalar.name.startswith("cast_"):
        interval = Interval(float(np.trunc(x.lo)), float(np.trunc(x.hi))) if x.is_finite else None
    elif scalar.monotone is not None or scalar.name in ("add", "sub", "mul"):
        interval = _float_range(scalar, operands, dtypes, "float64", Numbers.REALS)[0]
    elif scalar.name == "int_div" and y.lo > 0:
        corners = [a if math.isinf(a) else a // b for a in x[:2] for b in y[:2]]
        interval = Interval(min(corners), max(corners))
    elif scalar.name == "mod" and y.lo >= 0:
        interval = Interval(0.0, max(y.hi - 1, 0.0))
    elif scalar.name == "and" and max(x.lo, y.lo) >= 0:
        interval = Interval(0.0, min(operand.hi for operand in operands if operand.lo >= 0))
    # Beyond 2**53 the bounds themselves are rounded.
    if interval is None or any(_EXACT_INTEGERS < abs(end) < INF for end in interval[:2]):
        return numbers.unknown(result), ()
    if scalar.name == "int_div" and _EXACT_INTEGERS < max(x.magnitude, y.magnitude) < INF:
        interval = Interval(interval.lo - (interval.lo != 0), interval.hi + 1)
    return numbers.stored(interval, result), ()


def _truth(may_be_true: bool, may_be_false: bool) -> Interval:
    return Interval(float(may_be_true and not may_be_false), float(may_be_true))


def _less(x: Interval, y: Interval, or_equal: bool) -> Interval:
    if _EXACT_INTEGERS < x.magnitude < INF or _EXACT_INTEGERS < y.magnitude < INF:
        return _truth(x.lo <= y.hi, x.hi >= y.lo or x.may_be_nan or y.may_be_nan)
    may_be_true = x.lo <= y.hi if or_equal else x.lo < y.hi
    may_be_false = x.hi > y.lo if or_equal else x.hi >= y.lo
    return _truth(may_be_true, may_be_false or x.may_be_nan or y.may_be_nan)


def _equal(x: Interval, y: Interval) -> tuple[bool, bool]:
    """Whether they may be equal, and whether they may differ."""
    is_same_number = x.lo == x.hi == y.lo == y.hi and abs(x.lo) < _EXACT_INTEGERS
    return not x.meet(y).is_empty, not is_same_number or x.may_be_nan or y.may_be_nan


def _maximum(x: Interval, y: Interval) -> Interval:
    lo, open_lo = max((x.lo, x.open_lo), (y.lo, y.open_lo))
    if x.lo == y.lo:
        open_lo = x.open_lo or y.open_lo
    either = x.join(y)
    return either._replace(lo=lo, open_lo=open_lo, skips_zero=either.skips_zero and lo < 0)


def _minimum(x: Interval, y: Interval) -> Interval:
    return _maximum(x.negated(), y.negated()).negated()


def _clip(x: Interval, low: Interval, high: Interval) -> Interval:
    inside = _minimum(_maximum(x, low), high)
    # Where the bounds cross, either may win. A NaN that is not chosen does not matter either way.
    return inside if low.hi <= high.lo else join_all([inside, low, high])


def _switch(condition: Interval, x: Interval, y: Interval) -> Interval:
    return y if condition.hi == 0 else x if condition.lo == 1 else x.join(y)


_BY_CASES: dict[str, Callable[..., Interval]] = {
    "maximum": _maximum,
    "minimum": _minimum,
    "relu": lambda x: _maximum(x, point(0)),
    "clip": _clip,
    "switch": _switch,
    "eq": lambda x, y: _truth(*_equal(x, y)),
    "neq": lambda x, y: _truth(*reversed(_equal(x, y))),
    "lt": lambda x, y: _less(x, y, False),
    "le": lambda x, y: _less(x, y, True),
    "gt": lambda x, y: _less(y, x, False),
    "ge": lambda x, y: _less(y, x, True),
}
