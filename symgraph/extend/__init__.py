"""Adding a scalar function, a primitive or a rewrite rule, and checking what a new op declares.

`declaring` has the three ways to add, and `conformance` has `check`. The other names are the words in which an op
describes itself. See docs/extending.md.
"""

from symgraph.extend.conformance import ConformanceError, check
from symgraph.extend.declaring import Primitive, define, remove_rule, rule
from symgraph.graph.interval import Hazard
from symgraph.graph.reads import Access, Read, elementwise, lanes, stacked
from symgraph.ops.elemwise import Argument

__all__ = [
    "Access",
    "Argument",
    "ConformanceError",
    "Hazard",
    "Primitive",
    "Read",
    "check",
    "define",
    "elementwise",
    "lanes",
    "remove_rule",
    "rule",
    "stacked",
]
