"""Faults in formulas from papers and libraries, which are not in the casebook."""

import numpy as np

import symgraph
import symgraph.tensor as T


def with_gradient(cost, *wrt):
    return [cost, *T.grad(cost, list(wrt))]


def focal_loss_with_small_gamma(p, fixed):
    prob, y = p.input(1, 0, 1), p.input(1, 0, 1)
    hit = y * prob + (1 - y) * (1 - prob)
    hit = T.clip(hit, 1e-6, 1 - 1e-6 * fixed)
    return with_gradient(-((1 - hit) ** 0.5 * T.log(hit)).mean(), prob)  # culprit


def squashed_gaussian_policy(p, fixed):
    mean, log_std, noise = p.input(2, -10, 10), p.input(2, -5, 2), p.input(2, -4, 4)
    action = T.clip(mean + T.exp(log_std) * noise, -1, 1)
    correction = T.log(1 - action**2 + 1e-6 * fixed)  # culprit
    return with_gradient((-0.5 * noise**2 - log_std - correction).sum(axis=1).mean(), mean, log_std)


def pearson_correlation_loss(p, fixed):
    x, y = p.input(1, -5, 5), p.input(1, -5, 5)
    dx, dy = x - x.mean(), y - y.mean()
    r = (dx * dy).sum() / T.sqrt((dx**2).sum() * (dy**2).sum() + 1e-8 * fixed)  # culprit
    return with_gradient(1 - r, x)


def angle_between_quaternions(p, fixed):
    a, b = p.input(2, -1, 1), p.input(2, -1, 1)
    ua, ub = (q / T.sqrt((q**2).sum(axis=1, keepdims=True) + 1e-12) for q in (a, b))
    angle = 2 * T.arccos(T.minimum(abs((ua * ub).sum(axis=1)), 1 - 1e-6 * fixed))  # culprit
    return with_gradient(angle.mean(), a)


def least_squares_by_normal_equations(p, fixed):
    x, y = p.input(2, -2, 2, "float64"), p.input(1, -2, 2, "float64")
    gram = T.dot(x.T, x) + (1e-3 * T.eye(x.shape[1]) if fixed else 0)
    return T.slinalg.solve(gram, T.dot(x.T, y))  # culprit


def whitening_of_a_small_batch(p, fixed):
    x = p.input(2, -3, 3, "float64")
    centred = x - x.mean(axis=0)
    values, vectors = T.nlinalg.eigh(T.dot(centred.T, centred) / x.shape[0])
    return T.dot(centred, vectors / T.sqrt(values + 1e-5 * fixed))  # culprit


def sinkhorn_with_small_entropy(p, fixed):
    cost = p.input(2, 0, 4)
    kernel = T.exp(-cost / (0.5 if fixed else 0.01))

    def step(v):
        u = 1 / T.dot(kernel, v)  # culprit
        return 1 / T.dot(u, kernel)  # culprit

    return symgraph.scan(step, outputs_info=T.ones_like(cost[0]), n_steps=20)[0][-1]


def ratio_of_policies(p, fixed):
    new, old, advantage = p.input(1, -100, 0), p.input(1, -100, 0), p.input(1, -5, 5)
    ratio = T.exp(T.clip(new - old, -20, 20) if fixed else new - old)  # culprit
    return with_gradient(-T.minimum(ratio * advantage, T.clip(ratio, 0.8, 1.2) * advantage).mean(), new)


def graph_convolution_with_an_isolated_node(p, fixed):
    edges, w = p.input(2, 0, 1), p.weights((3, 2), 1)
    edges = edges + T.eye(edges.shape[0]) if fixed else edges
    scale = edges.sum(axis=1) ** -0.5  # culprit
    return T.dot(edges * scale[:, None] * scale, T.dot(p.input(2, -3, 3), w))


def k_means_with_an_empty_cluster(p, fixed):
    x, centres = p.input(2, -3, 3), p.weights((3, 2), 3)
    nearest = ((x[:, None] - centres) ** 2).sum(axis=2).argmin(axis=1)
    member = T.eq(nearest[:, None], T.arange(3)).astype("float32")
    size = member.sum(axis=0)[:, None]
    moved = T.dot(member.T, x) / size  # culprit
    p.updates = {centres: T.switch(size > 0, moved, centres) if fixed else moved}
    return nearest


def poincare_distance(p, fixed):
    u, v = p.input(2, -1, 1), p.input(2, -1, 1)
    a, b = (T.maximum(1 - (z**2).sum(axis=1), 1e-5) for z in (u, v))
    inside = 1 + 2 * ((u - v) ** 2).sum(axis=1) / (a * b)
    return with_gradient(T.arccosh(T.maximum(inside, 1 + 1e-6) if fixed else inside).mean(), u)  # culprit


def min_max_scaling(p, fixed):
    x = p.input(2, 0, 255)
    low, high = x.min(axis=1, keepdims=True), x.max(axis=1, keepdims=True)
    scaled = (x - low) / (high - low + 1e-6 * fixed)  # culprit
    return T.log1p(scaled)


def gamma_correction(p, fixed):
    linear = p.input(2, 0, 1)
    bright = 1.055 * (T.maximum(linear, 1e-6) if fixed else linear) ** (1 / 2.4) - 0.055  # culprit
    dark = linear <= 0.0031308
    return with_gradient((dark * 12.92 * linear + (1 - dark) * bright).mean(), linear)


def volume_rendering_depth(p, fixed):
    density, depth = p.input(2, -10, 10), p.input(2, 2, 6)
    alpha = 1 - T.exp(-T.nnet.relu(density) * 0.1)
    weights = alpha * T.cumprod(1 - alpha + 1e-10, axis=1)
    mean = (weights * depth).sum(axis=1) / (weights.sum(axis=1) + 1e-10 * fixed)  # culprit
    return 1 / T.maximum(mean, 1e-10)


def half_attention_scores(p, fixed):
    x, wide = p.input(2, -40, 40, "float16"), "float32" if fixed else "float16"
    q, k = (T.dot(x, p.weights((16, 16), 1, "float16")).astype(wide) for _ in range(2))
    scores = T.dot(q, k.T)  # culprit
    return T.dot(T.nnet.softmax(scores / 4).astype("float16"), x)


def diffusion_posterior_variance(p, fixed):
    betas, t = np.linspace(1e-4, 0.02, 100, dtype="float32"), p.input(1, 0, 99, "int32")
    kept = T.cumprod(1 - T.as_tensor_variable(betas))
    before = T.concatenate([np.float32([1]), kept[:-1]])
    variance = betas * (1 - before) / (1 - kept)
    return T.log(T.maximum(variance, 1e-20) if fixed else variance)[t]  # culprit


def forward_algorithm_without_scaling(p, fixed):
    moves, likelihoods = T.nnet.softmax(p.weights((3, 3), 2)), p.input(2, 1e-4, 1)

    def step(likelihood, belief):
        joint = T.dot(belief, moves) * likelihood
        return (joint / joint.sum() if fixed else joint), joint.sum()

    totals = symgraph.scan(step, likelihoods, [T.ones(3) / 3, None])[0][1]
    return T.log(totals).sum() if fixed else T.log(totals[-1])  # culprit


def survival_between_two_times(p, fixed):
    start, gap, rate = p.input(1, 0, 10), p.input(1, 0, 10), p.input(0, 0.1, 2)
    mass = T.erf(rate * (start + gap)) - T.erf(rate * start)
    return with_gradient(-T.log(mass + 1e-12 * fixed).sum(), rate)  # culprit
