"""Python's arithmetic and comparison operators on variables."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from symgraph.graph import Variable, describe, extends_variable
from symgraph.ops.constants import as_variable
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.scalar import arithmetic, logic


def _binary(op: Elemwise, reflected: bool = False) -> Callable[[Variable, Any], Any]:
    def _operator(self: Variable, other: Any) -> Any:
        try:
            operand = as_variable(other)
        except TypeError:
            return NotImplemented
        return op(operand, self) if reflected else op(self, operand)

    return _operator


def _both_ways(op: Elemwise) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _binary(op), _binary(op, reflected=True)


_ORDERINGS = (logic.lt, logic.le, logic.gt, logic.ge)


@extends_variable
class _Operators:
    __add__, __radd__ = _both_ways(arithmetic.add)
    __sub__, __rsub__ = _both_ways(arithmetic.sub)
    __mul__, __rmul__ = _both_ways(arithmetic.mul)
    __truediv__, __rtruediv__ = _both_ways(arithmetic.true_div)
    __floordiv__, __rfloordiv__ = _both_ways(arithmetic.int_div)
    __mod__, __rmod__ = _both_ways(arithmetic.mod)
    __pow__, __rpow__ = _both_ways(arithmetic.pow_)
    __and__, __rand__ = _both_ways(logic.and_)
    __or__, __ror__ = _both_ways(logic.or_)
    __xor__, __rxor__ = _both_ways(logic.xor)
    __lt__, __le__, __gt__, __ge__ = map(_binary, _ORDERINGS)

    def __divmod__(self: Any, other: Any) -> tuple[Variable, Variable]:
        return self // other, self % other

    def __neg__(self: Any) -> Variable:
        return arithmetic.neg(self)

    def __pos__(self: Any) -> Variable:
        return self

    def __abs__(self: Any) -> Variable:
        return arithmetic.abs_(self)

    def __invert__(self: Any) -> Variable:
        return logic.invert(self)

    def __bool__(self: Any) -> bool:
        if self.owner is not None and self.owner.op in _ORDERINGS:
            raise TypeError(
                f"{describe(self)} is symbolic, so Python cannot tell whether it is true. "
                "Use T.switch or ifelse in place of `if`, and T.maximum or T.minimum in place of max and min."
            )
        return True
