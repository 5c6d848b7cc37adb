"""Following one bad element of a log-density back to the condition, the input or the arithmetic that made it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from pytensor import scalar
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc, Join, MakeVector, ScalarFromTensor, TensorFromScalar
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.shape import Shape, Shape_i

import symgraph
import symgraph.tensor as T
from symgraph.guard import Given
from symgraph.pytensor.importing import Importer
from symgraph.pytensor.performing import is_tensor, type_for

Index = tuple[int, ...]
Test = Callable[[np.ndarray], Any]

_SYMBOLS = {"LT": "<", "LE": "<=", "GT": ">", "GE": ">=", "EQ": "==", "NEQ": "!="}
_CONNECTIVES = (scalar.AND, scalar.OR, scalar.Invert, scalar.Cast, scalar.Identity)


def _is_check(node: Any) -> bool:
    return hasattr(node.op, "can_be_replaced_by_ninf")


def _function(node: Any) -> Any:
    return node.op.scalar_op if isinstance(node.op, Elemwise) else None


class _Rejecting(Importer):
    """Keeps PyMC's checks in the graph, and computes them as its samplers do."""

    def by_rule(self, node: Any, inputs: list[Any]) -> Any:
        if not _is_check(node):
            return super().by_rule(node, inputs)
        return T.switch(T.all(T.stack(inputs[1:])), inputs[0], T.constant(-np.inf, dtype="float32"))


class Run:
    """A graph as it was written, with its inputs' values. Any other input is a shared variable."""

    def __init__(self, outputs: Sequence[Any], point: Mapping[Any, Any]) -> None:
        leaves, importer = [x for x in graph_inputs(outputs) if not isinstance(x, Constant)], _Rejecting()
        arrays = [importer.objects.to_array(x.type, point[x] if x in point else x.get_value()) for x in leaves]
        inputs = [type_for(x.type)(x.name) for x in leaves]
        self.given = [Given(x, array, "variable") for x, array in zip(inputs, arrays, strict=True)]
        self.imported = importer.variables(leaves, outputs, inputs) | dict(zip(leaves, inputs, strict=True))
        self.values: dict[Any, np.ndarray] = {}

    def compute(self) -> Run:
        wanted = {x: new for x, new in self.imported.items() if is_tensor(x.type)}
        inputs, mode = [each.variable for each in self.given], symgraph.Mode("py", "stabilize")
        function = symgraph.function(inputs, list(wanted.values()), mode, on_unused_input="ignore")
        self.values = dict(zip(wanted, function(*(each.value for each in self.given)), strict=True))
        return self


class Element(NamedTuple):
    run: Run
    variable: Any
    at: Index

    @property
    def value(self) -> Any:
        return self.run.values[self.variable][self.at]

    @property
    def is_literal(self) -> bool:
        return isinstance(self.variable, Constant) and self.variable.data.size == 1 and self.variable.name is None

    def operand(self, position: int) -> Element:
        """The element that an elementwise op reads from one of its inputs."""
        x = self.variable.owner.inputs[position]
        shape = self.run.values[x].shape
        return Element(
            self.run, x, tuple(min(i, n - 1) for i, n in zip(self.at[::-1], shape[::-1], strict=False))[::-1]
        )

    def source(self, test: Test) -> Element | None:
        """The first element that passes `test`, among those that this one may be computed from."""
        node = self.variable.owner
        if isinstance(node.op, MakeVector):
            return Element(self.run, node.inputs[self.at[0]], ())
        for position, x in enumerate(node.inputs):
            if x not in self.run.values:
                continue
            fixed: dict[int, int] = {}
            if isinstance(node.op, Elemwise | Alloc):
                fixed = dict(enumerate(self.operand(position).at))
            elif isinstance(node.op, DimShuffle):
                fixed = {axis: i for axis, i in zip(node.op.new_order, self.at, strict=True) if axis != "x"}
            elif isinstance(node.op, Join):  # an axis that is as long as the result's is not the one that is joined
                lengths = zip(self.run.values[x].shape, self.run.values[self.variable].shape, strict=False)
                fixed = {axis: self.at[axis] for axis, (part, whole) in enumerate(lengths) if part == whole}
            elif isinstance(node.op, CAReduce) and node.op.axis is not None:
                fixed = dict(zip([axis for axis in range(x.ndim) if axis not in node.op.axis], self.at, strict=True))
            array = self.run.values[x]
            part = array[tuple(fixed.get(axis, slice(None)) for axis in range(array.ndim))]
            if (found := first(test(np.asarray(part)))) is not None:
                free = iter(found)
                return Element(self.run, x, tuple(fixed[a] if a in fixed else next(free) for a in range(array.ndim)))
        return None

    def unwrapped(self) -> Element:
        """The same number, before it was cast or stretched."""
        element = self
        while (node := element.variable.owner) is not None and element.variable.name is None:
            is_view = isinstance(node.op, DimShuffle | Alloc | ScalarFromTensor | TensorFromScalar)
            if not is_view and not isinstance(_function(node), scalar.Cast):
                break
            element = element.source(lambda x: np.ones(x.shape, bool)) or element
        return element

    def unchecked(self) -> Element | None:
        """If this is the result of one of PyMC's checks, what it would be had that passed."""
        element = self
        while (node := element.variable.owner) is not None and isinstance(node.op, Alloc):
            element = element.operand(0)
        return element.operand(0) if node is not None and _is_check(node) else None

    def label(self) -> str:
        return f"{self.variable.name}{list(self.at) if self.at else ''}"


