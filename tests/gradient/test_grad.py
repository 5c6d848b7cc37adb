"""What `grad` accepts, returns and refuses, and what its deferred nodes mean."""

import pickle

import numpy as np
import pytest
from gradient.checking import check_derivatives, normal, prepared, run

import symgraph
import symgraph.tensor as T
from symgraph import gradient as G
from symgraph.gradient import DisconnectedInputError, NullTypeGradError, clone, grad
from symgraph.graph import Graph

equal, close = np.testing.assert_array_equal, np.testing.assert_allclose


def test_containers_and_names():
    x, y = T.dscalars("x", "y")
    cost = x * y
    cost.name = "c"
    assert grad(cost, x).name == "(dc/dx)"
    assert type(grad(cost, (x, y))) is tuple
    equal(run([x, y], grad(cost, {"a": x, "b": y, "c": x}.values()), 2, 3), [3, 2, 3])
    equal(run([x, y], [grad(x, x), grad(cost, cost)], 2, 3), [1, 1])


def test_dtypes():
    symgraph.config.floatX = "float32"
    x, d, i = T.fvector(), T.dvector(), T.ivector()
    costs = [(x * d, x), (x / x.shape[0], x), (x.mean(), x), (i * x, i), (i * i, i), (x.astype("float64") * d, x)]
    gradients = [grad(cost.sum(), wrt) for cost, wrt in costs]
    assert [g.dtype for g in gradients] == ["float64", "float64", "float32", "float64", "float32", "float32"]
    equal(run([x, d, i], gradients, [1, 2], [0.1, 3], [5, 6])[:5], [[0.1, 3], [0.5, 0.5], [0.5, 0.5], [1, 2], [0, 0]])


def test_a_float64_cost_leaves_the_gradients_further_back_float32():
    x, w, b = T.fmatrix(), T.fmatrix(), T.fvector()
    gradients = grad(T.tanh(T.dot(x, w) + b).sum() / x.shape[0], [w, b])
    assert [gradient.dtype for gradient in gradients] == ["float32", "float32"]
    final = prepared([x, w, b], gradients).final
    assert all(node.out.ndim == 0 for node in final.nodes if node.out.dtype == "float64")
    assert {node.out.dtype for node in final.nodes if str(node.op) == "dot"} == {"float32"}


def test_disconnected():
    x, y, i = T.dvector("x"), T.dvector("y"), T.lscalar("i")
    for cost, wrt in [(x.sum(), y), (x[i], i), (x.sum() * y.shape[0], y), (G.disconnected_grad(x).sum(), x)]:
        with pytest.raises(DisconnectedInputError, match=f"(?s)'{wrt.name}'.*test_grad.py"):
            grad(cost, wrt)
    equal(run([y], [grad(x.sum(), y, disconnected_inputs="ignore")], [1, 2]), [[0, 0]])
    with pytest.warns(UserWarning, match="does not depend"):
        assert grad(x.sum(), y, disconnected_inputs="warn", return_disconnected="None") is None


def test_bad_arguments():
    x = T.dvector("x")
    with pytest.raises(TypeError, match="must be a scalar"):
        grad(x, x)
    with pytest.raises(TypeError, match="wrt"):
        grad(x.sum(), [np.ones(2)])
    with pytest.raises(ValueError, match="disconnected_inputs"):
        grad(x.sum(), x, disconnected_inputs="skip")
    with pytest.raises(ValueError, match="dimensions"):
        grad(None, x, known_grads={2 * x: x.sum()})


def test_markers():
    x = T.dvector()
    marked = [G.zero_grad(x), G.grad_clip(x, -1, 1) * 5, G.grad_scale(x, 3), G.disconnected_grad(x) * x]
    equal(run([x], [grad(m.sum(), x) for m in marked], [2]), [[0], [1], [3], [2]])
    with pytest.raises(NullTypeGradError, match="undefined"):
        grad(G.undefined_grad(x).sum(), x)
    assert isinstance(grad(G.undefined_grad(x).sum(), x, null_gradients="return").type, G.NullType)
    equal(run([x], [grad(grad((G.zero_grad(x) * x**2).sum(), x).sum(), x)], [3]), [[6]])


