"""One compiled segment, and its versions for different shapes.

The first version is specialised to the first call. A number in the signature that is then seen to change becomes an
argument of the next version, so that ragged batches cost a few compiles, not one per shape.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import starmap
from typing import NamedTuple

import numpy as np

from symgraph.backends.interface import Array, KernelInfo, Options, Watched
from symgraph.backends.loops.ir import (
    ABSORBED_SLOT,
    DECISION_SLOT,
    FIRST_OUTPUT_SLOT,
    INTERMEDIATE_SLOT,
    Program,
    kernels_in,
)
from symgraph.backends.loops.lowering import lower
from symgraph.backends.loops.polynomial import Expr
from symgraph.backends.loops.schedule import find_row_locals, schedule
from symgraph.backends.loops.shapes import Shapes, sizing_inputs
from symgraph.backends.loops.sizes import Sizes
from symgraph.backends.loops.watch import add_watches
from symgraph.backends.plan.device import CannotCompile, Device, Launch, Module, on_host
from symgraph.backends.reference import Interpreter
from symgraph.graph import Graph
from symgraph.graph.forking import RenewedLock
from symgraph.graph.traversal import collector_paused

_REMEMBERED_SIGNATURES = 512
_REMEMBERED_VERSIONS = 64
_TINY_LENGTH, _LONGEST_LIKE_TINY = 8, 64
_SAMPLE_LENGTHS = (64, 2, 1)
_BAD_ARGUMENTS = (ValueError, IndexError, ZeroDivisionError)

# The inputs' lengths, then the values of those that decide shapes.
Numbers = tuple[int, ...]


@dataclass
class _Version:
    # For each number in a signature: the value that it must have, or which of the program's sizes it is.
    fixed: dict[int, int]
    variable: dict[int, int]
    program: Program
    module: Module
    seconds: list[float]
    # Where each output is found among the results followed by the inputs.
    sources: list[int] = field(default_factory=list)

    def bind(self, numbers: Numbers) -> Launch | None:
        given: dict[int, int] = {}
        if any(numbers[position] != value for position, value in self.fixed.items()) or any(
            given.setdefault(size, numbers[position]) != numbers[position] for position, size in self.variable.items()
        ):
            return None
        sizes = self.program.sizes.bind(list(given.values()))
        return None if sizes is None else self.module.bind(sizes)


class _Bound(NamedTuple):
    """A version, ready to run on one signature."""

    version: _Version
    launch: Launch
    shortcut: Launch | None


class Segment:
    """The `Executable` for a graph of native ops whose shapes follow from its inputs."""

    def __init__(self, graph: Graph, options: Options, device: Device) -> None:
        self.graph, self.options, self.device = graph, options, device
        self._sizing = sizing_inputs(graph)
        self._lock = RenewedLock()
        self._versions: list[_Version] = []
        self._history: list[Numbers] = []
        self._launches: dict[Hashable, _Bound] = {}
        self._latest: _Bound | None = None
        self._can_compile = True

    def run(self, arguments: Sequence[Array]) -> tuple[list[Array], Watched | None]:
        values = [int(arguments[position]) for position in self._sizing]
        signature = (*[argument.shape for argument in arguments], *values)
        found = self._launches.get(signature) or self._find(signature, arguments, values)
        if found is None:
            return self._interpret(arguments)
        version, launch, _ = self._latest = found
        launched: list[list[Array] | None] = []
        try:
            for attempt in self._attempts(arguments):
                arguments = attempt
                # Ctrl-C is raised as a launch returns, before a plain assignment could keep its undo logs.
                launched.extend(starmap(launch, [arguments]))
                if (results := launched[-1]) is not None:
                    return self._outcome(version, arguments, results)
        except self.device.failure:
            pass
        except BaseException:
            if launched and launched[-1] is not None:
                self._undo(version.program, arguments, launched[-1])
            raise
        # The kernels know only that an index or a divisor was bad. The reference says which.
        return self._interpret(arguments)

    def _attempts(self, arguments: Sequence[Array]) -> Iterator[Sequence[Array]]:
        """The arguments as they are, then laid out afresh, then with copies of state that could not be written."""
        yield arguments
        placed = [self.device.place(argument) for argument in arguments]
        yield placed
        state = set(self.options.updates.values())
        yield [self.device.place(array, copy=position in state) for position, array in enumerate(placed)]

    def _outcome(
        self, version: _Version, arguments: Sequence[Array], results: list[Array]
    ) -> tuple[list[Array], Watched | None]:
        arrays = [*results[: len(version.program.results)], *arguments]
        outputs = [arrays[source] for source in version.sources]
        if self.options.profile:
            for position, nanoseconds in enumerate(results[-1][len(results[-1]) - len(version.seconds) :]):
                version.seconds[position] += nanoseconds / 1e9
        return outputs, None if self.options.watch == "off" else self._watched(version.program, arguments, results)

    def _interpret(self, arguments: Sequence[Array]) -> tuple[list[Array], Watched | None]:
        return Interpreter(self.graph, replace(self.options, profile=False)).run(on_host(arguments))

    def _watched(self, program: Program, arguments: Sequence[Array], results: Sequence[Array]) -> Watched:
        seen = results[-1].view(np.float64)
        decided, absorbed = seen.item(DECISION_SLOT), seen.item(ABSORBED_SLOT)
        undo = partial(self._undo, program, arguments, results) if program.undo_logs else None
        suspicious = decided != decided or absorbed - absorbed != 0
        return Watched(
            seen[FIRST_OUTPUT_SLOT : program.status_slots], suspicious, seen.item(INTERMEDIATE_SLOT), (), undo
        )

    def _undo(self, program: Program, arguments: Sequence[Array], results: Sequence[Array]) -> None:
        for log in reversed(program.undo_logs):
            self.device.put(arguments[log.input], results[log.offsets], results[log.values])

    def _find(self, signature: Hashable, arrays: Sequence[Array], values: list[int]) -> _Bound | None:
        """None if NumPy has to run the call: to raise the error that the shapes deserve, or for want of a compiler."""
        if not self._can_compile:
            return None
        numbers = (*(length for array in arrays for length in array.shape), *values)
        with self._lock.get():
            try:
                found = self._bind(numbers)
            except CannotCompile:
                self._can_compile = False
                return None
            if found is None:
                return None
            if len(self._launches) >= _REMEMBERED_SIGNATURES:
                del self._launches[next(iter(self._launches))]
            version, launch = found
            self._launches[signature] = _Bound(version, launch, self._shortcut(version.program, launch, values))
            return self._launches[signature]

    def _bind(self, numbers: Numbers) -> tuple[_Version, Launch] | None:
        for version in self._versions:
            if (launch := version.bind(numbers)) is not None:
                return version, launch
        history = [*self._history, numbers]
        new = self._specialise(history)
        if new is None:
            return None
        launch = new.bind(numbers)
        assert launch is not None
        self._history = history[:1] + history[1:][-_REMEMBERED_VERSIONS:]
        self._versions = [*self._versions, new][-_REMEMBERED_VERSIONS:]
        return new, launch

    @collector_paused()
    def _specialise(self, history: Sequence[Numbers]) -> _Version | None:
        """A version for the last signature. Numbers that have always changed together stay one size."""
        sizes, fixed, variable = Sizes(), {}, {}
        symbols: dict[Numbers, tuple[int, Expr]] = {}
        exprs: list[Expr] = []
        for position, past in enumerate(zip(*history, strict=True)):
            if len(set(past)) == 1:
                fixed[position] = past[0]
                exprs.append(past[0])
                continue
            if past not in symbols:
                symbols[past] = len(symbols), sizes.given(past[-1])
                if past[-1] < _TINY_LENGTH:  # what suits it would be slow for much longer axes
                    sizes.assume_at_least(_LONGEST_LIKE_TINY, symbols[past][1])
            variable[position] = symbols[past][0]
            exprs.append(symbols[past][1])
        remaining = iter(exprs)
        input_shapes = [tuple(next(remaining) for _ in range(v.ndim)) for v in self.graph.inputs]
        options = self.options
        try:
            shapes = Shapes(sizes, self.graph, input_shapes, dict(zip(self._sizing, remaining, strict=True)))
            inline = options.fuse and options.watch != "strict"
            program = lower(self.graph, shapes, options.updates, self.device.target, inline)
        except _BAD_ARGUMENTS:
            return None
        if options.fuse:
            schedule(program)
        if options.watch != "off":
            add_watches(program, strict=options.watch == "strict")
        find_row_locals(sizes, list(kernels_in(program.body)))
        module = self.device.translate(program, options)
        places = {array.buffer: position for position, array in enumerate([*program.results, *program.inputs])}
        sources = [places[buffer] for buffer in program.outputs]
        return _Version(fixed, variable, program, module, [0.0] * len(module.kernels), sources)

    def shortcut(self) -> Launch | None:
        return None if self._latest is None else self._latest.shortcut

    def _shortcut(self, program: Program, launch: Launch, values: list[int]) -> Launch | None:
        in_place = len(self.options.updates) if self.options.watch == "off" else 0
        if self.options.profile or program.undo_logs or len(program.results) != len(program.outputs) - in_place:
            return None
        failure, expected = self.device.failure, list(zip(self._sizing, values, strict=True))
        if not expected and not program.can_fail:
            return launch

        def checked(*arguments: Array) -> list[Array] | None:
            for position, value in expected:
                argument = arguments[position] if position < len(arguments) else None
                if getattr(argument, "shape", None) != () or argument != value:
                    return None
            try:
                return launch(*arguments)
            except failure:
                return None

        return checked

    def _current(self) -> _Version | None:
        if self._latest is not None:
            return self._latest.version
        for length in _SAMPLE_LENGTHS:
            lengths = [1 if unit else length for v in self.graph.inputs for unit in v.broadcastable]
            try:
                version = self._specialise([(*lengths, *[length] * len(self._sizing))])
            except MemoryError:
                continue
            if version is not None:
                return version
        return None

    def kernels(self) -> list[KernelInfo]:
        version = self._current()
        if version is None:
            return [KernelInfo("kernels, planned at the first call", "native", self.graph.nodes)]
        infos = []
        for position, kernel in enumerate(version.module.kernels):
            written = {a.buffer for a in kernel.accesses if a.writes and a.buffer not in kernel.row_local}
            size = sum(version.program.sizes.hint(buffer.bytes) for buffer in written)
            infos.append(KernelInfo(f"kernel {position}", "native", kernel.nodes, version.seconds[position], size))
        return infos

    def source(self) -> str:
        version = self._current()
        return (
            "/* Generated at the first call, when the shapes are known. */"
            if version is None
            else version.module.source
        )
