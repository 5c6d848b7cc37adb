"""The thread pool, under Python's threads, forks and signals."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest


def each_task_runs_once(bind, tasks, kernels, threads):
    entry = bind(
        "count_tasks", [], [("int64", (tasks,))], [tasks, kernels], scratch_bytes=8, threads=threads, heavy=True
    )
    return np.array_equal(entry()[0], kernels * np.arange(1, tasks + 1))


def threads_meet(bind, threads):
    """Whether that many threads run at once, each with aligned scratch of its own."""
    options = {"arena_bytes": 8, "scratch_bytes": 200, "threads": threads, "heavy": True}
    addresses = np.sort(bind("meet", [], [("uint64", (threads,))], [threads], **options)()[0])
    return addresses.all() and (addresses % 64 == 0).all() and (np.diff(addresses) >= 200).all()


@pytest.mark.parametrize("threads", [1, 2, 3, 8, 1000])
def test_every_task_runs_once(bind, threads):
    for tasks in (0, 1, 2, 7, 100, 4097, 70_001):
        assert each_task_runs_once(bind, tasks, 3, threads)


def test_many_small_kernels_of_changing_width(bind):
    for threads in (2, 5, 3, 2):
        assert each_task_runs_once(bind, 6, 5000, threads)


def test_workers_wake_from_sleep(bind):
    for _ in range(3):
        assert threads_meet(bind, 3)
        time.sleep(0.02)


def test_idle_workers_use_no_processor_time(bind):
    assert threads_meet(bind, 3)
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - before < 0.05


def test_several_python_threads_share_one_entry(bind):
    inputs = [("float32", (40, 50), False), ("float32", (8, 50, 60), False)]
    entry = bind("batch_of_products", inputs, [("float32", (8, 40, 60))], [40, 60, 50, 8, 0], threads=2, heavy=True)

    def call_often(value):
        a, b = np.full((40, 50), value, "float32"), np.ones((8, 50, 60), "float32")
        return all((entry(a, b)[0] == 50 * value).all() and each_task_runs_once(bind, 50, 5, 3) for _ in range(100))

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(call_often, range(1, 9)))


def succeeds_in_a_child(check):
    child = os.fork()
    if child == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            status = 0 if check() else 1
        finally:
            os._exit(status)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_has_its_own_workers(bind):
    assert threads_meet(bind, 3)
    assert succeeds_in_a_child(lambda: threads_meet(bind, 3) and succeeds_in_a_child(lambda: threads_meet(bind, 2)))
    assert threads_meet(bind, 3)


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_fork_while_another_thread_uses_the_pool(bind):
    stop = threading.Event()

    def keep_busy():
        right = True
        while not stop.is_set():
            right &= each_task_runs_once(bind, 64, 500, 2)
        return right

    with ThreadPoolExecutor(1) as executor:
        busy = executor.submit(keep_busy)
        try:
            assert all(succeeds_in_a_child(lambda: threads_meet(bind, 2)) for _ in range(5))
        finally:
            stop.set()
        assert busy.result()


@pytest.mark.parametrize("heavy", [False, True])
def test_ctrl_c_stops_a_loop(bind, heavy):
    """The signal comes from a Python thread, so a long loop must also let other threads run."""
    progress = np.zeros(2, "int64")

    def press_ctrl_c():
        while not progress[0]:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    entry = bind("loop_until_interrupted", [("int64", (2,), True)], heavy=heavy)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start with it ignored
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=press_ctrl_c, daemon=True).start()
            entry(progress)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert progress.tolist() == [1, 0]
    assert each_task_runs_once(bind, 10, 1, 2)
