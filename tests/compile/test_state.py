"""State changes all at once or not at all, whatever overlaps, fails or interrupts. Results belong to the caller."""

import gc
import os
import signal
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symgraph
import symgraph.tensor as T
from symgraph import function, shared
from symgraph.graph.state import state_lock

MODES = ["fast_run", "nanguard"]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


def layouts(value, folder):
    unaligned = np.zeros(value.nbytes + 1, "uint8")[1:].view(value.dtype).reshape(value.shape)
    unaligned[...] = value
    read_only = value.copy()
    read_only.flags.writeable = False
    np.save(folder / "mapped.npy", value)
    yield from (value, np.asfortranarray(value), value[::-1, ::-1], np.broadcast_to(value[:1], value.shape))
    yield from (np.repeat(value, 2, axis=1)[:, ::2], unaligned, read_only, value.astype(">f8"), value[:0])
    yield np.load(folder / "mapped.npy", mmap_mode="r")


def test_any_layout(backend, tmp_path):
    x, a = T.dmatrix("x"), shared(np.zeros((3, 5)))
    f = function([x], [(x * x).sum(0), x + a])
    for value in layouts(np.arange(15.0).reshape(3, 5), tmp_path):
        before = np.array(value)
        a.set_value(value, borrow=True)
        for _ in range(2):
            sums, doubled = f(value)
            assert_array_equal(sums, (before**2).sum(0))
            assert_array_equal(doubled, 2 * before)
            assert type(doubled) is np.ndarray
        assert_array_equal(value, before)


@pytest.mark.parametrize("mode", MODES)
def test_borrowed_storage_of_any_layout_is_updated(on_cpu, mode, tmp_path):
    a = shared(np.zeros((3, 5)))
    f = function([], updates={a: a + 1}, mode=mode)
    for value in layouts(np.arange(15.0).reshape(3, 5), tmp_path):
        before = np.array(value)
        a.set_value(value, borrow=True)
        f(), f()
        assert_array_equal(a.get_value(), before + 2)
        assert_array_equal(value, before + 2 * (value.flags.writeable and value.dtype.isnative))


@pytest.mark.parametrize("mode", MODES)
def test_results_belong_to_the_caller(backend, mode):
    x, a, b = T.dvector("x"), shared(np.ones(3)), shared(np.ones(3))
    y = x + a
    f = function([x], [x, x[::-1], a, y, y, T.constant(np.ones(3))], updates={a: y, b: y}, mode=mode)
    value = np.arange(3.0)
    results = [*f(value), *f(value), *f(value)]
    arrays = [*results, value, a.get_value(borrow=True), b.get_value(borrow=True)]
    assert not any(np.shares_memory(first, second) for first, second in combinations(arrays, 2))
    assert_array_equal(results[3], [1, 2, 3])
    for result in results:
        result[...] = -1
    assert_array_equal(f(value), [value, value[::-1], 1 + 3 * value, 1 + 4 * value, 1 + 4 * value, np.ones(3)])


@pytest.mark.parametrize("mode", MODES)
def test_overlapping_memory_is_read_before_it_is_written(on_cpu, mode):
    memory = np.arange(40.0)
    x, a, b, total = T.dvector("x"), shared(memory[1:], borrow=True), shared(np.zeros(39)), shared(np.zeros(39))
    f = function([x], updates={a: a + x + b, total: total + x[::-1]}, mode=mode)
    f(np.zeros(39))
    f(memory[:-1])
    assert_array_equal(memory[1:], 2 * np.arange(39) + 1)
    assert_array_equal(total.get_value(), np.arange(39)[::-1])
    memory[:] = np.arange(40)
    b.set_value(memory[:-1], borrow=True)
    f(np.zeros(39))
    assert_array_equal(memory[1:], 2 * np.arange(39) + 1)


@pytest.mark.parametrize("mode", MODES)
def test_lent_storage_stays_the_storage(on_cpu, mode):
    a = shared(np.zeros((3, 5)))
    f = function([], updates={a: a + 1}, mode=mode)
    f()
    row = a.get_value(borrow=True)[1]
    f(), f()
    assert_array_equal(row, 3)
    del row
    assert not a.container.is_borrowed()


@pytest.mark.parametrize("mode", MODES)
def test_an_error_changes_nothing(backend, mode):
    table, count, rows, divisor = shared(np.zeros(4)), shared(0), T.lvector("rows"), T.lscalar("divisor")
    f = function(
        [rows, divisor], 6 // divisor, updates={count: count + 1, table: T.inc_subtensor(table[rows], 1)}, mode=mode
    )
    for calls in (1, 2):
        assert f(np.array([0, 1]), 2) == 3
        with pytest.raises(IndexError, match="test_state.py"):
            f(np.array([0, 4]), 2)
        with pytest.raises(ZeroDivisionError, match="'divisor'"):
            f(np.array([0, 1]), 0)
        with pytest.raises(TypeError):
            f(np.array([0.5, 1]), 2)
        assert count.get_value() == calls
        assert_array_equal(table.get_value(), [calls, calls, 0, 0])


