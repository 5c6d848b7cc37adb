"""Gathering, computing and scattering need no tensor with a row for each index. Parts of state change in place."""

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph import config
from symgraph.backends.c import gathers, module
from symgraph.backends.loops import demand

pytestmark = pytest.mark.usefixtures("verified")

NODES, EDGES, WIDTH = 300, 5000, 24
RANDOM = np.random.default_rng(0)
FEATURES = RANDOM.normal(size=(NODES, WIDTH)).astype("float32")
SOURCES, TARGETS = RANDOM.integers(-NODES, NODES, (2, EDGES))


@pytest.fixture(autouse=True)
def at_small_sizes(monkeypatch):
    monkeypatch.setattr(gathers, "_LEAST_WORK_PER_TASK", 1000)
    monkeypatch.setattr(gathers, "_LEAST_FETCHED_BYTES", 1000)
    monkeypatch.setattr(demand, "_LEAST_GATHERED_BYTES", 1000)
    monkeypatch.setattr(module, "available_cpus", lambda: 4)


def message_passing(mode=None):
    h, sources, targets = T.fmatrix("h"), T.lvector("sources"), T.lvector("targets")
    messages = T.nnet.relu(h[sources] - 0.5 * h[targets])
    summed = T.inc_subtensor(T.zeros_like(h)[targets], messages)
    return symgraph.function([h, sources, targets], [summed, T.grad((summed**2).sum(), h)], mode=mode)


def stored_sizes(compiled):
    stored = [a.buffer for k in compiled.kernels for a in k.accesses if a.writes and a.buffer not in k.row_local]
    return [compiled.program.sizes.hint(buffer.size) for buffer in stored]


def test_messages_are_never_stored(modules):
    config.threads = 3
    summed, slopes = message_passing()(FEATURES, SOURCES, TARGETS)
    h = FEATURES.astype("float64")
    before = h[SOURCES] - 0.5 * h[TARGETS]
    true_sums, true_slopes = np.zeros((2, NODES, WIDTH))
    np.add.at(true_sums, TARGETS, np.maximum(before, 0))
    flowing = 2 * true_sums[TARGETS] * (before > 0)
    np.add.at(true_slopes, SOURCES, flowing)
    np.add.at(true_slopes, TARGETS, -0.5 * flowing)
    np.testing.assert_allclose(summed, true_sums, rtol=1e-5)
    np.testing.assert_allclose(slopes, true_slopes, rtol=1e-4, atol=1e-3)
    assert max(stored_sizes(modules[-1])) < EDGES * WIDTH // 4
    assert any(kernel.owners for kernel in modules[-1].kernels)


def test_a_shared_scatter_gives_the_same_bits_on_any_number_of_threads():
    runs = set()
    for config.threads, mode in [(1, None), (2, None), (3, None), (4, "nanguard")]:  # noqa: B020
        runs.add(b"".join(result.tobytes() for result in message_passing(mode)(FEATURES, SOURCES, TARGETS)))
    assert len(runs) == 1


@pytest.mark.parametrize("which", [0, 1])
def test_a_bad_index_is_an_error_though_rows_are_fetched_ahead(which):
    config.threads, indices = 2, np.array([SOURCES, TARGETS])
    indices[which, -3] = 2**40
    with pytest.raises(IndexError):
        message_passing()(FEATURES, *indices)


@pytest.mark.parametrize("mode", [None, "nanguard"])
def test_a_cache_is_read_with_its_new_row_and_kept_if_the_call_fails(mode):
    cache, row, t, k = symgraph.shared(np.zeros((40, 3))), T.dvector("row"), T.lscalar("t"), T.lscalar("k")
    new = T.set_subtensor(cache[t], row + cache[t - 1])
    f = symgraph.function([row, t, k], [new[: t + 1].sum(0), row[k]], updates={cache: new}, mode=mode)
    expected = np.zeros((40, 3))
    for step in range(6):
        expected[step] = FEATURES[step, :3] + expected[step - 1]
        np.testing.assert_allclose(f(FEATURES[step, :3], step, 0)[0], expected.sum(0))
    with pytest.raises(IndexError):
        f(np.ones(3), 6, 3)
    np.testing.assert_array_equal(cache.get_value(), expected)


def test_a_loop_reads_the_state_that_it_changes_in_place():
    def step(t, table, total):
        new = T.inc_subtensor(table[t % 7], total)
        return new, new.mean(0) + 0.1 * table[0]

    start = T.dmatrix("start")
    (tables, totals), _ = symgraph.scan(step, T.arange(20), [start, start[1]])
    table = FEATURES[:7].astype("float64")
    found, total = symgraph.function([start], [tables[-1], totals[-1]])(table), table[1].copy()
    for t in range(20):
        old = table.copy()
        table[t % 7] += total
        total = table.mean(0) + 0.1 * old[0]
    np.testing.assert_allclose(found[0], table)
    np.testing.assert_allclose(found[1], total)
