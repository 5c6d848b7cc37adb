"""Ctrl-C ends any long native call soon, and neither it nor a lack of memory leaves state half written."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symgraph
import symgraph.tensor as T
from symgraph import function, shared
from symgraph.backends.c import interrupts

pytestmark = pytest.mark.usefixtures("compiler")


@pytest.fixture(autouse=True)
def on_the_cpu():
    with symgraph.config.change_flags(device="cpu", mode="fast_run", threads=2):
        yield


@contextlib.contextmanager
def signalled(handler, after, every=0.0):
    """Times are the processor's, so a busy machine changes nothing."""
    signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, after, every)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        # A signal can still arrive after the timer is stopped, and its default action would end the process.
        signal.signal(signal.SIGVTALRM, lambda *_: None)


def assert_stops(f, *arguments):
    """Left alone, each of these calls would take a minute or more."""
    start = time.process_time()
    with pytest.raises(KeyboardInterrupt), signalled(signal.default_int_handler, 0.25):
        f(*arguments)
    assert time.process_time() - start < 2.5


def pairs(x, y):
    return T.exp(-((x[:, None] - y[None, :]) ** 2))


def scattered(x):
    rows = T.arange(x.shape[0]) % 2
    return T.inc_subtensor(T.zeros((2, x.shape[0]))[rows], T.sin(x))


FORMULAS = {
    "a full reduction": lambda x: pairs(x, x).sum(),
    "a reduction of rows": lambda x: pairs(x, x).max(axis=1),
    "very long rows": lambda x: T.tanh(x[:64, None, None] + x[::4, None] * x[::4]).sum((1, 2)),
    "a product of terms": lambda x: (1 + pairs(x, x)).prod(),
    "a scatter": scattered,
    "many matrix products": lambda x: functools.reduce(T.dot, [pairs(x[:3000], x[:3000])] * 40),
    "one long step of a scan": lambda x: symgraph.scan(lambda s: pairs(s, x).mean(1), outputs_info=x, n_steps=2)[0],
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", FORMULAS)
def test_ctrl_c_stops(name, threads):
    symgraph.config.threads = threads
    x, calls = T.dvector("x"), shared(0)
    f = function([x], FORMULAS[name](x), updates={calls: calls + 1})
    small = np.linspace(0, 1, 101)
    before = f(small)
    assert_stops(f, np.linspace(0, 1, 500_000))
    assert calls.get_value() == 1
    assert_array_equal(f(small), before)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("strides", [(0, 1, 0, 1), (0, 1, 1, 0), (1, 0, 0, 1)], ids=["outer", "inner", "packed"])
def test_ctrl_c_stops_every_kind_of_product(bind, strides, threads):
    m, n, k = 1000, 1000, 2_000_000
    a_row, a_column, b_row, b_column = strides
    inputs = [("float32", (k,), False)] * 2
    sizes = [m, n, k, 0, a_row, a_column, 0, b_row, b_column, n]
    entry = bind("product_f32", inputs, [("float32", (m, n))], sizes, threads=threads, heavy=True)
    assert_stops(entry, *[np.ones(k, "float32")] * 2)


def smoothing(length, mode=None):
    """Nearly all the work is in the kernel that overwrites `w`, and another update is made beside it."""
    x, w, calls = T.dvector("x"), shared(np.linspace(0, 1, length)), shared(0)
    return function([x], updates=[(calls, calls + 1), (w, w + pairs(w, x).sum(axis=1))], mode=mode), w, calls


@pytest.mark.parametrize("mode", ["fast_run", "nanguard"])
def test_ctrl_c_in_a_long_update_leaves_the_old_state(mode):
    f, w, calls = smoothing(500_000, mode)
    before = w.get_value()
    assert_stops(f, np.linspace(0, 1, 500_000))
    assert_array_equal(w.get_value(), before)
    assert calls.get_value() == 0


def test_ctrl_c_in_a_long_indexed_update_leaves_the_old_state():
    rows, table = T.lvector("rows"), shared(np.zeros((2, 300_000)))
    f = function([rows], updates={table: T.inc_subtensor(table[rows], 1)})
    assert_stops(f, np.arange(1_000_000) % 2)
    assert not table.get_value().any()


@pytest.mark.parametrize("mode", ["fast_run", "nanguard"])
def test_a_handler_that_returns_sees_the_old_state_and_changes_no_bit(mode):
    x = np.linspace(0, 1, 22_000)
    f, w, calls = smoothing(len(x), mode)
    before, seen = w.get_value(), []
    f(x)
    undisturbed = w.get_value()
    assert_allclose(undisturbed[:5], before[:5] + np.exp(-((before[:5, None] - x) ** 2)).sum(axis=1), rtol=1e-13)
    w.set_value(before)
    with signalled(lambda *_: seen.append((calls.get_value(), w.get_value())), 0.01, every=0.01):
        f(x)
    assert_array_equal(w.get_value(), undisturbed)
    assert seen
    for count, value in seen:
        assert_array_equal(value, before if count == 1 else undisturbed)


def test_a_handler_may_multiply_while_a_product_waits(bind):
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 1800, 1800)).astype("float64")
    x, y = T.dmatrices("x", "y")
    f, inner = function([x, y], T.dot(x, y)), []
    expected, corner = f(a, b), f(b[:200], a)
    with signalled(lambda *_: inner.append(f(b[:200], a)), 0.01):
        assert_array_equal(f(a, b), expected)
    assert_array_equal(expected[::100], a[::100] @ b)
    assert_array_equal(inner, [corner])


