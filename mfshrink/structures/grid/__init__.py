"""Grids with free edges."""
