"""Differentiation."""

from symgraph.gradient.cloning import clone
from symgraph.gradient.errors import (
    DisconnectedInputError,
    DisconnectedType,
    GradientError,
    NullType,
    NullTypeGradError,
    disconnected_type,
    grad_not_implemented,
    grad_undefined,
)
from symgraph.gradient.expansion import expand_gradients
from symgraph.gradient.markers import (
    consider_constant,
    disconnected_grad,
    grad_clip,
    grad_scale,
    undefined_grad,
    zero_grad,
)
from symgraph.gradient.reverse import grad
