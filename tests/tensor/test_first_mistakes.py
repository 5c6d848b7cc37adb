"""The mistakes of someone who knows NumPy and PyTorch get an error that says what to write."""

import math
import warnings

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph.graph import absent

a, b, v, s = T.dtensor3("a"), T.dmatrix("b"), T.dvector("v"), T.dscalar("s")
w = symgraph.shared(np.ones(3), "w")
stream = T.shared_randomstreams.RandomStreams(0)


@pytest.mark.parametrize("mode", [None, "fast_compile", "nanguard"])
@pytest.mark.parametrize(
    ("build", "shape", "reason"),
    [
        (lambda: T.tensordot(a, b, 2), (4, 3), "equal lengths, pair by pair"),
        (lambda: T.tensordot(a, b, ([1], [0])), (4, 5), "inner lengths"),
        (lambda: T.einsum("bij,ij->b", a, b), (4, 3), "equal lengths, pair by pair"),
        (lambda: a @ b, (3, 5), "inner lengths"),
        (lambda: a + b, (4, 3), "Shapes differ"),
    ],
)
def test_a_shape_error_shows_the_operands_as_the_user_gave_them(build, shape, reason, mode):
    with pytest.raises(ValueError, match=reason) as caught:
        symgraph.function([a, b], build(), mode=mode)(np.ones((2, 3, 4)), np.ones(shape))
    first, *rest = str(caught.value).splitlines()
    assert first.endswith(f"cannot take 'a' of shape (2, 3, 4) and 'b' of shape {shape}.")
    assert any("lambda: " in line for line in rest) and not any("was given" in line for line in rest)


@pytest.mark.parametrize(
    ("mistake", "kind", "advice"),
    [
        (lambda: b.unsqueeze(0), AttributeError, "T.expand_dims"),
        (lambda: w.grad, AttributeError, "symgraph.grad"),
        (lambda: T.softmax, AttributeError, "T.nnet.softmax"),
        (lambda: T.random, AttributeError, "RandomStreams"),
        (lambda: stream.random, AttributeError, "stream.uniform"),
        (lambda: symgraph.scan(T.exp, v)[-1].sum(), AttributeError, "returns a pair"),
        (lambda: symgraph.scan(T.add, b, 0.0), ValueError, "shape of one step's output"),
        (lambda: a.transpose(1, 2), ValueError, "all 3 axes of 'a'.*swapaxes"),
        (lambda: T.zeros(2, 3), TypeError, "one tuple"),
        (lambda: T.tensor([1.0, 2.0]), TypeError, "as_tensor_variable"),
        (lambda: T.matrix((3, 4)), TypeError, "without a shape"),
        (lambda: w.__setitem__(0, 1), TypeError, "'w'.*set_value"),
        (lambda: math.sqrt(s), TypeError, "'s'.*T.sqrt"),
        (lambda: f"{s:.3f}", TypeError, "'s' is symbolic"),
        (lambda: symgraph.function([], [], updates={"w": w}), TypeError, "It is a str"),
        (lambda: symgraph.grad(s, np.ones(2)), TypeError, "symgraph.shared"),
    ],
)
def test_the_error_says_what_to_write(mistake, kind, advice):
    with pytest.raises(kind, match=advice):
        mistake()


@pytest.mark.parametrize("spelling", sorted(set(absent.METHODS.values())))
def test_the_advised_spellings_run(spelling):
    names = dict(T=T, symgraph=symgraph, x=w, cost=w.sum(), low=0, high=1, shape=(3,), dtype="int8", axis=0, axes=[0])
    assert eval(spelling.partition(", or ")[0], names | dict(indices=[0], mask=w > 0, value=0)) is not None


def test_absent_methods_stay_absent_and_their_names_stay_free():
    x = T.dvector()
    assert not any(hasattr(x, name) or name in dir(x) for name in absent.METHODS)
    x.grad = 1
    assert x.grad == 1


def test_a_computed_condition_warns_when_python_tests_it():
    with pytest.warns(T.NumPyHabitWarning, match="always true"):
        assert T.eq(s, 0)
    with warnings.catch_warnings(action="error"):
        assert s and T.eq(v, 0) and T.scalar(dtype="bool")


@pytest.mark.parametrize(
    "halves",
    [
        lambda z: np.split(z, 2, axis=1),
        lambda z: (z[:, : z.shape[1] // 2], z[:, z.shape[1] // 2 :]),
        lambda z: z.reshape((z.shape[0], 2, z.shape[1:].prod() // 2)).transpose(1, 0, 2),
    ],
)
def test_the_gradient_of_a_step_that_divides_a_length_is_right_and_compiled(halves):
    def step(row, h, u):
        parts = halves(np.tanh(row + h @ u))
        return parts[0] * parts[1] + h

    def by_numpy(u):
        h = np.zeros((2, 2))
        for row in rows:
            gates = np.tanh(row + h @ u)
            h = gates[:, :2] * gates[:, 2:] + h
        return h.sum()

    rng = np.random.default_rng(0)
    rows, u, direction = rng.normal(size=(3, 2, 4)), *rng.normal(size=(2, 2, 4))
    states, _ = symgraph.scan(step, a, T.zeros((a.shape[1], 2), "float64"), b)
    warnings.filterwarnings("error", "This scan is driven step by step")
    slope = symgraph.function([a, b], symgraph.grad(states[-1].sum(), b))(rows, u)
    expected = (by_numpy(u + 1e-6 * direction) - by_numpy(u - 1e-6 * direction)) / 2e-6
    assert np.vdot(slope, direction) == pytest.approx(expected, rel=1e-6)


def test_a_column_beside_a_vector_is_not_simply_told_to_broadcast():
    f = symgraph.function([b, v], b - v)
    with pytest.raises(ValueError, match=r"one to one, drop that axis with x\[\.\.\., 0\]"):
        f(np.ones((5, 1)), np.ones(5))
    with pytest.raises(ValueError, match="a length of 1 is not enough"):
        f(np.ones((5, 1)), np.ones(3))
