"""A rewritten value or gradient is no further from the truth than the written one, beyond a few roundings."""

import tracemalloc

import numpy as np
import pytest
from stability.comparison import losses, sweep
from stability.formulas import assert_right, computed_results, true_results

import symgraph
import symgraph.tensor as T

EYE, SWAP = [[1, 0], [0, 1]], [[0, 2], [3, 0]]


def sums(far):
    """Sums in which terms that are `far` from 1 on both sides meet, or are kept apart by zeros."""
    spread, rows = [-far, far], [[-far, far], [far, 0.3], [0.1, -far]]
    return [
        ("log(cumsum(exp(x)))", {"x": [-far, 1 - far, 0.3, far, -far, far - 1]}),
        ("log(cumsum(w * exp(x)))", {"x": [-far, -far, far, far], "w": [2, -1, 0, 3]}),
        ("log1p(cumsum(exp(x)[::-1])[::-1])", {"x": [far, 0.7, -far]}),
        ("exp(x) / cumsum(exp(x))", {"x": [-far, 1 - far, far, far - 1]}),
        ("cumsum(w * exp(x)) / cumsum(exp(x))", {"x": [-far, 1 - far, far, far - 1], "w": [1, -2, 3, 0.5]}),
        ("log(dot(exp(x), m))", {"x": rows, "m": EYE}),
        ("log(dot(exp(x), m))", {"x": spread, "m": SWAP}),
        ("log(dot(m, exp(x)))", {"x": np.transpose(rows), "m": SWAP}),
        ("log(dot(exp(x), m))", {"x": [[-far, 1 - far, far]], "m": [[-1, 1], [2, 0], [0, 1e-20]]}),
        ("log(dot(exp(x), exp(m)))", {"x": rows, "m": [[far, -far], [-far, -far]]}),
        ("log(dot(exp(x), w * exp(m)))", {"x": rows, "m": [[far, 0], [0, -far]], "w": EYE}),
        ("dot(exp(x), m) / dot(exp(x), w)", {"x": rows, "m": [[-3, 0], [0, 2]], "w": EYE}),
    ]


