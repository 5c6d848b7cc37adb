"""The flag `warn_float64`."""

from __future__ import annotations

import warnings

from symgraph.flags import config
from symgraph.graph.origin import is_inheriting, user_stacklevel


def notice_float64(what: str) -> None:
    """Call this where the user's code brings float64 into a graph."""
    if config.warn_float64 == "ignore" or is_inheriting():
        return
    message = f"{what} is float64, and the flag warn_float64 is {config.warn_float64}."
    if config.warn_float64 == "raise":
        raise TypeError(message)
    warnings.warn(message, stacklevel=user_stacklevel())
