"""The kinds of value that flags take, and how each is converted from what a user writes."""

from __future__ import annotations

import math
import operator
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple


class Kind(NamedTuple):
    """The values that a flag takes. `convert` raises ValueError or TypeError for any other."""

    description: str
    convert: Callable[[Any], Any]
    words: tuple[str, ...] = ()


def fold(text: str) -> str:
    """Drop the differences that do not tell names apart: letter case, spaces, `_` and `-`."""
    return re.sub(r"[\s_-]", "", text).lower()


def choice(*words: str, **aliases: str) -> Kind:
    spellings = {fold(word): word for word in words} | {fold(alias): word for alias, word in aliases.items()}

    def convert(value: Any) -> str:
        text = fold(str(getattr(value, "__name__", value)))  # `np.float32` names itself
        if text not in spellings:
            raise ValueError(text)
        return spellings[text]

    return Kind(", ".join(f"`{word}`" for word in words), convert, words)


_FLOATS = choice("float64", "float32", "float16", "bfloat16")


def _to_float_x(value: Any) -> str:
    name: str = _FLOATS.convert(value)
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  (so that NumPy knows the name, as in `np.zeros(3, config.floatX)`)
    return name


FLOAT_X = _FLOATS._replace(convert=_to_float_x)


def as_switch(value: Any) -> bool | None:
    """True or False for any spelling of these, and None for anything else. A `Path` is never a switch."""
    text = "" if isinstance(value, os.PathLike) else str(value).strip().lower()
    return True if text in ("true", "yes", "on", "1") else False if text in ("false", "no", "off", "0") else None


def _to_bool(value: Any) -> bool:
    switch = as_switch(value)
    if switch is None:
        raise ValueError(value)
    return switch


def _unless_off(value: Any) -> Any:
    """For a flag that takes free text: `False` and `None` mean empty, and `True` is refused, since it names nothing."""
    switch = as_switch(value)
    if switch:
        raise ValueError(value)
    is_none = value is None or (isinstance(value, str) and value.strip().lower() == "none")
    return "" if is_none or switch is False else value


def whole_number(lowest: int, highest: int | None = None) -> Kind:
    def convert(value: Any) -> int:
        number = int(value) if isinstance(value, str) else operator.index(value)
        if isinstance(value, bool) or number < lowest or (highest is not None and number > highest):
            raise ValueError(value)
        return number

    limits = f"{lowest} or more" if highest is None else f"{lowest} to {highest}"
    return Kind(f"a whole number, {limits}", convert)


def to_positive(value: Any) -> float:
    number = float(value)
    if isinstance(value, bool) or not 0 < number < math.inf:
        raise ValueError(value)
    return number


def to_epsilon(value: Any) -> str | float:
    text = str(value).strip().lower()
    if text in ("off", "none", "false", "no"):
        return "off"
    return "auto" if text == "auto" else to_positive(value)


def to_device(value: Any) -> str:
    match = re.fullmatch(r"cpu|cuda(?::?([0-9]+))?", str(value).strip().lower())
    if match is None:
        raise ValueError(value)
    return match[0] if match[1] is None else f"cuda{int(match[1])}"


def _to_names(value: Any) -> str:
    value = _unless_off(value)
    joined = value if isinstance(value, str) else ":".join(value)
    return ":".join(re.findall(r"[^\s:,]+", joined))


def _to_text(value: Any) -> str:
    text = os.fsdecode(_unless_off(value)).strip()
    if "\0" in text:
        raise ValueError(text)
    return text


def to_command(value: Any) -> str:
    # In lower case these are programs, and the usual way to name a compiler that does nothing.
    return value if value in ("false", "true") else _to_text(value)


def to_optional_folder(value: Any) -> str:
    text = _to_text(value)
    # Absolute, so that a later `chdir` does not move it.
    return os.path.abspath(os.path.expanduser(os.path.expandvars(text))) if text else ""


def to_folder(value: Any) -> str:
    folder = to_optional_folder(value)
    if not folder:
        raise ValueError(value)
    return folder


BOOL = Kind("`True`, `False`", _to_bool, ("True", "False"))
NAMES = Kind("names joined by `:`", _to_names)
