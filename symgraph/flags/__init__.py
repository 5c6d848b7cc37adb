"""The flags: one typed, documented table, and `config`, which holds their values."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import platformdirs

from symgraph.flags.kinds import (
    BOOL,
    FLOAT_X,
    NAMES,
    Kind,
    as_switch,
    choice,
    fold,
    to_command,
    to_device,
    to_epsilon,
    to_folder,
    to_optional_folder,
    to_positive,
    whole_number,
)
from symgraph.flags.reading import FlagError, Setting, rc_paths, split_flags, split_rc

__all__ = [
    "FLAGS",
    "Config",
    "FlagError",
    "Setting",
    "UnknownFlagError",
    "config",
    "find_flag",
    "parse_flags",
    "parse_rc",
]


class UnknownFlagError(FlagError, AttributeError):
    """No flag has this name."""


class Flag(NamedTuple):
    """A row of the table. A callable default depends on the machine, and `doc` describes it."""

    default: Any
    kind: Kind
    doc: str


def _default_compiler() -> str:
    # With none installed this is still `cc`: the C back end then warns, whereas an empty flag is a choice.
    return os.environ.get("CC") or next((name for name in ("cc", "gcc", "clang") if shutil.which(name)), "cc")


def _default_cache_folder() -> str:
    return platformdirs.user_cache_dir("symgraph", appauthor=False)


def _flag(default: Any, kind: Kind, doc: str) -> Any:
    """Declare a flag. The class holds this row, and each instance the value, of the annotated type."""
    return Flag(default, kind, doc)


class _Section:
    """A group of flags. Values lie in the instance's `__dict__`, so that reading one runs no code."""

    _root: Config
    _prefix: str

    def __init__(self, root: Config, prefix: str) -> None:
        vars(self).update(_root=root, _prefix=prefix)
        for name, flag in _declared_flags(type(self)).items():
            vars(self)[name] = flag.default() if callable(flag.default) else flag.default

    def __setattr__(self, name: str, value: Any) -> None:
        self._root.set(self._prefix + name, value, f"an assignment to config.{self._prefix}{name}")

    def __repr__(self) -> str:
        values = self._root.to_dict()
        return "\n".join(f"{name} = {value!r}" for name, value in values.items() if name.startswith(self._prefix))


class _NanGuardFlags(_Section):
    action: str = _flag(
        "raise",
        choice("raise", "warn", "skip", "pdb"),
        "On a bad value: raise, warn and go on, skip this call's updates, or open the debugger.",
    )
    strict: bool = _flag(False, BOOL, "Also stop at bad intermediate values that reach no result.")
    dump: str = _flag(
        "",
        Kind("a folder, or empty", to_optional_folder),
        "Where to save each failing call, for `symgraph replay`. Empty or `False` saves nothing.",
    )
    precision: bool = _flag(
        False, BOOL, "Run a sample of the calls again in higher precision, and stop at errors that stay finite."
    )
    nan_is_error: bool = _flag(True, BOOL, "The guard treats NaN as a bad value.")
    inf_is_error: bool = _flag(True, BOOL, "The guard treats an infinity as a bad value.")
    big_is_error: bool = _flag(False, BOOL, "The guard treats a magnitude above 1e10 as a bad value.")
    max_skips: int = _flag(10, whole_number(0), "With `action=skip`, how many calls in a row may be skipped.")
    history: int = _flag(64, whole_number(0), "How many calls the guard remembers, to show what has been growing.")


class _CudaFlags(_Section):
    pool: bool = _flag(True, BOOL, "Reuse device memory through a pool.")
    graphs: bool = _flag(True, BOOL, "Record repeated calls as CUDA graphs. This needs `cuda.pool`.")
    cublas: bool = _flag(True, BOOL, "Use cuBLAS for matrix products where it is installed.")
    compiler: str = _flag(
        "auto",
        choice("auto", "nvrtc", "nvcc"),
        "What compiles kernels. `auto` is NVRTC if it can be used, or else nvcc.",
    )
    tf32: bool = _flag(
        False, BOOL, "Let cuBLAS round the operands of float32 products to TF32, about 3 digits, for tensor cores."
    )
    keep_sources: str = _flag(
        "",
        Kind("a folder, or empty", to_optional_folder),
        "Where to save each module's source. Kernels then carry line numbers, for compute-sanitizer and profilers.",
    )


