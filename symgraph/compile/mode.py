"""Modes: which rewrites run, which back end, and what checks each call."""

from __future__ import annotations

import copy
from typing import Any, Self

from symgraph.flags import FLAGS, config
from symgraph.graph import stored_as
from symgraph.guard import GuardOptions
from symgraph.rewrites.pipeline import Settings

_LINKERS = ("cvm", "cvm_nogc", "c", "c|py", "c|py_nogc", "c&py", "vm", "vm_nogc", "py")


def _flag_value(flag: str, value: Any, role: str) -> str:
    """`value` in the spelling of the flag of the same meaning."""
    kind = FLAGS[flag].kind
    try:
        return str(kind.convert(value))
    except ValueError:
        raise ValueError(f"There is no {role} {value!r}. Use one of: {', '.join(kind.words)}.") from None


@stored_as("Mode")
class Mode:
    """How to compile. `linker="py"` runs on NumPy, and Theano's other linkers mean native code.

    `optimizer` takes the values of the flag, None for no rewrites, or "default" to read the flag when compiling.
    """

    def __init__(self, linker: str | None = None, optimizer: str | None = "default") -> None:
        if linker is not None and linker not in _LINKERS:
            raise ValueError(f"There is no linker {linker!r}. Use 'py' for NumPy, or 'cvm' for native code.")
        self.linker = linker or "cvm"
        self.optimizer = "default" if optimizer == "default" else _flag_value("optimizer", optimizer, "optimizer")
        self.included: tuple[str, ...] = ()
        self.excluded: tuple[str, ...] = ()

    def including(self, *names: str) -> Self:
        """This mode with more rewrites, given by tag or by name."""
        mode = copy.copy(self)
        mode.included = (*self.included, *names)
        mode.excluded = tuple(name for name in self.excluded if name not in names)
        return mode

    def excluding(self, *names: str) -> Self:
        """This mode without some rewrites, given by tag or by name."""
        mode = copy.copy(self)
        mode.included = tuple(name for name in self.included if name not in names)
        mode.excluded = (*self.excluded, *names)
        return mode

    def settings(self) -> Settings:
        """The rewrites that the mode and the flags choose now. Where they disagree, the mode wins."""
        flags = Settings.from_config()
        return Settings(
            flags.optimizer if self.optimizer == "default" else self.optimizer,
            (*(name for name in flags.including if name not in self.excluded), *self.included),
            (*(name for name in flags.excluding if name not in self.included), *self.excluded),
            flags.epsilon,
        )

    def target(self) -> str:
        """The back end that the mode and the flags choose now."""
        if self.linker == "py":
            return "numpy"
        if config.device != "cpu":
            return config.device
        return "c" if config.cc else "numpy"

    def __repr__(self) -> str:
        return f"{type(self).__name__}(linker={self.linker!r}, optimizer={self.optimizer!r})"


@stored_as("NanGuardMode")
class NanGuardMode(Mode):
    """Stops a call in which a NaN or an infinity matters, and explains it. None reads the `nanguard` flag."""

    precision: bool | None = None  # for a mode that was pickled without it

    def __init__(
        self,
        nan_is_error: bool | None = None,
        inf_is_error: bool | None = None,
        big_is_error: bool | None = None,
        optimizer: str | None = "default",
        linker: str | None = None,
        *,
        strict: bool | None = None,
        action: str | None = None,
        precision: bool | None = None,
    ) -> None:
        super().__init__(linker, optimizer)
        self.nan_is_error = nan_is_error
        self.inf_is_error = inf_is_error
        self.big_is_error = big_is_error
        self.strict = strict
        self.precision = precision
        self.action = None if action is None else _flag_value("nanguard.action", action, "action")

    def options(self) -> GuardOptions:
        """The guard's options that the mode and the flags choose now."""
        names = ("nan_is_error", "inf_is_error", "big_is_error", "strict", "action", "precision")
        return GuardOptions.from_config(**{name: getattr(self, name) for name in names})


@stored_as("CompareMode")
class CompareMode(Mode):
    """Checks every call against NumPy, and names the first kernel or rule that departs. Theano calls it DebugMode."""


def get_mode(mode: Mode | str | None) -> Mode:
    """The mode that a name stands for, or with None the one that the flags ask for."""
    if isinstance(mode, Mode):
        return mode
    if mode is not None and not isinstance(mode, str):
        raise TypeError(f"mode must be a name or a Mode, such as 'nanguard' or NanGuardMode(), not {mode!r}.")
    name = config.mode if mode is None else _flag_value("mode", mode, "mode")
    if name == "fast_compile":
        return Mode("py", "default" if config.is_set("optimizer") else "fast_compile")
    return {"fast_run": Mode, "nanguard": NanGuardMode, "compare": CompareMode}[name]()


def get_default_mode() -> Mode:
    """The mode that the flag `mode` names."""
    return get_mode(None)
