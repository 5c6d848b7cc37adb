"""The audit's search: witnesses fail in a real call, and what it rules out or keeps is right."""

import numpy as np
import pytest
from audit_pairs.score import Program, judge, programs

import symgraph
import symgraph.tensor as T

# One pair for each way in which a fault is found. `python tests/audit_pairs/score.py` scores them all.
CHOSEN = """
    adam_step_zero binomial_arguments_swapped distance_by_expansion diverging_learning_rate
    exploding_gradient_through_time half_mask_constant harmless_inf_then_empty_average kernel_matrix_without_jitter
    no_positive_anchors sample_variance_of_one least_squares_by_normal_equations forward_algorithm_without_scaling
    min_max_scaling graph_convolution_with_an_isolated_node
""".split()
PAIRS = {program.__name__: program for name in ("casebook", "papers") for program in programs(name)}
x, y = T.fvector("x"), T.fvector("y")


@pytest.fixture(autouse=True)
def in_float32():
    symgraph.config.floatX = "float32"


def call_with(witness, outputs, updates=None, **options):
    """Run the program on a witness, as the manual says."""
    arguments = {v: value for v, value in witness.items() if not isinstance(v, symgraph.SharedVariable)}
    for variable in witness.keys() - arguments.keys():
        variable.set_value(witness[variable])
    with symgraph.config.change_flags(cc=""):
        return symgraph.function(list(arguments), outputs, updates=updates, **options)(*arguments.values())


@pytest.mark.parametrize("name", CHOSEN)
def test_a_fault_has_a_witness_that_trips_the_guard_and_its_correction_is_quiet(name):
    result = judge(PAIRS[name])
    assert result.found and not result.false
    p = Program()
    outputs = PAIRS[name](p, False)
    witness = next(f.witness for f in symgraph.audit(outputs, updates=p.updates, ranges=p.ranges) if f.witness)
    for variable, (lo, hi) in p.ranges.items():
        assert (witness[variable] >= np.array(lo, variable.dtype)).all() and (witness[variable] <= hi).all()
    with pytest.raises(symgraph.NanGuardError):
        call_with(witness, outputs, p.updates, mode="nanguard")


def test_slow_growth_is_measured():
    result = judge(PAIRS["moving_average_with_wrong_sign"])
    assert "grew 1.01 times per call" in result.found[0].message and not result.false


def test_a_cancellation_has_a_witness_at_which_the_result_is_wrong():
    gap = (x + 1) ** 2 - x * x
    (finding,) = symgraph.audit(gap, ranges={x: (1e7, 1e8)})
    assert "cancel" in finding.message
    true = 2 * finding.witness[x].astype("float64") + 1
    assert np.abs(call_with(finding.witness, gap) - true).max() > 0.05 * true.max()
    assert symgraph.audit(gap, ranges={x: (0, 100)}) == []


def test_an_update_that_rounds_away_is_found():
    total = symgraph.shared(np.zeros(3, "float32"), "total")
    (finding,) = symgraph.audit([], updates={total: total + x}, ranges={total: (0, 1e9), x: (0, 1)})
    assert "'total' rounds away" in finding.message
    assert symgraph.audit([], updates={total: total + x}, ranges={total: (0, 1e3), x: (0, 1)}) == []


RELATED = {
    "a share of a sum": lambda: T.sqrt(1 - x / (x + y + 1)),
    "a causal mask": lambda: T.nnet.softmax(T.switch(np.tri(3) > 0, T.outer(x, y), -np.inf)),
    "a Gram matrix with jitter": lambda: T.slinalg.cholesky(T.outer(x, x) + T.eye(x.size)),
}


@pytest.mark.parametrize("name", RELATED)
def test_what_only_the_intervals_suggest_is_listed_only_without_the_search(name):
    value, ranges = RELATED[name](), {x: (0, 3), y: (0, 3)}
    assert symgraph.audit(value, ranges=ranges) == []
    assert symgraph.audit(value, ranges=ranges, search=False)[0].witness is None


