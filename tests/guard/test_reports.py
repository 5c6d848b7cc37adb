"""The report as text, as data, as a page and as a bundle."""

import json
import os
import pickle
import pty
import subprocess
import sys
import zipfile
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph.cli import main
from symgraph.guard import BundleError, replay_bundle
from symgraph.printing.svg import HIGHLIGHT

SAMPLE = Path(__file__).parent / "bundle-format-1.zip"


@pytest.fixture
def step():
    w, x = symgraph.shared(np.ones(3, "float32"), name="w"), T.fvector("x")
    cost = T.log(w * x).sum()
    return symgraph.function([x], cost, updates=[(w, w - T.grad(cost, w))], name="train")


@pytest.fixture
def report(step, report_of):
    return report_of(step, np.array([1, -2, 3], "float32"))


def test_data(report):
    (summary,) = report.inputs
    assert (summary.shape, summary.index, summary.value, summary.minimum, summary.maximum) == ((3,), (1,), -2, -2, 3)
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (data["kind"], data["phase"], data["filename"], data["call_number"]) == ("nan", "forward", __file__, 1)


def test_the_error_survives_pickling_without_the_users_data(report, tmp_path):
    error = pickle.loads(pickle.dumps(symgraph.NanGuardError(report)))
    assert isinstance(error, AssertionError) and str(error) == str(report) and error.report == report
    with pytest.raises(ValueError, match="nanguard.dump"):
        error.report.save(tmp_path / "call.zip")


def test_the_text_is_bounded_and_names_stay_text(report_of):
    name = "<script>\n\x1b[2J" + "é" * 500
    inputs = [T.fvector(name) for _ in range(80)]

    def deep(levels):
        return deep(levels - 1) if levels else T.log(T.concatenate([x - 1 for x in inputs]).prod() - 5)

    report = report_of(symgraph.function(inputs, [deep(30) * k for k in range(40)]), *np.ones((80, 2), "float32"))
    assert "\x1b" not in str(report) and max(map(len, str(report).splitlines())) < 200

    class Tags(HTMLParser):
        seen = set()

        def handle_starttag(self, tag, attributes):
            self.seen.update([tag, *(key for key, _ in attributes)])

    Tags().feed(report_of(symgraph.function(inputs[:1], inputs[0] * 2), [np.nan]).to_html())
    assert "svg" in Tags.seen and not Tags.seen & {"script", "src", "href"}


def test_the_underline_counts_characters(report_of):
    x = T.fvector("x")
    π = 1 + T.sqrt(x)
    lines = str(report_of(symgraph.function([x], π), [-1])).splitlines()
    assert "".join(c for c, mark in zip(lines[3], lines[4], strict=False) if mark == "^") == "T.sqrt(x)"


def test_the_users_call_shows_through_a_library(report_of, tmp_path):
    library = tmp_path / "site-packages" / "layers.py"
    library.parent.mkdir()
    library.write_text("def a(x):\n    return b(x)\ndef b(x, n=6):\n    return b(x, n - 1) if n else x ** 0.5\n")
    scope = {}
    exec(compile(library.read_text(), str(library), "exec"), scope)
    x = T.fvector("x")
    out = scope["a"](x)
    text = str(report_of(symgraph.function([x], out), [-1]))
    assert "layers.py:4 in b" in text and "layers.py:2 in a" in text and 'out = scope["a"](x)' in text


