"""`explain` names the variable, the condition, the value and the observation."""

import inspect

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from symgraph.pytensor import explain

pm = pytest.importorskip("pymc")


def only(model, point=None):
    (problem,) = explain(model, point).problems
    print(problem.text)
    return problem


def test_a_sound_model_and_bad_arguments():
    with pm.Model() as model:
        pm.Normal("y", 0, pm.HalfNormal("spread"), observed=[1.0, 2.0])
    assert explain(model) is None
    with pytest.raises(KeyError, match="'sprad'.*spread, spread_log__"):
        explain(model, {"sprad": 1})
    with pytest.raises(TypeError, match="pymc.Model"):
        explain({})


def test_an_observation_outside_the_support():
    with pm.Model(coords={"day": ["mon", "tue", "wed", "thu"]}) as model:
        pm.Poisson("y", pm.HalfNormal("rate"), observed=[3, 1, -2, -5], dims="day")
    problem = only(model)
    assert (problem.variable, problem.logp, problem.value, problem.index) == ("y", -np.inf, -2, (2,))
    assert problem.condition == "y[2] < 0" and "observation 2 (day=wed), which is -2, and at 1 more" in problem.text


def test_a_parameter_that_is_wrong_for_one_observation():
    with pm.Model() as model:
        spread = 1 + pm.Normal("slope") * pm.Data("x", np.array([0.0, 0.25, 3.0, 0.1]))
        pm.Normal("y", 0, spread, observed=[1.0, 2.0, 7.5, 4.0])
    problem = only(model, {"slope": -1})
    assert (problem.condition, problem.value, problem.index, problem.report) == ("sigma > 0", -2, (2,), None)
    assert "slope = -1" in problem.text and "which is 7.5" in problem.text


def test_arithmetic_gets_the_guards_report():
    with pm.Model() as model:
        level = pm.Normal("level")
        mean, line = pt.sqrt(level + np.array([2.0, 0.5, 3.0])), inspect.currentframe().f_lineno
        pm.Normal("y", mean, 1, observed=[1.0, 2.0, 3.0])
    problem = only(model, {"level": -1})
    assert np.isnan(problem.logp) and problem.index == (1,)
    assert (problem.report.filename, problem.report.lineno, problem.report.op) == (__file__, line, "sqrt")


def test_a_nan_in_the_data():
    x = np.ones((4, 2))
    x[2, 1] = np.nan
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Data("x", x[:, 0]) + pt.dot(x, pm.Normal("w", shape=2)), observed=[0, 1, 1, 0])
    problem = only(model)
    assert problem.index == (2,) and np.isnan(problem.value) and "[2, 1]" in problem.text


def test_a_gradient_that_is_not_finite():
    with pm.Model() as model:
        place = pm.Normal("place", shape=2)
        distance, line = pt.sqrt(((np.array([[1.0, 2], [0, 0]]) - place) ** 2).sum(1)), inspect.currentframe().f_lineno
        pm.Normal("y", distance, 1, observed=[2.0, 1.0])
    problem = only(model)
    assert (problem.variable, problem.gradient_for, problem.index) == ("y", "place", (1,)) and np.isfinite(problem.logp)
    assert (problem.report.phase, problem.report.lineno) == ("gradient", line)


def test_each_term_at_fault_is_listed():
    with pm.Model() as model:
        top = pm.HalfNormal("top")
        pm.Mixture("y", [0.5, 0.5], [pm.Uniform.dist(0, top), pm.Uniform.dist(1, 2)], observed=[0.5, 1.5, 9.0])
        pm.Potential("limit", pt.switch(top < 2, 0, -np.inf))
        pm.MvNormal("z", 0, cov=pt.stack([[1, top], [top, 1]]), observed=[0.0, 1.0])
    found = explain(model, {"top": 3.0})
    print(found)
    mixture, normal, limit = found.problems
    assert (mixture.variable, mixture.index, mixture.value) == ("y", (2,), 9)
    assert (limit.variable, limit.value) == ("limit", pytest.approx(3)) and "< 2" in limit.condition
    assert "posdef" in normal.condition and normal.report.op == "cholesky"


def test_a_step_of_a_scan():
    def logp(value, scale):
        return pytensor.scan(
            lambda y, s: pm.logp(pm.Exponential.dist(s[0]), y), value, None, scale, return_updates=False
        )

    with pm.Model() as model:
        pm.CustomDist("y", pm.HalfNormal("scale"), logp=logp, observed=[1.0, 2.0, -3.0])
    problem = only(model)
    assert (problem.index, problem.value) == ((2,), -3)


def test_a_model_that_fails_only_once_it_is_jittered():
    with pm.Model() as model:
        pm.Gamma("y", pm.HalfNormal("shape"), 1, observed=[1.0, 0.0, 2.0])  # finite only if the shape is exactly 1
        found = explain()
    (problem,) = found.problems
    assert "40 of 40" in str(found) and problem.index == (1,) and "edge of the support" in problem.text
    assert problem.report is None and explain(model, {"shape": 1}) is None


def test_a_few_bad_starts_are_no_fault():
    with pm.Model() as model:
        pm.Normal("y", 0, 1 + 3 * pm.Normal("slope"), observed=[1.0])
    assert explain(model) is None


