"""Big arrays, big graphs and many shapes work, and what is beyond a stated limit is refused at once."""

import cProfile
import errno
import gc
import io
import os
import sys
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symgraph
import symgraph.tensor as T
from symgraph import function, shared
from symgraph.guard import BundleError, replay_bundle


def test_an_argument_of_more_than_two_billion_elements(on_cpu):
    value = np.zeros((2**21 + 1, 1024), "int8")  # pages that are only read take no memory
    value[0, 1], value[-1, -2] = 3, 7
    x, i = T.bmatrix("x"), T.lvector("i")
    flat = x.flatten()
    f = function([x, i], [x.max(axis=0), flat.argmax(), flat[i], flat[-3:], x.size])
    by_column, position, taken, tail, size = f(value, [1, value.size - 2, -2, 2**31])
    assert_array_equal(by_column, value[0] + value[-1])
    assert (position, size) == (2**31 + 1022, 2**31 + 1024)
    assert taken.tolist() == [3, 7, 7, 0] and tail.tolist() == [0, 7, 0]


@pytest.mark.parametrize("mode", ["fast_run", "nanguard"])
def test_a_writable_mapped_file_changes_only_when_it_is_lent(on_cpu, mode, tmp_path):
    files = {name: np.memmap(tmp_path / name, "float64", "w+", shape=4) for name in ("argument", "copied", "lent")}
    for mapped in files.values():
        mapped[:] = 1
    x, copied, lent = T.dvector("x"), shared(files["copied"]), shared(files["lent"], borrow=True)
    f = function([x], T.inc_subtensor(x[1:], 5), updates={copied: copied + x, lent: lent + x}, mode=mode)
    for _ in range(3):
        assert_array_equal(f(files["argument"]), [1, 6, 6, 6])
    files["lent"].flush()
    assert [np.fromfile(tmp_path / name).tolist() for name in files] == [[1] * 4, [1] * 4, [4] * 4]
    assert_array_equal(copied.get_value(), 4)


@pytest.mark.parametrize("mode", ["fast_run", "nanguard"])
def test_integer_faults_raise_or_wrap(on_cpu, mode):
    a, b = T.ivector("a"), T.ivector("b")
    f, lowest = function([a, b], [a // b, a % b], mode=mode), -(2**31)
    with pytest.raises(ZeroDivisionError):
        f([1, 2], [1, 0])
    assert_array_equal(f([lowest, 7], [-1, -2]), [[lowest, -4], [0, -1]])


def test_too_many_elements_are_refused_even_if_never_stored(on_cpu):
    x, n = T.dvector("x"), T.lscalar("n")
    f = function([x, n], T.alloc(x, n, 2).argmax())
    with pytest.raises(MemoryError, match=r"limit is 2\*\*40"):
        f([1, 2], 2**39 + 1)
    with pytest.raises(ValueError, match="negative"):
        f([1, 2], -1)
    assert f([1, 2], 3) == 1


@pytest.mark.parametrize(
    "widen",
    [lambda x: x[None], lambda x: T.stack([x, x]), lambda x: x.reshape((1,) * 33), lambda x: T.tensordot(x, x, 0)],
)
def test_too_many_axes_are_refused_while_building(widen):
    with pytest.raises(ValueError, match="at most 32"):
        widen(T.tensor("float64", [False] * 32))


def test_the_most_axes_work(on_cpu):
    x, value = T.tensor("float64", [False] * 32), np.arange(8.0).reshape((2, 2, 2) + (1,) * 29)
    result, gradient = function([x], [(x.T + 1).sum(axis=-1), T.grad((x * x).sum(), x)])(value)
    assert_array_equal(result, (value.T + 1).sum(axis=-1))
    assert_array_equal(gradient, 2 * value)


@pytest.fixture
def report(on_numpy):
    x = T.dvector("x")
    with pytest.raises(symgraph.NanGuardError) as caught:
        function([x], T.log(x), mode="nanguard")([-1.0])
    return caught.value.report


def test_a_bundle_too_big_for_memory_is_refused(report, tmp_path):
    report.save(tmp_path / "small.zip")
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (2**50,)})
    with zipfile.ZipFile(tmp_path / "small.zip") as small, zipfile.ZipFile(tmp_path / "big.zip", "w") as big:
        for name in small.namelist():
            big.writestr(name, header.getvalue() if name.endswith(".npy") else small.read(name))
    with pytest.raises(BundleError, match="big.zip"):
        replay_bundle(tmp_path / "big.zip")


def test_a_bundle_too_big_for_the_disk_spares_the_file_before_it(report, tmp_path, monkeypatch):
    def fill_the_disk(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = tmp_path / "trip.zip"
    path.write_bytes(b"earlier")
    monkeypatch.setattr(np.lib.format, "write_array", fill_the_disk)
    with pytest.raises(OSError, match="space"):
        report.save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"earlier"


def deep(x, nodes):
    """A chain in which each step reads the last twice, and the derivative of that at 1."""
    y, value, slope = x, 1.0, 1.0
    for _ in range(nodes // 2):
        y = T.cos(y) * y
        value, slope = np.cos(value) * value, (np.cos(value) - np.sin(value) * value) * slope
    return y, slope


def heavily_shared(x, nodes):
    """A sum in which every term reads one node, and the derivative of that at 1."""
    hub, total, factors = T.sin(x), x, np.arange(2.0, nodes // 2 + 2)
    for factor in factors:
        total = total + hub * factor
    return total, 1 + np.cos(1) * factors.sum()


def differentiate_and_run(make, nodes):
    x = T.dscalar("x")
    y, expected = make(x, nodes)
    assert_allclose(function([x], T.grad(y, x))(1.0), expected, rtol=1e-9)


@pytest.mark.slow
def test_the_gradient_of_50000_nodes(on_numpy):
    differentiate_and_run(deep, 50_000)


@pytest.mark.parametrize("make", [deep, heavily_shared])
def test_the_work_of_compiling_grows_linearly(make):
    """Counted in Python calls, which do not vary with the machine's load."""

    def calls(nodes):
        with cProfile.Profile() as profile:
            differentiate_and_run(make, nodes)
        return sum(entry.callcount for entry in profile.getstats())

    symgraph.config.device = "cpu"
    differentiate_and_run(make, 4)  # imports are not counted
    assert calls(800) < 5 * calls(200)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("mode", ["fast_run", "nanguard"])
def test_resident_memory_is_steady_over_thousands_of_batch_shapes(mode):
    """Unlike tracemalloc, this sees the runtime's own buffers and the libraries that are loaded."""
    symgraph.config.device = "cpu"
    x, w = T.dtensor3("x"), shared(np.full((8, 4), 0.1))
    cost = T.tanh(T.dot(x, w)).mean()
    train, data = function([x], cost, updates={w: w - 0.01 * T.grad(cost, w)}, mode=mode), np.ones((81, 81, 8))
    shapes = np.random.default_rng(0).permutation(
        [(batch, steps) for batch in range(20, 80) for steps in range(20, 80)]
    )

    def resident_after(shapes):
        for batch, steps in shapes:
            train(data[:batch, :steps])
        gc.collect()
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    settled = resident_after(shapes[:600])
    # One argument is 160 kB on average, so even a kilobyte kept for each shape would show.
    assert resident_after(shapes[600:]) - settled < 3000 * 1000


def test_a_graph_of_too_many_nodes_is_not_compiled():
    x = T.dscalar("x")
    with symgraph.config.change_flags(limits__nodes=9), pytest.raises(ValueError, match="limits.nodes="):
        function([x], deep(x, 20)[0])
