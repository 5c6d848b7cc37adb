"""How the stability rules are declared, and the memoised analysis that they query."""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from symgraph.analysis.ranges import Interval, Ranges
from symgraph.graph import Apply, Assume, Graph, Variable, current_origin, inheriting
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.scalar.arithmetic import add, sub
from symgraph.rewrites.engine import Context, Replacement, Rule

Answer = TypeVar("Answer")
# A query is a generator function of (analysis, variable, ...). It makes a further query by yielding
# (query, variable, ...), and is sent the answer. So queries read as recursive, but use no stack.
Query = Generator[tuple[Any, ...], Any, Answer]


class Analysis:
    """Answers queries about the variables of one graph, and remembers each answer."""

    def __init__(self, context: Context | None = None) -> None:
        self.context = context or Context(Graph([], []))
        self.compensated: set[Variable] | None = None  # see logarithms._compensated
        self._answers: dict[tuple[Any, ...], Any] = {}
        self._ranges = Ranges(exact=True)

    @classmethod
    def of(cls, context: Context) -> Analysis:
        if __name__ not in context.memo:
            context.memo[__name__] = cls(context)
        return context.memo[__name__]

    def query(self, asked: Callable[..., Query[Answer]], variable: Variable, *details: Hashable) -> Answer:
        """Nodes that an answer builds take the origin of the variable that was asked about."""
        wanted = (asked, variable, *details)
        if wanted in self._answers:
            return self._answers[wanted]
        asker = current_origin()
        stack: list[tuple[tuple[Any, ...], Query[Any]]] = [(wanted, asked(self, variable, *details))]
        answer = None
        while stack:
            key, steps = stack[-1]
            node = self.node(key[1])
            try:
                with inheriting(node.origin if node else asker):
                    further = steps.send(answer)
                    while further in self._answers:
                        further = steps.send(self._answers[further])
            except StopIteration as finished:
                answer = self._answers[key] = finished.value
                stack.pop()
            else:
                answer = None
                stack.append((further, further[0](self, *further[1:])))
        return self._answers[wanted]

    def node(self, variable: Variable) -> Apply | None:
        """The node behind a variable, if the rules may look at it. Derivatives are left as their ops wrote them."""
        node = variable.owner
        return None if node is None or Assume.STABLE in node.assumed else node

    def op(self, variable: Variable) -> Any:
        node = self.node(variable)
        return None if node is None else node.op

    def operands(self, variable: Variable) -> list[Variable]:
        node = self.node(variable)
        return [] if node is None else node.inputs

    def is_move(self, variable: Variable) -> bool:
        """Whether the variable only rearranges or picks the elements of its first operand."""
        node = self.node(variable)
        return node is not None and node.primitive.is_rearrangement

    def argument(self, variable: Variable, function: Elemwise) -> Variable | None:
        """x, if the variable is `function(x)`."""
        return self.operands(variable)[0] if self.op(variable) == function else None

    def is_partial_sum(self) -> bool:
        """Whether the node that a rule is being tried on only goes into longer sums."""
        graph, node = self.context.graph, self.context.visited
        if node is None or node.out in graph.outputs:
            return False
        readers = [reader for reader in graph.readers.get(node.out, ()) if not reader.primitive.reads_only_shape]
        return bool(readers) and all(reader.op in (add, sub) for reader in readers)

    def range(self, variable: Variable) -> Interval:
        """The range of the real-number function, whatever rounding does to it."""
        return self._ranges.of(variable)


class Witness(NamedTuple):
    """A formula, in the names of `symgraph.tensor`, and float32 inputs at which it needs a rule."""

    formula: str
    inputs: Mapping[str, Any]


@dataclass(frozen=True)
class StabilityRule(Rule):
    witness: Witness
    promises = Assume.SCALED

    def __hash__(self) -> int:
        return hash(self.name)


def stability_rule(
    *targets: Hashable, tag: str, witness: str, at: Mapping[str, Any]
) -> Callable[[Callable[[Apply[Any], Analysis], Replacement]], StabilityRule]:
    """Decorator: make a rule for the float nodes that the user wrote. The docstring goes into the manual."""

    def declare(function: Callable[[Apply[Any], Analysis], Replacement]) -> StabilityRule:
        def apply(node: Apply, context: Context) -> Replacement:
            if Assume.STABLE in node.assumed or not any(output.dtype.is_float for output in node.outputs):
                return None
            return function(node, Analysis.of(context))

        apply.__doc__ = function.__doc__
        return StabilityRule(function.__name__, (tag,), targets, apply, Witness(witness, at))

    return declare
