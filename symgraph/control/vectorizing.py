"""`vmap`: a function of one example, applied to a batch of them."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from symgraph.control.bodies import cut_out
from symgraph.control.loop import row_of
from symgraph.control.open_loop import OpenLoop, StepInput
from symgraph.control.transient import deferred_ops
from symgraph.flags import config
from symgraph.graph import Graph, Variable, at_caller, describe, substitute, toposort
from symgraph.graph.nested import map_leaves
from symgraph.graph.op import compute_test_values, test_value
from symgraph.graph.origin import user_stacklevel
from symgraph.ops.batching import batch_graph, one_at_a_time
from symgraph.ops.constants import as_variable
from symgraph.ops.views import as_batch, dimshuffle, length_of, lengths_of, reshape, with_pattern

Axes = int | None | Sequence[int | None]


def vmap(fn: Callable[..., Any], in_axes: Axes = 0, out_axes: Axes = 0) -> Callable[..., Any]:
    """Return a version of `fn` that takes a batch of examples and computes them all at once.

    Parameters
    ----------
    fn
        A function from the variables of one example to a variable, or to a list, tuple or dict of them. It may use
        outer variables, `grad` and `scan`. A random variable that it uses is drawn once, for all examples.
    in_axes
        The axis along which the examples lie: one for all arguments, or one for each. None passes an argument whole.
    out_axes
        Where that axis goes in the results: one for all, or one for each.

    Examples
    --------
    >>> rows, w = T.dmatrix("rows"), symgraph.shared(np.ones(2))
    >>> per_example = symgraph.vmap(lambda row: symgraph.grad(T.dot(row, w) ** 2, w))
    >>> per_example(rows).eval({rows: [[1, 0], [1, 2]]})
    array([[ 2.,  0.],
           [ 6., 12.]])
    """

    @functools.wraps(fn)
    def mapped(*arguments: Any) -> Any:
        given, batches = list(arguments), {}
        for position, axis in enumerate(_one_each(in_axes, len(arguments), "in_axes", "arguments")):
            if axis is not None:
                batch = as_variable(arguments[position])
                batch = _moved(batch, _checked(axis, batch.ndim, f"in_axes, for {describe(batch)},"), 0)
                given[position] = row = row_of(batch, batch.name)
                batches[row] = batch
        if not batches:
            raise ValueError(at_caller("vmap needs at least one argument whose entry in in_axes is not None."))
        returned = fn(*given)
        is_sequence = isinstance(returned, list | tuple)
        # A list inside the results is one tensor, as it is anywhere else, but a dict holds several.
        parts = [p if isinstance(p, Mapping) else as_variable(p) for p in (returned if is_sequence else [returned])]
        results: list[Variable] = []
        map_leaves(lambda result: results.append(as_variable(result)), parts)
        stacks = iter(map_rows(batches, results))
        axes = _one_each(out_axes, len(parts), "out_axes", "results")
        parts = [_stacked(part, stacks, axes[position], position) for position, part in enumerate(parts)]
        return parts[0] if not is_sequence else tuple(parts) if isinstance(returned, tuple) else parts

    return mapped


def _stacked(part: Any, stacks: Iterator[Variable], axis: int | None, position: int) -> Any:
    """`part` with the next of `stacks` in place of each variable, and the examples along `axis`."""

    def placed(_: Variable) -> Variable:
        stack = next(stacks)
        return _moved(stack, 0, _checked(axis, stack.ndim, f"out_axes, for result {position},"))

    return map_leaves(placed, part)


def map_rows(batches: dict[Variable, Variable], results: Sequence[Variable], may_loop: bool = False) -> list[Variable]:
    """The stack of each result, where each key of `batches` stands for one row of its value.

    With `may_loop`, a loop is used without a word where a batch would not work, or would take too much memory.
    """
    first, *others = batches.values()
    size = length_of(first, 0)
    # The reshape changes nothing, but fails if the numbers of examples differ.
    feeds = [first, *(reshape(batch, [size, *lengths_of(batch)[1:]]) for batch in others)]
    feeds = [with_pattern(feed, (False, *row.broadcastable)) for row, feed in zip(batches, feeds, strict=True)]
    body, shared = cut_out(list(batches), results)
    deferred = deferred_ops(body)
    if deferred:
        # A gradient can be batched only once it is expanded. Until then it stays part of the graph around it.
        steps = {row: StepInput(row.type).make_node().out for row in batches}
        loop = OpenLoop(len(batches), 0, False, -1, "vmap", vectorize="if_small" if may_loop else "always")
        stacks = loop.make_node(size, *feeds, *steps.values(), *substitute(results, steps)).outputs
    else:
        with config.change_flags(compute_test_value="off") if _wants_test_values() else nullcontext():
            stacks = vectorized(body, [*feeds, *shared], size, may_loop)
    if _wants_test_values() and not any(op.compute_test_values(stacks) for op in deferred):
        for node in toposort(stacks):
            if test_value(node.out) is None:
                compute_test_values(node)
    return stacks


def _wants_test_values() -> bool:
    return config.compute_test_value != "off"


def vectorized(graph: Graph, inputs: Sequence[Variable], size: Variable, may_loop: bool) -> list[Variable]:
    """The graph's outputs, all batched, on inputs of which some are."""
    results = batch_graph(graph, inputs, size)
    if results is not None:
        return [as_batch(result, old, size) for result, old in zip(results, graph.outputs, strict=True)]
    if not may_loop:
        message = "vmap takes the examples one at a time, which is slower, because a shape depends on their values."
        warnings.warn(at_caller(message), RuntimeWarning, stacklevel=user_stacklevel())
    return one_at_a_time(graph, inputs, size)


def _one_each(axes: Axes, count: int, name: str, things: str) -> Sequence[int | None]:
    if not isinstance(axes, Sequence):
        return [axes] * count
    if len(axes) != count:
        raise ValueError(
            at_caller(f"{name} has {len(axes)} entries, but there are {count} {things}. Give one for each.")
        )
    return axes


def _checked(axis: Any, ndim: int, role: str) -> int:
    if not hasattr(axis, "__index__") or not -ndim <= axis < ndim:
        advice = f"an integer from {-ndim} to {ndim - 1}" if ndim else "None, since a scalar has no axis to map"
        raise ValueError(at_caller(f"{role} is {axis!r}. It must be {advice}."))
    return axis % ndim


def _moved(x: Variable, source: int, destination: int) -> Variable:
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(destination, source)
    return dimshuffle(x, order)
