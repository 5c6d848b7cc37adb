"""`theano.gof`: walking graphs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from symgraph.control import equal_computations
from symgraph.flags import config
from symgraph.gradient import clone
from symgraph.graph import Apply, Variable, describe, toposort
from symgraph.graph.op import test_value

__all__ = [
    "MethodNotDefined",
    "ParamsType",
    "ancestors",
    "get_debug_values",
    "get_test_value",
    "inputs",
    "io_toposort",
    "is_same_graph",
    "list_of_nodes",
    "ops",
    "orphans",
    "variables",
]


class MethodNotDefined(Exception):
    """Raised by an Op's optional methods, to say that they do not apply."""


class ParamsType:
    """Describes the parameters of an Op's C code. symgraph calls `perform`, so it only keeps them."""

    def __init__(self, **fields: Any) -> None:
        self.fields = fields


def ancestors(variable_list: Iterable[Variable], blockers: Iterable[Variable] | None = None) -> list[Variable]:
    """The variables and all that they depend on, depth first and from left to right."""
    stop = set(blockers or ())
    found: dict[Variable, None] = {}
    pending = list(variable_list)[::-1]
    while pending:
        variable = pending.pop()
        if variable not in found:
            found[variable] = None
            if variable.owner is not None and variable not in stop:
                pending += reversed(variable.owner.inputs)
    return list(found)


def inputs(variable_list: Iterable[Variable], blockers: Iterable[Variable] | None = None) -> list[Variable]:
    """The ancestors that have no owner: inputs, shared variables and constants."""
    return [variable for variable in ancestors(variable_list, blockers) if variable.owner is None]


def io_toposort(
    inputs: Iterable[Variable], outputs: Iterable[Variable], orderings: Any = None, clients: Any = None
) -> list[Apply]:
    """The nodes between `inputs` and `outputs`, each after those that it reads."""
    if orderings or clients is not None:
        raise NotImplementedError("symgraph's io_toposort takes no orderings or clients.")
    return toposort(outputs, set(inputs))


list_of_nodes = io_toposort


def ops(i: Iterable[Variable], o: Iterable[Variable]) -> set[Apply]:
    return set(io_toposort(i, o))


def variables(i: Iterable[Variable], o: Iterable[Variable]) -> list[Variable]:
    return ancestors(o, i)


def orphans(i: Iterable[Variable], o: Iterable[Variable]) -> list[Variable]:
    given = set(i)
    return [variable for variable in inputs(o, given) if variable not in given]


def is_same_graph(var1: Variable, var2: Variable, givens: Mapping[Variable, Variable] | None = None) -> bool:
    """Whether two variables are the same expression, once `givens` are put into both."""
    if givens:
        var1, var2 = clone([var1, var2], replace=givens)
    return equal_computations([var1], [var2])


def get_test_value(v: Any) -> np.ndarray:
    value = test_value(v) if isinstance(v, Variable) else np.asarray(v)
    if value is None:
        raise AttributeError(f"{describe(v)} has no test value.")
    return value


def get_debug_values(*args: Any) -> list[Any]:
    """A list to loop over: empty unless test values are on and all of `args` have one."""
    if config.compute_test_value == "off":
        return []
    try:
        values = [get_test_value(argument) for argument in args]
    except AttributeError:
        if config.compute_test_value == "raise":
            raise
        return []
    return values if len(values) == 1 else [tuple(values)]
