"""`einsum` against NumPy's, and the order of its products."""

import numpy as np
import pytest
from tensor.checks import assert_same, check_gradient, inputs_for, normal, run

import symgraph
import symgraph.tensor as T
from symgraph.graph import Graph
from symgraph.ops.products import MatMul

LENGTHS = dict(zip("ijklbhA", (2, 3, 4, 2, 3, 2, 5), strict=True))
SUBSCRIPTS = """ij,jk ji ii ii->i iji->j iii ij-> i,i i,j ,ij Aj,ji bhik,bhjk->bhij bij,bjk->bki ijk,kjl ij,ij->i
    ...ij,...jk ...i,i i...,j...->j...i i...i bi,ij,bj->b ij,jk,kl,lb ijk,ib,jh,kA->bhA i,i,i->i ij,kl->li""".split()


def operands(subscripts):
    terms = subscripts.partition("->")[0].replace("...", "hb").split(",")
    return [normal(*(LENGTHS[letter] for letter in term), seed=seed) for seed, term in enumerate(terms)]


@pytest.mark.parametrize("subscripts", SUBSCRIPTS)
def test_values_and_gradients(subscripts):
    arrays = operands(subscripts)
    assert_same(run(lambda *xs: T.einsum(subscripts, *xs), *arrays), np.einsum(subscripts, *arrays))
    check_gradient(lambda *xs: T.einsum(subscripts, *xs), *arrays)


def test_random_subscripts():
    rng = np.random.default_rng(0)
    for _ in range(60):
        terms = ["".join(rng.choice(list("ijkb"), rng.integers(4))) for _ in range(rng.integers(1, 5))]
        used = sorted(set("".join(terms)))
        subscripts = ",".join(terms) + "->" + "".join(rng.permutation(used)[: rng.integers(len(used) + 1)])
        arrays = operands(subscripts)
        result = run(lambda *xs, text=subscripts: T.einsum(text, *xs), *arrays)
        assert_same(result, np.einsum(subscripts, *arrays), name=subscripts)


@pytest.mark.parametrize(
    "call",
    [
        lambda m, a, b: m.einsum(a, [0, 1], b, [1, 2], [2, 0]),
        lambda m, a, b: m.einsum(a, [..., 11], b, [11, 2]),
        lambda m, a, b: m.einsum("...ij,...jk", a[None, None], m.stack([b, -b])),
        lambda m, a, b: m.einsum("ij,jk", a.sum(1, keepdims=True), b),
        lambda m, a, b: m.einsum("ij,jk", a > 0, b > 0),
        lambda m, a, b: m.einsum("ij,jk", a[:, :0], b[:0]),
        lambda m, a, b: m.einsum("ij,jk,lk->il", a, b, b, optimize=["einsum_path", (1, 2), (0, 1)]),
    ],
)
def test_other_forms(call):
    a, b = operands("ij,jk")
    assert_same(run(lambda a, b: call(T, a, b), a, b), call(np, a, b))


def product_shapes(result, inputs, arrays):
    products = [node.out for node in Graph(inputs, [result]).nodes if isinstance(node.op, MatMul)]
    return [
        x.shape for x in symgraph.function(inputs, products, mode="fast_compile", on_unused_input="ignore")(*arrays)
    ]


def test_the_order_keeps_intermediates_small():
    arrays = [normal(7, 7), normal(7, 7), normal(7)]
    inputs = inputs_for(*arrays)
    assert product_shapes(T.einsum("ij,jk,k", *inputs), inputs, arrays) == [(7, 1), (7, 1)]
    # Known lengths count.
    x = T.dmatrix()
    result = T.einsum("ij,jk,kl", normal(500, 2), normal(2, 500), x)
    assert product_shapes(result, [x], [normal(500, 9)]) == [(2, 9), (500, 9)]


def test_half_precision_sums_in_float32():
    a = np.array([[300, -300]], "float16")
    result = run(lambda a: T.einsum("bi,bi->b", a, abs(a)), a)
    assert result.dtype == "float16" and result == 0


@pytest.mark.parametrize("subscripts", ["ij", "ij,j", "ij,jk->ii", "ij,jk->l", "i.j,jk", "...j,jk->k", "ij,ij"])
def test_bad_subscripts(subscripts):
    with pytest.raises(ValueError):
        run(lambda a, b: T.einsum(subscripts, a, b), *operands("ij,jk"))


@pytest.mark.parametrize("mode", ["fast_compile", "fast_run"])
@pytest.mark.parametrize(("subscripts", "shapes"), [("ii", [(2, 3)]), ("ijk,ijl", [(2, 3, 4), (3, 2, 4)])])
def test_lengths_that_differ_fail(subscripts, shapes, mode):
    with pytest.raises(ValueError):
        run(lambda *xs: T.einsum(subscripts, *xs), *(normal(*shape) for shape in shapes), mode=mode)


def test_tensordot_compares_each_summed_axis(backend):
    a, b = T.dmatrices("a", "b")
    product = T.tensordot(a, b, 2)
    f, x = symgraph.function([a, b], [product, symgraph.grad(product, a)]), np.arange(6.0).reshape(2, 3)
    value, slope = f(x, x + 1)
    assert value == np.tensordot(x, x + 1, 2) and (slope == x + 1).all()
    with pytest.raises(ValueError, match="equal lengths, pair by pair"):
        f(x, x.T)
