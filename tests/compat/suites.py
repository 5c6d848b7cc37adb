"""Run Lasagne's (0.1 or master) or Keras 2.2.4's own tests on symgraph. `make suites` runs the releases.

    python tests/compat/suites.py {lasagne,keras} RELEASE [--only WORD...] [-- PYTEST_ARGS]

The tests get what `symgraph run` restores. The exit status is 0 if every failure is one that is explained below.
"""

import argparse
import collections
import functools
import os
import re
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pytest

import symgraph
from symgraph.compat import install, libraries, restoring
from symgraph.compat.patches import Patches

# The other files download data, open sockets or start worker processes.
KERAS_FILES = """
    activations constraints initializers losses metrics optimizers regularizers backend/backend
    layers/advanced_activations layers/core layers/embeddings layers/local layers/merge layers/noise
    layers/normalization layers/pooling layers/convolutional layers/recurrent layers/wrappers
""".split()

# A pattern for the test's name and its error, and the reason.
EXPLAINED = {
    r"backend_test.*'NoneType' object has no attribute": "the test calls the TensorFlow back end, which is absent",
    r"test_min_max_norm.*truth value of an empty array": "the test takes the truth of an empty NumPy array",
    r"test_selu.*relative difference among violations: 1\.\d+e-07": "1 ulp of float32 is above the test's rtol of 1e-7",
}


class Tally:
    """Seeds every test alike, and keeps one outcome for each."""

    def __init__(self):
        self.outcomes = {}

    def pytest_runtest_setup(self):
        np.random.seed(0)

    def pytest_collectreport(self, report):
        if not report.passed:
            self.outcomes[report.nodeid] = report

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.outcomes[report.nodeid] = report

    def summarize(self):
        """Print the counts, and return how many failures have no explanation."""
        files, reasons = collections.defaultdict(collections.Counter), collections.Counter()
        for name, report in self.outcomes.items():
            files[name.partition("::")[0]][report.outcome] += 1
            if report.failed:
                text = f"{name} {report.longreprtext}"
                known = (why for pattern, why in EXPLAINED.items() if re.search(pattern, text, re.DOTALL))
                reasons[next(known, f"UNEXPLAINED: {name}")] += 1
        print(f"\n{'passed':>7}{'failed':>7}{'skipped':>8}")
        for name, count in [*files.items(), ("in all", sum(files.values(), collections.Counter()))]:
            print(f"{count['passed']:7}{count['failed']:7}{count['skipped']:8}  {name}")
        for reason, count in reasons.most_common():
            print(f"{count:14}  {reason}")
        return sum(reason.startswith("UNEXPLAINED") for reason in reasons)


class DirectCalls:
    """Lets tests call their own fixtures as plain functions, as pytest 3 did."""

    def __init__(self, patches):
        self.plain = {}
        patches.wrap(pytest, "fixture", self.remember)

    def remember(self, fixture, function=None, **options):
        if function is None:
            return functools.partial(self.remember, fixture, **options)
        made = fixture(function, **options)
        self.plain[id(made)] = function
        return made

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item):
        # Fixtures are registered by now, so the plain functions can return.
        for owner in [item.module, *getattr(item.cls, "__mro__", ())]:
            for name, value in list(vars(owner).items()):
                if id(value) in self.plain:
                    setattr(owner, name, self.plain[id(value)])
        yield


def prepare_lasagne(root, patches):
    symgraph.config.floatX = "float64"
    # The tests' own reference convolution indexes an array with a list of slices, which NumPy now refuses.
    path = root / "lasagne/tests/layers/test_conv.py"
    path.write_text(re.sub(r"output\[(slices|\[slice\(.*\])\]", r"output[tuple(\1)]", path.read_text()))
    files = [path for path in sorted(root.glob("lasagne/tests/**/test_*.py")) if path.name != "test_examples.py"]
    return files, [DirectCalls(patches)]


def prepare_keras(root, patches):
    symgraph.config.floatX = "float32"
    os.environ.update(KERAS_BACKEND="theano", KERAS_HOME=str(root))
    return [root / f"tests/keras/{name}_test.py" for name in KERAS_FILES], []


def main(argv):
    split = argv.index("--") if "--" in argv else len(argv)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("library", choices=("lasagne", "keras"))
    parser.add_argument("release", help="the source release, a .tar.gz, or a checkout")
    parser.add_argument("--only", metavar="WORD", nargs="+", default=[""], help="files with a WORD in their path")
    args = parser.parse_args(argv[:split])

    with tempfile.TemporaryDirectory() as scratch, Patches() as patches:
        if os.path.isdir(args.release):
            shutil.copytree(args.release, Path(scratch, "checkout"), ignore=shutil.ignore_patterns(".git"))
        else:
            with tarfile.open(args.release) as release:
                release.extraction_filter = getattr(tarfile, "data_filter", None)  # new in Python 3.11.4
                release.extractall(scratch)
        (root,) = Path(scratch).resolve().iterdir()
        sys.path.insert(0, str(root))
        os.environ["THEANORC"] = ""
        install()
        restoring.restore_all(patches)
        libraries.restore_on_import(patches)
        files, plugins = {"lasagne": prepare_lasagne, "keras": prepare_keras}[args.library](root, patches)
        files = [str(path) for path in files if any(word in str(path.relative_to(root)) for word in args.only)]
        if not files:
            parser.error("--only matches no file")

        tests = next(root.rglob("tests"))  # the conftest.py above it is for a pytest that has gone
        np.random.seed(0)  # some cases are drawn while they are collected
        tally = Tally()
        options = ["-c", os.devnull, "--rootdir", str(root), "--confcutdir", str(tests), "-p", "no:cacheprovider"]
        options += ["-q", "--tb=line", "-rN", "--disable-warnings", "--continue-on-collection-errors"]
        status = pytest.main([*options, *files, *argv[split + 1 :]], plugins=[tally, *plugins])
    unexplained = tally.summarize()
    return int(unexplained > 0 or status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
