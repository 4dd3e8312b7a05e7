"""Krylov methods, decompositions and pencils: linear algebra that knows no model."""
