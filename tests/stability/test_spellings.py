"""Formulas as people type them, at inputs where they fail as typed. Value, gradient and second derivative."""

import pytest
from stability.formulas import assert_right

LOGITS = [[900, 0, -5], [1, 2, 3]]
WIDE = [-300, -20, 0.5, 30, 300]


def case(formula, atol=1e-6, order=2, dtype="float32", **inputs):
    return pytest.param(formula, inputs, dtype, atol, order, id=f"{formula} {dtype}")


EVERYDAY = [
    case("log(mean(exp(x), axis=1))", x=[[800, 805], [-900, -901]]),
    case("log(exp(x) + 2)", x=WIDE),
    case("log(exp(x) - 1)", x=[1e-12, 0.5, 300]),
    case("log(exp(a) + exp(b) + exp(c))", a=[800, -700], b=[801, -702], c=[0, -701]),
    case("log(0.3 * exp(a) + exp(b) * 0.7)", a=[500, -400], b=[501, -399]),
    case("log(exp(a) - exp(b))", a=[800, -700, 1], b=[799, -900, 0.5]),
    case("log(1 - tanh(x) ** 2)", x=WIDE),
    case("log(softplus(x))", x=WIDE),
    case("log(softmax(x).T.reshape((6,))[1:])", x=LOGITS),
    case("log(1 - softmax(x))", x=LOGITS),
    case("log(sigmoid(a) * sigmoid(-b))", a=[-200, 3, 90], b=[1, 200, -90]),
    case("log(y * sigmoid(x) + (1 - y) * (1 - sigmoid(x)))", x=[-200, 200, 1], y=[0.5, 0.25, 1]),
    case("log(0.5 * (1 + erf(x / sqrt(2.0))))", x=[-20, 0, 3]),
    case("log(sigmoid(a) - sigmoid(b))", a=[200, -199, 1], b=[199, -200, 0]),
    case("log(gamma(a) * gamma(b) / gamma(a + b))", a=[200, 0.5], b=[150, 2]),
    case("log(1 / (1 + exp(-x)))", x=WIDE),
    case("x / (exp(-x) + 1)", x=WIDE),
    case("(exp(x) - exp(-x)) / (exp(x) + exp(-x))", x=WIDE),
    case("w * exp(x) / sum(w * exp(x))", x=[800, 801, 790], w=[1, 0.5, 2]),
    case("sigmoid(x) / (1 - sigmoid(x))", x=[-30, 0.5, 30]),
    case("-((1 - sigmoid(x)) ** 0.5) * log(sigmoid(x))", x=WIDE),
    case("-sum(softmax(x) * log(softmax(x)), axis=1)", x=LOGITS),
    case("(1 - cos(x)) / x ** 2", x=[1e-5, 0.5], atol=1e-2, order=1),
    case("(1 + r) ** 30 - 1", r=[1e-10, 0.01, -2.5], atol=0),
    case("1 - tanh(x) * tanh(x)", x=[-20, 0.5, 12], atol=0),
    case("sum(x * x, axis=0) / 3 - (sum(x, axis=0) / 3) ** 2", x=[[5000.5, 1], [5000.25, 2], [5001, 4]]),
    case("x / sqrt(dot(x, x))", x=[3e25, -4e25], atol=0),
    case("sqrt(a * a + b * b)", a=[3e-30, 3e30], b=[4e-30, 4e30], atol=0),
    case("exp(-(sqrt(sum((a - b) ** 2, axis=1)) / 2) ** 2)", a=[[1, 2], [3, 4]], b=[[1, 2], [2, 2]]),
    case("log(dot(exp(x), w))", x=[[800, 801], [-800, -802]], w=[0.25, 0.75]),
]

