"""Linear solvers, preconditioners and decompositions."""
