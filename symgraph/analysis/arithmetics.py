"""Running a graph on NumPy in its own precision, in a higher one, or with other rounding errors."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from symgraph.graph import Apply, Constant, Graph, evaluate_node, is_float
from symgraph.ops.branch import Branch
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.fourier import Fourier
from symgraph.ops.gathering import Put
from symgraph.ops.linalg import MatrixOp
from symgraph.ops.normalizers import LogSoftmax, Normalizer, Softmax
from symgraph.ops.products import MatMul
from symgraph.ops.reduction import Cumulative, Recurrence, Reduce
from symgraph.ops.scan import Scan
from symgraph.ops.windows import OverlapAdd

# Long double has 64 bits of significand on x86 and 113 on ARM Linux. On Windows and Apple silicon it is float64.
HAS_LONG_DOUBLE = np.finfo(np.longdouble).eps < np.finfo(np.float64).eps

_ACCUMULATING = (Reduce, MatMul, Cumulative, Recurrence, OverlapAdd, Put)
# The chain rule, not the user, orders the factors of a derivative. A partial product this close to overflowing might
# overflow in another order.
_DERIVATIVE_HEADROOM = 16


class Arithmetic:
    """NumPy's, in the graph's own dtypes."""

    def load(self, array: np.ndarray) -> np.ndarray:
        return array

    def constant(self, constant: Constant) -> np.ndarray:
        return constant.data

    def evaluate(self, node: Apply, values: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return evaluate_node(node, values)


def run(graph: Graph, arguments: Sequence[np.ndarray], arithmetic: Arithmetic) -> list[np.ndarray]:
    """The outputs of a graph whose gradients are expanded, with loops and branches in the same arithmetic."""
    with np.errstate(all="ignore"):
        return _run(graph, [arithmetic.load(argument) for argument in arguments], arithmetic)


def _run(graph: Graph, arguments: Sequence[np.ndarray], arithmetic: Arithmetic) -> list[np.ndarray]:
    known, kept = dict(zip(graph.inputs, arguments, strict=True)), set(graph.outputs)

    def value_of(variable: Any) -> np.ndarray:
        return known[variable] if variable in known else arithmetic.constant(variable)

    for node in graph.nodes:
        op, values = node.op, [value_of(variable) for variable in node.inputs]
        results: Sequence[np.ndarray]
        if isinstance(op, Scan):
            op.check_steps(node, [value.shape for value in values], int(values[0]))
            results = op.run(node, values, lambda step, body=op.body: _run(body, step, arithmetic))  # type: ignore[misc]
        elif isinstance(op, Branch):
            results = _run(op.if_true if values[0] else op.if_false, values[1:], arithmetic)
        else:
            results = arithmetic.evaluate(node, values)
        known.update(zip(node.outputs, results, strict=True))
        for variable in node.inputs:
            if graph.readers[variable][-1] is node and variable not in kept:
                known.pop(variable, None)
    return [value_of(variable) for variable in graph.outputs]


def wider(dtype: Any) -> np.dtype:
    """Long double for float64, float64 for the shorter floats, and any other dtype itself."""
    given = np.dtype(dtype)
    if given.kind in "biu":
        return given
    return np.dtype(np.float64 if given.itemsize < 8 else np.longdouble)


class Precise(Arithmetic):
    """Every float has the `wider` dtype, and numbers are as the user typed them.

    A cast between floats does not round, and a random draw is the one that the program makes. Comparisons, indices and
    casts to integers are decided on the wider values. `not_widened` collects the float64 ops that had to be computed
    in float64: linear algebra, SciPy's functions and users' ops, and all of them without `HAS_LONG_DOUBLE`.
    """

    def __init__(self) -> None:
        self.not_widened: set[str] = set()

    def load(self, array: np.ndarray) -> np.ndarray:
        return array.astype(wider(array.dtype), copy=False)

    def constant(self, constant: Constant) -> np.ndarray:
        if constant.written is not None and is_float(constant.dtype):
            return np.full(constant.data.shape, constant.written, wider(constant.dtype))
        return self.load(constant.data)

    def evaluate(self, node: Apply, values: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        op = node.op
        if not any(is_float(variable.dtype) for variable in (*node.inputs, *node.outputs)):
            return evaluate_node(node, values)
        if not hasattr(op, "evaluate"):  # a user's op, which knows only the dtypes that it declares
            self.not_widened.add(str(op))
            results = evaluate_node(node, [x.astype(v.dtype) for x, v in zip(values, node.inputs, strict=True)])
        elif isinstance(op, Elemwise):
            results = [self._elementwise(op, node, values)]
        else:
            sizes = [int(values[position]) for position in op.size_inputs(node)]  # type: ignore[attr-defined]
            op.output_shapes(node, [value.shape for value in values], sizes)  # type: ignore[attr-defined]
            results = self._whole(op, node, values)
        if not HAS_LONG_DOUBLE and node.out.dtype == "float64":
            self.not_widened.add(str(op))
        listed = results if isinstance(results, list) else [results]
        return [np.asarray(result, wider(v.dtype)) for result, v in zip(listed, node.outputs, strict=True)]

    def _elementwise(self, op: Elemwise, node: Apply, values: Sequence[np.ndarray]) -> Any:
        if is_float_cast(node):
            return values[0]
        operands = [x.astype(wider(d), copy=False) for x, d in zip(values, op.operand_dtypes(node), strict=True)]
        if not any(map(_is_long, operands)):
            return op.scalar.numpy(*operands)
        try:
            result = np.asarray(op.scalar.numpy(*operands))
        except TypeError:  # SciPy has no loops for long double
            result = np.asarray(op.scalar.numpy(*map(_shortened, operands)))
        if result.dtype.kind == "f" and not _is_long(result):
            self.not_widened.add(str(op))
        return result

    def _whole(self, op: Any, node: Apply, values: Sequence[np.ndarray]) -> Any:
        if not any(map(_is_long, values)):
            return op.evaluate(node, *values)
        # The reference for these three sums in float64.
        if isinstance(op, Reduce) and op.kind in ("sum", "prod"):
            return getattr(values[0], op.kind)(op.axes)
        if isinstance(op, Normalizer):
            return _normalized(op, values[0])
        if isinstance(op, MatrixOp):  # LAPACK has no long double
            self.not_widened.add(str(op))
            return op.evaluate(node, *map(_shortened, values))
        return op.evaluate(node, *values)


def is_float_cast(node: Apply) -> bool:
    """Whether the node converts a number to a float dtype."""
    return isinstance(node.op, Elemwise) and node.op.scalar.name.startswith("cast_") and is_float(node.out.dtype)


def is_sum(node: Apply) -> bool:
    """Whether the node adds up terms, in an order that is the back end's to choose."""
    op = node.op
    return isinstance(op, _ACCUMULATING) and getattr(op, "kind", "sum") == "sum" and not op.moves_data


