"""Derives the polynomials in native/maths.h: `python tests/runtime/fit_maths.py` prints them, lowest power first.

Each is a weighted minimax fit (Lawson's iteration). The coefficients are rounded one at a time, and the rest are
fitted again to what remains, computed by mpmath.
"""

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
    coefficients = np.zeros(terms)
    coefficients[: len(leading)] = leading

    def residual():
        polynomial = [mp.mpf(c) for c in coefficients]
        fitted = [mp.fsum(c * mp.mpf(x) ** i for i, c in enumerate(polynomial)) for x in points]
        return weights * np.array([float(value - guess) for value, guess in zip(values, fitted, strict=True)])

    for first in [len(leading), *range(len(leading), terms)]:
        coefficients[first:] += minimax(basis[:, first:], residual()) / scales[first:]
        coefficients[first] = dtype(coefficients[first])
    print(f"{name} (error {np.abs(residual()).max():.2g}):", ", ".join(str(dtype(c)) for c in coefficients))


def relative(function):
    return function, lambda x: 1 / function(x)


def pieces_of_inverse_pi():
    """For each range of sg_sinef: two pieces of 28 bits of 1 / pi, and all that follows them."""
    with mp.workprec(300):
        rests = [mp.ldexp(mp.frac(mp.ldexp(1 / mp.pi, bits)), -bits) for bits in range(0, 6 * 28, 28)]
        for first, second, third in zip(rests, rests[1:], rests[2:], strict=False):
            print("1 / pi:", ", ".join(float(piece).hex() for piece in (first - second, second - third, third)))


def main():
    mp.mp.dps = 40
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


if __name__ == "__main__":
    main()
