"""Variables in nested dicts, lists and tuples, as users keep a model's parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same containers, with `function` applied to each item that is not a container."""
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        items = [map_leaves(function, item) for item in tree]
        return getattr(tree, "_make", tuple)(items) if isinstance(tree, tuple) else items
    return function(tree)
