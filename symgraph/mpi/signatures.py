"""Numbers that are equal on two ranks if both are about to do the same thing."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from symgraph.graph import Graph, Variable

_known: WeakKeyDictionary[Graph, int] = WeakKeyDictionary()


def signature_of(*facts: object) -> int:
    """A hash of 63 bits which, unlike Python's own, is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=8).digest(), "little") >> 1


def graph_signature(graph: Graph) -> int:
    """Of the ops, their wiring and their types. Names and constants, such as a shard's weight, may differ by rank."""
    if graph not in _known:
        numbers = {variable: number for number, variable in enumerate(graph.inputs)}

        def wiring(variables: Iterable[Variable]) -> list[int | None]:
            return [numbers.get(variable) for variable in variables]

        facts: list[object] = [(variable.dtype, variable.ndim) for variable in graph.inputs]
        for node in graph.nodes:
            facts += map(graph_signature, node.primitive.graphs)
            # The text of a user's op may hold an address.
            name = type(node.op).__name__ if node.primitive.is_foreign else str(node.op)
            facts.append((name, wiring(node.inputs), [output.ndim for output in node.outputs]))
            numbers.update((output, len(numbers)) for output in node.outputs)
        _known[graph] = signature_of(facts, wiring(graph.outputs))
    return _known[graph]
