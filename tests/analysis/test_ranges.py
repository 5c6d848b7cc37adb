"""Range analysis must hold every value that a run computes, and be tight enough to be of use."""

import itertools
import math

import numpy as np
import pytest

import symgraph
import symgraph.ops.scalar.stable  # noqa: F401  (more of the table)
import symgraph.tensor as T
from symgraph.analysis.ranges import Interval, Numbers, Ranges
from symgraph.graph import Graph, evaluate_graph
from symgraph.ops.elemwise import SCALARS, Elemwise
from symgraph.ops.normalizers import log_softmax, softmax

ENDS = [0, 1e-45, 1e-38, 1e-20, 1e-8, 0.3, 0.5, 1, 1.5, 2, 3, 17, 88, 104, 750, 1e10, 1e20, 3e38]
ENDS = sorted({*ENDS, *(-end for end in ENDS)})


def random_bounds(rng, dtype):
    if dtype == "bool":
        return 0, 1
    if dtype.startswith("float"):
        ends = ENDS + [-1e308, -1e-320, 1e-320, 1e308] * (dtype == "float64")
        return tuple(sorted(float(np.array(end, dtype)) for end in rng.choice(ends, 2)))
    info = np.iinfo(dtype)
    ends = [
        end for end in (-(2**40), -128, -5, -1, 0, 1, 2, 7, 127, 255, 2**31 - 1, 2**52) if info.min <= end <= info.max
    ]
    return tuple(sorted(int(end) for end in rng.choice(ends, 2)))


def sample(rng, bounds, dtype, shape):
    """Values within the bounds, most of them at the ends and at the points where functions turn."""
    lo, hi = bounds
    pool = [lo, hi, lo, hi, *(end for end in [*ENDS, -0.0] if lo <= end <= hi)]
    pool += [lo * share + hi * (1 - share) for share in rng.random(6)]
    return np.clip(rng.choice(pool, shape), lo, hi).astype(dtype)


def assert_holds(interval, values, context):
    outside = [value for value in np.unique(values).tolist() if not interval.holds(value)]
    assert not outside, f"{interval} misses {outside[:3]} of {context}"


# The others raise errors for most arguments.
TOTAL = [
    name for name, scalar in SCALARS.items() if (scalar.code or "quantile" not in name) and name != "no_derivative"
]


@pytest.mark.parametrize("name", sorted(TOTAL))
def test_each_scalar_function_stays_in_its_range(name):
    rng, op, checked = np.random.default_rng(0), Elemwise(SCALARS[name]), 0
    for dtype in ["float32", "float64"] * 14 + ["int8", "uint8", "int32", "int64", "bool"] * 3:
        inputs = [T.vector(dtype=dtype) for _ in range(op.scalar.arity)]
        bounds = [random_bounds(rng, dtype) for _ in inputs]
        try:
            result = op(*inputs)
            (values,) = evaluate_graph(Graph(inputs, [result]), [sample(rng, each, dtype, 200) for each in bounds])
        except (TypeError, ZeroDivisionError):
            continue
        assert_holds(Ranges(dict(zip(inputs, bounds, strict=True))).of(result), values, (dtype, bounds))
        checked += 1
    assert checked > 8


STEPS = [
    *(getattr(T, name) for name in "exp log sqrt tanh sqr abs_ neg inv log1p arccos floor sin sgn".split()),
    T.nnet.sigmoid,
    T.nnet.softplus,
    softmax,
    log_softmax,
    lambda a: 1 - a,
    lambda a: a**3,
    lambda a: a**-0.5,
    lambda a: a.T,
    lambda a: a[::-1],
    lambda a: a.astype("int8").astype(a.dtype),
    lambda a: T.cumsum(a, 1),
    lambda a: T.cumprod(a, 0),
    lambda a: a - a.max(1, keepdims=True),
    lambda a: T.exp(a - a.max(1, keepdims=True)).sum(1) + T.zeros_like(a),
    lambda a: a / a.sum(1, keepdims=True),
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a / b,
    lambda a, b: -0.1 * a * b * a / b,
    lambda a, b: a * abs(b) / a,
    lambda a, b: T.dot(a[0], a[0]) * T.ones_like(b),
    lambda a, b: a**b,
    lambda a, b: T.maximum(a, b),
    lambda a, b: T.dot(a, b),
    lambda a, b: T.switch(a > b, a, b / a),
    lambda a, b: T.switch(a <= 0, b, T.log(a)),
    lambda a, b: T.switch(T.eq(a, 0) | (abs(b) < 0.5), 1, 1 / a + 1 / b),
    lambda a, b: T.switch(T.isnan(a) | T.isinf(a), b, a),
    lambda a, b: T.switch((a[:, 0] > 0)[:, None], T.sqrt(a[:, 0])[:, None], b),
    lambda a, b: T.switch((a[0] > 0)[:, None], T.sqrt(a[0])[None, :], b),
    lambda a, b: a.sum(0) + b,
    lambda a, b: a.mean(1, keepdims=True) * b,
    lambda a, b: a.prod(1) - b,
    lambda a, b: T.logsumexp(a, 1) * b,
    lambda a, b: T.inc_subtensor(a[[0, 0, 1]], b),
    lambda a, b: T.inc_subtensor(a[1:], b[:2]),
    lambda a, b: T.concatenate([a[:1], b[1:]]),
    lambda a, b: a.argmax(1).astype(b.dtype) * b,
]


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_stay_in_their_ranges(seed):
    rng = np.random.default_rng(seed)
    for dtype in ["float32", "float64"] * 6:
        inputs = [T.matrix(dtype=dtype) for _ in range(3)]
        variables = list(inputs)
        for _ in range(8):
            step = STEPS[rng.integers(len(STEPS))]
            arity = step.__code__.co_argcount if getattr(step, "__name__", "") == "<lambda>" else 1
            variables.append(step(*(variables[i] for i in rng.integers(len(variables), size=arity))))
        bounds = [random_bounds(rng, dtype) for _ in inputs]
        ranges, graph = Ranges(dict(zip(inputs, bounds, strict=True))), Graph(inputs, variables)
        for _ in range(6):
            results = evaluate_graph(graph, [sample(rng, each, dtype, (3, 3)) for each in bounds])
            for variable, values in zip(variables, results, strict=True):
                operands = [str(ranges.of(v)) for v in variable.owner.inputs] if variable.owner else ()
                assert_holds(ranges.of(variable), values, (variable, dtype, operands))


