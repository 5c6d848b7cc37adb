"""The words of the framework that the user wrote in. Reports are rendered in them, and no decision reads them."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

MODULE = "_T_"  # in a remedy's text, stands for the module of tensor functions until the report is rendered


@dataclass(frozen=True)
class Vocabulary:
    """How a front end's users would say things. It is plain data, and is saved in a bundle.

    Parameters
    ----------
    framework
        The framework's name, such as "PyTorch". It is empty for a program that was written in symgraph.
    module
        The prefix of its functions. One that is not in `functions` keeps the last part of its name, under this.
    functions
        A dict whose keys are names in `symgraph.tensor`, such as "switch" or "nnet.softplus", or `"astype.<dtype>"`, or
        `"dtype.<dtype>"` for the value of a `dtype` argument. A value is the framework's name for it, or an expression
        in which `_0`, `_1` and so on are the arguments.
    keywords
        A dict that renames keyword arguments.
    advice
        A dict that replaces the advice for a tag of `Report.causes`. `{name}` stands for the variable at fault.
    stabilize
        How to turn on the stability rules, with no full stop. If it is empty, they are not offered.
    run_in_dtype, keep_product_wide
        How to run the whole function, or one product, in `{dtype}`, with no full stop.
    """

    framework: str = ""  # such as "PyTorch". It is empty for a program that was written in symgraph
    module: str = "T"
    functions: Mapping[str, str] = field(default_factory=dict)
    keywords: Mapping[str, str] = field(default_factory=dict)
    advice: Mapping[str, str] = field(default_factory=dict)
    # Instructions, with no full stop. Without one for the stability rules, they are not offered.
    stabilize: str = ""
    run_in_dtype: str = "Run the whole function in {dtype}, with inputs of that dtype"
    keep_product_wide: str = "keep the product's operands in {dtype}"

    def spell(self, text: str) -> str:
        """A remedy's text, with its code and its names of functions in this vocabulary."""

        def respelled(span: re.Match[str]) -> str:
            if MODULE not in span[1] and ".astype(" not in span[1]:
                return span[0]
            try:
                return f"`{ast.unparse(_Speller(self).visit(ast.parse(span[1])))}`"
            except SyntaxError:  # it was cut short
                return span[0]

        text = re.sub("`([^`]+)`", respelled, text)
        return re.sub(rf"{MODULE}\.(\w+(?:\.\w+)?)", lambda found: self.function(found[1]), text)

    def function(self, name: str) -> str:
        return self.functions.get(name, f"{self.module}.{name.rpartition('.')[2]}")


def filled(template: str, **words: object) -> str:
    """`str.format` for a template that may come from a file. An unknown field stays as it is."""
    return re.sub(r"\{(\w+)\}", lambda found: str(words.get(found[1], found[0])), template)


class _Speller(ast.NodeTransformer):
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        words, called = self._vocabulary, ast.unparse(node.func)
        match node:
            case ast.Call(ast.Attribute(x, "astype"), [ast.Constant(str(to))]) if f"astype.{to}" in words.functions:
                template, arguments = words.functions[f"astype.{to}"], [x]
            case _ if called.startswith(f"{MODULE}."):
                template, arguments = words.function(called.removeprefix(f"{MODULE}.")), node.args
            case _:
                return node
        keywords = [ast.keyword(words.keywords.get(k.arg or "", k.arg), k.value) for k in node.keywords]
        for keyword in keywords:
            if keyword.arg == "dtype" and isinstance(keyword.value, ast.Constant):
                keyword.value = ast.Name(words.function(f"dtype.{keyword.value.value!s}"))
        tree = ast.parse(template, mode="eval").body
        if isinstance(tree, ast.Name | ast.Attribute):
            return ast.Call(tree, arguments, keywords)
        if isinstance(tree, ast.Call):  # a keyword of the template's own is a default
            tree.keywords = list({keyword.arg: keyword for keyword in (*tree.keywords, *keywords)}.values())
        return _Arguments(arguments).visit(tree)


class _Arguments(ast.NodeTransformer):
    def __init__(self, arguments: list[ast.expr]) -> None:
        self._named = {f"_{position}": argument for position, argument in enumerate(arguments)}

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._named.get(node.id, node)
