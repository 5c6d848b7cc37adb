"""Arithmetic on numbers that are held as a mantissa and a natural exponent, so that they cannot leave the range."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce as fold

import numpy as np

from symgraph.graph import Variable, upcast
from symgraph.ops.constants import constant, like
from symgraph.ops.normalizers import finite_peak, logsumexp
from symgraph.ops.reduction import reduce, restore_axes
from symgraph.ops.scalar.arithmetic import inv, sgn
from symgraph.ops.scalar.casts import cast
from symgraph.ops.scalar.logic import clip, eq, maximum, switch
from symgraph.ops.scalar.stable import held, logaddexp, non_negative, settled, times_exp, weighted
from symgraph.ops.scalar.transcendental import exp, expm1, log, softplus
from symgraph.ops.views import alloc, length_of, with_pattern
from symgraph.rewrites.stability.gaps import times_log
from symgraph.rewrites.stability.spelling import covers, is_moderate, scaled, shifted


@dataclass(frozen=True)
class Scaled:
    """coefficient * mantissa * exp(exponent). A missing mantissa is 1, and a missing exponent is 0.

    The sign, and any exact zero, are in the coefficient and the mantissa. So nothing here assumes that a weight is
    positive, and the gradient at a weight of 0 is right. The two tensors broadcast to the value's shape together.
    """

    dtype: str
    mantissa: Variable | None = None
    exponent: Variable | None = None
    coefficient: float = 1.0
    # log(mantissa) + exponent in a more accurate spelling, where there is one. The mantissa is then not negative.
    log: Variable | None = None
    # The mantissa is a user's number, of any size. Two of these are never multiplied: that could overflow.
    is_unbounded: bool = False

    @classmethod
    def exp(cls, exponent: Variable) -> Scaled:
        return cls(exponent.dtype, exponent=exponent, log=exponent)

    @classmethod
    def plain(cls, value: Variable) -> Scaled:
        return cls(value.dtype, mantissa=value, is_unbounded=True)

    @property
    def parts(self) -> list[Variable]:
        return [part for part in (self.mantissa, self.exponent) if part is not None]

    @property
    def has_log(self) -> bool:
        return self.log is not None or not self.parts

    @property
    def is_positive(self) -> bool:
        """Whether the number is the exp of a logarithm that is known."""
        return self.has_log and self.coefficient > 0

    def map(self, change: Callable[[Variable], Variable]) -> Scaled:
        tensors = dict.fromkeys([self.mantissa, self.exponent, self.log])
        changed = {part: None if part is None else change(part) for part in tensors}
        return replace(self, mantissa=changed[self.mantissa], exponent=changed[self.exponent], log=changed[self.log])

    def widened(self, dtype: str) -> Scaled:
        wider = self.map(lambda part: cast(part, upcast(part.dtype, dtype)))
        return replace(wider, dtype=dtype)

    def spread(self, part: Variable) -> Variable:
        """One of the parts, repeated to the shape of the value."""
        tensors = [other for other in self.parts if other.ndim]
        if not tensors:
            return part
        models = [min(tensors, key=lambda x: x.broadcastable[axis]) for axis in range(tensors[0].ndim)]
        pattern = tuple(model.broadcastable[axis] for axis, model in enumerate(models))
        if part.broadcastable == pattern:
            return part
        return with_pattern(alloc(part, [length_of(model, axis) for axis, model in enumerate(models)]), pattern)

    def times(self, coefficient: float) -> Scaled:
        product = replace(self, coefficient=self.coefficient * coefficient)
        return product if is_moderate(product.coefficient) else product.with_unit_coefficient()

    def with_unit_coefficient(self) -> Scaled:
        """The same number, with the coefficient's size moved into the exponent."""
        size = math.log(abs(self.coefficient))
        if not size:
            return self
        exponent = constant(size, dtype=self.dtype) if self.exponent is None else shifted(self.exponent, size)
        logarithm = exponent if self.mantissa is None else None if self.log is None else shifted(self.log, size)
        return replace(self, exponent=exponent, log=logarithm, coefficient=math.copysign(1, self.coefficient))

    def with_unit_mantissa(self) -> Scaled:
        """The same number, with the mantissa's size moved into the exponent. A zero stays, and keeps its gradient."""
        if self.mantissa is None:
            return self
        if self.log is not None:
            return replace(Scaled.exp(self.log), dtype=self.dtype, coefficient=self.coefficient)
        is_zero = eq(self.mantissa, 0)
        size = log(settled(switch(is_zero, like(1, self.mantissa), abs(self.mantissa))))
        unit = settled(switch(is_zero, self.mantissa, sgn(self.mantissa)))
        return Scaled(self.dtype, unit, _combined(self.exponent, size, 1), self.coefficient)

    def factor(self) -> Variable:
        """coefficient * mantissa"""
        if self.mantissa is None:
            return constant(self.coefficient, dtype=self.dtype)
        return scaled(self.mantissa, self.coefficient)

    def exponent_or_zero(self) -> Variable:
        return constant(0, dtype=self.dtype) if self.exponent is None else self.exponent

    def value(self) -> Variable:
        if self.exponent is None:
            return self.factor()
        if self.mantissa is None and 1e-3 < abs(self.coefficient) < 1e3:
            return scaled(exp(self.exponent), self.coefficient)
        factor = self.factor()
        result = times_exp(factor, self.exponent)
        # An exponent that is broadcast keeps its one exp, which would otherwise be taken for each element.
        return result if covers(self.exponent, result) else factor * exp(self.exponent)

    def logarithm(self) -> Variable:
        if self.is_positive:
            size = math.log(self.coefficient)
            return constant(size, dtype=self.dtype) if self.log is None else shifted(self.log, size)
        factor = self.factor()
        of_factor = log(factor if self.is_unbounded else settled(factor))
        return of_factor if self.exponent is None else of_factor + self.exponent