SUMS = [(*case, dtype) for dtype, far in (("float32", 75.3), ("float64", 400.3)) for case in sums(far)]
OTHERS = [
    ("w * exp(x) * (x < 1) * x / exp(y)", {"w": [2], "x": [60], "y": [-60]}, "float32"),
    ("dot(exp(x), w) / sum(exp(x))", {"w": [1e30, 0], "x": [-60, 60]}, "float32"),
    ("arctanh(sigmoid(x) ** 1.5)", {"x": [14.53125, 9, -1]}, "float32"),
    ("arccos(sigmoid(x) ** 1.5)", {"x": [14.53125, 9, -1]}, "float32"),
    ("2 * sigmoid(x) - 1", {"x": [-18.7, 1e-3]}, "float32"),
    ("1 - erf(x) ** 2", {"x": [2.5e-10, 3]}, "float32"),
    ("1 - sigmoid(x) * sigmoid(y)", {"x": [1.6, 9], "y": [-59.4, 53.9]}, "float32"),
    ("1 - (w * sigmoid(x) + (1 - w) * sigmoid(y))", {"w": [0.3], "x": [-15], "y": [-12.5]}, "float32"),
    ("sum(w * y) - 1e-9 * sum(w) * sum(y)", {"w": [0, 5.35e22], "y": [1.98, -18.9]}, "float32"),
    ("log1p(sum(exp(x)))", {"x": [-63.2, -63.9]}, "float32"),
    ("log(1 + sum(w * exp(x)))", {"w": [0, 1], "x": [0.3, -200]}, "float32"),
    ("log(exp(y) + sum(w * exp(x), keepdims=True))", {"w": [0, 1], "x": [0.3, -200], "y": 1}, "float32"),
    ("log(w + exp(x) + exp(y))", {"w": [0, 1], "x": [-200, -200], "y": [1, 2]}, "float32"),
    ("log(1 + dot(exp(x), m))", {"x": [0.3, -200], "m": EYE}, "float32"),
    ("softplus(x) / (softplus(x) + softplus(y))", {"x": [-400.3], "y": [-93.7]}, "float64"),
    ("exp(x) / exp(y)", {"x": [-537.08, 0.3], "y": [-90.11, 601.7]}, "float64"),
    ("cosh(x) / sigmoid(y)", {"x": [-19.2, 60.3], "y": [-15.6, -9.1]}, "float32"),
    ("sqrt(sigmoid(x) ** 1.5)", {"x": [-90.9, -17.3]}, "float64"),
    ("1 - exp(x) ** 1.5", {"x": [316.1, -301.7]}, "float64"),
    ("concatenate([w, expm1(x)]) ** 1.5", {"w": [2.0**63], "x": [1]}, "float64"),
    ("w ** y / exp(x)", {"w": [3.3, 0.9], "y": [100.1, 700], "x": [1, 2]}, "float64"),
    ("cumprod(w * exp(x)) / exp(y)", {"w": [-4.9e111, 9.4e-35], "x": [9.6, -2.4], "y": [18.4, -7.6]}, "float64"),
    ("log(0.5 + exp(x))", {"x": [-511.7, 58]}, "float64"),
    ("log(exp(x) + exp(y))", {"x": [-63.7, 0.3], "y": [0.7, -63.9]}, "float32"),
    ("exp(x) / (exp(x) + exp(y))", {"x": [-63.7, 0.3], "y": [0.7, -63.9]}, "float32"),
    ("log(w * exp(x))", {"w": [1e-30, 3e25], "x": [69.1, -58.6]}, "float32"),
    ("(w * exp(x) + w * exp(y)) / sigmoid(x)", {"w": [0, 2], "x": [-18, 1], "y": [3, 1]}, "float32"),
    ("exp(y) / (w * exp(x))", {"w": [7e-22, 1.2e23], "x": [-2.9, -19.4], "y": [-30.3, 80.6]}, "float32"),
    ("log(0.5 + (exp(y) + exp(y)))", {"y": [-112.88416681877084, -500.3]}, "float64"),
    ("dot(stack([exp(y), log1p(x)]), exp(m))[0] / exp(y)", {"x": [15, -12], "y": [4, 17], "m": SWAP}, "float32"),
]


@pytest.mark.parametrize(("formula", "inputs", "dtype"), SUMS + OTHERS)
def test_a_right_result_keeps_its_digits(formula, inputs, dtype):
    assert not losses(formula, [inputs], dtype, must_judge=True)


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_random_compositions(first):
    assert not [result for result in map(sweep, range(first, first + 20)) if result[2]]


@pytest.mark.parametrize(("formula", "inputs"), sums(900)[:7])
def test_sums_are_right_beyond_the_range(formula, inputs):
    assert_right(formula, inputs, order=0)