@pytest.mark.parametrize(
    "formula",
    [lambda: 1 / (x * y - 0.377) ** 2, lambda: 1 / (T.sin(x) - x / 3.3), lambda: T.log(abs(T.sin(x) * x - y))],
    ids=["exact intervals", "a change of sign", "a change of sign under abs"],
)
def test_a_pole_that_no_sample_hits_is_still_listed(formula):
    assert symgraph.audit(formula(), ranges={x: (1.1, 3.1), y: (0.11, 0.9)})


def test_a_state_that_fails_only_after_many_calls_is_listed_with_no_witness():
    scale = symgraph.shared(np.float32(1000), "scale")
    (finding,) = symgraph.audit(T.sqrt(scale + x - x), updates={scale: scale - 1}, ranges={x: (0, 1)})
    assert finding.witness is None


def test_a_users_code_is_not_run_and_nothing_is_changed():
    calls, w = [], symgraph.shared(np.float32([1, 2]))
    logged = symgraph.printing.Print(global_fn=lambda op, value: calls.append(value))(x)
    assert symgraph.audit(T.log(logged))[0].witness is None and calls == []
    (finding,) = symgraph.audit(T.log(x * w), updates={w: w * 0.5}, ranges={x: (0, 1)})
    finding.witness[w][:] = 7
    assert w.get_value().tolist() == [1, 2]


def test_an_assertion_in_the_graph_limits_the_search():
    checked = T.opt.assert_(x, T.all(x * x > 0.01))
    assert not any(finding.witness for finding in symgraph.audit(1 / checked, ranges={x: (0, 1)}))


def test_the_search_repeats():
    first, second = (symgraph.audit(T.sqrt(x * x - 2 * x * y + y * y))[0].witness for _ in range(2))
    assert all(np.array_equal(first[v], second[v]) for v in (x, y))


@pytest.mark.parametrize("search", [True, False])
def test_a_rules_scale_factor_invents_no_range(search):
    points, t = T.dmatrix(), T.dscalar()
    z = points / T.exp(t)
    distance = T.sqrt(((z[:, None] - z[None]) ** 2).sum(axis=-1))
    assert symgraph.audit(distance, ranges={points: (-9, 9), t: (-20, 20)}, search=search) == []


def test_what_the_rules_repair_is_not_listed():
    a, b = T.dmatrices("a", "b")
    assert symgraph.audit(T.dot(T.exp(x), y) / T.exp(x).sum()) == []
    assert symgraph.audit(T.log(T.dot(T.exp(a), T.exp(b))), ranges={a: (-700, 700), b: (-700, 700)}) == []


def test_a_finding_speaks_of_the_function_that_the_user_wrote():
    for argument in (T.nnet.sigmoid(x) * 2, 1 - T.exp(-abs(x)) * y, T.tanh(x) * T.tanh(y)):
        messages = [finding.message for finding in symgraph.audit(T.arctanh(argument), search=False)]
        assert messages and all("The arctanh" in message for message in messages)


def test_an_integer_that_wraps_is_found():
    n = T.ivector("n")
    (finding,) = symgraph.audit(n * (n - 1), ranges={n: (0, 1e6)})
    assert "wrap around in int32" in finding.message and finding.witness[n].max() > 2**15.5
    assert symgraph.audit(n * (n - 1), ranges={n: (0, 4e4)}) == []


def test_a_written_nan_that_reaches_a_cost_is_found():
    cost = T.switch(T.all(x >= 0), x.sum(), np.nan)
    assert np.isnan(call_with(symgraph.audit(cost, ranges={x: (-1, 1)})[0].witness, cost))
    assert symgraph.audit(cost, ranges={x: (0, 1)}) == []


def test_an_overflow_that_a_rule_has_moved_keeps_its_line():
    growth = T.exp(x)
    product = growth * T.exp(y)
    findings = symgraph.audit(product, ranges={x: (0, 100), y: (-1, 1)})
    assert [finding.lineno for finding in findings] == [growth.owner.origin.location.lineno]
