"""Recycled memory: it is reused, it stays bounded, and results belong to the caller."""

import pickle
import resource
from pathlib import Path

import numpy as np
import pytest

BIG = 300_000


@pytest.fixture
def doubled(bind):
    def doubled(x):
        return bind("doubled", [(x.dtype, x.shape, False)], [(x.dtype, x.shape)], [x.size], arena_bytes=x.nbytes)(x)[0]

    return doubled


def test_a_result_that_is_kept_is_never_reused(doubled):
    whole, view = doubled(np.full(BIG, 1.0)), doubled(np.full(BIG, 2.0))[::7]
    for _ in range(10):
        doubled(np.zeros(BIG))
    assert (whole == 2).all() and (view == 4).all()


def test_a_big_result_is_an_ordinary_array(doubled):
    result = doubled(np.arange(float(BIG)))
    assert type(result) is np.ndarray and result.flags.owndata and result.base is None
    assert np.array_equal(pickle.loads(pickle.dumps(result)), 2.0 * np.arange(BIG))
    result.resize(3 * BIG, refcheck=False)
    assert np.array_equal(result[:BIG], 2.0 * np.arange(BIG)) and not result[BIG:].any()
    result.resize(3, refcheck=False)
    assert result.tolist() == [0, 2, 4]


def test_other_arrays_keep_numpys_allocator(doubled, bind):
    before = np._core.multiarray.get_handler_name()
    doubled(np.zeros(BIG))
    with pytest.raises(MemoryError):
        bind("nothing", results=[("float32", (2**58,))])()
    assert np._core.multiarray.get_handler_name() == before


def test_repeated_calls_touch_no_fresh_pages(doubled):
    x = np.zeros(BIG)
    addresses = {doubled(x).ctypes.data for _ in range(4)}
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    assert {doubled(x).ctypes.data for _ in range(50)} <= addresses
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < x.nbytes // 4096


def test_idle_memory_is_bounded_over_many_shapes(doubled, runtime):
    x = np.zeros(BIG)
    before = runtime.idle_bytes()
    for size in np.random.default_rng(0).integers(1, BIG, 2000):
        doubled(x[:size])
    assert runtime.idle_bytes() - before < 10 * x.nbytes


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads the resident size from /proc")
def test_memory_is_steady_over_a_million_calls(bind):
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    x = np.zeros(8)
    results = [("float64", (8,)), ("float64", (10_000,))]
    entry = bind("doubled", [("float64", (8,), False)], results, [8], arena_bytes=64, status_slots=2)
    entry(x)
    before = resident_bytes()
    for _ in range(1_000_000):
        entry(x)
    assert resident_bytes() - before < 2**21
