"""`vmap` against a Python loop over the examples."""

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph import vmap
from symgraph.graph import all_nodes
from symgraph.tensor.signal.pool import pool_2d

pytestmark = pytest.mark.filterwarnings("error:vmap takes the examples")


def recurrent(x, w, i):
    return symgraph.scan(lambda row, h, n: [T.tanh(T.dot(h, w) + row), n + 1], x, [T.zeros_like(w[0]), T.zeros(())])[0]


def straight_through(x, w, i):
    a, b = T.dmatrices(2)
    op = symgraph.OpFromGraph([a, b], [a * b], grad_overrides=lambda inputs, g: [2 * g[0], g[0] * inputs[0]])
    return op(x, w)


def spd(x):
    return T.dot(x, x.T) + T.eye(3)


# Each is a function of a matrix, another matrix and an index.
FUNCTIONS = {
    "elementwise": lambda x, w, i: T.switch(x > w[0], x * w.sum(), i),
    "products": lambda x, w, i: [T.dot(x, w), T.dot(w, x[0]), T.dot(x[0], x[1]), T.outer(x[0], w[1])],
    "batched products": lambda x, w, i: T.batched_dot(T.stack([x, w]), T.stack([w, w * x])),
    "reductions": lambda x, w, i: [x.mean(), x.max(0), (x * w).prod(1), x.argmin(1), x.var(keepdims=True)],
    "running": lambda x, w, i: [T.cumsum(x, 0), T.cumprod(x * w, 1)],
    "normalisers": lambda x, w, i: [T.nnet.softmax(x), T.log(T.nnet.softmax(x + w)), T.logsumexp(x, 0)],
    "shapes": lambda x, w, i: [x.reshape((-1, 1)), x.T.flatten(), x.shape, x.shape[0] * w, T.alloc(x[0], 2, 3)],
    "joining": lambda x, w, i: [T.concatenate([x, w[:1]]), T.tile(x, (1, 2)), T.repeat(x, 2, 0)],
    "slices": lambda x, w, i: [x[1:, ::-1], x[i], x[:2, i], x[i, 1], w[i, i]],
    "gathers": lambda x, w, i: [x[[0, 0, 2]], x[:, T.stack([i, 0])], w[x.argmax(0), T.arange(3)]],
    "set slices": lambda x, w, i: [T.set_subtensor(x[1:], w[0]), T.inc_subtensor(x[:2, i], w[0, 0])],
    "scatters": lambda x, w, i: [T.inc_subtensor(x[T.stack([i, i])], w[0]), T.set_subtensor(w[[0, 2], i], x[0, 0])],
    "sorting": lambda x, w, i: [T.sort(x, 0), T.extra_ops.searchsorted(T.sort(w[0]), x)],
    "convolution": lambda x, w, i: pool_2d(
        T.nnet.conv2d(x[None, None], w[None, None, :2, :2], border_mode="full"), (2, 2), True
    ),
    "linear algebra": lambda x, w, i: [T.slinalg.cholesky(spd(x)), T.slinalg.solve(spd(w), x), T.nlinalg.det(x)],
    "spectra": lambda x, w, i: [T.nlinalg.eigh(spd(x + w))[0], T.nlinalg.svd(x)[1], T.nlinalg.qr(x)[1]],
    "fourier": lambda x, w, i: T.fft.rfft(x * w),
    "a loop": recurrent,
    "ifelse": lambda x, w, i: [symgraph.ifelse(i > 0, x * 2, w), symgraph.ifelse(w[0, 0] > 0, x, w)],
    "markers": lambda x, w, i: symgraph.gradient.grad_scale(x, w[0]) + symgraph.gradient.zero_grad(x * w),
    "a custom gradient": straight_through,
    "a checkpoint": lambda x, w, i: symgraph.checkpoint(lambda h: T.tanh(T.dot(h, w)))(x),
    "an assertion": lambda x, w, i: T.opt.Assert()(x * w, i < 5),
    "vmap": lambda x, w, i: vmap(lambda row: T.dot(row, w)[i] * row)(x),
}


