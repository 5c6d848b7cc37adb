"""Opening a bundle or a stored graph takes memory in proportion to what it needs, and limits are checked first."""

import io
import json
import os
import pickle
import sys
import tracemalloc
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import symgraph
import symgraph.tensor as T
from symgraph import config
from symgraph.graph import Graph, serial
from symgraph.graph.stored import find_scalar
from symgraph.guard import BundleError, replay_bundle
from symgraph.guard.bundle import snapshot

MB = 1 << 20


@pytest.fixture
def report():
    config.cc, config.device = "", "cpu"
    x = T.dmatrix("x")
    with pytest.raises(symgraph.NanGuardError) as caught:
        symgraph.function([x], T.log(x * np.array([2.0, 3.0])), mode="nanguard")([[-1.0, 1.0]])
    return caught.value.report


@pytest.fixture
def repacked(report, tmp_path):
    """`repacked(change)` deflates the bundle after `change(members)`. A member is a list of pieces of bytes."""

    def repack(change, method=zipfile.ZIP_DEFLATED):
        report.save(tmp_path / "saved.zip")
        with zipfile.ZipFile(tmp_path / "saved.zip") as saved:
            members = {name: [saved.read(name)] for name in saved.namelist()}
        change(members)
        with zipfile.ZipFile(tmp_path / "repacked.zip", "w", method) as bundle:
            for name, pieces in members.items():
                with bundle.open(name, "w") as member:
                    member.writelines(pieces)
        return tmp_path / "repacked.zip"

    return repack


def header(shape, dtype="<f8"):
    text = io.BytesIO()
    np.lib.format.write_array_header_1_0(text, {"descr": dtype, "fortran_order": False, "shape": shape})
    return text.getvalue()


def argument(members):
    return f"{json.loads(members['manifest.json'][0])['arguments'][0]}.npy"


def with_argument(*pieces):
    return lambda members: members.update({argument(members): pieces})


def with_manifest(change):
    def edit(members):
        manifest = json.loads(members["manifest.json"][0])
        change(manifest)
        members["manifest.json"] = [json.dumps(manifest).encode()]

    return edit


def repeat_constant(manifest):
    manifest["graph"]["data"]["graphs"][0]["constants"] *= 2


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda members: members["manifest.json"].extend([b" " * MB] * 40), "limits.manifest_expansion"),
        (lambda members: members.update({"manifest.json": [b"[", b"[]," * MB, b"0]"]}), "limits.manifest_expansion"),
        (lambda members: members[argument(members)].extend([bytes(MB)] * 40), "not numbers of"),
        (with_argument(header((2**27, 2))), "not numbers of"),
        (with_argument(header((-1, -2)), bytes(16)), "is damaged"),
        (with_argument(header((MB, 2), "|i1"), bytes(2 * MB)), "stored as int8"),
        (with_argument(b"\x93NUMPY\x02\x00\xff\xff\xff\x7f", *[b" " * MB] * 40), "version 1"),
        (with_manifest(lambda manifest: manifest.update(host_results=[[manifest["arguments"] * 9]])), "used twice"),
        (with_manifest(repeat_constant), "used twice"),
    ],
)
def test_what_would_only_waste_memory_is_refused_without_taking_it(change, words, repacked):
    path = repacked(change)
    find_scalar("log")  # imports are not counted
    tracemalloc.start()
    try:
        with pytest.raises(BundleError, match=words):
            replay_bundle(path)
        assert tracemalloc.get_traced_memory()[1] < 4 * MB
    finally:
        tracemalloc.stop()


def test_a_method_of_packing_that_has_no_bound_is_refused(repacked):
    pytest.importorskip("bz2")
    with pytest.raises(BundleError, match="other than deflate"):
        replay_bundle(repacked(lambda members: None, zipfile.ZIP_BZIP2))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_packed_zeros_open_and_take_no_memory(repacked):
    def resident():
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    path = repacked(with_argument(header((4 * MB + 1, 2)), *[bytes(MB)] * 64, np.array([5.0, 7.0]).tobytes()))
    before = resident()
    (value,) = snapshot.load(path)[0].arguments
    assert resident() - before < 16 * MB
    assert value.shape == (4 * MB + 1, 2) and value[-1].tolist() == [5, 7] and value.sum() == 12


