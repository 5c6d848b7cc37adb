"""The CPU benchmarks check what they time. The peers are not installed here, so stored figures stand in for them."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import symgraph

BENCHMARKS = Path(__file__).resolve().parents[1] / "benchmarks"


def script(name, *arguments):
    return subprocess.run([sys.executable, BENCHMARKS / name, *arguments], capture_output=True, text=True)


def run_hierarchical(*options):
    return script("run.py", "--module=models", "-w=hierarchical", "-e=symgraph", "--rounds=1", "--seconds=0", *options)


def test_a_rerun_is_compared_with_the_stored_peers(tmp_path):
    path = tmp_path / "figures.json"
    done = run_hierarchical("--json", path)
    assert done.returncode == 0, done.stderr
    cell = json.loads(path.read_text())["hierarchical"]["symgraph"]
    peers = {"torch": cell | {"step": 200.0}, "jax": cell | {"step": 100.0}}
    path.write_text(json.dumps({"gpt": peers, "hierarchical": peers}))

    done = run_hierarchical("--reuse", path, "--json", path)
    assert done.returncode == 0, done.stderr
    stored = json.loads(path.read_text())
    assert f"geometric mean {100 / stored['hierarchical']['symgraph']['step']:.2f} over 1 of 1" in done.stdout
    assert stored["gpt"] == peers and stored["hierarchical"]["jax"] == peers["jax"]

    stored["hierarchical"]["jax"]["digest"][-1][0] *= 1.05
    path.write_text(json.dumps(stored))
    done = run_hierarchical("--reuse", path)
    assert done.returncode == 1 and "symgraph on hierarchical: WRONG RESULT" in done.stderr


@pytest.mark.parametrize("module", ["models", "more_models"])
def test_every_model_gives_a_graph(module, monkeypatch):
    """Compiling them all takes minutes, so this stops at the formula."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    symgraph.config.floatX = "float32"
    adapter = importlib.import_module("model_engines").ModelGraph("symgraph")
    for model in importlib.import_module(module).WORKLOADS.values():
        work = model(np.random.default_rng(0))
        output = work.formula(adapter, **adapter.placeholders(work.params | work.data | work.state))
        output = output[0] if work.job == "update" else output
        assert output.dtype == next(iter(work.params.values())).dtype, model.__name__


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_attention_is_checked_and_measured():
    done = script("attention_memory.py", "--length=96")
    assert done.returncode == 0 and "attention over 96 positions" in done.stdout, done.stderr
