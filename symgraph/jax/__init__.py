"""Explains a NaN or an Inf that a JAX function produces.

`tracing` gets the call's jaxpr from JAX, `importing` turns that into a graph by the rules in `primitives`, and
`explaining` hands the graph to the guard.
"""

import importlib.util as _util

if _util.find_spec("jax") is None:
    raise ImportError(
        "symgraph.jax needs JAX, which the extra symgraph[jax] brings. Run: pip install 'jax>=0.10.2,<0.11'"
    )

from symgraph.jax.explaining import checked, explain

__all__ = ["checked", "explain"]
