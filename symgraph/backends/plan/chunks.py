"""Runs a scan that has `until` and stacks its outputs, whose length is known only afterwards.

Its limit on the steps may be far more than memory could hold. So it runs as a compiled loop for a chunk of steps at a
time, and each chunk is twice as long as the one before.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from symgraph.backends.interface import Array
from symgraph.graph import Graph, TensorType
from symgraph.ops.constants import like
from symgraph.ops.scalar.arithmetic import add
from symgraph.ops.scalar.logic import neq
from symgraph.ops.scan import Scan

_FIRST_CHUNK_BYTES = 1 << 16  # of states, which are a guess at the size of a row
_LONGEST_FIRST_CHUNK = 64


def chunk_graph(op: Scan) -> Graph:
    """The loop with two more states: how many steps it has taken, and whether it has ended.

    Compiled, its stacks have a row for each step that it might have taken.
    """
    sequences, states, invariants = op.split_inputs(op.body.inputs)
    (new_states, rows), ends = op.split_outputs(op.body.outputs), op.body.outputs[-1]
    count, has_ended = TensorType("int64", ())(), TensorType("bool", ())()
    body = Graph(
        [*sequences, *states, count, has_ended, *invariants],
        [*new_states, add(count, like(1, count)), neq(ends, like(0, ends)), *rows, ends],
    )
    inputs = [count.type(), *(TensorType(row.dtype, (False, *row.broadcastable))() for row in sequences)]
    inputs += [variable.type() for variable in body.inputs[op.n_sequences :]]
    return Graph(inputs, replace(op, body=body, n_states=op.n_states + 2).make_node(*inputs).outputs)


def run_in_chunks(op: Scan, values: Sequence[Array], run: Callable[[list[Array]], Sequence[Array]]) -> list[Array]:
    """`run` evaluates the `chunk_graph`. There is at least one step."""
    sequences, states, invariants = op.split_inputs(values[1:])
    length = min(_LONGEST_FIRST_CHUNK, 1 + _FIRST_CHUNK_BYTES // (1 + sum(state.nbytes for state in states)))
    start, steps, has_ended, chunks = 0, int(values[0]), False, []
    while start < steps and not has_ended:
        length = min(length, steps - start)
        rows = [sequence[start : start + length] for sequence in sequences]
        results = run([np.array(length, "int64"), *rows, *states, np.array(0, "int64"), np.array(False), *invariants])
        states, (count, has_ended, *stacks) = results[: op.n_states], results[op.n_states :]
        chunks.append([stack[: int(count)] for stack in stacks])
        start, length = start + length, 2 * length
    return [*states, *(np.concatenate(parts) for parts in zip(*chunks, strict=True))]
