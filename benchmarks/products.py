"""Times the runtime's matrix product beside NumPy's BLAS: `python benchmarks/products.py [--dtype float64]`.

Both write into an existing array and are called from Python, so small shapes include a call's overhead. The two
take turns, with a pause in which the other's threads fall asleep. Each figure is the best of the rounds' medians.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import time

import numpy as np

from symgraph.backends.c import native
from symgraph.backends.c.machine import thread_count
from symgraph.backends.c.runtime import load_runtime
from symgraph.backends.c.toolchain import compile_library

# c[m, n] = a[m, k] b[k, n]. In a layout, N is row-major and T is transposed: first a, then b.
CASES = [
    *((size, size, size, "NN") for size in (16, 32, 64, 100, 128, 256, 512, 1000, 1024, 2048)),
    *((size, size, size, layout) for size in (64, 256, 1024) for layout in ("NT", "TN", "TT")),
    # A dense layer or a recurrent step, then its two gradients.
    *((256, 512, 784, "NN"), (256, 784, 512, "NT"), (784, 512, 256, "TN")),
    *((256, 10, 512, "NN"), (256, 512, 10, "NT"), (512, 10, 256, "TN")),
    *((64, 1024, 256, "NN"), (64, 256, 1024, "NT"), (256, 1024, 64, "TN"), (256, 1024, 3200, "TN")),
    *((8, 512, 128, "NN"), (8, 128, 512, "NT"), (128, 512, 8, "TN")),
    # One image of a convolution, then its two gradients.
    *((32, 144, 288, "NN"), (32, 288, 144, "NT"), (288, 144, 32, "TN"), (32, 676, 9, "NN")),
    # Vectors.
    *((1, 128, 128, "NN"), (1, 1024, 256, "NN"), (1, 2048, 2048, "NN"), (2048, 1, 2048, "NN"), (1000, 1, 20, "NN")),
    *((20, 1, 1000, "TN"), (1024, 1024, 1, "NN")),
]
PROGRAM = """
void multiply(sg_call *call) {
    const i64 *s = call->sizes;
    char *a = call->arrays[0], *b = call->arrays[1], *c = call->arrays[2];
    sg_product product = {s[0], s[1], s[2], a, s[3], s[4], b, s[5], s[6], c, s[1]};
    call->runtime->product_TYPE(call, &product, 1);
}
"""
BLAS_THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
PAUSE_SECONDS = 0.15  # OpenBLAS's threads spin for about 0.1 s


def median_seconds(function, arguments, budget):
    function(*arguments)
    start = time.perf_counter()
    function(*arguments)
    calls = max(1, int(1e-4 / (time.perf_counter() - start)))
    times = []
    while len(times) < 3 or time.perf_counter() < start + budget:
        before = time.perf_counter()
        for _ in range(calls):
            function(*arguments)
        times.append((time.perf_counter() - before) / calls)
    return statistics.median(times)


def measure(library, case, options):
    """Seconds for one product: ours, and NumPy's."""
    m, n, k, layout = case
    rng = np.random.default_rng(0)
    a = np.asarray(rng.standard_normal((m, k)), options.dtype, order="F" if layout[0] == "T" else "C")
    b = np.asarray(rng.standard_normal((k, n)), options.dtype, order="F" if layout[1] == "T" else "C")
    c = np.empty((m, n), options.dtype)
    flat = a.ravel("K"), b.ravel("K"), c
    inputs = [(array.dtype, array.shape, array is c) for array in flat]
    sizes = [m, n, k, *(stride // a.itemsize for stride in a.strides + b.strides)]
    entry = load_runtime().Entry(
        library.address("multiply"), library, inputs, [], sizes, 0, 0, 1, options.threads, False
    )
    assert entry(*flat) == []
    np.testing.assert_allclose(c, a @ b, atol=20 * k * np.finfo(c.dtype).eps)

    ours, theirs = [], []
    for _ in range(options.rounds):
        time.sleep(PAUSE_SECONDS if options.threads > 1 else 0)
        ours.append(median_seconds(entry, flat, options.seconds))
        theirs.append(median_seconds(np.matmul, (a, b, c), options.seconds))
    return min(ours), min(theirs)


def report(options):
    source = (native.FOLDER / "program.h").read_text() + PROGRAM.replace("TYPE", "f" + options.dtype[-2:])
    library = compile_library([source])
    print(f"\n{options.dtype}, {options.threads} threads, {load_runtime().variants()[0]}; NumPy {np.__version__}\n")
    print("| m | n | k | layout | ours, µs | ours, GFLOP/s | NumPy, GFLOP/s | NumPy's time / ours |")
    print("|---|---|---|---|---|---|---|---|")
    ratios = []
    for case in options.case or CASES:
        ours, theirs = measure(library, case, options)
        work = 2e-9 * math.prod(case[:3])
        ratios.append(theirs / ours)
        cells = [
            *map(str, case),
            f"{ours * 1e6:.1f}",
            f"{work / ours:.1f}",
            f"{work / theirs:.1f}",
            f"{ratios[-1]:.2f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")


def parse_case(text):
    m, n, k, layout = text.split(",")
    return int(m), int(n), int(k), layout.upper()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--threads", type=int, help="default: one table for one thread, and one for all")
    parser.add_argument("--case", type=parse_case, action="append", metavar="M,N,K,LAYOUT", help="may be repeated")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.03, help="for each side, in each round")
    options = parser.parse_args()
    for threads in [options.threads] if options.threads else sorted({1, thread_count()}):
        limits = dict.fromkeys(BLAS_THREAD_VARIABLES, str(threads))
        if options.threads and limits.items() <= os.environ.items():
            report(options)
        else:  # a BLAS reads its thread count when it is loaded
            subprocess.run([sys.executable, *sys.argv, f"--threads={threads}"], env=os.environ | limits, check=True)


if __name__ == "__main__":
    main()
