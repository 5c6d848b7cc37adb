"""Gradients of loops against finite differences. `check_derivatives` also compares the loop rules with no rules."""

import numpy as np
import pytest
from gradient.checking import all_nodes, check_derivatives, normal, prepared, run

import symgraph
import symgraph.tensor as T
from symgraph import gradient as G
from symgraph import ifelse, scan, until
from symgraph.ops.products import MatMul
from symgraph.ops.scan import Scan

sigmoid = T.nnet.sigmoid


def lstm(xs, start, w, u, b, n=2, **options):
    def step(x, h, c):
        z = T.dot(x, w) + T.dot(h, u) + b
        c = sigmoid(z[:, :n]) * c + sigmoid(z[:, n : 2 * n]) * T.tanh(z[:, 2 * n : 3 * n])
        return [sigmoid(z[:, 3 * n :]) * T.tanh(c), c]

    return scan(step, xs, [start, start], **options)[0][0]


def masked_gru(xs, start, u):
    def step(x, keep, h):
        gate = sigmoid(x + T.dot(h, u))
        new = gate * h + (1 - gate) * T.tanh(x + T.dot(gate * h, u.T))
        return T.switch(keep.dimshuffle(0, "x"), new, h)

    return scan(step, [xs, np.array([[1, 1, 1], [1, 0, 1], [0, 0, 1], [1, 1, 0]])], start, go_backwards=True)[0]


def language_model(table, h, u):
    def step(word, following, h):
        h = T.tanh(table[word] + T.dot(u, h))
        return h, T.log(T.nnet.softmax(T.dot(h, table.T))[0, following])

    return scan(step, dict(input=np.array([0, 2, 2, 1]), taps=[0, 1]), [h, None])[0][1]


def attention(keys, h, w):
    def step(h):
        weights = T.nnet.softmax(T.tanh(keys + T.dot(h, w).dimshuffle("x", 0)).sum(1))[0]
        return T.dot(weights, keys)

    return scan(step, outputs_info=h, n_steps=3)[0]


def ragged(x, w):
    return scan(lambda t, total: total * w + T.exp(x[: t + 1] * w).sum() / 9, T.arange(4), w)[0]


def nested(x, w):
    return scan(lambda rows, h: scan(lambda a, g: T.tanh(T.dot(g, w) + a), rows, h)[0][-1], x, w[0])[0]


def with_a_gradient_inside(x, w):
    return scan(lambda p: p - 0.1 * T.grad(T.cosh(T.dot(w, p)).sum(), p), outputs_info=x, n_steps=3)[0]


def writes_a_buffer(x, buffer):
    return scan(lambda t, b: T.set_subtensor(b[t], T.sin(b[t - 1] * x[t])), T.arange(1, 4), buffer)[0][-1]