NASTY = [
    case("log(1 - exp(-exp(x)))", x=[-200, -20, 0, 3, 200]),
    case("log(1 - prod(1 - sigmoid(x), axis=1))", x=[[-200, -201], [50, -3], [-20, -21]]),
    case("log(1 - sigmoid(a) * sigmoid(b))", a=[200, 1, -200], b=[201, 2, 0]),
    case("log(1 - mean(sigmoid(x), axis=0))", x=[[200, -1], [202, 3]]),
    case("log(sum(mask * exp(x), axis=1)) + 0 * sum(mask)", x=[[-500, -450, -501]], mask=[[1, 0, 1]], order=1),
    case("exp(x) * (x > -600) / sum(exp(x) * (x > -600))", x=[-500, -700, -501]),
    case("log(sum(switch(x < 100, exp(x), 0)))", x=[-500, 700, -501]),
    case("log(sigmoid(x) ** y * (1 - sigmoid(x)) ** (1 - y))", x=[-200, 200, 1], y=[1, 0, 0.5]),
    case("log(sum(softmax(w) / (s * 2.5) * exp(-0.5 * ((y - m) / s) ** 2)))", m=[0, 1], w=[-150, 1], s=[1, 0.5], y=60),
    case("log(prod(-exp(x)) * -cosh(y) * -1)", x=[-300, -200], y=400),
    case("log((1 - exp(a)) / (1 - exp(b)))", a=[200, -1e-10], b=[300, -2e-10], order=1),
    case("log(sinh(x) / x)", x=[-300, 2, 300]),
    case("x - log(cumsum(exp(x)))", x=[-100, -99, 150, 149]),
    case("log(cumprod(1 - sigmoid(x)) * sigmoid(x))", x=[100, 200, -300]),
    case("log(dot(softmax(x), softmax(y)))", x=[[200, 0], [0, 1]], y=[[0, 200], [150, 0]]),
    case("dot(exp(x), v) / sum(exp(x), axis=1, keepdims=True)", x=[[800, 801], [-800, -799]], v=[[1, -2], [3, 0]]),
    case("(exp(x).T / sum(exp(x), axis=1)).T", x=LOGITS),
    case(
        "log(exp(x - max(x, axis=1, keepdims=True)) / sum(exp(x - max(x, axis=1, keepdims=True)), axis=1)[:, None])",
        x=LOGITS,
    ),
    case("log(1 - exp(x) / sum(exp(x), axis=1).reshape((-1, 1)))", x=LOGITS),
    case("log(cast(sigmoid(x), 'float64')[::-1])", x=WIDE),
    case("log(concatenate([sigmoid(x), 1 - sigmoid(x)]))", x=[-200, 200]),
    case("log(map(lambda row: softmax(2 * row), x)[arange(2), [1, 0]])", x=[[200, 0], [1, 2]]),
    case(
        "scan(lambda row, h: log(dot(exp(h), softmax(t))) + row, x, x[0])",
        x=[[-400, -401], [-3, 500]],
        t=[[0, 1], [2, 0]],
    ),
    case("exp(-x * x / 2) / (1 - erf(x / sqrt(2.0)))", x=[-3, 1, 20], order=1),
    case("log(erf(b) - erf(a))", a=[15, -16, -1e-4], b=[16, -15, 1e-4], order=1),
    case("exp(x) / (1 + exp(x)) ** 2", x=WIDE),
    case("log(1 + w * exp(x))", x=[-30, 300, 0], w=[2, 0.5, -0.5], atol=0, order=1),
    case("log2(1 + 2 ** x)", x=[-30, 1, 300], atol=0),
    case("log(exp(x) + 1e-8) - log(sqrt(exp(x)))", x=WIDE),
    case("log(tanh(softplus(x)))", x=WIDE),
    case("prod(p) ** 0.25", p=[1e-20, 2e-20, 3e-20, 4e-20], atol=0, order=1),
    case("prod(p) / prod(q)", p=[1e-20, 2e-20, -3e-20], q=[2e-20, -1e-20, 1e-20], order=1),
    case("log((1 + x) / (1 - x))", x=[1e-12, 0.5, -0.999], atol=0),
    case("sqrt(1 + x * x) - 1", x=[1e-6, 0.5, 1e25], atol=0),
    case("(x ** t - 1) / t", x=[2, 0.5], t=[1e-9, 0.5], order=0),
    case("mean(x * y) - mean(y) * mean(x)", x=[10000.25, 10000.5, 9999.75], y=[5000.5, 5001.5, 4999]),
    case("(sum(x ** 2) - 3 * mean(x) ** 2) / 2", x=[10000.25, 10000.5, 9999.75]),
    case(
        "x / sqrt(1e-5 + mean(sqr(x), axis=1, keepdims=True) - sqr(mean(x, axis=1, keepdims=True)))",
        x=[[10000.25, 10000.5, 9999.75]],
        order=1,
    ),
    case("sqrt(sum(a ** 2) + sum(b ** 2) + 1e-8)", a=[3e30, 1], b=[[4e30]]),
    case("sum(abs(x) ** 3) ** (1 / 3)", x=[3e20, -4e20]),
    case(
        "x / sqrt(sum(x * x, axis=1, keepdims=True))",
        x=[[3e200, -4e200], [3e-200, 4e-200], [1, 2]],
        dtype="float64",
        order=1,
    ),
    case("sqrt(sum(x ** 2, axis=1)) ** 3", x=[[0, 0], [3, 4]], dtype="float64", order=1),
    case("log(sigmoid(x)) + log1p(-sigmoid(x)) + log(cosh(x))", x=[-900, 1e-9, 900], dtype="float64"),
    case("log(erfc(x))", x=[-30, 1e-20, 0.7, 9, 1e3], atol=0, order=1),
    case("(1 - sum((y > 0.5) * softmax(x), axis=1)) ** 0.5", x=LOGITS, y=[[1, 0, 0], [0, 1, 0]]),
    case("(1 - ((y > 0.5) * sigmoid(x) + (1 - (y > 0.5)) * (1 - sigmoid(x)))) ** 0.5", x=[200, -200, 1], y=[1, 0, 1]),
    case("log(1 - mean(sigmoid(x), axis=1, keepdims=True))", x=[[200, 202], [-1, 3]]),
    case("w / sigmoid(x)", x=[-60, 0.5, 200], w=[1, 2, 3]),
    case("k / (1 + a * exp(-x))", x=WIDE, a=2, k=3),
    case("(1 + exp(-x)) ** -0.3", x=WIDE),
    case("1 / (2 + exp(x) + exp(y)) ** 2", x=[300, 0], y=[1, 1]),
    case("w * exp(a) / exp(b)", a=800, b=801, w=[1, -2]),
    case("w / sum(exp(x)) * exp(x)", x=[800, 801], w=[1, -2]),
    case("log(switch(x < 0, sigmoid(x), 1))", x=WIDE),
    case("log((x < 0) * sigmoid(x) + (1 - (x < 0)))", x=WIDE),
    case("log(sum(concatenate([ones_like(x[:1]), exp(x)])))", x=[300, 301]),
    case("log(minimum(1, exp(a) / exp(b)))", a=[-300, 300], b=[0, -1]),
    case("log(1 - clip(sigmoid(x), 1e-8, 1))", x=[0.5, 30, 300]),
    case("w / mean(exp(x))", x=[300, 1], w=[1, 2]),
    case("log(sum(w * sum(exp(x))))", x=[300, 1], w=[1, 2]),
    case("exp(x) * (1 - softmax(x))", x=[150, 1]),
    case("log(map(lambda row: softmax(row[None, :])[0], x))", x=LOGITS),
    case("log(scan(lambda row, p: softmax(row + p), x, x[1]))", x=LOGITS),
]

