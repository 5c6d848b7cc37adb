"""The question "what is the log of this?", asked as: what are its mantissa and its natural exponent?"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from symgraph.graph import Apply, Op, Variable, is_float
from symgraph.ops.assembly import Concatenate, concatenate
from symgraph.ops.constants import constant, like
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.gathering import Put
from symgraph.ops.normalizers import LogSoftmax, Softmax
from symgraph.ops.products import MatMul
from symgraph.ops.reduction import Cumulative, Reduce
from symgraph.ops.scalar.arithmetic import abs_, add, mul, pow_, round_half_to_even, sqr, sub, true_div
from symgraph.ops.scalar.casts import cast
from symgraph.ops.scalar.gamma import gamma, gammaln
from symgraph.ops.scalar.logic import ge, isnan, le, maximum, minimum, only_where, switch
from symgraph.ops.scalar.residues import log_residue, product_residue
from symgraph.ops.scalar.special import erfc, erfcx
from symgraph.ops.scalar.stable import held, log_cosh, log_erfc, logistic, saturating, sech_squared, settled, times_exp
from symgraph.ops.scalar.transcendental import cosh, exp, exp2, expm1, log, sigmoid, sinh, softplus, tanh
from symgraph.ops.slicing import SetSlice
from symgraph.ops.views import DimShuffle, pad_left
from symgraph.rewrites.stability.gaps import gap, log_from_gap, without_cancellation
from symgraph.rewrites.stability.inquiry import Asking, Inquiry
from symgraph.rewrites.stability.scaled import Scaled, joined, log_difference, power, product, shuffled, summed, total
from symgraph.rewrites.stability.shifts import matrix_product, running_sum
from symgraph.rewrites.stability.spelling import (
    MOVES,
    affine,
    as_power,
    is_moderate,
    moved,
    number,
    residue_above,
    scaled,
)
from symgraph.rewrites.stability.tails import SLOPES_AT_ZERO, limits, plainer, saturating_difference, tails


def _softplus(x: Variable) -> Scaled:
    # Far to the left, softplus is exp to within rounding.
    is_tiny = x < like(math.log(np.finfo(x.dtype).eps), x)
    mantissa, exponent = settled(switch(is_tiny, like(1, x), softplus(x))), only_where(is_tiny, x)
    return Scaled(x.dtype, mantissa, exponent, log=log(mantissa) + exponent)


def _erfc(x: Variable) -> Scaled:
    in_tail = x > 1
    tail = only_where(in_tail, x)
    mantissa = settled(switch(in_tail, erfcx(tail), erfc(x)))
    return Scaled(x.dtype, mantissa, -sqr(tail), log=log_erfc(x), residue=product_residue(tail, -tail))


def _gamma(x: Variable) -> Scaled:
    # In float64, because gammaln is large where a ratio of gammas is not.
    is_large, one = x > 4, like(1, x)
    mantissa = gamma(switch(is_large, one, x))
    large = cast(switch(is_large, x, one), "float64")
    residue = log_residue(gamma(held(large)), gammaln(large)) if x.dtype == "float64" else None
    return Scaled(x.dtype, settled(mantissa), gammaln(large), is_unbounded=True, residue=residue)


def _measured(function: Elemwise, x: Variable, logarithm: Variable) -> Scaled:
    """function(x), given its logarithm. Wherever the function is in range, it says how that was rounded."""
    return Scaled.exp(logarithm, log_residue(function(held(x)), logarithm))


_FUNCTIONS: dict[Op, Callable[[Variable], Scaled]] = {
    exp: Scaled.exp,
    exp2: lambda x: _measured(exp2, cast(x, "float64"), scaled(cast(x, "float64"), math.log(2))),
    sigmoid: lambda x: _measured(sigmoid, x, -softplus(-x)),
    logistic: lambda x: _measured(sigmoid, x, -softplus(-x)),
    softplus: _softplus,
    cosh: lambda x: _measured(cosh, x, log_cosh(x)),
    sinh: lambda x: replace(_measured(cosh, x, log_cosh(x)), mantissa=settled(tanh(x)), log=None, is_unbounded=True),
    sech_squared: lambda x: _measured(sech_squared, x, scaled(log_cosh(x), -2)),
    erfc: _erfc,
    gamma: _gamma,
}


def factored(inquiry: Inquiry, variable: Variable) -> Asking[Scaled]:
    """A float variable as a `Scaled` number. What has no tails is left whole, as the mantissa."""
    node = inquiry.node(variable)
    if node is None or not (yield tails, variable):
        return Scaled.plain(variable)
    result = yield from _of_node(inquiry, node)
    if any(part.ndim == variable.ndim for part in result.parts):
        return result
    return result.map(lambda part: pad_left(part, variable.ndim))


def _of_node(inquiry: Inquiry, node: Apply) -> Asking[Scaled]:
    variable = node.out
    scale, core, offset = yield affine, variable
    if offset:
        respelled = yield without_cancellation, variable, True
        if respelled is not None and (yield tails, respelled):
            return (yield factored, respelled)
        inner = yield from _core(inquiry, variable, core)
        return total(inner.times(scale), _constant(offset, variable.dtype))
    if core is not variable:
        return (yield from _core(inquiry, variable, core)).times(scale)
    if (clearer := (yield plainer, variable)) is not None:
        return (yield factored, clearer)
    of_node = _of_elementwise if isinstance(node.op, Elemwise) else _of_tensor_op
    return replace((yield from of_node(inquiry, node)), dtype=variable.dtype)


def _core(inquiry: Inquiry, variable: Variable, core: Variable) -> Asking[Scaled]:
    """The core of an affine variable, with the residue of a correction that `affine` looked through."""
    return (yield operand, core, variable.dtype).with_residue((yield residue_above, variable, core))


def _constant(value: float, dtype: str) -> Scaled:
    return Scaled(dtype).times(value)


def operand(inquiry: Inquiry, variable: Variable, dtype: str) -> Asking[Scaled]:
    """`factored`, for an operand of any dtype in arithmetic of `dtype`."""
    value = (yield number, variable) if all(variable.broadcastable) else None
    if value is not None and is_moderate(value):
        return _constant(value, dtype)
    if not is_float(variable.dtype):
        return Scaled.plain(cast(variable, dtype))
    if variable.dtype != dtype and not (yield tails, variable):
        # Not a cast, whose derivative would round a gradient that is wider as written.
        return Scaled.plain(variable * constant(1, dtype=dtype))
    return (yield factored, variable).widened(dtype)


def _of_elementwise(inquiry: Inquiry, node: Apply) -> Asking[Scaled]:
    op, first, dtype = node.op, node.inputs[0], node.out.dtype
    if op in _FUNCTIONS:
        return _FUNCTIONS[op](cast(first, dtype))
    if op in SLOPES_AT_ZERO:
        return (yield from _of_function_through_zero(node))
    if (fixed := (yield as_power, node.out)) is not None:
        return (yield from _of_power(fixed[0], fixed[1], dtype))
    if op == pow_:
        return (yield from _of_power(first, node.inputs[1], dtype))
    if op == switch:
        choices = [(yield operand, node.inputs[1], dtype), (yield operand, node.inputs[2], dtype)]
        return _selected(first, *choices)
    if op in (add, sub) and (difference := (yield from saturating_difference(inquiry, node))) is not None:
        return (yield from _of_saturating_difference(*difference[1:], dtype)).times(difference[0])
    left = yield operand, first, dtype
    if op == saturating:
        return left
    if op == abs_:
        mantissa = left.mantissa if left.mantissa is None or left.log is not None else abs(left.mantissa)
        return replace(left, mantissa=mantissa, coefficient=abs(left.coefficient))
    if op == times_exp:
        return product(left, Scaled.exp(cast(node.inputs[1], dtype)))
    right = yield operand, node.inputs[1], dtype
    if op in (mul, true_div):
        return product(left, right, 1 if op == mul else -1)
    if op in (maximum, minimum):
        if left.is_positive and right.is_positive:
            is_left = (ge if op == maximum else le)(left.logarithm(), right.logarithm()) | isnan(left.logarithm())
            return _selected(is_left, left, right)
        return Scaled.plain(settled(node.out))
    return total(left, right if op == add else right.times(-1))


def _of_power(base: Variable, exponent: Variable | float, dtype: str) -> Asking[Scaled]:
    result = power((yield from _base(base, dtype)), exponent)
    if dtype != "float64" or result.exponent is None or (yield tails, base) or (yield gap, base, 1.0, True) is not None:
        return result
    # The power of an ordinary number is exact as written, and no wider dtype can hold its logarithm as well.
    written = held(cast(base, dtype)) ** held(
        cast(exponent, dtype) if isinstance(exponent, Variable) else like(exponent, result.exponent)
    )
    return replace(result, residue=log_residue(written, result.exponent))


def _base(variable: Variable, dtype: str) -> Asking[Scaled]:
    """A factor that occurs many times over. An ordinary one is taken apart in float64, and with its gap to 1, so that
    the result is no less accurate than it was."""
    if (yield tails, variable):
        return (yield operand, variable, dtype)
    base = (yield operand, cast(variable, "float64"), "float64").with_unit_mantissa()
    below_one = yield gap, variable, 1.0, True
    if below_one is None or base.exponent is None:
        return base
    return replace(base, exponent=log_from_gap(cast(below_one, "float64"), base.exponent))


def _selected(condition: Variable, chosen: Scaled, otherwise: Scaled) -> Scaled:
    return joined([chosen, otherwise], lambda parts: switch(condition, *parts))


def _of_function_through_zero(node: Apply) -> Asking[Scaled]:
    x, dtype = cast(node.inputs[0], node.out.dtype), node.out.dtype
    if node.op == expm1:
        elsewhere = total(Scaled.exp(x), _constant(-1, dtype))
    else:
        elsewhere = Scaled.plain(settled(node.out))
    if not (yield tails, node.out).small:
        return elsewhere
    near_zero = (yield operand, x, dtype).times(SLOPES_AT_ZERO[node.op])
    return _selected(abs(x) < like(float(np.finfo(dtype).eps), x), near_zero, elsewhere)


def _of_saturating_difference(p: Variable, q: Variable, dtype: str) -> Asking[Scaled]:
    """Near either limit, p - q is the difference of the gaps to that limit."""
    low, high = yield limits, p
    result = Scaled(dtype, settled(cast(p, dtype)) - settled(cast(q, dtype)))
    for limit, is_near in ((low, maximum(p, q) < like(low + 0.01, p)), (high, minimum(p, q) > like(high - 0.25, p))):
        gaps = []
        for x in (p, q):
            distance = (yield gap, x, limit, False) if limit else -x
            gaps.append((yield operand, distance, dtype))
        result = _selected(is_near, total(*(_pure(side) for side in (gaps[1], gaps[0].times(-1)))), result)
    return result


def _pure(number: Scaled) -> Scaled:
    return number if number.log is None else number.with_unit_mantissa()


def _of_tensor_op(inquiry: Inquiry, node: Apply) -> Asking[Scaled]:
    op, dtype = node.op, node.out.dtype
    if isinstance(op, Softmax):
        return Scaled.exp(LogSoftmax(op.axes)(node.inputs[0]))  # with no residue, since a softmax rounds its shift too
    if isinstance(op, SetSlice | Put):
        whole, value = (yield factored, node.inputs[0]), (yield factored, node.inputs[1])
        return joined([whole, value], lambda parts: op(*parts, *node.inputs[2:]))
    inputs = []
    for variable in node.inputs[: 1 if isinstance(op, MOVES) else None]:
        inputs.append((yield factored, variable))
    first = inputs[0]
    if isinstance(op, DimShuffle):
        return shuffled(first, op, node.inputs[0])
    if isinstance(op, MOVES):
        return first.map(lambda part: moved(node, first.spread(part)))
    if isinstance(op, Concatenate):
        return joined(inputs, lambda parts: concatenate(parts, op.axis))
    if isinstance(op, MatMul):
        return matrix_product(inputs[0], inputs[1], node.out)
    assert isinstance(op, Reduce | Cumulative)
    if op.kind == "prod":
        base = yield from _base(node.inputs[0], dtype)
        return _of_prod(op, base if base.parts else first)
    if isinstance(op, Cumulative):
        return running_sum(first, op.axis) if op.kind == "sum" else Scaled.plain(settled(node.out))
    if op.kind == "sum":
        return summed(first, op.axes)
    if first.log is not None and first.is_positive:
        logs = op(first.spread(first.log))
        is_exact = first.mantissa is None and first.residue is None
        residue = None if is_exact else log_residue(held(scaled(node.out, 1 / first.coefficient)), logs)
        return Scaled.exp(logs, residue).times(first.coefficient)
    return Scaled.plain(settled(node.out))


def _of_prod(op: Reduce | Cumulative, factors: Scaled) -> Scaled:
    factors = factors.with_unit_mantissa().with_unit_coefficient()
    add_up, exponents = replace(op, kind="sum"), factors.spread(factors.exponent_or_zero())
    exponent = add_up(exponents)
    # Whole numbers add up exactly, and what is left of each exponent is too small to lose much.
    whole = round_half_to_even(held(exponents))
    rest = held(exponents) - whole if factors.residue is None else held(exponents) - whole + factors.residue
    residue = log_difference(add_up(whole), exponent, add_up(only_where(abs(rest) < 1, rest)))
    if factors.mantissa is None and factors.coefficient > 0:
        return Scaled.exp(exponent, residue)
    return Scaled(factors.dtype, settled(op(factors.spread(factors.factor()))), exponent, residue=residue)
