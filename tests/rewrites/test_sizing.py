"""Rewrites that wait for the shapes of a call: selecting rows first, and keeping loops small."""

import pickle
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph.graph import Graph
from symgraph.rewrites.sizing import SIZING_RULES, Sizer, regions, stacks

AS_WRITTEN = symgraph.Mode(linker="py", optimizer=None)


@pytest.fixture(params=["listed", "distinct"])
def eager(request, monkeypatch):
    """Makes small arrays count as large."""
    monkeypatch.setattr(regions, "LEAST_WORK", 0)
    if request.param == "distinct":
        monkeypatch.setattr(regions, "LEAST_WORK_FOR_DISTINCT", 0)
        monkeypatch.setattr(regions, "_LEAST_WORK_PER_ELEMENT_MOVED", 0)


def fired(function):
    return {firing.rule for firing in function.rewrites()}


def scores(p):
    return T.dot(p, p.T)


def two_readers(p, i, j):
    s = scores(p)
    return s[i, j] - T.log(T.exp(s).sum(1))[i]


def two_sites(p, i, j):
    norms = T.exp(scores(p)).mean(1)
    return norms[i] * norms[j] + norms[-2]


def range_and_gather(p, i, j):
    top = scores(p).max(1)
    return top[3:6].sum() * top[i]


def index_from_a_selection(p, i, j):
    other = T.tanh(scores(p))
    return T.exp(scores(p)).sum(1)[other[i].argmax(1)]


def in_a_loop(p, i, j):
    return symgraph.map(lambda k: T.exp(scores(p * T.sin(k))).sum(1)[i], j)[0]


def cube(p):
    return p.reshape((p.shape[0], 2, -1))


SELECTIONS = {
    "rows of a normaliser": lambda p, i, j: T.exp(scores(T.maximum(p, 0))).sum(1)[i],
    "columns": lambda p, i, j: T.exp(scores(p) + p[:, 0]).sum(0)[i],
    "a trailing axis": lambda p, i, j: T.tanh(scores(p))[:, i],
    "pairs of a log-softmax": lambda p, i, j: T.log(T.nnet.softmax(scores(p)))[i, j],
    "pairs of a product": lambda p, i, j: (scores(p) + p[:, :1].sum(1, keepdims=True))[i, j],
    "a matrix of indices": lambda p, i, j: scores(p).std(1)[T.stack([i, j])],
    "a block": lambda p, i, j: T.sin(scores(p))[2:7, ::-5],
    "one row": lambda p, i, j: T.cumsum(scores(p), 1)[j[0]],
    "an index from the shape": lambda p, i, j: (lambda s: s[s.shape[0] - 1] / s.shape[0])(T.exp(scores(p))),
    "the last step of a tensor product": lambda p, i, j: T.dot(T.tanh(T.dot(cube(p), p[:2])), p.T)[-1],
    "a flattened tensor": lambda p, i, j: T.exp(T.exp(cube(p)).flatten(2)).sum(1)[i],
    "a gather of a gather": lambda p, i, j: T.exp(scores(p)).sum(1)[i][j[:2] % i.shape[0]],
    "a slice of a gather": lambda p, i, j: T.exp(scores(p)).sum(1)[i][:2],
    "a slice of a gather by a computed index": lambda p, i, j: T.exp(scores(p))[i % 5][1:3],
    "a concatenation": lambda p, i, j: T.concatenate([scores(p), p**2], 1).sum(1)[i],
    "a mask": lambda p, i, j: T.exp(scores(p)).sum(1)[T.eq(T.arange(p.shape[0]), i.sum() % 5)],
    "two readers": two_readers,
    "two sites": two_sites,
    "a range and a gather": range_and_gather,
    "an index from a selection": index_from_a_selection,
    "in a loop": in_a_loop,
}


def arguments(count=4):
    rng = np.random.default_rng(count)
    return rng.normal(size=(30, 4)) / 2, np.array([3, -1, 3, 29][:count], "int64"), rng.integers(-30, 30, count)


