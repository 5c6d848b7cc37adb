"""Print, Assert, as_op and test values."""

import pickle

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph.ops.effects import Print
from symgraph.ops.foreign import as_op


@as_op([T.dvector], [T.dvector, T.lscalar])
def doubled_and_counted(x):
    return 2 * x, len(x)


def test_print_runs_once_per_call_and_not_while_compiling(backend, capsys):
    x = T.dvector()
    shown = Print("h", attrs=("shape", "max"))(x + 1)
    f = symgraph.function([x], [shown * Print("c")(2), T.grad((shown**2).sum(), x)])
    assert capsys.readouterr().out == ""
    assert [value.tolist() for value in f([1, 2])] == [[4, 6], [4, 6]]
    assert sorted(capsys.readouterr().out.splitlines()) == ["c __str__ = 2", "h max = 3.0", "h shape = (2,)"]


def test_print_with_a_function_of_the_users():
    x, seen = T.dvector(), []
    printing = Print("m", global_fn=lambda op, value: seen.append((op.message, value.tolist())))
    symgraph.function([x], printing(x), mode="fast_compile")([3])
    assert seen == [("m", [3])]


def test_assert_survives_rewrites_and_leaves_state_alone(backend):
    x, total = T.dvector(), symgraph.shared(0.0)
    checked = T.opt.Assert("x must be positive")(T.exp(x), T.all(x > 0))
    f = symgraph.function([x], T.log(checked), updates={total: total + x.sum()})
    np.testing.assert_allclose(f([1, 2]), [1, 2])
    with pytest.raises(AssertionError, match="(?s)x must be positive.*test_effects.py"):
        f([1, -2])
    assert total.get_value() == 3


def test_as_op(backend):
    x = T.dvector()
    f = pickle.loads(pickle.dumps(symgraph.function([x], doubled_and_counted(x + 1))))
    assert [value.tolist() for value in f([1, 2])] == [[4, 6], 2]
    with pytest.raises(TypeError):
        doubled_and_counted(T.fvector())


def test_test_values_follow_composite_functions():
    symgraph.config.compute_test_value = "raise"
    x = T.dtensor4()
    x.tag.test_value = np.ones((2, 1, 4, 4))
    h = T.signal.pool.pool_2d(T.nnet.conv2d(x, symgraph.shared(np.ones((3, 1, 2, 2)))), (2, 2)).flatten(2)
    h = h * T.shared_randomstreams.RandomStreams(1).binomial(h.shape, p=1.0)
    np.testing.assert_allclose(T.nnet.softmax(h)[T.arange(h.shape[0]), [0, 1]].tag.test_value, [1 / 12] * 2)
    with pytest.raises(ValueError, match="test_effects.py"):
        T.dot(h, h)
