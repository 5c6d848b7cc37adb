"""`scan` against loops written out in NumPy."""

import numpy as np
import pytest
from gradient.checking import normal, run

import symgraph
import symgraph.tensor as T
from symgraph import MissingInputError, scan, until
from symgraph.tensor.shared_randomstreams import RandomStreams

equal = np.testing.assert_array_equal


def compiled(inputs, outputs, **options):
    with symgraph.config.change_flags({"cc": ""}):
        return symgraph.function(inputs, outputs, **options)


def test_order_of_arguments():
    x, y, k = T.dvector(), T.dvector(), T.dscalar()
    outputs, updates = scan(lambda a, b, total, c: [a * c, total + b], [x, y], [None, k], k)
    assert not updates
    equal(run([x, y, k], outputs, [1, 2, 3], [10, 20], 2), [[2, 4], [12, 32]])


def test_what_is_returned():
    x, count = T.dvector(), symgraph.shared(0)
    assert isinstance(scan(lambda a: [a], x)[0], symgraph.Variable)
    assert len(scan(lambda a: a, x, return_list=True)[0]) == 1
    assert scan(lambda: {count: count + 1}, n_steps=2)[0] is None


@pytest.mark.parametrize(
    ("taps", "backwards", "expected"),
    [
        ([0], True, [[4], [3], [2], [1]]),
        ([-1, 0, 1], False, [[1, 2, 3], [2, 3, 4]]),
        ([0, -2], False, [[3, 1], [4, 2]]),
        ([-1, 0], True, [[3, 4], [2, 3], [1, 2]]),
        ([2], False, [[3], [4]]),
        ([-2], False, [[1], [2]]),
    ],
)
def test_sequence_taps(taps, backwards, expected):
    x = T.dvector()
    seen, _ = scan(lambda *rows: T.stack(rows), dict(input=x, taps=taps), go_backwards=backwards)
    equal(run([x], [seen], [1, 2, 3, 4])[0], expected)


def test_output_taps():
    start = T.lvector()
    fibonacci, _ = scan(lambda a, b: a + b, outputs_info=dict(initial=start, taps=[-2, -1]), n_steps=4)
    skipping, _ = scan(lambda a: a * 2, outputs_info=dict(initial=start, taps=[-2]), n_steps=4)
    equal(run([start], [fibonacci, skipping], [1, 3]), [[4, 7, 11, 18], [2, 6, 4, 12]])


@pytest.mark.parametrize(
    "step", [lambda row: T.dot(row, np.eye(2)), lambda row: row, lambda row: T.exp(row * 0.0) * row]
)
def test_number_of_steps(step):
    x, n = T.dmatrix("x"), T.iscalar()
    f = compiled([x, n], scan(step, x, n_steps=n)[0])
    equal(f(np.eye(2), 1), [[1, 0]])
    assert f(np.eye(2), 0).shape == (0, 2)
    with pytest.raises(ValueError, match="(?s)3 steps.*test_scan.py"):
        f(np.eye(2), 3)
    with pytest.raises(IndexError):
        f(np.eye(2), -1)


def test_last_of_no_steps_is_an_error():
    x = T.dvector()
    f = compiled([x], symgraph.reduce(lambda a, total: total + a, x, 0.0)[0])
    assert f([1, 2]) == 3
    with pytest.raises(IndexError):
        f([])


def test_until():
    limit = T.dscalar()
    powers, _ = scan(lambda p: (p * 2, until(p * 2 > limit)), outputs_info=1.0, n_steps=10)
    got = run([limit], [powers, powers[-1], powers.shape[0]], 5)
    equal(got[0], [2, 4, 8])
    equal(got[1:], [8, 3])


def test_until_does_not_touch_later_rows():
    table, indices = T.dmatrix(), T.lvector()
    rows, _ = scan(lambda i: (T.dot(table[i], table), until(T.eq(i, 1))), indices)
    equal(run([table, indices], [rows], np.eye(2), [0, 1, 99])[0], np.eye(2))


def test_updates():
    a, b = symgraph.shared(0), symgraph.shared(0)
    b.default_update = b + 10
    seen, updates = scan(lambda: (a + b, [(a, a + 1)]), n_steps=3)
    equal(compiled([], seen, updates=updates)(), [0, 11, 22])
    assert (a.get_value(), b.get_value()) == (3, 30)