def test_an_observed_variable_that_is_listed_twice():
    with pm.Model() as model:
        pm.Poisson("y", pm.HalfNormal("rate"), observed=[3, -2])
    model.observed_RVs.append(model["y"])  # as sample_posterior_predictive does in PyMC 5.28
    assert only(model).index == (1,)


def test_data_with_gaps_is_counted_as_the_user_gave_it():
    data = np.array([[np.nan, 1, np.nan], [2, 3, -4]])
    with pm.Model(coords={"site": ["a", "b"], "day": ["mon", "tue", "wed"]}) as model:
        with pytest.warns(UserWarning, match="missing values"):
            pm.Exponential("y", pm.HalfNormal("rate"), observed=data, dims=("site", "day"))
    text = only(model).text
    assert "(y[1, 2], site=b, day=wed), which is -4" in text and "outside the support" in text


def test_the_line_of_a_scalar_parameter():
    with pm.Model() as model:
        mean, line = pt.sqrt(pm.Normal("level") - 1), inspect.currentframe().f_lineno
        pm.Normal("y", mean, 1, observed=[1.0, 2.0])
    report = only(model).report
    assert (report.filename, report.lineno) == (__file__, line)


def test_a_distribution_that_is_defined_by_a_graph():
    with pm.Model() as model:
        pm.CustomDist("y", pm.Normal("m"), dist=lambda m, size: m + pm.Exponential.dist(1, size=size), observed=[1, -3])
    assert only(model).index == (1,)


def test_only_the_variables_that_matter_are_named_on_their_own_scale():
    with pm.Model() as model:
        pm.Categorical("kind", pm.Dirichlet("p", np.ones(3)), observed=[1, 3])
        pm.Uniform("y", 0, pm.HalfNormal("top", 2), observed=[1.0, 5.0])
        pm.NormalMixture("z", w=pm.Beta("w", 1, 1, shape=3), mu=np.arange(3), observed=[1.0])
    kind, uniform, mixture = (problem.text for problem in explain(model).problems)
    assert "computed" not in kind and "computed from top = 2." in uniform and "abs(1.5 - 1) <=" in mixture


def test_a_start_that_the_transform_does_not_allow():
    with pm.Model() as model:
        pm.Normal("cuts", shape=2, transform=pm.distributions.transforms.ordered)
    assert "'cuts' is outside what its ordered transform allows" in only(model).text


def test_a_proportion_of_exactly_one():
    with pm.Model() as model:
        pm.Beta("y", 2, 2 + pm.HalfNormal("b"), observed=[0.2, 1.0])
    problem = only(model)
    assert problem.index == (1,) and "edge of the support" in problem.text and problem.report is None


def test_a_remedy_never_quotes_another_value_as_the_log_density():
    def model_with(jitter):
        with pm.Model() as model:
            covariance = pm.gp.cov.ExpQuad(1, pm.Gamma("length", 2, 2))(np.array([[0], [1], [1], [2.0]]))
            pm.MvNormal("y", np.zeros(4), cov=covariance + jitter * np.eye(4), observed=[0, 1, 1, 0])
        return model

    remedies = only(model_with(0)).report.remedies
    assert "jitter" in remedies[0].text
    true = model_with(1e-9).point_logps()["y"]
    assert all(remedy.outputs[0] == pytest.approx(true, abs=0.01) for remedy in remedies if remedy.outputs)


def test_code_in_a_remedy_runs_in_pytensor():
    from symgraph.pytensor.explaining import _VOCABULARY

    code = _VOCABULARY.spell("`_T_.cholesky(a + 3 * _T_.eye(a.shape[-1], dtype='float64'))`").strip("`")
    np.testing.assert_allclose(eval(code, {"pt": pt, "a": pt.eye(2)}).eval(), 2 * np.eye(2))


def test_the_parameters_of_the_observation_at_fault_are_named():
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(pm.Normal("a")) * np.array([1.0, 0, 2]), observed=[1, 2, 3])
        pm.Multinomial("z", np.array([9, 10]), [0.5, 0.5], observed=[[4, 5], [4, 5]])
    poisson, multinomial = (problem.text for problem in explain(model).problems)
    assert "has mu = 0 there" in poisson and "has n = 10 and p = [0.5 0.5] there" in multinomial


def test_all_observations_that_fail_a_check_are_counted():
    with pm.Model() as model:
        pm.Binomial("y", 5, pm.Normal("a") + np.array([0.5, -0.5, -0.2, -0.1]), observed=[1, 2, 3, 1])
    assert "at observation 1, which is 2, and at 2 more." in only(model).text


def test_a_gradient_that_fails_at_the_jittered_starts_is_reported():
    with pm.Model() as model:
        pm.Bernoulli("y", pm.math.sigmoid(pm.Normal("b") * np.array([3e4, 5e4, 4e4])), observed=[0, 1, 0])
    assert explain(model, {"b": 0}) is None
    explanation = explain(model)
    assert explanation.problems[0].gradient_for == "b" and "jitter" in explanation.preface


def test_a_mixture_is_traced_at_the_observation_that_fails():
    with pm.Model() as model:
        pm.ZeroInflatedPoisson("y", psi=0.5, mu=pm.HalfNormal("rate"), observed=[1, -2, 3])
    problem = only(model)
    assert problem.index == (1,) and "y[1] = -2" in problem.text and "y[0]" not in problem.text
