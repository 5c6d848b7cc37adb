"""The language model of `examples/`, at a tiny size."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T

PATH = Path(__file__).resolve().parents[2] / "examples" / "language_model.py"


def numpy_loss(weights, heads, tokens, counts):
    """GPT-2 in float64, one sequence, head and position at a time."""
    w = {name: value.astype("float64") for name, value in weights.items()}

    def norm(x, name):
        return (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]

    def linear(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    total = 0.0
    for row, weight in zip(tokens, counts, strict=True):
        x = w["wte.weight"][row[:-1]] + w["wpe.weight"][: len(row) - 1]
        for layer in (f"h.{k}" for k in range(sum(name.endswith("ln_1.bias") for name in w))):
            query, key, value = np.split(linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn"), 3, axis=1)
            mixed = np.zeros_like(x)
            for head in np.split(np.arange(x.shape[1]), heads):
                for t in range(len(x)):
                    shares = np.exp(key[: t + 1, head] @ query[t, head] / np.sqrt(len(head)))
                    mixed[t, head] = shares @ value[: t + 1, head] / shares.sum()
            x = x + linear(mixed, f"{layer}.attn.c_proj")
            u = linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
            x = x + linear(u / (1 + np.exp(-np.sqrt(8 / np.pi) * (u + 0.044715 * u**3))), f"{layer}.mlp.c_proj")
        logits = norm(x, "ln_f") @ w["wte.weight"].T
        total += weight @ (np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(x)), row[1:]])
    return total / counts.sum()


def test_the_loss_is_that_of_a_numpy_forward_pass():
    symgraph.config.floatX, symgraph.config.cc = "float32", ""
    example, rng = runpy.run_path(str(PATH)), np.random.default_rng(0)
    shapes = {name: value.shape for name, value in example["random_weights"](rng, 2, 12, 20, 9).items()}
    weights = {name: rng.normal(0, 0.5, shape).astype("float32") for name, shape in shapes.items()}
    tokens, counts = T.imatrix(), T.matrix()
    loss = symgraph.function([tokens, counts], example["GPT2"](weights, 3).loss(tokens, counts))
    data = rng.integers(20, size=(2, 8), dtype="int32"), rng.random((2, 7), "float32")
    np.testing.assert_allclose(loss(*data), numpy_loss(weights, 3, *data), rtol=1e-5)


@pytest.mark.parametrize("precision", ["float32", pytest.param("float16", marks=pytest.mark.slow)])
def test_it_learns_and_its_empty_batch_is_explained(precision, monkeypatch, capsys):
    if precision != "float32":
        symgraph.config.cc = ""
    monkeypatch.setattr("sys.argv", [PATH.name, "--tiny", "--rate", "3e-3", "--precision", precision])
    runpy.run_path(str(PATH), run_name="__main__")
    printed = capsys.readouterr().out
    losses = [float(line.split()[-1]) for line in printed.splitlines() if line.startswith("step ")]
    assert abs(losses[0] - np.log(256)) < 0.1 and losses[-1] < 4.2
    for words in ("'train', call 21", "scope head", "/ counts.sum()", "'counts' is all zeros"):
        assert words in printed
