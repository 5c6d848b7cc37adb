"""Ops that are added through `symgraph.extend` behave as the same formulas do in tensor code."""

import pickle
import runpy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from extending.row_shares import RowShares

import symgraph
import symgraph.tensor as T
from symgraph import Apply, extend
from symgraph.ops.elemwise import SCALARS

m, other, keep = T.dmatrix("m"), T.dmatrix("other"), T.dcol("keep")
SOUND, FAULTY = [1.0, 3.0], [0.0, 0.0]


@pytest.fixture(autouse=True)
def table_is_restored():
    """Other tests walk the table of scalar functions."""
    before = set(SCALARS)
    yield
    for name in set(SCALARS) - before:
        del SCALARS[name]


@pytest.fixture
def x_log_y():
    names = runpy.run_path(str(Path(__file__).with_name("x_log_y.py")))
    yield names["x_log_y"]
    extend.remove_rule(names["show_the_logarithm"])


@pytest.fixture(params=["x_log_y", "row_shares"])
def pair(request, x_log_y):
    """The op and its tensor code, each as a function of one matrix. Both fail for a row of zeros."""
    if request.param == "x_log_y":
        return (lambda y: x_log_y(2.0, y)), (lambda y: 2.0 * T.log(y))
    return (lambda x: RowShares()(x)), (lambda x: x / x.sum(-1, keepdims=True))


def both(pair, build, *arguments, **options):
    """The op's results, which are finite and those of the tensor code."""
    new, written = (symgraph.function([m, keep][: len(arguments)], build(f), **options)(*arguments) for f in pair)
    assert np.isfinite(new).all()
    np.testing.assert_allclose(new, written, rtol=1e-14)
    return new


def test_a_row_that_a_switch_drops_has_a_zero_gradient(pair):
    gradient = both(pair, lambda f: T.grad((T.switch(keep, f(m), 0) ** 2).sum(), m), [SOUND, FAULTY], [[1], [0]])
    assert gradient[0].any() and not gradient[1].any()


def test_the_stability_rules_see_through_it(pair):
    both(pair, lambda f: T.log(f(T.exp(m))), [[800.0, 801.0]])


def test_without_a_gradient_of_its_own_that_is_stabilised_too():
    op = type("Plain", (extend.Primitive,), {"make_node": RowShares.make_node, "expand": RowShares.expand})()
    gradient = T.grad(T.log(op(T.exp(m))).sum(), m).eval({m: [[800.0, 801.0]]})
    np.testing.assert_allclose(gradient, [[np.tanh(0.5), -np.tanh(0.5)]])


def test_the_audit_names_the_calling_line(pair):
    for f in pair:
        (finding,) = symgraph.audit(f(m), ranges={m: (0, 9)})
        assert (finding.filename, finding.lineno) == (__file__, f.__code__.co_firstlineno)
        assert symgraph.audit(f(m), ranges={m: (1, 9)}) == []


def test_epsilons_protect_it(pair):
    both(pair, lambda f: f(m), [SOUND, FAULTY], mode=symgraph.Mode().including("epsilon"))


def test_the_guard_blames_the_element_that_matters(pair):
    reports = []
    for f in pair:
        with pytest.raises(symgraph.NanGuardError) as caught:
            symgraph.function([m, keep], T.switch(keep, f(m), 0), mode="nanguard")([[np.nan, 1], FAULTY], [[0], [1]])
        reports.append(caught.value.report)
        assert (reports[-1].index, reports[-1].lineno) == ((1, 0), f.__code__.co_firstlineno)
    assert reports[0].causes == reports[1].causes


def test_both_conform_and_can_be_pickled(x_log_y):
    x, y = np.array([[1.0, -2], [3, 0.5]]), np.array([[0.5, 2], [3, 1]])
    extend.check(x_log_y, x, y)
    extend.check(RowShares(), y)
    f = pickle.loads(pickle.dumps(symgraph.function([m, other], RowShares()(x_log_y(m, other)))))
    np.testing.assert_allclose(f(x, y), x * np.log(y) / (x * np.log(y)).sum(1, keepdims=True))


def test_a_rule_is_listed_excluded_and_removed_by_name(x_log_y):
    def fired(**options):
        f = symgraph.function([m], x_log_y(m, T.exp(m)), **options)
        return "show_the_logarithm" in [firing.rule for firing in f.rewrites()]

    assert fired() and not fired(mode=symgraph.Mode().excluding("show_the_logarithm"))


