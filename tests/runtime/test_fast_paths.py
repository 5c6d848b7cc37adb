"""backends/c/maths: accurate, right on special values, the same in a batch and alone, and vectorised."""

import ctypes
import platform
import re
import shlex
import subprocess

import mpmath
import numpy as np
import pytest
import scipy.special

import symgraph
import symgraph.tensor as T
from symgraph.backends.c import native
from symgraph.backends.c.maths.batches import independent_loop
from symgraph.backends.c.maths.fast_paths import FAST_PATHS, CDialect
from symgraph.backends.c.maths.library import routines_for
from symgraph.backends.c.toolchain import compile_library
from symgraph.flags import config
from symgraph.ops.elemwise import SCALARS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def exact_erfcx(x):
    return mpmath.exp(x * x) * mpmath.erfc(x) if x < 1e6 else (1 - 1 / (2 * x * x)) / x / mpmath.sqrt(mpmath.pi)


# The truth, the most ulps of error allowed, and the range in which the method changes.
CASES = {
    "erfc": (lambda x: mpmath.erfc(min(max(x, -40), 40)), 4, (-6, 28)),
    "erfcx": (lambda x: exact_erfcx(max(x, mpmath.mpf(-40))), 4, (-27, 27)),
    "gammaln": (lambda x: mpmath.loggamma(x).real, 4, (0, 9)),
    "psi": (mpmath.digamma, 5, (0, 9)),
    "tri_gamma": (lambda x: mpmath.psi(1, x), 4, (0, 9)),
    "sin": (mpmath.sin, 3, (-100, 100)),
    "cos": (mpmath.cos, 3, (-100, 100)),
    "tan": (mpmath.tan, 4, (-100, 100)),
    "arctan": (mpmath.atan, 2, (-3, 3)),
    "arcsin": (mpmath.asin, 4, (-1, 1)),
    "arccos": (mpmath.acos, 4, (-1, 1)),
    "arctan2": (mpmath.atan2, 2, (-3, 3)),
    "exp2": (lambda x: 2 ** min(max(x, mpmath.mpf(-3000)), mpmath.mpf(3000)), 2, (-160, 140)),
    "log2": (lambda x: mpmath.log(x, 2), 1, (0, 4)),
    "log10": (mpmath.log10, 1, (0, 4)),
    "sinh": (lambda x: mpmath.sinh(min(max(x, -800), 800)), 4, (-10, 10)),
    "cosh": (lambda x: mpmath.cosh(min(abs(x), 800)), 4, (-10, 10)),
    "arcsinh": (mpmath.asinh, 4, (-5, 5)),
    "arccosh": (mpmath.acosh, 4, (1, 5)),
    "arctanh": (mpmath.atanh, 4, (-1, 1)),
    "hypot": (mpmath.hypot, 2, (-3, 3)),
    "pow": (mpmath.power, 1, (0, 4)),
}
TYPES = {"float32": ("f32", "f"), "float64": ("f64", "")}
PAIRS = [(n, d) for n in CASES for d in TYPES if n.startswith("erfc") or (SCALARS[n], d) in FAST_PATHS]
EACH = pytest.mark.parametrize("name, dtype", PAIRS)


def source():
    """For each pair, a loop that goes in batches as a kernel's does, and a function of one element."""
    dialect, functions = CDialect(), []
    for name, dtype in PAIRS:
        kind, scalar = TYPES[dtype][0], SCALARS[name]
        call = dialect.apply(scalar, dtype, ["v0", "v1"][: scalar.arity])
        body = [f"const {kind} v0 = x[i];", f"const {kind} v1 = y[i];", f"const {kind} v2 = {call};", "z[i] = v2;"]
        signature = f"{name}_{dtype}({kind} *x, {kind} *y, {kind} *z, i64 n)"
        functions.append(f"void batched_{signature} {{ {' '.join(independent_loop('i', '0', 'n', body))} }}")
        functions.append(f"void alone_{signature} {{ for (volatile i64 i = 0; i < n; i++) {{ {' '.join(body)} }} }}")
    text = "\n".join([dialect.support, *functions])
    headers = "".join((native.FOLDER / name).read_text() for name in ("program.h", "maths.h", "kernel.h"))
    return headers + routines_for(text) + text


