"""What gets printed: variables, nodes, graphs and compiled functions, brought to one form."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from symgraph.backends.interface import KernelInfo
from symgraph.gradient import expand_gradients
from symgraph.graph import Apply, Constant, Graph, Variable, leaves


class Printable(NamedTuple):
    graph: Graph
    # For a compiled function: what each output is, and the steps that it runs natively or on the host.
    labels: Sequence[str] = ()
    kernels: Sequence[KernelInfo] = ()

    def kernels_by_node(self) -> dict[Apply, list[KernelInfo]]:
        """A cheap node may be recomputed in several kernels."""
        found: dict[Apply, list[KernelInfo]] = {}
        for kernel in self.kernels:
            for node in dict.fromkeys(kernel.nodes):
                found.setdefault(node, []).append(kernel)
        return found


def printable(subject: Any) -> Printable:
    """`subject` as a graph, with its gradients spelled out."""
    if hasattr(subject, "kernels") and hasattr(subject, "output_labels"):
        kernels = subject.kernels()
        all_on_numpy = all(kernel.place == "host" for kernel in kernels)
        return Printable(subject.graph, subject.output_labels, () if all_on_numpy else kernels)
    if not isinstance(subject, Graph):
        outputs = _variables_in(subject)
        subject = Graph([variable for variable in leaves(outputs) if not isinstance(variable, Constant)], outputs)
    return Printable(expand_gradients(subject, None))


def _variables_in(subject: Any) -> list[Variable]:
    if isinstance(subject, Variable):
        return [subject]
    if isinstance(subject, Apply):
        return list(subject.outputs)
    if isinstance(subject, Mapping):
        subject = subject.values()
    if isinstance(subject, str) or hasattr(subject, "dtype") or not isinstance(subject, Iterable):
        raise TypeError(f"Expected variables or a compiled function to print, but got {subject!r:.80}.")
    return [variable for item in subject for variable in _variables_in(item)]


def one_line(text: str) -> str:
    """A user's text with line breaks and other control characters spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
