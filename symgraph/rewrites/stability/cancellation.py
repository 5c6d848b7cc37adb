"""Rules for differences that lose their digits."""

from __future__ import annotations

from symgraph.graph import Apply, Variable
from symgraph.ops.scalar.arithmetic import add, sub
from symgraph.ops.scalar.casts import cast
from symgraph.ops.scalar.transcendental import softplus
from symgraph.rewrites.stability.gaps import without_cancellation
from symgraph.rewrites.stability.inquiry import Inquiry, stability_rule
from symgraph.rewrites.stability.spelling import affine, scaled


@stability_rule(add, sub, tag="cancellation", witness="1 - cos(x)", at={"x": 1e-9})
def complement(node: Apply, inquiry: Inquiry) -> Variable | None:
    """A constant minus something that approaches it is respelled without the subtraction: `exp(x) - 1`,
    `1 - sigmoid(x)`, `1 - tanh(x) ** 2`, `1 + erf(x)`, `1 - cos(x)`, `(1 + r) ** n - 1`, `p - p * p`, and 1 minus a
    product or a mean of probabilities."""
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
