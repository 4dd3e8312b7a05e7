"""The level of expression: how far each predictor is switched on in a shrunken fit.

Keith Knight, "Shrinkage estimation, model averaging, and degrees of freedom".
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mfshrink._checks import check_choice
from mfshrink._types import Array
from mfshrink.analysis.loe.exact import ExactExpression, ridgeless_pair
from mfshrink.analysis.loe.solved import solved_expression
from mfshrink.engines.smoothers.filters import RIDGE
from mfshrink.estimate import Estimate
from mfshrink.labels import label_rows
from mfshrink.linalg.limits import MAX_DENSE_SIDE
from mfshrink.parallel.calls import takes_client
from mfshrink.probing.diagonal import USUAL_PROBES, read_accuracy
from mfshrink.probing.handover import by_quicker_route
from mfshrink.probing.loop import finished
from mfshrink.probing.probes import ProbeOptions
from mfshrink.structures.design.directions import (
    by_predictor,
    decomposable,
    read_positions,
    regression_smoother,
    squared_loadings,
)
from mfshrink.structures.design.ridge import RidgeSmoother
from mfshrink.structures.design.smoother import RegressionSmoother

_EXPANSIONS = ("small_lam", "large_lam")
_METHODS = ("auto", "exact", *_EXPANSIONS)


@takes_client
def loe(
    A: Any,
    subset: Any = None,
    *,
    predictors: Any = None,
    method: str = "auto",
    atol: float = 1e-2,
    n_probes: int | None = None,
    rng: Any = None,
    max_probes: int | None = None,
    client: Any = None,
    progress: bool | None = None,
) -> Estimate:
    """The level of expression (LoE) of each predictor, or of a subset taken together.

    A ridge fit is a weighted average of the least-squares fits on all subsets of predictors. LoE
    is the total weight of those that hold the predictor: ``1 - lam * inv(X'X + lam I)[j, j]``.
    Other filters are read as ridge with the penalty that they imply. LoE does not depend on y, so
    it is **not** variable importance.

    Parameters
    ----------
    A
        The smoother of a regression or an additive model. A spline's predictors are the modes of
        its penalty, smoothest first, so that their levels add up to its df.
    subset
        Positions, labels or a mask. The result is one number: the weight of the sub-models that
        hold all of these predictors.
    predictors
        Positions, labels or a mask. The result has the LoE of each, without sampling error; for a
        large ridge, each costs one solve.
    method
        ``"auto"`` is exact for a small design, and probes a large ridge. ``"exact"`` decomposes
        the design, which boosting, gradient flow and PCR always need. ``"small_lam"`` and
        ``"large_lam"`` are ridge's first-order and second-order expansions about 0 and infinity.
        All but probing need min(n, p) of at most 5,000.
    atol
        The root-mean-square error allowed over all the predictors, when probing.
    n_probes, rng, max_probes, client, progress
        As in `trace`.

    Returns
    -------
    Estimate
        Its arrays carry X's column labels.

    Examples
    --------
    >>> from mfshrink import Ridge
    >>> A = Ridge([[1, 0, 1], [0, 1, 1]], intercept=False).smoother(1)
    >>> loe(A).value.round(3), round(loe(A, [0, 2]).value, 3)
    (array([0.375, 0.375, 0.5  ]), 0.125)
    """
    check_choice(method, "method", _METHODS)
    atol, n_probes = read_accuracy(atol, n_probes)
    options = ProbeOptions.read(rng, max_probes, client, progress)
    if subset is not None and predictors is not None:
        raise ValueError("give subset, for one joint value, or predictors, for one each")
    if hasattr(A, "expression"):  # a model with several penalties
        from mfshrink.analysis.loe.terms import several_penalties

        return several_penalties(A, subset, predictors, method, atol, n_probes, options)
    smoother = regression_smoother(A, "loe")
    regression = smoother.regression
    read = partial(read_positions, size=regression.shape[1], labels=regression.labels)
    if subset is not None:
        return _joint(smoother, read(subset, name="subset"), method, options)
    chosen = None if predictors is None else read(predictors, name="predictors")

    def labelled(estimate: Estimate) -> Estimate:
        if smoother.lam >= 0 and method not in _EXPANSIONS:
            estimate = estimate.clipped(0.0, 1.0)
        if chosen is None or regression.labels is None:
            return estimate.rearranged(partial(by_predictor, regression))
        labels = replace(regression.labels, index=regression.labels.index[chosen])
        return estimate.rearranged(lambda values: label_rows(values, labels))

    if method in _EXPANSIONS:
        every = _expansion(smoother, method)
        return labelled(every if chosen is None else every[chosen])

    def by_solves(ridge: RidgeSmoother) -> Estimate:
        solved = solved_expression(ridge)
        return solved.estimate(atol, options, n_probes) if chosen is None else solved.each(chosen)

    solves = len(chosen) if chosen is not None else 0 if n_probes else USUAL_PROBES
    route = partial(_by_route, smoother, method, solves, options)
    return finished(lambda: route(lambda exact: exact.singles(chosen), by_solves), labelled)


def _by_route(
    smoother: RegressionSmoother,
    method: str,
    solves: int,
    options: ProbeOptions,
    exactly: Callable[[ExactExpression], Any],
    by_solves: Callable[[RidgeSmoother], Estimate],
) -> Estimate:
    """An iterated ridge takes about so many `solves`, unless decomposing proves the quicker."""

    def decomposed(smoother: RegressionSmoother) -> Estimate:
        task = "exact loe" if smoother.filter == RIDGE else "loe of any filter but ridge"
        regression = decomposable(smoother.regression, task)
        return Estimate.exact(exactly(ExactExpression(smoother, regression)))

    def measure(smoother: RegressionSmoother) -> Estimate:
        return by_solves(smoother) if isinstance(smoother, RidgeSmoother) else decomposed(smoother)

    if method == "exact" or smoother.filter != RIDGE:
        return decomposed(smoother)
    return by_quicker_route(measure, smoother, solves, options)


def _joint(
    smoother: RegressionSmoother, positions: Array, method: str, options: ProbeOptions
) -> Estimate:
    if method in _EXPANSIONS:
        raise ValueError(f"method={method!r} is for single predictors, not a subset")
    if len(positions) > MAX_DENSE_SIDE:
        raise ValueError(f"subset may hold {MAX_DENSE_SIDE:,} predictors, not {len(positions):,}")
    route = partial(_by_route, smoother, method, len(positions), options)
    estimate = route(lambda A: A.joint(positions), lambda A: solved_expression(A).joint(positions))
    return estimate.clipped(0.0, 1.0).rearranged(float) if smoother.lam >= 0 else estimate


def _expansion(smoother: RegressionSmoother, method: str) -> Estimate:
    regression, lam = smoother.regression, smoother.lam
    if smoother.filter != RIDGE or regression.penalty is not None:
        raise ValueError(f"method={method!r} is for ridge with a positive diagonal penalty")
    if (lam == 0 and method == "large_lam") or (np.isinf(lam) and method == "small_lam"):
        raise ValueError(f"method={method!r} has no value at lam={lam}")
    regression = decomposable(regression, f"method={method!r}")
    decomposition = regression.decomposition
    if method == "small_lam":
        ridgeless, variances = ridgeless_pair(decomposition)
        values = ridgeless - lam * variances
    else:
        mu = decomposition.eigenvalues
        values = squared_loadings(decomposition, None, mu * (mu / lam - (mu / lam) ** 2))
    # The interval reaches to the true value, so that it shows how good the expansion is.
    truth = ExactExpression(smoother, regression).singles()
    interval = np.minimum(values, truth), np.maximum(values, truth)
    return Estimate(values, np.zeros(len(values)), interval, 0, method)
