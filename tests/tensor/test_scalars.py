"""The code of every record in the table of scalar functions against its NumPy form."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from tensor.checks import inputs_for

import symgraph
import symgraph.ops.scalar  # noqa: F401  (fills the table)
import symgraph.tensor as T
from symgraph.backends.loops.text import has_code
from symgraph.ops.elemwise import SCALARS, Elemwise

N_ORDINARY = 600
REFUSING = ("and", "or", "xor", "invert", "sub", "neg")  # bitwise operations on floats, and subtraction of booleans


def edges(dtype):
    if dtype == "bool":
        return [False, True]
    if dtype.startswith("float"):
        return [np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 0.5, -2.5, 3, 0.3, -7.25, 1e-20, 80, 3e9, -1e19]
    limits = np.iinfo(dtype)
    return [n for n in (limits.min, limits.max, 0, 1, -1, 2, -7, 3, 50) if n >= limits.min]


def operands(dtype):
    """Every triple of edges. Floats get ordinary numbers too, to reach each piece of a piecewise formula."""
    triples = np.array(list(itertools.product(edges(dtype), repeat=3)), dtype)
    if dtype.startswith("float"):
        random = np.random.default_rng(0)
        ordinary = random.uniform(-1, 1, (N_ORDINARY, 3)) * random.choice(
            [1e-12, 1e-3, 1, 1, 2, 8, 30], (N_ORDINARY, 1)
        )
        triples = np.concatenate([triples, ordinary.astype(dtype)])
    return triples.T


def wrong_entries(table, dtype):
    """The names of the records whose compiled code disagrees with their NumPy form."""
    x, y, z = operands(dtype)
    arrays = x, y, z, np.where(y == 0, np.ones_like(y), y)
    inputs, outputs = inputs_for(*arrays), {}
    for name, scalar in table.items():
        divides = scalar.integer_divisor is not None and x.dtype.kind != "f"
        given = [inputs[0], inputs[3]] if divides else [inputs[i % 3] for i in range(scalar.arity)]
        try:
            node = Elemwise(scalar).make_node(*given)
        except TypeError:
            assert name in REFUSING
            continue
        converted = node.op.operand_dtypes(node)[-1]
        # C leaves the conversion of most floats to an unsigned integer undefined. Integer inputs cover those records.
        if has_code(scalar, converted) and not (x.dtype.kind == "f" and converted.startswith("uint")):
            outputs[name] = node.out
    compiled, reference = (
        symgraph.function(inputs, outputs, mode=symgraph.Mode(linker, None), on_unused_input="ignore")
        for linker in (None, "py")
    )
    results, expected = compiled(*arrays), reference(*arrays)
    assert compiled.kernels() and all(kernel.place == "native" for kernel in compiled.kernels())
    moved = [array.copy() for array in arrays]
    if x.dtype.kind == "f":
        for array in moved:
            array[-N_ORDINARY:] = np.nextafter(array[-N_ORDINARY:], np.inf)
    nearby = reference(*moved)
    return [name for name in outputs if not agree(results[name], expected[name], nearby[name], table[name].ulps)]


def agree(result, expected, nearby, declared_ulps):
    """To 8 ulp, beyond what one ulp in the ordinary operands does: a random point may be ill-conditioned.

    A record that declares a larger error computes in float64, so only its float64 results may show it.
    """
    if result.dtype.kind != "f":  # which bfloat16's is not
        return np.array_equal(result, expected, equal_nan=True)
    limits = np.finfo(result.dtype)
    with np.errstate(all="ignore"):
        sensitivity = np.nan_to_num(np.abs(nearby - expected), posinf=0)
    rtol = max(8 * limits.eps, declared_ulps * np.finfo("float64").eps)
    return np.allclose(result, expected, rtol, limits.tiny + sensitivity, equal_nan=True)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("c", dtype) for dtype in ("float32", "float64", "int8", "int64", "uint32", "bool")]
    + [pytest.param("cuda", "float32", marks=pytest.mark.cuda)]
    + [pytest.param("cuda", dtype, marks=[pytest.mark.cuda, pytest.mark.slow]) for dtype in ("float64", "int8")],
    indirect=["backend"],
)
def test_the_whole_table_on_each_native_back_end(backend, dtype):
    assert wrong_entries(SCALARS, dtype) == []


@pytest.fixture
def planted(monkeypatch):
    """A new record whose code, unlike its NumPy form and its derivative, is a little too steep."""
    scalar = replace(SCALARS["erfcx"], name="planted", code=f"({SCALARS['erfcx'].code}) * 1.01f")
    monkeypatch.setitem(SCALARS, "planted", scalar)
    return Elemwise(scalar)


@pytest.mark.parametrize("backend", ["c"], indirect=True)
def test_a_new_record_with_wrong_code_is_found(backend, planted):
    assert wrong_entries(SCALARS, "bool") == ["planted"]


@pytest.mark.parametrize("backend", ["c"], indirect=True)
def test_verify_grad_tests_the_code_of_its_mode(backend, planted):
    point = [np.array([0.1, 0.2])]
    T.verify_grad(planted, point, mode="fast_compile")
    for mode in (None, "fast_run"):
        with pytest.raises(symgraph.gradient.GradientError):
            T.verify_grad(planted, point, mode=mode)
    with symgraph.config.change_flags(mode="fast_compile"):
        T.verify_grad(planted, point)