def _is_long(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and array.dtype.itemsize > 8


def _shortened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64) if _is_long(array) else array


def _normalized(op: Normalizer, x: np.ndarray) -> np.ndarray:
    largest = np.finfo(x.dtype).max
    peak = np.clip(x.max(op.axes, keepdims=True, initial=-np.inf), -largest, largest)
    log_total = np.log(np.exp(x - peak).sum(op.axes, keepdims=True))
    if isinstance(op, Softmax):
        return np.exp(x - peak - log_total)
    return x - peak - log_total if isinstance(op, LogSoftmax) else (peak + log_total).squeeze(op.axes)


class Perturbed(Arithmetic):
    """`base`, with each result that rounds moved at random by about what rounding to the graph's dtype can do.

    Over the graph's own arithmetic this is a run on another machine, or with its sums in another order. Over `Precise`
    it also gives made-up values to whatever leaves even the wider range, and so shows what hangs on them.
    `strength` multiplies the errors, and the nodes in `exact` get none.
    """

    def __init__(self, base: Arithmetic, seed: int, strength: float = 1, exact: Collection[Apply] = ()) -> None:
        self.base, self.strength, self.exact = base, strength, exact
        self._random = np.random.default_rng(seed)
        self._drops_signs, self._marks_overflows = self._random.random(2) < 0.5
        self._is_wide = isinstance(base, Precise)

    def load(self, array: np.ndarray) -> np.ndarray:
        return self.base.load(array)

    def constant(self, constant: Constant) -> np.ndarray:
        value = self.base.constant(constant)
        if constant.written is None or not is_float(constant.dtype):
            return value
        with np.errstate(over="ignore"):
            is_short = float(np.float32(constant.written)) == constant.written
        # A number such as 0.1 has been rounded too.
        return value if is_short else self._moved(value, np.abs(value), constant.dtype)

    def evaluate(self, node: Apply, values: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        if self._drops_signs and isinstance(node.op, Elemwise) and node not in self.exact:
            # Rules take -0 for 0, as in `x + 0`. Adding 0 drops that sign.
            values = [np.asarray(value + 0) if value.dtype.kind == "f" else value for value in values]
        op, results = node.op, self.base.evaluate(node, values)
        if node in self.exact or not any(is_float(output.dtype) for output in node.outputs):
            return results
        if isinstance(op, Elemwise):
            return [self._elementwise(op, node, values, results[0])]
        kind = getattr(op, "kind", "sum")
        if getattr(op, "moves_data", False) or kind in ("max", "min"):
            return results
        if is_sum(node):
            return [self._sum(node, values, results[0])]
        moved = []
        for result, output in zip(results, node.outputs, strict=True):
            if is_float(output.dtype):
                result = self._moved(result, _error_scale(op, values, result), output.dtype)
                if kind == "prod" or isinstance(op, Softmax):
                    result = self._in_range(result, np.True_)
            moved.append(result)
        return moved

    def _elementwise(self, op: Elemwise, node: Apply, values: Sequence[np.ndarray], result: np.ndarray) -> np.ndarray:
        scalar, dtype = op.scalar, node.out.dtype
        if is_float_cast(node):
            return self._moved(result, np.where(result.astype(dtype) == values[0], 0, np.abs(result)), dtype)
        is_draw = not any(map(is_float, op.operand_dtypes(node)))
        if is_draw or scalar.ulps == 0:
            return result
        size = np.abs(result) * (2 if scalar.is_library else 1)
        if scalar.name in ("add", "sub"):
            # Exact sums stay exact, as `x + 0` and the corrections of a compensated sum are on every machine.
            first, second = (value.astype(result.dtype) for value in values)
            second = second if scalar.name == "add" else -second
            is_exact = (result - first == second) & (result - second == first) & (result.astype(dtype) == result)
            moved = self._moved(result, np.where(is_exact, 0, size), dtype)
            return np.where((moved == 0) & self._coins(result), -moved, moved)
        moved = self._moved(result, size, dtype)
        if scalar.arity == 1:
            moved = np.asarray(np.clip(moved, *scalar.image), result.dtype)
        for value in values:  # sqrt(-0) is -0, and (-0) ** 0.5 is 0
            moved = np.where((moved == 0) & (value == 0) & np.signbit(value) & self._coins(result), -moved, moved)
        if scalar.is_library and scalar.arity > 1:
            # That 1 ** nan is 1, and that (-inf) ** 0.5 is inf, are conventions. As much can be said for NaN.
            is_conventional = np.isnan(values[0]) | np.isnan(values[1])
            is_conventional = is_conventional | (scalar.name == "pow") & (values[0] == -np.inf)
            moved = np.where(is_conventional & self._coins(result), result.dtype.type(np.nan), moved)
        if node.origin.gradient and not self._is_wide:
            is_near = np.abs(result) > np.finfo(dtype).max / _DERIVATIVE_HEADROOM
            moved = np.where(is_near & self._coins(result), result * result.dtype.type(np.inf), moved)
        # 1 / -inf counts as a tiny negative number, whose logarithm a rule may rightly find to be NaN.
        is_ordinary, is_negative_zero = np.ones(result.shape, bool), (result == 0) & np.signbit(result)
        for value in values:
            is_ordinary &= (np.isfinite(value) | is_negative_zero) & (value != 0)
        return self._in_range(moved, is_ordinary)

    def _sum(self, node: Apply, values: Sequence[np.ndarray], result: np.ndarray) -> np.ndarray:
        op, dtype = node.op, node.out.dtype
        sizes = [np.abs(value) if value.dtype.kind == "f" else value for value in values]
        ones = [np.ones(value.shape, value.dtype) if value.dtype.kind == "f" else value for value in values]
        if isinstance(op, Put):  # what the terms are added to is rounded once, below
            sizes[0] = ones[0] = np.zeros_like(values[0])
        terms = self.base.evaluate(node, sizes)[0]
        if isinstance(op, Reduce) and dtype != "float64":
            count: Any = 0  # it accumulates in float64
        else:
            count = values[0].shape[-1] if isinstance(op, MatMul) else self.base.evaluate(node, ones)[0]
        # Terms of one sign can each be rounded the same way, so in some orders the error grows with their number.
        size = terms + count / 16 * np.minimum(np.abs(result), terms)
        moved = self._moved(result, np.where(terms == 0, 0, np.maximum(size, np.abs(result))), dtype)
        if self._is_wide and np.isinf(result).any() and all(np.isfinite(value).all() for value in values):
            moved = self._in_range(moved, np.isinf(result))
        # Whether a partial sum overflows depends on the order.
        return np.where(np.isinf(terms) & np.isfinite(result) & self._coins(result), result.dtype.type(np.nan), moved)

    def _coins(self, like: np.ndarray) -> np.ndarray:
        return self._random.random(like.shape) < 0.5

    def _moved(self, result: np.ndarray, size: np.ndarray, dtype: str) -> np.ndarray:
        """`result`, off by up to an epsilon of `size`, or by the spacing of subnormals if that is more."""
        size = np.asarray(size, np.promote_types(result.dtype, np.float64))
        unit = np.maximum(float(np.finfo(dtype).eps) * size, np.finfo(result.dtype).smallest_subnormal)
        unit = np.where(np.isfinite(size) & (size != 0), unit, 0)
        moved = result + unit * (self.strength * self._random.uniform(-1, 1, result.shape))
        return np.where(unit == 0, result, moved.astype(result.dtype))

    def _in_range(self, result: np.ndarray, is_ordinary: np.ndarray | np.bool_) -> np.ndarray:
        """Made-up finite values for the infinities and zeros of `Precise` that came from ordinary operands."""
        if not self._is_wide:
            return result
        huge = np.finfo(result.dtype).max / 2 ** self._random.uniform(1, 16, result.shape).astype(result.dtype)
        is_tiny = np.abs(result) < np.finfo(result.dtype).tiny
        # No finite value bounds an overflow, least of all under a logarithm, so some runs follow it with a NaN.
        made_up = np.copysign(np.where(is_tiny, 1 / huge, np.nan if self._marks_overflows else huge), result)
        return np.where(is_ordinary & (is_tiny | np.isinf(result)), made_up, result)


def _error_scale(op: Any, values: Sequence[np.ndarray], result: np.ndarray) -> np.ndarray:
    """What the rounding error of an op that is neither elementwise nor a sum is proportional to."""
    size = np.abs(result)
    if isinstance(op, Softmax):  # the shift by the largest element rounds
        return size * (2 - np.log(np.where(size > 0, size, 1)) / 2)
    if isinstance(op, Normalizer):  # the logarithm of a sum that is at least 1
        return size + 1
    if getattr(op, "kind", "") == "prod":
        return size * np.sqrt(values[0].shape[op.axis] if isinstance(op, Cumulative) else 1)
    if isinstance(op, MatrixOp | Fourier):  # errors are relative to the whole
        return size + np.where(np.isfinite(size), size, 0).max(initial=0)
    return size
