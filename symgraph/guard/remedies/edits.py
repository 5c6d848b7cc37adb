"""The edits that the facts suggest. Whether one is right is not decided here: `trials` runs it and sees."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from symgraph.analysis.arithmetics import Arithmetic
from symgraph.graph import Apply, Constant, Graph, Variable, all_nodes, leaves, toposort
from symgraph.guard.bundle.snapshot import Snapshot
from symgraph.guard.facts import Cause, Fact, Link, MatrixFault, Singularity
from symgraph.guard.naming import assigned_name, number, shorten
from symgraph.guard.remedies.code import Code, Site, call, infix, spell
from symgraph.guard.remedies.program import Program
from symgraph.guard.remedies.reference import find_reference
from symgraph.guard.replay import blocks
from symgraph.guard.trace.birth import Fault
from symgraph.guard.trace.sources import copies, operands, regions
from symgraph.ops.constants import constant, scalar_value
from symgraph.ops.elemwise import Argument
from symgraph.ops.linalg import Det
from symgraph.ops.scalar.arithmetic import abs_, add, sub, true_div
from symgraph.ops.scalar.casts import CASTS
from symgraph.ops.scalar.transcendental import exp, log
from symgraph.rewrites.engine import Firing, rewrite
from symgraph.rewrites.stability import STABILITY_RULES

_SPELLING_DEPTH = 5


@dataclass(frozen=True)
class Edit:
    action: str  # an instruction, with no full stop
    noun: str  # how a warning against it starts, such as "An epsilon"
    program: Program
    code: str = ""
    arithmetic: Arithmetic | None = None
    # It is meant to give another result than the program as written, so the two are not compared.
    changes_formula: bool = False
    # It is worth a mention only if it turns out to be right.
    is_speculative: bool = False
    # It gives this line a value that is known to be false, so if the results are right, that is luck.
    is_false: bool = False


@dataclass(frozen=True)
class Proposer:
    facts: Sequence[Fact]
    fault: Fault
    snapshot: Snapshot
    program: Program
    has_truth: bool  # the call has a true result, which only the smallest of epsilons would keep
    shown: Apply | None  # the node whose source the report shows

    def edits(self) -> Iterator[Edit]:
        """The most exact come first. Each is built only when it is asked for."""
        yield from self._stable_forms()
        distinct = {(fact.kind, fact.at.variable): fact for fact in self.facts}.values()
        for fact in sorted(distinct, key=lambda fact: fact.kind is not Cause.ZERO_MASK):
            yield from self._at_the_root(fact)
        birth = self.facts[0]
        if isinstance(birth, Singularity):
            yield from self._off_the_singularity(birth)
        elif isinstance(birth, MatrixFault):
            yield from self._jitter(birth)
        elif birth.kind is Cause.OVERFLOW and (site := self._site(birth.at.node, exp)):
            limit = math.floor(0.9 * math.log(site.out.dtype.max))
            yield self._edit(site, "A cap", lambda s: s.with_operands({0: call("minimum", s.operands[0], limit)}))

    def everywhere(self) -> Iterator[Edit]:
        """For a fault on several lines, which no edit to one of them cures."""
        settings = self.program.settings
        if isinstance(self.facts[0], Singularity) and settings.epsilon_size == "off":
            edited = replace(self.program, settings=replace(settings, epsilon="auto"))
            yield Edit("Set the flag epsilon=auto, which puts an epsilon at every such place", "epsilon=auto", edited)

    def _site(self, node: Apply | None, op: Any = None) -> Apply | None:
        """The user's own node for one of the replay's."""
        found = [] if node is None else self.program.written_at(node)
        return next((other for other in found if node and other.op == (node.op if op is None else op)), None)

    def _edit(self, node: Apply, noun: str, build: Callable[[Site], Code], **traits: bool) -> Edit:
        site = Site(node)
        code, location, birth = build(site), node.origin.location, self.shown
        is_elsewhere = birth is None or birth.origin.location != location
        written, place = f"`{shorten(site.written)}`" if site.written else "this line", f" ({location})" * is_elsewhere
        if not site.is_in_source:
            action = f"Spell out {written}{place}, and write its `{site.whole}` as `{code}`"
        else:
            action = f"Write `{code}`" + f" in place of {written}{place}" * is_elsewhere
        edited = self.program.edited(node, lambda copy: build(Site(copy)).value)
        return Edit(action, noun, edited, str(code) if site.is_in_source else "", None, **traits)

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
        yield Edit(f"Turn the stability rules on, by dropping {flag}", "Stabilising", stabilized, is_speculative=True)

    def _at_the_root(self, fact: Fact) -> Iterator[Edit]:
        element, site = fact.at, self._site(fact.at.node)
        if fact.kind is Cause.ZERO_MASK and site is not None:
            k = operands(element).index(fact.others[0])
            yield self._edit(site, "A select", lambda s: call("switch", call("eq", s.operands[k], 0), 0, s.whole))
        elif fact.kind in (Cause.BAD_DATA, Cause.INFINITE_DATA):
            yield from self._without_missing_values("isnan" if fact.kind is Cause.BAD_DATA else "isinf")
        elif fact.kind is Cause.MASKED_ROW and site is not None and site.out.ndim == site.inputs[0].ndim:
            (axis, *_) = site.reads[0].across

            def emptied(s: Site) -> Code:
                return call("switch", call("all", call("isinf", s.operands[0]), axis=axis, keepdims=True), 0, s.whole)

            yield self._edit(site, "Zeroing such rows", emptied)
        elif fact.kind is Link.INFINITY_SOURCE or fact.kind is Cause.WRITTEN:
            birth = fact.others[0] if fact.kind is Link.INFINITY_SOURCE else element
            if isinstance(birth.variable, Constant) and np.isinf(birth.variable.data).all():
                yield self._finite_mask(birth.variable, float(birth.value))
        elif fact.kind is Cause.INFINITY and site is not None and site.op == sub:

            def unshifted(s: Site) -> Code:
                return s.with_operands({1: call("switch", call("isinf", s.operands[1]), 0, s.operands[1])})

            yield self._edit(site, "Not subtracting an infinity", unshifted, is_speculative=True)
        elif fact.kind is Cause.CANCELLATION and self.facts[0].kind is Cause.WRITTEN and element.value < 0:
            if site := self._site(copies(element)[-1].node):
                yield self._edit(site, "A clamp", lambda s: call("maximum", s.whole, 0))
        elif fact.kind is Cause.WRAPPED and (site := self._site(copies(element)[-1].node)):
            yield self._wider_integers(site)
        elif fact.kind is Cause.CONSTANT:
            yield from self._larger_constant(fact)
        elif fact.kind is Cause.GIVEN and self.program.is_whole and element.value == 0:
            yield from self._started_counter(element.variable)

    def _without_missing_values(self, test: str) -> Iterator[Edit]:
        path = list(reversed(self.fault.trail.path))
        for given, reader in zip(path, path[1:], strict=False):
            if len(copies(reader)) == 1 and (site := self._site(reader.node)) and reader.node is not None:
                k = reader.node.inputs.index(given.variable)

                def replaced(s: Site, k: int = k) -> Code:
                    return s.with_operands({k: call("switch", call(test, s.operands[k]), 0, s.operands[k])})

                yield self._edit(site, "Replacing them by 0", replaced, is_speculative=True)
                return

    def _finite_mask(self, infinity: Constant, value: float) -> Edit:
        large = math.copysign(min(1e9, infinity.dtype.max / 2), value)
        place = f" ({infinity.origin.location})" * bool(infinity.origin.frames)
        action = f"Use {Code(large, repr(large))} in place of {value}{place}"
        return Edit(action, "A finite constant", self.program.with_constant(infinity, large))

    def _larger_constant(self, fact: Fact) -> Iterator[Edit]:
        """An epsilon that rounded away is replaced by the smallest power of ten that does not."""
        dtype, stored, written = fact.at.variable.dtype, float(fact.at.value), fact.truth or 0.0
        gap = math.copysign(
            10 ** math.ceil(math.log10(abs(stored) * dtype.eps / 2 or dtype.tiny**0.5)), written - stored
        )
        text = f"{stored:g} {'-' if gap < 0 else '+'} {abs(gap):g}" if stored else f"{gap:g}"
        larger = Code(constant(stored + gap, dtype=dtype), f"({text})")
        for node in all_nodes(self.program.graph):
            for k, x in enumerate(node.inputs):
                if (
                    isinstance(x, Constant)
                    and x.written == written
                    and x.origin.location == fact.at.variable.origin.location
                ):
                    noun = "A larger epsilon"
                    yield self._edit(node, noun, lambda s, k=k: s.with_operands({k: larger}), changes_formula=True)  # type: ignore[misc]
                    return

    def _wider_integers(self, node: Apply) -> Edit:
        site, dtype = Site(node), "int64" if node.out.dtype.itemsize < 8 else "float64"
        action = f"Compute `{shorten(site.written)}` in {dtype}"
        if site.is_in_source and node.op not in CASTS.values():
            k = next(k for k, x in enumerate(node.inputs) if not isinstance(x, Constant))
            wide = Code(node.inputs[k], f"{site.operands[k].text}.astype({dtype!r})")
            action = f"Write `{site.with_operands({k: wide})}` in place of `{shorten(site.written)}`"
        return Edit(f"{action} ({node.origin.location})", dtype, replace(self.program, unwrapped=node.origin.location))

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

    def _off_the_singularity(self, fact: Singularity) -> Iterator[Edit]:
        node = fact.at.node
        assert node is not None
        given, is_gradient = [float(operand.value) for operand in operands(fact.at)], node.origin.gradient
        candidates = [other for other in self.program.written_at(node) if other.primitive.scalar is not None]
        site = self._site(node, fact.forward.op if fact.forward else None) if fact.forward or not is_gradient else None
        site = site or next((other for other in candidates if _singular_operand(other) is not None), None)
        if site is None:  # a function with no slope at its origin, such as arctan2
            for site in [other for other in candidates if is_gradient][:1]:
                yield self._edit(site, "A select", _except_at_origin)
            return
        is_same = site.op == node.op and not is_gradient
        k = fact.operand if is_same else _singular_operand(site) or 0
        assert site.primitive.scalar is not None
        argument = site.primitive.scalar.arguments[k]
        is_count = not site.inputs[k].dtype.is_float or any(other.kind is Cause.EMPTY for other in self.facts)
        size = 1e-16 if fact.kind is Cause.STEEP else 1e-12 if self.has_truth else 1e-6
        size = 1 if is_count and fact.kind is Cause.ZERO_DIVISOR else max(size, float(f"{site.out.dtype.tiny * 2:.0e}"))
        operand = operands(fact.at)[fact.operand]
        # A floor would change negative or tiny divisors too, and other steps of a loop may have them.
        others = blocks.find(operand.frame.value(operand.variable), lambda x: (x != 0) & (x < 10 * size))
        only_at_zero = others is not None or (bool(operand.frame.path) and not is_count)
        has_gradient = any(self.program.reads_gradient)

        def kept_off(s: Site) -> Code:
            return s.with_operands({k: _kept_off(s.operands[k], argument, size, only_at_zero, has_gradient)})

        noun = "A clamp" if fact.kind in (Cause.DOMAIN, Cause.BARELY) else "An epsilon"
        edit = self._edit(site, noun, kept_off, is_false=is_same and self._is_far_inside(fact, argument))
        is_far = fact.kind is Cause.DOMAIN and not self.has_truth
        yield replace(edit, action=f"Only if such values are legitimate: {edit.action}") if is_far else edit
        if is_same and site.op == true_div and given[0] == 0 and not is_count:
            yield from self._zero_over_zero(site, size)
        elif fact.kind in (Cause.STEEP, Cause.BARELY):
            yield self._edit(site, "A select", lambda s: _except_at_edges(s, k, argument), is_speculative=True)

    def _is_far_inside(self, fact: Singularity, argument: Argument) -> bool:
        """Whether rounding took the operand out of its domain from a place where the function is unlike at the edge."""
        truths = [other.truth for other in self.facts if other.kind is Link.ONLY_ROUNDING and other.truth is not None]
        if not truths or fact.kind is not Cause.DOMAIN or fact.at.node is None or not fact.at.node.primitive.scalar:
            return False
        values = np.array([operand.value for operand in operands(fact.at)], "float64")[:, None].repeat(2, axis=1)
        values[fact.operand] = truths[0], np.clip(values[fact.operand, 0], *argument.domain)
        with np.errstate(all="ignore"):
            true, clamped = fact.at.node.primitive.scalar.numpy(*values)
        return not np.isclose(true, clamped, rtol=1e-2, atol=1e-2)

    def _zero_over_zero(self, site: Apply, size: float) -> Iterator[Edit]:
        numerator = operands(self.facts[0].at)[0]
        if not self.has_truth:
            if blocks.find(numerator.frame.value(numerator.variable), lambda x: x < 0) is not None:
                return  # smoothing is for ratios of sizes

            def smoothed(s: Site) -> Code:
                return s.with_operands({k: infix(operand, "+", size) for k, operand in enumerate(s.operands)})

            yield self._edit(site, "An epsilon on both sides", smoothed)
        elif site in self.program.graph.nodes:
            quotient = replace(self.program, graph=Graph(self.program.graph.inputs, [site.out]), updates={})
            reference, plain = find_reference(quotient), quotient.run()
            limits = reference.truths[0].value[np.isnan(plain[0])] if reference and plain else np.empty(0)
            for limit in [round(float(f"{limit:.6g}"), 9) for limit in limits[np.isfinite(limits)][:1]]:

                def at_limit(s: Site, limit: float = limit) -> Code:
                    return call("switch", call("eq", s.operands[1], 0), limit, s.whole)

                edit = self._edit(site, "A select", at_limit, is_speculative=True)
                if limit not in (0, 1):  # such a limit may well hold for these inputs only
                    yield from self._off_common_zero(site)
                    edit = replace(edit, action=f"{edit.action}, with a formula for {limit:g} if the limit can vary")
                yield edit
            yield from self._off_common_zero(site)
        else:
            yield from self._off_common_zero(site)
            yield self._edit(
                site,
                "A select",
                lambda s: call("switch", call("eq", s.operands[1], 0), 1, s.whole),
                is_speculative=True,
            )

    def _off_common_zero(self, quotient: Apply) -> Iterator[Edit]:
        """Where both sides of 0 / 0 are functions of one value, moving that a little gives about their limit."""
        behind_numerator = set(toposort(quotient.inputs[:1]))
        for fact in self.facts[1:]:
            zero = copies(fact.at)[-1] if fact.kind in (Link.COMPUTED, Cause.EQUAL) else None
            site = self._site(zero.node) if zero is not None and zero.value == 0 else None
            if site is not None and site in behind_numerator and site.out.dtype.is_float:
                edit, name = (
                    self._edit(site, "A shift", _shifted_off_zero, is_speculative=True),
                    assigned_name(site.origin),
                )
                line = f"`{name} = {name} + T.switch(T.eq({name}, 0), 1e-4, 0)`"
                yield (
                    replace(edit, action=f"After {name} is computed ({site.origin.location}), add {line}")
                    if name
                    else edit
                )
                return

    def _jitter(self, fact: MatrixFault) -> Iterator[Edit]:
        site = self._site(fact.at.node)
        is_symmetric = np.allclose(matrix := regions(fact.at)[0].values, matrix.T)
        if site is None or not (fact.is_within_rounding or fact.truth is not None) or not is_symmetric:
            return
        size = 10.0 ** math.ceil(math.log10(max(4 * abs(fact.smallest), fact.noise, 1e-10 * (fact.largest or 1))))

        def jittered(s: Site) -> Code:
            rows = Code(s.operands[0].value.shape[-1], f"{s.operands[0].text}.shape[-1]")
            identity = call("eye", rows, dtype=str(site.out.dtype))
            return s.with_operands({0: infix(s.operands[0], "+", infix(size, "*", identity))})

        edit = self._edit(site, "Jitter", jittered)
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


def _singular_operand(node: Apply) -> int | None:
    arguments = node.primitive.scalar.arguments if node.primitive.scalar else ()
    return next((k for k, a in enumerate(arguments) if a.poles or a.steep or np.isfinite(a.domain).any()), None)


def _kept_off(x: Code, argument: Argument, size: float, only_at_zero: bool, has_gradient: bool) -> Code:
    """The operand, moved into the domain that the function declares and off its poles."""
    singular, dtype = (*argument.poles, *(argument.steep if has_gradient else ())), x.value.dtype
    bounds: list[Code | float] = []
    for edge, inward in zip(argument.domain, (1, -1), strict=True):
        gap = inward * max(size, float(f"{dtype.eps:.0e}") * abs(edge)) if edge in singular else 0
        if math.isfinite(edge) and edge and gap:
            bounds.append(Code(constant(edge + gap, dtype=dtype), f"({edge:g} {'-+'[gap > 0]} {abs(gap):g})"))
        else:
            bounds.append(edge + gap if gap or not math.isfinite(edge) else int(edge))
    has_low, has_high = np.isfinite(argument.domain)
    if has_low and has_high:
        return call("clip", x, *bounds)
    if has_low or has_high:
        return call("maximum", x, bounds[0]) if has_low else call("minimum", x, bounds[1])
    return call("switch", call("eq", x, 0), size, x) if only_at_zero else call("maximum", x, size)


def _except_at_edges(site: Site, k: int, argument: Argument) -> Code:
    """The function's own value at each edge of its domain, as a constant, which has no slope."""
    result, x, scalar = site.whole, site.operands[k], site.node.primitive.scalar
    assert scalar is not None
    for edge, symbol in zip(argument.domain, ("<=", ">="), strict=True):
        if math.isfinite(edge):
            value = float(scalar.numpy(np.float64(edge))) if scalar.arity == 1 else 0.0
            result = call("switch", infix(x, symbol, int(edge)), value or 0, result)
    return result


def _shifted_off_zero(site: Site) -> Code:
    return infix(site.whole, "+", call("switch", call("eq", site.whole, 0), 1e-4, 0))


def _except_at_origin(site: Site) -> Code:
    tests = [call("eq", operand, 0) for operand in site.operands if not isinstance(operand.value, Constant)]
    return call("switch", infix(tests[0], "&", tests[1]) if len(tests) > 1 else tests[0], 0, site.whole)
