"""Periodic signals with gaps or weights: a direct solver for rings, and CG with FFTs."""
