"""The least and greatest eigenvalue of a symmetric operator."""

import numpy as np

from mfshrink._types import BlockMap
from mfshrink.errors import ConvergenceError
from mfshrink.linalg.lanczos import Lanczos
from mfshrink.linalg.matrix_function import MAX_DEGREE

DENSE_SIZE = 200
_FIRST_DEGREE = 16


def extreme_eigenvalues(
    apply: BlockMap, size: int, rtol: float, atol: float
) -> tuple[float, float]:
    """Both, to `atol` plus `rtol` times the larger in size. The true ones lie further out."""
    if size <= DENSE_SIZE:
        values = np.linalg.eigvalsh(apply(np.eye(size)))
        return float(values[0]), float(values[-1])
    run = Lanczos(apply, np.random.default_rng(0).standard_normal((size, 1)))
    degree = _FIRST_DEGREE
    while True:
        run.advance(degree)
        ends = run.ritz(0)[0][[0, -1]]
        # At the edge of a dense spectrum the error falls as 1 / degree^2, so by more than is left.
        earlier = run.ritz(0, 2 * degree // 3)[0][[0, -1]]
        if run.exhausted[0] or np.abs(ends - earlier).max() <= atol + rtol * np.abs(ends).max():
            return float(ends[0]), float(ends[1])
        if degree >= MAX_DEGREE:
            raise ConvergenceError(
                f"the extreme eigenvalues were still moving after {degree} steps: raise rtol", ends
            )
        degree = min(MAX_DEGREE, int(1.3 * degree))
