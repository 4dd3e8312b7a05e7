"""The eigen-directions of a regression, as the exact analyses need them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.linalg

from mfshrink._arrays import CHUNK_ENTRIES, contiguous, spans
from mfshrink._blocks import unit_block
from mfshrink._devices.block import as_users, downloaded, to_host
from mfshrink._devices.device import Device
from mfshrink._types import Array
from mfshrink.engines.smoothers.filters import Filter
from mfshrink.labels import by_name, label_rows
from mfshrink.linalg.decomposition import Decomposition
from mfshrink.linalg.limits import MAX_DENSE_SIDE
from mfshrink.operators.base import BlockOperator
from mfshrink.operators.penalties import dense_penalty
from mfshrink.structures.design.direct_cost import ANALYSED
from mfshrink.structures.design.regression import Regression
from mfshrink.structures.design.smoother import RegressionSmoother

_HUGE = 1e100


def regression_smoother(A: Any, caller: str) -> RegressionSmoother:
    """A, if it is the smoother of a regression model."""
    if isinstance(A, RegressionSmoother):
        return A
    if hasattr(A, "smoother"):
        raise TypeError("A must be a smoother: pass fit.smoother or model.smoother(lam)")
    raise TypeError(
        f"{caller} needs the smoother of a model with predictors, such as Ridge(X).smoother(lam), "
        f"not {type(A).__name__}"
    )


def refuse_large(shape: tuple[int, ...], task: str) -> None:
    if min(shape) > MAX_DENSE_SIDE:
        raise ValueError(
            f"{task} is a dense method, for min(n, p) up to {MAX_DENSE_SIDE:,}, but X is "
            f"{shape[0]:,} x {shape[1]:,}"
        )


def decomposable(regression: Regression, task: str) -> Regression:
    """The regression on the direct route, or a prompt refusal if it is too large for that."""
    n, p = regression.shape
    if regression.is_small:
        return regression
    if limit := ANALYSED.exceeded_by(regression):
        raise ValueError(f"{task} is a dense method, for {limit}, but X is {n:,} x {p:,}")
    assert regression.direct is not None
    return regression.direct


def lifted(
    decomposition: Decomposition, device: Device | None = None
) -> Iterator[tuple[slice, Array]]:
    """The columns of L, a group at a time, with their positions."""
    rank = decomposition.rank
    for group in spans(rank, CHUNK_ENTRIES // max(decomposition.design.shape)):
        yield group, decomposition.lifted(group, device)


def squared_loadings(
    decomposition: Decomposition, rows: BlockOperator | None, weights: Array
) -> Array:
    """``(rows @ L)**2 @ weights``. None stands for the identity."""
    count = decomposition.design.shape[1] if rows is None else rows.shape[0]
    total, device = np.zeros((count, *weights.shape[1:])), decomposition.design.device
    if rows is not None and count < decomposition.rank:
        for group in spans(count, CHUNK_ENTRIES // max(decomposition.design.shape)):
            points = rows.T.anywhere(unit_block(count, group, device))
            total[group] = to_host(decomposition.lift_adjoint(points).T ** 2 @ weights)
        return total
    for group, columns in lifted(decomposition, device):
        for part in spans(columns.shape[1], CHUNK_ENTRIES // count):
            block = columns[:, part]
            block = block if rows is None else rows.anywhere(contiguous(block))
            total += to_host(block**2 @ weights[group][part])
    return total


def n_free(decomposition: Decomposition) -> int:
    """The number of unpenalised directions, which come first."""
    return int(np.isinf(decomposition.eigenvalues).sum())


def has_null_space(regression: Regression, decomposition: Decomposition) -> bool:
    """Whether some penalised direction changes no fitted value."""
    if regression.has_general_penalty:
        return decomposition.rank < regression.shape[1]
    return decomposition.rank < int(np.count_nonzero(regression.squared_norms))


def prior_root(regression: Regression, decomposition: Decomposition) -> tuple[Array, Array, Array]:
    """N, b and W for a general penalty P, which b * P * b' gives a unit diagonal.

    N is an orthonormal basis of that matrix's null space, and WW' a generalised inverse of P.
    """
    penalty = dense_penalty(regression.penalty)
    balance = 1 / np.sqrt(np.where(penalty.diagonal() > 0, penalty.diagonal(), 1))[:, None]
    free = decomposition.lift(np.eye(decomposition.rank, n_free(decomposition)))
    basis = np.linalg.qr(free / balance)[0]
    costs, axes = scipy.linalg.eigh(balance * penalty * balance.T + basis @ basis.T)
    return basis, balance, balance * axes / np.sqrt(np.maximum(costs, 1e-16))


def implied_prior(shrink: Filter, mu: Array, lam: float) -> tuple[Array, float]:
    """lam over the penalty that the filter implies: for each eigenvalue, and in the null space.

    It is 1 for ridge. Past the clipping, a direction is kept or dropped whole anyway.
    """
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        t = np.append(mu / (lam or 0.0), 0)
        t = np.where(t < 0, -1, 1) * np.clip(np.abs(t), 1 / _HUGE, _HUGE)
        prior = shrink.kept(t, 1.0) / t / shrink.dropped(t, 1.0)
    prior = np.where(prior < 0, -1, 1) * np.clip(np.abs(prior), 1 / _HUGE, _HUGE)
    return prior[:-1], float(prior[-1])


def by_predictor(regression: Regression, values: Array) -> Any:
    """A vector with X's column labels."""
    return as_users(label_rows(values, regression.labels), regression.design.device)


def read_positions(chosen: Any, size: int, labels: Any, name: str) -> Array:
    """Distinct positions, from labels, integers or a mask. Labels come first, as in pandas."""
    chosen = downloaded(chosen, name)
    if getattr(getattr(chosen, "dtype", None), "kind", "") == "b":
        chosen = by_name(chosen, [labels], name, "label of X")
    items = np.atleast_1d(
        np.array(list(chosen) if isinstance(chosen, set | frozenset) else chosen, dtype=object)
    )
    if labels is not None and getattr(labels.index, "nlevels", 1) > 1 and isinstance(chosen, list):
        items = np.fromiter(chosen, object)
    if items.ndim != 1:
        raise ValueError(f"{name} must be a flat sequence, not of shape {items.shape}")
    if items.size and all(isinstance(item, bool | np.bool_) for item in items):
        if len(items) != size:
            raise ValueError(f"{name}, as a mask, must have {size} entries, not {len(items)}")
        return np.flatnonzero(items)
    are_integers = all(isinstance(item, int | np.integer) for item in items)
    if labels is not None and not (are_integers and labels.index.dtype.kind not in "iu"):
        positions = labels.places(list(items))
        if labels.package and len(labels.index.get_indexer_for(list(items))) != len(items):
            raise ValueError(f"{name} holds a label that X has more than once")
        if (positions < 0).any():
            raise ValueError(f"{name} holds {items[positions < 0][0]!r}, which is no label of X")
    elif are_integers:
        positions = items.astype(np.intp)
        if (outside := (positions < -size) | (positions >= size)).any():
            raise ValueError(f"{name} must lie from 0 to {size - 1}, not {positions[outside][0]}")
        positions = positions % size
    else:
        raise TypeError(f"{name} must hold integers, since X has no labels")
    if len(np.unique(positions)) < len(positions):
        raise ValueError(f"{name} must not repeat an entry")
    return positions
