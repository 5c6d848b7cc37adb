"""Tells a wrong result from one that rounding explains.

A graph is replayed many times with each rounded result moved by a few units in the last place. An element that
scatters under that treatment may differ by as much as it scatters, and any other must agree to a few such units.
"""

from itertools import zip_longest

import numpy as np

from symgraph.graph import evaluate_graph, evaluate_node, is_float
from symgraph.ops.branch import Branch
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.gathering import Put
from symgraph.ops.products import MatMul
from symgraph.ops.reduction import Cumulative, Recurrence, Reduce
from symgraph.ops.scan import Scan
from symgraph.ops.windows import OverlapAdd

ULPS = 8
REPLAYS = 40
ROUNDED_BY_IEEE = {"add", "sub", "mul", "true_div", "inv", "sqr", "sqrt", "cast_float32", "cast_float64"}
BY_CONVENTION = {"pow", "hypot"}  # 1 ** nan and (-inf) ** 0.5 could as well be NaN
STEEP = {"erfc", "gamma"}  # a rewrite through their logarithms is exact for an argument one unit away
CHEAPEST_LIBRARY_FUNCTION = 7  # in Scalar.cost
ACCUMULATING = (Reduce, MatMul, Cumulative, Recurrence, OverlapAdd, Put)


def close(found, expected, slack=0):
    if expected.dtype.kind != "f":
        return found == expected
    limits = np.finfo(found.dtype)
    allowed = ULPS * (limits.eps * np.abs(expected) + limits.smallest_subnormal) + slack
    is_near = (np.abs(found - expected) <= allowed) & np.isfinite(expected)
    return is_near | (found == expected) | (np.isnan(found) & np.isnan(expected))


def replay(graph, arguments, evaluate):
    def evaluate_nested(node, values):
        op = node.op
        if isinstance(op, Scan):
            return op.run(node, values, lambda step: evaluate_graph(op.body, step, evaluate_nested))
        if isinstance(op, Branch):
            return evaluate_graph(op.if_true if values[0] else op.if_false, values[1:], evaluate_nested)
        return evaluate(node, values)

    return evaluate_graph(graph, arguments, evaluate_nested)


def in_float64(node, values):
    op, values = node.op, [value.astype("float64") if value.dtype.kind == "f" else value for value in values]
    if not isinstance(op, Elemwise):
        results = op.evaluate(node, *values)
        results = results if isinstance(results, list) else [results]
    elif op.scalar.name == "cast_float32":
        results = values
    else:
        results = [op.scalar.numpy(*map(np.asarray, values, map(_widened, op.operand_dtypes(node))))]
    return [np.asarray(result, _widened(v.dtype)) for result, v in zip(results, node.outputs, strict=True)]


def in_range_only(node, values):
    """In float64, with NaN for whatever overflows or underflows even there."""
    results = in_float64(node, values)
    is_product = getattr(node.op, "kind", "") == "prod"
    if not (isinstance(node.op, Elemwise | MatMul) or is_product) or not is_float(node.out.dtype):
        return results
    size = np.abs(results[0])
    is_beyond = np.isinf(size) | (size < np.finfo("float64").tiny)
    if isinstance(node.op, Elemwise):
        for value in values:
            is_beyond = is_beyond & (value != 0) & np.isfinite(value)
    return [np.where(is_beyond, np.nan, results[0])]


def _widened(dtype):
    return "float64" if is_float(dtype) else dtype


