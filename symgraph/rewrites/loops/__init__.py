"""Making loops fast: as little as possible is done step by step, and as little as possible is stored.

`hoisting` moves work to before a loop and `sinking` to after it, where `batching` does it for all steps at once.
`results` reads a loop's last step and its shapes, `sharing` merges and prunes loops, and `editing` takes one apart.
"""

from __future__ import annotations

from collections.abc import Sequence

from symgraph.graph import Graph
from symgraph.rewrites.engine import Firing, Rule, rewrite
from symgraph.rewrites.loops import hoisting, results, sinking
from symgraph.rewrites.loops.sharing import merge_loops, prune_loops

__all__ = ["EXPOSING_RULES", "LOOP_RULES", "optimize_loops"]

# These run with the stability rules, and bring together the two halves of a formula that a loop's edge divides.
EXPOSING_RULES = [hoisting.hoist_logarithms, sinking.sink_exponentials]

_READING = [results.last_step, results.length_of_row]
# For one node, rules are tried in this order.
LOOP_RULES = [
    *_READING,
    hoisting.hoist_invariants,
    sinking.sink_accumulations,
    hoisting.hoist_sequence_work,
    sinking.sink_products,
]


def optimize_loops(graph: Graph, chosen: Sequence[Rule], simplifying: Sequence[Rule], log: list[Firing]) -> Graph:
    """Apply those of `LOOP_RULES` that are `chosen`, with the `simplifying` rules to tidy up between them."""
    if not any(node.primitive.graphs for node in graph.nodes):
        return graph
    if not chosen:
        return prune_loops(merge_loops(graph))
    # Loops are merged while they are still alike, and pruned before any work is moved for an output that none reads.
    graph = rewrite(merge_loops(graph), [*simplifying, *(rule for rule in chosen if rule in _READING)], log)
    graph = rewrite(prune_loops(merge_loops(graph)), [*simplifying, *chosen], log)
    return prune_loops(graph)
