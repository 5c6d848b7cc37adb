"""Decides where a program looks for Ctrl-C, and how it keeps the caller's state whole if it then stops.

Generated code counts its work against a budget, and asks the runtime about signals whenever that runs out: between
kernels, between the steps of a scan and between tiles. Only a kernel with very long tiles also counts inside its loops.

Updates are written over the caller's state, after which the call cannot be taken back. Usually little is left to do by
then, and the call simply runs to its end. Otherwise the early updates are made in copies, written back at the end.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from symgraph.backends.c.tiling import TiledKernel
from symgraph.backends.loops.ir import Kernel, Member, Product, Repeat
from symgraph.backends.loops.polynomial import Expr, product
from symgraph.backends.loops.sizes import Binding, Sizes, value_of
from symgraph.backends.loops.values import Buffer

# Work is in scalar operations, of which a core does between one and ten in a nanosecond.
WORK_PER_POLL = 1 << 20  # SG_WORK_PER_POLL in program.h
_NEGLIGIBLE_WORK = 20_000
_LONGEST_UNCOUNTED_TILE = 250_000_000
_LONGEST_IRREVOCABLE_WORK = 500_000_000  # on each thread
_WORK_PER_COPIED_BYTE = 16  # with less, copying the state in and out would be a large part of the call's time
_MULTIPLY_ADDS_PER_OPERATION = 8


def work_of(block: Sequence[Kernel | Repeat]) -> Expr:
    total: Expr = 0
    for step in block:
        if isinstance(step, Repeat):
            total = total + step.step.extent * work_of(step.body)
        else:
            total = total + sum(member.work for member in step.members)
    return total


def is_negligible(work: Expr) -> bool:
    """Whether the work is too little to be worth counting, whatever the sizes."""
    return isinstance(work, int) and work < _NEGLIGIBLE_WORK


def charge(sizes: Sizes, work: Expr) -> Expr:
    """What to take from the budget: the work, but never so much that it overflows a C integer."""
    return sizes.derived(min, work, WORK_PER_POLL + 1)


def work_per_position(member: Member) -> Expr:
    return 1 if isinstance(member, Product) else replace(member, axes=()).work


def work_per_tile(kernel: TiledKernel) -> Expr:
    return sum(
        work_per_position(member)
        * product(
            kernel.tile if axis is member.row else axis.extent for axis in member.axes if axis not in member.outer
        )
        for member in kernel.members
    )


def has_long_tiles(sizes: Sizes, kernel: TiledKernel) -> bool:
    """Whether the kernel must count inside its loops. If not, the program will run only at sizes where that holds."""
    if len(kernel.members) == 1 and isinstance(kernel.members[0], Product) and not kernel.members[0].batch:
        return False  # the runtime does the counting
    return not sizes.assume_at_least(_LONGEST_UNCOUNTED_TILE, work_per_tile(kernel), is_remote=True)


def written_inputs(step: Kernel | Repeat) -> set[Buffer]:
    return {access.buffer for access in step.accesses if access.writes and access.buffer.role == "input"}


class Revocable(NamedTuple):
    """How many of the steps that write to inputs can be taken back, and the inputs that must be copied for that."""

    commits: int
    copied: set[Buffer]


class Commits:
    """The steps of a program that write to its inputs."""

    def __init__(self, body: Sequence[Kernel | Repeat]) -> None:
        self._written = {step: written for step in body if (written := written_inputs(step))}
        self.numbers = {step: number for number, step in enumerate(self._written, start=1)}
        self._tail = body[body.index(next(iter(self._written))) :] if self._written else []
        self._tail_work = work_of(self._tail)

    def revocable(self, sizes: Binding, threads: int) -> Revocable:
        """The fewest commits after which the call ends soon, or sooner than its remaining updates could be copied."""
        if value_of(self._tail_work, sizes) <= _LONGEST_IRREVOCABLE_WORK:
            return Revocable(0, set())
        commits, work, state_bytes = len(self.numbers), 0.0, 0
        counted: set[Buffer] = set()
        for step in reversed(self._tail):
            work += work_per_thread(step, lambda expr: value_of(expr, sizes), threads)
            if step in self._written:
                state_bytes += sum(value_of(buffer.bytes, sizes) for buffer in self._written[step] - counted)
                counted |= self._written[step]
                if work <= max(_LONGEST_IRREVOCABLE_WORK, _WORK_PER_COPIED_BYTE * state_bytes):
                    commits = self.numbers[step] - 1
        return Revocable(commits, set().union(*list(self._written.values())[:commits]))


def work_per_thread(step: Kernel | Repeat, value: Callable[[Expr], int], threads: int) -> float:
    if not isinstance(step, TiledKernel):
        return value(work_of([step]))
    tasks, work = value(step.tasks), 0.0
    for member in step.members:
        if isinstance(member, Product):  # which the runtime shares out, if its kernel is one task
            sharers = threads if tasks == 1 else min(tasks, threads)
            work += value(member.work) / _MULTIPLY_ADDS_PER_OPERATION / sharers
        else:
            work += value(member.work) / min(tasks, threads)
    return work
