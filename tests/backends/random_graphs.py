"""Random graphs over every primitive, and a comparison of any back end with the NumPy interpreter."""

import contextlib
import math
from typing import NamedTuple

import numpy as np

from symgraph.backends import make_executable
from symgraph.backends.interface import Options
from symgraph.backends.reference import Interpreter
from symgraph.graph import Graph, TensorType, evaluate_graph, is_float
from symgraph.ops import views
from symgraph.ops.assembly import concatenate
from symgraph.ops.constants import constant, like
from symgraph.ops.gathering import Put, Take
from symgraph.ops.products import matmul, transposed
from symgraph.ops.reduction import ArgReduce, Cumulative, Recurrence, reduce
from symgraph.ops.scalar import arithmetic, logic, transcendental
from symgraph.ops.scalar.casts import cast
from symgraph.ops.scan import Scan
from symgraph.ops.slicing import set_slice, take_slice
from symgraph.ops.windows import OverlapAdd, Windows

SMALL = (1, 2, 3, 4, 5, 7, 12)
AROUND_VECTORS = (1, 3, 10, 16, 17, 33, 64, 130, 257)
SPECIAL_VALUES = (np.nan, np.inf, -np.inf, 0.0, -0.0)
MOST_ELEMENTS = 300_000

# Discontinuous functions see only exact operands, so that rounding cannot flip them.
EXACT_UNARY = (arithmetic.neg, arithmetic.abs_, logic.relu, arithmetic.floor, arithmetic.sgn)
SMOOTH_UNARY = (transcendental.tanh, transcendental.sigmoid, transcendental.softplus, transcendental.arctan)
BINARY = (arithmetic.add, arithmetic.sub, arithmetic.mul, logic.maximum, logic.minimum)


class Item(NamedTuple):
    variable: object
    value: np.ndarray
    is_exact: bool  # a small whole number, whatever the order of the arithmetic


class Case(NamedTuple):
    graph: Graph
    arguments: list
    updates: dict


class TooBig(Exception):
    pass


