"""`checkpoint` and `scan_checkpoints` change the memory that a gradient takes, and nothing else."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph import checkpoint


def plain(fn):
    return fn


def network(wrap, x, w):
    def layer(h, scale=1.0):
        return T.tanh(T.dot(T.nnet.softmax(h) * scale, w))

    def block(parts):
        first = wrap(layer)(parts["h"], scale=w[0, 0])
        return {"h": parts["h"] + layer(first), "extra": first.sum()}

    one = wrap(block)({"h": x})
    two = wrap(block)({"h": one["h"]})
    looped, _ = symgraph.scan(wrap(layer), outputs_info=two["h"], n_steps=2)
    return (looped[-1] ** 2).sum() + one["extra"]


@pytest.mark.parametrize("mode", [None, symgraph.Mode(optimizer=None)])
def test_gradients_are_unchanged(backend, mode):
    x, w = T.dmatrices("x", "w")
    outputs = [T.grad(network(wrap, x, w), v) for wrap in (checkpoint, plain) for v in (x, w)]
    rng = np.random.default_rng(0)
    found = symgraph.function([x, w], outputs, mode)(rng.normal(size=(2, 3)), rng.normal(size=(3, 3)))
    for got, wanted in zip(found[:2], found[2:], strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-11)


def test_second_derivatives_and_pickles():
    symgraph.config.cc = ""
    x, w = T.dmatrices("x", "w")
    outputs = [T.grad((T.grad(network(wrap, x, w), x) ** 2).sum(), w) for wrap in (checkpoint, plain)]
    f = pickle.loads(pickle.dumps(symgraph.function([x, w], outputs)))
    np.testing.assert_allclose(*f([[0.1, 0.5]], [[1, -1], [0.3, 2]]), rtol=1e-10)


def test_values_are_computed_twice_but_draws_repeat_and_effects_happen_once(capsys):
    x, draws = T.dvector("x"), T.shared_randomstreams.RandomStreams(1)
    y = checkpoint(lambda h: T.exp(h * draws.uniform(h.shape)) * symgraph.printing.Print("once")(h))(x)
    f = symgraph.function([x], [y, T.grad(y.sum(), x)])
    value, slope = f(np.ones(4))
    np.testing.assert_allclose(slope, value * (1 + np.log(value)), rtol=1e-6)
    assert capsys.readouterr().out.count("once") == 1
    assert [str(node.op) for node in f.graph.nodes].count("exp") == 2


def blamed_line(inputs, outputs, *arguments):
    with pytest.raises(symgraph.NanGuardError) as caught:
        symgraph.function(inputs, outputs, mode="nanguard")(*arguments)
    return caught.value.report.phase, caught.value.report.stack[0].text.strip()


@pytest.mark.parametrize("value, phase", [(0.0, "gradient"), (-1.0, "forward")])
def test_the_guard_blames_the_line_inside(value, phase):
    def layer(h):
        root = T.sqrt(h)
        return root * 2

    x = T.dvector("x")
    wanted = (phase, "root = T.sqrt(h)")
    assert blamed_line([x], T.grad(checkpoint(layer)(x).sum(), x), [1, value]) == wanted
    kept, _ = symgraph.scan_checkpoints(lambda row, total: total + layer(row), x, T.zeros(()), save_every_N=2)
    assert blamed_line([x], T.grad(kept[-1], x), [1, 1, value]) == wanted


def test_the_audit_sees_the_same_ranges():
    x = T.dvector("x")
    assert symgraph.audit(T.grad(checkpoint(T.log)(x).sum(), x), ranges={x: (1, 2)}) == []


def test_a_function_of_no_variable_is_refused():
    with pytest.raises(TypeError, match="needs a variable among each"):
        checkpoint(lambda: T.dvector())()


@pytest.mark.parametrize("steps", [1, 6, 7])
def test_scan_checkpoints_keeps_every_nth_step_and_the_last(steps):
    xs, w, count = T.dmatrix("xs"), T.dmatrix("w"), symgraph.shared(np.int64(0))

    def step(row, h, weights):
        new = T.tanh(T.dot(h, weights) + row)
        return [T.log(row * row) * new, new], {count: count + 1}

    info = [None, T.zeros_like(xs[0])]
    kept, updates = symgraph.scan_checkpoints(step, xs, info, w, save_every_N=3)
    every = [stack[sorted({*range(2, steps, 3), steps - 1})] for stack in symgraph.scan(step, xs, info, w)[0]]
    outputs = [[*stacks, *T.grad(stacks[0].sum() + stacks[1][-1].sum(), [xs, w])] for stacks in (kept, every)]
    rng = np.random.default_rng(0)
    f = symgraph.function([xs, w], [*outputs[0], *outputs[1]], updates=updates, mode="fast_compile")
    found = f(rng.normal(size=(steps, 2)), rng.normal(size=(2, 2)))
    for got, wanted in zip(found[:4], found[4:], strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-11, strict=True)
    assert count.get_value() == steps


PEAK = """
import sys, numpy as np, symgraph, symgraph.tensor as T
wrap = symgraph.checkpoint if sys.argv[1] == "on" else lambda fn: fn
x, weights = T.fmatrix(), [T.fmatrix() for _ in range(32)]
w = weights[0]
def layers(h, own):
    for w in own:
        h = T.tanh(T.dot(h, w))
    return h
if sys.argv[2] == "layers":
    h = x
    for first in range(0, 32, 4):
        h = wrap(layers)(h, weights[first : first + 4])
else:
    scan = symgraph.scan_checkpoints if sys.argv[1] == "on" else symgraph.scan
    h = scan(lambda h: T.tanh(T.dot(h, w)), outputs_info=x, n_steps=60)[0][-1]
f = symgraph.function([x, *weights], T.grad(h.sum(), weights, disconnected_inputs="ignore"))
data = np.ones((5000, 300), "float32"), *[np.full((300, 300), 1e-3, "float32")] * 32
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
start = peak()
f(*data)
print(peak() - start)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("model", ["layers", "loop"])
def test_it_saves_memory(model):
    on, off = (int(subprocess.check_output([sys.executable, "-c", PEAK, switch, model])) for switch in ("on", "off"))
    assert on < off / 2
