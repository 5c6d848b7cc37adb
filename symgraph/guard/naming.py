"""The user's own words for variables and numbers. Few variables are named, so most names are read from the source."""

from __future__ import annotations

import ast
import math
from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import numpy as np

from symgraph.graph import Apply, Constant, Graph, Location, Origin, Variable, all_nodes
from symgraph.graph.dtypes import FLOAT32, DType, computable
from symgraph.graph.forking import cached_property
from symgraph.guard.replay.half import is_written_cast
from symgraph.guard.replay.interpreter import Element, Frame
from symgraph.guard.trace.sources import copies, state_number
from symgraph.guard.vocabulary import Vocabulary
from symgraph.ops.scalar.casts import CAST_OPS

_LONGEST_NAME = 48
_OPERATORS: dict[type, str] = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "true_div", ast.Pow: "pow"}
_OPERATORS |= {ast.MatMult: "dot", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}


class Wording(Enum):
    """What kind of words stand for a variable."""

    NAME = auto()  # the user's own name for it, or a number
    EXPRESSION = auto()  # its source text
    DESCRIPTION = auto()  # such as "the sum in `x.mean()`"
    GRADIENT = auto()  # it is a term of a derivative


class Name(str):
    """Words for a variable, which know what kind they are."""

    wording: Wording

    def __new__(cls, text: str, wording: Wording = Wording.NAME) -> Name:
        name = super().__new__(cls, text)
        name.wording = wording
        return name

    @property
    def is_hidden(self) -> bool:
        """Whether it is an intermediate result that the user never wrote."""
        return self.wording in (Wording.DESCRIPTION, Wording.GRADIENT)


_GRADIENT_TERM = Name("a gradient term", Wording.GRADIENT)


def number(value: Any, exact: bool = False) -> str:
    """Four digits, or all of them if they are asked for or if four would pass the number off as a whole one."""
    value = computable(np.asarray(value))[()]
    if value.dtype.kind != "f":
        return str(value)
    if np.isnan(value):
        return "nan"
    size = abs(float(value))
    short = f"{float(value) + 0.0:.4g}"
    if size < 1e10 and value == int(value) and (exact or size < 1e6):
        return str(int(value))
    is_misleading = abs(value) < 10 and float(short).is_integer()
    return str(value) if (exact or is_misleading) and math.isfinite(value) else short


def limit_text(dtype: DType) -> str:
    return f"{dtype.max:.{2 if dtype.max > 1e6 else 6}g}"


def factor_text(factor: float) -> str:
    """Two digits of a rate of growth, or of its excess over 1."""
    return number(float(f"{factor:.2g}")) if factor > 2 else f"{1 + float(f'{factor - 1:.2g}'):g}"


def shorten(text: str, width: int = _LONGEST_NAME) -> str:
    """One line of bounded length."""
    text = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return text if len(text) <= width else text[: width - 3] + "..."


def listing(items: Sequence[str], most: int = 3) -> str:
    shown = [*items[:most], f"{len(items) - most} more"] if len(items) > most else list(items)
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def key_text(key: Sequence[int | slice]) -> str:
    return f"[{', '.join(':' if isinstance(entry, slice) else str(entry) for entry in key)}]"


def op_name(node: Apply) -> str:
    return shorten(str(node.op).partition("{")[0].partition("[")[0])


def source_of(location: Location | None) -> str:
    """The expression that a location spans, if it lies on one line."""
    if location is None or location.start_column is None or (location.end_column or 0) > len(location.text.encode()):
        return ""
    text = location.text.encode()[location.start_column : location.end_column].decode(errors="replace")
    return text if _parse(text) is not None else ""


def _parse(text: str) -> ast.stmt | None:
    try:
        statements = ast.parse(text.strip()).body
    except (SyntaxError, ValueError):
        return None
    return statements[0] if len(statements) == 1 else None


def expression_of(location: Location | None) -> ast.expr | None:
    """The syntax tree of what a location spans. `p /= total` gives `p / total`."""
    match _parse(source_of(location)):
        case ast.Expr(value):
            return value
        case ast.AugAssign(target, operator, value):
            return ast.BinOp(target, operator, value)
    return None


