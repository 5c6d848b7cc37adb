"""Inputs, arguments and outputs."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import symgraph
import symgraph.tensor as T
from symgraph import In, Out, function

pytestmark = pytest.mark.usefixtures("on_numpy")


def this_line():
    return f"test_calling.py:{inspect.currentframe().f_back.f_lineno}"


@pytest.mark.parametrize(
    ("make", "value", "downcast", "expected"),
    [
        (T.fvector, [0.5, 1], None, [0.5, 1]),
        (T.fvector, [0.1, 0.2], None, TypeError),
        (T.fvector, np.ones(2), None, TypeError),
        (T.fvector, np.ones(2, "int32"), None, TypeError),
        (T.fvector, np.ones(2), True, [1, 1]),
        (T.fscalar, 0.1, None, np.float32(0.1)),
        (T.fscalar, np.float64(0.1), None, TypeError),
        (T.fscalar, 0.1, False, TypeError),
        (T.ivector, [1.0, 2.0], None, [1, 2]),
        (T.iscalar, np.int64(1), None, 1),
        (T.ivector, np.ones(2, "int64"), None, TypeError),
        (T.ivector, [1.5], None, TypeError),
        (T.ivector, [1.9], True, [1]),
        (T.ivector, [], None, []),
        (T.bscalar, 300, None, TypeError),
        (T.lscalar, 2**70, None, TypeError),
        (T.dvector, np.ones((1, 2)), None, TypeError),
        (T.dvector, np.arange(2.0).astype(">f8"), None, [0, 1]),
        (T.dvector, [[1], [2, 3]], None, TypeError),
        (T.dvector, "ab", None, TypeError),
        (T.dvector, None, None, TypeError),
        (T.dvector, np.ma.array([1.0], mask=[True]), None, TypeError),
        (T.drow, np.ones((2, 2)), None, TypeError),
    ],
)
def test_conversion(make, value, downcast, expected):
    symgraph.config.floatX = "float32"
    x = make("x")
    f = function([x], x, allow_input_downcast=downcast)
    if expected is TypeError:
        with pytest.raises(TypeError, match="'x'"):
            f(value)
    else:
        assert_array_equal(f(value), np.asarray(expected, x.dtype), strict=True)


def test_bad_argument_names_function_input_and_lines():
    x, declared = T.fmatrix("pixels"), this_line()
    f, compiled = function([x], x + 1, name="train"), this_line()
    with pytest.raises(TypeError) as caught:
        f(np.ones((2, 2)))
    for part in ("'pixels'", "'train'", declared, compiled, "float64", "allow_input_downcast"):
        assert part in str(caught.value)


def test_forms_of_outputs():
    x = T.dscalar("x")
    one = function([x], x + 1)(1)
    assert isinstance(one, np.ndarray) and one.shape == () and one == 2
    assert function([x], [x + 1])(1) == [2]
    assert function([x], (x + 1, Out(x * 3, borrow=True)))(1) == [2, 3]
    assert function([x], {"b": x + 1, "a": x})(1) == {"b": 2, "a": 1}
    assert function([x], on_unused_input="ignore")(1) == []
    assert function([x], [x, x + 1, x + 2])(1, output_subset=[2, 0]) == [3, 1]


def test_keywords_and_defaults():
    x, y, s = T.dscalars("x", "y", "s")
    f = function([x, In(y, name="self"), In(s, value=2)], (x - y) * s)
    assert (f(5, 1), f(self=1, x=5), f(5, 1, 3), f(5, 1, s=10)) == (8, 8, 12, 40)
    f["s"] = 100
    assert (f(5, 1), f[s], f[2]) == (400, 100, 100)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((1,), {}, "Missing argument 1, 'y'"),
        ((1, 2, 3), {}, "Too many"),
        ((1, 2), {"x": 1}, "Multiple values"),
        ((1,), {"z": 1}, "no input 'z'.*'x', 'y'"),
    ],
)
def test_wrong_arguments(arguments, keywords, message):
    x, y = T.dscalars("x", "y")
    with pytest.raises(TypeError, match=message):
        function([x, y], x + y)(*arguments, **keywords)


def test_ambiguous_keyword():
    x, y = T.dscalars("x", "x")
    f = function([x, y], x - y)
    assert f(3, 1) == 2
    with pytest.raises(TypeError, match="Several inputs"):
        f(3, x=1)


def test_input_with_its_own_update():
    x, total = T.dscalars("x", "total")
    f = function([x, In(total, value=10, update=total + x)], total)
    assert (f(1), f(2), f(5, 100), f(0)) == (10, 11, 100, 105)
    twin = f.copy()
    twin(1)
    assert (twin["total"], f["total"]) == (106, 105)


def test_strict_input():
    x = T.dvector("x")
    f = function([In(x, strict=True)], x)
    assert f(np.ones(1)) == 1
    with pytest.raises(TypeError, match="strict"):
        f([1.0])


def test_trusted_arguments_are_still_safe():
    x = T.fvector("x")
    f = function([x], x * 2)
    f.trust_input = True
    assert_array_equal(f(np.ones(2)), np.float32([2, 2]), strict=True)
    with pytest.raises(TypeError):
        f(np.ones((2, 2), "float32"))


def test_unused_and_repeated_inputs():
    x, y = T.dscalars("x", "y")
    with pytest.raises(symgraph.UnusedInputError, match="'y'"):
        function([x, y], x)
    with pytest.raises(symgraph.UnusedInputError, match="2 times"):
        function([x, x], x)
    with pytest.warns(UserWarning, match="'y'") as caught:
        function([x, y], x, on_unused_input="warn")
    assert caught[0].filename == __file__
    symgraph.config.on_unused_input = "ignore"
    assert function([x, y], x)(1, 2) == 1
    assert function([x, y], x + 0 * y, on_unused_input="raise")(1, 2) == 1


def test_missing_input_names_both_lines():
    x, y, declared = T.dscalar("x"), T.dscalar("forgotten"), this_line()
    z, used = x * y, this_line()
    with pytest.raises(symgraph.MissingInputError) as caught:
        function([x], z + 1)
    assert all(part in str(caught.value) for part in ("'forgotten'", declared, used))


def test_what_cannot_be_an_input_or_output():
    x, a = T.dscalar("x"), symgraph.shared(1.0, "a")
    for inputs, outputs in [(x, x), ([a], a), ([T.constant(1)], x), ([3], x), ([x], [x, "y"]), ([x], [[x]])]:
        with pytest.raises(TypeError):
            function(inputs, outputs)


def test_intermediate_input_cuts_the_graph():
    x = T.dscalar("x")
    middle = T.exp(x)
    cost = middle**2
    assert function([middle], [cost, T.grad(cost, middle)])(3) == [9, 6]
    assert function([x, middle], cost + x)(1, 3) == 10


def test_givens():
    x, y, z, k = T.dvector("x"), T.dvector("y"), T.dvector("z"), T.lscalar("k")
    a = symgraph.shared(np.arange(4.0), "a")
    assert function([k], x.sum(), givens={x: a[k:]})(2) == 5
    assert function([y], a.sum(), givens={a: y})([7]) == 7
    assert function([], x.sum(), givens={x: np.ones(3)})() == 3
    assert function([z], x.sum(), givens=[(y, z), (x, 2 * y)])([4]) == 8
    assert_array_equal(a.get_value(), [0, 1, 2, 3])
    with pytest.raises(TypeError):
        function([k], x.sum(), givens={x: T.arange(k)})
    with pytest.raises(RuntimeError, match="'x'"):
        function([x, y], x.sum(), givens={x: y})
    with pytest.raises(AssertionError):
        function([z], x.sum(), givens=[(x, 2 * y), (y, z)])


def test_eval():
    x, y = T.dscalars("x", "y")
    a = symgraph.shared(2.0)
    z = a * x - y
    assert (z.eval({x: 3, y: 1}), z.eval({y: 3, x: 1}), z.eval({"x": 1, "y": 0})) == (5, -1, 2)
    a.set_value(10.0)
    assert (z.eval({x: 3, y: 1}), a.eval(), T.constant(3).eval()) == (29, 10, 3)
    with pytest.raises(symgraph.MissingInputError, match="'y'"):
        z.eval({x: 1})


def test_eval_follows_the_flags():
    x = T.dscalar("x")
    y = T.log(x)
    assert np.isnan(y.eval({x: -1}))
    symgraph.config.mode = "nanguard"
    with pytest.raises(symgraph.NanGuardError):
        y.eval({x: -1})


def test_attributes_that_libraries_read():
    x, a = T.dvector("x"), symgraph.shared(np.ones(2), "a")
    f = function([x], T.tanh(x * a), updates={a: a + x}, name="step")
    assert f.name == "step" and f.get_shared() == [a] and f.profile is None and f.guard is None
    assert T.tanh in [node.op for node in f.maker.fgraph.toposort()]
    assert [(entry.variable, bool(entry.implicit)) for entry in f.maker.inputs] == [(x, False), (a, True)]
    assert len(f.maker.fgraph.outputs) == 2 and len(f.outputs) == 1


def test_beginners_mistakes_are_explained():
    x = T.matrix()
    for words, mistake in [
        ("made at test_calling.py.*T.arange or scan", lambda: range(T.lscalar())),
        ("eval takes a dict", lambda: x.eval(np.ones((2, 2)))),
        ("scan returns a pair", lambda: function([x], symgraph.scan(lambda row: row, x))),
        ("set_subtensor", lambda: function([x], updates=[(symgraph.shared(np.ones(2))[0], x.sum())])),
    ]:
        with pytest.raises(TypeError, match=words):
            mistake()
