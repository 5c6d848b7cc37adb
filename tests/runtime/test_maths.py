"""native/maths.h: within 4 ulp over the whole range, right on special values, and vectorised in a plain loop."""

import ctypes
import platform
import re
import shlex
import subprocess

import mpmath
import numpy as np
import pytest
import scipy.special

from symgraph.backends.c import native
from symgraph.backends.c.toolchain import compile_library
from symgraph.flags import config

TRUTHS = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "erf": scipy.special.erf,
    "sin": np.sin,
    "cos": np.cos,
}
DTYPES = {"f": "float32", "": "float64"}
UNARY = [(name, suffix) for name in TRUTHS for suffix in DTYPES]
LEFT_TO_LIBM = {"sin", "cos"}  # in float64


def loop(name, suffix):
    element = "f32" if suffix else "f64"
    return (
        f"void each_{name}{suffix}(const {element} *x, {element} *restrict z, i64 n) "
        f"{{ for (i64 i = 0; i < n; i++) z[i] = sg_{name}{suffix}(x[i]); }}"
    )


LOOPS = {name + suffix: loop(name, suffix) for name in TRUTHS for suffix in DTYPES}
HEADERS = "".join((native.FOLDER / name).read_text() for name in ("program.h", "maths.h"))


@pytest.fixture(scope="module", params=["this CPU", "no FMA"])
def evaluate(request, compiler):
    words = list(compiler.command)
    if request.param == "no FMA":
        if platform.machine() != "x86_64":
            pytest.skip("only x86-64 comes without FMA")
        words.append("-march=x86-64")
    with config.change_flags(cc=shlex.join(words)):
        library = compile_library([HEADERS + "\n".join(LOOPS.values())])
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2, ctypes.c_int64)

    def evaluate(name, x):
        result = np.empty_like(x)
        function = signature(library.address(f"each_{name}{'f' if x.dtype == 'float32' else ''}"))
        function(x.ctypes.data, result.ctypes.data, x.size)
        return result

    return evaluate


def landmarks(dtype):
    """Special values, and the neighbours of each place where a method changes or a result overflows."""
    info = np.finfo(dtype)
    limits = np.array([info.smallest_subnormal, info.tiny, info.eps, info.max], "float64")
    places = [
        0,
        0.5,
        1,
        2,
        3,
        4,
        6,
        9,
        18,
        38,
        132.5,
        176,
        753.5,
        1418,
        0.5**0.5,
        2**0.5 - 1,
        1 - 0.5**0.5,
        np.log(2) / 2,
    ]
    places += [2.0**52, 2.0**80, 2.0**108]
    centres = np.array([*places, *limits, *np.log(limits), np.log(limits[0]) - np.log(2), np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        near = np.concatenate([centres, np.nextafter(centres, np.inf), np.nextafter(centres, -np.inf)])
    return np.concatenate([near, -near])


def samples(dtype, count, seed=0):
    """Any bit pattern; magnitudes where results vary; values near 1 and -1; subnormals."""
    rng = np.random.default_rng(seed)
    signs = rng.choice([-1, 1], count)
    reach = -np.log(float(np.finfo(dtype).smallest_subnormal)) + 2
    ordinary = [
        signs * 2.0 ** rng.uniform(-12, 5, count),
        rng.uniform(-reach, reach, count),
        signs + rng.choice([-1, 1], count) * 2.0 ** rng.uniform(-np.finfo(dtype).nmant, 0, count),
        signs * float(np.finfo(dtype).tiny) * 2.0 ** rng.uniform(-np.finfo(dtype).nmant, 2, count),
    ]
    patterns = np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)
    return np.concatenate([landmarks(dtype), patterns, np.concatenate(ordinary).astype(dtype)])


def errors_in_ulp(found, truth):
    """Against a float64 truth. NaN must match, and infinity counts as the number after the largest."""
    info = np.finfo(found.dtype)
    assert np.array_equal(np.isnan(found), np.isnan(truth))
    beyond = 2.0**info.maxexp
    found, truth = (np.clip(np.nan_to_num(values.astype("float64")), -beyond, beyond) for values in (found, truth))
    unit = np.ldexp(1.0, np.clip(np.frexp(truth)[1], info.minexp + 1, info.maxexp) - info.nmant - 1)
    return np.abs(found - truth) / np.where(truth == 0, float(info.smallest_subnormal), unit)


@pytest.mark.parametrize("name", TRUTHS)
@np.errstate(all="ignore")
def test_float32_against_float64(evaluate, name):
    x = samples("float32", 100_000)
    errors = errors_in_ulp(evaluate(name, x), TRUTHS[name](x.astype("float64")))
    assert errors.max() <= 4, x[errors.argmax()]


@pytest.mark.parametrize("name", [name for name in TRUTHS if name not in LEFT_TO_LIBM])
@np.errstate(all="ignore")
def test_float64_against_mpmath(evaluate, name):
    x = samples("float64", 1000)
    found, rounded = evaluate(name, x), TRUTHS[name](x)
    finite = np.isfinite(rounded)
    assert np.array_equal(found[~finite], rounded[~finite], equal_nan=True)
    units = np.spacing(np.abs(rounded))
    with mpmath.workprec(100):
        for value, result, unit in zip(*(array[finite].tolist() for array in (x, found, units)), strict=True):
            argument = value if name.startswith("log") else min(max(value, -2000), 2000)  # mpmath is slow beyond
            assert abs(result - getattr(mpmath, name)(argument)) <= 4 * mpmath.mpf(unit), value


@pytest.mark.parametrize("name, suffix", UNARY)
@np.errstate(all="ignore")
def test_special_values_are_exact(evaluate, name, suffix):
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan] * 9, DTYPES[suffix])
    found, truth = evaluate(name, x), TRUTHS[name](x)
    assert list(map(repr, found)) == list(map(repr, truth))  # tells -0 from 0


