"""What the guard costs, on whole models and when it has to work: python benchmarks/guard.py [--quick] [-m gpt,decode]

Each figure stands beside the same step without the fault or without the guard, measured in the same run.
"""

import argparse
import os
import resource
import subprocess
import sys
import time

import models
import numpy as np

import symgraph
import symgraph.tensor as T


def seconds(call, repeats=1):
    """The best time of one call."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def report_of(function, *arguments):
    try:
        function(*arguments)
    except symgraph.NanGuardError as error:
        assert "unexplained" not in error.report.causes, error.report
        return error.report
    raise AssertionError("the guard did not stop")


def time_to_report(scale):
    """Six layers of 1,024 units on 4,096 rows: 100 MB of activations. One row's norm is 0, so its gradient fails."""
    rng, rows, width = np.random.default_rng(0), 4096 // scale, 1024 // scale
    x = T.fmatrix("x")
    weights = [symgraph.shared(rng.normal(0, width**-0.5, (width, width)).astype("float32")) for _ in range(6)]
    hidden = x
    for w in weights:
        hidden = T.tanh(T.dot(hidden, w))
    cost = T.sqrt((hidden**2).sum(axis=1)).mean()
    updates = [(w, w - np.float32(0.01) * g) for w, g in zip(weights, T.grad(cost, weights), strict=True)]
    step = symgraph.function([x], cost, updates=updates, mode="nanguard")
    batch = rng.normal(size=(rows, width)).astype("float32")
    clean = seconds(lambda: step(batch), 2)
    batch[7] = 0
    failing = seconds(lambda: report_of(step, batch))
    print(f"report with {6 * batch.nbytes / 1e6:.0f} MB of activations: {failing:.2f} s (a clean step: {clean:.2f} s)")


def peak_memory(size, fails):
    """In a process of its own: a co-occurrence model whose size-by-size scores overflow in one place, or do not."""
    rng = np.random.default_rng(0)
    codes = symgraph.shared(rng.uniform(0, 0.1, (size, 32)).astype("float32"), name="codes")
    cost = (T.exp(T.dot(codes, codes.T)) * np.float32(0.5)).sum(axis=1).mean()
    updates = [(codes, codes - np.float32(1e-6) * T.grad(cost, codes))]
    step = symgraph.function([], cost, updates=updates, mode="nanguard" if fails else "fast_run")
    before = peak_megabytes()
    if fails:
        values = codes.get_value()
        values[size // 2] = 3
        codes.set_value(values)
    elapsed = seconds(lambda: report_of(step) if fails else step())
    print(peak_megabytes() - before, elapsed)


def replay_memory(scale):
    size = 8000 // scale
    runs = [[sys.executable, __file__, "--memory", str(size), str(fails)] for fails in (0, 1)]
    (plain, _), (failing, elapsed) = (map(float, subprocess.check_output(run).split()) for run in runs)
    print(
        f"peak memory with a {size} x {size} intermediate: {failing:.0f} MB with a report ({elapsed:.1f} s), "
        f"{plain:.0f} MB unguarded, ratio {failing / plain:.2f}"
    )


def indexed_update(scale):
    def time_with(rows):
        table = symgraph.shared(np.ones((rows, 64), "float32"), name="table")
        chosen = T.ivector("chosen")
        updates = [(table, T.inc_subtensor(table[chosen], np.float32(-0.001) * table[chosen]))]
        step = symgraph.function([chosen], [], updates=updates, mode="nanguard")
        indices = np.random.default_rng(0).choice(rows, 100, replace=False).astype("int32")
        return seconds(lambda: step(indices), 500)

    rows = 1_000_000 // scale
    small, large = time_with(1000), time_with(rows)
    print(
        f"guarded 100-row update: {large * 1e6:.1f} us in {rows:,} rows, "
        f"{small * 1e6:.1f} us in 1,000, ratio {large / small:.2f}"
    )


def harmless_trips(scale):
    """A Huber loss on targets with gaps compares NaNs on every call, in elements that it then selects away."""
    rng, rows = np.random.default_rng(0), 2048 // scale
    data, targets = rng.normal(size=(rows, 256)).astype("float32"), rng.normal(size=(rows, 64)).astype("float32")
    targets[::3] = np.nan

    def time_in(mode):
        w = symgraph.shared(np.zeros((256, 64), "float32"), name="w")
        x, y = T.fmatrix("x"), T.fmatrix("y")
        error = abs(T.dot(x, w) - y)
        cost = T.switch(T.isnan(y), 0, T.switch(error < 1, 0.5 * error**2, error - 0.5)).mean()
        step = symgraph.function([x, y], cost, updates=[(w, w - np.float32(0.01) * T.grad(cost, w))], mode=mode)
        return seconds(lambda: step(data, targets), 30)

    print(f"a correct step that always trips: {time_in('nanguard') / time_in('fast_run'):.2f} times unguarded")


def serve_model(name, mode, clock):
    """In a process of its own: for each line of input, print a step's time and the peak memory so far."""
    symgraph.config.floatX = "float32"
    step, arguments = models.build(name, mode)
    clock = getattr(time, clock)
    for _ in range(3):
        step(*arguments)
    print("ready", flush=True)
    for _ in sys.stdin:
        calls, start = 0, clock()
        while clock() - start < 0.1:
            step(*arguments)
            calls += 1
        print((clock() - start) / calls, peak_megabytes(), flush=True)


def whole_model(name, rounds, cpu_time):
    """The two modes take turns, so that both meet the same noise. The time ratio is the median over those pairs."""
    flags = os.environ.get("SYMGRAPH_FLAGS", "") + ",threads=1" * cpu_time
    children = [
        subprocess.Popen(
            [sys.executable, __file__, "--serve", name, mode, "process_time" if cpu_time else "perf_counter"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"SYMGRAPH_FLAGS": flags.lstrip(",")},
        )
        for mode in ("fast_run", "nanguard")
    ]

    def measure(child):
        print(file=child.stdin, flush=True)
        return [float(word) for word in child.stdout.readline().split()]

    for child in children:
        assert child.stdout.readline() == "ready\n"
    times, memory = np.array([[measure(child) for child in children] for _ in range(rounds)]).transpose(2, 1, 0)
    for child in children:
        child.communicate()
    (plain, guarded), (plain_mb, guarded_mb) = 1e3 * np.median(times, axis=1), memory[:, -1]
    print(
        f"{name:17}{plain:10.4g}{guarded:10.4g}{np.median(times[1] / times[0]):7.2f}"
        f"{plain_mb:10.0f}{guarded_mb:10.0f}{guarded_mb / plain_mb:7.2f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that it runs")
    parser.add_argument("--memory", nargs=2, type=int, help=argparse.SUPPRESS)
    parser.add_argument("-m", "--models", help=f"only these whole models, out of {','.join(models.MODELS)}")
    parser.add_argument("--cpu-time", action="store_true", help="time whole models on one thread, for a busy machine")
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve_model(*args.serve)
    if args.memory:
        return peak_memory(*args.memory)
    # The children go first, since a child's peak memory starts from that of its parent.
    print(f"{'':17}{'plain ms':>10}{'guarded':>10}{'ratio':>7}{'plain MB':>10}{'guarded':>10}{'ratio':>7}")
    for name in args.models.split(",") if args.models else ["hierarchical"] if args.quick else models.MODELS:
        whole_model(name, 3 if args.quick else 11, args.cpu_time)
    for benchmark in () if args.models else (replay_memory, time_to_report, indexed_update, harmless_trips):
        benchmark(8 if args.quick else 1)


if __name__ == "__main__":
    main()
