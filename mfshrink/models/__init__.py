"""Families of smoothers indexed by lam, their fits, and the search for lam."""