@pytest.fixture(scope="module", params=["this CPU", "no FMA"])
def evaluate(request, compiler):
    words = list(compiler.command)
    if request.param == "no FMA":
        if platform.machine() != "x86_64":
            pytest.skip("only x86-64 comes without FMA")
        words.append("-march=x86-64")
    with config.change_flags(cc=shlex.join(words)):
        library = compile_library([source()])
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, ctypes.c_int64)

    def evaluate(name, *operands, how="batched"):
        x, y, result = operands[0], operands[-1], np.empty_like(operands[0])
        signature(library.address(f"{how}_{name}_{x.dtype}"))(x.ctypes.data, y.ctypes.data, result.ctypes.data, x.size)
        return result

    return evaluate


def samples(name, dtype, count):
    """Arguments in the function's usual range, of every size, and beside its zeros and the changes of method."""
    rng, info, (low, high) = np.random.default_rng(0), np.finfo(dtype), CASES[name][2]
    signs = rng.choice([-1, 1], count)
    powers = [rng.uniform(info.minexp - info.nmant, info.maxexp, count), rng.uniform(-9, 30, count)]
    sizes = (2.0 ** np.array(powers) * (signs if low else 1)).ravel()
    places = rng.choice([0.5, 1, 1.4616321449683622, 2, 4, np.pi, 2.0**26], count)
    near = places * (1 + signs * 2.0 ** rng.uniform(-info.nmant, -1, count))
    x = np.concatenate([rng.uniform(low, high, 2 * count), sizes, near])
    x = (x[np.abs(x) <= 1] if high == 1 else x[x >= 1] if low == 1 else x).astype(dtype)
    if name == "pow":
        exponents = rng.uniform(-750, 712, x.size) / np.log(np.where(x == 1, 2, x))
        exponents = (exponents * info.maxexp / 1024).astype(dtype)
        return np.concatenate([x, -x]), np.concatenate([exponents, np.rint(exponents)])
    if SCALARS[name].arity == 2:
        other = np.concatenate([rng.permutation(x), x * rng.uniform(-3, 3, x.size)]).astype(dtype)
        return np.tile(x, 2), np.clip(other, -info.max, info.max)
    return (x,)


def errors_in_ulp(name, found, operands):
    errors, info = [], np.finfo(found.dtype)
    with mpmath.workprec(120):
        for result, *arguments in zip(found.tolist(), *(x.tolist() for x in operands), strict=True):
            truth = CASES[name][0](*map(mpmath.mpf, arguments))
            rounded = found.dtype.type(float(truth))
            unit = float(np.spacing(min(abs(rounded), info.max / 1.5)))
            errors.append(0 if np.isinf(result) and result == rounded else float(abs(result - truth) / unit))
    return np.array(errors)


@EACH
def test_against_mpmath(evaluate, name, dtype):
    operands = samples(name, dtype, 60)
    errors = errors_in_ulp(name, evaluate(name, *operands), operands)
    assert errors.max() <= CASES[name][1] <= SCALARS[name].ulps, [x[errors.argmax()] for x in operands]


def special_values(name, dtype):
    info = np.finfo(dtype)
    values = np.array([0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 3, 2.0**60, info.max, np.inf, np.nan], dtype)
    return [grid.ravel() for grid in np.meshgrid(*[np.concatenate([values, -values])] * SCALARS[name].arity)]


@EACH
def test_special_values_match_numpy_and_scipy(evaluate, name, dtype):
    operands = special_values(name, dtype)
    found, truth = evaluate(name, *operands), np.asarray(SCALARS[name].numpy(*operands), dtype)
    np.testing.assert_allclose(found, truth, rtol=8 * np.finfo(dtype).eps, atol=np.finfo(dtype).smallest_subnormal)
    assert (np.signbit(found) == np.signbit(truth))[~np.isnan(truth)].all()
    is_whole = np.isin(truth, [0, 1, 2]) & np.isin(np.abs(operands[0]), [0, 1, 2, np.inf])
    assert np.array_equal(found[is_whole], truth[is_whole])


