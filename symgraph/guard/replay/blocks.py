"""Large arrays, a block at a time: a replay must not need much more memory than the fused step did."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from symgraph.graph import Apply
from symgraph.graph.evaluation import NodeEvaluator, evaluate_past_failure
from symgraph.graph.reads import Access, Index, Key, stretched
from symgraph.ops.reduction import Reduce

Value = Any  # a NumPy array or a LazyArray

LARGE = 1 << 22  # elements
_BLOCK = 1 << 18
_MOST_NODES = 24
_MOST_LARGE_OPERANDS = 2


class LazyArray:
    """A large elementwise result that is computed where it is indexed, as a fused kernel would compute it."""

    def __init__(self, node: Apply, operands: Sequence[Value], shape: Index, evaluate: NodeEvaluator) -> None:
        self.node, self.operands, self.shape, self.evaluate = node, operands, shape, evaluate
        self.ndim, self.size = len(shape), math.prod(shape)
        earlier = [part for operand in operands if isinstance(operand, LazyArray) for part in (*operand.chain, operand)]
        self.chain: list[LazyArray] = list(dict.fromkeys(earlier))
        self.dtype = self[(0,) * self.ndim].dtype

    def __getitem__(self, key: Key) -> np.ndarray:
        spans = [slice(entry, entry + 1) if isinstance(entry, int) else entry for entry in key]
        done: dict[LazyArray, np.ndarray] = {}
        for part in (*self.chain, self):
            operands = [done[x] if isinstance(x, LazyArray) else x[stretched(spans, x.shape)] for x in part.operands]
            typed = [np.asarray(operand) for operand in operands]
            with np.errstate(all="ignore"):
                (done[part],) = part.evaluate(part.node, typed)
        return done[self][tuple(0 if isinstance(entry, int) else slice(None) for entry in key)]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        result = np.empty(self.shape, self.dtype)
        for key in block_keys(self.shape):
            result[key] = self[key]
        return result


def buffers(value: Value) -> dict[int, np.ndarray]:
    """By identity, the arrays whose memory a value keeps alive."""
    if not isinstance(value, LazyArray):
        owner = value.base if isinstance(value.base, np.ndarray) else value
        return {id(owner): owner}
    held = [x for part in (*value.chain, value) for x in part.operands if not isinstance(x, LazyArray)]
    return {key: buffer for operand in held for key, buffer in buffers(operand).items()}


def whole(shape: Index) -> Key:
    return (slice(None),) * len(shape)


def block_keys(shape: Index, region: Key | None = None) -> Iterator[tuple[slice, ...]]:
    """Slices that cover a region in C order, in pieces of bounded size."""
    entries = whole(shape) if region is None else region
    spans = [range(e, e + 1) if isinstance(e, int) else range(n)[e] for e, n in zip(entries, shape, strict=True)]
    pending = [spans]
    while pending:
        spans = pending.pop()
        if math.prod(map(len, spans)) <= _BLOCK:
            yield tuple(slice(span.start, span.stop) for span in spans)
            continue
        axis = next(axis for axis, span in enumerate(spans) if len(span) > 1)
        middle = len(spans[axis]) // 2
        pending += [[*spans[:axis], half, *spans[axis + 1 :]] for half in (spans[axis][middle:], spans[axis][:middle])]


def blocks(value: Value, region: Key | None = None) -> Iterator[tuple[tuple[slice, ...], np.ndarray]]:
    for key in block_keys(value.shape, region):
        block = np.asarray(value[key])
        if block.size:
            yield key, block


def index_in(key: Sequence[slice], block: np.ndarray, flat: Any) -> Index:
    return tuple(int(span.start + i) for span, i in zip(key, np.unravel_index(flat, block.shape), strict=True))


def find(value: Value, test: Callable[[np.ndarray], Any], region: Key | None = None) -> Index | None:
    """The index of the first element that passes."""
    for key, block in blocks(value, region):
        found = np.asarray(test(block))
        if found.any():
            return index_in(key, block, found.argmax())
    return None


def count(value: Value, test: Callable[[np.ndarray], Any], region: Key | None = None) -> int:
    return sum(int(np.count_nonzero(test(block))) for _, block in blocks(value, region))


def best(value: Value, score: Callable[[np.ndarray], Any], region: Key | None = None) -> Index | None:
    """The index of the element that scores highest. NaN never does."""
    top, place = -math.inf, None
    for key, block in blocks(value, region):
        scores = np.nan_to_num(score(block.astype("float64")), nan=-math.inf, posinf=math.inf, neginf=-math.inf)
        if place is None or scores.max() > top:
            top, place = scores.max(), index_in(key, block, np.argmax(scores))
    return place


def evaluate_frugally(
    node: Apply,
    values: Sequence[Value],
    evaluate: NodeEvaluator,
    held: Callable[[Value], dict[int, np.ndarray]] = buffers,
) -> Sequence[Value]:
    """Evaluate a node, leaving a large elementwise result unstored and reducing such a result block by block.

    `held` gives the memory that is alive only for the sake of a value. A result that would hold much of it is stored.
    """
    op = node.primitive
    if op.scalar is not None:
        may_be_large = math.prod(value.size for value in values) >= LARGE
        if may_be_large and math.prod(shape := np.broadcast_shapes(*(value.shape for value in values))) >= LARGE:
            # Operands that are stretched are stored, so that all in a chain have one shape.
            operands = [value if value.shape == shape else np.asarray(value) for value in values]
            result = LazyArray(node, operands, shape, evaluate)
            large = sum(array.size >= LARGE for array in held(result).values())
            return [result if len(result.chain) < _MOST_NODES and large <= _MOST_LARGE_OPERANDS else np.asarray(result)]
    elif values and isinstance(values[0], LazyArray):
        if op.reads_only_shape:
            return evaluate(node, [np.broadcast_to(0, values[0].shape)])
        if isinstance(op, Reduce):
            return [_reduce_blocks(op, values[0])]
    if len(values) == len(node.outputs) == 1 and values[0].size >= LARGE and _works_on_rows(node):
        return [_evaluate_by_rows(node, values[0], evaluate)]
    return evaluate_past_failure(node, [np.asarray(value) for value in values], evaluate)[0]


def _works_on_rows(node: Apply) -> bool:
    """Whether the node normalises lanes, as a softmax does, and so makes several temporaries of its input's size."""
    (read,) = node.reads
    return read.access is Access.LANE and bool(read.across) and read.parallel().get(0) == 0


def _evaluate_by_rows(node: Apply, value: Value, evaluate: NodeEvaluator) -> np.ndarray:
    step, rest = max(_BLOCK * value.shape[0] // value.size, 1), whole(value.shape)[1:]
    result = None
    for start in range(0, value.shape[0], step):
        rows = slice(start, start + step)
        (part,) = evaluate(node, [np.asarray(value[rows, *rest])])
        result = np.empty((value.shape[0], *part.shape[1:]), part.dtype) if result is None else result
        result[rows] = part
    return np.asarray(result)


def _reduce_blocks(op: Reduce, value: LazyArray) -> np.ndarray:
    combine = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}[op.kind]
    is_float = value.dtype.kind == "f"
    accumulator = value.dtype if op.kind in ("max", "min") else np.dtype("float64" if is_float else "int64")
    total = np.empty(op.kept(value.shape), accumulator)
    for key, block in blocks(value):
        part, place = combine.reduce(block, op.axes, accumulator), (*op.kept(key), ...)
        is_first = all(key[axis].start == 0 for axis in op.axes)
        total[place] = part if is_first else combine(total[place], part)
    return total.astype(value.dtype) if is_float else total
