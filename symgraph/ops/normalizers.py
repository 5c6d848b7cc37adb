"""Softmax, its logarithm and logsumexp: three readings of one pass of shifted exponentials."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from symgraph.graph import Apply, Length, Primitive, Shape, Variable, reads
from symgraph.graph.interval import INF, Hazard, Interval, Intervals, Numbers, Outcome, point
from symgraph.graph.reads import Read
from symgraph.ops.constants import as_variable, like
from symgraph.ops.elemwise import to_float
from symgraph.ops.reduction import Reduce, normalize_axes, reduce, restore_axes
from symgraph.ops.scalar.arithmetic import add, inv
from symgraph.ops.scalar.casts import cast
from symgraph.ops.scalar.logic import clip, only_where
from symgraph.ops.scalar.stable import reached
from symgraph.ops.scalar.transcendental import exp, log

__all__ = ["LogSoftmax", "LogSumExp", "Peak", "Softmax", "log_softmax", "logsumexp", "softmax"]


@dataclass(frozen=True)
class Peak(Reduce):
    """A "max" of floats that is -inf over no elements, so that shifting by it is never an error."""

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        return [self.kept(shapes[0])]

    def evaluate(self, node: Apply, *values: np.ndarray) -> Any:
        return values[0].max(self.axes, initial=-np.inf)

    def bounds(self, node: Apply, known: Intervals) -> Outcome:
        (x,) = node.inputs
        return known.of(x).join(point(-INF)) if known.count(x, self.axes).lo == 0 else known.of(x), ()


def finite_peak(x: Variable, axes: tuple[int, ...]) -> Variable:
    """The largest element along `axes`, kept finite: subtracting an infinity from itself would make a NaN."""
    largest = x.dtype.max
    return clip(Peak("max", axes)(x), like(-largest, x), like(largest, x))


class _Pass(NamedTuple):
    """What all three ops compute. They build it from equal nodes, which merge when several read one tensor."""

    peak: Variable
    shifted: Variable
    weights: Variable
    total: Variable

    @classmethod
    def over(cls, x: Variable, axes: tuple[int, ...]) -> _Pass:
        peak = finite_peak(x, axes)
        shifted = x - restore_axes(peak, axes)
        weights = exp(shifted)
        return cls(peak, shifted, weights, reduce("sum", weights, axes))


@dataclass(frozen=True)
class Normalizer(Primitive):
    """An op on the exponentials of a float tensor and their sum over `axes`, which are sorted."""

    axes: tuple[int, ...]
    name: ClassVar[str]

    def make_node(self, x: Variable) -> Apply:
        return self._node([x], x.dtype, self._result_axes(x.broadcastable))

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        return [self._result_axes(shapes[0])]

    def _result_axes(self, per_axis: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(per_axis)

    def _evaluate_pass(self, x: np.ndarray) -> tuple[np.ndarray, ...]:
        """`_Pass` on an array, with the reduced axes kept."""
        largest = np.finfo(x.dtype).max
        peak = np.clip(x.max(self.axes, keepdims=True, initial=-np.inf), -largest, largest)
        shifted = x - peak
        weights = np.exp(shifted)
        return (
            peak,
            shifted,
            weights,
            weights.sum(self.axes, np.promote_types(x.dtype, float), keepdims=True).astype(x.dtype),
        )

    def error_scale(self, values: Sequence[np.ndarray], result: np.ndarray) -> np.ndarray:
        return np.abs(result) + 1  # it holds the logarithm of a sum that is at least 1

    def reads(self, node: Apply) -> Sequence[Read]:
        return [reads.lanes(node.inputs[0], self.axes, keepdims=node.out.ndim == node.inputs[0].ndim)]

    def bounds(self, node: Apply, known: Intervals) -> Outcome:
        x, n = known.of(node.inputs[0]), known.count(node.inputs[0], self.axes)
        # A rough bound of one part in a thousand leaves room for every rounding.
        gap, log_count = (x.hi - x.lo if x.lo < x.hi else 0.0) * 1.001, math.log(max(n.hi, 1)) + 0.001
        result = self._range(known, x, gap, log_count, n.lo == 0)
        hazards = self.hazards and self.hazards * x.holds(-INF) + (Hazard("indeterminate"),) * x.holds(INF)
        may_be_nan = x.may_be_nan or (bool(hazards) and known.numbers is not Numbers.ORDINARY)
        return known.numbers.stored(result, node.out.dtype)._replace(may_be_nan=may_be_nan), hazards

    def _range(self, known: Intervals, x: Interval, gap: float, log_count: float, may_be_empty: bool) -> Interval:
        """From the largest gap between two elements and the most terms in the sum. Here, for the log of a share."""
        is_open = known.numbers is not Numbers.FLOATS and not x.holds(-INF)
        return Interval(-gap - log_count, 0.0, open_lo=is_open and gap + log_count == INF)

    def with_leading_axis(self) -> Primitive:
        return replace(self, axes=tuple(axis + 1 for axis in self.axes))

    def __str__(self) -> str:
        return f"{self.name}{{{','.join(map(str, self.axes))}}}"


@dataclass(frozen=True)
class Softmax(Normalizer):
    """exp(x) / sum(exp(x))"""

    name, hazards = "softmax", (Hazard("masked"),)

    def _range(self, known: Intervals, x: Interval, gap: float, log_count: float, may_be_empty: bool) -> Interval:
        # A share is at least 1 / n times exp(-gap). An ordinary n, of up to exp(22), does not make that underflow.
        logarithms = (Normalizer._range(self, known, x, gap, terms, may_be_empty) for terms in (log_count, 22))
        shares, ordinary = (known.apply(exp, each)[0] for each in logarithms)
        is_above_zero = known.numbers is Numbers.ORDINARY and ordinary.lo > 0 and shares.lo == 0
        return Interval(shares.lo, 1.0, open_lo=shares.open_lo or is_above_zero)

    def evaluate(self, node: Apply, *values: np.ndarray) -> Any:
        _, _, weights, total = self._evaluate_pass(values[0])
        return weights * (1 / total)

    def error_scale(self, values: Sequence[np.ndarray], result: np.ndarray) -> np.ndarray:
        return result * (2 - np.log(np.where(result > 0, result, 1)) / 2)  # the shift by the largest element rounds

    def expand(self, node: Apply) -> Sequence[Variable]:
        parts = _Pass.over(node.inputs[0], self.axes)
        return [parts.weights * restore_axes(inv(parts.total), self.axes)]

    def L_op(self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]) -> list[Any]:
        (shares,), (gradient,) = outputs, grads
        return [shares * (gradient - reduce("sum", gradient * shares, self.axes, keepdims=True))]


@dataclass(frozen=True)
class LogSoftmax(Normalizer):
    """x - log(sum(exp(x)))"""

    name, hazards = "log_softmax", (Hazard("masked"),)

    def evaluate(self, node: Apply, *values: np.ndarray) -> Any:
        _, shifted, _, total = self._evaluate_pass(values[0])
        return shifted - np.log(total)

    def expand(self, node: Apply) -> Sequence[Variable]:
        parts = _Pass.over(node.inputs[0], self.axes)
        return [parts.shifted - restore_axes(log(parts.total), self.axes)]

    def L_op(self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]) -> list[Any]:
        (x,), (gradient,) = inputs, grads
        return [gradient - Softmax(self.axes)(x) * reduce("sum", gradient, self.axes, keepdims=True)]


@dataclass(frozen=True)
class LogSumExp(Normalizer):
    """log(sum(exp(x))), without the reduced axes."""

    name = "logsumexp"

    def _range(self, known: Intervals, x: Interval, gap: float, log_count: float, may_be_empty: bool) -> Interval:
        excess = Interval(-0.001, log_count, open_hi=log_count == INF)
        result = known.apply(add, x._replace(skips_zero=False), excess)[0]
        return result.join(point(-INF)) if may_be_empty and known.numbers is Numbers.FLOATS else result

    def _result_axes(self, per_axis: Sequence[Any]) -> tuple[Any, ...]:
        return Reduce("sum", self.axes).kept(per_axis)

    def evaluate(self, node: Apply, *values: np.ndarray) -> Any:
        peak, _, _, total = self._evaluate_pass(values[0])
        return (peak + np.log(total)).squeeze(self.axes)

    def expand(self, node: Apply) -> Sequence[Variable]:
        parts = _Pass.over(node.inputs[0], self.axes)
        return [parts.peak + log(parts.total)]

    def L_op(self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]) -> list[Any]:
        shares = only_where(restore_axes(reached(grads[0], outputs[0]), self.axes), Softmax(self.axes)(inputs[0]))
        return [restore_axes(grads[0], self.axes) * shares]


def _as_float(x: Any) -> Variable:
    variable = as_variable(x)
    return cast(variable, to_float(variable.dtype))


def softmax(x: Any, axis: Any = -1) -> Variable:
    """The exponentials of `x`, scaled to sum to 1 along one axis or several."""
    x = _as_float(x)
    return Softmax(normalize_axes(axis, x.ndim))(x)


def log_softmax(x: Any, axis: Any = -1) -> Variable:
    """The logarithm of `softmax(x, axis)`."""
    x = _as_float(x)
    return LogSoftmax(normalize_axes(axis, x.ndim))(x)


def logsumexp(x: Any, axes: Any = None, keepdims: bool = False) -> Variable:
    """`log(sum(exp(x), axes))`, which is -inf over no elements or only -inf."""
    x = _as_float(x)
    chosen = normalize_axes(axes, x.ndim)
    if not chosen:
        return x
    result = LogSumExp(chosen)(x)
    return restore_axes(result, chosen) if keepdims else result
