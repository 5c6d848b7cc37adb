"""What a condition says of the values that it compares."""

from __future__ import annotations

from collections.abc import Callable

from symgraph.graph import Apply, Variable
from symgraph.graph.interval import ANYTHING, FINITE, INF, Interval, Numbers, limits
from symgraph.ops.scalar.arithmetic import abs_, sqr

# Where a transpose, or any other relabelling of axes, puts each axis of its input.
View = tuple[int | None, ...]
# A variable as the condition's elements line up with it: directly, or through one view.
Seen = tuple[Variable, View | None]
Facts = dict[Seen, Interval]

_MAX_TERMS = 32
_OPPOSITE = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "neq", "neq": "eq"}
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "neq": "neq"}


def view_of(node: Apply) -> View | None:
    """How a relabelling node moves the axes, or None if it leaves them where they are."""
    axes = node.reads[0].axes
    return None if axes == tuple(range(node.out.ndim)) else axes


def seen(variable: Variable, view: View | None) -> Seen:
    """`variable` under `view`, with its own relabelling peeled off as far as one view can say."""
    while (node := variable.owner) is not None and node.primitive.rearranges_axes:
        if view is None:
            view = view_of(node)
        elif view_of(node) is not None:
            break
        variable = node.inputs[0]
    return variable, view if variable.ndim else None


def facts_from(condition: Variable, truth: bool, range_of: Callable[[Variable], Interval], numbers: Numbers) -> Facts:
    """Intervals that hold at the elements where `condition` is `truth`."""
    facts: Facts = {}

    def learn(variable: Variable, view: View | None, interval: Interval) -> None:
        key = seen(variable, view)
        facts[key] = numbers.tightened(facts.get(key, ANYTHING).meet(interval), variable.dtype)
        node = key[0].owner
        if node is not None and node.op in (abs_, sqr) and interval.is_positive:
            learn(node.inputs[0], key[1], ANYTHING.without(0))
        if node is not None and node.op == abs_ and interval.hi < INF and node.out.dtype.is_float:
            learn(node.inputs[0], key[1], interval._replace(lo=-interval.hi, open_lo=interval.open_hi))

    terms = [(*seen(condition, None), truth)]
    for term, view, value in terms:
        node = term.owner
        name = node.primitive.scalar.name if node is not None and node.primitive.scalar else ""
        inputs = node.inputs if node is not None else []
        if name in _OPPOSITE:
            relation = name if value else _OPPOSITE[name]
            # Every comparison but != is false for a NaN.
            excludes_nan = value != (name == "neq")
            for x, y, read_as in ((inputs[0], inputs[1], relation), (inputs[1], inputs[0], _MIRRORED[relation])):
                other = range_of(y)
                if _is_exact(x, range_of(x)) and _is_exact(y, other):
                    if excludes_nan or not other.may_be_nan:
                        learn(x, view, _related(read_as, other)._replace(may_be_nan=not excludes_nan))
        elif name in ("isnan", "isinf"):
            if not value:
                learn(inputs[0], view, Interval() if name == "isnan" else FINITE._replace(may_be_nan=True))
        elif term.dtype == "bool" and (name in ("invert", "cast_bool") or name == ("and" if value else "or")):
            if len(terms) < _MAX_TERMS:
                terms += [(*seen(operand, view), value != (name == "invert")) for operand in inputs]
        elif name.startswith("cast_") and inputs[0].dtype == "bool":
            terms.append((*seen(inputs[0], view), value))
        else:
            learn(term, view, ANYTHING.without(0) if value else Interval(0.0, 0.0))
    return facts


def _is_exact(variable: Variable, interval: Interval) -> bool:
    """Whether floats can tell the values of this variable apart, which they cannot for large integers."""
    is_small = min(interval.magnitude, limits(variable.dtype).magnitude) < 2.0**53
    return variable.dtype.is_float or is_small or interval.magnitude == INF


def _related(relation: str, other: Interval) -> Interval:
    """The values that stand in `relation` to some value of `other`."""
    if relation in ("lt", "le"):
        return Interval(-INF, other.hi, open_hi=other.open_hi or relation == "lt")
    if relation in ("gt", "ge"):
        return Interval(other.lo, INF, open_lo=other.open_lo or relation == "gt")
    if relation == "eq":
        return other
    return Interval().without(other.lo) if other.lo == other.hi else Interval()
