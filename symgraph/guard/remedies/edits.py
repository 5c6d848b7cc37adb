"""An edit: a changed program, and the words that tell the user to make the same change."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from symgraph.analysis.arithmetics import Arithmetic
from symgraph.graph import Apply, Location
from symgraph.graph.dtypes import FLOAT16
from symgraph.guard.bundle.snapshot import Snapshot
from symgraph.guard.facts import Fact
from symgraph.guard.naming import shorten
from symgraph.guard.remedies.code import Code, Site, call
from symgraph.guard.remedies.program import Program
from symgraph.guard.trace.birth import Fault


@dataclass(frozen=True)
class Edit:
    action: str  # an instruction, with no full stop
    noun: str  # how a warning against it starts, such as "An epsilon"
    program: Program
    code: str = ""
    arithmetic: Arithmetic | None = None
    # It is meant to give another result than the program as written, so the two are not compared.
    changes_formula: bool = False
    # The change may be too small to show in half precision. It is then right, and otherwise unchecked.
    may_agree: bool = False
    # It is worth a mention only if it turns out to be right.
    is_speculative: bool = False
    # It gives this line a value that is known to be false, so if the results are right, that is luck.
    is_false: bool = False
    # It loses no digits, so an error that float64 removes is the call's own, such as Adam's step for a gradient of 0.
    keeps_digits: bool = False
    location: Location | None = None  # of the source that it replaces


def loss_scalings(program: Program, node: Apply | None, scales: Sequence[float]) -> Iterator[Edit]:
    """For a node of a float16 gradient that left that dtype's range."""
    if node is not None and node.origin.gradient and node.out.dtype == FLOAT16 and program.is_whole:
        for scale in scales if program.parameters else ():
            first, then = ("Multiply", "divide") if scale > 1 else ("Divide", "multiply")
            action = f"{first} the loss by {max(scale, 1 / scale):.0f} before taking its gradients"
            action += f", and {then} them by that in float32"
            yield Edit(action, "Scaling the loss", program.with_loss_scale(scale), is_speculative=True)


@dataclass(frozen=True)
class Editor:
    """What edits are made from, and how one is made."""

    facts: Sequence[Fact]
    fault: Fault
    snapshot: Snapshot
    program: Program
    has_truth: bool  # the call has a true result, which only the smallest of epsilons would keep
    shown: Apply | None  # the node whose source the report shows

    def site(self, node: Apply | None, op: Any = None) -> Apply | None:
        """The user's own node for one of the replay's, if it has one result that an edit can replace."""
        found = [] if node is None or len(node.outputs) > 1 else self.program.written_at(node)
        return next((other for other in found if node and other.op == (node.op if op is None else op)), None)

    def select(self, site: Site, test: Code, value: float, harmless: Mapping[int, float]) -> Code:
        """`value` where `test` holds. If the other side is differentiated all the same, it gets `harmless` operands."""
        other = site.whole
        if self.program.has_plain_chain_rule and any(self.program.reads_gradient):
            other = site.with_operands({k: call("switch", test, x, site.operands[k]) for k, x in harmless.items()})
        return call("switch", test, value, other)

    def edit(self, node: Apply, noun: str, build: Callable[[Site], Code], **traits: bool) -> Edit:
        site, location = Site(node), node.origin.location
        code, is_elsewhere = build(site), self.shown is None or self.shown.origin.location != location
        written, place = (
            f"`{shorten(site.written)}`" if site.written else "the expression",
            f" ({location})" * is_elsewhere,
        )
        if not site.is_in_source:
            action = f"Spell out {written}{place}, and write its `{site.whole}` as `{code}`"
        else:
            action = f"Write `{site.in_place(code)}`" + f" in place of {written}{place}" * is_elsewhere
        if self.snapshot.is_imported and not site.is_in_source:  # rewriting a framework's own op is worth only a cure
            traits = {**traits, "is_speculative": True}
        edited = self.program.edited(node, lambda copy: build(Site(copy)).value)
        return Edit(action, noun, edited, str(code) if site.is_in_source else "", location=location, **traits)  # type: ignore[arg-type]
