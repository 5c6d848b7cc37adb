"""Finds the routines of this folder's headers that a piece of C calls, so that the compiler reads no others.

Blank lines separate the routines. In one that has `$t`, that stands for f32 or f64, `$bits` for the unsigned type of
the same width, `$f` for the suffix of float32 names, `$fma` for the multiply-add, and `$either(a, b)` for a in float32
and b in float64.
"""

from __future__ import annotations

import functools
import re
from pathlib import Path
from string import Template

_NAME = re.compile(r"\bsg_\w+")
_DEFINED = re.compile(r"^SG_INLINE \w+ (\w+)", re.MULTILINE)
_PRECISIONS = (
    {"t": "f32", "bits": "u32", "f": "f", "fma": "SG_FMAF", "either": "SG_FIRST"},
    {"t": "f64", "bits": "u64", "f": "", "fma": "SG_FMA", "either": "SG_SECOND"},
)
_MACROS = "#define SG_FIRST(a, b) (a)\n#define SG_SECOND(a, b) (b)\n"


@functools.cache
def _routines() -> dict[str, str]:
    routines = {}
    for path in sorted(Path(__file__).parent.glob("*.h")):
        for paragraph in path.read_text(encoding="utf-8").split("\n\n"):
            for words in _PRECISIONS:
                text = Template(paragraph).substitute(words)
                routines.update(dict.fromkeys(_DEFINED.findall(text), text + "\n"))
    return routines


def routines_for(source: str) -> str:
    """The definitions that `source` needs, each after those that it calls."""
    routines, ordered = _routines(), dict[str, None]()
    pending = sorted(routines.keys() & _NAME.findall(source))
    while pending:
        name = pending[-1]
        missing = (routines.keys() & _NAME.findall(routines[name])) - {name, *ordered}
        if missing:
            pending += sorted(missing)
        else:
            ordered[pending.pop()] = None
    return "".join([_MACROS, *map(routines.__getitem__, ordered)]) if ordered else ""
