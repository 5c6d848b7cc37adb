"""Moving work to before the loop."""

from __future__ import annotations

from symgraph.control.bodies import has_effects, is_dear_function
from symgraph.graph import Apply, Constant, Variable
from symgraph.ops.scan import Scan
from symgraph.ops.views import Alloc, Dim, DimShuffle, Rebroadcast, length_of
from symgraph.rewrites.engine import Context, rule
from symgraph.rewrites.loops.batching import batched, is_shared_product, repeated
from symgraph.rewrites.loops.editing import Loop
from symgraph.rewrites.simplify.matching import lengths

TAGS = ["loop"]


def fixed_values(loop: Loop) -> dict[Variable, Variable]:
    """For each variable of the body that is the same at every step, its value built outside the loop."""
    fixed = dict(loop.invariants)
    for node in loop.op.body.nodes:
        if isinstance(node.op, Dim) and (x := node.inputs[0]) in loop.sequences:
            fixed[node.out] = length_of(loop.sequences[x], node.op.axis + 1)
        elif isinstance(node.op, Dim) and x in loop.states:
            fixed[node.out] = length_of(loop.states[x].initial, node.op.axis)
        elif all(v in fixed or isinstance(v, Constant) for v in node.inputs) and not has_effects(node):
            outside = node.rebuilt([fixed.get(variable, variable) for variable in node.inputs])
            fixed.update(zip(node.outputs, outside.outputs, strict=True))
    return fixed


@rule(Scan, tags=TAGS)
def hoist_invariants(node: Apply, context: Context) -> list[Variable] | None:
    """What is the same at every step is computed once. Broadcasts and transposes are free, and stay with readers."""
    loop = Loop(node)
    moved = {
        inner: outer
        for inner, outer in fixed_values(loop).items()
        if inner.owner is not None and not isinstance(inner.owner.op, Alloc | DimShuffle | Rebroadcast)
    }
    if not moved:
        return None
    loop.invariants.update(moved)
    return loop.replacement(loop.build())


@rule(Scan, tags=TAGS)
def hoist_sequence_work(node: Apply, context: Context) -> list[Variable] | None:
    """Products, dear functions and outputs that need no state are computed for all steps at once."""
    loop = Loop(node)
    if loop.op.until:  # the later rows may never be needed, and may not be valid
        return None
    fixed, known = fixed_values(loop), lengths(context)
    stacks = {row: loop.visited(sequence, known) for row, sequence in loop.sequences.items()}
    # The loop checks that its sequences are long enough, so unless that is known it goes on reading these.
    checked = {row for row, sequence in loop.sequences.items() if not loop.is_long_enough(sequence, known)}
    moved = {}
    for inner in loop.op.body.nodes:
        if inner.out in fixed or not any(variable in stacks for variable in inner.inputs):
            continue
        if (stack := batched(inner, stacks, fixed)) is not None:
            stacks[inner.out] = stack
            if not checked.isdisjoint(inner.inputs):
                checked.add(inner.out)
            if is_shared_product(inner, fixed) or _is_dear_and_no_larger(inner, fixed):
                moved[inner.out] = stack

    finished = {row: stacks[row] for row in loop.rows if row in stacks and row not in checked}
    if loop.states:
        finished.update({row: repeated(fixed[row], loop.steps) for row in loop.rows if row in fixed})
    if not moved and not finished:
        return None
    loop.sequences.update(moved)
    loop.rows = [row for row in loop.rows if row not in finished]
    built = loop.build()
    built.stacks.update(finished)
    return loop.replacement(built)


def _is_dear_and_no_larger(node: Apply, fixed: dict[Variable, Variable]) -> bool:
    """A dear function is vectorised over the steps, but only where its stack is no larger than a sequence."""
    if not is_dear_function(node):
        return False
    sources = [node.out]
    for source in sources:  # grows as it goes
        if source.owner is not None and len(sources) < 16:
            sources += [v for v in source.owner.inputs if v not in fixed and v.broadcastable == node.out.broadcastable]
    return any(source.owner is None and not isinstance(source, Constant) for source in sources)
