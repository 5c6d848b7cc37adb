"""The primitives. Everything in `symgraph.tensor` is composed from these."""

from symgraph.ops import operators, scalar

__all__ = ["operators", "scalar"]
