"""One function's compiled variants. Some rewrites pay only at some sizes, so each call's shapes choose among them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from symgraph.backends.interface import Array
from symgraph.compile.running import Runner
from symgraph.graph import SharedVariable, Variable
from symgraph.rewrites.pipeline import Prepared, prepare
from symgraph.rewrites.selection import CallSizes
from symgraph.rewrites.sizing import Decisions

_REMEMBERED_SIGNATURES = 4096


class Variant(NamedTuple):
    prepared: Prepared
    runner: Runner


class Variants:
    """`latest` is the variant that the latest call used. Before any call it is the one for small sizes."""

    def __init__(self, prepared: Prepared, make_runner: Callable[[Prepared], Runner]) -> None:
        self.latest = self._plain = Variant(prepared, make_runner(prepared))
        self._make_runner, self._sizer = make_runner, prepared.sizer
        self._has_choices = self._sizer.has_choices
        inputs = prepared.graph.inputs
        self._positions = {variable: position for position, variable in enumerate(inputs)}
        self._storages = [variable.container.storage for variable in inputs if isinstance(variable, SharedVariable)]
        self._sizing: tuple[int, ...] = ()  # the positions of the scalars that have been seen to decide a shape
        self._by_decisions = {Decisions(): self._plain}
        self._by_signature: dict[Hashable, Variant] = {}
        self._by_magnitudes: dict[Hashable, Variant] = {}

    def choose(self, arguments: Sequence[Array]) -> Variant:
        if not self._has_choices:
            return self._plain
        inputs = [*arguments, *(storage[0] for storage in self._storages)]
        signature = self._sizes(inputs)
        variant = self._by_signature.get(signature) or self._by_magnitudes.get(_magnitudes(signature))
        self.latest = variant = variant or self._decide(inputs)
        return variant

    def _sizes(self, inputs: Sequence[Array]) -> CallSizes:
        scalars = tuple((position, np.asarray(inputs[position])[()]) for position in self._sizing)
        return CallSizes(tuple([array.shape for array in inputs]), scalars)

    def _decide(self, inputs: Sequence[Array]) -> Variant:
        def scalar(variable: Variable) -> np.ndarray | None:
            if variable.dtype.is_float:
                return None
            self._sizing = tuple(sorted({*self._sizing, self._positions[variable]}))
            return np.asarray(inputs[self._positions[variable]])

        decisions = self._sizer.decide([array.shape for array in inputs], scalar)
        if decisions is None:
            # The arguments do not fit. The graph as written raises the error, where a narrowed one might miss it.
            return self._plain
        sizes, plain = self._sizes(inputs), self._plain.prepared
        if decisions not in self._by_decisions:
            prepared = prepare(plain.graph, replace(plain.settings, sizes=sizes))
            self._by_decisions[decisions] = Variant(prepared, self._make_runner(prepared))
        # Deciding takes about a millisecond, so ragged batches share a decision within a factor of two. But a narrowed
        # graph relies on the shapes having been checked, and its calls are long in any case.
        memory, key = (self._by_signature, sizes) if decisions.narrowed else (self._by_magnitudes, _magnitudes(sizes))
        if len(memory) >= _REMEMBERED_SIGNATURES:
            memory.clear()
        memory[key] = variant = self._by_decisions[decisions]
        return variant


def _magnitudes(sizes: CallSizes) -> Hashable:
    lengths = [length.bit_length() for shape in sizes.shapes for length in shape]
    return (*lengths, *[(position, int(value).bit_length()) for position, value in sizes.scalars])
