"""Replacing deferred gradients by plain nodes, with the forward graph stabilised first.

Take `p = sigmoid(x)` and `cost = -log(p)`. As written, the chain rule gives `-1 / p * p * (1 - p)`, which is NaN once
`p` underflows. `grad(cost, x)` is expanded in three steps:

1. `_Forward` copies the graph behind the cost, and the stability rules make the copy `softplus(-x)`.
2. `backpropagate` differentiates that copy, to `-sigmoid(-x)`.
3. The result takes the place of the `Gradient` node. The cost itself is stabilised in a later pass.

`grad(cost, p)` needs `p`, which step 1 would rewrite away. So the copy is `-log(barrier(p))`: no rule sees through a
`Barrier`, the gradient `-1 / barrier(p)` is read off there, and `p` is then put back in the barrier's place.

`grad(cost, [x, p])` with that barrier would give `x` the unstable gradient. `_differentiate` notices that the barrier
changes what the rules do, and expands the two apart. In a gradient of a gradient, the inner one is expanded first, and
the variables that the outer one names are `lasting`: they get barriers in the inner expansion too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence

from symgraph.control.bodies import descendants
from symgraph.control.conditional import make_lazy
from symgraph.control.equivalence import Numbering
from symgraph.control.open_loop import OpenLoop, StepInput
from symgraph.control.transient import Alias, Marker
from symgraph.control.vectorizing import vectorized
from symgraph.gradient.backward import backpropagate
from symgraph.gradient.deferred import Request, requests_among
from symgraph.gradient.markers import Barrier, Override
from symgraph.gradient.masks import Masked
from symgraph.graph import Apply, Assume, Constant, Graph, Variable, inheriting, leaves, rebuild, substitute, toposort
from symgraph.ops.composites import expansion_graph, is_composite, is_only_expansion
from symgraph.ops.constants import like
from symgraph.ops.views import conform, zeros_like

Stabilize = Callable[[Graph], Graph]


def expand_gradients(graph: Graph, stabilize: Stabilize | None = None) -> Graph:
    """An equivalent graph with no deferred gradient, marker or composite op, in nested graphs either.

    `stabilize` is applied to each forward graph before it is differentiated.
    """
    return _without_markers(_Expansion(graph, stabilize).run())


def _without_markers(graph: Graph) -> Graph:
    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable] | None:
        if isinstance(node.op, Marker):
            return inputs[: len(node.outputs)]
        return expand_gradients(expansion_graph(node)).applied_to(inputs) if is_composite(node) else None

    return rebuild(graph, visit, _without_markers)


class _Expansion:
    """Expands the gradients of one graph, each after those that it differentiates."""

    def __init__(self, graph: Graph, stabilize: Stabilize | None) -> None:
        self.graph, self.stabilize = graph, stabilize
        self.new = {variable: variable for variable in graph.inputs}
        self.requests = requests = requests_among(graph.nodes)
        # Calls of `grad` that differ only in `wrt` are expanded together.
        self.groups: dict[Request, list[Apply]] = defaultdict(list)
        for node, request in requests.items():
            self.groups[request._replace(wrt=())].append(node)
        # What a gradient of a gradient names, and where the function cuts the graph, must outlive every expansion.
        derived = descendants(graph.nodes, (node.out for node in requests))
        outer = [request for request in requests.values() if not derived.isdisjoint(request.ends)]
        self.lasting = {*graph.inputs, *(variable for request in outer for variable in request.named)}
        self.lasting_now = set(graph.inputs)

    def run(self) -> Graph:
        return rebuild(self.graph, self._visit, self._nested, self.new, self._note_lasting)

    def _visit(self, node: Apply, inputs: list[Variable]) -> Sequence[Variable] | None:
        if isinstance(node.op, StepInput):
            return [node.out.type()]
        if isinstance(node.op, OpenLoop):
            return self._as_batch(node.op, node.op.finished(node, inputs))
        if is_only_expansion(node):
            return self._with_own_outputs(expansion_graph(node)).applied_to(inputs)
        if node not in self.requests:
            return None
        if group := self.groups.pop(self.requests[node]._replace(wrt=()), None):
            self._expand(group)
        return ()

    def _note_lasting(self, node: Apply) -> None:
        self.lasting_now.update(self.new.get(output, output) for output in node.outputs if output in self.lasting)

    def _nested(self, graph: Graph) -> Graph:
        return _Expansion(graph, self.stabilize).run()

    def _with_own_outputs(self, graph: Graph) -> Graph:
        """The graph expanded. A result that is one of the inputs gets an alias, in case `grad` names it."""
        outputs = self._nested(graph).outputs
        return Graph(graph.inputs, [Alias()(v) if v.owner is None else v for v in outputs])

    def _as_batch(self, op: OpenLoop, loop: Apply) -> Sequence[Variable]:
        if op.vectorize == "never" or (op.vectorize == "if_small" and op.low_memory):
            return loop.outputs
        with inheriting(loop.origin):
            return vectorized(loop.primitive.graphs[0], loop.inputs[1:], loop.inputs[0], op.vectorize == "if_small")

    def _expand(self, group: Sequence[Apply]) -> None:
        wrt = [self.new.get(variable, variable) for node in group for variable in self.requests[node].wrt]
        request = self.requests[group[0]].replaced(self.new)._replace(wrt=tuple(dict.fromkeys(wrt)))
        with inheriting(group[0].origin):
            gradients = _differentiate(request, self.lasting_now, self.stabilize)
        for node, variable in zip(group, wrt, strict=True):
            with inheriting(node.origin):
                self.new.setdefault(node.out, self._result(node.out, variable, gradients[variable]))

    def _result(self, output: Variable, variable: Variable, gradient: Variable | None) -> Variable:
        result = conform(zeros_like(variable, output.dtype) if gradient is None else gradient, output.type)
        if output in self.lasting:
            result = Alias()(result)
        if result.name is None and result.owner is not None and Assume.DERIVATIVE in result.owner.assumed:
            result.name = output.name
        return result


def _differentiate(
    request: Request, lasting: Container[Variable], stabilize: Stabilize | None
) -> dict[Variable, Variable | None]:
    """The gradient for each of `wrt`, as stable as if it had been asked for alone.

    An intermediate variable among `wrt` hides what is behind it from the rules. Most hide nothing that a rule wants, so
    all are tried together, and split in halves only if that changes what the rules do.
    """
    inner = [variable for variable in request.wrt if variable.owner is not None]
    leaves = [variable for variable in request.wrt if variable.owner is None]
    batches = [[*([leaves] if leaves else []), *([variable] for variable in inner)]]
    numbering, unhindered = Numbering(transparent=(Barrier,)), None
    gradients: dict[Variable, Variable | None] = {}
    while batches:
        batch = batches.pop()
        wrt = tuple(variable for part in batch for variable in part)
        forward = _Forward(request._replace(wrt=wrt), lasting, stabilize, trim=len(batch) == 1)
        if stabilize is not None and len(batch) > 1:
            if unhindered is None:
                plain = _Forward(request._replace(wrt=()), lasting, stabilize, trim=False)
                unhindered = numbering.of(plain.graph.outputs, {})
            if numbering.of(forward.graph.outputs, {}) != unhindered:
                batches += [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
                continue
        gradients.update(zip(wrt, forward.gradients(), strict=True))
    return gradients


class _Forward:
    """A stabilised copy of what one gradient differentiates, with a barrier for each variable that has to be kept."""

    def __init__(self, request: Request, lasting: Container[Variable], stabilize: Stabilize | None, trim: bool) -> None:
        """With `trim`, what lies behind a barrier that none of `wrt` leads to is left out."""
        self.request = request
        self.kept: list[Variable] = []  # by the barrier's number
        self.new: dict[Variable, Variable] = {}
        nodes = toposort(request.ends, stop=set(request.constants))
        self.named = {*request.named, *(output for node in nodes for output in node.outputs if output in lasting)}
        cuts = set(request.constants)
        if trim:
            active = descendants(nodes, request.wrt)
            cuts.update(v for v in self.named if v.owner is not None and active.isdisjoint(v.owner.inputs))

        ends = self._with_barriers(cuts)
        inputs = [v for v in leaves(ends, stop=cuts) if v in cuts or not isinstance(v, Constant)]
        self.graph = Graph(inputs, ends) if stabilize is None else stabilize(Graph(inputs, ends))

    def _with_barriers(self, cuts: set[Variable]) -> list[Variable]:
        request, new = self.request, self.new
        for variable in dict.fromkeys(request.named):
            if isinstance(variable, Constant) and variable not in cuts:
                self._keep(variable)
        new.update(zip(cuts, cuts, strict=True))

        def visit(node: Apply, inputs: list[Variable]) -> list[Variable] | None:
            return (
                [inputs[1 if node.out in request.overrides else 0]] if isinstance(node.op, Alias | Override) else None
            )

        def keep_named(node: Apply) -> None:
            # A node with effects runs once: the gradient reads its results, and not those of a copy.
            for output in node.outputs:
                if output not in cuts and (output in self.named or node.primitive.has_effects):
                    with inheriting(node.origin):
                        self._keep(output)

        return list(rebuild(Graph(cuts, request.ends), visit, new=new, after=keep_named).outputs)

    def _keep(self, variable: Variable) -> None:
        self.new[variable] = Barrier(len(self.kept))(self.new.get(variable, variable))
        self.kept.append(variable)

    def _barriers(self, graph: Graph) -> dict[Apply, Variable]:
        return {node: self.kept[node.op.number] for node in graph.nodes if isinstance(node.op, Barrier)}

    def gradients(self) -> list[Variable | None]:
        # The gradient of a collective is one too, so it must stay out of branches that other processes may not take.
        pinned = {
            node
            for node, kept in self._barriers(self.graph).items()
            if kept in self.named or (kept.owner is not None and kept.owner.primitive.is_collective)
        }
        request, graph = self.request, make_lazy(self.graph, pinned.__contains__)
        barriers = {kept: node.out for node, kept in self._barriers(graph).items()}

        def current(variables: Iterable[Variable]) -> list[Variable]:
            return [barriers.get(variable, variable) for variable in variables]

        seeds = [*(like(1, cost) for cost in request.costs), *request.seeds]
        constants = {*graph.inputs, *current(request.constants)}
        pairs = zip(graph.outputs, map(Masked, seeds), strict=True)
        gradients = backpropagate(pairs, current(request.wrt), constants, set(current(request.known)))

        found = [part.gradient for part in gradients if part is not None]
        if barriers:
            # Stopping at the inputs keeps the walk from going through everything that came before them.
            restored = {**{v: v for v in (*graph.inputs, *request.seeds)}, **{b: v for v, b in barriers.items()}}
            found = substitute(found, restored)
        remaining = iter(found)
        return [None if gradient is None else next(remaining) for gradient in gradients]
