"""`variable.eval()`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from symgraph.compile.compiled import Function, function
from symgraph.compile.mode import get_default_mode
from symgraph.flags import config
from symgraph.graph import Variable, leaves


def evaluate(output: Variable, inputs_to_values: Mapping[Variable | str, Any]) -> Any:
    if not isinstance(inputs_to_values, Mapping):
        raise TypeError(f"eval takes a dict, such as {{x: value}}, not {type(inputs_to_values).__name__}.")
    values = {_input_for(output, key): value for key, value in inputs_to_values.items()}
    key = (tuple(values), tuple(config.to_dict().values()))
    cached_key, compiled = vars(output).get("_eval_cache", (None, None))
    if cached_key != key:
        compiled = _compile(list(values), output)
        vars(output)["_eval_cache"] = key, compiled
    return compiled(*values.values())


def _compile(inputs: list[Variable], output: Variable) -> Function:
    mode = get_default_mode()
    mode.linker = "py"  # an expression is evaluated once or twice, so a C compiler would never pay
    return function(inputs, output, mode, profile=False)


def _input_for(output: Variable, key: Variable | str) -> Variable:
    if not isinstance(key, str):
        return key
    named = [variable for variable in leaves([output]) if variable.name == key]
    if len(named) != 1:
        raise ValueError(f"The expression has {len(named)} inputs named {key!r}. Use the variable itself as the key.")
    return named[0]