class _MpiFlags(_Section):
    cuda_aware: bool = _flag(False, BOOL, "Hand device memory straight to MPI, which must be built for that.")
    timeout: float = _flag(
        600.0, Kind("a positive number", to_positive), "Seconds to wait for the other ranks in a collective."
    )


class _LimitFlags(_Section):
    nodes: int = _flag(1_000_000, whole_number(1), "The most nodes in a graph that is compiled or loaded.")
    bundle_mb: int = _flag(32768, whole_number(1), "The most megabytes that a bundle may unpack to.")
    manifest_expansion: int = _flag(
        400,
        whole_number(100),
        "The most memory that a bundle's JSON may take beyond 32 MB, as a multiple of its compressed size.",
    )


class Config(_Section):
    """All flags, as attributes: `config.floatX`, `config.nanguard.action`. Assignment checks the value."""

    mode: str = _flag(
        "fast_run",
        choice(
            "fast_run",
            "fast_compile",
            "nanguard",
            "compare",
            Mode="fast_run",
            NanGuardMode="nanguard",
            DebugMode="compare",
        ),
        "How functions run: as native code, on NumPy, under the NaN guard, or checked against NumPy. "
        "`NanGuardMode` means `nanguard`, and `DebugMode` means `compare`.",
    )
    device: str = _flag(
        "cpu",
        Kind("`cpu`, `cuda`, `cudaN`", to_device, ("cpu", "cuda")),
        "Where functions run. `cuda1` is the second GPU.",
    )
    floatX: str = _flag("float64", FLOAT_X, "The dtype of `T.matrix()` and the like.")
    optimizer: str = _flag(
        "fast_run",
        choice("fast_run", "fast_compile", "none", "merge", "stabilize", "o1", "o2", "o3", "o4"),
        "Which rewrites run. `none` runs the graph as written.",
    )
    optimizer_excluding: str = _flag("", NAMES, "Tags or names of rewrites to leave out.")
    optimizer_including: str = _flag("", NAMES, "Tags or names of rewrites to add.")
    epsilon: str | float = _flag(
        "off",
        Kind("`off`, `auto`, a positive number", to_epsilon, ("off", "auto")),
        "Insert an epsilon where range analysis cannot prove an operation safe. This changes results.",
    )
    cc: str = _flag(
        _default_compiler,
        Kind("a command, or empty", to_command),
        "The C compiler. Empty runs on NumPy. Default: `$CC`, else the first of `cc`, `gcc` and `clang` found.",
    )
    threads: int = _flag(0, whole_number(0, 1024), "Threads for generated C. With 0, the available cores decide.")
    base_compiledir: str = _flag(
        _default_cache_folder,
        Kind("a folder", to_folder),
        "The compile cache. Default: `symgraph` in the user's cache folder (`~/.cache` on Linux).",
    )
    cache_limit_mb: int = _flag(1024, whole_number(1), "The size of the compile cache, in megabytes.")
    profile: bool = _flag(False, BOOL, "Profile every function.")
    compute_test_value: str = _flag(
        "off",
        choice("off", "ignore", "warn", "raise"),
        "Evaluate each new variable on its inputs' `tag.test_value`. The setting says what to do if one is missing.",
    )
    on_unused_input: str = _flag(
        "raise", choice("raise", "warn", "ignore"), "What `function` does about an input that nothing uses."
    )
    warn_float64: str = _flag(
        "ignore", choice("ignore", "warn", "raise"), "What happens when a float64 variable is made."
    )
    nanguard: _NanGuardFlags
    cuda: _CudaFlags
    mpi: _MpiFlags
    limits: _LimitFlags
    _sources: dict[str, str]

    def __init__(self) -> None:
        super().__init__(self, "")
        vars(self)["_sources"] = {}
        vars(self).update({name: section(self, f"{name}.") for name, section in _SECTIONS.items()})

    @classmethod
    def from_environment(cls, environ: Mapping[str, str] = os.environ) -> Config:
        """The defaults, then the rc files, then `SYMGRAPH_FLAGS`. The last setting of a flag wins."""
        loaded = cls()
        settings = [setting for path in rc_paths(environ) for setting in parse_rc(path)]
        for setting in settings + parse_flags(environ.get("SYMGRAPH_FLAGS", ""), "SYMGRAPH_FLAGS"):
            loaded.set(*setting)
        return loaded

    def get(self, name: str) -> Any:
        """Return the value of a flag.

        Parameters
        ----------
        name
            The flag's dotted name, such as "nanguard.action".
        """
        values, key = self._slot(_require_flag(name, "config.get"))
        return values[key]

    def set(self, name: str, value: Any, source: str = "config.set") -> None:
        """Change one flag. A name or a value that cannot be used raises `FlagError`.

        Parameters
        ----------
        name
            The flag's dotted name.
        value
            The new value, which may be given as text.
        source
            Where the setting was written, for errors and for `source()`.
        """
        name = _require_flag(name, source)
        kind = FLAGS[name].kind
        try:
            converted = kind.convert(value)
        except (ValueError, TypeError, OverflowError):
            expected = kind.description.replace("`", "")
            hint = _value_hint(name, value)
            raise FlagError(f"{name} cannot be {value!r} (set in {source}). It takes: {expected}.{hint}") from None
        values, key = self._slot(name)
        values[key] = converted
        self._sources[name] = source

    def source(self, name: str) -> str | None:
        """Return where the user set a flag, or None if the user has not set it.

        Parameters
        ----------
        name
            The flag's dotted name.
        """
        return self._sources.get(_require_flag(name, "config.source"))

    def is_set(self, name: str) -> bool:
        """Return whether the user has set a flag, even if to its default value.

        Parameters
        ----------
        name
            The flag's dotted name.
        """
        return self.source(name) is not None

    def to_dict(self) -> dict[str, Any]:
        """Return a dict of every flag's value, by dotted name."""
        return {name: self.get(name) for name in FLAGS}

    @contextlib.contextmanager
    def change_flags(self, flags: Mapping[str, Any] | None = None, /, **more: Any) -> Iterator[None]:
        """Set flags for a `with` block or a decorated function, in all threads, and put them back afterwards.

        Parameters
        ----------
        flags
            A dict of values by dotted name, such as `{"nanguard.action": "warn"}`.
        **more
            Values by keyword, with two underscores for a dot, such as `nanguard__action="warn"`.

        Examples
        --------
        >>> with symgraph.config.change_flags(floatX="float32"):
        ...     print(T.vector().dtype)
        float32
        """
        changes = {_require_flag(name, "change_flags"): value for name, value in {**(flags or {}), **more}.items()}
        with self.preserved(changes):
            for name, value in changes.items():
                self.set(name, value, "change_flags")
            yield

    @contextlib.contextmanager
    def preserved(self, names: Iterable[str] | None = None) -> Iterator[None]:
        """On leaving the block, put these flags (by default all) back as they are now."""
        names = FLAGS if names is None else [_require_flag(name, "config.preserved") for name in names]
        before = {name: (self.get(name), self.source(name)) for name in names}
        try:
            yield
        finally:
            for name, (value, source) in before.items():
                values, key = self._slot(name)
                values[key] = value
                if source is None:
                    self._sources.pop(name, None)
                else:
                    self._sources[name] = source

    def _slot(self, name: str) -> tuple[dict[str, Any], str]:
        section, _, key = name.rpartition(".")
        return vars(getattr(self, section) if section else self), key


