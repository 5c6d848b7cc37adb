"""Members that Theano's classes had. Importing this module adds them to ours."""

from __future__ import annotations

from typing import Any

from symgraph.graph import Apply, TensorType, Variable, describe, is_float
from symgraph.ops.constants import as_variable, constant
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.scan import Scan
from symgraph.ops.views import with_pattern


def div_proxy(x: Any, y: Any) -> Variable:
    """Python 2's `/`."""
    x, y = as_variable(x), as_variable(y)
    return x / y if is_float(x.dtype) or is_float(y.dtype) else x // y


def _filter_variable(self: TensorType, other: Any, allow_convert: bool = True) -> Variable:
    variable = other if isinstance(other, Variable) else constant(self.filter(other))
    if (variable.dtype, variable.ndim) != (self.dtype, self.ndim):
        raise TypeError(f"Expected a {self}, but {describe(variable)} is a {variable.type}.")
    return with_pattern(variable, self.broadcastable)


def _default_output(self: Apply) -> Variable:
    if self.op.default_output is None and len(self.outputs) > 1:
        raise AttributeError(f"{self.op} has several outputs, and no default one.")
    return self.outputs[self.op.default_output or 0]


_MEMBERS: dict[type, dict[str, Any]] = {
    Variable: {
        "__div__": div_proxy,
        "__rdiv__": lambda variable, other: div_proxy(other, variable),
        "get_parents": lambda variable: [] if variable.owner is None else [variable.owner],
        "auto_name": property(lambda variable: f"auto_{id(variable)}"),
    },
    TensorType: {"filter_variable": _filter_variable},
    Apply: {
        "default_output": _default_output,
        "get_parents": lambda node: list(node.inputs),
        "nin": property(lambda node: len(node.inputs)),
        "nout": property(lambda node: len(node.outputs)),
    },
    Scan: {"inputs": property(lambda op: list(op.body.inputs)), "outputs": property(lambda op: list(op.body.outputs))},
    Elemwise: {"scalar_op": property(lambda op: op), "name": property(str)},
}
for _class, _members in _MEMBERS.items():
    for _name, _member in _members.items():
        setattr(_class, _name, _member)
