"""What is fused, what is compiled again, and the access patterns that have code paths of their own."""

import numpy as np
import pytest
import scipy.special

import symgraph
import symgraph.tensor as T
from symgraph.backends import make_executable
from symgraph.backends.c import device, module
from symgraph.backends.interface import Options
from symgraph.graph import Graph
from symgraph.rewrites.pipeline import Settings, prepare

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape).astype("float32")


def planned(inputs, outputs, arguments, updates=None):
    graph = prepare(Graph(inputs, outputs), Settings.from_config()).final
    executable = make_executable(graph, Options(updates=updates or {}), "c")
    return executable.run(arguments)[0], executable.kernels()


@pytest.fixture
def compiles(monkeypatch):
    calls, compile_library = [], module.compile_library
    monkeypatch.setattr(module, "compile_library", lambda *given: calls.append(given) or compile_library(*given))
    return calls


def test_softmax_loss_and_gradient_write_nothing_big_but_the_gradient():
    x, labels = T.fmatrix(), T.lvector()
    loss = -T.log(T.nnet.softmax(x))[T.arange(labels.shape[0]), labels].mean()
    logits, classes = normal(256, 1000), rng.integers(0, 1000, 256)
    (_, gradient), kernels = planned([x, labels], [loss, symgraph.grad(loss, x)], [logits, classes])
    expected = (scipy.special.softmax(logits, 1) - np.eye(1000)[classes]) / 256
    np.testing.assert_allclose(gradient, expected, atol=1e-8)
    assert sum(kernel.bytes_written for kernel in kernels) < 1.1 * logits.nbytes


def test_updates_that_read_each_other_are_one_pass_in_place():
    a, b = T.fvector(), T.fvector()
    first, second = normal(10_000), normal(10_000)
    state = [first.copy(), second.copy()]
    outputs, kernels = planned([a, b], [T.exp(b) + a, a * T.exp(b)], state, {0: 0, 1: 1})
    assert outputs[0] is state[0] and outputs[1] is state[1] and len(kernels) == 1
    np.testing.assert_allclose(state, [np.exp(second) + first, first * np.exp(second)], rtol=1e-5, atol=1e-6)


def test_an_update_that_reads_its_own_neighbours_sees_the_old_values():
    start = normal(300, 300)
    u, w = symgraph.shared(start), symgraph.shared(start)
    symgraph.function([], updates={u: u.T + u[::-1], w: T.set_subtensor(w[1:], w[:-1] + u[1:])})()
    np.testing.assert_array_equal(u.get_value(), start.T + start[::-1])
    np.testing.assert_array_equal(w.get_value(), np.vstack([start[:1], start[:-1] + start[1:]]))


def test_a_bad_index_anywhere_leaves_every_update_unmade():
    w, table, i = symgraph.shared(np.ones(5000)), symgraph.shared(np.ones((4, 3))), T.lvector("rows")
    f = symgraph.function([i], updates=[(w, w * 2), (table, T.inc_subtensor(table[i], 1))])
    f([0, 0])
    with pytest.raises(IndexError, match="Index 4 in 'rows'"):
        f(np.array([1, 4]))
    assert w.get_value().tolist() == [2] * 5000 and table.get_value()[:, 0].tolist() == [3, 1, 1, 1]


def test_ragged_batches_cost_a_few_compiles(compiles):
    x, w = T.fmatrix(), symgraph.shared(normal(20, 30))
    f = symgraph.function([x], T.nnet.softmax(T.dot(x[1:], w)).sum(0))
    for rows in [*range(40, -1, -1), 5000]:
        batch = normal(rows, 20)
        expected = scipy.special.softmax(batch[1:] @ w.get_value(), 1).sum(0)
        np.testing.assert_allclose(f(batch), expected, rtol=1e-4, atol=1e-6)
    assert len(compiles) <= 4


def test_code_planned_for_a_tiny_batch_is_not_kept_for_a_big_one(compiles):
    x = T.fmatrix()
    f = symgraph.function([x], T.tanh(x).sum(1))
    counts = []
    for rows in (32, 1, 2, 5000, 3000):
        batch = normal(rows, 20)
        np.testing.assert_allclose(f(batch), np.tanh(batch).sum(1), atol=1e-5)
        counts.append(len(compiles))
    assert counts == [1, 2, 2, 3, 3]


