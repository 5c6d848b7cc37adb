"""One node may stand for several lines. Blame goes to the one on the bad element's path."""

import pickle
import sys

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph.graph import Graph
from symgraph.guard import replay_bundle
from symgraph.rewrites.engine import rewrite


def here():
    return sys._getframe(1).f_lineno


def root(x):
    return T.sqrt(x)


# Each is bad at x = -1, or has a bad gradient at x = 0.
FORMULAS = {
    "one node": root,
    "read by equal nodes": lambda x: T.tanh(root(x) * 2) + 1,
    "rewritten": lambda x: T.log(1 + T.exp(root(x))),
    "on a rewritten operand": lambda x: root(T.log(1 + T.exp(x * 900)) * x),
    "built by a rule": lambda x: T.log(1 + x * 2) + root(x),
}


def twice(formula, bad_first=False):
    x = T.dvector("x")
    safe = T.switch(x > 0, formula(x), 0)
    bad, line = formula(x), here()
    return x, [safe.sum(), bad.sum()][:: -1 if bad_first else 1], line


def lines_of(report):
    return [place.lineno for place in report.stack]


def test_an_expression_on_two_lines_is_blamed_where_it_matters(backend, report_of):
    x = T.dvector("x")
    safe = T.switch(x > 0, T.sqrt(x), 0)
    bad, line = T.sqrt(x), here()
    assert report_of(symgraph.function([x], [safe.sum(), bad.sum()]), [4.0, -1.0]).lineno == line
    assert [finding.lineno for finding in symgraph.audit([safe, bad])] == [line]
    for outputs in ([safe, bad], [bad, safe]):
        assert symgraph.debugprint(symgraph.function([x], outputs), "str", print_source=True).count("also test_") >= 1


@pytest.mark.parametrize("bad_first", [False, True])
@pytest.mark.parametrize("name", ["one node", "read by equal nodes", "rewritten", "built by a rule"])
def test_the_forward_pass(name, bad_first, report_of):
    x, sums, line = twice(FORMULAS[name], bad_first)
    for outputs in (sums, sums[0] + sums[1], T.maximum(sums[0] + sums[1], 0) > 1):
        assert line in lines_of(report_of(symgraph.function([x], outputs), [4.0, -1.0]))


@pytest.mark.parametrize("bad_first", [False, True])
@pytest.mark.parametrize("name", FORMULAS)
def test_the_gradient(name, bad_first, report_of):
    x, (first, second), line = twice(FORMULAS[name], bad_first)
    for outputs in (T.grad(first + second, x), [T.grad(first, x), T.grad(second, x)]):
        report = report_of(symgraph.function([x], outputs), [0.25, 0.0])
        assert report.phase == "gradient" and line in lines_of(report)


def test_the_line_depends_on_the_element_and_each_call_is_judged_afresh(report_of, tmp_path):
    x = T.dvector("x")
    head, head_line = T.log(x)[:2].sum(), here()
    tail, tail_line = T.log(x)[2:].sum(), here()
    f = symgraph.function([x], head + tail)
    reports = [report_of(f, values) for values in ([1, 1, -1], [-1, 1, 1], [1, 1, -1])]
    assert [report.lineno for report in reports] == [tail_line, head_line, tail_line]
    assert report_of(pickle.loads(pickle.dumps(f)), [1, 1, -1]).lineno == tail_line
    reports[0].save(tmp_path / "call.zip")
    assert replay_bundle(tmp_path / "call.zip").lineno == tail_line


def test_the_report_uses_the_name_of_the_line_that_it_blames(report_of):
    x = T.dvector("x")
    safe, bad = T.sqrt(x), T.sqrt(x)
    safe.name, bad.name = "harmless", "culprit"
    report = report_of(symgraph.function([x], [T.switch(x > 0, safe, 0).sum(), bad.sum()]), [-1.0])
    assert "culprit" in report.subgraph and "harmless" not in report.subgraph


def test_inside_and_before_a_scan(report_of):
    x, lines = T.dvector("x"), []

    def step(item, total):
        safe = T.switch(item > 0, T.log(item), 0)
        return safe + total + T.log(item) * (lines.append(here()) or 2)

    totals, _ = symgraph.scan(step, x, np.float64(0))
    assert report_of(symgraph.function([x], totals), [1.0, -1.0]).lineno == lines[0]
    safe = T.switch(x > 0, T.sqrt(x), 0)
    totals, line = symgraph.scan(lambda item, total: total + item, T.sqrt(x), np.float64(0))[0], here()
    assert report_of(symgraph.function([x], [safe, totals]), [1.0, -1.0]).lineno == line


def test_a_merged_node_is_in_the_scope_and_the_pass_that_matter(report_of):
    x, outputs = T.dvector("x"), []
    for head in range(4):
        with symgraph.name_scope("heads"):
            outputs.append(T.log(x)[head])
    report = report_of(symgraph.function([x], sum(outputs)), [1, 1, -1, 1])
    assert (report.scope, report.repetition) == ("heads", "pass 3 of 4 through this code")


def test_the_audit_and_epsilons_name_each_line_at_risk_and_no_other():
    x, y = T.dvector("x"), T.dvector("y")
    safe = T.switch(x * y > 0, T.log(x * y) * 2, 0)
    first, line = T.log(x * y) * 2, here()
    second = T.log(x * y) + 1
    assert [finding.lineno for finding in symgraph.audit([safe, first, second])] == [line, line + 1]
    with symgraph.config.change_flags(epsilon="auto"):
        assert [note.lineno for note in symgraph.function([x, y], [safe, first, second]).epsilons()] == [line, line + 1]
    safe = T.switch(x > 0, T.sqrt(x), 0)
    bad, line = T.sqrt(x), here()
    (finding,) = symgraph.audit(T.grad((safe + bad).sum(), x), ranges={x: (0, 1)})
    assert (finding.lineno, finding.phase) == (line, "gradient")


def test_an_error_names_the_other_lines_too():
    x = T.dvector("x")
    first, line = x[7] * 2, here()
    second = x[7] * 3
    with pytest.raises(IndexError, match=f"(?s)test_merged.py:{line}.*also.* test_merged.py:{line + 1}"):
        symgraph.function([x], [first, second])([1.0])


def test_merging_keeps_each_origin_once_and_leaves_the_users_nodes_alone():
    x = T.dvector("x")
    copies = [T.exp(x) for _ in range(3000)]
    once = rewrite(Graph([x], copies), [])
    (node,) = rewrite(Graph([x], [*once.outputs, *copies]), []).nodes
    assert [origin.serial for origin in node.origin.alternatives] == [copy.owner.origin.serial for copy in copies]
    assert not copies[0].owner.origin.merged
