"""Random probes: traces and diagonals of operators, run by dask."""