def assigned_name(origin: Origin) -> str:
    """`x`, for an expression that is the whole right side of `x = ...`."""
    location = origin.location
    statement, expression = _parse(location.text if location else ""), source_of(location)
    if isinstance(updated := _parse(expression), ast.AugAssign):
        return updated.target.id if isinstance(updated.target, ast.Name) else ""
    if not expression or not isinstance(statement, ast.Assign) or not isinstance(statement.targets[0], ast.Name):
        return ""
    return statement.targets[0].id if ast.unparse(statement.value) == ast.unparse(ast.parse(expression)) else ""


def name_at_use(graph: Graph, variable: Variable, near: Location | None = None) -> str:
    """The Python name under which the source passes a variable to an operator or a function.

    With `near`, only uses in the same Python function count.
    """
    views = [variable]
    for view in views:
        for node in graph.readers.get(view, ()):
            if node.primitive.is_relabelling:
                views += node.outputs if node.origin.call != "dimshuffle" else ()
            elif not node.origin.gradient and not node.origin.rules and (written := operand_trees(node)):
                place = node.origin.location
                is_near = near is None or (place and (place.filename, place.function) == (near.filename, near.function))
                if is_near and isinstance(name := written[node.inputs.index(view)], ast.Name):
                    return name.id
    return ""


def operand_trees(node: Apply) -> Sequence[ast.expr]:
    """The source of each operand, if the node is just the operator or the call that its source shows."""
    name, found = op_name(node), []
    match expression_of(node.origin.location):
        case ast.Call() as called if has_starred(called):
            pass
        case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
            found = [left, right] if _OPERATORS.get(type(operator)) == name else []
        case ast.Call(ast.Attribute(subject, method), arguments) if _is_method(node, arguments):
            is_same = _SYNONYMS.get(method, method) == name and method != "where"
            found = [subject, *arguments][: len(node.inputs)] if is_same else []
        case ast.Call(ast.Attribute(attr=function) | ast.Name(id=function), arguments):
            found = arguments if _SYNONYMS.get(function, function) == name else []
    return found if len(found) == len(node.inputs) else []


def has_starred(called: ast.Call) -> bool:
    """Whether the call unpacks a sequence, so that its source does not show which operand is which."""
    return any(isinstance(argument, ast.Starred) for argument in called.args)


def _is_method(node: Apply, arguments: Sequence[ast.expr]) -> bool:
    """Whether the first operand stands before the dot, as in `x.pow(2)` and `x.softmax(-1)`."""
    is_unary = len(node.inputs) == 1 and not isinstance(node.inputs[0], Constant)
    values = (argument.operand if isinstance(argument, ast.UnaryOp) else argument for argument in arguments)
    return len(arguments) + 1 == len(node.inputs) or (is_unary and all(isinstance(x, ast.Constant) for x in values))


_SYNONYMS = {"where": "switch", "power": "pow", "logsoftmax": "log_softmax", "matrix_inverse": "inverse"}
_SYNONYMS |= {"div": "true_div", "divide": "true_div", "reciprocal": "inv", "clamp": "clip", "lgamma": "gammaln"}
_SYNONYMS |= {f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}


def is_in_library(node: Apply) -> bool:
    """Whether an importer has said that the node's line only leads to its op, by a name such as "aten.mul"."""
    return "." in node.origin.call


def is_drawn(variable: Variable) -> bool:
    """Whether it is a constant that holds another framework's random numbers."""
    return isinstance(variable, Constant) and variable.origin.call == "random" and variable.written is None


def written_operands(node: Apply) -> list[str]:
    return [ast.unparse(tree) for tree in operand_trees(node)]


def input_name(graph: Graph, position: int, given: Variable, is_shared: bool) -> str:
    name = given.name or assigned_name(given.origin) or name_at_use(graph, graph.inputs[position])
    if name or not is_shared:
        return name or f"argument {position}"
    return f"shared variable at {given.origin.location}" if given.origin.frames else f"shared variable {position}"


