"""mode=compare against the truth: what it must stop, and what it must let through."""

import numpy as np
import pytest
from campaign import planted

import symgraph
import symgraph.tensor as T
from symgraph.control import ifelse
from symgraph.guard import CompareError
from symgraph.ops.scalar.transcendental import arctan
from symgraph.rewrites import pipeline
from symgraph.rewrites.engine import rule
from symgraph.tensor.nlinalg import matrix_inverse
from symgraph.tensor.shared_randomstreams import RandomStreams


def embedding_step(rate, dtype="float32"):
    table, tokens = symgraph.shared(np.ones((4, 2), dtype), name="table"), T.lvector("tokens")
    new = table - np.asarray(rate, dtype) * T.grad(table[tokens].mean(), table)
    return table, symgraph.function([tokens], [], updates=[(table, new)], mode="compare")


# The step is half the rate. The smaller ones are three units in the last place of the weight.
STEPS = [(1e-3, "float32"), (6 * 2.0**-24, "float32"), (6 * 2.0**-53, "float64")]


@pytest.mark.parametrize(("rate", "dtype"), STEPS)
def test_a_lost_embedding_update_is_stopped_and_its_rule_named(rate, dtype, monkeypatch):
    planted.plant(monkeypatch, planted.add_each_occurrence)
    table, step = embedding_step(rate, dtype)
    message = r"(?s)the update of 'table' is 1 at \[0, 0\] instead of 0.999.*optimizer_excluding=add_each_occurrence"
    with pytest.raises(CompareError, match=message) as caught:
        step(np.zeros(20_000, "int64"))
    assert caught.value.cause == "rule" and (table.get_value() == 1).all()


@pytest.mark.parametrize(("rate", "dtype"), STEPS)
def test_a_sound_embedding_update_passes(rate, dtype):
    table, step = embedding_step(rate, dtype)
    step(np.zeros(20_000, "int64"))
    assert table.get_value()[0, 0] == pytest.approx(1 - rate / 2, abs=rate / 500)


def test_an_exact_result_that_becomes_infinite_is_stopped(monkeypatch):
    planted.plant(monkeypatch, planted.one_shift_for_a_running_sum)
    x = T.dvector("x")
    with pytest.raises(CompareError, match=r"(?s)is -inf at \[0\] instead of -400.*one_shift_for_a_running_sum"):
        symgraph.function([x], T.log(T.cumsum(T.exp(x))), mode="compare")([-400, 400])


def test_a_gradient_that_loses_digits_is_stopped(monkeypatch):
    planted.plant(monkeypatch, planted.power_through_the_exponent)
    x = T.fvector("x")
    slope = T.grad(T.arctanh(T.nnet.sigmoid(x) ** 1.5).sum(), x)
    with pytest.raises(CompareError, match="(?s)instead of 0.49999.*power_through_the_exponent"):
        symgraph.function([x], slope, mode="compare")([14.53125])


def test_the_shift_of_a_softmax_may_round_and_nothing_else(monkeypatch):
    x, data = T.dmatrix("x"), np.random.default_rng(0).uniform(-300, 300, (50, 8))
    shares = T.exp(x) / T.exp(x).sum(1, keepdims=True)
    symgraph.function([x], [shares, T.grad(T.log(T.exp(x).sum(1)).sum(), x)], mode="compare")(data)

    @rule(arctan, tags=())
    def inexact(node, context):
        return T.arctan2(node.inputs[0], 1) * np.float64(1 + 2.0**-45)

    monkeypatch.setattr(pipeline, "CANONICAL_RULES", [inexact, *pipeline.CANONICAL_RULES])
    with pytest.raises(CompareError, match="inexact"):
        symgraph.function([x], T.arctan(shares), mode="compare")(data)


def _loop(x):
    states, _ = symgraph.scan(lambda row, h: T.tanh(T.dot(row, x[:30]) + 3 * h), x, x[0])
    return T.grad(states[-1].sum(), x)


def _noisy(x):
    draws = RandomStreams(1)
    return T.log(1 + T.exp(x * draws.binomial(x.shape, p=0.5, dtype=x.dtype) + draws.normal(x.shape, dtype=x.dtype)))


SOUND = {
    "long sum of equal terms": lambda x: T.dot(T.ones((2, 30_000), x.dtype), T.alloc(x[0, 0] / 7, 30_000, 3)) * 1,
    "sums that cancel": lambda x: (x - x.mean(0)).sum(0) + T.dot(x.T, x - x.mean(0)).sum(0) * 1,
    "variance far from zero": lambda x: ((x + 1e4) ** 2).mean(0) - (x + 1e4).mean(0) ** 2,
    "nearly singular": lambda x: matrix_inverse(T.dot(x[:29].T, x[:29]) + 1e-4 * T.eye(30, dtype=x.dtype)) * 1,
    "decisions on the last digit": lambda x: T.cast(T.log(T.exp(x)) > x, x.dtype) + T.floor(T.exp(T.log(abs(x))) / x),
    "overflow in any precision": lambda x: T.log(T.exp(x * 1e5).sum(1)),
    "cancellation in any precision": lambda x: T.grad(T.log(1 - T.nnet.sigmoid(x * 100)).sum(), x),
    "chaotic loop": _loop,
    "branch": lambda x: T.grad(ifelse(x.sum() > 0, T.log(1 + T.exp(x)), T.log(T.nnet.sigmoid(x))).sum(), x),
    "random draws": _noisy,
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sound_programs_pass(dtype, backend):
    symgraph.config.floatX = dtype
    x = T.matrix("x")
    outputs = [formula(x) for formula in SOUND.values()]
    f = symgraph.function([x], outputs, mode="compare")
    results = f(np.random.default_rng(0).normal(size=(40, 30)).astype(dtype))
    assert all(np.isfinite(result).all() for result in results)
