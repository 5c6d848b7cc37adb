"""Looking at graphs: trees, formulas, pictures and networkx."""

from symgraph.ops.effects import Print
from symgraph.printing.diagram import to_networkx
from symgraph.printing.formula import pp
from symgraph.printing.pictures import Picture, pydotprint
from symgraph.printing.tree import debugprint

pprint = pp

__all__ = ["Picture", "Print", "debugprint", "pp", "pprint", "pydotprint", "to_networkx"]
