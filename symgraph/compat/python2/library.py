"""The standard library under its Python 2 names."""

from __future__ import annotations

import hashlib
import importlib
import io
import itertools
import os
import string
import sys
import types
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import numpy as np

from symgraph.compat.patches import Patches
from symgraph.compat.pickles import as_bytes
from symgraph.compat.python2 import files


def _load_source(name: str, pathname: str) -> types.ModuleType:
    from symgraph.compat.python2.importing import Python2Loader

    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = os.path.abspath(pathname)
    Python2Loader(name, module.__file__).exec_module(module)
    return module


class _Hash:
    """A hash that takes `str` as well as bytes."""

    def __init__(self, name: str, string: Any = b"", **options: Any) -> None:
        self._hash = hashlib.new(name, as_bytes(string), **options)

    def update(self, string: Any) -> None:
        self._hash.update(as_bytes(string))

    def copy(self) -> _Hash:
        twin = _Hash(self._hash.name)
        twin._hash = self._hash.copy()
        return twin

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_hash"), name)


# Only translated code sees these, since installed libraries try such imports to learn which Python they are on.
RENAMED_MODULES = {
    "ConfigParser": "configparser",
    "HTMLParser": "html.parser",
    "Queue": "queue",
    "SocketServer": "socketserver",
    "Tkinter": "tkinter",
    "UserDict": "collections",
    "cPickle": "pickle",
    "commands": "subprocess",
    "copy_reg": "copyreg",
    "exceptions": "builtins",
    "httplib": "http.client",
    "thread": "_thread",
    "urlparse": "urllib.parse",
}
_URLS = ("urllib.parse", "urllib.error", "urllib.request")
# For each, the modules whose names it held, and what else.
_COMPOSED_MODULES: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
    "StringIO": ((), {"StringIO": files.StringIO}),
    "cStringIO": ((), {"StringIO": files.StringIO}),
    "gzip": (("gzip",), {"open": files.open_gzip, "GzipFile": files.GzipFile}),
    "hashlib": (("hashlib",), {"new": _Hash, **{name: partial(_Hash, name) for name in hashlib.algorithms_guaranteed}}),
    "imp": ((), {"load_source": _load_source, "new_module": types.ModuleType, "reload": importlib.reload}),
    "math": (("math",), {"floor": lambda x: float(np.floor(float(x))), "ceil": lambda x: float(np.ceil(float(x)))}),
    "sets": ((), {"Set": set, "ImmutableSet": frozenset}),
    "urllib": ((*_URLS, "urllib"), {}),
    "urllib2": (_URLS, {}),
}
_KEPT_MODULES = {"gzip", "hashlib", "imp", "math", "urllib"}
REMOVED_MODULES = frozenset({*RENAMED_MODULES, *_COMPOSED_MODULES, "__builtin__"} - _KEPT_MODULES)


@cache
def old_module(name: str) -> types.ModuleType | None:
    """What Python 2 had under this name, or None if Python 3's module will do."""
    if name in RENAMED_MODULES:
        return importlib.import_module(RENAMED_MODULES[name])
    if name not in _COMPOSED_MODULES:
        return None
    sources, extras = _COMPOSED_MODULES[name]
    module = types.ModuleType(name)
    for source in map(importlib.import_module, sources):
        vars(module).update({key: value for key, value in vars(source).items() if not key.startswith("__")})
    vars(module).update(extras)
    return module


def with_leaked_modules(module: types.ModuleType, names: Iterable[str]) -> types.ModuleType:
    """A standard module let through the modules that it had imported, as in `from Queue import heapq`."""
    standard = sys.stdlib_module_names | REMOVED_MODULES
    leaked = [name for name in names if name in standard and not hasattr(module, name)]
    if not leaked or module.__name__.partition(".")[0] not in standard:
        return module
    wider = types.ModuleType(module.__name__)
    vars(wider).update(vars(module), **{name: old_module(name) or importlib.import_module(name) for name in leaked})
    return wider


def restore_library(patches: Patches) -> None:
    patches.add(sys, maxint=sys.maxsize, setdefaultencoding=lambda encoding: None, exc_clear=lambda: None)
    patches.add(itertools, izip=zip, imap=map, ifilter=filter)
    patches.add(itertools, izip_longest=itertools.zip_longest, ifilterfalse=itertools.filterfalse)
    patches.add(
        string, letters=string.ascii_letters, lowercase=string.ascii_lowercase, uppercase=string.ascii_uppercase
    )
    methods = "capitalize count find index ljust lower lstrip replace rfind rjust rsplit rstrip split strip upper zfill"
    patches.add(string, **{name: getattr(str, name) for name in methods.split()})
    patches.add(string, join=lambda words, sep=" ": sep.join(words), maketrans=str.maketrans, atoi=int, atof=float)
    patches.add(types, IntType=int, LongType=int, FloatType=float, BooleanType=bool, StringType=str, UnicodeType=str)
    patches.add(types, ListType=list, TupleType=tuple, DictType=dict, StringTypes=(str,), ClassType=type, TypeType=type)
    patches.add(os, getcwdu=os.getcwd)
    if isinstance(sys.stdout, io.TextIOWrapper):  # `print` wrote any bytes
        patches.callback(_set_errors, sys.stdout, sys.stdout.errors)
        sys.stdout.reconfigure(errors="surrogateescape")
    patches.wrap(os, "fdopen", _fdopen)


def _set_errors(stream: io.TextIOWrapper, errors: str | None) -> None:
    if not stream.closed:
        stream.reconfigure(errors=errors)


def _fdopen(
    fdopen: Callable[..., Any], /, fd: int, mode: str = "r", buffering: int = -1, *more: Any, **options: Any
) -> Any:
    """Programs make their output unbuffered with `sys.stdout = os.fdopen(sys.stdout.fileno(), "w", 0)`."""
    if buffering == 0 and "b" not in mode:
        buffering, options["closefd"] = 1, fd > 2
    return fdopen(fd, mode, buffering, *more, **options)
