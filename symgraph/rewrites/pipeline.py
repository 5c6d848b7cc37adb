"""The passes between a graph as the user built it and the graph that a back end runs."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from symgraph.graph import Apply, Constant, Graph, Primitive, SharedVariable, Variable, describe, leaves
from symgraph.ops.constants import as_variable
from symgraph.rewrites.engine import Context, Firing, Rule, rewrite, rule
from symgraph.rewrites.selection import Settings

if TYPE_CHECKING:
    from symgraph.analysis.audit import Finding
    from symgraph.rewrites.epsilon import Insertion

__all__ = ["Prepared", "Settings", "audit", "prepare"]


def _part(module: str, name: str, default: Any) -> Any:
    try:
        return getattr(importlib.import_module(f"symgraph.{module}"), name, default)
    except ModuleNotFoundError:
        return default


expand_gradients = _part("gradient", "expand_gradients", lambda graph, stabilize: graph)
make_lazy = _part("control", "make_lazy", lambda graph: graph)
LOOP_RULES = _part("rewrites.loops", "LOOP_RULES", [])
STABILITY_RULES = _part("rewrites.stability", "STABILITY_RULES", [])
AFTER_GRADIENT_RULES = _part("rewrites.stability", "AFTER_GRADIENT_RULES", [])
CANONICAL_RULES = _part("rewrites.simplify", "CANONICAL_RULES", [])
SPECIAL_RULES = _part("rewrites.simplify", "SPECIAL_RULES", [])


@rule(tags=())
def expand(node: Apply, context: Context) -> Sequence[Variable] | None:
    """Spell a composite primitive in those that the back ends know."""
    return node.op.expand(node) if isinstance(node.op, Primitive) else None


def all_rules() -> list[Rule]:
    """Every rule that can be named in `optimizer_including` and `optimizer_excluding`."""
    return list(dict.fromkeys([*STABILITY_RULES, *AFTER_GRADIENT_RULES, *CANONICAL_RULES, *SPECIAL_RULES, *LOOP_RULES]))


class Prepared:
    """A graph at each stage, all on the same inputs. A stage is worked out when it is first asked for."""

    def __init__(self, graph: Graph, settings: Settings) -> None:
        if settings.including or settings.excluding:
            settings.check_names(all_rules())
        self.graph, self.settings = graph, settings
        self._log: list[Firing] = []
        self._insertions: list[Insertion] = []

    @cached_property
    def written(self) -> Graph:
        """Gradients expanded, and no rule applied."""
        return make_lazy(expand_gradients(self.graph, None))

    @cached_property
    def stabilized(self) -> Graph:
        """Stabilised, differentiated, and with any epsilons. Composite primitives are kept. The guard replays this."""
        before = self.settings.select(STABILITY_RULES, "stabilize")
        after = self.settings.select(dict.fromkeys([*STABILITY_RULES, *AFTER_GRADIENT_RULES]), "stabilize")
        graph = expand_gradients(self.graph, (lambda forward: rewrite(forward, before, self._log)) if before else None)
        if after:
            graph = rewrite(graph, after, self._log)
        if self.settings.epsilon_size != "off":
            from symgraph.rewrites.epsilon import insert_epsilons

            graph, self._insertions = insert_epsilons(graph, self.settings.epsilon_size)
        return make_lazy(graph)

    @cached_property
    def final(self) -> Graph:
        """Simplified, and in the primitives that the back ends know."""
        select = self.settings.select
        rules = [*select(CANONICAL_RULES, "canonicalize"), *select(SPECIAL_RULES, "specialize")]
        return rewrite(self.stabilized, [*rules, *select(LOOP_RULES, "scan"), expand], self._log)

    @cached_property
    def firings(self) -> list[Firing]:
        """Which rules fired, each once for an expression of the user's."""
        _ = self.final
        firings = {(firing.rule, firing.origin.frames, firing.origin.gradient): firing for firing in self._log}
        return [firing for firing in firings.values() if firing.rule != expand.name]

    @property
    def insertions(self) -> list[Insertion]:
        """The epsilons that were put in."""
        _ = self.stabilized
        return self._insertions


def prepare(graph: Graph, settings: Settings) -> Prepared:
    return Prepared(graph, settings)


def audit(outputs: Any, *, updates: Any = None, ranges: Mapping[Variable, Any] | None = None) -> list[Finding]:
    """The expressions whose value or gradient can become NaN or Inf, once the stability rules have done what they can.

    `updates` are as for `function`. `ranges` maps variables to `(lo, hi)`; any other is finite but of unknown size.
    """
    from symgraph.analysis.audit import audit_graph

    if isinstance(outputs, Mapping):
        outputs = list(outputs.values())
    listed = [] if outputs is None else outputs if isinstance(outputs, list | tuple) else [outputs]
    results = [vars(item).get("variable", item) if hasattr(item, "__dict__") else item for item in listed]
    given, new_values = dict(ranges or {}), dict(updates or {})
    for variable in (*results, *given):
        if not isinstance(variable, Variable):
            raise TypeError(f"audit takes symbolic variables as outputs and as keys of ranges, not {variable!r:.80}.")
    for target in new_values:
        if not isinstance(target, SharedVariable):
            raise TypeError(f"Only shared variables can be updated, and {target!r:.80} is not one.")
    results += [as_variable(value) for value in new_values.values()]

    for variable in given:
        if variable.owner is not None:
            raise ValueError(
                f"Only inputs and shared variables can be given a range, and {describe(variable)} is neither."
            )
    inputs = [v for v in dict.fromkeys([*leaves(results), *new_values]) if not isinstance(v, Constant)]
    graph = Prepared(Graph(inputs, results), Settings.from_config()).stabilized
    new_values = dict(zip(new_values, graph.outputs[len(listed) :], strict=True))
    return audit_graph(graph, given, new_values)
