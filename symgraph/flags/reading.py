"""The syntax of `SYMGRAPH_FLAGS` and of rc files, as users really type and save them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

# Gives advice about a piece of text that is not a setting.
Hint = Callable[[str], str]


class FlagError(ValueError):
    """A flag's name or value cannot be used. The message says where it was set and what to write."""


class Setting(NamedTuple):
    """One `name=value` as the user wrote it, not yet checked, and where it was written."""

    name: str
    value: Any
    source: str


_QUOTED = r""""[^"]*"|'[^']*'|“[^”]*”|‘[^’]*’"""
_NEXT_NAME = r"""["']?[A-Za-z][\w.]*["']?\s*="""
# A value ends at a comma or a line's end, or where the next `name=` follows a space or a semicolon.
_VALUE_END = rf"[ \t;]*(?:[,\r\n]|\Z)|[ \t;]+(?={_NEXT_NAME})"
_FLAG_PATTERN = rf"([^=,\r\n]*)(?:=([ \t]*(?:{_QUOTED})|[^,\r\n]*?))?(?:{_VALUE_END})"
_PASTED_FLAGS = rf"[\w.]+\s*=\s*[\w.:]*\s*,\s*{_NEXT_NAME}"  # a line of an rc file in the syntax of SYMGRAPH_FLAGS
_COMMENTED = rf"^((?:[^=:#;]*[=:]\s*(?:{_QUOTED}))?+.*?)\s[#;].*"
# What editors and Windows write. A short file says too little to tell more code pages apart.
_RC_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def _unquote(text: str) -> str:
    text = text.strip()
    return text[1:-1].strip() if re.fullmatch(_QUOTED, text) else text


def _not_a_setting(text: str, source: str, hint: Hint) -> FlagError:
    return FlagError(f"Cannot read {text!r} (in {source}): a setting is name=value. {hint(text)}")


def split_flags(text: str, source: str, hint: Hint) -> list[Setting]:
    """The settings in text of the form `name=value,name=value`."""
    text = _unquote(text.lstrip("\ufeff"))  # cmd.exe keeps the quotes of `set X="..."`
    settings = []
    for match in re.finditer(_FLAG_PATTERN, text):
        if "=" in match[0] and re.fullmatch(_QUOTED, whole := match[0].strip(", \t\r\n")):
            settings += split_flags(whole, source, hint)
            continue
        name, value = _unquote(match[1]), match[2]
        if name and value is not None:
            settings.append(Setting(name, _unquote(value), source))
        elif name or value is not None:
            raise _not_a_setting(match[0].strip(", \t\r\n"), source, hint)
    return settings


def split_rc(path: str | os.PathLike[str], hint: Hint) -> list[Setting]:
    """The settings in an INI file. Keys under `[global]`, or above the first header, get no prefix."""
    import configparser

    lines = ["[global]", *map(_tidy, _read_text(path).splitlines())]  # so a line's index is its number
    number = 0

    def counted() -> Iterator[str]:
        nonlocal number
        for number in range(len(lines)):
            yield lines[number]

    parser = configparser.ConfigParser(strict=False, interpolation=None, default_section="\n")
    parser.SECTCRE = re.compile(r"\[\s*(?P<header>[^]]*?)\s*]\s*([#;].*)?$")
    # configparser keeps no line numbers, and only the last of repeated keys. A number in each key keeps both.
    parser.optionxform = lambda key: f"{number}:{key}"  # type: ignore[method-assign, assignment]
    try:
        parser.read_file(counted())
    except configparser.ParsingError as error:
        bad = error.errors[0][0] - 1
        raise _not_a_setting(lines[bad].strip(), f"{os.fspath(path)}, line {bad}", hint) from None

    by_line = {}
    for section in parser.sections():
        prefix = "" if section.lower() in ("global", "default", "symgraph") else f"{section}."
        for numbered, value in parser.items(section):
            line, _, key = numbered.partition(":")
            source, (first, *continued) = f"{os.fspath(path)}, line {line}", value.split("\n")
            if re.match(_PASTED_FLAGS, lines[int(line)]):
                found = split_flags(lines[int(line)], source, hint)
            else:
                found = [Setting(_unquote(key), _unquote(re.sub(r"[,;]$", "", first)), source)]
            found[-1] = found[-1]._replace(value=" ".join([found[-1].value, *filter(None, continued)]))
            by_line[int(line)] = [setting._replace(name=prefix + setting.name) for setting in found]
    return [setting for line in sorted(by_line) for setting in by_line[line]]


def _tidy(line: str) -> str:
    """Drop a trailing comment, which configparser would find inside quotes too, and indentation that means nothing."""
    text = re.sub(_COMMENTED, r"\1", line.strip().strip("\ufeff\u200b\x1a")).strip()
    return f" {text}" if line[:1].isspace() and text.startswith("-") else text  # compiler options, continued


def _read_text(path: str | os.PathLike[str]) -> str:
    import chardet

    try:
        with open(path, "rb") as file:
            data = file.read().removesuffix(b"\x1a")  # DOS's end-of-file mark
    except OSError as error:
        raise FlagError(f"Cannot read the rc file {os.fspath(path)}: {error.strerror}.") from None
    encoding = chardet.detect(data, include_encodings=_RC_ENCODINGS)["encoding"]
    if encoding is None:
        raise FlagError(f"The rc file {os.fspath(path)} is not text. Save it as UTF-8.")
    return data.decode(encoding, errors="replace")


def rc_paths(environ: Mapping[str, str]) -> list[str]:
    """The files that `SYMGRAPHRC` names, which must exist, or else `~/.symgraphrc` if it does."""
    if "SYMGRAPHRC" in environ:
        return [os.path.expanduser(path) for path in _unquote(environ["SYMGRAPHRC"]).split(os.pathsep) if path]
    default = os.path.expanduser("~/.symgraphrc")
    return [path for path in (f"{default}.txt", default) if os.path.isfile(path)]  # Notepad adds `.txt`
