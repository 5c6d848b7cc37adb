"""Random programs as compiled functions."""

import numpy as np

import symgraph
from symgraph.backends.interface import Options
from symgraph.backends.reference import Interpreter
from symgraph.graph import Graph, SharedVariable


class Joined:
    """Several programs as one function, since starting a compiler costs more than compiling."""

    def __init__(self, programs, mode):
        variables = [source.variable for program in programs for source in program.sources]
        self.inputs = [variable for variable in variables if not isinstance(variable, SharedVariable)]
        self.updates = {shared: new for program in programs for shared, new in program.updates.items()}
        self.function = symgraph.function(
            self.inputs,
            [output for program in programs for output in program.outputs],
            updates=self.updates,
            givens={old: new for program in programs for old, new in program.givens.items()},
            mode=mode,
            on_unused_input="ignore",
        )
        self.graph = self.function.graph
        self._parts = {}
        self.owners = [p for p in programs for _ in p.outputs] + [p for p in programs for _ in p.updates]

    @property
    def written(self):
        return self.function._prepared.written

    def arguments(self, data):
        return [data[variable] for variable in [*self.inputs, *self.graph.inputs[len(self.inputs) :]]]

    def part(self, positions):
        key = tuple(positions)
        if key not in self._parts:
            self._parts[key] = Graph(self.graph.inputs, [self.graph.outputs[position] for position in positions])
        return self._parts[key]

    def reference(self, program, data):
        """NumPy's results for one of the programs, by position."""
        positions = [position for position, owner in enumerate(self.owners) if owner is program]
        results, _ = Interpreter(self.part(positions), Options()).run(self.arguments(data))
        return dict(zip(positions, results, strict=True))

    def __call__(self, data, layout=np.copy):
        """The outputs, then the new state."""
        for variable in self.graph.inputs[len(self.inputs) :]:
            variable.set_value(layout(data[variable]))
        arguments = [layout(data[variable]) for variable in self.inputs]
        results = self.function(*arguments)
        for variable, argument in zip(self.inputs, arguments, strict=True):
            assert np.array_equal(argument, data[variable], equal_nan=True), f"the input {variable} was written"
        return [*map(np.asarray, results), *(shared.get_value() for shared in self.updates)]


def describe(headline, graph, arguments, at, found):
    """A failure in the one output of `graph`, with its formula and the inputs that it reads."""
    lines = [headline, symgraph.pp(graph.outputs[0])[:600]]
    for variable, value in zip(graph.inputs, arguments, strict=True):
        if variable in graph.readers:
            shown = (
                f"holds {value[at]!r} there"
                if value.shape == found.shape
                else np.array2string(value.ravel(), threshold=20)
            )
            lines.append(f"{variable} {value.dtype}{list(value.shape)} {shown}")
    return "\n".join(lines)
