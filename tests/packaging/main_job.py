"""What an installed symgraph is for: train, pickle, stop at a NaN and replay it, draw, and run each command.

Run it in an empty folder. It prints the back end that it used, and fails if anything is wrong.
"""

import contextlib
import io
import pickle
from pathlib import Path

import numpy as np

import symgraph
import symgraph.tensor as T
from symgraph.cli import main


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(words)
    return printed.getvalue()


rng = np.random.default_rng(0)
features = rng.normal(size=(200, 5))
labels = (features @ rng.normal(size=(5, 3))).argmax(axis=1)

x, y = T.dmatrix("x"), T.lvector("y")
w = symgraph.shared(np.zeros((5, 3)), "w")
noise = T.shared_randomstreams.RandomStreams(seed=1).normal(x.shape, std=0.01, dtype="float64")
loss = -T.log(T.nnet.softmax((x + noise) @ w))[T.arange(y.shape[0]), y].mean()
train = symgraph.function([x, y], loss, updates={w: w - symgraph.grad(loss, w)}, mode="nanguard")
losses = [train(features, labels) for _ in range(100)]
assert np.isclose(losses[0], np.log(3)) and losses[-1] < 0.3, losses
assert pickle.loads(pickle.dumps(train))(features, labels) < 0.3

totals, _ = symgraph.scan(lambda row, total: total + row, x, T.zeros_like(x[0]))
assert np.allclose(symgraph.function([x], totals)(features), features.cumsum(axis=0))

try:
    symgraph.function([x], T.sqrt(x).sum(), mode="nanguard")(features)
except symgraph.NanGuardError as error:
    report = error.report
assert "T.sqrt(x)" in str(report) and "<html" in report.to_html()
report.save("trip.zip")
assert "T.sqrt(x)" in command("replay", "trip.zip", "--html", "trip.html")

symgraph.pydotprint(loss, "loss.svg", print_output_file=False)
assert "<svg" in Path("loss.svg").read_text(encoding="utf-8")
assert symgraph.to_networkx(loss).number_of_nodes() > 3
assert symgraph.latex(T.exp(T.dscalar("z"))) == "e^{z}"

Path("old.py").write_text("import theano.tensor as T\nprint 'seven halves:', T.constant(7).eval(), 7 / 2\n", "utf-8")
assert command("run", "--python2", "old.py") == "seven halves: 7 3\n"
assert "a training step is right" in command("doctor")
assert "entries" in command("cache")

print("C" if train.source() else "NumPy")
