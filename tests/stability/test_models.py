"""Whole losses as papers write them, at inputs where the plain arithmetic fails. mpmath judges value and gradient."""

from types import SimpleNamespace

import mpmath
import numpy as np
import pytest
from stability.formulas import EXACT

import symgraph
import symgraph.tensor

# As much of `symgraph.tensor` as the models use, for arrays of mpmath numbers.
exact = SimpleNamespace(**EXACT, diagonal=np.diagonal)
exact.nnet = SimpleNamespace(
    **EXACT,
    binary_crossentropy=lambda p, t: -(t * exact.log(p) + (1 - t) * exact.log(1 - p)),
    categorical_crossentropy=lambda p, t: -(t * exact.log(p)).sum(axis=-1),
)
MODELS = {}
HALF_LOG_TWO_PI = 0.9189385332046727
ROOT_TWO = 2**0.5


def model(dtype="float32", digits=200, **inputs):
    """The sum of the model's result is differentiated by each input whose name has no trailing underscore."""

    def register(formula):
        MODELS[formula.__name__] = (formula, {name: np.asarray(value, dtype) for name, value in inputs.items()}, digits)
        return formula

    return register


def scan(T, step, sequence, initial):
    return exact.scan(step, sequence, initial) if T is exact else symgraph.scan(step, sequence, initial)[0]


def normal_cdf(T, z):
    return 0.5 * (1 + T.erf(z / ROOT_TWO))


LOGITS = [[120, -30, 5], [0.5, -1, 2]]
ONE_HOT = [[0, 1, 0], [1, 0, 0]]


@model(a=[[0.3, -1], [2, 0]], mu=[[0, 1], [0.5, -1]], s=[[-1, -0.5], [0, 0.2]], y_=[30, 0.2])
def mixture_density(T, a, mu, s, y_):
    sigma = T.exp(s)
    density = T.exp(-0.5 * T.sqr((y_[:, None] - mu) / sigma)) / (sigma * (2 * np.pi) ** 0.5)
    return -T.log(T.sum(T.nnet.softmax(a) * density, axis=1))


@model(a=[0.3, -1], mu=[[0, 1], [0.5, -1]], s=[[-1, -0.5], [0, 0.2]], y_=[20, -15])
def diagonal_mixture(T, a, mu, s, y_):
    variance = T.nnet.softplus(s) + 1e-3
    density = T.prod(T.exp(-((y_ - mu) ** 2) / (2 * variance)) / T.sqrt(2 * np.pi * variance), axis=1)
    return -T.log(T.dot(density, T.exp(a) / T.exp(a).sum()))


@model(e=[[-200, -203], [-1, -2]], a=[0.3, -1])
def responsibilities(T, e, a):
    joint = T.exp(e) * T.nnet.sigmoid(a)[None, :]
    return (joint / joint.sum(axis=1)[:, None])[:, 0]


@model(x=[-120, 30, 0.5, 110], t_=[1, 0, 1, 0])
def focal_with_switch(T, x, t_):
    p = T.nnet.sigmoid(x)
    pt = T.switch(t_ > 0.5, p, 1 - p)
    return -0.25 * (1 - pt) ** 2 * T.log(pt)


@model(x=[-120, 30, 0.5, 25], t_=[1, 0, 1, 1])
def focal_with_blend(T, x, t_):
    p = 1 / (1 + T.exp(-x))
    pt = p * (t_ > 0.5) + (1 - p) * (1 - (t_ > 0.5))
    return -((1 - pt) ** 0.5) * T.log(pt)


@model(x=LOGITS, t_=ONE_HOT)
def focal_over_classes(T, x, t_):
    p = T.nnet.softmax(x)
    return -T.sum(t_ * (1 - p) ** 2 * T.log(p), axis=-1)


@model(u=[[1, 0.2], [-0.3, 1]], v=[[-1, 0.1], [0.5, 0.9]])
def info_nce(T, u, v):
    u, v = (z / T.sqrt(T.sum(z * z, axis=1, keepdims=True)) for z in (u, v))
    similarity = T.exp(T.dot(u, v.T) / 0.005)
    return -T.log(T.diagonal(similarity) / similarity.sum(axis=1))


@model(s=[[200, 95, 90], [95, 200, 99], [90, 99, 200]])
def nt_xent(T, s):
    e = T.exp(s)
    negatives = T.sum(e * (1 - T.eye(3)), axis=1)
    return -T.log(e[T.arange(3), [1, 0, 0]] / negatives)


