"""Lengths that are arguments of the compiled code, and the assumptions about them that it was compiled under.

A question about lengths is answered from the call that caused the compile, and the answer is kept as a condition that
later calls must meet to use the same code. That gives the best code, but each question can double the versions needed.

*General* sizes avoid questions. A maximum or a selection becomes a further size, which is computed before each launch.
An extent may be 0. The conditions that remain are those without which the call is an error, and those of the
scheduler's that held for a sample of random sizes, and so probably always do.
"""

from __future__ import annotations

import contextlib
import operator
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from symgraph.backends.loops.polynomial import Atom, Expr, Polynomial, atoms_of, exact_quotient, terms_of
from symgraph.graph import Apply

Binding = dict[Atom, int]
_Test = Callable[[Any, int], bool]
_LARGEST_SAMPLE = 40
_SIZE_ERRORS = (ArithmeticError, IndexError, ValueError)


@dataclass(eq=False)
class Size(Atom):
    """An integer that is fixed for one call: given by the caller, or computed from others before the launch."""

    is_natural: bool = False  # known never to be negative


def _positive_part(n: int) -> int:
    return max(n, 0)


def _if_negative(n: int, then: int, otherwise: int) -> int:
    return then if n < 0 else otherwise


def _is_not_one(n: int) -> int:
    return int(n != 1)


def is_natural(expr: Expr) -> bool:
    """Whether the form of `expr` shows that it is never negative."""
    return all(
        factor >= 0 and all(isinstance(atom, Size) and atom.is_natural for atom in monomial)
        for monomial, factor in terms_of(expr).items()
    )


