"""The query `factored`: an expression as a mantissa and a natural exponent, from which its logarithm follows.

In `log(sum(w * exp(x)))`, `exp(x)` has the exponent `x`. The product with `w` has the mantissa `w`. The sum is shifted
by `m`, the largest `x` whose weight is not 0, and so has the mantissa `sum(w * exp(x - m))` and the exponent `m`.
The logarithm is that of the mantissa, plus `m`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from symgraph.graph import Apply, Op, Variable
from symgraph.graph.dtypes import FLOAT64, DType
from symgraph.ops.constants import constant, like
from symgraph.ops.determinants import FactoredDet
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.linalg import Det
from symgraph.ops.normalizers import LogSoftmax, Softmax
from symgraph.ops.products import matmul
from symgraph.ops.reduction import Cumulative
from symgraph.ops.scalar.arithmetic import abs_, add, floor, mul, pow_, round_half_to_even, sqr, sub, true_div
from symgraph.ops.scalar.bessel_scaled import ive, kve, shifted_iv, shifted_kve
from symgraph.ops.scalar.casts import cast
from symgraph.ops.scalar.gamma import gamma, gammaln, i0, i1, iv
from symgraph.ops.scalar.logic import eq, ge, isinf, isnan, le, maximum, minimum, neq, only_where, switch
from symgraph.ops.scalar.residues import log_residue, product_residue
from symgraph.ops.scalar.special import erfc, erfcx
from symgraph.ops.scalar.stable import (
    TIMES_EXP,
    barrier,
    log_cosh,
    log_erfc,
    logistic,
    masked,
    saturating,
    sech_squared,
    stop_gradient,
)
from symgraph.ops.scalar.transcendental import (
    arcsinh,
    cosh,
    exp,
    exp2,
    expm1,
    hypot,
    log,
    sigmoid,
    sinh,
    softplus,
    tanh,
)
from symgraph.ops.views import DimShuffle, pad_left
from symgraph.rewrites.stability.complements import as_sum, complement_of, log_from_complement, without_cancellation
from symgraph.rewrites.stability.normal_forms import (
    affine,
    as_power,
    choices,
    chosen_from,
    is_moderate,
    moved,
    number,
    reduced_axes,
    residue_above,
    scaled,
    unmoved,
)
from symgraph.rewrites.stability.queries import Analysis, Query
from symgraph.rewrites.stability.range_classes import (
    SLOPES_AT_ZERO,
    equivalent,
    limits,
    range_class,
    saturating_difference,
)
from symgraph.rewrites.stability.scaled import Scaled, joined, log_difference, power, product, shuffled, summed, total
from symgraph.rewrites.stability.shifts import matrix_product, running_sum


def _softplus(x: Variable) -> Scaled:
    # Far to the left, softplus is exp to within rounding.
    is_tiny = x < like(math.log(x.dtype.eps), x)
    mantissa, exponent = barrier(switch(is_tiny, like(1, x), softplus(x))), only_where(is_tiny, x)
    return Scaled(x.dtype, mantissa, exponent, log=log(mantissa) + exponent)


def _erfc(x: Variable) -> Scaled:
    in_tail = x > 1
    tail = only_where(in_tail, x)
    mantissa = barrier(switch(in_tail, erfcx(tail), erfc(x)))
    return Scaled(x.dtype, mantissa, -sqr(tail), log=log_erfc(x), residue=product_residue(tail, -tail))


def _gamma(x: Variable) -> Scaled:
    # In float64, because gammaln is large where a ratio of gammas is not.
    is_large, one = x > 4, like(1, x)
    mantissa = gamma(switch(is_large, one, x))
    large = cast(switch(is_large, x, one), FLOAT64)
    residue = log_residue(gamma(stop_gradient(large)), gammaln(large)) if x.dtype.wider is None else None
    return Scaled(x.dtype, barrier(mantissa), gammaln(large), is_unbounded=True, residue=residue)


def _bessel(function: Op, order: Variable, given: Variable) -> Scaled:
    """Any exponent will do, since the mantissa is computed to fit it. This is the one in Debye's expansion."""
    v, x = (cast(operand, FLOAT64) for operand in (order, given))
    size, reach = abs(stop_gradient(x)), abs(stop_gradient(v))
    nonzero = switch(eq(size, 0), like(1, size), size)  # or the strict guard would see a division by 0
    lag = reach * (reach / (hypot(reach, size) + nonzero) - arcsinh(reach / nonzero))  # about log(ive), and -log(kve)
    lag = only_where((abs(lag) > 8) & ~isinf(lag) & (size > 0), lag)
    if function == kve:
        return Scaled(given.dtype, barrier(shifted_kve(v, x, -lag)), -lag)
    # Up to order 1, I underflows no sooner than x does, and a shift would make a small gradient underflow.
    lag = only_where(reach > 1, lag)
    # A negative fractional order brings in a multiple of K, which is large where I is small.
    shift = only_where((size + lag > 8) | ((size + lag < 0) & ((v >= 0) | eq(v, floor(v)))), size + lag)
    shift = stop_gradient(only_where(~isinf(size), shift))
    if function == iv:
        return Scaled(given.dtype, barrier(shifted_iv(v, x, shift)), shift)
    exponent = only_where(~eq(lag, 0), shift - size)
    return Scaled(given.dtype, barrier(shifted_iv(v, x, barrier(abs(x) + exponent))), exponent)