class Names:
    """Names within one function. `inputs` are those of its inputs, of which the last are shared from `first_shared`.

    `source` is its graph as the user built it. `nouns` say what each input is, such as "parameter".
    """

    def __init__(
        self,
        inputs: Sequence[str],
        first_shared: int,
        source: Graph | None = None,
        nouns: Sequence[str] = (),
        vocabulary: Vocabulary | None = None,
        coordinates: Sequence[Sequence[int]] = (),
    ) -> None:
        # The inputs that are a sparse matrix's values, each with the inputs that hold their rows and columns.
        self.coordinates = {int(values): tuple(map(int, axes)) for values, *axes in coordinates}
        self.given, self.first_shared, self._source = list(inputs), first_shared, source
        self.nouns = list(nouns) or ["shared variable" if k >= first_shared else "argument" for k in range(len(inputs))]
        self.vocabulary = vocabulary or Vocabulary()
        totals, seen = Counter(inputs), Counter[str]()
        self.inputs = []
        for name in inputs:  # libraries call every layer's weights "W"
            seen[name] += 1
            self.inputs.append(shorten(name) + (f"#{seen[name]}" if totals[name] > 1 else ""))

    @cached_property
    def _dtypes(self) -> dict[int, DType]:
        """By its serial, the dtype of each of the user's expressions. A cast's gradient has another."""
        nodes = all_nodes(self._source) if self._source else ()
        return {node.origin.serial: node.out.dtype for node in nodes if not is_written_cast(node)}

    def dtype(self, variable: Variable) -> DType:
        """As the user wrote it, which is half precision also for a result that was kept in float32."""
        if variable.dtype != FLOAT32 or variable.owner is None or not variable.owner.origin.serial:
            return variable.dtype
        if self.vocabulary.framework:  # it is inside one of its kernels, where it does have float32
            return FLOAT32
        written = self._dtypes.get(variable.owner.origin.serial, FLOAT32)
        return written if written.is_half else FLOAT32

    def input_position(self, frame: Frame, variable: Variable) -> int | None:
        """Which input of the function a variable is, if it is one."""
        return frame.graph.inputs.index(variable) if frame.parent is None and variable in frame.arguments else None

    def place(self, frame: Frame, variable: Variable, at: tuple[int, ...]) -> tuple[int, ...]:
        """An index as the user knows it, which for a stored value of a sparse input is its row and column."""
        position = self.input_position(frame, variable)
        axes = () if position is None else self.coordinates.get(position, ())
        return tuple(int(frame.value(frame.graph.inputs[axis])[at]) for axis in axes) or at

    def of_input(self, position: int) -> str:
        kind = f"the {self.nouns[position]}"
        name = self.inputs[position]
        return f"the {name}" if name.startswith(("argument ", "shared variable ")) else f"{kind} '{name}'"

    def short(self, frame: Frame, variable: Variable) -> str:
        """A name that the user gave, in the graph or in Python, or nothing."""
        if (position := self.input_position(frame, variable)) is not None:
            return self.inputs[position]
        if variable in frame.arguments:
            return shorten(name_at_use(frame.graph, variable) or variable.name or self._outer_name(frame, variable))
        node = variable.owner
        if variable.name or node is None:
            is_array = node is None and variable.ndim > 0
            return shorten(variable.name or (name_at_use(frame.graph, variable) if is_array else ""))
        if node.origin.gradient:
            return name_at_use(frame.graph, variable)
        if _ends_expression(frame.graph, node) and len(node.outputs) == 1:
            return assigned_name(node.origin) or name_at_use(frame.graph, variable)
        return name_at_use(frame.graph, variable) if len(node.outputs) > 1 else ""

    def _outer_name(self, frame: Frame, variable: Variable) -> str:
        if frame.parent is None or state_number(frame, variable) is not None:
            return ""
        return self.short(frame.parent, frame.path[-1][0].inputs[1 + frame.graph.inputs.index(variable)])

    def of(self, frame: Frame, variable: Variable) -> Name:
        """A name, or failing that the expression or a description."""
        while not (name := self.short(frame, variable)):
            node = None if variable in frame.arguments else variable.owner
            if node is None and isinstance(variable, Constant):
                if is_drawn(variable):
                    return Name("the random draw", Wording.EXPRESSION)
                is_number = variable.data.size == 1
                return (
                    Name(number(variable.data.flat[0])) if is_number else Name("a constant array", Wording.EXPRESSION)
                )
            if node is None and state_number(frame, variable) is not None:
                is_gradient = frame.path[-1][0].origin.gradient
                return _GRADIENT_TERM if is_gradient else Name("the scan's state", Wording.EXPRESSION)
            if node is None:
                return Name("an input of the inner graph", Wording.DESCRIPTION)
            if not is_plumbing(frame.graph, node):
                return self._describe(frame.graph, node)
            variable = node.inputs[0]
        return Name(name)

    def _describe(self, graph: Graph, node: Apply) -> Name:
        text = shorten(source_of(node.origin.location))
        expression = f"`{text}`" if text else f"the expression at {node.origin.location or 'an unknown line'}"
        if node.origin.gradient:
            return _GRADIENT_TERM
        if text and _ends_expression(graph, node):
            return Name(expression, Wording.EXPRESSION)
        return Name(f"the {_NOUNS.get(op_name(node), op_name(node))} in {expression}", Wording.DESCRIPTION)

    def label(self, element: Element) -> Name:
        """The first name that the user gave to this element or to one that it copies."""
        chain = copies(element)
        named = [copy for copy in chain if self.short(copy.frame, copy.variable)]
        labels = [self.element(copy) for copy in named[:1] or reversed(chain)]
        return next((name for name in labels if not name.is_hidden), labels[0])

    def given_as(self, element: Element) -> Name:
        """Where an element stands in the function's inputs. Empty if it is no copy of one of theirs."""
        source = copies(element)[-1]
        return Name("") if self.input_position(source.frame, source.variable) is None else self.element(source)

    def element(self, element: Element) -> Name:
        """Such as `ratio[1, 0]`."""
        frame, variable, at = element
        # Broadcasting adds axes that the user's variable does not have.
        while not self.short(frame, variable) and (node := Element(frame, variable, at).node):
            if not is_plumbing(frame.graph, node):
                break
            order = getattr(node.op, "order", range(len(at)))
            variable = node.inputs[0]
            at = tuple(at[order.index(axis)] if axis in order else 0 for axis in range(variable.ndim))
        name = self.of(frame, variable)
        if not at or (isinstance(variable, Constant) and variable.data.size == 1):
            return name
        return Name(f"{name}{' at ' if ' ' in name else ''}{key_text(self.place(frame, variable, at))}", name.wording)


