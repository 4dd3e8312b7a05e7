"""The Cholesky factor of a wide band, for solves with several right-hand sides at once."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from scipy.linalg import blas, cholesky_banded, lapack
from scipy.sparse.csgraph import reverse_cuthill_mckee

from mfshrink._types import Array
from mfshrink.errors import RouteLimit
from mfshrink.linalg.limits import MAX_REQUIRED_BASIS_BYTES

_BLOCKED = 64  # from this width, LAPACK's pass over the factor for each column is the slower way


def _width(entries: Any, place: Array) -> int:
    return int(np.abs(place[entries.row] - place[entries.col]).max(initial=0))


class BandFactor:
    """Of a sparse positive definite matrix, in its own order or in Cuthill and McKee's."""

    def __init__(self, matrix: Any) -> None:
        entries, size = matrix.tocoo(), matrix.shape[0]
        orders = np.arange(size), np.argsort(reverse_cuthill_mckee(matrix.tocsr(), True))
        self.place = place = min(orders, key=lambda order: _width(entries, order))
        self.width = width = max(1, _width(entries, place))
        self.size = padded = -(-size // width) * width
        if 24 * padded * width > MAX_REQUIRED_BASIS_BYTES:
            raise RouteLimit(
                f"a term of {size:,} coefficients would need {24e-9 * padded * width:.0f} GB: "
                "give it fewer knots"
            )
        rows, columns = place[entries.row], place[entries.col]
        band, is_lower = np.zeros((width + 1, padded), order="F"), rows >= columns
        band[0, size:] = 1
        band[(rows - columns)[is_lower], columns[is_lower]] = entries.data[is_lower]
        band = cholesky_banded(band, True, True, check_finite=False)
        if width < _BLOCKED:
            self.band: Array | None = band
            return
        # As a block bidiagonal matrix. Each block is triangular, and BLAS skips the other half.
        self.band, flat, strides = None, band.ravel("F"), (8, 8 * width)
        starts = np.arange(0, padded, width) * (width + 1)
        self.diagonal, self.below = (
            [np.asfortranarray(as_strided(flat[start:], (width, width), strides)) for start in some]
            for some in (starts, starts[:-1] + width)
        )

    def __call__(self, block: Array) -> Array:
        rhs = np.zeros((self.size, block.shape[1]))
        rhs[self.place] = block
        if self.band is not None:
            return lapack.dpbtrs(self.band, rhs, lower=True)[0][self.place]
        x = list(rhs.reshape(-1, self.width, block.shape[1]))
        for i, triangle in enumerate(self.diagonal):
            own = x[i] - blas.dtrmm(1.0, self.below[i - 1], x[i - 1]) if i else x[i]
            x[i] = blas.dtrsm(1.0, triangle, own, lower=True)
        for i, triangle in reversed(list(enumerate(self.diagonal))):
            is_last = i == len(self.below)
            own = x[i] if is_last else x[i] - blas.dtrmm(1.0, self.below[i], x[i + 1], trans_a=True)
            x[i] = blas.dtrsm(1.0, triangle, own, lower=True, trans_a=True)
        return np.vstack(x)[self.place]