def _declared_flags(section: type, prefix: str = "") -> dict[str, Flag]:
    return {prefix + name: flag for name, flag in vars(section).items() if isinstance(flag, Flag)}


_SECTIONS: dict[str, type[_Section]] = {
    "nanguard": _NanGuardFlags,
    "cuda": _CudaFlags,
    "mpi": _MpiFlags,
    "limits": _LimitFlags,
}

FLAGS: dict[str, Flag] = _declared_flags(Config) | {
    name: flag for prefix, section in _SECTIONS.items() for name, flag in _declared_flags(section, f"{prefix}.").items()
}
_FOLDED_NAMES = {fold(name).replace(".", ""): name for name in FLAGS}


def find_flag(name: str) -> str | None:
    """The table's spelling of a flag's name as someone typed it, or None if there is no such flag."""
    if name in FLAGS:
        return name
    # Theano calls the guard's section `NanGuardMode`.
    return _FOLDED_NAMES.get(fold(name).replace(".", "").replace("nanguardmode", "nanguard"))


def _require_flag(name: str, source: str) -> str:
    found = find_flag(name)
    if found is None:
        raise UnknownFlagError(f"There is no flag {name!r} (set in {source}). {_name_hint(name)}")
    return found


def _closest(text: str, candidates: Iterable[str]) -> str | None:
    import difflib

    by_folded = {fold(candidate): candidate for candidate in candidates}
    matches = difflib.get_close_matches(fold(text), by_folded, n=1)
    return by_folded[matches[0]] if matches else None


