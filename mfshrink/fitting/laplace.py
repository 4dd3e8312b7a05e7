"""Choosing lams for a family, by Laplace's approximation to the marginal likelihood.

With N a basis of the unpenalised directions and H = X'WX + S, the criterion is

    V = (deviance + b'Sb) / dispersion + log det H - log det N'WN - log det+ S.

Its derivative in a log lam is that of REML for the working problem, plus the *drift* of the
determinants as W changes with the fit (Wood 2011). Without that part, which is PQL, the variance of
a factor with few binary rows to a level comes out too small. Dividing by N'WN is Jeffreys' prior,
without which V falls for ever as lam goes to 0 on data that can be separated.

So each round lets the model's own search minimise REML for the working problem, with the drift
folded in, and a secant method finds where that proposal returns its own lams.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from mfshrink._arrays import column_totals
from mfshrink._progress import Progress
from mfshrink._types import Array
from mfshrink.errors import ConvergenceError
from mfshrink.fitting.irls import Linearised, Working, converge
from mfshrink.fitting.likelihood import Likelihood, Point

# On a last step in log lam, which is still taken.
EXACT_TOLERANCE, PROBED_TOLERANCE = 1e-2, 5e-2
DF_TOLERANCE = 1e-5  # for a df or a cutoff, which is to be met exactly
_MAX_ROUNDS = 80
_WOBBLE = 0.1  # what is tolerated after half of those, where the criterion must be all but flat
_SOLVE_RTOL, _ROUGHEST_FIT, _FINEST_FIT, _SHARE_OF_NOISE = 1e-2, 0.1, 1e-5, 0.1
_MOST_STRETCH, _BLIND_STRETCH, _LONGEST_STRETCHED = 10.0, 3.0, np.log(10.0)
_FREE_TURNS = 2  # after more, only an ever longer run lets steps grow, so that no cycle lasts
_NO_DF = 1e-6
NEAREST = np.log(4.0)  # in log lam: wider than a scan's step, and than a rough fit's error


@dataclass(frozen=True)
class Proposal:
    """The best lams for a working problem, of shape (penalties, 1 or targets).

    Attributes
    ----------
    lams
        Finite where they were chosen.
    side
        -1 or 1 at the lower or upper end of the range, and otherwise 0.
    above
        What the upper end stands for.
    tolerance
        The change of each log lam that does not matter.
    local
        The working problem, which the next step reuses.
    """

    lams: Array
    side: Array
    above: Array | float
    tolerance: Array | float
    local: Linearised


# From a working problem, its point, and the lams that gave that point if there were any.
Proposer = Callable[[Linearised, Point, Array | None], Proposal]
Found = tuple[Array, Array, Point]  # lams, which of them are at a limit, and a point near them


def drift_factors(drift: Array, penalty: Array, df: Array) -> tuple[Array, Array]:
    """Factors on the penalty and the df that add `drift` to their difference.

    Both are at least 1, and all three fade together as lam grows, so the limits stay as they were.
    """
    rise, fall = np.maximum(drift, 0), np.maximum(-drift, 0)
    return 1 + rise / (np.maximum(penalty, 0) + _NO_DF), 1 + fall / (np.maximum(df, 0) + _NO_DF)


class TrustRegion:
    """How far in log lam a scan may look. Each turn back halves the leap that led to it.

    A working problem misjudges distant lams. A close fit has little weight left, and makes light of
    a far higher lam; a smooth one overrates the gain of fitting an unlikely event. The search would
    go back and forth, and stop at no minimum.
    """

    def __init__(self, reach: Array | float = np.inf) -> None:
        self.reach, self.gap = reach, np.zeros(1)

    def __call__(self, scan: Callable[[tuple[Array, Array]], Proposal], lams: Array) -> Proposal:
        """The best proposal that is trusted, from a `scan` between two log lams."""
        here = np.log(lams)
        while True:
            proposal = scan((here - self.reach, here + self.reach))
            gap, before = np.log(proposal.lams) - here, self.reach
            narrowed = np.clip(np.abs(self.gap) / 2, NEAREST, before)
            self.reach = np.where(gap * self.gap < 0, narrowed, before)
            if not ((np.abs(gap) > self.reach) & (self.reach < before)).any():
                self.gap = gap
                return proposal


class _Secant:
    """Steps towards a fixed point, for each log lam by itself (Wegstein 1958)."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.gap, self.step, self.radius = np.zeros(shape), np.zeros(shape), np.full(shape, np.inf)
        self.turns = self.run = np.zeros(shape, int)

    def __call__(self, gap: Array, is_inner: Array) -> Array:
        """The step, where the proposal lies `gap` away."""
        closed, is_back = self.gap - gap, gap * self.step < 0
        with np.errstate(divide="ignore", invalid="ignore"):
            stretch = np.where(closed * self.step > 0, self.step / closed, _BLIND_STRETCH)
        stretch = np.where(is_inner & (self.step != 0), np.minimum(stretch, _MOST_STRETCH), 1)
        # Where noise or a jump leaves no fixed point, each turn back narrows the search.
        narrowed = np.maximum(0.7 * np.abs(self.step), np.minimum(self.radius, 2) / 4)
        self.turns, self.run = self.turns + is_back, np.where(is_back, 0, self.run + 1)
        radius = np.where(is_back, narrowed, 1.2 * self.radius)
        wary = self.radius * np.where(is_back, 0.5, np.where(self.run > self.turns, 2, 1))
        wary = np.where(is_back, np.minimum(radius, wary), wary)
        self.radius = np.where(self.turns > _FREE_TURNS, wary, radius)
        reach = np.minimum(np.maximum(np.abs(gap), _LONGEST_STRETCHED), self.radius)
        self.gap, self.step = gap, np.clip(stretch * gap, -reach, reach)
        return self.step


