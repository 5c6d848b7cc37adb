"""The examples learn, at a small size."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture
def example(monkeypatch, capsys):
    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        printed = capsys.readouterr().out
        return float(re.search(r"([\d.]+)%", printed)[1]), printed

    return run_example


def test_convnet(example):
    accuracy, _ = example("convnet.py", "--epochs", "4", "--channels", "8")
    assert accuracy > 85


def test_addition(example):
    exactly_right, _ = example("addition.py", "--steps", "500", "--digits", "3", "--width", "32")
    assert exactly_right > 90


def test_embedding_and_its_empty_batch(example):
    same_disease, printed = example("embedding.py", "--steps", "50")
    assert same_disease > 90
    for words in ("'store_gradients', call 51", "T.mean(pair_loss)", "empty", "'left'"):
        assert words in printed
