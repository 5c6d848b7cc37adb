"""The fallback remedy: the fewest lines of the program that have to be computed in a wider dtype."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from symgraph.analysis.arithmetics import Arithmetic
from symgraph.graph import Apply, Constant, Variable, all_nodes
from symgraph.graph.dtypes import FLOAT32, FLOAT64, DType
from symgraph.guard.naming import (
    assigned_name,
    is_in_library,
    listing,
    name_at_use,
    shorten,
    source_of,
    written_operands,
)
from symgraph.guard.remedies.edits import Edit
from symgraph.guard.remedies.program import Program
from symgraph.guard.replay.arithmetic import InFloat32, Wide
from symgraph.guard.replay.half import is_written_cast
from symgraph.guard.vocabulary import Vocabulary, filled
from symgraph.ops.products import MatMul
from symgraph.ops.scalar.casts import CAST_OPS
from symgraph.ops.scan import Scan

Line = tuple[str, int]

_MOST_LINES = 6
_MOST_RUNS = 24


def line_of(node: Apply) -> Line | None:
    location = node.origin.location
    return None if location is None else (location.filename, location.lineno)


class PartlyWide(Wide):
    """`dtype` on some lines, with their gradients, and for what they hand to one another. The rest rounds as it did."""

    def __init__(self, lines: Collection[Line], dtype: DType) -> None:
        self._lines, self.dtype = lines, dtype

    def load(self, array: np.ndarray) -> np.ndarray:
        return Arithmetic.load(self, array)

    def constant(self, constant: Constant) -> np.ndarray:
        return self.load(constant.data) if constant.written is None else super().constant(constant)

    def evaluate(self, node: Apply, values: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        only_widens = node.op in CAST_OPS and node.inputs[0].dtype.is_half and node.out.dtype == self.dtype
        if line_of(node) in self._lines or node.primitive.moves_data or only_widens:
            results = super().evaluate(node, [Wide.load(self, value) for value in values])
            pairs = zip(results, node.outputs, strict=True)
            return [x.astype(self.dtype, copy=False) if _is_narrower(v, self.dtype) else x for x, v in pairs]
        narrow = [x.astype(v.dtype, copy=False) for x, v in zip(values, node.inputs, strict=True)]
        return Arithmetic.evaluate(self, node, [self.load(x) for x in narrow])


def _is_narrower(variable: Variable, dtype: DType) -> bool:
    return variable.dtype.is_float and variable.dtype.itemsize < dtype.itemsize


def stored(edit: Edit, outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The outputs in their own dtypes, but for those in half precision that the edit has to keep wide."""
    kept, pairs = _too_wide(edit.program, outputs), enumerate(zip(outputs, edit.program.graph.outputs, strict=True))
    with np.errstate(all="ignore"):
        return [x if k in kept else Arithmetic().load(x.astype(v.dtype)) for k, (x, v) in pairs]


def _too_wide(program: Program, outputs: Sequence[np.ndarray]) -> list[int]:
    """The positions of the half-precision outputs whose large elements overflow their dtype, or underflow it."""
    sizes = [np.abs(x[np.isfinite(x)]).max(initial=0) for x in outputs]
    dtypes = enumerate(variable.dtype for variable in program.graph.outputs)
    return [k for k, d in dtypes if d.is_half and sizes[k] and not 16 * d.smallest <= sizes[k] <= d.max]


def run_in(dtype: DType, vocabulary: Vocabulary) -> str:
    """The instruction to widen the whole function."""
    own = "Run the whole function in {dtype}, with floatX={dtype} and inputs of that dtype"
    return filled(vocabulary.run_in_dtype if vocabulary.framework else own, dtype=dtype)


def widenings(
    program: Program, suspects: Sequence[Apply], is_right: Callable[[Edit], bool], names: Sequence[str]
) -> Iterator[Edit]:
    """Narrowest first: some lines, then the whole function. `names` are those of the inputs."""
    for dtype in (FLOAT32, FLOAT64) if program.noise else (FLOAT64,):
        edit = _fewest_lines(program, suspects, is_right, dtype)
        if edit is not None:
            wide = _too_wide(program, program.run(edit.arithmetic) or []) if program.noise else []
            kept = [f"'{names[program.updates[k]]}'" if k in program.updates else program.labels[k] for k in wide]
            yield replace(edit, action=edit.action + f". Keep {listing(kept)} in {dtype}" * bool(kept))
        elif program.is_whole and any(_is_narrower(v, dtype) for n in all_nodes(program.expanded) for v in n.outputs):
            arithmetic = Wide() if dtype == FLOAT64 else InFloat32()
            yield Edit(run_in(dtype, program.vocabulary), dtype, program, arithmetic=arithmetic, is_speculative=True)


