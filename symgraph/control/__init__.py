"""Loops, the lazy conditional, and ops made of graphs."""

from symgraph.control.composite import OpFromGraph
from symgraph.control.conditional import ifelse, make_lazy
from symgraph.control.equivalence import equal_computations
from symgraph.control.folding import foldl, foldr, map, reduce
from symgraph.control.loop import scan
from symgraph.control.updates import OrderedUpdates, until

__all__ = [
    "OpFromGraph",
    "OrderedUpdates",
    "equal_computations",
    "foldl",
    "foldr",
    "ifelse",
    "make_lazy",
    "map",
    "reduce",
    "scan",
    "until",
]
