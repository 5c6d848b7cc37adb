"""Functions that have a branch-free routine for their usual arguments, and a slow one for the rest.

The fast path, `sg_fast_<name>`, returns NaN for an argument that it does not take, such as the sine of 1e300. The
scalar's own `code` then computes that element. The choice depends on the argument alone, so a result is the same
whether it comes from `sg_one_<name>`, for a single value, or from `sg_many_<name>`, for a batch.
"""

from __future__ import annotations

from symgraph.backends.loops.text import C_TYPES, Dialect
from symgraph.graph.dtypes import FLOAT32, FLOAT64
from symgraph.ops.elemwise import Scalar
from symgraph.ops.scalar import arithmetic, gamma
from symgraph.ops.scalar import transcendental as elementary

_IN_BOTH = (
    *(arithmetic.pow_, gamma.gammaln, gamma.psi, gamma.tri_gamma),
    *(elementary.tan, elementary.arctan, elementary.arctan2, elementary.arcsin, elementary.arccos),
    *(elementary.exp2, elementary.log2, elementary.log10, elementary.hypot),
    *(elementary.sinh, elementary.cosh, elementary.arcsinh, elementary.arccosh, elementary.arctanh),
)
# In float32, native/maths.h computes the sine and the cosine of every argument without a branch.
FAST_PATHS = frozenset(
    [(op.scalar, FLOAT32) for op in _IN_BOTH]
    + [(op.scalar, FLOAT64) for op in (*_IN_BOTH, elementary.sin, elementary.cos)]
)

# A batch is padded to whole vectors, so that the compiler needs no second copy of the routine for a remainder.
_FUNCTIONS = """
SG_OUTLINED {t} sg_slow_{name}({numbers}) {{ return {slow}; }}
SG_OUTLINED {t} sg_one_{name}({numbers}) {{
    {t} result = sg_fast_{name}({operands});
    return result == result ? result : sg_slow_{name}({operands});
}}
SG_OUTLINED void sg_many_{name}(i64 count, {t} *restrict results, {arrays}) {{
    const i64 lanes = 64 / sizeof({t}), padded = (count + lanes - 1) & -lanes;
    u{bits} declined = 0;
    for (i64 i = 0; i < lanes; i++) {padding} = 1;
    for (i64 i = 0; i < padded; i++) {{
        results[i] = sg_fast_{name}({elements});
        declined |= results[i] != results[i] ? (u{bits})-1 : 0;
    }}
    if (declined)
        for (i64 i = 0; i < count; i++)
            if (results[i] != results[i]) results[i] = sg_slow_{name}({elements});
}}"""


class CDialect(Dialect):
    """Calls a function's fast path, where it has one."""

    def __init__(self) -> None:
        super().__init__("__builtin_")

    def apply(self, scalar: Scalar, last_operand: str, operands: list[str]) -> str:
        if (scalar, last_operand) not in FAST_PATHS:
            return super().apply(scalar, last_operand, operands)
        kind, names = C_TYPES[last_operand].storage, [f"x{k}" for k in range(scalar.arity)]
        name = scalar.name + C_TYPES[last_operand].suffix
        functions = _FUNCTIONS.format(
            t=kind,
            bits=kind[1:],
            name=name,
            slow=super().apply(scalar, last_operand, names),
            operands=", ".join(names),
            numbers=", ".join(f"{kind} {x}" for x in names),
            arrays=", ".join(f"{kind} *restrict {x}" for x in names),
            elements=", ".join(f"{x}[i]" for x in names),
            padding=" = ".join(f"{x}[count + i]" for x in names),
        )
        self._support[functions] = None
        return f"sg_one_{name}({', '.join(operands)})"
