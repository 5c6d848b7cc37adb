"""Turns C source into loaded libraries, through the disk cache. With a warm cache the compiler never runs."""

from __future__ import annotations

import ctypes
import functools
import json
import os
import platform
import shlex
import shutil
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from symgraph.backends.c.machine import available_cpus, cpu_identity, thread_count
from symgraph.backends.cache import cached_file
from symgraph.flags import config
from symgraph.graph.forking import spawn_lock
from symgraph.graph.progress import report_stage

Loaded = TypeVar("Loaded")

# Never -ffast-math: it hides NaN, and loading such a library flushes subnormals in the whole thread.
_FLAGS = (
    "-O2",
    "-ftree-vectorize",
    "-fopenmp-simd",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-ffp-contract=off",
    "-fwrapv",
    "-fno-stack-protector",
    "-Werror=implicit-function-declaration",
)
# Jump threading copies the rest of a loop body for each clamp, and the vector code then computes every copy.
# Moving work into or out of the arms of a selection leaves conditions that the vectoriser gives up on.
# Early scheduling interleaves the long chains of several functions, which the processor cannot see across.
_GCC_FLAGS = (
    "-fvect-cost-model=dynamic",
    "-fno-thread-jumps",
    "-fno-tree-pre",
    "-fno-code-hoisting",
    "-fno-tree-sink",
    "-fschedule-insns",
    "-fsched-pressure",
    "-fno-semantic-interposition",
)
_HURRIED_GCC_FLAGS = ("-fno-schedule-insns", "--param=vect-epilogues-nomask=0")
_MESSAGE_LINES = 20


class ToolchainError(RuntimeError):
    """There is no working C compiler, or what it built cannot be loaded."""


@dataclass(frozen=True)
class Compiler:
    """A working compiler. `identity` changes with the command, the binary and the CPU."""

    command: tuple[str, ...]
    identity: str
    version: str
    vector_bits: int
    program_flags: tuple[str, ...]

    def hurried(self) -> Compiler:
        """For a very large program: two to three times as quick, and the same bits from slightly slower code."""
        is_gcc = self.version.startswith("gcc")
        return replace(self, program_flags=(*self.program_flags, *_HURRIED_GCC_FLAGS)) if is_gcc else self

    def build(self, sources: Sequence[Path], flags: Sequence[str], link_flags: Sequence[str], output: Path) -> None:
        """Compile `sources`, in parallel if there are several, into a shared library. Objects go beside it."""
        command = [*self.command, "-fPIC", "-pipe", *flags]
        inputs = [str(source) for source in sources]
        if len(sources) > 1:
            from concurrent.futures import ThreadPoolExecutor

            objects = [str(output.with_name(f"{source.stem}.o")) for source in sources]
            jobs = [[*command, "-c", source, "-o", target] for source, target in zip(inputs, objects, strict=True)]
            with ThreadPoolExecutor(available_cpus()) as executor:
                for finished, _ in enumerate(executor.map(_run, jobs), 1):
                    report_stage(f"{finished} of {len(jobs)} C files done")
            inputs = objects
        _run([*command, "-shared", *inputs, "-o", str(output), *link_flags])
        if not output.exists():
            raise ToolchainError(f"the C compiler {self.command[0]!r} reported success, but wrote nothing.")


class Library:
    """A loaded library. It is unloaded when dropped, so keep it for as long as any address from it."""

    def __init__(self, path: Path) -> None:
        import _ctypes

        self.path = path
        self._library = ctypes.CDLL(str(path))
        # Not at exit: a daemon thread may still be running its code.
        weakref.finalize(self, _ctypes.dlclose, self._library._handle).atexit = False

    def address(self, name: str) -> int:
        """The address of an exported function."""
        import _ctypes

        return int(_ctypes.dlsym(self._library._handle, name))  # type: ignore[attr-defined]


def compile_library(units: Sequence[str], compiler: Compiler | None = None) -> Library:
    """Compile C translation units for this CPU, link them into one library, and load it."""
    compiler = compiler or find_compiler()
    link_flags = _link_flags(compiler)

    def build(output: Path) -> None:
        sources = [output.with_name(f"unit{index}.c") for index in range(len(units))]
        for source, unit in zip(sources, units, strict=True):
            source.write_text(unit, encoding="utf-8", errors="replace")
        compiler.build(sources, compiler.program_flags, link_flags, output)

    return load_built(json.dumps([compiler.identity, compiler.program_flags, link_flags, list(units)]), build, Library)


