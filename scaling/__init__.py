"""Benchmarks beside the peers. Run one as ``python -m scaling.SCRIPT ROW``."""
