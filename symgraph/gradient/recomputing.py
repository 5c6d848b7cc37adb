"""The gradient of a `checkpoint` reads a second copy of the function's values, made when they are needed.

Left alone, the compiler would merge that copy with the first, or compute it as early. So its arguments pass through
`After`, which waits for the gradient that arrives at the function's results. It also waits for the parameters'
gradients in the checkpoints that have been passed, or their values would be kept until the end for those.
"""

from __future__ import annotations

from collections.abc import Container, Sequence

from symgraph.control.bodies import descendants, has_effects
from symgraph.control.checkpoints import Checkpoint
from symgraph.gradient.summation import as_scatter
from symgraph.graph import Apply, Variable, inheriting, toposort
from symgraph.ops.linalg import Spectral
from symgraph.ops.ordering import after


class Recomputation:
    """Follows one backward pass. `copies` holds the node to differentiate in place of each that is recomputed."""

    def __init__(self, constants: Container[Variable]) -> None:
        self.copies: dict[Apply, Apply] = {}
        self._constants = constants
        self._values: dict[Variable, Variable] = {}
        self._finished: list[Variable] = []

    def enter(self, node: Apply, op: Checkpoint, gradients: Sequence[Variable]) -> None:
        """The pass has reached the results of a checkpoint, with these gradients."""
        results, arguments = node.inputs[: op.n_results], node.inputs[op.n_results :]
        values = self._values
        with inheriting(node.origin):
            delayed = after([values.get(x, x) for x in arguments], [*gradients, *self._finished])
        values.update(zip(arguments, delayed, strict=True))
        self._finished = []
        nodes = toposort(results, stop=set(arguments))
        inside = descendants(nodes, arguments)
        for inner in nodes:
            # The gradient of a spectral factorisation finds what was made of its factors by their identity.
            runs_once = has_effects(inner) or inner.primitive.is_foreign or isinstance(inner.op, Spectral)
            if inner.out in inside and inner.out not in self._constants and not runs_once:
                copy = self.copies[inner] = inner.rebuilt([values.get(x, x) for x in inner.inputs])
                values.update(zip(inner.outputs, copy.outputs, strict=True))

    def note(self, node: Apply, variable: Variable, gradient: Variable) -> None:
        """`node` has handed a gradient to one of its inputs."""
        # The gradient of a lookup is left out, since reading it would make it dense.
        if node in self.copies and variable.owner not in self.copies and as_scatter(gradient) is None:
            self._finished.append(gradient)