def test_random_draws():
    streams, x = RandomStreams(1), T.dmatrix()
    fixed = streams.uniform(())
    (draws, same), updates = scan(lambda row, u: [streams.uniform(row.shape), u], x, non_sequences=fixed)
    f = compiled([x], [draws, same], updates=updates)
    (first, constant), (second, _) = f(np.ones((3, 2))), f(np.ones((3, 2)))
    assert len({*first.flat, *second.flat}) == 12
    assert len(set(constant)) == 1
    dropped = compiled([x], draws)
    equal(dropped(np.ones((3, 2)))[1:], dropped(np.ones((3, 2)))[:-1])


def test_gradient_sees_the_same_draws():
    streams, x = RandomStreams(1), T.dmatrix()
    noisy, updates = scan(lambda row: row * streams.normal(row.shape), x)
    equal(*compiled([x], [noisy, T.grad(noisy.sum(), x)], updates=updates)(np.ones((3, 2))))


def test_nesting():
    x, w = T.dmatrix(), T.dscalar()
    totals, _ = scan(lambda row, outer: scan(lambda a, inner: inner * w + a, row, outer)[0][-1], x, 0.0)
    equal(run([x, w], [totals], [[1, 2], [3, 4]], 10)[0], [12, 1234])


def test_broadcast_patterns_need_not_match():
    x = T.dtensor3()
    totals, _ = scan(lambda row, total: row + T.unbroadcast(total, 0), x, T.zeros((1, 2), "float64"))
    equal(run([x], [totals], np.ones((2, 1, 2)))[0], [[[1, 1]], [[2, 2]]])


def test_folds():
    x = T.dvector()
    folds = [fold(lambda a, total: total * 10 + a, x, 0.0)[0] for fold in (symgraph.foldl, symgraph.foldr)]
    equal(run([x], [*folds, symgraph.map(lambda a: a * a, x)[0].sum()], [1, 2, 3]), [123, 321, 14])


def test_test_values():
    symgraph.config.compute_test_value = "raise"
    x = T.dmatrix()
    x.tag.test_value = normal(3, 2)
    np.testing.assert_allclose(scan(lambda a, b: a + b, x, x[0] * 0)[0].tag.test_value, normal(3, 2).cumsum(0))
    row = x[0]
    np.testing.assert_allclose(symgraph.gradient.hessian(T.sum(row**2), row).tag.test_value, 2 * np.eye(2))
    np.testing.assert_allclose(scan(lambda a: T.grad(T.sum(a**2), a), x)[0].tag.test_value, 2 * normal(3, 2))


def test_errors_name_the_line():
    x, weight = T.dvector("x"), symgraph.shared(1.0, "weight")
    for kind, words, build in [
        (ValueError, "fed back", lambda: scan(lambda a, total: total + a, x, 0)),
        (ValueError, "leading axis", lambda: scan(lambda a, total: a, x, x)),
        (TypeError, "1 rows of sequences, then 1 earlier", lambda: scan(lambda a: a, x, 0.0)),
        (ValueError, "2 outputs", lambda: scan(lambda a, total: [a, a], x, 0.0)),
        (ValueError, "how many steps", lambda: scan(lambda: x)),
        (ValueError, "integer scalar", lambda: scan(lambda: x, n_steps=2.5)),
        (ValueError, "is a scalar", lambda: scan(lambda a: a, x[0])),
        (ValueError, "negative", lambda: scan(lambda a: a, None, dict(initial=x, taps=[0]), n_steps=1)),
        (TypeError, "shared variable", lambda: scan(lambda a: {x: x}, x)),
        (MissingInputError, "'weight'", lambda: scan(lambda a: a * weight, x, strict=True)),
    ]:
        with pytest.raises(kind, match=f"(?s){words}.*test_scan.py"):
            build()
    with pytest.raises(ValueError, match=r"(?s)\(1,\) and then \(2,\).*test_scan.py"):
        compiled([x], scan(lambda n: x[:n], T.arange(1, 3))[0])([1, 2, 3])
    with pytest.raises(ValueError, match="keep its shape"):
        compiled([x], scan(lambda v: v[1:], outputs_info=x, n_steps=2)[0])([1, 2, 3])
