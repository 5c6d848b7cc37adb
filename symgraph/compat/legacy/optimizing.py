"""Programs that steered Theano's optimiser and linkers. None of that changed results, so it is accepted and dropped."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from symgraph.gradient.view_op import ViewOp as ViewOp  # older pickles look for it here
from symgraph.graph import Op


def local_optimizer(*tracks: Any, **options: Any) -> Callable[[Any], Any]:
    return lambda function: function


def register(optimizer: Any = None, *tags: Any, **options: Any) -> Any:
    """Used as a call, as a decorator, or with tags to make a decorator."""
    return register if optimizer is None or isinstance(optimizer, str) else optimizer


def OpRemove(op: Op) -> None:
    """A `ViewOp` is removed anyway."""


def native_linker(*arguments: Any, **options: Any) -> str:
    return "cvm"


def python_linker(*arguments: Any, **options: Any) -> str:
    return "py"


def set_lock_status(use_lock: bool) -> None:
    """symgraph's compile cache takes no lock that a program could wait on."""