def test_counting_inside_loops_changes_no_bit(monkeypatch):
    x, m, i = T.fvector("x"), T.dtensor3("m"), T.lvector("i")
    outputs = [T.exp(x).cumsum(), T.inc_subtensor(x[i], T.tanh(x)), T.sin(x).sum(), T.batched_dot(m, m).max(axis=0)]
    rng = np.random.default_rng(0)
    values = rng.normal(size=300_001).astype("float32"), rng.normal(size=(50, 40, 40)), rng.integers(9, size=300_001)
    usual = function([x, m, i], outputs)
    expected = usual(*values)
    monkeypatch.setattr(interrupts, "_LONGEST_UNCOUNTED_TILE", 0)
    counting = function([x, m, i], outputs)
    for found, wanted in zip(counting(*values), expected, strict=True):
        assert_array_equal(found, wanted)
    assert "strip" in counting.source() and "strip" not in usual.source()


def test_state_is_copied_only_for_an_update_that_takes_long(monkeypatch):
    decisions, decide = [], interrupts.Commits.revocable
    monkeypatch.setattr(interrupts.Commits, "revocable", lambda *a: decisions.append(decide(*a)) or decisions[-1])
    x, w = T.dvector("x"), shared(np.zeros(100))
    function([x], updates={w: w + pairs(x, x).sum()})(np.ones(8000))  # the long part comes before any write
    assert not decisions[-1].copied
    smoothing(8000)[0](np.ones(8000))
    assert decisions[-1].copied


FORK_IN_A_HANDLER = """
import os, signal, numpy as np, symgraph, symgraph.tensor as T
x = T.dvector()
f = symgraph.function([x], T.exp(x[:, None] - x).sum())
f(np.ones(2)), f(np.ones(200))
children = []
def fork(*_):
    children.append(os.fork())
    signal.alarm(60)
signal.signal(signal.SIGVTALRM, fork)
signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
try:
    assert f(np.ones(30_000)) == 9e8
except RuntimeError:
    assert children == [0] and f(np.ones(3000)) == 9e6
assert children == [0] or os.waitpid(children[0], 0)[1] == 0
"""

# Calls in a new thread, which has touched nothing yet, with more and more room.
SCARCE_MEMORY = """
import ctypes, resource, threading, numpy as np, symgraph, symgraph.tensor as T
x, w, calls = T.dmatrix(), symgraph.shared(np.ones((300, 300))), symgraph.shared(0)
step = symgraph.function([x], [], updates=[(calls, calls + 1), (w, w + T.dot(x, w))])
batch = np.eye(300)
step(batch)
libc, limits, outcomes = ctypes.CDLL(None), resource.getrlimit(resource.RLIMIT_AS), []
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
def call(room):
    with open("/proc/self/statm") as statm:
        in_use = int(statm.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use, limits[1]))
    blocks = list(iter(lambda: libc.malloc(1 << 17), None))
    resource.setrlimit(resource.RLIMIT_AS, (in_use + room, limits[1]))
    try:
        step(batch)
        outcomes.append(1)
    except MemoryError:
        outcomes.append(0)
    resource.setrlimit(resource.RLIMIT_AS, limits)
    for block in blocks:
        libc.free(block)
for room in (0, 1 << 18, 1 << 20, 1 << 22, 1 << 24):
    try:  # an allocation that fails makes the runtime give up the memory that it was keeping
        symgraph.backends.c.runtime.load_runtime().Entry(1, None, [], [], [], 2**52, 0, 1, 1, False)()
    except MemoryError:
        pass
    thread = threading.Thread(target=call, args=[room])
    thread.start(), thread.join()
    assert calls.get_value() == 1 + sum(outcomes) and (w.get_value() == 2.0 ** calls.get_value()).all()
assert outcomes[0] == 0 and outcomes[-1] == 1, outcomes
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")
@pytest.mark.parametrize("script", [FORK_IN_A_HANDLER, SCARCE_MEMORY], ids=["fork in a handler", "scarce memory"])
def test_in_a_process_of_its_own(script):
    flags = f"device=cpu,threads=3,base_compiledir='{symgraph.config.base_compiledir}'"
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"SYMGRAPH_FLAGS": flags}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
