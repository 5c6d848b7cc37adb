"""Faults that rules once had, as rules that a test can put back."""

import symgraph.tensor as T
from symgraph.ops.gathering import Put
from symgraph.ops.reduction import Cumulative
from symgraph.ops.scalar.arithmetic import mul, pow_, sub
from symgraph.ops.scalar.stable import barrier
from symgraph.ops.scalar.transcendental import exp, log, sigmoid
from symgraph.ops.views import Alloc
from symgraph.rewrites import pipeline
from symgraph.rewrites.engine import rule
from symgraph.rewrites.simplify.matching import made_by


@rule(sub, tags=())
def add_each_occurrence(node, context):
    """`w - rate * inc(zeros, v, i)` as `inc(w, -rate * v, i)`, one element of v at a time."""
    weights, step = node.inputs
    if not (product := made_by(step, mul)) or not (put := made_by(product.inputs[1], Put)):
        return None
    rate, (zeros, shares, *indices) = product.inputs[0], put.inputs
    if put.op.mode != "inc" or rate.ndim or not made_by(zeros, Alloc) or weights.type != put.out.type:
        return None
    return Put("inc")(weights, -(rate * shares), *indices)


@rule(log, tags=())
def one_shift_for_a_running_sum(node, context):
    """`log(cumsum(exp(x)))`, shifted by the largest x of all, which the early sums have not met yet."""
    running = made_by(node.inputs[0], Cumulative)
    if not running or running.op.kind != "sum" or not (terms := made_by(running.inputs[0], exp)):
        return None
    x = T.cast(terms.inputs[0], "float64")
    peak = x.max(running.op.axis, keepdims=True)
    return T.cast(log(barrier(running.op(exp(x - peak)))) + peak, node.out.dtype)


@rule(pow_, tags=())
def power_through_the_exponent(node, context):
    """`sigmoid(x) ** p` as `exp(-p * softplus(-x))` for x > 0. It no longer rounds as its slope does."""
    if not (base := made_by(node.inputs[0], sigmoid)):
        return None
    x, power = base.inputs[0], node.inputs[1]
    return barrier(T.switch(x > 0, exp(barrier(-power * T.nnet.softplus(-x))), barrier(base.out) ** power))


def plant(monkeypatch, fault):
    """Have `fault` tried before every other rule of its stage."""
    for stage in ["CANONICAL_RULES"] if fault is add_each_occurrence else ["_BEFORE_GRADIENT", "_AFTER_GRADIENT"]:
        monkeypatch.setattr(pipeline, stage, [fault, *getattr(pipeline, stage)])
