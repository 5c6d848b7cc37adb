"""Epsilons make the edge of a domain finite, and change nothing else."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T

BLAME = Path(__file__).parents[1] / "casebook" / "blame"


@pytest.fixture(autouse=True)
def on_numpy():
    symgraph.config.cc = ""


def compiled(inputs, outputs, epsilon="auto"):
    with symgraph.config.change_flags(epsilon=epsilon):
        return symgraph.function(inputs, outputs)


def run_case(name):
    with symgraph.config.change_flags(epsilon="auto", floatX="float32"):
        return runpy.run_path(str(BLAME / f"{name}.py"))["run"]()


def test_a_norm_at_zero_leaves_the_gradient_of_the_other_pair():
    w, a, b = np.array([[0.5, -0.25], [0.25, 1.0]]), np.array([3.0, 1]), np.array([0.0, 1])
    first, second = np.tanh(a @ w), np.tanh(b @ w)
    distance = np.linalg.norm(first - second)
    direction = (first - second) / distance / 2
    cost, gradient = run_case("norm_gradient_at_zero")
    np.testing.assert_allclose(cost, distance / 2, rtol=1e-6)
    expected = np.outer(a, direction * (1 - first**2)) - np.outer(b, direction * (1 - second**2))
    np.testing.assert_allclose(gradient, expected, rtol=1e-5)


def test_an_empty_mask_has_a_dice_score_of_zero():
    np.testing.assert_allclose(run_case("dice_empty_mask"), [1 - (3 / 3.5 + 0) / 2], rtol=1e-6)


def test_a_cosine_just_over_one_is_an_angle_of_zero():
    expected = (1 + np.hypot(np.degrees(np.arccos(0.6)), 1)) / 2
    np.testing.assert_allclose(run_case("arccos_just_over_one"), [expected], rtol=1e-5)


def test_a_vanished_clip_gets_a_margin_that_float32_can_hold():
    np.testing.assert_allclose(run_case("clip_epsilon_vanishes"), [-(np.log(0.7) + np.log(2.0**-23)) / 2], rtol=1e-5)


def test_adadelta_turns_finite_but_does_not_move():
    cost, weights = run_case("adadelta_no_epsilon")
    assert np.isfinite(cost)
    np.testing.assert_array_equal(weights, np.float32([0.5, -0.3, 0.2]))


# Each with: points on the edge, points well inside, points far outside.
EDGES = {
    "log": (T.log, [0], [1e-4, 0.3, 1e30], [-3, -1e-3]),
    "log2": (T.log2, [0], [1e-4, 5], [-3]),
    "log1p": (T.log1p, [-1], [-0.999, 0, 5], [-1.01]),
    "log(1 - exp)": (lambda x: T.log(1 - T.exp(x)), [0], [-0.01, -9], [1]),
    "sqrt": (T.sqrt, [0], [1e-4, 7], [-3, -1e-3]),
    "division": (lambda x: 2 / x, [0], [1e-4, -1e-4, -5], []),
    "x / x": (lambda x: x / x, [0], [1e-4, -5], []),
    "inv": (T.inv, [0], [1e-4, -5], []),
    "negative power": (lambda x: x**-2, [0], [1e-4, -5], []),
    "inverse root": (lambda x: x**-0.5, [0], [1e-4, 5], [-3]),
    "fractional power": (lambda x: x**0.3, [0], [1e-4, 5], [-3]),
    "arccos": (T.arccos, [1, -1], [0.999, 0, -0.999], [1.01, -2]),
    "arcsin": (T.arcsin, [1, -1], [0.999, 0], [1.01]),
    "arctanh": (T.arctanh, [1, -1], [0.999, 0, -0.999], [1.01, -2]),
    "arccosh": (T.arccosh, [1], [1.001, 50], [0.9]),
    "arctan2": (lambda x: T.arctan2(x, 2 * x), [0], [1e-4, -5], []),
    "gammaln": (T.gammaln, [0], [1e-2, 3, -0.5], []),
}


@pytest.mark.parametrize("epsilon", ["auto", 1e-8])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", EDGES)
def test_only_the_edge_changes(name, dtype, epsilon):
    symgraph.config.floatX = dtype
    formula, edge, inside, outside = EDGES[name]
    x = T.vector()
    outputs = [formula(x), T.grad(formula(x).sum(), x)]
    plain, protected = compiled([x], outputs, "off"), compiled([x], outputs, epsilon)

    rounding = 4 * np.finfo(dtype).eps * np.array([-1, 0, 1])
    assert np.isfinite(protected(np.add.outer(edge, rounding).ravel().astype(dtype))).all()
    np.testing.assert_array_equal(protected(np.array(inside, dtype)), plain(np.array(inside, dtype)))
    assert np.isnan(protected(np.array([*outside, np.nan], dtype))[0]).all()


def test_auto_keeps_every_finite_result_and_a_number_is_a_floor():
    x = T.dvector()
    values = [0, 1e-30, 1e-3]
    np.testing.assert_array_equal(compiled([x], T.log(x))(values), np.log([2.0**-52, 1e-30, 1e-3]))
    np.testing.assert_array_equal(compiled([x], T.log(x), 1e-6)(values), np.log([1e-6, 1e-6, 1e-3]))
    np.testing.assert_array_equal(compiled([x], 1 / x, 0.5)([-0.1, 0.1]), [-2, 2])


def test_a_number_too_small_for_the_dtype_falls_back_on_auto():
    x = T.fvector()
    np.testing.assert_array_equal(compiled([x], 5 / x, 1e-50)([0]), [5 * 2**23])


def test_a_variable_power_is_guarded_only_where_it_needs_it():
    x, y = T.dvector(), T.dvector()
    results = compiled([x, y], x**y)([0, 0, 0, -1e-12, -1e-12, -2], [2, 0, -1, 0.5, 1, 0.5])
    np.testing.assert_array_equal(results, [0, 1, 2.0**52, 0, -1e-12, np.nan])


def test_insertions_are_listed_with_their_lines_and_go_only_where_needed():
    x = T.dvector()
    safe = T.sqrt((x**2).sum() + 1e-8) + T.log(1 + x**2).sum() + T.switch(x > 0, T.log(x), 0).sum()
    unsafe = T.log(2 * x).sum()
    f = symgraph.function([x], safe + unsafe, mode=symgraph.Mode().including("epsilon"))
    (insertion,) = f.epsilons()
    assert (insertion.filename, insertion.lineno) == (__file__, unsafe.owner.origin.location.lineno)
    assert "2.22e-16" in insertion.message
    assert np.isfinite(f([0.0]))
    assert symgraph.function([x], unsafe).epsilons() == []


def test_epsilons_reach_into_a_scan_and_a_lazy_branch():
    x = T.dvector()
    totals, _ = symgraph.scan(lambda item, total: total + T.log(item), x, np.float64(0))
    chosen = symgraph.ifelse(x[0] < 5, 1 / x[0], x[0])
    assert np.isfinite(compiled([x], [totals[-1], T.grad(totals[-1], x)[0], chosen])([0, 1])).all()