def value_and_derivatives(name):
    p, i, j = inputs = [T.dmatrix("p"), T.lvector("i"), T.lvector("j")]
    selected = SELECTIONS[name](p, i, j)
    slope = T.grad(T.sin(selected).sum(), p)
    return inputs, [selected, slope, T.grad((slope**2).sum(), p)]


def compare(inputs, outputs, *calls):
    found = symgraph.function(inputs, outputs, on_unused_input="ignore")
    wanted = symgraph.function(inputs, outputs, AS_WRITTEN, on_unused_input="ignore")
    for call in calls:
        for got, expected in zip(found(*call), wanted(*call), strict=True):
            np.testing.assert_allclose(
                got, expected, rtol=1e-10, atol=1e-12 * np.abs(expected).max(initial=1), strict=True
            )
    return found


@pytest.mark.parametrize("name", SELECTIONS)
def test_selecting_first_keeps_values_and_derivatives(eager, name):
    symgraph.config.cc = ""
    function = compare(*value_and_derivatives(name), arguments())
    # How many rows a mask selects is not known, so only the method that never computes more than all of them applies.
    assert ("select_rows_first" in fired(function)) == (name != "a mask" or regions.LEAST_WORK_FOR_DISTINCT == 0)


@pytest.mark.parametrize("name", ["two readers", "a block"])
def test_selecting_first_in_generated_code(eager, backend, name):
    inputs, outputs = value_and_derivatives(name)
    assert "select_rows_first" in fired(compare(inputs, outputs[:2], arguments(0), arguments()))


def test_an_index_that_needs_its_own_region_leaves_it_whole(eager):
    p, i = T.dmatrix("p"), T.lvector("i")
    s = T.tanh(scores(p))
    assert compare([p, i], [s[s[i].argmax(1)]], arguments()[:2])


def test_a_variable_that_a_gradient_names_is_computed_whole(eager):
    p, i = T.dmatrix("p"), T.lvector("i")
    s = scores(p)
    cost = T.exp(s).sum(1)[i].sum()
    assert "select_rows_first" in fired(compare([p, i], [T.grad(cost, s)], arguments()[:2]))


def test_errors_are_those_of_the_graph_as_written(eager):
    a, b, i = T.dmatrix("a"), T.dmatrix("b"), T.lvector("i")
    total = T.exp(a + b).sum(1)
    total.name = "total"
    f = symgraph.function([a, b, i], total[i])
    f(np.ones((20, 2)), np.ones((20, 2)), [1])
    assert "select_rows_first" in fired(f)
    with pytest.raises(ValueError, match="Shapes differ on axis 0"):
        f(np.ones((20, 2)), np.ones((21, 2)), [1])
    with pytest.raises(IndexError, match="Index 20 in 'i' .* of 'total'"):
        f(np.ones((20, 2)), np.ones((20, 2)), [20])


def test_each_call_gets_the_variant_for_its_sizes():
    x, i = T.dvector("x"), T.lvector("i")
    f = symgraph.function([x, i], T.exp(x)[i])
    for length, count, is_narrowed in [(5, 3, False), (2**21, 3, True), (5, 100, False), (2**21, 2**21, False)]:
        np.testing.assert_allclose(f(np.ones(length), np.zeros(count, int)), np.e)
        assert ("select_rows_first" in fired(f)) == is_narrowed
    assert pickle.loads(pickle.dumps(f))([0.0], [0]) == 1


@pytest.mark.parametrize("classes", [4000, 50_000])
def test_columns_of_a_computed_matrix_are_gathered_only_to_skip_much_work(classes):
    x, w, labels = T.fmatrix("x"), T.fmatrix("w"), T.lvector("labels")
    shares, rows = T.nnet.softmax(x), T.arange(labels.shape[0])

    def is_narrowed(output):
        sizer = Sizer(Graph([x, w, labels], [output]), SIZING_RULES)
        return bool(sizer.decide([(1024, classes), (1024, 1024), (1024,)], lambda variable: None))

    assert not is_narrowed(T.log(shares)[rows, labels])
    assert not is_narrowed(T.log(shares + 1e-8)[rows, labels])
    assert is_narrowed(T.log(x)[:, labels])
    assert is_narrowed(T.dot(w, shares)[:, labels])


