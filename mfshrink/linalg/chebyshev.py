"""Chebyshev iteration, as Richardson steps ``x += step * M (b - A x)`` for a preconditioner M."""

import math
from functools import lru_cache

import numpy as np


@lru_cache(maxsize=256)
def chebyshev_steps(spread: float, count: int) -> tuple[float, ...]:
    """Step lengths that damp eigenvalues from 1 / spread to 1, in Leja's stable order."""
    angles = np.pi * (np.arange(count) + 0.5) / count
    left = list(1 / spread + (1 - 1 / spread) * (1 + np.cos(angles)) / 2)
    roots = [left.pop(0)]
    while left:
        distances = [math.prod(abs(root - taken) for taken in roots) for root in left]
        roots.append(left.pop(int(np.argmax(distances))))
    return tuple(float(1 / root) for root in roots)
