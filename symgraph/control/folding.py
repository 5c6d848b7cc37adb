"""The common special cases of `scan`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from symgraph.control.loop import scan
from symgraph.control.updates import OrderedUpdates
from symgraph.ops.slicing import take_slice

_Step = Callable[..., Any]


def map(
    fn: _Step,
    sequences: Any,
    non_sequences: Any = None,
    truncate_gradient: int = -1,
    go_backwards: bool = False,
    mode: Any = None,
    name: str | None = None,
) -> tuple[Any, OrderedUpdates]:
    """`fn` of each row of the sequences, stacked; and the updates."""
    return scan(fn, sequences, None, non_sequences, None, truncate_gradient, go_backwards, mode, name)


def reduce(
    fn: _Step,
    sequences: Any,
    outputs_info: Any,
    non_sequences: Any = None,
    go_backwards: bool = False,
    mode: Any = None,
    name: str | None = None,
) -> tuple[Any, OrderedUpdates]:
    """The outputs of a `scan`'s last step; and the updates."""
    stacks, updates = scan(
        fn, sequences, outputs_info, non_sequences, go_backwards=go_backwards, mode=mode, name=name, return_list=True
    )
    last = [take_slice(stack, [-1]) for stack in stacks]
    return (last[0] if len(last) == 1 else last), updates


def foldl(
    fn: _Step, sequences: Any, outputs_info: Any, non_sequences: Any = None, mode: Any = None, name: str | None = None
) -> tuple[Any, OrderedUpdates]:
    """`reduce` from the first row to the last."""
    return reduce(fn, sequences, outputs_info, non_sequences, False, mode, name)


def foldr(
    fn: _Step, sequences: Any, outputs_info: Any, non_sequences: Any = None, mode: Any = None, name: str | None = None
) -> tuple[Any, OrderedUpdates]:
    """`reduce` from the last row to the first."""
    return reduce(fn, sequences, outputs_info, non_sequences, True, mode, name)