_NOUNS = {
    "shape": "length",
    "true_div": "quotient",
    "mul": "product",
    "add": "sum",
    "sub": "difference",
    "sqr": "square",
}


def _ends_expression(graph: Graph, node: Apply) -> bool:
    """Whether a node gives the value of its source expression, rather than a part of how that is computed."""
    if node.origin.gradient:
        return False
    readers = [reader for output in node.outputs for reader in graph.readers.get(output, ())]
    same = [r for r in readers if r.origin.frames == node.origin.frames and not r.origin.gradient]
    # A helper that is called in a loop feeds its own line, but it then does so with the same op.
    return all(reader.op == node.op and not node.origin.call for reader in same)


def is_plumbing(graph: Graph, node: Apply) -> bool:
    is_neutral = node.primitive.is_relabelling or (node.op in CAST_OPS and node.out.dtype.is_float)
    return is_neutral and not _ends_expression(graph, node)


def formula(node: Apply, operands: Sequence[str]) -> str:
    """An elementwise node, written out on the given operands."""
    symbol = "" if node.primitive.scalar is None else node.primitive.scalar.symbol
    if not symbol or len(operands) == 1:
        return f"{symbol or op_name(node)}({', '.join(operands)})"
    left, right = operands
    left = f"({left})" if left.startswith("-") and symbol == "**" else left
    return f"{left} {symbol} " + (f"({right})" if right.startswith("-") and symbol in "+-" else right)


def where(element: Element) -> str:
    """Such as " (model.py:12, step 3)"."""
    node = element.node
    parts = [str(node.origin.location)] if node is not None and node.origin.frames else []
    parts += [f"step {step}" for outer, step in element.frame.path if hasattr(outer.op, "n_states")]
    return f" ({', '.join(parts)})" if parts else ""
