"""The determinant as a mantissa and an exponent, which the stability rules put in the place of `det`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symgraph.graph import Length, Shape, Variable
from symgraph.ops.linalg import Cofactors, MatrixOp
from symgraph.ops.products import matmul, transposed
from symgraph.ops.reduction import reduce
from symgraph.ops.views import pad_right

# A determinant whose logarithm is smaller than this is left whole, as the mantissa.
_IN_RANGE = 16


def _factored(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sign, size = np.linalg.slogdet(matrices)
    exponent = np.where((sign == 0) | (np.abs(size) < _IN_RANGE), 0, np.rint(size))
    return sign * np.exp(size - exponent), exponent


@dataclass(frozen=True)
class FactoredDet(MatrixOp):
    """A mantissa and a whole exponent with det = mantissa * exp(exponent). The mantissa carries all the gradient.

    Unlike the sign and logarithm of `slogdet`, the pair has a gradient at a singular matrix too.
    """

    def result_shapes(self, rows: Length, columns: Length) -> list[Shape]:
        return [(), ()]

    def compute(self, *matrices: np.ndarray) -> Any:
        return _factored(matrices[0].astype("float64"))

    def L_op(self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]) -> list[Any]:
        return [pad_right(grads[0], inputs[0].ndim) * FactoredCofactors()(inputs[0])]

    def __str__(self) -> str:
        return "det"


@dataclass(frozen=True)
class FactoredCofactors(MatrixOp):
    """The cofactors, divided by the exponential that `FactoredDet` takes out."""

    def compute(self, *matrices: np.ndarray) -> Any:
        a = matrices[0].astype("float64")
        mantissa = _factored(a)[0][..., None, None]
        result = mantissa * np.linalg.inv(np.where(mantissa == 0, np.eye(a.shape[-1]), a)).swapaxes(-1, -2)
        return np.where(mantissa == 0, Cofactors().compute(a), result) if (mantissa == 0).any() else result

    def L_op(self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]) -> list[Any]:
        (a,), (cofactors,), (gradient,) = inputs, outputs, grads
        along = reduce("sum", gradient * cofactors, (-2, -1), keepdims=True)
        across = matmul(matmul(cofactors, transposed(gradient)), cofactors)
        return [(along * cofactors - across) / pad_right(FactoredDet()(a)[0], a.ndim)]

    def __str__(self) -> str:
        return "cofactors"
