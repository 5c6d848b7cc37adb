"""The arithmetics that a call can be replayed in."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from symgraph.backends import Options, make_executable
from symgraph.backends.interface import Executable
from symgraph.graph import Apply, Constant, Graph, evaluate_node, is_float
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.views import ShapeReader


class Arithmetic:
    """NumPy's, in the graph's own dtypes."""

    def load(self, array: np.ndarray) -> np.ndarray:
        return array

    def constant(self, constant: Constant) -> np.ndarray:
        return constant.data

    def evaluate(self, node: Apply, values: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return evaluate_node(node, values)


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