def load_built(key_text: str, build: Callable[[Path], None], load: Callable[[Path], Loaded]) -> Loaded:
    """Load a shared library from the cache, building it if need be."""
    while True:
        path = _cached(key_text, ".so", build)
        try:
            return load(path)
        except (OSError, ImportError) as error:
            if path.exists():  # else another process cleared the cache just now
                raise ToolchainError(
                    f"compiled code cannot be loaded: {error}. If that folder is mounted noexec, "
                    "set the flag base_compiledir to another."
                ) from error


def find_compiler() -> Compiler:
    """The compiler that the flag `cc` names."""
    if os.name != "posix":
        raise ToolchainError(
            "the C back end needs a POSIX system, such as Linux or macOS. Use WSL, or set the flag cc to nothing."
        )
    try:
        words = [config.cc] if os.path.isfile(config.cc) else shlex.split(config.cc)
    except ValueError as error:
        raise ToolchainError(f"the flag cc={config.cc!r} is not a command: {error}.") from None
    if not words:
        raise ToolchainError("no C compiler is set. Install gcc or clang, and name it in the flag cc.")
    program = shutil.which(os.path.expanduser(words[0]))
    if program is None:
        raise ToolchainError(
            f"the C compiler {words[0]!r} was not found. Install gcc or clang, or name one in the flag cc."
        )
    command = (os.path.abspath(program), *words[1:])
    # A later word may be the real compiler, as in "ccache gcc".
    binaries = [_fingerprint(found) for word in command if not word.startswith("-") and (found := shutil.which(word))]
    return _examine(command, json.dumps([command, binaries, cpu_identity()]))


def describe() -> dict[str, str | int]:
    """Facts for `symgraph doctor`. Raises ToolchainError if there is no working compiler."""
    compiler = find_compiler()
    return {
        "compiler": shlex.join(compiler.command),
        "version": compiler.version,
        "flags": shlex.join(compiler.program_flags),
        "vector_bits": compiler.vector_bits,
        "threads": thread_count(),
    }


def _fingerprint(program: str) -> tuple[str, int, int]:
    status = os.stat(program)
    return os.path.realpath(program), status.st_size, status.st_mtime_ns


@functools.cache
def _examine(command: tuple[str, ...], identity: str) -> Compiler:
    def probe(output: Path) -> None:
        output.write_text(json.dumps(_probe(command)))

    try:
        target, macros = json.loads(_cached(f"probe {identity}", ".json", probe).read_text())
    except OSError:  # the cache was cleared just now
        target, macros = _probe(command)
    is_clang = "__clang__" in macros
    vector_bits = 512 if "__AVX512F__" in macros else 256 if "__AVX__" in macros else 128
    flags = (
        *_FLAGS,
        *(() if is_clang else _GCC_FLAGS),
        *target,
        *(["-mprefer-vector-width=512"] if vector_bits == 512 else []),
    )
    version = ("" if is_clang else "gcc ") + macros.get("__VERSION__", "").strip('"')
    return Compiler(command, identity, version, vector_bits, flags)


def _probe(command: tuple[str, ...]) -> tuple[list[str], dict[str, str]]:
    """The flags that select this CPU, and the macros that the compiler then defines."""
    listing = ["-dM", "-E", "-x", "c", os.devnull]
    target = ["-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"]
    if any(word.startswith(("-march=", "-mcpu=")) for word in command):
        target = []
    try:
        text = _run([*command, *target, *listing])
    except ToolchainError:
        target = []
        text = _run([*command, *listing])
    definitions = (line.split(maxsplit=2) for line in text.splitlines())
    macros = {words[1]: words[2] for words in definitions if len(words) == 3}
    if "__GNUC__" not in macros:
        raise ToolchainError(f"{shlex.join(command)} is neither gcc nor clang. Name one of those in the flag cc.")
    return target, macros


def _link_flags(compiler: Compiler) -> list[str]:
    # Programs have no constructors and need no start-up files, unless the user's words ask for a sanitiser, say.
    if sys.platform == "linux" and len(compiler.command) == 1:
        return ["-nostartfiles", "-lm"]
    return ["-lm"]


def _cached(key_text: str, suffix: str, build: Callable[[Path], None]) -> Path:
    try:
        return cached_file(key_text, suffix, build)
    except OSError as error:
        raise ToolchainError(f"compiled code cannot be written: {error}. Check the folder in TMPDIR.") from error


def _run(command: Sequence[str]) -> str:
    import subprocess

    try:
        with spawn_lock:
            pipe = subprocess.PIPE
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True, errors="replace"
            )
    except OSError as error:
        raise ToolchainError(f"the C compiler {command[0]!r} cannot be run: {error.strerror}.") from error
    with process:
        try:
            output, errors = process.communicate()
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        message = "\n".join(errors.splitlines()[:_MESSAGE_LINES])
        raise ToolchainError(f"the C compiler {command[0]!r} failed with status {process.returncode}.\n{message}")
    return output
