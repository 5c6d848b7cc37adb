"""Variables: the edges of a graph. Their methods reach the layers above through `graph.interface`."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex

import numpy as np

from symgraph.graph import habits
from symgraph.graph.absent import AbsentMethods
from symgraph.graph.dtypes import DType
from symgraph.graph.interface import TensorFunctions, upper
from symgraph.graph.math_methods import MathMethods
from symgraph.graph.origin import Origin, current_origin
from symgraph.graph.types import TensorType

if TYPE_CHECKING:
    from symgraph.graph.op import Apply

_Operator = Callable[["Variable", Any], "Variable"]


def _operator(choose: Callable[[TensorFunctions], _Operator]) -> tuple[_Operator, _Operator]:
    """The methods for a binary operator, with the variable on its left and on its right."""

    def _left(self: Variable, other: Any) -> Variable:
        return choose(upper.tensor)(self, other) if (other := _operand(other)) is not None else NotImplemented

    def _right(self: Variable, other: Any) -> Variable:
        return choose(upper.tensor)(other, self) if (other := _operand(other)) is not None else NotImplemented

    return _left, _right


class _OfClassOnly:
    """A method that is None on an instance. Ufuncs ask the class, and masked arrays defer if the instance says None."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self.method if instance is None else None


class Variable(MathMethods, AbsentMethods):
    """A symbolic tensor. Variables compare and hash by identity.

    An operator or method builds what the function of the same name in `symgraph.tensor` does.

    Parameters
    ----------
    type
        The `TensorType`.
    owner, index
        The node that computes the variable, if any, and which of its outputs this is.
    name
        The name that messages and pictures show.
    """

    # Makes sparse matrices and the like leave an operator to the variable.
    __array_priority__ = 1000
    # Where an input, a constant or a shared variable was made. For a result, see its owner's.
    origin = Origin()
    # Whether it stands for several tensors. See `graph.compound`.
    is_compound = False

    def __init__(self, type: TensorType, owner: Apply | None = None, index: int = 0, name: str | None = None) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(
                f"A variable's name must be a string, not {name!r:.80}. An input is declared without a shape or a "
                "value, as in T.matrix('x'). For a variable that holds a value, use symgraph.shared."
            )
        self.type = type
        self.owner = owner
        self.index = index
        self.name = name
        self.tag = SimpleNamespace()

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return self.type.ndim

    @property
    def broadcastable(self) -> tuple[bool, ...]:
        return self.type.broadcastable

    def clone(self) -> Variable:
        """Return a new variable of the same kind, type and name, with no owner."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), owner=None, index=0, tag=copy.copy(self.tag))
        vars(twin).pop("_eval_cache", None)
        return twin

    def refuse_as_tensor(self) -> NoReturn:
        raise TypeError(f"{self!r} is not a tensor.")

    def __repr__(self) -> str:
        if self.name is not None:
            return self.name
        return f"{self.owner.op}.{self.index}" if self.owner else f"<{self.type}>"

    def __copy__(self) -> Variable:
        twin = self.clone()
        twin.owner, twin.index = self.owner, self.index
        return twin

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        from symgraph.graph.pickling import reduce_variable

        return reduce_variable(self)

    def eval(self, inputs_to_values: Mapping[Any, Any] | None = None) -> Any:
        """Compute the variable's value on NumPy. This is for trying things out: `function` compiles a graph for speed.

        Parameters
        ----------
        inputs_to_values
            A dict from the inputs, or their names, to their values.
        """
        return upper.evaluate(self, {} if inputs_to_values is None else inputs_to_values)

    def _repr_svg_(self) -> str | None:
        """Jupyter shows a small expression as a picture."""
        return upper.draw(self)

    # Operators.

    def __eq__(self, other: object) -> bool:
        habits.notice_comparison(self, other, sys._getframe().f_back)
        return self is other if isinstance(other, _TENSORS) else NotImplemented

    __hash__ = object.__hash__

    @_OfClassOnly
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return upper.tensor.numpy_ufunc(ufunc, method, inputs, options, sys._getframe().f_back)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return upper.tensor.numpy_function(function, args, kwargs, sys._getframe().f_back)

    def __add__(self, other: Any) -> Variable:
        habits.notice_sum(self, other)
        return upper.tensor.add(self, other) if (other := _operand(other)) is not None else NotImplemented

    def __radd__(self, other: Any) -> Variable:
        habits.notice_sum(self, other)
        return upper.tensor.add(other, self) if (other := _operand(other)) is not None else NotImplemented

    __sub__, __rsub__ = _operator(lambda tensor: tensor.sub)
    __mul__, __rmul__ = _operator(lambda tensor: tensor.mul)
    __truediv__, __rtruediv__ = _operator(lambda tensor: tensor.true_div)
    __floordiv__, __rfloordiv__ = _operator(lambda tensor: tensor.int_div)
    __mod__, __rmod__ = _operator(lambda tensor: tensor.mod)
    __pow__, __rpow__ = _operator(lambda tensor: tensor.pow)
    __and__, __rand__ = _operator(lambda tensor: tensor.and_)
    __or__, __ror__ = _operator(lambda tensor: tensor.or_)
    __xor__, __rxor__ = _operator(lambda tensor: tensor.xor)
    __lshift__, __rlshift__ = _operator(lambda tensor: tensor.left_shift)
    __rshift__, __rrshift__ = _operator(lambda tensor: tensor.right_shift)
    __lt__ = _operator(lambda tensor: tensor.lt)[0]
    __le__ = _operator(lambda tensor: tensor.le)[0]
    __gt__ = _operator(lambda tensor: tensor.gt)[0]
    __ge__ = _operator(lambda tensor: tensor.ge)[0]

    def __neg__(self) -> Variable:
        return upper.tensor.neg(self)

    def __abs__(self) -> Variable:
        return upper.tensor.abs_(self)

    def __invert__(self) -> Variable:
        return upper.tensor.invert(self)

    def __round__(self) -> Variable:
        return upper.tensor.round(self)

    def __floor__(self) -> Variable:
        return upper.tensor.floor(self)

    def __ceil__(self) -> Variable:
        return upper.tensor.ceil(self)

    def __trunc__(self) -> Variable:
        return upper.tensor.trunc(self)

    def __pos__(self) -> Variable:
        return self

    def __divmod__(self, other: Any) -> tuple[Variable, Variable]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Variable, Variable]:
        return upper.tensor.int_div(other, self), upper.tensor.mod(other, self)

    def __matmul__(self, other: Any) -> Variable:
        return upper.tensor.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Variable:
        return upper.tensor.matmul(other, self)

    def __getitem__(self, key: Any) -> Variable:
        return upper.tensor.index(self, key)

    # What Python can do with an array, but not with a symbol.

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        if hasattr(self, "set_value"):
            self._refuse(
                "{} cannot be changed in place. To change it now, use get_value and set_value. "
                "To change it at each call, pass updates=[(w, T.set_subtensor(w[key], value))] to function."
            )
        self._refuse(
            "{} cannot be changed in place. Write x = T.set_subtensor(x[key], value), "
            "or for a mask, x = T.where(mask, value, x)."
        )

    def __iter__(self) -> Iterator[Variable]:
        if self.ndim != 1:
            self._refuse("Python cannot loop over {}, which is symbolic. Index it, or use scan.")
        return iter(upper.tensor.elements_of(self))

    def __bool__(self) -> bool:
        if self.owner is not None and (upper.tensor.is_ordering(self.owner.op) or hasattr(self.tag, "has_no_truth")):
            self._refuse(
                "{} is symbolic, so Python cannot tell whether it is true. "
                "Use T.switch or ifelse in place of `if`, and T.maximum or T.minimum in place of max and min."
            )
        habits.notice_truth(self, sys._getframe().f_back)
        return True

    def __int__(self) -> NoReturn:
        self._refuse(
            "{} is symbolic, and is not a Python number. Use T.cast for int and float, "
            "and T.sqrt and the like for the math module, or evaluate it first."
        )

    __float__ = __int__

    def __format__(self, specification: str) -> str:
        if specification:
            self._refuse("{} is symbolic, and has no value to format. Format what a function or eval returns for it.")
        return str(self)

    def __index__(self) -> NoReturn:
        self._refuse(
            "{} is symbolic, so Python and NumPy cannot use it as a length or an index. Use T.zeros, "
            "T.arange or scan, and make what it indexes a tensor with T.as_tensor_variable."
        )

    def _refuse(self, message: str) -> NoReturn:
        raise TypeError(message.format(upper.tensor.describe(self)))

    # Elementwise functions.

    def ceil(self) -> Variable:
        """The ceiling of each element."""
        return upper.tensor.ceil(self)

    def floor(self) -> Variable:
        """The floor of each element."""
        return upper.tensor.floor(self)

    def trunc(self) -> Variable:
        """The integer part of each element."""
        return upper.tensor.trunc(self)

    def clip(
        self, low: Any = None, high: Any = None, *, min: Any = None, max: Any = None, out: None = None
    ) -> Variable:
        """The elements, kept between `low` and `high`, or `min` and `max`. A bound of None is left open."""
        return _without(out).clip(self, low if min is None else min, high if max is None else max)

    def round(self, mode: str | int | None = None, decimals: int = 0, *, out: None = None) -> Variable:
        """The nearest whole number. `mode` settles ties: "half_to_even" (the default) or "half_away_from_zero"."""
        return _without(out).round(self, mode, decimals)

    def rint(self) -> Variable:
        """The nearest whole number, with ties to the even one."""
        return upper.tensor.round(self)

    def astype(self, dtype: Any) -> Variable:
        """Convert the elements to another dtype.

        Parameters
        ----------
        dtype
            The new dtype. Floats that become integers are truncated towards zero.
        """
        return upper.tensor.cast(self, dtype)

    def conj(self) -> Variable:
        """The tensor itself, as every dtype is real."""
        return self

    conjugate = conj

    @property
    def real(self) -> Variable:
        return self

    @property
    def imag(self) -> Variable:
        return upper.tensor.imag(self)

    def copy(self, name: str | None = None) -> Variable:
        """Return the same value as a variable of its own.

        Parameters
        ----------
        name
            The new variable's name.
        """
        twin = upper.tensor.tensor_copy(self)
        twin.name = name
        return twin

    def transfer(self, target: Any) -> Variable:
        """Return the variable itself, since values move to wherever a function needs them.

        Parameters
        ----------
        target
            This is accepted for Theano's programs and has no effect.
        """
        return self

    # Reductions and products.

    def sum(
        self, axis: Any = None, dtype: Any = None, keepdims: bool = False, acc_dtype: Any = None, *, out: None = None
    ) -> Variable:
        """The sum. It is accumulated in 64 bits whatever `acc_dtype` says."""
        return _without(out).sum(self, axis, dtype, keepdims, acc_dtype)

    def prod(
        self,
        axis: Any = None,
        dtype: Any = None,
        keepdims: bool = False,
        acc_dtype: Any = None,
        no_zeros_in_input: bool = False,
        *,
        out: None = None,
    ) -> Variable:
        """The product. Its gradient is right at zeros, so `no_zeros_in_input` changes nothing."""
        return _without(out).prod(self, axis, dtype, keepdims, acc_dtype, no_zeros_in_input)

    def mean(
        self,
        axis: Any = None,
        dtype: Any = None,
        op: bool = False,
        keepdims: bool = False,
        acc_dtype: Any = None,
        *,
        out: None = None,
    ) -> Variable:
        """The sum divided by the count: NaN for no elements, and float64 for integers."""
        return _without(out).mean(self, axis, dtype, op, keepdims, acc_dtype)

    def var(
        self,
        axis: Any = None,
        ddof: Any = 0,
        keepdims: bool = False,
        corrected: bool = False,
        correction: Any = None,
        *,
        out: None = None,
    ) -> Variable:
        """The variance, in two passes. `corrected` adds a third, which takes out the rounding error of the mean."""
        return _without(out).var(self, axis, ddof, keepdims, corrected, correction)

    def std(
        self,
        axis: Any = None,
        ddof: Any = 0,
        keepdims: bool = False,
        corrected: bool = False,
        correction: Any = None,
        *,
        out: None = None,
    ) -> Variable:
        """The square root of `var`."""
        return _without(out).std(self, axis, ddof, keepdims, corrected, correction)

    def norm(self, L: float = 2, axis: Any = None, keepdims: bool = False) -> Variable:
        """The L-norm. L may be 0, for the number of non-zeros, or infinite."""
        return upper.tensor.norm(self, L, axis, keepdims)

    def max(self, axis: Any = None, keepdims: bool = False, *, out: None = None) -> Variable:
        """The largest element, or NaN if there is one. Each tie gets the whole gradient."""
        return _without(out).max(self, axis, keepdims)

    def min(self, axis: Any = None, keepdims: bool = False, *, out: None = None) -> Variable:
        """The smallest element, or NaN if there is one. Each tie gets the whole gradient."""
        return _without(out).min(self, axis, keepdims)

    def ptp(self, axis: Any = None, keepdims: bool = False, *, out: None = None) -> Variable:
        """The largest element minus the smallest."""
        return _without(out).ptp(self, axis, keepdims)

    def argmax(self, axis: Any = None, keepdims: bool = False, *, out: None = None) -> Variable:
        """The position of the first largest element. Several axes count as one flattened axis."""
        return _without(out).argmax(self, axis, keepdims)

    def argmin(self, axis: Any = None, keepdims: bool = False, *, out: None = None) -> Variable:
        """The position of the first smallest element. Several axes count as one flattened axis."""
        return _without(out).argmin(self, axis, keepdims)

    def all(self, axis: Any = None, keepdims: bool = False, *, out: None = None) -> Variable:
        """Whether every element is non-zero."""
        return _without(out).all(self, axis, keepdims)

    def any(self, axis: Any = None, keepdims: bool = False, *, out: None = None) -> Variable:
        """Whether some element is non-zero."""
        return _without(out).any(self, axis, keepdims)

    def cumsum(self, axis: int | None = None, *, out: None = None) -> Variable:
        """The running sum along an axis, or of the flattened tensor. Booleans are counted in int64."""
        return _without(out).cumsum(self, axis)

    def cumprod(self, axis: int | None = None, *, out: None = None) -> Variable:
        """The running product along an axis, or of the flattened tensor."""
        return _without(out).cumprod(self, axis)

    def dot(self, b: Any, *, out: None = None) -> Variable:
        """As in NumPy: a sum over the last axis of this tensor and the last but one, or only, axis of `b`."""
        return _without(out).dot(self, b)

    def trace(self, offset: Any = 0, axis1: int = 0, axis2: int = 1, *, out: None = None) -> Variable:
        """The sum along a diagonal."""
        return _without(out).trace(self, offset, axis1, axis2)

    # Shapes, selection and order.

    @property
    def shape(self) -> Variable:
        return upper.tensor.shape(self)

    @property
    def size(self) -> Variable:
        return upper.tensor.size(self)

    @property
    def T(self) -> Variable:
        return upper.tensor.transpose(self, None)

    @property
    def mT(self) -> Variable:
        """The tensor with its last two axes exchanged."""
        return upper.tensor.matrix_transpose(self)

    def dimshuffle(self, *pattern: Any) -> Variable:
        """Reorder, insert and drop axes.

        Parameters
        ----------
        *pattern
            For each axis of the result, the number of one of this tensor's axes, or "x" for a new broadcastable axis. A
            broadcastable axis that is left out is dropped.
        """
        return upper.tensor.dimshuffle(self, _axes(pattern))

    def transpose(self, *axes: Any) -> Variable:
        """The tensor with its axes reversed, or in the order given."""
        return upper.tensor.transpose(self, None if not axes or axes[0] is None else _axes(axes))

    def reshape(self, shape: Any, *more: Any, ndim: int | None = None, order: str = "C") -> Variable:
        """The same elements in another shape, given as one tuple or vector, or length by length.

        `ndim` is needed if the graph does not show the length of `shape`. It can be the second argument, so
        `x.reshape(n, 1)` is a vector, and warns. Write `x.reshape((n, 1))` for a column.
        """
        if more and isinstance(more[-1], str):
            more, order = more[:-1], more[-1]
        if more and more[0] is not None and not isinstance(shape, list | tuple) and np.ndim(shape) == 0:
            if len(more) > 1 or isinstance(more[0], Variable) or more[0] != 1:
                shape, more = (shape, *more), ()
            else:
                habits.warn(
                    "The 1 in x.reshape(n, 1) is `ndim`, as in Theano, so the result is a vector and not a column. "
                    "For a column, write x.reshape((n, 1)). For a vector, write x.reshape((n,)).",
                    sys._getframe(1),
                )
        ndim = more[0] if more else ndim
        if order != "C" or isinstance(ndim, Variable) or len(more) > 1:
            raise TypeError("Write the new shape as one tuple, such as x.reshape((2, 3)). The order is always 'C'.")
        return upper.tensor.reshape(self, shape, ndim)

    def compress(self, condition: Any, axis: int | None = None) -> Variable:
        """The slices along an axis for which `condition` is true."""
        return upper.tensor.compress(condition, self, axis)

    def flatten(self, ndim: int | None = None, outdim: int | None = None) -> Variable:
        """The trailing axes merged, so that `ndim` axes remain (one by default). `outdim` is an older name."""
        return upper.tensor.flatten(self, ndim, outdim)

    def ravel(self) -> Variable:
        """The elements as a vector."""
        return upper.tensor.flatten(self)

    def squeeze(self, axis: Any = None) -> Variable:
        """The tensor without its broadcastable axes, or without the given axes, which must have length 1."""
        return upper.tensor.squeeze(self, axis)

    def swapaxes(self, axis1: int, axis2: int) -> Variable:
        """The tensor with two axes exchanged."""
        return upper.tensor.swapaxes(self, axis1, axis2)

    def diagonal(self, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Variable:
        """The diagonal of two axes, as a new last axis. A positive offset is above the main diagonal."""
        return upper.tensor.diagonal(self, offset, axis1, axis2)

    def repeat(self, repeats: Any, axis: int | None = None) -> Variable:
        """Each element along an axis several times in a row. `repeats` is one count, or a vector of one per element."""
        return upper.tensor.repeat(self, repeats, axis)

    def take(self, indices: Any, axis: int | None = None, mode: str = "raise", *, out: None = None) -> Variable:
        """Elements along one axis, or of the flattened tensor. An index out of range can "raise", "wrap" or "clip"."""
        return _without(out).take(self, indices, axis, mode)

    def choose(self, choices: Any, out: None = None, mode: str = "raise") -> Variable:
        """At each place, the element of the choice that this tensor names there."""
        return _without(out).choose(self, choices, out, mode)

    def sort(
        self, axis: Any = -1, kind: str | None = None, order: None = None, descending: bool = False, stable: bool = True
    ) -> Variable:
        """A copy in ascending order along an axis, or flattened if it is None."""
        return upper.tensor.sort(self, axis, kind, order, descending, stable)

    def argsort(
        self, axis: Any = -1, kind: str | None = None, order: None = None, descending: bool = False, stable: bool = True
    ) -> Variable:
        """The positions in ascending order. The sort is stable whatever `kind` says, and NaN comes last."""
        return upper.tensor.argsort(self, axis, kind, order, descending, stable)

    def searchsorted(self, v: Any, side: str = "left", sorter: Any = None) -> Variable:
        """Where each of `v` would go in this sorted vector."""
        return upper.tensor.searchsorted(self, v, side, sorter)

    def nonzero(self, return_matrix: bool = False) -> Any:
        """The coordinates of the non-zero elements: a tuple with a vector for each axis, or those as a matrix."""
        return upper.tensor.nonzero(self, return_matrix)

    def nonzero_values(self) -> Variable:
        """The non-zero elements, as a vector."""
        return upper.tensor.nonzero_values(self)

    def fill(self, value: Any) -> Variable:
        """`value`, broadcast against this tensor, whose elements are not read."""
        return upper.tensor.fill(self, value)

    def zeros_like(self, dtype: Any = None, opt: bool = False) -> Variable:
        """Zeros in the shape of this tensor."""
        return upper.tensor.zeros_like(self, dtype, opt)

    def ones_like(self, dtype: Any = None, opt: bool = False) -> Variable:
        """Ones in the shape of this tensor."""
        return upper.tensor.ones_like(self, dtype, opt)


_TENSORS = (Variable, np.ndarray, np.generic)


class TensorVariable(Variable):
    """An input, or the result of an operation.

    Parameters
    ----------
    type
        The `TensorType`.
    owner, index
        The node that computes the variable, if any, and which of its outputs this is.
    name
        The name that messages and pictures show.
    """


class Constant(Variable):
    """A fixed value. `written` is the Python float that the user typed, before it was rounded to the dtype.

    Parameters
    ----------
    type
        The `TensorType`.
    data
        The value.
    name
        The name that messages and pictures show.
    written
        The Python float that the user typed.
    """

    # A Python number with no stated dtype. Beside a half-precision tensor, it takes that tensor's.
    is_literal = False

    def __init__(self, type: TensorType, data: Any, name: str | None = None, written: float | None = None) -> None:
        super().__init__(type, name=name)
        self.data = np.array(data, type.dtype, order="C")
        self.data.flags.writeable = False
        self.written = written
        self.origin = current_origin()

    @property
    def value(self) -> np.ndarray:
        return self.data

    def __repr__(self) -> str:
        if self.name is not None:
            return self.name
        if self.data.size > 6:
            return f"<constant {self.dtype} {self.data.shape}>"
        return " ".join(str(self.data).split())


def _operand(value: Any) -> Variable | None:
    """None for a value that is no tensor, which then gets its own turn at the operator."""
    if isinstance(value, Variable):
        return None if value.is_compound else value
    try:
        return upper.tensor.as_variable(value)
    except TypeError:
        return None


def _without(out: None) -> TensorFunctions:
    """The tensor functions, for a method that NumPy calls: `np.sum(x)` is `x.sum(out=None)`."""
    if out is not None:
        raise TypeError("A symbolic result cannot be written to `out`.")
    return upper.tensor


def _axes(arguments: tuple[Any, ...]) -> Any:
    """Axes given one by one or as one sequence."""
    is_sequence = len(arguments) == 1 and not isinstance(arguments[0], str | Variable) and np.iterable(arguments[0])
    return arguments[0] if is_sequence else arguments
