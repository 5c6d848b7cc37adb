"""The casebook's faults that lie in a value or a gradient, each cut to its core, with ranges and a correction."""

import numpy as np

import symgraph
import symgraph.tensor as T
from symgraph.gradient import zero_grad

MINUS_INF = np.float32(-np.inf)


def regression(p, bound=2):
    w, x, y = p.weights(3, bound), p.input(2, -3, 3), p.input(1, -3, 3)
    cost = ((T.dot(x, w) - y) ** 2).mean()
    return w, cost, T.grad(cost, w)


def adadelta_no_epsilon(p, fixed):
    (w, cost, g), grads, moves, eps = regression(p), p.state(3), p.state(3), 1e-6 * fixed
    new_grads = 0.95 * grads + 0.05 * g**2
    ratio = (moves + eps) / (new_grads + eps)  # culprit
    move = T.sqrt(ratio) * g
    p.updates = {w: w - move, grads: new_grads, moves: 0.95 * moves + 0.05 * move**2}
    return cost


def adam_step_zero(p, fixed):
    (w, cost, g), m, v, t = regression(p), p.state(3), p.state(3), p.state((), int(fixed))
    new_m, new_v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
    m_hat, v_hat = new_m / (1 - 0.9**t), new_v / (1 - 0.999**t)  # culprit
    p.updates = {w: w - 0.001 * m_hat / (T.sqrt(v_hat) + 1e-8), m: new_m, v: new_v, t: t + 1}
    return cost


def arccos_just_over_one(p, fixed):
    cosine = (p.input(2, -1, 1) * p.input(2, -1, 1)).sum(axis=1)
    angle = T.arccos(T.clip(cosine, -1, 1) if fixed else cosine)  # culprit
    return T.sqrt((angle * 57.29578) ** 2 + 1).mean()


def arctan2_gradient_at_origin(p, fixed):
    spectrum, wanted = p.input(2, -10, 10), p.input(1, -3.2, 3.2)
    real, imag = spectrum[:, 0], spectrum[:, 1]
    if fixed:
        real = T.switch(real**2 + imag**2 < 1e-12, 1e-6, real)
    phase = T.arctan2(imag, real)  # culprit
    cost = (1 - T.cos(phase - wanted)).mean()
    return [cost, T.grad(cost, spectrum)]


def arithmetic_mask_times_infinity(p, fixed):
    bias = (1 - p.input(2, 0, 1)) * (-1e9 if fixed else -np.inf)  # culprit
    return T.nnet.softmax(p.input(2, -20, 20) + bias)


def box_width_negative(p, fixed):
    boxes = p.input(2, 0, 640)
    width = boxes[:, 2] - boxes[:, 0]
    encoded = T.log((T.maximum(width, 1) if fixed else width) / 16)  # culprit
    return abs(p.input(1, -5, 5) - encoded).mean()


def clamp_hides_overflow(p, fixed):
    w1, w2, x, label = p.weights((2, 2), 4), p.weights((2, 2), 1), p.input(2, -20, 20), p.input(1, 0, 1, "int32")
    hidden = (T.nnet.softplus if fixed else T.exp)(T.dot(x, w1))  # culprit
    prob = T.nnet.softmax(T.dot(hidden, w2))
    picked = prob[T.arange(label.shape[0]), label]
    p.updates = {w2: w2 - 0.01 * T.dot(hidden.T, prob - np.float32([0, 1]))}
    return -T.log(T.switch(picked > 1e-37, picked, 1e-37)).mean()


def clip_epsilon_vanishes(p, fixed):
    eps, y = 1e-7 if fixed else 1e-8, p.input(1, 0, 1)
    safe = T.clip(p.input(1, 0, 1), eps, 1 - eps)
    log_no = T.log(1 - safe)  # culprit
    return -(y * T.log(safe) + (1 - y) * log_no).mean()


def dice_empty_mask(p, fixed):
    guess, truth = T.clip(p.input(2, -3, 3) * p.weights((), 2), 0, 1), p.input(2, 0, 1)
    dice = (2 * (guess * truth).sum(axis=1) + fixed) / (guess.sum(axis=1) + truth.sum(axis=1) + fixed)  # culprit
    return 1 - dice.mean()


def distance_by_expansion(p, fixed):
    a, b = p.input(1, -200, 200), p.input(1, -200, 200)
    squared = a * a - 2 * a * b + b * b
    return T.sqrt(T.maximum(squared, 0) if fixed else squared).sum()  # culprit


def diverging_learning_rate(p, fixed):
    w, x, y = p.weights(2), p.input(2, -3, 3), p.input(1, -3, 3)
    cost = ((T.dot(x, w) - y) ** 2).mean()  # culprit
    p.updates = {w: w - (0.01 if fixed else 2.5) * T.grad(cost, w)}
    return cost


