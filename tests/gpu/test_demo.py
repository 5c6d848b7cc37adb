"""The demo, on a slice, does on the GPU what it does on the CPU."""

import re
import runpy
from pathlib import Path

import pytest

from symgraph import config

DEMO = Path(__file__).parents[2] / "examples" / "digits.py"


@pytest.mark.cuda
def test_the_losses_and_the_line_that_the_guard_names_are_the_cpus(monkeypatch, capsys):
    pytest.importorskip("sklearn")
    monkeypatch.setattr("sys.argv", [str(DEMO), "--epochs=2", "--images=200", "--width=32"])
    losses, lines = {}, {}
    for device in ("cpu", "cuda"):
        config.device = device
        runpy.run_path(str(DEMO), run_name="__main__")
        out = capsys.readouterr().out
        losses[device] = float(re.findall(r"loss=([\d.]+)", out)[-1])
        lines[device] = re.search(r"NanGuardError: NaN.*\n\n(.*\n.*\n.*)", out)[1]
    assert "Back end: CUDA" in out
    assert losses["cuda"] == pytest.approx(losses["cpu"], abs=2e-4)
    assert lines["cuda"] == lines["cpu"] and "steps / updates[gradients]" in lines["cuda"]
