"""`scan`: turns taps, shared variables and captured variables into the plain states and invariants of `Scan`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symgraph.control.bodies import closed, descendants, free_variables
from symgraph.control.open_loop import OpenLoop, StepInput
from symgraph.control.transient import Deferred, deferred_ops
from symgraph.control.updates import OrderedUpdates, until
from symgraph.flags import config
from symgraph.graph import (
    Graph,
    MissingInputError,
    Op,
    SharedVariable,
    Variable,
    at_caller,
    describe,
    leaves,
    rebuild,
    toposort,
)
from symgraph.graph.compound import Compound, parts_of
from symgraph.graph.dtypes import INTEGER_DTYPES
from symgraph.graph.op import test_value, widened_to
from symgraph.graph.precision import explain_widening
from symgraph.graph.traversal import as_written, mentioning
from symgraph.ops.constants import as_variable, constant
from symgraph.ops.scalar.casts import cast, with_pinned
from symgraph.ops.scalar.logic import minimum
from symgraph.ops.slicing import flip, take_slice
from symgraph.ops.views import length_of, with_pattern


def scan(
    fn: Callable[..., Any],
    sequences: Any = None,
    outputs_info: Any = None,
    non_sequences: Any = None,
    n_steps: Any = None,
    truncate_gradient: int = -1,
    go_backwards: bool = False,
    mode: Any = None,
    name: str | None = None,
    profile: Any = False,
    allow_gc: Any = None,
    strict: bool = False,
    return_list: bool = False,
) -> tuple[Any, OrderedUpdates]:
    """Build a loop that carries values from step to step, and can be differentiated.

    Parameters
    ----------
    fn
        The step. It is called once, with a row of each sequence, the earlier values of each output that is fed back,
        and the non-sequences. It returns the step's outputs, and may add a dict of updates and an `until`. It may use
        outer variables too. A random variable that it uses is drawn afresh at each step, unless it comes in through
        `non_sequences`.
    sequences
        Tensors to go through row by row. `dict(input=x, taps=[-1, 0])` gives several rows at each step.
    outputs_info
        For each output, its initial value, or None if it is not fed back. With `dict(initial=x, taps=[-2, -1])` the
        step gets several earlier values, and `x` has a row for each step back.
    non_sequences
        Values that every step gets whole.
    n_steps
        The number of steps. The default is the length of the shortest sequence.
    truncate_gradient
        How many of the last steps the gradient goes back through, or -1 for all.
    go_backwards
        Whether to read the sequences from their ends. The outputs are in the order of the steps.
    name
        A name for the loop.
    strict
        Whether to refuse shared variables that are not among the non-sequences.
    return_list
        Whether a single output is returned in a list too.
    mode, profile, allow_gc
        These are accepted for Theano's programs and have no effect: a loop is compiled with the function around it.

    Returns
    -------
    outputs
        The outputs of all steps, stacked along a new first axis.
    updates
        The updates that the steps make, to pass on to `function`.

    Examples
    --------
    >>> x = T.dvector("x")
    >>> totals, updates = symgraph.scan(lambda row, total: total + row, sequences=x, outputs_info=np.float64(0))
    >>> totals.eval({x: [1, 2, 3]})
    array([1., 3., 6.])
    """
    outer_rows = [tap for given in listed(sequences) for tap in _sequence_taps(given, go_backwards)]
    steps = _count_steps(n_steps, [sequence for sequence, _ in outer_rows])
    rows = [row_of(sequence, label) for sequence, label in outer_rows]
    feedbacks = [_feedback(info, position) for position, info in enumerate(listed(outputs_info))]
    fixed = [value if isinstance(value, Compound) else as_variable(value) for value in listed(non_sequences)]

    while True:
        earlier = [state for feedback in feedbacks if feedback for state in feedback.tapped()]
        outputs, updates, condition = sort_returned(_call_step(fn, rows, earlier, fixed))
        if not any([feedback.widen_for(x) for feedback, x in zip(feedbacks, outputs, strict=False) if feedback]):
            break
    if feedbacks and len(feedbacks) != len(outputs):
        raise _error(
            ValueError,
            f"The step returned {len(outputs)} outputs, but outputs_info has {len(feedbacks)} entries. "
            "Give one for each output: None for an output that is not fed back.",
        )

    initials, states, new_states = [], [], []
    for position, feedback in enumerate(feedbacks):
        if feedback is not None:
            outputs[position] = feedback.fitted(outputs[position], position)
            initials += feedback.initials
            states += feedback.states
            new_states += [*feedback.states[1:], outputs[position]]

    given = {variable for variable in parts_of(fixed) if not isinstance(variable, SharedVariable)}
    _add_default_updates(updates, [*outputs, *condition], given)
    results = [*new_states, *updates.values(), *outputs, *condition]
    results = with_pinned(results, [*new_states, *updates.values()], given)
    if strict:
        _check_listed(results, {*parts_of(fixed), *updates})
    changing = [*rows, *states, *updates]
    loop = OpenLoop(
        n_sequences=len(rows),
        n_states=len(states) + len(updates),
        until=bool(condition),
        truncate_gradient=max(int(truncate_gradient), -1),
        name=None if name is None else str(name),
    )
    feeds = [steps, *(sequence for sequence, _ in outer_rows), *initials, *updates]
    read = as_written([*outputs, *condition, *updates.values()], dict.fromkeys(given))
    operands = [*feeds, *(variable for variable in read if isinstance(variable, SharedVariable)), *fixed]
    made = [mentioning(result, *operands) for result in _apply(loop, feeds, changing, results, given)]
    finals, stacks = made[len(states) : loop.n_states], made[loop.n_states :]
    final_updates = OrderedUpdates(zip(updates, finals, strict=True))
    if return_list or len(stacks) > 1:
        return list(stacks), final_updates
    return (stacks[0] if stacks else None), final_updates


def _error(kind: type[Exception], message: str) -> Exception:
    return kind(at_caller(message))


def _call_step(fn: Callable[..., Any], rows: list[Variable], earlier: list[Variable], fixed: list[Variable]) -> Any:
    try:
        return fn(*rows, *earlier, *fixed)
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:  # it comes from inside the step
            raise
        raise _error(
            TypeError,
            f"{error}. The step is called with {len(rows)} rows of sequences, then {len(earlier)} earlier outputs "
            f"(none for a None in outputs_info), then {len(fixed)} non-sequences.",
        ) from None


def listed(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _taps(info: Mapping[str, Any], default: int) -> list[int]:
    taps = listed(info.get("taps")) or [default]
    if not all(isinstance(tap, int | np.integer) for tap in taps):
        raise _error(TypeError, f"Taps must be integers, not {taps}.")
    return [int(tap) for tap in taps]


def _label(name: str | None, tap: int) -> str | None:
    return None if name is None else f"{name}[t{tap:+d}]" if tap else f"{name}[t]"


def _sequence_taps(given: Any, go_backwards: bool) -> list[tuple[Variable, str | None]]:
    """For each tap, the view of the sequence whose row t it reads at step t, and a name for that row."""
    info = given if isinstance(given, Mapping) else {"input": given}
    if "input" not in info:
        raise _error(ValueError, f"A sequence given as a dict needs the key 'input', but has {list(info)}.")
    sequence, taps = as_variable(info["input"]), _taps(info, 0)
    if sequence.ndim == 0:
        raise _error(
            ValueError, f"A sequence needs rows, but {describe(sequence)} is a scalar. Put it among the non_sequences."
        )
    first, last = min(*taps, 0), max(*taps, 0)
    views = []
    for tap in taps:
        view = sequence if first == last else take_slice(sequence, [slice(tap - first or None, tap - last or None)])
        views.append((flip(view, 0) if go_backwards else view, _label(sequence.name, tap)))
    return views


def _count_steps(n_steps: Any, sequences: Sequence[Variable]) -> Variable:
    if n_steps is None:
        if not sequences:
            raise _error(ValueError, "scan cannot tell how many steps to take. Give it a sequence or n_steps.")
        return minimum(*(length_of(sequence, 0) for sequence in sequences))
    steps = as_variable(n_steps)
    if steps.ndim != 0 or steps.dtype not in INTEGER_DTYPES:
        raise _error(ValueError, f"n_steps must be an integer scalar, but {describe(steps)} is a {steps.type}.")
    return cast(steps, "int64")


def row_of(sequence: Variable, name: str | None) -> Variable:
    row = sequence.type.clone(broadcastable=sequence.broadcastable[1:])(name)
    if config.compute_test_value != "off" and (value := test_value(sequence)) is not None and len(value):
        row.tag.test_value = value[0]
    return row


def _stand_in(variable: Variable, name: str | None) -> Variable:
    stand_in = variable.type(name)
    if config.compute_test_value != "off" and (value := test_value(variable)) is not None:
        stand_in.tag.test_value = value
    return stand_in


@dataclass
class _Feedback:
    """An output that later steps read. It takes one state for each step back, oldest first."""

    taps: list[int]
    initials: list[Variable]
    states: list[Variable]
    is_literal: bool  # the initial value is a Python float, which has no dtype of its own

    def tapped(self) -> list[Variable]:
        return [self.states[tap] for tap in self.taps]

    def widen_for(self, result: Variable) -> bool:
        """Widen a computed initial value of half precision to the step's result, and say if the step must be redone."""
        initials = [widened_to(x, result.dtype) for x in self.initials]
        if initials == self.initials:
            return False
        self.states = [_stand_in(x, old.name) for x, old in zip(initials, self.states, strict=True)]
        self.initials = initials
        return True

    def fitted(self, result: Variable, position: int) -> Variable:
        state = self.states[-1]
        result = widened_to(result, state.dtype)
        if self.is_literal and np.can_cast(result.dtype, state.dtype):
            result = cast(result, state.dtype)
        if (result.dtype, result.ndim) != (state.dtype, state.ndim):
            advice = "Cast one to the other's dtype."
            if result.ndim > state.ndim:
                advice = "Give outputs_info a value with the shape of one step's output, such as T.zeros((batch, n))."
            elif result.ndim < state.ndim:
                advice = "The initial value has a leading axis of steps only if the taps reach further back than -1."
            raise _error(
                ValueError,
                f"Output {position} of the step, {describe(result)}, is a {result.type}, but it is fed back as "
                f"{describe(self.initials[-1])}, a {state.type}. {advice}" + explain_widening(result, state),
            )
        return with_pattern(result, state.broadcastable)


