"""The level of expression of a large ridge: by a solve for each predictor, or from probes."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from mfshrink._arrays import column_products, spans
from mfshrink._blocks import unit_block
from mfshrink._devices.block import beside, to_device, to_host
from mfshrink._devices.sparse import sparse_beside
from mfshrink._types import Array
from mfshrink.analysis.loe.exact import TOUCHES_NULL_SPACE, penalised_contrasts
from mfshrink.analysis.loe.pooling import Pooling
from mfshrink.errors import ConvergenceError
from mfshrink.estimate import Estimate
from mfshrink.linalg.cg import Jacobi, System, solve
from mfshrink.probing.diagonal import entries_at, measure_diagonal, rms_within, solved
from mfshrink.probing.loop import Moments, Sampler, gather, interval_factor, probes_needed
from mfshrink.probing.probes import ProbeOptions, Probes
from mfshrink.probing.routes import Measurable
from mfshrink.structures.design.ridge import RidgeSmoother
from mfshrink.structures.design.samplers import RidgeExpression

_LEAST_PROBES = 16  # with fewer, a pooled estimate understates its error
_SOLVED_OUTLIERS, _OUTLYING = 8, 5


def solved_expression(smoother: RidgeSmoother) -> "_DiagonalPenalty | _GeneralPenalty":
    """The analysis that suits the smoother's penalty."""
    kind = _GeneralPenalty if smoother.regression.has_general_penalty else _DiagonalPenalty
    return kind(smoother)


def determinant(matrix: Array, accuracy: float) -> Estimate:
    value = float(np.linalg.det(matrix))
    # An error in the matrix moves the determinant by at most its size times the largest cofactor.
    cofactor = np.prod(np.linalg.svd(matrix, compute_uv=False)[:-1])
    reach = float(accuracy * len(matrix) * cofactor * np.sqrt(np.abs(matrix).max(initial=0)))
    return Estimate(value, 0.0, (value - reach, value + reach), 0, "exact")


class _DiagonalPenalty(Measurable):
    """S G, whose principal minors are the levels of expression, less its unpenalised rows."""

    symmetric = True

    def __init__(self, smoother: RidgeSmoother) -> None:
        regression = smoother.regression
        super().__init__((regression.shape[1],) * 2)
        self.smoother, self.accuracy = smoother, smoother.accuracy
        self.probe_block, self.concurrent = smoother.probe_block, smoother.concurrent
        self.device, mask = smoother.device, regression.penalty
        self.is_free = (np.zeros(self.shape[0], bool) if mask is None else mask == 0)[:, None]

    def apply(self, block: Array) -> Array:
        fitted = self.smoother.regression.design.apply(block * ~beside(self.is_free, block))
        coef, report = self.smoother.coefficients(fitted)
        return np.where(beside(self.is_free, block), block, report.require(coef))

    def exact_diagonal(self) -> Array | None:
        smoother = self.smoother
        if smoother.lam == np.inf:
            return self.is_free[:, 0].astype(np.float64)
        if smoother.lam == 0 and smoother.exact_trace(1) is not None:
            return (smoother.regression.squared_norms > 0).astype(np.float64)
        return None

    def diagonal_sampler(self, atol: float) -> Sampler | None:
        return RidgeExpression(self.smoother, atol) if self.smoother.has_draws else None

    def estimate(self, atol: float, options: ProbeOptions, n_probes: int | None) -> Estimate:
        smoother = self.smoother
        if not smoother.has_draws:
            return measure_diagonal(self, atol, options, n_probes=n_probes)
        squares = smoother.regression.squared_norms * ~self.is_free[:, 0]
        pooled = Pooling(squares / (squares + smoother.lam))

        def excess(unbiased: Estimate) -> float:
            too_few = min(_LEAST_PROBES, options.max_probes) / unbiased.n_probes
            return max(rms_within(atol)(pooled(unbiased)), too_few)

        found = pooled(measure_diagonal(self, atol, options, excess, n_probes))
        return found if n_probes is not None else self._with_worst_solved(found, atol)

    def _with_worst_solved(self, found: Estimate, atol: float) -> Estimate:
        """Aliased predictors are the noisiest under probes, and the ones most looked for."""
        worst = np.flatnonzero(found.stderr > _OUTLYING * atol)
        if not 0 < len(worst) <= _SOLVED_OUTLIERS:
            return found
        rough = _DiagonalPenalty(self.smoother.with_accuracy(max(self.accuracy, atol / 10)))
        exact, mended = rough.each(worst), found.rearranged(np.copy)
        mended.value[worst], mended.stderr[worst] = exact.value, 0
        for end, own in zip(mended.interval, exact.interval, strict=True):
            end[worst] = own
        return mended

    def each(self, positions: Array) -> Estimate:
        return solved(
            entries_at(self.apply, self.shape[0], positions, self.probe_block, self.device),
            self.accuracy,
        )

    def joint(self, positions: Array) -> Estimate:
        minor = np.empty((len(positions),) * 2)
        for group in spans(len(positions), self.probe_block):
            units = unit_block(self.shape[0], positions[group], self.device)
            minor[:, group] = to_host(self.apply(units)[positions])
        return determinant(minor, self.accuracy)


