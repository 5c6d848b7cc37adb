"""Nanoseconds per element of scalar functions, beside NumPy and SciPy: `python benchmarks/functions.py [names]`.

Each figure is the least CPU time of several runs on one thread, over 16,384 elements, which stay in the cache.
"""

import sys
import time

import numpy as np
import scipy.special as special

import symgraph
import symgraph.tensor as T

SIZE = 16_384
REAL, POSITIVE = (-5, 5), (0.05, 20)
# Ours, the peer, and the range of each argument.
FUNCTIONS = {
    "exp": (T.exp, np.exp, REAL),
    "log": (T.log, np.log, POSITIVE),
    "erf": (T.erf, special.erf, REAL),
    "erfc": (T.erfc, special.erfc, REAL),
    "erfcx": (T.erfcx, special.erfcx, REAL),
    "gelu": (lambda x: x * (1 + T.erf(x * 0.5**0.5)) / 2, lambda x: x * special.ndtr(x), REAL),
    "gammaln": (T.gammaln, special.gammaln, POSITIVE),
    "gammaln<0": (T.gammaln, special.gammaln, (-30, 0)),
    "psi": (T.psi, special.psi, POSITIVE),
    "tri_gamma": (T.tri_gamma, lambda x: special.zeta(2, x), POSITIVE),
    "sin": (T.sin, np.sin, REAL),
    "cos": (T.cos, np.cos, REAL),
    "tan": (T.tan, np.tan, REAL),
    "arcsin": (T.arcsin, np.arcsin, (-1, 1)),
    "arctan2": (T.arctan2, np.arctan2, REAL, REAL),
    "pow": (T.pow, np.power, POSITIVE, REAL),
}


def nanoseconds(function, values):
    function(*values)
    times = []
    for _ in range(5):
        start = time.process_time()
        for _ in range(10):
            function(*values)
        times.append(time.process_time() - start)
    return min(times) / 10 / SIZE * 1e9


def main():
    rng = np.random.default_rng(0)
    print(f"{'':10}{'float32':>9}{'peer':>9}{'float64':>9}{'peer':>9}")
    for name in sys.argv[1:] or FUNCTIONS:
        ours, peer, *ranges = FUNCTIONS[name]
        times = []
        for dtype in ("float32", "float64"):
            inputs = [T.vector(dtype=dtype) for _ in ranges]
            values = [rng.uniform(*limits, SIZE).astype(dtype) for limits in ranges]
            with symgraph.config.change_flags(threads=1, floatX=dtype):
                times += [nanoseconds(symgraph.function(inputs, ours(*inputs)), values), nanoseconds(peer, values)]
        print(f"{name:10}" + "".join(f"{figure:9.2f}" for figure in times), flush=True)


if __name__ == "__main__":
    main()