def _fewest_lines(
    program: Program, suspects: Sequence[Apply], is_right: Callable[[Edit], bool], dtype: DType
) -> Edit | None:
    """Starts from the lines of the `suspects`, or failing that from all, and leaves out whichever it can."""
    nodes = [
        node
        for node in all_nodes(program.expanded)
        if any(_is_narrower(v, dtype) for v in (*node.inputs, *node.outputs))
    ]
    everything = list(dict.fromkeys(filter(None, map(line_of, nodes))))
    near = {line_of(node) for node in suspects}
    starts = [[line for line in everything if line in near], everything]
    lines = next((lines for lines in starts if lines and is_right(_edit(program, lines, dtype))), None)
    if lines is None:
        return None
    # Runs of lines are dropped together first, and then shorter ones.
    runs, length = 0, max(len(lines) // 2, 1)
    while length and runs < _MOST_RUNS:
        for part in [lines[start : start + length] for start in range(0, len(lines), length)]:
            rest = [line for line in lines if line not in part]
            if rest and (runs := runs + 1) <= _MOST_RUNS and is_right(_edit(program, rest, dtype)):
                lines = rest
        length //= 2
    return _edit(program, lines, dtype) if len(lines) <= _MOST_LINES else None


def _edit(program: Program, lines: Sequence[Line], dtype: DType) -> Edit:
    files = dict.fromkeys(filename for filename, _ in lines)
    numbers = {filename: [str(n) for other, n in sorted(lines) if other == filename] for filename in files}
    places = [f"line{'s' * (len(ns) > 1)} {listing(ns, 6)} of {os.path.basename(f)}" for f, ns in numbers.items()]
    action = f"Compute {listing(places)} in {dtype}{_how(program, lines, dtype)}"
    return Edit(action, dtype, program, arithmetic=PartlyWide(lines, dtype), is_speculative=True)


def _how(program: Program, lines: Sequence[Line], dtype: DType) -> str:
    """What to change: one operand of each op that gets no `dtype` from another, and the first states of loops."""
    nodes = [node for node in all_nodes(program.graph) if line_of(node) in lines and not node.origin.gradient]
    literals = {n.out: n.inputs[0] for n in nodes if n.op in CAST_OPS and isinstance(n.inputs[0], Constant)}
    nodes = [node for node in nodes if node.out not in literals]
    made = {output for node in nodes for output in node.outputs}
    steps, wide = [], set(made)
    for loop in (node.op for node in all_nodes(program.graph) if isinstance(node.op, Scan)):
        states = zip(loop.split_inputs(loop.body.inputs)[1], loop.body.outputs, strict=False)
        if carried := [state for state, new in states if new in made]:
            wide.update(carried)
            names = listing([f"`{name}`" for state in carried if (name := name_at_use(loop.body, state))])
            steps.append(f"give the scan {dtype} initial values{f' for {names}' if names else ''}")
    casts: dict[str, None] = {}
    held: dict[str, None] = {}
    products = {node.origin.serial for node in nodes if isinstance(node.op, MatMul)}
    for node in nodes:
        texts = dict(zip(node.inputs, written_operands(node), strict=False))
        narrow = [x for x in node.inputs if _is_narrower(x, dtype) and x not in wide and x not in literals]
        for x in narrow:
            if isinstance(x, Constant) and x.written is not None and 0 < abs(x.data.item() - x.written) < 1:
                if (
                    float(x.data.item()).is_integer() and not program.vocabulary.framework
                ):  # an epsilon that has rounded away
                    casts[f"`np.{dtype}({x.written if x.dtype.is_half else texts.get(x, x.written)})`"] = None
        is_cast = is_written_cast(node) and _is_narrower(node.out, dtype)
        if (_is_narrower(node.out, dtype) or node.op in CAST_OPS) and wide.isdisjoint(node.inputs):
            given = [x for x in narrow if not isinstance(x, Constant) or x.ndim]
            if is_in_library(node):  # its operands are out of the user's reach
                held.update({f"'{x.name}'": None for x in given if x.owner is None and x.name})
                given = [x for x in given if x.owner and not x.owner.origin.gradient and not is_in_library(x.owner)]
            words = (texts.get(x) or _name(x) for x in given)
            if program.vocabulary.framework:  # whose expressions may give tuples
                words = (text for x, text in zip(given, list(words), strict=True) if x in texts or text.isidentifier())
            if program.vocabulary.framework and node.origin.serial in products and not is_cast:
                # Other frameworks refuse a product of two dtypes.
                written = shorten(source_of(node.origin.location))
                steps += [f"convert both sides of the product in `{written}`"] * (
                    bool(given) and not is_in_library(node)
                )
            elif name := next(filter(None, words), ""):
                casts[f"`{name if name.isidentifier() else f'({name})'}.astype('{dtype}')`"] = None
        is_implicit = node.op in CAST_OPS and node.out.dtype.is_half and not is_cast and wide.isdisjoint(node.inputs)
        if is_implicit and node.origin.serial in products and node.inputs[0].dtype.is_float:
            own, theirs = "put the product in a name_scope that mixed_precision is told to exclude", program.vocabulary
            steps.append(filled(theirs.keep_product_wide, dtype=dtype) if theirs.framework else own)
        elif node.out.dtype.is_half and "dtype=" in (written := source_of(node.origin.location)) and node.origin.call:
            steps.append(f"give `{shorten(written)}` the dtype {dtype}")
        elif is_cast:
            is_float = node.inputs[0].dtype.is_float
            steps.append(
                f"drop the cast to {node.out.dtype}" if is_float else f"cast to {dtype} in place of {node.out.dtype}"
            )
    steps += [f"convert {listing(list(held), 2)} to {dtype}"] * bool(held)
    steps += [f"write {listing(list(casts), 4)}"] * bool(casts)
    return f": {listing(list(dict.fromkeys(steps)))}" if steps else ""


def _name(variable: Variable) -> str:
    if variable.owner is not None and variable.owner.primitive.graphs:
        return ""  # a loop's result is as wide as its states
    origin = variable.origin if variable.owner is None else variable.owner.origin
    return assigned_name(origin) or variable.name or (source_of(origin.location) if variable.owner else "")
