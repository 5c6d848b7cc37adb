"""The largest magnitude that each guarded update gave to each shared variable, whichever function made it."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from symgraph.graph import SharedVariable, describe, stored_as
from symgraph.guard.naming import factor_text, listing, number

# Growth is called runaway only above this size, so that ordinary training never pays for the test.
RUNAWAY_SIZE = 1e6
_NOTABLE = 10.0


@stored_as("Reading")
class Reading(NamedTuple):
    """The largest absolute value that one call wrote to a variable. An indexed update counts only what it wrote."""

    function: str
    call: int
    magnitude: float


class Journal:
    """One function's recent calls, as (time, call number, each output's magnitude). A call costs one append."""

    def __init__(self, function: str, length: int) -> None:
        self.function = function
        self.entries: deque[tuple[int, int, Sequence[float]]] = deque(maxlen=length)


class Record:
    """The journals that hold one variable's updates, each with the position of the update among its outputs."""

    def __init__(self) -> None:
        self.sources: list[tuple[weakref.ref[Any], Journal, int]] = []
        self.has_warned = False

    def readings(self) -> list[Reading]:
        timed = [
            (time, Reading(journal.function, call, magnitudes[position]))
            for _, journal, position in self.sources
            for time, call, magnitudes in list(journal.entries)
        ]
        length = max((journal.entries.maxlen or 0 for _, journal, _ in self.sources), default=0)
        return [reading for _, reading in sorted(timed, key=lambda pair: pair[0])][-length:]

    def attach(self, guard: Any, journal: Journal, position: int) -> None:
        # A function that is gone still counts, but of many such functions only the latest do.
        gone = [source for source in self.sources if source[0]() is None][: -(journal.entries.maxlen or 1)]
        self.sources = [source for source in self.sources if source not in gone]
        self.sources.append((weakref.ref(guard), journal, position))


# By container, which clones of a variable share. The records go when the variables do.
_records: weakref.WeakKeyDictionary[Any, Record] = weakref.WeakKeyDictionary()


def record_of(variable: SharedVariable) -> Record:
    return _records.setdefault(variable.container, Record())


def history(variable: SharedVariable) -> list[Reading]:
    """What guarded functions have lately written to a shared variable, oldest first."""
    if not isinstance(variable, SharedVariable):
        shown = describe(variable) if hasattr(variable, "owner") else repr(variable)
        raise TypeError(f"Only shared variables have a history, and {shown} is not one.")
    return record_of(variable).readings()


def _climb(readings: Sequence[Reading]) -> Sequence[Reading]:
    """The latest stretch over which the magnitude rose, allowing it to dip for one update at a time."""
    sizes = [reading.magnitude for reading in readings]
    start = len(sizes) - 1
    if start < 0 or not 0 < sizes[-1] < math.inf:
        return []
    while True:
        back = next((n for n in (1, 2) if start >= n and 0 < sizes[start - n] < sizes[start]), None)
        if back is None:
            break
        start -= back
    # A slow drift before the real rise is no part of it.
    while len(sizes) - start > 3 and _pace(sizes[start : start + 2]) < 0.1 * _pace(sizes[start:]):
        start += 1
    return readings[start:]


def _pace(sizes: Sequence[float]) -> float:
    """The logarithm of the mean factor per update."""
    return (math.log(sizes[-1]) - math.log(sizes[0])) / (len(sizes) - 1) if sizes[0] > 0 and sizes[-1] > 0 else 0.0


def _halves(climb: Sequence[Reading]) -> tuple[float, float]:
    sizes = [reading.magnitude for reading in climb]
    return _pace(sizes[: len(sizes) // 2 + 1]), _pace(sizes[len(sizes) // 2 :])


def is_runaway(readings: Sequence[Reading]) -> bool:
    """Whether growth is sustained and geometric or worse. A counter or a running total slows down, so it is not."""
    climb = _climb(readings)
    if len(climb) < 4 or climb[-1].magnitude < RUNAWAY_SIZE:
        return False
    early, late = _halves(climb)
    return late >= 0.6 * early >= 0.01 * late and late * len(climb) / 2 >= math.log(3)


def growth(name: str, readings: Sequence[Reading], function: str) -> tuple[float, str] | None:
    """By what factor a variable has lately grown, and a sentence on it, if that is notable."""
    climb = _climb(readings)
    if len(climb) < 2 or (factor := climb[-1].magnitude / climb[0].magnitude) < _NOTABLE:
        return None
    first, last = climb[0], climb[-1]
    span = f"from {number(first.magnitude)} to {number(last.magnitude)}"
    since = _call(first, function)
    if len(climb) > 2:
        early, late = _halves(climb)
        if 0.5 * early <= late <= 2 * early:
            unit = "call" if len({reading.function for reading in climb}) == 1 else "update"
            rate = math.exp(_pace([reading.magnitude for reading in climb]))
            return (
                factor,
                f"'{name}' has grown about {factor_text(rate)} times per {unit} since {since}, {span}.",
            )
    return factor, f"'{name}' has grown {span} between {since} and {_call(last, function)}."


def _call(reading: Reading, function: str) -> str:
    return f"call {reading.call}" + ("" if reading.function == function else f" of {reading.function}")


def summarize(histories: Iterable[tuple[str, Sequence[Reading]]], function: str) -> tuple[list[str], bool]:
    """Sentences on the shared variables that a call reads, and whether any of them has run up to a large size."""
    histories = list(histories)
    grown = [
        (found, readings[-1].magnitude) for name, readings in histories if (found := growth(name, readings, function))
    ]
    if grown:
        grown.sort(key=lambda item: -item[1])
        others = [f"{len(grown) - 2} more grew over tenfold."] if len(grown) > 2 else []
        return [*(sentence for (_, sentence), _ in grown[:2]), *others], grown[0][1] > 100
    seen = [(name, readings) for name, readings in histories if len(readings) > 1]
    if not seen:
        return (["Too few guarded updates have been seen to show a trend."] if histories else []), False

    def rise(item: tuple[str, Sequence[Reading]]) -> float:
        sizes = [reading.magnitude for reading in item[1]]
        return sizes[-1] / next((size for size in sizes if size > 0), 1.0)

    name, readings = most = max(seen, key=rise)
    span = f"the last {min(len(readings) for _, readings in seen)} updates"
    if rise(most) <= 1:
        text = f"No float shared variable that this call reads has grown over {span}."
    else:
        sizes = f"{number(readings[-1].magnitude / rise(most))} to {number(readings[-1].magnitude)}"
        text = f"No runaway growth over {span}. The largest rise is in '{name}', from {sizes}."
    unseen = [f"'{name}'" for name, readings in histories if len(readings) < 2]
    return [text + (f" Not seen changing: {listing(unseen)}." if unseen else "")], False
