"""What a function tells its user about its speed."""

from __future__ import annotations

import warnings
from collections.abc import Hashable

from symgraph.graph import Apply, Origin
from symgraph.graph.errors import locate
from symgraph.graph.origin import user_stacklevel
from symgraph.graph.progress import Progress


class Notices:
    """Shared by all the parts of one function, so that each thing is said once.

    Without a title it serves a graph that symgraph compiles for its own use, and reports only faults.
    """

    def __init__(self, title: str | None = None) -> None:
        self.title = title or "a graph"
        self.progress = Progress(self.title)
        self._is_users = title is not None
        self._said: set[Hashable] = set()

    def fell_back(self, reason: str, node: Apply | None = None) -> None:
        """Code that should have been compiled is running on NumPy."""
        origin = None if node is None else node.origin
        self._warn("fell back", f"symgraph is running on NumPy, which is slower, in {self.title}: {reason}", origin)

    def slower(self, topic: Hashable, message: str, origin: Origin | None = None) -> None:
        """The function takes a slower path, which follows from what it computes."""
        if self._is_users:
            self._warn(topic, f"{message} This concerns {self.title}.", origin)

    def _warn(self, topic: Hashable, message: str, origin: Origin | None) -> None:
        if topic not in self._said:
            self._said.add(topic)
            place = "" if origin is None else locate(origin)
            warnings.warn(message + place, RuntimeWarning, stacklevel=user_stacklevel())
