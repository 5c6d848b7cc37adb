"""`debugprint` and `pp`."""

import io
import re

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph import debugprint, pp


def tree(subject, **options):
    return debugprint(subject, file="str", **options).splitlines()


def example():
    x, y = T.dvectors("x", "y")
    both = x * y
    both.name = "both"
    return T.exp(both) + both / 2


def test_tree_spells_out_shared_parts_once():
    assert tree(example()) == [
        "add [id A]",
        " |exp [id B]",
        " | |mul [id C] 'both'",
        " |   |x [id D]",
        " |   |y [id E]",
        " |true_div [id F]",
        "   |mul [id C] 'both'",
        "   |2 [id G]",
    ]


def test_options():
    z = example()
    assert tree(z, depth=0) == []
    assert tree(z, depth=2, ids="int") == ["add [id 0]", " |exp [id 1]", " |true_div [id 2]"]
    assert tree(z, depth=1, print_type=True, ids="") == ["add <TensorType(float64, vector)>"]
    assert not any("x [" in line for line in tree(z, stop_on_name=True))
    assert re.search(r"test_text.py:\d+: both = x \* y", tree(z, print_source=True)[2])


def test_depth_shows_all_that_is_near_the_top():
    inner = T.exp(T.sin(T.dscalar("x")))
    assert tree(T.cos(inner) + inner, depth=4, ids="") == ["add", " |cos", " | |exp", " |exp", "   |sin", "     |x"]


def test_where_it_goes(capsys):
    x = T.dscalar("x")
    assert debugprint([x, -x]) is None
    debugprint([x, -x], file := io.StringIO())
    assert capsys.readouterr().out == file.getvalue() == "x [id A]\nneg [id B]\n |x [id A]\n"
    for subject, options in [(3, {}), (np.ones(2), {}), ("x", {}), (x, {"file": "out.txt"})]:
        with pytest.raises(TypeError):
            debugprint(subject, **options)


def test_gradients_are_spelled_out():
    x = T.dscalar("x")
    gradient = T.grad(T.sin(x), x)
    assert "cos(x)" in pp(gradient)
    assert any("cos" in line and "(gradient)" in line for line in tree(gradient, print_source=True))


def test_inner_graphs():
    x = T.dvector("x")
    outer, inner = debugprint(symgraph.map(T.tanh, x)[0], "str").split("Inner graphs:")
    assert "tanh" not in outer and ">tanh" in inner and "->" in inner


def test_compiled_function():
    symgraph.config.device = "cpu"

    class Host(symgraph.Op):
        itypes = otypes = (T.dvector,)

        def perform(self, node, inputs, outputs):
            outputs[0][0] = inputs[0]

    x, w = T.dvector("x"), symgraph.shared(np.ones(3), "w")
    f = symgraph.function([x], T.tanh(Host()(x) * w).sum(), updates={w: w + x})
    f(np.ones(3))
    nodes, kernels = debugprint(f, "str").split("Kernels")
    assert "# output 0" in nodes and "# the update of 'w'" in nodes and re.search(r"Host \[id \w\] \(host\)", nodes)
    assert "host step" in kernels and re.search(r"fuses \d+ nodes\n(  .*\n)*  mul.*\n(  .*\n)*  tanh", kernels)


def test_names_cannot_break_lines():
    assert tree(T.dscalar("a\nb\x1b")) == ["a\\nb\\x1b [id A]"]


def test_pp():
    x, m = T.dvector("x"), T.dmatrix("m")
    assert pp(example()) == "(exp(both) + (both / 2))"
    assert pp(-((m + x) ** 2)) == "(-((m + x) ** 2))"
    assert pp(T.dot(m.T, m)[1:, 0]) == "dot(m.T, m)[1:, 0]"
    assert pp(m[::2] * m.shape[0]) == "(m[::2] * m.shape[0])"


def test_50000_nodes_print_in_linear_space():
    y = T.dscalar("x")
    for _ in range(25_000):
        y = T.cos(y) * y
    lines = tree(y)
    assert len(lines) < 100_000 and max(map(len, lines)) < 130
    assert len(set(re.findall(r"\[id \w+\]", "".join(lines)))) == 50_001
    assert len(pp(y)) < 2_000_000
