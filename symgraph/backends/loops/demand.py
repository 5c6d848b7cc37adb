"""How each variable is read, which decides whether it is stored or recomputed by its readers."""

from __future__ import annotations

from collections import Counter
from enum import IntEnum

from symgraph.backends.loops.shapes import Shapes
from symgraph.backends.loops.tensors import Tensor
from symgraph.graph import Apply, Graph, Primitive, Variable
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.gathering import Put, Take
from symgraph.ops.products import MatMul
from symgraph.ops.reduction import ArgReduce
from symgraph.ops.scan import Scan
from symgraph.ops.slicing import SetSlice, Slice
from symgraph.ops.views import Alloc, DimShuffle, Rebroadcast, Reshape, ShapeReader
from symgraph.ops.windows import Windows

_VIEWS = (DimShuffle, Rebroadcast, Reshape, Alloc, Windows)
_DEEPEST_FORMULA = 48
_LARGEST_FORMULA = 160
_COSTLIEST_FORMULA = 500  # maths routines are inlined, so this too measures the code
_LARGEST_SHARED_SCALAR = 40
_DEAREST_RECOMPUTED = 5
_MOST_RECOMPUTED_STREAMS = 2
_DEAREST_BROADCAST = 1


class Demand(IntEnum):
    ONCE = 0
    SHARED = 1  # each element is read a few times
    BROADCAST = 2  # or many times
    MEMORY = 3  # a reader needs it in memory


class Demands:
    """A variable that only gives a size or a shape has no readers, and is not computed."""

    def __init__(self, graph: Graph, shapes: Shapes) -> None:
        self.readers = Counter(graph.outputs)
        self._shapes = shapes
        self._demands = dict.fromkeys(graph.outputs, Demand.ONCE)
        for node in reversed(graph.nodes):
            if self.is_needed(node):
                read = {node.inputs[k]: self._on_input(node, k) for k in self.read_positions(node)}
                uses = [node.inputs[position] for position in self.read_positions(node)]
                self.readers.update(list(read) if isinstance(node.op, Elemwise) else uses)
                for variable, demand in read.items():
                    self._demands[variable] = max(demand, self._demands.get(variable, Demand.ONCE))

    def is_needed(self, node: Apply) -> bool:
        return any(self.readers[output] for output in node.outputs)

    def read_positions(self, node: Apply) -> list[int]:
        op = node.op
        assert isinstance(op, Primitive)
        if isinstance(op, ShapeReader) or all(0 in self._shapes[output] for output in node.outputs):
            return []
        sizes = op.size_inputs(node)
        return [position for position in range(len(node.inputs)) if position not in sizes]

    def __getitem__(self, variable: Variable) -> Demand:
        return max(self._demands[variable], Demand.SHARED if self.readers[variable] > 1 else Demand.ONCE)

    def _on_input(self, node: Apply, position: int) -> Demand:
        op = node.op
        if isinstance(op, MatMul | Scan):
            is_state = isinstance(op, Scan) and op.n_sequences < position <= op.n_sequences + op.n_states
            return Demand.ONCE if is_state else Demand.MEMORY
        if isinstance(op, ArgReduce):
            return Demand.SHARED
        if isinstance(op, SetSlice | Put):
            return Demand.BROADCAST if position == 1 and any(node.inputs[1].broadcastable) else Demand.ONCE
        if isinstance(op, Slice):
            return min(self[node.out], Demand.BROADCAST)
        if not isinstance(op, (Elemwise, Take, *_VIEWS)):
            return Demand.ONCE
        demand = self[node.out] if isinstance(op, _VIEWS) else Demand.ONCE
        if self._elements(node.out) > self._elements(node.inputs[position]):
            return max(demand, Demand.BROADCAST)
        return demand

    def _elements(self, variable: Variable) -> int:
        count = 1
        for extent in self._shapes[variable]:
            count *= self._shapes.sizes.hint(extent)
        return count

    def should_store(self, node: Apply, tensor: Tensor) -> bool:
        weight, demand = tensor.weight, self[node.out]
        if weight.depth > _DEEPEST_FORMULA or weight.size > _LARGEST_FORMULA or weight.cost > _COSTLIEST_FORMULA:
            return True
        # A view hands its demand on to what it views.
        if isinstance(node.op, (*_VIEWS, Slice)) or demand == Demand.ONCE:
            return False
        if tensor.size == 1:
            return demand >= Demand.SHARED and weight.size > _LARGEST_SHARED_SCALAR
        if demand == Demand.SHARED:
            return weight.cost > _DEAREST_RECOMPUTED or len(weight.streams) > _MOST_RECOMPUTED_STREAMS
        return demand == Demand.MEMORY or weight.cost > _DEAREST_BROADCAST
