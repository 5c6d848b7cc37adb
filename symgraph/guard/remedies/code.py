"""Building an expression and its source text together, so that what a report prints is what it ran."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from symgraph import tensor
from symgraph.graph import Apply, Graph, Variable, toposort
from symgraph.guard.naming import assigned_name, name_at_use, op_name, operand_trees, source_of
from symgraph.ops.constants import like, scalar_value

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
    return Code(result, f"T.{function}({', '.join(texts)})")


def infix(left: Code | float, symbol: str, right: Code | float) -> Code:
    a, b = _typed([left, right])
    return Code(_OPERATORS[symbol](a.value, b.value), f"({a.text} {symbol} {b.text})")


class Site:
    """One node of the user's program, with its operands as the source spells them.

    If the node is inside a library function, they are not in the source. Then they are called a and b.
    """

    def __init__(self, node: Apply) -> None:
        self.node, self.written = node, source_of(node.origin.location)
        self._tree = _spelled_out(node, self.written)
        self.is_in_source = self._tree is not None
        if self._tree is None:
            symbol, letters = node.primitive.scalar and node.primitive.scalar.symbol, "abcd"[: len(node.inputs)]
            plain = f"a {symbol} b" if symbol and len(letters) == 2 else f"{op_name(node)}({', '.join(letters)})"
            self._tree = ast.parse(plain, mode="eval").body
        pairs = zip(node.inputs, _children(self._tree), strict=False)
        self.operands = [Code(variable, f"({ast.unparse(tree)})") for variable, tree in pairs]
        self.whole = Code(node.out, f"({ast.unparse(self._tree)})")

    def with_operands(self, changed: Mapping[int, Code]) -> Code:
        tree = deepcopy(self._tree)
        assert tree is not None
        parts = _children(tree)
        for position, code in changed.items():
            parts[position] = ast.parse(code.text, mode="eval").body
        if isinstance(tree, ast.BinOp):
            tree.left, tree.right = parts
        inputs = [changed[k].value if k in changed else x for k, x in enumerate(self.node.inputs)]
        return Code(self.node.op(*inputs), f"({ast.unparse(tree)})")


def _children(tree: ast.expr) -> list[ast.expr]:
    return [tree.left, tree.right] if isinstance(tree, ast.BinOp) else tree.args if isinstance(tree, ast.Call) else []


def _spelled_out(node: Apply, written: str) -> ast.expr | None:
    """The source of a node, in a form that shows its operands. `x.std(0)` is `T.sqrt(x.var(0))`."""
    if not written:
        return None
    tree = ast.parse(written, mode="eval").body
    if operand_trees(node) and isinstance(tree, ast.BinOp | ast.Call):
        return tree
    if not isinstance(tree, ast.Call) or not isinstance(tree.func, ast.Attribute):
        return None
    arguments, subject = list(tree.args), tree.func.value
    if arguments and isinstance(subject, ast.Name) and subject.id in ("T", "tt", "TT", "tensor"):
        subject = arguments.pop(0)
    x, texts = f"({ast.unparse(subject)})", [ast.unparse(part) for part in (*arguments, *tree.keywords)]
    axis = next((ast.unparse(k.value) for k in tree.keywords if k.arg == "axis"), texts[0] if arguments else None)
    text = {
        ("mean", "true_div"): f"{x}.sum({', '.join(texts)}) / {x}.{'size' if axis is None else f'shape[{axis}]'}",
        ("std", "sqrt"): f"T.sqrt({x}.var({', '.join(texts)}))",
        ("norm", "sqrt"): f"T.sqrt(({x} ** 2).sum({', '.join(texts[bool(arguments) :])}))",
    }.get((node.origin.call, op_name(node)))
    is_clumsy = (axis or "").startswith(("(", "[")) or (node.origin.call == "mean" and len(x) > _LONGEST // 3)
    return None if text is None or is_clumsy else ast.parse(text, mode="eval").body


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
        name = name if is_whole and is_near else name_at_use(Graph(given, site.outputs), variable, site.origin.location)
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
    if not axes or axes == (tuple(range(node.inputs[0].ndim)) if home == "" else (node.inputs[0].ndim - 1,)):
        return call(home + name, *operands)
    return call(home + name, *operands, axis=axes[0] if len(axes) == 1 else axes)
