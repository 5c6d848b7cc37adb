"""Why a finite value is what it is: zero, out of range or huge. Follows it upstream, one op at a time.

For `log(w / total)` with a result of -inf, the walk starts at the quotient with the concern "exact". Only `w` is 0, so
it goes on to `w`, and so on until it meets an input or an op whose own rounding made the zero.
"""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

from symgraph.graph import Apply, Constant, Variable
from symgraph.graph.reads import Access
from symgraph.guard.explain.conditions import deciding_tests
from symgraph.guard.explain.matrices import matrix_result
from symgraph.guard.facts import Cause, Fact, Link, LoopGrowth
from symgraph.guard.naming import is_drawn
from symgraph.guard.replay.arithmetic import Wide
from symgraph.guard.replay.blocks import whole
from symgraph.guard.replay.hosts import stand_in_of
from symgraph.guard.replay.interpreter import Element, Frame
from symgraph.guard.trace.sources import Region, chosen_operands, copied_from, copies, operands, regions, state_number
from symgraph.ops.elemwise import Scalar
from symgraph.ops.linalg import Spectral
from symgraph.ops.normalizers import Softmax
from symgraph.ops.scalar.arithmetic import mul, sqr
from symgraph.ops.scalar.casts import CAST_OPS
from symgraph.ops.scalar.random import UNIFORM

# What is wrong with a value: that it is exactly what it is, too far down or up, or too far from or near to zero.
Concern = Literal["exact", "low", "high", "large", "small"]

_MOST_STEPS = 400
_ORDINARY = 30.0  # a magnitude that needs no explaining
SUMS = ("add", "sub")


class _Hop(NamedTuple):
    """What one op shows, and which operand to ask about next."""

    facts: tuple[Fact, ...] = ()
    onward: Element | None = None
    concern: Concern = "exact"
    also: Element | None = None  # a second operand that had to be 0 too


def follow(element: Element, concern: Concern, is_aside: bool = False) -> list[Fact]:
    facts: list[Fact] = []
    aside: list[Fact] = []
    for _ in range(_MOST_STEPS):
        growth = loop_growth(element) if concern in ("large", "small") else None
        hop = _Hop((growth,)) if growth else _hop(element, concern)
        facts += hop.facts
        if hop.also is not None and not aside and not is_aside:
            aside = last_cause(follow(hop.also, "exact", True))
        if hop.onward is None:
            break
        element, concern = hop.onward, hop.concern
    return facts + aside


def last_cause(facts: list[Fact]) -> list[Fact]:
    return [fact for fact in facts if isinstance(fact.kind, Cause)][-1:]


def is_constant(element: Element) -> bool:
    """Whether it is a number in the source. A constant array counts as data."""
    source = copies(element)[-1].variable
    return isinstance(source, Constant) and source.data.size == 1 and not is_drawn(source)


def is_input(element: Element) -> bool:
    """Whether the element is in an argument or a shared variable of the function."""
    return element.frame.parent is None and element.variable in element.frame.arguments


def has_access(node: Apply, access: Access) -> bool:
    return any(read.access is access for read in node.reads)


def _measures(node: Apply) -> bool:
    return bool(node.inputs) and all(read.access is Access.NOTHING for read in node.reads)


def _hop(met: Element, concern: Concern) -> _Hop:
    element = copies(met)[-1]
    node, value = element.node, element.value
    if node is None:
        return _Hop(tuple(filter(None, [_given(met, concern)])))
    if _measures(node):
        measured = Element(element.frame, node.inputs[0], ())
        return _Hop((emptiness(measured) if value == 0 else Fact(Cause.SHAPE, measured),))
    if node.op in UNIFORM.values():
        return _Hop((Fact(Cause.RANDOM, met),))
    if concern == "large" and abs(value) < _ORDINARY:
        return _Hop()
    if node.primitive.scalar is not None:
        return _elementwise(met, element, node.primitive.scalar, concern)
    if has_access(node, Access.FACTOR):
        return _product(met, element, concern)
    if isinstance(node.op, Softmax) and value in (0, 1):
        return _softmax(met, element, node)
    if (fact := matrix_result(element)) is not None:
        return _Hop((fact,))
    return _combination(met, element, node, concern)


