"""What the guard does about a bad call, and what it remembers of good ones."""

import os
import subprocess
import sys
import warnings

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph.guard import NanGuardWarning, history
from symgraph.guard.growth import Journal, Reading, find_growth, find_jump
from symgraph.tensor.shared_randomstreams import RandomStreams

ROWS = np.array([1, 3, 1], "int32")


def embedding_step(action=None):
    """A whole update, an indexed one and a random stream. A negative argument makes a NaN."""
    table = symgraph.shared(np.ones((5, 2), "float32"), name="table")
    count = symgraph.shared(np.float32(0), name="count")
    x, noise = T.fscalar("x"), RandomStreams(1).uniform((2,), dtype="float32")
    updates = [(table, T.inc_subtensor(table[ROWS], T.sqrt(x))), (count, count + 1)]
    step = symgraph.function([x], [T.sqrt(x), noise], updates=updates, mode=symgraph.NanGuardMode(action=action))
    return step, table, count


def test_raising_leaves_all_state_as_it_was(backend, report_of):
    (step, table, count), (twin, _, _) = embedding_step(), embedding_step()
    step(4)
    before = table.get_value()
    assert report_of(step, -1).call_number == 2
    assert np.array_equal(table.get_value(), before) and count.get_value() == 1
    twin(4)
    assert np.array_equal(step(4)[1], twin(4)[1])


def test_warn_applies_every_update(backend):
    step, table, count = embedding_step("warn")
    with pytest.warns(NanGuardWarning, match="applied all the same") as caught:
        step(-1)
    assert caught[0].filename == __file__
    assert np.isnan(table.get_value()).any(axis=1).tolist() == [False, True, False, True, False]
    assert count.get_value() == 1


def test_a_harmless_trip_keeps_its_indexed_update(backend):
    table, x = symgraph.shared(np.zeros(5, "float32")), T.fvector("x")
    change = T.switch(T.isnan(x), 0.5, x > 0)
    step = symgraph.function([x], [], updates=[(table, T.inc_subtensor(table[ROWS], change))])
    for _ in range(4):
        step(np.array([1, np.nan, 1], "float32"))
    assert table.get_value().tolist() == [0, 8, 0, 2, 0]


def test_skip_drops_updates_summarises_and_gives_up():
    symgraph.config.nanguard.max_skips = 3
    step, table, count = embedding_step("skip")
    with pytest.warns(NanGuardWarning) as caught:
        for x in (-1, -1, -1, 1, -1, -1, -1):
            assert np.isnan(step(x)[0]) == step.guard.skipped == (x < 0) == (step.guard.report is not None)
    assert [len(str(warning.message).splitlines()) > 1 for warning in caught] == [True, False]
    assert (step.guard.skips, count.get_value(), table.get_value().max()) == (6, 1, 3)
    with pytest.raises(symgraph.NanGuardError, match="3 calls before it were skipped"):
        step(-1)
    assert not step.guard.skipped


def test_pdb_opens_with_the_report_and_the_values(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import symgraph, symgraph.tensor as T\nx = T.vector('x')\nsymgraph.function([x], T.log(x))([-7])"
    )
    environment = {**os.environ, "SYMGRAPH_FLAGS": "mode=nanguard,nanguard.action=pdb,cc="}
    commands = "p report.lineno, values['x']\ncontinue\n"
    done = subprocess.run([sys.executable, script], input=commands, env=environment, capture_output=True, text=True)
    assert "(3, array([-7.]))" in done.stdout
    assert done.returncode == 1 and "NanGuardError" in done.stderr and "\x1b" not in done.stderr


def test_history_joins_the_functions_that_update_a_variable():
    symgraph.config.nanguard.history = 3
    w = symgraph.shared(np.array([1, -2], "float32"), name="w")
    double = symgraph.function([], [], updates=[(w, 2 * w)])
    halve = symgraph.function([], [], updates=[(w, w / 2)])
    for function in (double, double, halve, double):
        function()
    expected = [("function 'double'", 2, 8), ("function 'halve'", 1, 4), ("function 'double'", 3, 8)]
    assert history(w) == halve.guard.history()[w] == expected
    with pytest.raises(TypeError, match="Only shared variables"):
        history(2 * w)


