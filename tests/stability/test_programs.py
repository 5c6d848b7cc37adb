"""Masks, dropped data, norms at 0, determinants, Bessel functions and log-gammas, as models spell them."""

import mpmath as mp
import numpy as np
import pytest
from stability.comparison import losses
from stability.formulas import assert_right, computed_results
from stability.test_spellings import case

import symgraph
import symgraph.tensor as T
from symgraph.graph import Graph
from symgraph.ops.scalar.gamma_rises import log_gamma_rise, psi_rise
from symgraph.rewrites.pipeline import Settings, prepare

NAN = np.nan
TIMES, POINTS = [0, 1, 300], [[0, 0], [1, 0.5], [0, 0]]
LAGS = "(t[:, None] - t[None, :])"
MASKED = [
    case("x * (x > 0) + 1.5 * (exp(x) - 1) * (x <= 0)", x=[-2, 0.5, 200]),
    case(f"0.5 ** {LAGS} * tri(3)", t=TIMES),
    case(f"g ** {LAGS} * ({LAGS} >= 0)", g=0.25, t=[0.5, 1, 300], order=0),
    case(f"sum(({LAGS} > 0.1) * a * b * exp(-b * {LAGS}), axis=1)", a=0, b=2, t=TIMES),
    case(f"tril(s) * exp(-{LAGS})", s=np.arange(9).reshape(3, 3) - 2, t=TIMES),
    case("(lambda c: s * exp(c[:, None] - c[None, :]) * tri(3))(cumsum(a))", s=np.eye(3) + 1, a=[-1, -200, -0.5]),
    case("(lambda c: c[:, None] / c[None, :] * tri(3))(cumprod(sigmoid(a)))", a=[1, -200, 0.5], order=1),
    case("exp(dot(z, z.T) / 0.125) * (1 - eye(2))", z=[[5, 0], [0.125, 5]]),
    case("(exp(a) - exp(b)) * (a < 3) * (b < 3)", a=[200, 1, 1], b=[199, 2, 300]),
    case("cosh(x)[::-1] * switch(y > 0, 2.0, 0.0)", x=[1, 200], y=[-1, 1]),
    case("sum((x - y) ** 2 * (y < 1e30))", x=[1, 2], y=[0.5, 9.97e36], order=1),
    case("(lambda e: 0.5 * e * e * (abs(e) < 1) + (abs(e) - 0.5) * (abs(e) >= 1))(x - y)", x=[1, 2], y=[0.5, 1e25]),
    case("sqrt(sum(x ** 2 * (x > 0)))", x=[3e20, 4e20, -1], atol=0, order=1),
    case("map(lambda row: exp(row) * (row < 3), x)", x=[[1, 200], [300, 2]]),
    case("sum(exp(x) * (x < 50)) / sum(x < 50)", x=[1, 2, 500]),
]
DISTANCES = "sqrt(sum((x[:, None] - x[None]) ** 2 / s, axis=2))"
AT_ZERO = [
    case(f"(lambda r: {kernel})({DISTANCES})", x=POINTS, s=[2, 7], v=1.3, order=1, dtype=dtype)
    for kernel, dtype in [
        ("v * (1 + 3 ** 0.5 * r) * exp(-(3 ** 0.5) * r)", "float32"),
        ("(1 + r / v) / exp(r / v) + 0.3 * (1 + 1.7 * r + r * r) * exp(-1.7 * r)", "float32"),
        ("v * maximum(1 - r, 0) ** 6 * (35 * r ** 2 + 18 * r + 3) / 3", "float64"),
        ("exp(-2 * sin(3 * r / v) ** 2)", "float32"),
        ("v * r * (1 - eye(3)) * (r > 0)", "float64"),
    ]
] + [
    case("map(lambda v: cos(sqrt(sum(v * v))), x)", x=POINTS, order=1),
    case("v * sqrt(dot(v, v))", v=[0, 0], order=1),
    case("cos(0.5 * sum(w * w) ** 0.5)", w=[0, 0, 0], order=1),
    case("log(cosh(sqrt(x ** 2 + y ** 2)))", x=[0, 3], y=[0, 4], order=1),
    case(
        "(lambda r: r - tanh(r))(sqrt(maximum(sum(x * x) - 2 * dot(x, y) + sum(y * y), 0)))",
        x=[1, 2],
        y=[1, 2],
        order=1,
    ),
]
BASE = np.array([[2, 0.5, 0], [0.25, 1, -0.5], [0, 1, 3]])
TINY, HUGE = 2.0**-60 * BASE, 2.0**60 * BASE
DETERMINANTS = [
    case("log(det(a))", a=TINY, atol=0),
    case("0.5 * log(17 ** 3 * det(a))", a=HUGE, atol=0, order=1),
    case("log(abs(det(a[::-1])))", a=HUGE, atol=0, order=1),
    case("log(det(a) ** 2) / 2", a=TINY, atol=0, order=1),
    case("log(det(a) / det(b))", a=HUGE, b=HUGE.T + 2.0**59, atol=0, order=1),
    case("log(exp(-q / 2) / sqrt(6.25 ** 3 * det(a)))", a=TINY, q=900, atol=0, order=1),
    case("det(a) / det(b)", a=[[1, 2], [2, 4]], b=BASE, order=1),
    case("log(det(a))", a=2.0**-400 * (BASE + 1), dtype="float64", atol=0, order=1),
]
BESSELS = [
    case("k - log(6.25 * i0(k))", k=[0, 0.5, 150, 1e4], atol=1e-3),
    case("i1(k) / i0(k)", k=[0, 0.5, -150, 1e4]),
    case("log(i0(k))", k=[2, 800], dtype="float64"),
    case("log(exp(k * cos(t)) / i0(k))", k=[300], t=[0.25]),
    case("255 * log(k) - log(iv(255, k))", k=[5, 40, 900], atol=1e-5),
    case("log(ive(383.5, k)) + k", k=[1, 100, 5e3]),
    case("iv(64, k) / iv(63, k)", k=[0.5, 30, 500]),
    case("log(kve(40.5, x)) - x", x=[0.01, 3, 500], order=1),
    case("log(iv(-0.5, k))", k=[1e-20, 3, 500], order=1),
]
NB = "gammaln(y + r) - gammaln(y + 1) - gammaln(r)"
COUNTS = [0, 39, 60]
LOG_GAMMAS = [
    case(f"{NB} + r * (log(r) - log(r + m)) + y * (log(m) - log(r + m))", r=1e7, y=COUNTS, m=54, order=1),
    case(f"r * log(r) + y * log(m) - (r + y) * log(r + m) + {NB}", r=1e8, y=COUNTS, m=54, order=1),
    case(f"(lambda r: {NB} + r * log(r / (r + m)) + y * log(m / (r + m)))(exp(t))", t=17, y=COUNTS, m=54, order=1),
    case(f"(lambda r: {NB} - (y + r) * log(1 + a * m) + y * log(a * m))(1 / a)", a=1e-30, y=COUNTS, m=54, order=0),
    case(f"{NB} + r * log(r / (r + m))", r=[1e3, 1e18], y=[[3, 39], [1e9, 7]], m=54, dtype="float64", order=1),
    case("gammaln((n + 1) / 2) - 0.5 * log(n * 3.125) - gammaln(n / 2)", n=[3, 1e7, 1e30]),
    case("gammaln(a) + gammaln(b) - gammaln(a + b)", a=[1e17, 2.5, 3], b=[0.5, 1e17, 4], dtype="float64", order=1),
    case("gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)", n=[1e7, 1e7, 1e9], k=[3, 9999990, 2], order=1),
    case(
        "gammaln(sum(a)) - gammaln(sum(a) + sum(y)) + sum(gammaln(a + y) - gammaln(a))", a=[1e7, 3e7], y=[2, 5], order=1
    ),
    case("gammaln(sum(a)) - sum(gammaln(a)) + sum((a - 1) * log(p))", a=[1e6, 3e6], p=[0.25, 0.75], order=1),
    case("k * log(m) - m - gammaln(k + 1)", k=[3, 1e7], m=[2, 1.0001e7], order=1),
]
CONFIDENT, LOG_ODDS = [[25, 0, 1], [0, 24, -1]], "(lambda l: l - log1p(-exp(l)))"
NEAR_ZERO = [
    case(f"{LOG_ODDS}(sum(logsoftmax(x)[arange(2), [0, 1]] * w) / 3)", x=CONFIDENT, w=[1, 2], order=1),
    case(f"{LOG_ODDS}(mean(x[arange(2), [0, 1]] - logsumexp(x, 1)))", x=CONFIDENT, order=1),
    case(f"{LOG_ODDS}(mean(log(softmax(x)[arange(2), [0, 1]])))", x=[[250, 0, 1], [0, 240, -1]], order=1),
    case(
        "(lambda z: log(1 - exp(z - log(sum(exp(z), 1, keepdims=True)))))(x - max(x, 1, keepdims=True))",
        x=CONFIDENT,
        order=1,
    ),
    case("log(1 - exp(x - (max(x) + log(sum(exp(x - max(x)))))))", x=[30, 0, 1], order=1),
    case("(lambda p: log(p / (1 - p)))(exp(sum(eye(2, 3) * logsoftmax(x))))", x=CONFIDENT, order=1),
    case("log(-log(softmax(x)))", x=[30, 0, 1]),
    case("1 - 0.5 ** (t / h)", t=[1e-10, 3, -20], h=7, atol=0),
    case("(0.999 ** t - 1) / t", t=[1e-3, 1e4], atol=0, order=0),
    case("log(1 - 0.1 ** x)", x=[1e-12, 2], order=1),
    case("log(a / (a + b))", a=[1e9, 1, 1e-9], b=3, atol=0, order=1),
]
FAR = [[800, 801, -5], [-300, -302, -900]]
AVERAGES = [
    case("dot(exp(x), v) / sum(exp(x), 1, keepdims=True)", x=FAR, v=[[1, 0], [-2, 3], [0, 1e8]], order=1),
    case("dot(exp(x), v) / sum(exp(x), 1)", x=[[800, 801], [797, 802]], v=[[1, 0], [-2, 3]]),  # across the rows
    case("log(sum(exp(x) * eye(2, 3, 1), 1) / sum(exp(x), 1))", x=FAR),
    case("log((lambda e: e / sum(e, 1).reshape((-1, 1)))(w * exp(x)))", x=FAR, w=[1e-30, 1, 2], order=1),
]
CASES = AVERAGES + MASKED + AT_ZERO + DETERMINANTS + BESSELS + LOG_GAMMAS + NEAR_ZERO


