"""Compiling and loading: what keys the cache, what a broken compiler says, and what is read of the machine."""

import ctypes
import gc
import math
import os
import shlex
import sys
from pathlib import Path

import pytest

from symgraph.backends import cache
from symgraph.backends.c import machine, native, toolchain
from symgraph.backends.c import runtime as loader
from symgraph.backends.c.toolchain import ToolchainError, compile_library
from symgraph.flags import config

ANSWER = "int answer(void) { return 42; }"


def answer_of(library):
    return ctypes.CFUNCTYPE(ctypes.c_int)(library.address("answer"))()


@pytest.fixture
def use_script(tmp_path, compiler):
    """Makes the compiler a shell script that runs some lines, then the real one. Gives a count of its runs."""
    config.base_compiledir = tmp_path / "cache"
    script, log = tmp_path / "my cc", tmp_path / "log"

    def use_script(lines=""):
        real = shlex.join(compiler.command)
        script.write_text(f'#!/bin/sh\necho >> {shlex.quote(str(log))}\n{lines}\nexec {real} "$@"\n')
        script.chmod(0o700)
        config.cc = str(script)
        return lambda: len(log.read_text())

    return use_script


def test_units_are_linked_together_and_to_libm(compiler):
    first = "double other(double); int answer(void) { return other(74088) + 0.5; }"
    assert answer_of(compile_library([first, "double other(double x) { return __builtin_cbrt(x); }"])) == 42


def test_with_a_warm_cache_the_compiler_never_runs(use_script):
    runs = use_script()
    compile_library([ANSWER])
    cold = runs()
    toolchain._examine.cache_clear()  # as in a new process
    assert answer_of(compile_library([ANSWER])) == 42
    assert runs() == cold


def test_the_key_holds_the_source_the_compiler_and_the_cpu(use_script, monkeypatch):
    use_script()
    paths = [compile_library([ANSWER]).path, compile_library([ANSWER + " "]).path]
    use_script("# a new release")
    paths.append(compile_library([ANSWER]).path)
    monkeypatch.setattr(toolchain, "cpu_identity", lambda: "another CPU")
    paths.append(compile_library([ANSWER]).path)
    config.cc = shlex.join([config.cc, "-DEXTRA"])
    paths.append(compile_library([ANSWER]).path)
    assert len(set(paths)) == 5


def test_a_truncated_library_is_rebuilt(use_script):
    use_script()
    path = compile_library([ANSWER]).path
    gc.collect()
    os.truncate(path, 1000)
    assert answer_of(compile_library([ANSWER])) == 42


def test_a_library_outlives_the_clearing_of_the_cache(use_script):
    use_script()
    library = compile_library([ANSWER])
    assert cache.clear() > 0
    assert answer_of(library) == 42


def test_a_library_that_is_cleared_before_it_is_loaded_is_built_again(use_script):
    use_script()
    attempts = []

    def load(path):
        attempts.append(cache.clear() if not attempts else 0)
        return path.read_text()

    assert toolchain.load_built("key", lambda path: path.write_text("built"), load) == "built"
    assert attempts == [1, 0]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads the loaded libraries from /proc")
def test_a_library_is_unloaded_with_its_last_user(use_script):
    use_script()
    first, second = compile_library([ANSWER]), compile_library([ANSWER])
    path = str(first.path)
    del first
    assert answer_of(second) == 42 and path in Path("/proc/self/maps").read_text()
    del second
    assert path not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(
    "command, message",
    [
        ("", "no C compiler is set"),
        ("no-such-compiler", "'no-such-compiler' was not found"),
        ("gcc 'unclosed", "is not a command"),
        ("true", "neither gcc nor clang"),
        ("false", "failed with status 1"),
    ],
)
def test_a_missing_compiler(compiler, command, message):
    config.cc = command
    with pytest.raises(ToolchainError, match=message):
        compile_library([ANSWER])


@pytest.mark.parametrize(
    "action, message",
    [
        ("echo 'out of widgets' >&2; exit 3", "status 3.\nout of widgets"),
        ("kill -9 $$", "status -9"),
        ("exit 0", "wrote nothing"),
    ],
)
def test_a_failing_compiler(use_script, action, message):
    use_script(f'case "$*" in *-shared*) {action};; esac')
    with pytest.raises(ToolchainError, match=message):
        compile_library([ANSWER])


def test_a_compiler_that_cannot_find_the_cpu_still_serves(use_script):
    use_script('case "$*" in *=native*) exit 1;; esac')
    assert answer_of(compile_library([ANSWER])) == 42


def test_bad_source_is_reported(compiler):
    with pytest.raises(ToolchainError, match="never_declared"):
        compile_library([ANSWER, "int wrong(void) { return never_declared(); }"])
    with pytest.raises(ToolchainError, match="never_defined"):
        compile_library(["int never_defined(void); int wrong(void) { return never_defined(); }"])


def test_describe(compiler):
    config.threads = 3
    facts = toolchain.describe()
    assert facts["threads"] == 3 and facts["vector_bits"] in (128, 256, 512)
    assert "-ffp-contract=off" in facts["flags"] and "fast-math" not in facts["flags"]


def test_the_runtime_is_built_on_first_use_if_the_installed_one_is_out_of_date(runtime, monkeypatch):
    monkeypatch.setitem(sys.modules, runtime.__name__, runtime)  # loading the new one replaces it
    flags = native.flags()
    monkeypatch.setattr(native, "flags", lambda: [*flags[:-1], "-O0", "-DSG_SOURCES_DIGEST=edited"])  # -O0 is quick
    monkeypatch.setattr(native, "digest", lambda: "edited")
    assert loader.load_runtime.__wrapped__().sources_digest == "edited"


@pytest.mark.parametrize(
    "groups, files, quota",
    [
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/job/step", {"job/cpu.max": "200000 100000", "job/step/cpu.max": "800000 100000"}, 2),
        ("0::/seen/only/by/the/host", {"cpu.max": "50000 100000"}, 0.5),
        ("4:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "3000", "cpu,cpuacct/cpu.cfs_period_us": "1000"}, 3),
        ("4:cpu:/\n3:memory:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1000"}, math.inf),
        ("", {}, math.inf),
    ],
)
def test_the_quota_of_a_container(tmp_path, groups, files, quota):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{name}": files[name] for name in files}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.cpu_quota(tmp_path) == quota


def test_a_quota_below_one_cpu_gives_one_thread(monkeypatch):
    config.threads = 0
    monkeypatch.setattr(machine, "cpu_quota", lambda: 0.5)
    assert machine.thread_count() == 1
