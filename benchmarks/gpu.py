"""GPU kernels beside a device-to-device copy, torch.compile and JAX, and the cost of the guard.

    python benchmarks/gpu.py [--rows 16384] [--columns 4096] [CASE...]

Data is float32 and stays on the device. A time is the median, over rounds that alternate between the contenders, of
the wall-clock time per call in a run of calls that ends with a wait for the device. "of copy" is the rate at which a
case moves the bytes that it must read and write, as a share of the copy's. Each result is checked against NumPy first.
"""

import argparse
import importlib
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import symgraph
import symgraph.tensor as T
from symgraph.backends.cuda.device import get_device
from symgraph.backends.cuda.toolkit import CudaUnavailableError

TARGET_SHARE_OF_COPY = 0.85
TARGET_GUARD_COST = 1.10


class Case(NamedTuple):
    formula: Callable  # (a module with NumPy's names, *matrices)
    inputs: int


def softmax(xp, x):
    e = xp.exp(x - xp.max(x, axis=1, keepdims=True))
    return e / xp.sum(e, axis=1, keepdims=True)


def layer_norm(xp, x):
    centred = x - xp.mean(x, axis=1, keepdims=True)
    return centred / xp.sqrt(xp.mean(centred * centred, axis=1, keepdims=True) + 1e-5)


CASES = {
    "axpy": Case(lambda xp, x, y: 2.5 * x + y, 2),
    "gelu": Case(lambda xp, x: 0.5 * x * (1 + xp.tanh(0.7978846 * (x + 0.044715 * x * x * x))), 1),
    "adam_step": Case(lambda xp, w, m, v: w - 0.001 * m / (xp.sqrt(v * v) + 0.1), 3),
    "sum_of_squares": Case(lambda xp, x: xp.sum(x * x), 1),
    "row_sums": Case(lambda xp, x: xp.sum(x * x, axis=1), 1),
    "column_sums": Case(lambda xp, x: xp.sum(x * x, axis=0), 1),
    "softmax": Case(softmax, 1),
    "layer_norm": Case(layer_norm, 1),
}


class Contender(NamedTuple):
    call: Callable
    to_host: Callable = np.asarray


def with_symgraph(case, arrays, mode):
    result = case.formula(T, *map(symgraph.shared, arrays))
    function = symgraph.function([], symgraph.Out(result, on_device=True), mode=mode)
    if not hasattr(function(), "__cuda_array_interface__"):
        sys.exit("symgraph's result is not on the GPU, so there is nothing to time.")
    return Contender(function)


class TorchNames:
    """torch, whose `max` along an axis also gives indices."""

    def __init__(self, torch):
        self.exp, self.tanh, self.sqrt = torch.exp, torch.tanh, torch.sqrt
        self.sum, self.mean, self.max = torch.sum, torch.mean, torch.amax


def with_torch(torch, case, arrays):
    torch.compiler.reset()
    names, tensors = TorchNames(torch), [torch.from_numpy(array).cuda() for array in arrays]
    compiled = torch.compile(lambda *matrices: case.formula(names, *matrices), fullgraph=True, dynamic=False)
    return Contender(lambda: compiled(*tensors), lambda result: result.cpu().numpy())


def with_jax(jax, case, arrays):
    placed = [jax.device_put(array) for array in arrays]
    compiled = jax.jit(lambda *matrices: case.formula(jax.numpy, *matrices))
    return Contender(lambda: compiled(*placed))


