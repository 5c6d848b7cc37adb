"""The edits that the facts suggest. Whether one is right is not decided here: `trials` runs it and sees."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from symgraph.gradient.deferred import requests_among
from symgraph.graph import Apply, Constant, Graph, Variable, all_nodes, leaves, toposort
from symgraph.graph.dtypes import FLOAT16, DType
from symgraph.guard.facts import Cause, Fact, Link, MatrixFault, Singularity
from symgraph.guard.naming import listing, number, shorten
from symgraph.guard.remedies.code import Code, Site, call, infix, spell
from symgraph.guard.remedies.edits import Edit, Editor, loss_scalings
from symgraph.guard.remedies.program import Program
from symgraph.guard.remedies.singularities import off_the_singularity
from symgraph.guard.replay.half import shortest_half
from symgraph.guard.trace.birth import is_in_model
from symgraph.guard.trace.sources import copies, operands, regions
from symgraph.ops.constants import constant, scalar_value
from symgraph.ops.linalg import Det
from symgraph.ops.scalar.arithmetic import abs_, add, mul, sub
from symgraph.ops.scalar.casts import CAST_OPS, ROUNDINGS
from symgraph.ops.scalar.transcendental import exp, log
from symgraph.rewrites.engine import Firing, rewrite
from symgraph.rewrites.stability import STABILITY_RULES

_SPELLING_DEPTH = 5


class Proposer(Editor):
    def edits(self) -> Iterator[Edit]:
        """The most exact come first. Each is built only when it is asked for."""
        yield from self._stable_forms()
        distinct = {(fact.kind, fact.at.variable): fact for fact in self.facts}.values()
        for fact in sorted(distinct, key=lambda fact: fact.kind is not Cause.ZERO_MASK):
            yield from self._at_the_root(fact)
        birth = self.facts[0]
        if isinstance(birth, Singularity):
            yield from off_the_singularity(self, birth)
        elif isinstance(birth, MatrixFault):
            yield from self._jitter(birth)
        elif birth.kind is Cause.OVERFLOW and birth.at.node and birth.at.node.origin.gradient:
            yield from self._lower_scale() if birth.at.variable.dtype == FLOAT16 else ()
            yield from loss_scalings(self.program, birth.at.node, (2**-3, 2**-10))
        elif birth.kind is Cause.OVERFLOW and (site := self.site(birth.at.node, exp)):
            limit = math.floor(0.9 * math.log(site.out.dtype.max))
            yield self.edit(site, "A cap", lambda s: s.with_operands({0: call("minimum", s.operands[0], limit)}))

    def everywhere(self) -> Iterator[Edit]:
        """For a fault on several lines, which no edit to one of them cures."""
        settings = self.program.settings
        if isinstance(self.facts[0], Singularity) and settings.epsilon_size == "off" and not self.snapshot.is_imported:
            edited = replace(self.program, settings=replace(settings, epsilon="auto"))
            yield Edit("Set the flag epsilon=auto, which puts an epsilon at every such place", "epsilon=auto", edited)

    def _stable_forms(self) -> Iterator[Edit]:
        """If the stability rules are off: what they would write near the birth, and turning them on."""
        if (stabilized := self.program.stabilized()) is self.program:
            return
        trail = self.fault.trail
        path = [element.node for element in (*reversed(trail.path), trail.turned) if element is not None]
        sites = [self.program.written_at(node)[:1] for node in path if node is not None]
        for site in list(dict.fromkeys(node for found in sites for node in found))[:_SPELLING_DEPTH]:
            if (code := _stable_form(site)) is not None and Site(site).written:
                edited = self.program.edited(site, lambda copy: (_stable_form(copy) or Site(copy).whole).value)
                action = f"Write `{code}` in place of `{shorten(Site(site).written)}` ({site.origin.location})"
                yield Edit(action, "A stable form", edited, str(code), is_speculative=True)
        settings = self.program.settings
        flag = "optimizer=None" if settings.optimizer == "none" else "optimizer_excluding"
        action = f"Turn the stability rules on, by dropping {flag}"
        if self.snapshot.is_imported:  # another framework's optimizer is not compiled
            action = self.program.vocabulary.stabilize * is_in_model(self.fault)
        if action:
            yield Edit(action, "Stabilising", stabilized, is_speculative=True)

    def _at_the_root(self, fact: Fact) -> Iterator[Edit]:
        element, site = fact.at, self.site(fact.at.node)
        if fact.kind is Cause.ZERO_MASK and site is not None:
            k = operands(element).index(fact.others[0])
            yield self.edit(site, "A select", lambda s: self.select(s, call("eq", s.operands[k], 0), 0, {1 - k: 0}))
        elif fact.kind in (Cause.BAD_DATA, Cause.INFINITE_DATA):
            yield from self._without_missing_values("isnan" if fact.kind is Cause.BAD_DATA else "isinf")
        elif fact.kind is Cause.MASKED_ROW and site is not None and site.out.ndim == site.inputs[0].ndim:
            (axis, *_) = site.reads[0].across

            def emptied(s: Site) -> Code:
                return self.select(s, call("all", call("isinf", s.operands[0]), axis=axis, keepdims=True), 0, {0: 0})

            yield self.edit(site, "Zeroing such rows", emptied)
        elif fact.kind is Link.INFINITY_SOURCE or fact.kind is Cause.WRITTEN:
            birth = fact.others[0] if fact.kind is Link.INFINITY_SOURCE else element
            if isinstance(birth.variable, Constant) and np.isinf(birth.variable.data).all():
                yield self._finite_mask(birth.variable, float(birth.value), birth.variable.dtype)
        elif fact.kind is Cause.LITERAL and isinstance(literal := element.variable, Constant):
            dtype, value = (fact.others or [element])[0].variable.dtype, literal.written or float(element.value)
            if value < 0:  # a mask, of which any will do that is far enough down
                yield self._finite_mask(literal, value, dtype)
        elif fact.kind is Cause.INFINITY and site is not None and site.op == sub:

            def unshifted(s: Site) -> Code:
                return s.with_operands({1: call("switch", call("isinf", s.operands[1]), 0, s.operands[1])})

            yield self.edit(site, "Not subtracting an infinity", unshifted, is_speculative=True)
        elif fact.kind is Cause.CANCELLATION and self.facts[0].kind is Cause.WRITTEN and element.value < 0:
            if site := self.site(copies(element)[-1].node):
                yield self.edit(site, "A clamp", lambda s: call("maximum", s.whole, 0))
        elif fact.kind is Cause.WRAPPED and unwrapped_nodes(self.program, self.facts):
            yield self._wider_integers()
        elif fact.kind is Cause.CONSTANT:
            yield from self._larger_constant(fact)
        elif fact.kind is Cause.GIVEN and self.program.is_whole and element.value == 0:
            yield from self._started_counter(element.variable)

    def _lower_scale(self) -> Iterator[Edit]:
        """Where the loss is multiplied by a large number before it is differentiated."""
        costs = [cost.owner for request in requests_among(self.program.graph.nodes).values() for cost in request.costs]
        for x in dict.fromkeys(x for node in costs if node is not None and node.op == mul for x in node.inputs):
            scale = scalar_value(x) or 0
            for lower in [scale / factor for factor in (8, 256) if scale >= 2 * factor]:
                assert isinstance(x, Constant)
                edited = self.program.with_constant(x, lower, anywhere=True)
                action = f"Lower the loss scale from {scale:g} to {lower:g} ({x.origin.location})"
                yield Edit(action, "A lower scale", edited, is_speculative=True)

    def _without_missing_values(self, test: str) -> Iterator[Edit]:
        path = list(reversed(self.fault.trail.path))
        for given, reader in zip(path, path[1:], strict=False):
            if len(copies(reader)) == 1 and (site := self.site(reader.node)) and reader.node is not None:
                k = reader.node.inputs.index(given.variable)

                def replaced(s: Site, k: int = k) -> Code:
                    return s.with_operands({k: call("switch", call(test, s.operands[k]), 0, s.operands[k])})

                yield self.edit(site, "Replacing them by 0", replaced, is_speculative=True)
                return

    def _finite_mask(self, infinity: Constant, value: float, dtype: DType) -> Edit:
        if shortest_half(self.program.expanded) == FLOAT16:  # whatever its own dtype, it may be cast to that
            dtype = FLOAT16
        # Scores are added to it, and perhaps a second mask, so it stays well inside the dtype's range.
        large = math.copysign(min(1e9, 10 ** math.floor(math.log10(dtype.max / 2))), value)
        place = f" ({infinity.origin.location})" * bool(infinity.origin.frames)
        action = f"Use {Code(large, f'{large:.0e}')} in place of {value:g}{place}"
        is_internal, line = self.snapshot.is_imported and "." in infinity.origin.call, infinity.origin.location
        if is_internal and line is not None and "inf" not in line.text:  # the framework made it from a boolean mask
            action = f"Pass a mask of floats, with {Code(large, f'{large:.0e}')} where it hides an element{place}"
        edited = self.program.with_constant(infinity, large)
        return Edit(action, "A finite constant", edited, may_agree=math.isfinite(value), keeps_digits=not dtype.is_half)

    def _larger_constant(self, fact: Fact) -> Iterator[Edit]:
        """An epsilon that rounded away is replaced by the smallest power of ten that does not."""
        dtype, stored, written = fact.at.variable.dtype, float(fact.at.value), fact.truth or 0.0
        least = dtype.tiny if dtype == FLOAT16 else dtype.tiny**0.5  # so that its square counts, if there is room
        gap = math.copysign(10 ** math.ceil(math.log10(abs(stored) * dtype.eps / 2 or least)), written - stored)
        text = f"{stored:g} {'-' if gap < 0 else '+'} {abs(gap):g}" if stored else f"{gap:g}"
        larger = Code(constant(stored + gap, dtype=dtype), f"({text})")
        for node in all_nodes(self.program.graph):
            for k, x in enumerate(node.inputs if node.op not in ROUNDINGS.values() else ()):
                while x.owner is not None and (x.owner.op in ROUNDINGS.values() or x.owner.primitive.is_relabelling):
                    x = x.owner.inputs[0]
                if (
                    isinstance(x, Constant)
                    and x.written == written
                    and x.origin.location == fact.at.variable.origin.location
                ):
                    noun, traits = "A larger epsilon", {"may_agree" if dtype.is_half else "changes_formula": True}
                    yield self.edit(node, noun, lambda s, k=k: s.with_operands({k: larger}), **traits)  # type: ignore[misc]
                    return

    def _wider_integers(self) -> Edit:
        """All the arithmetic that may have wrapped on the way, and not only the op that was seen to."""
        nodes = unwrapped_nodes(self.program, self.facts)
        steps = []
        for site in map(Site, nodes):
            dtype = "int64" if site.node.out.dtype.itemsize < 8 else "float64"
            step = f"compute `{shorten(site.written)}` in {dtype}"
            if site.is_in_source and site.node.op not in CAST_OPS:
                k = next((k for k, x in enumerate(site.node.inputs) if not isinstance(x, Constant)), 0)
                wide = Code(site.node.inputs[k], f"{site.operands[k].text}.astype({dtype!r})")
                step = f"write `{site.in_place(site.with_operands({k: wide}))}` in place of `{shorten(site.written)}`"
            steps.append(f"{step} ({site.node.origin.location})")
        action, edited = listing(steps, 4), replace(self.program, unwrapped=frozenset(n.origin.location for n in nodes))
        return Edit(action[0].upper() + action[1:], "A wider dtype", edited)

    def _started_counter(self, variable: Variable) -> Iterator[Edit]:
        """A shared variable counts steps if its update adds 1 to it."""
        graph, inputs = self.program.graph, self.fault.replay.graph.inputs
        for output, position in self.program.updates.items():
            node, own = graph.outputs[output].owner, graph.inputs[position]
            if inputs[position] is variable and node is not None and node.op == add and own in node.inputs:
                if 1 in map(scalar_value, node.inputs):
                    arguments = [x + 1 if k == position else x for k, x in enumerate(self.program.arguments)]
                    started = replace(self.program, arguments=[np.asarray(x) for x in arguments])
                    name = self.snapshot.names.inputs[position]
                    action = f"'{name}' counts steps, so start it at 1, or advance it before it is used"
                    yield Edit(action, "Starting at 1", started, changes_formula=True)

    def _jitter(self, fact: MatrixFault) -> Iterator[Edit]:
        site = self.site(fact.at.node)
        is_symmetric = np.allclose(matrix := regions(fact.at)[0].values, matrix.T)
        if site is None or not (fact.is_within_rounding or fact.truth is not None) or not is_symmetric:
            return
        size = 10.0 ** math.ceil(math.log10(max(4 * abs(fact.smallest), fact.noise, 1e-10 * (fact.largest or 1))))

        def jittered(s: Site) -> Code:
            rows = Code(s.operands[0].value.shape[-1], f"{s.operands[0].text}.shape[-1]")
            identity = call("eye", rows, dtype=str(site.out.dtype))
            return s.with_operands({0: infix(s.operands[0], "+", infix(size, "*", identity))})

        edit = self.edit(site, "Jitter", jittered)
        yield replace(edit, action=f"Add a jitter of {number(size)} to the diagonal. {edit.action}")


def _stable_form(site: Apply) -> Code | None:
    """What the rules make of a node, in the user's terms."""
    behind = site.inputs[0].owner if site.op == log else None
    behind = behind.inputs[0].owner if behind is not None and behind.op == abs_ else behind
    if behind is not None and isinstance(behind.op, Det) and (matrix := spell(behind.inputs[0], behind.inputs, site)):
        both = call("nlinalg.slogdet", matrix)  # the rule's own form of it has no public name
        return Code(both.value[1], f"{both.text}[1]")
    given = [v for v in leaves([site.out]) if not isinstance(v, Constant)]
    firings: list[Firing] = []
    (result,) = rewrite(Graph(given, [site.out]), STABILITY_RULES, firings).outputs
    if not any(firing.origin.serial == site.origin.serial for firing in firings):
        return None
    plain = [v for node in toposort([result]) if not node.origin.rules for v in node.outputs if v is not result]
    return spell(result, [*given, *plain], site)


def unwrapped_nodes(program: Program, facts: Sequence[Fact]) -> list[Apply]:
    """Where to widen integers, if one is known to have wrapped around."""
    seen = [node for fact in facts if fact.kind is Cause.WRAPPED and (node := copies(fact.at)[-1].node)]
    if not seen or facts[0].at.node is None:
        return []
    found = program.wrapping(facts[0].at.node) or program.written_at(seen[0])[:1]
    return list({node.origin.location: node for node in found}.values())