X, H, U, V = normal(4, 3, 2), normal(3, 2), normal(2, 2), normal(4)
LSTM = (X, H, normal(2, 8), normal(2, 8)[::-1], normal(8))
LOOPS = {
    "lstm": (lstm, *LSTM),
    "last step of an lstm": (lambda *a: lstm(*a)[-1], *LSTM),
    "fewer steps than rows": (lambda *a: lstm(*a, n_steps=3)[-1], *LSTM),
    "two layers": (lambda x, *a: lstm(lstm(x, *a), *a)[-1], *LSTM),
    "masked gru": (masked_gru, X, H, U),
    "language model": (language_model, H, normal(2), U),
    "attention": (attention, H, normal(2), U),
    "taps": (lambda x, s: scan(lambda a, b, p, q: a * p + T.sin(b * q), dict(input=x, taps=[1, -1]),
                               dict(initial=s, taps=[-1, -3]))[0], normal(6), normal(3)),
    "unequal sequences": (lambda x, y: scan(lambda a, b, s: s * a + b, [x, y], x[0])[0], V, normal(6)),
    "map of products": (lambda x, w: scan(lambda a: [T.dot(a, w), T.dot(w, a.T).max(0), w, a], x)[0], X, U),
    "swapped states": (lambda a, b: scan(lambda p, q: [q, p * q], None, [a, b], n_steps=3)[0], 0.7, 1.1),
    "integer state": (lambda x: scan(lambda i, s: [i + 1, s * x[i]], None, [np.int64(0), x[0]], n_steps=3)[0][1], V),
    "until": (lambda x, w: scan(lambda a, s: (s * w + a, until(s > 2)), x, w)[0], [0.5, 1, 0.3, 0.2, 9], 1.2),
    "ifelse inside": (lambda x, w: scan(lambda a, s: ifelse(a > 0, T.sqrt(a) * s, s + w), x, w)[0], [1, -1, 2], 0.5),
    "rows of changing length": (ragged, V, 0.4),
    "nested": (nested, X, U),
    "gradient inside": (with_a_gradient_inside, normal(2), U / 2),
    "buffer": (writes_a_buffer, V, V[::-1]),
    "broadcastable state": (lambda x, s, u: scan(lambda a, h: T.tanh(T.dot(h, u) + a), x, s)[0], H, normal(1, 2), U),
    "one step": (lambda x, s: scan(lambda a, h: a * h, x, s)[0], normal(1, 2), normal(2)),
}  # fmt: skip


@pytest.mark.parametrize("name", LOOPS)
def test_first_and_second_order(name):
    check_derivatives(*LOOPS[name])


def test_third_order():
    check_derivatives(lambda x, w: scan(lambda a, s: T.sin(s * w + a), x, w)[0][-1], V, 0.3, order=3)


def test_lstm_values():
    xs, h, w, u, b = LSTM
    c = h
    for x in xs:
        forget, write, new, read = np.split(x @ w + h @ u + b, 4, axis=1)
        c = c / (1 + np.exp(-forget)) + np.tanh(new) / (1 + np.exp(-write))
        h = np.tanh(c) / (1 + np.exp(-read))
    inputs = [T.dtensor3(), T.dmatrix(), T.dmatrix(), T.dmatrix(), T.dvector()]
    np.testing.assert_allclose(run(inputs, [lstm(*inputs)[-1]], *LSTM)[0], h)


def test_no_steps():
    inputs = [T.dtensor3(), T.dmatrix(), T.dmatrix(), T.dmatrix(), T.dvector()]
    values = (X[:0], *LSTM[1:])
    for gradient, value in zip(run(inputs, T.grad(lstm(*inputs).sum(), inputs), *values), values, strict=True):
        np.testing.assert_array_equal(gradient, np.zeros_like(value), strict=True)


@pytest.mark.parametrize(
    ("truncate", "expected"), [(2, [0, 0, 1, 1, 0, 2]), (4, [1, 1, 1, 1, 1, 4]), (9, [1] * 5 + [4])]
)
def test_truncate_gradient(truncate, expected):
    x, start, w = T.dvector(), T.dscalar(), T.dscalar()
    totals, _ = scan(lambda a, total: total + a + w, x, start, truncate_gradient=truncate)
    np.testing.assert_array_equal(np.hstack(run([x, start, w], T.grad(totals[-1], [x, start, w]), V, 0, 0)), expected)


def test_through_an_updated_shared_variable():
    x, total = T.dvector(), symgraph.shared(2.0)
    _, updates = scan(lambda a: {total: total * a}, x)
    got = symgraph.function([x], T.grad(updates[total], [x, total]), mode="fast_compile")([3, 5])
    np.testing.assert_array_equal(np.hstack(got), [10, 6, 15])


