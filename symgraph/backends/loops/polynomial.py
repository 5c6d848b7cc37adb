"""Integer polynomials. They describe both lengths that are known only at run time and positions in buffers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeAlias


class Atom:
    """An unknown integer. Atoms compare by identity."""

    @property
    def expr(self) -> Polynomial:
        return Polynomial({(self,): 1})


Monomial = tuple[Atom, ...]


class Polynomial:
    """A sum of products of atoms. Arithmetic gives a plain int whenever no atom is left."""

    __slots__ = ("terms", "_hash")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._hash: int | None = None

    def __add__(self, other: Expr) -> Expr:
        if other == 0:
            return self
        return _collect([*self.terms.items(), *terms_of(other).items()])

    def __mul__(self, other: Expr) -> Expr:
        if other == 1:
            return self
        return _collect(
            (tuple(sorted(left + right, key=id)), a * b)
            for left, a in self.terms.items()
            for right, b in terms_of(other).items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: Expr) -> Expr:
        return self + -other

    def __rsub__(self, other: Expr) -> Expr:
        return -self + other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash


Expr: TypeAlias = int | Polynomial


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Expr:
    sums: dict[Monomial, int] = {}
    for monomial, factor in terms:
        sums[monomial] = sums.get(monomial, 0) + factor
    sums = {monomial: factor for monomial, factor in sums.items() if factor}
    return Polynomial(sums) if any(sums) else sums.get((), 0)


def terms_of(expr: Expr) -> dict[Monomial, int]:
    return expr.terms if isinstance(expr, Polynomial) else {(): expr}


def atoms_of(expr: Expr) -> list[Atom]:
    if not isinstance(expr, Polynomial):
        return []
    return list(dict.fromkeys(atom for monomial in expr.terms for atom in monomial))


def _without(monomial: Monomial, atom: Atom) -> Monomial:
    position = monomial.index(atom)
    return monomial[:position] + monomial[position + 1 :]


def coefficient(expr: Expr, atom: Atom) -> Expr:
    """What `atom` is multiplied by, in an expression that is linear in it."""
    return _collect((_without(term, atom), factor) for term, factor in terms_of(expr).items() if atom in term)


def substitute(expr: Expr, values: Mapping[Atom, Expr]) -> Expr:
    if not isinstance(expr, Polynomial):
        return expr
    total: Expr = 0
    for monomial, factor in expr.terms.items():
        term: Expr = factor
        for atom in monomial:
            term = term * (values[atom] if atom in values else atom.expr)
        total = total + term
    return total


def exact_quotient(dividend: Expr, divisor: Expr) -> Expr | None:
    """The quotient, if `divisor` is a single term that divides every term of `dividend`."""
    if dividend == divisor:
        return 1
    if len(terms_of(divisor)) != 1:
        return None
    ((atoms, scale),) = terms_of(divisor).items()
    terms = []
    for monomial, factor in terms_of(dividend).items():
        for atom in atoms:
            if atom not in monomial:
                return None
            monomial = _without(monomial, atom)
        if factor % scale:
            return None
        terms.append((monomial, factor // scale))
    return _collect(terms)


def ceiling(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def product(factors: Iterable[Expr]) -> Expr:
    result: Expr = 1
    for factor in factors:
        result = result * factor
    return result
