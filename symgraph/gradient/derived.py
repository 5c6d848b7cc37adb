"""Jacobians, Hessians and their products with vectors, all made of `grad`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from symgraph.control.loop import row_of
from symgraph.control.transient import Alias
from symgraph.control.vectorizing import map_rows
from symgraph.gradient.errors import DisconnectedInputError
from symgraph.gradient.reverse import as_variables, grad, like_given
from symgraph.gradient.step import gradient_dtype
from symgraph.graph import Variable, at_caller, describe
from symgraph.ops.constants import as_variable
from symgraph.ops.scalar.arithmetic import mul
from symgraph.ops.scalar.casts import cast
from symgraph.ops.slicing import take_slice
from symgraph.ops.views import iota, length_of, lengths_of, reshape, zeros_like


def _paired(variables: Sequence[Variable], points: Any, role: str) -> dict[Variable, Variable]:
    """Each variable with its point. The points of a variable that is listed twice add up."""
    given = [as_variable(point) for point in (points if isinstance(points, list | tuple) else [points])]
    if len(given) != len(variables):
        raise ValueError(f"eval_points must hold one item for each of {len(variables)} in {role}, not {len(given)}.")
    pairs: dict[Variable, Variable] = {}
    for variable, point in zip(variables, given, strict=True):
        if point.ndim != variable.ndim:
            raise ValueError(
                f"The point for {describe(variable)} needs {variable.ndim} dimensions, "
                f"but {describe(point)} has {point.ndim}."
            )
        pairs[variable] = pairs[variable] + point if variable in pairs else point
    return pairs


def Lop(
    f: Any,
    wrt: Any,
    eval_points: Any,
    consider_constant: Iterable[Variable] | None = None,
    disconnected_inputs: str = "raise",
) -> Any:
    """`eval_points` times the Jacobian of `f` for `wrt`: a vector-Jacobian product.

    Parameters
    ----------
    f
        A variable, or a list of them.
    wrt
        A variable, or a list or tuple of them.
    eval_points
        A tensor in the shape of each of `f`.
    consider_constant
        Variables that the gradient does not go back through.
    disconnected_inputs
        "raise", "warn" or "ignore", for a result that does not depend on `wrt`.
    """
    # Under aliases, an output that another is computed from gets the gradient of both.
    outputs = as_variables(f, "f")
    known = {Alias()(output): point for output, point in _paired(outputs, eval_points, "f").items()}
    return grad(None, wrt, consider_constant, disconnected_inputs, known_grads=known)


def Rop(
    f: Any, wrt: Any, eval_points: Any, disconnected_outputs: str = "raise", return_disconnected: str = "zero"
) -> Any:
    """The Jacobian of `f` for `wrt` times `eval_points`: a Jacobian-vector product.

    Parameters
    ----------
    f
        A variable, or a list of them.
    wrt
        A variable, or a list or tuple of them.
    eval_points
        A tensor in the shape of each of `wrt`.
    disconnected_outputs
        "raise", "warn" or "ignore", for a result that does not depend on `wrt`.
    return_disconnected
        What a disconnected gradient is: "zero", "None" or "Disconnected".
    """
    points = _paired(as_variables(wrt, "wrt"), eval_points, "wrt")
    outputs = as_variables(f, "f")
    # u times the Jacobian is linear in u, so its own gradient for u, at any u, applies the Jacobian itself.
    weights = [Alias()(zeros_like(v, gradient_dtype(v))) for v in outputs]
    known = {Alias()(output): weight for output, weight in zip(outputs, weights, strict=True)}
    pulled = grad(None, list(points), disconnected_inputs="ignore", known_grads=known, return_disconnected="None")
    seeds = {Alias()(g): point for g, point in zip(pulled, points.values(), strict=True) if g is not None}
    # Zeros that come from an integer or a zero_grad are connected, though they do not depend on the weights.
    if not seeds and disconnected_outputs != "ignore":
        message = "Rop's f does not depend on wrt. For zeros, pass disconnected_outputs='ignore'."
        if disconnected_outputs == "raise":
            raise DisconnectedInputError(at_caller(message))
        warnings.warn(message, stacklevel=2)
    results = grad(None, weights, None, "ignore", known_grads=seeds, return_disconnected=return_disconnected)
    return like_given(f, results)


def jacobian(
    expression: Variable,
    wrt: Any,
    consider_constant: Iterable[Variable] | None = None,
    disconnected_inputs: str = "raise",
) -> Any:
    """For each of `wrt`, the gradients of the elements of a vector, stacked. For a scalar, its gradient.

    Parameters
    ----------
    expression
        A scalar or a vector.
    wrt
        A variable, or a list or tuple of them.
    consider_constant
        Variables that the gradient does not go back through.
    disconnected_inputs
        "raise", "warn" or "ignore", for a result that does not depend on `wrt`.
    """
    if not isinstance(expression, Variable) or expression.ndim > 1:
        raise ValueError(f"jacobian needs a scalar or a vector variable, not {expression!r}. Flatten it first.")
    if expression.ndim == 0:
        return grad(expression, wrt, consider_constant, disconnected_inputs)
    variables, constants = as_variables(wrt, "wrt"), list(consider_constant or ())

    indices = iota(length_of(expression, 0))
    index = row_of(indices, None)
    row = grad(take_slice(expression, [index]), variables, constants, disconnected_inputs)
    rows = map_rows({index: indices}, row, may_loop=True)
    return like_given(wrt, rows)


def hessian(
    cost: Variable, wrt: Any, consider_constant: Iterable[Variable] | None = None, disconnected_inputs: str = "raise"
) -> Any:
    """For each of `wrt`, the second derivatives of the scalar `cost`.

    A vector gives a matrix. In general, a variable of shape `s` gives a tensor of shape `s + s`.

    Parameters
    ----------
    cost
        A scalar.
    wrt
        A variable, or a list or tuple of them.
    consider_constant
        Variables that the gradient does not go back through.
    disconnected_inputs
        "raise", "warn" or "ignore", for a result that does not depend on `wrt`.
    """
    constants = list(consider_constant or ())
    matrices = []
    for variable in as_variables(wrt, "wrt"):
        gradient, lengths = grad(cost, variable, constants, disconnected_inputs), lengths_of(variable)
        if variable.ndim <= 1:
            matrices.append(jacobian(gradient, variable, constants, "ignore"))
        else:
            rows = jacobian(reshape(gradient, [mul(*lengths)]), variable, constants, "ignore")
            matrices.append(reshape(rows, [*lengths, *lengths]))
    return like_given(wrt, matrices)


def subgraph_grad(
    wrt: Sequence[Variable],
    end: Sequence[Variable],
    start: Mapping[Variable, Variable] | None = None,
    cost: Variable | None = None,
    details: bool = False,
) -> tuple[Any, ...]:
    """Backpropagate through one part of a graph. Return the gradients for `wrt` and for `end`.

    Parameters
    ----------
    wrt
        A list of the variables to differentiate with respect to.
    end
        A list of the variables at which backpropagation stops.
    start
        A dict of known gradients to go back from.
    cost
        A scalar to go back from. At least one of `start` and `cost` is needed.
    details
        Whether to also return the gradients that are due to `start` alone and to `cost` alone.
    """
    if start is None and cost is None:
        raise ValueError("subgraph_grad needs a cost, or known gradients in start.")
    variables = list(dict.fromkeys([*wrt, *end]))
    from_start = from_cost = None
    if start is not None:
        known = {v: cast(g, v.dtype) if v.dtype.is_float else g for v, g in start.items()}
        from_start = grad(None, variables, end, "ignore", known_grads=known)
    if cost is not None:
        from_cost = grad(cost, variables, end, "ignore")
    both = [parts for parts in (from_start, from_cost) if parts is not None]
    totals = {variable: sum(parts[1:], parts[0]) for variable, *parts in zip(variables, *both, strict=True)}
    results = [totals[variable] for variable in wrt], [totals[variable] for variable in end]
    return (*results, from_start, from_cost) if details else results
