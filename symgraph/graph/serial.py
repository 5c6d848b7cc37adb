"""Graphs as plain data: JSON's types and a list of arrays. Loading runs no code that the data names.

`stored` says what is kept of each op and node. Here, what they refer to is put in tables and named by its position.
"""

from __future__ import annotations

import graphlib
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from symgraph.graph import stored
from symgraph.graph.errors import MissingInputError, describe
from symgraph.graph.op import Op
from symgraph.graph.origin import Location, Origin
from symgraph.graph.stored import VERSION, GraphFormatError, GraphTooLargeError
from symgraph.graph.traversal import Graph, leaves
from symgraph.graph.types import TensorType
from symgraph.graph.variable import Constant, TensorVariable, Variable


def _count_nodes(data: Mapping[str, Any]) -> int:
    return sum(len(entry["nodes"]) for entry in data["graphs"])


def to_data(graph: Graph) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The graph as data. Shared variables among its inputs are stored as plain inputs, without their values.

    An op of the user's is a TypeError: put a Primitive in its place first.
    """
    writer = _Writer()
    data = writer.write(graph)
    stored.warn_if_too_large_to_load(_count_nodes(data))
    return data, writer.arrays


def from_data(data: Mapping[str, Any], arrays: Sequence[np.ndarray] | Callable[[int], np.ndarray]) -> Graph:
    """The inverse of `to_data`. Raises GraphFormatError for anything that it did not write.

    `arrays` may be a function that reads one by its position, so that they need not all be in memory twice.
    """
    try:
        stored.check_version(data["version"], "graph")
        stored.check_size(_count_nodes(data))
        return _Reader(data, arrays if callable(arrays) else arrays.__getitem__).read()
    except (GraphFormatError, GraphTooLargeError):
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise GraphFormatError(f"The stored graph is damaged ({type(error).__name__}: {error}).") from error


class _Table:
    """Rows that others refer to by position, each stored once."""

    def __init__(self) -> None:
        self.rows: list[Any] = []
        self._positions: dict[Hashable, int] = {}

    def position(self, key: Hashable, row: Any) -> int:
        if key not in self._positions:
            self._positions[key] = len(self.rows)
            self.rows.append(row)
        return self._positions[key]


class _Writer:
    """Within a graph, variables are numbered in order: inputs, constants, then the outputs of each node."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self.types, self.locations, self.origins, self.graphs = _Table(), _Table(), _Table(), _Table()
        self.nested: set[int] = set()
        self.merged: dict[int, list[int]] = {}  # by the identity of an origin's `merged`, which many may share

    def write(self, graph: Graph) -> dict[str, Any]:
        self.graphs.position(graph, graph)
        graphs = [self.graph(pending) for pending in self.graphs.rows]  # the rows grow as nested graphs are met
        tables = {"types": self.types.rows, "locations": self.locations.rows, "origins": self.origins.rows}
        return {"version": VERSION, **tables, "graphs": graphs}

    def graph(self, graph: Graph) -> dict[str, Any]:
        self.nested = set()
        inputs = set(graph.inputs)
        constants = [variable for variable in leaves(graph.outputs, inputs) if variable not in inputs]
        ordered = [*graph.inputs, *constants, *(output for node in graph.nodes for output in node.outputs)]
        numbers = {variable: number for number, variable in reversed(list(enumerate(ordered)))}
        ops = _Table()
        nodes = [
            [
                ops.position(id(op), op),
                [numbers[variable] for variable in operands],
                [[self.type(kind), name] for kind, name in results],
                self.origin(origin),
                *rest,
            ]
            for op, operands, results, origin, *rest in map(stored.node_record, graph.nodes)
        ]
        return {
            "inputs": [self.leaf(variable) for variable in graph.inputs],
            "constants": [self.constant(variable) for variable in constants],
            "ops": [self.op(op) for op in ops.rows],
            "nodes": nodes,
            "outputs": [numbers[variable] for variable in graph.outputs],
            "nested": sorted(self.nested),
        }

    def leaf(self, variable: Variable) -> list[Any]:
        return [self.type(variable.type), variable.name, self.origin(variable.origin)]

    def constant(self, variable: Variable) -> list[Any]:
        if not isinstance(variable, Constant):
            raise MissingInputError(f"The graph needs {describe(variable)}, which is not one of its inputs.")
        return [*self.leaf(variable), self.value(variable.data), self.value(variable.written)]

    def type(self, kind: TensorType) -> int:
        return self.types.position(kind, self.value(stored.type_record(kind)))

    def origin(self, origin: Origin) -> int:
        stack = tuple(self.locations.position(place, list(place)) for place in origin.stack)
        if id(origin.merged) not in self.merged:
            self.merged[id(origin.merged)] = [self.origin(other) for other in origin.merged]
        merged = self.merged[id(origin.merged)]
        row = [list(stack), origin.call, origin.gradient, list(origin.rules), origin.scope, origin.serial, merged]
        return self.origins.position((stack, *origin[1:-1], *merged), row)

    def op(self, op: Op) -> dict[str, Any]:
        record = stored.op_record(op)
        if record is None:
            raise TypeError(f"The op {op} is Python code of the user's, which cannot be stored as data.")
        return {"name": record[0], "fields": {name: self.value(value) for name, value in record[1].items()}}

    def value(self, value: Any) -> Any:
        """A field of an op. A tuple becomes a list, and whatever JSON lacks a dict whose one key says what it is."""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": repr(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if type(value) is tuple:
            return [self.value(item) for item in value]
        if isinstance(value, frozenset):
            return {"set": [self.value(item) for item in sorted(value)]}
        if isinstance(value, np.ndarray):
            self.arrays.append(value)
            return {"array": len(self.arrays) - 1}
        if isinstance(value, TensorType):
            return {"type": self.type(value)}
        if isinstance(value, Origin):
            return {"origin": self.origin(value)}
        if isinstance(value, Op):
            return {"op": self.op(value)}
        if isinstance(value, Graph):
            position = self.graphs.position(value, value)
            self.nested.add(position)
            return {"graph": position}
        if stored.name_of(type(value)) == "Scalar":
            return {"scalar": value.name}
        raise TypeError(f"An op holds {value!r:.80}, which cannot be stored as data.")


