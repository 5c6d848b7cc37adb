"""The back ends, and the choice between them."""

from __future__ import annotations

from symgraph.backends.interface import Executable, Options
from symgraph.backends.reference import Interpreter
from symgraph.graph import Graph


def make_executable(graph: Graph, options: Options, target: str) -> Executable:
    """Prepare `graph` to run on `target`: "numpy", "c", "cuda" or "cudaN"."""
    if target == "numpy":
        return Interpreter(graph, options)
    # Imported here, so that `import symgraph` is quick and NumPy works where these cannot.
    if target != "c":
        from symgraph.backends.cuda.executable import GpuExecutable

        return GpuExecutable(graph, options, target)
    from symgraph.backends.c.device import CpuDevice, warn_of_fallback
    from symgraph.backends.c.toolchain import ToolchainError
    from symgraph.backends.plan.executor import make_plan

    try:
        device = CpuDevice()
    except ToolchainError as error:
        warn_of_fallback(str(error))
        return Interpreter(graph, options)
    return make_plan(graph, options, device)
