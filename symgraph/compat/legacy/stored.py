"""The classes that Theano's pickles of shared variables name. Loading one gives symgraph's own objects."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from symgraph.graph import SharedVariable, TensorType, state

__all__ = ["Container", "CudaNdarraySharedVariable", "CudaNdarrayType", "TensorType", "scratchpad"]


def _load_type(self: TensorType, fields: dict[str, Any]) -> None:
    # Theano's GPU type was always float32, and stored no dtype.
    TensorType.__init__(self, fields.get("dtype", "float32"), fields["broadcastable"], fields.get("name"))


# Programs also import this class to test against, so it has to be ours and not a subclass. Our pickles have no state.
TensorType.__setstate__ = _load_type  # type: ignore[attr-defined]


class CudaNdarrayType(TensorType):
    def __init__(self, broadcastable: Any, name: str | None = None, dtype: Any = None) -> None:
        super().__init__("float32", broadcastable, name)


class CudaNdarraySharedVariable(SharedVariable):
    """A class of its own, because programs test for it to learn whether they are on Theano's old GPU back end."""


class Container(state.Container):
    def __setstate__(self, fields: dict[str, Any]) -> None:
        super().__init__(fields["type"], fields.get("strict", False), fields.get("allow_downcast"))
        self.set(fields["storage"][0])


class scratchpad(SimpleNamespace):
    """A variable's `tag`."""
