"""Derives the polynomials of the C maths routines.

`python tests/runtime/fit_maths.py` writes backends/c/maths/fits.h. With `--print` it prints the polynomials of
native/maths.h, lowest power first, and the pieces of pi.

Each is a weighted minimax fit (Lawson's iteration). The coefficients are rounded one at a time, and the rest are
fitted again to what remains, computed by mpmath.
"""

import sys
from pathlib import Path

import mpmath as mp
import numpy as np


def minimax(basis, target):
    emphasis = np.ones(len(target))
    for _ in range(100):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(basis * root[:, None], target * root, rcond=None)[0]
        emphasis *= np.abs(basis @ solution - target) + 1e-300
        emphasis /= emphasis.max()
    return solution


def fit(name, dtype, function, weight, low, high, terms, leading=()):
    """Minimises the largest |weight * (polynomial - function)| on [low, high], with `leading` coefficients given."""
    points = (low + high) / 2 + (high - low) / 2 * np.cos(np.linspace(0, np.pi, 400))
    values = [function(mp.mpf(x)) for x in points]
    weights = np.array([float(weight(mp.mpf(x))) for x in points])
    basis = weights[:, None] * points[:, None] ** np.arange(terms)
    scales = np.abs(basis).max(axis=0)
    basis /= scales
    powers = [[mp.mpf(x) ** i for i in range(terms)] for x in points]
    coefficients = np.zeros(terms)
    coefficients[: len(leading)] = leading

    def residual():
        polynomial = [mp.mpf(c) for c in coefficients]
        fitted = [mp.fdot(polynomial, row) for row in powers]
        return weights * np.array([float(value - guess) for value, guess in zip(values, fitted, strict=True)])

    for first in [len(leading), *range(len(leading), terms)]:
        coefficients[first:] += minimax(basis[:, first:], residual()) / scales[first:]
        coefficients[first] = dtype(coefficients[first])
    print(f"{name} (error {np.abs(residual()).max():.2g}):", ", ".join(str(dtype(c)) for c in coefficients))
    return [str(dtype(c)) + "f" * (dtype is np.float32) for c in coefficients]


def relative(function):
    return function, lambda x: 1 / function(x)


def pieces_of_inverse_pi():
    """For each range of sg_sinef: two pieces of 28 bits of 1 / pi, and all that follows them."""
    with mp.workprec(300):
        rests = [mp.ldexp(mp.frac(mp.ldexp(1 / mp.pi, bits)), -bits) for bits in range(0, 6 * 28, 28)]
        for first, second, third in zip(rests, rests[1:], rests[2:], strict=False):
            print("1 / pi:", ", ".join(float(piece).hex() for piece in (first - second, second - third, third)))


def pieces_of_half_pi():
    """For sg_quadrant: three pieces of 27 bits, and the rest."""
    rest = mp.pi(dps=80) / 2
    for bits in (27, 27, 27, 53):
        piece = mp.fadd(rest, 0, prec=bits)
        rest -= piece
        print("pi / 2:", float(piece).hex())


def as_c(name, suffix, coefficients):
    """Horner's rule. A long polynomial's high terms go in two chains, even and odd, which halves the latency."""
    kind, fma, lines = "f32" if suffix else "f64", "SG_FMA" + suffix.upper(), []

    def chain(target, variable, numbers):
        for start in range(0, len(numbers), 3):
            text = target
            for number in numbers[start : start + 3]:
                text = f"{fma}({text}, {variable}, {number})"
            lines.append(f"{target} = {text};")

    first, *rest = coefficients[::-1]
    if len(rest) < 10:
        lines.append(f"{kind} p = {first};")
    else:
        high, rest = [first, *rest[:-3]], rest[-3:]
        odd, even = high[len(high) % 2 :: 2], high[1 - len(high) % 2 :: 2]
        lines.append(f"{kind} square = x * x, odd = {odd[0]}, p = {even[0]};")
        chain("odd", "square", odd[1:])
        chain("p", "square", even[1:])
        lines.append(f"p = {fma}(odd, x, p);")
    chain("p", "x", rest)
    return "\n    ".join([f"SG_INLINE {kind} sg_{name}_fit{suffix}({kind} x) {{", *lines, "return p;"]) + "\n}\n"


