"""Shared variables and updates."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import symgraph
import symgraph.tensor as T
from symgraph import function, shared

pytestmark = pytest.mark.usefixtures("on_numpy")


def this_line():
    return f"test_shared.py:{inspect.currentframe().f_back.f_lineno}"


def test_types():
    symgraph.config.floatX = "float32"
    assert [shared(value).dtype for value in (0, 0.0, np.float32(0), True)] == ["int64", "float64", "float32", "bool"]
    assert shared(np.zeros((1, 3))).broadcastable == (False, False)
    assert shared(np.zeros((1, 3)), broadcastable=(True, False)).broadcastable == (True, False)
    assert isinstance(shared(0), symgraph.Variable) and not isinstance(shared(0), T.TensorVariable)
    for value in ("text", None, T.dscalar(), np.ones(2, "complex64"), [[1], [2, 3]]):
        with pytest.raises(TypeError):
            shared(value)


def test_values_are_copied_unless_borrowed():
    value = np.zeros(2)
    copied, borrowing = shared(value), shared(value, borrow=True)
    value[0] = 1
    copied.get_value()[1] = 2
    assert_array_equal(copied.get_value(), [0, 0])
    assert borrowing.get_value(borrow=True) is value and borrowing.container.value is value
    copied.get_value(borrow=True)[1] = 3
    assert_array_equal(copied.get_value(), [0, 3])
    copied.set_value(value)
    assert not np.shares_memory(copied.get_value(borrow=True), value)


def test_set_value():
    symgraph.config.floatX = "float32"
    a, line = shared(np.zeros(2, "float32"), "a"), this_line()
    a.set_value(np.ones(5, "float32"))
    for bad in (np.ones(5), np.ones((1, 5), "float32"), T.fvector()):
        with pytest.raises(TypeError, match=f"(?s)'a'.*{line}"):
            a.set_value(bad)
    assert_array_equal(a.get_value(), np.ones(5))
    a.zero()
    assert_array_equal(a.get_value(), np.zeros(5))
    rate = shared(np.float32(1))
    rate.set_value(0.1)
    assert isinstance(rate.get_value(), np.ndarray) and rate.get_value() == np.float32(0.1)


def test_strict_and_downcast():
    with pytest.raises(TypeError, match="strict"):
        shared(np.zeros(1), strict=True).set_value([1.0])
    a = shared(np.zeros(1, "int8"), allow_downcast=True)
    a.set_value(np.array([2.5]))
    assert a.get_value() == 2


@pytest.mark.parametrize("form", [list, dict, iter, lambda pairs: dict(pairs).items()])
def test_all_are_read_before_any_is_written(form):
    a, c = shared(1.0), shared(2.0)
    assert function([], a, updates=form([(a, c), (c, a)]))() == 1
    assert (a.get_value(), c.get_value()) == (2, 1)


def test_update_to_a_number_or_another_shape():
    a, b = shared(np.float32(3)), shared(np.ones(1))
    f = function([], updates=[(a, 0), (b, T.concatenate([b, b]))])
    f(), f()
    assert a.get_value() == 0 and b.get_value().shape == (4,)


def test_refused_updates():
    a, m = shared(np.zeros(2), "a"), shared(np.zeros((1, 2)), "m")
    with pytest.raises(ValueError, match="'a' has two updates"):
        function([], updates=[(a, a + 1), (a, a + 2)])
    with pytest.raises(ValueError, match="pairs"):
        function([], updates=(a, a + 1))
    for target, value in [(a, a.astype("float32")), (a, a.sum()), (m, a.dimshuffle("x", 0)), (a, 1), (a + 1, a)]:
        with pytest.raises(TypeError):
            function([], updates=[(target, value)])


def test_float64_update_names_where_it_came_in():
    w, x = shared(np.zeros(2, "float32"), "w"), T.fvector("x")
    cost, line = (w / x.shape[0] * x).sum(), this_line()
    with pytest.raises(TypeError, match=f"(?s)'w'.*float32 and int64.*{line}"):
        function([x], updates={w: w - T.grad(T.tanh(cost), w)})


def test_float64_update_names_a_widened_shared_variable():
    w, line = shared(np.ones(2, "float32") / np.sqrt(6), "w"), this_line()
    b = shared(np.zeros(2, "float32"), "b")
    with pytest.raises(TypeError, match=f"(?s)'b'.*'w'.*{line}.*NumPy 2") as caught:
        function([], updates={b: b - T.grad(T.tanh(T.dot(T.ones(2, "float32"), w) + b).sum(), b)})
    assert str(caught.value).count("comes in") == 1


def test_float64_update_names_a_constant():
    w = shared(np.zeros(2, "float32"), "w")
    step, line = w * 0.1, this_line()
    with pytest.raises(TypeError, match=f"(?s)constant 0.1.*{line}.*floatX=float32"):
        function([], updates={w: w - step})


def test_default_updates():
    a, b = shared(0, "a"), shared(10, "b")
    a.default_update, b.default_update = a + b, b + 1

    def after(**options):
        a.set_value(0), b.set_value(10)
        function([], a, **options)()
        return a.get_value(), b.get_value()

    assert after() == (10, 11)
    assert after(no_default_updates=True) == (0, 10)
    assert after(no_default_updates=[b]) == (10, 10)
    assert after(updates={a: a - 1}) == (-1, 10)
    assert after(givens={b: T.constant(5, dtype="int64")}) == (5, 10)


def test_a_clone_has_the_same_storage():
    a, x = shared(0.0, "a"), T.dscalar("x")
    c = symgraph.clone(a, share_inputs=False)
    c.default_update = c + 1
    assert function([x], x + 0 * c)(5) == 5 and a.get_value() == 1
    assert function([], a + c)() == 2 and a.get_value() == 2
    assert function([], a + c, updates={a: a * 10})() == 4 and c.get_value() == 20


def test_copy():
    a, c, x = shared(1.0, "a"), shared(100.0, "c"), T.dscalar("x")
    f = function([x], T.grad(a * a * x, a), updates={a: a + x})
    assert f.copy(swap={a: c})(1) == 200 and (a.get_value(), c.get_value()) == (1, 101)
    assert f.copy(delete_updates=True)(1) == 2 and a.get_value() == 1
    assert f.copy(name="twin")(1) == 2 and a.get_value() == 2
    with pytest.raises(ValueError, match="not a shared variable of this function"):
        f.copy(swap={c: a})
    with pytest.raises(TypeError, match="'a'"):
        f.copy(swap={a: shared(1)})


def test_warn_float64():
    symgraph.config.floatX, symgraph.config.warn_float64 = "float32", "raise"
    x = T.vector("x")
    function([x], T.grad((x * 0.1).mean(), x))
    for make in (T.dvector, lambda: shared(0.0), lambda: x / x.shape[0], lambda: x * np.float64(2)):
        with pytest.raises(TypeError, match="warn_float64"):
            make()
    symgraph.config.warn_float64 = "warn"
    with pytest.warns(UserWarning, match="float64") as caught:
        T.exp(x / x.shape[0]).sum()
    assert [warning.filename for warning in caught] == [__file__]


def test_common_storage_does_not_join_gradients():
    a, b = shared(3.0, "a"), shared(5.0, "b")
    assert function([], T.grad(a * a.clone(), a))() == 3
    assert function([], T.grad(a * b, a)).copy(swap={b: a})() == 3
