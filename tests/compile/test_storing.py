"""Pickles, deep copies, and graphs as data."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symgraph
import symgraph.tensor as T
from symgraph import function, shared
from symgraph.graph import Assume, Graph, all_nodes, evaluate_graph, serial, toposort

pytestmark = pytest.mark.usefixtures("on_numpy")

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture(params=["pickle", "old protocol", "deepcopy"])
def duplicate(request):
    if request.param == "deepcopy":
        return copy.deepcopy
    return lambda item: pickle.loads(pickle.dumps(item, 0 if request.param == "old protocol" else None))


class Double(symgraph.Op):
    __props__ = ()
    itypes = otypes = (T.dvector,)

    def perform(self, node, inputs, outputs):
        outputs[0][0] = 2 * inputs[0]


def model():
    """What the samples hold: a loop, indexing, a gradient, a default and an update."""
    x, rate, w = T.dvector("x"), T.dscalar("rate"), shared(np.array(0.5), "w")
    states, _ = symgraph.scan(lambda item, state: state * w + item, x, np.float64(0))
    cost = T.maximum(states[-1], -np.inf) ** 2
    return function([x, symgraph.In(rate, value=0.25)], {"cost": cost}, updates={w: w - rate * T.grad(cost, w)}), w


def check_model(f, w):
    assert f([2, 1]) == {"cost": 4} and w.get_value() == 0.5 - 0.25 * 8


def test_what_is_stored_together_stays_linked(duplicate):
    x, w = T.dvector("x"), shared(np.ones(2), "w")
    hidden = T.tanh(x * w)
    hidden.name, hidden.tag.note, w.layer = "hidden", "kept", {"output": hidden}
    loss = (hidden**2).sum()
    loss.eval({x: [1, 2]})
    loss2, train2, hidden2, x2, w2 = duplicate((loss, function([x], loss, updates={w: w + x}), hidden, x, w))
    assert (hidden2.name, hidden2.tag.note, w2.name) == ("hidden", "kept", "w") and w2.layer["output"] is hidden2
    assert hidden2.owner.origin.location == hidden.owner.origin.location
    train2([1, 2])
    assert_array_equal([w.get_value(), w2.get_value()], [[1, 1], [2, 3]])
    assert_allclose(T.grad(loss2, hidden2).eval({x2: [1, 1]}), 2 * np.tanh([2, 3]))


def test_default_updates_and_clones(duplicate):
    a = shared(0, "a")
    twin = a.clone()
    twin.default_update = twin + 1
    update2, a2, twin2 = duplicate((twin.default_update, a, twin))
    assert update2 is twin2.default_update
    function([], twin2)()
    assert (a.get_value(), a2.get_value()) == (0, 1)


def test_a_function_that_its_own_variable_refers_to(duplicate):
    a = shared(0, "a")
    a.step = function([], updates={a: a + 1})
    a2 = duplicate(a)
    a2.step()
    duplicate(a.step)()
    assert (a.get_value(), a2.get_value()) == (0, 1)


def test_function_with_loop_and_gradient(duplicate):
    f, w = model()
    check_model(*duplicate((f, w)))
    assert w.get_value() == 0.5


def test_users_op_and_mode(duplicate):
    x = T.dvector("x")
    f = duplicate(function([x], T.sqrt(Double()(x)), mode="nanguard"))
    assert f([2]) == 2
    with pytest.raises(symgraph.NanGuardError) as caught:
        f([-1])
    assert caught.value.report.filename == __file__


def test_rewrites_are_those_chosen_when_it_was_compiled(duplicate):
    x = T.dscalar("x")
    with symgraph.config.change_flags(optimizer="None"):
        f = function([x], T.log(1 + T.exp(x)))
    assert duplicate(f)(1000) == np.inf


def test_random_streams_go_on_where_they_were(duplicate):
    draw = function([], T.shared_randomstreams.RandomStreams(1).uniform((3,)))
    draw()
    twin = duplicate(draw)
    assert_array_equal([twin(), twin()], [draw(), draw()])


def test_shallow_copies_share_storage():
    a = shared(0)
    copy.copy(function([], updates={a: a + 1}))()
    assert copy.copy(a).get_value() == 1


def test_into_another_process_on_the_cpu(backend, run_python, tmp_path):
    f, w = model()
    f([2, 1], 0.125)
    (tmp_path / "model.pkl").write_bytes(pickle.dumps((f, w)))
    script = "import pickle; f, w = pickle.load(open('model.pkl', 'rb')); print(f.target, f([2, 3])['cost'], w.eval())"
    assert run_python(script, "device=cpu,cc=").split() == ["numpy", "4.0", "-2.5"]


@pytest.mark.parametrize("version", range(1, serial.VERSION + 1))
def test_stored_pickle_still_loads(version):
    check_model(*pickle.loads((SAMPLES / f"model-v{version}.pkl").read_bytes()))


@pytest.mark.parametrize("version", range(1, serial.VERSION + 1))
def test_stored_graph_still_loads(version):
    stored = json.loads((SAMPLES / f"graph-v{version}.json").read_text())
    graph = serial.from_data(stored["graph"], [np.array(values, dtype) for dtype, values in stored["arrays"]])
    assert evaluate_graph(graph, [np.array([2.0, 1]), np.array(0.25), np.array(0.5)]) == [4, -1.5]
    assert {node.assumed & ~Assume.SCALED for node in all_nodes(graph)} == {Assume.NOTHING, Assume.DERIVATIVE}


def test_a_stored_function_takes_the_calls_that_it_took(duplicate):
    rate = T.fscalar("rate")
    with symgraph.config.change_flags(floatX="float32"):
        f = function([rate], rate * 1)
    with symgraph.config.change_flags(floatX="float64"):
        for twin in (duplicate(f), duplicate(duplicate(f).copy())):
            assert twin(0.1) == np.float32(0.1) and twin(rate=1e50) == np.inf
        with pytest.raises(TypeError, match="could lose precision"):
            duplicate(function([rate], rate * 1))(0.1)


def test_newer_pickle_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(symgraph.graph.stored, "VERSION", serial.VERSION + 1)
        newer = pickle.dumps(shared(1.0))
    with pytest.raises(serial.GraphFormatError, match="newer"):
        pickle.loads(newer)


def test_data_keeps_ops_names_origins_and_constants():
    graph = model()[0].graph
    data, arrays = serial.to_data(graph)
    loaded = serial.from_data(json.loads(json.dumps(data, allow_nan=False)), arrays)
    assert [variable.name for variable in loaded.inputs] == ["x", "rate", "w"]
    for old, new in zip(all_nodes(graph), all_nodes(loaded), strict=True):
        assert (type(old.op), old.assumed) == (type(new.op), new.assumed)
        assert [(o.stack, o[1:]) for o in old.origin.alternatives] == [
            (o.stack, o[1:]) for o in new.origin.alternatives
        ]
    assert serial.to_data(loaded)[0] == data
    x = T.fscalar()
    symgraph.config.floatX = "float32"
    assert serial.from_data(*serial.to_data(Graph([x], [x + 1e-50]))).nodes[0].inputs[1].written == 1e-50


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data.update(version=99),
        lambda data: data.pop("types"),
        lambda data: data["graphs"].pop(),
        lambda data: data["graphs"][1].update(nested=[0]),
        lambda data: data["graphs"][0].update(outputs=[-1]),
        lambda data: data["graphs"][0]["nodes"].reverse(),
        lambda data: data["graphs"][0]["ops"][0].update(name="Popen", module="subprocess"),
        lambda data: data["graphs"][0]["ops"][0].update(name="FromFunctionOp"),
        lambda data: data["graphs"][0]["ops"][0]["fields"].update(extra=1),
    ],
)
def test_damaged_data_is_refused(damage):
    data, arrays = serial.to_data(model()[0].graph)
    damage(data)
    with pytest.raises(serial.GraphFormatError):
        serial.from_data(data, arrays)


def test_users_op_is_not_data():
    x = T.dvector("x")
    with pytest.raises(TypeError, match="Double"):
        serial.to_data(Graph([x], [Double()(x)]))


@pytest.mark.slow
def test_50000_nodes():
    x = y = T.dscalar("x")
    for _ in range(25_000):
        y = T.cos(y) * y  # deep, and each step reads the last twice
    x2, y2 = pickle.loads(pickle.dumps((x, y)))
    graph = serial.from_data(*serial.to_data(Graph([x2], [y2])))
    assert len(toposort(graph.outputs)) == 50_000
    expected = 1.0
    for _ in range(25_000):
        expected *= np.cos(expected)
    assert_allclose(function(graph.inputs, graph.outputs[0])(1.0), expected)


def test_deep_copy_of_a_deep_gradient():
    x = y = T.dscalar("x")
    for _ in range(2000):
        y = y * 1.001
    x2, gradient = copy.deepcopy((x, T.grad(y, x)))
    assert_allclose(gradient.eval({x2: 1.0}), 1.001**2000)


def test_rank_limit_is_stated():
    with pytest.raises(ValueError, match="at most 32"):
        shared(np.zeros((1,) * 33))
