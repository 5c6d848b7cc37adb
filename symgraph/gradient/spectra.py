"""The factors of one matrix as arrays: which values are tied, and the factors of nearby matrices where they are not."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from symgraph.graph.dtypes import FLOAT64, as_dtype
from symgraph.ops.linalg import Spectral

Factors = Sequence[np.ndarray]

EPSILON = FLOAT64.eps


def _ascending(op: Spectral, values: np.ndarray) -> np.ndarray:
    return np.arange(len(values))[::-1] if op.is_singular else np.argsort(values, kind="stable")


def groups(op: Spectral, values: np.ndarray, distances: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """The positions of each run of values within `distances` of the next, and those of the singular values near 0."""
    order = _ascending(op, values)
    ranked, distances = values[order], distances[order]
    runs = np.split(order, 1 + np.flatnonzero(np.diff(ranked) > np.maximum(distances[1:], distances[:-1])))
    null = runs.pop(0)[::-1] if op.is_singular and (ranked[:1] <= distances[:1]).any() else order[:0]
    return [run for run in runs if len(run) > 1], null


def rounding_errors(op: Spectral, matrix: np.ndarray, factors: Factors) -> np.ndarray:
    """How far each value may have been moved by the rounding of the matrix's elements and of the factorisation."""
    values, epsilon = factors[op.values_at], as_dtype(matrix.dtype).eps
    largest, count = float(np.abs(values).max(initial=0)), len(values)
    left, right = (factors[0][:, :count], factors[2][:count].T) if op.is_singular else (factors[1], factors[1])
    # Element by element, so that the small values of a badly scaled matrix are not taken for noise.
    sensitivities = (np.abs(left) * (np.abs(matrix) @ np.abs(right))).sum(0)
    return 4 * epsilon * np.minimum(sensitivities, largest) + 32 * EPSILON * largest


def in_float64(op: Spectral, factors: Factors) -> list[np.ndarray]:
    """The factors, with vectors that are orthonormal in float64: an error there would be divided by the gaps."""
    wide = [factor.astype(FLOAT64) for factor in factors]
    if factors[0].dtype == FLOAT64 or not op.is_orthonormal:
        return wide
    for position, basis in enumerate(wide):
        if position != op.values_at:
            is_wide = basis.shape[-2] < basis.shape[-1]
            basis = basis.swapaxes(-1, -2) if is_wide else basis
            for _ in range(2):  # Newton's iteration for the nearest orthonormal columns
                basis = 1.5 * basis - 0.5 * basis @ (basis.swapaxes(-1, -2) @ basis)
            wide[position] = basis.swapaxes(-1, -2) if is_wide else basis
    return wide


def is_defective(op: Spectral, factors: Factors, epsilon: float) -> bool:
    """Whether the eigenvectors are too nearly dependent to describe the matrix."""
    return not op.is_orthonormal and np.linalg.cond(factors[1]) * np.sqrt(epsilon) > 0.1


def nudged(op: Spectral, factors: Factors, steps: np.ndarray, amount: float, seed: int, flip_u: bool) -> Factors:
    """The factors of a matrix that is `amount` times `steps` away, in a direction that splits each run of close values.

    A singular value that passes through 0 changes the sign of one of its vectors, and `flip_u` says which.
    """
    factors = [factor.copy() for factor in factors]
    values, random = factors[op.values_at], np.random.default_rng(seed)
    bases = [factors[0], factors[2].T] if op.is_singular else [factors[1]]
    runs, null = groups(op, values, 8 * steps)
    for run in runs:
        axes, centre = _orthonormal(random, len(run), len(run)), values[run[0]]
        direction = (axes * np.linspace(-0.7, 1.3, len(run))) @ axes.T
        offsets, turn = np.linalg.eigh(np.diag(values[run] - centre) + amount * steps[run].min() * direction)
        values[run], turn = centre + offsets, turn * _signs(turn)
        for basis in bases:
            basis[:, run] = basis[:, run] @ turn
    if len(null):
        _nudge_null_space(bases, values, null, amount * steps[null].min(), random, flip_u)
    if not op.is_orthonormal:
        factors[1] /= np.linalg.norm(factors[1], axis=0)
    return factors


def _nudge_null_space(
    bases: Factors, values: np.ndarray, null: np.ndarray, step: float, random: np.random.Generator, flip_u: bool
) -> None:
    """At 0 the left and the right vectors turn independently, and into the directions that have no singular value."""
    count, first = len(null), null[0]
    spaces = [np.hstack([basis[:, first:], _beyond(basis, count, random)]) for basis in bases]
    left, right = (_orthonormal(random, space.shape[1], count) for space in spaces)
    block = step * (left * np.linspace(1.3, 0.4, count)) @ right.T
    block[:count, :count] += np.diag(values[null])
    u, values[null], vt = np.linalg.svd(block)
    signs = [_signs(u), _signs(vt.T)]
    signs[not flip_u][:count] = signs[flip_u][:count]
    for basis, space, turn, sign in zip(bases, spaces, (u, vt.T), signs, strict=True):
        basis[:, first:] = (space @ (turn * sign))[:, : basis.shape[1] - first]


def _orthonormal(random: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    return np.linalg.qr(random.standard_normal((rows, columns)))[0]


def _beyond(basis: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Up to `count` more orthonormal columns."""
    rows, columns = basis.shape
    if rows == columns:
        return basis[:, :0]
    return np.linalg.qr(np.hstack([basis, random.standard_normal((rows, count))]))[0][:, columns:]


def _signs(turn: np.ndarray) -> np.ndarray:
    """The signs for the columns of an orthogonal matrix that make it the rotation nearest to no turn at all."""
    signs = np.where(np.diag(turn) < 0, -1.0, 1.0)
    signs[np.argmin(np.abs(np.diag(turn)))] *= np.sign(np.linalg.det(turn * signs))
    return signs
