"""Warnings for lines that mean one thing in NumPy and another here, such as `ids != 0`.

Python calls the same method for `ids != 0`, for `if rate != 0` and for `ids in inputs`, but only the first is wrong.
So these functions read the caller's instruction, and the one that uses its result.
"""

from __future__ import annotations

import bisect
import dis
import functools
import os
import sys
import warnings
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

import numpy as np

from symgraph.graph.interface import upper
from symgraph.graph.origin import user_stacklevel

if TYPE_CHECKING:
    from symgraph.graph.variable import Variable

# These were written for Theano's meanings, wherever they are installed.
_THEANO_LIBRARIES = frozenset({"lasagne", "keras", "blocks", "pymc3", "pylearn2"})
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_COMPARE = dis.opmap["COMPARE_OP"]
_NUMBERS = (int, float, np.number, np.bool_)


class NumPyHabitWarning(UserWarning):
    """A line has Theano's meaning, where its author probably expected NumPy's."""


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_theano_library(frame: FrameType | None) -> bool:
    return frame is not None and _package(frame) in _THEANO_LIBRARIES


def _is_users(frame: FrameType | None) -> bool:
    """Whether the line is one that the user can change."""
    if frame is None or _package(frame) in ("symgraph", "numpy") or is_theano_library(frame):
        return False
    path = frame.f_code.co_filename
    return not (path.startswith((_STANDARD_LIBRARY, "<frozen ")) or any(part in path for part in _INSTALLED))


def warn(message: str, caller: FrameType | None) -> None:
    if _is_users(caller):
        warnings.warn(message, NumPyHabitWarning, stacklevel=user_stacklevel())


@functools.lru_cache(maxsize=32)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "COPY", "NOP")]


def _now_and_next(frame: FrameType) -> list[dis.Instruction]:
    steps = _instructions(frame.f_code)
    position = bisect.bisect_right(steps, frame.f_lasti, key=lambda step: step.offset)
    return steps[position - 1 : position + 1]


def is_calling(frame: FrameType | None) -> bool:
    """Whether the frame is at a call, as opposed to an operator."""
    return frame is not None and "CALL" in _now_and_next(frame)[0].opname


def notice_comparison(x: Variable, other: Any, caller: FrameType | None) -> None:
    """Warn if `x == other` or `x != other` was probably meant to compare elements."""
    if caller is None or caller.f_code.co_code[caller.f_lasti] != _COMPARE or not _is_users(caller):
        return
    is_symbolic = hasattr(other, "broadcastable")
    items = other if isinstance(other, list | tuple) and other else [other]
    if not is_symbolic and not all(isinstance(item, (*_NUMBERS, np.ndarray)) for item in items):
        return
    comparison, use = _now_and_next(caller)
    # pytest keeps the condition of an `assert` under a name that starts with "@".
    is_tested = "_IF_" in use.opname or use.opname in ("TO_BOOL", "UNARY_NOT") or str(use.argval).startswith("@py")
    if is_tested:
        # `if rate == 0` is how Theano's programs take either a number or a variable. `if a == b` asks which variable.
        if is_symbolic:
            is_meant = x is other or not (upper.tensor.is_shape(x) and upper.tensor.is_shape(other))
        else:
            is_meant = not (upper.tensor.is_shape(x) or (x.owner is not None and x.ndim == 0))
    else:
        is_meant = is_symbolic and use.opname in ("RETURN_VALUE", "YIELD_VALUE", "LIST_APPEND")
    if is_meant or comparison.argval not in ("==", "!="):
        return
    symbol, function = comparison.argval, "eq" if comparison.argval == "==" else "neq"
    outcome = (x is other) == (symbol == "==")
    advice = f"To compare elements, write T.{function}(a, b)" + (", and choose with T.switch." if is_tested else ".")
    warn(
        f"`{symbol}` does not look at the elements of {upper.tensor.describe(x)}. It compares the variable itself, so "
        f"this is always {outcome}. {advice} To compare variables, write `is` or `is not`.",
        caller,
    )


def notice_truth(x: Variable, caller: FrameType | None) -> None:
    """Warn if Python tests a computed condition. For any other variable, `if x` is Theano's `if x is not None`."""
    if x.owner is not None and x.ndim == 0 and x.dtype == "bool":
        warn(
            f"Python cannot see the value of {upper.tensor.describe(x)}, so this condition is always true. "
            "Choose with T.switch or ifelse, or test what a function returns for it.",
            caller,
        )


def notice_sum(x: Variable, other: Any) -> None:
    """Warn if `x + other` was probably meant to join two shapes. An operator's method calls this."""
    if x.ndim == 1 and upper.tensor.is_shape(x):
        if isinstance(other, list | tuple) or (getattr(other, "ndim", 0) == 1 and upper.tensor.is_shape(other)):
            warn(
                "A symbolic shape is a vector and not a tuple, so `+` adds to its lengths and does not append axes. "
                "To append, write (*x.shape, 3). To add, write T.add(a, b).",
                sys._getframe(2),
            )