def test_markers_and_connectivity_inside():
    x, w, index = T.dvector(), T.dscalar(), T.lscalar()
    clipped, _ = scan(lambda a, s: G.grad_clip(s, -1, 1) * 10 + a, x, w)
    np.testing.assert_array_equal(run([x, w], [T.grad(clipped[-1], x)], V, 1)[0], [1, 1, 1, 1])
    (first, _), _ = scan(lambda a, p, q: [p + x[index], q * w], x, [0.0, 1.0])
    for variable in (w, index):
        with pytest.raises(G.DisconnectedInputError):
            T.grad(first.sum(), variable)
    with pytest.raises(G.NullTypeGradError):
        T.grad(scan(lambda a: G.undefined_grad(a), x)[0].sum(), x)


def test_stability_rules_apply_inside():
    x = T.dvector()
    totals, _ = scan(lambda a, total: total + T.log(sigmoid(a + total * 0.0)), x, 0.0)
    got = symgraph.function([x], [totals[-1], T.grad(totals[-1], x)], mode="fast_compile")([-1000, 1000])
    np.testing.assert_array_equal(np.hstack(got), [-1000, 1, 0])


def test_rop():
    x, v = T.dvector(), T.dvector()
    products, _ = scan(lambda a, p: p * a, x, 1.0)
    np.testing.assert_array_equal(run([x, v], [G.Rop(products, x, v)], [2, 3, 4], [1, 0, 1])[0], [1, 3, 18])


def loops_of(inputs, outputs):
    return [node.op for node in all_nodes(prepared(inputs, outputs).final) if isinstance(node.op, Scan)]


def count_products(op):
    return sum(isinstance(node.op, MatMul) for node in op.body.nodes)


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("options", [{}, {"n_steps": 3}, {"go_backwards": True}])
def test_training_an_lstm_takes_one_product_per_step_each_way(layers, options):
    xs, start, w, u, b = inputs = [T.dtensor3(), T.dmatrix(), T.dmatrix(), T.dmatrix(), T.dvector()]
    for _ in range(layers):
        xs = lstm(xs, start, w, u, b, **options)
    cost = T.log(1 + T.exp(xs[-1])).sum()
    loops = loops_of(inputs, [cost, *(T.grad(cost, weight) for weight in (w, u, b))])
    assert [(op.reverse, count_products(op)) for op in loops] == [(False, 1)] * layers + [(True, 1)] * layers
    assert [op.n_states for op in loops] == [2] * 2 * layers


def test_the_last_step_needs_no_stack():
    inputs = [T.dtensor3(), T.dmatrix(), T.dmatrix(), T.dmatrix(), T.dvector()]
    (op,) = loops_of(inputs, [lstm(*inputs)[-1]])
    assert len(op.body.outputs) == op.n_states


def test_unread_states_go():
    x = T.dvector()
    (totals, _), _ = scan(lambda a, p, q: [p + a, q * T.exp(p)], x, [0.0, 1.0])
    assert [op.n_states for op in loops_of([x], [totals])] == [1]


def test_a_map_of_products_is_no_loop():
    x, w = T.dtensor3(), T.dmatrix()
    cost = scan(lambda a: T.nnet.softmax(T.dot(a, w)).max(1), x)[0].sum()
    assert not loops_of([x, w], [cost, T.grad(cost, w)])


def test_an_output_layer_leaves_the_loop():
    x, h, u, w = T.dtensor3(), T.dmatrix(), T.dmatrix(), T.dmatrix()

    def step(a, h):
        h = T.tanh(a + T.dot(h, u))
        return h, T.nnet.softmax(T.dot(h, w))

    cost = (scan(step, x, [h, None])[0][1] ** 2).sum()
    assert [count_products(op) for op in loops_of([x, h, u, w], [cost, *T.grad(cost, [u, w])])] == [1, 1]


def softmax_inside(z, labels):
    def step(row, h):
        return h * 0.0, T.nnet.softmax(row + h)[0]

    return T.log(scan(step, z, [T.zeros_like(z[0]), None])[0][1][T.arange(z.shape[0]), labels]).sum()


