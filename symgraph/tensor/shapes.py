"""Reshaping, reordering, joining and repeating."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from symgraph.control import ifelse
from symgraph.graph import Variable, describe, habits
from symgraph.ops import assembly, slicing, views
from symgraph.ops.constants import as_size, as_variable, scalar_value
from symgraph.ops.effects import Assert
from symgraph.ops.reduction import normalize_axes, restore_axes
from symgraph.ops.scalar.logic import eq, maximum
from symgraph.ops.slicing import along, take_slice
from symgraph.ops.views import ShapeOf, dimshuffle, length_of, lengths_of, normalize_axis, pad_left, with_pattern
from symgraph.tensor.lengths import as_length, as_lengths, extract_constant, product_of

__all__ = [
    "shape", "reshape", "flatten", "squeeze", "transpose", "swapaxes", "moveaxis", "flip", "roll", "tile",
    "shape_padleft", "shape_padright", "shape_padaxis", "expand_dims",
    "addbroadcast", "unbroadcast", "patternbroadcast", "broadcast_to",
    "concatenate", "join", "stack", "stacklists", "horizontal_stack", "vertical_stack", "split",
]  # fmt: skip


def shape(x: Any) -> Variable:
    """The lengths of the axes, as an int64 vector.

    Parameters
    ----------
    x
        A tensor.
    """
    return ShapeOf()(as_variable(x))


def reshape(
    x: Any, newshape: Any = None, ndim: int | None = None, *, shape: Any = None, copy: bool | None = None
) -> Variable:
    """The same elements in another shape. `ndim` is needed if the graph does not show the length of `newshape`.

    Parameters
    ----------
    x
        A tensor.
    newshape
        The new lengths, of which one may be -1 for whatever fits.
    ndim
        The length of `newshape`.
    shape
        NumPy's name for `newshape`.
    copy
        Has no effect, since a variable never changes.

    Examples
    --------
    >>> T.reshape(T.arange(6), (2, -1)).eval()
    array([[0, 1, 2],
           [3, 4, 5]])
    """
    if (newshape is None) == (shape is None):
        raise TypeError("reshape needs one new shape, as in reshape(x, (2, -1)).")
    return views.reshape(as_variable(x), as_lengths(shape if newshape is None else newshape, ndim))


def flatten(x: Any, ndim: int | None = None, outdim: int | None = None) -> Variable:
    """`x` with its trailing axes merged, so that `ndim` axes remain (one by default). `outdim` is an older name.

    Parameters
    ----------
    x
        A tensor.
    ndim, outdim
        The number of axes of the result.
    """
    x = as_variable(x)
    rank = ndim if ndim is not None else outdim if outdim is not None else 1
    if not 1 <= rank <= max(x.ndim, 1):
        raise ValueError(f"Cannot flatten {describe(x)}, which has {x.ndim} dimensions, to {rank}.")
    if rank == x.ndim:
        return x
    lengths = lengths_of(x)
    return views.reshape(x, [*lengths[: rank - 1], product_of(lengths[rank - 1 :])])


def along_axis_or_flat(x: Any, axis: Any) -> tuple[Variable, int]:
    """A tensor and one of its axes, where an axis of None means the flattened tensor, as in NumPy."""
    x = as_variable(x)
    return (flatten(x), 0) if axis is None else (x, normalize_axis(axis, x.ndim))


def for_symbolic_axis(axis: Variable, x: Any, build: Callable[[int], Any]) -> Any:
    """`build(axis)`, for an axis of `x` that may be known only when the function runs. Only that one is computed."""
    known, ndim = extract_constant(axis), as_variable(x).ndim
    if not isinstance(known, Variable):
        return build(known)
    axis = as_size(axis, "An axis")
    axis = Assert(f"The axis must be from {-ndim} to {ndim - 1}.")(axis, axis >= -ndim, axis < ndim) % ndim
    result = build(0)
    for candidate in range(1, ndim):
        result = ifelse(eq(axis, candidate), build(candidate), result)
    return result


def squeeze(x: Any, axis: Any = None) -> Variable:
    """`x` without its broadcastable axes, or without the given axes, which must have length 1.

    Parameters
    ----------
    x
        A tensor.
    axis
        An axis or a tuple of axes.
    """
    x = as_variable(x)
    dropped = [a for a in range(x.ndim) if x.broadcastable[a]] if axis is None else normalize_axes(axis, x.ndim)
    return dimshuffle(addbroadcast(x, *dropped), [a for a in range(x.ndim) if a not in dropped])


def transpose(x: Any, axes: Sequence[Any] | None = None) -> Variable:
    """`x` with its axes reversed, or in the order given.

    Parameters
    ----------
    x
        A tensor.
    axes
        The old axis for each axis of the result.
    """
    x = as_variable(x)
    order = list(reversed(range(x.ndim)) if axes is None else axes)
    # As in Theano, broadcastable axes may be left out.
    if sum(not isinstance(axis, str) for axis in order) < x.broadcastable.count(False):
        raise ValueError(
            f"transpose needs an order for all {x.ndim} axes of {describe(x)}, but got {tuple(order)}. "
            "To exchange two axes, write x.swapaxes(a, b)."
        )
    return dimshuffle(x, order)


def swapaxes(y: Any, axis1: int, axis2: int) -> Variable:
    """`y` with two axes exchanged.

    Parameters
    ----------
    y
        A tensor.
    axis1, axis2
        The two axes.
    """
    y = as_variable(y)
    order = list(range(y.ndim))
    first, second = normalize_axis(axis1, y.ndim), normalize_axis(axis2, y.ndim)
    order[first], order[second] = second, first
    return dimshuffle(y, order)


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def moveaxis(x: Any, source: Any, destination: Any) -> Variable:
    """`x` with some axes moved, and the others in their order.

    Parameters
    ----------
    x
        A tensor.
    source, destination
        The old and the new place of an axis, or a tuple of each.
    """
    x = as_variable(x)
    old, new = ([normalize_axis(axis, x.ndim) for axis in _listed(given)] for given in (source, destination))
    if not len(old) == len(new) == len(set(old)) == len(set(new)):
        raise ValueError(f"moveaxis needs a place of its own for each axis, but got {source} and {destination}.")
    order = [axis for axis in range(x.ndim) if axis not in old]
    for place, axis in sorted(zip(new, old, strict=True)):
        order.insert(place, axis)
    return dimshuffle(x, order)


def flip(x: Any, axis: Any = None) -> Variable:
    """`x` reversed along the given axes, or along all.

    Parameters
    ----------
    x
        A tensor.
    axis
        An axis or a tuple of axes.
    """
    x = as_variable(x)
    for chosen in normalize_axes(axis, x.ndim):
        x = slicing.flip(x, chosen)
    return x


def shape_padleft(t: Any, n_ones: int = 1) -> Variable:
    """`t` with broadcastable axes added in front.

    Parameters
    ----------
    t
        A tensor.
    n_ones
        The number of axes to add.
    """
    t = as_variable(t)
    return pad_left(t, t.ndim + n_ones)


def shape_padright(t: Any, n_ones: int = 1) -> Variable:
    """`t` with broadcastable axes added behind.

    Parameters
    ----------
    t
        A tensor.
    n_ones
        The number of axes to add.
    """
    t = as_variable(t)
    return dimshuffle(t, [*range(t.ndim), *["x"] * n_ones])


def shape_padaxis(t: Any, axis: Any) -> Variable:
    """`t` with a new broadcastable axis, which is the result's axis `axis`.

    Parameters
    ----------
    t
        A tensor.
    axis
        The place of the new axis in the result, or a tuple of places.
    """
    t = as_variable(t)
    places = normalize_axes(_listed(axis), t.ndim + len(_listed(axis)))
    if len(places) != len(_listed(axis)):
        raise ValueError(f"The new axes must all differ, but are {axis}.")
    return restore_axes(t, places)


expand_dims = shape_padaxis


def patternbroadcast(x: Any, broadcastable: Sequence[bool]) -> Variable:
    """`x` with another broadcast pattern. Running it checks that each broadcastable axis has length 1.

    Parameters
    ----------
    x
        A tensor.
    broadcastable
        For each axis, whether it always has length 1 and so can stretch.
    """
    return with_pattern(as_variable(x), broadcastable)


def _with_flags(x: Variable, axes: Sequence[int], flag: bool) -> Variable:
    chosen = normalize_axes(axes, x.ndim)
    return with_pattern(x, [flag if axis in chosen else old for axis, old in enumerate(x.broadcastable)])


def addbroadcast(x: Any, *axes: int) -> Variable:
    """`x` with these axes broadcastable. Their length must be 1.

    Parameters
    ----------
    x
        A tensor.
    *axes
        The axes, one by one.
    """
    return _with_flags(as_variable(x), axes, True)


def unbroadcast(x: Any, *axes: int) -> Variable:
    """`x` with these axes no longer broadcastable.

    Parameters
    ----------
    x
        A tensor.
    *axes
        The axes, one by one.
    """
    return _with_flags(as_variable(x), axes, False)


def broadcast_to(x: Any, shape: Any) -> Variable:
    """`x` stretched to `shape`.

    Parameters
    ----------
    x
        A tensor.
    shape
        The lengths of the result.
    """
    return views.alloc(x, as_lengths(shape))


def concatenate(tensor_list: Sequence[Any], axis: Any = 0) -> Variable:
    """The tensors of a list, joined along an existing axis.

    Parameters
    ----------
    tensor_list
        A list of tensors with the same number of axes.
    axis
        The axis to join along. None flattens the tensors first.

    Examples
    --------
    >>> T.concatenate([T.arange(2), [7, 8]]).eval()
    array([0, 1, 7, 8])
    """
    if isinstance(tensor_list, Variable):
        raise TypeError("concatenate takes a list of tensors, as in concatenate([x, y], axis=0).")
    if axis is None:
        return assembly.concatenate([flatten(x) for x in tensor_list])
    return join(axis, *tensor_list)


def join(axis: Any, *tensors: Any) -> Variable:
    """`concatenate`, with the axis first and the tensors one by one.

    Parameters
    ----------
    axis
        The axis to work along.
    *tensors
        The tensors to join.
    """
    if isinstance(axis, Variable) and tensors:
        return for_symbolic_axis(axis, tensors[0], lambda known: assembly.concatenate(tensors, known))
    return assembly.concatenate(tensors, axis)


def stack(*tensors: Any, axis: Any = 0, **named: Any) -> Variable:
    """Joins tensors along a new axis: `stack([x, y], axis)`, or the older `stack(x, y)`.

    Parameters
    ----------
    *tensors
        The tensors to join.
    axis
        The place of the new axis in the result.
    **named
        The list can also be given as `tensors=`.
    """
    if set(named) - {"tensors"}:
        raise TypeError(f"stack takes `tensors` and `axis`, not {sorted(named)}.")
    arguments = [*named.values(), *tensors]
    if len(arguments) in (1, 2) and isinstance(arguments[0], list | tuple):
        return assembly.stack(arguments[0], arguments[1] if len(arguments) == 2 else axis)
    return assembly.stack(arguments, axis)


def stacklists(arg: Any) -> Variable:
    """One tensor made of nested lists of tensors.

    Parameters
    ----------
    arg
        A tensor, or a nested list of tensors.
    """
    return assembly.stack([stacklists(item) for item in arg]) if isinstance(arg, list | tuple) else as_variable(arg)


def horizontal_stack(*matrices: Any) -> Variable:
    """The matrices side by side.

    Parameters
    ----------
    *matrices
        The matrices to join.
    """
    return assembly.concatenate(matrices, 1)


def vertical_stack(*matrices: Any) -> Variable:
    """The matrices one above the other.

    Parameters
    ----------
    *matrices
        The matrices to join.
    """
    return assembly.concatenate(matrices, 0)


def split(x: Any, splits_size: Any, n_splits: int | None = None, axis: Any = 0) -> list[Variable]:
    """Consecutive pieces of the given lengths, which must add up to the length of the axis.

    Parameters
    ----------
    x
        A tensor.
    splits_size
        The length of each piece. NumPy's `split` takes positions: see `array_split`.
    n_splits
        The number of pieces. It is needed if the graph does not show the length of `splits_size`.
    axis
        The axis to work along.

    Examples
    --------
    >>> [piece.eval() for piece in T.split(T.arange(4), [1, 3], 2)]
    [array([0]), array([1, 2, 3])]
    """
    if isinstance(axis, Variable):
        return for_symbolic_axis(axis, x, lambda known: split(x, splits_size, n_splits, known))
    x = as_variable(x)
    axis = normalize_axis(axis, x.ndim)
    sizes, lengths = as_lengths(splits_size, n_splits), lengths_of(x)
    known = [scalar_value(size) for size in sizes]
    may_be_positions = all(None in pair or pair[0] < pair[1] for pair in itertools.pairwise(known))
    if (n_splits is None and may_be_positions) or isinstance(splits_size, int):
        habits.warn(
            "T.split takes the length of each piece, where NumPy's takes positions or a number of pieces. For NumPy's "
            "meaning, write np.split(x, ...). To keep this one, pass a list of lengths and n_splits.",
            sys._getframe(1),
        )
    # The reshapes change nothing, and fail where the sizes do not add up or one is negative.
    whole = views.reshape(x, [*lengths[:axis], sum(maximum(size, 0) for size in sizes), *lengths[axis + 1 :]])
    pieces, start = [], as_size(0)
    for size in sizes:
        piece = take_slice(whole, along(axis, slice(start, start + size)))
        pieces.append(views.alloc(piece, [*lengths[:axis], size, *lengths[axis + 1 :]]))
        start = start + size
    return pieces


def roll(x: Any, shift: Any, axis: Any = None) -> Variable:
    """`x` shifted along an axis, with the elements that leave one end entering at the other.

    Parameters
    ----------
    x
        A tensor.
    shift
        The number of places, or a tuple with one for each axis.
    axis
        An axis or a tuple of axes. None means the flattened tensor.
    """
    x = as_variable(x)
    if isinstance(shift, list | tuple) or isinstance(axis, list | tuple):
        shifts, axes = _listed(shift), _listed(axis)
        if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
            raise ValueError(f"roll needs one shift for each axis, but got {shift} and {axis}.")
        for i in range(max(len(shifts), len(axes))):
            x = roll(x, shifts[i % len(shifts)], axes[i % len(axes)])
        return x
    if axis is None:
        return with_pattern(views.reshape(roll(flatten(x), shift, 0), lengths_of(x)), x.broadcastable)
    axis = normalize_axis(axis, x.ndim)
    length = length_of(x, axis)
    cut = length - as_length(shift, "A shift") % maximum(length, 1)
    parts = [take_slice(x, along(axis, part)) for part in (slice(cut, None), slice(None, cut))]
    return with_pattern(assembly.concatenate(parts, axis), x.broadcastable)


def tile(x: Any, reps: Any, ndim: int | None = None) -> Variable:
    """`x` repeated `reps` times along each axis, as in NumPy.

    Parameters
    ----------
    x
        A tensor.
    reps
        The number of copies along each axis.
    ndim
        The number of axes of the result, if the graph does not show the length of `reps`.
    """
    x = as_variable(x)
    is_vector = isinstance(reps, Variable) and reps.ndim == 1
    if is_vector and ndim is not None and assembly.vector_elements(reps) is None:
        padded = assembly.concatenate([np.ones(ndim, "int64"), reps])
        reps = take_slice(padded, [slice(-ndim, None)])
    counts = as_lengths(reps, ndim if is_vector and assembly.vector_elements(reps) is None else None)
    rank = max(x.ndim, len(counts), ndim or 0)
    x, counts = pad_left(x, rank), [as_size(1)] * (rank - len(counts)) + counts
    pairs = list(zip(counts, lengths_of(x), strict=True))
    spaced = dimshuffle(x, [entry for axis in range(rank) for entry in ("x", axis)])
    return views.reshape(views.alloc(spaced, [n for pair in pairs for n in pair]), map(product_of, pairs))
