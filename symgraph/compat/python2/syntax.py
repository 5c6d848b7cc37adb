"""Python 2 text to a Python 3 tree, whose positions are those of the text as the user wrote it."""

from __future__ import annotations

import ast
import bisect
import io
import re
import tokenize
import warnings
from functools import cache
from typing import Any

# Only the fixers of syntax. Those that rename things guess, and `semantics` need not.
_FIXERS = "except exec ne print raise repr tuple_params".split()

_ONLY_PYTHON3 = (
    ast.JoinedStr,
    ast.NamedExpr,
    ast.Nonlocal,
    ast.YieldFrom,
    ast.AsyncFunctionDef,
    ast.MatMult,
    ast.Match,
)

Position = tuple[int, int]  # a line, and a column in UTF-8 bytes


def decode(source: bytes) -> str:
    try:
        text = source.decode(tokenize.detect_encoding(io.BytesIO(source).readline)[0])
    except (SyntaxError, UnicodeDecodeError):
        text = source.decode("latin1")
    return re.sub(r"\r\n?", "\n", text)


def parse(text: str, filename: str) -> ast.Module:
    tree = _try_parse(text, filename)
    if tree is not None and not _may_print(tree):
        return tree
    old_tree = _parse_python2(text)
    if isinstance(old_tree, Exception):
        if tree is not None:
            return tree
        raise _syntax_error(old_tree, text, filename)
    _tool().refactor_tree(old_tree, filename)
    translated, positions = _write(old_tree, text.split("\n"))
    try:
        tree = _parse_python3(translated, filename)
    except SyntaxError as error:
        line, _ = positions.original((error.lineno or 1, error.offset or 0))
        raise SyntaxError(error.msg, (filename, line, None, text.split("\n")[line - 1])) from None
    positions.relocate(tree)
    return tree


