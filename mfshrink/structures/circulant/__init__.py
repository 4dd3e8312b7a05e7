"""Periodic series and grids."""