def test_an_uncaught_error_is_coloured_on_a_terminal_only(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import symgraph, symgraph.tensor as T\nx = T.vector()\nsymgraph.function([x], T.log(x))([-7])")
    environment = {**os.environ, "SYMGRAPH_FLAGS": "mode=nanguard,cc=", "TERM": "xterm", "NO_COLOR": ""}
    ours, theirs = pty.openpty()
    child = subprocess.Popen([sys.executable, script], stderr=theirs, env=environment)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal:
        while b"Try" not in shown:
            shown += terminal.read(4096)
        child.wait()
    assert b"\x1b[1;36mWhy" in shown


def test_a_bundle_holds_the_call_as_it_was(step, report_of, tmp_path):
    batch = np.array([1, -2, 3], "float32")
    report = report_of(step, batch)
    batch[:] = 1
    step(batch)
    report.save(tmp_path / "call.zip")
    assert str(replay_bundle(tmp_path / "call.zip")) == str(report)
    assert [path.name for path in tmp_path.iterdir()] == ["call.zip"]


def test_dump_is_written_only_when_asked_for(report_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = T.fvector("x")
    report_of(symgraph.function([x], T.log(x)), [-1])
    assert not list(tmp_path.iterdir())
    symgraph.config.nanguard.dump = "dumps"
    report = report_of(symgraph.function([x], T.log(x), name="../a b"), [-1])
    assert [Path(report.bundle)] == list((tmp_path / "dumps").iterdir()) and report.bundle in str(report)
    symgraph.config.nanguard.dump = report.bundle
    assert "could not be saved" in str(report_of(symgraph.function([x], T.log(x)), [-1]))


def test_the_command_replays_a_stored_bundle(capsys, tmp_path):
    assert main(["replay", str(SAMPLE), "--html", str(tmp_path / "page.html")]) == 0
    text = capsys.readouterr().out
    assert "rnn.py:10 in cell, scan step 12" in text and "about 1000 times per step" in text
    assert f'rx="6" fill="{HIGHLIGHT}"' in (tmp_path / "page.html").read_text()


def test_a_stored_bundle_keeps_its_scope():
    report = replay_bundle(SAMPLE.with_name("bundle-format-2.zip"))
    assert (report.scope, report.repetition) == ("stack", "pass 3 of 3 through this code")


def rewritten(change):
    def damage(source, target):
        with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
            manifest = json.loads(old.read("manifest.json"))
            change(manifest)
            new.writestr("manifest.json", json.dumps(manifest))
            for name in old.namelist()[1:]:
                new.writestr(name, old.read(name))

    return damage


def flip_last_number(source, target):
    data = bytearray(source.read_bytes())
    data[data.index(b"PK\x01\x02") - 1] ^= 1
    target.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda source, target: None, "No such file"),
        (lambda source, target: target.write_bytes(b""), "is damaged"),
        (lambda source, target: target.write_bytes(source.read_bytes()[:-200]), "is damaged"),
        (flip_last_number, "CRC"),
        (rewritten(lambda manifest: manifest.update(version=99)), "Use a newer one"),
        (rewritten(lambda manifest: manifest.update(format="other")), "not a guard bundle"),
        (rewritten(lambda manifest: manifest["arguments"].pop()), "is damaged"),
        (rewritten(lambda manifest: manifest.update(updates=[[0, 99]])), "is damaged"),
        (rewritten(lambda manifest: manifest["report"].update(why=3)), "is damaged"),
    ],
)
def test_a_damaged_bundle_gives_a_clear_error(damage, words, report, tmp_path, capsys):
    report.save(tmp_path / "good.zip")
    damage(tmp_path / "good.zip", tmp_path / "bad.zip")
    assert main(["replay", str(tmp_path / "bad.zip")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line and "bad.zip" in line
    with pytest.raises((BundleError, FileNotFoundError)):
        replay_bundle(tmp_path / "bad.zip")


@pytest.mark.parametrize(("mask", "is_remarked"), [([1, 0, 0], True), ([1, 0, 1], False)])
def test_a_mask_is_remarked_on_only_if_it_covers_every_bad_element(mask, is_remarked, report_of):
    x, kept = T.fvector("x"), T.fvector("kept")
    report = report_of(symgraph.function([x, kept], (x * kept).sum()), [1, np.nan, np.nan], mask)
    assert ("does not remove it" in str(report)) == is_remarked


def test_a_written_infinity_that_wins_a_max_is_explained(report_of):
    x, kept = T.fmatrix("x"), T.bmatrix("kept")
    scores = T.switch(kept, x, -np.inf)
    report = report_of(symgraph.function([x, kept], scores.max(axis=1)), np.ones((2, 2), "float32"), [[1, 0], [0, 0]])
    assert "kept[1, 0] is 0" in str(report) and "All of scores[1, :] is masked" in str(report)


@pytest.mark.parametrize("share", [lambda x: T.exp(x) / (1 + T.exp(x)), lambda x: x / T.sqrt(x**2 + 1e-20)])
def test_a_quotient_of_exactly_one_is_traced_to_the_term_that_was_lost(report_of, share):
    x = T.dvector("x")
    with symgraph.config.change_flags(optimizer="None"):
        report = report_of(symgraph.function([x], T.log(1 - share(x))), [50])
    assert "too small to change a float64" in report.why[-1]


def test_remedies_are_tried_on_a_line_that_unpacks_its_operands(report_of):
    x = T.dvector("x")
    sides, alone = [-1, x], [x]
    report = report_of(symgraph.function([x], T.switch(x > 0, *sides)), [np.nan])
    assert "unexplained" not in report.causes and report.remedies
    report = report_of(symgraph.function([x], T.grad(T.std(*alone), x)), [1, 1])
    assert "unexplained" not in report.causes and report.remedies


def test_an_empty_slice_gets_advice(report_of):
    x = T.dmatrix("x")
    report = report_of(symgraph.function([x], x[::2, 1:].var(axis=1)), np.ones((2, 1)))
    assert "empty" in report.causes and "unexplained" not in report.causes and report.remedies


def test_float64_rounding_is_found_without_a_wider_replay(report_of):
    x = T.dvector("x")
    report = report_of(symgraph.function([x], T.log((x + np.float64(1e-20)) - x)), [1])
    assert "too small to change a float64" in report.why[-1] and "Replayed in float64" not in str(report)