def first(mask: np.ndarray) -> Index | None:
    return tuple(map(int, np.unravel_index(mask.argmax(), mask.shape))) if mask.any() else None


def is_bad(x: np.ndarray) -> np.ndarray:
    return ~np.isfinite(x)


def is_equality(element: Element) -> bool:
    """Whether this is an `==` that holds."""
    node = element.variable.owner
    return node is not None and isinstance(_function(node), scalar.EQ) and bool(element.value)


def is_pole(element: Element) -> bool:
    """Whether this is the logarithm of 0."""
    node = element.variable.owner
    return node is not None and isinstance(_function(node), scalar.Log | scalar.Log1p) and element.value == -np.inf


def inputs_read(output: Any) -> list[Any]:
    """The inputs and constants on whose values, and not only shapes, a variable depends."""
    shapes = [x for x in ancestors([output]) if x.owner is not None and isinstance(x.owner.op, Shape | Shape_i)]
    return list(graph_inputs([output], blockers=shapes))


class Cause(NamedTuple):
    end: Element  # a comparison, an input, or where the bad value is born
    is_condition: bool = False
    requirement: str | None = None  # the words of PyMC's check, which makes a whole term -inf


def trace(element: Element) -> Cause:
    """A 0 is followed too, from a logarithm back to `exp(-inf)`, since that is how a mixture's components fail."""
    origin = element  # the last on the way that is not finite
    special: Element | None = None
    while (node := element.variable.owner) is not None:
        origin = element if is_bad(element.value) else origin
        if _is_check(node):
            conditions = [Element(element.run, x, ()) for x in node.inputs[1:]]
            if (failed := next((each for each in conditions if not each.value), None)) is not None:
                return Cause(_decisive(failed), True, node.op.msg)
            following: Element | None = element.operand(0)
        elif isinstance(_function(node), scalar.Switch):
            following = element.operand(1 if element.operand(0).value else 2)
            if following.unwrapped().is_literal:
                return Cause(special or _decisive(element.operand(0)), True)
            # In `switch(x == 0, switch(m == 0, 0, -inf), ...)` the cause is that x is 0.
            test = _decisive(element.operand(0))
            is_nested = following.variable.owner and isinstance(_function(following.variable.owner), scalar.Switch)
            special = test if is_nested and is_equality(test) else None
        elif isinstance(node.op, Scan) and (step := _in_step(element)) is not None:
            following = step
        else:
            following = element.source(np.isnan) or element.source(is_bad)
            if following is None and (element.value == 0 or isinstance(_function(node), scalar.Log)):
                following = element.source(lambda x: (x == 0) & (x.dtype.kind == "f"))
        if following is None:
            break
        element = following
    return Cause(element if is_bad(element.value) else origin)


def _in_step(element: Element) -> Element | None:
    """The element in the graph of the step that made it, for an output of a scan that is not fed back."""
    node, values = element.variable.owner, element.run.values
    op, (step, *at) = node.op, element.at or (0,)
    outputs = dict(zip(op.outer_nitsot_outs(node.outputs), op.inner_nitsot_outs(op.inner_outputs), strict=True))
    if element.variable not in outputs or op.info.n_mit_mot or op.info.n_untraced_sit_sot:
        return None
    if not all(x in values for x in node.inputs):
        return None
    buffers = [*op.outer_mitsot_outs(node.outputs), *op.outer_sitsot_outs(node.outputs)]
    given = [values[x][step] for x in op.outer_seqs(node.inputs)]
    given += [values[x][step + t - min(taps)] for x, taps in zip(buffers, op.info.tap_array, strict=True) for t in taps]
    given += [values[x] for x in op.outer_non_seqs(node.inputs)]
    inner = outputs[element.variable]
    return Element(Run([inner], dict(zip(op.inner_inputs, given, strict=True))).compute(), inner, tuple(at))


def _decisive(element: Element) -> Element:
    """The comparison that settles a compound condition."""
    while (node := element.variable.owner) is not None:
        function = _function(node)
        if function is not None and not isinstance(function, _CONNECTIVES):
            break
        truth = bool(element.value) != isinstance(function, scalar.Invert)
        if (following := element.source(lambda x, truth=truth: (x != 0) == truth)) is None:  # type: ignore[misc]
            break
        element = following
    return element


def _word(element: Element) -> str:
    """A name or a number. A distance, as in `isclose`, is spelled out, since the number alone says little."""
    if element.variable.name:
        return element.label()
    if (node := element.variable.owner) is not None and isinstance(_function(node), scalar.Abs):
        gap = element.operand(0).unwrapped()
        if gap.variable.owner is not None and isinstance(_function(gap.variable.owner), scalar.Sub):
            return f"abs({_word(gap.operand(0).unwrapped())} - {_word(gap.operand(1).unwrapped())})"
    return f"{element.value:.6g}"


def comparison(element: Element) -> tuple[str, list[Element]]:
    """A condition as text, and its operands."""
    if (node := element.variable.owner) is None or (function := _function(node)) is None:
        return element.label() if element.variable.name else "a condition", []
    operands = [element.operand(position).unwrapped() for position in range(len(node.inputs))]
    words = [_word(each) for each in operands]
    symbol = _SYMBOLS.get(type(function).__name__)
    return f" {symbol} ".join(words) if symbol else f"{function}({', '.join(words)})", operands
