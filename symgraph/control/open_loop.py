"""A loop whose step takes a gradient through the graph around it, as `jacobian` does.

Its body stays part of that graph until gradients are expanded, so that the variables on the way keep their identity.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from symgraph.control.bodies import cut_out, descendants
from symgraph.control.transient import Deferred
from symgraph.graph import Apply, Graph, Primitive, TensorType, Variable, toposort
from symgraph.ops.scan import Scan


@dataclass(frozen=True)
class StepInput(Primitive):
    """A row or a state of an `OpenLoop`."""

    type: TensorType

    def make_node(self) -> Apply:
        return Apply(self, [], [self.type()])

    def __str__(self) -> str:
        return "step_input"


@dataclass(frozen=True)
class OpenLoop(Deferred):
    """Inputs: the number of steps, sequences and initial states, a `StepInput` for each of those, the step's results.

    The fields and the outputs are those of `Scan`.
    """

    n_sequences: int
    n_states: int
    until: bool
    truncate_gradient: int
    name: str | None
    low_memory: bool = False
    # For a loop with no state: whether its steps become one batch "never", "always", or "if_small" in memory.
    vectorize: str = "never"

    def split(self, items: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        """The number of steps with the sequences and initial states, the step's inputs, and its results."""
        count = self.n_sequences + self.n_states
        return items[: 1 + count], items[1 + count : 1 + 2 * count], items[1 + 2 * count :]

    def around(self, body: Graph) -> Scan:
        counts = self.n_sequences, self.n_states
        return Scan(body, *counts, False, self.until, self.truncate_gradient, self.name, self.low_memory)

    def make_node(self, *inputs: Variable) -> Apply:  # type: ignore[override]
        feeds, changing, results = self.split(inputs)
        outputs = self.around(Graph(changing, results)).make_node(*feeds).outputs
        return Apply(self, inputs, [output.type() for output in outputs])

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        feeds, changing, results = self.split(node.inputs)
        outputs = range(len(node.outputs))
        return [
            *([position > 0 for _ in outputs] for position in range(len(feeds))),
            *([False for _ in outputs] for _ in changing),
            *([result in (o, *range(self.n_states)) for o in outputs] for result in range(len(results))),
        ]

    def spanned(self, node: Apply) -> list[Apply]:
        _, changing, results = self.split(node.inputs)
        nodes = toposort([*changing, *results])
        inside = descendants(nodes, changing)
        return [inner for inner in nodes if inner.out in inside]

    def finished(self, node: Apply, inputs: Sequence[Variable]) -> Apply:
        """The `Scan`, given the node's inputs with their gradients expanded."""
        feeds, changing, results = self.split(inputs)
        body, invariants = cut_out(changing, results)
        return node.rebuilt([*feeds, *invariants], self.around(body))

    def __str__(self) -> str:
        return "scan" + (f"{{{self.name}}}" if self.name else "")