class Jitter:
    """Evaluates nodes as another machine might. With `as_reals`, even IEEE arithmetic and infinities are in doubt."""

    def __init__(self, seed, evaluate=evaluate_node, as_reals=False):
        self.rng, self.evaluate, self.as_reals = np.random.default_rng(seed), evaluate, as_reals
        self.stays_finite = as_reals and seed % 2

    def __call__(self, node, values):
        if self.as_reals:  # a rewrite may change the sign of a zero
            values = [np.where((v == 0) & self.coin(v), -v, v) if v.dtype.kind == "f" else v for v in values]
            if isinstance(node.op, Elemwise) and node.op.scalar.name in STEEP:
                values = [self.moved(value, np.abs(value), [value]) for value in values]
        op, results = node.op, self.evaluate(node, values)
        if not is_float(node.outputs[0].dtype) or getattr(op, "moves_data", False) and not isinstance(op, ACCUMULATING):
            return results
        if isinstance(op, Elemwise):
            if self.as_reals and op.scalar.name in BY_CONVENTION:
                is_conventional = np.isnan(values[0]) | np.isnan(values[1]) | np.isneginf(values[0])
                results = [np.where(is_conventional & self.coin(results[0]), np.nan, results[0])]
            is_rounded = op.scalar.cost >= CHEAPEST_LIBRARY_FUNCTION or (
                self.as_reals and op.scalar.name in ROUNDED_BY_IEEE
            )
            return [self.moved(results[0], np.abs(results[0]), values)] if is_rounded else results
        if isinstance(op, ACCUMULATING) and getattr(op, "kind", "sum") == "sum":
            sizes = self.evaluate(node, [np.abs(value) if value.dtype.kind == "f" else value for value in values])
            # Whether a partial sum overflows depends on the order.
            may_overflow = np.isinf(sizes[0]) & self.coin(sizes[0]) & (not self.stays_finite)
            return [self.moved(np.where(may_overflow, np.nan, results[0]), sizes[0], [])]
        return [self.moved(result, np.abs(result), []) for result in results]

    def coin(self, array):
        return self.rng.random(array.shape) < 0.5

    def moved(self, result, size, operands):
        if result.dtype.kind != "f":
            return result
        limits = np.finfo(result.dtype)
        exact_zero = (size == 0) & (np.any(np.broadcast_arrays(*(v == 0 for v in operands), size != size), 0))
        unit = np.where(np.isfinite(size) & ~exact_zero, limits.eps * size + limits.smallest_subnormal, 0)
        moved = result + unit * self.rng.integers(-2, 3, result.shape)
        moved = np.where((moved == 0) & self.coin(result), -result, moved)
        if self.stays_finite:
            huge = limits.max / 2 ** self.rng.uniform(1, 16, result.shape)
            moved = np.where(np.isinf(moved), np.sign(moved) * huge, moved)
            moved = np.where((result == 0) & ~exact_zero, np.copysign(1 / huge, result), moved)
        return np.asarray(moved, result.dtype)


def scatter(graph, arguments, centre, evaluate=evaluate_node, as_reals=False):
    """After each further replay, how far each element of the graph's one output has strayed. It can be infinitely."""
    reach = np.zeros(centre.shape)
    for seed in range(REPLAYS):
        try:
            (value,) = replay(graph, arguments, Jitter(seed, evaluate, as_reals))
        except (ValueError, IndexError, ZeroDivisionError):
            value = None
        if value is None or value.shape != centre.shape:
            yield np.array(np.inf)
            return
        same = (value == centre) | ((value != value) & (centre != centre))
        distance = np.abs(value.astype("float64") - centre) if centre.dtype.kind == "f" else np.inf
        reach = np.maximum(reach, np.where(same, 0, np.nan_to_num(distance, nan=np.inf, posinf=np.inf)))
        yield reach


def within(found, centre, reach):
    # Once the scatter rivals the value, a few samples say little of its extent.
    is_lost = np.isinf(reach) | ((reach > np.abs(centre) / 4) & (reach > np.finfo("float32").tiny))
    return is_lost | close(found, centre, ULPS * reach)


def _remaining(suspects, *excuses):
    """The elements that no excuse covers. Each excuse yields masks, and is asked only for as long as any are left."""
    for masks in zip_longest(*excuses, fillvalue=False) if suspects.any() else ():
        for mask in masks:
            suspects = suspects & np.logical_not(mask)
        if not suspects.any():
            break
    return suspects


def judge_back_end(found, expected, graph, arguments):
    """Which elements are wrong, given NumPy's result for the same graph."""
    reaches = scatter(graph, arguments, expected)
    return _remaining(~close(found, expected), (within(found, expected, reach) for reach in reaches))


def judge_rewrite(found, expected, written, arguments, rewritten, is_derivative):
    """Which elements are neither what the graph as written gives, nor nearer to the truth."""
    (truth,) = replay(written, arguments, in_float64)
    if truth.shape != found.shape:
        return np.zeros(found.shape, bool)
    suspects = ~close(found, expected) & ~close(found, truth.astype(found.dtype))
    if found.dtype.kind == "f":
        suspects &= ~(np.abs(found - truth) < np.abs(expected - truth))
        # The chain rule gives 0 * inf where the derivative exists.
        suspects &= ~(is_derivative & ~np.isfinite(truth))
    if not suspects.any():
        return suspects
    (in_range,) = replay(written, arguments, in_range_only)
    is_known = close(in_range, truth) if in_range.shape == truth.shape else np.False_
    suspects &= is_known | ~np.isfinite(found)
    was_finite = np.isfinite(expected)
    suspects = _remaining(
        suspects,
        (within(found, expected, reach) & was_finite for reach in scatter(written, arguments, expected, as_reals=True)),
    )
    # Where the graph as written fails outright, its replacement may be as rough as it needs to be.
    # So may a tiny derivative, as docs/rewrites.md says.
    is_tiny = is_derivative and found.dtype.kind == "f" and np.abs(truth) < np.finfo(found.dtype).eps
    may_be_rough = (~was_finite | ~is_known | is_tiny) & np.isfinite(truth)
    return _remaining(
        suspects,
        (within(found, truth, reach) for reach in scatter(written, arguments, truth, in_float64, as_reals=True)),
        (within(found, truth, reach) & may_be_rough for reach in scatter(rewritten, arguments, found, as_reals=True)),
    )
