"""Evaluates one formula, given as text, with symgraph and with mpmath."""

import builtins
import functools

import mpmath as mp
import numpy as np

import symgraph
import symgraph.tensor as T

DIGITS = 700
EXACT_SCALARS = {
    **{name: getattr(mp, name) for name in "exp expm1 log1p sin cos sinh cosh tanh erf erfc gamma log10 sqrt".split()},
    "log": mp.log,
    "log2": lambda x: mp.log(x, 2),
    "exp2": lambda x: mp.mpf(2) ** x,
    "arctanh": mp.atanh,
    "arcsinh": mp.asinh,
    "arcsin": mp.asin,
    "arccos": mp.acos,
    "arccosh": mp.acosh,
    "sqr": lambda x: x * x,
    "inv": lambda x: 1 / x,
    "sigmoid": lambda x: 1 / (1 + mp.exp(-x)),
    "softplus": lambda x: mp.log1p(mp.exp(x)),
}


def _exact_softmax(x):
    raised = EXACT["exp"](x)
    return raised / raised.sum(-1, keepdims=True)


def _exact_mean(x, axis=None, keepdims=False):
    return np.sum(x, axis, keepdims=keepdims) / (x.size // np.sum(x, axis, keepdims=True).size)


def _exact_scan(step, xs, start):
    states = [start]
    for x in xs:
        states.append(step(x, states[-1]))
    return np.array(states[1:], object)


def _exact_assign(x, index, value):
    result = x.copy()
    result[index] = value
    return result


BESSEL = {
    "iv": mp.besseli,
    "ive": lambda v, x: mp.besseli(v, x) * mp.exp(-abs(x)),
    "kve": lambda v, x: mp.besselk(v, x) * mp.exp(x),
}
EXACT = {
    **{name: np.frompyfunc(function, 2, 1) for name, function in BESSEL.items()},
    "i0": np.frompyfunc(lambda x: mp.besseli(0, x), 1, 1),
    "i1": np.frompyfunc(lambda x: mp.besseli(1, x), 1, 1),
    "gammaln": np.frompyfunc(mp.loggamma, 1, 1),
    "det": lambda a: mp.det(mp.matrix(a.tolist())),
    "logsoftmax": lambda x: EXACT["log"](_exact_softmax(x)),
    "logsumexp": lambda x, axis=None, keepdims=False: EXACT["log"](EXACT["exp"](x).sum(axis, keepdims=keepdims)),
    "isnan": lambda x: np.isnan(np.asarray(x, float)),
    **{name: np.frompyfunc(function, 1, 1) for name, function in EXACT_SCALARS.items()},
    **{name: getattr(np, name) for name in "sum prod max min cumsum cumprod dot maximum minimum concatenate".split()},
    **{name: getattr(np, name) for name in "stack arange clip ones_like eye tri tril".split()},
    "mean": _exact_mean,
    "softmax": _exact_softmax,
    "switch": np.where,
    "cast": lambda x, dtype: x,
    "map": lambda step, xs: np.array([step(x) for x in xs], object),
    "scan": _exact_scan,
    "assign": _exact_assign,
}
SYMBOLIC = {
    **{name: getattr(T.nnet if name in ("sigmoid", "softplus") else T, name, None) for name in EXACT},
    "softmax": lambda x: symgraph.ops.normalizers.softmax(x),
    "logsoftmax": lambda x: symgraph.ops.normalizers.log_softmax(x),
    "det": T.nlinalg.det,
    "assign": lambda x, index, value: T.set_subtensor(x[index], value),
    "map": lambda step, xs: symgraph.map(step, xs)[0],
    "scan": lambda step, xs, start: symgraph.scan(step, xs, start)[0],
}


def symbolic(formula, inputs, dtype):
    """The input variables and the formula's result."""
    variables = {name: T.TensorType(dtype, [False] * np.ndim(value))(name) for name, value in inputs.items()}
    with symgraph.config.change_flags(floatX=dtype):
        return list(variables.values()), eval(formula, {**SYMBOLIC, **variables})


def exact(formula, inputs):
    return np.asarray(eval(_compiled(formula), {**EXACT, **inputs}), object)


@functools.cache
def _compiled(formula):
    return builtins.compile(formula, "<formula>", "eval")


def to_exact(value):
    return np.frompyfunc(lambda x: mp.mpf(float(x)), 1, 1)(value)


def weights_for(value):
    """Unequal weights, so that a gradient is not trivially 0 as that of the sum of a softmax is."""
    return (1 + np.arange(np.size(value)) % 3).reshape(np.shape(value)) / 2


def true_results(formula, inputs, order, digits=DIGITS):
    """The value; the gradient of its weighted sum for each input; and the first input's weighted Hessian rows."""
    with mp.workdps(digits):
        point = {name: to_exact(value) for name, value in inputs.items()}
        value = exact(formula, point)

        def cost(at):
            return np.sum(exact(formula, at) * weights_for(value))

        def slope(function, name, index):
            x = np.array(point[name], object)[index]
            step = mp.mpf(10) ** -40 * (builtins.min(abs(x), 1) or mp.mpf(10) ** -20) * builtins.max(1, abs(x) / 1e6)

            def nudged(at, amount):
                moved = np.array(at[name], object)
                moved[index] += amount
                return {**at, name: moved[()]}

            return lambda at: (function(nudged(at, step)) - function(nudged(at, -step))) / (2 * step)

        def gradient(function, name):
            shape = np.shape(inputs[name])
            return np.reshape([float(slope(function, name, index)(point)) for index in np.ndindex(shape)], shape)

        results = [value.astype(float), *(gradient(cost, name) for name in inputs if order >= 1)]
        if order >= 2:
            first = next(iter(inputs))
            direction = weights_for(inputs[first])
            slopes = [(direction[index], slope(cost, first, index)) for index in np.ndindex(direction.shape)]
            results.append(gradient(lambda at: builtins.sum(w * along(at) for w, along in slopes), first))
        return results


def computed_results(formula, inputs, dtype, order, mode=None):
    """What `true_results` gives, by symgraph."""
    variables, value = symbolic(formula, inputs, dtype)
    arguments = [np.asarray(given, dtype) for given in inputs.values()]
    with symgraph.config.change_flags(floatX=dtype, cc=""):
        outputs = [value]
        if order >= 1:
            weights = weights_for(symgraph.function(variables, value, mode=mode)(*arguments)).astype(dtype)
            outputs += T.grad((value * weights).sum(), variables, disconnected_inputs="ignore")
        if order >= 2:
            along = (outputs[1] * weights_for(arguments[0]).astype(dtype)).sum()
            outputs.append(T.grad(along, variables[0], disconnected_inputs="ignore"))
        return symgraph.function(variables, outputs, mode=mode)(*arguments)


def assert_right(formula, inputs, dtype="float32", atol=1e-6, order=2, mode=None, digits=DIGITS):
    """Three digits in float32 and nine in float64, wherever the truth fits the dtype.

    `atol` is for the value and the gradient. A second derivative may always be off by what rounds away beside them.
    """
    inputs = {name: np.asarray(value, dtype) for name, value in inputs.items()}
    truths, results = (
        true_results(formula, inputs, order, digits),
        computed_results(formula, inputs, dtype, order, mode),
    )
    labels = ["value", *(f"gradient for {name}" for name in inputs), "second derivative"]
    limits, shrink = np.finfo(dtype), 1 if dtype == "float32" else 1e-6
    for label, truth, result in zip(labels, truths, results, strict=False):
        assert result.shape == truth.shape, label
        fits = np.abs(truth) < limits.max
        floor = 1e-5 * builtins.max(1, np.abs(truths[1]).max()) if label == labels[-1] else atol
        tolerance = {"rtol": 1e-3 * shrink, "atol": floor * shrink + float(limits.tiny)}
        np.testing.assert_allclose(result[fits], truth[fits], **tolerance, equal_nan=False, err_msg=label)