@pytest.mark.parametrize(
    ("sizes", "warns"),
    [
        (30.0 ** np.arange(12), True),
        (1.1 ** np.arange(300), True),
        (1.01 ** np.arange(2500), True),
        (1.01 ** np.arange(2500) * np.random.default_rng(0).uniform(0.7, 1.3, 2500), True),
        (65536 * 2.0 ** (np.arange(2500) // 100), False),  # a loss scale that doubles on a schedule
        (1e3 * np.arange(1, 2500) ** 2, False),
        (3.0 ** np.arange(30) * np.resize([1, 0.2], 30), True),
        (1e6 * np.arange(1, 200), False),  # a running total
        (1e5 * np.arange(1, 200) ** 2, False),
        (1e9 * (1 - 0.99 ** np.arange(1, 200)), False),  # a moving average that fills up
        (np.r_[np.ones(10), np.full(10, 1e12)], False),
        (10 ** np.random.default_rng(0).uniform(6, 7, 300), False),
    ],
)
def test_only_sustained_growth_warns_and_only_once(sizes, warns):
    w, x = symgraph.shared(np.float64(0), name="w"), T.dscalar("x")
    store = symgraph.function([x], [], updates=[(w, x)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in sizes:
            store(size)
    assert ["'w' has grown" in str(warning.message) for warning in caught] == [True] * warns


def test_history_claims_no_more_than_it_saw(report_of):
    w, frozen = symgraph.shared(np.float32(8), name="w"), symgraph.shared(np.float32(1), name="frozen")
    x = T.fscalar("x")
    step = symgraph.function([x], T.log(x * frozen), updates=[(w, w / 2)])
    assert "no trend" in report_of(step, -1).history[0]
    for _ in range(3):
        step(1)
    (text,) = report_of(step, -1).history
    assert "has grown over the last 3 updates" in text and "Not seen changing: 'frozen'" in text
    w.set_value(np.float32(np.nan))
    assert "call 4 of function 'step', wrote only finite" in report_of(step, 1).history[0]


def readings_of(sizes):
    return [Reading("f", call, size) for call, size in enumerate(sizes, 1)]


def test_growth_starts_where_the_drift_ends():
    growth = find_growth(readings_of(np.r_[np.linspace(1, 3, 500), 3 * 20.0 ** np.arange(1, 9)]))
    assert (growth.first.call, growth.steps, growth.is_steady, growth.is_runaway) == (500, 8, True, True)
    assert growth.factor_per_step == pytest.approx(20)
    assert find_growth(readings_of(np.linspace(1, 9, 500))) is None
    assert find_growth(readings_of(np.arange(1.0, 900))) is None


def test_a_journal_of_a_long_run_stays_short_and_reaches_the_first_call():
    journal = Journal("f", 4)
    for call in range(1, 20001):
        journal.entries.append((call, call, [1.0]))
        journal.keep_latest()
    calls = np.array([reading.call for reading in journal.readings(0)])
    assert calls[0] == 1 and len(calls) < 150
    assert (np.diff(calls) <= np.maximum((20000 - calls[:-1]) / 4, 1)).all()


@pytest.mark.parametrize(
    ("sizes", "call"),
    [
        ([2, 1, 1, 1, 50, 40, 45, 60], 5),
        ([2, 1, 1, 1, 50, 1, 1, 1], None),  # one bad batch
        (30.0 ** np.arange(9), None),
        ([0, 0, 0, 5, 5, 5], None),
    ],
)
def test_only_a_result_that_stays_high_has_jumped(sizes, call):
    jump = find_jump(readings_of(sizes))
    assert (jump and jump.after.call) == call


def test_a_jump_of_the_loss_long_ago_is_in_the_report_and_its_bundle(report_of, tmp_path):
    w, x = symgraph.shared(np.float32(1), name="w"), T.fscalar("x")
    loss = T.sqrt(x) * w
    step = symgraph.function([x], loss, updates=[(w, w * 0.9999)])
    for call in range(1, 401):
        step(1 if call < 150 else 1e4)
    report = report_of(step, -1)
    assert "'loss' jumped from 0.987" in report.history[0] and "between calls 129 and 161" in report.history[0]
    report.save(tmp_path / "call.zip")
    assert symgraph.guard.replay_bundle(tmp_path / "call.zip").history == report.history


def scaled_training(first_row, scale, guarded_by):
    """The gradient of a row's norm is NaN at 0, whatever the scale."""
    w, scale = symgraph.shared(np.float32([first_row, [1, 2]]), "w"), symgraph.shared(np.float32(scale), "scale")
    cost = T.sqrt((w**2).sum(axis=1)).sum()
    g = T.grad(cost * scale * 1e30, w) / scale * 1e-30
    bad = T.any(T.isnan(g) | T.isinf(g))
    updates = [(w, guarded_by(bad, w, 1e-3 * g)), (scale, T.switch(bad, T.maximum(scale / 2, 1), scale))]
    return symgraph.function([], cost, updates=updates)


@pytest.mark.parametrize(
    "guarded_by",
    [lambda bad, w, step: T.switch(bad, w, w - step), lambda bad, w, step: w - T.switch(bad, 0, step)],
)
@pytest.mark.parametrize(("first_row", "scale", "warns"), [([0, 0], 65536, True), ([3, 1], 2.0**120, False)])
def test_a_program_that_drops_every_step_is_warned_once(guarded_by, first_row, scale, warns):
    train = scaled_training(first_row, scale, guarded_by)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(200):
            train()
    texts = [str(warning.message) for warning in caught]
    assert ["every step" in text and "T.sqrt((w**2)" in text and "'w' has stood" in text for text in texts] == [
        True
    ] * warns


def test_missing_targets_do_not_count_as_dropped_steps():
    w, y = symgraph.shared(np.float32(2), "w"), T.fvector("y")
    train = symgraph.function([y], [], updates=[(w, w - 0.1 * T.switch(T.isnan(y), 0, w - y).sum())])
    with warnings.catch_warnings(action="error"):
        for _ in range(200):
            train(np.float32([2, np.nan]))
