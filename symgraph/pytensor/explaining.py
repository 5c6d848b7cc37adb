"""Why a PyMC model's log-density, or its gradient, is not finite at a point."""

from __future__ import annotations

import contextlib
import functools
import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.mode import Mode
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.rewriting.basic import constant_folding

import symgraph
from symgraph.gradient import NullTypeGradError
from symgraph.guard import Report, Result, Vocabulary, explain_call
from symgraph.pytensor import tracing
from symgraph.pytensor.linker import SymgraphLinker, rewrite
from symgraph.pytensor.tracing import Element, Index, Run, first, is_bad

_VOCABULARY = Vocabulary(
    "PyTensor",
    "pt",
    {
        **{"nnet.softmax": "pt.special.softmax", "nnet.logsoftmax": "pt.special.log_softmax"},
        **{f"nlinalg.{name}": f"pt.linalg.{name}" for name in ("slogdet", "pinv")},
        **{"cholesky": "pt.linalg.cholesky", "solve": "pt.linalg.solve", "inverse": "pt.linalg.inv"},
        **{f"dtype.{name}": repr(name) for name in ("float32", "float64")},
    },
)
_MOST_SHOWN = 5
# `pm.sample` tries 11 starts for each chain, so it seldom fails unless most starts do.
_STARTS, _MOST_STARTS = 40, 30
# It does not test the gradient, and a chain that starts where that fails never moves.
_FEWEST_STUCK = 4
_JITTERED = (
    "The {} is finite at the initial point. But pm.sample adds jitter to that, and {} of {} such points fail. "
    "This is one of them."
)
_ON_EDGE = (
    "That is on the edge of the support or beyond it, where the density is 0 or infinite.\n"
    "Correct such observations, or choose a distribution that allows them, such as a hurdle model."
)


@dataclass(frozen=True)
class Problem:
    """One term of a model, whose log-density or gradient is not finite."""

    variable: str  # the random variable or potential
    logp: float  # its log-density, which is finite if the trouble is in the gradient
    text: str
    condition: str | None = None  # that failed, such as "sigma > 0"
    value: float | None = None  # that broke the condition, or the input that is not finite
    index: Index | None = None  # of the first observation or element at fault, or None if all are alike
    gradient_for: str | None = None
    report: Report | None = None  # the guard's, where arithmetic made the bad value


@dataclass(frozen=True)
class Explanation:
    """What `explain` found. `str` gives the text."""

    problems: Sequence[Problem]
    preface: str = ""  # says so if the point is not the one that was asked about

    def __str__(self) -> str:
        more = ", ".join(repr(problem.variable) for problem in self.problems[_MOST_SHOWN:])
        texts = [problem.text for problem in self.problems[:_MOST_SHOWN]]
        return "\n\n".join(filter(None, [self.preface, *texts, more and f"Also at fault: {more}."]))

    __repr__ = __str__


def explain(model: Any = None, point: Mapping[str, Any] | None = None) -> Explanation | None:
    """Why a PyMC model's log-density or its gradient is not finite at `point`, or None if both are.

    Parameters
    ----------
    model
        A `pymc.Model`. By default, that of the enclosing `with` block.
    point
        Values for free variables, transformed or not, by name. The others have their initial values. By default, the
        initial point is tried, and then the jittered points from which `pymc.sample` starts.
    """
    import pymc as pm
    from pymc.pytensorf import rewrite_pregrad

    model = pm.modelcontext(model)
    if not isinstance(model, pm.Model):
        raise TypeError(f"explain takes a pymc.Model, not {type(model).__name__}.")
    values = _completed(model, point or {})
    # `sample_posterior_predictive` can leave a variable twice among the observed ones.
    variables = list(dict.fromkeys([*model.free_RVs, *model.observed_RVs, *model.potentials]))
    stable = [rewrite_pregrad(term) for term in model.logp(variables, sum=False)]
    written = functools.cache(lambda: _as_written(model, variables))

    def as_sampled(outputs: list[Any]) -> Callable[..., list[np.ndarray]]:
        mode = Mode(SymgraphLinker(symgraph.Mode("py")), "fast_run")
        with model:
            return pm.compile(list(values), outputs, mode=mode, on_unused_input="ignore")

    def in_densities(at: Mapping[Any, np.ndarray]) -> list[Problem]:
        found = enumerate(densities(*at.values()))
        return [_in_density(model, variables[k], written()[k], logp, at) for k, logp in found if is_bad(logp).any()]

    densities = as_sampled(stable)
    if problems := in_densities(values):
        return Explanation(problems)

    pairs, gradients = [], []
    for position, term in enumerate(stable):
        read = set(graph_inputs([term]))
        for x in (x for x in model.continuous_value_vars if x in read):
            # A term without a gradient is sampled by a method that needs none.
            with contextlib.suppress(pytensor.gradient.NullTypeGradError, NotImplementedError):
                gradients.append(pytensor.grad(term.sum(), x, disconnected_inputs="ignore"))
                pairs.append((position, x))
    slopes_at = as_sampled(gradients)

    def in_gradients(at: Mapping[Any, np.ndarray]) -> list[Problem]:
        found: dict[int, Problem] = {}
        logps = densities(*at.values())
        for (k, x), gradient, slopes in zip(pairs, gradients, slopes_at(*at.values()), strict=True):
            if k not in found and is_bad(slopes).any():
                report = _gradient_report(written()[k], x, _lowered(gradient), slopes, at)
                found[k] = _in_gradient(variables[k].name, float(logps[k].sum()), x.name, slopes, report)
        return list(found.values())

    # PyMC jitters only a model that NUTS samples alone.
    starts = _jittered(model) if point is None and not model.discrete_value_vars else []
    rejected: list[dict[Any, np.ndarray]] = []
    accepted: list[dict[Any, np.ndarray]] = []
    for at in starts:
        (rejected if _fails(densities, at) else accepted).append(at)
    if len(rejected) >= _MOST_STARTS:
        return Explanation(in_densities(rejected[0]), _JITTERED.format("log-density", len(rejected), _STARTS))
    if problems := in_gradients(values):
        return Explanation(problems)
    stuck = [at for at in accepted if _fails(slopes_at, at)]
    if len(stuck) >= _FEWEST_STUCK:
        return Explanation(in_gradients(stuck[0]), _JITTERED.format("gradient", len(stuck), _STARTS))
    return None


