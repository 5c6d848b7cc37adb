"""Dtypes: how an element is stored, what it is computed in, and its limits."""

from __future__ import annotations

from typing import Any

import numpy as np

from symgraph.flags import config


class DType(str):
    """An element type. It is also its own name, so `x.dtype == "float32"` holds and NumPy accepts it.

    There is one object for each dtype: get it from `as_dtype`, or by its constant below.
    """

    storage: np.dtype  # of the arrays that hold it
    compute: DType  # what arithmetic on it is carried out in
    accumulator: DType  # what its sums and products are accumulated in
    wider: DType | None  # a float in which the product of two elements is exact and cannot overflow
    kind: str  # "f"loat, signed "i"nteger, "u"nsigned or "b"ool
    itemsize: int
    # The finite limits: Python ints for an integer, and floats for a float.
    min: Any
    max: Any
    # For a float: the gap above 1, the smallest normal number, and the smallest number of all. Otherwise 0.
    eps: float
    tiny: float
    smallest: float

    def __new__(cls, name: str, compute: DType | None = None, wider: DType | None = None) -> DType:
        self = super().__new__(cls, name)
        self.storage, self.compute, self.wider = np.dtype(name), compute or self, wider
        self.kind, self.itemsize = self.storage.kind, self.storage.itemsize
        self.eps = self.tiny = self.smallest = 0.0
        if self.is_float:
            info = np.finfo(name)
            self.min, self.max, self.eps = float(info.min), float(info.max), float(info.eps)
            self.tiny, self.smallest = float(info.tiny), float(info.smallest_subnormal)
        else:
            self.min, self.max = (0, 1) if self.kind == "b" else (np.iinfo(name).min, np.iinfo(name).max)
        self.accumulator = _BY_NAME.get({"f": "float64", "u": "uint64"}.get(self.kind, "int64"), self)
        _BY_NAME[name] = self
        return self

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    def __reduce__(self) -> tuple[Any, ...]:
        """A stored or copied dtype is just its name."""
        return str, (str(self),)


_BY_NAME: dict[str, DType] = {}

# The widest of each kind comes first, since the others accumulate in it.
INT64, UINT64, FLOAT64 = DType("int64"), DType("uint64"), DType("float64")
BOOL = DType("bool")
FLOAT32 = DType("float32", wider=FLOAT64)
# Only NumPy computes in this one: a function that holds it is not compiled to native code.
FLOAT16 = DType("float16", compute=FLOAT32, wider=FLOAT32)

FLOAT_DTYPES = (FLOAT32, FLOAT64)
SIGNED_DTYPES = (DType("int8"), DType("int16"), DType("int32"), INT64)
UNSIGNED_DTYPES = (DType("uint8"), DType("uint16"), DType("uint32"), UINT64)
INTEGER_DTYPES = SIGNED_DTYPES + UNSIGNED_DTYPES
DTYPES = (BOOL, *INTEGER_DTYPES, *FLOAT_DTYPES)  # those that native code has


def as_dtype(dtype: Any) -> DType:
    """The dtype for anything that NumPy takes for one, or for "floatX"."""
    if isinstance(dtype, str) and (found := _BY_NAME.get(config.floatX if dtype == "floatX" else dtype)):
        return found
    name = np.dtype(dtype).name
    if name not in _BY_NAME:
        raise TypeError(f"symgraph has no tensors of dtype {name}. Use one of: {', '.join(DTYPES)}.")
    return _BY_NAME[name]


def upcast(*dtypes: str) -> DType:
    """The narrowest dtype that holds all of `dtypes`. Scalars promote as arrays do."""
    return as_dtype(dtypes[0] if len(set(dtypes)) == 1 else np.result_type(*dtypes))


def is_float(dtype: str) -> bool:
    """For a name that may be no dtype of ours. A `DType` has `is_float`."""
    return dtype in FLOAT_DTYPES or dtype == FLOAT16