class Generator:
    """Grows a graph, and evaluates it as it goes in order to choose operands that fit."""

    def __init__(self, seed, lengths=SMALL, special=False):
        self.rng, self.special = np.random.default_rng(seed), special
        self.lengths = [int(length) for length in self.rng.choice(lengths, 3)]
        self.dtype = self.pick(["float32", "float64"])
        self.inputs, self.items = [], []

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def given(self, value):
        variable = TensorType(value.dtype, [False] * value.ndim)()
        self.inputs.append(Item(variable, value, True))
        return self.inputs[-1]

    def fresh(self, shape=None, dtype=None):
        if shape is None:
            shape = [self.pick(self.lengths) for _ in range(self.pick([0, 1, 2, 2, 2, 3]))]
            shape = shape if math.prod(shape) <= MOST_ELEMENTS else shape[:2]
        if math.prod(shape) > MOST_ELEMENTS:
            raise TooBig
        dtype = dtype or (self.dtype if self.chance(0.85) else self.pick(["int8", "int32", "int64", "uint8"]))
        value = np.array(self.rng.integers(0 if dtype == "uint8" else -3, 4, shape), dtype)
        if self.special and is_float(dtype) and value.size and self.chance(0.3):
            value.flat[self.rng.integers(value.size)] = self.pick(SPECIAL_VALUES)
        return self.given(value)

    def matching(self, shape, dtype=None):
        found = [i for i in self.items if i.value.shape == tuple(shape) and dtype in (None, i.variable.dtype)]
        return self.pick(found) if found and self.chance(0.75) else self.fresh(shape, dtype)

    def made(self, variable, *operands, exact=True):
        known = {item.variable: item.value for item in (*self.inputs, *self.items, *operands)}
        (value,) = evaluate_graph(Graph(known, [variable]), list(known.values()))
        if value.size > MOST_ELEMENTS:
            return None
        largest = np.abs(value[np.isfinite(value)].astype("float64")).max(initial=0)
        if largest > 1000:
            return None
        return Item(variable, value, exact and all(operand.is_exact for operand in operands))

    def unary(self, x):
        if x.is_exact and self.chance(0.5):
            return self.made(self.pick(EXACT_UNARY)(x.variable), x)
        return self.made(self.pick(SMOOTH_UNARY)(cast(x.variable, self.dtype)), x, exact=False)

    def binary(self, x):
        kept = [axis for axis in range(x.value.ndim) if self.chance(0.8)]
        y = self.matching([x.value.shape[axis] for axis in kept])
        order = [kept.index(axis) if axis in kept else "x" for axis in range(x.value.ndim)]
        a, b = x.variable, views.dimshuffle(y.variable, order)
        if x.is_exact and y.is_exact and self.chance(0.3):
            return self.made(self.pick([logic.switch(a > b, a, 2), a // 2 + b % 3, a / 4 - b]), x, y, exact=False)
        return self.made(self.pick(BINARY)(a, b), x, y)

    def reduction(self, x):
        axes = [axis for axis in range(x.value.ndim) if self.chance(0.5)]
        kind = self.pick(["sum", "sum", "max", "min"] if x.value.size else ["sum", "prod"])
        reduced = reduce(kind, x.variable, axes, keepdims=self.chance(0.5))
        if reduced.ndim == x.value.ndim and self.chance(0.7):
            reduced = x.variable - reduced
        return self.made(reduced, x)

    def along_axis(self, x):
        if not x.value.ndim or not x.value.size:
            return None
        axis = int(self.rng.integers(x.value.ndim))
        if x.is_exact and self.chance(0.4):
            return self.made(ArgReduce(self.pick(["max", "min"]), axis)(x.variable), x)
        if is_float(x.variable.dtype) and self.chance(0.3):
            return self.made(Recurrence(axis)(transcendental.tanh(x.variable) / 2, x.variable), x, exact=False)
        return self.made(Cumulative("sum", axis)(x.variable), x)

    def view(self, x):
        lengths = views.lengths_of(x.variable)
        if self.chance(0.4):
            return self.made(views.dimshuffle(x.variable, self.rng.permutation(x.value.ndim).tolist()), x)
        if self.chance(0.3):
            return self.made(views.alloc(x.variable, [self.pick(self.lengths), *lengths]), x)
        options = [[-1], lengths[::-1], [lengths[0], -1] if lengths else [1, 1], [*lengths[:-2], -1]]
        return self.made(views.reshape(x.variable, self.pick(options)), x) if x.value.size else None

    def key(self, shape):
        key = []
        for length in shape:
            if length and self.chance(0.2):
                index = int(self.rng.integers(-length, length))
                key.append(self.given(np.array(index)).variable if self.chance(0.5) else index)
            else:
                key.append(
                    self.pick([np.s_[:], np.s_[:], np.s_[1:], np.s_[:-1], np.s_[::-1], np.s_[::2], np.s_[-2::-3]])
                )
        return key

    def indices(self, shape):
        count = self.pick(self.lengths)
        axes = shape[: self.pick([1, 1, 2])]
        indices = [self.given(self.rng.integers(-length, length, count).astype("int32")).variable for length in axes]
        if count <= shape[0] and self.chance(0.3):
            indices[0] = views.iota(views.length_of(indices[-1], 0))
        return indices

    def region(self, x):
        """A part of x, and a function that writes to that part."""
        mode = self.pick(["set", "inc"])
        if x.value.ndim and x.value.size and self.chance(0.4):
            indices = self.indices(x.value.shape)
            return Take()(x.variable, *indices), lambda value: Put(mode)(x.variable, value, *indices)
        key = self.key(x.value.shape)
        return take_slice(x.variable, key), lambda value: set_slice(x.variable, key, value, mode)

    def read(self, x):
        return self.made(self.region(x)[0], x)

    def write(self, x):
        part, put = self.region(x)
        selected = self.made(part, x)
        if selected is None:
            return None
        y = self.matching(selected.value.shape if self.chance(0.8) else (), x.variable.dtype)
        return self.made(put(y.variable if self.chance(0.7) else part + y.variable), x, y)

    def join(self, x):
        if not x.value.ndim:
            return self.made(views.ShapeOf()(self.fresh().variable))
        y = self.matching(x.value.shape)
        return self.made(concatenate([x.variable, y.variable], int(self.rng.integers(x.value.ndim))), x, y)

    def product(self, x):
        if x.value.ndim < 2:
            return None
        columns, flipped = self.pick(self.lengths), self.chance(0.4)
        batch = x.value.shape[:-2] if self.chance(0.5) else ()
        y = self.matching([*batch, *((columns, x.value.shape[-1]) if flipped else (x.value.shape[-1], columns))])
        return self.made(matmul(x.variable, transposed(y.variable) if flipped else y.variable), x, y)

    def windows(self, x):
        rank = min(x.value.ndim, self.pick([1, 2]))
        if not rank:
            return None
        strides, dilations = (tuple(self.pick([1, 1, 2]) for _ in range(rank)) for _ in range(2))
        cells = Windows(strides, dilations)(
            x.variable, *(constant(self.pick([1, 2, 3]), dtype="int64") for _ in strides)
        )
        if self.chance(0.5):
            cells = OverlapAdd(strides, dilations)(cells, *views.lengths_of(x.variable)[-rank:])
        return self.made(cells, x)

    def loop(self, x):
        if not x.value.ndim or not is_float(x.variable.dtype):
            return None
        shape, dtype = x.value.shape[1:], x.variable.dtype
        starts = [self.matching(shape, dtype), self.matching(shape, dtype)]
        weights = self.matching(shape[-1:] * 2, dtype)
        row, first, second = (TensorType(dtype, [False] * len(shape))() for _ in range(3))
        fixed = weights.variable.type()
        mixed = matmul(first, transposed(fixed)) if len(shape) >= 2 else first - reduce("sum", first)
        scale = like(1 / (8 * math.prod(shape[-1:]) + 8), row)
        new = views.with_pattern(transcendental.tanh(row + mixed * scale + second / 4), first.broadcastable)
        other = self.pick([first, second, set_slice(second, [slice(1)] * len(shape), reduce("sum", new) * scale**2)])
        op = Scan(Graph([row, first, second, fixed], [new, other, new - first]), 1, 2, reverse=self.chance(0.5))
        plain = [views.with_pattern(item.variable, [False] * item.value.ndim) for item in (x, *starts)]
        outputs = op(views.length_of(x.variable, 0), *plain, weights.variable)
        return self.made(self.pick(outputs), x, *starts, weights, exact=False)

    def case(self, size):
        moves = [self.unary, self.binary, self.reduction] * 3 + [self.view, self.read, self.write, self.product] * 2
        moves += [self.along_axis, self.join, self.windows, self.loop]
        self.items = [self.fresh()]
        for _ in range(size):
            x = self.pick(self.items[-2:] if self.chance(0.7) else [*self.items, self.fresh()])
            with contextlib.suppress(TooBig):
                item = self.pick(moves)(x)
                self.items += [] if item is None else [item]
        outputs = [item for item in self.items[:-1] if self.chance(0.25)] + self.items[-1:]
        updates = {}
        for position, given in enumerate(list(self.inputs)):
            if is_float(given.variable.dtype) and self.chance(0.3):
                may_patch = given.value.size * max(self.lengths) <= MOST_ELEMENTS and self.chance(0.4)
                new = self.write(given) if may_patch else self.matching(given.value.shape, given.variable.dtype)
                if new is not None:
                    updates[len(outputs)] = position
                    outputs.append(new)
        graph = Graph([item.variable for item in self.inputs], [item.variable for item in outputs])
        return Case(graph, [item.value for item in self.inputs], updates)


def random_case(seed, size=12, lengths=SMALL, special=False):
    with np.errstate(all="ignore"):
        return Generator(seed, lengths, special).case(size)


def joined(cases):
    """One case that computes several, since starting a compiler costs more than compiling."""
    inputs, outputs, arguments, updates = [], [], [], {}
    for case in cases:
        updates |= {len(outputs) + output: len(inputs) + given for output, given in case.updates.items()}
        inputs += case.graph.inputs
        outputs += case.graph.outputs
        arguments += case.arguments
    return Case(Graph(inputs, outputs), arguments, updates)


def assert_agree(found, expected):
    for position, (ours, truth) in enumerate(zip(found, expected, strict=True)):
        ours = np.asarray(ours)
        assert (ours.dtype, ours.shape) == (truth.dtype, truth.shape), f"output {position}"
        # Rounding in a sum is relative to its terms. A float64 result may come from float32 operands.
        scale = np.abs(truth[np.isfinite(truth)]).max(initial=1) if is_float(truth.dtype.name) else 0
        np.testing.assert_allclose(ours, truth, rtol=0, atol=3e-4 * scale, err_msg=f"output {position}")


def check(case, target, executable=None, **options):
    """Run the case on `target` and on the interpreter. Returns what the target watched, and what it should have."""
    options = Options(updates=case.updates, poison=True, **options)
    executable = executable or make_executable(case.graph, options, target)
    expected, should_see = Interpreter(case.graph, options).run(case.arguments)
    arguments = [argument.copy() for argument in case.arguments]
    found, seen = executable.run(arguments)
    assert_agree(found, expected)
    if seen is not None and seen.undo is not None:
        seen.undo()
    for position, (after, before) in enumerate(zip(arguments, case.arguments, strict=True)):
        if seen is not None or position not in case.updates.values():
            np.testing.assert_array_equal(after, before, err_msg=f"input {position} was written")
    return seen, should_see