def _measured(function: Elemwise, x: Variable, logarithm: Variable) -> Scaled:
    """function(x), given its logarithm. Wherever the function is in range, it says how that was rounded."""
    return Scaled.exp(logarithm, log_residue(function(stop_gradient(x)), logarithm))


_FUNCTIONS: dict[Op, Callable[[Variable], Scaled]] = {
    exp: Scaled.exp,
    exp2: lambda x: _measured(exp2, cast(x, FLOAT64), scaled(cast(x, FLOAT64), math.log(2))),
    sigmoid: lambda x: _measured(sigmoid, x, -softplus(-x)),
    logistic: lambda x: _measured(sigmoid, x, -softplus(-x)),
    softplus: _softplus,
    cosh: lambda x: _measured(cosh, x, log_cosh(x)),
    sinh: lambda x: replace(_measured(cosh, x, log_cosh(x)), mantissa=barrier(tanh(x)), log=None, is_unbounded=True),
    sech_squared: lambda x: _measured(sech_squared, x, scaled(log_cosh(x), -2)),
    erfc: _erfc,
    gamma: _gamma,
    i0: lambda x: _bessel(iv, like(0, x), x),
    i1: lambda x: _bessel(iv, like(1, x), x),
}


def factored(analysis: Analysis, variable: Variable) -> Query[Scaled]:
    """A float variable as a `Scaled` number. What cannot leave the range is left whole, as the mantissa."""
    node = analysis.node(variable)
    if node is None or not (yield range_class, variable):
        return Scaled.plain(variable)
    result = yield from _of_node(analysis, node)
    if any(part.ndim == variable.ndim for part in result.parts):
        return result
    return result.map(lambda part: pad_left(part, variable.ndim))


def _of_node(analysis: Analysis, node: Apply) -> Query[Scaled]:
    variable = node.out
    scale, core, offset = yield affine, variable
    if offset:
        respelled = yield without_cancellation, variable, True
        if respelled is not None and (yield range_class, respelled):
            return (yield factored, respelled)
        inner = yield from _core(analysis, variable, core)
        return total(inner.times(scale), _constant(offset, variable.dtype))
    if core is not variable:
        return (yield from _core(analysis, variable, core)).times(scale)
    if (other := (yield equivalent, variable)) is not None:
        return (yield factored, other)
    of_node = _of_choice if choices(node) else _of_tensor_op if node.primitive.scalar is None else _of_elementwise
    return replace((yield from of_node(analysis, node)), dtype=variable.dtype)


def _core(analysis: Analysis, variable: Variable, core: Variable) -> Query[Scaled]:
    """The core of an affine variable, with the residue of a correction that `affine` looked through."""
    return (yield operand, core, variable.dtype).with_residue((yield residue_above, variable, core))


def _constant(value: float, dtype: DType) -> Scaled:
    return Scaled(dtype).times(value)


def operand(analysis: Analysis, variable: Variable, dtype: DType) -> Query[Scaled]:
    """`factored`, for an operand of any dtype in arithmetic of `dtype`."""
    value = (yield number, variable) if all(variable.broadcastable) else None
    if value is not None and is_moderate(value):
        return _constant(value, dtype)
    if not variable.dtype.is_float:
        return Scaled.plain(cast(variable, dtype))
    if variable.dtype != dtype and not (yield range_class, variable):
        return Scaled.plain(_promoted(variable, dtype))
    return (yield factored, variable).widened(dtype)