def test_the_guard_counts_calls_across_variants_and_says_that_rows_were_selected():
    x, i = T.dvector("x"), T.lvector("i")
    f = symgraph.function([x, i], T.log(x * 2)[i], mode="nanguard")
    f(np.ones(3), [0])
    data = np.ones(2**21)
    data[[7, 9]] = -1
    f(data, [8])
    with pytest.raises(symgraph.NanGuardError, match="call 3") as caught:
        f(data, [8, 9])
    assert "T.log(x * 2)" in str(caught.value) and "count those rows alone" in " ".join(str(caught.value).split())


def chunked(queries, keys):
    return symgraph.map(lambda q: T.dot(T.nnet.softmax(T.dot(q, keys)), keys.T), queries)[0]


def test_a_small_loop_gives_the_same_values(backend, monkeypatch):
    monkeypatch.setattr(stacks, "LARGEST_FREE_STACK", 0)
    queries, keys, rng = T.dtensor3("queries"), T.dmatrix("keys"), np.random.default_rng(0)
    cost = (chunked(queries, keys) ** 2).sum()
    call = rng.normal(size=(3, 2, 2)), rng.normal(size=(2, 50))
    assert "keep_loop_small" in fired(compare([queries, keys], [cost, *T.grad(cost, [queries, keys])], call))


def test_a_recurrent_layer_keeps_its_hoisted_products(monkeypatch):
    monkeypatch.setattr(stacks, "LARGEST_FREE_STACK", 0)
    x, w = T.dtensor3("x"), T.dmatrix("w")
    states, _ = symgraph.scan(lambda row, h: T.tanh(T.dot(row, w)[:, :4] + h), x, T.zeros_like(x[0]))
    f = symgraph.function([x, w], T.grad(states.sum(), w))
    f(np.ones((5, 3, 4)), np.ones((4, 16)))
    assert "keep_loop_small" not in fired(f) and "hoist_sequence_work" in fired(f)


PROGRAMS = {
    "rows of a square product": """
        p = symgraph.shared(np.full((12_000, 20), 0.1, "float32"))
        i = T.lvector()
        cost = T.log(T.exp(T.dot(p, p.T)).sum(axis=1)[i]).mean()
        f, arguments = symgraph.function([i], [cost, T.grad(cost, p)]), [np.arange(50_000) % 7]
        wanted = np.log(12_000) + 0.2
        """,
    "a loop over chunks, with its gradient": """
        queries, keys = T.ftensor3(), T.fmatrix()
        cost = symgraph.map(lambda q: T.dot(T.nnet.softmax(T.dot(q, keys)), keys.T), queries)[0].mean()
        f = symgraph.function([queries, keys], [cost, *T.grad(cost, [queries, keys])])
        arguments, wanted = [np.ones((100, 50, 8), "float32"), np.full((8, 20_000), 0.125, "float32")], 0.125
        """,
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("name", PROGRAMS)
def test_peak_memory(name):
    """Either takes over 400 MB if it is computed whole."""
    before = "import numpy as np, symgraph, symgraph.tensor as T"
    after = """
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024
        start = peak()
        np.testing.assert_allclose(f(*arguments)[0], wanted, rtol=1e-4)
        assert peak() - start < 80, peak() - start
        """
    script = "\n".join(map(textwrap.dedent, [before, PROGRAMS[name], after]))
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_work_that_needs_no_count_of_rows_waits_for_the_last_segment():
    w, x = symgraph.shared(np.ones(5), "w"), T.dvector("x")
    f = symgraph.function([x], x[x > 0].sum(), updates={w: T.exp(w)})
    f([1.0, -1.0])
    steps = [{str(node.op) for node in kernel.nodes} for kernel in f.kernels()]
    assert steps.index({"nonzero"}) < next(k for k, ops in enumerate(steps) if "exp" in ops)
