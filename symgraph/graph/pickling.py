"""Pickles and deep copies of variables, nodes and graphs.

Each node is pickled as an object of its own, so whatever is pickled together stays linked. A variable lists all the
nodes that it needs, inputs first, so that the pickler has met a node's inputs already and never recurses deeply.
Pickles name the `load_` functions, so those keep their names and go on reading every version.
"""

from __future__ import annotations

import contextlib
import copyreg
import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from symgraph.graph.op import Apply, Op, Primitive
from symgraph.graph.origin import Origin
from symgraph.graph.serial import (
    VERSION,
    check_size,
    check_version,
    find_primitive,
    find_scalar,
    is_stored_by_fields,
    op_fields,
    scalar_name,
    stored_assumptions,
    warn_if_too_large_to_load,
)
from symgraph.graph.state import Container, state_lock
from symgraph.graph.traversal import Graph, toposort
from symgraph.graph.types import TensorType, to_host
from symgraph.graph.variable import Constant, TensorVariable, Variable

# A variable without an owner, or a node and the index of one of its outputs.
Reference = Variable | tuple[Apply, int]

# A leaf has these as soon as it is made, since its other attributes may lead back to graphs that read it.
_ESSENTIAL = ("type", "name", "origin", "container", "data", "written")
_NOT_PICKLED = ("owner", "index", "_eval_cache")
# Smaller graphs load quickly anyway, and their pickles stay readable by releases that lack `load_size`.
_FEWEST_ANNOUNCED_NODES = 100_000


def _refer(variable: Variable) -> Reference:
    return variable if variable.owner is None else (variable.owner, variable.index)


def _follow(reference: Reference) -> Variable:
    return reference if isinstance(reference, Variable) else reference[0].outputs[reference[1]]


class _Size:
    """Goes ahead of a graph's nodes, so that too many are refused before any is loaded."""

    def __init__(self, nodes: int) -> None:
        self.nodes = nodes

    def __reduce__(self) -> tuple[Any, ...]:
        return load_size, (self.nodes,)


def load_size(nodes: int) -> None:
    check_size(nodes)


def _ancestry(variables: Sequence[Variable]) -> list[_Size | Variable | Apply]:
    nodes = toposort(variables)
    warn_if_too_large_to_load(len(nodes))
    size = [_Size(len(nodes))] if len(nodes) >= _FEWEST_ANNOUNCED_NODES else []
    return [*size, *dict.fromkeys(v for node in nodes for v in node.inputs if v.owner is None), *nodes]


def _check_ancestry(ancestry: Sequence[Any]) -> None:
    """For a pickle that did not announce its size."""
    check_size(sum(isinstance(item, Apply) for item in ancestry))


def reduce_variable(variable: Variable) -> tuple[Any, ...]:
    state = {name: value for name, value in vars(variable).items() if name not in _NOT_PICKLED}
    essential = {name: state.pop(name) for name in _ESSENTIAL if name in state}
    if variable.owner is None:
        return load_leaf, (VERSION, type(variable), essential), state
    return load_result, (VERSION, _ancestry([variable]), _refer(variable)), state


def load_leaf(version: int, kind: type[Variable], essential: dict[str, Any]) -> Variable:
    check_version(version, "variable")
    variable = object.__new__(kind)
    Variable.__init__(variable, essential["type"])
    vars(variable).update(essential)
    if isinstance(variable, Constant):
        variable.data.flags.writeable = False
    return variable


def load_result(version: int, ancestry: Any, reference: Reference) -> Variable:
    check_version(version, "variable")
    _check_ancestry(ancestry)
    return _follow(reference)


def _reduce_node(node: Apply) -> tuple[Any, ...]:
    outputs = [(output.type, output.name) for output in node.outputs]
    return load_node, (
        VERSION,
        node.op,
        [_refer(variable) for variable in node.inputs],
        outputs,
        node.origin,
        node.assumed.value,
    )


def load_node(
    version: int,
    op: Op,
    inputs: Sequence[Reference],
    outputs: Sequence[tuple[TensorType, str | None]],
    origin: Origin,
    assumed: int | None = None,
) -> Apply:
    check_version(version, "graph")
    results = [TensorVariable(kind, name=name) for kind, name in outputs]
    return Apply(op, [_follow(reference) for reference in inputs], results, origin, stored_assumptions(origin, assumed))


def _reduce_graph(graph: Graph) -> tuple[Any, ...]:
    inputs, outputs = [_refer(v) for v in graph.inputs], [_refer(v) for v in graph.outputs]
    return load_graph, (VERSION, _ancestry([*graph.inputs, *graph.outputs]), inputs, outputs)


def load_graph(version: int, ancestry: Any, inputs: Sequence[Reference], outputs: Sequence[Reference]) -> Graph:
    check_version(version, "graph")
    _check_ancestry(ancestry)
    return Graph(map(_follow, inputs), map(_follow, outputs))


def _reduce_primitive(op: Primitive, protocol: Any) -> Any:
    if not is_stored_by_fields(op) or not type(op).__module__.startswith("symgraph."):
        return object.__reduce_ex__(op, protocol)
    fields = op_fields(op)
    scalars = {key: name for key, value in fields.items() if (name := scalar_name(value)) is not None}
    others = {key: value for key, value in fields.items() if key not in scalars}
    return load_primitive, (VERSION, type(op).__name__, type(op).__module__, others, scalars)


def load_primitive(version: int, name: str, module: str, fields: dict[str, Any], scalars: dict[str, str]) -> Primitive:
    check_version(version, "op")
    with contextlib.suppress(ModuleNotFoundError):  # the class may have moved
        importlib.import_module(module)
    return find_primitive(name, module)(**fields, **{key: find_scalar(value) for key, value in scalars.items()})


def _reduce_container(container: Container) -> tuple[Any, ...]:
    with state_lock:
        value = to_host(container.storage[0])
    return load_container, (VERSION, container.type, container.strict, container.allow_downcast, value)


def load_container(
    version: int, kind: TensorType, strict: bool, allow_downcast: bool | None, value: np.ndarray
) -> Container:
    check_version(version, "shared variable")
    container = Container(kind, strict, allow_downcast)
    container.set(value.astype(kind.dtype, copy=False), borrow=value.flags.carray and value.flags.owndata)
    return container


def _reduce_type(kind: TensorType) -> tuple[Any, ...]:
    return TensorType, (kind.dtype, kind.broadcastable, kind.name)


copyreg.pickle(Apply, _reduce_node)
copyreg.pickle(Graph, _reduce_graph)
copyreg.pickle(Container, _reduce_container)
copyreg.pickle(TensorType, _reduce_type)
Primitive.__reduce_ex__ = _reduce_primitive  # type: ignore[method-assign, assignment]
