"""Graphs and general penalties: dense, banded, and by algebraic multigrid."""