def empty_mean(p, fixed):
    codes, left, right = T.maximum(p.weights((5, 3), 1), 0), T.ivector(), T.ivector()
    partition = T.exp(T.dot(codes, codes.T)).sum(axis=1)
    loss = -T.log(T.exp((codes[left] * codes[right]).sum(axis=1)) / partition[left] + 1e-8)
    return loss.sum() / T.maximum(loss.size, 1) if fixed else loss.mean()  # culprit


def entropy_of_zero_probability(p, fixed):
    counts = p.input(1, 0, 100)
    smoothed = counts + 0.5 * fixed
    prob = smoothed / smoothed.sum()
    cost = (prob * T.log(prob)).sum()  # culprit
    return [cost, T.grad(cost, counts)]


def exploding_gradient_through_time(p, fixed):
    w, xs = p.weights((3, 3), 3), p.input(2, -1, 1)

    def cell(x, h):
        return T.tanh(T.dot(symgraph.gradient.grad_clip(h, -1, 1) if fixed else h, w) + x)  # culprit

    cost = ((symgraph.scan(cell, xs, T.zeros_like(xs[0]))[0][-1] - 1) ** 2).sum()
    return [cost, T.grad(cost, xs)]


def exploding_rnn_state(p, fixed):
    w, xs = p.weights((2, 2), 4), p.input(2, -1, 1)

    def cell(x, state):
        carried = T.dot(state, w)  # culprit
        return T.clip(carried + x, 0, 6) if fixed else T.maximum(carried + x, 0)

    last = symgraph.scan(cell, xs, T.zeros_like(xs[0]))[0][-1]
    return T.nnet.softplus(last[0] - last[1])


def float64_downcast_overflow(p, fixed):
    table = p.input(2, -10, 1e300, "float64")
    x = T.cast(T.switch(table > 1e9, 0, table) if fixed else table, "float32")  # culprit
    return T.tanh(T.dot(x - x.mean(axis=0), p.weights(2, 1)))


def fully_masked_attention_row(p, fixed):
    query, keys = p.input(2, -3, 3), p.input(2, -3, 3)
    masked = T.switch(p.input(2, 0, 1, "int8"), T.dot(query, keys.T) * 0.5, -1e9 if fixed else MINUS_INF)  # culprit
    weights = T.nnet.softmax(masked)  # culprit
    return T.tanh(T.dot(weights, keys) + query)


def harmless_inf_then_empty_average(p, fixed):
    x, scored = p.input(2, -3, 3), p.input(1, 0, 1)
    context = T.dot(T.nnet.softmax(T.switch(np.tri(3, dtype="int8"), T.dot(x, x.T), MINUS_INF)), x)
    total = (((context - x) ** 2).sum(axis=1) * scored).sum()
    return total / (T.maximum(scored.sum(), 1) if fixed else scored.sum())  # culprit


def integer_cast_wraps(p, fixed):
    counts = p.input(1, 1, 1e10, "int64")
    amount = T.log(T.cast(counts if fixed else T.cast(counts, "int32"), "float32"))  # culprit
    return ((amount - 20) ** 2).mean()


def lrn_running_sum(p, fixed):
    act = p.input(2, 0, 2e4)
    squares = act**2
    leaving = T.concatenate([T.zeros_like(squares[:2]), squares[:-2]])
    window, _ = symgraph.scan(lambda new, old, total: total + new - old, [squares, leaving], T.zeros_like(squares[0]))
    if fixed:
        window = squares + T.concatenate([T.zeros_like(squares[:1]), squares[:-1]])
    return (act * (1 + window) ** -0.75).sum(axis=1)  # culprit


def nan_ends_a_loop(p, fixed):
    def refine(count, value):
        root = T.sqrt(abs(value) if fixed else value)  # culprit
        return (count + 1, root), symgraph.until(~(abs(root - 1) > 1e-3))

    return symgraph.scan(refine, outputs_info=[T.constant(0, dtype="int64"), p.input(0, -9, 9)], n_steps=50)[0][0][-1]


def no_positive_anchors(p, fixed):
    chosen = abs(p.input(1, -5, 5)[(p.input(1, 0, 1) > 0.5).nonzero()])
    return chosen.sum() / T.maximum(chosen.size, 1) if fixed else chosen.mean()  # culprit


def norm_gradient_at_zero(p, fixed):
    w = p.weights((2, 2), 1)
    gap = T.tanh(T.dot(p.input(2, -3, 3), w)) - T.tanh(T.dot(p.input(2, -3, 3), w))
    cost = T.sqrt((gap**2).sum(axis=1) + 1e-12 * fixed).mean()  # culprit
    return [cost, T.grad(cost, w)]


