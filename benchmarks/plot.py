"""Draws the tables that `run.py --json` wrote: plot.py PICTURE TABLE...

Each table gets a panel, under the name of its file.
"""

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
TITLES = {"models": "Whole models", "more_models": "More models", "main": "Small workloads", "other": "Other shapes"}


def draw(axes, title, rows):
    for colour, (peer, (label, marker)) in enumerate(PEERS.items()):
        points = [
            (row[peer]["step"] / row["symgraph"]["step"], place)
            for place, row in enumerate(rows.values())
            if {peer, "symgraph"} <= row.keys()
        ]
        if points:
            axes.scatter(*zip(*points, strict=True), label=label, marker=marker, color=f"C{colour}", s=28, zorder=2)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.set_xticks([0.5, 1, 2, 5, 10, 20, 50, 100])
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.grid(color="0.9")
    axes.set_title(title, loc="left", fontsize="medium")


def main(picture, *paths):
    tables = [json.loads(Path(path).read_text()) for path in paths]
    heights = [len(rows) for rows in tables]
    size = 8, 1 + 0.26 * (sum(heights) + len(heights))
    figure = plt.figure(figsize=size, layout="constrained")
    panels = figure.subplots(len(tables), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, path, rows in zip(panels, map(Path, paths), tables, strict=True):
        draw(axes, TITLES.get(path.stem, path.stem), rows)
    panels[-1].set_xlabel("Peer's time per step over symgraph's (right of the line, symgraph is faster)")
    marks = {mark.get_label(): mark for axes in panels for mark in axes.collections}
    figure.legend(handles=list(marks.values()), loc="outside upper center", ncols=len(PEERS), frameon=False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
