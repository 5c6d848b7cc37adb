"""The methods and properties of variables. Importing this module attaches them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from symgraph.graph import Variable, describe, extends_variable
from symgraph.ops import views
from symgraph.ops.constants import as_variable
from symgraph.tensor import creation, diagonals, elemwise, extra_ops, products, reductions, shapes, sorting, subtensor
from symgraph.tensor.lengths import elements_of, product_of

__all__: list[str] = []


def named_after(function: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """`wrapper` under the name of `function`, in its frames too, which is where an Origin reads the public call."""
    name = getattr(function, "__name__", str(function))
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    wrapper.__name__, wrapper.__doc__ = name, function.__doc__
    return wrapper


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Variable, *arguments: Any, out: None = None, **options: Any) -> Any:
        # np.sum(x) and its kind call the method, with out=None.
        if out is not None:
            raise TypeError("A symbolic result cannot be written to `out`.")
        return function(self, *arguments, **options)

    return named_after(function, method)


def _axes(arguments: tuple[Any, ...]) -> Any:
    """Axes given one by one or as one sequence."""
    is_sequence = len(arguments) == 1 and not isinstance(arguments[0], str | Variable) and np.iterable(arguments[0])
    return arguments[0] if is_sequence else arguments


@extends_variable
class _TensorMethods:
    @property
    def shape(self: Any) -> Variable:
        return shapes.shape(self)

    @property
    def size(self: Any) -> Variable:
        return product_of(views.Dim(axis)(self) for axis in range(self.ndim))

    @property
    def T(self: Any) -> Variable:
        return shapes.transpose(self)

    @property
    def real(self: Any) -> Variable:
        return self

    @property
    def imag(self: Any) -> Variable:
        return elemwise.imag(self)

    def dimshuffle(self: Any, *pattern: Any) -> Variable:
        """Reorders axes. "x" inserts a broadcastable axis, and a broadcastable axis that is left out is dropped."""
        return views.dimshuffle(self, _axes(pattern))

    def transpose(self: Any, *axes: Any) -> Variable:
        return shapes.transpose(self, None if not axes or axes[0] is None else _axes(axes))

    def reshape(self: Any, shape: Any, ndim: int | None = None, order: str = "C") -> Variable:
        if order != "C" or isinstance(ndim, Variable):
            raise TypeError("Write the new shape as one tuple, such as x.reshape((2, 3)). The order is always 'C'.")
        return shapes.reshape(self, shape, ndim)

    def ravel(self: Any) -> Variable:
        return shapes.flatten(self)

    def compress(self: Any, condition: Any, axis: int | None = None) -> Variable:
        return extra_ops.compress(condition, self, axis)

    def transfer(self: Any, target: Any) -> Variable:
        """The variable itself: values move to wherever a function needs them."""
        return self

    def copy(self: Any, name: str | None = None) -> Variable:
        """The same value as a variable of its own, which can have another name."""
        twin = elemwise.tensor_copy(self)
        twin.name = name
        return twin

    def __getitem__(self: Any, key: Any) -> Variable:
        return subtensor.index(self, key)

    def __setitem__(self: Any, key: Any, value: Any) -> None:
        raise TypeError(f"{describe(self)} cannot be changed in place. Write x = T.set_subtensor(x[key], value).")

    def __iter__(self: Any) -> Iterator[Variable]:
        if self.ndim != 1:
            raise TypeError(f"Python cannot loop over {describe(self)}, which is symbolic. Index it, or use scan.")
        return iter(elements_of(self))

    def __matmul__(self: Any, other: Any) -> Variable:
        return products.matmul(self, other)

    def __rmatmul__(self: Any, other: Any) -> Variable:
        return products.matmul(as_variable(other), self)

    def __int__(self: Any) -> Any:
        raise TypeError(f"{describe(self)} is symbolic, and is not a Python number. Use T.cast, or evaluate it first.")

    __float__ = __int__

    def __index__(self: Any) -> Any:
        raise TypeError(
            f"{describe(self)} is symbolic, so Python and NumPy cannot use it as a length or an index. Use T.zeros, "
            "T.arange or scan, and make what it indexes a tensor with T.as_tensor_variable."
        )

    def __rdivmod__(self: Any, other: Any) -> tuple[Variable, Variable]:
        return elemwise.divmod(other, self)

    def __round__(self: Any) -> Variable:
        return elemwise.round(self)

    __floor__, __ceil__, __trunc__ = map(_method, (elemwise.floor, elemwise.ceil, elemwise.trunc))
    astype = _method(elemwise.cast)
    conjugate = _method(elemwise.conj)
    rint = _method(elemwise.round_half_to_even)


_SAME_AS_FUNCTIONS = {
    elemwise: (
        "arccos arccosh arcsin arcsinh arctan arctan2 arctanh ceil clip conj cos cosh deg2rad exp exp2 expm1 floor "
        "log log10 log1p log2 rad2deg round sin sinh sqrt tan tanh trunc"
    ),
    reductions: "all any argmax argmin cumprod cumsum max mean min norm prod ptp std sum var",
    shapes: "flatten squeeze swapaxes",
    creation: "fill ones_like zeros_like",
    products: "dot",
    diagonals: "diagonal trace",
    extra_ops: "choose repeat searchsorted",
    sorting: "argsort sort",
    subtensor: "nonzero nonzero_values take",
}
for _module, _names in _SAME_AS_FUNCTIONS.items():
    for _name in _names.split():
        setattr(Variable, _name, _method(getattr(_module, _name)))
