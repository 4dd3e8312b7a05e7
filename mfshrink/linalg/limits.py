"""Tolerances and limits that more than one module relies on."""

# A sum of squares this far below the data's own is rounding error: the data's entries are then
# right to about 13 digits, which is what a transform or a few projections leave.
ROUNDING_SQUARED = 1e-26

# The most points of a signal that are factorised as a dense matrix: by default, where that beats
# iterating, and on request, where it takes a minute or two.
DENSE_SIGNAL, MAX_DENSE_SIGNAL = 400, 4000
