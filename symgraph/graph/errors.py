"""Wording that errors share: which variable, and which line of the user's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from symgraph.graph.origin import Origin, current_origin
from symgraph.graph.variable import Constant, Variable

if TYPE_CHECKING:
    from symgraph.graph.op import Apply


class MissingInputError(Exception):
    """A graph needs a variable that was not given as an input."""


def describe(variable: Variable) -> str:
    """A few words that let the user recognise a variable."""
    # An unnamed view of a named variable is, to the user, that variable.
    source = variable
    while source.name is None and source.owner is not None and source.owner.primitive.is_relabelling:
        source = source.owner.inputs[0]
    if source.name is not None:
        return repr(source.name)
    if isinstance(source, Constant):
        return f"the constant {source!r}"
    if source.owner is None:
        kind = "random state" if getattr(source.tag, "is_rng", False) else "unnamed"
        return f"<{kind}, made at {source.origin.location}>" if source.origin.frames else f"an unnamed {source.type}"
    origin = source.owner.origin
    return f"the result of {origin.call or source.owner.op}" + (f" at {origin.location}" if origin.frames else "")


def locate(origin: Origin) -> str:
    """Lines to append to a message, which show the user's source."""
    lines = []
    for depth, location in enumerate(origin.stack[:3]):
        lead = "called from" if depth else "in the gradient of" if origin.gradient else "at"
        lines.append(f"\n  {lead} {location.filename}:{location.lineno}" + ("" if depth else in_scope(origin.scope)))
        if location.text:
            lines.append(f"\n    {location.text.strip()}")
    return "".join(lines)


def at_caller(message: str) -> str:
    """The message, followed by the user's line that is being run."""
    return message + locate(current_origin())


def in_scope(scope: str) -> str:
    """Words to append to a place. Users' text cannot break the line."""
    return ", scope " + "".join(c if c.isprintable() else " " for c in scope) if scope else ""


def blame(error: Exception, node: Apply, shapes: Sequence[Any]) -> None:
    """Add to `error` the user's line for `node` and its inputs' shapes. The innermost node wins."""
    if hasattr(error, "symgraph_origin"):
        return
    error.symgraph_origin = node.origin  # type: ignore[attr-defined]
    context = locate(node.origin)
    # Equal expressions fail alike, so the others need the same fix.
    places = list(dict.fromkeys(str(origin.location) for origin in node.origin.alternatives))
    if len(places) > 1:
        context += f"\n  which is also computed at {', '.join(places[1:4])}{', ...' * (len(places) > 4)}"
    context += _given(node, shapes)
    if len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (error.args[0] + context,)
    else:
        error.add_note(context.lstrip("\n"))


def _given(node: Apply, shapes: Sequence[Any]) -> str:
    lines = ""
    for variable, shape in list(zip(node.inputs, shapes, strict=True))[:6]:
        is_ours = isinstance(variable, Constant) or (variable.owner and variable.owner.origin[:-1] == node.origin[:-1])
        if variable.ndim or not is_ours:
            lines += f"\n  {node.op} was given {describe(variable)}: {variable.dtype} of shape {shape}"
    return lines


def blame_call(error: ValueError, node: Apply, nodes: Sequence[Apply], shapes: Mapping[Variable, Any]) -> None:
    """If `node` is an inner step of a call such as `einsum`, lead its blamed error with the operands of that call.

    The step's own inputs have been transposed and reshaped, so the user would not recognise them.
    """
    origin = node.origin
    if type(error) is not ValueError or getattr(error, "symgraph_origin", None) is not origin:
        return
    error.symgraph_origin = origin._replace()  # type: ignore[attr-defined]  # so that no enclosing graph does it again
    if origin.gradient or not origin.serial or node.primitive.graphs or node.primitive.is_foreign:
        return
    steps = [step for step in nodes if step.origin.serial == origin.serial and not step.origin.gradient]
    if any(v.name is not None and v.owner in steps for v in node.inputs):
        return  # the call named this step's operand to explain the failure, as sparse operations do
    # What each step's results are made from, outside the call and from left to right.
    sources: dict[Variable, list[Variable]] = {}
    for step in steps:
        inputs = [] if step.primitive.reads_only_shape else step.inputs
        found = list(dict.fromkeys(source for v in inputs for source in sources.get(v, [v])))
        sources.update(dict.fromkeys(step.outputs, found))
    read = dict.fromkeys(source for found in reversed(sources.values()) for source in found)
    known: dict[Variable, Any] = {v: v.data.shape for v in read if isinstance(v, Constant)}
    known.update(shapes)
    operands = [v for v in read if v.ndim and v in known]
    if operands and {*operands} != {v for v in node.inputs if v.ndim}:
        listed = " and ".join(f"{describe(v)} of shape {known[v]}" for v in operands[:6])
        detail = str(error).removesuffix(_given(node, [known.get(v, ()) for v in node.inputs]))
        error.args = (f"{origin.call or 'The operator'} cannot take {listed}.\nIn one of its steps: {detail}",)
