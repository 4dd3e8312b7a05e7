"""f(M) b with a fully orthogonal Krylov basis, for what the Lanczos recurrence cannot do.

That is an M that is not symmetric, or a function that is not smooth at 0, for which the repeated
Ritz values of the plain recurrence cost thousands of steps.
"""

from collections.abc import Callable

import numpy as np

from mfshrink._devices.block import to_host
from mfshrink._types import Array, BlockMap
from mfshrink.linalg.limits import MAX_BASIS_BYTES

_MAX_STEPS = 1500  # each is orthogonalised against all the earlier ones
_GROWTH = 1.4
_BREAKDOWN = 1e-14


def arnoldi_times(
    apply: BlockMap, block: Array, first_column: Callable[[Array], Array], rtol: float, limit: int
) -> Array | None:
    """f(M) times the block, where `first_column` gives that of f(H) for a small matrix H.

    None if `limit` steps do not reach the tolerance, or if their basis would pass its cap.
    """
    limit = min(limit, _MAX_STEPS, MAX_BASIS_BYTES // (8 * len(block)) - 1)
    result = np.zeros_like(block)
    for column in range(block.shape[1]):
        if peak := np.abs(vector := block[:, column]).max():
            answer = _one_column(apply, vector / peak, first_column, rtol, limit)
            if answer is None:
                return None
            result[:, column] = peak * answer
    return result


def _one_column(
    apply: BlockMap, vector: Array, first_column: Callable[[Array], Array], rtol: float, limit: int
) -> Array | None:
    basis = np.empty_like(vector, shape=(limit + 1, len(vector)))
    small = np.zeros((limit + 1, limit))
    length, look, earlier, scale = np.linalg.norm(vector), 8, np.zeros(limit), 0.0
    basis[0] = vector / length
    for degree in range(1, limit + 1):
        image, known = apply(basis[degree - 1, :, None])[:, 0], basis[:degree]
        scale = max(scale, float(np.linalg.norm(image)))
        for _ in range(2):
            overlaps = known @ image
            image = image - overlaps @ known
            small[:degree, degree - 1] += to_host(overlaps)
        small[degree, degree - 1] = coupling = np.linalg.norm(image)
        is_exhausted = coupling <= _BREAKDOWN * scale
        if is_exhausted or degree == look:
            weights = first_column(small[:degree, :degree])
            change = np.linalg.norm(weights - earlier[:degree])
            if is_exhausted or 3 * change < rtol * np.linalg.norm(weights):
                return length * (weights @ known)
            earlier[:degree], look = weights, int(_GROWTH * degree)
        basis[degree] = image / coupling
    return None
