"""`grad`: checks what it is asked at once, and leaves the differentiating until the graph is compiled."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from symgraph.flags import config
from symgraph.gradient.deferred import Request
from symgraph.gradient.errors import DisconnectedInputError, DisconnectedType, NullType, NullTypeGradError
from symgraph.gradient.expansion import expand_gradients
from symgraph.gradient.reach import ZERO, Status, reach
from symgraph.gradient.step import gradient_dtype
from symgraph.graph import (
    Graph,
    Variable,
    current_origin,
    describe,
    evaluate_graph,
    inheriting,
    is_float,
    leaves,
    locate,
    upcast,
)
from symgraph.graph.compound import Compound, parts_of
from symgraph.graph.nested import map_leaves
from symgraph.graph.op import test_value
from symgraph.graph.traversal import mentioning
from symgraph.ops.constants import as_variable
from symgraph.ops.scalar.casts import cast
from symgraph.ops.views import with_pattern, zeros_like

# Programs call `grad` once for each parameter of one cost. Its graph is walked only for the first.
_reached_from: WeakKeyDictionary[Variable, tuple[frozenset[Variable], dict[Variable, Status]]] = WeakKeyDictionary()


def grad(
    cost: Variable | None,
    wrt: Any,
    consider_constant: Iterable[Variable] | None = None,
    disconnected_inputs: str = "raise",
    add_names: bool = True,
    known_grads: Mapping[Variable, Any] | None = None,
    return_disconnected: str = "zero",
    null_gradients: str = "raise",
) -> Any:
    """The gradient of the scalar `cost` with respect to `wrt`, in the same structure as `wrt`.

    Parameters
    ----------
    cost
        A scalar. It can be None if there are `known_grads`.
    wrt
        A variable, a list or tuple of them, or a dict of them. A dict can hold further dicts, lists and tuples.
    consider_constant
        Variables that the gradient does not go back through.
    disconnected_inputs
        "raise", "warn" or "ignore", for a result that does not depend on `wrt`.
    add_names
        Whether each gradient is named after the cost and its variable.
    known_grads
        A dict of gradients for some variables, to go back from.
    return_disconnected
        What a disconnected gradient is: "zero", "None" or "Disconnected".
    null_gradients
        For an undefined gradient, whether to "raise", or to "return" a variable of NullType.

    Examples
    --------
    >>> w = symgraph.shared(3.0)
    >>> T.grad(w**2, {"w": w})["w"].eval()
    array(6.)
    """
    _check_choice("disconnected_inputs", disconnected_inputs, ("raise", "warn", "ignore"))
    _check_choice("return_disconnected", return_disconnected.lower(), ("zero", "none", "disconnected"))
    _check_choice("null_gradients", null_gradients, ("raise", "return"))
    given = as_variables(wrt, "wrt")
    request = _request(cost, known_grads, parts_of(as_variables(consider_constant or (), "consider_constant")))
    variables = [v.differentiable_part(request.ends) if isinstance(v, Compound) else v for v in given]
    statuses = _statuses(request)
    # A constant that the gradient never meets must not become something that the function needs.
    request = request._replace(constants=tuple(v for v in request.constants if v in statuses or v in request.costs))

    results: dict[Variable, Variable | None] = {}
    deferred = {}
    origin = current_origin().differentiated()
    for variable in variables:
        status = request.costs[0].dtype if variable in request.costs else statuses.get(variable)
        if status is None:
            _report_disconnected(variable, disconnected_inputs)
            kinds = {"zero": _zeros(variable), "none": None, "disconnected": DisconnectedType()()}
            results[variable] = kinds[return_disconnected.lower()]
        elif isinstance(status, NullTypeGradError) and null_gradients == "return":
            results[variable] = NullType(str(status))()
        elif isinstance(status, Exception):
            raise status
        else:
            # Zeros are deferred too, so that a function of them still counts as using the cost's inputs.
            if status == ZERO or not is_float(status):
                status = gradient_dtype(variable)
            dtype = upcast(status, variable.dtype) if variable.dtype.is_float else status
            with inheriting(origin):
                results[variable] = deferred[variable] = request._replace(wrt=(variable,)).deferred(dtype)
    if config.compute_test_value != "off":
        compute_test_values(list(deferred.values()))

    for variable, result in results.items():
        if add_names and result is not None and cost is not None and cost.name and variable.name:
            result.name = f"(d{cost.name}/d{variable.name})"
    return like_given(wrt, [_placed(results[part], whole) for part, whole in zip(variables, given, strict=True)])


def _placed(gradient: Variable | None, variable: Variable) -> Variable | None:
    """The gradient for a sparse matrix's values goes where those are stored."""
    if isinstance(variable, Compound) and gradient is not None and gradient.type.ndim == 1:
        return variable.on_parts([gradient, *variable.parts[1:]])
    return gradient


