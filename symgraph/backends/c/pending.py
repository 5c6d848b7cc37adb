"""The deferred updates of one guarded call, between its first phase and its commit. See `deferral`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import starmap
from operator import itemgetter, setitem
from typing import Any

import numpy as np

from symgraph.backends.c.deferral import Deferral
from symgraph.backends.interface import Array, Watched
from symgraph.backends.loops.ir import Kernel, Program
from symgraph.backends.loops.proof import Prover
from symgraph.backends.loops.sizes import Binding
from symgraph.backends.loops.values import Buffer
from symgraph.backends.loops.watch import read_status
from symgraph.backends.plan.device import BoundProgram
from symgraph.graph.state import Extremes, Write, write_at_once


class LaterPhases:
    """What calls of the same sizes share. `entry` takes inputs, results, and a flag for each of `deferral.later`."""

    def __init__(self, program: Program, deferral: Deferral, sizes: Binding, entry: BoundProgram) -> None:
        self.program, self.entry = program, entry

        def flags(kernels: Collection[Kernel]) -> np.ndarray:
            return np.array([kernel in kernels for kernel in deferral.later], "uint8")

        self.measures, self.dry_runs = flags(set(deferral.measures)), flags(set(deferral.dry_runs))
        self.commits = flags(set(deferral.commits))
        inputs = {array.buffer: position for position, array in enumerate(program.inputs)}
        outputs = {buffer: position for position, buffer in enumerate(program.outputs)}
        # By output: the flags that run just its commit, and all the inputs that this overwrites.
        self.writers: dict[int, tuple[np.ndarray, set[int]]] = {}
        for kernel in deferral.commits:
            states = {access.buffer for access in kernel.accesses if access.writes and access.buffer in inputs}
            writer = flags([kernel]), {inputs[state] for state in states}
            self.writers.update((outputs[state], writer) for state in states)
        self.inputs = {output: inputs[program.outputs[output]] for output in self.writers}
        self.slots = np.array(list(deferral.slots.values()), "int64").reshape(-1, 2)
        # By output, the row of `slots` for each deferred state that is a float.
        self.rows = {
            outputs[leaf]: row
            for row, leaf in enumerate(deferral.slots)
            if isinstance(leaf, Buffer) and outputs.get(leaf) in self.writers
        }
        self.prover = Prover(deferral.dry_runs, list(deferral.slots), sizes)

    def __call__(self, arguments: Sequence[Array], results: Sequence[Array]) -> PendingCall:
        return PendingCall(self, [*arguments, *results[: len(self.program.results)]])


class PendingCall:
    """The `PendingUpdates` of the CPU. `arrays` are the call's inputs and results, and the last is its arena."""

    def __init__(self, phases: LaterPhases, arrays: list[np.ndarray]) -> None:
        self._phases, self._arrays = phases, arrays
        self.targets = {output: arrays[position] for output, position in phases.inputs.items()}

    def _run(self, flags: np.ndarray, arrays: Sequence[np.ndarray]) -> np.ndarray:
        outcome = self._phases.entry(*arrays, flags)
        assert outcome is not None
        return outcome[0]

    def is_proved_safe(self, state: Mapping[int, Extremes], limit: float) -> bool:
        phases = self._phases
        if not (state.keys() >= phases.rows.keys() and phases.prover.is_worth_trying()):
            return False
        seen = self._run(phases.measures, self._arrays).view(np.float64)[phases.slots]
        for output, row in phases.rows.items():
            seen[row] = state[output]
        return phases.prover.proves(seen[:, 0], seen[:, 1], limit)

    def dry_run(self) -> Watched:
        return read_status(self._phases.program, self._run(self._phases.dry_runs, self._arrays))

    def preview(self, output: int) -> np.ndarray:
        flags, written = self._phases.writers[output]
        arrays = [array.copy() if k in written else array for k, array in enumerate(self._arrays)]
        self._run(flags, arrays)
        return arrays[self._phases.inputs[output]]

    def discard(self) -> None:
        del self._arrays

    def commit(self, writes: Sequence[Write]) -> dict[int, Extremes]:
        phases, status = self._phases, [np.empty(0)]
        arrays = [*self._arrays, phases.commits]
        for output, target in self.targets.items():
            assert target.flags.writeable
            arrays[phases.inputs[output]] = target
        calls: Iterable[Any] = starmap(phases.entry, [arrays])
        write_at_once(writes, after=map(setitem, [status], [0], map(itemgetter(0), calls)))
        seen = status[0].view(np.float64)[phases.slots].tolist()
        return {output: Extremes(*seen[row]) for output, row in phases.rows.items()}
