"""Every rule has a witness, a proof and a sweep over the whole range of both float types."""

import itertools
import math

import mpmath as mp
import numpy as np
import pytest
import sympy as sp
from stability.formulas import assert_right, symbolic

import symgraph
import symgraph.tensor as T
from symgraph.graph import Constant, Graph
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.normalizers import Normalizer
from symgraph.ops.products import MatMul
from symgraph.ops.reduction import Reduce
from symgraph.ops.scalar.gamma_rises import log_gamma_rise
from symgraph.ops.scalar.logic import and_, clip, gt, isinf, lt, switch
from symgraph.ops.scalar.stable import masked, root_scale, stop_gradient
from symgraph.ops.scan import Scan
from symgraph.rewrites.engine import rewrite
from symgraph.rewrites.pipeline import expand
from symgraph.rewrites.stability import STABILITY_RULES

RULES = {rule.name: rule for rule in STABILITY_RULES}
FOR_FLOAT32 = ("moments_in_float64", "inner_product_over_norms")


@pytest.mark.parametrize("name", RULES)
def test_witness(name):
    formula, inputs = RULES[name].witness
    assert_right(formula, inputs, atol=0, order=1)
    with pytest.raises(AssertionError):
        assert_right(formula, inputs, atol=0, order=1, mode=symgraph.Mode(optimizer="None"))
    variables, result = symbolic(formula, inputs, "float32")
    mode = symgraph.get_mode("fast_compile")
    outputs = [result, T.grad(result.sum(), variables[0])]
    fired = [
        [firing.rule for firing in symgraph.function(variables, outputs, mode=m).rewrites()]
        for m in (mode, mode.excluding(name))
    ]
    assert name in fired[0] and name not in fired[1]


# Rule -> formulas that it rewrites. x and y are real, p and q positive, and u and v vectors of two reals.
IDENTITIES = {
    "log_probability_near_zero": [],  # SymPy cannot decide the cases: see test_each_case_is_an_identity
    "sum_of_log_gammas": [],  # the same
    "overflow_times_mask": [],  # the same
    "smooth_function_of_norm": ["cos(sqrt(sum(u * u)))"],
    "log_one_minus_exp": ["log(1 - exp(-p))", "log(exp(p) - 1)"],
    "log_of_exponentials": [
        *["log(exp(x))", "log(1 + exp(x))", "log(sigmoid(x))", "log(cosh(x))", "log(erfc(x))", "log(softmax(u))"],
        *["log(exp(x) + exp(y))", "log(sum(exp(u)))", "log(sum(v * exp(u)))", "log(y * exp(x))", "log(sinh(p))"],
        *["log(exp(x) - exp(y))", "log(prod(sigmoid(u)))", "log(1 - tanh(x) ** 2)", "log(y + exp(x))"],
        *["log(i0(p))", "log(iv(q, p))", "log(kve(q, p))"],
    ],
    "log1p_of_exponentials": ["log1p(exp(x))", "log1p(-sigmoid(x))"],
    "log_near_one": ["log(1 + x)", "log(1 - x)"],
    "log_of_power": ["log(x ** 2)", "log(sqrt(p))", "log(p ** -3)"],
    "inverse_functions": [
        "exp(log(p))",
        "exp(softplus(x))",
        "expm1(softplus(x))",
        "softplus(log(p))",
        "sinh(arcsinh(x))",
    ],
    "complement": [
        *["exp(x) - 1", "1 + expm1(x)", "1 - sigmoid(x)", "2 * sigmoid(x) - 1", "1 - tanh(x)", "1 + tanh(x)"],
        *["1 - erf(x)", "1 + erf(x)", "1 - erfc(x)", "2 - erfc(x)", "1 - cos(x)", "1 + cos(x)", "cosh(x) - 1"],
        *["1 - tanh(x) ** 2", "1 - erf(x) ** 2", "1 - cos(x) ** 2", "1 - sin(x) ** 2", "cosh(x) ** 2 - 1"],
        *["1 - sigmoid(x) * sigmoid(y)", "1 - mean(sigmoid(u))", "1 - prod(sigmoid(u))", "1 - sigmoid(x) ** 3"],
        *["1 - (y * sigmoid(x) + (1 - y) * sigmoid(p))", "y - y * sigmoid(x)", "4 - (2 * tanh(x)) ** 2"],
    ],
    "difference_of_softplus": ["softplus(x) - x", "softplus(x) - softplus(-x)"],
    "steep_near_one": [],  # SymPy cannot prove the half-angle formulas: see test_half_angles
    "one_pass_variance": ["mean(u ** 2) - mean(u) ** 2", "mean(u * v) - mean(u) * mean(v)", "sum(u * u) - sum(u) ** 2"],
    "moments_in_float64": ["dot(v, u ** 2) - dot(v, u) ** 2"],
    "power_of_root": ["sqrt(p) ** 2", "sqrt(sum(u * u)) ** 3", "(sqrt(p) / y) ** 2"],
    "handwritten_softmax": ["exp(u) / sum(exp(u))", "v * exp(u) / sum(v * exp(u))", "dot(exp(u), v) / sum(exp(u))"],
    "handwritten_sigmoid": [
        "1 / (1 + exp(-x))",
        "y / (1 + exp(x))",
        "exp(x) / (exp(y) + exp(x))",
        "exp(x) / (exp(y) + exp(x) + exp(p))",
    ],
    "ratio_of_exponentials": [
        "exp(x) / exp(y)",
        "v * exp(u) / sum(y * v * exp(u))",
        "sinh(x) / cosh(y)",
        "y / cosh(x)",
    ],
    "product_of_exponentials": ["exp(x) * sigmoid(y)", "y * exp(x) * exp(p * y)"],
    "power_of_exponentials": ["sqrt(exp(x))", "sigmoid(x) ** 0.25", "exp(x) ** y"],
    "saturated_argument": ["exp(-exp(x))", "tanh(exp(x))"],
    "norm_without_overflow": ["sqrt(sum(u ** 2))", "(x * x + y * y) ** -0.5", "sqrt(x ** 2)"],
    "inner_product_over_norms": ["sum(u * v) / sqrt(sum(u * u))"],
    "exponential_out_of_scan": ["map(sigmoid, u)"],
    "exponential_into_scan": ["map(lambda p: p / sum(p), exp(stack([u, v])))"],
}
SYMBOLS = {
    **{name: sp.Symbol(name, real=True) for name in "xy"},
    **{name: sp.Symbol(name, positive=True) for name in "pq"},
    **{name: np.array(sp.symbols(f"{name}:2", real=True)) for name in "uv"},
}


