"""The least and greatest eigenvalue of a symmetric operator."""

import numpy as np

from mfshrink._types import BlockMap
from mfshrink.errors import ConvergenceError
from mfshrink.linalg.lanczos import MAX_DEGREE, Lanczos
from mfshrink.linalg.limits import DENSE_OPERATOR


def extreme_eigenvalues(
    apply: BlockMap, size: int, rtol: float, atol: float
) -> tuple[float, float]:
    """Both, to `atol` plus `rtol` times the larger in size. The true ones lie further out."""
    if size <= DENSE_OPERATOR:
        values = np.linalg.eigvalsh(apply(np.eye(size)))
        return float(values[0]), float(values[-1])
    run = Lanczos(apply, np.random.default_rng(0).standard_normal((size, 1)))
    ends = np.empty(2)

    def excess() -> float:
        ends[:] = run.ritz(0)[0][[0, -1]]
        # At the edge of a dense spectrum the error falls as 1 / degree^2, so by more than is left.
        earlier = run.ritz(0, 2 * run.degree // 3)[0][[0, -1]]
        is_settled = np.abs(ends - earlier).max() <= atol + rtol * np.abs(ends).max()
        return 0.0 if run.exhausted[0] or is_settled else np.inf

    if not run.converge(excess, MAX_DEGREE, first=16, growth=1.3):
        raise ConvergenceError(
            f"the extreme eigenvalues were still moving after {run.degree} steps: raise rtol", ends
        )
    return float(ends[0]), float(ends[1])