def _given(met: Element, concern: Concern) -> Fact | None:
    frame, variable, at = element = copies(met)[-1]
    if is_drawn(variable):
        return Fact(Cause.RANDOM, met)
    if not is_input(element):
        return rounded_constant(element) or _unwritten(met) or (Fact(Cause.GIVEN, element) if at else None)
    if concern == "large" and abs(element.value) > 1e3:
        return Fact(Cause.LARGE_DATA, element)
    # A large part around the element may be all zeros: everything, its last axes, or a line along one axis.
    keys = [(*at[:kept], *whole(at[kept:])) for kept in range(len(at))]
    keys += [(*at[:axis], slice(None), *at[axis + 1 :]) for axis in range(len(at) - 1)]
    parts = (Region(frame, variable, key) for key in keys if element.value == 0)
    zeros = next((part.key for part in parts if part.first(np.asarray) is None and part.count() > 1), None)
    return Fact(Cause.GIVEN, element, key=zeros)


def _unwritten(met: Element) -> Fact | None:
    """For a constant: the indexed write that passed this element by."""
    for copy, source in pairwise(copies(met)):
        node = copy.node
        is_write = node is not None and node.reads[0].access is Access.ROUTED and node.primitive.combiner == "sum"
        if node is not None and is_write and source.variable is node.inputs[0] and not node.origin.gradient:
            return Fact(Cause.UNWRITTEN, met, (copy,))
    return None


def rounded_constant(element: Element) -> Fact | None:
    """A typed number that its dtype turns into a whole one: an epsilon that is not there."""
    source = copies(element)[-1]
    constant = source.variable
    if not isinstance(constant, Constant) or constant.written is None:
        return None
    stored = constant.data.item()
    if stored == constant.written or not float(stored).is_integer() or abs(stored) > 1e6:
        return None
    return Fact(Cause.CONSTANT, source, truth=constant.written)


