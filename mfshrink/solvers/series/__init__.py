"""Direct solvers, in linear time, for penalised fits along one axis."""