def with_gradients(function):
    def both(x, w, i):
        results = function(x, w, i)
        results = list(results) if isinstance(results, list) else [results]
        cost = sum(T.sin(result).sum() for result in results if result.dtype == "float64")
        return [*results, *T.grad(cost, [x, w], disconnected_inputs="ignore")]

    return both


def check(function, in_axes, count=4):
    rng = np.random.default_rng(0)
    data = [rng.normal(size=(count, 3, 3)), rng.normal(size=(count, 3, 3)), rng.integers(-3, 3, count)]
    single = [T.dmatrix("x"), T.dmatrix("w"), T.lscalar("i")]
    one = symgraph.function(single, function(*single), on_unused_input="ignore", mode="fast_compile")
    rows = [one(*(d[0 if axis is None else k] for d, axis in zip(data, in_axes, strict=True))) for k in range(count)]

    arrays = [d[0] if axis is None else np.moveaxis(d, 0, axis) for d, axis in zip(data, in_axes, strict=True)]
    inputs = [T.TensorType(a.dtype, [False] * a.ndim)() for a in arrays]
    mapped = symgraph.function(inputs, vmap(function, in_axes)(*inputs), on_unused_input="ignore")
    for found, wanted in zip(mapped(*arrays), zip(*rows, strict=True), strict=True):
        np.testing.assert_allclose(found, np.stack(wanted), rtol=1e-9, atol=1e-11, strict=True)
    return mapped


@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 1, 0), (-1, 0, 0), (None, None, 0)], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_of_each_example(name, in_axes):
    symgraph.config.cc = ""
    mapped = check(with_gradients(FUNCTIONS[name]), in_axes)
    if name not in ("spectra", "sorting"):  # ties, and searches in several vectors, are handled one by one
        assert not any(str(node.op) == "scan{vmap}" for node in all_nodes(mapped.graph))


@pytest.mark.parametrize("name", ["products", "scatters", "a loop"])
def test_generated_code(backend, name):
    check(with_gradients(FUNCTIONS[name]), (0, None, 0))


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "markers"])
def test_the_gradient_of_a_batch_is_that_of_a_loop(name):
    symgraph.config.cc = ""
    xs, w, indices = inputs = [T.dtensor3(), T.dmatrix(), T.lvector()]

    def slopes(stacks):
        stacks = stacks if isinstance(stacks, list) else [stacks]
        cost = sum(T.sin(stack).sum() for stack in stacks if stack.dtype == "float64")
        return T.grad(cost, [xs, w], disconnected_inputs="ignore")

    looped = slopes(symgraph.map(lambda x, i: FUNCTIONS[name](x, w, i), [xs, indices])[0])
    batched = slopes(vmap(FUNCTIONS[name], (0, None, 0))(*inputs))
    rng = np.random.default_rng(1)
    found = symgraph.function(inputs, [*batched, *looped])(rng.normal(size=(2, 3, 3)), rng.normal(size=(3, 3)), [1, -1])
    for got, wanted in zip(found[:2], found[2:], strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-11)


def test_a_gradient_of_gradients_for_a_shared_variable_inside_a_loop():
    w, xs = symgraph.shared(np.array([0.5, -1.0])), T.dtensor3()
    norms = symgraph.map(vmap(lambda x: (T.grad(T.dot(x, w) ** 2, w) ** 2).sum()), xs)[0]
    data = np.arange(12.0).reshape(3, 2, 2)
    scores, squares = data @ w.get_value(), (data**2).sum(-1)
    found, slope = symgraph.function([xs], [norms, T.grad(norms.sum(), w)])(data)
    np.testing.assert_allclose(found, 4 * scores**2 * squares)
    np.testing.assert_allclose(slope, np.einsum("tb,tbi->i", 8 * scores * squares, data))


def test_the_gradient_of_each_example_is_stabilised():
    xs = T.fmatrix()
    slopes = vmap(lambda x: T.grad(T.log(T.exp(x).sum()), x))(xs)
    np.testing.assert_allclose(symgraph.function([xs], slopes)([[800, 800], [0, 900]]), [[0.5, 0.5], [0, 1]])


def test_a_users_op_runs_for_each_example():
    median = symgraph.as_op([T.dvector], [T.dscalar])(lambda x: np.median(x))
    xs = T.dmatrix()
    assert vmap(lambda x: median(x) * 2)(xs).eval({xs: [[1, 2, 9], [5, 4, 3]]}).tolist() == [4, 8]


