"""Packs neighbouring parts into one launch, since a launch costs more than a small part does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from symgraph.backends.cuda.parts import MOST_BUFFERS, SHARED_BYTES, Part
from symgraph.backends.loops.ir import Kernel, Repeat
from symgraph.backends.loops.sizes import Sizes
from symgraph.backends.loops.values import Buffer

# A launch gets the registers and shared memory of its neediest part, which would slow another large one down.
_MANY_BLOCKS = 512
_MOST_VALUES = 800
_MOST_PARTS = 32  # each has parameters of its own
STEPS_PER_LAUNCH = 4096  # few enough that Ctrl-C is not kept waiting


@dataclass
class Uses:
    """The buffers that some work touches, and those of them that it writes."""

    touched: set[Buffer] = field(default_factory=set)
    written: set[Buffer] = field(default_factory=set)

    @classmethod
    def of(cls, kernel: Kernel) -> Uses:
        accesses = kernel.accesses
        return cls({access.buffer for access in accesses}, {access.buffer for access in accesses if access.writes})

    def conflicts_with(self, other: Uses) -> bool:
        return not (self.written.isdisjoint(other.touched) and other.written.isdisjoint(self.touched))

    def include(self, other: Uses) -> None:
        self.touched |= other.touched
        self.written |= other.written


@dataclass(eq=False)
class Pack(Kernel):
    """One launch. Its first block runs the parts of `chain` in order; the `spread` parts depend on nothing in it."""

    chain: list[Part] = field(default_factory=list)
    spread: list[Part] = field(default_factory=list)
    # The scan whose whole step this chain is. A launch then takes up to STEPS_PER_LAUNCH steps.
    scan: Repeat | None = None
    _chain_uses: Uses = field(default_factory=Uses)
    _spread_uses: Uses = field(default_factory=Uses)

    @property
    def parts(self) -> list[Part]:
        return [*self.chain, *self.spread]

    def add(self, part: Part) -> None:
        (self.chain if part.blocks == 1 else self.spread).append(part)
        (self._chain_uses if part.blocks == 1 else self._spread_uses).include(Uses.of(part))
        self.members += part.members
        self.row_local.update(part.row_local)

    def must_precede(self, part: Part) -> bool:
        """Whether the part needs all of this launch to have ended."""
        uses = Uses.of(part)
        return uses.conflicts_with(self._spread_uses) or (part.blocks != 1 and uses.conflicts_with(self._chain_uses))

    def has_room_for(self, sizes: Sizes, part: Part) -> bool:
        parts = [*self.parts, part]
        buffers = self._chain_uses.touched | self._spread_uses.touched | Uses.of(part).touched
        return (
            len(parts) <= _MOST_PARTS
            and len(buffers) <= MOST_BUFFERS
            and sum(len(member.values) + 4 for member in (*self.members, *part.members)) <= _MOST_VALUES
            and sum(each.shared_bytes for each in parts) <= SHARED_BYTES
            and sum(sizes.hint(each.blocks) >= _MANY_BLOCKS for each in parts) <= 1
        )


def pack_parts(sizes: Sizes, block: Sequence[Kernel | Repeat], together: bool) -> list[Kernel | Repeat]:
    """Packs in place of Parts: one each, unless they may go `together`."""
    steps: list[Kernel | Repeat] = []
    for step in block:
        if isinstance(step, Repeat):
            scan = Repeat(step.step, step.reverse, pack_parts(sizes, step.body, together))
            if together and len(scan.body) == 1 and isinstance(scan.body[0], Pack) and not scan.body[0].spread:
                scan.body[0].scan = scan
            steps.append(scan)
        elif isinstance(step, Part):
            last = steps[-1] if steps and together else None
            if not (isinstance(last, Pack) and _can_join(sizes, last, step)):
                steps.append(last := Pack([]))
            last.add(step)
        else:
            steps.append(step)
    return steps


def _can_join(sizes: Sizes, pack: Pack, part: Part) -> bool:
    if part.is_patch and pack.can_fail:  # it has to know whether anything failed
        return False
    return not pack.must_precede(part) and pack.has_room_for(sizes, part)
