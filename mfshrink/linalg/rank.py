"""Whether the observed data determine the directions that a penalty leaves free."""

import numpy as np

from mfshrink._arrays import spans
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


def orthonormal_in_order(gram: Array, floor: float) -> Array:
    """Gram-Schmidt on columns of length 1, from their Gram matrix: the upper triangular weights.

    A column gets zeros if the square of what the earlier ones leave of it is under `floor`, or is
    no more than the rounding of the sum that leaves it.
    """
    basis = np.zeros(gram.shape)
    for panel in spans(len(gram), 64):
        earlier, own = basis[: panel.start, : panel.start], basis[: panel.stop, panel]
        overlap = earlier.T @ gram[: panel.start, panel]
        own[: panel.start], own[panel] = -earlier @ overlap, np.eye(own.shape[1])
        left = gram[panel, panel] - overlap.T @ overlap
        for j, column in enumerate(own.T):
            is_new = left[j, j] > max(floor, ROUNDING * (column @ column))
            scale = left[j, j] ** -0.5 if is_new else 0.0
            column *= scale
            row = left[j, j + 1 :] * scale
            own[:, j + 1 :] -= np.outer(column, row)
            left[j + 1 :, j + 1 :] -= np.outer(row, row)
    return basis


def require_determined(nullity: int, rank: int | Array, note: str = "") -> None:
    """Refuse a design that has only this `rank` on the null space of the penalty."""
    if rank < nullity:
        raise ValueError(
            f"the penalty leaves {nullity} directions free, and the observed data determine "
            f"only {rank} of them{note}"
        )
