"""Peak memory of causal attention over a long sequence, with its gradient: 8 heads of 64, in float32. It needs Linux.

One table of scores for 8,192 positions has 2.1 GB, so the figure shows whether any is stored.
"""

import argparse

import numpy as np
from model_engines import ModelGraph
from models import long_attention
from run import resident


def check(work, gradients):
    """Only the last query sees the last key and value, so one row of scores gives the last row of each gradient."""
    for head in range(work.params["q"].shape[1]):
        q, k, v = (work.params[name][0, head].astype("float64") for name in "qkv")
        scale = q.shape[1] ** -0.5
        weights = np.exp(k @ q[-1] * scale)
        weights /= weights.sum()
        d_output = 2 * (weights @ v - work.data["target"][0, head, -1])
        d_scores = weights * ((v - weights @ v) @ d_output) * scale
        for ours, truth in zip(gradients, (d_scores @ k, d_scores[-1] * q[-1], weights[-1] * d_output), strict=True):
            np.testing.assert_allclose(ours[0, head, -1], truth, atol=1e-3 * abs(truth).max())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--mode", default="fast_run")
    args = parser.parse_args()
    work, adapter = long_attention(np.random.default_rng(0), args.length), ModelGraph("symgraph")
    before = resident("VmRSS")
    with adapter.lib.config.change_flags(floatX="float32", mode=args.mode):
        step = adapter.build(work)
    for _ in range(2):  # the second call finds whatever the first has kept
        check(work, step()[1:])
    peak = resident("VmHWM")
    print(
        f"attention over {args.length:,} positions with its gradient: {peak / 1e6:.0f} MB at the process's peak, "
        f"{(peak - before) / 1e6:.0f} MB above the imports and the inputs"
    )


if __name__ == "__main__":
    main()