def test_constants_and_known_gradients():
    x, other = T.dscalar(), T.dscalar()
    square = x**2
    cost = square * x
    equal(run([x], grad(cost, [x, square], consider_constant=[square, other]), 3), [9, 3])
    equal(run([x], [grad(None, x, known_grads={square: x})], 3), [18])
    # A known gradient stands in for whatever the cost would send to that variable.
    equal(run([x], [grad(cost, x, known_grads={square: T.constant(1.0)})], 3), [15])
    one = T.constant(2.0, dtype="float64")
    equal(run([x], [grad(T.exp(one - 2) * x * 2.0, one)], 3), [6])


def stable(inputs, outputs, *values):
    return symgraph.function(inputs, outputs, mode="fast_compile")(*values)


def test_an_intermediate_is_a_barrier_to_its_own_gradient_only():
    x = T.dvector()
    z = 2 * x
    p = T.nnet.sigmoid(z)
    cost = T.log(p).sum()
    got = stable([x], [cost, *grad(cost, [x, z, p])], [-1000, 0])
    close(got[0], -2000 - np.log(2))
    equal(got[1:], [[2, 1], [1, 0.5], [np.inf, 2]])


def test_second_order_for_an_intermediate():
    x = T.dscalar()
    h = T.exp(x)
    first = grad(h**2, x)  # 2 h * h
    close(stable([x], [grad(first, h), grad(first**2, first)], 0.5), [4 * np.exp(0.5), 4 * np.exp(1)])


def test_clone_replaces_in_the_result_of_a_gradient():
    x, y, z = T.dscalars("x", "y", "z")
    g = grad(x**2 * y, x)  # 2 x y
    equal(run([y], [clone(g, {x: y})], 3), [18])
    equal(run([x], [clone(g, {y: x**2})], 3), [54])
    equal(run([x, y], [clone(g, {x: 2 * x}), clone(g, {x: y, y: x + 1}), clone(g, {x: 5.0})], 3, 2), [24, 16, 20])
    equal(run([x], [grad(clone(g, {y: x**2}), x)], 3), [54])


def test_clone_of_an_intermediate_on_the_path():
    x, w, z = T.dscalars("x", "w", "z")
    h = T.tanh(x)
    cost = w * h**2
    for_x, for_w = grad(cost, [x, w])
    close(stable([x, w, z], clone([cost, for_x], {h: z}), 9, 2, 0.5), [0.5, 2 * 2 * 0.5 * 0.75])
    close(stable([x, w, z], grad(clone(for_x, {h: z}), z), 9, 2, 0.5), 4 * (1 - 3 * 0.25))
    assert symgraph.function([h, w], for_w, mode="fast_compile")(0.5, 2) == 0.25


def test_givens_keep_a_gradient_stable():
    x, w = T.dvector(), symgraph.shared(np.ones(1))
    g = grad(T.log(T.nnet.sigmoid(x * w)).sum(), [w, x])
    equal(symgraph.function([], g, givens={x: w * -1000}, mode="fast_compile")(), [[-1000], [1]])


def test_clone_checks_types():
    x, m, count = T.dvector("x"), T.fmatrix("m"), symgraph.shared(1.0)
    with pytest.raises(TypeError, match="'x'.*'m'"):
        clone(x * 2, {x: m})
    assert clone(x * 2, {x: m}, strict=False).type == m.type
    twin = clone(count, share_inputs=False)
    twin.set_value(5.0)
    assert twin is not count and count.get_value() == 5


def test_a_print_runs_once(capsys):
    x = T.dscalar()
    cost = T.log(1 + T.exp(symgraph.printing.Print("seen")(T.log(1 + x)))) ** 2
    stable([x], [cost, grad(cost, x)], 1)
    assert capsys.readouterr().out.count("seen") == 1


def test_gradient_nodes_point_at_the_forward_line():
    x = T.dvector()
    root = T.sqrt(x)
    graph = prepared([x], [grad(root.sum(), x)]).written
    (division,) = [node for node in graph.nodes if str(node.op) == "true_div"]
    assert division.origin.gradient and "root = T.sqrt(x)" in division.origin.location.text


def test_pickles_while_deferred():
    x = T.dvector()
    copy, g = pickle.loads(pickle.dumps((x, grad((G.grad_scale(x, 2) ** 2).sum(), x))))
    equal(run([copy], [g], [1, 2]), [[4, 8]])


def test_test_values():
    symgraph.config.compute_test_value = "raise"
    x = T.dvector()
    x.tag.test_value = np.array([1.0, 2.0])
    equal(grad((x**2).sum(), x).tag.test_value, [2, 4])


