"""Per-example gradients through vmap beside JAX's, and what checkpoint saves and costs.

Each figure comes from a process of its own. Times are the best of several calls.
"""

import argparse
import json
import resource
import subprocess
import sys
import time

import numpy as np

# The batch, and the widths of a classifier's layers.
CLASSIFIERS = {"small": (128, [64, 64, 64, 10]), "wide": (64, [784, 256, 256, 10])}
LAYERS, LAYERS_EACH, ROWS, WIDTH = 24, 4, 8192, 512


def best_time(call, seconds=2.0):
    call()
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def per_example(engine, size, wanted):
    batch, widths = CLASSIFIERS[size]
    rng = np.random.default_rng(0)
    weights = [(rng.normal(size=(m, n)) / m**0.5).astype("float32") for m, n in zip(widths, widths[1:], strict=False)]
    xs, ys = rng.normal(size=(batch, widths[0])).astype("float32"), rng.integers(10, size=batch, dtype="int32")

    def loss(m, parameters, x, y):
        for w in parameters[:-1]:
            x = m.tanh(m.dot(x, w))
        logits = m.dot(x, parameters[-1])
        return m.log(m.exp(logits).sum()) - logits[y]

    def finished(gradients):
        return gradients if wanted == "gradients" else [sum((g * g).sum() for g in gradients) ** 0.5]

    if engine == "jax":
        import jax
        import jax.numpy as jnp

        f = jax.jit(jax.vmap(lambda p, x, y: finished(jax.grad(loss, 1)(jnp, p, x, y)), (None, 0, 0)))
        arguments = jax.device_put((weights, xs, ys))

        def call():
            return jax.block_until_ready(f(*arguments))
    else:
        import symgraph
        import symgraph.tensor as T

        shared, inputs = [symgraph.shared(w) for w in weights], [T.fmatrix(), T.ivector()]
        f = symgraph.function(
            inputs, symgraph.vmap(lambda x, y: finished(T.grad(loss(T, shared, x, y), shared)))(*inputs)
        )

        def call():
            return f(xs, ys)

    return {
        "seconds": best_time(call),
        "check": float(sum(np.square(np.asarray(g), dtype="float64").sum() for g in call())),
    }


def deep_network(checkpoints):
    import symgraph
    import symgraph.tensor as T

    rng = np.random.default_rng(0)
    weights = [symgraph.shared((rng.normal(size=(WIDTH, WIDTH)) / WIDTH**0.5).astype("float32")) for _ in range(LAYERS)]

    def block(h, own):
        for w in own:
            h = T.tanh(T.dot(h, w))
        return h

    h = x = T.fmatrix()
    for first in range(0, LAYERS, LAYERS_EACH):
        h = (symgraph.checkpoint(block) if checkpoints == "on" else block)(h, weights[first : first + LAYERS_EACH])
    f, data = symgraph.function([x], T.grad((h * h).mean(), weights)), rng.random((ROWS, WIDTH), "float32")
    f(data[:8])  # loads the compiler
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = best_time(lambda: f(data), 6.0)
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    return {"seconds": seconds, "megabytes": grown - LAYERS * WIDTH * WIDTH * 4 / 2**20}


def measured(*job):
    return json.loads(subprocess.check_output([sys.executable, __file__, "--job", *job]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", nargs="+", help=argparse.SUPPRESS)
    job = parser.parse_args().job
    if job:
        print(json.dumps({"per_example": per_example, "deep_network": deep_network}[job[0]](*job[1:])))
        return
    for size in CLASSIFIERS:
        for wanted in ("gradients", "norms"):
            ours, peer = (measured("per_example", engine, size, wanted) for engine in ("symgraph", "jax"))
            np.testing.assert_allclose(ours["check"], peer["check"], rtol=1e-4)
            ratio = peer["seconds"] / ours["seconds"]
            print(f"Per-example {wanted}, {size}: {ours['seconds'] * 1e3:.2f} ms, {ratio:.2f} times as fast as JAX")
    on, off = (measured("deep_network", switch) for switch in ("on", "off"))
    print(
        f"{LAYERS} layers, {LAYERS_EACH} in each checkpoint: {on['megabytes']:.0f} MB of activations against", end=" "
    )
    print(f"{off['megabytes']:.0f}, in {on['seconds'] / off['seconds']:.2f} times the time")


if __name__ == "__main__":
    main()