def test_a_rule_for_one_op_leaves_others_of_its_class_alone():
    seen = []
    added = extend.rule(m.sum(0).owner.op, phase="stabilize")(lambda node: seen.append(node.op))
    try:
        symgraph.function([m], [m.sum(0), m.sum(1)], mode=symgraph.Mode())(np.ones((2, 2)))
    finally:
        extend.remove_rule(added)
    assert set(seen) == {m.sum(0).owner.op}


def test_a_rule_that_returns_the_wrong_thing_is_named():
    @extend.rule(T.cosh, phase="stabilize")
    def careless(node):
        return node.inputs[0].sum()

    try:
        with pytest.raises(TypeError, match="The rule careless must return"):
            symgraph.function([m], T.cosh(m))(np.ones((2, 2)))
    finally:
        extend.remove_rule(careless)


def test_missing_declarations_are_refused():
    @dataclass(frozen=True)
    class Bare(extend.Primitive):
        def make_node(self, x):
            return Apply(self, [x], [x.type()])

        def evaluate(self, node, x):
            return x

    with pytest.raises(TypeError, match="output_shapes and reads and hazards"):
        Bare()(m)
    with pytest.raises(TypeError, match="an Argument for each of its 2 operands"):
        extend.define("bare", 2, np.add, derivative=None)
    with pytest.raises(TypeError, match="needs derivative"):
        extend.define("bare", 1, np.abs, arguments=[extend.Argument("even")])
    with pytest.raises(ValueError, match="has a scalar function called 'exp'"):
        extend.define("exp", 1, np.exp, derivative=None, arguments=[extend.Argument("increasing")])
    with pytest.raises(TypeError, match="needs the ops"):
        extend.rule(T.sum)


ROOT = {"derivative": lambda g, z, x: [g / (2 * z)], "arguments": [extend.Argument("increasing", (0, np.inf))]}


@pytest.mark.filterwarnings("ignore:root has no C code")
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"arguments": [extend.Argument("increasing")]}, "inside the domain"),
        ({"arguments": [extend.Argument("increasing", (0.5, np.inf))]}, "outside the domain"),
        ({"arguments": [extend.Argument("decreasing", (0, np.inf))]}, "declared 'decreasing'"),
        ({"image": (0, 2)}, "outside its image"),
        ({"derivative": lambda g, z, x: [g / z]}, "finite differences"),
        ({"code": "$0 * $0"}, "compiled function differs"),
    ],
)
def test_check_finds_a_wrong_fact_of_a_scalar_function(mistake, words):
    with pytest.raises(extend.ConformanceError, match=words):
        extend.check(extend.define("root", 1, np.sqrt, **{**ROOT, **mistake}), [1.0, 2.0])


@dataclass(frozen=True)
class Centred(extend.Primitive):
    hazards = ()

    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def evaluate(self, node, x):
        return x - x.mean(1, keepdims=True)

    def output_shapes(self, node, shapes, sizes):
        return [shapes[0]]

    def reads(self, node):
        return [extend.lanes(node.inputs[0], [1], keepdims=True)]

    def L_op(self, inputs, outputs, grads):
        return [self(grads[0])]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"reads": lambda self, node: [extend.elementwise(node.inputs[0])]}, "reads leaves out"),
        ({"output_shapes": lambda self, node, shapes, sizes: [shapes[0][::-1]]}, "output_shapes gives"),
        ({"image": (0, np.inf)}, "its range is said to be"),
        ({"moves_data": True}, "no copy"),
        ({"expand": lambda self, node: [node.inputs[0] * 2]}, "the expansion gives"),
        ({"with_leading_axis": lambda self: self}, "batched"),
        ({"evaluate": lambda self, node, x: np.sqrt(x - 2)}, "declares no hazard"),
    ],
)
def test_check_finds_a_wrong_rule_of_a_primitive(mistake, words):
    example = np.array([[1.0, 2, 4], [3, 7, 5]])
    extend.check(Centred(), example, compiled=False)
    with pytest.raises(extend.ConformanceError, match=words):
        extend.check(type("Mistaken", (Centred,), mistake)(), example)
