"""Scopes, passes through a loop of layers, and foreign source locations."""

import contextlib
import io
import pickle
import threading

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph import name_scope, source_location
from symgraph.guard import replay_bundle


def report_on(inputs, outputs, *values):
    with pytest.raises(symgraph.NanGuardError) as caught:
        symgraph.function(inputs, outputs, mode="nanguard")(*values)
    return caught.value.report


def attention_stack(named_scopes, windows=(4, 4, 4, 0, 4, 4)):
    h = x = T.dmatrix("x")
    temperature = symgraph.shared(2.0, "temperature")
    for layer, window in enumerate(windows):
        w = symgraph.shared(np.eye(4) / 9, f"layer{layer}.w")
        behind = T.arange(h.shape[0])[:, None] - T.arange(h.shape[0])
        with name_scope(f"block{layer}") if named_scopes else contextlib.nullcontext():
            h = h + T.nnet.softmax(T.where((behind >= 0) & (behind < window), h @ w @ h.T / temperature, -np.inf)) @ h
    return report_on([x], h, np.ones((5, 4)))


def test_the_report_names_the_layer(tmp_path):
    report = attention_stack(named_scopes=True)
    assert (report.scope, report.repetition, report.to_dict()["scope"]) == ("block3", "", "block3")
    assert "scope block3" in str(report) and "scope block3" in report.to_html()
    report.save(tmp_path / "call.zip")
    assert replay_bundle(tmp_path / "call.zip").scope == "block3"


@pytest.mark.parametrize("layer", [0, 3, 5])
def test_the_report_tells_layers_apart_unasked(layer, tmp_path):
    report = attention_stack(False, [4 * (other != layer) for other in range(6)])
    expected = f"pass {layer + 1} of 6 through this code, after 'layer{layer}.w'"
    assert report.scope == "" and expected in str(report)
    report.save(tmp_path / "call.zip")
    assert expected in str(replay_bundle(tmp_path / "call.zip"))


def test_a_call_that_builds_many_nodes_is_one_pass_and_earlier_graphs_do_not_count():
    def build():
        total = x = T.dmatrix("x")
        for row in range(40):
            total = total + x[row].std()
        return x, total.sum()

    for _ in range(2):
        x, cost = build()
    values = np.arange(120.0).reshape(40, 3)
    values[32] = 1
    report = report_on([x], T.grad(cost, x), values)
    assert (report.phase, report.repetition) == ("gradient", "pass 33 of 40 through this code")


@pytest.mark.parametrize("stored", [False, True])
def test_a_scope_goes_through_scan_grad_rules_and_pickles(stored):
    x = T.dvector("x")
    with name_scope("rnn"):
        step = name_scope("cell")(lambda item, state: T.sqrt(T.log(1 + T.exp(item)) * state))
        states, _ = symgraph.scan(step, x, x[0])
    with name_scope("optimizer"):
        gradient = T.grad(states[-1], x)
    if stored:
        x, gradient = pickle.loads(pickle.dumps((x, gradient)))
    report = report_on([x], gradient, [0.0, 1.0])
    assert (report.phase, report.scope) == ("gradient", "rnn.cell")


def test_a_scope_belongs_to_its_thread_and_ends_with_an_error():
    x, found = T.dvector("x"), []
    with contextlib.suppress(KeyError), name_scope("main"):
        thread = threading.Thread(target=lambda: found.append(T.exp(x).owner.origin.scope))
        thread.start()
        thread.join()
        raise KeyError
    assert found == [""] and T.exp(x).owner.origin.scope == ""
    with pytest.raises(TypeError, match="must be a string"), name_scope(3):
        pass


def three_logs():
    h = x = T.dvector("x")
    for layer in range(3):
        with name_scope("blocks"), name_scope(f"<{layer}>"):
            h = T.log(h) * 2
    return x, h


def test_findings_trees_and_errors_show_scopes():
    x, h = three_logs()
    (finding,) = symgraph.audit(h, ranges={x: (0.5, 2)})
    assert finding.scopes == ("blocks.<1>", "blocks.<2>") and "scope blocks.<1> and 1 more:" in str(finding)
    assert "  in blocks.<2>" in symgraph.debugprint(h, "str", print_scope=True)
    assert "blocks" not in symgraph.debugprint(h, "str")
    assert "blocks.&lt;1&gt;" in report_on([x], h, [0.5]).to_html()
    with name_scope("head"):
        picked = h[5]
    with pytest.raises(IndexError, match="scope head"):
        symgraph.function([x], picked)([100.0])


def test_the_profile_has_a_row_for_each_scope():
    x, h = three_logs()
    f = symgraph.function([x], h.sum(), profile=True, mode="FAST_RUN")
    f([100.0])
    f.profile.summary(text := io.StringIO())
    assert {row.label for row in f.profile.by_scope()} == {"blocks.<0>", "blocks.<1>", "blocks.<2>", "(no scope)"}
    assert {row.label for row in f.profile.by_scope(depth=1)} == {"blocks", "(no scope)"}
    assert "blocks.<1>" in text.getvalue()


def test_a_foreign_location_is_reported_with_its_text_and_callers(tmp_path):
    path = tmp_path / "net.py"
    path.write_text("def forward(x):\n    return jnp.sqrt(x) + 1\nforward(data)\n")
    x = T.dvector("x")
    with source_location(path, 2, "forward", (11, 22), callers=[(path, 3)], call="sqrt"), name_scope("net"):
        root = T.sqrt(x)
    assert str(report_on([x], root, [-1.0])).splitlines()[2:6] == [
        "  net.py:2 in forward, scope net",
        "      return jnp.sqrt(x) + 1",
        "             ^^^^^^^^^^^",
        "  called from net.py:3: forward(data)",
    ]
    assert report_on([x], T.grad(root.sum(), x), [0.0]).lineno == 2
    with source_location("missing.py", 7, gradient=True):
        slope = 0.5 / root
    report = report_on([x], slope, [0.0])
    assert (report.filename, report.lineno, report.phase) == ("missing.py", 7, "gradient")
    assert T.exp(x).owner.origin.location.filename == __file__
