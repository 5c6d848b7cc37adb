"""Remedies are run before they are advised, and their verdicts are held here to results from NumPy and mpmath."""

import pickle
import re

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

import symgraph
import symgraph.tensor as T
from symgraph.guard.remedies import trials


@pytest.fixture(autouse=True)
def single_precision_on_numpy():
    with symgraph.config.change_flags(floatX="float32", cc=""):
        yield


def f32(*values):
    return np.array(values, "float32")


def verdicts(report, verdict):
    return [remedy for remedy in report.remedies if remedy.verdict == verdict]


def run_program(folder, source, arguments, mode):
    """The cost of a program in x and its gradient, from a file, so that the guard can read its source."""
    path = folder / f"model{len(list(folder.iterdir()))}.py"
    path.write_text(source + "\n")
    x = T.fvector("x")
    scope = {"T": T, "np": np, "x": x}
    exec(compile(source, str(path), "exec"), scope)
    return symgraph.function([x], [scope["cost"], T.grad(scope["cost"], x)], mode=mode)(arguments)


PASTED = {
    "limit of 0 / 0": ("y = T.sin(x) / x", [0, 2], 1 + np.sin(2) / 2),
    "cusp": ("y = T.sqrt((x[0] - x[1]) ** 2 + 0 * x) + x", [3, 3], 6),
    "entropy": ("y = x * T.log(x)", [0, 0.5], 0.5 * np.log(0.5)),
    "spread": ("y = x.std() + x", [2, 2], 4),
    "norm": ("y = (x - 1).norm(2) + x", [1, 1], 2),
    "angle": ("y = T.arccos(x) + x", [1, 0], 1 + np.pi / 2),
    "smooth in spite of a root": ("y = T.cos(T.sqrt(x))", [0, 1], 1 + np.cos(1)),
    "a count of 0": ("k = np.array([0, 2], 'int32')\ny = k * T.log(x) - x", [0, 2], 2 * np.log(2) - 2),
    "in place": ("y = T.sin(x)\ny /= x", [0, 2], 1 + np.sin(2) / 2),
    "another name for the module": ("tt, T = T, 10\ny = x * tt.log(x)", [0, 0.5], 0.5 * np.log(0.5)),
    "keywords": ("y = x.norm(L=2, axis=0) + x + 1", [0, 0], 2),
    "two lines": ("a = T.sqrt(x**2 + x**4)\nb = T.sqrt(abs(x) ** 3 + x**2)\ny = a + b + x", [0, 1], 1 + 2 * 2**0.5),
}


@pytest.mark.parametrize(("lines", "values", "truth"), PASTED.values(), ids=PASTED)
def test_the_code_that_is_printed_can_be_pasted_and_gives_the_true_value(lines, values, truth, tmp_path):
    source = f"{lines}\ncost = y.sum()"
    with pytest.raises(symgraph.NanGuardError) as raised:
        run_program(tmp_path, source, f32(*values), "nanguard")
    report = raised.value.report
    remedy, place = report.remedies[0], report.stack[0]
    assert remedy.verdict == "right" and remedy.text == report.advice[0]
    for code, old in re.findall(r"rite `([^`]*)`(?: in place of `([^`]*)`)?", remedy.text):
        source = source.replace(old or place.text[place.start_column : place.end_column], code, 1)
    pasted = run_program(tmp_path, source, f32(*values), "nanguard")
    assert_allclose(pasted[0], truth, rtol=1e-3)
    for got, promised in zip(pasted, remedy.outputs, strict=True):
        assert_allclose(got, promised, rtol=1e-5, atol=1e-7)


def test_an_epsilon_that_gives_a_wrong_number_is_warned_against(report_of):
    x = T.fvector("x")
    report = report_of(symgraph.function([x], (T.sin(3 * x) / x).sum()), f32(0, 1))
    (right,), (wrong,) = verdicts(report, "right"), verdicts(report, "wrong")
    assert_allclose([right.outputs[0], wrong.outputs[0]], [3 + np.sin(3), np.sin(3)], rtol=1e-5)
    assert re.search(r"Fix +Write `T.switch\(T.eq\(x, 0\), 3,[\s\S]*Not +An epsilon", str(report))


