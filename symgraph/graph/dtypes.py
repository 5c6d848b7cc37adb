"""Dtypes: how an element is stored, what it is computed in, and its limits."""

from __future__ import annotations

from typing import Any

import numpy as np

from symgraph.flags import config


class DType(str):
    """An element type. It is also its own name, so `x.dtype == "float32"` holds and NumPy accepts it.

    There is one object for each dtype: get it from `as_dtype`, or by its constant below.
    """

    compute: DType  # what arithmetic on it is carried out in
    accumulator: DType  # what its sums and products are accumulated in
    wider: DType | None  # the next float up, which has at least twice the digits
    kind: str  # "f"loat, signed "i"nteger, "u"nsigned or "b"ool
    itemsize: int
    # The finite limits: Python ints for an integer, and floats for a float.
    min: Any
    max: Any
    # For a float: the gap above 1, the smallest normal number, and the smallest number of all. Otherwise 0.
    eps: float
    tiny: float
    smallest: float

    def __new__(cls, name: str, bits: tuple[int, int] | None = None, wider: DType | None = None) -> DType:
        """A float has `bits`: those of its exponent, and those of its fraction."""
        self = super().__new__(cls, name)
        self.eps = self.tiny = self.smallest = 0.0
        if bits is not None:
            largest_exponent = 2 ** (bits[0] - 1) - 1
            self.kind, self.itemsize, self.eps = "f", (1 + sum(bits)) // 8, 2.0 ** -bits[1]
            self.max, self.tiny = (2 - self.eps) * 2.0**largest_exponent, 2.0 ** (1 - largest_exponent)
            self.min, self.smallest = -self.max, self.tiny * self.eps
        else:
            self.kind, self.itemsize = np.dtype(name).kind, np.dtype(name).itemsize
            self.min, self.max = (0, 1) if self.kind == "b" else (np.iinfo(name).min, np.iinfo(name).max)
        self.wider = wider
        self.compute = wider if wider and self.is_half else self
        self.accumulator = _BY_NAME.get({"f": "float64", "u": "uint64"}.get(self.kind, "int64"), self)
        _BY_NAME[name] = self
        return self

    @property
    def storage(self) -> np.dtype:
        """The dtype of the arrays that hold it."""
        return np.dtype(as_dtype(self))

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def is_half(self) -> bool:
        return self.kind == "f" and self.itemsize == 2

    @property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    def __reduce__(self) -> tuple[Any, ...]:
        """A stored or copied dtype is just its name."""
        return str, (str(self),)


_BY_NAME: dict[str, DType] = {}

# The widest of each kind comes first, since the others accumulate in it.
INT64, UINT64, FLOAT64 = DType("int64"), DType("uint64"), DType("float64", (11, 52))
BOOL = DType("bool")
FLOAT32 = DType("float32", (8, 23), wider=FLOAT64)
FLOAT16 = DType("float16", (5, 10), wider=FLOAT32)
BFLOAT16 = DType("bfloat16", (8, 7), wider=FLOAT32)

FLOAT_DTYPES = (FLOAT32, FLOAT64)  # those that arithmetic is carried out in
HALF_DTYPES = (FLOAT16, BFLOAT16)
SIGNED_DTYPES = (DType("int8"), DType("int16"), DType("int32"), INT64)
UNSIGNED_DTYPES = (DType("uint8"), DType("uint16"), DType("uint32"), UINT64)
INTEGER_DTYPES = SIGNED_DTYPES + UNSIGNED_DTYPES
DTYPES = (BOOL, *INTEGER_DTYPES, *HALF_DTYPES, *FLOAT_DTYPES)


def as_dtype(dtype: Any) -> DType:
    """The dtype for anything that NumPy takes for one, or for "floatX"."""
    found = _BY_NAME.get(config.floatX if dtype == "floatX" else dtype) if isinstance(dtype, str) else None
    if found is BFLOAT16:
        # The import teaches NumPy the name. It can take most of a second, so only programs that use it pay.
        import ml_dtypes  # noqa: F401
    if found is not None:
        return found
    try:
        name = np.dtype(dtype).name
    except TypeError:
        raise TypeError(
            f"Expected a dtype, such as 'float32', but got {dtype!r:.80}. A shape is one tuple, as in T.zeros((2, 3)), "
            "and T.as_tensor_variable makes a tensor from values."
        ) from None
    if name not in _BY_NAME:
        raise TypeError(f"symgraph has no tensors of dtype {name}. Use one of: {', '.join(DTYPES)}.")
    return _BY_NAME[name]


def upcast(*dtypes: str) -> DType:
    """The narrowest dtype that holds all of `dtypes`. Scalars promote as arrays do."""
    distinct = set(map(as_dtype, dtypes))
    if len(distinct) == 1:
        return distinct.pop()
    if BFLOAT16 not in distinct:
        return as_dtype(np.result_type(*dtypes))
    # NumPy cannot promote it. It holds the same integer dtypes as float16, and neither holds the other.
    common = upcast(FLOAT32 if FLOAT16 in distinct else FLOAT16, *(distinct - {BFLOAT16}))
    return BFLOAT16 if common is FLOAT16 else common


def kind_of(dtype: np.dtype) -> str:
    """An array's `dtype.kind`, which NumPy gives as "V" for bfloat16."""
    return "f" if dtype.kind == "V" and dtype.name == BFLOAT16 else dtype.kind


def is_float(dtype: str | np.dtype) -> bool:
    """For a name, or for an array's dtype. A `DType` has `is_float`."""
    return dtype in FLOAT_DTYPES or dtype in HALF_DTYPES if isinstance(dtype, str) else kind_of(dtype) == "f"


def computable(array: np.ndarray) -> np.ndarray:
    """A half-precision array as float32, which holds it exactly. Any other as it is."""
    return array.astype(FLOAT32) if array.dtype.itemsize == 2 and is_float(array.dtype) else array
