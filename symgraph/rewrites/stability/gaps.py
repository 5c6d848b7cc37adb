"""The question "what is 1 minus this?", for any level that an expression can come close to."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

from symgraph.graph import Apply, Variable, is_float
from symgraph.ops.assembly import Concatenate, concatenate
from symgraph.ops.constants import like, scalar_value
from symgraph.ops.normalizers import Softmax
from symgraph.ops.products import MatMul, matmul
from symgraph.ops.reduction import Cumulative, Reduce, reduce
from symgraph.ops.scalar.arithmetic import abs_, add, mul, pow_, sqr, sub, true_div
from symgraph.ops.scalar.casts import cast
from symgraph.ops.scalar.logic import clip, eq, isinf, isnan, maximum, minimum, only_where, switch
from symgraph.ops.scalar.residues import corrected, corrected_slope, log_residue
from symgraph.ops.scalar.special import erf, erfc
from symgraph.ops.scalar.stable import held, logistic, sech_squared, settled, sloped_tanh
from symgraph.ops.scalar.transcendental import cos, cosh, exp, exp2, expm1, log, log1p, sigmoid, sin, sinh, tanh
from symgraph.ops.views import DimShuffle, conform
from symgraph.rewrites.stability.inquiry import Asking, Inquiry
from symgraph.rewrites.stability.spelling import (
    MOVES,
    affine,
    as_power,
    cofactor,
    covers,
    lengths_in,
    number,
    reduced_axes,
    residue_above,
    scaled,
    through_move,
)

Spelling = Callable[[Variable], Variable]

# (f, level) -> level - f(x), without the subtraction.
GAPS: dict[tuple[object, float], Spelling] = {
    (exp, 1): lambda x: 0 - expm1(x),  # not a negation, which would give -0
    (expm1, -1): lambda x: -exp(x),
    (sigmoid, 1): lambda x: logistic(-x),
    (sigmoid, 0.5): lambda x: scaled(sloped_tanh(scaled(x, 0.5)), -0.5),
    (logistic, 1): lambda x: logistic(-x),
    (logistic, 0.5): lambda x: scaled(sloped_tanh(scaled(x, 0.5)), -0.5),
    (tanh, 1): lambda x: scaled(sigmoid(scaled(x, -2)), 2),
    (tanh, -1): lambda x: scaled(sigmoid(scaled(x, 2)), -2),
    (sloped_tanh, 1): lambda x: scaled(logistic(scaled(x, -2)), 2),
    (sloped_tanh, -1): lambda x: scaled(logistic(scaled(x, 2)), -2),
    (sech_squared, 1): lambda x: sqr(sloped_tanh(x)),
    (erf, 1): erfc,
    (erf, -1): lambda x: -erfc(-x),
    (erfc, 1): erf,
    (erfc, 2): lambda x: erfc(-x),
    (cos, 1): lambda x: scaled(sqr(sin(scaled(x, 0.5))), 2),
    (cos, -1): lambda x: scaled(sqr(cos(scaled(x, 0.5))), -2),
    (cosh, 1): lambda x: scaled(sqr(sinh(scaled(x, 0.5))), -2),
}
# f -> 1 - f(x)**2
GAPS_OF_SQUARES: dict[object, Spelling] = {
    tanh: sech_squared,
    sloped_tanh: sech_squared,
    erf: lambda x: _where_small(sqr(erf(x)), erfc(x) * erfc(-x)),
    cos: lambda x: sqr(sin(x)),
    sin: lambda x: sqr(cos(x)),
    cosh: lambda x: -sqr(sinh(x)),
}
_KNOWN = tuple(dict.fromkeys(function for function, _ in GAPS))
# Following other levels through a graph would find nothing, and could take quadratic time.
LEVELS = (0.5, 1, 2)
_OPPOSITE = {"max": "min", "min": "max"}
_SATURATING = (exp, sigmoid, logistic, erfc, sech_squared)


def gap(inquiry: Inquiry, variable: Variable, level: float, thorough: bool) -> Asking[Variable | None]:
    """`level - variable`, with the digits that the subtraction would lose, or None if there is no such spelling.

    Only a `thorough` answer costs a softmax another pass, or undoes a sum that the user wrote, as in (1 + x) - 1.
    """
    node = inquiry.node(variable)
    if node is None or not is_float(variable.dtype) or not level:
        return None
    found = yield from _gap_of_node(inquiry, node, level, thorough)
    return None if found is None or not covers(found, variable) else conform(found, variable.type)


def without_cancellation(inquiry: Inquiry, variable: Variable, thorough: bool) -> Asking[Variable | None]:
    """The variable itself, spelled as a gap, if it is a constant plus something that can all but cancel it, or a
    multiple of that, such as x - x * p."""
    scale, core, offset = yield affine, variable
    if core is variable and inquiry.op(variable) == sub:
        return (yield from _with_common_factor(inquiry, variable))
    found = (yield gap, core, -offset / scale, thorough) if offset else None
    if found is None:
        return None
    if inquiry.op(core) == exp and (residue := (yield residue_above, variable, core)) is not None:
        # Far above its level, the core is most of the gap. Far below, it still makes the slope.
        is_above = held(core) > like(-offset / scale, core)
        found = corrected(corrected_slope(found, only_where(~is_above, residue)), only_where(is_above, residue))
    return conform(scaled(cast(found, variable.dtype), -scale), variable.type)


def _with_common_factor(inquiry: Inquiry, difference: Variable) -> Asking[Variable | None]:
    left, right = inquiry.operands(difference)
    for factor, multiple, sign in ((left, right, 1), (right, left, -1)):
        share = yield from cofactor(inquiry, multiple, factor)
        if share is not None and (found := (yield gap, share, 1.0, False)) is not None:
            return scaled(factor * found, sign)
    return None


def _gap_of_node(inquiry: Inquiry, node: Apply, level: float, thorough: bool) -> Asking[Variable | None]:
    op, variable = node.op, node.out
    scale, core, offset = yield affine, variable
    if offset:
        return scaled(cast(core, variable.dtype), -scale) if thorough and offset == level else None
    if core is not variable:
        inner = yield gap, core, level / scale, thorough
        return None if inner is None else scaled(cast(inner, variable.dtype), scale)
    power = yield as_power, variable
    if power is not None and power[1] == 2 and (found := (yield _gap_of_square, power[0], level)) is not None:
        return found
    if abs(level) not in LEVELS:
        return None
    if isinstance(op, MOVES):
        return (yield from through_move(node, gap, level, thorough))
    if isinstance(op, Concatenate) or op == switch:
        return (yield from _gap_of_choice(node, level, thorough))
    if op == clip:
        return (yield from _gap_of_clip(inquiry, node, level, thorough))
    if op in (maximum, minimum, abs_) or (isinstance(op, Reduce) and op.kind in _OPPOSITE):
        return (yield from _gap_of_extreme(node, level)) if thorough else None
    if op in (add, sub):
        return (yield from _gap_of_sum(inquiry, node, level, thorough))
    if op == true_div and (mean := (yield from _gap_of_mean(inquiry, node, level, thorough))) is not None:
        return mean
    if op in _KNOWN:
        spelling = GAPS.get((op, level))
        return None if spelling is None else spelling(cast(node.inputs[0], variable.dtype))
    if level != 1:
        return None
    if isinstance(op, Softmax):
        return _gap_of_softmax(variable, op.axes) if thorough else None
    if thorough and (axes := reduced_axes(node, "sum")) is not None:
        found = _gap_of_expectation(inquiry, node.inputs[0], axes)
        return None if found is None else _where_small(variable, found)
    if thorough and isinstance(op, MatMul):
        found = yield from _gap_of_mixture(inquiry, *node.inputs)
        return None if found is None else _where_small(variable, found)
    if isinstance(op, Reduce | Cumulative) and op.kind == "prod":
        return (yield from _gap_of_prod(inquiry, node, replace(op, kind="sum")))
    if op in (pow_, exp2) or power is not None:
        return (yield from _gap_of_power(inquiry, node))
    if op in (mul, true_div):
        return (yield from _gap_of_product(inquiry, node))
    return None


def is_probability(inquiry: Inquiry, variable: Variable, top: float = 1.0) -> bool:
    bounds = inquiry.range(variable)
    return bounds.lo >= -1e-300 and bounds.hi <= top * (1 + 1e-12)


def _where_close(variable: Variable, close_gap: Variable) -> Variable:
    """For a spelling that is sound only near 1. Elsewhere the subtraction is harmless."""
    plain = 1 - settled(variable)
    return switch(abs(plain) < 0.5, settled(close_gap), plain)


def _where_small(variable: Variable, found: Variable, level: float = 1.0, size: Variable | None = None) -> Variable:
    """For a spelling that is sound everywhere, but whose terms or slopes cancel once their `size` is not small."""
    is_small = abs(found if size is None else size) < like(level / 2, found)
    return switch(is_small, found, like(level, variable) - settled(variable))


def _gap_of_choice(node: Apply, level: float, thorough: bool) -> Asking[Variable | None]:
    choices = node.inputs[1:] if node.op == switch else node.inputs
    gaps = []
    for choice in choices:
        gaps.append((yield gap, choice, level, thorough))
    if all(found is None for found in gaps):
        return None
    gaps = [like(level, node.out) - x if found is None else found for x, found in zip(choices, gaps, strict=True)]
    return concatenate(gaps, node.op.axis) if isinstance(node.op, Concatenate) else switch(node.inputs[0], *gaps)


def _gap_of_square(inquiry: Inquiry, base: Variable, level: float) -> Asking[Variable | None]:
    """level - base**2"""
    node = inquiry.node(base)
    scale, core, offset = yield affine, base
    if node is None or offset:
        return None
    if core is not base:
        square = scale * scale
        inner = yield _gap_of_square, core, 1.0 if 1 / level == 1 / square else level / square
        return None if inner is None else scaled(cast(inner, base.dtype), square)
    if isinstance(node.op, MOVES):
        return (yield from through_move(node, _gap_of_square, level))
    if level == 1 and node.op in tuple(GAPS_OF_SQUARES):
        return GAPS_OF_SQUARES[node.op](cast(node.inputs[0], base.dtype))
    return None


def _gap_of_extreme(node: Apply, level: float) -> Asking[Variable | None]:
    """The largest number has the smallest gap."""
    op, x = node.op, node.inputs[0]
    first = yield gap, x, level, True
    if first is None:
        return None
    if isinstance(op, Reduce):
        return Reduce(_OPPOSITE[op.kind], op.axes)(first)
    if op == abs_:
        mirrored = yield gap, x, -level, True
        at_zero = like(level, x) - settled(node.out)  # where abs has a slope of 0
        return None if mirrored is None else switch(x > 0, first, switch(x < 0, -mirrored, at_zero))
    second = yield gap, node.inputs[1], level, True
    return None if second is None else (minimum if op == maximum else maximum)(first, second)


def _gap_of_clip(inquiry: Inquiry, node: Apply, level: float, thorough: bool) -> Asking[Variable | None]:
    """For an upper bound that does nothing, as 1 - 1e-8 does in float32."""
    x, low, high = node.inputs
    floor = yield number, low
    if (yield number, high) != level or floor is None or floor > level or not covers(x, node.out):
        return None
    inner = (yield gap, x, level, thorough) if is_probability(inquiry, x, level) else None
    return None if inner is None else minimum(inner, like(level - floor, inner))


def _gap_of_sum(inquiry: Inquiry, node: Apply, level: float, thorough: bool) -> Asking[Variable | None]:
    left, right = node.inputs
    if node.op == add:
        halves = (yield gap, left, level / 2, False), (yield gap, right, level / 2, False)
        if None not in halves and all(is_probability(inquiry, term, level / 2) for term in node.inputs):
            return halves[0] + halves[1]
        if (blend := (yield from _gap_of_blend(inquiry, node, level))) is not None:
            return blend
    # In 1 + a + b, the 1 may be in either term. A smaller term beside it is an epsilon, and leaves no digits to save.
    if not thorough or not (covers(left, node.out) and covers(right, node.out)):
        return None
    if (yield from _holds_constant(inquiry, left, level)) and (found := (yield gap, left, level, True)) is not None:
        return found - right if node.op == add else found + right
    if node.op == add and (yield from _holds_constant(inquiry, right, level)):
        found = yield gap, right, level, True
        return None if found is None else found - left
    return None


def _gap_of_blend(inquiry: Inquiry, node: Apply, level: float) -> Asking[Variable | None]:
    """For w * p + (1 - w) * q, the same blend of the gaps."""
    left, right = node.inputs
    if not inquiry.op(left) == inquiry.op(right) == mul:
        return None
    for (w, p), (v, q) in itertools.product(*(itertools.permutations(inquiry.operands(x)) for x in (left, right))):
        if (yield from is_one_minus(inquiry, v, w)) or (yield from is_one_minus(inquiry, w, v)):
            gaps = (yield gap, p, level, False), (yield gap, q, level, False)
            if None not in gaps:
                first, second = w * gaps[0], v * gaps[1]
                return _where_small(node.out, first + second, level, abs(held(first)) + abs(held(second)))
    return None


def is_one_minus(inquiry: Inquiry, rest: Variable, part: Variable) -> Asking[bool]:
    if inquiry.op(rest) == sub and inquiry.operands(rest)[1] is part:  # labels may be integers
        return (yield number, inquiry.operands(rest)[0]) == 1
    return (yield affine, rest) == (-1, part, 1)


def _holds_constant(inquiry: Inquiry, term: Variable, level: float) -> Asking[bool]:
    line = yield affine, term
    return line.offset == level if line.offset else inquiry.op(term) in (add, sub)


def _gap_of_mean(inquiry: Inquiry, node: Apply, level: float, thorough: bool) -> Asking[Variable | None]:
    total, divisor = node.inputs
    view = inquiry.node(total) if isinstance(inquiry.op(total), DimShuffle) else None
    reduction = inquiry.node(total if view is None else view.inputs[0])
    if reduction is None or (axes := reduced_axes(reduction, "sum")) is None:
        return None
    (terms,) = reduction.inputs
    if (yield lengths_in, divisor) != {(terms, axis) for axis in axes if not terms.broadcastable[axis]}:
        return None
    gaps = yield gap, terms, level, thorough
    if gaps is None or not is_probability(inquiry, terms, level):
        return None
    return (reduction.op(gaps) if view is None else view.op(reduction.op(gaps))) / divisor


def _gap_of_expectation(inquiry: Inquiry, terms: Variable, axes: tuple[int, ...]) -> Variable | None:
    """1 - sum(w * softmax) is sum((1 - w) * softmax), as when w is one-hot."""
    for weights, shares in itertools.permutations(inquiry.operands(terms)) if inquiry.op(terms) == mul else ():
        if inquiry.op(shares) == Softmax(axes) and covers(shares, terms):
            return reduce("sum", (1 - cast(weights, terms.dtype)) * shares, axes)
    return None


def _gap_of_mixture(inquiry: Inquiry, left: Variable, right: Variable) -> Asking[Variable | None]:
    """The same for a matrix product, if the factor that is not a softmax has a gap."""
    if _sums_to_one(inquiry, left, left.ndim - 1) and (gaps := (yield gap, right, 1.0, False)) is not None:
        return matmul(left, gaps)
    if _sums_to_one(inquiry, right, right.ndim - 2) and (gaps := (yield gap, left, 1.0, False)) is not None:
        return matmul(gaps, right)
    return None


def _sums_to_one(inquiry: Inquiry, shares: Variable, axis: int) -> bool:
    while isinstance(op := inquiry.op(shares), DimShuffle):
        if not isinstance(source := op.order[axis], int):
            return False
        shares, axis = inquiry.operands(shares)[0], source
    return op == Softmax((axis,))


def _gap_of_softmax(shares: Variable, axes: tuple[int, ...]) -> Variable:
    # At most one share is near 1, and its gap is the sum of the others.
    leads = shares > 0.75
    others = reduce("sum", switch(leads, like(0, shares), shares), axes, keepdims=True)
    return switch(leads, others, 1 - settled(shares))


def _has_accurate_log(inquiry: Inquiry, variable: Variable) -> Asking[bool]:
    """Whether the variable is a probability whose logarithm the rules will make finite, and accurate near 0."""
    line = yield affine, variable
    return not line.offset and inquiry.op(line.core) in _SATURATING and is_probability(inquiry, variable)


def _from_logarithm(probability: Variable, logarithm: Variable) -> Variable:
    """1 - probability. Where that is nearly 1, its slope depends on every digit of the logarithm."""
    return 0 - corrected_slope(expm1(logarithm), log_residue(held(probability), logarithm))


def _gap_of_prod(inquiry: Inquiry, node: Apply, total: Reduce | Cumulative) -> Asking[Variable | None]:
    (factors,) = node.inputs
    if (yield from _has_accurate_log(inquiry, factors)):
        return _from_logarithm(node.out, total(log(factors)))
    gaps = None if inquiry.op(factors) == pow_ else (yield gap, factors, 1.0, True)
    if gaps is None:
        return None
    close = abs(gaps) < 0.5
    logs = total(log1p(settled(-only_where(close, gaps))))
    return switch(total(cast(~close, factors.dtype)) < 1, settled(0 - expm1(logs)), 1 - settled(node.out))


def _gap_of_power(inquiry: Inquiry, node: Apply) -> Asking[Variable | None]:
    variable = node.out
    fixed = yield as_power, variable
    base: Variable
    if node.op == exp2:
        base, exponent = like(2, variable), cast(node.inputs[0], variable.dtype)
    elif fixed is None:
        base, exponent = (cast(operand, variable.dtype) for operand in node.inputs)
    else:
        base, exponent = fixed[0], like(fixed[1], variable)
    if (yield from _has_accurate_log(inquiry, base)):
        return _from_logarithm(variable, times_log(exponent, log(base)))
    value = yield number, base
    if value is not None:
        # A base below 1 is a rate of decay, as in Adam's 1 - beta**t, whose exponent is a count.
        if not 1 < value < math.inf:
            return None
        return _where_close(variable, 0 - expm1(scaled(exponent, math.log(value))))
    inner = yield gap, base, 1.0, True
    if inner is None and fixed is not None:
        return None
    # Not for a base at or below 0, whose power may well exist.
    usable = base > 0 if inner is None else abs(inner) < 0.5
    logs = log(switch(usable, base, like(1, base))) if inner is None else log1p(settled(-only_where(usable, inner)))
    power = exponent * logs
    return switch(usable & (abs(power) < 0.5), settled(0 - expm1(power)), 1 - settled(variable))


def log_from_gap(below_one: Variable, elsewhere: Variable) -> Variable:
    """The logarithm of a number, from its gap to 1 where that is small."""
    is_near = abs(below_one) < 0.5
    return switch(is_near, log1p(settled(-only_where(is_near, below_one))), elsewhere)


def times_log(exponent: Variable, logarithm: Variable) -> Variable:
    """The logarithm of a power, given that of its base. Anything to the power 0 is 1, and so is 1 to any power."""
    value = scalar_value(exponent)
    if value and math.isfinite(value):
        return exponent * logarithm
    left, right = (
        only_where(~(eq(other, 0) & (isinf(x) | isnan(x))), x)
        for x, other in ((exponent, logarithm), (logarithm, exponent))
    )
    return left * right


def _gap_of_product(inquiry: Inquiry, node: Apply) -> Asking[Variable | None]:
    left, right = node.inputs
    gaps = []
    for factor in node.inputs:
        gaps.append(like(0, node.out) if (yield number, factor) == 1 else (yield gap, factor, 1.0, True))
    if None in gaps:
        return None
    if node.op == true_div:
        return _where_close(node.out, (gaps[0] - gaps[1]) / right)
    found = gaps[0] + left * gaps[1]
    is_sound = is_probability(inquiry, left) and is_probability(inquiry, right)
    return _where_small(node.out, found) if is_sound else _where_close(node.out, found)
