"""Building an expression and its source text together, so that what a report prints is what it ran."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from symgraph import tensor
from symgraph.graph import Apply, Graph, Location, Variable, all_nodes, leaves, toposort
from symgraph.guard.naming import (
    assigned_name,
    expression_of,
    has_starred,
    is_drawn,
    name_at_use,
    op_name,
    operand_trees,
    source_of,
)
from symgraph.guard.vocabulary import MODULE
from symgraph.ops.constants import like, scalar_value
from symgraph.ops.scalar.random import UNIFORM

_OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "&": operator.and_,
    "<=": operator.le,
    ">=": operator.ge,
}
_LONGEST = 72


class Code(NamedTuple):
    value: Any  # a variable, or a Python number
    text: str  # in parentheses wherever they might be needed

    def __str__(self) -> str:
        text = ast.unparse(ast.parse(self.text))
        return re.sub(r"(?<![\w.])(\d)(0{5,})\.0\b", lambda round_: f"{round_[1]}e{len(round_[2])}", text)


def _typed(arguments: Sequence[Code | float]) -> list[Code]:
    """Numbers take the dtype of the floats beside them, as they do in a program of that floatX."""
    floats = [
        a.value for a in arguments if isinstance(a, Code) and isinstance(a.value, Variable) and a.value.dtype.is_float
    ]
    return [
        a if isinstance(a, Code) else Code(like(a, floats[0]) if floats and isinstance(a, float) else a, _literal(a))
        for a in arguments
    ]


def _literal(value: float) -> str:
    return f"({value:.9g})"


def call(function: str, *arguments: Code | float, **options: Any) -> Code:
    """A call of the public function `T.<function>`."""
    given = _typed(arguments)
    texts = [*(argument.text for argument in given), *(f"{name}={value!r}" for name, value in options.items())]
    result = operator.attrgetter(function)(tensor)(*(argument.value for argument in given), **options)
    return Code(result, f"{MODULE}.{function}({', '.join(texts)})")


def infix(left: Code | float, symbol: str, right: Code | float) -> Code:
    a, b = _typed([left, right])
    return Code(_OPERATORS[symbol](a.value, b.value), f"({a.text} {symbol} {b.text})")


def module_name(graph: Graph, filename: str | None) -> str:
    """The name under which a file of the user's calls the functions of symgraph.tensor."""
    origins = [(variable.origin, "") for variable in graph.inputs]
    origins += [(node.origin, op_name(node)) for node in all_nodes(graph) if node.primitive.scalar]
    for origin, function in (pair for pair in origins if pair[0].location and pair[0].location.filename == filename):
        match expression_of(origin.location):
            case ast.Call(ast.Attribute(module, called), [_, *_]) if called in tensor.__all__ and function in (
                "",
                called,
            ):
                return ast.unparse(module)
    return "T"


def with_module_name(text: str, graph: Graph, filename: str | None) -> str:
    return text.replace(f"{MODULE}.", f"{module_name(graph, filename)}.") if MODULE in text else text


class Site:
    """One node of the user's program, with its operands as the source spells them.

    They are called a and b where the source does not show them: inside a library function, in an expression of several
    lines, or if they draw random numbers, which a second copy of their text would draw again.
    """

    def __init__(self, node: Apply) -> None:
        self.node, self.written = node, source_of(node.origin.location)
        tree = None if _draws(node) else _spelled_out(node)
        self.is_in_source = tree is not None
        if tree is None:
            symbol, letters = node.primitive.scalar and node.primitive.scalar.symbol, "abcd"[: len(node.inputs)]
            plain = (
                f"a {symbol} b" if symbol and len(letters) == 2 else f"{MODULE}.{op_name(node)}({', '.join(letters)})"
            )
            tree = ast.parse(plain, mode="eval").body
        self._tree = tree
        self._first = ast.dump(parts[0]) if self.is_in_source and (parts := operand_trees(node)) else None
        pairs = zip(node.inputs, self._children(tree), strict=False)
        self.operands = [Code(variable, f"({ast.unparse(part)})") for variable, part in pairs]
        self.whole = Code(node.out, f"({ast.unparse(tree)})")

    def in_place(self, code: Code) -> str:
        """What to paste over the node's source."""
        match ast.parse(self.written or "0").body[0]:
            case ast.AugAssign(target):
                return f"{ast.unparse(target)} = {code}"
            case ast.Expr(ast.Call()) if not assigned_name(self.node.origin):
                return str(code) if isinstance(ast.parse(code.text, mode="eval").body, ast.Call) else f"({code})"
        return str(code)

    def with_operands(self, changed: Mapping[int, Code]) -> Code:
        tree = deepcopy(self._tree)
        parts = self._children(tree)
        for position, code in changed.items():
            parts[position] = ast.parse(code.text, mode="eval").body
        if isinstance(tree, ast.BinOp):
            tree.left, tree.right = parts
        elif isinstance(tree, ast.Call) and isinstance(tree.func, ast.Attribute) and parts is not tree.args:
            tree.func.value, *tree.args = parts
        inputs = [changed[k].value if k in changed else x for k, x in enumerate(self.node.inputs)]
        return Code(self.node.op(*inputs), f"({ast.unparse(tree)})")

    def _children(self, tree: ast.expr) -> list[ast.expr]:
        match tree:
            case ast.BinOp(left, _, right):
                return [left, right]
            case ast.Call(ast.Attribute(subject), arguments) if ast.dump(subject) == self._first:
                return [subject, *arguments]
        return tree.args if isinstance(tree, ast.Call) else []