def log_inside(z, labels):
    return scan(lambda p, label, total: total + T.log(p[label]), [T.nnet.softmax(z), labels], 0.0)[0][-1]


@pytest.mark.parametrize("likelihood", [softmax_inside, log_inside])
def test_stability_rules_reach_across_the_edge_of_a_loop(likelihood):
    z, labels = T.dmatrix(), T.lvector()
    cost = likelihood(z, labels)
    value, gradient = symgraph.function([z, labels], [cost, T.grad(cost, z)], mode="fast_compile")([[0, 900]], [0])
    assert value == -900
    np.testing.assert_array_equal(gradient, [[1, -1]])
    check_derivatives(lambda z: likelihood(z, T.constant([1, 0, 1])), H)


def test_a_loop_that_saves_memory_stays():
    queries, points = T.dmatrix(), T.dmatrix()
    (nearest, density), _ = scan(lambda q: [T.dot(points, q).argmax(), T.exp(-T.dot(points, q)).sum()], queries)
    (op,) = loops_of([queries, points], [nearest, density])
    assert count_products(op) == 1 and [row.ndim for row in op.body.outputs] == [0, 0]


@pytest.mark.parametrize("mode", ["fast_compile", "fast_run"])
def test_a_print_runs_once_for_each_step(mode, capsys):
    x = T.dvector()
    states, _ = scan(lambda a, s: T.sin(symgraph.printing.Print("seen")(s * a)), x, 1.0)
    cost = (states**2).sum()
    symgraph.function([x], [cost, T.grad(cost, x)], mode=mode)([1, 2, 3])
    assert capsys.readouterr().out.count("seen") == 3


def test_a_compiled_training_step(backend):
    inputs = [T.dtensor3(), T.dmatrix(), T.dmatrix(), T.dmatrix(), T.dvector()]
    cost = T.sin(lstm(*inputs)[-1]).sum()
    outputs = [cost, *T.grad(cost, inputs)]
    for got, expected in zip(symgraph.function(inputs, outputs)(*LSTM), run(inputs, outputs, *LSTM), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-10)


@pytest.mark.parametrize("shape", [(4,), (4, 2)])
def test_an_embedding_that_steps_look_up_is_updated_row_by_row(shape):
    words = np.arange(8)[: np.prod(shape)].reshape(shape) % 3

    def model(table, u):
        def step(word, following, h):
            return T.tanh(T.dot(table[word] + h, u)) * table[following]

        return scan(step, dict(input=words, taps=[0, 1]), T.zeros((*shape[1:], 2), "float64"))[0]

    check_derivatives(model, normal(5, 2), normal(2, 2))
    table, u = T.dmatrices("table", "u")
    updated = prepared([table, u], [table - 0.1 * G.grad(model(table, u).sum(), table)]).final.outputs[0]
    assert str(updated.owner.op) == "inc_take" and updated.owner.inputs[0] is table


def test_the_backward_loop_does_not_sort_again():
    x = T.dmatrix("x")
    cost = scan(lambda row, best: T.sin((row + best)[T.argsort(row + best)]), x, x[0])[0].sum()
    assert sum(str(node.op).startswith("argsort") for node in all_nodes(prepared([x], [G.grad(cost, x)]).final)) == 1


def test_a_nested_loop_does_not_keep_the_outer_weights_gradient_inside():
    def model(xs, u):
        def step(x, h):
            return T.tanh(T.dot(scan(lambda row, total: T.sin(total + row), x, h)[0][-1], u))

        return scan(step, xs, T.zeros_like(xs[0, 0]))[0]

    check_derivatives(model, normal(3, 2, 2, 2), normal(2, 2), order=1)
    xs, u = T.dtensor4("xs"), T.dmatrix("u")
    gradient = prepared([xs, u], [G.grad(model(xs, u).sum(), u)]).final.outputs[0]
    assert isinstance(gradient.owner.op, MatMul)