def in_sympy(graph, arguments, point=None):
    """The graph's outputs as arrays of SymPy expressions. A shift or a scale becomes a free symbol: any must do.

    With a `point`, each comparison has the outcome that it has there.
    """
    values = dict(zip(graph.inputs, arguments, strict=True))

    def value_of(variable):
        if isinstance(variable, Constant):
            return np.frompyfunc(lambda x: sp.Rational(float(x)) if math.isfinite(x) else sp.S(x), 1, 1)(variable.data)
        return values[variable]

    for node in graph.nodes:
        op, operands = node.op, [np.asarray(value_of(x), object) for x in node.inputs]
        if op in (stop_gradient, clip, root_scale):
            result = np.frompyfunc(lambda x: sp.Dummy(positive=True), 1, 1)(operands[0])
        elif op == switch and isinstance(operands[0].flat[0], sp.Eq):
            result = np.broadcast_arrays(*operands)[2]  # exact zeros are the sweeps' business
        elif point and op in (lt, gt):
            lead = np.frompyfunc(lambda x: x.subs({**dict.fromkeys(x.free_symbols, 1), **point}), 1, 1)(
                np.subtract(*operands)
            )
            result = np.frompyfunc(lambda x, sign=1 if op == gt else -1: int(bool(sign * x > 0)), 1, 1)(lead)
        elif point and op == isinf:
            result = np.zeros(operands[0].shape, int)
        elif point and op == and_:
            result = np.multiply(*operands)
        elif point and op == log_gamma_rise:
            result = op.scalar.sympy(sp, *(x.item() for x in operands)).args[0].expr  # for where it is selected
        elif point and op in (switch, masked):
            result = np.where(*(operands if op == switch else [operands[1], operands[0], 0]))
        elif isinstance(op, Elemwise):
            function = op.scalar.sympy or dict.fromkeys(["isinf", "isnan"], lambda sp, x: sp.false)[str(op)]
            result = np.frompyfunc(lambda *xs, f=function: f(sp, *map(sp.S, xs)), len(operands), 1)(*operands)
        elif isinstance(op, Normalizer):
            inner = op.expand(node)
            result = in_sympy(Graph(node.inputs, inner), operands)[0]
        elif isinstance(op, Reduce):
            is_max = op.kind == "max"
            result = (
                np.frompyfunc(sp.Max, 2, 1).reduce(operands[0])
                if is_max
                else getattr(np, op.kind)(operands[0], op.axes)
            )
        elif isinstance(op, MatMul):
            result = operands[0] @ operands[1]
        elif isinstance(op, Scan):
            result = op.run(node, operands, lambda row, body=op.body: in_sympy(body, row))[0]
        else:
            result = op.evaluate(node, *operands)
        values[node.out] = result
    return [np.asarray(values.get(output), object) for output in graph.outputs]