@pytest.mark.parametrize("action", ["raise", "skip", "warn"])
@pytest.mark.filterwarnings("ignore")
def test_the_guard_commits_all_or_nothing(on_cpu, action):
    table, count, x = shared(np.zeros(4)), shared(0), T.dscalar("x")
    updates = {count: count + 1, table: T.inc_subtensor(table[[0, 1]], T.sqrt(x))}
    f = function([x], x, updates=updates, mode=symgraph.NanGuardMode(action=action))
    f(4)
    assert not f.skipped
    if action == "raise":
        with pytest.raises(symgraph.NanGuardError) as caught:
            f(-1)
        assert caught.value.report.call_number == 2
    else:
        assert f(-1) == -1
    assert f.skipped == (action == "skip")
    assert count.get_value() == (2 if action == "warn" else 1)
    assert_array_equal(table.get_value(), [np.nan, np.nan, 0, 0] if action == "warn" else [2, 2, 0, 0])


def test_numbers_mean_the_same_on_later_calls(on_cpu):
    symgraph.config.floatX = "float64"
    s, k = T.fscalar("s"), T.bscalar("k")
    f = function([s, k], [s, k])
    for _ in range(3):
        assert f(2, 3) == f(2.0, 3.0) == f(np.float32(2), np.int8(3)) == f(k=3, s=2) == [2, 3]
        assert np.isnan(f(np.float32("nan"), True)[0])
        for bad in [(0.1, 1), (2**24 + 1, 1), (1, 128), (1, 1.5), (1, 2**70), (1,), (1, 2, 3), (np.ones(1), 1)]:
            with pytest.raises(TypeError):
                f(*bad)


def test_threads_may_share_a_function(on_cpu):
    x, w = T.dmatrix("x"), shared(np.random.default_rng(0).normal(size=(64, 64)))
    f = function([x], T.tanh(T.dot(x, w)).sum(1))
    batches = [np.full((50 + n % 3, 64), n / 100) for n in range(60)]
    with ThreadPoolExecutor(4) as pool:
        for batch, result in zip(batches, pool.map(f, batches), strict=True):
            assert_allclose(result, np.tanh(batch @ w.get_value()).sum(1), atol=1e-10)


@pytest.mark.parametrize("mode", MODES)
def test_threads_lose_no_update_and_see_no_mixture(on_cpu, mode):
    a, b = shared(np.zeros(100_000)), shared(np.zeros(100_000))
    writers = [function([], updates={a: a + step, b: b + step}, mode=mode) for step in (1, 2)]
    spread = function([], T.maximum(a.max(), b.max()) - T.minimum(a.min(), b.min()))
    with ThreadPoolExecutor(5) as pool:
        tasks = [*writers, spread, spread, lambda: np.ptp(a.get_value())]
        results = list(pool.map(lambda task: [task() for _ in range(150)], tasks))
    assert not np.any(results[2:])
    assert_array_equal([a.get_value(), b.get_value()], 450)


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_while_another_thread_trains(on_cpu):
    a, b = shared(np.zeros(100_000)), shared(np.zeros(100_000))
    f = function([], updates={a: a + 1, b: b + 1})
    f()
    stop = threading.Event()

    def train():
        while not stop.wait(1e-5):
            f()

    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        for _ in range(3):
            if (child := os.fork()) == 0:
                status = 1
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(30)
                    before = a.get_value()[0]
                    f()
                    status = int(np.any(np.array([a.get_value(), b.get_value()]) != before + 1))
                finally:
                    os._exit(status)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        trainer.join()


@pytest.fixture
def interrupt_after():
    """Raises KeyboardInterrupt from a signal handler, as Ctrl-C does."""
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield lambda *seconds: signal.setitimer(signal.ITIMER_REAL, *seconds)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, previous)


@posix_only
def test_ctrl_c_stops_a_long_scan(on_cpu, interrupt_after):
    steps, angle, calls = T.lscalar("steps"), shared(1.0), shared(0)
    _, updates = symgraph.scan(lambda: {angle: T.cos(angle)}, n_steps=steps)
    f = function([steps], updates={**updates, calls: calls + 1})
    f(1), f(2)
    before = angle.get_value()
    with pytest.raises(KeyboardInterrupt):
        interrupt_after(0.5, 5)  # again and again, since Python drops an exception that lands in a finaliser
        f(10**12)
    interrupt_after(0)
    assert (angle.get_value(), calls.get_value()) == (before, 2)
    f(1)
    assert_allclose(angle.get_value(), np.cos(before))


@posix_only
@pytest.mark.parametrize("mode", MODES)
def test_ctrl_c_at_any_moment_leaves_no_mixture(on_cpu, mode, interrupt_after):
    borrowed = np.zeros(50)
    whole = [shared(np.zeros(50)), shared(borrowed, borrow=True), shared(np.zeros(50))]
    table = shared(np.zeros(50))
    f = function([], updates={table: T.inc_subtensor(table[[0, 1]], 1), **{v: v + 1 for v in whole}}, mode=mode)
    f(), f()
    for delay in np.random.default_rng(0).uniform(1e-5, 5e-4, 300):
        with pytest.raises(KeyboardInterrupt):
            interrupt_after(delay)
            deadline = time.monotonic() + 1  # Python drops an exception that is raised in a finaliser
            while time.monotonic() < deadline:
                f()
            raise KeyboardInterrupt
        assert np.ptp([*borrowed, *table.get_value()[:2], *(v.get_value()[-1] for v in whole)]) == 0
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: state_lock.acquire(timeout=5) and not state_lock.release()).result()


