"""Questions that several simplifications ask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from symgraph.analysis.shapes import Lengths
from symgraph.graph import Apply, Constant, Op, Variable
from symgraph.rewrites.engine import Context


def made_by(variable: Variable, op: Op | type[Op]) -> Apply[Any] | None:
    """The variable's owner, if it applies `op`, which is an op or a class of them."""
    node = variable.owner
    if node is None:
        return None
    return node if (isinstance(node.op, op) if isinstance(op, type) else node.op == op) else None


def number(variable: Variable) -> Any:
    """The value of a constant of rank 0, otherwise None."""
    return variable.data.item() if isinstance(variable, Constant) and variable.ndim == 0 else None


def lengths(context: Context) -> Lengths:
    if Lengths not in context.memo:
        context.memo[Lengths] = Lengths()
    return context.memo[Lengths]


def reapplied(node: Apply, operands: Sequence[Variable]) -> Variable:
    """An elementwise node on operands of other shapes. It keeps its dtype, which floatX may have decided."""
    new = node.op.make_node(*operands)
    if new.out.dtype != node.out.dtype:
        new = Apply(node.op, new.inputs, [new.out.type.clone(node.out.dtype)()])
    return new.out
