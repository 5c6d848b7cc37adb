"""What convolution, pooling and patch extraction have in common: per-axis options, padding and windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from symgraph.graph import Variable, describe
from symgraph.ops.constants import as_variable, like
from symgraph.ops.slicing import set_slice, take_slice
from symgraph.ops.views import alloc, lengths_of
from symgraph.ops.windows import Windows
from symgraph.tensor.lengths import as_length, as_lengths, extract_constant

__all__: list[str] = []

# For each trailing axis, how many cells go before and after it: ints, or integer scalars.
Margins = Sequence[tuple[Any, Any]]


def with_rank(x: Any, ndim: int, layout: str) -> Variable:
    x = as_variable(x)
    if x.ndim != ndim:
        raise TypeError(f"Expected {ndim} dimensions ({layout}), but {describe(x)} has {x.ndim}.")
    return x


def per_axis(value: Any, rank: int, name: str, least: int = 1, symbolic: bool = False) -> tuple[Any, ...]:
    """An option that has one integer for each axis, or one for all. Those that are known become ints."""
    if isinstance(value, Variable) and value.ndim:
        value = as_lengths(value, rank)
    is_single = isinstance(value, Variable) or not np.iterable(value)
    numbers = [extract_constant(number) for number in ([value] * rank if is_single else value)]
    known = [number for number in numbers if not isinstance(number, Variable)]
    if len(known) < len(numbers) and not symbolic:
        raise TypeError(f"{name} must be known when the graph is built, but it is symbolic.")
    if len(numbers) != rank or any(number != int(number) or number < least for number in known):
        raise ValueError(f"{name} must be {rank} integers of at least {least}, not {value!r}.")
    return tuple(as_length(number, name) if isinstance(number, Variable) else int(number) for number in numbers)


def _is_empty(margins: Margins) -> bool:
    return all(isinstance(margin, int) and margin == 0 for pair in margins for margin in pair)


def with_margins(lengths: Sequence[Variable], margins: Margins) -> list[Variable]:
    pairs = zip(lengths, margins, strict=True)
    return [length if _is_empty([pair]) else length + pair[0] + pair[1] for length, pair in pairs]


def _interior(ndim: int, lengths: Sequence[Variable], margins: Margins) -> list[slice]:
    inside = [slice(before, length + before) for length, (before, _) in zip(lengths, margins, strict=True)]
    return [slice(None)] * (ndim - len(margins)) + inside


def padded(x: Variable, margins: Margins) -> Variable:
    """`x` with zeros around its trailing axes."""
    if _is_empty(margins):
        return x
    leading, image = lengths_of(x)[: -len(margins)], lengths_of(x)[-len(margins) :]
    frame = alloc(like(0, x), [*leading, *with_margins(image, margins)])
    return set_slice(frame, _interior(x.ndim, image, margins), x)


def cropped(x: Variable, image: Sequence[Variable], margins: Margins) -> Variable:
    """The inverse of `padded`, for trailing axes whose lengths were `image`."""
    return x if _is_empty(margins) else take_slice(x, _interior(x.ndim, image, margins))


def windows(x: Variable, extents: Sequence[Any], strides: Sequence[Any], dilations: Sequence[int] = ()) -> Variable:
    """A view of `x` whose trailing axes are those of a window, then those of the window's positions."""
    rank = len(strides)
    known = tuple(1 if isinstance(stride, Variable) else stride for stride in strides)
    view = Windows(known, tuple(dilations) or (1,) * rank)(x, *map(as_length, extents))
    # A stride that is not known yet is a step through the windows at every position.
    steps = [slice(None, None, stride if isinstance(stride, Variable) else None) for stride in strides]
    return view if all(step.step is None for step in steps) else take_slice(view, [slice(None)] * x.ndim + steps)