class _GeneralPenalty(Sampler):
    """LoE is a ratio of minors: those of inv(P) - lam S = inv(P) G S, over those of inv(P).

    A predictor that the null space of P reaches is free, and has LoE 1.
    """

    method = "ratio"

    def __init__(self, smoother: RidgeSmoother) -> None:
        self.smoother, self.pencil = smoother, smoother.pencil
        self.block, self.concurrent = smoother.probe_block, smoother.concurrent
        self.device = smoother.device
        self.null_basis = self.pencil.null_basis  # type: ignore[attr-defined]
        self.is_penalised = np.sqrt((self.null_basis**2).sum(axis=1)) <= TOUCHES_NULL_SPACE

    @cached_property
    def _diagonal(self) -> Array:
        penalty: Any = self.smoother.regression.penalty
        return penalty.diagonal() if hasattr(penalty, "diagonal") else np.ones(self.pencil.size)

    def _penalised(self, block: Array) -> Array:
        if not self.null_basis.shape[1]:
            return block
        basis = sparse_beside(self.null_basis, block)
        return block - basis @ (basis.T @ block)

    def _prior(self, sources: Array) -> Array:
        """The pseudo-inverse of P, on vectors in its range."""
        scaling, smoother = Jacobi(self._diagonal), self.smoother
        system = System(
            self.pencil.penalty,
            lambda r: self._penalised(scaling(self._penalised(r))),
            0,
            self.block,
        )
        solution, report = solve(
            system, sources, rtol=smoother.accuracy, max_iter=smoother.max_iter
        )
        return report.require(solution)

    def _images(self, sources: Array) -> tuple[Array, Array]:
        """(inv(P) - lam S) sources, without the subtraction, and inv(P) sources."""
        prior = self._prior(sources)
        explained, report = self.smoother.coefficients(self.pencil.matmat(prior))
        return report.require(explained), prior

    def each(self, positions: Array) -> Estimate:
        levels, inside = np.ones(len(positions)), np.flatnonzero(self.is_penalised[positions])
        for group in spans(len(inside), self.block):
            units = unit_block(self.pencil.size, positions[inside[group]], self.device)
            top, bottom = (column_products(units, image) for image in self._images(units))
            levels[inside[group]] = top / bottom
        return solved(levels, 2 * self.smoother.accuracy)

    def joint(self, positions: Array) -> Estimate:
        rows = self.null_basis[positions]
        contrasts = penalised_contrasts(rows.toarray() if hasattr(rows, "toarray") else rows)
        minors = np.empty((2, contrasts.shape[1], contrasts.shape[1]))
        for group in spans(contrasts.shape[1], self.block):
            sources = to_device(np.zeros((self.pencil.size, group.stop - group.start)), self.device)
            sources[positions] = contrasts[:, group]
            minors[:, :, group] = [
                contrasts.T @ to_host(image[positions]) for image in self._images(sources)
            ]
        return determinant(np.linalg.solve(minors[1], minors[0]), 2 * self.smoother.accuracy)

    def __call__(self, probes: Probes) -> Moments:
        """Samples of both diagonals, and of their sum, which carries their covariance."""
        pencil, inside = self.pencil, self.is_penalised
        if pencil.root_rows and self.smoother.has_draws:
            root_lam = np.sqrt(self.smoother.solved_lam)
            noise = pencil.root_adjoint(probes.signs(pencil.root_rows, 1))
            data = pencil.rmatmat(probes.signs(pencil.rows))
            draws = root_lam * self.smoother.inverse(data + root_lam * noise)[inside]
            top = (self._prior(noise)[inside] - draws) ** 2
            bottom = top + draws**2
        else:
            signs = probes.signs(pencil.size) * inside[:, None]
            balance = np.sqrt(self._diagonal)[:, None]
            images = self._images(signs * balance)
            top, bottom = (signs[inside] * image[inside] / balance[inside] for image in images)
        return Moments.of(np.stack([top, bottom, top + bottom]))

    def _ratio(self, means: Estimate) -> Estimate:
        (top, bottom, _), (of_top, of_bottom, of_sum) = means.value, means.stderr**2
        bottom = np.maximum(bottom, np.sqrt(of_bottom) if means.n_probes > 1 else 1e-300)
        ratio = top / bottom
        with np.errstate(invalid="ignore"):
            spread = of_top - ratio * (of_sum - of_top - of_bottom) + ratio**2 * of_bottom
        value, stderr = np.ones(self.pencil.size), np.zeros(self.pencil.size)
        value[self.is_penalised] = ratio
        stderr[self.is_penalised] = np.sqrt(np.nan_to_num(spread, nan=1e300).clip(0)) / bottom
        reach = stderr * interval_factor(max(2, means.n_probes)) + 2 * self.smoother.accuracy
        return replace(means, value=value, stderr=stderr, interval=(value - reach, value + reach))

    def estimate(self, atol: float, options: ProbeOptions, n_probes: int | None) -> Estimate:
        every, count = np.arange(self.pencil.size), int(self.is_penalised.sum())
        if count == 0 or (count <= 32 and n_probes is None):
            return self.each(every)
        if n_probes is not None:
            return self._ratio(gather(self, options, None, n_probes=n_probes).estimate(self.method))

        def excess(means: Estimate) -> float:
            return rms_within(atol)(self._ratio(means))

        def dearer_than_exact(moments: Moments, needed: int) -> bool:
            return moments.count >= 32 and needed > count and count <= options.max_probes

        moments = gather(self, options, excess, give_up=dearer_than_exact)
        estimate = self._ratio(moments.estimate(self.method))
        if probes_needed(moments, excess) <= moments.count:
            return estimate
        if count <= options.max_probes:
            return self.each(every)
        raise ConvergenceError(
            f"after {moments.count} probes the error is still above atol: raise max_probes or "
            "atol, or name the predictors wanted",
            estimate,
        )
