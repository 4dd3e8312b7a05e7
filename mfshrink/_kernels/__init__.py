"""Numba loops: arrays in, arrays out. Import these modules only where they are called."""
