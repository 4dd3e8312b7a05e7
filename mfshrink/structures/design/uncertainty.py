"""Variances of coefficients and predictions, per unit of noise, for any regression smoother.

*Sampling* variances are those of the estimate, as the noise varies. *Posterior* variances, x'Sx
with S the inverse of G plus the filter's implied penalty, also allow for bias. A small design
gives both exactly. A large one gives them exactly for a few points, and otherwise by probes, with
standard errors good to about 6%.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.polynomial import Chebyshev

from mfshrink._arrays import (
    CHUNK_ENTRIES,
    column_products,
    column_totals,
    scale_by,
    spans,
)
from mfshrink._blocks import unit_block
from mfshrink._devices.block import beside, to_host
from mfshrink._devices.sparse import sparse_beside
from mfshrink._types import Array
from mfshrink.engines.smoothers.diagonals import Covariance
from mfshrink.engines.smoothers.filters import RIDGE, transition
from mfshrink.linalg.eigenpairs import HEAVY
from mfshrink.operators.base import as_operator
from mfshrink.operators.design import Design
from mfshrink.operators.implicit import implicit_matrix
from mfshrink.operators.stored import is_operator
from mfshrink.parallel.partitioned import read_stored
from mfshrink.probing.diagonal import (
    ALWAYS_EXACT_SIZE,
    variances_resolved,
)
from mfshrink.probing.handover import by_quicker_route
from mfshrink.probing.loop import Moments, Sampler, estimate_mean
from mfshrink.probing.probes import ProbeOptions, Probes
from mfshrink.structures.design.decomposed import DecomposedSmoother
from mfshrink.structures.design.directions import (
    has_null_space,
    n_free,
    prior_root,
    squared_loadings,
)
from mfshrink.structures.design.regression import Regression
from mfshrink.structures.design.ridge import RidgeSmoother
from mfshrink.structures.design.samplers import RidgeVariance
from mfshrink.structures.design.smoother import RegressionSmoother

_ROUGH_RTOL = 1e-4
_FILTER_SOLVES = 8  # a product with another filter costs about this many of ridge's, or more
_CHEBYSHEV_DEGREE, _ROOT_ERROR = 512, 3e-3
_IN_ROW_SPACE = 1e-11  # a point with less of its squared length outside may lie in it
_MATTERS = 1e-5  # the share of a variance that an exact result may not lose


def new_rows(regression: Regression, new: Any, name: str = "X") -> Design:
    """New points as a map from standard coefficients to centred predictions."""
    if is_operator(new):
        matrix = implicit_matrix(as_operator(new, name, square=False), None, False)
    else:
        matrix = read_stored(new, name)
    if matrix.shape[1] != regression.shape[1]:
        raise ValueError(f"{name} must have {regression.shape[1]} columns, not {matrix.shape[1]}")
    if matrix.is_stored:
        matrix.moments(None)  # refuses NaN
        matrix = matrix.private()
    means = regression.design.right
    assert means is not None
    if (shifts := regression.means - means).any():
        matrix = matrix.shifted(shifts)
    return Design(matrix, None, regression.scale, None, means)


def _row_squares(rows: Design, factors: Array) -> Array:
    """The squared length of each row of X less its means, with columns scaled by `factors`."""
    transposed, weights = rows.matrix.transposed().remeasured(exact_norms=True), factors**2
    weighted = weights * rows.right
    cross = rows.matrix.product(weighted[:, None])[:, 0]
    return np.maximum(transposed.moments(weights)[1] - 2 * cross + weighted @ rows.right, 0)


def level_variance(regression: Regression) -> float:
    """The variance of the fitted value at the mean of X."""
    return regression.intercept / regression.total_weight


def _null_gain(smoother: RegressionSmoother) -> float:
    """The posterior variance of a direction that the data do not reach."""
    slope = float(smoother.filter.gain(np.zeros(()), 1.0))
    if slope < 1e-50:
        return 0.0
    return slope / smoother.lam if smoother.lam > 0 else np.inf


def _times_gain(squares: Array, gain: float) -> Array:
    return np.multiply(squares, gain, out=np.zeros(len(squares)), where=squares > 0)


def _prior_squares(smoother: DecomposedSmoother, rows: Design) -> Array:
    """x' inv(P) x, once the unpenalised directions have taken their part of each x."""
    regression, decomposition = smoother.regression, smoother.decomposition
    if regression.penalty is None:
        return _row_squares(rows, regression.scale)
    units = np.eye(decomposition.rank, n_free(decomposition))
    free, taken = (
        decomposition.lift(units),
        regression.design.apply_adjoint(decomposition.expand(units)),
    )
    if regression.has_general_penalty:
        root = prior_root(regression, decomposition)[2]
        root = root - free @ (taken.T @ root)
        groups = spans(len(root), CHUNK_ENTRIES // rows.shape[0])
        return sum((rows.apply(root[:, g].copy()) ** 2).sum(axis=1) for g in groups)  # type: ignore[return-value]
    taken, amounts = scale_by(taken, regression.penalty), rows.apply(free)
    correction = amounts @ (taken.T @ taken) - 2 * rows.apply(taken)
    return _row_squares(rows, regression.scale * regression.penalty) + (amounts * correction).sum(1)


def _unreached_squares(smoother: DecomposedSmoother, rows: Design, chosen: Array) -> Array:
    """The prior variance that no data reach, for some rows, without subtracting squares."""
    regression, decomposition = smoother.regression, smoother.decomposition
    design, p = regression.design, regression.shape[1]
    if regression.has_general_penalty:
        root = prior_root(regression, decomposition)[2]
    else:
        root = sp.diags_array(np.ones(p) if regression.penalty is None else regression.penalty)
    moved = sparse_beside if sp.issparse(root) else beside
    width, total = CHUNK_ENTRIES // max(*design.shape, rows.shape[0]), np.zeros(len(chosen))
    # By rows or by columns, whichever are fewer. A second pass removes what rounding left.
    for group in spans(min(len(chosen), p), width):
        if len(chosen) <= p:
            points = rows.T.anywhere(unit_block(rows.shape[0], chosen[group], design.device))
            for _ in range(2):
                seen = decomposition.expand(decomposition.lift_adjoint(points))
                points = points - design.apply_adjoint(seen)
            total[group] = column_totals(None, (moved(root, points).T @ points) ** 2)
        else:
            coef = moved(root, units := unit_block(p, group, design.device)) @ units
            for _ in range(2):
                coef = coef - decomposition.lift(decomposition.project(design.apply(coef)))
            total += to_host((rows.anywhere(coef)[chosen] ** 2).sum(axis=1))
    return total


def _exact_posterior(smoother: DecomposedSmoother, rows: Design) -> Array:
    regression, decomposition = smoother.regression, smoother.decomposition
    mu = np.where(np.isinf(decomposition.eigenvalues), 0, decomposition.eigenvalues)
    # A second projection removes the rounding of far stronger directions than the rest.
    capped = np.minimum(mu, HEAVY * np.median(mu[mu > 0]) if mu.any() else 0)
    sizes = np.column_stack([smoother.kept, mu, capped])
    variance, reached, rounded = squared_loadings(decomposition, rows, sizes).T
    if not (gain := _null_gain(smoother)) or not has_null_space(regression, decomposition):
        return variance
    whole = _prior_squares(smoother, rows)
    outside = np.where(whole - reached > _IN_ROW_SPACE * whole, whole - reached, 0)
    # Beside a heavy column, such as a time, that difference loses the part of all the light ones.
    doubt = _IN_ROW_SPACE * whole
    is_lost = (_MATTERS * outside < doubt) & (doubt > _MATTERS * variance / gain)
    if (lost := np.flatnonzero(is_lost)).size:
        found = _unreached_squares(smoother, rows, lost)
        noise = _IN_ROW_SPACE**2 * (rounded + 1e-4 * capped.max(initial=0) * variance)[lost]
        outside[lost] = np.where(found > noise, found, 0)
    return variance + _times_gain(outside, gain)


def _rough(smoother: RegressionSmoother) -> Any:
    return smoother.with_accuracy(max(smoother.accuracy, _ROUGH_RTOL))


def _each_point(smoother: RegressionSmoother, rows: Design | None) -> Array:
    """The sampling variance of each row, from one product. None stands for the identity."""
    count, parts = smoother.regression.shape[1] if rows is None else rows.shape[0], []
    for group in spans(count, smoother.probe_block):
        units = unit_block(count, group, smoother.device)
        points = units if rows is None else rows.T.anywhere(units)
        response = smoother.regression.centre(smoother.coefficients_adjoint(points))
        parts.append(column_products(response, response))
    return np.concatenate(parts)


class _NoiseSampler(Sampler):
    """The squared response of the coefficients, or of some rows, to pure noise."""

    def __init__(self, smoother: RegressionSmoother, rows: Design | None) -> None:
        self.smoother, self.rows = _rough(smoother), rows
        self.block, self.concurrent = smoother.probe_block, smoother.concurrent
        self.device = smoother.device

    def __call__(self, probes: Probes) -> Moments:
        noise = self.smoother.regression.centre(probes.signs(self.smoother.shape[0]))
        coef, report = self.smoother.coefficients(noise)
        report.require(None)
        return Moments.of((coef if self.rows is None else self.rows.anywhere(coef)) ** 2)


def sampling_variance(
    smoother: RegressionSmoother,
    rows: Design | None,
    options: ProbeOptions,
    n_probes: int | None = None,
) -> Array:
    """The sampling variance of ``rows @ b``, or with no rows that of b in the units of X."""
    regression = smoother.regression
    if isinstance(smoother, DecomposedSmoother):
        variance = squared_loadings(smoother.decomposition, rows, smoother.kept**2)
    elif (regression.shape[1] if rows is None else rows.shape[0]) <= (
        n_probes or ALWAYS_EXACT_SIZE
    ):
        variance = _each_point(smoother, rows)
    else:
        sampler = _NoiseSampler(smoother, rows)
        variance = estimate_mean(sampler, options, variances_resolved, n_probes=n_probes).value
    return variance * regression.scale**2 if rows is None else variance


class _Reshaped:
    """``rows @ f(S G)`` for a ridge's S, where f turns S into a filter's S, or into its root."""

    def __init__(
        self, smoother: RegressionSmoother, ridge: RidgeSmoother, rows: Design, root: bool
    ) -> None:
        self.ridge, self.rows = _rough(ridge) if root else ridge, rows
        self.series: Array = np.ones(1)
        if smoother is ridge or not 0 < ridge.lam < np.inf:
            return

        def ratio(x: Array) -> Array:
            mu = ridge.lam * (1 + x) / (1 - x)
            return (smoother.filter.gain(mu, smoother.lam) * (mu + ridge.lam)) ** (
                0.5 if root else 1
            )

        series: Array = Chebyshev.interpolate(ratio, _CHEBYSHEV_DEGREE).coef
        tails = np.cumsum(np.abs(series[::-1]))[::-1]
        self.series = series[
            : max(1, np.count_nonzero(tails > (_ROOT_ERROR if root else ridge.accuracy)))
        ]

    def _stretched(self, block: Array) -> Array:
        """2 S G - I, whose eigenvalues lie in [-1, 1]."""
        kept, report = self.ridge.coefficients(self.ridge.regression.design.apply(block))
        return 2 * report.require(kept) - block

    def __call__(self, block: Array) -> Array:
        total, last, term = self.series[0] * block, block, block
        for degree, weight in enumerate(self.series[1:]):
            last, term = term, 2 * self._stretched(term) - last if degree else self._stretched(term)
            total += weight * term
        return self.rows.anywhere(total)

    def posterior(self, block: Array) -> Array:
        """``rows @ S @ rows' @ block``, for the filter's S."""
        ridge, points = self.ridge, self.rows.T.anywhere(block)
        if not ridge.pencil.is_dual:
            return self(ridge.inverse(points))
        explained, report = ridge.coefficients(ridge.regression.design.apply(points))
        return self((points - report.require(explained)) / ridge.solved_lam)


def _leaves_row_space(smoother: RidgeSmoother, rows: Design) -> Array:
    """Which rows have a part that the ridgeless fit cannot see."""
    regression = smoother.regression
    coef = scale_by(
        np.random.default_rng(0).standard_normal((rows.shape[1], 4)), regression.squared_norms > 0
    )
    seen, report = smoother.coefficients(regression.design.apply(coef))
    unseen = np.linalg.norm(rows.apply(coef - report.require(seen)), axis=1)
    return unseen > 1e3 * smoother.accuracy * np.linalg.norm(rows.apply(coef), axis=1)


def _solved_posterior(smoother: Any, rows: Design, options: ProbeOptions) -> Array:
    regression, ridge = smoother.regression, smoother
    if not isinstance(smoother, RidgeSmoother):
        halfway = smoother.lam * transition(smoother.filter, 0.5)[0]
        ridge = RidgeSmoother(regression, halfway, smoother.accuracy, smoother.max_iter)
    if smoother.lam == np.inf and regression.penalty is None:
        return np.zeros(rows.shape[0])
    if ridge.is_projection:
        unseen = _times_gain(_leaves_row_space(ridge, rows), np.inf if _null_gain(smoother) else 0)
        return sampling_variance(ridge, rows, options) + unseen
    if ridge.has_draws and rows.shape[0] > ALWAYS_EXACT_SIZE:
        sampler = RidgeVariance(ridge, _Reshaped(smoother, ridge, rows, root=True))
        return estimate_mean(sampler, options, variances_resolved).value
    product = _Reshaped(smoother, ridge, rows, root=False).posterior
    return Covariance(rows.shape[0], product, ridge).variances(options)


def _posterior(smoother: RegressionSmoother, rows: Design, options: ProbeOptions) -> Array:
    if smoother.lam < 0:
        raise ValueError("a negative lam has no posterior variance: use coef_stderr or risk")
    if isinstance(smoother, DecomposedSmoother):
        variance = _exact_posterior(smoother, rows)
    else:
        variance = _solved_posterior(smoother, rows, options)
    return np.maximum(variance, 0) + level_variance(smoother.regression)


def _unseen_variance(smoother: RegressionSmoother, rows: Design) -> Array | float:
    """What columns that were constant in X add, for points where they differ."""
    regression = smoother.regression

    def added(scale: Array, gain: float) -> Array | float:
        if not (gain and scale.any()):
            return 0.0
        squares = _row_squares(rows, scale)
        noise = _IN_ROW_SPACE * np.sum((scale * np.asarray(rows.right)) ** 2)
        return _times_gain(np.where(squares > noise, squares, 0), gain)

    free = np.bincount(regression.free_constants, minlength=regression.shape[1]).astype(float)
    gain = _null_gain(smoother) if regression.constant_scale.any() else 0.0
    return added(regression.constant_scale, gain) + added(free, np.inf)


def _fitted_variance(smoother: Any, options: ProbeOptions) -> Array:
    regression, weights = smoother.regression, to_host(smoother.weights)
    if isinstance(smoother, DecomposedSmoother) and (weights is None or weights.all()):
        leverages = np.maximum(smoother.exact_diagonal(), 0)
        return leverages if weights is None else leverages / weights
    rows = Design(regression.design.matrix, None, regression.scale, None, regression.design.right)
    unseen = 0.0 if weights is None else _unseen_variance(smoother, rows)
    return _posterior(smoother, rows, options) + unseen


def _measured(
    variances: Callable[..., Array], smoother: Any, count: int, options: ProbeOptions
) -> Array:
    """So many variances, by the quicker route."""
    solves = min(count, ALWAYS_EXACT_SIZE) * (1 if smoother.filter == RIDGE else _FILTER_SOLVES)
    return by_quicker_route(partial(variances, options=options), smoother, solves, options)


def fitted_variance(smoother: Any, options: ProbeOptions) -> Array:
    """The posterior variance of each fitted value, rows of weight 0 included."""
    return _measured(_fitted_variance, smoother, smoother.shape[0], options)


def coef_variance(smoother: Any, options: ProbeOptions) -> Array:
    """The sampling variance of each coefficient, in the units of X."""
    variances = partial(sampling_variance, rows=None)
    return _measured(variances, smoother, smoother.regression.shape[1], options)


def prediction_variance(smoother: Any, new: Any, options: ProbeOptions) -> Array:
    """The posterior variance of the prediction at each new row."""
    given = new_rows(smoother.regression, new)

    def variances(own: Any, options: ProbeOptions) -> Array:
        rows = given if own.regression is smoother.regression else new_rows(own.regression, new)
        return _posterior(own, rows, options) + _unseen_variance(own, rows)

    return _measured(variances, smoother, given.shape[0], options)
