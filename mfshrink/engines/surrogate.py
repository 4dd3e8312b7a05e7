"""What the profiles of the iterative engine share: their hooks, and the bounds on their errors."""

from abc import abstractmethod
from collections.abc import Collection
from typing import Self

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.criteria import Terms
from mfshrink.engines.profile import Profile
from mfshrink.engines.smoothers.filters import Filter
from mfshrink.linalg.measure import Measure
from mfshrink.linalg.pencil import Pencil

_STANDARD_ERRORS = 3.0
NEGLIGIBLE_DOUBT = 2e-3  # a bound this close to the estimate gains nothing from more work
MOST_PROBES = 1024  # for telling two minima apart
_SCORE_RTOL = 1e-2  # the standard error of n - df in a reported score
_MOST_SCORE_PROBES, _MOST_SLOPE_PROBES = 256, 64


class Surrogate(Profile):
    """A profile from iterations on a `pencil`, which is accurate only where it has been refined."""

    pencil: Pencil

    @abstractmethod
    def started(self) -> Self:
        """With the middle of the spectrum solved, where a search begins."""

    @abstractmethod
    def covering(self, lams: Array) -> Self:
        """With terms that are roughly right at these lams."""

    @abstractmethod
    def reported(self, lams: Array, needs: Collection[str]) -> Terms:
        """The terms after whatever work makes them fit to report, which is not kept."""

    @abstractmethod
    def refined(self, near: Array, needs: Collection[str]) -> Self | None: ...

    def plain(self) -> "Surrogate":
        """Without what only one criterion reads."""
        return self

    def with_least_squares(self) -> Self | None:
        """Knowing the least RSS, if that is news and bounds anything."""
        return None

    def start(self, lam: float, targets: Array) -> Array | None:
        """A starting point for the solve of some targets."""
        return None


def leeway(solved: Collection[float], lams: Array) -> Array:
    """The most by which two Stieltjes functions can differ, as a factor, at each of `lams`.

    They share their values and slopes at the `solved` lams. In s = sqrt(lam) such a function gives
    one with a positive real part, so the Schwarz-Pick lemma bounds it by a Blaschke product.
    """
    poles, roots = np.sqrt(list(solved))[:, None], np.sqrt(lams)
    product = np.prod(((roots - poles) / (roots + poles)) ** 2, axis=0)
    return ((1 + product) / np.maximum(1 - product, 1e-30)) ** 2


def probes_for_slope(spread: float) -> float:
    """The probes that fix the slope of df in log(lam), which is `spread`, to about 5%."""
    return min(200 / spread, _MOST_SLOPE_PROBES) if spread > 1e-2 else 0


def probes_for_score(shrink: Filter, modes: Measure, lam: float, left: float) -> float:
    """The probes that fix n - df, which is `left`, well enough to report a score."""
    # A probe's variance is at most twice the sum of squares of q, or of 1 - q.
    shares = (share(modes.nodes, lam) for share in (shrink.kept, shrink.dropped))
    variance = 2 * min(modes.integrate(share**2)[0] for share in shares)
    return min(variance / max(_SCORE_RTOL * left, 1e-100) ** 2, _MOST_SCORE_PROBES)


def sampling_reach(modes: Measure, values: Array, near: Array, n_probes: float) -> Array:
    """How far probes may misjudge ``tr f - tr g``: shape (functions f, functions g).

    The rows of `values` and `near` hold each f and each g at the nodes. For signs z, the variance
    of z'Mz is at most 2 tr (M - cI)^2, whatever c.
    """
    weights = modes.weights[:, 0]
    shares = weights / max(weights.sum(), 1e-300)
    f, g = (
        (rows - (rows @ shares)[:, None]) * np.sqrt(weights)
        for rows in (
            np.nan_to_num(values, posinf=0, neginf=0),
            np.nan_to_num(near, posinf=0, neginf=0),
        )
    )
    squares = (f * f).sum(axis=1)[:, None] + (g * g).sum(axis=1) - 2 * f @ g.T
    return _STANDARD_ERRORS * np.sqrt(2 * np.maximum(squares, 0) / n_probes)


def left_reach(
    shrink: Filter, modes: Measure, unreached: float, lams: Array, near: Array, n_probes: float
) -> Array:
    """How far probes may misjudge the log of n - df at each lam, given its value at `near`.

    `unreached` is the part of n - df that lies outside the probes' space, and may be negative.
    """

    def relative(at: Array) -> Array:
        dropped = shrink.dropped(modes.nodes[:, 0], at[:, None])
        return dropped / np.maximum(dropped @ modes.weights + unreached, 1e-300)

    with np.errstate(over="ignore", invalid="ignore"):
        return np.nan_to_num(sampling_reach(modes, relative(lams), relative(near), n_probes), nan=9)


def log_det_reach(
    shrink: Filter, modes: Measure, lams: Array, near: Array, n_probes: float
) -> Array:
    """The same for the log determinant itself."""
    logs, base = (shrink.log_dropped(modes.nodes[:, 0], at[:, None]) for at in (lams, near))
    return sampling_reach(modes, logs, base, n_probes)
