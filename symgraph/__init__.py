"""symgraph: a symbolic graph compiler that explains NaNs."""
