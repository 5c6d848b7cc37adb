"""Pictures and networkx."""

import shutil
from itertools import combinations
from xml.etree import ElementTree

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph import pydotprint

HOSTILE = '<b>"&amp;\\N'
SVG = "{http://www.w3.org/2000/svg}"


def loss(name="x"):
    x, w = T.dmatrix(name), symgraph.shared(np.ones((2, 2)), "w")
    cost = (T.tanh(T.dot(x, w)) * x).sum()
    return [cost, T.grad(cost, w)]


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def test_svg_keeps_names_as_text_and_boxes_apart(tmp_path):
    pydotprint(loss(HOSTILE), tmp_path / "graph.svg", print_output_file=False)
    svg = (tmp_path / "graph.svg").read_text()
    assert {HOSTILE, "w", "tanh", "output 1"} <= set(texts(svg))
    boxes = [
        {key: float(r.get(key)) for key in ("x", "y", "width")}
        for r in ElementTree.fromstring(svg).findall(f"{SVG}g/{SVG}rect")
    ]
    assert len(boxes) > 8
    for a, b in combinations(boxes, 2):
        assert a["y"] != b["y"] or a["x"] + a["width"] < b["x"] or b["x"] + b["width"] < a["x"]


@pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz")
def test_graphviz_keeps_names_as_text(tmp_path):
    pydotprint(loss(HOSTILE), tmp_path / "graph", format="png")
    assert (tmp_path / "graph.png").read_bytes().startswith(b"\x89PNG")
    assert HOSTILE in texts(pydotprint(loss(HOSTILE), format="svg:svg", return_image=True))


def test_without_graphviz(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(RuntimeError, match="Install Graphviz, or write an .svg"):
        pydotprint(loss(), tmp_path / "graph.png")
    assert not list(tmp_path.iterdir())
    assert b'label="tanh' in pydotprint(loss(), format="dot", return_image=True)


def test_jupyter_draws_small_graphs_unasked():
    y = loss()[0]
    assert "tanh" in texts(y._repr_svg_())
    for _ in range(100):
        y = T.cos(y)
    assert y._repr_svg_() is None and T.dscalar()._repr_svg_() is None
    assert texts(pydotprint(y)._repr_svg_()).count("cos") == 100


def test_networkx(tmp_path):
    networkx = pytest.importorskip("networkx")
    x, a = T.dvector("x"), symgraph.shared(np.ones(2), "a")
    graph = symgraph.to_networkx(symgraph.function([x], x - a, updates={a: x / x}, mode="fast_compile"))
    labels = dict(graph.nodes(data="label"))
    assert sorted((labels[u], labels[v], operand) for u, v, operand in graph.edges(data="operand")) == [
        ("a", "sub", 1),
        ("sub", "output 0", 0),
        ("true_div", "the update of 'a'", 0),
        ("x", "sub", 0),
        ("x", "true_div", 0),
        ("x", "true_div", 1),
    ]
    networkx.write_graphml(graph, tmp_path / "graph.xml")
    loop = symgraph.map(T.tanh, x)[0]
    for inner in (False, True):
        assert ("tanh" in dict(symgraph.to_networkx(loop, inner).nodes(data="label")).values()) == inner
