"""Draws the tables that `run.py --json` wrote: plot.py PICTURE TABLE..."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import FormatStrFormatter, NullFormatter

PEERS = {
    "jax": ("JAX", "o"),
    "inductor": ("torch.compile", "s"),
    "torch": ("PyTorch", "^"),
    "pytensor": ("PyTensor", "D"),
}


def main(picture, *tables):
    rows = {name: row for table in tables for name, row in json.loads(Path(table).read_text()).items()}
    figure, axes = plt.subplots(figsize=(8, 1.2 + 0.26 * len(rows)), layout="constrained")
    for peer, (label, marker) in PEERS.items():
        points = [(row[peer] / row["symgraph"], place) for place, row in enumerate(rows.values()) if peer in row]
        if points:
            axes.scatter(*zip(*points, strict=True), label=label, marker=marker, s=28, zorder=2)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks([0.5, 1, 2, 5, 10, 20, 50, 100])
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.grid(color="0.9")
    axes.set_xlabel("Peer's time per step over symgraph's (right of the line, symgraph is faster)")
    figure.legend(loc="outside upper center", ncols=len(PEERS), frameon=False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
