"""The scalar functions and the normalizers that the rules rewrite to, on every back end."""

import numpy as np
import pytest
import scipy.special
from stability.test_rules import whole_range

import symgraph
import symgraph.tensor as T
from symgraph.ops import normalizers
from symgraph.ops.scalar import residues, stable

UNARY = "barrier stop_gradient saturating logistic non_negative log1mexp log_cosh sech_squared".split()
UNARY += ["erfc_hazard", "log_erfc"]


def test_scalar_functions_match_the_reference(backend):
    inputs, outputs, arguments = [], [], []
    for dtype in ("float32", "float64"):
        x, y = T.vector(dtype=dtype), T.vector(dtype=dtype)
        points = np.append(whole_range(dtype), np.array([np.inf, -np.inf, np.nan], dtype))
        inputs += [x, y]
        arguments += [np.repeat(points, len(points)), np.tile(points, len(points))]
        outputs += [*(getattr(stable, name)(x) for name in UNARY), stable.logaddexp(x, y), stable.times_exp(x, y)]
        outputs += [residues.corrected(x, y), residues.sum_residue(x, y), residues.product_residue(x, y)]
        outputs += [residues.log_residue(x, y), stable.weighted_share(x, y), stable.product_times_exp(y, x, y)]
    outputs.append(stable.root_scale(inputs[-1]))
    reference = symgraph.function(inputs, outputs, mode="fast_compile")(*arguments)
    results = symgraph.function(inputs, outputs)(*arguments)
    for output, result, expected in zip(outputs, results, reference, strict=True):
        limits = np.finfo(output.dtype)
        # A sum of logs can cancel, and erfcx of a negative number magnifies the rounding of its square.
        atol = 2 * limits.eps if output.owner.op in (stable.logaddexp, residues.log_residue) else limits.tiny
        rtol = limits.eps * (1000 if output.owner.op == stable.erfc_hazard else 16)
        np.testing.assert_allclose(result, expected, rtol, atol, err_msg=f"{output} {output.dtype}")


def test_normalizers(backend):
    x = T.dtensor3("x")
    outputs = [
        normalizers.softmax(x, 1),
        normalizers.log_softmax(x, (0, 2)),
        normalizers.logsumexp(x, 2, keepdims=True),
    ]
    function = symgraph.function([x], outputs)
    data = np.random.default_rng(0).normal(size=(2, 3, 4)) * 500
    data[0, 0] = -np.inf
    expected = [
        scipy.special.softmax(data, 1),
        data - scipy.special.logsumexp(data, (0, 2), keepdims=True),
        scipy.special.logsumexp(data, 2, keepdims=True),
    ]
    for result, wanted in zip(function(data), expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-12, atol=1e-12)
    shares, logs, totals = function(np.zeros((2, 3, 0)))
    assert shares.shape == logs.shape == (2, 3, 0)
    np.testing.assert_array_equal(totals, np.full((2, 3, 1), -np.inf))


@pytest.mark.parametrize("spelling", [lambda x: T.exp(x).sum(axis=1), lambda x: T.exp(x[:, 0]) + T.exp(x[:, 1])])
def test_an_unreachable_state_gets_no_gradient(spelling):
    x = T.dmatrix("x")
    cost = T.log(T.exp(T.log(spelling(x)) * 2).sum())
    gradient = symgraph.function([x], T.grad(cost, x), mode="fast_compile")([[-np.inf, -np.inf], [0, 0]])
    np.testing.assert_allclose(gradient, [[0, 0], [1, 1]])