def test_spread_sums_on_each_back_end(backend):
    inputs, outputs, arguments, expected = [], [], [], []
    for dtype in ("float32", "float64"):
        x, m = T.matrix(dtype=dtype), T.matrix(dtype=dtype)
        inputs += [x, m]
        arguments += [np.array([[-900, 900], [5, -300]], dtype), np.eye(2, dtype=dtype)]
        for value, truth, slope in [
            (T.log(T.cumsum(T.exp(x), axis=1)), [[-900, 900], [5, 5]], [[1, 1], [2, 0]]),
            (T.log(T.dot(T.exp(x), m)), [[-900, 900], [5, -300]], [[1, 1], [1, 1]]),
            (T.log(T.dot(T.exp(x), T.exp(m))), [[900, 901], [6, 5]], [[0, 2], [2, 0]]),
        ]:
            outputs += [value, T.grad(value.sum(), x)]
            expected += [truth, slope]
    for result, truth in zip(symgraph.function(inputs, outputs)(*arguments), expected, strict=True):
        np.testing.assert_allclose(result, truth, rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize("left", [T.exp, lambda x: T.exp(x)[0], lambda x: T.maximum(T.exp(x), x * T.exp(x))])
def test_a_product_does_not_copy_its_ordinary_operand(left):
    x, m = T.fmatrix("x"), T.fmatrix("m")
    cost = T.log(T.dot(left(x), m)).sum()
    function = symgraph.function([x, m], [cost, T.grad(cost, x)], mode=symgraph.Mode("py", optimizer="fast_run"))
    arguments = np.ones((4, 1000), "float32"), np.ones((1000, 1000), "float32")
    tracemalloc.start()
    try:
        function(*arguments)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < arguments[1].nbytes / 2


def test_a_wide_gradient_of_a_narrow_input_is_not_rounded():
    d, x = T.dvector("d"), T.fvector("x")
    slope = symgraph.function([d, x], T.grad(T.log(T.exp(d) + x).sum(), x), mode="fast_compile")([4], [-0.25])
    np.testing.assert_allclose(slope, 1 / (np.exp(4) - 0.25), rtol=1e-15)


# The smallest of these results are subnormal, and are held to a few of their own units.
FAR_APART = [
    ("log(exp(x) / cumsum(exp(x), 1))", {"x": [[-3.3, 0], [0.7, 0], [-0.146, 0], [7.01, 0]]}, "float32", 0),
    ("sqrt(sum(w * exp(x)))", {"w": [6e-5, 1], "x": [0.5, 400]}, "float32", 1),
    ("sqrt(cumsum(exp(x)))", {"x": [-200, 0.5, 400]}, "float32", 1),
    ("sqrt(exp(x) + exp(y))", {"x": [0.5, 120], "y": [400, 119]}, "float32", 1),
    ("sum(exp(x)) ** 1.5", {"x": [-40.3, 70.3]}, "float32", 1),
    ("-1e3 * log(dot(exp(x), w))", {"x": [[374.7, -350.4]], "w": [0.2, 21]}, "float64", 1),
    ("log(dot(exp(x), exp(m)))", {"x": [[200, -455.8]], "m": [[0, 1], [0.5, 32]]}, "float64", 1),
    ("log(1 - sigmoid(x) ** 1.5)", {"x": [-347.06, -44.96]}, "float64", 1),
    ("sqrt(sum(x ** 2))", {"x": [-7e-145, 3e-308]}, "float64", 1),
    ("sqrt(sum(x ** 2))", {"x": [7e152, 3e-150]}, "float64", 1),
    ("i1(x) / i1(y)", {"x": [1e-260, 3e-300], "y": [7e-280, 1e-290]}, "float64", 0),
]


@pytest.mark.parametrize(("formula", "inputs", "dtype", "order"), FAR_APART)
def test_a_small_result_keeps_its_digits_beside_a_large_one(formula, inputs, dtype, order):
    inputs, limits = {name: np.asarray(x, dtype) for name, x in inputs.items()}, np.finfo(dtype)
    truths = true_results(formula, inputs, order)
    written = computed_results(formula, inputs, dtype, order, symgraph.Mode(optimizer="None"))
    judged = 0
    for truth, before, after in zip(truths, written, computed_results(formula, inputs, dtype, order), strict=True):
        with np.errstate(all="ignore"):
            allowed = 8 * (float(limits.eps) * np.abs(truth) + float(limits.smallest_subnormal))
            was_right = (np.abs(before - truth) <= allowed) & np.isfinite(truth)
            assert (np.abs(after - truth) <= allowed)[was_right].all()
        # A result that is out of range must not come out as some number.
        assert not np.isfinite(after[np.abs(truth) > limits.max]).any()
        judged += was_right.sum()
    assert judged


def test_a_root_that_is_in_range_is_mended_beside_one_that_is_not():
    x = T.fmatrix("x")
    root = T.sqrt(T.exp(x).sum(1))
    slope = T.grad(root.sum(), x)
    slopes, logs = symgraph.function([x], [slope, T.log(root)], mode="fast_compile")([[120, 0], [400, 0]])
    np.testing.assert_allclose(slopes[0, 0], np.exp(60) / 2, rtol=1e-6)
    np.testing.assert_allclose(logs, [60, 200], rtol=1e-6)


@pytest.mark.parametrize("exponent", [lambda mean: mean, lambda mean: 3 * mean])
def test_slopes_for_a_base_and_its_exponent_cancel_before_they_are_spread(exponent):
    # m ** m is flat at 1 / e, and the mean is flat in a term that is 1 below it.
    data = np.float32([-0.607, -0.065, -0.437, 0.678, 0.413, 0.761] + np.linspace(-1e-3, 1e-3, 50)[:, None])

    def errors(mode):
        slopes = []
        for dtype in ("float32", "float64"):
            x = T.matrix("x", dtype=dtype)
            mean = (T.exp(x) * x).sum(1) / T.exp(x).sum(1)
            slopes.append(symgraph.function([x], T.grad((mean ** exponent(mean)).sum(), x), mode=mode)(data))
        return np.abs(slopes[0] - slopes[1])[:, 0].max()

    assert errors("fast_compile") < 3 * errors(symgraph.Mode("py", "None"))


def test_a_power_whose_exponent_reads_its_base_is_still_mended():
    assert_right("sum(exp(x)) ** (0.25 + sum(exp(x)))", {"x": [-200, -201]}, atol=0, order=1)


def test_a_value_outside_the_domain_leaves_a_slope_of_zero():
    x = T.fvector("x")
    assert symgraph.function([x], T.grad(T.arctanh(T.exp(x) ** 1.5).sum(), x), mode="fast_compile")([74]) == 0


def test_a_power_of_a_softmax_is_made_of_the_same_shares():
    x = T.fmatrix("x")
    root, data = T.sqrt(T.nnet.softmax(x)), np.float32([np.linspace(-70, 0, 40)])
    slopes = symgraph.function([x], T.grad((root * root).sum(), x), mode="fast_compile")(data)
    assert (np.abs(slopes) < 6 * np.finfo("float32").eps * np.exp(data)).all()


def test_the_first_bessel_function_of_a_tiny_number_is_half_of_it(backend):
    x, data = T.dvector("x"), np.array([5e-324, 2.0**-1022, -1e-300, 3e-260])
    scaled, ratio = symgraph.function([x], [T.i1e(x), T.i1(x) / T.i1(x)])(data)
    np.testing.assert_allclose(scaled, data / 2, rtol=4e-16, atol=5e-324)
    np.testing.assert_array_equal(ratio, 1)


def test_a_ratio_of_bessel_functions_at_zero_passes_the_strict_guard():
    x = T.dvector("x")
    f = symgraph.function([x], T.i1(x) / T.i0(x), mode=symgraph.NanGuardMode(linker="py", strict=True))
    np.testing.assert_allclose(f([0, 1e6]), [0, 1 - 0.5e-6], rtol=1e-12)


def test_a_wide_norm_has_its_exponent_as_typed():
    norm, _ = computed_results("sum(x ** 3) ** (1 / 3)", {"x": [3e37, 1]}, "float32", 1)
    np.testing.assert_allclose(norm, 3e37, rtol=2e-7)


def test_an_infinite_power_stays():
    w, x = T.fvector("w"), T.fvector("x")
    assert symgraph.function([w, x], (w * T.exp(x)) ** -4, mode="fast_compile")([0], [80]) == np.inf


@pytest.mark.parametrize("term", ["(w * exp(y))", "(dot(exp(y), m) / sum(exp(y)))"])
@pytest.mark.parametrize("outer", ["", "log", "1 - "])
def test_a_share_near_one_keeps_its_distance_from_it(outer, term):
    inputs = {"x": [1e-9, -6.4e-8], "y": [0.3, -1.2], "w": [-3e-3, 41], "m": [[2e-3, -3.6e-3], [0.5, 1e-4]]}
    del inputs["m" if "w" in term else "w"]
    formula = f"{outer}({term} / ({term} + x))"
    assert_right(formula, inputs, atol=0, order=0)
    assert not losses(formula, [inputs], "float32", must_judge=True)


def test_the_layout_of_the_source_does_not_matter():
    p, q = T.fscalar("p"), T.fscalar("q")
    a, b = (T.arctan(v) for v in (p, q))
    result, _ = symgraph.function([p, q], [T.log(1 + b), (1 + a) - 1], mode="fast_compile")(0.25, np.float32(1e-10))
    np.testing.assert_allclose(result, 1e-10, rtol=1e-6)