def _promoted(x: Variable, dtype: DType) -> Variable:
    """An operand of arithmetic in `dtype`. The derivative of a cast would round a gradient that is wider as written."""
    return x * constant(1, dtype=dtype) if x.dtype.is_float and x.dtype != dtype else x


def _of_elementwise(analysis: Analysis, node: Apply) -> Query[Scaled]:
    op, first, dtype = node.op, node.inputs[0], node.out.dtype
    if op in _FUNCTIONS:
        return _FUNCTIONS[op](cast(first, dtype))
    if op in (iv, ive, kve):
        return _bessel(op, first, cast(node.inputs[1], dtype))
    if op in SLOPES_AT_ZERO:
        return (yield from _of_function_through_zero(node))
    if (fixed := (yield as_power, node.out)) is not None:
        return (yield from _of_power(fixed[0], fixed[1], dtype))
    if op == pow_:
        return (yield from _of_power(first, _promoted(node.inputs[1], dtype), dtype))
    if op in (add, sub) and (difference := (yield from saturating_difference(analysis, node))) is not None:
        return (yield from _of_saturating_difference(*difference[1:], dtype)).times(difference[0])
    left = yield operand, first, dtype
    if op == saturating:
        return left
    if op == masked:
        return product(left, Scaled(dtype, cast(neq(node.inputs[1], 0), dtype)))
    if op == abs_:
        mantissa = left.mantissa if left.mantissa is None or left.log is not None else abs(left.mantissa)
        return replace(left, mantissa=mantissa, coefficient=abs(left.coefficient))
    if op in TIMES_EXP:
        return product(left, Scaled.exp(cast(node.inputs[1], dtype)))
    right = yield operand, node.inputs[1], dtype
    if op == true_div and first is node.inputs[1] and left.mantissa is not None:
        # This is exactly 1 as written, and a divisor that is taken apart would round.
        exponent = None if left.exponent is None else left.exponent - left.exponent
        return Scaled(dtype, barrier(barrier(left.mantissa) / barrier(left.mantissa)), exponent)
    if op in (mul, true_div):
        return product(left, right, 1 if op == mul else -1)
    if op in (maximum, minimum):
        if left.is_positive and right.is_positive:
            is_left = (ge if op == maximum else le)(left.logarithm(), right.logarithm()) | isnan(left.logarithm())
            return _selected(is_left, left, right)
        return Scaled.plain(barrier(node.out))
    return total(left, right if op == add else right.times(-1))


def _of_power(base: Variable, exponent: Variable | float, dtype: DType) -> Query[Scaled]:
    result = power((yield from _base(base, dtype)), exponent)
    if (
        dtype.wider is not None
        or result.exponent is None
        or (yield range_class, base)
        or (yield complement_of, base, 1.0, True) is not None
    ):
        return result
    # The power of an ordinary number is exact as written, and no wider dtype can hold its logarithm as well.
    written = stop_gradient(cast(base, dtype)) ** stop_gradient(
        cast(exponent, dtype) if isinstance(exponent, Variable) else like(exponent, result.exponent)
    )
    return replace(result, residue=log_residue(written, result.exponent))


def _base(variable: Variable, dtype: DType) -> Query[Scaled]:
    """A factor that occurs many times over. An ordinary one is taken apart in float64, and with its complement, so that
    the result is no less accurate than it was."""
    if (yield range_class, variable):
        base, source = (yield operand, variable, dtype), (yield unmoved, variable).owner
        if source is None or not isinstance(source.op, Softmax):
            return base
        # The slope of a log-softmax is made of the shares, so it cancels only against the same shares.
        return base.with_residue(log_residue(stop_gradient(cast(variable, dtype)), base.exponent))
    base = (yield operand, cast(_promoted(variable, dtype), FLOAT64), FLOAT64).with_unit_mantissa()
    below_one = yield complement_of, variable, 1.0, True
    if below_one is None or base.exponent is None:
        return base
    return replace(base, exponent=log_from_complement(cast(below_one, FLOAT64), base.exponent))


def _of_choice(analysis: Analysis, node: Apply) -> Query[Scaled]:
    options = []
    for choice in choices(node):
        options.append((yield operand, choice, node.out.dtype) if node.op == switch else (yield factored, choice))
    return joined(options, lambda parts: chosen_from(node, parts))


