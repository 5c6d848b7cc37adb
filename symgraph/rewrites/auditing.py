"""`symgraph.audit`: the audit of a graph as it will run, which is after the stability rules."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from symgraph.analysis.audit import Finding, audit_graph
from symgraph.analysis.ranges import Ranges
from symgraph.gradient import clone
from symgraph.graph import Constant, Graph, SharedVariable, Variable, inheriting, leaves, toposort
from symgraph.graph.interval import limits
from symgraph.ops.constants import as_variable
from symgraph.ops.scalar.casts import cast
from symgraph.ops.scalar.logic import clip
from symgraph.rewrites.pipeline import Settings, prepare

__all__ = ["audit"]


def audit(
    outputs: Any, *, updates: Any = None, ranges: Mapping[Variable, Any] | None = None, search: bool = True
) -> list[Finding]:
    """The expressions whose value or gradient can become NaN or Inf, each with `filename`, `lineno` and `message`.

    `outputs` and `updates` are as for `function`. `ranges` maps variables to `(lo, hi)`. Any other input is finite,
    but of unknown size and perhaps empty. With `search`, the graph is run on made-up inputs, which gives findings a
    `witness` and rules out those that only the intervals suggest. Without it, all that is not proved safe is listed.
    """
    results, given, new_values = _variables(outputs), dict(ranges or {}), dict(updates or {})
    for target in new_values:
        if not isinstance(target, SharedVariable):
            raise TypeError(f"Only shared variables can be updated, and {target!r:.80} is not one.")
    results += [as_variable(value) for value in new_values.values()]

    Ranges(given)  # checks them
    has_clips = any(variable.owner is not None for variable in given)
    # The rules rebuild intermediate results, so the range of one is put into the graph, as a clip. Going backwards
    # leaves those that are still to do as they were.
    for node in reversed(toposort(results)):
        for variable in filter(given.__contains__, node.outputs):
            bounds = Ranges({variable: given.pop(variable)}).of(variable)
            lo, hi = (end if abs(end) < limits(variable.dtype).hi else end * math.inf for end in bounds[:2])
            with inheriting(node.origin):
                clipped = cast(clip(variable, lo, hi), variable.dtype)
            results = clone(results, replace={variable: clipped})

    inputs = [v for v in dict.fromkeys([*leaves(results), *new_values]) if not isinstance(v, Constant)]
    stages = prepare(Graph(inputs, results), Settings.from_config())
    findings = audit_graph(stages.stabilized, stages.written, given, list(new_values), search)
    # A run that went through those clips says nothing certain of the user's graph.
    return [replace(finding, witness=None) for finding in findings] if has_clips else findings


def _variables(outputs: Any) -> list[Variable]:
    if isinstance(outputs, Mapping):
        outputs = list(outputs.values())
    items = [] if outputs is None else outputs if isinstance(outputs, list | tuple) else [outputs]
    variables = [item if isinstance(item, Variable) else getattr(item, "variable", item) for item in items]  # an Out
    for variable in variables:
        if not isinstance(variable, Variable):
            raise TypeError(f"audit takes symbolic variables, as `function` does, and not {variable!r:.80}.")
    return variables
