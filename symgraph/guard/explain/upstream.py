"""Why a finite value is what it is: zero, out of range or huge. Follows it upstream, one op at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from symgraph.graph import Apply, Constant, Variable
from symgraph.guard.naming import (
    GRADIENT_TERM,
    Names,
    factor_text,
    formula,
    key_text,
    listing,
    number,
    op_name,
    shorten,
    source_of,
    where,
)
from symgraph.guard.replay.blocks import whole
from symgraph.guard.replay.interpreter import Element, Frame
from symgraph.guard.trace.sources import Region, chosen_operands, copied_from, copies, operands, regions, state_number
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.gathering import Put
from symgraph.ops.normalizers import Softmax
from symgraph.ops.products import MatMul
from symgraph.ops.reduction import Reduce
from symgraph.ops.scan import Scan
from symgraph.ops.views import Dim, ShapeOf

# What is wrong with a value: that it is exactly what it is, too far down or up, or too far from or near to zero.
Concern = Literal["exact", "low", "high", "large", "small"]

_MOST_STEPS = 400
_ORDINARY = 30.0  # a magnitude that needs no explaining


@dataclass(frozen=True)
class Step:
    """One sentence of an explanation. `cause` is set where it names a cause, and `subject` is then what to mend."""

    text: str
    cause: str = ""
    subject: str = ""
    next: Element | None = None
    concern: Concern = "exact"
    also: Element | None = None  # a second operand that had to be 0 too


def follow(element: Element, concern: Concern, names: Names, is_aside: bool = False) -> list[Step]:
    steps: list[Step] = []
    aside: list[Step] = []
    for _ in range(_MOST_STEPS):
        step = (concern in ("large", "small") and _growth(element, names)) or _Inquiry(element, concern, names).step()
        if step.text:
            steps.append(step)
        if step.also is not None and not aside and not is_aside:
            aside = [s for s in follow(step.also, "exact", names, True) if s.cause][-1:]
        if step.next is None:
            break
        element, concern = step.next, step.concern
    return steps + [step for step in aside if step.text not in [earlier.text for earlier in steps]]


def is_hidden(name: str) -> bool:
    """Whether a name describes an intermediate result that the user never wrote."""
    return name.startswith(GRADIENT_TERM) or (name.startswith("the ") and " in " in name)


def label(element: Element, names: Names) -> str:
    """The first name that the user gave to this element or to one that it copies."""
    chain = copies(element)
    named = [copy for copy in chain if names.short(copy.frame, copy.variable)]
    labels = [names.element(copy) for copy in named[:1] or reversed(chain)]
    return next((text for text in labels if not is_hidden(text)), labels[0])


def given_as(element: Element, names: Names) -> str:
    """Where an element stands in the function's inputs, if it is a copy of one that does."""
    source = copies(element)[-1]
    return "" if names.input_position(source.frame, source.variable) is None else names.element(source)


def rounded_constant(element: Element) -> Step | None:
    """The sentence for a typed number that its dtype turns into a whole one: an epsilon that is not there."""
    constant = copies(element)[-1].variable
    if not isinstance(constant, Constant) or constant.written is None:
        return None
    stored = constant.data.item()
    if stored == constant.written or not float(stored).is_integer() or abs(stored) > 1e6:
        return None
    line = f" ({constant.origin.location})" if constant.origin.frames else ""
    gap = f"{number(stored)} {'-' if constant.written < stored else '+'} {abs(constant.written - stored):.3g}"
    written = f"{constant.written:g}" if stored == 0 else gap
    text = f"The constant {written}{line} rounds to exactly {number(stored)} in {constant.dtype}."
    return Step(text, "constant", number(stored))