def _selected(condition: Variable, chosen: Scaled, otherwise: Scaled) -> Scaled:
    return joined([chosen, otherwise], lambda parts: switch(condition, *parts))


def _of_function_through_zero(node: Apply) -> Query[Scaled]:
    x, dtype = cast(node.inputs[0], node.out.dtype), node.out.dtype
    if node.op == expm1:
        elsewhere = total(Scaled.exp(x), _constant(-1, dtype))
    else:
        elsewhere = Scaled.plain(barrier(node.out))
    if not (yield range_class, node.out).underflows:
        return elsewhere
    near_zero = (yield operand, x, dtype).times(SLOPES_AT_ZERO[node.op])
    return _selected(abs(x) < like(dtype.eps, x), near_zero, elsewhere)


def _of_saturating_difference(p: Variable, q: Variable, dtype: DType) -> Query[Scaled]:
    """Near either limit, p - q is the difference of the distances to that limit."""
    low, high = yield limits, p
    result = Scaled(dtype, barrier(cast(p, dtype)) - barrier(cast(q, dtype)))
    for limit, is_near in ((low, maximum(p, q) < like(low + 0.01, p)), (high, minimum(p, q) > like(high - 0.25, p))):
        rests = []
        for x in (p, q):
            distance = (yield complement_of, x, limit, False) if limit else -x
            rests.append((yield operand, distance, dtype))
        result = _selected(is_near, total(*(_pure(side) for side in (rests[1], rests[0].times(-1)))), result)
    return result


def _pure(number: Scaled) -> Scaled:
    return number if number.log is None else number.with_unit_mantissa()


def _of_tensor_op(analysis: Analysis, node: Apply) -> Query[Scaled]:
    op, dtype = node.op, node.out.dtype
    if isinstance(op, Softmax):
        return Scaled.exp(LogSoftmax(op.axes)(node.inputs[0]))  # with no residue, since a softmax rounds its shift too
    if op == Det():
        return Scaled(dtype, *FactoredDet()(node.inputs[0]))
    first = yield factored, node.inputs[0]
    if isinstance(op, DimShuffle):
        return shuffled(first, op, node.inputs[0])
    if node.primitive.is_rearrangement:
        return first.map(lambda part: moved(node, first.spread(part)))
    if op == matmul:
        return matrix_product(first, (yield factored, node.inputs[1]), node.out)
    kind = node.primitive.combiner
    if kind == "prod":
        base = yield from _base(node.inputs[0], dtype)
        found = yield range_class, node.out
        return _of_prod(op, base if base.parts else first, found.underflows and found.overflows)
    if isinstance(op, Cumulative):
        return running_sum(first, op.axis) if kind == "sum" else Scaled.plain(barrier(node.out))
    if axes := reduced_axes(node, "sum"):
        return summed(first, axes)
    if first.log is not None and first.is_positive:
        logs = op(first.spread(first.log))
        is_exact = first.mantissa is None and first.residue is None
        residue = None if is_exact else log_residue(stop_gradient(scaled(node.out, 1 / first.coefficient)), logs)
        return Scaled.exp(logs, residue).times(first.coefficient)
    return Scaled.plain(barrier(node.out))


def _of_prod(op: Op, factors: Scaled, may_cancel: bool) -> Scaled:
    """If large and small factors `may_cancel`, a plain sum of exponents would keep the error of its largest part."""
    factors = factors.with_unit_mantissa().with_unit_coefficient()
    add_up, exponents = as_sum(op), factors.spread(factors.exponent_or_zero())
    # Whole numbers add up exactly, and what is left of each exponent is too small to lose much.
    whole = stop_gradient(only_where(~isinf(exponents), round_half_to_even(stop_gradient(exponents))))
    rest = exponents - whole if factors.residue is None else exponents - whole + stop_gradient(factors.residue)
    exponent = add_up(whole) + add_up(rest) if may_cancel else add_up(exponents)
    residue = log_difference(add_up(whole), exponent, add_up(rest))
    if factors.mantissa is None and factors.coefficient > 0:
        return Scaled.exp(exponent, residue)
    return Scaled(factors.dtype, barrier(op(factors.spread(factors.factor()))), exponent, residue=residue)
