"""REML's derivatives from a fit, in coordinates where the penalties commute."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mfshrink._arrays import quotient, spans
from mfshrink._blocks import unit_block
from mfshrink._devices.block import device_of, to_host
from mfshrink._devices.sparse import sparse_beside
from mfshrink._types import Array, BlockMap
from mfshrink.fitting.reml import Score

MIXTURES = 8  # random sums of the targets, which stand for them all in the information


def score_of_fit(
    shares: Any,
    coef: Array,
    penalised: BlockMap,
    filtered: Callable[[Array], Array],
    noise: Array,
    left_over: float | None,
    columns: int,
) -> Score:
    """The `penalty` and the `information`, summed over targets; `df` is left at 0.

    Parameters
    ----------
    shares
        The diagonal of each ``S^- S_j``, as the rows of a sparse array.
    penalised, filtered
        The products with S and with ``inv(H) G``. The latter takes so many `columns` at a time.
    noise, left_over
        Each target's noise variance, and n less the nullity if that was estimated.
    """
    coef, shares = coef / np.sqrt(noise), sparse_beside(shares, coef)
    penalties = to_host(shares @ (coef * penalised(coef)))
    (size, count), total = coef.shape, penalties.sum(axis=1)
    if count > MIXTURES:
        coef = coef @ np.random.default_rng(0).standard_normal((count, MIXTURES))
    forces, information = penalised(coef), np.zeros((len(total),) * 2)
    for some in spans(len(total), columns // coef.shape[1]):
        own = shares.T @ unit_block(len(total), some, device_of(coef))
        parts = own[:, :, None] * coef[:, None, :]
        images = filtered(parts.reshape(size, -1)).reshape(parts.shape)
        information[:, some] = to_host(shares @ np.einsum("ijk,ik->ij", images, forces))
    scale = np.sqrt(quotient(total, to_host(shares @ np.einsum("ik,ik->i", coef, forces))))
    information = (information + information.T) / 2 * np.outer(scale, scale)
    if left_over is not None:
        information -= penalties @ penalties.T / left_over
    np.fill_diagonal(information, np.abs(information.diagonal()))
    return Score(np.zeros(len(total)), total, information)