def test_separate_calls_are_expanded_together():
    weights, layers = [T.dscalar() for _ in range(300)], [T.dscalar()]
    for weight in weights:
        layers.append(T.tanh(layers[-1] * weight))
    passes = []
    graph = Graph([layers[0], *weights], [grad(layers[-1], v) for v in (*weights, *layers)])
    expanded = G.expand_gradients(graph, lambda forward: passes.append(forward) or forward)
    assert len(passes) <= 2
    assert len(expanded.nodes) < 12 * len(weights)


def test_a_deep_graph():
    x = y = T.dscalar()
    for _ in range(5000):
        y = -y
    assert stable([x], grad(y * x, x), 3) == 6


def test_many_unrolled_descent_steps():
    rate, start = T.dscalar(), T.dscalar()
    w = start
    for _ in range(60):
        w = w - rate * grad(w**2 / 2, w)
    close(stable([rate, start], grad(w, rate), 0.01, 1), -60 * 0.99**59)


class Scale(symgraph.Op):
    """x times k, and the number of elements."""

    __props__ = ()

    def make_node(self, x, k):
        return symgraph.Apply(self, [x, k], [x.type(), T.lscalar()])

    def perform(self, node, inputs, storage):
        storage[0][0], storage[1][0] = inputs[0] * inputs[1], np.array(inputs[0].size)


class PartlyDifferentiable(Scale):
    def grad(self, inputs, grads):
        assert isinstance(grads[1].type, G.DisconnectedType)
        return [grads[0] * inputs[1], G.grad_not_implemented(self, 1, inputs[1], "Ask again later.")]


class WithPattern(Scale):
    def connection_pattern(self, node):
        return [[True, False], [False, False]]

    def L_op(self, inputs, outputs, grads):
        return [grads[0] * outputs[0] / inputs[0], G.DisconnectedType()()]


class WrongRank(Scale):
    def grad(self, inputs, grads):
        return [grads[0].sum(), None]


def test_users_ops():
    x, k = T.dvector("x"), T.dscalar("k")
    for op in (PartlyDifferentiable(), WithPattern()):
        equal(run([x, k], [grad(op(x, k)[0].sum(), x)], [1, 2], 3), [[3, 3]])
    with pytest.raises(NullTypeGradError, match="Ask again later"):
        grad(PartlyDifferentiable()(x, k)[0].sum(), k)
    with pytest.raises(DisconnectedInputError):
        grad(WithPattern()(x, k)[0].sum(), k)
    with pytest.raises(ValueError, match="0 dimensions"):
        grad(WrongRank()(x, k)[0].sum(), x)
    with pytest.raises(AttributeError, match="no grad method"):
        grad(Scale()(x, k)[0].sum(), x)
    other = T.dscalar()
    equal(run([x, k, other], [grad(Scale()(x, k)[0].sum() * other, other)], [1, 2], 3, 1), [9])


def test_jacobians_and_their_products():
    x, u, v = T.dvectors("x", "u", "v")
    a, at, left, right = normal(3, 4), normal(4), normal(3), normal(4)[::-1]
    y = T.tanh(T.dot(a, x))
    slope = 1 - np.tanh(a @ at) ** 2
    jacobian, hessian = slope[:, None] * a, a.T @ ((-2 * np.tanh(a @ at) * slope)[:, None] * a)
    outputs = [G.jacobian(y, x), G.Lop(y, x, u), G.Rop(y, x, v), G.hessian(y.sum(), x), G.Rop(grad(y.sum(), x), x, v)]
    expected = [jacobian, left @ jacobian, jacobian @ right, hessian, hessian @ right]
    for got, wanted in zip(run([x, u, v], outputs, at, left, right), expected, strict=True):
        close(got, wanted)


def test_outputs_computed_from_each_other():
    x, v = T.dscalar(), T.dscalar()
    square = x**2
    equal(run([x, v], [G.Lop([square, square * x], x, [v, v]), *G.Rop([square, square * x], x, v)], 2, 1), [16, 4, 12])


def test_rop_of_something_unrelated():
    x, y = T.dscalar(), T.dscalar()
    with pytest.raises(DisconnectedInputError, match="Rop"):
        G.Rop(2 * y, x, x)
    equal(run([x, y], [G.Rop(2 * y, x, x, disconnected_outputs="ignore")], 1, 2), [0])


