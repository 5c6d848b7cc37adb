import os
import subprocess
import sys
import textwrap

import pytest

import symgraph.compat


@pytest.fixture
def theano(monkeypatch):
    monkeypatch.setenv("THEANORC", "")
    monkeypatch.delenv("THEANO_FLAGS", raising=False)
    symgraph.compat.install()
    symgraph.config.cc = ""
    import theano

    return theano


@pytest.fixture
def write(tmp_path):
    """Writes a file under the test's folder, and gives its path."""

    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(textwrap.dedent(content).lstrip("\n").encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def run(theano, write, tmp_path, monkeypatch, capsys):
    """`symgraph run` in this process. Gives what the script printed, or with `fails` its traceback."""
    from symgraph.cli import main

    def run_script(source, *arguments, python2=False, fails=False):
        script = write("script.py", source)
        status = main(["run", *["--python2"] * python2, str(script), *arguments])
        printed = capsys.readouterr()
        assert status == int(fails), printed.err
        return printed.err if fails else printed.out

    monkeypatch.chdir(tmp_path)
    yield run_script
    for name, module in list(sys.modules.items()):
        if (vars(module).get("__file__") or "").startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def command(write, tmp_path):
    """`symgraph run` as a process of its own, whose home is the test's folder."""

    def run_command(source, *arguments, **environment):
        write("script.py", source)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("THEANO")}
        return subprocess.run(
            [sys.executable, "-m", "symgraph", "run", "script.py", *arguments],
            cwd=tmp_path,
            env=inherited | {"HOME": str(tmp_path), "SYMGRAPH_FLAGS": "cc="} | environment,
            capture_output=True,
            text=True,
            timeout=120,
        )

    return run_command
