"""Edits for an operand at a pole, at a point of infinite slope, or outside its function's domain.

They follow from the function's `Argument`, as the audit's findings and inserted epsilons do.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from symgraph.analysis.ranges import Ranges
from symgraph.graph import Apply, Constant, all_nodes, toposort
from symgraph.guard.facts import Cause, Fact, Link, Singularity
from symgraph.guard.naming import assigned_name
from symgraph.guard.remedies.code import Code, Site, call, infix
from symgraph.guard.remedies.edits import Edit, Editor
from symgraph.guard.remedies.program import window
from symgraph.guard.remedies.reference import find_reference
from symgraph.guard.replay import blocks
from symgraph.guard.trace.sources import copies, operands
from symgraph.guard.vocabulary import MODULE
from symgraph.ops.constants import constant
from symgraph.ops.elemwise import Argument
from symgraph.ops.scalar.arithmetic import true_div


def off_the_singularity(editor: Editor, fact: Singularity) -> Iterator[Edit]:
    node, program = fact.at.node, editor.program
    assert node is not None
    is_gradient = node.origin.gradient
    candidates = [other for other in program.written_at(node) if other.primitive.scalar is not None]
    site = editor.site(node, fact.forward.op if fact.forward else None) if fact.forward or not is_gradient else None
    site = site or next((other for other in candidates if _singular_operand(other) is not None), None)
    if site is None:  # a function with no slope at its origin, such as arctan2
        for site in [other for other in candidates if is_gradient][:1]:
            yield editor.edit(site, "A select", lambda s: _except_at_origin(editor, s))
        return
    is_same = site.op == node.op and not is_gradient
    k = fact.operand if is_same else _singular_operand(site) or 0
    assert site.primitive.scalar is not None
    argument = site.primitive.scalar.arguments[k]
    is_count = not site.inputs[k].dtype.is_float or any(other.kind is Cause.EMPTY for other in editor.facts)
    size = 1e-16 if fact.kind is Cause.STEEP else 1e-12 if editor.has_truth else 1e-6
    size = 1 if is_count and fact.kind is Cause.ZERO_DIVISOR else max(size, float(f"{site.out.dtype.tiny * 2:.0e}"))
    only_at_zero = not is_count and not _takes_a_floor(editor, fact, site, size)
    is_zero_over_zero = is_same and site.op == true_div and operands(fact.at)[0].value == 0 and not is_count
    limit = _limit(editor, fact) if is_zero_over_zero else None
    is_over_nothing = any(other.kind is Link.ALL_ZERO and not other.is_of_numerator for other in editor.facts)
    if is_over_nothing and not editor.has_truth and limit not in (0, 1):
        limit = None  # a mean over no elements has only the limit that the nudges gave it

    def kept_off(s: Site) -> Code:
        if is_zero_over_zero and only_at_zero:
            return _selected(editor, s, 0)
        return s.with_operands({k: _kept_off(s.operands[k], argument, size, only_at_zero, any(program.reads_gradient))})

    def raised(s: Site) -> Code:  # unlike a floor, this lets the gradient through
        return s.with_operands({k: infix(s.operands[k], "+", max(size, 1e-12))})

    can_raise = fact.kind is Cause.STEEP and argument.domain[0] == 0
    if can_raise and not editor.has_truth and np.isnan(fact.at.value):
        # The slope met a gradient of 0, so the whole may be smooth, and no trial can tell whether a floor would do.
        yield editor.edit(site, "An added epsilon", raised)
        return
    noun = "A clamp" if fact.kind in (Cause.DOMAIN, Cause.BARELY) else "An epsilon"
    noun = "An epsilon or a 0 there" if is_zero_over_zero and only_at_zero else noun
    edit = editor.edit(
        site, noun, kept_off, is_false=bool(limit) or (is_same and _is_far_inside(editor, fact, argument))
    )
    is_far = fact.kind is Cause.DOMAIN and not editor.has_truth
    yield replace(edit, action=f"Only if such values are legitimate: {edit.action}") if is_far else edit
    if is_zero_over_zero:
        yield from _zero_over_zero(editor, site, size, limit)
    elif fact.kind in (Cause.STEEP, Cause.BARELY):
        yield editor.edit(site, "A select", lambda s: _except_at_edges(editor, s, k, argument), is_speculative=True)
    if can_raise:
        yield editor.edit(site, "An added epsilon", raised, is_speculative=True)


def _takes_a_floor(editor: Editor, fact: Singularity, site: Apply, size: float) -> bool:
    """Whether a floor under a divisor would leave its other values alone: none is tiny, and none can be negative."""
    operand = operands(fact.at)[fact.operand]
    if operand.frame.path or blocks.find(operand.frame.value(operand.variable), lambda x: (x != 0) & (x < 10 * size)):
        return False
    is_only_use = sum(node.origin.location == site.origin.location for node in all_nodes(editor.program.graph)) == 1
    is_total = is_only_use and any(other.kind is Link.ALL_ZERO and not other.others for other in editor.facts)
    return is_total or Ranges(exact=True).of(site.inputs[-1]).lo >= 0


def _is_far_inside(editor: Editor, fact: Singularity, argument: Argument) -> bool:
    """Whether rounding took the operand out of its domain from a place where the function is unlike at the edge."""
    truths = [other.truth for other in editor.facts if other.kind is Link.ONLY_ROUNDING and other.truth is not None]
    if not truths or fact.kind is not Cause.DOMAIN or fact.at.node is None or not fact.at.node.primitive.scalar:
        return False
    values = np.array([operand.value for operand in operands(fact.at)], "float64")[:, None].repeat(2, axis=1)
    values[fact.operand] = truths[0], np.clip(values[fact.operand, 0], *argument.domain)
    with np.errstate(all="ignore"):
        true, clamped = fact.at.node.primitive.scalar.numpy(*values)
    return not np.isclose(true, clamped, rtol=1e-2, atol=1e-2)


def _limit(editor: Editor, fact: Singularity) -> float | None:
    """The limit of the quotient itself, if the ops just before it determine one."""
    nearby = window(fact.at, editor.snapshot)
    reference, plain = (find_reference(nearby, everything=True), nearby.run()) if nearby else (None, None)
    limits = reference.truths[0].value[np.isnan(plain[0])] if reference and plain else ()
    return next((round(float(f"{limit:.6g}"), 6) for limit in limits if np.isfinite(limit)), None)


def _selected(editor: Editor, site: Site, value: float) -> Code:
    return editor.select(site, call("eq", site.operands[1], 0), value, {1: 1})


def _zero_over_zero(editor: Editor, site: Apply, size: float, limit: float | None) -> Iterator[Edit]:
    if limit not in (0, 1):  # any other limit may well hold for these inputs only
        yield from _off_common_zero(editor, site)
    if limit is not None:
        edit = editor.edit(site, "A select", lambda s: _selected(editor, s, limit), is_speculative=editor.has_truth)
        caveat = f", with a formula for {limit:g} if the limit can vary" * (limit not in (0, 1))
        yield from [replace(edit, action=edit.action + caveat)] if limit else []
    if limit in (0, 1):
        yield from _off_common_zero(editor, site)
    # Smoothing suits a ratio of two totals, such as an overlap, or of two accumulators that start at 0.
    is_total = any(node.primitive.combiner == "sum" for node in toposort(site.inputs[:1])[-3:])
    is_state = any(
        fact.is_of_numerator and fact.kind is Cause.GIVEN and _is_shared(editor, fact) for fact in editor.facts
    )
    if not editor.has_truth and site.inputs[0].broadcastable == site.inputs[1].broadcastable and (is_total or is_state):

        def smoothed(s: Site) -> Code:
            return s.with_operands({k: infix(operand, "+", size) for k, operand in enumerate(s.operands)})

        yield editor.edit(site, "An epsilon on both sides", smoothed)


def _is_shared(editor: Editor, fact: Fact) -> bool:
    names = editor.snapshot.names
    position = names.input_position(*fact.at[:2])
    return position is not None and position >= names.first_shared


def _off_common_zero(editor: Editor, quotient: Apply) -> Iterator[Edit]:
    """Where both sides of 0 / 0 are functions of one value, moving that a little gives about their limit."""
    behind_numerator = set(toposort(quotient.inputs[:1]))
    for fact in editor.facts[1:]:
        zero = copies(fact.at)[-1] if fact.kind in (Link.COMPUTED, Cause.EQUAL) else None
        site = editor.site(zero.node) if zero is not None and zero.value == 0 else None
        if site is not None and site in behind_numerator and site.out.dtype.is_float:
            edit = editor.edit(site, "A shift", _shifted_off_zero, is_speculative=True)
            if name := assigned_name(site.origin):
                line = f"{name} = {name} + {MODULE}.switch({MODULE}.eq({name}, 0), 1e-4, 0)"
                edit = replace(edit, action=f"After {name} is computed ({site.origin.location}), add `{line}`")
            yield edit
            return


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


def _except_at_edges(editor: Editor, site: Site, k: int, argument: Argument) -> Code:
    """The function's own value at each edge of its domain, as a constant, which has no slope."""
    result, x, scalar = site.whole, site.operands[k], site.node.primitive.scalar
    assert scalar is not None
    for edge, symbol in zip(argument.domain, ("<=", ">="), strict=True):
        if math.isfinite(edge):
            value = float(scalar.numpy(np.float64(edge))) if scalar.arity == 1 else 0.0
            test, inside = infix(x, symbol, int(edge)), int(edge) + (1 if symbol == "<=" else -1)
            is_first = result is site.whole
            result = (
                editor.select(site, test, value or 0, {k: inside})
                if is_first
                else call("switch", test, value or 0, result)
            )
    return result


def _shifted_off_zero(site: Site) -> Code:
    return infix(site.whole, "+", call("switch", call("eq", site.whole, 0), 1e-4, 0))


def _except_at_origin(editor: Editor, site: Site) -> Code:
    tests = [call("eq", operand, 0) for operand in site.operands if not isinstance(operand.value, Constant)]
    last = max(k for k, operand in enumerate(site.operands) if not isinstance(operand.value, Constant))
    return editor.select(site, infix(tests[0], "&", tests[1]) if len(tests) > 1 else tests[0], 0, {last: 1})
