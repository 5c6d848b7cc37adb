"""The rewrite engine: rebuilds a graph from its inputs up, merging common subexpressions and applying rules."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from symgraph.graph import (
    Apply,
    Assume,
    Constant,
    Graph,
    Op,
    Origin,
    Variable,
    assuming,
    inheriting,
    map_graphs,
    toposort,
)
from symgraph.ops.scalar.arithmetic import add, mul
from symgraph.ops.views import conform
from symgraph.rewrites.merging import MergedOrigins

# A rule is not applied to what this many rules in a row have produced, and a pass has a budget of firings per node.
# Either stops rules that undo each other.
_MAX_GENERATION = 24
_FIRINGS_PER_NODE = 32
_LARGEST_MERGED_CONSTANT = 4096

Replacement = Variable | Sequence[Variable] | None


@dataclass(frozen=True)
class Rule:
    """`apply(node, context)` returns variables with the values and shapes of the node's outputs, or None.

    The node's inputs are already rewritten, and what the rule builds is rewritten in turn. The engine sees to dtype,
    broadcast pattern, names, provenance and assumptions.
    """

    name: str
    tags: tuple[str, ...]
    targets: tuple[Hashable, ...]  # Elemwise ops and Op classes; none means every node
    apply: Callable[[Apply[Any], Context], Replacement]
    promises: ClassVar[Assume] = Assume.NOTHING  # of the nodes that it builds, beyond what held of the one it replaces


def rule(*targets: Hashable, tags: Iterable[str]) -> Callable[[Callable[[Apply[Any], Context], Replacement]], Rule]:
    """Decorator: make a rule that is named after the function."""
    return lambda function: Rule(function.__name__, tuple(tags), targets, function)


class Firing(NamedTuple):
    rule: str
    origin: Origin

    def __repr__(self) -> str:
        return f"<{self.rule} at {self.origin.location or 'an unknown line'}>"


@dataclass
class Context:
    """What a rule may know beyond its node, for one pass over one graph."""

    graph: Graph
    # How many nodes and outputs read each variable's elements. An estimate, fit only for judging cost.
    uses: Counter[Variable] = field(default_factory=Counter)
    # What each variable that the pass has finished with became.
    final: dict[Variable, Variable] = field(default_factory=dict)
    # The node that the rules are being tried on, as it was before its inputs were rewritten.
    visited: Apply | None = None
    # For analyses to keep their results in, each under a key of its own.
    memo: dict[Hashable, Any] = field(default_factory=dict)


def rewrite(graph: Graph, rules: Sequence[Rule], log: list[Firing] | None = None) -> Graph:
    """An equivalent graph on the same inputs, which no rule looks behind. Nested graphs are rewritten too."""
    log = [] if log is None else log
    if any(variable.owner is not None for variable in graph.inputs):
        stand_ins = [v if v.owner is None else v.type(v.name) for v in graph.inputs]
        rewritten = _Pass(Graph(stand_ins, graph.applied_to(stand_ins)), rules, log).run()
        return Graph(graph.inputs, rewritten.applied_to(graph.inputs))
    return _Pass(graph, rules, log).run()


@dataclass(slots=True)
class _Expression:
    """An entry of the table of common subexpressions: the first node that was met, and what it has become."""

    first: Apply
    results: Sequence[Variable]


class _Pass:
    def __init__(self, graph: Graph, rules: Sequence[Rule], log: list[Firing]) -> None:
        self.graph, self.rules, self.log = graph, rules, log
        self.context = Context(graph)
        read = (v for node in graph.nodes if not node.primitive.reads_only_shape for v in node.inputs)
        self.original_uses = Counter([*graph.outputs, *read])
        self.budget = _FIRINGS_PER_NODE * (len(graph.nodes) + 8)
        self.final: dict[Variable, Variable] = {variable: variable for variable in graph.inputs}
        self.context.final = self.final
        self.context.uses.update({variable: self.original_uses[variable] for variable in graph.inputs})
        self.merged: dict[Hashable, _Expression] = {}
        self.constants: dict[Hashable, Variable] = {}
        self.origins = MergedOrigins()
        self.rules_by_key: dict[Hashable, list[Rule]] = {}
        self.rewritten_ops: dict[Op, Op] = {}
        self.stabilizes = any(Assume.SCALED in rule.promises for rule in rules)

    def run(self) -> Graph:
        stack = [(variable, 0) for variable in reversed(self.graph.outputs)]
        # Nodes whose replacement is itself being rewritten.
        waiting: dict[Apply, tuple[_Expression, Sequence[Variable]]] = {}
        while stack:
            variable, generation = stack[-1]
            node = variable.owner
            if variable in self.final:
                stack.pop()
            elif node is None:
                self._settle([variable], [self._merge_leaf(variable)])
            elif node in waiting:
                seen, replacement = waiting.pop(node)
                seen.results = [self.final[new] for new in replacement]
                self._settle(node.outputs, seen.results)
            elif pending := [v for v in node.inputs if v not in self.final]:
                stack += [(v, generation) for v in reversed(pending)]
            elif (started := self._visit(node, generation)) is not None:
                waiting[node] = started
                stack += [(new, generation + 1) for new in started[1]]
        result = Graph(self.graph.inputs, [self.final[variable] for variable in self.graph.outputs])
        return self.origins.attached_to(result, self.graph)

    def _visit(self, node: Apply, generation: int) -> tuple[_Expression, Sequence[Variable]] | None:
        """Settle the node, or return the replacement that has to be rewritten first."""
        op = self._rewrite_nested(node.op) if node.primitive.graphs else node.op
        inputs = [self.final[variable] for variable in node.inputs]
        signature = node if node.primitive.has_effects else _signature(node, op, inputs)
        if (seen := self.merged.get(signature)) is not None and not self._would_hide(seen.first, node):
            self.origins.add(seen.first, node)
            self._settle(node.outputs, seen.results)
            return None
        unchanged = op is node.op and all(new is old for new, old in zip(inputs, node.inputs, strict=True))
        current = node if unchanged else node.rebuilt(inputs, op)
        seen = self.merged[signature] = _Expression(current, current.outputs)
        self.context.visited = node
        replacement = self._apply_rules(current) if generation < _MAX_GENERATION and self.budget > 0 else None
        if replacement is None:
            self._settle(node.outputs, current.outputs)
            return None
        return seen, replacement

    def _would_hide(self, first: Apply, node: Apply) -> bool:
        """The stability rules leave a derivative alone, so a user's equal node is merged with it only after them."""
        return self.stabilizes and Assume.STABLE in first.assumed and Assume.STABLE not in node.assumed

    def _apply_rules(self, node: Apply) -> Sequence[Variable] | None:
        key: Any = type(node.op) if node.primitive.is_foreign else node.primitive.key
        candidates = self.rules_by_key.get(key)
        if candidates is None:
            kinds = {key, type(node.op)}
            candidates = [r for r in self.rules if not r.targets or kinds.intersection(r.targets)]
            self.rules_by_key[key] = candidates
        if candidates:
            with inheriting(node.origin), assuming(node.assumed):
                for candidate in candidates:
                    if (result := candidate.apply(node, self.context)) is not None:
                        return self._accept(candidate, node, [result] if isinstance(result, Variable) else result)
        return None

    def _accept(self, fired: Rule, node: Apply, results: Sequence[Variable]) -> Sequence[Variable]:
        """Give a rule's results the types and names of what they replace, and note the rule in the nodes it built."""
        replacement = [conform(new, old.type) for new, old in zip(results, node.outputs, strict=True)]
        for built in toposort(replacement, stop=self.final):
            if built is not node:
                built.origin = built.origin.rewritten(fired.name)
                built.assumed |= fired.promises
        for new, old in zip(replacement, node.outputs, strict=True):
            if new.owner is not None and new not in self.final and new.name is None:
                new.name = old.name
        self.budget -= 1
        self.log.append(Firing(fired.name, node.origin))
        return replacement

    def _settle(self, variables: Sequence[Variable], finals: Sequence[Variable]) -> None:
        for variable, final in zip(variables, finals, strict=True):
            self.final.setdefault(variable, final)
            self.final.setdefault(final, final)
            self.context.uses[final] += self.original_uses[variable]

    def _merge_leaf(self, leaf: Variable) -> Variable:
        if not isinstance(leaf, Constant) or leaf.data.size > _LARGEST_MERGED_CONSTANT:
            return leaf
        # Two numbers that round to the same constant stay apart, so that a report can quote each.
        rounded = leaf.written is not None and leaf.written == leaf.written and leaf.written != leaf.data.item()
        signature = (leaf.type, leaf.data.shape, leaf.data.tobytes(), leaf.written if rounded else None)
        return self.constants.setdefault(signature, leaf)

    def _rewrite_nested(self, op: Op) -> Op:
        if op not in self.rewritten_ops:
            finished = map_graphs(op, lambda graph: rewrite(graph, self.rules, self.log))
            self.rewritten_ops[op] = self.rewritten_ops[finished] = finished
        return self.rewritten_ops[op]


def _signature(node: Apply, op: Any, inputs: Sequence[Variable]) -> Hashable:
    # The outputs' types are part of it, since floatX may have changed between two equal expressions.
    operands = frozenset(inputs) if op is add or op is mul else tuple(inputs)
    signature = (op, operands, tuple(output.type for output in node.outputs))
    try:
        hash(signature)
    except TypeError:  # a user's op that defines __eq__ alone
        return node
    return signature