def _fails(function: Callable[..., list[np.ndarray]], point: Mapping[Any, np.ndarray]) -> bool:
    return any(is_bad(result).any() for result in function(*point.values()))


def _completed(model: Any, point: Mapping[str, Any]) -> dict[Any, np.ndarray]:
    from pymc.initial_point import make_initial_point_fn

    names = [x.name for x in (*model.free_RVs, *model.value_vars)]
    if unknown := [name for name in point if name not in names]:
        raise KeyError(f"The model has no free variable {unknown[0]!r}. It has: {', '.join(dict.fromkeys(names))}.")
    if not all(x.name in point for x in model.value_vars):
        point = {**make_initial_point_fn(model=model, overrides=dict(point), jitter_rvs=set())(0), **point}
    return {x: x.type.filter(np.asarray(point[x.name]), allow_downcast=True) for x in model.value_vars}


def _jittered(model: Any) -> list[dict[Any, np.ndarray]]:
    from pymc.initial_point import make_initial_point_fn

    start = make_initial_point_fn(model=model, jitter_rvs=set(model.free_RVs))
    return [_completed(model, start(seed)) for seed in range(_STARTS)]


@node_rewriter([DimShuffle])
def _stretch_constant(fgraph: FunctionGraph, node: Any) -> Any:
    """So that a report sees a constant, and not an op that the user did not write."""
    return None if node.inputs[0].name else constant_folding.transform(fgraph, node)


def _as_written(model: Any, variables: Sequence[Any]) -> list[Any]:
    """The terms without PyMC's rewrites where it can derive them so, since a rewritten op loses the user's line."""
    from pymc.logprob.basic import transformed_conditional_logp

    random = [x for x in variables if x in model.rvs_to_values]
    try:
        terms = transformed_conditional_logp(
            random,
            rvs_to_values=model.rvs_to_values,
            rvs_to_transforms=model.rvs_to_transforms,
            ir_rewriter=in2out(_stretch_constant),
        )
    except (NotImplementedError, RuntimeError, ValueError):  # a distribution that is defined by a graph
        terms = model.logp(random, sum=False)
    return [_lowered(term) for term in (*terms, *model.replace_rvs_by_values(model.potentials))]


def _lowered(output: Any) -> Any:
    """A copy with only the rewrites that it needs to run. Any more would fold the data into the conditions."""
    fgraph = FunctionGraph(outputs=[output], copy_inputs=False, copy_orphans=False)
    rewrite(
        fgraph, pytensor.graph.RewriteDatabaseQuery(["inline_ofg_expansion"], exclude=["scan_save_mem_no_prealloc"])
    )
    return fgraph.outputs[0]