def test_sizes_from_arguments_and_from_data(compiles):
    n, x = T.iscalar(), T.dvector()
    half = T.cast(T.ceil(x.shape[0] / 2), "int64")
    f = symgraph.function([n, x], [T.arange(n * 2), x[:half], T.ones((T.sum(x > 0),))])
    for count in range(2, 30):
        values = np.arange(count) - 0.5
        counted, front, ones = f(count, values)
        assert counted.tolist() == list(range(2 * count)) and ones.shape == (count - 1,)
        np.testing.assert_array_equal(front, values[: (count + 1) // 2])
    assert len(compiles) <= 5


def test_strided_operands():
    x, y, points = T.fmatrix(), T.fmatrix(), T.fmatrix()
    cube = T.ftensor3()
    distances = ((points[:, None, :] - points[None, :, :]) ** 2).sum(2)
    f = symgraph.function([x, y, points, cube], [T.tanh(x + y.T), distances, cube.dimshuffle(0, 2, 1) * 2])
    a, b, p, c = normal(203, 131), normal(131, 203), normal(101, 3), normal(9, 70, 90)
    expected = [np.tanh(a + b.T), ((p[:, None] - p) ** 2).sum(2), c.transpose(0, 2, 1) * 2]
    for found, truth in zip(f(a, b, p, c), expected, strict=True):
        np.testing.assert_allclose(found, truth, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("shape", [(3, 3), (3, 5000), (5001, 3), (300, 300)])
def test_float32_sums_accumulate_in_float64(shape):
    x = T.fmatrix()
    values = np.zeros(shape, "float32")
    values[:3, 0] = values[0, :3] = [1e8, 1, -1e8]
    values[-1, -1] += 1e8
    found = symgraph.function([x], [x.sum(0), x.sum(1), x.sum()])(values)
    for result, axis in zip(found, (0, 1, None), strict=True):
        np.testing.assert_array_equal(result, values.sum(axis, dtype="float64").astype("float32"))


def test_repeated_layers_share_their_code():
    def source_length(layers):
        x = h = T.fmatrix()
        for _ in range(layers):
            h = T.tanh(T.dot(h, symgraph.shared(normal(600, 600))))
        f = symgraph.function([x], h)
        f(normal(20, 600))
        return f.source().count("sg_tanhf")

    assert source_length(12) == source_length(3) > 0


def test_integer_edge_cases():
    a, b = T.lvector("a"), T.lvector("b")
    f = symgraph.function([a, b], [a // b, a % b])
    lowest = np.iinfo("int64").min
    assert [r.tolist() for r in f([lowest, -7, 7], [-1, 2, -2])] == [[lowest, -4, -4], [0, 1, -1]]
    with pytest.raises(ZeroDivisionError, match="'b' holds a 0"):
        f([1, 2, 3], [1, 0, 1])


@pytest.mark.parametrize("size", [-1, 2**39, 2**50, 2**63 - 1])
def test_absurd_sizes_raise(size):
    n = T.lscalar()
    f = symgraph.function([n], T.zeros((n, 2)))
    with pytest.raises((ValueError, MemoryError)):
        f(size)
    assert f(3).shape == (3, 2)


def test_more_than_two_billion_elements():
    x = T.bvector()
    wide = T.alloc(x, 2**21 + 1, 1024)
    assert symgraph.function([x], T.max(wide.reshape((-1, 2, 512)) + 1))(np.arange(1024).astype("int8") // 2) == 64


@pytest.mark.parametrize("cc", ["no-such-compiler", "false"])
def test_without_a_working_compiler_numpy_gives_the_result(cc):
    symgraph.config.cc = cc
    device.warn_of_fallback.cache_clear()
    x = T.dvector()
    with pytest.warns(RuntimeWarning, match="running on NumPy") as caught:
        f = symgraph.function([x], 2 * x)
        assert f([1, 2]).tolist() == [2, 4] and f([3]).tolist() == [6]
    assert len(caught) == 1


def test_repeated_guarded_calls_give_each_variable_its_own_update():
    a, b, c = (symgraph.shared(np.full(length, 1.0)) for length in (2, 3, 4))
    f = symgraph.function([], a.sum() + b.sum(), updates=[(c, c + 3), (b, b + 2), (a, a + 1)], mode="nanguard")
    assert [float(f()) for _ in range(3)] == [5, 13, 21]
    assert [v.get_value().tolist() for v in (a, b, c)] == [[4] * 2, [7] * 3, [10] * 4]
