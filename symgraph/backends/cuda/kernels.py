"""Prints one launch as a CUDA function."""

from __future__ import annotations

from typing import NamedTuple

from symgraph.backends.cuda.layout import THREADS, VECTOR_BYTES, WARP
from symgraph.backends.cuda.module import Parameter
from symgraph.backends.cuda.nests import TEAM, NestPrinter, Registers
from symgraph.backends.cuda.packing import STEPS_PER_LAUNCH, Pack, Uses
from symgraph.backends.cuda.parts import Part
from symgraph.backends.loops.ir import ERROR_SLOT, Kernel
from symgraph.backends.loops.polynomial import Atom, Expr
from symgraph.backends.loops.sizes import Sizes
from symgraph.backends.loops.text import Dialect, block, storage_type
from symgraph.backends.loops.values import Buffer, Load

# Sums on the way to an offset, and counters on their last turn, go past the size itself.
_LARGEST_NARROW_SIZE = 2**30
STATUS = Buffer("uint64", 0, "result")  # stands for the call's status slots


class PrintedPack(NamedTuple):
    parameters: tuple[Parameter, ...]  # launches with equal parameters and bodies share one function
    body: str
    buffers: list[Buffer]
    integers: list[Expr]
    blocks: Expr
    aligned: set[Buffer]


