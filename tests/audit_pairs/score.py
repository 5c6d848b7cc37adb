"""Score the audit on pairs of a faulty program and its corrected version: `python tests/audit_pairs/score.py [-v]`.

A program is a function of `(p, fixed)`, where `p` makes inputs with their ranges. It returns its outputs, and enters
any updates in `p.updates`. The audit is to name a line marked `# culprit` if `fixed` is false, and nothing otherwise.
The programs, their ranges and their labels are model-written.

`score.py files` scores the programs in tests/casebook that have `RANGES`, by the first function that each compiles.
They have no corrected versions.
"""

import inspect
import runpy
import sys
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import symgraph
import symgraph.tensor as T
from symgraph.graph import leaves

SETS = sorted(path.stem for path in Path(__file__).parent.glob("*.py") if path.name != "score.py")


class Program:
    def __init__(self):
        self.ranges, self.updates = {}, {}

    def input(self, rank, lo, hi, dtype="float32"):
        variable = T.TensorType(dtype, (False,) * rank)()
        self.ranges[variable] = lo, hi
        return variable

    def weights(self, shape, bound=None, dtype="float32"):
        """A shared variable of small random values. With no bound it has no range."""
        variable = symgraph.shared(np.random.default_rng(len(self.ranges)).uniform(-0.5, 0.5, shape).astype(dtype))
        if bound is not None:
            self.ranges[variable] = -bound, bound
        return variable

    def state(self, shape=(), value=0, dtype="float32"):
        return symgraph.shared(np.full(shape, value, dtype))


class Result(NamedTuple):
    name: str
    found: list  # the findings on a culprit line
    others: list
    false: list  # the findings for the corrected program


def programs(set_name):
    names = runpy.run_path(str(Path(__file__).with_name(f"{set_name}.py")))
    return [f for f in names.values() if inspect.isfunction(f) and "fixed" in inspect.signature(f).parameters]


def findings(program, fixed, **options):
    with symgraph.config.change_flags(floatX="float32"):
        p = Program()
        outputs = program(p, fixed)
        return symgraph.audit(outputs, updates=p.updates, ranges=p.ranges, **options)


def judge(program, **options):
    lines, first = inspect.getsourcelines(program)
    culprits = [n for n, line in enumerate(lines, first) if line.rstrip().endswith("# culprit")]
    faulty = findings(program, False, **options)
    found = [finding for finding in faulty if finding.lineno in culprits]
    return Result(program.__name__, found, [f for f in faulty if f not in found], findings(program, True, **options))


class Audited(Exception):
    pass


def judge_file(path, **options):
    case = runpy.run_path(str(path))

    def audit_instead(inputs, outputs=(), updates=(), **ignored):
        results = [*(outputs if isinstance(outputs, list | tuple) else [outputs]), *dict(updates).values()]
        ranges = {v: case["RANGES"][v.name] for v in leaves(results) if v.name in case["RANGES"]}
        raise Audited(symgraph.audit(outputs, updates=updates, ranges=ranges, **options))

    with symgraph.config.change_flags(floatX="float32"), mock.patch.object(symgraph, "function", audit_instead):
        try:
            case["run"]()
        except Audited as audited:
            (listed,) = audited.args
    lines = path.read_text().splitlines()
    found = [f for f in listed if f.filename == str(path) and lines[f.lineno - 1].endswith("# culprit")]
    return Result(path.stem, found, [f for f in listed if f not in found], [])


def files():
    paths = sorted(Path(__file__).resolve().parents[1].glob("casebook/*/*.py"))
    return [path for path in paths if "\nRANGES" in (text := path.read_text()) and "# culprit" in text]


def summary(results):
    confirmed = sum(any(finding.witness for finding in result.found) for result in results)
    return (
        f"{sum(bool(result.found) for result in results)} of {len(results)} lines found, {confirmed} with a witness; "
        f"{sum(len(result.others) for result in results)} findings on other lines; "
        f"{sum(len(result.false) for result in results)} in the corrected programs"
    )


if __name__ == "__main__":
    options = {"search": False} if "--no-search" in sys.argv else {}
    for name in [name for name in [*SETS, "files"] if name in sys.argv] or SETS:
        start = time.process_time()
        score, cases = (judge_file, files()) if name == "files" else (judge, programs(name))
        results = [score(case, **options) for case in cases]
        for result in results if "-v" in sys.argv else ():
            notes = [] if result.found else ["missed"]
            notes += ["no witness"] * (bool(result.found) and not any(finding.witness for finding in result.found))
            notes += [f"other: {finding}" for finding in result.others] + [f"false: {f}" for f in result.false]
            print(*(f"{result.name}: {note}\n" for note in notes), sep="", end="")
        print(f"{name}: {summary(results)}; {time.process_time() - start:.1f} s of CPU")