def _feedback(given: Any, position: int) -> _Feedback | None:
    info = given if isinstance(given, Mapping) else {"initial": given}
    value = info.get("initial")
    if value is None:
        if info.get("taps"):
            raise _error(ValueError, f"Entry {position} of outputs_info has taps, so it needs an 'initial' value.")
        return None
    taps = _taps(info, -1)
    if max(taps) >= 0 or len(set(taps)) != len(taps):
        raise _error(ValueError, f"The taps of an output must be negative and distinct, but got {taps}.")
    is_literal = type(value) is float
    initial = constant(value, dtype="floatX") if is_literal else as_variable(value)
    depth = -min(taps)
    if depth > 1 and initial.ndim == 0:
        raise _error(ValueError, f"With taps {taps}, the initial value {describe(initial)} needs {depth} rows.")
    initials = [initial] if depth == 1 else [take_slice(initial, [row]) for row in range(depth)]
    states = [_stand_in(variable, _label(initial.name, row - depth)) for row, variable in enumerate(initials)]
    return _Feedback(taps, initials, states, is_literal)


def _is_updates(item: Any) -> bool:
    if isinstance(item, Mapping):
        return True
    return (
        isinstance(item, list | tuple)
        and len(item) > 0
        and all(isinstance(p, list | tuple) and len(p) == 2 and isinstance(p[0], SharedVariable) for p in item)
    )