def is_zero(expression):
    expression = (
        expression.replace(sp.sign, lambda x: x / sp.Abs(x))
        .replace(sp.erfc, lambda x: 1 - sp.erf(x))
        .rewrite([sp.sin, sp.cos, sp.sinh, sp.cosh, sp.tanh], sp.exp)
    )
    return sp.cancel(sp.together(sp.expand(expression))) == 0 or sp.simplify(expression) == 0


def test_every_rule_is_proved_and_swept():
    assert set(IDENTITIES) == set(RULES) == set(SWEEPS)


@pytest.mark.parametrize(("name", "formula"), [(name, text) for name, texts in IDENTITIES.items() for text in texts])
def test_identity(name, formula):
    variables, written = symbolic(formula, SYMBOLS, "float32" if name in FOR_FLOAT32 else "float64")
    graph, log = Graph(variables, [written]), []
    rewritten = rewrite(rewrite(graph, STABILITY_RULES, log), [expand])
    assert name in [firing.rule for firing in log]
    (before,), (after,) = (in_sympy(g, list(SYMBOLS.values())) for g in (graph, rewritten))
    for old, new in zip(before.flat, after.flat, strict=True):
        if formula.startswith("log"):
            old, new = sp.exp(old), sp.exp(new)
        assert is_zero(old - new)


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("overflow_times_mask", "y * (exp(x) - exp(y)) * (x < y)"),
        ("log_probability_near_zero", "1 / logsoftmax(stack([x, y]))[0]"),
        ("complement", "1 - p / (p + q)"),
        ("sum_of_log_gammas", "gammaln(p) - (gammaln(p + q + 1) - gammaln(q)) - log(q)"),
    ],
)
def test_each_case_is_an_identity(name, formula):
    """For a rule that selects: the identity holds in each region where its comparisons have fixed outcomes."""
    variables, written = symbolic(formula, SYMBOLS, "float64")
    graph, log = Graph(variables, [written]), []
    rewritten = rewrite(rewrite(graph, STABILITY_RULES, log), [expand])
    assert name in [firing.rule for firing in log]
    for inside in itertools.product([sp.Rational(1, 2), 4], repeat=2):
        point = dict(zip([SYMBOLS[letter] for letter in "xypq"], [*inside, *(25 * k for k in inside)], strict=True))
        old, new = (in_sympy(g, list(SYMBOLS.values()), point)[0].item() for g in (graph, rewritten))
        assert is_zero(sp.exp(1 / old) - sp.exp(1 / new) if "logsoftmax" in formula else old - new)


@pytest.mark.parametrize("function", [T.arctanh, T.arcsin, T.arccos])
def test_half_angles(function):
    x = T.dvector("x")
    rewritten = symgraph.function([x], function(T.tanh(x)[::-1]), mode="fast_compile")
    points = np.linspace(-2.5, 2.5, 21)
    assert "steep_near_one" in [firing.rule for firing in rewritten.rewrites()]
    np.testing.assert_allclose(rewritten(points), getattr(np, str(function))(np.tanh(points)[::-1]), 1e-13)


def softplus(x):
    return max(x, 0) + mp.log1p(mp.exp(-abs(x)))


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def log_erfc(x):
    if abs(x) > 1e6:  # where mpmath gives up
        return -x * x - mp.log(x * mp.sqrt(mp.pi)) if x > 0 else mp.log(2)
    return mp.log1p(-mp.erf(x)) if x < 1 else mp.log(mp.erfc(x))


