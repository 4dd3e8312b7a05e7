"""A ridge fit as a weighted average of least-squares fits.

Leamer and Chamberlain (1976); Keith Knight, "Shrinkage estimation, model averaging, and degrees of
freedom". Subsets are drawn as a determinantal point process (Hough, Krishnapur, Peres and Virag,
2006).
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, combinations
from typing import Any

import numpy as np
import scipy.linalg

from mfshrink._arrays import CHUNK_ENTRIES, column_products, scale_by, spans, unit_columns
from mfshrink._borrowed import computes_later, users_call
from mfshrink._checks import check_integer, finite_array, real_array
from mfshrink._types import Array
from mfshrink.engines.smoothers.filters import RIDGE
from mfshrink.labels import check_aligned
from mfshrink.linalg.limits import MAX_DENSE_SIDE
from mfshrink.operators.penalties import dense_penalty
from mfshrink.probing.probes import ProbeOptions, Probes
from mfshrink.structures.design.decomposed import kept_shares
from mfshrink.structures.design.directions import (
    decomposable,
    lifted,
    n_free,
    read_positions,
    regression_smoother,
)
from mfshrink.structures.design.smoother import RegressionSmoother

MAX_FITS = 2**18
MAX_FIT_ENTRIES = 2**27  # the fits times the square of their size
MAX_LOADINGS = 2**26
_DEPENDENT = 1e-11  # columns of length 1 this close to the span of the others are dependent


@dataclass(frozen=True, eq=False)
class Fits:
    """Least-squares fits, one per row. ``weights @ coef`` is the ridge fit.

    Attributes
    ----------
    predictors
        A mask of the predictors in each fit.
    weights
        They sum to 1, and have either sign for a negative lam. Fits of weight 0 are left out.
    coef, intercept
        In the units of X; None if no y was given.
    rows
        For elemental fits, a mask of the observations that each passes through.
    """

    predictors: Array
    weights: Array
    coef: Array | None
    intercept: Array | None
    rows: Array | None = None

    def __len__(self) -> int:
        return len(self.weights)

    def summary(self) -> str:
        """The five heaviest fits, with the positions of their predictors."""
        heaviest = np.argsort(-np.abs(self.weights), kind="stable")[:5]
        lines = [f"{self.weights[i]:10.4g}  {np.flatnonzero(self.predictors[i])}" for i in heaviest]
        return "\n".join([repr(self), f"{'weight':>10}  predictors", *lines])

    def __repr__(self) -> str:
        return f"Fits({len(self)} on subsets of {self.predictors.shape[1]} predictors)"


@users_call()
def submodels(A: Any) -> "Submodels":
    """The least-squares fits whose weighted average is the ridge fit of the smoother A.

    It is a dense method: min(n, p) may be at most 5,000.

    Examples
    --------
    >>> from mfshrink import Ridge
    >>> average = submodels(Ridge([[1, 0, 1], [0, 1, 1]], intercept=False).smoother(1))
    >>> round(average.weight([2]), 3)
    0.25
    >>> fits = average.all_subsets([1, 2])
    >>> (fits.weights @ fits.coef).round(3)
    array([0.125, 0.625, 0.75 ])
    """
    smoother = regression_smoother(A, "submodels")
    if smoother.filter != RIDGE:
        raise ValueError("A must be a Ridge smoother: other filters average no such sub-models")
    return Submodels(smoother)


def _index_sets(items: Array, size: int) -> Array:
    count = math.comb(len(items), size)
    flat = np.fromiter(chain.from_iterable(combinations(items.tolist(), size)), np.intp)
    return flat.reshape(count, size)


def _masks(sets: Array, size: int) -> Array:
    masks = np.zeros((len(sets), size), bool)
    np.put_along_axis(masks, sets, True, axis=1)
    return masks


def _least_squares(matrices: Array, targets: Array) -> tuple[Array, Array]:
    """log det(M'M) for a stack of M (-inf for dependent columns), and their fits to `targets`."""
    count, rows, size = matrices.shape
    if size == 0:
        return np.zeros(count), np.empty((count, 0))
    lengths = np.linalg.norm(matrices, axis=1)
    lengths[lengths == 0] = 1
    last = np.broadcast_to(targets, (count, rows))[..., None]
    factor: Any = np.linalg.qr(np.concatenate([matrices / lengths[:, None], last], axis=2), "r")
    triangle, projected = factor[:, :size, :size], factor[:, :size, size:]
    pivots = np.abs(np.einsum("cii->ci", triangle))
    full = pivots.min(axis=1) > _DEPENDENT
    log_dets, coef = np.full(count, -np.inf), np.zeros((count, size))
    log_dets[full] = 2 * np.log(pivots[full] * lengths[full]).sum(axis=1)
    coef[full] = np.linalg.solve(triangle[full], projected[full])[..., 0] / lengths[full]
    return log_dets, coef


@computes_later
class Submodels:
    """The weights of a ridge fit's sub-models. Subsets are positions, labels or masks.

    An intercept and any unpenalised predictors are in every sub-model. Under a general penalty
    P = L'L, with L upper triangular, the predictors are the columns of X times the inverse of L.
    """

    def __init__(self, smoother: RegressionSmoother) -> None:
        self._regression = regression = decomposable(smoother.regression, "submodels")
        self._decomposition = decomposition = regression.decomposition
        self.lam, (self._n, self._p) = smoother.lam, regression.shape
        self._mu = decomposition.eigenvalues[n_free(decomposition) :]
        self._kept = kept_shares(RIDGE, self._mu, self.lam)[:, 0]
        self._free, self._factor = np.empty(0, np.intp), None
        if regression.has_general_penalty:
            if n_free(decomposition):
                raise ValueError("submodels needs a penalty that is diagonal or positive definite")
            self._factor = scipy.linalg.cholesky(dense_penalty(regression.penalty))
        elif regression.penalty is not None:
            self._free = np.flatnonzero(regression.penalty == 0)

    def _standard(self, block: Array) -> Array:
        """Standard coefficients from those of the sub-models' predictors."""
        if self._factor is None:
            return block
        return np.ascontiguousarray(scipy.linalg.solve_triangular(self._factor, block))

    def _columns(self, positions: Array) -> Array:
        """Predictors in the coordinates of the column space."""
        design, columns = (
            self._regression.design,
            np.empty((self._decomposition.rank, len(positions))),
        )
        for group in spans(len(positions), CHUNK_ENTRIES // max(design.shape)):
            units = self._standard(unit_columns(self._p, positions[group]))
            columns[:, group] = self._decomposition.project(design.apply(units))
        return columns

    @cached_property
    def _log_free(self) -> float:
        return float(_least_squares(self._columns(self._free)[None], np.zeros(1))[0][0])

    def _factor_for(self, size: int) -> tuple[float, float]:
        """The sign and logarithm of a weight over its determinant, for subsets of this size."""
        missing = len(self._mu) + len(self._free) - size
        if np.isinf(self.lam):
            return 1.0, -self._log_free if size == len(self._free) else -np.inf
        if self.lam == 0 and missing:
            return 1.0, -np.inf
        shifted = self._mu + self.lam
        sign = (-1.0) ** (np.count_nonzero(shifted < 0) + missing * (self.lam < 0))
        power = missing * np.log(abs(self.lam)) if missing else 0.0
        return float(sign), float(power - np.log(np.abs(shifted)).sum() - self._log_free)

    def signed_log_weight(self, subset: Any) -> tuple[float, float]:
        """The sign and the logarithm of the size of the weight of exactly this subset."""
        positions = read_positions(subset, self._p, self._regression.labels, "subset")
        if len(positions) > self._decomposition.rank or not np.isin(self._free, positions).all():
            return 0.0, -np.inf
        sign, log_weight = self._factor_for(len(positions))
        log_weight += float(_least_squares(self._columns(positions)[None], np.zeros(1))[0][0])
        return (sign, log_weight) if log_weight > -np.inf else (0.0, -np.inf)

    def log_weight(self, subset: Any) -> float:
        """The logarithm of the weight of exactly this subset, which stays finite at large p."""
        sign, log_weight = self.signed_log_weight(subset)
        if sign < 0:
            raise ValueError("this weight is negative, as lam is: use signed_log_weight")
        return log_weight

    def weight(self, subset: Any) -> float:
        """The weight of exactly this subset."""
        sign, log_weight = self.signed_log_weight(subset)
        return sign * math.exp(log_weight)

    def _response(self, y: Any) -> Array:
        if y is None:
            return np.zeros((self._n, 1))
        check_aligned(self._regression.row_labels, y, "y")
        values = real_array(y, "y")
        if values.shape != (self._n,):
            raise ValueError(f"y must have shape ({self._n},), not {values.shape}")
        if (dropped := self._regression.observations.dropped) is not None:
            values = np.where(dropped, 0, values)
        return finite_array(values, "y")[:, None]

    def _sizes(self) -> list[int]:
        sizes = range(len(self._free), self._decomposition.rank + 1)
        return [size for size in sizes if self._factor_for(size)[1] > -np.inf]

    def _subsets(self, size: int) -> Array:
        chosen = _index_sets(np.setdiff1d(np.arange(self._p), self._free), size - len(self._free))
        return np.hstack([np.broadcast_to(self._free, (len(chosen), len(self._free))), chosen])

    def _refuse_many(self, what: str, rows_per_fit: bool) -> None:
        free, extra, total = len(self._free), self._regression.intercept, 0
        width = max(self._p + self._n * rows_per_fit, self._decomposition.rank**2)
        limit = min(MAX_FITS, MAX_FIT_ENTRIES // width)
        for size in self._sizes():
            ways = math.comb(self._regression.n_observed, size + extra) if rows_per_fit else 1
            total += ways * math.comb(self._p - free, size - free)
            if total > limit:
                raise ValueError(
                    f"X has more than {limit:,} {what}, too many to list: use weight, sample "
                    "or inclusion"
                )

    def _fits(self, parts: list[tuple[Array, ...]], offsets: Array, has_y: bool) -> Fits:
        masks, weights, coef = (np.concatenate(column) for column in zip(*parts, strict=True))
        if not has_y:
            return Fits(masks, weights, None, None)
        coef = self._standard(coef.T).T * self._regression.scale
        return Fits(masks, weights, coef, offsets - coef @ self._regression.means)

    def all_subsets(self, y: Any = None) -> Fits:
        """Every subset with a weight and, given y, its least-squares fit: at most 2^18 of them."""
        whitened, level = self._regression.whiten(self._response(y))
        self._refuse_many("subsets", False)
        target, rank = self._decomposition.project(whitened)[:, 0], self._decomposition.rank
        columns, parts = self._columns(np.arange(self._p)), []
        for size in self._sizes():
            sets, (sign, log_factor) = self._subsets(size), self._factor_for(size)
            for group in spans(len(sets), CHUNK_ENTRIES // (1 + rank * size)):
                log_dets, coef = _least_squares(columns.T[sets[group]].mT, target)
                full = log_dets > -np.inf
                weights = sign * np.exp(log_dets[full] + log_factor)
                parts.append(self._padded(sets[group][full], weights, coef[full]))
        return self._fits(parts, level, y is not None)

    def _padded(self, sets: Array, weights: Array, coef: Array) -> tuple[Array, ...]:
        padded = np.zeros((len(sets), self._p))
        np.put_along_axis(padded, sets, coef, axis=1)
        return _masks(sets, self._p), weights, padded

    def elemental(self, y: Any = None) -> Fits:
        """Every fit through as many observations as it has coefficients: at most 2^18 of them."""
        regression, extra = self._regression, int(self._regression.intercept)
        whitened, level = regression.whiten(self._response(y))
        self._refuse_many("elemental fits", True)
        root = np.ones(self._n) if regression.root_weights is None else regression.root_weights
        columns = self._decomposition.expand(self._columns(np.arange(self._p)))
        unit = np.sqrt(regression.total_weight)
        columns = np.column_stack([columns * (root > 0)[:, None], root / unit])
        parts, offsets, passes = [], [], []
        for size in self._sizes():
            sign, log_factor = self._factor_for(size)
            subsets, row_sets = self._subsets(size), _index_sets(np.flatnonzero(root), size + extra)
            pairs = np.arange(len(subsets) * len(row_sets))
            for group in spans(len(pairs), CHUNK_ENTRIES // (size + 1) ** 2):
                first, second = np.divmod(pairs[group], len(row_sets))
                sets, rows = subsets[first], row_sets[second]
                used = np.hstack([sets, np.full((len(sets), extra), self._p)])
                blocks = columns[rows[:, :, None], used[:, None, :]]
                log_dets, coef = _least_squares(blocks, whitened[rows, 0])
                # A block may be singular to rounding though its own columns look independent.
                lengths = np.log(np.linalg.norm(columns, axis=0).clip(1e-300))[used].sum(axis=1)
                full = log_dets > 2 * (lengths + np.log(1e-14))
                weights = sign * np.exp(log_dets[full] + log_factor)
                parts.append(self._padded(sets[full], weights, coef[full, :size]))
                offsets.append(level + coef[full, size:].sum(axis=1) / unit)
                passes.append(_masks(rows[full], self._n))
        fits = self._fits(parts, np.concatenate(offsets), y is not None)
        return replace(fits, rows=np.concatenate(passes))

    def _hat(self, rows: Any, dropped: Any) -> Array:
        """A principal submatrix of the projection on X stacked on the penalty's root."""
        regression, decomposition = self._regression, self._decomposition
        rows = read_positions(rows, self._n, regression.row_labels, "rows")
        dropped = read_positions(dropped, self._p, regression.labels, "dropped")
        if len(rows) + len(dropped) > MAX_DENSE_SIDE:
            raise ValueError(f"rows and dropped may hold {MAX_DENSE_SIDE:,} entries together")
        kept = np.append(np.ones(len(self._free)), self._kept)[:, None]
        shrunk = np.append(np.zeros(len(self._free)), RIDGE.dropped(self._mu, self.lam))[:, None]
        left = np.empty((decomposition.rank, len(rows)))
        for group in spans(len(rows), CHUNK_ENTRIES // max(regression.shape)):
            left[:, group] = decomposition.project(unit_columns(self._n, rows[group]))
        root = np.ones(self._n) if regression.root_weights is None else regression.root_weights
        level = root[rows] * np.sqrt(regression.intercept / regression.total_weight)
        lifts = np.empty((len(dropped), decomposition.rank))
        for group, block in self._lifts():
            lifts[:, group] = block[dropped]
        columns = self._columns(dropped)
        # The blocks off the diagonal enter a minor only through their product.
        return np.block([
            [left.T @ (kept * left) + np.outer(level, level), left.T @ (shrunk * columns)],
            [lifts @ (kept * left), np.eye(len(dropped)) - lifts @ (kept * columns)],
        ])  # fmt: skip

    def _lifts(self) -> Any:
        for group, block in lifted(self._decomposition):
            yield group, block if self._factor is None else self._factor @ block

    def inclusion(self, rows: Any = (), dropped: Any = ()) -> float:
        """The total weight of the elemental fits through all these rows, without these predictors.

        For one row it is the leverage, and for one predictor it is one minus the LoE.
        """
        return float(np.linalg.det(self._hat(rows, dropped)))

    def exclusion(self, rows: Any = (), kept: Any = ()) -> float:
        """The total weight of the elemental fits that miss these rows and keep these predictors."""
        hat = self._hat(rows, kept)
        return float(np.linalg.det(np.eye(len(hat)) - hat))

    def sample(self, size: int = 1, *, rng: Any = None) -> Array:
        """Subsets drawn with their weights as probabilities, as a (size, p) mask.

        The default seed is fixed. The rank of X times p may be at most 2^26.
        """
        size, seed = check_integer(size, "size"), ProbeOptions.read(rng).seed
        if self.lam < 0:
            raise ValueError("lam is negative, so the weights are signed and cannot be sampled")
        if self._decomposition.rank * self._p > MAX_LOADINGS:
            raise ValueError(f"sample is a dense method, for rank * p up to {MAX_LOADINGS:,}")
        lifts = np.hstack([np.empty((self._p, 0)), *(block for _, block in self._lifts())])
        axes = scale_by(np.ascontiguousarray(lifts[:, len(self._free) :].T), np.sqrt(self._mu))
        axes[:, self._free] = 0
        masks = np.zeros((size, self._p), bool)
        masks[:, self._free] = True
        for mask, generator in zip(masks, Probes(seed, 0, size).generators(), strict=True):
            mask[_draw(axes[generator.random(len(axes)) < self._kept], generator)] = True
        return masks

    def summary(self) -> str:
        """The mean size of a sub-model, not counting the intercept."""
        return f"{self!r}: {self._kept.sum() + len(self._free):.6g} predictors on average"

    def __repr__(self) -> str:
        return f"Submodels({self._n} x {self._p}, lam={self.lam:.6g})"


def _draw(axes: Array, generator: np.random.Generator) -> list[int]:
    """As many columns as there are orthonormal rows, with their squared determinant as chance."""
    chances, found, chosen = column_products(axes, axes), np.empty((len(axes),) * 2), []
    for step, uniform in enumerate(generator.random(len(axes))):
        totals = np.cumsum(np.where(chances > 1e-14, chances, 0))
        chosen.append(int(np.searchsorted(totals, uniform * totals[-1], "right")))
        direction = axes[:, chosen[-1]].copy()
        for _ in range(2):
            direction -= found[:step] @ direction @ found[:step]
        found[step] = direction / np.linalg.norm(direction)
        chances -= (found[step] @ axes) ** 2
        chances[chosen[-1]] = 0
    return chosen
