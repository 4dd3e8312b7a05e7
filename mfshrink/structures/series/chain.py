"""Weighted least squares whose unknowns form a chain of small states."""

import math
from dataclasses import dataclass

import numpy as np

from mfshrink._types import Array
from mfshrink.structures.series.kernels.chain import CONSTRAINT, PENALTY, smooth
from mfshrink.structures.series.kernels.filters import SLACK
from mfshrink.structures.series.system import log_determinant, repeated

LIKELIHOOD, MEANS, COVARIANCES = 0, 1, 2
_LOOSE = 1e12


@dataclass(frozen=True)
class Rows:
    """Terms ``weights * (coefficients @ x - y[sources])^2``, in the variables x of given steps.

    All but `steps` may be given once for every row. A source of -1 stands for the value 0.
    """

    steps: Array
    coefficients: Array
    weights: Array | float
    role: int
    sources: Array | int = -1


@dataclass(frozen=True)
class Posterior:
    """The result of a pass; the last axis of every array runs over columns.

    `means` is (steps, readouts), `directions` (steps, readouts, v) and `variances` (steps, v):
    the readouts' covariance is the sum over v of the variance times the direction's outer product.
    """

    penalised_rss: Array
    log_det: Array
    trace: Array
    rss: Array
    means: Array
    directions: Array
    variances: Array

    def loose_step(self) -> int | None:
        """The first step with a direction that only rounding error fixes."""
        sizes = np.abs(self.directions).max(axis=1) * np.sqrt(np.abs(self.variances))
        loose = np.argwhere(~(sizes < _LOOSE))
        return int(loose[0, 0]) if len(loose) else None

    def covariance(self, first: int, second: int) -> Array:
        """Between two readouts, at each step."""
        return (self.directions[:, first] * self.directions[:, second] * self.variances).sum(1)


class Chain:
    """``back[t]`` maps the variables of step t to the state of the step before."""

    def __init__(self, back: Array, groups: list[Rows], readout: Array) -> None:
        self._back, self._readout = back, readout
        counts = np.zeros(len(back) + 1, np.int64)
        places = []
        for group in groups:  # each is in the order of its steps
            rank = np.arange(len(group.steps)) - np.searchsorted(group.steps, group.steps)
            places.append(counts[group.steps + 1] + rank)
            counts[1:] += np.bincount(group.steps, minlength=len(back))
        self._bounds = np.cumsum(counts)
        total = self._bounds[-1]
        self._rows, self._weights = np.empty((total, back.shape[2])), np.empty(total)
        self._roles, self._sources = np.empty(total, np.int8), np.empty(total, np.int64)
        for group, place in zip(groups, places, strict=True):
            place += self._bounds[group.steps]
            self._rows[place], self._weights[place] = group.coefficients, group.weights
            self._roles[place], self._sources[place] = group.role, group.sources
        self._n_penalties = int(np.count_nonzero(self._roles == PENALTY))

    def respond(self, forces: Array, size: int, lam: Array) -> Array:
        """The readouts that solve the normal equations for these forces on them, with data of 0."""
        count = forces.shape[-1]
        y, lams = repeated(0.0, (size, count)), np.full((1, count), lam)
        return self.run(y, lams, MEANS, read=True, forces=forces.reshape(-1, count)).means

    def run(
        self, y: Array, lams: Array, depth: int, *, read: bool = False, forces: Array | None = None
    ) -> Posterior:
        """One pass with a row of lams. `log_det` leaves out one log(lam) for each penalty."""
        (steps, kept, size), count = self._back.shape, lams.shape[1]
        shown, readouts = steps * read, len(self._readout)
        totals = np.zeros((5, count), lams.dtype)
        means = np.empty((shown, readouts, count), lams.dtype)
        spreads = np.empty((shown * (depth == COVARIANCES), readouts + 1, size, count), lams.dtype)
        forces = totals[:0] if forces is None else forces
        rows = self._bounds, self._rows, self._weights, self._roles, self._sources
        smooth(
            [y, totals, lams, means.reshape(-1, count), spreads.reshape(-1, count), forces],
            (self._back, *rows, self._readout, depth),
            cells=steps * (math.comb(size + 2, 2) - math.comb(kept + 2, 2)) * (depth > 0),
            operations=(len(self._rows) + steps * kept) * 8 * size**2 * (1 + depth),
        )
        log_det = log_determinant(totals) - self._n_penalties * np.log(lams[0])
        variances = spreads[:, -1]
        return Posterior(
            totals[0], log_det, totals[3], totals[4], means, spreads[:, :-1], variances
        )


def difference_steps(size: int) -> Array:
    """From (z, -dz, d^2 z, ...) and one more difference, to the first `size` a step earlier."""
    return np.eye(size, size + 1) + np.eye(size, size + 1, 1)


def penalty_rows(steps: Array, coefficients: Array, weights: Array) -> list[Rows]:
    """Penalties with these weights. Those of weight 0 stay slack however large lam is."""
    coefficients = np.broadcast_to(coefficients, (len(steps), coefficients.shape[-1]))
    kept = weights > 0
    return [
        Rows(steps[kept], coefficients[kept], weights[kept], PENALTY),
        Rows(steps[~kept], coefficients[~kept], SLACK, CONSTRAINT),
    ]