class _Reader:
    def __init__(self, data: Mapping[str, Any], read_array: Callable[[int], np.ndarray]) -> None:
        self.data, self.read_array = data, read_array
        self.arrays_read: set[int] = set()
        self.types = [TensorType(dtype, pattern) for dtype, pattern in data["types"]]
        self.locations = [_location(*row) for row in data["locations"]]
        self.origins: list[Origin] = []
        for row in data["origins"]:
            self.origins.append(self.origin(*row))
        self.graphs: dict[int, Graph] = {}

    def read(self) -> Graph:
        entries = self.data["graphs"]
        nesting = {position: entry["nested"] for position, entry in enumerate(entries)}
        for position in graphlib.TopologicalSorter(nesting).static_order():
            self.graphs[position] = self.graph(_at(entries, position))
        return self.graphs[0]

    def origin(
        self, stack: Any, call: str, gradient: bool, rules: Any, scope: str = "", serial: int = 0, merged: Any = ()
    ) -> Origin:
        frames, others = tuple(_at(self.locations, i) for i in stack), tuple(_at(self.origins, i) for i in merged)
        if any(other.merged for other in others):
            raise ValueError("merged origins are nested")
        return Origin(frames, str(call), bool(gradient), tuple(map(str, rules)), str(scope), int(serial), others)

    def graph(self, entry: Mapping[str, Any]) -> Graph:
        inputs = [self.input(*row) for row in entry["inputs"]]
        variables = [*inputs, *(self.constant(*row) for row in entry["constants"])]
        ops = [self.op(row) for row in entry["ops"]]
        for op, operands, results, origin, *rest in entry["nodes"]:
            read = [_at(variables, i) for i in operands]
            outputs = [(_at(self.types, kind), name) for kind, name in results]
            variables += stored.make_node(_at(ops, op), read, outputs, _at(self.origins, origin), *rest).outputs
        return Graph(inputs, [_at(variables, number) for number in entry["outputs"]])

    def input(self, kind: int, name: str | None, origin: int) -> Variable:
        variable = TensorVariable(_at(self.types, kind), name=name)
        variable.origin = _at(self.origins, origin)
        return variable

    def constant(self, kind: int, name: str | None, origin: int, data: Any, written: Any) -> Variable:
        tensor_type = _at(self.types, kind)
        variable = Constant(tensor_type, tensor_type.filter(self.value(data), strict=True), name, self.value(written))
        variable.origin = _at(self.origins, origin)
        return variable

    def array(self, position: int) -> np.ndarray:
        """A constant copies its array, so one that many constants named would take memory without bound."""
        if position < 0 or position in self.arrays_read:
            raise IndexError(f"array {position} is used twice, or does not exist")
        self.arrays_read.add(position)
        return self.read_array(position)

    def op(self, row: Mapping[str, Any]) -> Op:
        module = row.get("module", "symgraph.")  # format 1 had it apart from the name
        name = row["name"] if module.startswith("symgraph.") else f"{module}.{row['name']}"
        return stored.make_op(name, {key: self.value(value) for key, value in row["fields"].items()}, is_trusted=False)

    def value(self, item: Any) -> Any:
        if isinstance(item, list):
            return tuple(map(self.value, item))
        if not isinstance(item, dict):
            return item
        ((kind, content),) = item.items()
        readers: dict[str, Callable[[Any], Any]] = {
            "float": float,
            "set": lambda items: frozenset(self.value(items)),
            "array": self.array,
            "type": lambda position: _at(self.types, position),
            "origin": lambda position: _at(self.origins, position),
            "op": self.op,
            "graph": self.graphs.__getitem__,
            "scalar": stored.find_scalar,
        }
        return readers[kind](content)


def _at(rows: Sequence[Any], position: int) -> Any:
    if position < 0:
        raise IndexError(f"position {position} is negative")
    return rows[position]


def _location(filename: str, lineno: int, function: str, text: str, *columns: int | None) -> Location:
    start, end = (None if column is None else int(column) for column in columns)
    return Location(str(filename), int(lineno), str(function), str(text), start, end)