@model(pos=[100, -120], neg=[[101, 98], [1, 2]])
def n_pair_with_concatenation(T, pos, neg):
    scores = T.concatenate([T.exp(pos)[:, None], T.exp(neg)], axis=1)
    return -T.log(scores[:, 0] / T.sum(scores, axis=1))


@model(s=[100, -120, 1], r=[95, -3, 0], q_=[-3, -5, -1])
def noise_contrastive(T, s, r, q_):
    noise = 25 * T.exp(q_)
    return -T.log(T.exp(s) / (T.exp(s) + noise)) - T.log(1 - T.exp(r) / (T.exp(r) + noise))


@model(e=[[100, 90], [50, 40], [3, 1]], w=[[0.5, -1], [2, 0]])
def crf_in_log_space(T, e, w):
    def step(emission, alpha):
        return T.log(T.sum(T.exp(alpha[:, None] + w + emission[None, :]), axis=0))

    return T.log(T.sum(T.exp(scan(T, step, e[1:], e[0])[-1])))


@model(e=[[100, 90], [-150, -140], [3, 1]], w=[[0.5, -1], [2, 0]])
def hmm_with_a_product(T, e, w):
    transitions = T.nnet.softmax(w)
    alphas = scan(T, lambda emission, alpha: T.log(T.dot(T.exp(alpha), transitions)) + emission, e[1:], e[0])
    return T.log(T.exp(alphas[-1]).sum())


@model(e=[[-120, -125], [-150, -140], [3, 1]], w=[[0.5, -1], [2, 0]])
def hmm_filter(T, e, w):
    def step(likelihood, belief):
        joint = T.dot(belief, T.nnet.softmax(w)) * likelihood
        return joint / joint.sum()

    return scan(T, step, T.exp(e), T.ones_like(w[0]) / 2)[-1, 0]


@model(s=[[100, 98, 300], [-200, -201, 0]], v=[1, 2, 3], mask_=[[1, 1, 0], [1, 1, 0]])
def attention_masked_after_exp(T, s, v, mask_):
    weights = T.exp(s) * mask_
    return T.dot(weights / weights.sum(axis=1, keepdims=True), v)


@model(s=[[100, 98, 300], [-200, -201, 0]], v=[1, 2, 3], mask_=[[1, 1, 0], [1, 1, 0]])
def attention_renormalised(T, s, v, mask_):
    weights = T.nnet.softmax(s) * mask_
    weights = weights / weights.sum(axis=1)[:, None]
    return (weights * v).sum(axis=1)


@model(s=[[100, 98, 300], [-200, -201, 0]], v=[[1, 2], [3, -1], [0, 1]], mask_=[[1, 1, 0], [1, 1, 0]])
def attention_divided_last(T, s, v, mask_):
    weights = T.switch(mask_ > 0, T.exp(s), 0)
    return T.dot(weights, v) / weights.sum(axis=1, keepdims=True)


@model(s=[[100, 98], [1, 2]], v=[[1, 2], [3, -1]])
def keras_attention(T, s, v):
    a = T.exp(s)
    a = a / T.cast(T.sum(a, axis=1, keepdims=True) + 1e-7, "float32")
    return T.sum(a * v, axis=1)


@model(x=[[40, -120], [0.5, 1]], mu=[0.1, 2], s=[-120, 0.3], t_=[[0, 1], [1, 0]])
def vae(T, x, mu, s, t_):
    sigma = T.exp(0.5 * s)
    divergence = -0.5 * T.sum(1 + T.log(sigma**2) - mu**2 - sigma**2)
    return T.nnet.binary_crossentropy(T.nnet.sigmoid(x).reshape((1, 4)), t_.reshape((1, 4))).sum() + divergence


@model(a=[-120, 0.3], b=[-118, 1])
def gaussian_kl(T, a, b):
    s1, s2 = T.nnet.softplus(a), T.nnet.softplus(b)
    return T.log(s2 / s1) + s1**2 / (2 * s2**2) - 0.5


@model(d=[[-120], [1], [40], [-2]])
def gan_on_one_batch(T, d):
    p = T.nnet.sigmoid(d).flatten()
    return -T.mean(T.log(p[:2])) - T.mean(T.log(1.0 - p[2:]))


