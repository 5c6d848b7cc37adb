"""Six whole models of other families than those of models.py. Run with `run.py --module more_models`.

They show whether a gain carries over, so their formulas are the usual ones and must not be adapted to the compiler.
"""

from itertools import pairwise

import layers as L
import models
import numpy as np
from layers import Model, linear, new_conv, new_linear, new_norm, noise
from workloads import normal

ENGINES, MALLOC = models.ENGINES, models.MALLOC


def mobilenet(rng):
    """Training the first eight blocks of MobileNetV2 on 16 images of 64 by 64."""
    batch, classes, last = 16, 200, 512
    widths, strides = (32, 16, 24, 24, 32, 32, 64, 64, 64), (1, 2, 1, 2, 1, 2, 1, 1)
    blocks = [(i, before, before * (6 if i else 1), after) for i, (before, after) in enumerate(pairwise(widths))]

    def formula(m, images, labels, **p):
        def unit(name, x, stride=1, pad=0, groups=1):
            return L.batch_norm(m, p, name, L.conv(m, p, name, x, stride, pad, groups))

        x = L.relu6(m, unit("stem", images, 2, 1))
        for i, before, hidden, after in blocks:
            y = x if hidden == before else L.relu6(m, unit(f"{i}.expand", x))
            y = unit(f"{i}.project", L.relu6(m, unit(f"{i}.depthwise", y, strides[i], 1, hidden)))
            x = x + y if before == after else y
        return L.cross_entropy(m, linear(m, p, "head", L.mean_pool(m, L.relu6(m, unit("last", x)))), labels)

    def new_unit(name, before, after, size):
        return new_conv(rng, name, before, after, size) | new_norm(name, after)

    params = new_unit("stem", 3, widths[0], 3) | new_unit("last", widths[-1], last, 1)
    params |= new_linear(rng, "head", last, classes)
    for i, before, hidden, after in blocks:
        if hidden != before:
            params |= new_unit(f"{i}.expand", before, hidden, 1)
        params |= new_unit(f"{i}.depthwise", 1, hidden, 3) | new_unit(f"{i}.project", hidden, after, 1)
    data = dict(images=normal(rng, batch, 3, 64, 64), labels=rng.integers(0, classes, batch))
    return Model("train", formula, params, data)


def unet(rng):
    """Training a U-Net to segment 4 images of 96 by 96. It goes down by strided convolutions and up by transposed."""
    batch, size, widths, groups = 4, 96, (16, 32, 64, 128), 8
    levels = list(enumerate(pairwise(widths)))

    def formula(m, images, masks, **p):
        def unit(name, x, stride=1):
            return L.silu(m, L.group_norm(m, p, name, L.conv(m, p, name, x, stride, 1), groups))

        x, skips = unit("stem", images), []
        for i, _ in levels:
            skips.append(x)
            x = unit(f"{i}.encode", unit(f"{i}.down", x, 2))
        for i, _ in reversed(levels):
            x = unit(f"{i}.decode", m.concatenate([L.conv_up(m, p, f"{i}.up", x), skips[i]], m.channel_axis))
        logits = L.conv(m, p, "head", x).reshape((batch, size, size)) + p["head.bias"]
        inside = m.sigmoid(logits)
        dice = (2 * m.sum(inside * masks, (1, 2)) + 1) / (m.sum(inside + masks, (1, 2)) + 1)
        return L.binary_cross_entropy(m, logits, masks) + 1 - m.mean(dice)

    def new_unit(name, before, after):
        return new_conv(rng, name, before, after, 3) | new_norm(name, after)

    params = new_unit("stem", 3, widths[0]) | new_conv(rng, "head", widths[0], 1, 1)
    params["head.bias"] = np.zeros((), "float32")
    for i, (narrow, wide) in levels:
        params |= new_unit(f"{i}.down", narrow, wide) | new_unit(f"{i}.encode", wide, wide)
        params |= new_conv(rng, f"{i}.up", narrow, wide, 4) | new_unit(f"{i}.decode", 2 * narrow, narrow)
    masks = (rng.random((batch, size, size)) < 0.3).astype("float32")
    return Model("train", formula, params, dict(images=normal(rng, batch, 3, size, size), masks=masks))