def _growth(element: Element, names: Names) -> Step | None:
    """For a state of a scan, how it has grown or shrunk from step to step."""
    state: Element | None = element
    while state is not None and state_number(state.frame, state.variable) is None:
        state = copied_from(state)
    if state is None or state.frame.parent is None:
        return None
    (node, step), outer = state.frame.path[-1], state.frame.parent
    loop, position = outer.loop(node), state_number(state.frame, state.variable)
    sizes = [(t, row[position or 0]) for t, row in zip(loop.times, loop.magnitudes, strict=True)]
    sizes = [(t, size) for t, size in sizes[: loop.times.index(step) + 1] if 0 < size < math.inf]
    if len(sizes) < 3 or abs(change := math.log(sizes[-1][1]) - math.log(sizes[0][1])) < math.log(1e3):
        return None
    (first, start), (last, end) = sizes[0], sizes[-1]
    rates = np.diff(np.log([size for _, size in sizes]))
    name = "The gradient that flows back through the scan" if node.origin.gradient else "The scan's state"
    name += f" '{short}'" if (short := names.short(state.frame, state.variable)) and not node.origin.gradient else ""
    pace = f", about {factor_text(math.exp(abs(change) / len(rates)))} times per step" if _is_steady(rates) else ""
    text = f"{name} {'grew' if change > 0 else 'shrank'} from {number(start)} at step {first} to {number(end)} at step "
    return Step(f"{text}{last}{pace}.{_loop_weights(outer, node, names)}", "loop" if change > 0 else "underflow")