FROM_PAPERS = [
    case("(exp(2 * x) - 1) / (exp(2 * x) + 1)", x=[-300, 1e-12, 300]),
    case("x * tanh(log(1 + exp(x)))", x=WIDE),
    case("switch(x > 0, x, 1.5 * (exp(x) - 1))", x=[-1e-10, 300], atol=0),
    case("x / (exp(x) - 1)", x=[-300, 0.5, 300]),
    case("log(r ** k * exp(-r) / gamma(k + 1))", r=[300, 2], k=[280, 1]),
    case("log(p ** k * (1 - p) ** (n - k))", p=[0.01, 1e-9], k=[200, 1], n=[900, 5e8], order=1),
    case("sum(softmax(x) * log(softmax(x) / softmax(y)))", x=[200, 0, -5], y=[0, 200, 3]),
    case("sum(softmax(x) * log(2 * softmax(x) / (softmax(x) + softmax(y))))", x=[200, 0, -5], y=[0, 200, -3]),
    case("sum(sqrt(softmax(x) * softmax(y)))", x=[200, 0, 199], y=[0, 200, 199]),
    case("softmax(x) ** (1 / t) / sum(softmax(x) ** (1 / t))", x=[200, 0, 190], t=100),
    case("log(1 / sqrt(6.25 * s ** 2) * exp(-((x - 1) ** 2) / (2 * s ** 2)))", x=[60, 1], s=[0.5, 2]),
    case("sum(a * b) / (sqrt(sum(a * a)) * sqrt(sum(b * b)))", a=[3e25, 4e25], b=[1e-25, 2e-25], order=1),
    case("x / sqrt(maximum(sum(w * x * x), 1e-12))", x=[3e25, -4e25], w=[1, 2], atol=0, order=1),
    case("sqrt(sum(stack([sum(a ** 2), sum(b ** 2)])))", a=[3e200], b=[[4e200, 1e200]], dtype="float64", order=1),
    case("sqrt(mean((x - mean(x)) ** 2))", x=[3e25, -4e25, 1e25]),
    case("dot(x, x) / 3 - mean(x) ** 2", x=[10000.25, 10000.5, 9999.75]),
    case("maximum(mean(x.T * x.T, axis=1) - mean(x, axis=0) ** 2, 0)", x=[[5000.5, 1], [5000.25, 2], [5001, 4]]),
    case("-mean(x) * mean(x) + mean(x ** 2)", x=[10000.25, 10000.5, 9999.75]),
    case("sum(w * x ** 2) / sum(w) - (sum(w * x) / sum(w)) ** 2", x=[10000.25, 10000.5, 9999.75], w=[1, 2, 4], order=1),
    case(
        "dot(x.T, x) / 3 - mean(x, 0)[:, None] * mean(x, 0)[None, :]", x=[[5000.5, 9001], [5000.25, 9002], [5001, 9004]]
    ),
    case("log((exp(x) + exp(-x)) / 2)", x=WIDE),
    case("cosh(x) / sinh(x) - 1 / x", x=[-300, 1, 300]),
    case("1 / cosh(x) ** 2", x=WIDE),
    case("erfc(x) * exp(x ** 2)", x=[-2, 1, 30], order=1),
    case("log(sigmoid(x) * (1 - sigmoid(x)))", x=WIDE),
    case("log((1 - tanh(x)) * (1 + tanh(x)) / 4)", x=WIDE),
    case("log(1 - sigmoid(x) ** 2)", x=WIDE),
    case("log(1 - (1 - sigmoid(x)) ** k)", x=[-200, 0, 200], k=3),
    case("log(0.9 * softmax(x) + 0.1 * softmax(y))", x=[200, 0], y=[150, -3]),
    case("log(1 - 0.5 * erfc(-x))", x=[-5, 0, 15]),
    case("1 - 2 / (1 + exp(2 * x))", x=[1e-12, 1, 300], atol=0, order=1),
    case("log(1 + x + x * x / 2)", x=[1e-12, 2], atol=0),
    case("sum(sqrt(sum(x * x, axis=1)) * sqrt(sum(x * x, axis=1)))", x=[[0, 0], [3, 4]]),
    case("maximum(sqrt(sum(x ** 2, axis=1)) - 1, 0) ** 2", x=[[0, 0], [3, 4]]),
    case("exp(sum(log(sigmoid(x)))) / prod(sigmoid(y))", x=[-100, -100], y=[-101, -100]),
    case("log(sum(exp(x) * exp(y)[:, None], axis=0) / sum(exp(y)))", x=[[200, -200], [199, -201]], y=[300, 301]),
    case("log(exp(x) / sum(exp(x), axis=0))[1]", x=[[1e6, -1e6], [1e6 + 1, -1e6 - 2]]),
    case("log(sum(softmax(x)[:, :2], axis=1))", x=[[0, 1, 300], [1, 2, 3]]),
    case("log(1 - exp(a) / (exp(a) + exp(b) + exp(c)))", a=[200, 0], b=[1, 1], c=[2, -200]),
    case("log(1 - softplus(a) / (softplus(a) + softplus(b)))", a=[20, 0], b=[-30, 1], order=1),
    case("log(1 - (3 * tanh(x))[::-1] ** 2 / 9)", x=WIDE),
    case("log(1 - (0.7 * tanh(x) / 0.7) ** 2)", x=WIDE),
    case("log(1 - abs(tanh(x)))", x=[-120, 0.3, 25]),
    case("log(1 - max(sigmoid(x), axis=1))", x=[[120, -30, 5], [0.5, -1, 2]], order=1),
    case("log(1 - maximum(sigmoid(x), sigmoid(y)))", x=[30, 1], y=[25, 0]),
    case("log(1 - exp(x - log(sum(exp(x)))))", x=[40, 1, 0], order=1),
    case("log(1 - dot(softmax(a), sigmoid(x)))", a=[1, 0], x=[30, 40], order=1),
    case("log(1 - cumprod(1 - sigmoid(x)))", x=[-130, -40, 0], order=1),
    case("sqrt(1 - cumprod(1 - b))", b=[1e-9, 1e-4, 0.7], order=1),
    case("log(sigmoid(x) - sigmoid(x) ** 2)", x=WIDE),
    case("log(clip(softmax(x), 0, 1))", x=[120, -30, 5], order=1),
    case("log(maximum(sigmoid(x), 0))", x=WIDE),
    case("log(mean(x ** 2))", x=[3e20, 4e20], atol=0, order=1),
    case("dot(u, v) / sqrt(dot(u, u)) / sqrt(dot(v, v))", u=[3e20, 4e20], v=[1e20, -2e20], atol=0, order=1),
    case("(lambda l: (1 - exp(l)) ** 0.5 * l)(log(softmax(x))[[0, 1], [0, 1]])", x=[[120, 5], [1, 2]], order=1),
    case(
        "(lambda c: log(c[1:] - c[:-1]))(concatenate([0 * ones_like(x[:1]), sigmoid(x), ones_like(x[:1])]))",
        x=[-130, -120, 30, 40],
        order=1,
    ),
    case("map(lambda p: log(sum(p)), exp(-x * x / 2) / s)", x=[[30, 31], [1, 2]], s=2, order=1),
    case("log(sum(assign(exp(x), ([0, 1], [0, 1]), 0), axis=1))", x=[[500, 100, 99], [-200, 9, -201]], order=1),
    case("log(assign(sigmoid(x), slice(1, None), softmax(y)))", x=[-200, 0, 0], y=[300, 1], order=1),
    case("log(assign(exp(x), 0, y))", x=[1, 200], y=2),
    case("log(assign(y, 0, exp(x)))", x=-200, y=[1, 2]),
    case("log(assign(exp(x), 0, 1))", x=[1, 200]),
]

# The terms that cancel are further apart in the formula than the rules look.
NOT_CURED = [
    case("log(1 - max(softmax(x), axis=1))", x=[[120, -30, 5]]),
    case("log(1 - exp(x) / (1 + sum(exp(x))))", x=[40, 1]),
    case("log(x + sqrt(x ** 2 + 1))", x=[-1e4, 1]),
    case("y - 1 + exp(-y)", y=[1e-3, 2], atol=0, order=1),
    case("log(1 - softmax(x)[:, 0] - softmax(x)[:, 1])", x=[[30, 31, 0], [1, 2, 3]]),
]


@pytest.mark.xfail(strict=True, raises=AssertionError)
@pytest.mark.parametrize(("formula", "inputs", "dtype", "atol", "order"), NOT_CURED)
def test_known_limit(formula, inputs, dtype, atol, order):
    assert_right(formula, inputs, dtype, atol, order)


@pytest.mark.parametrize(("formula", "inputs", "dtype", "atol", "order"), EVERYDAY + NASTY + FROM_PAPERS)
def test_spelling(formula, inputs, dtype, atol, order):
    assert_right(formula, inputs, dtype, atol, order)