@model(d=[40, -120, 0.3])
def gan_log_odds(T, d):
    p = T.cast(T.nnet.sigmoid(d), "float64")
    return -T.log(p / (1 - p))


@model(mu=[12, -60, 0.2], s=[-1, 0, -2], noise_=[0.5, -1, 2])
def squashed_gaussian(T, mu, s, noise_):
    action = 2.0 * T.tanh(mu + T.exp(s) * noise_)
    return -0.5 * noise_**2 - s - HALF_LOG_TWO_PI - T.log(2.0 * (1 - (action / 2.0) ** 2))


@model("float64", digits=500, u=[25, -400, 0.2])
def squashed_in_two_factors(T, u):
    a = T.tanh(u)
    return T.log((1 - a) * (1 + a)) + 0.5 * T.log((1 + a) / (1 - a))


@model(risk=[100, -120, 95, 1], event_=[1, 1, 0, 1])
def cox(T, risk, event_):
    return -T.sum((risk - T.log(T.cumsum(T.exp(risk)))) * event_)


@model(h=[[30, -120, 1], [0, 25, -1]])
def discrete_survival(T, h):
    hazard = T.nnet.sigmoid(h)
    survival = T.cumprod(1 - hazard, axis=1)
    return -T.log(survival[:, :-1] * hazard[:, 1:])


@model(a=[5, -30, 0], lo_=[2, 1, 1], hi_=[3, 2, 2])
def interval_censored_weibull(T, a, lo_, hi_):
    rate = T.exp(a)
    return -T.log(T.exp(-rate * lo_**1.5) - T.exp(-rate * hi_**1.5))


@model(f=[-30, 120, 0.3], cuts=[-1, 1])
def ordinal_logit(T, f, cuts):
    return -T.log(T.nnet.sigmoid(cuts[1] - f) - T.nnet.sigmoid(cuts[0] - f))


@model(f=[-30, 120, 0.3], cuts=[-1, 0, 1])
def ordinal_by_slices(T, f, cuts):
    cdf = T.nnet.sigmoid(cuts[None, :] - f[:, None])
    p = T.concatenate([cdf[:, :1], cdf[:, 1:] - cdf[:, :-1], 1 - cdf[:, -1:]], axis=1)
    return -T.log(p[T.arange(3), [3, 1, 2]])


@model(f=[-9, 20, 0.3], cuts=[-1, 1])
def ordinal_probit(T, f, cuts):
    return -T.log(normal_cdf(T, cuts[1] - f) - normal_cdf(T, cuts[0] - f))


@model("float64", digits=500, z=[-40, 12, 0.3])
def inverse_mills_ratio(T, z):
    return T.exp(-z * z / 2) / (2 * np.pi) ** 0.5 / normal_cdf(T, z) - T.log(1 - normal_cdf(T, z))


@model(a=LOGITS, b=[[-20, 110, 0], [1, 1, 0]])
def jensen_shannon(T, a, b):
    p, q = T.nnet.softmax(a), T.nnet.softmax(b)
    middle = (p + q) / 2
    return 0.5 * T.sum(p * T.log(p / middle), axis=1) + 0.5 * T.sum(q * T.log2(q / middle), axis=1)


@model(x=[[120, -30, 5], [100, -20, 2]])
def entropy_of_the_mean(T, x):
    p = T.nnet.softmax(x)
    marginal = p.mean(axis=0)
    return T.sum(marginal * T.log(marginal)) - T.mean(T.sum(p * T.log(p), axis=1)) + x[0, 0]


@model(x=LOGITS, u_=[[0.3, 0.9, 0.01], [0.5, 0.2, 0.7]])
def concrete_density(T, x, u_):
    pi = T.nnet.softmax(x)
    y = T.nnet.softmax((T.log(pi) - T.log(-T.log(u_))) / 0.5)
    return T.sum(T.log(pi * y**-1.5), axis=1) - 3 * T.log(T.sum(pi * y**-0.5, axis=1))


@model(x=[[120, -30, 5], [0.5, -1, 2]], t_=ONE_HOT)
def sharpened_then_keras_loss(T, x, t_):
    p = T.nnet.softmax(x) ** (1 / 0.5)
    p = p / p.sum(axis=-1, keepdims=True)
    return T.nnet.categorical_crossentropy(p, t_)