def _as_setting(word: str) -> str | None:
    """`NanGuardMode` -> `mode=nanguard`: the setting meant by a value that stands alone, or as a name."""
    for name in ("mode", "device", "floatX"):
        with contextlib.suppress(ValueError):
            return f"{name}={FLAGS[name].kind.convert(word)}"
    return None


def _name_hint(name: str) -> str:
    last_part = name.rpartition(".")[2]
    by_last_part = {flag.rpartition(".")[2]: flag for flag in FLAGS}
    misplaced = {fold(part): flag for part, flag in by_last_part.items()}.get(fold(last_part))
    if misplaced is None and (setting := _as_setting(last_part)):
        return f"That is a value: write {setting} (under [global] in an rc file)."
    meant = misplaced or _closest(name, FLAGS) or by_last_part.get(_closest(last_part, by_last_part) or "")
    if meant is None:
        return f"The flags are: {', '.join(FLAGS)}."
    section, _, key = meant.rpartition(".")
    return f"Did you mean {meant} (in an rc file, {key} under [{section or 'global'}])?"


def _value_hint(name: str, value: Any) -> str:
    if FLAGS[name].kind.convert in (to_folder, to_optional_folder) and as_switch(value) is not None:
        return f" It is not a switch: name the folder, as in {name}=./{name.rpartition('.')[2]}."
    if not isinstance(value, str):
        return ""
    if name == "device" and fold(value).startswith("gpu"):
        return f" Did you mean device={fold(value).replace('gpu', 'cuda')}?"
    if word := _closest(value, FLAGS[name].kind.words):
        return f" Did you mean {name}={word}?"
    setting = _as_setting(value)
    return f" Did you mean {setting}?" if setting else ""


def _setting_hint(text: str) -> str:
    if setting := _as_setting(text):
        return f"Did you mean {setting}?"
    if name := find_flag(text):
        return f"{name} takes: {FLAGS[name].kind.description.replace('`', '')}."
    return "Join the items of a list with ':', and quote a value that holds a comma."


def parse_flags(text: str, source: str) -> list[Setting]:
    """Split `name=value,name=value` into settings, in order. Names and values are not checked."""
    return split_flags(text, source, _setting_hint)


def parse_rc(path: str | os.PathLike[str]) -> list[Setting]:
    """Read an rc file into settings named `section.key`, in order. Names and values are not checked."""
    return split_rc(path, _setting_hint)


config = Config.from_environment()