def sort_returned(returned: Any) -> tuple[list[Variable], dict[Variable, Variable], list[Variable]]:
    """The outputs, the updates, and the stop condition if there is one."""
    outputs: list[Variable] = []
    updates: dict[Variable, Variable] = {}
    condition: list[Variable] = []

    def sort(item: Any) -> None:
        if isinstance(item, until):
            if condition:
                raise _error(ValueError, "A step can return only one until. Join the conditions with |.")
            condition.append(item.condition)
        elif _is_updates(item):
            for variable, value in item.items() if isinstance(item, Mapping) else item:
                if variable in updates:
                    raise _error(ValueError, f"The step returned two updates for {describe(variable)}.")
                updates[variable] = _fitted_update(variable, value)
        elif isinstance(item, list | tuple):
            for part in item:
                sort(part)
        elif item is None:
            raise _error(ValueError, "The step returned None. It must return its outputs, or a dict of updates.")
        else:
            outputs.append(as_variable(item))

    sort(returned)
    return outputs, updates, condition


def _fitted_update(variable: Any, value: Any) -> Variable:
    if not isinstance(variable, SharedVariable):
        raise _error(TypeError, f"Only a shared variable can be updated, but the step updates {variable!r}.")
    new = widened_to(value, variable.dtype) if isinstance(value, Variable) else constant(variable.type.filter(value))
    if (new.dtype, new.ndim) != (variable.dtype, variable.ndim):
        raise _error(
            TypeError,
            f"{describe(variable)} is a {variable.type}, but its update, {describe(new)}, is a {new.type}."
            + explain_widening(new, variable),
        )
    return with_pattern(new, variable.broadcastable)


