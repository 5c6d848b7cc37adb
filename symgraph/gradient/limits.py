"""The value of a graph at factors with tied values, as its limit from nearby matrices whose values are apart.

The limit is taken from three directions. If they agree, the graph is continuous there, and so a gradient exists. If
they do not, the result is NaN. Everything here runs on NumPy in float64.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from symgraph.gradient import spectra
from symgraph.gradient.spectra import EPSILON, Factors
from symgraph.graph import Apply, Graph, as_dtype, evaluate_graph, evaluate_node
from symgraph.graph.reads import Access, Index
from symgraph.ops.linalg import Spectral

# A value moves by step * max(its own size, floor * the largest value). The scale on which the cost is smooth is not
# known: log(w + 1e-9) needs a small floor, and exp(w) of a tiny matrix needs a large one.
_STEPS_AND_FLOORS = ((1e-5, 1.0), (1e-7, 1.0), (1e-7, 1e-3), (1e-7, 1e-6), (1e-7, 1e-9), (1e-7, 1e-12), (1e-9, 1e-12))
_LARGE_FLOORS = (1e3, 1e6, 1e9, 1e12, 1e18, 1e24)
_TOLERANCE = 1e-6  # of the disagreement between directions, relative to the largest element
_WANTED_NOISE = 1e-8  # on the same scale. A result with more stands, unless a larger step does better
_JITTER = 1e-11  # put into each operation, to measure what its rounding error does to the result
_NOISE_MARGIN = 30


class _Estimate(NamedTuple):
    """One output at one step. All but `value` hold a number for each matrix."""

    value: np.ndarray
    size: np.ndarray
    disagreement: np.ndarray
    noise: np.ndarray
    vanishes: np.ndarray  # it shrinks with the step in every direction, so its own size is no measure of its error

    @property
    def is_accurate(self) -> np.ndarray:
        return np.isfinite(self.size) & (np.maximum(self.disagreement, self.noise) <= _TOLERANCE * self.size)

    @property
    def is_rough(self) -> np.ndarray:
        return ~self.is_accurate | (self.noise > _WANTED_NOISE * self.size)

    @property
    def is_within_noise(self) -> np.ndarray:
        return np.isfinite(self.noise) & (self.disagreement <= _NOISE_MARGIN * self.noise + _TOLERANCE * self.size)


def _size(x: np.ndarray, position: int) -> np.ndarray:
    """The first output is judged matrix by matrix, and any other as a whole."""
    return np.abs(x).max(None if position else (-2, -1), initial=0, keepdims=True)


def _jittered(random: np.random.Generator, node: Apply, values: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    scalar, results = node.primitive.scalar, evaluate_node(node, values)
    rounds = any(read.access is Access.FACTOR for read in node.reads) if scalar is None else scalar.selects is None
    if not rounds or results[0].dtype.kind != "f":
        return results
    # Whole numbers are taken to be exact: they may be counts or signs, which are compared.
    errors = _JITTER * random.uniform(-1, 1, results[0].shape) * (results[0] != np.rint(results[0]))
    return [np.asarray(results[0] * (1 + errors))]


def _run(graph: Graph, arguments: Factors, with_jitter: bool = False) -> list[np.ndarray]:
    evaluate = partial(_jittered, np.random.default_rng(0)) if with_jitter else evaluate_node
    try:
        return evaluate_graph(graph, arguments, evaluate)
    except (ValueError, IndexError, ZeroDivisionError):
        # The nudge left the cost's domain, or changed a length. A smaller one may not.
        return [np.full([1] * output.ndim, np.nan) for output in graph.outputs]


class _Approach:
    """Limits of `graph` at `factors`. Only the matrices at the positions `moved` are nudged."""

    def __init__(self, op: Spectral, graph: Graph, factors: Factors, others: Factors, moved: Sequence[Index]) -> None:
        self.op, self.graph, self.factors, self.others, self.moved = op, graph, factors, others, moved
        self.sizes = np.abs(factors[op.values_at])
        largest = self.sizes.max(-1, initial=0, keepdims=True)
        self.largest = np.where(largest == 0, 1.0, largest)

    def _at(self, steps: np.ndarray, amount: float, seed: int, flip_u: bool) -> list[np.ndarray]:
        factors = [factor.copy() for factor in self.factors]
        for index in self.moved if amount else ():
            own = spectra.nudged(self.op, [factor[index] for factor in factors], steps[index], amount, seed, flip_u)
            for factor, new in zip(factors, own, strict=True):
                factor[index] = new
        return [*factors, *self.others]

    def estimates(self, step: float, floor: float, flip_u: bool = True) -> Iterator[_Estimate]:
        """With a step of 0, the graph is evaluated where it stands."""
        steps = step * np.maximum(self.sizes, floor * self.largest)
        first = self._at(steps, 1 if step else 0, 0, flip_u)
        runs = [_run(self.graph, first)]
        for amount, seed in ((-1, 0), (1, 1), (2, 0), (-2, 0), (2, 1)):
            runs.append(_run(self.graph, self._at(steps, amount, seed, flip_u)) if step else runs[0])
        jittered = _run(self.graph, first, with_jitter=True)
        for position, parts in enumerate(zip(*runs, strict=True)):
            results = np.broadcast_arrays(*parts)
            pairs = list(zip(results[:3], results[3:], strict=True))
            limits = [2 * near - far for near, far in pairs]
            sizes = np.array([[_size(x, position) for x in pair] for pair in pairs])
            shrinking = sizes[:, 0] / sizes[:, 1]
            yield _Estimate(
                value=(4 * (results[0] + results[1]) - (results[3] + results[4])) / 6,
                size=sizes.max((0, 1)),
                disagreement=np.maximum(*(_size(limit - limits[0], position) for limit in limits[1:])),
                noise=_size(jittered[position] - results[0], position) * (EPSILON / _JITTER),
                vanishes=((shrinking > 0.01) & (shrinking < 0.75)).all(0),
            )

    def depends_on_basis(self, graph: Graph) -> bool:
        """Whether the outputs of another graph change when the vectors of tied values are turned."""
        if not graph.outputs:
            return False
        points = [self._at(1e-13 * np.maximum(self.sizes, 1e-9 * self.largest), 1, seed, True) for seed in (0, 1)]
        for point in points:
            point[self.op.values_at] = self.factors[self.op.values_at]
        runs = zip(_run(graph, points[0]), _run(graph, points[1]), _run(graph, points[0], True), strict=True)
        return any(
            _size(second - first, 1) > 1e-3 * (_size(first, 1) + _size(jittered - first, 1))
            for first, second, jittered in runs
        )

    def limits(self, flip_u: bool = True) -> list[np.ndarray]:
        """The outputs, with NaN where no step makes the directions agree."""
        first = list(self.estimates(*_STEPS_AND_FLOORS[0], flip_u))
        found = [np.where(estimate.is_accurate, estimate.value, np.nan) for estimate in first]
        # Where rounding errors hide the result, it is 0 or the step is too small. A smaller one would hide a kink too.
        noisy = [estimate.is_within_noise & estimate.is_rough for estimate in first]
        for step, floor in _STEPS_AND_FLOORS[1:]:
            if not any((np.isnan(value) & ~hidden).any() for value, hidden in zip(found, noisy, strict=True)):
                break
            for position, estimate in enumerate(self.estimates(step, floor, flip_u)):
                # Noise is excused only if it is far too small to hide a kink. The result may be 0 in a flat part.
                is_quiet = estimate.noise <= np.fmax(100 * estimate.size, first[position].size / 100) * _TOLERANCE
                is_good = estimate.is_accurate | estimate.vanishes | (estimate.is_within_noise & is_quiet)
                found[position] = np.where(np.isnan(found[position]) & is_good, estimate.value, found[position])
        return self._with_less_noise(found, first, noisy, flip_u)

    def _with_less_noise(
        self, found: Factors, first: list[_Estimate], noisy: Factors, flip_u: bool
    ) -> list[np.ndarray]:
        found = [np.where(hidden, e.value, value) for value, e, hidden in zip(found, first, noisy, strict=True)]
        noises, noisy = [estimate.noise for estimate in first], list(noisy)
        for floor in _LARGE_FLOORS:
            if not any(hidden.any() for hidden in noisy):
                break
            for position, estimate in enumerate(self.estimates(_STEPS_AND_FLOORS[0][0], floor, flip_u)):
                fits = _size(estimate.value - found[position], position) <= _NOISE_MARGIN * noises[position]
                goes_on = noisy[position] & estimate.is_within_noise & fits
                is_better = goes_on & (estimate.noise < noises[position] / 2)
                found[position] = np.where(is_better, estimate.value, found[position])
                noises[position] = np.where(is_better, estimate.noise, noises[position])
                # A step that is smaller than the gaps changes nothing, and the next one may.
                noisy[position] = (is_better | (goes_on & (floor < 1 / _STEPS_AND_FLOORS[0][0]))) & estimate.is_rough
        return found


def _filled(results: Factors, spares: Factors) -> list[np.ndarray]:
    return [np.where(np.isnan(result), spare, result) for result, spare in zip(results, spares, strict=True)]


def _tie_exactly(op: Spectral, values: np.ndarray, errors: np.ndarray) -> bool:
    """Make equal, in place, the values that differ only by rounding, and say whether there are any."""
    runs, null = spectra.groups(op, values, errors)
    for run in runs:
        values[run] = np.median(values[run])
    values[null] = 0
    return bool(runs or len(null))


def limit(
    op: Spectral, graph: Graph, invariants: Graph, matrices: np.ndarray, factors: Factors, others: Factors
) -> list[np.ndarray]:
    """The outputs of `graph`, which is in float64 and takes the factors and `others`. The first is for the matrices.

    They are NaN if those of `invariants`, which has the same inputs, depend on the choice of tied vectors.
    """
    batch, epsilon = matrices.shape[:-2], as_dtype(matrices.dtype).eps
    actual = spectra.in_float64(op, factors)
    snapped = [factor.copy() for factor in actual]
    finite = [index for index in np.ndindex(*batch) if np.isfinite(factors[op.values_at][index]).all()]
    tied, defective = np.zeros((*batch, 1, 1), bool), np.zeros((*batch, 1, 1), bool)
    for index in finite:
        own = [factor[index] for factor in factors]
        tied[index] = _tie_exactly(op, snapped[op.values_at][index], spectra.rounding_errors(op, matrices[index], own))
        defective[index] = spectra.is_defective(op, own, epsilon)

    def approach(point: Factors, which: np.ndarray) -> _Approach:
        return _Approach(op, graph, point, others, [index for index in finite if which[index].all()])

    def per_output(flags: np.ndarray) -> list[np.ndarray]:
        return [flags, *[np.array(flags.any())] * (len(graph.outputs) - 1)]

    # Values that are only close need no limit, unless even float64 is too coarse for their gaps.
    direct = list(approach(actual, tied).estimates(0, 1))
    results = [estimate.value for estimate in direct]
    is_rough = direct[0].is_rough | np.array(not all(estimate.is_accurate.all() for estimate in direct[1:]))
    missing, needs_limit = per_output(tied & defective), is_rough & ~tied
    if tied.any():
        # Whether a gradient exists is decided at the exact tie. Between values split by rounding, any cost has one.
        at_tie = approach(snapped, tied).limits()
        if op.is_singular and np.isnan(at_tie[0]).any() and not snapped[1].all():
            at_tie = _filled(at_tie, approach(snapped, tied).limits(flip_u=False))
        if not (np.isnan(at_tie[0]) & tied).any() and approach(snapped, tied).depends_on_basis(invariants):
            missing = per_output(tied)
        results = [np.where(*parts) for parts in zip(per_output(tied), at_tie, results, strict=True)]
        missing = [flags | np.isnan(result) for flags, result in zip(missing, results, strict=True)]
        shifts = np.abs(snapped[op.values_at] - actual[op.values_at])
        needs_limit |= (shifts > 1e3 * EPSILON * np.abs(actual[op.values_at])).any(-1)[..., None, None]
    if (needs_limit & ~missing[0]).any():
        results = _filled(approach(actual, needs_limit | tied).limits(), results)
    return [np.where(flags, np.nan, result) for flags, result in zip(missing, results, strict=True)]