class PackPrinter:
    def __init__(self, pack: Pack, sizes: Sizes, dialect: Dialect, may_follow_failure: bool) -> None:
        """If the launch `may_follow_failure`, its patches of state first look at the error slot."""
        self.pack, self.dialect, self.hint = pack, dialect, sizes.hint
        self._may_follow_failure = may_follow_failure
        lengths = [access.buffer.size for access in pack.accesses]
        lengths += [loop.positions for part in pack.parts for loop in part.loops]
        is_narrow = all(sizes.assume_at_least(_LARGEST_NARROW_SIZE, n, is_remote=True) for n in dict.fromkeys(lengths))
        self.index_type = "i32" if is_narrow else "i64"
        self.aligned: set[Buffer] = set()
        self._pointers: dict[Buffer, str] = {}
        self._shared: dict[Buffer, str] = {}
        self._integers: list[Expr] = []
        self._uses_status = False

    def address(self, place: Load, row: Atom | None) -> tuple[str, Expr]:
        buffer = place.buffer
        if buffer not in self.pack.row_local:
            return self._pointers.setdefault(buffer, f"b{len(self._pointers)}"), place.offset
        moved = TEAM.expr - (0 if row is None else row.expr)
        return self._shared.setdefault(buffer, f"s{len(self._shared)}"), place.offset + moved * self.pack.row_local[
            buffer
        ]

    def argument(self, value: Expr, wide: bool = False) -> str:
        if value == 1:
            return "1"
        name = "step" if self.pack.scan and value == self.pack.scan.step.expr else self._parameter(value)
        return name if wide or self.index_type == "i64" else f"(i32){name}"

    def _parameter(self, value: Expr) -> str:
        # Constants are never shared, or the text would depend on which of them happen to be equal.
        if isinstance(value, int) or value not in self._integers:
            self._integers.append(value)
        return f"n{len(self._integers) - 1 if isinstance(value, int) else self._integers.index(value)}"

    def print(self) -> PrintedPack:
        pack = self.pack
        strands: list[tuple[list[str], Expr]] = [(self._chain(), 1)] if pack.chain else []
        strands += [(self._part(part), part.blocks) for part in pack.spread]
        lines = ["const i32 thread = threadIdx.x;", "i32 block = blockIdx.x;"]
        for strand, blocks in strands[:-1]:
            own = block("if (block < blocks)", [*strand, "return;"])
            lines += block("", [f"const i32 blocks = {self.argument(blocks)};", *own, "block -= blocks;"])
        strand, blocks = strands[-1]
        lines += [f"const i32 blocks = {self.argument(blocks)};", *strand]
        shared = [self._declaration(part, buffer) for part in pack.parts for buffer in part.row_local]
        if self._uses_status:
            self._pointers[STATUS] = "status"
        parameters = [*self._pointer_parameters(), *(Parameter("i64", f"n{k}") for k in range(len(self._integers)))]
        body = "\n".join(block("", [*shared, *lines]))
        total = sum(blocks for _, blocks in strands)
        return PrintedPack(tuple(parameters), body, list(self._pointers), self._integers, total, self.aligned)

    def _declaration(self, part: Part, buffer: Buffer) -> str:
        array = f"{self._shared[buffer]}[{part.shared_length(buffer)}]"
        return f"__shared__ __align__({VECTOR_BYTES}) {storage_type(buffer.dtype)} {array};"

    def _pointer_parameters(self) -> list[Parameter]:
        """What is written is not `__restrict__`, which would let the compiler move its accesses across barriers."""
        written = Uses.of(self.pack).written | {STATUS}
        parameters = []
        for buffer, name in self._pointers.items():
            kind = storage_type(buffer.dtype)
            parameters.append(Parameter(f"{kind} *" if buffer in written else f"const {kind} *__restrict__", name))
        return parameters

    def _chain(self) -> list[str]:
        lines = _with_barriers([(Uses.of(part), self._part(part)) for part in self.pack.chain], "__syncthreads();")
        scan = self.pack.scan
        if scan is None:
            return lines
        first, total = self._parameter(scan.step.expr), self._parameter(scan.step.extent)
        left = f"{first} + 1" if scan.reverse else f"{total} - {first}"
        start = f"i64 step = {first}, turns = min({left}, {STEPS_PER_LAUNCH}LL)"
        opening = f"for ({start}; turns > 0; turns--, step{'--' if scan.reverse else '++'})"
        return ["#pragma unroll 1", *block(opening, [*lines, "__syncthreads();"])]

    def _part(self, part: Part) -> list[str]:
        registers = Registers()
        nests = [
            (Uses.of(Kernel([loop])), NestPrinter(self, registers, loop, layout, part.team).print())
            for loop, layout in zip(part.loops, part.layouts, strict=True)
        ]
        work = nests[0][1] if part.team is None else self._over_rows(part, part.team, nests)
        lines = [*registers.opening, *work, *registers.closing]
        if part.can_fail:
            lines = ["bool failed = false;", *lines, f"if (failed) status[{ERROR_SLOT}] = 1;"]
        is_conditional = part.is_patch and self._may_follow_failure
        self._uses_status |= part.can_fail or is_conditional or bool(registers.watches)
        return block(f"if (!status[{ERROR_SLOT}])" if is_conditional else "", lines)

    def _over_rows(self, part: Part, team: int, nests: list[tuple[Uses, list[str]]]) -> list[str]:
        index, teams = self.index_type, THREADS // team
        barrier = "__syncthreads();" if team > WARP else "__syncwarp();" if team > 1 else None
        lines = [f"const {index} row = first_row + team;", *_with_barriers(nests, barrier)]
        if barrier and part.row_local:
            lines.append(barrier)  # the next row uses the same shared memory
        opening = f"for ({index} first_row = block * {teams}; first_row < rows; first_row += blocks * {teams})"
        return [
            f"const i32 team = thread / {team}, lane = thread % {team};",
            f"const {index} rows = {self.argument(part.rows)};",
            "#pragma unroll 1",
            *block(opening, lines),
        ]


def _with_barriers(pieces: list[tuple[Uses, list[str]]], barrier: str | None) -> list[str]:
    """The pieces in order, with a barrier before each that depends on one since the last barrier."""
    lines, pending = [], Uses()
    for uses, piece in pieces:
        if barrier and pending.conflicts_with(uses):
            lines.append(barrier)
            pending = Uses()
        pending.include(uses)
        lines += piece
    return lines
