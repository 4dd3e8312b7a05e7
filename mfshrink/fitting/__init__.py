"""The loops around an engine: the search for lam, many targets, and falling back."""
