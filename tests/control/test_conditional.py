"""`ifelse` and `OpFromGraph`."""

import pickle

import numpy as np
import pytest
from gradient.checking import all_nodes, check_derivatives, normal, prepared, run

import symgraph
import symgraph.tensor as T
from symgraph import OpFromGraph, ifelse
from symgraph.gradient import DisconnectedInputError, DisconnectedType

equal = np.testing.assert_array_equal


def test_only_one_side_runs_and_so_for_the_gradient():
    s, x = T.dscalar(), T.dvector()
    chosen = ifelse(s > 0, x[0] ** 2, x[9] * 2)
    equal(np.hstack(run([s, x], [chosen, T.grad(chosen, x)], 1, [3, 4])), [9, 6, 0])
    with pytest.raises(IndexError):
        run([s, x], [chosen], -1, [3, 4])


@pytest.mark.parametrize("sign", [1, -1])
def test_derivatives(sign):
    def function(m, w):
        common = T.dot(m, w)
        inner = ifelse(m[0, 0] > 9, common, T.sin(common) * 2)
        return ifelse(m.sum() * sign > 0, [inner, w[0]], [T.dot(common, w.T)[:1], m[1]])

    check_derivatives(function, normal(3, 2), normal(2, 2))


def test_the_other_side_sends_no_nan():
    s, m = T.dscalar(), T.dmatrix()
    cost = ifelse(s > 0, T.dot(T.sqrt(m), m).sum(), m.sum())
    equal(run([s, m], [T.grad(cost, m)], -1, [[-1]]), [[[1]]])


def test_gradient_for_a_variable_inside_a_side():
    s = T.dscalar()
    inside = T.exp(s)
    equal(run([s], T.grad(ifelse(s < 1, inside * 3, s), [inside, s]), 0), [3, 3])


def test_work_that_both_need_is_done_once():
    s = T.dscalar()
    common = T.exp(s)
    final = prepared([s], [ifelse(s > 0, common + 1, common * 2), common]).final
    assert [str(node.op) for node in all_nodes(final)].count("exp") == 1


def test_a_long_chain():
    k, chosen = T.lscalar(), T.constant(-1, dtype="int64")
    for case in range(400):
        chosen = ifelse(T.eq(k, case), k * case, chosen)
    assert run([k], [chosen], 7) == [49]


def test_types():
    s, x = T.dscalar(), T.dvector()
    assert len(ifelse(s, [x], [x])) == 1
    assert ifelse(s, s, 0).dtype == "float64"
    for arguments in [(x, s, s), (s, s, x), (s, x, T.fvector())]:
        with pytest.raises(TypeError, match="ifelse"):
            ifelse(*arguments)


def test_op_from_graph():
    x, y, weight = T.dscalar(), T.dscalar(), symgraph.shared(2.0)
    op = OpFromGraph([x, y], [x * y * weight, T.grad(x**2 * y, x)])
    product, slope = op(y, 2 * y)
    equal(
        symgraph.function([y], [product, slope, *T.grad(product, [y, weight])], mode="fast_compile")(3),
        [36, 36, 24, 18],
    )
    with pytest.raises(TypeError, match="expects"):
        op(T.dvector(), y)
    with pytest.raises(symgraph.MissingInputError):
        OpFromGraph([x], [x * y])


def test_gradient_overrides():
    x, y = T.dscalars("x", "y")
    straight = OpFromGraph([x], [T.floor(x)], grad_overrides=lambda inputs, grads: [grads[0] * inputs[0]])
    first = T.grad(straight(y) * 2, y)
    equal(run([y], [straight(y), first, T.grad(first, y)], 2.5), [2, 5, 2])
    partly = OpFromGraph([x, y], [x * y], lop_overrides=[lambda i, o, g: g[0] * o[0], "default"])
    equal(run([x, y], T.grad(partly(x, y), [x, y]), 2, 3), [6, 2])
    cut = OpFromGraph([x, y], [x * y], grad_overrides=["default", DisconnectedType()()])
    with pytest.raises(DisconnectedInputError):
        T.grad(cut(x, y), y)


def test_a_check_on_the_side_not_taken_stays_quiet():
    s = T.dscalar()
    chosen = ifelse(s > 0, T.opt.Assert("must be positive")(s, s > 0) ** 2, s)
    equal(run([s], [chosen, T.grad(chosen, s)], -3), [-3, 1])


def test_overrides_survive_pickling_and_loops():
    x, v = T.dscalar(), T.dvector()
    straight = OpFromGraph([x], [T.floor(x)], grad_overrides=lambda inputs, grads: grads)
    products, _ = symgraph.scan(lambda a, p: p * straight(a), v, 1.0)
    v, gradient = pickle.loads(pickle.dumps((v, T.grad(products[-1], v))))
    equal(run([v], [gradient], [2.5, 3.5]), [[3, 2]])


def test_a_cheap_choice_between_equal_shapes_needs_no_branch():
    g, other = T.dvectors("g", "other")
    norm = g.norm(2)
    clipped = ifelse(norm > 1, g / norm, g)
    for value, expected in [([3, 4], [0.6, 0.8]), ([0, 0], [0, 0])]:
        np.testing.assert_allclose(run([g], [clipped], value)[0], expected)
    assert "branch" not in [str(node.op) for node in prepared([g], [clipped]).final.nodes]
    # The side not taken may have another shape, or operands that do not fit.
    equal(run([g, other], [ifelse(norm > 1, other, g), ifelse(norm > 1, g + other, g)], [0], [1, 2]), [[0], [0]])
