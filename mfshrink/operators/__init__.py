"""Designs, Gram products and differences, as operators on blocks of vectors."""