def overflow_absorbed_by_division(p, fixed):
    x = p.input(2, -1e20, 1e20).astype("float64" if fixed else "float32")
    squares = x * x  # culprit
    return 1e18 * x / (squares.sum(axis=1, keepdims=True) + 1)


def pixel_difference_wraps(p, fixed):
    a, b = (p.input(1, 0, 255, "uint8").astype("float32" if fixed else "uint8") for _ in range(2))
    error = T.cast((a - b) * (a - b), "float32").mean()
    return 48.13 - 10 * T.log10(error + 1e-10 * fixed)  # culprit


def pow_negative_base(p, fixed):
    da, db = (x - x.mean(axis=1, keepdims=True) for x in (p.input(2, 0, 1), p.input(2, 0, 1)))
    contrast = (2 * (da * db).mean(axis=1) + 1e-3) / ((da**2 + db**2).mean(axis=1) + 1e-3)
    return 1 - ((T.nnet.relu(contrast) if fixed else contrast) ** np.float32([0.3, 0.7])).prod()  # culprit


def ratio_with_itself(p, fixed):
    x = p.input(1, -3, 3)
    active = T.maximum(x, 0)
    return ((active > 0 if fixed else active / active) * x).sum()  # culprit


def rmsprop_epsilon_underflows(p, fixed):
    table, power = p.weights((4, 2), 2), p.state((4, 2))
    cost = (table[p.input(1, 0, 3, "int32")] ** 2).sum()
    g = T.grad(cost, table)
    new_power = 0.9 * power + 0.1 * g**2
    move = g / T.sqrt(new_power + (1e-8 if fixed else 1e-50))  # culprit
    p.updates = {table: table - 0.01 * move, power: new_power}
    return cost


def sample_variance_of_one(p, fixed):
    x = p.input(2, -3, 3)
    n = T.cast(x.shape[0], "float32")
    variance = ((x - x.mean(axis=0)) ** 2).sum(axis=0) / (T.maximum(n - 1, 1) if fixed else n - 1)  # culprit
    return symgraph.ifelse(p.input(0, 0, 1, "int32"), x / T.sqrt(variance + 1e-5), x * 2)


def std_of_constant_batch(p, fixed):
    gain = p.weights(2, 2)
    features = p.input(2, -3, 3) * gain
    spread = T.sqrt(features.var(axis=0) + 1e-8) if fixed else features.std(axis=0)  # culprit
    cost = T.tanh(features.mean(axis=0) + spread).sum()
    return [cost, T.grad(cost, gain)]


def variance_underflows(p, fixed):
    score = T.dot(p.input(2, -3, 3), p.weights(2, 40))
    variance = T.exp(T.clip(score, -20, 20) if fixed else score)
    return (p.input(1, -3, 3) ** 2 / (2 * variance + variance**2)).mean()  # culprit


def binomial_arguments_swapped(p, fixed):
    def binomial(value, n, q):
        logp = T.gammaln(n + 1) - T.gammaln(value + 1) - T.gammaln(n - value + 1)
        logp += value * T.log(q) + (n - value) * T.log1p(-q)
        return T.switch((value >= 0) & (value <= n) & (q >= 0) & (q <= 1), logp, -np.inf)  # culprit

    chance, n = T.nnet.sigmoid(p.input(1, -10, 10, "float64")), T.constant(20.0)
    return binomial(p.input(1, 0, 20, "float64"), *((n, chance) if fixed else (chance, n))).sum()


def complete_iou_of_equal_boxes(p, fixed):
    a, b, eps = p.input(2, 0, 640), p.input(2, 0, 640), 1e-9
    (wa, ha), (wb, hb) = ((box[:, 2] - box[:, 0], box[:, 3] - box[:, 1] + eps) for box in (a, b))
    overlap = T.maximum(T.minimum(a[:, 2:], b[:, 2:]) - T.maximum(a[:, :2], b[:, :2]), 0)
    common = overlap[:, 0] * overlap[:, 1]
    iou = common / (wa * ha + wb * hb - common + eps)
    v = 0.4052847 * (T.arctan(wb / hb) - T.arctan(wa / ha)) ** 2
    alpha = v / (1 - iou + v + eps if fixed else (1 + eps) - iou + v)  # culprit
    cost = (1 - iou + zero_grad(alpha) * v).mean()
    return [cost, T.grad(cost, a)]


