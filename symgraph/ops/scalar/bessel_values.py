"""SciPy's Bessel functions, corrected at the ends of their ranges and near their first zeros."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from symgraph.ops.scalar import double_double as dd
from symgraph.ops.scalar.double_double import Pair
from symgraph.ops.scalar.gamma_values import replaced
from symgraph.ops.scalar.special import from_scipy


def _hankel(v: np.ndarray, x: np.ndarray) -> Any:
    """Hankel's expansion. SciPy subtracts the phase from x, which rounds it away for a large x."""
    size, term, sums = np.abs(x), np.ones_like(x), [np.ones_like(x), np.zeros_like(x)]
    for k in range(1, 30):
        term = term * (4 * v * v - (2 * k - 1) ** 2) / (8 * k) / size * (1 if k % 2 else -1)
        sums[k % 2] = sums[k % 2] + term
    degrees = np.fmod(v, 4) * 90 + 45
    cos, sin = from_scipy("cosdg")(degrees), from_scipy("sindg")(degrees)
    wave = np.cos(size) * (sums[0] * cos + sums[1] * sin) + np.sin(size) * (sums[0] * sin - sums[1] * cos)
    return wave * np.sqrt(2 / np.pi) / np.sqrt(size) * _reflection(v, x)


def _reflection(v: np.ndarray, x: np.ndarray) -> Any:
    """The factor from |x| to x, which is NaN for a negative x and a fractional order."""
    return np.where(x < 0, (-1.0) ** v, 1)


def _first_term(v: np.ndarray, x: np.ndarray) -> Any:
    return x**v * (0.5**v * from_scipy("rgamma")(v + 1))


def _is_tiny(v: np.ndarray, x: np.ndarray) -> Any:
    return (np.abs(x) < 1e-9) & (v >= 0)


def _miller(v: np.ndarray, x: np.ndarray) -> Any:
    """Miller's downward recurrence in 32 digits, for a whole order and 2 < |x| < 100. J0 + 2 J2 + 2 J4 + ... is 1."""
    step, above, current = dd.divide(Pair(2.0), Pair(x)), Pair(0.0), Pair(1e-270)
    total, wanted = Pair(0.0), np.zeros_like(x)
    for k in reversed(range(180)):
        above, current = current, dd.subtract(dd.multiply(dd.multiply(step, Pair(k + 1.0)), current), above)
        wanted = np.where(v == k, current.high, wanted)
        if k % 2 == 0:
            total = dd.add(total, dd.add(current, current) if k else current)
    return wanted / total.high


def jv(v: Any, x: np.ndarray) -> Any:
    is_wide, v, x = x.dtype == "float64", np.asarray(v, "float64"), x.astype("float64")
    size = np.abs(x)
    result = replaced(from_scipy("jv")(v, x), np.isfinite(x) & (size > 25 + v * v / 2), _hankel, v, x)
    is_whole = (v >= 0) & (v == np.rint(v))
    near_zero = is_wide & is_whole & (size > v + 2) & (size < 100) & (np.abs(result) * np.sqrt(size) < 0.05)
    return replaced(replaced(result, near_zero, _miller, v, x), _is_tiny(v, x), _first_term, v, x)


def j0(x: np.ndarray) -> Any:
    return replaced(from_scipy("j0")(x.astype("float64")), np.abs(x) > 2, partial(jv, 0), x)


def j1(x: np.ndarray) -> Any:
    return replaced(from_scipy("j1")(x.astype("float64")), (np.abs(x) > 3) | (np.abs(x) < 1e-9), partial(jv, 1), x)


def _unscaled(scaled: Any, x: np.ndarray) -> Any:
    """scaled * exp(|x|), whose second factor overflows before the product does."""
    half = np.exp(np.abs(x) / 2)
    return np.where(np.isinf(half), np.copysign(half, scaled), scaled * half * half)


def i0(x: np.ndarray) -> Any:
    x = x.astype("float64")
    return _unscaled(from_scipy("i0e")(x), x)


def i1(x: np.ndarray) -> Any:
    x = x.astype("float64")
    return _unscaled(from_scipy("i1e")(x), x)


def iv(v: np.ndarray, x: np.ndarray) -> Any:
    v, x = v.astype("float64"), x.astype("float64")
    result = replaced(from_scipy("iv")(v, x), _is_tiny(v, x), _first_term, v, x)
    large = (np.abs(x) > 25 + v * v / 2) | (~np.isfinite(result) & (np.abs(x) > 700))
    result = replaced(result, large, lambda v, x: _unscaled(from_scipy("ive")(v, x), x), v, x)
    return np.where((np.abs(x) >= 1400) & (np.abs(x) > 2 * np.abs(v)), np.inf * _reflection(v, x), result)
