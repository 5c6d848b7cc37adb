"""What a guard report costs at real size, beside the step that it explains.

    python benchmarks/reports.py [model | loops] [--small]

`model` is distilgpt2 with Adam, from `examples/language_model.py`. `loops` are scans of 30,000 steps with their
gradients. The time of a report is that of the whole failing call, with an empty compile cache. Its bound is 5 steps
plus 2 s. Memory is the process's peak resident size, which needs Linux, and its bound is 1.3 times that of a step.
"""

import argparse
import contextlib
import gc
import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import symgraph
import symgraph.guard
import symgraph.tensor as T

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import language_model as example  # noqa: E402

STEPS = 30_000


@contextlib.contextmanager
def changed(array, index, value):
    """An argument or a shared variable, with some elements changed for a while."""

    def exchange(new):
        data = array if isinstance(array, np.ndarray) else array.get_value()
        old, data[index] = np.copy(data[index]), new
        if data is not array:
            array.set_value(data)
        return old

    old = exchange(value)
    yield
    exchange(old)


def model(options):
    """The function, sound arguments, and the faults by name."""
    rng, (gate, cap, scale) = np.random.default_rng(0), T.scalars("gate", "cap", "scale")

    class Fragile(example.GPT2):
        """With a few more terms, in which faults can be born."""

        def block(self, x, layer):
            if layer == 1:
                self.penalty = 1e-6 * T.sqrt((gate * x**2).sum(axis=-1)).mean()
            if layer == 3:
                x = T.switch(x < cap, x, 0.5 * x) * T.sqrt(1 + scale * x)
            return super().block(x, layer)

    if options.small:
        weights, heads, text = example.random_weights(rng, 4, 256, 20_000, 256), 4, rng.integers(20_000, size=9999)
    else:
        weights, heads, encode = example.download("distilbert/distilgpt2")
        text = encode(example.manual())
    network = Fragile(weights, heads)
    del weights
    tokens, counts = T.imatrix("tokens"), T.matrix("counts")
    loss = network.loss(tokens, counts) + network.penalty
    updates = example.adam(loss, list(network.parameters.values()), 1e-5)
    train = symgraph.function([tokens, counts, gate, cap, scale], loss, updates=updates, mode="nanguard")
    state = {variable.name: variable for variable in updates}
    arguments = [*example.batch(rng, np.array(text, "int32"), options.batch, options.length)]
    arguments += [np.array(value, "float32") for value in (1, 1e4, 0)]
    faults = {
        "data": (arguments[1], (0, 5), np.nan),
        "empty batch": (arguments[1], ..., 0),
        "weight": (state["h.3.mlp.c_fc.weight"], (5, 7), np.nan),
        "forward": (arguments[4], ..., 1),
        "finite outputs": (arguments[3], ..., np.nan),
        "huge weight": (state["h.3.ln_2.weight"], 5, 1e30),
        "gradient": (arguments[2], ..., 0),
        "optimiser": (state["h.2.mlp.c_fc.weight.v"], (5, 7), -1),
        "optimiser, table": (state["wte.weight.v"], (19_000, 7), -1),
    }
    return train, arguments, faults


def loops(options):
    rng, width = np.random.default_rng(0), 32
    w = symgraph.shared((0.5 * np.linalg.qr(rng.normal(size=(width, width)))[0]).astype("float32"), "w")
    x, floor, leak = T.matrix("x"), T.vector("floor"), T.scalar("leak")

    def step(row, lowest, h):
        return leak * h + 0.1 * T.tanh(T.dot(h, w) + row) / T.sqrt(lowest + (h**2).mean() / (1 + (h**2).mean()))

    def linear(row, h):
        return leak * h + row

    states, _ = symgraph.scan(step, sequences=[x, floor], outputs_info=T.zeros_like(x[0]))
    totals, _ = symgraph.scan(linear, sequences=states, outputs_info=T.zeros_like(x[0]))
    loss = abs(totals).mean()
    train = symgraph.function([x, floor, leak], loss, updates={w: w - 1e-3 * T.grad(loss, w)}, mode="nanguard")
    arguments = [rng.normal(size=(STEPS, width)).astype("float32"), np.ones(STEPS, "float32"), np.array(0.5, "float32")]
    faults = {
        "data, early": (arguments[0], (100, 3), np.nan),
        "data, late": (arguments[0], (STEPS - 100, 3), np.nan),
        "root, middle": (arguments[1], STEPS // 2, -2),
        "slow growth": (arguments[2], ..., 1.004),
        "gradient": (w, ..., 100 * w.get_value()),
    }
    return train, arguments, faults


@contextlib.contextmanager
def empty_cache():
    with tempfile.TemporaryDirectory() as cache, symgraph.config.change_flags(base_compiledir=cache):
        yield


def measured(call, clock):
    """Seconds, and the peak resident megabytes."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    start = clock()
    call()
    seconds = clock() - start
    return seconds, int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def describe(report, in_full):
    if report is None or in_full:
        return f"\n{report}"
    return f"{report.phase}: {report.variable or report.op} {report.scope} {report.scan_steps or ''}"


def run(workload, options):
    symgraph.config.floatX = "float32"
    warnings.simplefilter("ignore", symgraph.guard.NanGuardWarning)
    clock = (lambda: time.process_time() + sum(os.times()[2:4])) if options.cpu_time else time.perf_counter
    symgraph.config.nanguard.action, symgraph.config.nanguard.max_skips = "skip", 1000
    train, arguments, faults = {"model": model, "loops": loops}[workload](options)
    steps = [measured(lambda: train(*arguments), clock) for _ in range(4)][1:]
    step, memory = np.median(steps, axis=0)
    print(f"\n{workload}: a step takes {step:.3f} s and {memory:.0f} MB, so a report may take {5 * step + 2:.1f} s")
    print(f"{'fault':18}{'seconds':>8}{'of bound':>10}{'memory':>8}{'repeat, in steps':>18}  found")
    for name, fault in faults.items():
        if options.fault and name not in options.fault:
            continue
        with changed(*fault), empty_cache():
            # A fault that looks like the last one is explained only when its report is read.
            seconds, peak = measured(lambda: (train(*arguments), train.guard.report), clock)
            found = describe(train.guard.report, options.show)
            repeat = min(measured(lambda: train(*arguments), clock)[0] for _ in range(2))
        ratios = f"{seconds / (5 * step + 2):10.2f}{peak / memory:8.2f}{repeat / max(step, 1e-3):18.2f}"
        print(f"{name:18}{seconds:8.2f}{ratios}  {found}", flush=True)
        for _ in range(2):  # the first takes its working memory again
            train(*arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", nargs="?", choices=["model", "loops"])
    parser.add_argument("--small", action="store_true", help="a model of 8 million random weights, with no download")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--fault", action="append", help="only this fault")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; use with one thread")
    parser.add_argument("--show", action="store_true", help="print the reports")
    options = parser.parse_args()
    if options.workload:
        return run(options.workload, options)
    for workload in ("model", "loops"):  # each in its own process, so that one's memory does not count for the other
        subprocess.run([sys.executable, __file__, workload, *sys.argv[1:]], check=True)


if __name__ == "__main__":
    main()
