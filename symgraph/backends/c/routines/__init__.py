"""The routines that generated programs call: `sort.c`, and `linalg.c` on the views and block operations of `blocks.h`.

Each file is compiled for this machine when a program first needs it, and kept in the cache. LAPACK comes from SciPy,
which is imported only when a program first has a large matrix.
"""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path
from types import ModuleType

from symgraph.backends.c import native
from symgraph.backends.c.toolchain import Compiler, Library, ToolchainError, compile_library
from symgraph.backends.loops.ir import DECLINED, RoutineCall
from symgraph.backends.loops.polynomial import Expr
from symgraph.backends.loops.sizes import Sizes

# A matrix of up to this many rows is left to plain loops, which take less time than it would to import SciPy.
SMALL = 32
_TILE = 256  # the longest side of a product that one task computes

_SORT = "sg_argsort"
_FOLDER = Path(__file__).parent
_OPENBLAS_PREFIXES = ("scipy_openblas", "openblas")


def routine_address(compiler: Compiler, name: str, rows: int) -> int:
    """The routine, ready for operands of up to so many rows."""
    if name == _SORT:
        return _load(compiler, "sort.c").address(name)
    library = _load(compiler, "blocks.h", "linalg.c")
    if rows > SMALL:
        connect_lapack(library)
    return library.address(name)


@functools.cache
def _load(compiler: Compiler, *files: str) -> Library:
    paths = [native.FOLDER / name for name in ("program.h", "maths.h", "kernel.h")]
    texts = [path.read_text(encoding="utf-8") for path in (*paths, *(_FOLDER / name for name in files))]
    definitions = f"#define SMALL {SMALL}\n#define TILE {_TILE}\n#define DECLINED {DECLINED}\n"
    return compile_library(["".join([definitions, *texts])], compiler)


def routine_scratch_bytes(sizes: Sizes, call: RoutineCall) -> Expr:
    """What a routine needs on each thread."""
    rows = call.numbers[0]
    return 16 * rows if call.name == _SORT else sizes.derived(_block_bytes, rows, natural=True)


def _block_bytes(rows: int) -> int:
    return 0 if rows <= SMALL else 8 * _TILE * _TILE


@functools.cache
def connect_lapack(routines: Library) -> None:
    """Give the routines the functions in their `sg_lapack`, in its order."""
    from scipy.linalg import cython_blas, cython_lapack

    addresses = [_exported(cython_blas, name) for name in ("dtrsm", "dtrsv")]
    addresses += [_exported(cython_lapack, name) for name in ("dpotrf", "dgetrf")]
    table = (ctypes.c_void_p * 6)(*addresses, *_thread_controls(cython_blas))
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(routines.address("sg_use_lapack"))(table)


def _exported(module: ModuleType, name: str) -> int:
    """The address of a function of a Cython module. It is in a capsule, whose name is its signature."""
    capsule, api = module.__pyx_capi__[name], ctypes.pythonapi
    signature = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    if b" int *" not in signature:
        raise ToolchainError(f"this build of SciPy does not use 32-bit integers: its {name} is {signature.decode()}.")
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", api))
    return int(get_pointer(capsule, signature))


def _thread_controls(module: ModuleType) -> list[int | None]:
    """The functions that get and set the thread count of the module's BLAS, if that is OpenBLAS."""
    library = ctypes.CDLL(module.__file__)  # a symbol is looked for in the libraries that it is linked to as well
    for prefix in _OPENBLAS_PREFIXES:
        names = [f"{prefix}_{verb}_num_threads" for verb in ("get", "set")]
        if all(hasattr(library, name) for name in names):
            return [ctypes.cast(library[name], ctypes.c_void_p).value for name in names]
    return [None, None]