def _in_density(model: Any, variable: Any, term: Any, logp: np.ndarray, point: Mapping[Any, np.ndarray]) -> Problem:
    run, index = Run([term], point).compute(), first(is_bad(logp))
    assert index is not None
    total = float(logp[is_bad(logp)].min())
    lines, condition, value, report = [], None, None, None
    start = Element(run, term, index)
    cause = tracing.trace(start)
    end = cause.end
    data = set(tracing.inputs_read(model.rvs_to_values[variable]) if variable in model.observed_RVs else ())
    if cause.is_condition:
        text, operands = tracing.comparison(end)
        condition, operands = cause.requirement or text, sorted(operands, key=lambda x: x.is_literal)
        value = float(operands[0].value) if operands else None
        named = " and ".join(f"{x.label()} = {x.value:.6g}" for x in operands if x.variable.name)
        if cause.requirement:
            lines.append(f"It requires {cause.requirement}.")
        elif total == -np.inf and data.intersection(tracing.inputs_read(end.variable)):
            lines.append(_ON_EDGE if tracing.is_equality(end) else "That is outside the support of the distribution.")
        lines += [f"`{text}` is {'true' if end.value else 'false'}" + (f", with {named}." if named else ".")]
        if cause.requirement:  # a check rejects all elements, so only the condition shows which is at fault
            index = _aligned(end, logp.shape) if end.run is run else index
        if lost := [x for x in operands if is_bad(x.value) and not x.is_literal]:
            end = tracing.trace(lost[0]).end
    read = tracing.inputs_read(end.variable)
    if is_bad(end.value) and end.variable.owner is None:
        value = float(end.value)
        unnamed = f"Element {list(end.at)} of a constant of shape {end.run.values[end.variable].shape}"
        lines.append(f"{end.label() if end.variable.name else unnamed} is {value}.")
        if transform := model.rvs_to_transforms.get(rv := model.values_to_rvs.get(end.variable)):
            lines.append(
                f"{rv.name!r} is outside what its {transform.name} transform allows, or on the edge of that. "
                "Give it an `initval` well inside."
            )
    elif tracing.is_pole(end) and data.intersection(read) and point.keys().isdisjoint(read):
        lines.append(_ON_EDGE)
    elif is_bad(end.value):
        report = _density_report(variable.name, start, cause, end)
    if cause.is_condition and not cause.requirement and (parameters := _parameters(model, variable, start.at, point)):
        lines.append(f"The distribution has {parameters} there.")
    if free := [x for x in point if x in read and x is not end.variable]:
        lines.append(f"That is computed from {', '.join(_setting(model, x, point) for x in free[:_MOST_SHOWN])}.")
    where = _place(model, variable, index, point) if index else ""
    if index and (others := _count_at_fault(logp, cause) - 1):
        where += f", and at {others} more"
    text = _text(f"The log-density of {variable.name!r} is {total}{where}.", lines, report)
    return Problem(variable.name, total, text, condition, value, index or None, report=report)


def _density_report(name: str, term: Element, cause: tracing.Cause, birth: Element) -> Report | None:
    """The guard's report on a bad value behind a term. It is not shown PyMC's tests, whose -inf it would blame."""
    density = term.unchecked() if cause.is_condition else term
    label = shown = f"the log-density of {name!r}"
    if density is None or birth.run is not term.run or not is_bad(density.value):
        density, shown = birth, "that operation's result"
    result = Result(density.run.imported[density.variable][density.at], density.value, shown)
    report = explain_call(density.run.given, [result], _VOCABULARY, name="logp")
    return report and replace(report, reaches=f"{label}.")


def _count_at_fault(logp: np.ndarray, cause: tracing.Cause) -> int:
    """A check that fails rejects every element, so there the condition is counted, if it has one for each."""
    if not cause.requirement:
        return int(is_bad(logp).sum())
    truths = cause.end.run.values[cause.end.variable]
    return int((truths == cause.end.value).sum()) if truths.shape == logp.shape else 1


def _parameters(model: Any, variable: Any, index: Index, point: Mapping[Any, np.ndarray]) -> str:
    """The parameters of one element's distribution, under the names that PyMC's `logp` gives them."""
    from pymc import distributions

    node = variable.owner
    if node is None or not isinstance(node.op, RandomVariable):
        return ""
    kinds = (kind for kind in vars(distributions).values() if getattr(kind, "rv_type", None) is type(node.op))
    names = next((list(inspect.signature(kind.logp).parameters)[1:] for kind in kinds if "logp" in vars(kind)), [])
    parameters = model.replace_rvs_by_values(node.op.dist_params(node))
    if len(names) != len(parameters):
        return ""
    texts = []
    for name, parameter, rank in zip(names, parameters, node.op.ndims_params, strict=True):
        value = _computed(parameter, point)
        batch = value.shape[: value.ndim - rank]
        at = [min(i, n - 1) for i, n in zip(index[::-1], batch[::-1], strict=False)][::-1]
        texts.append(f"{name} = {_brief(value[(..., *at, *[slice(None)] * rank)])}")
    return " and ".join(texts)


