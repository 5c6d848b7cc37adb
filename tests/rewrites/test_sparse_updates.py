"""An update of looked-up rows gives the bits of the dense update as written."""

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T

AS_WRITTEN = symgraph.Mode(optimizer=None)
RATE = np.float32(1e-3)


def trained(cost_of, initial, batches, mode=None):
    table, tokens = symgraph.shared(initial.copy(), "table"), T.lvector("tokens")
    step = symgraph.function([tokens], [], mode, {table: table - RATE * T.grad(cost_of(table, tokens), table)})
    for batch in batches:
        step(np.asarray(batch, "int64"))
    return table.get_value(), step


@pytest.mark.parametrize("rows", [4, 30_000])
@pytest.mark.parametrize("mode", [None, "nanguard"])
def test_shares_that_each_round_away_add_up(backend, rows, mode):
    """Each share is 2.5e-8, under half the spacing of float32 below 1."""
    table, batches = np.ones((rows, 2), "float32"), [np.zeros(800)] * 4
    found, _ = trained(lambda w, i: w[i].mean() * np.float32(0.04), table, batches, mode)
    np.testing.assert_allclose(found[0], 1 - 4 * 2e-5, rtol=1e-6)
    assert (found[1:] == 1).all()


COSTS = {
    "one lookup": lambda w, i: (w[i] * 3).sum(),
    "two lookups": lambda w, i: (w[i] * 3).sum() + (w[i[::-1] // 2] * 7).sum(),
    "a matrix of indices": lambda w, i: (w[T.stack([i, -i - 1])] * 3).sum(),
    "two index arrays": lambda w, i: (w[i, i % 3] * 3).sum(),
    "index arrays that broadcast": lambda w, i: (w[i[:, None], T.arange(2)[None, :]] * 3).sum(),
    "a lookup, a row and a range": lambda w, i: (w[i] * 3).sum() + (w[2] * 5).sum() + w[1:4].sum(),
}


@pytest.mark.parametrize("name", COSTS)
def test_the_bits_are_those_of_the_dense_update(backend, name):
    rng = np.random.default_rng(0)
    initial = rng.normal(size=(9, 3)).astype("float32")
    batches = [rng.integers(-9, 9, size) for size in (4, 40, 0)]
    found, step = trained(COSTS[name], initial, batches)
    assert "increment_in_place" in [firing.rule for firing in step.rewrites()]
    np.testing.assert_array_equal(found, trained(COSTS[name], initial, batches, AS_WRITTEN)[0])


@pytest.mark.parametrize("mode", [None, AS_WRITTEN])
@pytest.mark.parametrize("in_loop", [False, True])
def test_shares_are_summed_before_they_meet_a_dense_gradient(mode, in_loop):
    w, tokens = T.fmatrix("w"), T.lvector("tokens")

    def cost_of(i):
        return w.sum() + np.float32(1e-3) * w[i].mean()

    cost = symgraph.map(cost_of, tokens.reshape((1, -1)))[0].sum() if in_loop else cost_of(tokens)
    slope = symgraph.function([w, tokens], T.grad(cost, w), mode)(np.ones((2, 1), "float32"), np.zeros(50_000, int))
    np.testing.assert_allclose(slope[:, 0], [1.001, 1], rtol=2e-6)


def test_the_work_does_not_grow_with_the_table():
    _, step = trained(COSTS["two lookups"], np.ones((100_000, 8), "float32"), [[1, 2, 1]])
    dense = [node for node in step.graph.nodes if node.out.type == T.fmatrix().type and str(node.op) in ("mul", "sub")]
    assert step.graph.outputs[0].owner.inputs[0] is step.get_shared()[0]
    assert not any(step.get_shared()[0] in node.inputs for node in dense)


def test_a_bad_index_is_named_and_changes_nothing(backend):
    table, tokens = symgraph.shared(np.ones((4, 2), "float32"), "table"), T.lvector("tokens")
    step = symgraph.function([tokens], [], updates={table: table - T.grad(table[tokens].sum(), table)})
    with pytest.raises(IndexError, match="Index 4 in 'tokens' .* of 'table'"):
        step([0, 4])
    assert (table.get_value() == 1).all()