@pytest.mark.parametrize("mode", MODES)
def test_memory_is_steady_over_calls_and_shapes(on_cpu, mode):
    x, rate, a = T.dvector("x"), T.dscalar("rate"), shared(0.0)
    f = function([x, rate], x * a, updates={a: 0.5 * a + rate * x.sum()}, mode=mode)

    def allocated_after(lengths):
        for length in lengths:
            for _ in range(2):
                f(np.ones(length), 0.0)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    allocated_after(range(2, 50))
    tracemalloc.start()
    try:
        settled = allocated_after(range(50, 700))
        assert allocated_after(range(700, 1100)) - settled < 20_000
    finally:
        tracemalloc.stop()


def test_a_million_calls_keep_nothing():
    symgraph.config.device = "cpu"
    x, rate, a = T.dvector("x"), T.dscalar("rate"), shared(np.zeros(8))
    f, value = function([x, rate], x * a, updates={a: a + rate * x}), np.ones(8)
    f(value, 0.0)
    if not f.source():
        pytest.skip("too slow without the C back end")
    before = sys.getallocatedblocks(), sys.getrefcount(value)
    for _ in range(1_000_000):
        f(value, 1.0)
    assert sys.getallocatedblocks() - before[0] < 100 and sys.getrefcount(value) == before[1]
    assert_array_equal(a.get_value(), 1e6)


class Collective(symgraph.graph.Primitive):
    """Stands for an op that talks to other processes."""

    has_effects = True

    def __init__(self):
        self.verdict, self.errors = None, []

    def make_node(self, x):
        return symgraph.Apply(self, [x], [x.type()])

    def evaluate(self, node, value):
        return value

    def call_begins(self, definition):
        self.definition = definition

    def share_verdict(self, report):
        return report or self.verdict

    def call_failed(self, error):
        self.errors.append(type(error))


def test_an_op_can_take_part_in_verdicts_and_errors(on_cpu):
    x, rows, table, collective = T.dscalar("x"), T.lvector("rows"), shared(np.zeros(2)), Collective()
    updates = {table: T.inc_subtensor(table[rows], collective(x))}
    f = function([x, rows], updates=updates, mode="nanguard")
    f(1, [0])
    with pytest.raises(IndexError):
        f(1, [2])
    with pytest.raises(TypeError):
        f(1, [0.5])
    with pytest.raises(symgraph.NanGuardError) as caught:
        f(np.nan, [0])
    collective.verdict = caught.value.report
    with pytest.raises(symgraph.NanGuardError):
        f(1, [0])
    assert collective.errors == [IndexError, TypeError]
    assert collective.definition.outputs == (updates[table],)
    assert_array_equal(table.get_value(), [1, 0])


@pytest.mark.filterwarnings("ignore")
def test_the_guard_judges_repeated_calls_like_the_first(on_cpu):
    x, a = T.dvector("x"), shared(np.zeros(2), "a")
    ones, bad = np.ones(2), np.array([1, np.nan])
    skipping = function([x], x.sum(), updates={a: a + x}, mode=symgraph.NanGuardMode(action="skip"))
    for value in (ones, ones, bad, ones, bad, ones):
        assert_array_equal(skipping(value), value.sum())
        assert skipping.skipped == (value is bad)
    assert_array_equal(a.get_value(), [4, 4])
    deciding = function([x], x > 0, mode="nanguard")
    for _ in range(3):
        assert deciding(np.array([1, np.inf])).all()
    with pytest.raises(symgraph.NanGuardError) as caught:
        deciding(bad)
    assert (caught.value.report.call_number, caught.value.report.variable) == (4, "x")


@pytest.mark.cuda
def test_state_and_results_can_stay_on_the_device():
    symgraph.config.device = "cuda"
    x, a, fixed = T.fvector("x"), shared(np.ones(3, "float32")), shared(np.full(3, 2, "float32"))
    f = function([x], [symgraph.Out(x * fixed, on_device=True), x + a], updates={a: a + x})
    on_device, on_host = f([1, 2, 3])
    assert hasattr(on_device, "__cuda_array_interface__") and type(on_host) is np.ndarray
    assert_array_equal(f(on_device)[1], [4, 7, 10])
    state = a.get_value(borrow=True, return_internal_type=True)
    assert hasattr(state, "__cuda_array_interface__")
    assert hasattr(fixed.get_value(borrow=True, return_internal_type=True), "__cuda_array_interface__")
    assert_array_equal(f(state)[1], [8, 14, 20])
    assert_array_equal(function([x], x + a, mode="fast_compile")(on_device), [10, 18, 26])
    assert type(a.get_value(borrow=True)) is np.ndarray