def _draws(node: Apply) -> bool:
    """Whether evaluating the node's source text makes a random draw."""
    place = node.origin.location
    nearby = [node]
    for other in nearby:
        if other.op in UNIFORM.values() or any(map(is_drawn, other.inputs)):
            return True
        owners = (x.owner for x in other.inputs if x.owner is not None and x.owner not in nearby)
        nearby += [
            owner for owner in owners if place and any(lies_within(frame, place) for frame in owner.origin.stack)
        ]
    return False


def lies_within(inner: Location, outer: Location) -> bool:
    is_after_start = (inner.start_column or 0) >= (outer.start_column or 0)
    return inner[:2] == outer[:2] and is_after_start and (inner.end_column or 0) <= (outer.end_column or 0)


def _spelled_out(node: Apply) -> ast.expr | None:
    """The source of a node, in a form that shows its operands. `x.std(0)` is `T.sqrt(x.var(0))`."""
    tree = expression_of(node.origin.location)
    if operand_trees(node) and isinstance(tree, ast.BinOp | ast.Call):
        return tree
    if not isinstance(tree, ast.Call) or not isinstance(tree.func, ast.Attribute) or tree.func.attr != node.origin.call:
        return None
    if has_starred(tree):
        return None
    arguments, subject = list(tree.args), tree.func.value
    if arguments and not isinstance(arguments[0], ast.Constant | ast.UnaryOp):
        if ast.unparse(subject) != module_name(
            Graph(leaves(node.outputs), node.outputs), node.origin.stack[0].filename
        ):
            return None
        subject = arguments.pop(0)
    # The other arguments, by name. Anything unusual among them would need another spelling.
    names = ("L", "axis") if node.origin.call == "norm" else ("axis",)
    options = dict(zip(names, arguments, strict=False)) | {
        keyword.arg or "": keyword.value for keyword in tree.keywords
    }
    axis, x = options.get("axis"), f"({ast.unparse(subject)})"
    is_plain = len(arguments) <= len(names) and options.keys() <= {*names, "keepdims", "ddof"}
    if not is_plain or not isinstance(axis, ast.Constant | ast.UnaryOp | None):
        return None
    listed = ", ".join(f"{name}={ast.unparse(value)}" for name, value in options.items() if name != "L")
    count = "size" if axis is None or ast.unparse(axis) == "None" else f"shape[{ast.unparse(axis)}]"
    text = {
        ("mean", "true_div"): f"{x}.sum({listed}) / {x}.{count}" if len(x) <= _LONGEST // 3 else None,
        ("std", "sqrt"): f"{MODULE}.sqrt({x}.var({listed}))",
        ("norm", "sqrt"): f"{MODULE}.sqrt(({x} ** 2).sum({listed}))",
    }.get((node.origin.call, op_name(node)))
    return None if text is None else ast.parse(text, mode="eval").body


def spell(result: Variable, given: Sequence[Variable], site: Apply) -> Code | None:
    """A short expression built again from public functions and the variables in reach at `site`, if it can be."""
    last = {node.origin.serial: node for node in toposort(site.outputs)}  # of each expression
    here, codes = site.origin.location, dict[Variable, Code | None]()
    for variable in given:
        origin = variable.origin if variable.owner is None else variable.owner.origin
        name = assigned_name(origin) or (source_of(origin.location) if variable.owner else "")
        is_whole = variable.owner is None or (last.get(origin.serial) is variable.owner and variable.owner is not site)
        place = origin.location
        is_near = here and place and (place.filename, place.function) == (here.filename, here.function)
        name = name if name and is_whole and is_near else name_at_use(Graph(given, site.outputs), variable, here)
        codes[variable] = Code(variable, f"({name})") if name else None
    for node in toposort([result], set(given)):
        numbers = {x: Code(x, _literal(value)) for x in node.inputs if (value := scalar_value(x)) is not None}
        operands = [numbers.get(x) or codes.get(x) for x in node.inputs]
        known = [code for code in operands if code is not None and len(code.text) < 3 * _LONGEST]
        codes[node.out] = _spelled(node, known) if len(known) == len(operands) and len(node.outputs) == 1 else None
    code = codes.get(result)
    return code if code is not None and code.value.type == result.type and len(str(code)) <= _LONGEST else None


def _spelled(node: Apply, operands: Sequence[Code]) -> Code | None:
    op, name = node.primitive, {"log_softmax": "logsoftmax"}.get(op_name(node), op_name(node))
    if op.scalar is not None and op.scalar.symbol in _OPERATORS:
        if len(operands) == 1:
            match ast.parse(operands[0].text, mode="eval").body:
                case ast.UnaryOp(ast.USub(), negated):
                    return Code(-operands[0].value, f"({ast.unparse(negated)})")
            return Code(-operands[0].value, f"(-{operands[0].text})")
        return infix(operands[0], op.scalar.symbol, operands[1])
    if op.scalar is not None and op.scalar.code == "$0":  # a marker
        return operands[0]
    home = next((h for h in ("", "nnet.") if name in operator.attrgetter(f"{h}__all__")(tensor)), None)
    if home is None or op.moves_data or len(operands) != (op.scalar.arity if op.scalar else 1):
        return None
    read = node.reads[0]
    axes = tuple(axis for axis in range(node.inputs[0].ndim) if axis not in read.parallel()) if not op.scalar else ()
    ndim = node.inputs[0].ndim
    if not axes or (axes == tuple(range(ndim)) if home == "" else axes == (ndim - 1,) and ndim <= 2):
        return call(home + name, *operands)
    return call(home + name, *operands, axis=axes[0] if len(axes) == 1 else axes)
