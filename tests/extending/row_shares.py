"""An op that is not elementwise, added in one file: each row over its sum."""

from dataclasses import dataclass

from symgraph import Apply, extend


@dataclass(frozen=True)
class RowShares(extend.Primitive):
    def make_node(self, x):
        return Apply(self, [x], [x.type()])

    def expand(self, node):
        (x,) = node.inputs
        return [x / x.sum(-1, keepdims=True)]

    def L_op(self, inputs, outputs, grads):
        (x,), (z,), (g,) = inputs, outputs, grads
        return [(g - (g * z).sum(-1, keepdims=True)) / x.sum(-1, keepdims=True)]

    def __str__(self):
        return "row_shares"