@pytest.mark.parametrize("name, suffix", UNARY)
def test_a_value_has_the_same_result_in_a_vector_and_alone(evaluate, name, suffix):
    x = samples(DTYPES[suffix], 50)
    alone = np.concatenate([evaluate(name, x[index : index + 1]) for index in range(x.size)])
    assert np.array_equal(evaluate(name, x), alone, equal_nan=True)


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_float32_sines_where_the_reduction_cancels(evaluate, name):
    """In each binade, the floats nearest to multiples of pi / 2 come from the convergents of a continued fraction."""
    x = []
    with mpmath.workprec(300):
        for exponent in range(-23, 105):
            rest, previous, denominator = mpmath.frac(mpmath.ldexp(2 / mpmath.pi, exponent)), 0, 1
            while denominator < 2**24:
                x.append(denominator * 2.0**exponent)
                previous, denominator, rest = denominator, int(1 / rest) * denominator + previous, mpmath.frac(1 / rest)
    x = np.array(x)
    truth = TRUTHS[name](x)
    assert np.abs(truth).min() < 1e-8
    found = evaluate(name, x.astype("float32"))
    assert errors_in_ulp(found, truth).max() <= 4 and np.abs(found).max() == 1


def test_plain_loops_are_vectorised(compiler):
    if compiler.vector_bits < 256 and platform.machine() == "x86_64":
        pytest.skip("SSE lacks some of the instructions")
    names = [name for name in LOOPS if name not in LEFT_TO_LIBM]
    source = HEADERS + '#line 1 "loops.c"\n' + "\n".join(LOOPS[name] for name in names)
    remarks = "-fopt-info-vec-optimized" if compiler.version.startswith("gcc") else "-Rpass=loop-vectorize"
    command = [*compiler.command, *compiler.program_flags, remarks, "-S", "-o", "-", "-x", "c", "-"]
    report = subprocess.run(command, input=source, capture_output=True, text=True, check=True).stderr
    lines = re.findall(r"loops\.c:(\d+):.*(?:loop vectorized|vectorized loop)", report)
    assert {names[int(line) - 1] for line in lines} == set(names)
