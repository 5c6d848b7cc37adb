"""Shared variables: state that lives between calls."""

from __future__ import annotations

from typing import Any

import numpy as np

from symgraph.graph.origin import current_origin
from symgraph.graph.types import TensorType
from symgraph.graph.variable import Variable


class SharedVariable(Variable):
    """A variable with a value that functions read and update."""

    def __init__(self, type: TensorType, value: Any, name: str | None = None) -> None:
        super().__init__(type, name=name)
        self.origin = current_origin()
        self.default_update: Variable | None = None
        self.container = [np.array(type.filter(value), order="C")]

    def get_value(self, borrow: bool = False, return_internal_type: bool = False) -> Any:
        return self.container[0] if borrow else self.container[0].copy()

    def set_value(self, new_value: Any, borrow: bool = False) -> None:
        self.container[0] = np.array(self.type.filter(new_value), order="C")


def shared(value: Any, name: str | None = None, broadcastable: Any = None) -> SharedVariable:
    array = np.asarray(value)
    return SharedVariable(TensorType(array.dtype, broadcastable or (False,) * array.ndim), array, name)
