"""Choices between lengths, for the ops' shape rules.

Python's `max` and `if` make a symbolic length commit to one outcome, and the other then needs a compile of its own.
These let it put the choice off until the call.
"""

from __future__ import annotations

from collections.abc import Callable

from symgraph.graph import Length


def positive_part(n: Length) -> Length:
    """`max(n, 0)`"""
    return n.positive_part() if hasattr(n, "positive_part") else max(n, 0)


def larger(n: Length, bound: Length) -> Length:
    return bound + positive_part(n - bound)


def smaller(n: Length, bound: Length) -> Length:
    return n - positive_part(n - bound)


def if_negative(n: Length, then: Callable[[], Length], otherwise: Callable[[], Length]) -> Length:
    """`then() if n < 0 else otherwise()`"""
    if hasattr(n, "if_negative"):
        return n.if_negative(then, otherwise)
    return then() if n < 0 else otherwise()


def stretches_to(n: Length, wanted: Length) -> bool:
    """`n == wanted or n == 1`"""
    if hasattr(n, "stretches_to"):
        return n.stretches_to(wanted)
    return n == 1 or n == wanted