def _is_steady(rates: np.ndarray) -> bool:
    early, late = rates[: len(rates) // 2].mean(), rates[len(rates) // 2 :].mean()
    return bool(early * late > 0 and 0.5 < early / late < 2)


def _loop_weights(frame: Frame, node: Apply, names: Names) -> str:
    assert isinstance(node.op, Scan)
    sizes = {}
    for variable in node.op.split_inputs(node.inputs[1:])[2]:
        top = Region(frame, variable, whole(frame.shape(variable))).best(np.abs)
        if top is not None and variable.dtype.startswith("float") and (name := given_as(top, names)):
            sizes[name.partition("[")[0]] = abs(top.value)
    largest = sorted(sizes, key=lambda name: -sizes[name])
    return f" Every step uses {listing([f'{n} (up to {number(sizes[n])})' for n in largest], 2)}." if sizes else ""


def explain_empty(frame: Frame, variable: Variable, names: Names) -> Step:
    """Which input, or which op, left a variable without elements."""
    text = f"{names.of(frame, variable)} has shape {frame.shape(variable)}"
    start = variable
    while True:
        if (position := names.input_position(frame, variable)) is not None:
            given = f"{names.of_input(position)} has shape {frame.shape(variable)}"
            return Step(
                f"{given}." if variable is start else f"{text} because {given}.", "empty", repr(names.inputs[position])
            )
        if variable in frame.arguments and frame.parent is not None:
            frame, variable = frame.parent, frame.path[-1][0].inputs[1 + frame.graph.inputs.index(variable)]
            continue
        node = variable.owner
        if node is None:
            return Step(f"{text} because a constant array is empty.", "empty", names.of(frame, variable))
        earlier = [v for v in node.inputs if 0 in frame.shape(v)] or _measured_empties(frame, node)
        if not earlier:
            break
        variable = earlier[0]
    subject, line = names.of(frame, variable), where(Element(frame, variable, ()))
    if not node.inputs[0].ndim:
        return Step(f"{text} because {subject}{line} was asked for a length of 0.", "empty", subject)
    source = names.of(frame, node.inputs[0])
    if op_name(node) == "nonzero":
        return Step(f"{text} because no element of {source} is true{line}.", "empty", "the selection")
    link = ": it" if variable is start else f" because {subject}"
    return Step(
        f"{text}{link} takes nothing from {source}, of shape {frame.shape(node.inputs[0])}{line}.", "empty", subject
    )


def _measured_empties(frame: Frame, node: Apply) -> list[Variable]:
    """The empty variables whose lengths a node was given."""
    lengths = [copies(Element(frame, v, ()))[-1] for v in node.inputs if v.ndim == 0 and v.dtype.startswith("int")]
    readers = [length.node for length in lengths if length.frame is frame and length.value == 0]
    return [reader.inputs[0] for reader in readers if reader is not None and isinstance(reader.op, Dim | ShapeOf)]


class _Inquiry:
    """What can be said of one element from the op that made it, and which operand to ask about next."""

    def __init__(self, element: Element, concern: Concern, names: Names) -> None:
        self.copies = copies(element)
        self.element, self.concern, self.names = self.copies[-1], concern, names
        self.value, self.name, self.line = element.value, label(element, names), where(self.element)

    def step(self) -> Step:
        node = self.element.node
        if node is None:
            return self._given()
        if isinstance(node.op, Dim | ShapeOf) and self.value == 0:
            return explain_empty(self.element.frame, node.inputs[0], self.names)
        if isinstance(node.op, Dim | ShapeOf):
            frame, measured = self.element.frame, node.inputs[0]
            return Step(f"{self.names.of(frame, measured)} has shape {frame.shape(measured)}.", "shape")
        if self.concern == "large" and abs(self.value) < _ORDINARY:
            return Step("")
        if isinstance(node.op, Elemwise):
            return self._elementwise(node, node.op)
        if isinstance(node.op, MatMul):
            return self._product()
        if isinstance(node.op, Softmax) and self.value in (0, 1):
            return self._softmax(node)
        return self._combination(node)

    def _given(self) -> Step:
        position = self.names.input_position(self.element.frame, self.element.variable)
        if position is None:
            return rounded_constant(self.element) or self._unwritten() or Step("")
        frame, variable, at = self.element
        text = f"{self.names.of_input(position)} is {number(self.value)}{f' at {key_text(at)}' if at else ''}"
        # A large part around the element may be all zeros: everything, its last axes, or a line along one axis.
        keys = [(*at[:kept], *whole(at[kept:])) for kept in range(len(at))]
        keys += [(*at[:axis], slice(None), *at[axis + 1 :]) for axis in range(len(at) - 1)]
        for key in keys if self.value == 0 else ():
            part = Region(frame, variable, key)
            if part.first(np.asarray) is None and part.count() > 1:
                text = f"{self.names.of_input(position)} is all zeros{f' in {key_text(key)}' * (key != whole(at))}"
                break
        is_data = position < self.names.first_shared
        cause = (
            ("large data" if is_data else "large state") if self.concern == "large" and abs(self.value) > 1e3 else ""
        )
        return Step(f"{text}.", cause or "given", self.names.inputs[position])

    def _unwritten(self) -> Step | None:
        """For a constant: the indexed write that passed this element by."""
        for copy, source in pairwise(self.copies):
            node = copy.node
            if node is not None and isinstance(node.op, Put) and source.variable is node.inputs[0]:
                if not node.origin.gradient:
                    text = f"No index points at {self.name}{where(copy)}, so it keeps its initial {number(self.value)}."
                    return Step(text, "unwritten", self.name)
        return None

    def _elementwise(self, node: Apply, op: Elemwise) -> Step:
        given = operands(self.element)
        values = [operand.value for operand in given]
        is_sum = op.scalar.name in ("add", "sub")
        cancels = is_sum and abs(self.value) < 1e-3 * abs(float(values[0]))
        working = formula(node, [number(value, exact=cancels) for value in values])
        said = f"{self.name} is {working} = {number(self.value)}{self.line}"
        if notable := _integer_loss(node, op, values, self.value, said) or self._rounding(node, op, given, said):
            return notable
        variable = [operand for operand in given if not isinstance(copies(operand)[-1].variable, Constant)]
        if (chosen := chosen_operands(self.element)) is not None:
            onward = [operand for operand in chosen if operand in variable]
            if onward:
                return Step("", next=onward[0], concern=self.concern)
            if node.origin.gradient and self.value == 0 and (written := shorten(source_of(node.origin.location))):
                return Step(f"No gradient flows back through `{written}` here{self.line}.", "switch")
            if op.scalar.name == "switch":
                return Step(f"{self.name} is {number(self.value)}, which a switch chose{self.line}.", "switch")
            return Step(f"{said}: it is at its bound.", "bound", self.name)
        if is_sum and len(variable) == 2 and self.value == 0 and values[0] != 0:
            return self._no_spread(*given) or self._cancellation(op, given, said)
        if is_sum and node.out.dtype.startswith("float") and self.value != 0 and self.concern != "large":
            if abs(self.value) < 8 * np.finfo(node.out.dtype).eps * abs(values[0]):
                return Step(f"{said}: nearly equal numbers cancel, and what is left is rounding.", "cancellation")
        onward, concern = self._suspects(op, given, variable)
        # Steps that the user did not write, or that change nothing, are passed over.
        is_minor = (is_hidden(self.name) and (self.value == 0 or len(variable) < 2)) or "cast" in op.scalar.name
        is_minor |= self.name.startswith(GRADIENT_TERM) and bool(onward) and onward[0].value == self.value
        is_minor |= self.name.startswith("`") and len(variable) == 1 and variable[0].value == self.value
        is_minor |= bool(node.origin.rules) and bool(onward) and onward[0].value == self.value == 0
        also = onward[1] if self.value == 0 and len(onward) > 1 and op.scalar.name != "mul" else None
        if onward and is_minor:
            return Step("", next=onward[0], concern=concern, also=also)
        aside = [operand for operand in variable if operand not in onward[:1]]
        known = [(given_as(operand, self.names) or label(operand, self.names), operand.value) for operand in aside]
        notes = [
            f"{'the earlier ' * (name == self.name)}{name} is {number(value)}"  # as after `p = p / total`
            for name, value in known
            if " " not in name.partition("[")[0] and not also
        ]
        text = f"{said}, where {listing(notes)}." if notes else f"{said}."
        return Step(text, next=onward[0] if onward else None, concern=concern, also=also)

    def _cancellation(self, op: Elemwise, given: list[Element], said: str) -> Step:
        a, b = (label(operand, self.names) for operand in given)
        relation = "are equal" if op.scalar.name == "sub" else "cancel"
        sources = [given_as(operand, self.names) for operand in given]
        copied = f" They are {listing(sources)}." if all(sources) and sources != [a, b] else ""
        lead = "" if is_hidden(self.name) else f"{said}: "
        # They may be equal only because one of them has just lost a small term.
        inquiries = [(operand, _Inquiry(operand, "exact", self.names)) for operand in given]
        lossy = next((operand for operand, inquiry in inquiries if inquiry.has_lost_digits()), None)
        pair = f"both are {a}" if a == b and relation != "cancel" else f"{a} and {b} {relation}"
        return Step(f"{lead}{pair}.{copied}", "equal", self.name, lossy)

    def has_lost_digits(self) -> bool:
        node = self.element.node
        if node is None or not isinstance(node.op, Elemwise):
            return False
        return self._rounding(node, node.op, operands(self.element), "") is not None

    def _no_spread(self, element: Element, centre: Element) -> Step | None:
        """For an element less a value that is broadcast over many, such as their mean: whether they are all equal."""
        shape, centre_shape = (x.frame.shape(x.variable) for x in (element, centre))
        lengths = centre_shape or (1,) * len(shape)
        key = tuple(slice(None) if n == 1 else i for i, n in zip(element.at, lengths, strict=False))
        line = Region(element.frame, element.variable, key)
        if shape and line.count() == 1 and _is_reduced_from(centre, element):
            name = self.names.of(element.frame, element.variable)
            text = f"{name} has shape {shape}, so {name}{key_text(key)} is a single element, and has no spread."
            return Step(text, "single", self.name)
        if not shape or line.count() < 2 or line.count(lambda x: x != element.value):
            return None
        name = f"{self.names.of(element.frame, element.variable)}{key_text(key)}"
        return Step(
            f"{name} has no spread: all {line.count()} elements are {number(element.value)}.", "equal", self.name
        )

    def _rounding(self, node: Apply, op: Elemwise, given: list[Element], said: str) -> Step | None:
        """Underflow, saturation or a lost small term, as far as one op shows them."""
        if not node.out.dtype.startswith("float") or self.concern == "large":
            return None
        values, dtype, scalar = [operand.value for operand in given], node.out.dtype, op.scalar
        for operand in given:
            if operand.value in (0, self.value) and (constant := rounded_constant(operand)):
                return constant
        if not np.isfinite(values).all():
            return None
        if scalar.name in ("add", "sub") and all(values) and abs(self.value) in map(abs, values):
            if self.concern == "exact":
                return Step(f"{said}: the smaller term is too small to change a {dtype}.", "absorbed")
        largest = max(given, key=lambda operand: abs(operand.value))
        if self.value == 0 and all(values) and _underflows(op, node, values):
            smallest = min(given, key=lambda operand: abs(operand.value))
            cause = "vanished" if scalar.name in ("mul", "sqr", "pow", "cast_float32") else "underflow"
            concern: Concern
            onward, concern = (
                (largest, "large") if abs(largest.value) * abs(smallest.value) > 1 else (smallest, "small")
            )
            return Step(f"{said}: the true value is too small for {dtype}.", cause, self.name, onward, concern)
        if scalar.monotone in ("increasing", "decreasing") and scalar.derivative and not scalar.selects:
            if self.value in scalar.image and abs(values[0]) > 1:
                cause = "underflow" if self.value == 0 else "saturated"
                text = f"{said}: {scalar.name} never truly gets there, but in {dtype} it rounds to it."
                return Step(text, cause, self.name, largest, "large")
        return None

    def _suspects(self, op: Elemwise, given: list[Element], variable: list[Element]) -> tuple[list[Element], Concern]:
        """The operands that are themselves unusual in the way that makes the result so, the most telling first."""
        concern, name = self.concern, op.scalar.name
        if concern in ("large", "small"):
            divisors = [given[i] for i in op.scalar.absorbs if name != "pow"]
            sign = 1 if concern == "large" else -1

            def push(operand: Element) -> float:
                size = math.log(abs(operand.value)) if operand.value else 0.0
                return sign * (-size if operand in divisors else size)

            ranked = sorted(
                variable, key=lambda operand: -abs(operand.value) if name in ("add", "sub") else -push(operand)
            )
            if ranked and (len(ranked) == 1 or push(ranked[0]) > 0):
                return ranked, "large" if abs(ranked[0].value) >= 1 else "small"
            return [], concern
        if self.value == 0 and (zeros := [operand for operand in variable if operand.value == 0]):
            return zeros, "exact"
        if concern == "low" and self.value < 0 and name in ("add", "sub", "mul", "true_div"):
            negative = [x for x in variable if x.value < 0 and not (name == "sub" and x == given[1])]
            if negative or len(variable) > 1:
                return sorted(negative, key=lambda operand: operand.value), "low"
        if len(variable) == 1:
            keeps_order = op.scalar.monotone == "increasing" or name == "add"
            return variable, concern if keeps_order else "exact"
        return [], concern

    def _combination(self, node: Apply) -> Step:
        """A reduction, or any op that gathers several elements into one."""
        near, frame, source = regions(self.element), self.element.frame, node.inputs[0]
        near = [region for region in near if region.variable.dtype == source.dtype]
        kind, size = op_name(node), sum(region.count() for region in near)
        said = f"{self.name} is {number(self.value)}{self.line}"
        if isinstance(node.op, Reduce):
            if size == 0:
                return explain_empty(frame, source, self.names)
            noun = {"prod": "product", "max": "largest", "min": "smallest"}.get(kind, kind)
            said += f", the {noun} of {size} element{'s' * (size > 1)} of {self.names.of(frame, source)}"
        scores: dict[str, Any] = {"low": np.negative, "high": np.positive, "large": np.abs}
        score = scores.get(self.concern, lambda x: -np.abs(x - self.value))
        tops = [top for region in near if (top := region.best(score)) is not None]
        top = max(tops, key=lambda element: score(float(element.value)), default=None)
        if top is None or (self.concern == "low" and top.value >= 0):
            return Step(f"{said}.")
        if kind in ("max", "min"):
            return Step(f"{said}.", next=near[0].first(lambda x: x == self.value), concern=self.concern)
        if self.value == 0 and not any(region.count(np.asarray) for region in near):
            is_flag = source.dtype == "bool"
            text = f"{said}, which are all {'false' if is_flag else '0'}." if size > 1 else ""
            if text and is_hidden(self.name):
                terms = "" if is_hidden(self.names.of(frame, source)) else f" of {self.names.of(frame, source)}"
                text = f"It comes from a {kind} of {size} elements{terms}, which are all 0."
            return Step(text if isinstance(node.op, Reduce) else "", next=top)
        if self.value == 0 and "prod" in kind and top.value != 0:
            return Step(
                f"{said}: none is 0, but their product is too small for {source.dtype}.", "underflow", self.name
            )
        if self.value == 0 and "sum" in kind:
            return Step(f"{said}, which cancel.", "equal", self.name)
        is_telling = self.concern in ("large", "low") or top.value == self.value == 0
        return Step(f"{said}.", next=top if is_telling else None, concern=self.concern)

    def _product(self) -> Step:
        sides = regions(self.element)
        said = f"{self.name} is {number(self.value)}{self.line}"
        if sides[0].count() == 0:
            return explain_empty(self.element.frame, sides[0].variable, self.names)
        if self.concern == "large":
            factors = largest_term(self.element)
            return Step(f"{said}. {describe_term(factors, self.names)}", next=factors[0], concern="large")
        for side, line in zip(sides, ("row", "column"), strict=True):
            if not side.count(np.asarray):
                if text := self._zero_line(side):
                    return Step(text, "zeros")
                factor = self.names.of(side.frame, side.variable)
                text = "" if is_hidden(factor) else f"{said}, since the {line} of {factor} behind it is all zeros."
                return Step(text, next=side.first(np.ones_like))
        return Step(f"{said}, a product of {listing([self.names.of(side.frame, side.variable) for side in sides])}.")

    def _zero_line(self, side: Region) -> str:
        """The sentence for a row or column of zeros that is one of an input's."""
        last = side.count() - 1
        ends = [tuple(k if isinstance(i, slice) else i for i in side.key) for k in (0, last)]
        start, end = (copies(Element(side.frame, side.variable, at))[-1] for at in ends)
        position = self.names.input_position(start.frame, start.variable)
        if position is None or end.variable is not start.variable:
            return ""
        key = tuple(i if i == j else slice(None) for i, j in zip(start.at, end.at, strict=True))
        if Region(start.frame, start.variable, key).count(np.asarray):
            return ""
        zeros = f"{self.names.inputs[position]}{key_text(key)} is {'all zeros' if last else '0'}"
        return f"{self.name} is 0{self.line}, since {zeros}."

    def _softmax(self, node: Apply) -> Step:
        own = Element(self.element.frame, node.inputs[0], self.element.at)
        top = regions(self.element)[0].best(np.positive) or own
        said = f"{self.name} is {number(self.value)}{self.line}"
        if np.isinf(own.value):
            return Step(f"{said}, because its score is -inf.", "masked", self.name)
        if self.value == 1:
            text = f"{said}: its score, {number(own.value)}, is so far ahead that the softmax rounds to 1."
            return Step(text, "saturated", self.name, own, "large")
        text = f"{said}: its score is {number(top.value - own.value)} below the best, so the softmax underflows."
        return Step(text, "underflow", self.name, max(own, top, key=lambda score: abs(score.value)), "large")


def _is_reduced_from(centre: Element, element: Element) -> bool:
    """Whether `centre` is a reduction, such as a mean or a maximum, over the variable that holds `element`."""
    centre = copies(centre)[-1]
    if centre.node is not None and op_name(centre.node) == "true_div":
        centre = copies(operands(centre)[0])[-1]
    return centre.node is not None and isinstance(centre.node.op, Reduce) and centre.node.inputs[0] is element.variable


def largest_term(element: Element) -> list[Element]:
    """The two factors of the largest term in an element of a matrix product, the larger first."""
    sides = regions(element)
    k = int(np.nan_to_num(np.abs(sides[0].values.astype("float64") * sides[1].values)).argmax())
    factors = [Element(s.frame, s.variable, tuple(k if isinstance(i, slice) else i for i in s.key)) for s in sides]
    return sorted(factors, key=lambda factor: -abs(factor.value))


def describe_term(factors: list[Element], names: Names) -> str:
    terms, values = (
        " * ".join(parts) for parts in zip(*((label(f, names), number(f.value)) for f in factors), strict=True)
    )
    return f"Its largest term is {terms} = {values}."


def _underflows(op: Elemwise, node: Apply, values: list[Any]) -> bool:
    try:
        with np.errstate(all="ignore", under="raise"):
            op.evaluate(node, *map(np.asarray, values))
    except FloatingPointError:
        return True
    return False


def _integer_loss(node: Apply, op: Elemwise, values: list[Any], result: Any, said: str) -> Step | None:
    dtype, name = node.out.dtype, op.scalar.name
    if "int" not in dtype:
        return None
    if name.startswith("cast_"):
        true = float(values[0])
    elif name in ("add", "sub", "mul", "sqr", "neg", "pow", "abs"):
        with np.errstate(all="ignore"):
            true = float(op.scalar.numpy(*(np.asarray(value, "float64") for value in values)))
    else:
        true = values[0] / values[1] if name == "int_div" else result
    limits = np.iinfo(dtype)
    if not limits.min <= true <= limits.max:
        room = f"{dtype} ({limits.min} to {limits.max})"
        text = f"{said}: {number(true, exact=True)} does not fit in {room}, so it wrapped around."
        return Step(text, "wrapped", dtype)
    if result == 0 and true != 0:
        return Step(f"{said}: the fraction was dropped, since the result is an integer.", "truncated")
    return None