def _combined(left: Variable | None, right: Variable | None, sign: int) -> Variable | None:
    if right is None:
        return left
    if left is None:
        return scaled(right, sign)
    return left + right if sign > 0 else left - right


def product(left: Scaled, right: Scaled, sign: int = 1) -> Scaled:
    """left * right, or left / right if `sign` is -1."""
    if left.is_unbounded and right.is_unbounded:
        right = right.with_unit_mantissa()
    if left.mantissa is None or right.mantissa is None:
        mantissa = left.mantissa if right.mantissa is None else right.mantissa if sign > 0 else inv(right.mantissa)
    elif left.is_unbounded:
        mantissa = weighted(left.mantissa, right.mantissa if sign > 0 else inv(right.mantissa))
    elif right.is_unbounded and sign > 0:
        mantissa = weighted(right.mantissa, left.mantissa)
    else:
        mantissa = left.mantissa * right.mantissa if sign > 0 else left.mantissa / right.mantissa
    exponent = _combined(left.exponent, right.exponent, sign)
    logarithm = exponent if mantissa is None else None
    # In a quotient the exponents cancel best before anything is added to them.
    if mantissa is not None and sign > 0 and left.has_log and right.has_log:
        logarithm = _combined(left.log, right.log, sign)
    result = Scaled(
        left.dtype, mantissa, exponent, left.coefficient, logarithm, left.is_unbounded or right.is_unbounded
    )
    return result.times(right.coefficient**sign)


