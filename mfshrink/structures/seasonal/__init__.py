"""A trend and drifting seasons, as a state-space model."""
