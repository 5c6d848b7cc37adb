"""Lengths that are arguments of the compiled code, and the assumptions about them that it was compiled under.

Each has a hint: its value in the call that caused the compile. A question about lengths is answered from the hints,
and the answer is kept as a condition that later calls must meet to use the same code.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from symgraph.backends.loops.polynomial import Atom, Expr, Polynomial, atoms_of, exact_quotient, substitute

Binding = dict[Atom, Expr]
_Test = Callable[[Any, int], bool]


@dataclass(eq=False)
class Size(Atom):
    """An integer that is fixed for one call: given by the caller, or computed from others before the launch."""

    function: Callable[..., int] | None = None
    operands: tuple[Expr, ...] = ()


class Sizes:
    """The run-time sizes of one program."""

    def __init__(self) -> None:
        self._given: list[Size] = []
        self._derived: dict[tuple[Callable[..., int], tuple[Expr, ...]], Size] = {}
        self._conditions: dict[tuple[_Test, Expr], bool] = {}
        self._hints: Binding = {}

    def given(self, hint: int) -> Expr:
        size = Size()
        self._given.append(size)
        self._hints[size] = hint
        return size.expr

    def derived(self, function: Callable[..., int], *operands: Expr) -> Expr:
        """`function(*operands)`, computed now if the operands are known, and otherwise once per set of sizes."""
        if not any(isinstance(operand, Polynomial) for operand in operands):
            return function(*operands)
        if (function, operands) not in self._derived:
            size = Size(function, operands)
            self._hints[size] = function(*map(self.hint, operands))
            self._derived[function, operands] = size
        return self._derived[function, operands].expr

    def hint(self, expr: Expr) -> int:
        """A typical value: fit for choosing between correct alternatives."""
        return value_of(expr, self._hints)

    def decide(self, test: _Test, expr: Expr) -> bool:
        """`test(expr, 0)`. The program will run only where the answer is the same."""
        outcome = test(self.hint(expr), 0)
        if isinstance(expr, Polynomial):
            self._conditions[test, expr] = outcome
        return outcome

    def assume_at_least(self, expr: Expr, bound: Expr) -> bool:
        """Whether the program may rely on `expr >= bound`. False promises nothing."""
        margin = expr - bound
        if any(atom not in self._hints for atom in atoms_of(margin)) or self.hint(margin) < 0:
            return False
        return self.decide(operator.ge, margin)

    def bind(self, given: Sequence[int]) -> Binding | None:
        """The value of every size, or None if these break a condition."""
        binding: Binding = dict(zip(self._given, given, strict=True))
        try:
            for (function, operands), size in self._derived.items():
                binding[size] = function(*(value_of(operand, binding) for operand in operands))
        except (ArithmeticError, IndexError, ValueError):
            return None
        holds = all(test(value_of(expr, binding), 0) == outcome for (test, expr), outcome in self._conditions.items())
        return binding if holds else None

    def traced(self, expr: Expr) -> Any:
        return Traced(self, expr) if isinstance(expr, Polynomial) else expr


def value_of(expr: Expr, binding: Binding) -> int:
    value = substitute(expr, binding)
    assert isinstance(value, int), "only sizes have values before the launch"
    return value


def untraced(length: Any) -> Expr:
    if isinstance(length, Traced):
        return length.expr
    return length if isinstance(length, Polynomial) else int(length)


def _arithmetic(function: Callable[[Expr, Expr], Expr]) -> Callable[[Traced, Any], Any]:
    return lambda self, other: self.sizes.traced(function(self.expr, untraced(other)))


def _comparison(test: _Test) -> Callable[[Traced, Any], bool]:
    return lambda self, other: self.sizes.decide(test, self.expr - untraced(other))


class Traced:
    """A run-time size that behaves as an int, so that the ops' shape rules need know nothing of it."""

    def __init__(self, sizes: Sizes, expr: Polynomial) -> None:
        self.sizes, self.expr = sizes, expr

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__ = _arithmetic(operator.sub)
    __rsub__ = _arithmetic(lambda this, other: other - this)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)  # type: ignore[assignment]
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))

    def _divide(self, dividend: Any, divisor: Any) -> Any:
        if divisor == 0:
            raise ZeroDivisionError("Integer division by zero.")
        operands = untraced(dividend), untraced(divisor)
        quotient = exact_quotient(*operands)
        return self.sizes.traced(self.sizes.derived(operator.floordiv, *operands) if quotient is None else quotient)

    def __floordiv__(self, other: Any) -> Any:
        return self._divide(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self._divide(other, self)

    def __neg__(self) -> Any:
        return self * -1

    def __bool__(self) -> bool:
        return self != 0

    def __repr__(self) -> str:
        return str(self.sizes.hint(self.expr))
