"""Fills in a `Report` from causes and remedies: `faults` for a NaN or an Inf, and `precision` for a finite error.

`excerpts` shows the offending node's inputs and subgraph.
"""