def log1mexp(x):
    return mp.log1p(-mp.exp(x)) if x < -1 else mp.log(-mp.expm1(x))


def rising(x, count):
    return mp.fprod(x + k for k in range(count))


def log_cosh(x):
    return mp.log1p(2 * mp.sinh(x / 2) ** 2)


# Rule -> formula in a vector x -> its true value, spelled so that mpmath needs few digits.
SWEEPS = {
    "log_probability_near_zero": {"log(1 - exp(logsoftmax(stack([x, 0 * x]).T)[:, 0]))": lambda x: -softplus(x)},
    "sum_of_log_gammas": {"gammaln(abs(x) + 3.5) - gammaln(abs(x) + 0.5)": lambda x: mp.log(rising(abs(x) + 0.5, 3))},
    "overflow_times_mask": {"exp(x) * (x < 1)": lambda x: mp.exp(x) if x < 1 else mp.mpf(0)},
    "smooth_function_of_norm": {"1 / cosh(sqrt(x ** 2 + (x / 2) ** 2) / 4)": lambda x: mp.sech(x * mp.sqrt(1.25) / 4)},
    "log_one_minus_exp": {"log(1 - exp(x))": log1mexp, "log(exp(x) - 1)": lambda x: mp.log(mp.expm1(x))},
    "log_of_exponentials": {
        "log(1 + exp(x))": softplus,
        "log(1 - sigmoid(x))": lambda x: -softplus(x),
        "log(cosh(x))": log_cosh,
        "log(erfc(x))": log_erfc,
        "log(softplus(x))": lambda x: mp.log(softplus(x)),
        "log(3 * i0(x))": lambda x: mp.log(3 * mp.besseli(0, x)),
        "log(abs(i1(x)))": lambda x: mp.log(abs(mp.besseli(1, x))),
        "log(3 + exp(x))": lambda x: mp.log(3 + mp.exp(x)),
        "log(sum(exp(stack([x, x / 2])), axis=0))": lambda x: mp.log(mp.exp(x) + mp.exp(x / 2)),
    },
    "log1p_of_exponentials": {"log1p(exp(x))": softplus},
    "log_near_one": {"log(1 + x)": mp.log1p},
    "log_of_power": {"log(x ** 2)": lambda x: mp.log(x * x), "log(x ** 3)": lambda x: mp.log(x**3)},
    "inverse_functions": {"arctanh(tanh(x))": lambda x: x, "exp(log(x))": lambda x: x if x >= 0 else mp.nan},
    "complement": {
        "exp(x) - 1": mp.expm1,
        "1 - 0.5 ** x": lambda x: -mp.expm1(-x * mp.log(2)),
        "1 - sigmoid(x)": lambda x: sigmoid(-x),
        "1 - tanh(x) ** 2": lambda x: mp.sech(x) ** 2,
        "1 + erf(x)": lambda x: mp.exp(log_erfc(-x)) if x > -1e6 else mp.mpf(0),
        "1 - cos(x)": lambda x: 2 * mp.sin(x / 2) ** 2,
    },
    "difference_of_softplus": {"softplus(x) - x": lambda x: softplus(-x)},
    "steep_near_one": {
        "arctanh(sigmoid(x))": lambda x: softplus(x + mp.log(2)) / 2,
        "arccos(tanh(x))": lambda x: 2 * mp.atan(mp.exp(-x)),
        "arcsin(tanh(x))": lambda x: mp.atan(mp.sinh(x)),
        "arccosh(1 + sigmoid(x))": lambda x: 2 * mp.asinh(mp.sqrt(sigmoid(x) / 2)),
    },
    "one_pass_variance": {"sum(stack([x, x / 2]) ** 2, 0) - sum(stack([x, x / 2]), 0) ** 2 / 2": lambda x: x * x / 8},
    "moments_in_float64": {
        "sum(stack([x, x / 2]).T ** 2, 1) - sum(stack([x, x / 2]), 0) ** 2 / 2": lambda x: x * x / 8
    },
    "power_of_root": {"sqrt(x) ** 2": lambda x: x if x >= 0 else mp.nan},
    "handwritten_softmax": {"(exp(stack([x, -x])) / sum(exp(stack([x, -x])), 0))[0]": lambda x: sigmoid(2 * x)},
    "handwritten_sigmoid": {"exp(x) / (1 + exp(x))": sigmoid},
    "ratio_of_exponentials": {"exp(x) / exp(x / 2)": lambda x: mp.exp(x / 2), "1 / cosh(x)": mp.sech},
    "product_of_exponentials": {"exp(x) * sigmoid(-x)": sigmoid},
    "power_of_exponentials": {"sigmoid(x) ** 0.25": lambda x: sigmoid(x) ** 0.25},
    "saturated_argument": {"tanh(exp(x))": lambda x: mp.tanh(mp.exp(min(x, 10)))},
    "norm_without_overflow": {"sqrt(x ** 2 + (x / 2) ** 2)": lambda x: abs(x) * mp.sqrt(1.25)},
    "exponential_out_of_scan": {"log(map(sigmoid, x))": lambda x: -softplus(-x)},
    "inner_product_over_norms": {
        "sum(stack([x, x]) * stack([x, -x / 2]), 0) / sqrt(sum(stack([x, x]) ** 2, 0))": lambda x: (
            abs(x) / mp.sqrt(8) if x else mp.nan
        )
    },
    "exponential_into_scan": {"map(lambda p: p[0] / sum(p), exp(stack([x, -x]).T))": lambda x: sigmoid(2 * x)},
}