def test_subgraph_grad():
    x, a, b = T.dscalars("x", "a", "b")
    hidden = a * x
    (for_b,), (for_hidden,) = G.subgraph_grad([b], [hidden], cost=(b * hidden) ** 2)
    (for_a,), _ = G.subgraph_grad([a], [x], start={hidden: for_hidden}, cost=a**2)
    equal(run([x, a, b], [for_a, for_b], 1, 2, 3), [40, 24])


def test_verify_grad():
    G.verify_grad(lambda a, b: T.dot(a, b), [normal(2, 3), normal(3).astype("float32")])
    with pytest.raises(G.GradientError, match="input 0"):
        G.verify_grad(lambda x: G.grad_scale(x, 1.01), [normal(3)])


def test_a_loop_of_gradients_is_differentiated_for_a_variable_on_their_way():
    x, at, weights = T.dvector("x"), normal(3), normal(3, 3)
    h = T.sin(x)
    y = h**3 + h.sum() * x
    looped = G.jacobian(y, x), G.hessian(y.sum(), x)
    unrolled = [T.stack([grad(vector[i], x) for i in range(3)]) for vector in (y, grad(y.sum(), x))]
    for matrices in zip(looped, unrolled, strict=True):
        matrices = pickle.loads(pickle.dumps((x, h, matrices)))
        own_x, own_h, costs = *matrices[:2], [(matrix * weights).sum() for matrix in matrices[2]]
        for wrt in (own_h, own_x):
            close(*run([own_x], [grad(cost, wrt) for cost in costs], at))
        close(*run([own_x], clone(costs, {own_h: T.cos(own_x)}), at))


def test_loops_of_gradients_nest_and_carry_states():
    def model(x, rows):
        y = T.tanh(x) * x.sum()

        def step(row, total):
            return T.sin(total) + G.jacobian(y * row * total, x).sum(0) + grad((y * row).sum(), x)

        return symgraph.scan(step, rows * x, T.ones_like(x))[0]

    check_derivatives(model, normal(2), normal(3, 2), order=1)


@pytest.mark.parametrize(
    "stretch",
    [
        lambda m, v: T.alloc(v, 3, 2),
        lambda m, v: T.set_subtensor(m[:2], v),
        lambda m, v: T.inc_subtensor(m[[0, 2, 0]], v),
        lambda m, v: T.switch(m > 0, T.set_subtensor(m[:2], T.sqrt(v**2)), 0),
    ],
)
def test_an_axis_that_stretches_only_at_run_time_is_summed(stretch):
    check_derivatives(lambda m, v: stretch(m, T.unbroadcast(v, 0)), normal(3, 2), normal(1, 2))


def test_a_composite_op_keeps_to_its_connection_pattern():
    x, y = T.dscalars("x", "y")
    first, second = symgraph.OpFromGraph([x, y], [x * y, x * y], connection_pattern=[[True, True], [False, True]])(x, y)
    close(run([x, y], grad(first + second, [x, y]), 2, 3), [6, 2])
    with pytest.raises(DisconnectedInputError):
        grad(first, y)


def test_a_zero_gradient_still_uses_the_inputs_of_its_cost():
    x, weight = T.dvector("x"), symgraph.shared(np.ones(2))
    equal(symgraph.function([x], grad(T.mean(x * weight > 0), weight), mode="fast_compile")([1, 2]), [0, 0])


def test_an_expression_typed_twice_is_explained():
    m = T.dmatrix("m")
    with pytest.raises(DisconnectedInputError, match=r"view of 'm'.*typed twice"):
        grad(m.T.sum(), m.T)


def test_the_hessian_for_a_matrix_or_a_scalar_has_its_shape_twice():
    w, s, x = T.dmatrix("w"), T.dscalar("s"), np.arange(12.0).reshape(4, 3)
    cost = s**3 * (T.dot(x, w) ** 2).sum()
    of_matrix, of_scalar = symgraph.function([w, s], G.hessian(cost, [w, s]))(np.ones((3, 2)), 2)
    np.testing.assert_allclose(of_matrix, 16 * np.einsum("ik,jl->ijkl", x.T @ x, np.eye(2)))
    np.testing.assert_allclose(of_scalar, 12 * ((x @ np.ones((3, 2))) ** 2).sum())