class Sizes:
    """The run-time sizes of one program."""

    def __init__(self, general: bool = False, samples: int = 0) -> None:
        self.general = general
        self.current_node: Apply | None = None  # the node on whose behalf questions are being asked
        self._given: list[Size] = []
        self._derived: dict[tuple[Callable[..., int], tuple[Expr, ...]], Size] = {}
        self._conditions: dict[tuple[_Test, Expr], tuple[bool, Apply | None]] = {}
        self._present: Binding = {}
        self._hints: Binding = {}
        self._samples: list[Binding] = [{} for _ in range(samples)]  # random calls that meet the conditions so far
        self._random = random.Random(0)

    def given(self, value: int, typical: int | None = None, is_length: bool = False) -> Expr:
        """A size that the caller passes. It has `value` in the present call."""
        size = Size(is_length)
        self._given.append(size)
        self._present[size], self._hints[size] = value, value if typical is None else typical
        for sample in self._samples:
            sample[size] = self._random.randint(0 if is_length else -_LARGEST_SAMPLE // 4, _LARGEST_SAMPLE)
        return size.expr

    def derived(self, function: Callable[..., int], *operands: Expr, natural: bool = False) -> Expr:
        """`function(*operands)`, computed now if the operands are known, and otherwise once per set of sizes."""
        if not any(isinstance(operand, Polynomial) for operand in operands):
            return function(*operands)
        if (function, operands) not in self._derived:
            size = Size(natural)
            self._hints[size] = self._present[size] = function(*map(self.present, operands))
            if self.general:
                with contextlib.suppress(*_SIZE_ERRORS):  # typical values need not make a valid call
                    self._hints[size] = function(*(value_of(operand, self._hints) for operand in operands))
            for sample in self._samples:
                with contextlib.suppress(*_SIZE_ERRORS):
                    sample[size] = function(*(value_of(operand, sample) for operand in operands))
            self._samples = [sample for sample in self._samples if size in sample]
            self._derived[function, operands] = size
        return self._derived[function, operands].expr

    def present(self, expr: Expr) -> int:
        """The value in the call that caused the compile."""
        return value_of(expr, self._present)

    def hint(self, expr: Expr) -> int:
        """A typical value: fit for choosing between correct alternatives. It is 0 only if the value always is."""
        return value_of(expr, self._hints) or 1 if isinstance(expr, Polynomial) else expr

    def decide(self, test: _Test, expr: Expr) -> bool:
        """`test(expr, 0)`. The program will run only where the answer is the same."""
        if not isinstance(expr, Polynomial):
            return test(expr, 0)
        if (test, expr) not in self._conditions:
            outcome = test(self.present(expr), 0)
            self._conditions[test, expr] = outcome, self.current_node
            self._samples = [sample for sample in self._samples if test(value_of(expr, sample), 0) == outcome]
        return self._conditions[test, expr][0]

    def is_empty(self, extent: Expr) -> bool:
        """Whether the extent is always 0. Otherwise it never is, unless the sizes are general."""
        return extent == 0 if self.general else self.decide(operator.eq, extent)

    def is_forward(self, stride: Expr) -> bool:
        """True if the stride is never negative, and False if it is never positive."""
        if is_natural(stride) or is_natural(-stride):
            return is_natural(stride)
        is_forward = (self.present(stride) or self.hint(stride)) > 0
        self.decide(operator.ge if is_forward else operator.le, stride)
        return is_forward

    def assume_at_least(self, expr: Expr, bound: Expr, is_remote: bool = False) -> bool:
        """Whether the program may rely on `expr >= bound`. False promises nothing.

        General sizes ask for proof, unless the limit `is_remote`: so far off that reaching it is worth a compile.
        """
        margin = expr - bound
        if not isinstance(margin, Polynomial):
            return margin >= 0
        if self.general and not is_remote:
            return is_natural(margin)
        if any(atom not in self._present for atom in atoms_of(margin)) or self.present(margin) < 0:
            return False
        return self.decide(operator.ge, margin)

    def assume_unless_empty(self, expr: Expr, bound: Expr, elements: Expr) -> bool:
        """Whether the program may rely on `expr >= bound` in calls where `elements` is not 0."""
        margin = expr - bound
        if self.assume_at_least(margin, 0):
            return True
        if not self._samples or any(atom not in self._present for atom in atoms_of(margin)):
            return False
        calls = [call for call in (self._present, self._hints, *self._samples) if value_of(elements, call)]
        if not calls or any(value_of(margin, call) < 0 for call in calls):
            return False
        return self.decide(operator.ge, self.derived(_if_negative, -elements, margin, 0))

    def positive_part(self, expr: Expr) -> Expr:
        """`max(expr, 0)`"""
        if is_natural(expr) or is_natural(-expr):
            return expr if is_natural(expr) else 0
        if not self.general:
            return expr if self.decide(operator.ge, expr) else 0
        return self.derived(_positive_part, expr, natural=True)

    def if_negative(self, expr: Expr, then: Callable[[], Expr], otherwise: Callable[[], Expr]) -> Expr:
        if is_natural(expr) or is_natural(-expr - 1):
            return otherwise() if is_natural(expr) else then()
        if not self.general:
            return then() if self.decide(operator.lt, expr) else otherwise()
        choices = then(), otherwise()
        return self.derived(_if_negative, expr, *choices, natural=all(map(is_natural, choices)))

    def broadcast_step(self, own: Expr, wanted: Expr) -> Expr | None:
        """How far to move along an axis of length `own` for each of `wanted` positions: 1, or 0 to repeat it.

        None if it is neither that long nor of length 1.
        """
        if own == wanted or own == 1:
            return int(own == wanted)
        may_repeat = self.hint(own) == 1 or self.present(own) != self.present(wanted)
        if self.general and may_repeat and isinstance(own, Polynomial):
            fits = self.decide(operator.eq, (own - wanted) * (own - 1))
            return self.derived(_is_not_one, own, natural=True) if fits else None
        return 1 if self.decide(operator.eq, own - wanted) else 0 if self.decide(operator.eq, own - 1) else None

    def equalities(self) -> Iterator[tuple[int, int] | tuple[int, None]]:
        """The given sizes, by number, that the conditions tie to another, or with None to their present value."""
        numbers: dict[Atom, int] = {size: number for number, size in enumerate(self._given)}
        for (test, expr), (outcome, _) in self._conditions.items():
            if test is (operator.eq if outcome else operator.ne):
                atoms, terms = atoms_of(expr), terms_of(expr)
                if all(atom in numbers for atom in atoms) and all(len(monomial) <= 1 for monomial in terms):
                    if len(atoms) == 1:
                        yield numbers[atoms[0]], None
                    elif len(atoms) == len(terms) == 2 and sum(terms.values()) == 0:
                        yield numbers[atoms[0]], numbers[atoms[1]]

    def bind(self, given: Sequence[int]) -> Binding | None:
        """The value of every size, or None if these break a condition."""
        binding = self._evaluated(given)
        return None if binding is None or any(True for _ in self._broken(binding)) else binding

    def rejecting_node(self, given: Sequence[int]) -> Apply | None:
        """A node that asked for a condition which these sizes break."""
        binding = self._evaluated(given)
        return None if binding is None else next(filter(None, self._broken(binding)), None)

    def _evaluated(self, given: Sequence[int]) -> Binding | None:
        binding: Binding = dict(zip(self._given, given, strict=True))
        try:
            for (function, operands), size in self._derived.items():
                binding[size] = function(*(value_of(operand, binding) for operand in operands))
        except _SIZE_ERRORS:
            return None
        return binding

    def _broken(self, binding: Binding) -> Iterator[Apply | None]:
        for (test, expr), (outcome, current_node) in self._conditions.items():
            if test(value_of(expr, binding), 0) != outcome:
                yield current_node

    def traced(self, expr: Expr) -> Any:
        return Traced(self, expr) if isinstance(expr, Polynomial) else expr


def value_of(expr: Expr, binding: Binding) -> int:
    if not isinstance(expr, Polynomial):
        return expr
    total = 0
    for monomial, factor in expr.terms.items():
        for atom in monomial:
            factor *= binding[atom]
        total += factor
    return total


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
        if quotient is None:
            quotient = self.sizes.derived(operator.floordiv, *operands, natural=all(map(is_natural, operands)))
        return self.sizes.traced(quotient)

    def stretches_to(self, wanted: Any) -> bool:
        return self.sizes.broadcast_step(self.expr, untraced(wanted)) is not None

    def positive_part(self) -> Any:
        return self.sizes.traced(self.sizes.positive_part(self.expr))

    def if_negative(self, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        chosen = self.sizes.if_negative(self.expr, lambda: untraced(then()), lambda: untraced(otherwise()))
        return self.sizes.traced(chosen)

    def __floordiv__(self, other: Any) -> Any:
        return self._divide(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self._divide(other, self)

    def __neg__(self) -> Any:
        return self * -1

    def __bool__(self) -> bool:
        return self != 0

    def __repr__(self) -> str:
        return str(self.sizes.present(self.expr))
