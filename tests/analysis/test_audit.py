"""The audit names the lines that can fail, and is quiet where it can prove that they cannot."""

import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph.tensor.shared_randomstreams import RandomStreams

ROOT = Path(__file__).parents[2]
CASES = [path for path in sorted(ROOT.glob("tests/casebook/blame/*.py")) if "# culprit" in path.read_text()]
CASES = [path for path in CASES if "RANGES" not in path.read_text()]  # `score.py files` has the others
# A square overflows, on an input of 3e19 and on weights that another function updates. No range foretells that.
UNFORESEEABLE = {"overflow_absorbed_by_division", "split_step_diverges"}


@pytest.fixture(autouse=True)
def float32():
    symgraph.config.floatX = "float32"


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Audited(Exception):
    pass


def findings_for(path, monkeypatch):
    """Audit what the case compiles, by intervals alone. `audit_pairs` has these cases with ranges and the search."""

    def audit_instead(inputs, outputs=None, updates=None, **options):
        raise Audited(symgraph.audit(outputs, updates=updates, search=False))

    monkeypatch.setattr(symgraph, "function", audit_instead)
    with pytest.raises(Audited) as caught:
        load(path).run()
    return caught.value.args[0]


def test_each_culprit_line_of_the_casebook_is_flagged(monkeypatch):
    others = []
    for path in (path for path in CASES if path.stem not in UNFORESEEABLE):
        marked = [n for n, line in enumerate(path.read_text().splitlines(), 1) if line.endswith("# culprit")]
        findings = findings_for(path, monkeypatch)
        flagged = [f for f in findings if f.filename == str(path) and f.lineno in marked]
        is_about_emptiness = any(word in load(path).CAUSE for word in ("mean is", "is empty"))
        causes = [f for f in flagged if is_about_emptiness or "is empty" not in f.message]
        assert load(path).PHASE in {finding.phase for finding in causes}, path.stem
        others += [finding for finding in findings if finding not in flagged]
    empty = sum("is empty" in finding.message for finding in others)
    print(f"{len(CASES) - len(UNFORESEEABLE)} of {len(CASES)} flagged; {len(others)} others, {empty} for emptiness")
    assert len(CASES) >= 21 and len(others) - empty < len(CASES) / 2


def adam(loss, parameters, first_step=1):
    t = symgraph.shared(np.float32(first_step))
    updates = {t: t + 1}
    for w, g in zip(parameters, T.grad(loss, parameters), strict=True):
        m, v = (symgraph.shared(np.zeros_like(w.get_value())) for _ in range(2))
        updates[m], updates[v] = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        step = (updates[m] / (1 - 0.9**t)) / (T.sqrt(updates[v] / (1 - 0.999**t)) + 1e-8)
        updates[w] = w - 0.001 * step
    return updates


def test_the_demo_network_is_safe_with_adam_or_adadelta(monkeypatch):
    for name in ("sklearn.datasets", "tqdm"):  # slow to import, and only the network is wanted
        monkeypatch.setitem(sys.modules, name, type(sys)(name))
    sys.modules["sklearn.datasets"].load_digits = sys.modules["tqdm"].trange = None
    demo = load(ROOT / "examples" / "digits.py")
    x, y = T.matrix(), T.ivector()
    loss, prediction, parameters = demo.network(x, y, 256, np.random.default_rng(0))

    def audit(updates, bound=10):
        ranges = {x: (0, 1), **dict.fromkeys(parameters, (-bound, bound))}
        return symgraph.audit([loss, prediction], updates=updates, ranges=ranges)

    assert audit(adam(loss, parameters)) == audit(adam(loss, parameters), 1000) == []
    assert audit(demo.adadelta(loss, parameters)) == []
    assert len(audit(adam(loss, parameters, first_step=0))) == 2
    assert len(audit(demo.adadelta_without_epsilon(loss, parameters))) == 1


SAFE = {
    "root of a sum of squares": lambda x: T.sqrt((x**2).sum(1) + 1e-8),
    "root of a dot product": lambda x: T.sqrt(T.dot(v := x[0], v) + 1e-8),
    "normalised rows": lambda x: x / T.sqrt((x * x).sum(1, keepdims=True) + 1e-12),
    "floored log": lambda x: T.log(T.maximum(x, 1e-7)),
    "clipped probability": lambda x: T.log(1 - T.clip(x, 1e-7, 1 - 1e-7)),
    "clipped arccos": lambda x: T.arccos(T.clip(x, -0.999, 0.999)),
    "log-sigmoid": lambda x: T.log(1 - T.nnet.sigmoid(x)) + T.log(1 / (1 + T.exp(-x))),
    "softplus": lambda x: T.log(1 + T.exp(x)),
    "log-softmax": lambda x: T.log(T.exp(x) / T.exp(x).sum(1, keepdims=True)),
    "shifted softmax": lambda x: (e := T.exp(x - x.max(1, keepdims=True))) / e.sum(1, keepdims=True),
    "shifted logsumexp": lambda x: T.log(T.exp(x - x.max(1, keepdims=True)).sum(1)),
    "entropy": lambda x: (p := T.nnet.softmax(x)) * T.log(p),
    "softmax with an epsilon": lambda x: T.log(T.nnet.softmax(x) + 1e-8),
    "guarded log": lambda x: T.switch(x > 0, T.log(x), 0),
    "guarded division": lambda x: T.switch(T.eq(x, 0), 1, T.sin(x) / x),
    "guarded divisor": lambda x: 1 / T.switch(abs(x) < 1e-3, 1, x),
    "guarded norm": lambda x: T.switch((s := (x**2).sum(1)) > 0, T.sqrt(s), 0),
    "guarded by row": lambda x: T.switch(((n := abs(x).sum(1)) > 0)[:, None], x / n[:, None], 0),
    "lazy guard": lambda x: symgraph.ifelse((s := x.sum()) > 0, T.log(s), s),
    "elu": lambda x: T.switch(x > 0, x, T.exp(x) - 1),
    "gaussian": lambda x: T.exp(-(x**2)) / (1 + x**2),
    "gelu": lambda x: 0.5 * x * (1 + T.tanh(0.8 * (x + 0.044715 * x**3))),
    "masked average": lambda x: x.sum() / T.maximum((x > 0).sum(), 1),
    "gumbel noise": lambda x: x - T.log(-T.log(RandomStreams(0).uniform(x.shape))),
    "normal noise": lambda x: x * RandomStreams(0).normal(x.shape),
    "decaying scan": lambda x: symgraph.scan(lambda row, h: T.tanh(0.5 * h + row), x, T.zeros_like(x[0]))[0],
}


