"""A line on the terminal that shows what a long compile is doing. Anywhere else, nothing is written."""

from __future__ import annotations

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TextIO

from symgraph.graph.forking import lock_that_forks_wait_for

__all__ = ["Progress", "report_stage"]

_QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 1.0  # between steps that the user sees as one wait

_drawing = lock_that_forks_wait_for()
_current: ContextVar[Progress | None] = ContextVar("progress", default=None)


def report_stage(stage: str) -> None:
    """Say what the compile in this thread is doing now."""
    if (progress := _current.get()) is not None:
        progress.stage = stage


def _is_terminal(stream: TextIO | None) -> bool:
    try:
        return stream is not None and stream.isatty()
    except (AttributeError, OSError, ValueError):  # a stand-in, or closed
        return False


class Progress:
    """The compiles of one function. Those that follow each other closely count as one."""

    def __init__(self, title: str) -> None:
        self.title, self.stage = title, ""
        self._spent, self._ended = 0.0, 0.0

    @contextlib.contextmanager
    def showing(self, stage: str) -> Iterator[None]:
        stream = sys.stderr
        if _current.get() is not None or not _is_terminal(stream):
            yield
            return
        now, done = time.monotonic(), threading.Event()
        start = now - (self._spent if now - self._ended < _LONGEST_PAUSE_SECONDS else 0)
        drawer = threading.Thread(target=self._draw, args=(stream, start, done), daemon=True)
        self.stage = stage
        drawer.start()
        token = _current.set(self)
        try:
            yield
        finally:
            done.set()
            _current.reset(token)
            drawer.join()
            self._ended = time.monotonic()
            self._spent = self._ended - start

    def _draw(self, stream: TextIO, start: float, done: threading.Event) -> None:
        width, delay = 0, max(start + _QUIET_SECONDS - time.monotonic(), _REDRAW_SECONDS / 10)
        while not done.wait(delay):
            line = f"symgraph: {time.monotonic() - start:.0f} s compiling, {self.stage}: {self.title}"
            line = line[: shutil.get_terminal_size().columns - 1]  # a line that wraps cannot be overwritten
            _write(stream, f"\r{line:{width}}")
            width, delay = len(line), _REDRAW_SECONDS
        if width:
            _write(stream, f"\r{'':{width}}\r")


def _write(stream: TextIO, text: str) -> None:
    with _drawing, contextlib.suppress(OSError, ValueError):
        stream.write(text)
        stream.flush()
