"""Finding the lines where float64 came into an expression."""

from __future__ import annotations

from symgraph.flags import config
from symgraph.graph.dtypes import FLOAT64
from symgraph.graph.errors import describe, locate
from symgraph.graph.shared import SharedVariable
from symgraph.graph.variable import Constant, Variable

_MOST_SOURCES = 3


def explain_widening(a: Variable, b: Variable) -> str:
    """Lines to append to a message that says that the types differ, if float64 came into a float32 program."""
    if FLOAT64 not in (a.dtype, b.dtype) or not (a.dtype.wider or b.dtype.wider) or config.floatX == FLOAT64:
        return ""
    return explain_float64(a if a.dtype == FLOAT64 else b)


def explain_float64(variable: Variable) -> str:
    """Lines to append to a message, one for each place where `variable` got its float64."""
    sources = sorted(_sources(variable), key=lambda source: not isinstance(source, SharedVariable))
    explanations = list(dict.fromkeys(map(_explain, sources)))
    more = len(explanations) - _MOST_SOURCES
    return "".join(explanations[:_MOST_SOURCES]) + (f"\nIt comes in at {more} more places." if more > 0 else "")


def _sources(variable: Variable) -> list[Variable]:
    """The float64 variables upstream, along float64 paths, that were not made from float64."""
    sources, seen, stack = [], {variable}, [variable]
    while stack:
        current = stack.pop()
        wide = _wide_operands(current)
        if not wide:
            sources.append(current)
        # An operand that the same call widened, to match another, is an effect and not a cause.
        wide = [v for v in wide if not _is_widened_for(v, current)] or wide
        stack += [v for v in reversed(wide) if v not in seen]
        seen.update(wide)
    return sources


def _wide_operands(variable: Variable) -> list[Variable]:
    return [v for v in variable.owner.inputs if v.dtype == FLOAT64] if variable.owner else []


def _is_widened_for(operand: Variable, result: Variable) -> bool:
    if operand.owner is None or result.owner is None or operand.owner.origin != result.owner.origin:
        return False
    return all(variable.dtype.wider is not None for variable in operand.owner.inputs)


def _explain(source: Variable) -> str:
    if source.owner is not None:
        node = source.owner
        dtypes = " and ".join(dict.fromkeys(v.dtype for v in node.inputs))
        what = f"where {node.origin.call or node.op} makes it from {dtypes}"
        advice = "Cast the result, or an integer operand, with .astype('float32')."
        return f"\nfloat64 comes in {what}:{locate(node.origin)}\n  {advice}"
    if isinstance(source, SharedVariable):
        what = f"the shared variable {describe(source)}"
        advice = (
            "Give it a float32 array. Since NumPy 2, a float32 array combined with a NumPy float64 scalar,"
            "\n  as in w / np.sqrt(n), is float64: put .astype('float32') last."
        )
    elif isinstance(source, Constant):
        what = describe(source)
        advice = "Write it as np.float32(...). With floatX=float32, a plain Python number does too."
    else:
        what = f"the input {describe(source)}"
        advice = "Declare it with dtype='float32', or set floatX=float32."
    return f"\nfloat64 comes in with {what}:{locate(source.origin)}\n  {advice}"