def power(base: Scaled, exponent: Variable | float) -> Scaled:
    """A negative mantissa gives what `pow` gives: a sign for a whole exponent, and NaN for any other."""
    if exponent == -1:
        return product(Scaled(base.dtype), base, -1)
    if base.log is not None or not isinstance(exponent, float) or abs(exponent) > 1:
        base = base.with_unit_mantissa()
    base = base.with_unit_coefficient()
    y = constant(exponent, dtype=base.dtype) if isinstance(exponent, float) else cast(exponent, base.dtype)
    raised = None if base.exponent is None else times_log(y, base.exponent)
    # A base of 1 has no exponent to carry the shape of `y`.
    if base.mantissa is None and base.coefficient > 0 and (raised is not None or isinstance(exponent, float)):
        return Scaled(base.dtype, exponent=raised, log=raised)
    factor = base.factor()
    if isinstance(exponent, float) and not exponent.is_integer():
        factor = non_negative(factor)  # pow gives (-inf) ** 0.5 a value, where sqrt gives NaN
    return Scaled(base.dtype, settled(settled(factor) ** y), raised, is_unbounded=base.is_unbounded)


def _live_exponent(term: Scaled) -> Variable:
    """The exponent, or -inf under a weight of 0: what is masked out must not set the scale for the rest."""
    exponent = term.exponent_or_zero()
    if term.mantissa is None or term.log is not None:
        return exponent
    return switch(eq(term.mantissa, 0), like(-math.inf, exponent), exponent)


def relative_to(term: Scaled, peak: Variable) -> Variable:
    """The term's value divided by exp(peak)."""
    excess = -peak if term.exponent is None else term.exponent - peak
    return scaled(exp(excess), term.coefficient) if term.mantissa is None else times_exp(term.factor(), excess)


def peak_along(terms: Scaled, axes: tuple[int, ...]) -> Variable:
    return held(finite_peak(terms.spread(_live_exponent(terms)), axes))


def total(left: Scaled, right: Scaled) -> Scaled:
    """left + right"""
    is_difference = left.mantissa is None and right.mantissa is None and left.coefficient * right.coefficient < 0
    if is_difference and left.coefficient != -right.coefficient:
        left, right = left.with_unit_coefficient(), right.with_unit_coefficient()
    peak = fold(maximum, map(_live_exponent, (left, right)))
    largest = float(np.finfo(peak.dtype).max)
    peak = held(clip(peak, like(-largest, peak), like(largest, peak)))
    if is_difference:
        # One of the two is expm1(0), so that the other keeps its digits.
        difference = expm1(left.exponent_or_zero() - peak) - expm1(right.exponent_or_zero() - peak)
        return Scaled(left.dtype, settled(difference), peak, left.coefficient)
    sign = math.copysign(1, left.coefficient)
    mantissa = settled(relative_to(left.times(sign), peak) + relative_to(right.times(sign), peak))
    is_positive = right.coefficient * sign > 0 and left.has_log and right.has_log
    return Scaled(left.dtype, mantissa, peak, sign, _log_of_sum(left, right) if is_positive else None)


def _log_of_sum(left: Scaled, right: Scaled) -> Variable:
    first, second = left.with_unit_coefficient().log, right.with_unit_coefficient().log
    if first is None or second is None:
        return softplus(second if first is None else first)
    return logaddexp(first, second)


def summed(terms: Scaled, axes: tuple[int, ...]) -> Scaled:
    peak = peak_along(terms, axes)
    mantissa = reduce("sum", relative_to(replace(terms, coefficient=1.0), restore_axes(peak, axes)), axes)
    logarithm = None if terms.log is None else logsumexp(terms.spread(terms.log), axes)
    return Scaled(terms.dtype, settled(mantissa), peak, terms.coefficient, logarithm)


def joined(choices: Sequence[Scaled], join: Callable[[list[Variable]], Variable]) -> Scaled:
    """For a `join` that selects or concatenates elements."""
    dtype = choices[0].dtype
    if all(choice.is_positive for choice in choices):
        pure = [choice.with_unit_mantissa().with_unit_coefficient() for choice in choices]
        return replace(Scaled.exp(join([choice.exponent_or_zero() for choice in pure])), dtype=dtype)
    mantissa = join([choice.spread(choice.factor()) for choice in choices])
    exponent = join([choice.spread(choice.exponent_or_zero()) for choice in choices])
    return Scaled(dtype, settled(mantissa), exponent, is_unbounded=any(choice.is_unbounded for choice in choices))