@pytest.mark.parametrize("name", SAFE)
def test_safe_formulas_are_not_reported(name):
    x = T.matrix("x")
    value = SAFE[name](x)
    assert symgraph.audit([value, T.grad(value.sum(), x)]) == []


UNSAFE = {
    "an epsilon that rounds away": (lambda x: T.log(1 - T.clip(x, 0, 1 - 1e-8)), "infinite"),
    "the wrong guard": (lambda x: T.switch(x >= 0, T.log(x), 0), "infinite at 0"),
    "a guard on another element": (lambda x: T.switch(x.T > 0, T.log(x), 0), "below 0"),
    "a value used outside its guard": (lambda x: T.switch(x > 0, y := T.sqrt(x), 0) + y, "below 0"),
    "a saturated tanh": (lambda x: T.arctanh(T.tanh(x) * T.tanh(x.T)), "infinite at"),
    "a mask that is added to its opposite": (lambda x: (m := T.switch(x > 0, x, -np.inf)) - m.T, "infinity into NaN"),
    "a long product": (lambda x: x.prod(1), "overflow"),
    "a high power": (lambda x: x**5 + x**20, "overflow"),
    "a log in a scan": (lambda x: symgraph.scan(lambda row: T.log(row), x)[0], "below 0"),
}


@pytest.mark.parametrize("name", UNSAFE)
def test_unsafe_formulas_are_reported(name):
    formula, words = UNSAFE[name]
    (finding,) = symgraph.audit(formula(T.matrix("x")))
    assert words in finding.message
    assert (finding.filename, finding.lineno) == (__file__, formula.__code__.co_firstlineno)


def test_ranges_decide():
    x = T.vector()
    assert symgraph.audit(T.exp(x), ranges={x: (-100, 88)}) == []
    assert "overflow" in symgraph.audit(T.exp(x), ranges={x: (-100, 89)})[0].message
    assert "overflow" in symgraph.audit(x * x, ranges={x: (0, 1e20)})[0].message
    assert symgraph.audit(T.log(x).mean(), ranges={x: (1e-3, np.inf)}) == []


def test_an_intermediate_result_can_have_a_range():
    x = T.vector()
    difference = x[1:] - x[:-1]
    value = T.log(difference).sum()
    assert symgraph.audit([value, T.grad(value, x)], ranges={difference: (0.5, np.inf)}) == []
    assert len(symgraph.audit(value, ranges={difference: (0, 2)})) == 1


def test_state_is_followed_through_its_updates():
    x, v = T.vector(), symgraph.shared(np.zeros(3, "float32"))
    assert symgraph.audit(T.sqrt(v), updates=[(v, 0.9 * v + x * x)]) == []
    assert symgraph.audit(T.sqrt(v), updates=[(v, v + 0.1 * (x * x - v))]) == []
    assert len(symgraph.audit(T.sqrt(v), updates=[(v, v + 2 * (x * x - v))])) > 0
    assert len(symgraph.audit(T.sqrt(v), updates=[(v, 0.9 * v + x)])) == 1
    assert len(symgraph.audit(T.sqrt(v))) == 1  # something else may update it


def test_a_shared_variable_that_is_already_huge_is_taken_as_it_is():
    assert symgraph.audit(symgraph.shared(np.float32([1, 1e3])) ** 2) == []
    assert "overflow" in symgraph.audit(symgraph.shared(np.float32([1, 1e25])) ** 2)[0].message


def test_a_replaced_infinity_is_not_reported():
    degree = T.vector()
    raw = degree**-0.5
    assert symgraph.audit(T.switch(T.isinf(raw), 0, raw), ranges={degree: (0, 9)}) == []
    assert len(symgraph.audit(raw, ranges={degree: (0, 9)})) == 1


def test_an_empty_mean_names_the_input():
    table, rows = T.matrix("table"), T.ivector("rows")
    (finding,) = symgraph.audit(T.tanh(table[rows]).mean(), ranges={table: (0, 1)})
    assert "'rows' is empty" in finding.message
    assert "T.tanh(table[rows]).mean()" in str(finding)


def test_bad_arguments_are_refused():
    x = T.vector()
    for arguments in ({"outputs": 3}, {"outputs": x, "updates": {x: x}}, {"outputs": x, "ranges": {"x": (0, 1)}}):
        with pytest.raises(TypeError, match="variables"):
            symgraph.audit(**arguments)
