"""Loops, the lazy conditional, and ops made of graphs."""

from symgraph.control.conditional import ifelse, make_lazy

__all__ = ["ifelse", "make_lazy"]
