"""Data files from Python 2: pickles whose strings are bytes, and files that were opened without a `b`."""

from __future__ import annotations

import contextlib
import io
import pickle
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from symgraph.compat.patches import Patches


def read_python2_pickles(patches: Patches) -> None:
    patches.wrap(pickle, "load", _load)
    patches.wrap(pickle, "loads", _loads)
    patches.wrap(pickle, "dump", _dump)
    patches.wrap(np, "load", _load_array)
    for name in ("save", "savez", "savez_compressed"):
        patches.wrap(np, name, _save_array)


def as_bytes(data: Any) -> Any:
    return data.encode("utf-8", "surrogateescape") if isinstance(data, str) else data


def as_text(data: Any) -> Any:
    """Bytes that are not UTF-8 survive the trip to text and back."""
    return data.decode("utf-8", "surrogateescape") if isinstance(data, bytes) else data


def binary(file: Any) -> Any:
    """The stream of bytes under a file that was opened as text."""
    if isinstance(file, io.TextIOWrapper):
        file.flush()
        return file.buffer
    return file


@contextlib.contextmanager
def explaining_graphs() -> Iterator[None]:
    """Says why a pickle that names one of Theano's internal classes does not load."""
    try:
        yield
    except (AttributeError, ModuleNotFoundError) as error:
        if re.search(r"on <module 'theano\b|has no theano\.", str(error)):
            error.add_note(
                "This pickle holds Theano's own ops, a compiled function or an array on a GPU, which symgraph cannot "
                "load. Arrays and shared variables from the CPU do load. Under Theano, save the get_value() of each "
                "parameter. Then build the model here, and call set_value()."
            )
        raise


def _load(load: Callable[..., Any], /, file: Any, **options: Any) -> Any:
    """A Python 2 string may be text or an array's bytes. Text is taken as UTF-8, like the lines of a file."""
    file = binary(file)
    with explaining_graphs():
        if "encoding" not in options and getattr(file, "seekable", bool)():
            start = file.tell()
            try:
                return load(file, encoding="utf-8", **options)
            except ValueError:  # an array, whose bytes only Latin-1 keeps
                file.seek(start)
        return load(file, **{"encoding": "latin1"} | options)


def _loads(loads: Callable[..., Any], data: Any, /, **options: Any) -> Any:
    return pickle.load(io.BytesIO(as_bytes(data)), **options)


def _dump(dump: Callable[..., None], /, obj: Any, file: Any, *arguments: Any, **options: Any) -> None:
    dump(obj, binary(file), *arguments, **options)


def _load_array(
    load: Callable[..., Any], /, file: Any, mmap_mode: Any = None, allow_pickle: bool = True, **options: Any
) -> Any:
    return load(binary(file), mmap_mode, allow_pickle, **{"encoding": "latin1"} | options)


def _save_array(save: Callable[..., None], /, file: Any, *arguments: Any, **options: Any) -> None:
    save(binary(file), *arguments, **options)
