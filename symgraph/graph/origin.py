"""Where a node came from: the user's stack, the public call, and what has been done to it since."""

from __future__ import annotations

import itertools
import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np

_OUR_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_NOT_USER_CODE = (_OUR_FOLDER, os.path.dirname(np.__file__) + os.sep, "<frozen ")
_MAX_FRAMES = 16
_MAX_RESOLVED = 8192


class Location(NamedTuple):
    """A span of source code. Columns count UTF-8 bytes, as Python's do, and are None where it kept none."""

    filename: str
    lineno: int
    function: str
    text: str
    start_column: int | None
    end_column: int | None

    def __str__(self) -> str:
        return f"{os.path.basename(self.filename)}:{self.lineno}"


class _RawFrame(NamedTuple):
    code: CodeType
    instruction: int


# Keyed by identity, since equal code objects can come from different files. Each entry keeps its code alive.
_resolved: dict[tuple[int, int], tuple[CodeType, Location]] = {}


def _resolve(frame: _RawFrame | Location) -> Location:
    if isinstance(frame, Location):
        return frame
    key = id(frame.code), frame.instruction
    entry = _resolved.get(key)
    if entry is None:
        if len(_resolved) >= _MAX_RESOLVED:
            _resolved.clear()
        entry = _resolved[key] = frame.code, _read_location(frame)
    return entry[1]


def _read_location(frame: _RawFrame) -> Location:
    code = frame.code
    line, end_line, start, end = next(itertools.islice(code.co_positions(), max(frame.instruction, 0) // 2, None))
    line = line or code.co_firstlineno
    text = linecache.getline(code.co_filename, line).rstrip()
    if end_line != line and end is not None:
        end = len(text.encode())
    return Location(code.co_filename, line, code.co_name, text, start, end)


class Origin(NamedTuple):
    """Provenance of one node. Frames are kept raw, innermost first, and resolved only for display."""

    frames: tuple[_RawFrame | Location, ...] = ()
    call: str = ""  # the public function that the user called, such as "mean"
    gradient: bool = False  # whether the node is part of the derivative of that line
    rules: tuple[str, ...] = ()

    @property
    def location(self) -> Location | None:
        return _resolve(self.frames[0]) if self.frames else None

    @property
    def stack(self) -> list[Location]:
        return [_resolve(frame) for frame in self.frames]

    def differentiated(self) -> Origin:
        return self._replace(gradient=True)

    def rewritten(self, rule: str) -> Origin:
        return self if rule in self.rules else self._replace(rules=(*self.rules, rule))

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, (tuple(self.stack), self.call, self.gradient, self.rules)


_inherited: ContextVar[Origin | None] = ContextVar("inherited_origin", default=None)


@contextmanager
def inheriting(origin: Origin | None) -> Iterator[None]:
    """Give every node built in this block `origin`. None goes back to reading the stack."""
    token = _inherited.set(origin)
    try:
        yield
    finally:
        _inherited.reset(token)


def is_inheriting() -> bool:
    """Whether a compiler pass, rather than the user, is building nodes."""
    return _inherited.get() is not None


def current_origin() -> Origin:
    inherited = _inherited.get()
    if inherited is not None:
        return inherited
    frames: list[_RawFrame] = []
    call = ""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(frames) < _MAX_FRAMES:
        code = frame.f_code
        if not code.co_filename.startswith(_NOT_USER_CODE):
            frames.append(_RawFrame(code, frame.f_lasti))
            if code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
                break  # whatever launched the script is no part of it
        elif not frames and code.co_filename.startswith(_OUR_FOLDER):
            call = code.co_name
        frame = frame.f_back
    return Origin(tuple(frames), "" if call.startswith("_") else call)


def user_stacklevel() -> int:
    """The `stacklevel` with which the caller's warning points at the user's line."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_NOT_USER_CODE):
        level, frame = level + 1, frame.f_back
    return level
