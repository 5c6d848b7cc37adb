"""Merges nodes of a dependency graph, as long as it stays free of cycles."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Item = TypeVar("Item")

# Looking for a cycle gives up after this many edges, which keeps the whole pass linear.
_SEARCH_LIMIT = 1000
_PASSES = 4


@dataclass(eq=False)
class _Group(Generic[Item]):
    item: Item
    rank: int  # every edge leads to a higher rank
    before: set[_Group[Item]] = field(default_factory=set)
    after: set[_Group[Item]] = field(default_factory=set)
    merged_into: _Group[Item] | None = None

    def current(self) -> _Group[Item]:
        group = self
        while group.merged_into is not None:
            group = group.merged_into
        return group


def cluster(
    items: Sequence[Item],
    edges: Iterable[tuple[int, int]],
    candidates: Sequence[tuple[int, int]],
    can_merge: Callable[[Item, Item], bool],
    merge: Callable[[Item, Item], Item],
) -> list[Item]:
    """Try the candidate pairs in order. `items` come in an order that respects `edges`, and so does the result."""
    groups = [_Group(item, rank) for rank, item in enumerate(items)]
    for earlier, later in edges:
        groups[earlier].after.add(groups[later])
        groups[later].before.add(groups[earlier])
    # A pair that a third item keeps apart may merge once that item has joined one of them.
    for _ in range(_PASSES):
        blocked = []
        for pair in candidates:
            first, second = sorted((groups[k].current() for k in pair), key=lambda group: group.rank)
            if first is second or not can_merge(first.item, second.item):
                continue
            if _make_adjacent(first, second):
                first.item = merge(first.item, second.item)
                _absorb(first, second)
            else:
                blocked.append(pair)
        if len(blocked) == len(candidates):
            break
        candidates = blocked
    return [group.item for group in sorted(groups, key=lambda group: group.rank) if group.merged_into is None]


def _between(start: _Group[Item], end: _Group[Item]) -> list[_Group[Item]] | None:
    """What `start` leads to on the way towards `end`, by rank. None if a path through those reaches `end`."""
    low, high = sorted((start.rank, end.rank))
    found: set[_Group[Item]] = set()
    stack, edges = [start], 0
    while stack:
        group = stack.pop()
        neighbours = group.after if start.rank == low else group.before
        edges += len(neighbours)
        if edges > _SEARCH_LIMIT or (group is not start and end in neighbours):
            return None
        new = {other for other in neighbours if low < other.rank < high} - found
        found |= new
        stack += new
    return sorted(found, key=lambda group: group.rank)


def _make_adjacent(first: _Group[Item], second: _Group[Item]) -> bool:
    """Reorder so that `first` can take in `second` (Pearce and Kelly's dynamic topological sort)."""
    dependents = _between(first, second)
    prerequisites = None if dependents is None else _between(second, first)
    if dependents is None or prerequisites is None:
        return False
    moved = [*prerequisites, second, first, *dependents]
    for group, rank in zip(moved, sorted(group.rank for group in moved), strict=True):
        group.rank = rank
    return True


def _absorb(first: _Group[Item], second: _Group[Item]) -> None:
    for group in second.before:
        group.after.discard(second)
        group.after.add(first)
    for group in second.after:
        group.before.discard(second)
        group.before.add(first)
    # In place, since a group may have thousands of neighbours.
    for ours, theirs in ((first.before, second.before), (first.after, second.after)):
        ours |= theirs
        ours -= {first, second}
    second.merged_into = first
