"""Compiled functions, and what decides how they are compiled."""

from symgraph.compile import evaluating as _evaluating  # noqa: F401  (attaches Variable.eval)
from symgraph.compile.compiled import Function, function
from symgraph.compile.definition import UnusedInputError
from symgraph.compile.io import In, Out
from symgraph.compile.mode import CompareMode, Mode, NanGuardMode, get_default_mode, get_mode
from symgraph.graph.serial import NAMED_RECORDS as _NAMED_RECORDS
from symgraph.graph.shared import SharedVariable, shared
from symgraph.ops import elemwise as _elemwise

_NAMED_RECORDS[_elemwise.Scalar] = _elemwise.SCALARS

__all__ = [
    "CompareMode",
    "Function",
    "In",
    "Mode",
    "NanGuardMode",
    "Out",
    "SharedVariable",
    "UnusedInputError",
    "function",
    "get_default_mode",
    "get_mode",
    "shared",
]
