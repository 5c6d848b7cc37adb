"""Options for single inputs and outputs of a function."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from symgraph.graph import Variable, stored_as


@stored_as("In")
@dataclass(eq=False)
class In:
    """An input. `name` is its keyword, and `value` its default, which `update` replaces after each call.

    `mutable` and `borrow` are accepted as in Theano and have no effect: arguments are never written or kept.
    """

    variable: Variable
    name: str | None = None
    value: Any = None
    update: Variable | None = None
    mutable: bool | None = None
    strict: bool = False
    allow_downcast: bool | None = None
    autoname: bool = True
    implicit: bool | None = None
    borrow: bool | None = None

    def __post_init__(self) -> None:
        if self.name is None and self.autoname:
            self.name = getattr(self.variable, "name", None)


@stored_as("Out")
@dataclass(eq=False)
class Out:
    """An output. With `on_device`, a function that runs on the GPU leaves it there.

    `borrow` is accepted as in Theano and has no effect: results always belong to the caller.
    """

    variable: Variable
    borrow: bool = False
    on_device: bool = False