@pytest.mark.parametrize("arrange", [np.asfortranarray, lambda a: a[::2], lambda a: a[:0], lambda a: a.astype(">f8")])
def test_an_array_comes_back_whatever_its_layout(arrange, report, tmp_path):
    value = arrange(np.arange(80_000.0).reshape(-1, 2))
    replace(report, evidence=replace(report.evidence, arguments=[value])).save(tmp_path / "call.zip")
    assert_array_equal(snapshot.load(tmp_path / "call.zip")[0].arguments[0], value)


def test_a_bundle_beyond_the_limit_is_saved_with_a_warning_and_opens_when_the_flag_is_raised(report, tmp_path):
    big, path = replace(report, evidence=replace(report.evidence, arguments=[-np.ones((MB // 8, 2))])), tmp_path / "b"
    with config.change_flags(limits__bundle_mb=2):
        with pytest.warns(RuntimeWarning, match="limits.bundle_mb=3"):
            big.save(path)
        with pytest.raises(BundleError, match="unpacks to 3 MB, and the limit is 2 MB.*limits.bundle_mb=3"):
            replay_bundle(path)
    with config.change_flags(limits__bundle_mb=3):
        assert replay_bundle(path).kind == "nan"


def test_a_manifest_that_packs_too_well_is_saved_so_that_it_opens(report, repacked, tmp_path):
    snapshot.save(tmp_path / "call.zip", report.evidence, {"why": [""] * 1_000_000})
    assert len(snapshot.load(tmp_path / "call.zip")[1]["why"]) == 1_000_000
    packed = repacked(with_manifest(lambda manifest: manifest["report"].update(why=[""] * 1_000_000)))
    with pytest.raises(BundleError, match="manifest_expansion"):
        snapshot.load(packed)
    with config.change_flags(limits__manifest_expansion=100_000):
        assert len(snapshot.load(packed)[1]["why"]) == 1_000_000


def chain(nodes):
    x = y = T.dscalar("x")
    for _ in range(nodes):
        y = T.cos(y)
    return Graph([x], [y])


def loaded_result(data):
    return Graph([], [pickle.loads(data)])


@pytest.mark.parametrize(
    ("save", "load"),
    [
        (serial.to_data, lambda stored: serial.from_data(*stored)),
        (pickle.dumps, pickle.loads),
        (lambda graph: pickle.dumps(graph.outputs[0]), loaded_result),
    ],
    ids=["data", "pickled graph", "pickled variable"],
)
def test_a_graph_beyond_the_limit_is_saved_with_a_warning_and_loads_when_the_flag_is_raised(save, load):
    with config.change_flags(limits__nodes=9):
        with pytest.warns(RuntimeWarning, match="limits.nodes=10"):
            stored = save(chain(10))
        with pytest.raises(ValueError, match="has 10 nodes, and the limit is 9.*limits.nodes=10"):
            load(stored)
    with config.change_flags(limits__nodes=10):
        assert len(load(stored).nodes) == 10


def test_a_large_pickle_is_refused_before_any_node_is_loaded(monkeypatch):
    stored = pickle.dumps(chain(10))
    assert len(pickle.loads(stored).nodes) == 10
    monkeypatch.setattr("symgraph.graph.stored.make_node", lambda *_: pytest.fail("a node was loaded"))
    with config.change_flags(limits__nodes=9), pytest.raises(ValueError, match="limits.nodes=10"):
        pickle.loads(stored)


def test_a_bundle_with_too_many_nodes_is_not_called_damaged(report, tmp_path):
    report.save(tmp_path / "call.zip")
    with config.change_flags(limits__nodes=1), pytest.raises(BundleError, match="call.zip cannot be opened.*nodes="):
        replay_bundle(tmp_path / "call.zip")
