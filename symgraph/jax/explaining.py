"""From a call of a JAX function to the guard's report."""

import contextlib
import functools
import inspect
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

import symgraph
from symgraph.guard import Given, Report, Result, Vocabulary, explain_call, recorded
from symgraph.jax.importing import Importer, to_numpy, type_of
from symgraph.jax.primitives import ACCUMULATIONS, MOVEMENTS, RULES
from symgraph.jax.tracing import trace

Returned = TypeVar("Returned")
_FUNCTIONS = {
    **{"switch": "jnp.where", "eq": "_0 == _1", "neq": "_0 != _1", "sqr": "jnp.square", "sgn": "jnp.sign"},
    **{f"nnet.{name}": f"jax.nn.{name}" for name in ("softmax", "softplus", "sigmoid", "relu")},
    **{f"nlinalg.{name}": f"jnp.linalg.{name}" for name in ("slogdet", "pinv")},
    **{name: f"jax.scipy.special.{name}" for name in ("gammaln", "erf", "erfc", "erfinv", "logsumexp")},
    **{"nnet.logsoftmax": "jax.nn.log_softmax", "log1mexp": "jnp.log(-jnp.expm1(_0))"},
}
_LOOP = "Scale down what every step multiplies by, or bound it. A wider dtype would only postpone the overflow."
_GIVEN = (
    "If an earlier step computed {name}, the fault is in that step, though its loss may have been finite: run every "
    "step through `symgraph.jax.checked`. If it is data, check where it is loaded, and drop or replace such values."
)
_MASKED_ROW = (
    "If the whole row is masked, as a padded query's is, mask with a large finite number and leave that row out of the "
    "result. Otherwise find out why its scores overflow."
)
_SELECT_TWICE = "Select the argument as well as the result, as in `jnp.where(keep, f(jnp.where(keep, x, 1)), 0)`."
_VOCABULARY = Vocabulary("JAX", "jnp", _FUNCTIONS, advice={"loop": _LOOP, "bad data": _GIVEN, "infinite data": _GIVEN})
# What the graph does not show of JAX's own functions, by a primitive on the blamed line and a cause in the report.
_NOTES = {
    ("gather", "written"): "JAX fills with NaN where an index is out of bounds.",
    ("reduce_max", "infinity"): "The row's maximum is infinite too. With a mask of -inf, the whole row is masked.",
    ("lu", "singular"): "Those rows are of the matrix's LU factors, where a 0 on the diagonal shows dependent rows.",
    ("eigh", "singular gradient"): "The derivative divides by the differences between eigenvalues, and two are equal.",
}
_TINY = {"bfloat16": 2.0**-126, "float32": 2.0**-126, "float64": 2.0**-1022}
_FLUSHED = "XLA takes numbers below 1.2e-38 (2.2e-308 in float64) for 0. A product with a tiny factor stands for that."
_OWN = "It recurs only with XLA's own rounding, so JAX ran some steps itself."
# A note and the importer's options for each replay.
# Each is closer to XLA's own arithmetic than the last, and leaves the guard less to explain with.
_ATTEMPTS: list[tuple[list[str], dict[str, Any]]] = [
    ([], {}),
    ([_FLUSHED], {"flushes": True}),
    (["It recurs only if a * b + c is rounded once, as XLA does under jit."], {"flushes": True, "fuses": True}),
    ([_OWN], {"rules": {name: RULES[name] for name in RULES.keys() - ACCUMULATIONS}, "flushes": True}),
    ([_OWN], {"rules": MOVEMENTS}),
]


