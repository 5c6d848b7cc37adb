"""The table of scalar functions. Importing it fills `elemwise.SCALARS`."""

from symgraph.ops.scalar import (
    arithmetic,
    bessel_scaled,
    casts,
    gamma,
    gamma_rises,
    logic,
    norm_slopes,
    random,
    special,
    stable,
    transcendental,
)

__all__ = [
    "arithmetic",
    "bessel_scaled",
    "casts",
    "gamma",
    "gamma_rises",
    "logic",
    "norm_slopes",
    "random",
    "special",
    "stable",
    "transcendental",
]
