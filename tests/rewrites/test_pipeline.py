"""The engine, and the choice of which rules it runs."""

import gc

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph.graph import Graph, evaluate_graph
from symgraph.ops.scalar.arithmetic import add
from symgraph.ops.scalar.transcendental import exp
from symgraph.rewrites.engine import rewrite, rule
from symgraph.rewrites.pipeline import Settings, all_rules, prepare
from symgraph.rewrites.selection import LEVELS


def ops(graph):
    return [str(node.op) for node in graph.nodes]


def softplus_at_1000(**settings):
    x = T.dscalar()
    value = T.log(1 + T.exp(x))
    final = prepare(Graph([x], [value, T.grad(value, x)]), Settings(**settings)).final
    return [float(result) for result in evaluate_graph(final, [np.array(1000.0)])]


@pytest.mark.parametrize("level", LEVELS)
def test_every_level_but_none_stabilises_before_differentiating(level):
    np.testing.assert_array_equal(softplus_at_1000(optimizer=level), [np.inf, np.nan] if level == "none" else [1000, 1])


def test_tags_include_and_exclude():
    assert softplus_at_1000(excluding=("stabilize",))[0] == np.inf
    assert softplus_at_1000(excluding=("fast_run",))[0] == np.inf
    assert softplus_at_1000(optimizer=None, including=("stabilize",)) == [1000, 1]
    assert softplus_at_1000(excluding=("fusion:inplace", "local_mul_canonizer", "canonicalize")) == [1000, 1]


def test_one_rule_can_be_turned_off_by_a_flag():
    x = T.dvector()
    symgraph.config.optimizer_excluding = "power_to_products"
    assert ops(prepare(Graph([x], [x**2 * 1]), Settings.from_config()).final) == ["pow"]


def test_an_unknown_name_is_an_error_with_a_suggestion():
    with pytest.raises(ValueError, match="Did you mean 'stabilize'"):
        softplus_at_1000(excluding=("stabilise",))


def test_rules_have_names_of_their_own():
    names = [each.name for each in all_rules()]
    assert len(set(names)) == len(names)


def test_constants_are_stabilised_before_they_are_folded():
    final = prepare(Graph([], [T.log(1 + T.exp(T.constant(1000.0)))]), Settings()).final
    assert final.nodes == [] and final.outputs[0].data == 1000


def test_composite_primitives_are_expanded_without_an_optimizer():
    x = T.dmatrix()
    stages = prepare(Graph([x], [T.nnet.softmax(x)]), Settings("none"))
    assert ops(stages.stabilized) == ["softmax{1}"]
    assert "exp" in ops(stages.final)
    assert stages.firings == []


def test_a_firing_and_its_nodes_know_their_line():
    x = T.dvector()
    cube = x**3
    stages = prepare(Graph([x], [cube]), Settings())
    assert [(f.rule, f.origin.location) for f in stages.firings] == [("power_to_products", cube.owner.origin.location)]
    assert {node.origin for node in stages.final.nodes} == {cube.owner.origin.rewritten("power_to_products")}
    assert cube.owner.origin.rules == ()
    assert gc.isenabled()


def test_equal_nodes_merge_in_either_order():
    x, y = T.dvector(), T.dvector()
    assert ops(rewrite(Graph([x, y], [(x * y + 2) - (2 + y * x), y - x, x - y]), [])) == ["mul", "add", *["sub"] * 3]


def test_rules_that_never_settle_still_end():
    @rule(add, tags=())
    def grow(node, context):
        return (node.inputs[0] + 0) + (node.inputs[1] + 0)

    x, y = T.dscalar(), T.dscalar()
    assert evaluate_graph(rewrite(Graph([x, y], [x + y]), [grow]), [np.array(1.0), np.array(2.0)]) == [3]


def test_no_rule_looks_behind_an_input():
    inner = exp(T.dvector())
    final = prepare(Graph([inner], [T.log(inner), inner.shape[0]]), Settings()).final
    np.testing.assert_array_equal(evaluate_graph(final, [np.ones(2)])[0], [0, 0])


def test_the_work_is_linear_in_the_depth():
    def firings_and_nodes(steps):
        x, w = T.dtensor3(), T.dmatrix()
        h = T.zeros_like(x[0])
        for step in range(steps):
            h = T.tanh(T.dot(h, w) + x[step]) ** 2
        stages = prepare(Graph([x, w], T.grad(h.mean(), [x, w])), Settings())
        return len(stages.final.nodes) + len(stages._log)

    assert firings_and_nodes(400) < 10.5 * firings_and_nodes(40)