def entropy_of_masked_actions(p, fixed):
    w, legal = p.weights((3, 4), 1), p.input(2, 0, 1, "int8")
    masked = T.dot(p.input(2, -3, 3), w) + T.switch(T.set_subtensor(legal[:, 0], 1), np.float32(0), MINUS_INF)
    prob, logp = T.nnet.softmax(masked), T.nnet.logsoftmax(masked)
    entropy = -(prob * (T.switch(T.isinf(logp), 0, logp) if fixed else logp)).sum(axis=1)  # culprit
    p.updates = {w: w + 0.1 * T.grad(entropy.mean(), w)}
    return entropy.mean()


def half_mask_constant(p, fixed):
    x, keep = p.input(2, -3, 3, "float16"), p.input(1, 0, 1, "int8")
    q, k, v = (T.dot(x, p.weights((8, 8), 1, "float16")) for _ in range(3))
    bias = T.switch(keep[:, None] * keep > 0, 0.0, -1e4 if fixed else -1e10).astype(x.dtype)  # culprit
    return x + T.dot(T.nnet.softmax(T.dot(q, k.T) + bias), v)


def half_normalize_epsilon(p, fixed):
    x = p.weights((5, 4), 2, "float16")[p.input(1, 0, 4, "int32")]
    length = T.sqrt((x * x).sum(axis=-1, keepdims=True))
    return x / T.maximum(length, T.constant(1e-4 if fixed else 1e-12, dtype=x.dtype))  # culprit


def half_gelu_cube(p, fixed):
    given = p.input(1, -500, 500, "float16")
    x = given.astype("float32") if fixed else given
    scale, cubic, half = (T.constant(c, dtype=x.dtype) for c in (0.7978846, 0.044715, 0.5))
    inner = scale * (x + cubic * x**3)  # culprit
    value = half * x * (1 + T.tanh(inner))
    return [value, T.grad(value.astype("float32").sum(), given)]


def half_average_stalls(p, fixed):
    average = p.state(3, 1, "float32" if fixed else "float16")
    p.ranges[average] = -2, 2
    moved = (average + (1 - 0.9999) * (p.input(1, -2, 2, "float16") - average)).astype(average.dtype)  # culprit
    p.updates = {average: moved}
    return []


def kalman_covariance_turns_negative(p, fixed):
    move, look, noise = np.float32([[1, 0.1], [0, 1]]), np.float32([1, 0]), np.float32(1e-4)

    def step(reading, mean, covariance):
        mean, covariance = T.dot(move, mean), T.dot(T.dot(move, covariance), move.T)
        variance = T.dot(look, T.dot(covariance, look)) + noise
        gain, surprise = T.dot(covariance, look) / variance, reading - T.dot(look, mean)
        covariance = covariance - T.outer(gain, T.dot(look, covariance))  # culprit
        return mean + gain * surprise, covariance, -0.5 * (T.log(variance) + surprise**2 / variance)  # culprit

    dtype = "float64" if fixed else "float32"
    start = [T.zeros(2, dtype), T.constant(np.eye(2, dtype=dtype) * np.float32(1e6)), None]
    return symgraph.scan(step, p.input(1, -100, 100), start)[0][2].sum()


def kernel_matrix_without_jitter(p, fixed):
    x, noise, length = p.input(1, 0, 13, "float64"), p.input(1, -5, 5, "float64"), p.input(0, 0.1, 10, "float64")
    covariance = 3 * T.exp(-0.5 * ((x[:, None] - x) / length) ** 2)
    factor = T.slinalg.cholesky(covariance + 1e-6 * T.eye(x.shape[0]) if fixed else covariance)  # culprit
    return T.dot(factor, noise)


def moving_average_with_wrong_sign(p, fixed):
    (w, cost, g), average = regression(p), p.weights(3)
    gap = average - w
    tracked = average - 0.01 * gap if fixed else average + 0.01 * gap  # culprit
    p.updates = {w: w - 0.05 * g, average: tracked}
    return cost


def second_order_step_to_zero_noise(p, fixed):
    def step(now, after, x, old):
        guess = x / (1 + now**2)
        h = T.log(now) - T.log(after)  # culprit
        return after / now * x - T.expm1(-h) * (guess + (guess - old) / 2), guess

    x, given = p.input(1, -50, 50), p.input(1, 0, 15)
    sigmas = T.sort(T.maximum(given, 0.03) if fixed else given)[::-1]
    return symgraph.scan(step, [sigmas[:-1], sigmas[1:]], [x, x])[0][0][-1]


def window_sum_keeps_an_old_error(p, fixed):
    x = p.input(1, -1e4, 1e4).astype("float64" if fixed else "float32")

    def slide(entering, leaving, total):
        return total + entering**2 - leaving**2  # culprit

    return x[3:] / (1 + abs(symgraph.scan(slide, [x[3:], x[:-3]], (x[:3] ** 2).sum())[0]))
