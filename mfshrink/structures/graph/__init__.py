"""Graphs, and any other penalty that is given as a matrix."""