@pytest.mark.parametrize(("formula", "inputs", "dtype", "atol", "order"), CASES)
def test_spelling(formula, inputs, dtype, atol, order):
    assert_right(formula, inputs, dtype, atol, order, digits=220 if "softmax" in formula or "det" in formula else 130)


def test_rises_on_each_back_end(backend):
    x, step = T.dvectors("x", "step")
    starts, steps = [32.5, 33, 40, 1e3, 1e9, 1e300], [-16, 16, 1e-3, 0.5, -3, 7]
    results = symgraph.function([x, step], [log_gamma_rise(x, step), psi_rise(x, step)])(starts, steps)
    with mp.workdps(340):
        for result, f in zip(results, (mp.loggamma, mp.digamma), strict=True):
            expected = [float(f(mp.mpf(a) + b) - f(a)) for a, b in zip(starts, steps, strict=True)]
            np.testing.assert_allclose(result, expected, rtol=4e-15)


@pytest.mark.parametrize(
    ("formula", "inputs", "position"),
    [
        ("exp(x) * (y > 0)", {"x": [NAN], "y": [-1]}, 0),
        ("w * exp(x) * (x < 0)", {"w": [NAN], "x": [200]}, 0),
        ("log(x) * (x > 0)", {"x": [0]}, 0),
        ("exp(x) / y * (y > 0)", {"x": [1], "y": [0]}, 0),
        ("(1 / x) ** 12 * (x > 0)", {"x": [0]}, 0),
        ("x ** -12 * (x > 0)", {"x": [0]}, 0),
        ("exp(x) * (x < 0)", {"x": [np.inf]}, 0),
        ("log(det(a))", {"a": TINY[::-1]}, 0),
        ("log(i1(x))", {"x": [-200]}, 0),
        ("exp(-sqrt(sum(x * x)))", {"x": [0, 0]}, 1),
        ("(lambda r: (1 + 1.001 * r) * exp(-r))(sqrt(sum(x * x)))", {"x": [0, 0]}, 1),
        ("cos(sqrt(x))", {"x": [0]}, 1),  # which is -1 / 2, and so must not be taken for 0
        ("cos(sqrt(sum(x * x)))", {"x": [0, 0]}, 2),  # the same for a second derivative
    ],
)
def test_no_number_is_made_up(formula, inputs, position):
    assert np.isnan(computed_results(formula, inputs, "float32", position)[position]).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "formula",
    ["log(i0(x))", "i1(x) / i0(y)", "gammaln(x + y) - gammaln(x) - log(y)", "1 - x / (x + y)", "1 - 0.75 ** x"],
)
def test_never_worse(formula, dtype):
    rng = np.random.default_rng(0)
    names = [name for name in "xy" if name in formula]
    points = [{name: rng.uniform(0.01, 1, 1) * top for name in names} for top in (0.1, 3, 60)]
    assert not losses(formula, points, dtype, must_judge=True)


