"""The graph: typed variables, the nodes that join them, and where each came from.

`variable`, `shared` and `types` hold the edges, and `op` the nodes and what an op declares, with `reads` and `dtypes`
as its vocabulary. A node has an `origin`, which only messages read, and `assumptions`, which rewrites rely on.
`traversal` walks and rebuilds graphs, and `evaluation` runs them on NumPy. `stored` says what is kept of a graph, which
`pickling` carries in a pickle and `serial` as JSON. `interface` is the only way up to the other packages.
"""

from symgraph.graph.assumptions import Assume, assuming
from symgraph.graph.dtypes import DType, as_dtype, is_float, upcast
from symgraph.graph.errors import MissingInputError, at_caller, blame, describe, locate
from symgraph.graph.evaluation import evaluate_graph, evaluate_node
from symgraph.graph.op import Apply, Length, Nested, Op, Primitive, Shape
from symgraph.graph.origin import Location, Origin, current_origin, inheriting, name_scope, source_location
from symgraph.graph.pickling import stored_as
from symgraph.graph.shared import SharedVariable
from symgraph.graph.traversal import Graph, all_nodes, leaves, map_graphs, rebuild, substitute, toposort
from symgraph.graph.types import TensorType
from symgraph.graph.variable import Constant, TensorVariable, Variable

__all__ = [
    "Apply",
    "Assume",
    "Constant",
    "DType",
    "Graph",
    "Length",
    "Location",
    "MissingInputError",
    "Nested",
    "Op",
    "Origin",
    "Primitive",
    "Shape",
    "SharedVariable",
    "TensorType",
    "TensorVariable",
    "Variable",
    "all_nodes",
    "assuming",
    "at_caller",
    "blame",
    "current_origin",
    "describe",
    "as_dtype",
    "evaluate_graph",
    "evaluate_node",
    "inheriting",
    "is_float",
    "leaves",
    "locate",
    "map_graphs",
    "rebuild",
    "name_scope",
    "source_location",
    "stored_as",
    "substitute",
    "toposort",
    "upcast",
]