def _unnoticed(likelihood: Likelihood, point: Point) -> float:
    """An error of the predictor that is lost in the noise of one row, though its count be large."""
    if not likelihood.has_changing_weights:
        return np.inf
    precision = column_totals(None, point.curvature).max() / len(point.curvature)
    return max(_SHARE_OF_NOISE * np.sqrt((likelihood.dispersion or 1) / precision), _FINEST_FIT)


def choose(working: Working, propose: Proposer, start: Point | None = None) -> Found:
    """Where the proposer returns its own lams."""
    likelihood, point = working.likelihood, start or working.likelihood.first_guess()
    proposal = propose(working.linearised(point, point.curvature, _SOLVE_RTOL), point, None)
    lams, side, size, secant = proposal.lams, proposal.side, np.inf, _Secant(proposal.lams.shape)
    with Progress(working.settings.probing.progress, "choosing lam", "round") as progress:
        for round_ in range(_MAX_ROUNDS):
            least = min(float(np.min(proposal.tolerance)) / 2, _unnoticed(likelihood, point))
            rtol = min(max(size / 20, least), _ROUGHEST_FIT)
            point, report = converge(working, lams, replace(point, dual=None), rtol, proposal.local)
            report.require(None)
            weights = likelihood.information(point)
            proposal = propose(working.linearised(point, weights, _SOLVE_RTOL), point, lams)
            is_held = (proposal.lams == lams) | (proposal.side * side > 0)
            with np.errstate(divide="ignore", invalid="ignore"):
                gap = np.where(is_held, 0, np.log(proposal.lams / lams))
            step = secant(gap, (proposal.side == 0) & (side == 0))
            lams, side = lams * np.exp(step), proposal.side * (step == gap)
            progress.advance()
            # A fit that was rough for a long step must not end the search by chance.
            tolerance = np.maximum(proposal.tolerance, _WOBBLE * (round_ >= _MAX_ROUNDS // 2))
            if (np.abs(step) <= tolerance).all() and report.error <= 4 * least:
                return np.where(side > 0, proposal.above, lams), side != 0, point
            size = float(np.abs(step).max())
    raise ConvergenceError(f"the search for lam did not settle in {_MAX_ROUNDS} rounds: give lam")
