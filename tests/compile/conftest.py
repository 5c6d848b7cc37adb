import os
import subprocess
import sys
import textwrap

import pytest

from symgraph import config


@pytest.fixture
def on_numpy():
    """For tests in which the back end is not the point."""
    config.cc, config.device = "", "cpu"


@pytest.fixture(params=["numpy", "c"])
def on_cpu(request):
    config.device = "cpu"
    if request.param == "numpy":
        config.cc = ""
    return request.param


@pytest.fixture
def run_python(tmp_path):
    """Runs a script in another process, in `tmp_path`, and gives what it printed."""

    def run(script, flags=""):
        path = tmp_path / "script.py"
        path.write_text(textwrap.dedent(script))
        environment = {**os.environ, "SYMGRAPH_FLAGS": flags}
        done = subprocess.run(
            [sys.executable, path], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run
