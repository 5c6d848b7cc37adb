"""Wording that errors share: which variable, and which line of the user's."""

from __future__ import annotations

from collections.abc import Sequence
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
    for variable, shape in list(zip(node.inputs, shapes, strict=True))[:6]:
        is_ours = isinstance(variable, Constant) or (variable.owner and variable.owner.origin[:-1] == node.origin[:-1])
        if variable.ndim or not is_ours:
            context += f"\n  {node.op} was given {describe(variable)}: {variable.dtype} of shape {shape}"
    if len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (error.args[0] + context,)
    else:
        error.add_note(context.lstrip("\n"))
