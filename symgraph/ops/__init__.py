"""The primitives. Everything in `symgraph.tensor` is composed from these."""

from symgraph.ops import scalar

__all__ = ["scalar"]
