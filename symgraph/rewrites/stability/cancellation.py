"""Rules for differences that lose their digits."""

from __future__ import annotations

import numpy as np

from symgraph.graph import Apply, Variable, is_float
from symgraph.ops.constants import constant
from symgraph.ops.reduction import Reduce, reduce, restore_axes
from symgraph.ops.scalar.arithmetic import add, mul, sqr, sub
from symgraph.ops.scalar.casts import cast
from symgraph.ops.scalar.logic import maximum, only_where
from symgraph.ops.scalar.transcendental import softplus
from symgraph.ops.views import DimShuffle, length_of
from symgraph.rewrites.stability.gaps import without_cancellation
from symgraph.rewrites.stability.inquiry import Inquiry, stability_rule
from symgraph.rewrites.stability.spelling import affine, monomial, reduced_axes, scaled, shifted


@stability_rule(add, sub, tag="cancellation", witness="1 - cos(x)", at={"x": 1e-9})
def complement(node: Apply, inquiry: Inquiry) -> Variable | None:
    """A constant minus something that approaches it is respelled without the subtraction: `exp(x) - 1`,
    `1 - sigmoid(x)`, `1 - tanh(x) ** 2`, `1 + erf(x)`, `1 - cos(x)`, `(1 + r) ** n - 1`, and 1 minus a product or a
    mean of probabilities."""
    return inquiry.ask(without_cancellation, node.out, False)


@stability_rule(add, sub, tag="cancellation", witness="softplus(x) - x", at={"x": 30})
def difference_of_softplus(node: Apply, inquiry: Inquiry) -> Variable | None:
    """`softplus(x) - x` is `softplus(-x)`. `softplus(x) - softplus(-x)`, the logit of a sigmoid, is x."""
    left, right = (inquiry.ask(affine, term) for term in node.inputs)
    if left.offset or right.offset:
        return None
    right = right._replace(scale=-right.scale) if node.op == sub else right
    for own, other in ((left, right), (right, left)):
        if (x := inquiry.argument(own.core, softplus)) is None:
            continue
        line, x = inquiry.ask(affine, x), cast(x, node.out.dtype)
        if line == (-other.scale / own.scale, other.core, 0):
            return scaled(softplus(-x), own.scale)
        mirrored = inquiry.argument(other.core, softplus)
        if mirrored is not None and other.scale == -own.scale:
            if inquiry.ask(affine, mirrored) == (-line.scale, line.core, -line.offset):
                return scaled(x, own.scale)
    return None


class _Sums:
    """A product of sums and of scalars that count things."""

    def __init__(self) -> None:
        self.coefficient = 1.0
        self.counts: list[tuple[Variable, int]] = []
        self.sums: list[tuple[Apply, DimShuffle | None]] = []

    def factor(self) -> Variable:
        result: Variable = constant(self.coefficient, dtype="float64")
        for scalar, power in self.counts:
            for _ in range(abs(power)):
                result = result * cast(scalar, "float64") if power > 0 else result / cast(scalar, "float64")
        return result


def _as_sums(inquiry: Inquiry, variable: Variable) -> _Sums | None:
    found = _Sums()
    pending: list[tuple[Variable, int, DimShuffle | None]] = [(variable, 1, None)]
    while pending:
        part, outer_power, view = pending.pop()
        coefficient, powers = inquiry.ask(monomial, part)
        found.coefficient *= coefficient**outer_power
        for factor, inner_power in powers.items():
            node, power = inquiry.node(factor), inner_power * outer_power
            if node is not None and isinstance(node.op, Reduce) and node.op.kind == "sum" and 0 < power <= 2:
                found.sums += [(node, view)] * power
            elif factor.ndim == 0 and not isinstance(inquiry.op(factor), Reduce):
                found.counts.append((factor, power))
            elif node is not None and isinstance(node.op, DimShuffle) and view is None:
                pending.append((node.inputs[0], power, node.op))
            else:
                return None
    return found


def _as_covariance(inquiry: Inquiry, products: _Sums, means: _Sums) -> Variable | None:
    """a * sum(x * y) + b * sum(x) * sum(y), in terms of the centred x and y."""
    if len(products.sums) != 1 or len(means.sums) != 2 or products.coefficient * means.coefficient > 0:
        return None
    joint, view = products.sums[0]
    if any((node.op, other_view) != (joint.op, view) for node, other_view in means.sums):
        return None
    x, y = (node.inputs[0] for node, _ in means.sums)
    written, wanted = inquiry.ask(monomial, joint.inputs[0]), inquiry.ask(monomial, x * y)
    if written.powers != wanted.powers or not x.broadcastable == y.broadcastable == joint.inputs[0].broadcastable:
        return None
    axes, dtype = reduced_axes(joint, "sum") or (), joint.out.dtype
    n = cast(maximum(mul(*(length_of(x, axis) for axis in axes)), 1), "float64")
    sum_x, sum_y = (cast(node.out, dtype) for node, _ in means.sums)
    centred_x, centred_y = (v - restore_axes(s / cast(n, dtype), axes) for v, s in ((x, sum_x), (y, sum_y)))
    spread = reduce("sum", sqr(centred_x) if x is y else centred_x * centred_y, axes)
    a, b = scaled(products.factor(), written.coefficient / wanted.coefficient), means.factor()
    # In a variance, a / n + b is 0 but for the rounding of the constants. In anything else it has to stay.
    rest = a / n + b
    rest = only_where(~(abs(rest) <= 4 * float(np.finfo(dtype).eps) * abs(b)), rest)
    result = cast(a, dtype) * spread + cast(rest, dtype) * sum_x * sum_y
    return result if view is None else view(result)


@stability_rule(
    add, sub, tag="cancellation", witness="mean(x ** 2) - mean(x) ** 2", at={"x": [10000.25, 10000.5, 9999.75, 10001.5]}
)
def one_pass_variance(node: Apply, inquiry: Inquiry) -> Variable | None:
    """A variance or covariance written as `mean(x * y) - mean(x) * mean(y)`, with sums or means and any divisor, is
    taken about the mean."""
    terms, offset = [], 0.0
    for term, sign in zip(node.inputs, (1, 1 if node.op == add else -1), strict=True):
        line = inquiry.ask(affine, term)
        sums = _as_sums(inquiry, line.core) if is_float(term.dtype) else None
        if sums is None or not sums.sums:
            return None
        sums.coefficient *= sign * line.scale
        offset += sign * line.offset
        terms.append(sums)
    for products, means in (terms, terms[::-1]):
        if (result := _as_covariance(inquiry, products, means)) is not None:
            return shifted(result, offset)
    return None
