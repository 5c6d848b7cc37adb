"""The verifier rejects what a faulty transformation would leave."""

from dataclasses import replace

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph.backends.loops.ir import Kernel, LoopNest, Reduction, Store
from symgraph.backends.loops.values import Axis, Buffer, Load
from symgraph.backends.loops.verify import MalformedProgram, verify
from symgraph.graph.dtypes import FLOAT64

ROW, COLUMN = Axis(4), Axis(5)
HERE = 5 * ROW.expr + COLUMN.expr
X, MIDDLE, Y = (Buffer(FLOAT64, 20, role) for role in ("input", "temporary", "result"))


def copy(target, source, at=HERE):
    return LoopNest((ROW, COLUMN), (Store(Load(target, HERE), Load(source, at)),), ROW)


FIRST, BACKWARDS = copy(MIDDLE, X), copy(Y, MIDDLE, 19 - HERE)
COLUMN_SUMS = Reduction(Load(MIDDLE, COLUMN.expr), Load(X, HERE), "sum", frozenset([ROW]))
FAULTS = {
    "touches elements 1 to 20 of 20": [copy(Y, X, HERE + 1)],
    "nothing has written": [copy(Y, MIDDLE)],
    "a loop that it is not in": [copy(Y, X, Axis(3).expr)],
    "an axis that it does not have": [replace(FIRST, row=Axis(4))],
    "must run in order": [replace(FIRST, ordered=frozenset([ROW]))],
    "what another row writes": [FIRST, BACKWARDS],
    "rows in a kernel of": [FIRST, replace(copy(Y, MIDDLE), row=COLUMN)],
    "a sum over all the rows": [replace(FIRST, statements=(COLUMN_SUMS,)), copy(Y, MIDDLE, COLUMN.expr)],
}


@pytest.fixture
def sizes(modules):
    x = T.dvector("x")
    symgraph.function([x], x + 1)(np.ones(2))
    return modules[0].program.sizes


@pytest.mark.parametrize("problem", FAULTS)
def test_a_fault_is_named(sizes, problem):
    verify(sizes, [Kernel([FIRST, copy(Y, MIDDLE)]), Kernel([BACKWARDS])])
    with pytest.raises(MalformedProgram, match=problem):
        verify(sizes, [Kernel(FAULTS[problem])])