def find_peers():
    """The peers that are installed and see a GPU."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    candidates = {
        "torch.compile": ("torch", lambda torch: torch.cuda.is_available(), with_torch),
        "JAX": ("jax", lambda jax: jax.default_backend() == "gpu", with_jax),
    }
    peers = {}
    for name, (package, sees_gpu, prepare) in candidates.items():
        try:
            module = importlib.import_module(package)
        except ImportError:
            print(f"{name}: not installed")
            continue
        print(f"{name}: {module.__version__}{'' if sees_gpu(module) else ', which sees no GPU'}")
        if sees_gpu(module):
            peers[name] = (prepare, module)
    return peers


def seconds_per_call(device, calls, options):
    times = {name: [] for name in calls}
    for _ in range(1 + options.rounds):  # the first warms up
        for name, call in calls.items():
            device.synchronize()
            start = time.perf_counter()
            for _ in range(options.calls):
                result = call()
            if hasattr(result, "block_until_ready"):  # JAX may not have launched it yet
                result.block_until_ready()
            device.synchronize()
            times[name].append((time.perf_counter() - start) / options.calls)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def measure(device, case, matrices, peers, copy, options):
    """Each contender's time, and the bytes that the case must move."""
    arrays = matrices[: case.inputs]
    contenders = {mode: with_symgraph(case, arrays, mode) for mode in ("fast_run", "nanguard")}
    contenders |= {name: prepare(module, case, arrays) for name, (prepare, module) in peers.items()}
    expected = case.formula(np, *(array.astype("float64") for array in arrays))
    for name, contender in contenders.items():
        result = contender.to_host(contender.call())
        if result.shape != expected.shape or not np.allclose(result, expected, rtol=1e-4, atol=1e-5):
            sys.exit(f"{name} gives a wrong result.")
    calls = {"copy": copy} | {name: contender.call for name, contender in contenders.items()}
    return seconds_per_call(device, calls, options), sum(array.nbytes for array in arrays) + 4 * expected.size


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rows", type=int, default=16384)
    parser.add_argument("--columns", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--calls", type=int, default=20, help="calls in each run")
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    if min(options.rows, options.columns, options.rounds, options.calls) < 1:
        parser.error("sizes and counts must be at least 1")
    return options


def main():
    options = parse_arguments()
    symgraph.config.device, symgraph.config.floatX = "cuda", "float32"
    try:
        device = get_device()
    except CudaUnavailableError as error:
        sys.exit(str(error))
    print(f"{device}, matrices of {options.rows} x {options.columns}")
    peers = find_peers()
    matrices = list(np.random.default_rng(0).standard_normal((3, options.rows, options.columns), "float32"))
    size = matrices[0].nbytes
    source, target = device.pool.allocate(size), device.pool.allocate(size)

    def copy():
        with device:
            device.driver.memcpy_dtod(target.address, source.address, size)

    headings = ["symgraph us", "copy GB/s", "of copy", "guard / plain", *(f"{name} / ours" for name in peers)]
    widths = [len(heading) + 3 for heading in headings]
    print("\n" + " " * 16 + "".join(map(str.rjust, headings, widths)))
    misses = []
    for name in options.cases or CASES:
        times, moved = measure(device, CASES[name], matrices, peers, copy, options)
        ours, copy_rate = times["fast_run"], 2 * size / times["copy"]
        share, guard = moved / ours / copy_rate, times["nanguard"] / ours
        cells = [f"{ours * 1e6:.0f}", f"{copy_rate / 1e9:.0f}", f"{share:.0%}", f"{guard:.2f}"]
        cells += [f"{times[peer] / ours:.2f}" for peer in peers]
        print(name.ljust(16) + "".join(map(str.rjust, cells, widths)))
        missed = {
            f"under {TARGET_SHARE_OF_COPY:.0%} of the copy's bandwidth": share < TARGET_SHARE_OF_COPY,
            f"the guard costs over {TARGET_GUARD_COST - 1:.0%}": guard > TARGET_GUARD_COST,
            "slower than torch.compile": times.get("torch.compile", ours) < ours,
        }
        misses += [f"  {name}: {text}" for text, holds in missed.items() if holds]
    print("\n".join(["\nTargets missed:", *misses]) if misses else "\nNo target that was measured was missed.")


if __name__ == "__main__":
    main()
