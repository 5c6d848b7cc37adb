"""The record that declares a scalar function, and the op that applies one to whole tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Literal, NamedTuple

import numpy as np

from symgraph.flags import config
from symgraph.graph import (
    Apply,
    Constant,
    Length,
    Primitive,
    Shape,
    Variable,
    as_dtype,
    describe,
    is_float,
    reads,
    stored,
    stored_as,
    upcast,
)
from symgraph.graph.dtypes import FLOAT32, HALF_DTYPES
from symgraph.graph.interval import Interval
from symgraph.graph.reads import Read
from symgraph.ops.constants import as_variable
from symgraph.ops.views import aligned, pad_batched


def to_float(*dtypes: str) -> str:
    common = upcast(*dtypes)
    return common if common.is_half else upcast("float32", *dtypes)


def to_bool(*dtypes: str) -> str:
    return "bool"


def as_result(dtypes: Sequence[str], result: str) -> Sequence[str]:
    return [result] * len(dtypes)


def as_common(dtypes: Sequence[str], result: str) -> Sequence[str]:
    return [upcast(*dtypes)] * len(dtypes)


# How far from the true value a result can be, in units in the last place.
EXACT, ROUNDED, LIBRARY = 0.0, 0.5, 8.0

Monotony = Literal["increasing", "decreasing", "even", "piecewise"]


class Argument(NamedTuple):
    """How a scalar function depends on one of its arguments.

    Parameters
    ----------
    monotone
        It is "increasing", "decreasing", "even" (increasing in the absolute value), "piecewise" (monotone between -1,
        0, 1 and the poles), or None.
    domain
        The bounds outside which the result is NaN.
    poles
        The points at which the result can be infinite or NaN.
    steep
        The points at which the result is finite and its derivative is not.
    negative_poles
        Whether every negative whole number is a pole too.
    unless_whole
        The position of an argument that lifts the limits of `domain` when it is a whole number.
    ordinary
        The audit asks whether the function overflows for arguments up to this size.
    name
        What messages call the argument, such as "divisor".
    """

    monotone: Monotony | None
    domain: tuple[float, float] = (-math.inf, math.inf)
    poles: tuple[float, ...] = ()
    steep: tuple[float, ...] = ()
    negative_poles: bool = False
    unless_whole: int | None = None
    ordinary: float | None = None
    name: str = ""

    def is_outside(self, values: Any, operands: Sequence[Any] = ()) -> Any:
        """Whether a number, or each element of an array, is outside the domain. `operands` are all the function's."""
        other = operands[self.unless_whole] if operands and self.unless_whole is not None else 0.5
        return ((values < self.domain[0]) | (values > self.domain[1])) & (other != np.floor(other))

    def is_pole(self, values: Any) -> Any:
        """For a number, or for each element of an array."""
        is_negative_whole = np.isfinite(values) & (values < 0) & (values == np.floor(values))
        return np.isin(values, self.poles) | (self.negative_poles & is_negative_whole)


INCREASING, PIECEWISE, IRREGULAR = Argument("increasing"), Argument("piecewise"), Argument(None)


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
    cost: int = 1  # roughly, in vector instructions. It guides scheduling, and no analysis may depend on it
    ulps: float = LIBRARY
    associative: bool = False  # a call with more operands is folded from the left
    # What a call means that has keywords, a None or fewer operands, as `clip(x, 0, None)` does.
    short_call: Callable[..., Variable] | None = None
    noun: str = ""  # what messages call it, if not by its name
    symbol: str = ""  # the infix or prefix operator
    # (*operands) -> for each, a condition for when it is selected, or None if it is not a branch.
    selects: Callable[..., Sequence[Variable | None]] | None = None

    # For the guard: operands whose NaN, or whose NaN or Inf, can turn into an innocent-looking result.
    decides: tuple[int, ...] = ()
    absorbs: tuple[int, ...] = ()
    integer_divisor: int | None = None  # the operand whose integer zero raises ZeroDivisionError

    # One for each operand. Without them nothing is assumed, and a report does not say why the function failed.
    arguments: tuple[Argument, ...] = ()
    image: tuple[float, float] = (-math.inf, math.inf)
    keeps_nonzero: bool = False  # the true result is 0 only where an operand is 0 or infinite
    # (numbers, *operands' intervals) -> the result's interval, where monotony does not give it.
    bounds: Callable[..., Interval] | None = None
    # (*operands' intervals) -> the same for an integer result, before it wraps, or None.
    integer_bounds: Callable[..., Interval | None] | None = None

    def operand_dtypes(self, node: Apply) -> Sequence[str]:
        """What a node that applies this function converts its operands to."""
        return self.operands([variable.dtype for variable in node.inputs], node.out.dtype)

    @property
    def is_library(self) -> bool:
        """Whether it is an approximation, whose last digits differ between back ends."""
        return self.ulps > ROUNDED

    @property
    def is_monotone(self) -> bool:
        """Whether it is monotone in each operand, at least piecewise."""
        return bool(self.arguments) and all(argument.monotone for argument in self.arguments)

    @property
    def direction(self) -> Monotony | None:
        """The monotony of a function of one argument."""
        return self.arguments[0].monotone if len(self.arguments) == 1 else None

    def __reduce__(self) -> Any:
        return scalar_named, (self.name,)


SCALARS: dict[str, Scalar] = {}
# Names that only stored graphs still hold.
_RENAMED = {"settled": "barrier", "held": "stop_gradient"}


