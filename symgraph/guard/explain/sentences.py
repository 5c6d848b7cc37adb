"""The "Why" of a report: facts, put into the user's own words."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from symgraph.graph import Constant
from symgraph.graph.reads import Access
from symgraph.guard.explain.phrases import Phrases
from symgraph.guard.explain.upstream import SUMS, has_access, is_constant
from symgraph.guard.facts import Cause, Fact, Link, LoopGrowth, MatrixFault, Singularity
from symgraph.guard.naming import (
    Name,
    Names,
    Wording,
    factor_text,
    key_text,
    limit_text,
    listing,
    number,
    op_name,
    shorten,
    source_of,
    where,
    written_operands,
)
from symgraph.guard.options import BIG
from symgraph.guard.replay import blocks
from symgraph.guard.replay.half import is_written_cast
from symgraph.guard.trace.birth import TESTS, is_written_infinity, kind_of
from symgraph.guard.trace.sources import Region, copies, operands, regions
from symgraph.ops.scalar.arithmetic import pow_
from symgraph.ops.scalar.casts import CAST_OPS

KINDS = {"nan": "NaN", "inf": "Inf", "big": f"A value above {BIG:g}"}
_MOST_LINKS = 4
_PLAIN_LINKS = (Link.COMPUTED, Link.COMBINED, Link.ALL_ZERO, Link.LARGEST_TERM)


Writer = Callable[[Phrases], str]
_WRITERS: dict[Cause | Link, Writer] = {}


def says(*kinds: Cause | Link) -> Callable[[Writer], Writer]:
    """Decorator: the function writes the sentence for facts of these kinds. An empty one is left out."""

    def enter(writer: Writer) -> Writer:
        _WRITERS.update(dict.fromkeys(kinds, writer))
        return writer

    return enter


def tell(facts: Sequence[Fact], names: Names) -> list[str]:
    """A sentence for every cause, and for a few of the plain steps between: the ends, and those with names."""
    phrases = [Phrases(fact, facts, names) for fact in facts]
    links = [p for p in phrases if p.fact.kind in _PLAIN_LINKS and not _is_minor(p)]
    middle = sorted(links[1:-1], key=lambda p: p.name.wording is not Wording.NAME)[: _MOST_LINKS - 2]
    kept = {*links[:1], *middle, *links[-1:]}
    told: dict[str, str] = {}
    for p in phrases:
        if p.fact.kind not in _PLAIN_LINKS or p in kept:
            if text := (_BY_TYPE.get(type(p.fact)) or _WRITERS[p.fact.kind])(p):
                told.setdefault(text, f"As for the numerator, {_within(text)}" if p.fact.is_of_numerator else text)
    return list(told.values())


def _within(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:] if sentence.startswith(("The ", "That ", "No ")) else sentence


def _is_minor(p: Phrases) -> bool:
    """Whether a step is one that the user did not write, or that changes nothing."""
    if p.node.origin.rules and p.name.is_hidden:
        return True  # it may hold a rule's own scale or shift
    if p.fact.kind is not Link.COMPUTED or not p.fact.others:
        return False
    value, varying = p.element.value, sum(not is_constant(operand) for operand in operands(p.element))
    is_plain_sum = p.name.wording is Wording.GRADIENT and op_name(p.node) in SUMS
    if is_plain_sum or p.node.op in CAST_OPS or (p.name.is_hidden and (value == 0 or varying < 2)):
        return True
    if p.node.primitive.scalar is not None and p.node.primitive.scalar.derivative is None and not p.node.origin.rules:
        return False  # a step function, such as ceil, is news even where it changes nothing
    is_plain = p.name.wording is Wording.GRADIENT or (p.name.wording is Wording.EXPRESSION and varying == 1)
    return p.fact.others[0].value == value and (is_plain or bool(p.node.origin.rules))


# The birth.


@says(Cause.BAD_DATA, Cause.INFINITE_DATA, Cause.BAD_STATE, Cause.WRITTEN)
def _handed_in(p: Phrases) -> str:
    frame, variable, at = p.element
    position = p.names.input_position(frame, variable)
    if p.fact.others and (chooser := p.fact.others[0].node) is not None and op_name(chooser) == "switch":
        at = p.fact.others[0].at
        return f"The switch chose its constant {p.value}{f' at {key_text(at)}' if at else ''}, and nothing removes it."
    text = "a constant in the graph" if position is None else p.names.of_input(position)
    if variable.ndim == 0:
        text += f" is {p.value}"
    else:
        array, test = frame.value(variable), TESTS[kind_of(p.element.value)]
        first, total = blocks.find(array, test) or at, blocks.count(array, test)
        text += f" holds {number(array[first])} at {key_text(p.names.place(frame, variable, first))}"
        text += f", the first of {total} such elements among {array.size}" if total > 1 else ", and nowhere else"
        text += f". The one followed here is at {key_text(p.names.place(frame, variable, at))}" if first != at else ""
    return f"{text}, and it ends up in a result." if position is None else f"{text}. It was there when the call began."


@says(Cause.LITERAL)
def _literal(p: Phrases) -> str:
    assert isinstance(p.element.variable, Constant)
    constant, dtype = p.element.variable, (p.fact.others or [p.element])[0].variable.dtype
    written, line = constant.written or p.element.value, f" ({constant.origin.location})" * bool(constant.origin.frames)
    problem = f"is too large for {dtype} (limit {limit_text(dtype)})"
    return f"The constant {written:g}{line} {problem}, so it becomes {math.copysign(math.inf, written)}."


@says(Link.FACTOR)
def _factor(p: Phrases) -> str:
    return f"It goes into a product{p.line}, whose operands are always rounded to {p.fact.others[0].variable.dtype}."


@says(Cause.HOST)
def _host(p: Phrases) -> str:
    whose = "Your op" if p.node.op.is_users else "The step"  # type: ignore[attr-defined]
    whose = f"{framework}'s op" if (framework := p.names.vocabulary.framework) else whose
    at = f" at {key_text(p.element.at)}" * bool(framework and p.element.at)
    return f"{whose} {shorten(str(p.node.op))} returned {p.value}{at} from finite inputs."


@says(Cause.DOMAIN, Cause.BARELY)
def _domain(p: Phrases) -> str:
    scalar = p.node.primitive.scalar
    assert scalar is not None and isinstance(p.fact, Singularity)
    (low, high), x = scalar.arguments[p.fact.operand].domain, operands(p.element)[p.fact.operand].value
    limits = f"of at least {low:g}" if high == math.inf else f"of at most {high:g}" if low == -math.inf else ""
    need = f"{'it' if p.node.origin.rules else scalar.name} needs a value {limits or f'from {low:g} to {high:g}'}"
    text = f"{p.spelled()} = {p.value}: {'a negative number has no fractional power' if p.node.op == pow_ else need}."
    if p.is_written_derivative:
        text = f"The backward pass computes {p.expression}, which is {text}"
    elif p.node.origin.gradient:
        text = f"The derivative of {p.expression} is undefined here: {text}"
    if p.fact.kind is Cause.BARELY:
        text += f" This one is only {number(max(low - x, x - high))} beyond, the size of a rounding error."
    return text


@says(Cause.POLE, Cause.ZERO_DIVISOR)
def _pole(p: Phrases) -> str:
    if p.node.origin.call in ("mean", "var", "std") and any(fact.kind is Cause.EMPTY for fact in p.facts):
        return f"The {p.node.origin.call} of an empty array is 0 / 0."
    assert isinstance(p.fact, Singularity)
    x = operands(p.element)[p.fact.operand].value
    return f"{p.spelled()} = {p.value}" + (f": {op_name(p.node)} has a pole at {number(x)}." if x else ".")


@says(Cause.STEEP)
def _steep(p: Phrases) -> str:
    assert isinstance(p.fact, Singularity) and p.fact.forward is not None
    scalar = p.fact.forward.primitive.scalar
    assert scalar is not None
    points = [f"{point:g}" for argument in scalar.arguments for point in argument.steep]
    taken = f"the {scalar.name} of exactly {' or '.join(points)}" if points else "a power below 1 of exactly 0"
    meets = ", and meets a gradient of 0" * bool(np.isnan(p.element.value))
    slope = f"The value is finite there, but the slope is infinite{meets}: {p.working()} = {p.value}."
    return f"{p.expression} takes {taken}. {slope}"


@says(Cause.SINGULAR_GRADIENT)
def _singular_gradient(p: Phrases) -> str:
    fault = "infinite" if np.isinf(p.element.value) else "undefined"
    if p.is_written_derivative:
        return f"The backward pass computes {p.expression}, which is {p.working()} = {p.value}."
    return f"The derivative of {p.expression} is {fault} here: {p.working()} = {p.value}."


@says(Cause.OVERFLOW)
def _overflow(p: Phrases) -> str:
    node, truth = p.node, p.fact.truth
    problem = f"overflows {p.dtype} (limit {limit_text(p.dtype)})"
    if kind_of(p.element.value) == "big":
        problem = f"is {p.value}, above {BIG:g}"
    elif truth is not None and abs(truth) > p.dtype.max and node.op not in CAST_OPS:
        problem = f"would be {number(round(truth) if abs(truth) < 1e6 else truth)}, and {problem}"
    if node.origin.gradient and node.origin.rules:  # its operands may hold a rule's own scale
        return f"The gradient of {p.expression} {problem}."
    if node.op in CAST_OPS and p.dtype.is_half:
        (operand,) = operands(p.element)
        verb = "cast" if is_written_cast(node) else "rounding"
        text = f"the {verb} of {p.names.label(operand)}, which is {number(operand.value)}, {problem}."
    elif node.primitive.scalar is not None:
        is_subject = node.origin.gradient or p.spelled().endswith(f", {p.working()}")
        text = f"{p.spelled()}{' ' if is_subject else ', which '}{problem}."
    else:
        near = regions(p.element)
        terms = f"{near[0].count()} elements of " if node.primitive.combiner and len(near) == 1 else ""
        noun = "product" if p.fact.others or node.primitive.combiner == "prod" else op_name(node)
        text = f"the {noun} of {terms}{listing(list(dict.fromkeys(map(p.array, near))), 2)} {problem}."
        text += f" {p.term()}" if p.fact.others else ""
    kept = [x for x in operands(p.element) if p.names.dtype(x.variable).is_half] if node.primitive.scalar else []
    text += " Up to here the chain was kept in float32." * any(p.dtype.max < abs(float(x.value)) for x in kept)
    if p.is_written_derivative:
        return f"In the backward pass, {text}"
    return f"In the gradient of this line, {text}" if node.origin.gradient else text


@says(Cause.UNDEFINED)
def _undefined(p: Phrases) -> str:
    op, near = p.node.primitive, regions(p.element)
    if not any(region.count() for region in near):
        return f"The {op_name(p.node)} of no elements is {p.value}."
    unknown = "The guard knows of no pole, domain or overflow that would explain it."
    if op.scalar is not None:
        return f"{p.spelled()} = {p.value}. {unknown}"
    if p.node.origin.gradient and op.undefined_when:
        return f"The gradient of {p.expression} has no value: {op.undefined_when}."
    result = f"The {op_name(p.node)} of {listing(list(dict.fromkeys(map(p.array, near))), 2)}"
    return f"{result} has no value: {op.undefined_when}." if op.undefined_when else f"{result} is {p.value}. {unknown}"


@says(Cause.INFINITY)
def _infinity(p: Phrases) -> str:
    if p.is_written_derivative:
        return f"The backward pass computes {p.expression}, which is {p.working()} and has no value."
    lead = f"In the gradient of {p.expression} comes " if p.node.origin.gradient else ""
    return f"{lead}{p.spelled()}, which has no value."


@says(Cause.MASKED_ROW)
def _masked_row(p: Phrases) -> str:
    row = regions(p.element)[0]
    scores, function = f"{p.array(row)}{key_text(row.key)}", op_name(p.node)
    if np.isnan(p.element.value):
        return f"Every score in {scores} is -inf: the whole row is masked, so its {function} is 0 / 0."
    return f"All of {scores} is masked, so its {function} is {p.value} too{p.line}."


@says(Cause.MASK_LEAK)
def _mask_leak(p: Phrases) -> str:
    verb = "selects" if p.node.primitive.moves_data else "adds in"
    return f"{p.expression} {verb} {p.names.label(p.fact.others[0])}, which is {p.value} because it is masked."


@says(Link.INFINITY_SOURCE)
def _infinity_source(p: Phrases) -> str:
    birth, source = p.fact.others[0], p.element
    if is_written_infinity(birth) and source.node is None:
        place, node = birth.variable.origin.location, p.facts[0].at.node
        is_here = place is None or (node is not None and place == node.origin.location)
        origin = "is written into this expression" if is_here else f"is deliberate: it is a constant ({place})"
    elif is_written_infinity(birth):
        name = p.names.short(source.frame, source.variable)
        origin = f"is deliberate: it was put {f'into {name}' if name else 'in'} as a constant{p.line}"
    elif (position := p.names.input_position(source.frame, source.variable)) is not None:
        origin = f"came in with {p.names.of_input(position)}"
    else:
        origin = f"was made by {p.working()}{p.line}"
    return f"The {number(birth.value)} {origin}."


@says(Cause.CONDITION)
def _condition(p: Phrases) -> str:
    node = p.element.node
    if node is None or node.primitive.scalar is None or node.out.dtype != "bool":
        return f"That is because {p.name} is {p.value}."
    given, parts = p.fact.others, []
    written = written_operands(node) if list(given) == operands(p.element) else []
    for position, operand in enumerate(given):
        name, source = p.names.label(operand), p.names.given_as(operand)
        if position < len(written) and written[position].isidentifier():
            name = Name(written[position] + key_text(operand.at) * (bool(operand.at) and not is_constant(operand)))
        if name != (value := number(operand.value)):
            parts.append(f"{name} is {value}" + (f" (from {source})" if source and source != name else ""))
    test = p.expression if source_of(node.origin.location) else f"`{p.working()}`"
    text = f"The test {test} is {bool(p.element.value)}{p.line}" + (f": {listing(parts)}." if parts else ".")
    return text + " A NaN fails every comparison, even with a NaN." * any(np.isnan(x.value) for x in given)


def _matrix(p: Phrases) -> str:
    fact = p.fact
    assert isinstance(fact, MatrixFault) and fact.key is not None
    array = p.array(fact.others[0])
    is_phrase = array.wording is not Wording.NAME and not array.startswith("`")
    name = array + f"{' at ' * is_phrase}{key_text(fact.key)}" * (len(fact.key) > 2)
    subject = f"The matrix, {name}," if is_phrase else f"The matrix {name}"
    low, high = number(fact.smallest), number(fact.largest)
    if fact.kind is Cause.UNDERFLOW:
        size = f"it is about 1e{fact.truth:.0f}, and {p.dtype} ends at {p.dtype.smallest:.0e}"
        return f"The determinant of {name} underflows: {size}. The matrix is sound (condition number " + (
            f"{number(fact.largest / fact.smallest)})."
        )
    if fact.kind is Cause.SINGULAR:
        parts = [f"{subject} is singular: its rank is {fact.rank} of {fact.size}."]
        parts += [f"Its diagonal is 0 in row {fact.pivot}."] * (fact.pivot is not None)
    else:
        pivot = "" if fact.pivot is None else f": the factorisation breaks down at pivot {fact.pivot} of {fact.size}"
        parts = [f"{subject} is not positive definite{pivot}."]
        parts.append(f"Its smallest eigenvalue is {low}, and its largest {high}.")
        if fact.asymmetry:
            parts.append(f"It is not even symmetric: mirrored elements differ by up to {number(fact.asymmetry)}.")
        elif fact.is_within_rounding:
            parts.append(f"That is within the rounding error of {p.dtype}, so it is singular to working precision.")
        elif fact.truth is None:
            parts.append("That is far beyond rounding, so the matrix itself is wrong.")
    if fact.truth is not None:
        parts.append("Built and factorised in float64, it is sound.")
    if fact.zero_row is not None:
        parts.append(f"Row {fact.zero_row} is all zeros.")
    elif fact.equal_rows is not None:
        parts.append(f"Rows {fact.equal_rows[0]} and {fact.equal_rows[1]} are equal, as for two equal data points.")
    return " ".join(parts)


# Upstream of the birth.


@says(Link.COMPUTED)
def _computed(p: Phrases) -> str:
    aside = [x for x in operands(p.element) if x not in p.fact.others and not is_constant(x)]
    known = [(p.names.given_as(x) or p.names.label(x), x.value) for x in aside]
    notes = [
        f"{'the earlier ' * (name == p.name)}{name} is {number(value)}"  # as after `p = p / total`
        for name, value in known
        if name.wording is Wording.NAME and str(name) != number(value) and (value != 0 or not p.fact.others)
    ]
    return f"{p.said()}, where {listing(notes)}." if notes else f"{p.said()}."


@says(Link.COMBINED)
def _combined(p: Phrases) -> str:
    return f"{p.said()}."


@says(Link.LARGEST_TERM)
def _largest_term(p: Phrases) -> str:
    return f"{p.name} is {p.value}{p.line}. {p.term()}"


@says(Link.ALL_ZERO)
def _all_zero(p: Phrases) -> str:
    if p.fact.others:
        factor = p.array(p.fact.others[0])
        line = "row" if p.fact.others[0].variable is p.node.inputs[0] else "column"
        return (
            "" if factor.is_hidden else f"{p.name} is 0{p.line}, since the {line} of {factor} behind it is all zeros."
        )
    (terms,) = regions(p.element)
    if not p.name.is_hidden:
        return f"{p.said()}, which are all {'false' if terms.variable.dtype == 'bool' else '0'}."
    source = "" if p.array(terms).is_hidden else f" of {p.array(terms)}"
    return f"It comes from a {op_name(p.node)} of {terms.count()} elements{source}, which are all 0."


@says(Cause.ZEROS)
def _zeros(p: Phrases) -> str:
    assert p.fact.key is not None
    is_line = any(isinstance(entry, slice) for entry in p.fact.key)
    zeros = f"{p.array(p.fact.others[0])}{key_text(p.fact.key)} is {'all zeros' if is_line else '0'}"
    return f"{p.name} is 0{p.line}, since {zeros}."


@says(Cause.GIVEN, Cause.LARGE_DATA, Cause.LARGE_STATE)
def _given(p: Phrases) -> str:
    position, key, at = p.names.input_position(*p.element[:2]), p.fact.key, p.element.at
    if position is None:
        return f"{p.name} is {p.value}, in a constant array." if p.name.wording is Wording.NAME else ""
    if key is not None:
        return f"{p.names.of_input(position)} is all zeros{f' in {key_text(key)}' * (key != blocks.whole(at))}."
    return f"{p.names.of_input(position)} is {p.value}{f' at {key_text(p.names.place(*p.element))}' if at else ''}."


@says(Cause.RANDOM)
def _random(p: Phrases) -> str:
    place = p.element.variable.origin.location if p.element.node is None else None
    return f"That comes from a random draw{f' ({place})' if place else p.line}."


@says(Cause.SHAPE)
def _shape(p: Phrases) -> str:
    return f"{p.array(p.element)} has shape {p.element.frame.shape(p.element.variable)}."


@says(Cause.EMPTY)
def _empty(p: Phrases) -> str:
    text, (frame, variable, _) = _shape(p)[:-1], p.fact.others[0]
    subject, node, line = p.array(p.fact.others[0]), p.fact.others[0].node, where(p.fact.others[0])
    if (position := p.names.input_position(frame, variable)) is not None:
        given = f"{p.names.of_input(position)} has shape {frame.shape(variable)}."
        return given if variable is p.element.variable else f"{text} because {given}"
    if node is None:
        return f"{text} because a constant array is empty."
    if not node.inputs[0].ndim:
        return f"{text} because {subject}{line} was asked for a length of 0."
    source = p.names.of(frame, node.inputs[0])
    if op_name(node) == "nonzero":
        return f"{text} because no element of {source} is true{line}."
    link = ": it" if variable is p.element.variable else f" because {subject}"
    return f"{text}{link} takes nothing from {source}, of shape {frame.shape(node.inputs[0])}{line}."


@says(Cause.UNWRITTEN)
def _unwritten(p: Phrases) -> str:
    return f"No index points at {p.name}{where(p.fact.others[0])}, so it keeps its initial {p.value}."


@says(Cause.SWITCH)
def _switch(p: Phrases) -> str:
    if p.node.origin.gradient:
        return f"No gradient flows back through {p.expression} here{p.line}."
    return f"{p.name} is {p.value}, which a switch chose{p.line}."


@says(Cause.EQUAL, Cause.SINGLE)
def _equal(p: Phrases) -> str:
    if p.fact.key is not None:
        array, line = p.array(p.fact.at), Region(*p.fact.at[:2], p.fact.key)
        if p.fact.kind is Cause.SINGLE:
            shape = line.frame.shape(line.variable)
            return f"{array} has shape {shape}, so {array}{key_text(line.key)} is a single element, and has no spread."
        return f"{array}{key_text(line.key)} has no spread: all {line.count()} elements are {p.value}."
    if not p.fact.others:
        return f"{p.said()}, {'whose terms' if has_access(p.node, Access.FACTOR) else 'which'} cancel."
    a, b = map(p.names.label, p.fact.others)
    sources = [p.names.given_as(operand) for operand in p.fact.others]
    copied = f" They are {listing(sources)}." if all(sources) and sources != [a, b] else ""
    pair = (
        f"{a} and {b} cancel" if op_name(p.node) == "add" else f"both are {a}" if a == b else f"{a} and {b} are equal"
    )
    return f"{'' if p.name.is_hidden else f'{p.said()}: '}{pair}.{copied}"


@says(Cause.TIED)
def _tied(p: Phrases) -> str:
    first, second = (key_text(value.at) for value in p.fact.others)
    pair = f"The values at {first} and {second} in the spectrum are both {number(p.fact.others[0].value)}"
    return f"{pair}, and the gradient of the vectors divides by their difference."


def _loop(p: Phrases) -> str:
    fact = p.fact
    assert isinstance(fact, LoopGrowth)
    is_gradient, short = fact.at.frame.path[-1][0].origin.gradient, p.names.short(*fact.at[:2])
    name = "the gradient that flows back through the scan" if is_gradient else "the scan's state"
    name += f" '{short}'" if short and not is_gradient else ""
    span = f"from {number(fact.first[1])} at step {fact.first[0]} to {number(fact.last[1])} at step {fact.last[0]}"
    pace = "" if fact.rate is None else f", about {factor_text(fact.rate)} times per step"
    sources = [copies(top)[-1] for top in fact.others if p.names.given_as(top)]
    used = list(dict.fromkeys(f"{p.array(top)} (up to {number(abs(top.value))})" for top in sources))
    weights = f" Every step uses {listing(used, 2)}." if used else ""
    return f"{name} {'grew' if fact.kind is Cause.LOOP else 'shrank'} {span}{pace}.{weights}"


_BY_TYPE: dict[type, Writer] = {LoopGrowth: _loop, MatrixFault: _matrix}


@says(Cause.BOUND)
def _bound(p: Phrases) -> str:
    return f"{p.said()}: it is at its bound."


@says(Cause.MASKED)
def _masked(p: Phrases) -> str:
    return f"{p.said()}, because its score is -inf."


# Lost digits.


@says(Link.ONLY_ROUNDING)
def _only_rounding(p: Phrases) -> str:
    name = "That operand" if p.name.is_hidden else p.name
    return f"{name} is {p.value} only through rounding: in float64 it is {number(p.fact.truth)}."


@says(Link.LET_THROUGH)
def _let_through(p: Phrases) -> str:
    return f"{p.said()}: the bound lets it through."


@says(Cause.CONSTANT)
def _constant(p: Phrases) -> str:
    stored, written, origin = float(p.element.value), p.fact.truth or 0.0, p.element.variable.origin
    gap = f"{number(stored)} {'-' if written < stored else '+'} {abs(written - stored):.3g}"
    line = f" ({origin.location})" if origin.frames else ""
    return f"The constant {f'{written:g}' if stored == 0 else gap}{line} rounds to exactly {p.value} in {p.dtype}."


@says(Cause.CANCELLATION)
def _cancellation(p: Phrases) -> str:
    is_told = any(fact.kind is Link.ONLY_ROUNDING and fact.at == p.fact.at for fact in p.facts)
    should = "" if p.fact.truth is None or is_told else f", and should be {number(p.fact.truth)}"
    said = p.said().replace(p.name, "It", 1) if is_told else p.said()
    return f"{said}{should}: nearly equal numbers cancel, which leaves only their error."


@says(Cause.ABSORBED)
def _absorbed(p: Phrases) -> str:
    return f"{p.said(exact=True)}: the smaller term is too small to change a {p.dtype}."


@says(Cause.ROUNDING)
def _rounding(p: Phrases) -> str:
    return f"{p.said(exact=True)}: {p.element.variable.dtype} rounded it from {p.fact.truth:.12g}."


@says(Cause.UNDERFLOW, Cause.VANISHED, Cause.SATURATED)
def _out_of_range(p: Phrases) -> str:
    scores, scalar = [score.value for score in p.fact.others], p.node.primitive.scalar
    if len(scores) == 1:
        return f"{p.said()}: its score, {number(scores[0])}, is so far ahead that the softmax rounds to 1."
    if scores:
        return f"{p.said()}: its score is {number(scores[1] - scores[0])} below the best, so the softmax underflows."
    if p.fact.kind is Cause.VANISHED and scalar is None:
        return f"{p.said()}, whose terms are too small for {p.dtype}."
    if scalar is None:
        return f"{p.said()}: none is 0, but their product is too small for {p.dtype}."
    if p.fact.kind is Cause.SATURATED:
        return f"{p.said()}: {scalar.name} never truly gets there, but in {p.dtype} it rounds to it."
    ending = f", which ends at {p.dtype.smallest:.0e}" * p.dtype.is_half
    return f"{p.said()}: the true value is too small for {p.dtype}{ending}."


@says(Cause.WRAPPED)
def _wrapped(p: Phrases) -> str:
    room = f"{p.dtype} ({p.dtype.min} to {p.dtype.max})"
    return f"{p.said()}: {number(p.fact.truth, exact=True)} does not fit in {room}, so it wrapped around."


@says(Cause.TRUNCATED)
def _truncated(p: Phrases) -> str:
    return f"{p.said()}: the fraction was dropped, since the result is an integer."


# Downstream of the birth.


@says(Link.BECAME_NAN)
def _became_nan(p: Phrases) -> str:
    return f"The Inf then became NaN{' in the gradient' * p.node.origin.gradient}, in {p.working()}{p.line}."


@says(Cause.ZERO_MASK)
def _zero_mask(p: Phrases) -> str:
    if any(fact.kind in (Link.BECAME_NAN, Cause.INFINITY) and fact.at == p.fact.at for fact in p.facts):
        return ""
    return f"Multiplying by {p.names.label(p.fact.others[0])}, which is 0, does not remove it{p.line}."


@says(Link.LOST, Link.HIDDEN)
def _lost(p: Phrases) -> str:
    op = p.node.primitive
    working = p.working() if op.scalar is not None else op_name(p.node)
    if p.fact.kind is Link.HIDDEN:
        return f"Some outputs hide this: {working} gave {p.value}{p.line}."
    lost = p.fact.others[0].value
    if np.isinf(lost) and p.dtype.is_float:
        should = "" if p.fact.truth is None else f", where float64 gives {number(p.fact.truth)}"
        return f"The Inf was then absorbed: {p.working()} gives {p.value}{p.line}{should}."
    if op.graphs:
        return f"The {KINDS[kind_of(lost)]} then decided which way {op_name(p.node)} went{p.line}."
    return f"The {KINDS[kind_of(lost)]} then decided a result: {working} gave {p.value}{p.line}."