def _add_default_updates(updates: dict[Variable, Variable], outputs: Sequence[Variable], given: set[Variable]) -> None:
    """A shared variable with a default update, such as a random stream's state, advances at every step."""
    unsearched = [*outputs, *updates.values()]
    while unsearched:
        found = [leaf for leaf in leaves(unsearched, stop=given) if leaf not in updates]
        more: dict[Variable, Variable] = {
            leaf: _fitted_update(leaf, leaf.default_update)
            for leaf in found
            if isinstance(leaf, SharedVariable) and leaf.default_update is not None
        }
        updates.update(more)
        unsearched = list(more.values())


def _check_listed(results: Sequence[Variable], listed: set[Variable]) -> None:
    for leaf in leaves(results, stop=listed):
        if isinstance(leaf, SharedVariable) and leaf not in listed:
            raise _error(
                MissingInputError,
                f"The step uses the shared variable {describe(leaf)}. With strict=True, list it in non_sequences.",
            )


def _apply(
    loop: OpenLoop, feeds: list[Variable], changing: list[Variable], results: list[Variable], given: set[Variable]
) -> list[Variable]:
    """The final states and the stacks. Work that no step changes stays outside the loop."""
    nodes = toposort(results, stop=given)
    inside = descendants(nodes, changing)
    held = [node for node in nodes if node.out in inside]
    own = len(held)
    for node in held:  # grows as it goes
        if isinstance(node.op, Deferred):
            spanned = [inner for inner in node.op.spanned(node) if inner.out not in inside]
            inside.update(output for inner in spanned for output in inner.outputs)
            held += spanned
    invariants = free_variables(held, results, inside)
    op: Op = loop
    if len(held) == own:
        op, inputs = loop.around(closed([*changing, *invariants], results)), invariants
    else:
        new = {variable: StepInput(variable.type).make_node().out for variable in changing}
        inputs = list(rebuild(Graph(invariants, [*changing, *results]), new=new).outputs)
    if config.compute_test_value != "off" and (deferred := deferred_ops(Graph([], results))):
        outputs = op.make_node(*feeds, *inputs).outputs
        if any(inner.compute_test_values(outputs) for inner in deferred):
            return outputs
    return op(*feeds, *inputs, return_list=True)
