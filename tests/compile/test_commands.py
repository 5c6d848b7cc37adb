"""The `symgraph` command and the demo."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import symgraph
import symgraph.tensor as T
from symgraph import config
from symgraph.backends import cache
from symgraph.cli import main

ROOT = Path(__file__).resolve().parents[2]


def test_version_is_the_packages():
    done = subprocess.run([sys.executable, "-m", "symgraph", "--version"], capture_output=True, text=True)
    assert done.stdout.split() == ["symgraph", symgraph.__version__]
    assert f'\nversion = "{symgraph.__version__}"' in (ROOT / "pyproject.toml").read_text()


def test_no_command_gives_help(capsys):
    assert main([]) == 2
    assert "doctor" in capsys.readouterr().err


def test_import_leaves_slow_modules_alone(run_python):
    script = "import sys, symgraph, symgraph.tensor; print(*{name.partition('.')[0] for name in sys.modules})"
    assert not {"scipy", "networkx", "sympy", "pycuda", "mpi4py"} & set(run_python(script).split())


def test_every_exported_name_exists():
    assert all(hasattr(symgraph, name) for name in symgraph.__all__)


@pytest.fixture
def without_gpu(monkeypatch):
    """CUDA, once initialised, would not survive the forks of other tests."""
    monkeypatch.setattr("symgraph.backends.cuda.doctor.describe", lambda target: ({}, ["No GPU was found."]))
    config.device = "cpu"


def test_doctor(without_gpu, capsys):
    config.threads = 1
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert all(word in text for word in ("compiler", "vector width", "BLAS", "pycuda", "No GPU", "Compile cache"))
    assert re.search(r"threads +1 +\(an assignment", text) and re.search(r"C +a training step is right", text)


def test_doctor_says_how_to_mend(without_gpu, capsys):
    config.cc, config.device = "no-such-compiler", "cuda"
    assert main(["doctor"]) == 1
    text = capsys.readouterr().out
    assert "Install gcc or clang" in text and "Found 2 problems" in text


def test_doctor_notices_wrong_numbers(without_gpu, monkeypatch, capsys):
    config.cc = ""
    monkeypatch.setattr(T, "tanh", T.sin)
    assert main(["doctor"]) == 1
    assert "wrong numbers" in capsys.readouterr().out


def test_cache(tmp_path, capsys):
    config.base_compiledir = tmp_path / "cache"
    cache.cached_file("key", ".txt", lambda path: path.write_text("content"))
    assert main(["cache"]) == 0 and re.search(r"entries +1", capsys.readouterr().out)
    assert main(["cache", "clear"]) == 0 and re.search(r"entries +0", capsys.readouterr().out)


def test_replay(on_numpy, tmp_path, capsys):
    x = T.dscalar("x")
    with pytest.raises(symgraph.NanGuardError) as caught:
        symgraph.function([x], T.sqrt(x), mode="nanguard")(-1)
    caught.value.report.save(tmp_path / "bundle")
    main(["replay", str(tmp_path / "bundle"), "--html", str(tmp_path / "page.html")])
    assert "T.sqrt(x)" in capsys.readouterr().out and (tmp_path / "page.html").exists()


def test_demo_on_a_slice():
    pytest.importorskip("sklearn")
    command = [sys.executable, ROOT / "examples" / "digits.py", "--images=900", "--epochs=30", "--width=32"]
    text = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    assert float(re.search(r"accuracy: ([\d.]+)%", text)[1]) >= 90
    assert "Rewritten by" in text and "T.sqrt(steps / updates[gradients])" in text.partition("NanGuardError")[2]
