"""A user's own code, which the samples name."""

import numpy as np

import symgraph
import symgraph.tensor as T


class Double(symgraph.Op):
    __props__ = ()
    itypes = otypes = (T.dvector,)

    def perform(self, node, inputs, outputs):
        outputs[0][0] = 2 * inputs[0]


@symgraph.as_op(T.dvector, T.dvector)
def triple(v):
    return 3 * v


flip = symgraph.as_op(T.dvector, T.dvector)(np.flip)
