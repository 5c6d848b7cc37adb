"""The C compiler's work stays in proportion to the graph, and a long compile shows progress on a terminal."""

import io
import re
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symgraph
import symgraph.tensor as T
from symgraph.backends.c import module
from symgraph.backends.c.merging import merge_alike
from symgraph.graph import progress


@pytest.fixture(autouse=True)
def on_c():
    symgraph.config.device = "cpu"


def unrolled(steps):
    """Each step has an offset and a factor of its own."""
    x, w = T.dtensor3("x"), symgraph.shared(np.linspace(-0.1, 0.1, 144).reshape(12, 12))
    h = x[0]
    for step in range(steps):
        h = T.tanh(T.dot(h, w) * (1.5 + step * 1e-7) + x[step])
    return [x], [h, T.grad(h.sum(), w)]


def chain(steps):
    x = y = T.fvector("x")
    for step in range(steps):
        y = T.tanh(y) * np.float32(2 + step) + x
    return [x], y


def test_kernels_that_differ_in_numbers_share_a_function_and_keep_their_bits(monkeypatch):
    value, results, counts = np.random.default_rng(0).normal(size=(10, 4, 12)), [], []
    for load in (0, np.inf):
        monkeypatch.setattr(module, "_LOAD_WORTH_MERGING", load)
        monkeypatch.setattr(module, "_LOAD_WORTH_HURRYING", load)
        f = symgraph.function(*unrolled(10))
        results.append(f(value))
        counts.append(f.source().count("SG_KERNEL"))
    assert counts[0] < counts[1] - 5
    for merged, apart, truth in zip(
        *results, symgraph.function(*unrolled(10), mode="fast_compile")(value), strict=True
    ):
        assert_array_equal(merged, apart)
        assert_allclose(merged, truth, atol=1e-12)


def test_only_literals_of_one_plain_type_become_variables():
    bodies = [(f"v1 = b2[{n}] * {n}.5e-07f + {n}e+30 + 0x1p-23f + 7;", 0) for n in (1, 2, 3)]
    (body,) = {merged.body for merged in merge_alike(bodies).values()}
    assert body.endswith("v1 = b2[number0] * number1 + number2 + 0x1p-23f + 7;")
    assert re.findall(r"const (\w+) number\d", body) == ["i32", "f32", "f64"]
    for others in (["1ULL", "2ULL", "3ULL"], ["3000000001", "3000000002", "3000000003"], ["1", "2.0", "3.0f"]):
        assert not merge_alike((f"v1 = {literal};", 0) for literal in others)


def test_a_longer_chain_needs_no_more_kernel_code():
    def calls_of_tanh(steps):
        return symgraph.function(*chain(steps)).source().count("sg_tanhf(")

    assert calls_of_tanh(1200) < 1.5 * calls_of_tanh(300) < 300


def test_a_long_scan_step_is_spread_over_short_functions_and_files(monkeypatch):
    units, compile_library = [], module.compile_library
    monkeypatch.setattr(module, "compile_library", lambda *given: units.extend(given[0]) or compile_library(*given))
    monkeypatch.setattr(module, "_STEPS_PER_FUNCTION", 3)
    monkeypatch.setattr(module, "_MOST_LOAD_PER_UNIT", 1000)
    monkeypatch.setattr(module, "available_cpus", lambda: 1)

    def step(y):
        for k in range(2, 7):
            y = y / (y**k).sum() + 1
        return y

    x = T.dvector("x")
    f = symgraph.function([x], symgraph.scan(step, outputs_info=x, n_steps=3)[0][-1])
    value = np.linspace(1, 2, 20)
    assert_allclose(f(value), step(step(step(value))))
    assert len(units) > 2 and max(text.count("call->arrays = ") for text in f.source().split("\n}\n")) <= 3


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.drawn = lambda: is_terminal, threading.Event()

    def flush(self):
        if "running the compiler" in self.getvalue():
            self.drawn.set()


@pytest.mark.parametrize("is_terminal, quiet_seconds", [(True, 0), (False, 0), (True, 1000)])
def test_progress_shows_only_on_a_terminal_and_only_when_long(monkeypatch, is_terminal, quiet_seconds):
    stream, compile_library, shows = Stream(is_terminal), module.compile_library, is_terminal and not quiet_seconds

    def slowly(*arguments):
        stream.drawn.wait(60 if shows else 0.1)
        return compile_library(*arguments)

    monkeypatch.setattr(module, "compile_library", slowly)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet_seconds)
    monkeypatch.setattr(sys, "stderr", stream)
    x = T.dvector("x")
    assert symgraph.function([x], x.sum(), name="total")([1, 2]) == 3
    if shows:
        *_, last, wiped, rest = stream.getvalue().split("\r")
        assert "function 'total'" in last and wiped.isspace() and rest == ""
    else:
        assert stream.getvalue() == ""
