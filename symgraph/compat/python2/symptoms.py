"""Telling from an error that a program is written in Python 2."""

from __future__ import annotations

import os
import re

from symgraph.compat.python2.library import REMOVED_MODULES
from symgraph.compat.python2.methods import REMOVED_ATTRIBUTES
from symgraph.compat.python2.names import REMOVED_NAMES
from symgraph.compat.python2.semantics import translate

_WAS_A_LIST = r"'(dict_(keys|values|items)|range|map|zip|filter)'"


def looks_like_python2(error: Exception) -> bool:
    if isinstance(error, SyntaxError):
        return error.filename is not None and os.path.isfile(error.filename) and _translates(error.filename)
    if isinstance(error, ModuleNotFoundError):
        return error.name in REMOVED_MODULES
    if isinstance(error, NameError):
        return error.name in REMOVED_NAMES
    if isinstance(error, AttributeError) and error.name in REMOVED_ATTRIBUTES:
        return True
    return isinstance(error, TypeError | AttributeError) and re.search(_WAS_A_LIST, str(error)) is not None


def _translates(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            translate(file.read(), path)
    except (SyntaxError, ValueError):
        return False
    return True
