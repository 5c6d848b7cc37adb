"""The arithmetics that a call can be replayed in."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from symgraph.analysis.arithmetics import Arithmetic
from symgraph.backends import Options, make_executable
from symgraph.backends.interface import Executable
from symgraph.graph import Apply, Constant, Graph, evaluate_node, is_float
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.reduction import Reduce
from symgraph.ops.views import ShapeReader

_JITTER_EPSILONS = 4


class Wide(Arithmetic):
    """Every float is a float64, and numbers are as the user typed them."""

    def load(self, array: np.ndarray) -> np.ndarray:
        return array.astype("float64", copy=False) if array.dtype.kind == "f" else array

    def constant(self, constant: Constant) -> np.ndarray:
        if constant.written is not None and is_float(constant.dtype):
            return np.full(constant.data.shape, constant.written)
        return self.load(constant.data)

    def evaluate(self, node: Apply, values: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        op = node.op
        if not isinstance(op, Elemwise):
            results = op.evaluate(node, *values)  # type: ignore[attr-defined]
        elif op.scalar.name.startswith("cast_") and is_float(node.out.dtype):
            results = values[0]
        else:
            dtypes = map(_widened, op.operand_dtypes(node))
            results = op.scalar.numpy(*(v.astype(d, copy=False) for v, d in zip(values, dtypes, strict=True)))
        listed = results if isinstance(results, list) else [results]
        return [np.asarray(r, _widened(output.dtype)) for r, output in zip(listed, node.outputs, strict=True)]


def _widened(dtype: str) -> str:
    return "float64" if is_float(dtype) else dtype


class Jittered(Wide):
    """Float64 with errors of the graph's own precision put in, to show how far rounding can move each result."""

    def __init__(self, seed: int, sign: int = 1) -> None:
        self._random = np.random.default_rng(seed)
        self._sign = sign  # of two runs with one seed and opposite signs, one errs upwards and one downwards
        self.has_failed = False

    def evaluate(self, node: Apply, values: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        op, results = node.op, super().evaluate(node, values)
        picks = getattr(getattr(op, "scalar", None), "selects", None) or (
            isinstance(op, Reduce) and op.kind in ("max", "min")
        )
        if picks or getattr(op, "moves_data", False) or results[0].dtype.kind != "f":
            return results
        is_new = ~np.isfinite(results[0])
        for value in values:
            is_new = is_new & (np.isfinite(value) if isinstance(op, Elemwise) else np.isfinite(value).all())
        self.has_failed |= bool(is_new.any())
        size = self._sign * _JITTER_EPSILONS * float(np.finfo(node.out.dtype).eps)
        return [np.asarray(result * (1 + size * self._random.uniform(-1, 1, result.shape))) for result in results]


class Native(Arithmetic):
    """A back end's own, with each node compiled alone."""

    def __init__(self, target: str) -> None:
        self.target = target
        self._compiled: dict[object, Executable] = {}

    def evaluate(self, node: Apply, values: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        if isinstance(node.op, ShapeReader) or not any(is_float(v.dtype) for v in (*node.inputs, *node.outputs)):
            return evaluate_node(node, values)
        key = (node.op, *(variable.type for variable in (*node.inputs, *node.outputs)))
        if key not in self._compiled:
            inputs = [variable.type() for variable in node.inputs]
            alone = Graph(inputs, node.rebuilt(inputs).outputs)
            self._compiled[key] = make_executable(alone, Options(fuse=False, poison=True), self.target)
        return [np.asarray(output) for output in self._compiled[key].run(values)[0]]
