"""Loops, the lazy conditional, and ops made of graphs."""

from symgraph.control.checkpoints import checkpoint, scan_checkpoints
from symgraph.control.composite import OpFromGraph
from symgraph.control.conditional import ifelse, make_lazy
from symgraph.control.equivalence import equal_computations
from symgraph.control.folding import foldl, foldr, map, reduce
from symgraph.control.loop import scan
from symgraph.control.updates import OrderedUpdates, until
from symgraph.control.vectorizing import vmap

__all__ = [
    "OpFromGraph",
    "OrderedUpdates",
    "checkpoint",
    "equal_computations",
    "foldl",
    "foldr",
    "ifelse",
    "make_lazy",
    "map",
    "reduce",
    "scan",
    "scan_checkpoints",
    "until",
    "vmap",
]
