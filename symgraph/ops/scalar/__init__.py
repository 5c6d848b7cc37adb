"""The table of scalar functions. Importing it fills `elemwise.SCALARS`."""

from symgraph.ops.scalar import arithmetic, casts, logic, special, transcendental