def whole_range(dtype):
    limits = np.finfo(dtype)
    edges = [math.log(limits.max), -math.log(limits.tiny), -math.log(limits.eps)]
    sizes = [
        *np.geomspace(float(limits.tiny) * 4, float(limits.max) / 4, 30),
        *np.geomspace(1e-3, 2e3, 30),
        *(edge * factor for edge, factor in itertools.product(edges, (0.5, 0.99, 1.01))),
    ]
    return np.array([0, *sizes, *np.negative(sizes)], dtype)


def real(value):
    return mp.nan if isinstance(value, mp.mpc) else value


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("formula", "truth"), [pytest.param(*item, id=item[0]) for table in SWEEPS.values() for item in table.items()]
)
def test_sweep(formula, truth, dtype):
    """Within 8 roundings of the result or the input. The slope has half its digits, or is lost beside the value."""
    if dtype == "float64" and any(formula in SWEEPS[name] for name in FOR_FLOAT32):
        pytest.skip("the rule is for float32")
    points, limits = whole_range(dtype), np.finfo(dtype)
    eps, tiny = float(limits.eps), float(limits.tiny)
    (x,), y = symbolic(formula, {"x": points}, dtype)
    with symgraph.config.change_flags(cc="", floatX=dtype):
        function = symgraph.function([x], [y, T.grad(y.sum(), x)])
        as_written = symgraph.function([x], y, mode=symgraph.Mode(optimizer="None"))
    with mp.workdps(60):
        for point, value, slope in zip(
            map(mp.mpf, points.tolist()), *(r.tolist() for r in function(points)), strict=True
        ):
            true_value = real(truth(point))
            if not abs(true_value) <= float(limits.max):
                np.testing.assert_equal(value, float(mp.inf * true_value), err_msg=f"at {point}")
                continue
            step = mp.mpf(1e-20) * (min(abs(point), 1) or 1)
            with mp.extraprec(max(mp.mag(point + 1), 0)):
                true_slope = real((truth(point + step) - truth(point - step)) / (2 * step))
            leeway = abs(true_value) + (abs(true_slope * point) if mp.isfinite(true_slope) else 0)
            assert abs(value - true_value) <= 8 * eps * leeway + tiny, f"value at {point}"
            if point and abs(true_slope) < float(limits.max) / 4:
                lost = abs(true_value) * max(8 * eps / max(abs(point), 1), 1e-58 / step)
                assert abs(slope - true_slope) <= eps**0.5 * abs(true_slope) + lost + tiny, f"slope at {point}"
        # At an infinity: what the formula gives as written, or its limit.
        special = np.array([np.inf, -np.inf, np.nan], dtype)
        values, written = function(special)[0], as_written(special)
        assert np.isnan(values[2])
        for sign, value, plain in zip((1, -1), values, written, strict=False):
            limit = float(real(truth(sign * mp.mpf(10) ** 400)))
            assert np.isclose(value, plain, equal_nan=True) or np.isclose(value, limit), f"at {sign} * inf"
