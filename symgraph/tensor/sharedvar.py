"""Theano's names for the class of shared variables."""

from symgraph.graph import SharedVariable

__all__ = ["ScalarSharedVariable", "SharedVariable", "TensorSharedVariable"]

TensorSharedVariable = ScalarSharedVariable = SharedVariable
