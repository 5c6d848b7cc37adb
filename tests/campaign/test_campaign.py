"""A slice of each part of the campaign, and planted faults that show that each comparison can fail."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from campaign import parts
from campaign.programs import STEPS

from symgraph import config
from symgraph.backends.loops import arithmetic
from symgraph.backends.plan import segment
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.scalar.arithmetic import add, sub
from symgraph.ops.scalar.logic import isnan, switch
from symgraph.ops.scalar.transcendental import log
from symgraph.rewrites import pipeline
from symgraph.rewrites.engine import rule

pytestmark = pytest.mark.filterwarnings("ignore::symgraph.guard.NanGuardWarning")


def run(part, seeds):
    tally = Counter()
    with np.errstate(all="ignore"):
        part(seeds, STEPS, tally)
    assert tally["calls"] >= len(seeds)


@pytest.mark.parametrize(
    ("part", "count"), [(parts.rewrites, 150), (parts.values, 24), (parts.shapes, 4), (parts.verdicts, 6)]
)
def test_slice(part, count):
    run(part, range(count))


@pytest.mark.cuda
def test_slice_on_the_gpu():
    config.device = "cuda"
    run(parts.values, range(4))


@pytest.mark.parametrize(
    "spoil", [lambda y: y * (1 + 2**-12), lambda y: switch(isnan(y), 0, y)], ids=["inexact", "hides NaN"]
)
def test_a_wrong_rule_is_found(spoil, monkeypatch):
    unmatched = Elemwise(replace(log.scalar))

    @rule(tags=())
    def wrong(node, context):
        is_log = isinstance(node.op, Elemwise) and node.op.scalar is log.scalar
        return [spoil(unmatched(*node.inputs))] if is_log else None

    monkeypatch.setattr(pipeline, "SPECIAL_RULES", [wrong])
    with pytest.raises(AssertionError, match=", not "):
        run(parts.rewrites, range(40))


def test_a_wrong_kernel_is_found(monkeypatch):
    mapped = arithmetic._mapped
    monkeypatch.setattr(arithmetic, "_mapped", lambda site, op, *rest: mapped(site, add if op == sub else op, *rest))
    with pytest.raises(AssertionError, match=", not "):
        run(parts.values, range(6))


def test_a_blind_guard_is_found(monkeypatch):
    add_watches = segment.add_watches

    def blind(program, strict):
        add_watches(program, strict)
        program.body = []

    monkeypatch.setattr(segment, "add_watches", blind)
    with pytest.raises(AssertionError, match="native: None"):
        run(parts.verdicts, range(1, 4))