def test_nothing_is_called_right_where_the_limit_depends_on_the_direction(report_of):
    a, b = T.fscalars("a", "b")
    report = report_of(symgraph.function([a, b], a / b), 0, 0)
    assert {remedy.verdict for remedy in report.remedies} == {"untried"}


def test_no_finite_number_is_right_where_the_truth_is_infinite(report_of):
    p = T.fvector("p")
    report = report_of(symgraph.function([p], -T.log(p).sum()), f32(0, 0.5))
    assert not verdicts(report, "right") and "the true one is infinite" in verdicts(report, "wrong")[0].text


def test_an_underflow_in_float64_too_is_not_taken_for_a_pole(report_of):
    x = T.dscalar("x")
    report = report_of(symgraph.function([x], T.log(T.sin(T.exp(x)))), -900)
    assert "underflow" in report.causes and "infinite" not in " ".join(report.advice) and not verdicts(report, "right")


def test_only_the_lines_that_need_it_are_widened(report_of):
    a, b = T.fvectors("a", "b")
    scaled = 2 * a
    total = scaled + b
    gap = total - scaled
    cost = T.log(gap).sum()
    report = report_of(symgraph.function([a, b], cost), f32(1e8), f32(0.5))
    lines = [variable.owner.origin.location.lineno for variable in (total, gap)]
    (right,) = verdicts(report, "right")
    assert f"lines {lines[0]} and {lines[1]} of" in right.text and "`scaled.astype('float64')`" in right.text
    assert_allclose(right.outputs[0], np.log(0.5), rtol=1e-6)
    assert verdicts(report, "wrong")


def test_integers_that_wrapped_are_widened_and_not_clamped(report_of):
    n = T.iscalar("n")
    report = report_of(symgraph.function([n], T.sqrt(n * n)), 50000)
    assert "`n.astype('int64') * n`" in report.advice[0]
    assert_allclose(verdicts(report, "right")[0].outputs[0], 50000)


def test_without_the_rules_their_form_is_spelled_out(report_of):
    w = T.fmatrix("w")
    mode = symgraph.NanGuardMode(optimizer=None)
    report = report_of(symgraph.function([w], T.log(abs(T.nlinalg.det(w))), mode=mode), np.eye(40, dtype="f") / 100)
    assert "underflows" in report.why[-1] and "T.nlinalg.slogdet(w)[1]" in report.advice[0]
    assert_allclose(report.remedies[0].outputs[0], float(40 * mpmath.log(0.01)), rtol=1e-5)


def test_a_label_that_points_at_a_masked_class_is_blamed_and_not_the_mask(report_of):
    scores, legal, label = T.fvector("scores"), T.bvector("legal"), T.ivector("label")
    logp = T.nnet.logsoftmax(T.switch(legal, scores, -np.inf).dimshuffle("x", 0))[0]
    picked = logp[label]
    report = report_of(symgraph.function([scores, legal, label], -picked.sum()), f32(1, 2, 3), [1, 0, 1], [1])
    assert report.lineno == picked.owner.origin.location.lineno and report.causes[0] == "mask leak"
    assert "legal[1] is 0" in str(report) and not verdicts(report, "right")


MATRICES = {
    "indefinite": ([[1, 2], [2, 1]], ["pivot 1 of 2", "smallest eigenvalue is -1", "itself is wrong"], False),
    "repeated point": ([[2, 2, 1], [2, 2, 1], [1, 1, 3]], ["Rows 0 and 1 are equal", "working precision"], True),
    "asymmetric": ([[1, 0], [5, 1]], ["not even symmetric"], False),
}


@pytest.mark.parametrize(("matrix", "words", "takes_jitter"), MATRICES.values(), ids=MATRICES)
def test_a_failed_factorisation_says_whether_jitter_would_do(matrix, words, takes_jitter, report_of):
    k = T.fmatrix("k")
    report = report_of(symgraph.function([k], T.slinalg.cholesky(k)), np.array(matrix, "f") * 2 ** (takes_jitter * 1.0))
    assert [word for word in words if word not in " ".join(report.why)] == []
    assert any("T.eye(" in remedy.text and remedy.outputs for remedy in report.remedies) == takes_jitter


