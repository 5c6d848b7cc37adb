"""From the arguments of `function` to a closed graph: inputs, givens and updates are checked and resolved here."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from symgraph.compile.io import In, Out
from symgraph.flags import config
from symgraph.gradient import clone, expand_gradients
from symgraph.graph import (
    Constant,
    Graph,
    MissingInputError,
    SharedVariable,
    Variable,
    describe,
    leaves,
    locate,
    toposort,
)
from symgraph.graph.compound import Compound, compounds_among, paired_parts, parts_of, regrouped
from symgraph.graph.dtypes import FLOAT32, FLOAT64
from symgraph.graph.forking import cached_property
from symgraph.graph.op import widened_to
from symgraph.graph.origin import user_stacklevel
from symgraph.graph.precision import explain_float64
from symgraph.graph.state import Container
from symgraph.graph.traversal import as_written
from symgraph.ops.constants import as_variable
from symgraph.ops.scalar.casts import with_pinned

Updates = dict[SharedVariable, Variable]
Givens = list[tuple[Variable, Any]]


class UnusedInputError(Exception):
    """An input of a function affects none of its outputs and updates."""


@dataclass(frozen=True)
class Definition:
    """What a function computes. An input's default, if it has one, is a shared variable of its own."""

    inputs: list[In]
    outputs: list[Out]
    updates: Updates
    # How results are returned: "one" array, a "list", or a dict with these keys.
    packing: str | tuple[Any, ...]
    # `inputs` and `outputs` list the parts of a compound variable. These have it whole, by its first part's position.
    compound_inputs: dict[int, Compound] = field(default_factory=dict)
    compound_outputs: dict[int, Compound] = field(default_factory=dict)

    @property
    def arguments(self) -> list[In]:
        """The inputs as the caller passes them."""
        return regrouped(self.inputs, self.compound_inputs, lambda v, parts: replace(parts[0], variable=v))

    @property
    def results(self) -> list[Out]:
        """The outputs as the caller gets them."""
        return regrouped(self.outputs, self.compound_outputs, lambda v, parts: Out(v))

    @cached_property
    def graph(self) -> Graph:
        """Inputs: the arguments, then the shared variables. Outputs: the results, then the updates."""
        outputs = [*(output.variable for output in self.outputs), *self.updates.values()]
        outputs = with_pinned(outputs, list(self.updates.values()))
        state = [variable for variable in leaves(outputs) if isinstance(variable, SharedVariable)]
        return Graph([*(entry.variable for entry in self.inputs), *dict.fromkeys([*state, *self.updates])], outputs)

    def to_state(self) -> dict[str, Any]:
        """For a pickle. The expressions go into one graph, so that their nodes are listed once."""
        return {
            "graph": Graph(self.updates, [*(output.variable for output in self.outputs), *self.updates.values()]),
            "inputs": [vars(entry) for entry in self.inputs],
            "on_device": [output.on_device for output in self.outputs],
            "packing": self.packing,
            "compounds": (self.compound_inputs, self.compound_outputs),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Definition:
        graph, count = state["graph"], len(state["on_device"])
        outputs = [Out(v, on_device=flag) for v, flag in zip(graph.outputs[:count], state["on_device"], strict=True)]
        updates = dict(zip(graph.inputs, graph.outputs[count:], strict=True))
        inputs = [In(**fields) for fields in state["inputs"]]
        return cls(inputs, outputs, updates, state["packing"], *state.get("compounds", ()))

    def with_shared(self, swap: Mapping[Any, Any]) -> Definition:
        """The same computation on other shared variables of the same types."""
        count = len(self.outputs)
        results = clone(self.graph.outputs, replace=swap) if swap else self.graph.outputs
        inputs = [replace(entry, value=swap.get(entry.value, entry.value)) for entry in self.inputs]
        outputs = [replace(old, variable=new) for old, new in zip(self.outputs, results[:count], strict=True)]
        updates = {swap.get(target, target): new for target, new in zip(self.updates, results[count:], strict=True)}
        return replace(self, inputs=inputs, outputs=outputs, updates=updates)

    def swapped(self, swap: Mapping[SharedVariable, SharedVariable]) -> Definition:
        """`with_shared`, for a user's `swap`. The defaults of inputs are copied."""
        ours = {v.container: v for v in self.graph.inputs if isinstance(v, SharedVariable)}
        parts = {part for old in swap if isinstance(old, Compound) for part in old.parts[1:]}
        swap = {old: new for old, new in paired_parts(swap.items()) if old not in parts or old.container in ours}
        for old, new in swap.items():
            if not isinstance(old, SharedVariable) or old.container not in ours:
                raise ValueError(f"Cannot swap {old!r:.80}: it is not a shared variable of this function.")
            if not isinstance(new, SharedVariable) or new.type != old.type:
                raise TypeError(f"{describe(old)} can only be swapped for a shared {old.type}, not for {new!r:.80}.")
        defaults = {entry.value: _copy_of(entry.value) for entry in self.inputs if entry.value is not None}
        replacements = defaults | {ours[old.container]: new for old, new in swap.items()}
        _read_updates([(replacements.get(target, target), value) for target, value in self.updates.items()])
        return self.with_shared(replacements).with_storage_merged()

    def with_storage_merged(self) -> Definition:
        """With one variable for each storage, so that a shared variable and its clone never alias in a call."""
        first: dict[Any, SharedVariable] = {}
        state = [variable for variable in self.graph.inputs if isinstance(variable, SharedVariable)]
        clones = {v: first[v.container] for v in state if first.setdefault(v.container, v) is not v}
        return self.with_shared(clones) if clones else self


def _copy_of(variable: SharedVariable) -> SharedVariable:
    container = variable.container
    return SharedVariable(
        variable.type, variable.get_value(), variable.name, container.strict, container.allow_downcast
    )


def define(
    inputs: Any,
    outputs: Any,
    updates: Any,
    givens: Any,
    no_default_updates: Any,
    rebuild_strict: bool,
    allow_input_downcast: bool | None,
    on_unused_input: str | None,
) -> Definition:
    entries = _read_inputs(inputs, allow_input_downcast)
    results, packing = _read_outputs(outputs)
    compounds = compounds_among(e.variable for e in entries), compounds_among(r.variable for r in results)
    entries = [part for entry in entries for part in _parts_of_input(entry)]
    results = [replace(result, variable=part) for result in results for part in parts_of([result.variable])]
    own_updates = [(entry.value, entry.update) for entry in entries if entry.update is not None]
    explicit = _read_updates([*_pairs(updates, "updates"), *own_updates])
    replacements = _read_givens(givens, entries)
    # An intermediate result among the inputs cuts the graph there.
    cuts = {e.variable: e.variable.type(e.variable.name) for e in entries if e.variable.owner is not None}
    entries = [replace(entry, variable=cuts.get(entry.variable, entry.variable), update=None) for entry in entries]

    outputs = [result.variable for result in results]
    variables, all_updates = _gather(
        outputs,
        explicit,
        _chained([*cuts.items(), *replacements], rebuild_strict),
        _read_no_default_updates(no_default_updates),
        rebuild_strict,
    )
    results = [replace(result, variable=variable) for result, variable in zip(results, variables, strict=True)]
    definition = Definition(entries, results, all_updates, packing, *compounds).with_storage_merged()
    if missing := _missing(definition.graph):
        definition = _without_unneeded(definition, missing)
    action = config.on_unused_input if on_unused_input is None else on_unused_input
    written = partial(as_written, [*outputs, *explicit.values()], cuts | dict(replacements))
    _check_all_used(definition.graph, definition.arguments, action, written)
    return definition


def _read_inputs(inputs: Any, allow_downcast: bool | None) -> list[In]:
    if isinstance(inputs, Variable | In | str) or not isinstance(inputs, Iterable):
        raise TypeError(f"The inputs of a function must be a list, even for a single one: [{inputs!r}].")
    entries = [replace(item) if isinstance(item, In) else In(item, allow_downcast=allow_downcast) for item in inputs]
    for position, entry in enumerate(entries):
        variable = entry.variable
        if not isinstance(variable, Variable) or isinstance(variable, Constant):
            raise TypeError(f"Input {position} must be a symbolic variable, such as T.matrix(), not {variable!r:.80}.")
        if isinstance(variable, SharedVariable):
            raise TypeError(
                f"Input {position} is the shared variable {describe(variable)}. A function reads those by itself. "
                "To pass another value for it, use givens={shared_variable: an_input}."
            )
        if variable.is_compound and entry.value is not None:
            raise TypeError(
                f"{describe(variable)} is a {variable.type}, which takes no default. Use a shared variable."
            )
        if entry.allow_downcast is None:
            entry.allow_downcast = allow_downcast
        if isinstance(container := entry.value, Container):
            if container.type != variable.type or container.storage[0] is None:
                raise TypeError(f"The container for {describe(variable)} must hold a value that is a {variable.type}.")
            entry.value = SharedVariable(variable.type, container.get(), entry.name)
            entry.value.container = container
        if entry.value is not None and not isinstance(entry.value, SharedVariable):
            entry.value = SharedVariable(variable.type, entry.value, entry.name, entry.strict, entry.allow_downcast)
        if entry.update is not None and entry.value is None:
            raise TypeError(f"The input {describe(variable)} has an update, so it needs a first value: In(value=...).")
    for variable, count in Counter(entry.variable for entry in entries).items():
        if count > 1:
            raise UnusedInputError(f"{describe(variable)} is listed {count} times among the inputs. List it once.")
    return entries


def _parts_of_input(entry: In) -> list[In]:
    if not isinstance(entry.variable, Compound):
        return [entry]
    first, *others = entry.variable.replaceable_parts()
    if isinstance(first, Constant):
        raise TypeError(f"An input must be a symbolic variable, but {describe(entry.variable)} is a constant.")
    return [replace(entry, variable=first), *map(In, others)]


def _read_outputs(outputs: Any) -> tuple[list[Out], str | tuple[Any, ...]]:
    packing: str | tuple[Any, ...] = "list"
    if outputs is None:
        items = []
    elif isinstance(outputs, Mapping):
        items, packing = list(outputs.values()), tuple(outputs)
    elif isinstance(outputs, Variable | Out):
        items, packing = [outputs], "one"
    else:
        items = list(outputs) if isinstance(outputs, Iterable) and not hasattr(outputs, "shape") else [outputs]
    results = [item if isinstance(item, Out) else Out(item) for item in items]
    for position, result in enumerate(results):
        if not isinstance(result.variable, Variable):
            hint = " scan returns a pair: outputs, updates = scan(...)." if isinstance(result.variable, Mapping) else ""
            raise TypeError(f"Output {position} must be a symbolic variable, not {result.variable!r:.80}.{hint}")
    return results, packing


def _pairs(items: Any, role: str) -> list[tuple[Any, Any]]:
    if items is None:
        return []
    if isinstance(items, Mapping):
        return paired_parts(items.items())
    pairs = list(items) if isinstance(items, Iterable) and not isinstance(items, Variable) else [items]
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(f"{role} must be a dict or a list of (variable, expression) pairs, but has {pair!r:.80}.")
    return paired_parts(pairs)


def read_updates(updates: Any) -> Updates:
    """A user's dict or list of pairs, checked."""
    return _read_updates(_pairs(updates, "updates"))


def _read_updates(pairs: Sequence[tuple[Any, Any]]) -> Updates:
    updates: Updates = {}
    containers = set()
    for target, value in pairs:
        if not isinstance(target, SharedVariable):
            raise TypeError(
                f"Only shared variables can be updated, and {target!r:.80} is not one. "
                + (
                    "To update a part of one, write (w, T.set_subtensor(w[key], value))."
                    if isinstance(target, Variable)
                    else f"It is a {type(target).__name__}. The key must be the variable that symgraph.shared returned."
                )
            )
        if target.container in containers:
            raise ValueError(f"{describe(target)} has two updates. Combine them into one.{locate(target.origin)}")
        containers.add(target.container)
        updates[target] = _as_update(target, value)
    return updates


def _as_update(target: SharedVariable, value: Any) -> Variable:
    if not isinstance(value, Variable):
        try:
            return Constant(target.type, target.type.filter(value))
        except TypeError as error:
            if not isinstance(value, list | tuple):
                raise TypeError(f"Bad update for {describe(target)}: {error}{locate(target.origin)}") from None
        value = as_variable(value)
    value = widened_to(value, target.dtype)
    if value.type == target.type:
        return value
    message = (
        f"An update must have the same type as its shared variable, but {describe(target)} is a {target.type} "
        f"and its update is a {value.type}."
    )
    if {value.dtype, target.dtype} == {FLOAT32, FLOAT64}:
        raise TypeError(message + explain_float64(value if value.dtype == FLOAT64 else target))
    if value.dtype != target.dtype:
        message += f" Convert it with .astype('{target.dtype}')."
    elif value.ndim == target.ndim:
        message += " Use T.patternbroadcast on the update, or give shared() the argument broadcastable."
    raise TypeError(message + locate(value.owner.origin if value.owner else target.origin))


def _read_givens(givens: Any, entries: Sequence[In]) -> Givens:
    pairs = _pairs(givens, "givens")
    declared = {entry.variable for entry in entries}
    for variable, _ in pairs:
        if not isinstance(variable, Variable):
            raise TypeError(f"The keys of givens must be variables, not {variable!r:.80}.")
        if variable in declared:
            raise RuntimeError(f"{describe(variable)} is an input, so givens cannot replace it. Drop one of the two.")
    return pairs


def _chained(givens: Givens, strict: bool) -> Givens:
    """As in Theano, a replacement is itself subject to the ones before it, and may not need a later one."""
    chained: dict[Variable, Any] = {}
    needed: set[Variable] = set()
    for old, new in givens:
        if old in chained:
            raise AssertionError(f"givens replaces {describe(old)} twice.")
        if old in needed:
            raise AssertionError(f"givens replaces {describe(old)} after an entry that uses it. Put it first.")
        if isinstance(new, Variable):
            used = {new, *(variable for node in toposort([new], stop=chained) for variable in node.inputs)}
            needed |= used
            if earlier := {variable: chained[variable] for variable in used if variable in chained}:
                new = clone(new, replace=earlier, strict=strict)
        chained[old] = new
    return list(chained.items())


def _read_no_default_updates(value: Any) -> bool | set[Variable]:
    if isinstance(value, list | tuple | set):
        return set(value)
    if not isinstance(value, bool):
        raise TypeError(f"no_default_updates must be True, False or a list of shared variables, not {value!r:.80}.")
    return value


def _gather(
    outputs: list[Variable], explicit: Updates, givens: Givens, no_defaults: bool | set[Variable], strict: bool
) -> tuple[list[Variable], Updates]:
    """The outputs and all updates, with givens applied. A default update may bring in further shared variables."""
    updates = dict(explicit)
    while True:
        results = [*outputs, *updates.values()]
        if givens:
            results = clone(results, replace=givens, strict=strict)
        defaults = {} if no_defaults is True else _default_updates(results, updates, no_defaults or set())
        if not defaults:
            new_values = zip(updates, results[len(outputs) :], strict=True)
            return results[: len(outputs)], {target: _as_update(target, value) for target, value in new_values}
        updates |= defaults


def _default_updates(results: Sequence[Variable], updates: Updates, excluded: set[Variable]) -> Updates:
    updated = {target.container for target in updates}
    defaults: Updates = {}
    for variable in leaves(results):
        if isinstance(variable, SharedVariable) and variable.default_update is not None:
            if variable not in excluded and variable.container not in updated:
                updated.add(variable.container)
                defaults[variable] = _as_update(variable, variable.default_update)
    return defaults


def _missing(graph: Graph) -> list[Variable]:
    inputs = set(graph.inputs)
    read = dict.fromkeys([*graph.readers, *graph.outputs])
    return [v for v in read if v.owner is None and v not in inputs and not isinstance(v, Constant)]


def _without_unneeded(definition: Definition, missing: Sequence[Variable]) -> Definition:
    """A gradient holds its whole forward graph, but may read less of it. Anything else that is missing is an error."""
    graph = definition.graph
    needed = set(_missing(expand_gradients(graph)))
    for variable in missing:
        if variable in needed:
            message = f"The function needs {describe(variable)}, which is neither an input nor replaced by givens."
            if variable.origin.frames:
                message += f"\nIt was declared{locate(variable.origin)}"
            if variable in graph.readers:
                message += f"\nIt is used{locate(graph.readers[variable][0].origin)}"
            raise MissingInputError(message)
    return definition.with_shared({v: Constant(v.type, np.ones((1,) * v.ndim)) for v in missing})


def _check_all_used(
    graph: Graph, entries: Sequence[In], action: str, written: Callable[[], Iterable[Variable]]
) -> None:
    if action not in ("raise", "warn", "ignore"):
        raise ValueError(f"on_unused_input must be 'raise', 'warn' or 'ignore', not {action!r}.")
    used = {*graph.readers, *graph.outputs}
    if action != "ignore" and any(used.isdisjoint(parts_of([entry.variable])) for entry in entries):
        used.update(written())
    for position, entry in enumerate(entries):
        if action != "ignore" and used.isdisjoint(parts_of([entry.variable])):
            message = (
                f"Input {position}, {describe(entry.variable)}, affects no output or update. "
                f"Remove it, or pass on_unused_input='ignore'.{locate(entry.variable.origin)}"
            )
            if action == "raise":
                raise UnusedInputError(message)
            warnings.warn(message, stacklevel=user_stacklevel())
