"""Rules for logarithms, and for functions that undo one another."""

from __future__ import annotations

import math
from collections.abc import Callable

from symgraph.graph import Apply, Op, Variable, inheriting
from symgraph.ops.scalar.arithmetic import add, sub, true_div
from symgraph.ops.scalar.casts import cast
from symgraph.ops.scalar.logic import switch
from symgraph.ops.scalar.stable import barrier, log1mexp, non_negative, sloped_tanh
from symgraph.ops.scalar.transcendental import (
    arccosh,
    arcsinh,
    arctanh,
    cosh,
    exp,
    expm1,
    log,
    log1p,
    log2,
    log10,
    sinh,
    softplus,
    tanh,
)
from symgraph.rewrites.stability.complements import complement_of, log_from_complement
from symgraph.rewrites.stability.factoring import factored
from symgraph.rewrites.stability.normal_forms import affine, as_power, monomial, reduced_axes, scaled, shifted, unmoved
from symgraph.rewrites.stability.norms import widened
from symgraph.rewrites.stability.queries import Analysis, stability_rule
from symgraph.rewrites.stability.range_classes import range_class

_BASES: dict[Op, float] = {log: math.e, log2: 2.0, log10: 10.0}


def _in_base(node: Apply, natural: Variable) -> Variable:
    return scaled(natural, 1 / math.log(_BASES[node.op]))


def _accurate_near_one(analysis: Analysis, x: Variable, elsewhere: Variable) -> Variable:
    below_one = analysis.query(complement_of, x, 1.0, True)
    return elsewhere if below_one is None else log_from_complement(below_one, elsewhere)


@stability_rule(*_BASES, tag="logarithm", witness="log(1 - exp(x))", at={"x": -30})
def log_one_minus_exp(node: Apply, analysis: Analysis) -> Variable | None:
    """`log(1 - exp(x))` and `log(exp(x) - 1)` go through `log1mexp`, which is accurate at both ends."""
    scale, core, offset = analysis.query(affine, node.inputs[0])
    x = analysis.argument(core, expm1)
    if x is None or offset or analysis.query(range_class, core).underflows:
        return None
    x = cast(x, node.out.dtype)
    return _in_base(node, shifted(log1mexp(x) if scale < 0 else x + log1mexp(-x), math.log(abs(scale))))


@stability_rule(*_BASES, tag="logarithm", witness="log(sum(w * exp(x)))", at={"w": [3, -1], "x": [800, 799]})
def log_of_exponentials(node: Apply, analysis: Analysis) -> Variable | None:
    """The logarithm of anything built from exponential functions is taken without forming them: log-softmax,
    log-sigmoid, softplus, logsumexp, log-cosh, log-erfc, log-gamma, log-determinant, the logs of Bessel functions,
    and their products, powers, sums and differences."""
    (x,) = node.inputs
    found = analysis.query(range_class, x)
    if not found:
        return None
    number = analysis.query(factored, x)
    result = number.logarithm(may_cancel=found.underflows and found.overflows)
    # A quotient is most often a mean, whose distance from 1 would cost a second pass.
    if (number.log is None or number.coefficient != 1) and analysis.op(x) != true_div:
        result = _accurate_near_one(analysis, x, result)
    return _in_base(node, result)


@stability_rule(log1p, tag="logarithm", witness="log1p(exp(x))", at={"x": 800})
def log1p_of_exponentials(node: Apply, analysis: Analysis) -> Variable | None:
    """`log1p(u)` is treated as `log(1 + u)` if u can overflow, or can round to -1."""
    (x,) = node.inputs
    if not x.dtype.is_float:
        return None
    found = analysis.query(range_class, x)
    if (found.overflows and not found.only_scaled) or analysis.query(complement_of, x, -1.0, False) is not None:
        return log(1 + x)
    return log(1 + x) if found.underflows and analysis.query(range_class, 1 + x) else None


def _compensated(analysis: Analysis) -> set[Variable]:
    """Each x for which the graph, as it was before this pass, computes (1 + x) - 1."""
    if analysis.compensated is None:
        sums = (analysis.query(affine, node.out) for node in analysis.context.graph.nodes if node.op in (add, sub))
        undone = (analysis.query(affine, line.core) for line in sums if line.offset == -line.scale)
        analysis.compensated = {line.core for line in undone if line.offset == 1}
    return analysis.compensated


