"""What surrounds the kernels: the call, the import, a warm start, peak memory, and how compile time grows."""

import os
import resource
import subprocess
import sys
import tempfile
import time
import timeit

import numpy as np
from engines import engine
from workloads import WORKLOADS


def child(*arguments, cache=None):
    """The number that one of the measurements below prints in a fresh process."""
    flags = "floatX=float32" + (f",base_compiledir={cache}" if cache else "")
    command = [sys.executable, __file__, *map(str, arguments)]
    done = subprocess.run(command, env={**os.environ, "SYMGRAPH_FLAGS": flags}, capture_output=True, text=True)
    done.check_returncode()
    return float(done.stdout)


def first_result(name, workload):
    work, adapter = WORKLOADS[workload](np.random.default_rng(0)), engine(name, False)
    start = time.perf_counter()
    np.asarray(adapter.build(work)()[0])
    return time.perf_counter() - start


def peak_megabytes(name, workload):
    work, adapter = WORKLOADS[workload](np.random.default_rng(0)), engine(name, False)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    step = adapter.build(work)
    for _ in range(10):
        step()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def unrolled_compile(layers):
    import symgraph
    import symgraph.tensor as T

    start = time.perf_counter()
    x = h = T.matrix("x")
    parameters = [symgraph.shared(np.eye(32, dtype="float32")) for _ in range(int(layers))]
    for w in parameters:
        h = h + T.tanh(T.dot(h, w)) / 8
    loss = T.mean(h**2)
    updates = [(w, w - 0.01 * g) for w, g in zip(parameters, symgraph.grad(loss, parameters), strict=True)]
    symgraph.function([x], loss, updates=updates)(np.ones((16, 32), "float32"))
    return time.perf_counter() - start


def cold(*arguments):
    with tempfile.TemporaryDirectory() as cache:
        return child(*arguments, cache=cache)


def import_seconds(statement):
    program = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    return min(float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(9))


def call_seconds():
    import symgraph
    import symgraph.tensor as T

    x, y = T.dvector("x"), T.dvector("y")
    names = {"f": symgraph.function([x, y], x + y), "add": np.add, "a": np.ones(8)}
    return [min(timeit.repeat(f"{f}(a, a)", globals=names, number=100_000, repeat=7)) / 100_000 for f in ("f", "add")]


def show(measure, ours, reference, theirs, unit):
    print(
        f"{measure:28}{ours:9.3g} {unit:3}{reference:>18}{theirs:9.3g} {unit:3}  ratio {ours / theirs:.2f}", flush=True
    )


def main():
    ours, theirs = call_seconds()
    show("trivial call", ours * 1e6, "np.add", theirs * 1e6, "us")
    for statement in ("import symgraph", "import symgraph.tensor"):
        show(statement, import_seconds(statement), "import numpy", import_seconds("import numpy"), "s")
    for workload in WORKLOADS:
        with tempfile.TemporaryDirectory() as cache:
            warm = min(child("first_result", "symgraph", workload, cache=cache) for _ in range(3))
        show(f"warm start, {workload}", warm, "JAX, cold", child("first_result", "jax", workload), "s")
    for workload in ("mlp", "lstm", "cnn"):
        ours, theirs = (child("peak_megabytes", name, workload) for name in ("symgraph", "jax"))
        show(f"peak memory, {workload}", ours, "JAX", theirs, "MB")
    for layers in (20, 200):
        large, small = cold("unrolled_compile", 10 * layers), cold("unrolled_compile", layers)
        show(f"compile {10 * layers} layers", large, f"{layers} layers", small, "s")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        measurements = {function.__name__: function for function in (first_result, peak_megabytes, unrolled_compile)}
        print(measurements[sys.argv[1]](*sys.argv[2:]))
    else:
        main()
