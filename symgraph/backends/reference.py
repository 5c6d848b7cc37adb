"""The NumPy back end: runs a graph node by node."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from symgraph.backends.interface import KernelInfo, Options, Watched
from symgraph.backends.watching import HostWatch
from symgraph.graph import Apply, Graph, evaluate_graph, evaluate_node
from symgraph.ops.branch import Branch
from symgraph.ops.scan import Scan


class Interpreter:
    """The `Executable` that needs no compiler."""

    is_interpreted = True

    def __init__(self, graph: Graph, options: Options) -> None:
        self.graph, self.options = graph, options
        self._seconds: dict[Apply, float] = defaultdict(float)
        self._bytes: dict[Apply, int] = defaultdict(int)

    def run(self, arguments: Sequence[np.ndarray]) -> tuple[list[np.ndarray], Watched | None]:
        watch = None if self.options.watch == "off" else HostWatch(strict=self.options.watch == "strict")

        def evaluate(node: Apply, values: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
            op, start = node.op, time.perf_counter()
            results: Sequence[np.ndarray]
            if isinstance(op, Scan):
                op.check_steps(node, [value.shape for value in values], int(values[0]))
                results = op.run(node, values, lambda step_values: evaluate_graph(op.body, step_values, evaluate))
            elif isinstance(op, Branch):
                results = evaluate_graph(op.if_true if values[0] else op.if_false, values[1:], evaluate)
            else:
                results = evaluate_node(node, values) if watch is None else watch.evaluate(node, values)
            if watch is not None:
                watch.see(node, values, results)
            if self.options.profile:
                self._seconds[node] += time.perf_counter() - start
                self._bytes[node] = sum(result.nbytes for result in results)
            return results

        values = evaluate_graph(self.graph, [np.asarray(argument) for argument in arguments], evaluate)
        outputs = [np.array(value, order="C") for value in values]
        return outputs, None if watch is None else watch.verdict(outputs)

    def shortcut(self) -> None:
        return None

    def kernels(self) -> list[KernelInfo]:
        return [KernelInfo(str(n.op), "host", [n], self._seconds[n], self._bytes[n]) for n in self.graph.nodes]

    def source(self) -> str:
        return ""
