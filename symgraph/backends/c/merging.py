"""Merges functions that differ only in their numbers, as the layers or steps of an unrolled graph do.

The C compiler's time is most of a large graph's, and it then grows with the kinds of kernel, not with their count.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

_FEWEST_ALIKE = 3
# Decimal literals whose C type is plain to see: an int, a double or a float. A variable of that type can stand in.
_NUMBER = re.compile(r"(?<![\w.])(?<![eEpP][-+])(\d+\.\d*(?:e[-+]?\d+)?f?|\d+e[-+]?\d+f?|0|[1-9]\d{0,8})(?![\w.])")
NUMBER_TYPE = "typedef union { i32 as_i32; f32 as_f32; f64 as_f64; } sg_number;\n"


class Merged(NamedTuple):
    """A function's body, and the initialisers of the `sg_number`s that it expects after its operands."""

    body: str
    numbers: list[str]


def _type_of(literal: str) -> str:
    return "i32" if literal.isdigit() else "f32" if literal.endswith("f") else "f64"


def merge_alike(functions: Iterable[tuple[str, int]]) -> dict[tuple[str, int], Merged]:
    """Replacements for those that have relatives. A function is given as its body and its count of operands."""
    merged: dict[tuple[str, int], Merged] = {}
    families: dict[tuple[object, ...], dict[tuple[str, int], list[str]]] = defaultdict(dict)
    for body, operands in dict.fromkeys(functions):
        pieces = _NUMBER.split(body)
        literals = pieces[1::2]
        families[operands, *pieces[::2], *map(_type_of, literals)][body, operands] = literals
    for family in families.values():
        if len(family) >= _FEWEST_ALIKE:
            merged.update(zip(family, _merge(*next(iter(family)), list(family.values())), strict=True))
    return merged


def _merge(body: str, operands: int, literals: list[list[str]]) -> list[Merged]:
    """`literals` has a row for each function. Those in the places that differ become variables."""
    pieces = _NUMBER.split(body)
    names: dict[tuple[str, ...], str] = {}
    for place, column in enumerate(zip(*literals, strict=True)):
        if len(set(column)) > 1:
            pieces[2 * place + 1] = names.setdefault(column, f"number{len(names)}")
    lines = [f"    const sg_number *const numbers = (const sg_number *)call->arrays[{operands}];"]
    for position, (column, name) in enumerate(names.items()):
        kind = _type_of(column[0])
        lines.append(f"    const {kind} {name} = numbers[{position}].as_{kind};")
    body = "\n".join([*lines, "".join(pieces)])
    return [Merged(body, [f"{{.as_{_type_of(n)} = {n}}}" for n in row]) for row in zip(*names, strict=True)]
