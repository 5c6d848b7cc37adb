"""Variables: the edges of a graph."""

from __future__ import annotations

import copy
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from symgraph.graph.origin import Origin, current_origin
from symgraph.graph.types import TensorType

if TYPE_CHECKING:
    from symgraph.graph.op import Apply


class Variable:
    """A symbolic tensor. Variables compare and hash by identity.

    The layers above attach the operators (`ops.operators`), the tensor methods and `eval`, with `extends_variable`.
    """

    # Makes `ndarray * variable` defer to the variable.
    __array_priority__ = 1000
    # Where an input, a constant or a shared variable was made. For a result, see its owner's.
    origin = Origin()

    def __init__(self, type: TensorType, owner: Apply | None = None, index: int = 0, name: str | None = None) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"A variable's name must be a string, not {name!r}.")
        self.type = type
        self.owner = owner
        self.index = index
        self.name = name
        self.tag = SimpleNamespace()

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return self.type.ndim

    @property
    def broadcastable(self) -> tuple[bool, ...]:
        return self.type.broadcastable

    def clone(self) -> Variable:
        """A variable of the same kind, type and name, with no owner."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), owner=None, index=0, tag=copy.copy(self.tag))
        vars(twin).pop("_eval_cache", None)
        return twin

    def __repr__(self) -> str:
        if self.name is not None:
            return self.name
        return f"{self.owner.op}.{self.index}" if self.owner else f"<{self.type}>"

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, key: Any) -> Variable: ...
        def __neg__(self) -> Variable: ...
        def __abs__(self) -> Variable: ...
        def __invert__(self) -> Variable: ...
        def __add__(self, other: Any) -> Variable: ...
        def __radd__(self, other: Any) -> Variable: ...
        def __sub__(self, other: Any) -> Variable: ...
        def __rsub__(self, other: Any) -> Variable: ...
        def __mul__(self, other: Any) -> Variable: ...
        def __rmul__(self, other: Any) -> Variable: ...
        def __truediv__(self, other: Any) -> Variable: ...
        def __rtruediv__(self, other: Any) -> Variable: ...
        def __floordiv__(self, other: Any) -> Variable: ...
        def __rfloordiv__(self, other: Any) -> Variable: ...
        def __mod__(self, other: Any) -> Variable: ...
        def __rmod__(self, other: Any) -> Variable: ...
        def __pow__(self, other: Any) -> Variable: ...
        def __rpow__(self, other: Any) -> Variable: ...
        def __and__(self, other: Any) -> Variable: ...
        def __or__(self, other: Any) -> Variable: ...
        def __xor__(self, other: Any) -> Variable: ...
        def __lt__(self, other: Any) -> Variable: ...
        def __le__(self, other: Any) -> Variable: ...
        def __gt__(self, other: Any) -> Variable: ...
        def __ge__(self, other: Any) -> Variable: ...


class TensorVariable(Variable):
    """An input, or the result of an operation."""


class Constant(Variable):
    """A fixed value. `written` is the Python float that the user typed, before it was rounded to the dtype."""

    def __init__(self, type: TensorType, data: Any, name: str | None = None, written: float | None = None) -> None:
        super().__init__(type, name=name)
        self.data = np.array(data, type.dtype, order="C")
        self.data.flags.writeable = False
        self.written = written
        self.origin = current_origin()

    @property
    def value(self) -> np.ndarray:
        return self.data

    def __repr__(self) -> str:
        if self.name is not None:
            return self.name
        if self.data.size > 6:
            return f"<constant {self.dtype} {self.data.shape}>"
        return " ".join(str(self.data).split())


def extends_variable(methods: type) -> type:
    """Class decorator: attach the class's functions and properties to `Variable`."""
    for name, member in vars(methods).items():
        if callable(member) or isinstance(member, property):
            setattr(Variable, name, member)
    return methods