def bert(rng):
    """Fine-tuning an encoder with the shapes of MiniLM-L3, to classify 8 sentences that are padded to 96 tokens."""
    layers, width, heads, batch, length, vocabulary, classes = 3, 384, 12, 8, 96, 30_522, 3
    size, roles = width // heads, ("query", "key", "value")

    def formula(m, tokens, segments, present, labels, **p):
        x = L.layer_norm(m, p, "norm", m.take(p["words"], tokens) + m.take(p["kinds"], segments) + p["places"])
        for i in range(layers):
            q, k, v = (L.split_heads(m, linear(m, p, f"{i}.{role}", x), heads, size) for role in roles)
            y = linear(m, p, f"{i}.out", L.join_heads(m, L.padded_attention(m, q, k, v, size, present)))
            x = L.layer_norm(m, p, f"{i}.norm1", x + y)
            y = linear(m, p, f"{i}.down", L.exact_gelu(m, linear(m, p, f"{i}.up", x)))
            x = L.layer_norm(m, p, f"{i}.norm2", x + y)
        return L.cross_entropy(m, linear(m, p, "head", m.tanh(linear(m, p, "pool", x[:, 0]))), labels)

    tables = dict(words=vocabulary, kinds=2, places=length)
    params = {name: noise(rng, rows, width, scale=0.02) for name, rows in tables.items()} | new_norm("norm", width)
    for i in range(layers):
        for role in (*roles, "out"):
            params |= new_linear(rng, f"{i}.{role}", width, width)
        params |= new_linear(rng, f"{i}.up", width, 4 * width) | new_linear(rng, f"{i}.down", 4 * width, width)
        params |= new_norm(f"{i}.norm1", width) | new_norm(f"{i}.norm2", width)
    params |= new_linear(rng, "pool", width, width) | new_linear(rng, "head", width, classes)
    places, lengths = np.arange(length), rng.integers(length // 3, length + 1, (batch, 1))
    present = places < lengths
    data = dict(tokens=rng.integers(1, vocabulary, (batch, length)) * present, present=present.astype("float32"))
    data |= dict(segments=(present & (places >= lengths // 2)).astype("int64"), labels=rng.integers(0, classes, batch))
    return Model("train", formula, params, data)


def llama(rng):
    """Training 2 layers of width 512 on 512 tokens: rotary embedding, 8 heads that share 2 keys, RMS norm, SwiGLU."""
    layers, width, hidden, batch, length, vocabulary, size = 2, 512, 1376, 1, 512, 4096, 64
    heads = dict(query=8, key=2, value=2)

    def formula(m, tokens, labels, cos, sin, **p):
        def rotate(x):
            return x * cos + m.concatenate([-x[:, :, :, size // 2 :], x[:, :, :, : size // 2]], 3) * sin

        x = m.take(p["words"], tokens)
        for i in range(layers):
            y = L.rms_norm(m, p, f"{i}.norm1", x)
            q, k, v = (L.split_heads(m, linear(m, p, f"{i}.{role}", y), n, size) for role, n in heads.items())
            y = L.grouped_attention(m, rotate(q), rotate(k), v, size, heads["query"] // heads["key"])
            x = x + linear(m, p, f"{i}.out", L.join_heads(m, y))
            y = L.rms_norm(m, p, f"{i}.norm2", x)
            x = x + linear(m, p, f"{i}.down", L.silu(m, linear(m, p, f"{i}.gate", y)) * linear(m, p, f"{i}.up", y))
        return L.cross_entropy(m, linear(m, p, "head", L.rms_norm(m, p, "norm", x)), labels)

    shapes = {role: (width, n * size) for role, n in heads.items()}
    shapes |= dict(out=(width, width), gate=(width, hidden), up=(width, hidden), down=(hidden, width))
    params = {"words": noise(rng, vocabulary, width, scale=0.02), "norm.gain": np.ones(width, "float32")}
    params |= new_linear(rng, "head", width, vocabulary, bias=False)
    for i in range(layers):
        params |= {f"{i}.{name}.gain": np.ones(width, "float32") for name in ("norm1", "norm2")}
        for role, shape in shapes.items():
            params |= new_linear(rng, f"{i}.{role}", *shape, bias=False)
    angles = np.tile(np.outer(np.arange(length), 1e4 ** (-np.arange(0, size, 2) / size)), 2)
    data = {name: rng.integers(0, vocabulary, (batch, length)) for name in ("tokens", "labels")}
    data |= dict(cos=np.cos(angles).astype("float32"), sin=np.sin(angles).astype("float32"))
    return Model("train", formula, params, data)


def hidden_markov(rng):
    """The likelihood and its gradient: 256 sequences of 200 frames, and 16 states that emit 13 Gaussian features."""
    steps, batch, states, features = 200, 256, 16, 13

    def formula(m, start, transitions, means, log_scales, frames):
        emissions = L.normal_log_densities(m, frames, means, log_scales)
        return m.mean(L.forward_algorithm(m, start, transitions, emissions)) / steps

    params = dict(start=normal(rng, states), transitions=normal(rng, states, states))
    params |= dict(means=normal(rng, states, features, scale=0.5), log_scales=normal(rng, states, features, scale=0.1))
    return Model("grad", formula, params, dict(frames=normal(rng, steps, batch, features)))


def recommender(rng):
    """Training a DLRM on 1,024 clicks: 13 numbers and 12 bags of ids, whose embeddings meet in pairwise products."""
    batch, numbers, rows, width, bags = 1024, 13, 10_000, 64, (1, 1, 1, 1, 2, 3, 5, 8, 10, 12, 20, 40)
    lower = np.tril_indices(len(bags) + 1, -1)
    towers = dict(bottom=(numbers, 512, 256, width), top=(width + len(lower[0]), 512, 256))

    def formula(m, x, clicks, first, second, **p):
        def tower(name, x):
            for i in range(len(towers[name]) - 1):
                x = m.relu(linear(m, p, f"{name}.{i}", x))
            return x

        dense = tower("bottom", x)
        parts = [dense] + [L.embedding_bag(m, p[f"{i}.table"], p[f"{i}.ids"]) for i in range(len(bags))]
        features = m.concatenate([part[:, None, :] for part in parts], 1)
        products = m.matmul(features, m.transpose(features, 0, 2, 1))[:, first, second]
        logits = linear(m, p, "head", tower("top", m.concatenate([dense, products], 1)))
        return L.binary_cross_entropy(m, logits[:, 0], clicks)

    params = {f"{i}.table": noise(rng, rows, width, scale=0.05) for i in range(len(bags))}
    params |= new_linear(rng, "head", towers["top"][-1], 1)
    for name, widths in towers.items():
        for i, shape in enumerate(pairwise(widths)):
            params |= new_linear(rng, f"{name}.{i}", *shape)
    # A few ids are far more common than the rest, as in real logs.
    data = {f"{i}.ids": (rows * rng.random((batch, n)) ** 3).astype("int64") for i, n in enumerate(bags)}
    data |= dict(x=normal(rng, batch, numbers), clicks=(rng.random(batch) < 0.25).astype("float32"))
    return Model("train", formula, params, data | dict(first=lower[0], second=lower[1]))


WORKLOADS = {w.__name__: w for w in (mobilenet, unet, bert, llama, hidden_markov, recommender)}
