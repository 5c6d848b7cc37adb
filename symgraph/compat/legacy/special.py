"""`theano.scalar.basic_scipy`. Making one of its classes gives symgraph's own op, which `Elemwise` passes through."""

from __future__ import annotations

from typing import Any

from symgraph import tensor

_CLASSES = """
    Erf Erfc Erfcx Erfinv Erfcinv Gamma GammaLn Psi Chi2SF GammaInc GammaIncC GammaU GammaL Jv J0 J1 Iv I0 I1
""".split()
_FUNCTION_OF_CLASS = {name: name.lower() for name in _CLASSES} | {"TriGamma": "tri_gamma"}

__all__ = [*_FUNCTION_OF_CLASS, *_FUNCTION_OF_CLASS.values()]


def __getattr__(name: str) -> Any:
    if name in _FUNCTION_OF_CLASS:
        op = getattr(tensor, _FUNCTION_OF_CLASS[name])
        return lambda *types, **options: op
    if name in __all__:
        return getattr(tensor, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