FEATURES = np.array([[1, 2], [NAN, 0.5], [-1, 0.25], [np.inf, NAN]])
KEPT = np.array([True, False, True, False])


@pytest.mark.parametrize(
    "total",
    [
        lambda loss, x, valid: loss[valid].sum(),
        lambda loss, x, valid: loss[valid.nonzero()].sum(),
        lambda loss, x, valid: loss[[0, 2]].sum(),
        lambda loss, x, valid: loss[::2].sum(),
        lambda loss, x, valid: loss.sum(1)[~T.isnan(x).any(1)].sum(),
        lambda loss, x, valid: T.switch(valid[:, None], loss, 0).sum(),
        lambda loss, x, valid: T.switch(T.eq(valid.astype("float64"), 0), 0, loss.sum(1)).sum(),
        lambda loss, x, valid: T.switch(T.isnan(loss), 0, loss).sum(),
        lambda loss, x, valid: loss.flatten()[T.repeat(valid, 2)].sum(),
        lambda loss, x, valid: T.set_subtensor(loss[~valid], 0).sum(),
        lambda loss, x, valid: loss.T[:, valid].sum(),
    ],
)
@pytest.mark.parametrize(
    "model",
    [
        lambda x, w: T.dot(x, w) ** 2,
        lambda x, w: T.dot(w, x.T).T,
        lambda x, w: -T.log(T.nnet.softmax(T.dot(T.tanh(T.dot(x[:, None], w) + w[0])[:, 0], w))),
    ],
)
def test_dropped_rows_leave_no_trace_in_a_gradient(model, total):
    x, valid, w = T.dmatrix("x"), T.vector("valid", dtype="bool"), symgraph.shared(np.array([[0.5, -1], [0.25, 2]]))
    options = {"mode": "fast_compile", "on_unused_input": "ignore"}
    gradient = symgraph.function([x, valid], T.grad(total(model(x, w), x, valid), w), **options)(FEATURES, KEPT)
    on_kept_rows = symgraph.function([x], T.grad(model(x, w).sum(), w), **options)(FEATURES[KEPT])
    np.testing.assert_allclose(gradient, on_kept_rows, rtol=1e-12, equal_nan=False)


