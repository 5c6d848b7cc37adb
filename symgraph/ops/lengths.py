"""Choices between lengths, for the ops' shape rules.

Python's `max` and `if` make a symbolic length commit to one outcome, and the other then needs a compile of its own.
These let it put the choice off until the call.
"""

from __future__ import annotations

from symgraph.graph import Length


def positive_part(n: Length) -> Length:
    """`max(n, 0)`"""
    return n.positive_part() if hasattr(n, "positive_part") else max(n, 0)


def larger(n: Length, bound: Length) -> Length:
    return bound + positive_part(n - bound)


def smaller(n: Length, bound: Length) -> Length:
    return n - positive_part(n - bound)


def if_negative(n: Length, then: Length, otherwise: Length) -> Length:
    """`then if n < 0 else otherwise`"""
    if hasattr(n, "if_negative"):
        return n.if_negative(then, otherwise)
    return then if n < 0 else otherwise