@pytest.mark.parametrize("function", [T.nlinalg.matrix_inverse, lambda a: T.nlinalg.slogdet(a)[1]])
def test_a_singular_matrix_gives_its_rank(function, report_of):
    a = T.dmatrix("a")
    report = report_of(symgraph.function([a], function(a)), [[1, 2], [0, 0]])
    assert "rank is 1 of 2" in report.why[0] and "Row 1 is all zeros" in report.why[0]


def test_a_large_call_is_tried_on_the_values_near_the_birth(report_of, monkeypatch):
    monkeypatch.setattr(trials, "_MOST_ELEMENTS", 0)
    x, w = T.fmatrix("x"), symgraph.shared(np.ones((3, 4), "f"), name="w")
    z = T.dot(x, w)
    cost = (T.sin(z) / z).mean()
    step = symgraph.function([x], cost, updates=[(w, w - T.grad(cost, w))])
    remedy = report_of(step, f32([1, 2, 3], [0, 0, 0])).remedies[0]
    assert remedy.verdict == "right" and remedy.outputs is None and "the values at this line" in remedy.text


def test_a_cusp_near_the_birth_is_not_called_right_for_the_whole_call(report_of, monkeypatch):
    monkeypatch.setattr(trials, "_MOST_ELEMENTS", 0)
    x = T.fvector("x")
    report = report_of(symgraph.function([x], T.grad(T.cos(T.sqrt(x)).sum(), x)), f32(0, 1))
    assert not verdicts(report, "right") and "`T.sqrt(x + 1e-12)`" in report.advice[0]


@pytest.mark.parametrize("values", [np.linspace(0, 1, 20001), [0, 20]], ids=["many", "large"])
def test_the_repaired_element_is_not_lost_among_the_others(values, report_of):
    x = T.fvector("x")
    report = report_of(symgraph.function([x], T.sinh(x) / x), f32(*values))
    assert [remedy.outputs[0][0] for remedy in verdicts(report, "right")] == [1]


def test_a_small_learning_rate_hides_no_wrong_gradient(report_of):
    w = symgraph.shared(f32(1, 2), name="w")
    cost = T.cos(T.sqrt(w - 1)).sum()
    report = report_of(symgraph.function([], cost, updates=[(w, w - 1e-4 * T.grad(cost, w))]))
    assert "T.maximum" in verdicts(report, "wrong")[0].text and "+ 1e-12" in report.advice[0]


def test_a_divisor_that_may_be_negative_gets_no_floor(report_of):
    x = T.fvector("x")
    report = report_of(symgraph.function([x], T.sin(x) ** 2 / x), f32(0, 1))
    assert [remedy.text.split("`")[1] for remedy in report.remedies] == ["T.switch(T.eq(x, 0), 0, T.sin(x) ** 2 / x)"]


def test_every_product_that_may_wrap_is_widened(report_of):
    a, b = T.wscalars("a", "b")
    report = report_of(symgraph.function([a, b], T.sqrt(a * a + b * b)), 100, 200)
    assert_allclose(verdicts(report, "right")[0].outputs[0], np.hypot(100, 200), rtol=1e-6)


def test_the_first_line_of_a_longer_expression_is_not_taken_for_all_of_it(tmp_path):
    with pytest.raises(symgraph.NanGuardError) as raised:
        run_program(tmp_path, "cost = (T.sin(x)\n    / x).sum()", f32(0, 1), "nanguard")
    assert "`T.sin(x)` is 0 / 0" not in str(raised.value) and "pass 2" not in str(raised.value)


def test_trials_print_nothing(report_of, capsys):
    x = T.fvector("x")
    z = symgraph.printing.Print("z")(x)
    assert verdicts(report_of(symgraph.function([x], T.sin(z) / z), f32(0, 1)), "right")
    assert len(capsys.readouterr().out.splitlines()) == 1


def test_a_pickled_report_keeps_the_verdicts_and_not_the_data(report_of):
    x = T.fvector("x")
    report = report_of(symgraph.function([x], T.sin(x) / x), f32(0))
    copy = pickle.loads(pickle.dumps(report))
    assert str(copy) == str(report) and copy.remedies[0].verdict == "right" and copy.remedies[0].outputs is None
    assert report.to_dict()["remedies"][0] == {"text": report.advice[0], "verdict": "right"}