@pytest.mark.parametrize("by_index", [False, True])
def test_padding_leaves_no_trace_in_a_recurrent_gradient(by_index, backend):
    x, valid, w = T.dtensor3("x"), T.matrix("valid", dtype="bool"), symgraph.shared(np.array([[0.5, -1], [0.25, 2]]))
    states, _ = symgraph.scan(lambda row, h: T.tanh(row + T.dot(h, w)), T.dot(x, w), T.zeros_like(x[0]))
    loss = (T.dot(states, w) ** 2).sum(2)
    cost = loss[valid].sum() if by_index else T.switch(valid, loss, 0).sum()
    gradient = symgraph.function([x, valid], T.grad(cost, w))
    kept, data = np.arange(4)[:, None] < [4, 2, 1], np.random.default_rng(0).normal(size=(4, 3, 2))
    with_zeros, with_nans = (gradient(np.where(kept[..., None], data, filler), kept) for filler in (0, NAN))
    np.testing.assert_allclose(with_nans, with_zeros, rtol=1e-12, equal_nan=False)


def test_elements_that_an_index_leaves_out_get_no_gradient():
    p = T.dmatrix("p")
    costs = [T.log(p)[T.arange(2), [1, 0]].sum(), T.sqrt(p)[p > 0].sum(), T.log(p)[:, 0][1:].sum()]
    gradients = symgraph.function([p], [T.grad(cost, p) for cost in costs], mode="fast_compile")([[0, 4], [1, 0]])
    np.testing.assert_array_equal(gradients, [[[0, 0.25], [1, 0]], [[0, 0.25], [0.5, 0]], [[0, 0], [1, 0]]])


def test_activations_dropout_and_labels_cost_a_product_no_copy():
    x, y, w = T.fmatrix("x"), T.ivector("y"), symgraph.shared(np.eye(2, dtype="float32"))
    z = T.dot(T.maximum(T.dot(x, w), 0), w)
    kept = symgraph.tensor.shared_randomstreams.RandomStreams(0).binomial(z.shape, p=0.5)
    logits = T.dot(T.switch(kept, T.switch(z > 0, z, 0), 0), w)
    logs = T.log(T.nnet.softmax(logits))
    cost = logs[T.arange(y.shape[0]), y].sum() + logs.flatten()[2 * T.arange(y.shape[0]) + y].sum()
    graph = prepare(Graph([x, y, w], [T.grad(cost, w)]), Settings()).stabilized
    assert not any(node.op == T.switch for node in graph.readers[x])
