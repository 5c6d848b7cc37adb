"""Turning a PyTensor graph into a symgraph graph."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.ops import DeepCopyOp
from pytensor.graph.basic import Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.traversal import toposort
from pytensor.scalar import ScalarOp
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.type_other import MakeSlice, NoneTypeT, SliceType

import symgraph
import symgraph.tensor as T
from symgraph import Variable
from symgraph.pytensor import loops, table
from symgraph.pytensor.performing import Objects, Performed, is_tensor

_HERE = os.path.dirname(__file__)
_WRAPPERS = re.compile(
    rf"^{re.escape(os.path.dirname(pytensor.__file__) + os.sep)}|pymc.math\.py$|functools\.py$|^<frozen"
)


def _frames(variable: Any) -> list[tuple[str, int, str]]:
    """The calls outside PyTensor that made a variable, innermost first, if PyTensor has kept them."""
    for trace in getattr(variable.tag, "trace", ()):
        # What `explain` has PyMC build was not made by the line that called `explain`.
        inner = itertools.takewhile(lambda frame: os.path.dirname(frame[0]) != _HERE, reversed(trace))
        if frames := [frame[:3] for frame in inner if not _WRAPPERS.search(frame[0])]:
            return frames
    return []


class Importer:
    """Imports the graphs of one function. `rewrite` is applied to each inner graph, as it is in PyTensor."""

    def __init__(self, rewrite: Callable[[FunctionGraph], Any] | None = None) -> None:
        self.objects = Objects()
        self.performed: dict[str, None] = {}  # the names of the ops that have no rule, in order
        self.has_objects = False
        self._rewrite = rewrite
        self._evaluations: dict[Any, int] = {}
        self._inner: dict[Any, FunctionGraph] = {}

    def variables(self, inputs: Sequence[Any], outputs: Sequence[Any], given: Sequence[Variable]) -> dict[Any, Any]:
        """What stands for each variable of a graph."""
        known: dict[Any, Any] = {x: _fitted(new, x) for x, new in zip(inputs, given, strict=True)}
        for node in toposort(outputs, blockers=inputs):
            known.update({x: self._constant(x) for x in node.inputs if x not in known})
            with self._located(node):
                results = self._node(node, known)
                known.update({x: _fitted(new, x) for x, new in zip(node.outputs, results, strict=True)})
        return known | {x: self._constant(x) for x in outputs if x not in known}

    def graph(self, inputs: Sequence[Any], outputs: Sequence[Any], *given: Variable) -> list[Variable]:
        known = self.variables(inputs, outputs, given)
        return [known[x] for x in outputs]

    @contextlib.contextmanager
    def _located(self, node: Any) -> Iterator[None]:
        """PyTensor keeps lines but no columns, so all that one stack of calls made counts as one evaluation."""
        if not (frames := tuple(_frames(node.outputs[0]))):
            yield
            return
        with symgraph.source_location(
            *frames[0], callers=frames[1:], evaluation=self._evaluations.get(frames)
        ) as number:
            self._evaluations[frames] = number
            yield

    def _constant(self, x: Constant) -> Any:
        if is_tensor(x.type):
            return _fitted(T.constant(np.asarray(x.data, x.type.dtype), name=x.name), x)
        return self.objects.constant(x.data)

    def _node(self, node: Any, known: dict[Any, Variable]) -> Sequence[Variable]:
        inputs, results = [known[x] for x in node.inputs], None
        if (nested := table.look_up(_NESTED, node.op)) is not None:
            results = nested(self, node, inputs)
        elif all(map(_is_operand, node.inputs)) and all(is_tensor(x.type) for x in node.outputs):
            # A rule may refuse what PyTensor allows. If PyTensor refuses it too, `perform` says why.
            with contextlib.suppress(TypeError, ValueError):
                results = self.by_rule(node, [_operand(x, known) for x in node.inputs])
        if results is None:
            if not isinstance(node.op, RandomVariable | MakeSlice | DeepCopyOp):  # these lose nothing by it
                self.performed[str(node.op)] = None
            self.has_objects |= not all(is_tensor(x.type) or isinstance(x.type, SliceType) for x in node.outputs)
            return Performed(node, self.objects)(*inputs, return_list=True)
        return results if isinstance(results, list | tuple) else [results]

    def by_rule(self, node: Any, inputs: list[Any]) -> Any:
        op = node.op.scalar_op if type(node.op) is Elemwise else node.op
        if not isinstance(op, ScalarOp):
            rule = table.look_up(table.RULES, node.op)
            return None if rule is None else rule(node, *inputs)
        if (repeat := table.look_up(_SCALAR_GRAPHS, op)) is not None:
            return repeat(op, functools.partial(self.graph, op.inputs, op.outputs), *inputs)
        return table.scalar(op, node.outputs[0].type.dtype, inputs)

    def _body(self, op: Any) -> loops.Body:
        if op not in self._inner:
            self._inner[op] = FunctionGraph(list(op.inner_inputs), list(op.inner_outputs), clone=True)
            if self._rewrite is not None:
                self._rewrite(self._inner[op])
        return functools.partial(self.graph, self._inner[op].inputs, self._inner[op].outputs)

    def _inline(self, node: Any, inputs: list[Any]) -> list[Variable]:
        return self._body(node.op)(*inputs)

    def _scan(self, node: Any, inputs: list[Any]) -> list[Variable]:
        return loops.scan(node, self._body(node.op), *inputs)

    def _blockwise(self, node: Any, inputs: list[Any]) -> list[Variable] | None:
        op = node.op
        if table.look_up({**table.RULES, **_NESTED}, op.core_op) is None:
            return None
        if not all(is_tensor(x.type) for x in node.inputs + node.outputs):
            return None
        shapes = [x.type.shape[x.ndim - len(core) :] for x, core in zip(node.inputs, op.inputs_sig, strict=True)]
        rows = [x.type.clone(shape=shape)() for x, shape in zip(node.inputs, shapes, strict=True)]
        outputs = op.core_op.make_node(*rows).outputs
        outputs[0].tag.trace = getattr(node.outputs[0].tag, "trace", [])
        return loops.blockwise(functools.partial(self.graph, rows, outputs), op.batch_ndim(node), inputs)


_NESTED: dict[str, table.Rule] = {
    "OpFromGraph": Importer._inline,
    "Scan": Importer._scan,
    "Blockwise": Importer._blockwise,
}
_SCALAR_GRAPHS: dict[str, table.Rule] = {"Composite": lambda op, body, *xs: body(*xs), "ScalarLoop": loops.scalar_loop}


def _is_operand(x: Any) -> bool:
    if isinstance(x.type, SliceType):
        return isinstance(x, Constant) or (x.owner is not None and isinstance(x.owner.op, MakeSlice))
    return is_tensor(x.type) or isinstance(x.type, NoneTypeT)


def _operand(x: Any, known: dict[Any, Variable]) -> Any:
    """What a rule is given: a variable, None, or a slice of those."""
    if not isinstance(x.type, SliceType):
        return known[x] if is_tensor(x.type) else None
    return x.data if x.owner is None else slice(*(table.plain(_operand(bound, known)) for bound in x.owner.inputs))


def _fitted(new: Any, x: Any) -> Any:
    """`new` with the type that PyTensor gives `x`. In both, only an axis that is known to have length 1 broadcasts."""
    if not is_tensor(x.type):
        return new
    new = T.cast(new, x.type.dtype)
    if hasattr(x.type, "broadcastable") and x.type.broadcastable != new.broadcastable:
        new = T.patternbroadcast(new, x.type.broadcastable)
    if new.name is None and new.owner is not None:
        new.name = x.name
    return new
