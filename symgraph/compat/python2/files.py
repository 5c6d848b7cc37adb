"""Files as Python 2 had them: in any mode, their lines are `str`, and they take `str` and bytes alike."""

from __future__ import annotations

import gzip
import io
from collections.abc import Iterator
from typing import Any

from symgraph.compat.pickles import as_bytes, as_text


class _TextLines:
    """For a binary file. Its `read` and `readline` stay as libraries expect them: `methods` serves the user's calls."""

    def __iter__(self: Any) -> Iterator[str]:
        return self

    def __next__(self: Any) -> str:
        line = self.readline()
        if not line:
            raise StopIteration
        return as_text(line)

    def readlines(self: Any, hint: int = -1) -> list[bytes]:
        return list(iter(self.readline, b""))

    def write(self, data: Any) -> int:
        return super().write(as_bytes(data))  # type: ignore[misc]


class _Reader(_TextLines, io.BufferedReader):  # type: ignore[misc]
    pass


class _Writer(_TextLines, io.BufferedWriter):  # type: ignore[misc]
    pass


class _ReaderAndWriter(_TextLines, io.BufferedRandom):  # type: ignore[misc]
    pass


class GzipFile(_TextLines, gzip.GzipFile):  # type: ignore[misc]
    pass


class _Text(io.TextIOWrapper):
    def write(self, data: Any) -> int:
        return super().write(as_text(data))


def open_file(name: Any, mode: str = "r", buffering: int = -1, **options: Any) -> Any:
    if options:  # written for Python 3
        return open(name, mode, buffering, **options)
    # Python 2 read only the first letter of a mode such as "rw" or "wt".
    access = ("r" if mode[0] == "U" else mode[0]) + "+" * ("+" in mode)
    buffered = _ReaderAndWriter if "+" in access else _Reader if access == "r" else _Writer
    file = buffered(io.FileIO(name, access))
    if "b" in mode and "U" not in mode:
        return file
    newline = None if "U" in mode else "\n"
    text = _Text(file, "utf-8", "surrogateescape", newline, line_buffering=buffering in (0, 1))
    text.mode = mode  # type: ignore[misc]
    return text


def open_gzip(filename: Any, mode: str = "rb", compresslevel: int = 9, **options: Any) -> Any:
    if "t" in mode or not isinstance(filename, str):
        return gzip.open(filename, mode, compresslevel, **options)
    return GzipFile(filename, mode, compresslevel)


class _Memory(_TextLines, io.BytesIO):  # type: ignore[misc]
    def getvalue(self) -> Any:
        data = super().getvalue()
        return data if b"\0" in data else as_text(data)


def StringIO(initial: Any = b"") -> io.BytesIO:
    return _Memory(as_bytes(initial))