def loop_growth(element: Element) -> LoopGrowth | None:
    """For a state of a scan, how it has grown or shrunk from step to step."""
    state: Element | None = element
    while state is not None and state_number(state.frame, state.variable) is None:
        state = copied_from(state)
    if state is None or state.frame.parent is None:
        return None
    (node, step), outer = state.frame.path[-1], state.frame.parent
    loop, position = outer.loop(node), state_number(state.frame, state.variable)
    sizes = [(t, row[position or 0]) for t, row in zip(loop.times, loop.magnitudes, strict=False)]
    sizes = [(t, size) for t, size in sizes[: loop.times.index(step) + 1] if 0 < size < math.inf]
    if len(sizes) < 3 or abs(change := math.log(sizes[-1][1]) - math.log(sizes[0][1])) < math.log(1e3):
        return None
    rates = np.diff(np.log([size for _, size in sizes]))
    if np.abs(rates).max() > 0.8 * abs(change):  # one step did it all, and the walk goes on into that step
        return None
    early, late = rates[: len(rates) // 2].mean(), rates[len(rates) // 2 :].mean()
    invariants = [v for v in node.op.split_inputs(node.inputs[1:])[2] if v.dtype.is_float]  # type: ignore[attr-defined]
    tops = filter(None, (Region(outer, v, whole(outer.shape(v))).best(np.abs) for v in invariants))
    return LoopGrowth(
        Cause.LOOP if change > 0 else Cause.UNDERFLOW,
        state,
        tuple(sorted(tops, key=lambda top: -abs(top.value))),
        first=sizes[0],
        last=sizes[-1],
        rate=math.exp(abs(change) / len(rates)) if early * late > 0 and 0.5 < early / late < 2 else None,
    )


def emptiness(empty: Element) -> Fact:
    """Which input, or which op, left a variable without elements. That variable is the fact's other element."""
    frame, variable = empty.frame, empty.variable
    while not is_input(Element(frame, variable, ())):
        if variable in frame.arguments and frame.parent is not None:
            frame, variable = frame.parent, frame.path[-1][0].inputs[1 + frame.graph.inputs.index(variable)]
            continue
        node = variable.owner
        earlier = node and ([v for v in node.inputs if 0 in frame.shape(v)] or _measured_empties(frame, node))
        if not earlier:
            break
        variable = earlier[0]
    return Fact(Cause.EMPTY, empty, (Element(frame, variable, ()),))


def _measured_empties(frame: Frame, node: Apply) -> list[Variable]:
    """The empty variables whose lengths a node was given."""
    lengths = [copies(Element(frame, v, ()))[-1] for v in node.inputs if v.ndim == 0 and v.dtype.is_integer]
    readers = [length.node for length in lengths if length.frame is frame and length.value == 0]
    return [reader.inputs[0] for reader in readers if reader is not None and _measures(reader)]


def _elementwise(met: Element, element: Element, scalar: Scalar, concern: Concern) -> _Hop:
    given, value, dtype = operands(element), element.value, element.variable.dtype
    if not dtype.is_float and (loss := _integer_loss(met, element, scalar)):
        return _Hop((loss,))
    pairs = list(zip(scalar.arguments, given, strict=False))
    if (
        np.isinf(value)
        and pairs
        and all(np.isfinite(x.value) and not argument.is_pole(x.value) for argument, x in pairs)
    ):
        return _Hop((Fact(Cause.OVERFLOW, met),), max(given, key=lambda operand: abs(operand.value)), "large")
    if concern != "large" and (rounding := local_rounding(met, concern)):
        return rounding
    variable = [operand for operand in given if not is_constant(operand)]
    if (chosen := chosen_operands(element)) is not None:
        if onward := [operand for operand in chosen if operand in variable]:
            return _Hop((), onward[0], concern)
        assert element.node is not None
        if scalar.name == "switch" or (element.node.origin.gradient and value == 0):
            tests = deciding_tests(given[0])[:1] if not element.node.origin.gradient else []
            return _Hop((Fact(Cause.SWITCH, met), *tests))
        return _Hop((Fact(Cause.BOUND, met),))
    if scalar.name == "sub" and value == 0 and (tie := _tie(element, given)):
        return _Hop((tie,))
    if scalar.name in SUMS and value == 0 and given[0].value != 0 and (len(variable) == 2 or dtype.is_float):
        # They may be equal only because one of them has just lost a small term.
        lossy = next((operand for operand in given if local_rounding(operand, "exact")), None)
        if len(variable) == 2 and (level := _no_spread(*given)):
            return _Hop((level,))
        if len(variable) == 2:
            return _Hop((Fact(Cause.EQUAL, met, tuple(given)),), lossy)
    if scalar.name in SUMS and concern != "large" and 0 < abs(value) < 8 * dtype.eps * abs(given[0].value):
        return _Hop((Fact(Cause.CANCELLATION, met),))
    onward, concern = _suspects(value, scalar, concern, given, variable)
    also = onward[1] if value == 0 and len(onward) > 1 and scalar.name != "mul" else None
    return _Hop((Fact(Link.COMPUTED, met, tuple(onward[:1])),), next(iter(onward), None), concern, also)


def _tie(difference: Element, given: list[Element]) -> Fact | None:
    """In an imported gradient: two values, or their squares, from the one factorisation that it differentiates."""
    ends = [copies(operand)[-1] for operand in given]
    if all(end.node and end.node.op in (mul, sqr) and len(set(end.node.inputs)) == 1 for end in ends):
        ends = [copies(operands(end)[0])[-1] for end in ends]
    node, own = ends[0].node, difference.node
    if not (node and own and own.origin.gradient and ends[0].variable is ends[1].variable and ends[0].at != ends[1].at):
        return None
    is_spectrum = isinstance(node.op, Spectral) or (stand_in_of(node) and len(node.outputs) > 1)
    is_own = node.origin.serial == own.origin.serial and not node.origin.gradient
    return Fact(Cause.TIED, difference, tuple(sorted(ends, key=lambda end: end.at))) if is_spectrum and is_own else None


def _no_spread(element: Element, centre: Element) -> Fact | None:
    """For an element less a value that is broadcast over many, such as their mean: whether they are all equal."""
    shape, centre_shape = (x.frame.shape(x.variable) for x in (element, centre))
    lengths = centre_shape or (1,) * len(shape)
    key = tuple(slice(None) if n == 1 else i for i, n in zip(element.at, lengths, strict=False))
    line = Region(element.frame, element.variable, key)
    if shape and line.count() == 1 and _is_reduced_from(centre, element):
        return Fact(Cause.SINGLE, element, key=key)
    if not shape or line.count() < 2 or line.count(lambda x: x != element.value):
        return None
    return Fact(Cause.EQUAL, element, key=key)


def _is_reduced_from(centre: Element, element: Element) -> bool:
    """Whether `centre` is a reduction, such as a mean or a maximum, over the variable that holds `element`."""
    centre = copies(centre)[-1]
    if centre.node is not None and (scalar := centre.node.primitive.scalar) and scalar.name == "true_div":
        centre = copies(operands(centre)[0])[-1]
    node = centre.node
    return node is not None and node.primitive.combiner is not None and node.inputs[0] is element.variable


def local_rounding(met: Element, concern: Concern) -> _Hop | None:
    """Underflow, saturation or a lost small term, as far as one elementwise op shows them."""
    element = copies(met)[-1]
    node, value = element.node, element.value
    if node is None or (scalar := node.primitive.scalar) is None or not node.out.dtype.is_float:
        return None
    given = operands(element)
    values = [operand.value for operand in given]
    for operand in given:
        if operand.value in (0, value) and (constant := rounded_constant(operand)):
            return _Hop((constant,))
    if not np.isfinite(values).all():
        return None
    if scalar.name in SUMS and all(values) and abs(value) in map(abs, values) and concern == "exact":
        return _Hop((Fact(Cause.ABSORBED, met),))
    smallest, largest = (pick(given, key=lambda operand: abs(operand.value)) for pick in (min, max))
    if value == 0 and all(values) and _underflows(node, values):
        is_product = scalar.name in ("mul", "sqr", "pow") or node.op in CAST_OPS
        facts = (Fact(Cause.VANISHED if is_product else Cause.UNDERFLOW, met),)
        is_large = abs(float(largest.value) * float(smallest.value)) > 1
        return _Hop(facts, largest, "large") if is_large else _Hop(facts, smallest, "small")
    is_curve = scalar.direction in ("increasing", "decreasing") and scalar.derivative and not scalar.selects
    if is_curve and value in scalar.image and abs(values[0]) > 1:
        return _Hop((Fact(Cause.UNDERFLOW if value == 0 else Cause.SATURATED, met),), largest, "large")
    return None


def _underflows(node: Apply, values: list[Any]) -> bool:
    if node.out.dtype.is_half and Wide().evaluate(node, [np.asarray(value) for value in values])[0] != 0:
        return True
    try:
        with np.errstate(all="ignore", under="raise"):
            node.primitive.evaluate(node, *map(np.asarray, values))
    except FloatingPointError:
        return True
    return False


def _integer_loss(met: Element, element: Element, scalar: Scalar) -> Fact | None:
    dtype, values = element.variable.dtype, [operand.value for operand in operands(element)]
    if not dtype.is_integer:
        return None
    if element.node is not None and element.node.op in CAST_OPS:
        true = float(values[0])
    elif scalar.name in (*SUMS, "mul", "sqr", "neg", "pow", "abs"):
        with np.errstate(all="ignore"):
            true = float(scalar.numpy(*(np.asarray(value, "float64") for value in values)))
    else:
        true = values[0] / values[1] if scalar.name == "int_div" else element.value
    if not dtype.min <= true <= dtype.max:
        return Fact(Cause.WRAPPED, met, truth=true)
    return Fact(Cause.TRUNCATED, met, truth=true) if element.value == 0 and true != 0 else None


def _suspects(
    value: Any, scalar: Scalar, concern: Concern, given: list[Element], variable: list[Element]
) -> tuple[list[Element], Concern]:
    """The operands that are themselves unusual in the way that makes the result so, the most telling first."""
    name = scalar.name
    if concern in ("large", "small"):
        divisors = [given[i] for i in scalar.absorbs if name != "pow"]
        sign = 1 if concern == "large" else -1

        def push(operand: Element) -> float:
            size = math.log(abs(operand.value)) if operand.value else 0.0
            return sign * (-size if operand in divisors else size)

        ranked = sorted(variable, key=lambda operand: -abs(operand.value) if name in SUMS else -push(operand))
        if ranked and (len(ranked) == 1 or push(ranked[0]) > 0):
            return ranked, "large" if abs(ranked[0].value) >= 1 else "small"
        return [], concern
    if value == 0 and (zeros := [operand for operand in variable if operand.value == 0]):
        return sorted(zeros, key=lambda x: name != "mul" or not is_input(copies(x)[-1])), "exact"  # a mask first
    if value == 0 and (infinite := [operand for operand in variable if np.isinf(operand.value)]):
        return infinite, "exact"
    if np.isinf(value) and (extreme := [x for x in variable if np.isinf(x.value) or x.value == 0]):
        return sorted(extreme, key=lambda operand: operand.value == 0), "exact"
    if concern == "low" and value < 0 and name in (*SUMS, "mul", "true_div"):
        negative = [x for x in variable if x.value < 0 and not (name == "sub" and x == given[1])]
        if not negative and name == "sub" and variable == given[1:]:
            return variable, "high"
        if negative or len(variable) > 1:
            return sorted(negative, key=lambda operand: operand.value), "low"
    if concern == "high" and name in (*SUMS, "mul") and len(variable) > 1:
        return sorted(variable, key=lambda operand: -abs(operand.value)), "high"
    if len(variable) == 1:
        keeps_order = scalar.direction == "increasing" or name == "add"
        return variable, concern if keeps_order else "exact"
    if concern == "exact" and name == "true_div" and abs(value) == 1:  # as in `a / (a + b)`, where `b` was too small
        return [operand for operand in variable if _is_from_rounding(operand)], concern
    return [], concern


def _is_from_rounding(element: Element) -> bool:
    """Whether rounding decided this value, or one that it follows from by elementwise ops of one variable."""
    while local_rounding(element, "exact") is None:
        source = copies(element)[-1]
        if source.node is None or source.node.primitive.scalar is None:
            return False
        variable = [operand for operand in operands(source) if not is_constant(operand)]
        if len(variable) != 1:
            return False
        (element,) = variable
    return True


def _combination(met: Element, element: Element, node: Apply, concern: Concern) -> _Hop:
    """A reduction, or any op that gathers several elements into one."""
    if not node.inputs:
        return _Hop()
    if stand_in_of(node):  # which of its inputs mattered is not known
        return _Hop((Fact(Link.COMBINED, met),))
    source, value, combiner = node.inputs[0], element.value, node.primitive.combiner
    near = [region for region in regions(element) if region.variable.dtype == source.dtype]
    if combiner is not None and not any(region.count() for region in near):
        return _Hop((emptiness(Element(element.frame, source, ())),))
    combined = (Fact(Link.COMBINED, met),)
    scores: dict[str, Any] = {"low": np.negative, "high": np.positive, "large": np.abs}
    score = scores.get(concern, lambda x: -np.abs(x - value))
    tops = [top for region in near if (top := region.best(score)) is not None]
    top = max(tops, key=lambda element: score(float(element.value)), default=None)
    if top is None or (concern == "low" and top.value >= 0):
        return _Hop(combined)
    if combiner in ("max", "min"):
        return _Hop(combined, near[0].first(lambda x: x == value), concern)
    if value == 0 and not any(region.count(np.asarray) for region in near):
        is_reduction = combiner is not None and len(near) == 1 and near[0].count() > 1
        return _Hop((Fact(Link.ALL_ZERO, met),) if is_reduction else (), top)
    if value == 0 and combiner == "prod" and top.value != 0:
        return _Hop((Fact(Cause.UNDERFLOW, met),))
    if value == 0 and combiner == "sum":
        return _Hop((Fact(Cause.EQUAL, met),))
    is_telling = concern in ("large", "low") or top.value == value == 0
    return _Hop(combined, top if is_telling else None, concern)


def _product(met: Element, element: Element, concern: Concern) -> _Hop:
    sides = regions(element)
    if sides[0].count() == 0:
        return _Hop((emptiness(Element(element.frame, sides[0].variable, ())),))
    if concern == "large":
        factors = largest_term(element)
        return _Hop((Fact(Link.LARGEST_TERM, met, factors),), factors[0], "large")
    for side in sides:
        if not side.count(np.asarray) and (first := side.first(np.ones_like)) is not None:
            if (zeros := _zero_line(side)) is not None:
                return _Hop((Fact(Cause.ZEROS, met, (zeros[0],), key=zeros[1]),))
            return _Hop((Fact(Link.ALL_ZERO, met, (first,)),), first)
    if element.value == 0:
        large, small = largest_term(element)
        if small.value == 0:  # every term has a factor of 0
            return _Hop((Fact(Link.COMBINED, met),), small)
        if abs(float(large.value) * float(small.value)) < element.variable.dtype.tiny:
            return _Hop((Fact(Cause.VANISHED, met),), small, "small")
        return _Hop((Fact(Cause.EQUAL, met),))
    if concern == "low" and element.value < 0:
        negative = min(largest_term(element, np.negative), key=lambda factor: factor.value)
        return _Hop((Fact(Link.COMBINED, met),), negative, "low")
    return _Hop((Fact(Link.COMBINED, met),))


def _zero_line(side: Region) -> tuple[Element, tuple[int | slice, ...]] | None:
    """For a row or column of zeros that is one of an input's: its first element there, and its key."""
    ends = [tuple(k if isinstance(i, slice) else i for i in side.key) for k in (0, side.count() - 1)]
    start, end = (copies(Element(side.frame, side.variable, at))[-1] for at in ends)
    if not is_input(start) or end.variable is not start.variable:
        return None
    key = tuple(i if i == j else slice(None) for i, j in zip(start.at, end.at, strict=True))
    return None if Region(start.frame, start.variable, key).count(np.asarray) else (start, key)


def largest_term(element: Element, score: Any = np.abs) -> tuple[Element, ...]:
    """The two factors of the term that scores highest in an element of a matrix product, the larger first."""
    sides = regions(element)
    with np.errstate(all="ignore"):
        k = int(np.nan_to_num(score(sides[0].values.astype("float64") * sides[1].values)).argmax())
    factors = [Element(s.frame, s.variable, tuple(k if isinstance(i, slice) else i for i in s.key)) for s in sides]
    return tuple(sorted(factors, key=lambda factor: -abs(factor.value)))


def _softmax(met: Element, element: Element, node: Apply) -> _Hop:
    own = Element(element.frame, node.inputs[0], element.at)
    top = regions(element)[0].best(np.positive) or own
    if np.isinf(own.value):
        return _Hop((Fact(Cause.MASKED, met),))
    if element.value == 1:
        return _Hop((Fact(Cause.SATURATED, met, (own,)),), own, "large")
    return _Hop((Fact(Cause.UNDERFLOW, met, (own, top)),), max(own, top, key=lambda score: abs(score.value)), "large")