def _is_tree(given: Any) -> bool:
    """Whether it is a dict of parameters. One whose keys are variables stands for those keys."""
    return isinstance(given, Mapping) and not any(isinstance(key, Variable) for key in given)


def as_variables(given: Any, role: str) -> list[Variable]:
    """A variable, any iterable of them, or the values of a nested dict, as a list."""
    items = [given] if isinstance(given, Variable) or _is_tree(given) or not isinstance(given, Iterable) else given
    variables: list[Variable] = []
    for item in items:
        if _is_tree(item):
            map_leaves(variables.append, item)
        else:
            variables.append(item)
    for variable in variables:
        if not isinstance(variable, Variable):
            raise TypeError(
                f"{role} must be a variable or a list of variables, but holds {variable!r:.80}. "
                "Make each parameter with symgraph.shared, and use that variable both in the cost and here."
            )
    return variables


def like_given(given: Any, results: Sequence[Any]) -> Any:
    """`results` as one item, a dict, a tuple or a list, whichever `given` is."""
    if isinstance(given, Variable):
        return results[0]
    if _is_tree(given) or (isinstance(given, list | tuple) and any(map(_is_tree, given))):
        remaining = iter(results)
        return map_leaves(lambda _: next(remaining), given)
    return tuple(results) if isinstance(given, tuple) else list(results)


def _check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def _request(cost: Any, known_grads: Mapping[Variable, Any] | None, constants: Sequence[Variable]) -> Request:
    if cost is None and known_grads is None:
        raise ValueError("grad needs a cost, or known_grads to go back from.")
    if cost is not None and not isinstance(cost, Variable):
        raise TypeError(f"The cost must be a scalar variable, not {cost!r:.80}.")
    if cost is not None and cost.ndim != 0:
        raise TypeError(
            f"The cost must be a scalar, but {describe(cost)} is a {cost.type}. Take its sum() or mean(), "
            f"or use jacobian.{locate(current_origin())}"
        )
    known = {}
    for variable, given in (known_grads or {}).items():
        as_variables([variable], "Each key of known_grads")
        seed = as_variable(given)
        if isinstance(seed.type, NullType):
            raise NullTypeGradError(seed.type.why_null)
        if isinstance(seed.type, DisconnectedType):
            continue
        if seed.ndim != variable.ndim:
            raise ValueError(
                f"The known gradient of {describe(variable)} must have its {variable.ndim} dimensions, "
                f"but {describe(seed)} has {seed.ndim}."
            )
        if not seed.dtype.is_float:
            seed = cast(seed, gradient_dtype(variable))
        known[variable] = with_pattern(seed, variable.broadcastable)
    costs = () if cost is None or cost in (known_grads or {}) else (cost,)
    return Request(costs, tuple(known), tuple(known.values()), (), tuple(constants))


def _statuses(request: Request) -> dict[Variable, Status]:
    constants = frozenset(request.constants)
    seeds: dict[Variable, Status] = {cost: cost.dtype if cost.dtype.is_float else ZERO for cost in request.costs}
    seeds.update((variable, seed.dtype) for variable, seed in zip(request.known, request.seeds, strict=True))
    if request.known or not request.costs:
        return reach(seeds, constants)
    (cost,) = request.costs
    if cost not in _reached_from or _reached_from[cost][0] != constants:
        statuses = reach(seeds, constants)
        del statuses[cost]  # or the entry would keep its own key alive
        _reached_from[cost] = constants, statuses
    return _reached_from[cost][1]


def _zeros(variable: Variable) -> Variable:
    with inheriting(current_origin().differentiated()):
        return mentioning(zeros_like(variable, gradient_dtype(variable)), variable)


def _report_disconnected(variable: Variable, action: str) -> None:
    subject, advice = describe(variable), "Leave it out, or pass disconnected_inputs='ignore'."
    if variable.owner is not None:
        if variable.name is None and variable.owner.primitive.is_relabelling:
            subject = f"this view of {subject}"
        advice = "An expression that is typed twice is two variables: pass the one that the cost was built from."
    message = (
        f"The cost does not depend on {subject}, other than through a shape, an index or a variable that is held "
        f"constant. {advice}{locate(current_origin())}"
    )
    if action == "raise":
        raise DisconnectedInputError(message)
    if action == "warn":
        warnings.warn(message, stacklevel=3)


def compute_test_values(outputs: Sequence[Variable]) -> None:
    expanded = expand_gradients(Graph([], outputs)).outputs
    values = {leaf: value for leaf in leaves(expanded) if (value := test_value(leaf)) is not None}
    if len(values) == len(leaves(expanded)):
        results = evaluate_graph(Graph(values, expanded), [np.asarray(value) for value in values.values()])
        for output, result in zip(outputs, results, strict=True):
            output.tag.test_value = result
