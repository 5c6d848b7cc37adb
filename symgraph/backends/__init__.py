"""The back ends, and the choice between them."""

from __future__ import annotations

from symgraph.backends.interface import Executable, Options
from symgraph.backends.reference import Interpreter
from symgraph.graph import Graph


def make_executable(graph: Graph, options: Options, target: str) -> Executable:
    """Prepare `graph` to run on `target`: "numpy", "c", "cuda" or "cudaN"."""
    return Interpreter(graph, options)
