"""The table of scalar functions. Importing it fills `elemwise.SCALARS`."""

from symgraph.ops.scalar import arithmetic, casts, gamma, logic, random, special, stable, transcendental

__all__ = ["arithmetic", "casts", "gamma", "logic", "random", "special", "stable", "transcendental"]