def test_rounding_reaches_ends_that_real_numbers_do_not():
    x = T.fvector()
    p = T.nnet.sigmoid(x)
    assert Ranges().of(1 - p).holds(0)
    assert Ranges(numbers=Numbers.ORDINARY).of(1 - p).holds(0)
    assert Ranges(exact=True).of(1 - p).is_positive
    assert Ranges({x: (-10, 10)}).of(1 - p).is_positive
    assert Ranges({x: (-10, 20)}).of(1 - p).holds(0)
    assert Ranges().of(T.clip(x, 0, np.float32(1 - 1e-8))).hi == 1


def test_ordinary_numbers_overflow_in_exp_but_not_in_a_product():
    x, y = T.fvector(), T.fvector()
    ranges = Ranges(numbers=Numbers.ORDINARY)
    assert not ranges.hazards((x * y).owner)
    assert [hazard.kind for hazard in ranges.hazards(T.exp(x).owner)] == ["overflow"]
    assert Ranges().of(x * y).may_be_infinite


def test_exact_signs():
    x = T.dmatrix()
    ranges = Ranges(exact=True)
    for positive in (T.exp(x).sum(1), softmax(x)[0], 1 + T.tanh(x), T.erfc(x), 1 / T.cosh(x), x * x + 1e-300):
        assert ranges.of(positive).is_positive
    for not_positive in (x * x, T.maximum(x, 0), T.exp(x) - 1, T.floor(T.exp(x)), T.exp(x) * x):
        assert not ranges.of(not_positive).is_positive


def test_a_condition_narrows_its_branch():
    x = T.fvector()
    assert Ranges().of(T.switch(x > 0, T.log(x), 0)).is_finite
    assert not Ranges().of(T.switch(x >= 0, T.log(x), 0)).is_finite
    assert Ranges().of(T.switch(x < 3, 0, 1 / x)).hi == pytest.approx(1 / 3)


def test_a_mean_lies_among_its_terms():
    x = T.fmatrix()
    assert Ranges({x: (2, 3)}, numbers=Numbers.ORDINARY).of(x.mean(1))[:2] == (2, 3)


def test_integers_wrap():
    n = T.bvector()
    assert Ranges({n: (0, 60)}).of(n + n)[:2] == (0, 120)
    assert Ranges({n: (0, 70)}).of(n + n)[:2] == (-128, 127)


@pytest.mark.parametrize(
    ("step", "largest"),
    [
        (lambda x, h: T.tanh(3 * h + x), 1),
        (lambda x, h: np.float32(0.9) * h + np.float32(0.1) * x, 1e4),
        (lambda x, h: T.maximum(h, x), 2),
        (lambda x, h: 2 * h + x, math.inf),
    ],
)
def test_scan_reaches_a_fixed_point(step, largest):
    xs = T.fvector()
    states, _ = symgraph.scan(step, sequences=xs, outputs_info=np.float32(0))
    interval = Ranges({xs: (-1, 2)}).of(states)
    assert interval.magnitude <= largest
    for value, length in itertools.product((-1, 2), (1, 200)):
        assert_holds(interval, evaluate_graph(Graph([xs], [states]), [np.full(length, value, "float32")])[0], value)


def test_a_short_scan_is_followed_step_by_step():
    x = T.dscalar()
    states, _ = symgraph.scan(lambda h: 2 * h, outputs_info=x, n_steps=5)
    assert Ranges({x: (1, 3)}).of(states).hi == 96


def test_a_deep_graph_needs_no_deep_stack():
    y = x = T.fmatrix()
    for _ in range(3000):
        y = y + 1
    assert Ranges({x: (0, 1)}, exact=True).of(y.max() / y.shape[0]).hi == 3001


@pytest.mark.parametrize(("bounds", "error"), [((2, 1), ValueError), ((0, math.nan), ValueError), (3, TypeError)])
def test_a_bad_range_names_its_variable(bounds, error):
    with pytest.raises(error, match="'rate'"):
        Ranges({T.fscalar("rate"): bounds})


def test_intervals_print_their_ends():
    assert str(Interval(0, math.inf, True, open_hi=True)) == "[0, inf) or NaN"
