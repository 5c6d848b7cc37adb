"""Conversions between dtypes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symgraph.graph import Apply, Length, Primitive, Shape, Variable, as_dtype, is_float, reads, upcast
from symgraph.graph.dtypes import DTYPES, FLOAT16
from symgraph.graph.interval import FINITE, INF, Hazard, Interval, Intervals, Numbers, Outcome, truth_values
from symgraph.graph.reads import Read
from symgraph.ops.constants import as_variable
from symgraph.ops.elemwise import EXACT, ROUNDED, Elemwise, define

# C leaves a float outside the integer's range undefined. Every back end gives what x86 gives: the minimum of int32
# or int64, which then wraps to the dtype.
_TRUNCATE = """
SG_INLINE i32 sg_truncate32_$t($t x) { return (i32)(${m}fabs$f(x) < 2147483648.0f ? x : -2147483648.0f); }
SG_INLINE i64 sg_truncate64_$t($t x) {
    return (i64)(${m}fabs$f(x) < 9223372036854775808.0f ? x : -9223372036854775808.0f);
}"""
_WIDE = ("int64", "uint32", "uint64")


def _convert(x: np.ndarray, dtype: str) -> np.ndarray:
    if x.dtype.kind != "f" or is_float(dtype) or dtype == "bool":
        return x.astype(dtype)
    through, limit = ("int64", 2.0**63) if dtype in _WIDE else ("int32", 2.0**31)
    x = x.astype("float32") if x.dtype == FLOAT16 else x  # which cannot hold the limit
    return np.where(np.abs(x) < limit, x, -limit).astype(through).astype(dtype)


def _nonzero_bounds(numbers: Any, x: Interval) -> Interval:
    return truth_values(not x.lo == x.hi == 0 or x.may_be_nan, x.holds(0))


def _truncated_bounds(x: Interval) -> Interval | None:
    return Interval(float(np.trunc(x.lo)), float(np.trunc(x.hi))) if x.is_finite else None


def _define_cast(dtype: str) -> Elemwise:
    code: Any = "$0"
    facts: dict[str, Any] = {}
    if dtype == "bool":
        code, facts = "$0 != 0", {"decides": (0,), "bounds": _nonzero_bounds}
    elif is_float(dtype):
        code = {
            "f": "$0",
            "i": "$0",
            "b": "$0 ? 1.0f : 0.0f",
        }  # gcc vectorises a selection, but not a bool's conversion
        facts = {"derivative": lambda g, z, x: [cast(g, x.dtype)], "monotone": "increasing", "sympy": lambda sp, x: x}
        facts["keeps_nonzero"] = True
    else:
        code = {"f": f"sg_truncate{64 if dtype in _WIDE else 32}_$t($0)", "i": "$0"}
        facts = {"support": {"f": _TRUNCATE}, "absorbs": (0,), "integer_bounds": _truncated_bounds}
    return define(
        f"cast_{dtype}",
        1,
        lambda x: _convert(x, dtype),
        code,
        result=lambda given: dtype,
        operands=lambda given, result: given,
        noun="cast",
        ulps=ROUNDED if is_float(dtype) else EXACT,
        **facts,
    )


CASTS: dict[str, Elemwise] = {dtype: _define_cast(dtype) for dtype in DTYPES}


@dataclass(frozen=True)
class ToHalf(Primitive):
    """The cast to float16. It is not in the scalar table, since the native back ends lack that dtype."""

    def make_node(self, x: Variable) -> Apply:
        return self._node([x], FLOAT16, x.broadcastable)

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        return [shapes[0]]

    def evaluate(self, node: Apply, *values: np.ndarray) -> np.ndarray:
        return values[0].astype(FLOAT16)

    def L_op(self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]) -> list[Any]:
        return [cast(grads[0], upcast(FLOAT16, inputs[0].dtype))]

    def reads(self, node: Apply) -> Sequence[Read]:
        return [reads.elementwise(node.inputs[0])]

    def bounds(self, node: Apply, known: Intervals) -> Outcome:
        x = known.of(node.inputs[0])
        half = known.numbers.stored(x, FLOAT16)
        # An integer of unknown size is taken to be a length that fits.
        is_length = x.magnitude == INF and not node.inputs[0].dtype.is_float
        if known.numbers is Numbers.REALS or half.magnitude < INF or x.may_be_infinite or is_length:
            return half, ()
        # What follows an overflow is analysed as if it had not happened.
        return FINITE.meet(
            half._replace(lo=min(half.lo, FLOAT16.max), hi=max(half.hi, FLOAT16.min))
        ) if known.numbers is Numbers.ORDINARY else half, (Hazard("overflow"),)

    def with_leading_axis(self) -> Primitive:
        return self


def cast(x: Any, dtype: Any) -> Variable:
    """`x` converted to `dtype`, or `x` itself if it has that dtype. Floats truncate towards zero."""
    variable, name = as_variable(x), as_dtype(dtype)
    if variable.dtype == name:
        return variable
    return ToHalf()(variable) if name == FLOAT16 else CASTS[name](variable)
