"""Counter-based random numbers: a pure function of a key and a position, so they fuse and are the same everywhere.

The generator is Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011).
It needs only 32-bit additions, rotations and exclusive ors, which every vector unit has.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from symgraph.ops.elemwise import EXACT, IRREGULAR, Elemwise, define

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_ROUNDS = 20


def _halves(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.array(words).astype("uint32"), np.array(words >> np.uint64(32)).astype("uint32")


def threefry(key: np.ndarray, counter: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two random 32-bit words for each pair of uint64 numbers."""
    key, counter = np.broadcast_arrays(key, counter) if key.ndim else (key, counter)
    (k0, k1), (x, y) = _halves(key), _halves(counter)
    keys = (k0, k1, k0 ^ k1 ^ np.uint32(_PARITY))
    x += k0
    y += k1
    for turn in range(_ROUNDS):
        distance = _ROTATIONS[turn % 8]
        x += y
        y[...] = ((y << distance) | (y >> (32 - distance))) ^ x
        if turn % 4 == 3:
            injection = turn // 4 + 1
            x += keys[injection % 3]
            y += keys[(injection + 1) % 3]
            y += injection
    return x, y


def _threefry_code() -> str:
    """The same rounds as C statements, unrolled so that the loop around them vectorises."""
    lines = [
        f"u32 k0 = (u32)key, k1 = (u32)(key >> 32), k2 = k0 ^ k1 ^ {_PARITY:#x}u;",
        "u32 x = (u32)counter + k0, y = (u32)(counter >> 32) + k1;",
    ]
    for turn in range(_ROUNDS):
        distance = _ROTATIONS[turn % 8]
        lines.append(f"x += y; y = ((y << {distance}) | (y >> {32 - distance})) ^ x;")
        if turn % 4 == 3:
            injection = turn // 4 + 1
            lines.append(f"x += k{injection % 3}; y += k{(injection + 1) % 3} + {injection};")
    return "\n    ".join(lines)


def _uniform32(key: np.ndarray, counter: np.ndarray) -> Any:
    x, _ = threefry(key, counter)
    return ((x >> 9).astype("float32") + np.float32(0.5)) * np.float32(2.0**-23)


def _uniform64(key: np.ndarray, counter: np.ndarray) -> Any:
    x, y = threefry(key, counter)
    return ((x >> 6) * 2.0**26 + (y >> 6) + 0.5) * 2.0**-52


def _uniform(bits: int, numpy: Callable[..., Any], value: str, margin: float) -> Elemwise:
    """(key, counter) -> the middle of one of many equal cells of [0, 1], so never 0 or 1."""
    header = f"SG_INLINE f{bits} sg_uniform{bits}(u64 key, u64 counter)"
    return define(
        f"uniform{bits}",
        2,
        numpy,
        f"sg_uniform{bits}($0, $1)",
        support=f"\n{header} {{\n    {_threefry_code()}\n    return {value};\n}}",
        result=lambda key, counter: f"float{bits}",
        operands=lambda given, result: ["uint64", "uint64"],
        cost=90,
        ulps=EXACT,
        arguments=(IRREGULAR, IRREGULAR),
        image=(margin, 1 - margin),
    )


UNIFORM = {
    "float32": _uniform(32, _uniform32, "((f32)(i32)(x >> 9) + 0.5f) * 0x1p-23f", 2.0**-24),
    "float64": _uniform(64, _uniform64, "((f64)(i32)(x >> 6) * 0x1p26 + (f64)(i32)(y >> 6) + 0.5) * 0x1p-52", 2.0**-53),
}


def _quantile(distribution: str, parameters: int, image: tuple[float, float]) -> Elemwise:
    """(u, *parameters) -> the inverse distribution function, which SciPy computes on the host."""

    def quantile(u: np.ndarray, *given: np.ndarray) -> Any:
        import scipy.stats

        values = getattr(scipy.stats, distribution).ppf(u, *given)
        # A NaN parameter gives a NaN draw, which the guard can follow to its source.
        if (np.isnan(values) & ~np.isnan(sum(given))).any():
            raise ValueError(f"The parameters of the {distribution} distribution are out of range: {given}.")
        return values

    arguments = (IRREGULAR,) * (1 + parameters)  # a parameter that is out of range raises, so none gives NaN
    name = f"{distribution}_quantile"
    return define(name, len(arguments), quantile, "", result=lambda *_: "float64", image=image, arguments=arguments)


binomial_quantile = _quantile("binom", 2, (0, np.inf))
poisson_quantile = _quantile("poisson", 1, (0, np.inf))
gamma_quantile = _quantile("gamma", 1, (0, np.inf))
beta_quantile = _quantile("beta", 2, (0, 1))