@model(u=[[3e20, 4e20], [3e-25, -1e-25]], v=[[1e20, -2e20], [1e-25, 2e-25]])
def cosine(T, u, v):
    return T.sum(u * v, axis=1) / T.sqrt(T.sum(u**2, axis=1) * T.sum(v**2, axis=1))


@model(d=[200, -100, 0.5], e=[3e20, 1e-4, 1])
def log_cosh_and_pseudo_huber(T, d, e):
    return T.concatenate([T.log((T.exp(d) + T.exp(-d)) / 2), T.sqrt(1 + (e / 2) ** 2) - 1])


@model(a=[-120, 5, 0.3], g=[-30, 40, 0], k_=[2, 0, 60])
def zero_inflated_poisson(T, a, g, k_):
    rate, pi = T.exp(a), T.nnet.sigmoid(g)
    pmf = rate**k_ * T.exp(-rate) / T.gamma(k_ + 1)
    return -T.log(T.switch(k_ < 0.5, pi + (1 - pi) * T.exp(-rate), (1 - pi) * pmf))


@model("float64", a=[5.5, 0.1], b=[5, 1], k_=[30, 2])
def beta_binomial(T, a, b, k_):
    def beta(x, y):
        return T.gamma(x) * T.gamma(y) / T.gamma(x + y)

    return -T.log(beta(k_ + T.exp(a), 50 - k_ + T.exp(b)) / beta(T.exp(a), T.exp(b)))


@model(x=[[-30, -25, -40], [20, 30, 1]], t_=[1, 0])
def noisy_or(T, x, t_):
    bag = 1 - T.prod(1 - T.nnet.sigmoid(x), axis=1)
    return T.nnet.binary_crossentropy(bag, t_)


@model(x=[[[120, -30], [0, 1]], [[1, 2], [-90, 90]]])
def softmax_over_channels(T, x):
    e = T.exp(x - x.max(axis=1, keepdims=True))
    p = (e / e.sum(axis=1, keepdims=True)).transpose(0, 2, 1).reshape((-1, 2))
    return -T.log(p[T.arange(4), [1, 0, 1, 0]])


def truth(formula, inputs, digits):
    with mpmath.workdps(digits):
        points = {name: np.frompyfunc(mpmath.mpf, 1, 1)(value.astype(object)) for name, value in inputs.items()}
        value = formula(exact, **points)
        results = [np.asarray(value, "float64")]
        for name in (name for name in points if not name.endswith("_")):
            slope = np.empty(points[name].shape)
            for index in np.ndindex(slope.shape):
                moved = points[name].copy()
                step = (abs(moved[index]) or 1) * mpmath.mpf(10) ** -30
                moved[index] += step
                slope[index] = np.sum(formula(exact, **{**points, name: moved}) - value) / step
            results.append(slope)
    return results


def computed(formula, inputs, mode=None):
    variables = {name: symgraph.tensor.TensorType(str(v.dtype), [False] * v.ndim)(name) for name, v in inputs.items()}
    with symgraph.config.change_flags(floatX=str(next(iter(inputs.values())).dtype)):
        value = formula(symgraph.tensor, **variables)
        slopes = symgraph.grad(value.sum(), [v for name, v in variables.items() if not name.endswith("_")])
        return symgraph.function(list(variables.values()), [value, *slopes], mode=mode)(*inputs.values())


def agree(results, expected, dtype):
    # A logit of 100 carries a rounding error of 100 epsilons into its exponential. Slopes are sums of such terms.
    tolerance = 1000 * np.finfo(dtype).eps
    np.testing.assert_allclose(results[0], expected[0], rtol=tolerance, atol=tolerance / 100)
    for slope, true_slope in zip(results[1:], expected[1:], strict=True):
        np.testing.assert_allclose(slope, true_slope, rtol=tolerance, atol=tolerance / 10)


@pytest.mark.parametrize("name", MODELS)
def test_value_and_gradient_are_true_where_plain_arithmetic_fails(name):
    formula, inputs, digits = MODELS[name]
    dtype = next(iter(inputs.values())).dtype
    expected = truth(formula, inputs, digits)
    assert all(np.isfinite(part).all() for part in expected)
    with pytest.raises(AssertionError):
        agree(computed(formula, inputs, symgraph.Mode("py", optimizer=None)), expected, dtype)
    agree(computed(formula, inputs), expected, dtype)
