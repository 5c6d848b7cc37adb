"""Words for a risk: what can go wrong, and what usually helps."""

from __future__ import annotations

import math

from symgraph.analysis.risks import Risk
from symgraph.analysis.shapes import Axis, Lengths
from symgraph.graph import Variable, describe, inheriting
from symgraph.ops.elemwise import Argument
from symgraph.ops.scalar.arithmetic import mul, pow_, true_div
from symgraph.ops.scalar.casts import CASTS
from symgraph.ops.scalar.stable import times_exp

_EPSILON = "or set epsilon=auto"


def explain(risk: Risk) -> str:
    node, hazard, ranges = risk
    operand = node.inputs[hazard.operand]
    scalar, argument = node.primitive.scalar, risk.argument
    name = (scalar and scalar.noun) or str(node.op).split("{")[0]
    role = f"the {argument.name}" if argument.name and hazard.kind != "overflow" else "its argument"
    lies = f"{role}{f' {operand.name!r}' if operand.name else ''} lies in {ranges.of(operand)}"
    if hazard.kind == "undefined":
        return f"The {name} has no value if {node.primitive.undefined_when}. Make sure that this cannot happen."
    if (source := emptied_by(risk)) is not None:
        return (
            f"This divides by a number of elements, which is 0 if {describe(source)} is empty. Skip empty batches, "
            "or divide the sum by T.maximum(size, 1). An input that is given a range is taken not to be empty."
        )
    if hazard.kind == "masked":
        return (
            f"The {name} is NaN for a row that is all -inf, and {lies}. "
            "Keep one entry in every row, or mask with a large finite number."
        )
    if node.op == times_exp and hazard.kind == "overflow":
        return (
            f"The true value of these exponentials can overflow {node.out.dtype}: their exponent lies in "
            f"{ranges.of(node.inputs[1])}. Bound it, work with logarithms, or give the inputs' ranges."
        )
    if node.origin.gradient and hazard.kind != "overflow":
        return _gradient_fault(risk, name, argument)
    if hazard.kind == "overflow":
        remedy = (
            "Clip or rescale it before the cast."
            if node.op in CASTS.values()
            else "Bound it, work with logarithms, or give its inputs' ranges."
        )
        where = "In the gradient, the" if node.origin.gradient else "The"
        return f"{where} {name} can overflow {node.out.dtype}: {lies}. {remedy}"
    if hazard.kind == "domain" and scalar is not None:
        if node.op == pow_:
            return f"A fractional power of a negative number is NaN, and {lies}. Clip the base at 0, or use abs."
        return f"The {name} is NaN {_outside(argument)}, and {lies}. Clip it, {_EPSILON} if rounding takes it there."
    if hazard.kind == "indeterminate" and ranges.of(operand).may_be_infinite:
        return f"The {name} can turn an infinity into NaN: {lies}. Replace the infinite elements first, with switch."
    poles = [pole for pole in argument.poles if ranges.of(operand).holds(pole)] or [0.0]
    fault = f"The {name} is infinite at {poles[0]:g}" + " and at the negative integers" * argument.negative_poles
    fault = "A division by 0 is Inf or NaN" if argument.name == "divisor" else fault
    remedy = "Add an epsilon" if poles[0] == 0 else "Clip it by a margin"
    return f"{fault}, and {lies}. {remedy} that does not round away in {node.out.dtype}, {_EPSILON}."


def _gradient_fault(risk: Risk, name: str, argument: Argument) -> str:
    node, hazard, ranges = risk
    operand = node.inputs[hazard.operand]
    fault = "divides by" if argument.name == "divisor" else f"takes the {name} of"
    value = "can be 0" if ranges.of(operand).holds(0) and hazard.kind != "domain" else f"lies in {ranges.of(operand)}"
    return (
        f"The gradient can be Inf or NaN where the value is finite: it {fault} a number that {value}. "
        f"Keep the argument off the point that has no slope, as in sqrt(x + eps), {_EPSILON}."
    )


def _outside(argument: Argument) -> str:
    lo, hi = argument.domain
    return f"below {lo:g}" if math.isinf(hi) else f"above {hi:g}" if math.isinf(lo) else f"outside [{lo:g}, {hi:g}]"


def emptied_by(risk: Risk) -> Variable | None:
    """If the risk is a division by a number of elements, the earliest tensor whose emptiness makes that 0."""
    if risk.node.op != true_div or risk.hazard.operand != 1:
        return None
    size, measured = risk.node.inputs[1], None
    while (node := size.owner) is not None and not (measured := node.primitive.measured_axis(node)):
        is_view = node.op in CASTS.values() or node.primitive.is_relabelling
        if not (is_view or (node.op == mul and not size.dtype.is_float)):
            return None
        size = max(node.inputs, key=lambda factor: risk.ranges.of(factor).holds(0))
    if node is None or measured is None:
        return None
    with inheriting(node.origin):
        source = Lengths().source(measured)
    return source.variable if isinstance(source, Axis) else node.inputs[0]
