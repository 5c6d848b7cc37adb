"""What surrounds the kernels: the call, the import, a warm start, peak memory, and how compile time grows.

With the argument `scaling`, only the last.
"""

import json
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
    """What one of the measurements below prints in a fresh process."""
    flags = "floatX=float32" + (f",base_compiledir={cache}" if cache else "")
    command = [sys.executable, __file__, *map(str, arguments)]
    env = {**os.environ, "SYMGRAPH_FLAGS": flags}
    env.pop("JAX_COMPILATION_CACHE_DIR", None)  # `make bench` sets it, and JAX is to start cold
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    done.check_returncode()
    return json.loads(done.stdout)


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


def compile_cost(kind, nodes):
    """CPU seconds from building the graph to its first result, the C compiler's included, and the peak megabytes."""
    from large_graphs import GRAPHS

    GRAPHS[kind](int(nodes))()
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return sum(u.ru_utime + u.ru_stime for u in usages), max(u.ru_maxrss for u in usages) / 1024


def compile_scaling():
    """Ten times the nodes should cost about ten times as much."""
    from large_graphs import GRAPHS

    for kind in GRAPHS:
        costs = [cold("compile_cost", kind, nodes) for nodes in (50_000, 5_000)]
        for measure, unit, large, small in zip(("time", "memory"), ("s", "MB"), *costs, strict=True):
            show(f"{kind}, {measure}", large, "5,000 nodes", small, unit)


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
    compile_scaling()


if __name__ == "__main__":
    if sys.argv[1:] == ["scaling"]:
        compile_scaling()
    elif len(sys.argv) > 1:
        measurements = {function.__name__: function for function in (first_result, peak_megabytes, compile_cost)}
        print(json.dumps(measurements[sys.argv[1]](*sys.argv[2:])))
    else:
        main()