def _parse_python3(text: str, filename: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of escapes such as "\d", which were fine
        return ast.parse(text, filename)


def _try_parse(text: str, filename: str) -> ast.Module | None:
    try:
        return _parse_python3(text, filename)
    except SyntaxError:
        return None


def has_python3_syntax(source: bytes) -> bool:
    """Whether the source holds something that Python 2 could not read, such as an f-string or an annotation."""
    tree = _try_parse(decode(source), "")
    return tree is not None and any(
        isinstance(node, _ONLY_PYTHON3) or getattr(node, "annotation", None) or getattr(node, "returns", None)
        for node in ast.walk(tree)
    )


def future_features(tree: ast.Module) -> set[str]:
    imports = [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    return {alias.name for node in imports for alias in node.names}


def _may_print(tree: ast.Module) -> bool:
    """`print >>f, x` and a bare `print` are valid Python 3, with another meaning."""
    named = any(isinstance(node, ast.Name) and node.id == "print" for node in ast.walk(tree))
    return named and "print_function" not in future_features(tree)


@cache
def _tool() -> Any:
    from fissix.refactor import RefactoringTool

    return RefactoringTool([f"fissix.fixes.fix_{name}" for name in _FIXERS])


def _parse_python2(text: str) -> Any:
    """fissix's tree, or the error that came latest in the text. `print` is a statement unless it cannot be one."""
    from fissix import pygram, pytree
    from fissix.pgen2 import driver, parse
    from fissix.pgen2 import tokenize as old_tokenize

    grammars = [pygram.python_grammar, pygram.python_grammar_no_print_statement]
    if re.search(r"^from\s+__future__\s+import\s*(\([^)]*|.*)\bprint_function", text, re.MULTILINE):
        del grammars[0]
    errors: list[Exception] = []
    for grammar in grammars:
        try:
            tree = driver.Driver(grammar, convert=pytree.convert).parse_string(text + "\n")
        except (parse.ParseError, old_tokenize.TokenError, IndentationError) as error:
            errors.append(error)
            continue
        tree.future_features = frozenset()
        _mend_tokens(tree)
        _bracket_loop_tuples(tree)
        return tree
    return max(errors, key=_error_position)


def _error_position(error: Any) -> Position:
    if isinstance(error, IndentationError):
        return error.lineno or 1, 0
    return error.context[1] if hasattr(error, "context") else error.args[1]


def _syntax_error(error: Exception, text: str, filename: str) -> SyntaxError:
    lines = text.split("\n")
    line, column = _error_position(error)
    line = min(line, len(lines))
    return SyntaxError("invalid syntax in Python 2 and in Python 3", (filename, line, column + 1, lines[line - 1]))


def _mend_tokens(tree: Any) -> None:
    """Fix tabs and literals. A tab went to the next multiple of 8 columns, whatever the lines around it used."""
    from fissix.pgen2 import token

    unicode_literals = re.search(r"^from\s+__future__\s.*unicode_literals", str(tree), re.MULTILINE) is not None
    for leaf in tree.leaves():
        leaf.prefix = leaf.prefix.expandtabs(8)
        if leaf.type == token.INDENT:
            leaf.value = leaf.value.expandtabs(8)
        elif leaf.type == token.NUMBER:
            leaf.value = re.sub(r"^0(?=[0-7]+$)", "0o", leaf.value.rstrip("lL"))
        elif leaf.type == token.STRING:
            leaf.value = _string_literal(leaf.value, unicode_literals)


def _bracket_loop_tuples(tree: Any) -> None:
    """`[x for x in 1, 2]`. fissix's fixer knows only the simplest form."""
    from fissix import fixer_util, pygram

    for node in list(tree.pre_order()):
        if node.type == pygram.python_symbols.testlist_safe:
            node.insert_child(0, fixer_util.LParen())
            node.append_child(fixer_util.RParen())


def _string_literal(literal: str, is_unicode: bool) -> str:
    if literal[:2].lower() == "ur":
        return literal[1:]
    if literal[0] in "'\"" and not is_unicode:  # in 'C:\Users', \U was no escape
        return re.sub(r"\\(.)", lambda escape: "\\" * (escape[1] in "uUN") + escape[0], literal, flags=re.DOTALL)
    return literal


class _Positions:
    """Where each of the user's tokens starts in the translated text, and where it started in the original."""

    def __init__(self, lines: list[str]) -> None:
        self._lines = lines
        self._new: list[Position] = [(0, 0)]
        self._old: list[Position] = [(1, 0)]

    def record(self, new: Position, line: int, character: int) -> None:
        if line <= len(self._lines):
            self._new.append(new)
            self._old.append((line, len(self._lines[line - 1][:character].encode())))

    def original(self, position: Position, is_end: bool = False) -> Position:
        index = (bisect.bisect_left if is_end else bisect.bisect_right)(self._new, position) - 1
        # What a fixer put at the start of a line, such as `print(`, belongs to the token after it.
        following = min(index + 1, len(self._new) - 1)
        if not is_end and self._new[index][0] < position[0] == self._new[following][0]:
            return self._old[following][0], min(position[1], self._old[following][1])
        (new_line, new_column), (line, column) = self._new[index], self._old[index]
        if position[0] == new_line:
            column += position[1] - new_column
        else:
            line, column = min(line + position[0] - new_line, len(self._lines)), position[1]
        return line, min(column, len(self._lines[line - 1].encode()))

    def relocate(self, tree: ast.AST) -> None:
        node: Any
        for node in ast.walk(tree):
            if hasattr(node, "end_lineno"):
                start = self.original((node.lineno, node.col_offset))
                end = self.original((node.end_lineno, node.end_col_offset), is_end=True)
                (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset) = start, max(start, end)


def _write(tree: Any, original_lines: list[str]) -> tuple[str, _Positions]:
    positions, pieces = _Positions(original_lines), []
    line, column = 1, 0
    for leaf in tree.leaves():
        for piece, is_token in ((leaf.prefix, False), (leaf.value, True)):
            if is_token and leaf.lineno and piece.strip():
                positions.record((line, column), leaf.lineno, leaf.column)
            pieces.append(piece)
            line += piece.count("\n")
            column = (0 if "\n" in piece else column) + len(piece.rpartition("\n")[2].encode())
    return "".join(pieces), positions