@EACH
def test_a_value_has_the_same_bits_in_any_batch_and_alone(evaluate, name, dtype):
    operands = list(map(np.concatenate, zip(special_values(name, dtype), samples(name, dtype, 500), strict=True)))
    alone = evaluate(name, *operands, how="alone")
    for start in (0, 1, 7):
        assert np.array_equal(evaluate(name, *(x[start:] for x in operands)), alone[start:], equal_nan=True)


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_where_the_reduction_cancels(evaluate, name):
    """In each binade, the floats nearest to multiples of pi / 2 come from the convergents of a continued fraction."""
    x = []
    with mpmath.workprec(300):
        for exponent in range(-52, -22):
            rest, previous, denominator = mpmath.frac(mpmath.ldexp(2 / mpmath.pi, exponent)), 0, 1
            while denominator < 2**53:
                x += [denominator * 2.0**exponent] * (denominator > 2**44)
                previous, denominator, rest = denominator, int(1 / rest) * denominator + previous, mpmath.frac(1 / rest)
    x = np.array(x)
    assert np.abs(np.sin(2 * x)).min() < 1e-17
    assert errors_in_ulp(name, evaluate(name, x), [x]).max() <= CASES[name][1]


@pytest.mark.parametrize("dtype", TYPES)
def test_powers_and_logarithms_that_can_be_exact_are(evaluate, dtype):
    info = np.finfo(dtype)
    cases = [(x, y, x**y) for x in range(-400, 400) for y in range(23) if float(info.dtype.type(x**y)) == x**y]
    x, y, truth = np.array(cases + [(x * x, 0.5, x) for x in range(2000)], dtype).T.copy()
    assert np.array_equal(evaluate("pow", x, y), truth)
    assert np.array_equal(evaluate("log10", truth[x == 10]), y[x == 10])
    whole = np.arange(info.minexp - info.nmant, info.maxexp).astype(dtype)
    powers = np.ldexp(np.ones_like(whole), whole.astype("int32"))
    assert np.array_equal(evaluate("pow", np.full_like(whole, 2), whole), powers)
    assert np.array_equal(evaluate("exp2", whole), powers) and np.array_equal(evaluate("log2", powers), whole)


def test_the_loops_are_vectorised(compiler):
    if compiler.vector_bits < 256 and platform.machine() == "x86_64":
        pytest.skip("SSE lacks some of the instructions")
    text = source()
    remarks = "-fopt-info-vec-optimized" if compiler.version.startswith("gcc") else "-Rpass=loop-vectorize"
    command = [*compiler.command, *compiler.program_flags, remarks, "-S", "-o", "-", "-x", "c", "-"]
    report = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stderr
    vectorised = set(map(int, re.findall(r"<stdin>:(\d+):.*(?:loop vectorized|vectorized loop)", report)))
    loops = {k: line for k, line in enumerate(text.split("\n"), 1) if re.search("i < padded|void batched_erfc", line)}
    assert len(loops) == len(PAIRS)
    assert not [text.split("\n")[k] for k in loops.keys() - vectorised]


def test_a_program_carries_only_the_routines_that_it_calls():
    assert routines_for("z[i] = sg_exp(x[i]);") == ""
    assert "sg_erfcx_fitf" in routines_for("sg_erfcf(x)") and "f64 sg_" not in routines_for("sg_erfcf(x)")


@pytest.mark.parametrize("shape", [(3, 5), (2, 257), (700, 19)])
def test_nested_calls_with_reductions_gathers_and_updates(compiler, shape):
    def formula(lib, gammaln, state, x, index):
        shared = lib.exp(state / 4)
        inner = gammaln(shared + x[index]) + lib.sin(x * 3e7)
        return state + lib.cos(inner) * shared ** x[:, 0][:, None], (lib.arctan2(inner, shared) * shared).sum(1)

    rng = np.random.default_rng(1)
    start, values, rows = rng.normal(size=shape), rng.uniform(-3, 3, shape), rng.integers(0, shape[0], shape[0])
    state, x, index = symgraph.shared(start.copy()), T.dmatrix(), T.lvector()
    new, total = formula(T, T.gammaln, state, x, index)
    step = symgraph.function([x, index], total, updates={state: new})
    expected = formula(np, scipy.special.gammaln, start, values, rows)
    np.testing.assert_allclose(step(values, rows), expected[1], rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(state.get_value(), expected[0], rtol=1e-9, atol=1e-9)
