"""Looking at graphs: trees, formulas, pictures and networkx.

`subject` finds the graph in whatever the user passes. `tree` and `formula` write it as text. `diagram` turns it into
boxes and arrows, `layout` places those, and `pictures` draws them with `svg`, which the guard's page uses too.
"""

from symgraph.ops.effects import Print
from symgraph.printing.diagram import to_networkx
from symgraph.printing.formula import pp
from symgraph.printing.pictures import Picture, pydotprint
from symgraph.printing.tree import debugprint

pprint = pp

__all__ = ["Picture", "Print", "debugprint", "pp", "pprint", "pydotprint", "to_networkx"]