def fits():
    """By name: the terms in float32 and in float64, the function, the weight of its error, and the interval."""
    root, sqrt, tiny = mp.findroot(mp.digamma, 1.46), mp.sqrt, 1e-9

    def erfcx(t):
        a = (1 + 2 * t) / (0.5 - t)
        return (a + 2) * mp.hyperu(0.5, 0.5, a * a) / sqrt(mp.pi) if a > 20 else (a + 2) * mp.exp(a * a) * mp.erfc(a)

    def gammaln(v):
        x = 1.5 * (1 + v) / (1 - v)
        return mp.loggamma(x) / (x - 1) / (x - 2)

    def stirling(w):
        x = 1 / sqrt(w)
        return (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x

    def psi(v):
        x = (1.25 + 3.25 * v) / (1 - v)
        return (x * mp.digamma(x + 1) - 1) / (x - root)

    def atanh_tail(z):
        return (2 * mp.atanh(sqrt(z)) / sqrt(z) - 2) / z

    return {
        "erfcx": (11, 27, *relative(erfcx), -0.5, 0.5 - 2.0**-50),
        "log": (3, 7, atanh_tail, lambda z: z / 2, tiny, 0.02944),
        "gammaln": (12, 27, *relative(gammaln), -0.5, 0.4546),
        "stirling": (3, 8, stirling, sqrt, tiny, 1 / 16),
        "psi": (11, 24, *relative(psi), -0.3847, 0.3794),
        "psi_tail": (3, 9, lambda w: (mp.digamma(w**-0.5) + mp.log(w) / 2 + sqrt(w) / 2) / w, abs, tiny, 1 / 16),
        "tri_gamma": (7, 20, *relative(lambda t: mp.psi(1, 1 / (t + 0.25)) / (t + 0.25)), tiny - 0.25, 0.25),
        "sin": (0, 6, lambda z: (mp.sinc(sqrt(z)) - 1) / z, abs, tiny, 0.617),
        "cos": (0, 6, lambda z: (mp.cos(sqrt(z)) - 1 + z / 2) / z**2, lambda z: z * z, tiny, 0.617),
        "arctan": (5, 12, lambda z: (mp.atan(sqrt(z)) / sqrt(z) - 1) / z, abs, tiny, 0.25),
        "short_log": (0, 5, *relative(lambda z: 2 + z * atanh_tail(z)), tiny, 0.02944),
        "short_exp": (0, 8, *relative(mp.exp), -0.3467, 0.3467),
        "long_log": (0, 7, lambda z: (atanh_tail(z) - mp.mpf(2) / 3) / z, lambda z: z * z / 2, tiny, 0.02944),
        "long_exp": (0, 11, lambda r: (mp.expm1(r) - r) / r**2, lambda r: r * r, -0.3467, 0.3467),
    }


def write_fits():
    parts = ["/* Written by tests/runtime/fit_maths.py, which says what each polynomial fits. Do not edit. */\n"]
    for name, (short, long, *problem) in fits().items():
        for suffix, dtype, terms in (("f", np.float32, short), ("", np.float64, long)):
            if terms:
                parts.append(as_c(name, suffix, fit(name + suffix, dtype, *problem, terms)))
    (Path(__file__).parents[2] / "symgraph/backends/c/maths/fits.h").write_text("\n".join(parts))


def print_fits():
    reach = 0.3467  # log(2) / 2, and a little for the rounding of the reduction
    fit("expf", np.float32, *relative(mp.exp), -reach, reach, 6, [1])
    fit("exp", np.float64, *relative(mp.exp), -reach, reach, 12, [1, 1])
    fit("expm1f", np.float32, *relative(lambda r: mp.expm1(r) / r), -reach, reach, 6, [1])
    fit("expm1", np.float64, *relative(lambda r: mp.expm1(r) / r), -reach, reach, 11, [1])
    fit("logf", np.float32, *relative(lambda f: mp.log1p(f) / f), -0.293, 0.4143, 9, [1])
    fit("log", np.float64, lambda z: (2 * mp.atanh(z**0.5) / z**0.5 - 2) / z, lambda z: z / 2, 1e-9, 0.02944, 7)
    fit("erff near", np.float32, *relative(lambda z: mp.erf(z**0.5) / z**0.5), 1e-9, 1, 6)
    fit("erff far", np.float32, lambda a: mp.log(mp.erfc(a + 1)), lambda a: mp.erfc(a + 1), 0, 3, 7)
    fit("erf near", np.float64, *relative(lambda z: mp.erf(z**0.5) / z**0.5), 1e-9, 1, 12)
    fit("erf far", np.float64, lambda a: mp.log(mp.erfc(a + 1)), lambda a: mp.erfc(a + 1), 0, 5, 17)
    fit("sinf", np.float64, *relative(lambda z: mp.sinpi(z**0.5) / z**0.5), 1e-9, 0.25, 5)
    pieces_of_inverse_pi()
    pieces_of_half_pi()


if __name__ == "__main__":
    mp.mp.dps = 50
    print_fits() if "--print" in sys.argv else write_fits()
