"""Compares a formula's value and gradients, rewritten and as written, with the truth from mpmath.

Run this file with a range of seeds for a longer sweep than the tests make: `python -m stability.comparison 0 2000`.
"""

import itertools
import random
import re
import sys
from typing import NamedTuple

import mpmath as mp
import numpy as np
from stability.formulas import EXACT, EXACT_SCALARS, symbolic, to_exact, weights_for

import symgraph
import symgraph.tensor as T

FEW = 8  # roundings


class NoTruth(Exception):
    """The formula is not real at this point, or leaves even mpmath's reach."""


def _checked(name, function):
    grows = name in "exp expm1 exp2 sigmoid softplus sinh cosh tanh erfc gamma cos i0 i1 gammaln".split()

    def apply(x):
        if isinstance(x, mp.mpc) or (grows and abs(x) > (60 if name == "erfc" else 1e5)):
            raise NoTruth
        return function(x)

    return np.frompyfunc(apply, 1, 1)


_SCALARS = {**EXACT_SCALARS, "i0": EXACT["i0"], "i1": EXACT["i1"], "gammaln": lambda x: mp.log(abs(mp.gamma(x)))}
_NAMES = {**EXACT, **{name: _checked(name, function) for name, function in _SCALARS.items()}}


def truths(formula, inputs, digits):
    """The value, and the gradient of its weighted sum for each input. Also the size that each is judged by.

    A gradient sums over the value's elements and the input's occurrences, and is no more exact than those terms.
    """
    places = []

    def numbered(match):
        places.append((match[0], f"{match[0]}{len(places)}"))
        return places[-1][1]

    code = compile(re.sub(rf"\b({'|'.join(inputs)})\b", numbered, formula), "<formula>", "eval")

    def value_at(point):
        try:
            value = np.asarray(eval(code, {**_NAMES, **point}), object)
        except (ZeroDivisionError, TypeError, ValueError, OverflowError) as error:  # poles and complex roots
            raise NoTruth from error
        if any(isinstance(x, mp.mpc) or not mp.isfinite(x) or (x and abs(mp.mag(x)) > 1e6) for x in value.flat):
            raise NoTruth
        return value

    with mp.workdps(digits):
        point = {place: np.asarray(to_exact(inputs[name]), object) for name, place in places}
        value = value_at(point)
        results, sizes = [value.astype(float)], [np.abs(value.astype(float))]
        for name, given in inputs.items():
            slopes, size = np.zeros(given.shape, object), np.zeros(given.shape, object)
            own = [place for written, place in places if written == name]
            for place, index in itertools.product(own, np.ndindex(given.shape)):
                x = point[place]
                moved = x.copy()
                step = mp.mpf(10) ** -25 * (min(abs(x[index]), 1) or mp.mpf(10) ** (-digits // 2))
                moved[index] += step
                shares = np.ravel((value_at({**point, place: moved}) - value) * weights_for(value) / step)
                slopes[index] += sum(shares)
                size[index] += sum(map(abs, shares))
            results.append(slopes.astype(float))
            sizes.append(size.astype(float))
    return results, sizes


def compiled(formula, inputs, dtype, optimizer):
    variables, value = symbolic(formula, inputs, dtype)
    with symgraph.config.change_flags(floatX=dtype, cc=""):
        weights = (1 + T.arange(value.size) % 3).astype(dtype).reshape(value.shape, ndim=value.ndim) / 2
        slopes = T.grad((value * weights).sum(), variables, disconnected_inputs="ignore")
        mode = symgraph.Mode(optimizer=optimizer)
        function = symgraph.function(variables, [value, *slopes], mode=mode, on_unused_input="ignore")
    return lambda point: [np.asarray(result, "float64") for result in function(*point.values())]


class Loss(NamedTuple):
    roundings: float  # the rewritten error, in units of the truth's last place
    label: str
    truth: float
    written: float
    rewritten: float
    point: dict


def losses(formula, points, dtype, must_judge=False):
    """Where the rewritten result is further from the truth than the written one, beyond a few roundings.

    A written result can be exact by luck. So its error is taken as the largest over the point and a few close by.
    """
    limits, found = np.finfo(dtype), []
    eps, tiny, digits = float(limits.eps), float(limits.tiny), 170 if dtype == "float32" else 800
    points = [{name: np.asarray(value, dtype) for name, value in point.items()} for point in points]
    written, rewritten = (compiled(formula, points[0], dtype, optimizer) for optimizer in ("None", "fast_run"))

    def excesses(point, luck):
        exact, sizes = truths(formula, point, digits)
        before, after = written(point), rewritten(point)
        errors = [np.nan_to_num(np.abs(b - e), nan=np.inf, posinf=np.inf) for b, e in zip(before, exact, strict=True)]
        for position, (truth, size, error) in enumerate(zip(exact, sizes, errors, strict=True)):
            unit = eps * size + tiny
            allowed = FEW * unit + 4 * np.maximum(error, luck[position] if luck else 0)
            is_worse = (size < float(limits.max) / 4) & np.isfinite(allowed) & np.isfinite(before[0]).all()
            is_worse &= (error < size / 2) | (error == 0)  # with no digit right as written, there is none to lose
            is_worse &= ~(np.abs(after[position] - truth) <= allowed)
            for index in map(tuple, np.argwhere(is_worse)):
                triple = [float(results[position][index]) for results in (exact, before, after)]
                label = f"{['value', *point][position]}{list(map(int, index))}"
                roundings = np.nan_to_num(abs(triple[2] - triple[0]) / unit[index], nan=np.inf)
                yield Loss(float(roundings), label, *triple, {name: x.tolist() for name, x in point.items()})

    def errors_near(point, rng):
        near = {name: np.asarray(x * (1 + rng.uniform(-1e-3, 1e-3, x.shape)), dtype) for name, x in point.items()}
        return [np.abs(b - e) for b, e in zip(written(near), truths(formula, near, digits)[0], strict=True)]

    for point in points:
        try:
            with np.errstate(all="ignore"):
                if any(excesses(point, None)):
                    rng = np.random.default_rng(0)
                    nearby = [errors_near(point, rng) for _ in range(4)]
                    found += excesses(point, [np.max(errors, axis=0) for errors in zip(*nearby, strict=True)])
        except NoTruth:
            if must_judge:
                raise
    return sorted(found, key=lambda loss: -loss.roundings)


FUNCTIONS = "exp exp exp sigmoid sigmoid log log log softplus tanh cosh sinh erf erfc expm1 log1p sqrt sqr cos".split()
# Each @ is an operand of its own. Every $ in a pattern is the same operand.
PATTERNS = [
    *(f"{name}(@)" for name in [*FUNCTIONS, "arctanh", "arccos"]),
    *["(@ + @)", "(@ - @)", "(@ * @)", "(@ * @)", "(@ / @)", "(@ / @)", "(1 - @)", "(1 - @)", "(@ + 1)", "(@ - 1)"],
    *["(-@)", "(3 * @)", "(0.5 + @)", "(1 / @)", "(@ ** 2)", "(@ ** 1.5)", "(@ ** -0.5)", "(@ ** 9)", "(2 ** @)"],
    *["(@ ** sigmoid(y))", "maximum(@, @)", "softmax(@)", "cumsum(@)", "cumprod(@)", "dot(@, m)", "dot(@, exp(m))"],
    *["dot(stack([@, @]), m)[1]", "dot(stack([@, @]), exp(m))[0]", "concatenate([@, @])[1:3]", "switch(y > 0, @, @)"],
    *[f"{name}(@, keepdims=True)" for name in ("sum", "sum", "mean", "prod")],
    *["i0(@)", "i1(@)", "(gammaln(@ + y) - gammaln(y))", "(gammaln(@) - log(@))", "(@ * (y > 0))", "(@ * (x < 1) * @)"],
    *["(1 - 0.5 ** @)", "(1 - exp(logsoftmax(@)))", "sqrt(@ ** 2 + y ** 2)"],
    *["($ / ($ + @))", "($ / sum($, keepdims=True))", "($ * w / sum($, keepdims=True))", "(dot($, m) / sum($))"],
]
LEAVES = ["x", "y", "w", "exp(x)", "exp(y)", "sigmoid(x)", "(w * exp(x))"]


def random_formula(rng, depth):
    if depth == 0:
        return rng.choice(LEAVES)
    pattern = rng.choice(PATTERNS)
    if "$" in pattern:
        pattern = pattern.replace("$", random_formula(rng, depth - 1))
    first, *rest = pattern.split("@")
    return first + "".join(random_formula(rng, rng.choice([depth - 1, depth - 1, 0])) + text for text in rest)


def random_points(rng, formula, dtype):
    """Moderate, saturating, widely spread, tiny and huge inputs. Weights may be zero."""
    reach = float(np.log(np.finfo(dtype).max))
    draws = {
        "moderate": lambda shape: rng.uniform(-3, 3, shape),
        "saturating": lambda shape: rng.uniform(-20, 20, shape),
        "spread": lambda shape: rng.uniform(-reach, reach, shape) * rng.choice([0.3, 0.95]),
        "tiny": lambda shape: np.exp(rng.uniform(-reach / 2, -3, shape)) * rng.choice([-1, 1, 1], shape),
        "any": lambda shape: np.exp(rng.uniform(-reach, reach, shape) * 0.9) * rng.choice([-1, 0, 1, 1, 1], shape),
    }
    names = sorted(set(re.findall(r"\b[xywm]\b", formula)))
    for kind in ["moderate", "saturating", "saturating", "spread", "spread", "tiny"]:
        kinds = {name: rng.choice(["moderate", "any"]) if name == "w" else kind for name in names}
        point = {name: draws[kinds[name]]((2, 2) if name == "m" else (2,)) for name in names}
        if "m" in point and rng.random() < 0.5:
            point["m"] = np.abs(point["m"]) * np.eye(2)
        yield point


def sweep(seed):
    rng, dtype = random.Random(seed), "float64" if seed % 4 == 3 else "float32"
    formula = rng.choice(["log(@)", "@", "@", "(@ / exp(y))"]).replace(
        "@", random_formula(rng, rng.choice([1, 2, 2, 3]))
    )
    formula = (
        re.sub(r"keepdims=True\)", "keepdims=True).repeat(2)", formula) if re.search("dot|concat", formula) else formula
    )
    return formula, dtype, losses(formula, random_points(np.random.default_rng(seed), formula, dtype), dtype)


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        formula, dtype, found = sweep(seed)
        if found:
            worst = found[0]
            numbers = f"{worst.truth:.9g}, written {worst.written:.9g}, rewritten {worst.rewritten:.9g}"
            print(f"{worst.roundings:.3g} seed {seed} {dtype} {formula}: {worst.label} is {numbers} at {worst.point}")
