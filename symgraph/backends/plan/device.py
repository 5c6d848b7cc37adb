"""What a back end that generates code must provide."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from symgraph.backends.interface import Array, Options, PendingUpdates
from symgraph.backends.loops.ir import Kernel, Program, Target
from symgraph.backends.loops.sizes import Binding

# Takes the program's inputs. Gives its results and then, if it has more than one status slot, a uint64 array of them.
# Gives None, having done nothing, if it cannot take the arrays as they are. Raises `Device.failure` if a kernel fails.
BoundProgram = Callable[..., list[Array] | None]
# Takes the inputs and the results of one run of a program.
Deferrer = Callable[[Sequence[Array], Sequence[Array]], PendingUpdates]


class Module(Protocol):
    """A program in the device's language. It is compiled at the first `bind`."""

    @property
    def source(self) -> str: ...

    @property
    def kernels(self) -> Sequence[Kernel]:
        """What is launched, in order. Under Options.profile the last status slots hold each one's nanoseconds."""

    @property
    def fallbacks(self) -> Mapping[Kernel, str]:
        """The kernels that take a slower path than they could, each with the reason."""

    def bind(self, sizes: Binding) -> BoundProgram: ...

    def bind_deferred(self, sizes: Binding) -> Deferrer | None:
        """After `bind`. None if the program defers no update."""


class CannotCompile(Exception):
    """The device has said why, and the segment should run on NumPy."""


class Device(Protocol):
    target: Target
    failure: type[Exception]

    def translate(self, program: Program, options: Options) -> Module: ...

    def place(self, array: Array, copy: bool = False) -> Array:
        """The array, or a copy, in a form that a BoundProgram takes."""

    def stack(self, rows: list[Array]) -> Array: ...

    def put(self, array: Array, offsets: Array, values: Array) -> None:
        """Write `values` at flat offsets."""


def on_host(arrays: Sequence[Array]) -> list[np.ndarray]:
    return [np.asarray(array) for array in arrays]
