"""Grids with free edges: their modes, their trend and geometric multigrid."""
