import os
import subprocess
import sys

import numpy as np
import pytest

import symgraph
import symgraph.tensor as T
from symgraph.distributed import DistributedError, all_reduce, broadcast
from symgraph.distributed.collectives import AllReduce
from symgraph.distributed.packing import messages_for
from symgraph.graph import Graph
from symgraph.mpi.launch import core_share
from symgraph.mpi.signatures import graph_signature


def python(code, **variables):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True)


def test_one_process_needs_no_mpi():
    done = python("import sys, symgraph.distributed as d; print(d.rank(), d.size(), 'mpi4py' in sys.modules)")
    assert done.stdout == "0 1 False\n", done.stderr


def test_a_launched_rank_without_mpi4py_does_not_train_alone():
    done = python("import sys; sys.modules['mpi4py'] = None; import symgraph.distributed", PMI_SIZE="2")
    assert "Install symgraph[mpi]" in done.stderr


@pytest.mark.parametrize("op", ["sum", "mean", "max"])
def test_all_reduce_of_one_rank_is_its_input(op):
    x = T.dvector("x")
    results = all_reduce((x**2, 3.0), op)
    assert isinstance(results, tuple) and all_reduce([], op) == []
    f = symgraph.function([x], [*results, T.grad(results[0].sum(), x)], mode="fast_compile")
    assert [result.tolist() for result in f([1, 2])] == [[1, 4], 3, [2, 4]]


def test_bad_arguments():
    with pytest.raises(ValueError, match="'sum', 'mean', 'max', not 'min'"):
        all_reduce(T.dvector(), "min")
    with pytest.raises(TypeError, match="'x' is not one"):
        broadcast([T.dvector("x")])
    with pytest.raises(ValueError, match="from 0 to 0, not 1"):
        broadcast(symgraph.shared(np.ones(2)), root=1)


def test_a_graph_from_a_job_of_another_size_is_refused():
    x = T.dvector("x")
    with pytest.raises(DistributedError, match="built for 2 ranks, and the job has 1"):
        symgraph.function([x], AllReduce("sum", 2)(x), mode="fast_compile")([1.0])


def test_one_message_for_each_dtype():
    messages = messages_for(["float32", "int64", "float32"], [(2, 3), (), (4,)])
    assert [(message.dtype, message.length) for message in messages] == [("float32", 10), ("int64", 1)]


def test_graphs_may_differ_in_names_and_constants_but_not_in_ops_or_wiring():
    def signature(formula, name="x"):
        x, y = T.dvector(name), T.dvector()
        return graph_signature(Graph([x, y], [formula(x, y)]))

    shards = [lambda x, y, n=n: (x * (n / 3) - y**n)[n::4] + x[n] for n in (0, 1, 2, 300)]
    assert len({signature(shard, str(shard)) for shard in shards}) == 1
    assert len({signature(f) for f in (lambda x, y: x - y, lambda x, y: y - x, lambda x, y: x + y)}) == 3


def test_core_share():
    everything, left, right = set(range(8)), set(range(4)), set(range(4, 8))
    assert core_share(everything, [everything] * 2, np.inf) == 4
    assert core_share(left, [left, left, right], np.inf) == 2
    assert core_share(right, [left, left, right], np.inf) == 4
    assert core_share(everything, [everything] * 2, 4.0) == 2
    assert core_share(everything, [everything] * 16, np.inf) == 1