def _aligned(element: Element, shape: Index) -> Index | None:
    """The element of a term that a parameter's element belongs to. A parameter's own axes come last."""
    own = element.run.values[element.variable].shape[: len(shape)]
    fits = all(n in (1, m) for n, m in zip(own[::-1], shape[::-1], strict=False))
    return (0,) * (len(shape) - len(own)) + element.at[: len(shape)] if fits and np.prod(own) > 1 else None


def _computed(output: Any, point: Mapping[Any, np.ndarray]) -> np.ndarray:
    output = _lowered(output)
    return Run([output], point).compute().values[output]


def _setting(model: Any, x: Any, point: Mapping[Any, np.ndarray]) -> str:
    """A free variable's value on the scale that the user wrote, unless it has none there."""
    rv = model.values_to_rvs[x]
    if model.rvs_to_transforms.get(rv) is not None:
        value = _computed(model.replace_rvs_by_values([rv])[0], point)
        if not is_bad(value).any():
            return f"{rv.name} = {_brief(value)}"
    return f"{x.name} = {_brief(point[x])}"


def _before_imputation(model: Any, variable: Any, index: Index) -> tuple[Any, Index]:
    """PyMC splits data with gaps into two flat variables, and joins them in a deterministic with the user's name."""
    for whole in model.deterministics:
        if variable.name in (f"{whole.name}_observed", f"{whole.name}_unobserved"):
            for node in (x.owner for x in ancestors([whole], blockers=model.basic_RVs) if x.owner is not None):
                if len(node.inputs) == 3 and node.inputs[1] is variable and node.inputs[2].dtype == "bool":
                    return whole, (*map(int, np.argwhere(_computed(node.inputs[2], {}))[index[0]]), *index[1:])
    return variable, index


def _place(model: Any, variable: Any, index: Index, point: Mapping[Any, np.ndarray]) -> str:
    whole, at = _before_imputation(model, variable, index)
    dims = model.named_vars_to_dims.get(whole.name, ())
    labels = [f"{whole.name}{list(at)}"] if whole is not variable else []
    labels += [f"{d}={model.coords[d][i]}" for d, i in zip(dims, at, strict=False) if model.coords.get(d) is not None]
    is_observed = variable in model.observed_RVs
    place = f" at {'observation' if is_observed else 'element'} {index[0] if len(index) == 1 else index}"
    place += f" ({', '.join(labels)})" if labels else ""
    if is_observed:
        observed = _computed(model.rvs_to_values[variable], point)
        if all(i < n for i, n in zip(index, observed.shape, strict=False)) and observed.ndim >= len(index):
            place += f", which is {_brief(observed[index])}"
    return place


def _brief(array: np.ndarray) -> str:
    return " ".join(np.array2string(array, threshold=6, formatter={"float_kind": "{:.6g}".format}).split())


def _text(headline: str, lines: Sequence[str], report: Report | None) -> str:
    details = [*lines, *([] if report is None else ["", str(report)])]
    return "\n".join([headline, textwrap.indent("\n".join(details), "  ")]).rstrip()


def _in_gradient(name: str, logp: float, wrt: str, slopes: np.ndarray, report: Report | None) -> Problem:
    at = first(is_bad(slopes)) or ()
    headline = (
        f"The log-density of {name!r} is finite, but its gradient for {wrt}{list(at) if at else ''} is {slopes[at]}."
    )
    index = None if report is None else report.index or None
    return Problem(name, logp, _text(headline, [], report), index=index, gradient_for=wrt, report=report)


def _gradient_report(term: Any, x: Any, gradient: Any, slopes: np.ndarray, point: Mapping[Any, Any]) -> Report | None:
    """symgraph's own gradient knows the forward lines, so PyTensor's is replayed only if that one does not fail."""
    label = f"the gradient for {x.name!r}"
    for assumed in (symgraph.Assume.NOTHING, symgraph.Assume.UNMASKED):
        with symgraph.assuming(assumed):
            run = Run([term], point)
        with contextlib.suppress(NullTypeGradError):
            own = symgraph.grad(run.imported[term].sum(), run.imported[x], disconnected_inputs="ignore")
            report = explain_call(run.given, [Result(own, slopes, label)], _VOCABULARY, name="dlogp")
            if report is not None and "unreproduced" not in report.causes:
                return report
    run = Run([gradient], point)
    return explain_call(run.given, [Result(run.imported[gradient], slopes, label)], _VOCABULARY, name="dlogp")
