"""What `nanguard.precision` adds to a long run: python benchmarks/precision.py [--module NAME] [workload ...]

Each workload runs under the guard for 20 calls. The table has the processor time of an ordinary call and
of a sampled one, the gap between samples that the guard settles on, and what a long run therefore costs. The last
column is the number of calls after which the early samples are paid for too, and the whole run is under 1.2 times.
"""

import argparse
import importlib
import itertools
import time

import numpy as np
from engines import Graph

import symgraph

BOUND = 1.2


def timed(call):
    start = time.process_time()
    call()
    return time.process_time() - start


def measure(work):
    with symgraph.config.change_flags({"mode": "nanguard", "floatX": "float32", "nanguard.precision": True}):
        step = Graph("symgraph").build(work)
    guard = next(cell.cell_contents.guard for cell in step.__closure__ if hasattr(cell.cell_contents, "guard"))
    plain = min(timed(step) for _ in range(20))
    guard.next_sample = guard._next_review = 0  # the first sample also paid for imports, so ask for another
    sample = timed(step) - plain
    return plain, sample, guard.sample_gap


def calls_to_break_even(plain, sample, gap):
    call = 1
    for samples in itertools.count(1):
        following = call + min(gap, max(3 * call, gap // 16))
        if (needed := samples * sample / ((BOUND - 1) * plain)) < following or samples > 1000:
            return max(needed, call)
        call = following


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--module", default="workloads")
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    workloads = importlib.import_module(args.module).WORKLOADS
    print(f"{'workload':18}{'call, ms':>10}{'sample, ms':>12}{'gap':>9}{'long run':>10}{'calls':>9}")
    for name in args.names or workloads:
        plain, sample, gap = measure(workloads[name](np.random.default_rng(0)))
        ratio, calls = 1 + sample / (gap * plain), calls_to_break_even(plain, sample, gap)
        print(f"{name:18}{plain * 1e3:10.3f}{sample * 1e3:12.1f}{gap:9,}{ratio:10.3f}{calls:9,.0f}", flush=True)


if __name__ == "__main__":
    main()