def _is_compensated(analysis: Analysis, x: Variable) -> bool:
    rewritten = (analysis.context.final.get(written, written) for written in _compensated(analysis))
    return any(analysis.query(affine, now).core is x for now in rewritten)


@stability_rule(*_BASES, tag="cancellation", witness="log(1 + x)", at={"x": 1e-20})
def log_near_one(node: Apply, analysis: Analysis) -> Variable | None:
    """`log(1 + x)` is `log1p(x)`. The log of anything else whose distance from 1 is known, such as `cos(x)` or
    `(1 + x) / (1 - x)`, uses `log1p` near 1. A program that corrects for the rounding itself, and so computes
    `(1 + x) - 1`, is left alone."""
    (x,) = node.inputs
    below_one = analysis.query(complement_of, x, 1.0, True)
    if below_one is None:
        return None
    line = analysis.query(affine, analysis.query(unmoved, x))
    if line.offset == 1:
        return None if _is_compensated(analysis, line.core) else _in_base(node, log1p(-below_one))
    return _in_base(node, _accurate_near_one(analysis, x, log(barrier(x))))


@stability_rule(*_BASES, tag="logarithm", witness="log(x ** 2)", at={"x": -1e-30})
def log_of_power(node: Apply, analysis: Analysis) -> Variable | None:
    """`log(x ** p)` is `p * log(x)` for a constant p, with `abs(x)` if p is even. A float32 sum of powers is taken
    in float64, unless it has an epsilon."""
    (x,) = node.inputs
    power = analysis.query(as_power, x)
    if power is None:
        wide = analysis.query(widened, x) if x.dtype.wider and _is_pure_sum(analysis, x) else None
        return None if wide is None else node.op(barrier(wide))
    base, exponent = cast(power[0], node.out.dtype), power[1]
    return scaled(node.op(abs(base) if exponent % 2 == 0 else base), exponent)


def _is_pure_sum(analysis: Analysis, x: Variable) -> bool:
    """Whether `x` is a multiple of a sum along axes, as a mean is."""
    factors = [analysis.node(analysis.query(unmoved, factor)) for factor in analysis.query(monomial, x).powers]
    return any(factor is not None and reduced_axes(factor, "sum") is not None for factor in factors)


def _above(x: Variable, lowest: float) -> Variable:
    """x, or NaN below `lowest`."""
    if lowest == -math.inf:
        return x
    return switch(x < lowest, non_negative(x - lowest), x) if lowest else non_negative(x)


# (f, g) -> f(g(x)), for an x in the domain of g
_COMPOSITIONS: dict[tuple[object, object], Callable[[Variable], Variable]] = {
    (exp, log): lambda x: x,
    (exp, log1p): lambda x: 1 + x,
    (exp, softplus): lambda x: 1 + exp(x),
    (expm1, log): lambda x: x - 1,
    (expm1, log1p): lambda x: x,
    (expm1, softplus): exp,
    (softplus, log): log1p,
    (sinh, arcsinh): lambda x: x,
    (cosh, arccosh): lambda x: x,
    (arcsinh, sinh): lambda x: x,
    (arccosh, cosh): abs,
    (arctanh, tanh): lambda x: x,
    (arctanh, sloped_tanh): lambda x: x,
}


@stability_rule(*dict.fromkeys(f for f, _ in _COMPOSITIONS), tag="inverse", witness="arctanh(tanh(x))", at={"x": 20})
def inverse_functions(node: Apply, analysis: Analysis) -> Variable | None:
    """A function of its inverse, such as `exp(log(x))` or `arctanh(tanh(x))`, is taken in closed form. An argument
    outside the inner function's domain still gives NaN."""
    inner = analysis.node(node.inputs[0])
    if inner is None or (scalar := inner.primitive.scalar) is None or (node.op, inner.op) not in _COMPOSITIONS:
        return None
    x = cast(inner.inputs[0], inner.out.dtype)
    with inheriting(inner.origin):
        checked = _above(x, scalar.arguments[0].domain[0])
    return _COMPOSITIONS[node.op, inner.op](checked)
