"""Lowers factorisations and solves to calls of the routines in `c/routines/linalg.c`.

A routine takes dense float64 matrices, as NumPy's do whatever the dtype, and overwrites one operand with its result. So
that operand is first copied, by a loop into which its formula fuses. One LU factorisation serves every solve, inverse
and determinant of a matrix and of its transpose, and so their gradients too.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from enum import IntEnum
from functools import partial

from symgraph.backends.loops.ir import RoutineCall
from symgraph.backends.loops.movement import Site, stretched
from symgraph.backends.loops.polynomial import Expr, coefficient
from symgraph.backends.loops.sorting import lower_argsort
from symgraph.backends.loops.tensors import Tensor, new_tensor
from symgraph.backends.loops.values import Axis, Integer, Load, compute, convert
from symgraph.graph import Variable
from symgraph.graph.dtypes import FLOAT64, DType, as_dtype
from symgraph.ops.determinants import FactoredCofactors, FactoredDet
from symgraph.ops.linalg import Cholesky, CholeskyGradient, Cofactors, Det, Inverse, SLogDet, Solve
from symgraph.ops.scalar.logic import eq
from symgraph.ops.searching import ArgSort
from symgraph.ops.views import DimShuffle

_CALL_COST = 50
_MULTIPLY_ADDS_PER_OPERATION = 4


class _Form(IntEnum):
    """How a determinant is given."""

    WHOLE = 0
    SIGN_AND_LOG = 1
    FACTORED = 2


def _converted(x: Tensor, dtype: DType, site: Site) -> Tensor:
    if x.dtype == dtype:
        return x
    return Tensor(dtype, x.shape, lambda index: convert(x.at(index), dtype, site.node), x.weight)


def _transposed(x: Tensor, wanted: bool = True) -> Tensor:
    if not wanted:
        return x
    return x.view((*x.shape[:-2], x.shape[-1], x.shape[-2]), lambda index: (*index[:-2], index[-1], index[-2]))


def _copy(site: Site, x: Tensor) -> Tensor:
    return site.builder.copy(_converted(x, FLOAT64, site), site.node)


def _is_dense(site: Site, x: Tensor) -> bool:
    """Whether each matrix is already in memory as a routine takes it."""
    if x.dtype != FLOAT64 or 0 in x.shape:
        return False
    (*_, row, column), index = site.builder.domain(x.shape)
    place = x.at(index)
    if not isinstance(place, Load) or place.operands:
        return False
    strides = (row, x.shape[-1]), (column, 1)
    return all(axis is None or coefficient(place.offset, axis) == stride for axis, stride in strides)


def _call(
    site: Site, name: str, numbers: Sequence[Expr], read: Sequence[Tensor], written: Sequence[Tensor], work: Expr
) -> None:
    """Call a routine for each matrix of the stack that it writes. `work` is in multiply-adds, for one of them."""
    stack = written[0].shape[:-2]
    axes, index = site.builder.domain(stack)
    places = [
        stretched(site, x, (*stack, *x.shape[-2:])).place([*index, *(Axis(extent).expr for extent in x.shape[-2:])])
        for x in (*read, *written)
    ]
    cost = site.builder.sizes.derived(_cost, work, natural=True)
    batch = tuple(axis for axis in axes if axis is not None)
    site.builder.add(RoutineCall(name, batch, tuple(numbers), tuple(places), len(written), cost, site.node))


def _cost(multiply_adds: int) -> int:
    return _CALL_COST + multiply_adds // _MULTIPLY_ADDS_PER_OPERATION


def _lower_cholesky(site: Site[Cholesky]) -> list[Tensor]:
    op, n = site.op, site.shape[-1]
    factor = _copy(site, _transposed(site.input(0), not op.lower))
    _call(site, "sg_cholesky", [n, int(op.on_error == "raise")], [], [factor], n * n * n)
    return [_transposed(factor, not op.lower)]


def _right_side(site: Site) -> Tensor:
    return _copy(site, stretched(site, site.input(1), site.shape))


def _lower_cholesky_gradient(site: Site) -> list[Tensor]:
    factor, gradient, n = site.input(0), _right_side(site), site.shape[-1]
    factor = factor if _is_dense(site, factor) else _copy(site, factor)
    _call(site, "sg_cholesky_gradient", [n], [factor], [gradient], n * n * n)
    return [gradient]


def _transpose_of(x: Variable) -> Variable | None:
    swap = DimShuffle((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))
    return x.owner.inputs[0] if x.owner and x.owner.op == swap and x.owner.inputs[0].ndim == x.ndim else None


def _lu(site: Site) -> tuple[Sequence[Tensor], int]:
    """The factors and the pivots of the first input, and 1 if they are those of its transpose instead."""
    known, variable = site.builder.factorizations, site.node.inputs[0]
    if (source := _transpose_of(variable)) is not None and (site.shapes, source) in known:
        if (site.shapes, variable) not in known:
            return known[site.shapes, source], 1
    if (site.shapes, variable) not in known:
        *stack, n = site.input(0).shape[:-1]
        factors = [_copy(site, _transposed(site.input(0))), new_tensor(as_dtype("int32"), (*stack, 1, n))]
        _call(site, "sg_lu", [n], [], factors, n * n * n)
        known[site.shapes, variable] = factors
    return known[site.shapes, variable], 0


def _solved_by_lu(site: Site, b: Tensor) -> list[Tensor]:
    (factors, is_transposed), (n, m) = _lu(site), b.shape[-2:]
    _call(site, "sg_solve_lu", [n, m, is_transposed], factors, [b], n * n * (m + 4))
    return [b]


def _lower_solve(site: Site[Solve]) -> list[Tensor]:
    a, b, (n, m) = site.input(0), _right_side(site), site.shape[-2:]
    if site.op.structure == "general":
        return _solved_by_lu(site, b)
    is_transposed = not _is_dense(site, a) and _is_dense(site, _transposed(a))
    a = _transposed(a, is_transposed)
    numbers = [n, m, int(is_transposed), int(site.op.structure == "lower")]
    _call(site, "sg_solve_triangle", numbers, [a if _is_dense(site, a) else _copy(site, a)], [b], n * n * (m + 4))
    return [b]


def _lower_inverse(site: Site) -> list[Tensor]:
    identity = Tensor(as_dtype("bool"), site.shape, lambda index: compute(eq, Integer(index[-2]), Integer(index[-1])))
    return _solved_by_lu(site, _copy(site, identity))


def _lower_determinant(form: _Form, site: Site) -> list[Tensor]:
    pairs, n = new_tensor(FLOAT64, (*site.shape, 1, 2)), site.input(0).shape[-1]
    _call(site, "sg_determinant", [n, int(form)], _lu(site)[0], [pairs], 16 * n)

    def column(k: int) -> Tensor:
        return pairs.view(site.shape, lambda index: (*index, 0, k))

    return [column(k) for k in range(len(site.node.outputs))]


def _lower_cofactors(form: _Form, site: Site) -> list[Tensor]:
    (factors, is_transposed), result, n = _lu(site), new_tensor(FLOAT64, site.shape), site.shape[-1]
    _call(site, "sg_cofactors", [n, int(form), is_transposed], factors, [result], n * n * n)
    return [result]


ROUTINE_RULES: dict[Hashable, Callable[[Site], list[Tensor]]] = {
    Cholesky: _lower_cholesky,
    CholeskyGradient: _lower_cholesky_gradient,
    Solve: _lower_solve,
    Inverse: _lower_inverse,
    Det: partial(_lower_determinant, _Form.WHOLE),
    SLogDet: partial(_lower_determinant, _Form.SIGN_AND_LOG),
    FactoredDet: partial(_lower_determinant, _Form.FACTORED),
    Cofactors: partial(_lower_cofactors, _Form.WHOLE),
    FactoredCofactors: partial(_lower_cofactors, _Form.FACTORED),
    ArgSort: lower_argsort,
}


def lower_to_routines(site: Site) -> list[Tensor]:
    results = ROUTINE_RULES[site.node.primitive.key](site)
    return [_converted(result, site.node.out.dtype, site) for result in results]
