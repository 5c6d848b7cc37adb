"""What to write in place of names that users bring from PyTorch and NumPy."""

from __future__ import annotations

from typing import Any, NoReturn

_METHODS = {
    "backward grad": "symgraph.grad(cost, x)",
    "clamp": "x.clip(low, high)",
    "detach": "symgraph.gradient.disconnected_grad(x)",
    "expand": "T.broadcast_to(x, shape)",
    "float double long to": "x.astype(dtype)",
    "gather": "T.take_along_axis(x, indices, axis)",
    "item numpy tolist": "x.eval(), or x.get_value() for a shared variable",
    "masked_fill": "T.where(mask, value, x)",
    "permute": "x.transpose(axes)",
    "unsqueeze": "T.expand_dims(x, axis)",
    "view": "x.reshape(shape)",
}
_FUNCTIONS = {
    "array asarray": "T.as_tensor_variable(value), or symgraph.shared(value) for one that changes",
    "bmm mm": "a @ b",
    "cat": "T.concatenate(tensors, axis)",
    "random rand randn dropout": "T.shared_randomstreams.RandomStreams(seed), and then its uniform, normal or binomial",
}
_DRAWS = {
    "random rand": "stream.uniform(shape)",
    "randn standard_normal": "stream.normal(shape)",
    "integers randint": "stream.random_integers(shape, low, high), which includes high",
    "bernoulli": "stream.binomial(shape, p=p)",
}


def _by_name(table: dict[str, str]) -> dict[str, str]:
    return {name: spelling for names, spelling in table.items() for name in names.split()}


_LAYERS = {name: f"T.nnet.{name}(x)" for name in "gelu log_softmax relu sigmoid silu softmax softplus".split()}
METHODS = _by_name(_METHODS) | _LAYERS
FUNCTIONS = _by_name(_FUNCTIONS) | METHODS | {"layer_norm": "T.nnet.layer_norm(x)", "rms_norm": "T.nnet.rms_norm(x)"}
DRAWS = _by_name(_DRAWS)


def no_attribute(owner: str, name: str, spelling: str | None) -> AttributeError:
    return AttributeError(f"{owner} has no attribute {name!r}" + (f". Write {spelling}." if spelling else ""))


class _Absent:
    """An attribute that fails with advice. `__getattr__` would do, but slows every look-up on a variable."""

    def __init__(self, name: str) -> None:
        self.name, self.__doc__ = name, f"Not available. Write {METHODS[name]}."

    def __get__(self, instance: Any, owner: Any = None) -> NoReturn:
        raise no_attribute("A symbolic variable", self.name, METHODS[self.name])


class AbsentMethods:
    """A part of `Variable`."""

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in METHODS or hasattr(self, name)]


for _name in METHODS:
    setattr(AbsentMethods, _name, _Absent(_name))
