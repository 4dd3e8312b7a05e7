"""Whether the observed data determine the directions that a penalty leaves free."""

import numpy as np

from mfshrink._types import Array
from mfshrink.linalg.limits import ROUNDING

BESIDES_INTERCEPT = " (besides any intercept)"


def inverse_root(gram: Array, lengths: Array, floor: float = ROUNDING) -> tuple[Array, Array]:
    """R with ``R R' = inv(gram)``, and the rank; R is of no use unless that is full.

    The rank counts the eigenvalues above `floor`, once each direction is divided by its length,
    which sets its rounding error. Leading axes run over a stack of matrices.
    """
    lengths = np.where(lengths > 0, lengths, 1.0)[..., None]
    values, vectors = np.linalg.eigh(gram / (lengths * lengths.mT))
    root = vectors / np.sqrt(np.maximum(values, floor))[..., None, :] / lengths
    return root, np.count_nonzero(values > floor, axis=-1)


def require_determined(nullity: int, rank: int | Array, note: str = "") -> None:
    """Refuse a design that has only this `rank` on the null space of the penalty."""
    if rank < nullity:
        raise ValueError(
            f"the penalty leaves {nullity} directions free, and the observed data determine "
            f"only {rank} of them{note}"
        )
