"""The code of each scalar record against its NumPy form, at the values where they are likeliest to differ."""

import itertools

import numpy as np
import pytest
from tensor.checks import inputs_for

import symgraph
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.scalar import arithmetic, casts, logic, transcendental

OPS = {op for module in (arithmetic, logic, transcendental) for op in vars(module).values() if isinstance(op, Elemwise)}
OPS = sorted(OPS | set(casts.CASTS.values()), key=str)


def edges(dtype):
    if dtype == "bool":
        return [False, True]
    if dtype.startswith("float"):
        return [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 0.5, -2.5, 3, 0.3, -7.25, 1e-20, 80, 3e9, -1e19]
    limits = np.iinfo(dtype)
    return [n for n in (limits.min, limits.max, 0, 1, -1, 2, -7, 3, 50) if n >= limits.min]


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("c", dtype) for dtype in ("float32", "float64", "int8", "int64", "uint32", "bool")]
    + [pytest.param("cuda", dtype, marks=pytest.mark.cuda) for dtype in ("float32", "int8")],
    indirect=["backend"],
)
def test_edges_on_each_native_back_end(backend, dtype):
    x, y, z = np.array(list(itertools.product(edges(dtype), repeat=3)), dtype).T
    arrays = x, y, z, np.where(y == 0, np.ones_like(y), y)
    inputs, outputs = inputs_for(*arrays), {}
    for op in OPS:
        divides = op.scalar.integer_divisor is not None and x.dtype.kind != "f"
        try:
            outputs[str(op)] = op(*([inputs[0], inputs[3]] if divides else inputs[: op.scalar.arity]))
        except TypeError:  # bitwise operations on floats, and subtraction of booleans
            assert str(op) in ("and", "or", "xor", "invert", "sub", "neg")
    with symgraph.config.change_flags(optimizer="None"):
        results = symgraph.function(inputs, outputs, on_unused_input="ignore")(*arrays)
    expected = symgraph.function(inputs, outputs, mode="fast_compile", on_unused_input="ignore")(*arrays)
    for name, result in results.items():
        if result.dtype.kind == "f":
            limits = np.finfo(result.dtype)
            np.testing.assert_allclose(result, expected[name], 8 * limits.eps, limits.tiny, err_msg=name)
        else:
            np.testing.assert_array_equal(result, expected[name], err_msg=name)