@stored_as("scalar_named")
def scalar_named(name: str) -> Scalar:
    return stored.find(_RENAMED.get(name, name), is_trusted=False, table=SCALARS)


def define(name: str, arity: int, numpy: Callable[..., Any], code: str | Mapping[str, str], **facts: Any) -> Elemwise:
    """Enter a scalar function in the table, and return the op that applies it.

    For a function of one argument, the fields of its `Argument` may be given among the `facts`.
    """
    if arity == 1 and (given := {key: facts.pop(key) for key in Argument._fields if key in facts}):
        facts["arguments"] = (Argument(given.pop("monotone", None), **given),)
    if len(facts.get("arguments", ())) not in (0, arity):
        raise ValueError(f"{name} takes {arity} arguments, but {len(facts['arguments'])} are declared.")
    SCALARS[name] = Scalar(name, arity, numpy, code, **facts)
    return Elemwise(SCALARS[name])


@dataclass(frozen=True)
class Elemwise(Primitive):
    """Applies a scalar function. Each input has rank 0 or the output's rank, and keeps its own dtype.

    Parameters
    ----------
    scalar
        The record that declares the function.
    """

    scalar: Scalar = field()  # with no default, though the base class has one

    @property
    def key(self) -> Hashable:
        return self

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if self.scalar.associative and inputs and len(inputs) != 2:
            return reduce(self, map(as_variable, inputs))
        if self.scalar.short_call and sum(x is not None for x in inputs) < self.scalar.arity:
            return self.scalar.short_call(*inputs, **options)
        return super().__call__(*inputs, **options)

    def make_node(self, *operands: Any) -> Apply:
        if len(operands) != self.scalar.arity:
            raise TypeError(f"{self} takes {self.scalar.arity} arguments, not {len(operands)}.")
        inputs = self._with_literals_fitted([as_variable(operand) for operand in operands])
        ndim = max(variable.ndim for variable in inputs)
        inputs = [aligned(variable, ndim) for variable in inputs]
        patterns = [variable.broadcastable for variable in inputs if variable.ndim]
        dtype = self.scalar.result(*(variable.dtype for variable in inputs))
        return self._node(inputs, dtype, [all(flags) for flags in zip(*patterns, strict=True)])

    def _with_literals_fitted(self, inputs: list[Variable]) -> list[Variable]:
        """Python numbers in the half-precision dtype of the tensors beside them, so that `x * 0.1` stays half."""
        literals = [x for x in inputs if isinstance(x, Constant) and x.is_literal and x.dtype != "bool"]
        if not literals or len(inputs) == 1:
            return inputs
        candidates = [x.dtype for x in inputs]
        if any(dtype.is_half for dtype in candidates):  # a condition has no say, as in `switch(mask, 257, 0)`
            read_as = self.scalar.operands(candidates, self.scalar.result(*candidates))
            candidates = [dtype for dtype, used in zip(candidates, read_as, strict=True) if used != "bool"]
        if config.floatX in HALF_DTYPES and any(x.dtype.is_float for x in literals):
            candidates.append(as_dtype("floatX"))
        half = next((dtype for dtype in candidates if dtype.is_half), None)
        if half is None:
            return inputs
        given = [half if x in literals else x.dtype for x in inputs]
        result = self.scalar.result(*given)
        if self.scalar.operands(given, result)[-1] != half:
            return inputs
        from symgraph.ops.scalar.casts import fitted_literal

        # A comparison is with the rounded number, as in NumPy, so that `eq(x, 0.1)` can hold.
        fitted = {x: fitted_literal(x, half, always_rounds=result != half) for x in literals}
        return [fitted.get(x, x) for x in inputs]  # type: ignore[call-overload]

    def operand_dtypes(self, node: Apply) -> Sequence[str]:
        return self.scalar.operand_dtypes(node)

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        return [tuple(common_length(node.inputs, shapes, axis) for axis in range(node.out.ndim))]

    def evaluate(self, node: Apply, *values: np.ndarray) -> Any:
        dtypes = [FLOAT32 if dtype in HALF_DTYPES else dtype for dtype in self.operand_dtypes(node)]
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

        if self.scalar.derivative is None or not output.dtype.is_float:
            return [None] * len(inputs)

        def converted(x: Variable) -> Variable:
            return Constant(x.type.clone(output.dtype), x.data) if isinstance(x, Constant) else cast(x, output.dtype)

        # Integer operands would wrap in a derivative's own arithmetic.
        operands = [x if x.dtype.is_float else converted(x) for x in inputs]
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


def _stretching_advice(short: Shape, long: Shape, axis: int) -> str:
    """What to do about an axis of length 1 that does not stretch to fit `long`."""
    if axis == len(short) - 1 and (1, *short[:-1]) == tuple(long):
        return (
            " One has a last axis of length 1 that the other lacks, so broadcasting would pair every element with "
            "every other. To pair them one to one, drop that axis with x[..., 0]. If you do want all pairs, "
            "mark it with T.addbroadcast(x, axis)."
        )
    return (
        " Only an axis that is broadcastable in the type stretches, and a length of 1 is not enough. "
        "Mark it with T.addbroadcast(x, axis), declare an input with T.row or T.col, "
        "or write x[:, k, None] for x[:, k:k+1]."
    )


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
                hint = _stretching_advice(*((shape, first_shape) if shape[axis] == 1 else (first_shape, shape)), axis)
            raise ValueError(
                f"Shapes differ on axis {axis}: {describe(first)} has shape {first_shape}, "
                f"but {describe(variable)} has shape {shape}.{hint}"
            )
    return first_shape[axis]
