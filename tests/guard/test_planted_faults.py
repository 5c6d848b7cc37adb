"""Faults planted in rules and kernels, which the guard and mode=compare must pin on symgraph."""

from dataclasses import replace

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph.backends.plan import executor
from symgraph.graph import Graph, substitute
from symgraph.guard import CompareError
from symgraph.ops.elemwise import SCALARS, Elemwise
from symgraph.ops.scalar.transcendental import arctan
from symgraph.rewrites import pipeline
from symgraph.rewrites.engine import rule

DATA = np.array([0.5, -2, 3], "float32")


def plant_rule(monkeypatch, rules, wrong):
    @rule(arctan, tags=())
    def planted(node, context):
        return wrong(node.inputs[0])

    monkeypatch.setattr(pipeline, rules, [planted, *getattr(pipeline, rules)])


def plant_function(monkeypatch, code):
    """A function that is the identity on NumPy, and `code` in a kernel."""
    scalar = replace(SCALARS["identity"], name="planted", code=code)
    monkeypatch.setitem(SCALARS, "planted", scalar)
    return Elemwise(scalar)


@pytest.mark.parametrize("rules", ["_AFTER_GRADIENT", "CANONICAL_RULES"])
def test_guard_names_the_rule_and_its_flag_cures(rules, monkeypatch, report_of):
    plant_rule(monkeypatch, rules, T.sqrt)
    x = T.fvector("x")
    out = T.log(1 + T.exp(T.arctan(x)))
    report = report_of(symgraph.function([x], out), DATA)
    assert report.causes == ("rule",) and report.filename == __file__
    assert "optimizer_excluding=planted" in str(report) and "fault in symgraph" in str(report)
    symgraph.config.optimizer_excluding = "planted"
    assert np.isfinite(symgraph.function([x], out)(DATA)).all()


@pytest.mark.parametrize("rules", ["_AFTER_GRADIENT", "CANONICAL_RULES"])
def test_compare_names_a_rule_that_is_slightly_wrong(rules, monkeypatch):
    plant_rule(monkeypatch, rules, lambda x: T.arctan2(x, 1.01))
    x, w = T.fvector("x"), symgraph.shared(DATA, name="w")
    f = symgraph.function([x], [], updates=[(w, T.log(1 + T.exp(T.arctan(x))))], mode="compare")
    with pytest.raises(CompareError, match="(?s)formula as written: the update of 'w'.*optimizer_excluding=planted"):
        f(DATA)
    assert np.array_equal(w.get_value(), DATA)


@pytest.mark.parametrize("finish", [T.tanh, T.argmax])
def test_guard_names_the_op_whose_kernel_makes_a_nan(finish, native, monkeypatch, report_of, tmp_path):
    x = T.fvector("x")
    spoilt = plant_function(monkeypatch, "$0 < 0 ? SG_INFINITY - SG_INFINITY : $0")(x * 2)
    report = report_of(symgraph.function([x], finish(spoilt)), DATA)
    assert report.causes == ("kernel",) and "kernel for planted gives nan at [1]" in str(report)
    assert "spoilt = plant_function" in str(report) and {"c": "cc=", "cuda": "device=cpu"}[native] in str(report)
    report.save(tmp_path / "call.zip")
    assert "the call is clean" in str(symgraph.guard.replay_bundle(tmp_path / "call.zip"))


def test_compare_names_the_op_whose_kernel_is_wrong(native, monkeypatch):
    x = T.fvector("x")
    f = symgraph.function([x], T.tanh(plant_function(monkeypatch, "$0 * 1.01f")(x)).sum(), mode="compare")
    with pytest.raises(CompareError, match="(?s)departs from NumPy.*kernel for planted"):
        f(DATA)


@pytest.mark.parametrize("mode", ["nanguard", "compare"])
def test_a_fault_of_fusion_names_the_kernel_and_its_flag_cures(mode, native, monkeypatch):
    make_plan, poison = executor.make_plan, plant_function(monkeypatch, "$0 + (SG_INFINITY - SG_INFINITY)")

    class Miscompiled:
        """Goes wrong wherever an arctan is fused with what reads it."""

        def __init__(self, graph, options, device):
            hit = [n.out for n in graph.nodes if n.op == arctan and n.out in graph.readers and options.fuse]
            wrong = substitute(graph.outputs, {out: poison(arctan(*out.owner.inputs)) for out in hit})
            self.run = make_plan(Graph(graph.inputs, wrong), options, device).run
            self.kernels, self.shortcut = make_plan(graph, options, device).kernels, lambda: None

    monkeypatch.setattr(executor, "make_plan", Miscompiled)
    x = T.fvector("x")
    out = T.sin(T.arctan(x))
    with pytest.raises(
        AssertionError, match=r"(?s)The fused kernel \S+ \(arctan and sin\).*optimizer_excluding=fusion"
    ):
        symgraph.function([x], out, mode=mode)(DATA)
    symgraph.config.optimizer_excluding = "fusion"
    np.testing.assert_allclose(symgraph.function([x], out, mode=mode)(DATA), np.sin(np.arctan(DATA)), rtol=1e-5)


def test_a_nan_that_hangs_on_the_last_digit_is_the_programs(native, monkeypatch, report_of):
    x = T.fvector("x")
    cosine = plant_function(monkeypatch, "$0 * 1.0000001f")(x)
    report = report_of(symgraph.function([x], T.arccos(cosine)), np.array([0, 1], "float32"))
    assert report.op == "arccos" and "last digit" in str(report) and "fault in symgraph" not in str(report)


def test_compare_lets_a_rule_cure_what_decides_an_integer():
    x = T.dvector("x")
    f = symgraph.function([x], T.log(T.exp(x) + T.exp(x / 2)).argmax(), mode="compare")
    assert f([-3000, -2000, -4000]) == 1


def test_compare_passes_a_network_that_trains(native):
    rng = np.random.default_rng(0)
    weights = [symgraph.shared(rng.normal(0, 0.3, shape).astype("float32")) for shape in [(20, 50), (50, 4)]]
    x, labels = T.fmatrix("x"), T.ivector("labels")
    shares = T.nnet.softmax(T.dot(T.maximum(T.dot(x, weights[0]), 0), weights[1]))
    cost = -T.log(shares)[T.arange(labels.shape[0]), labels].mean()
    updates = [(w, w - 0.5 * T.grad(cost, w)) for w in weights]
    step = symgraph.function([x, labels], [cost, shares.argmax(axis=1)], updates=updates, mode="compare")
    data = rng.normal(size=(64, 20)).astype("float32"), rng.integers(4, size=64, dtype="int32")
    costs = [step(*data)[0] for _ in range(20)]
    assert costs[-1] < costs[0] / 2