def _leaves(name: str, tree: Any) -> list[tuple[str, Any]]:
    return [(name + jax.tree_util.keystr(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray | np.floating) and leaf.dtype.kind in "biufcV")


def _arguments(fn: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """The leaves by name, in the order in which JAX flattens `(args, kwargs)`."""
    try:
        known = [p.name for p in inspect.signature(fn).parameters.values() if p.kind < p.VAR_POSITIONAL]
    except ValueError:
        known = []
    named = [(known[k] if k < len(known) else f"args[{k}]", value) for k, value in enumerate(args)]
    return dict(leaf for pair in [*named, *sorted(kwargs.items())] for leaf in _leaves(*pair))


def _is_donated(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.is_deleted()


def _is_written(old: Any, new: Any) -> bool:
    """Whether a call gave a leaf of an argument another value, as it does the weights of a Flax NNX model."""
    if new is old or not _is_array(new) or _is_donated(new):
        return False
    return not _is_array(old) or _is_donated(old) or not np.array_equal(to_numpy(old), to_numpy(new), equal_nan=True)


def _are_finite(arrays: Iterable[np.ndarray]) -> bool:
    return all(np.isfinite(x).all() for x in arrays)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report | None:
    """Run `fn(*args, **kwargs)` in JAX, and report where a NaN or an Inf in its result was born, and why.

    What it writes into its arguments, such as a Flax NNX model, counts as a result. Returns None if all is finite,
    unless `nanguard.precision` is set and finds lost digits. The function runs on copies, so the arguments stay as they
    were, even if it donates them.

    Parameters
    ----------
    fn
        A function that JAX can trace.
    *args, **kwargs
        Its arguments.
    """
    leaves = _arguments(fn, args, kwargs)
    written: list[str] | None = None  # the first call, on values, finds them
    arrays = {name: x for name, x in leaves.items() if _is_array(x)}
    floats = {name: x for name, x in leaves.items() if isinstance(x, float)}

    def call(names: Sequence[str], *values: Any) -> dict[str, Any]:
        nonlocal written
        given = leaves | dict(zip(names, values, strict=True))
        positional, keywords = jax.tree.structure((args, kwargs)).unflatten(given.values())
        results = dict(_leaves("result", fn(*positional, **keywords)))
        after = _arguments(fn, positional, keywords)
        if written is None:
            written = [name for name, x in after.items() if _is_written(leaves.get(name), x)]
        results |= {f"the new {name}": after[name] for name in written}
        return {label: x for label, x in results.items() if _is_array(x) or isinstance(x, float)}

    title = f"'{getattr(fn, '__name__', type(fn).__name__)}'"
    with jax.debug_nans(False), jax.debug_infs(False), np.errstate(all="ignore"):
        found = {k: to_numpy(x) for k, x in call(list(arrays), *(x.copy() for x in arrays.values())).items()}
        if _are_finite(found.values()) and not symgraph.config.nanguard.precision:
            return None
        for data in [arrays | floats, arrays] if floats else [arrays]:  # a Python float may be a static argument
            try:
                return _report(fn, trace(functools.partial(call, list(data)), list(data.values())), data, found, title)
            except Exception as error:
                if _are_finite(found.values()) and len(data) == len(arrays):
                    raise
                problem = f"It could not be imported, so it is one step ({type(error).__name__}: {error!s:.200})."
        given = [Given(type_of(jax.typeof(x))(name), to_numpy(x)) for name, x in arrays.items()]
        outputs = recorded(title, [entry.variable for entry in given], list(found.values()))
        results = list(map(Result, outputs, found.values(), found))
        return explain_call(given, results, _VOCABULARY, name=title, notes=[problem])


def checked(fn: Callable[..., Returned], /, *args: Any, **kwargs: Any) -> Returned:
    """Run `fn(*args, **kwargs)` and return its result, unless that or an argument that it wrote has a NaN or an Inf.

    A bad call is run again under `explain`, on the arguments as they were, and NanGuardError is raised.

    Parameters
    ----------
    fn
        A function that JAX can trace. If it donates its arguments, a bad call is stopped but not explained.
    *args, **kwargs
        Its arguments.
    """
    before, structure = jax.tree.flatten((args, kwargs))
    returned, old = fn(*args, **kwargs), set(map(id, before))
    new = [x for x in jax.tree.leaves((args, kwargs)) if id(x) not in old]
    is_finite = _all_finite(_inexact([returned, new]))
    if any(map(_is_donated, before)):
        problem = "It donates its arguments, so a bad call cannot be run again and explained. Drop donate_argnums."
        if not is_finite:
            raise FloatingPointError(f"The function gave a NaN or an Inf. {problem}")
        # An error would lose the result, which is now the only copy of the caller's state.
        warnings.warn(f"The function cannot be fully checked. {problem}", stacklevel=2)
    if is_finite:
        return returned
    positional, keywords = structure.unflatten(before)
    if (report := explain(fn, *positional, **keywords)) is not None:
        raise symgraph.NanGuardError(report)
    if _all_finite(_inexact(returned)) and not _all_finite(_inexact(before)):
        return returned  # an argument holds a mask of -inf, say, which jit has handed back unchanged
    raise FloatingPointError(
        "The function gave a NaN or an Inf, and did not when it was run again. Pass it all that changes as arguments."
    )


def _inexact(tree: Any) -> list[Any]:
    leaves = jax.tree.leaves(tree)
    return [x for x in leaves if isinstance(x, float) or (_is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact))]


@jax.jit
def _all_finite(arrays: Sequence[Any]) -> Any:
    return jnp.all(jnp.array([jnp.isfinite(x).all() for x in arrays]))


def _report(fn: Any, closed: Any, data: dict[str, Any], found: dict[str, Any], title: str) -> Report | None:
    is_bad = not _are_finite(found.values())
    for notes, options in _ATTEMPTS:
        importer = Importer(**options)
        outputs = dict(zip(sorted(found), importer.build(closed, list(data), list(data.values())), strict=True))
        results = [Result(outputs[label], value, label) for label, value in found.items()]
        # A bad loss is the best explanation of a bad gradient. JAX has dropped its value, so the replay judges it.
        dropped = [x for x in importer.losses if is_bad and x not in outputs.values()]
        results += [Result(x, np.zeros(()), "the loss") for x in dropped]
        given = [Given(x, value) if x.name else _captured(fn, x, value) for x, value in importer.inputs.items()]
        told = functools.partial(
            explain_call, given, results, vocabulary=_VOCABULARY, name=title, gradients=importer.gradients
        )
        if (report := told(notes=notes)) is None:
            return None
        is_flushed = any(0 < abs(x.value or 0) < _TINY.get(x.dtype, 0) for x in report.inputs)
        if "unreproduced" not in report.causes and not (is_bad and is_flushed and not notes):
            break
    else:
        return told(notes=["So is a run of its equations one by one in JAX. Compare it under jax.disable_jit()."])
    primitives = importer.primitives_at(*report.stack[0][:2]) if report.stack else ()
    more = [text for (name, cause), text in _NOTES.items() if name in primitives and cause in report.causes]
    advice = {"infinity": _MASKED_ROW} if _NOTES["reduce_max", "infinity"] in more else {}
    is_differentiated = report.phase == "gradient" or "jvp" in primitives
    if is_differentiated and "domain" in report.causes and _is_loss_finite(importer):
        more.append("The loss is finite, but a value that is selected away still gives the gradient 0 * nan.")
        advice["domain"] = _SELECT_TWICE
    widens = re.search(r"in float64(:|, with)|'(int|float)64'", " ".join(report.advice))
    if widens and not jax.config.read("jax_enable_x64"):
        more.append("For the remedy below, 64-bit types need jax.config.update('jax_enable_x64', True).")
    words = replace(_VOCABULARY, advice={**_VOCABULARY.advice, **advice})
    return told(vocabulary=words, notes=notes + more) if more else report


def _is_loss_finite(importer: Importer) -> bool:
    """Whether every loss is, though a gradient is not."""
    outputs, mode = [importer.losses, list(importer.gradients)], symgraph.Mode("py", None)
    runs = (symgraph.function(list(importer.inputs), some, mode, on_unused_input="ignore") for some in outputs)
    with contextlib.suppress(np.linalg.LinAlgError):
        return [_are_finite(run(*importer.inputs.values())) for run in runs] == [True, False]
    return False


def _captured(fn: Any, variable: Any, value: np.ndarray) -> Given:
    """An array that is no argument, under the name by which `fn`, or a function that it uses, knows it."""
    functions, variable.name = [inspect.unwrap(fn)], "constant"
    for seen in map(inspect.getclosurevars, filter(inspect.isfunction, functions)):
        for name, leaf in (pair for item in {**seen.globals, **seen.nonlocals}.items() for pair in _leaves(*item)):
            if _is_array(leaf) and leaf.shape == value.shape and np.array_equal(to_numpy(leaf), value, equal_nan=True):
                variable.name = name
            elif callable(leaf) and all(inspect.unwrap(leaf) is not other for other in functions):
                functions.append(inspect.unwrap(leaf))
    return Given(variable, value, "closed-over array")
