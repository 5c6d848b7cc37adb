"""Runs a graph as compiled segments, with steps on the host between them."""
