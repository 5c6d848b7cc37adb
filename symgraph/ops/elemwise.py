"""The record that declares a scalar function, and the op that applies one to whole tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Literal

import numpy as np

from symgraph.graph import (
    Apply,
    Constant,
    Length,
    Primitive,
    Shape,
    Variable,
    describe,
    is_float,
    reads,
    stored,
    stored_as,
    upcast,
)
from symgraph.graph.reads import Read
from symgraph.ops.constants import as_variable
from symgraph.ops.views import aligned, pad_batched


def to_float(*dtypes: str) -> str:
    return upcast("float32", *dtypes)


def to_bool(*dtypes: str) -> str:
    return "bool"


def as_result(dtypes: Sequence[str], result: str) -> Sequence[str]:
    return [result] * len(dtypes)


def as_common(dtypes: Sequence[str], result: str) -> Sequence[str]:
    return [upcast(*dtypes)] * len(dtypes)


@stored_as("Scalar")
@dataclass(frozen=True, eq=False)
class Scalar:
    """Everything that symgraph knows of one scalar function.

    `code` is an expression for both C and CUDA, or one for each kind of operand: "f"loat, "i"nteger, "u"nsigned or
    "b"ool, where a missing "b" or "u" falls back to "i". In it and in `support`, $0, $1, ... are the operands, $t is
    the last operand's type (f32, i64, ...), $f is "f" for float32, and $m goes before a libm name: `${m}sin$f($0)`.
    """

    name: str
    arity: int
    numpy: Callable[..., Any]
    code: str | Mapping[str, str]
    # (g, z, *operands) -> each operand's gradient, given the result z and its gradient g. None stands for zero.
    derivative: Callable[..., Sequence[Variable | None]] | None = None
    result: Callable[..., str] = upcast
    # (input dtypes, result dtype) -> the dtypes that the operands are converted to first.
    operands: Callable[[Sequence[str], str], Sequence[str]] = as_result
    sympy: Callable[..., Any] | None = None  # (the sympy module, *operands)
    support: str | Mapping[str, str] = ""  # SG_INLINE functions that `code` calls
    needs: tuple[Elemwise, ...] = ()  # whose support that in turn calls
    cost: int = 1  # roughly, vector instructions: the scheduler stores what is dear, and recomputes what is cheap
    associative: bool = False  # a call with more operands is folded from the left
    symbol: str = ""  # the infix or prefix operator
    # (*operands) -> for each, a condition for when it is selected, or None if it is not a branch.
    selects: Callable[..., Sequence[Variable | None]] | None = None

    # For the guard: operands whose NaN, or whose NaN or Inf, can turn into an innocent-looking result.
    decides: tuple[int, ...] = ()
    absorbs: tuple[int, ...] = ()
    integer_divisor: int | None = None  # the operand whose integer zero raises ZeroDivisionError

    # For a function of one real argument. "even" means increasing in the absolute value.
    monotone: Literal["increasing", "decreasing", "even"] | None = None
    domain: tuple[float, float] = (-math.inf, math.inf)  # outside it the result is NaN
    image: tuple[float, float] = (-math.inf, math.inf)
    poles: tuple[float, ...] = ()  # where the result is infinite
    steep: tuple[float, ...] = ()  # where the result is finite and the derivative is not

    def __reduce__(self) -> Any:
        return scalar_named, (self.name,)


SCALARS: dict[str, Scalar] = {}


@stored_as("scalar_named")
def scalar_named(name: str) -> Scalar:
    return stored.find(name, is_trusted=False, table=SCALARS)


def define(name: str, arity: int, numpy: Callable[..., Any], code: str | Mapping[str, str], **facts: Any) -> Elemwise:
    """Enter a scalar function in the table, and return the op that applies it."""
    SCALARS[name] = Scalar(name, arity, numpy, code, **facts)
    return Elemwise(SCALARS[name])


@dataclass(frozen=True)
class Elemwise(Primitive):
    """Applies a scalar function. Each input has rank 0 or the output's rank, and keeps its own dtype."""

    scalar: Scalar = field()  # with no default, though the base class has one

    @property
    def key(self) -> Hashable:
        return self

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if self.scalar.associative and inputs and len(inputs) != 2:
            return reduce(self, map(as_variable, inputs))
        return super().__call__(*inputs, **options)

    def make_node(self, *operands: Any) -> Apply:
        if len(operands) != self.scalar.arity:
            raise TypeError(f"{self} takes {self.scalar.arity} arguments, not {len(operands)}.")
        inputs = [as_variable(operand) for operand in operands]
        ndim = max(variable.ndim for variable in inputs)
        inputs = [aligned(variable, ndim) for variable in inputs]
        patterns = [variable.broadcastable for variable in inputs if variable.ndim]
        dtype = self.scalar.result(*(variable.dtype for variable in inputs))
        return self._node(inputs, dtype, [all(flags) for flags in zip(*patterns, strict=True)])

    def operand_dtypes(self, node: Apply) -> Sequence[str]:
        return self.scalar.operands([variable.dtype for variable in node.inputs], node.out.dtype)

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        return [tuple(common_length(node.inputs, shapes, axis) for axis in range(node.out.ndim))]

    def evaluate(self, node: Apply, *values: np.ndarray) -> Any:
        dtypes = self.operand_dtypes(node)
        operands = [value.astype(dtype, copy=False) for value, dtype in zip(values, dtypes, strict=True)]
        divisor = self.scalar.integer_divisor
        if divisor is not None and not is_float(dtypes[divisor]):
            if not np.broadcast_arrays(*operands)[divisor].all():
                raise ZeroDivisionError(f"Integer division by zero: {describe(node.inputs[divisor])} holds a 0.")
        return self.scalar.numpy(*operands)

    def L_op(self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]) -> list[Any]:
        from symgraph.ops.reduction import sum_to

        parts = self.elementwise_gradients(inputs, outputs[0], grads[0])
        return [None if part is None else sum_to(part, x) for part, x in zip(parts, inputs, strict=True)]

    def elementwise_gradients(
        self, inputs: Sequence[Variable], output: Variable, gradient: Variable
    ) -> Sequence[Variable | None]:
        """Each input's gradient in the output's shape, before it is summed over the axes that broadcast."""
        from symgraph.ops.scalar.casts import cast

        if self.scalar.derivative is None or not is_float(output.dtype):
            return [None] * len(inputs)

        def converted(x: Variable) -> Variable:
            return Constant(x.type.clone(output.dtype), x.data) if isinstance(x, Constant) else cast(x, output.dtype)

        # Integer operands would wrap in a derivative's own arithmetic.
        operands = [x if is_float(x.dtype) else converted(x) for x in inputs]
        return self.scalar.derivative(gradient, output, *operands)

    def reads(self, node: Apply) -> Sequence[Read]:
        return [reads.elementwise(x) for x in node.inputs]

    def deciding_inputs(self, node: Apply) -> Sequence[int]:
        return self.scalar.decides

    def batch(self, node: Apply, inputs: Sequence[Variable], size: Variable) -> Sequence[Variable] | None:
        ndim, pairs = node.out.ndim + 1, zip(inputs, node.inputs, strict=True)
        made = self.make_node(*(pad_batched(x, ndim) if x.ndim > old.ndim else x for x, old in pairs))
        # The result's dtype may depend on floatX, which may have changed since the node was made.
        return Apply(self, made.inputs, [made.out.type.clone(dtype=node.out.dtype)()]).outputs

    def __str__(self) -> str:
        return self.scalar.name

    __repr__ = __str__


def common_length(variables: Sequence[Variable], shapes: Sequence[Shape], axis: int) -> Length:
    """The length along `axis` of operands that broadcast together, by their types."""
    stretched = [(v, s) for v, s in zip(variables, shapes, strict=True) if v.ndim and not v.broadcastable[axis]]
    if not stretched:
        return 1
    first, first_shape = stretched[0]
    for variable, shape in stretched[1:]:
        if shape[axis] != first_shape[axis]:
            hint = ""
            if 1 in (shape[axis], first_shape[axis]):
                hint = " Only an axis that is broadcastable in the type stretches: use T.addbroadcast or keepdims."
            raise ValueError(
                f"Shapes differ on axis {axis}: {describe(first)} has shape {first_shape}, "
                f"but {describe(variable)} has shape {shape}.{hint}"
            )
    return first_shape[axis]