def test_shapes_that_differ_between_examples_warn_and_loop():
    xs = T.dmatrix()
    with pytest.warns(RuntimeWarning, match=r"(?s)one at a time.*test_vmap\.py"):
        totals = vmap(lambda x: x[x > 0].sum())(xs)
    assert totals.eval({xs: [[1, -2, 3], [-1, -1, 5]]}).tolist() == [4, 5]


def test_out_axes_and_an_empty_batch():
    xs = T.dtensor3()
    moved, shared = vmap(lambda x: (x.reshape((2, -1)), T.ones(5)), out_axes=(-1, 0))(xs)
    assert [x.shape for x in symgraph.function([xs], [moved, shared])(np.ones((0, 3, 2)))] == [(2, 3, 0), (0, 5)]


def test_mistakes_are_named():
    x, y = T.dmatrices("x", "y")
    with pytest.raises(ValueError, match="in_axes has 1 entries, but there are 2 arguments"):
        vmap(T.add, [0])(x, y)
    with pytest.raises(ValueError, match="for 'x', is 2. It must be an integer from -2 to 1"):
        vmap(T.exp, 2)(x)
    with pytest.raises(ValueError, match="at least one argument"):
        vmap(T.exp, None)(x)
    with pytest.raises(ValueError, match=r"test_vmap\.py"):
        symgraph.function([x, y], vmap(lambda a, b: [a, b])(x, y))(np.ones((2, 3)), np.ones((4, 3)))


def test_the_guard_names_the_line_and_the_example():
    xs = T.dmatrix()
    f = symgraph.function([xs], vmap(lambda x: T.sqrt(x).sum())(xs), mode="nanguard")
    with pytest.raises(symgraph.NanGuardError) as caught:
        f([[1, 1], [1, 1], [1, -1]])
    assert caught.value.report.index == (2, 1) and "T.sqrt(x)" in caught.value.report.stack[0].text


def test_a_jacobian_is_a_batch_unless_that_would_be_large(monkeypatch):
    from symgraph.rewrites.sizing import stacks

    x, w = T.dvector(), np.random.default_rng(0).normal(size=(3, 200))
    for limit, loops in [(stacks.LARGEST_FREE_STACK, False), (0, True)]:
        monkeypatch.setattr(stacks, "LARGEST_FREE_STACK", limit)
        f = symgraph.function([x], symgraph.gradient.jacobian(T.dot(w, T.tanh(T.dot(x, w))), x))
        np.testing.assert_allclose(f(np.zeros(3)), w @ w.T)
        assert any(str(node.op).startswith("scan") for node in f.graph.nodes) == loops


def test_test_values():
    symgraph.config.compute_test_value = "raise"
    xs = T.dmatrix()
    xs.tag.test_value = np.array([[1.0, 2.0], [3.0, 4.0]])
    assert vmap(lambda x: [x.sum() * 2, T.ones(())])(xs)[0].tag.test_value.tolist() == [6, 14]
    assert vmap(lambda x: T.grad(x.prod(), x))(xs).tag.test_value.tolist() == [[2, 1], [4, 3]]


def test_a_dict_of_gradients_comes_back_as_a_dict():
    parameters = {"w": symgraph.shared(np.array([1.0, -1.0])), "head": {"b": symgraph.shared(0.5)}}
    rows, data = T.dmatrix("rows"), np.array([[1.0, 0.0], [2.0, 4.0], [0.0, 3.0]])

    def loss_and_gradients(row):
        loss = (T.dot(row, parameters["w"]) + parameters["head"]["b"]) ** 2
        return loss, T.grad(loss, parameters)

    losses, gradients = symgraph.vmap(loss_and_gradients, out_axes=(0, -1))(rows)
    errors = data @ [1, -1] + 0.5
    np.testing.assert_allclose(losses.eval({rows: data}), errors**2)
    np.testing.assert_allclose(gradients["w"].eval({rows: data}), 2 * errors * data.T)
    np.testing.assert_allclose(gradients["head"]["b"].eval({rows: data}), 2 * errors)
