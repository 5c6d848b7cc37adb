"""The main job runs without a compiler, and without what Windows and macOS lack."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent


def run_as(platform, script, folder, **variables):
    # A file opened without an encoding would be read in the local code page on Windows.
    strict = ["-X", "warn_default_encoding", "-W", "always::EncodingWarning"]
    command = [sys.executable, *strict, HERE / "as_another_system.py", platform, script]
    environment = {**os.environ, "SYMGRAPH_FLAGS": "", "PYTHONIOENCODING": "cp1252", **variables}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, encoding="cp1252", timeout=300)


@pytest.mark.parametrize(("platform", "reason"), [("win32", "needs a POSIX system"), ("darwin", "was not found")])
def test_main_job_runs_on_numpy_with_one_warning(platform, reason, tmp_path):
    done = run_as(platform, HERE / "main_job.py", tmp_path, PATH="", CC="cc")
    assert (done.returncode, done.stdout) == (0, "NumPy\n"), done.stderr
    (warning,) = (line for line in done.stderr.splitlines() if "RuntimeWarning: " in line)
    assert reason in warning
    package = f"{os.sep}symgraph{os.sep}"
    assert [line for line in done.stderr.splitlines() if "EncodingWarning" in line and package in line] == []


def test_every_module_imports_on_windows(tmp_path):
    script = tmp_path / "import_all.py"
    script.write_text(
        "import importlib, pkgutil, symgraph\n"
        "for module in pkgutil.walk_packages(symgraph.__path__, 'symgraph.'):\n"
        "    if not module.name.endswith('._runtime'):\n"
        "        print(importlib.import_module(module.name).__name__)\n"
    )
    done = run_as("win32", script, tmp_path)
    assert done.returncode == 0 and "symgraph.backends.cache" in done.stdout.split(), done.stderr


@pytest.mark.parametrize("use", ["import fcntl", "import os; os.register_at_fork", "from os import sched_getaffinity"])
def test_the_pretence_notices_posix(use, tmp_path):
    script = tmp_path / "planted.py"
    script.write_text(f"exec({use!r}, {{'__name__': 'symgraph.planted'}})")
    assert "Error" in run_as("win32", script, tmp_path).stderr
