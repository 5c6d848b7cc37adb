"""Modes, the profiler, and what a function can tell about itself."""

import io

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph import Mode, NanGuardMode, config, function, get_mode


def is_stabilized(mode):
    x = T.dscalar("x")
    return function([x], T.log(1 + T.exp(x)), mode=mode)(1000) == 1000


@pytest.mark.parametrize(
    ("name", "kind", "linker"),
    [
        ("FAST_RUN", Mode, "cvm"),
        ("fast_compile", Mode, "py"),
        ("NanGuardMode", NanGuardMode, "cvm"),
        ("DEBUG_MODE", symgraph.CompareMode, "cvm"),
    ],
)
def test_names(name, kind, linker):
    config.mode = name
    for mode in (get_mode(name), symgraph.get_default_mode()):
        assert (type(mode), mode.linker) == (kind, linker)


def test_mistakes_are_refused():
    for make in (
        lambda: get_mode("fast"),
        lambda: Mode(linker="jit"),
        lambda: Mode(optimizer="o9"),
        lambda: NanGuardMode(action="stop"),
        lambda: is_stabilized(Mode().excluding("stabilise")),
    ):
        with pytest.raises(ValueError):
            make()
    with pytest.raises(TypeError):
        get_mode(3)


def test_choice_of_rewrites(on_numpy):
    plain = Mode()
    assert not is_stabilized(plain.excluding("stabilize")) and is_stabilized(plain) and is_stabilized("FAST_COMPILE")
    assert not is_stabilized(Mode(optimizer=None)) and is_stabilized(Mode(optimizer=None).including("stabilize"))
    assert is_stabilized(plain.excluding("stabilize").including("stabilize"))
    config.optimizer_excluding = "stabilize"
    assert not is_stabilized(None) and is_stabilized(plain.including("stabilize"))
    config.optimizer_excluding, config.optimizer = "", "None"
    assert not is_stabilized("fast_compile") and is_stabilized(Mode(optimizer="fast_run"))


def test_guard_options_override_flags(on_numpy):
    x = T.dscalar("x")
    config.nanguard.inf_is_error = False
    assert function([x], 1 / x, mode=NanGuardMode())(0) == np.inf
    with pytest.raises(symgraph.NanGuardError):
        function([x], 1 / x, mode=NanGuardMode(inf_is_error=True).excluding("specialize"))(0)


def test_compare_mode_commits_updates(on_cpu):
    x, a = T.dvector("x"), symgraph.shared(np.ones(2))
    f = function([x], (a * x).sum(), updates={a: a + x}, mode="compare")
    assert (f([1, 2]), f([1, 2])) == (3, 8)


def test_rewrites_and_epsilons_are_listed_by_line(on_numpy):
    x = T.dvector("x")
    soft = T.log(1 + T.exp(x))
    risky = 1 / x.sum()
    config.epsilon = "auto"
    f = function([x], [soft, risky])
    assert any("soft = T.log" in firing.origin.location.text for firing in f.rewrites())
    assert [epsilon.lineno for epsilon in f.epsilons()] == [risky.owner.origin.location.lineno]


def test_source(on_cpu):
    x = T.dvector("x")
    assert ("tanh" in function([x], T.tanh(x)).source()) == (on_cpu == "c")


def test_profile(on_cpu):
    x = T.dmatrix("x")
    product = T.dot(x, x)
    f = function([x], T.tanh(product).sum(0), profile=True, name="step")
    for _ in range(3):
        f(np.ones((20, 20)))
    kernels, lines = f.profile.by_kernel(), f.profile.by_line()
    assert f.profile.calls == 3 and 0 < sum(row.seconds for row in kernels) <= f.profile.seconds
    assert sum(row.seconds for row in lines) == pytest.approx(sum(row.seconds for row in kernels))
    assert sum(row.bytes_written for row in kernels) >= 160
    f.profile.summary(text := io.StringIO())
    assert "'step'" in text.getvalue() and "product = T.dot(x, x)" in text.getvalue()


def test_profile_flag_prints_at_exit(run_python):
    script = "import symgraph; a = symgraph.shared(1.0); symgraph.function([], a + 1, name='tiny')()"
    assert "Profile of function 'tiny'" in run_python(script, "profile=True,cc=")


def test_fusion_can_be_turned_off():
    config.device = "cpu"
    x = T.dvector("x")
    fused, apart = (function([x], T.tanh(T.exp(x) + 1), mode=mode) for mode in (Mode(), Mode().excluding("fusion")))
    assert fused([0, 1]) == pytest.approx(apart([0, 1]))
    assert (len(fused.kernels()), len(apart.kernels())) == (1, 3)


def test_a_firing_prints_as_its_rule_and_line():
    x = T.dvector()
    f = symgraph.function([x], T.log(1 + x), mode="fast_compile")
    (firing,) = f.rewrites(only_stabilizing=True)
    assert repr(firing) == f"<{firing.rule} at test_modes.py:{firing.origin.location.lineno}>"
