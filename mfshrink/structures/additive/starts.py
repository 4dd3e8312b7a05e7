"""Where else REML may have a minimum: there is one for each scale at which a term holds signal.

A curve may have a trend and a ripple. A user's matrix can hold directions of very different
lengths, from its units or from columns that nearly repeat. Under little noise, any of several terms
may hold the same signal alone, as may either axis of a tensor. Fisher scoring climbs from tiny lams
to the lowest minimum, and falls from huge ones to the highest. Mixed starts find those between.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, combinations, product
from typing import Any

import numpy as np
from scipy.special import betaincinv

from mfshrink._arrays import quotient
from mfshrink._devices.block import to_host
from mfshrink._types import Array
from mfshrink.errors import ConvergenceError
from mfshrink.fitting import reml
from mfshrink.linalg.cg import Iterate
from mfshrink.linalg.effort import spend
from mfshrink.parallel.threads import serial_blas
from mfshrink.structures.additive.blocks import Block
from mfshrink.structures.additive.dual import is_cut_short, least_lams
from mfshrink.structures.additive.routes import HEAVY, SMALL_CORE, patience, round_work
from mfshrink.structures.additive.score import Scorer, joint_score

_NEAR_COPY = 1e-8  # the share of a column's squared length that a near copy of it adds
_LEAST_EXACT, _LEAST_ROOTED = 1e-11, 1e-14  # over the typical lam, clear of the least shifts
_UNEVEN = 1e3  # a ratio of squared lengths within which minima seldom part
_LITTLE_NOISE = 0.05  # of the variance of y
_NO_NOISE = 1e-4  # of the RSS that the noise variance calls for: a rough solve leaves nearly that
# Mixed starts, at the work of one round each, may add up to the first: they then take a second or
# so. Once the first minimum is beaten, there are never fewer than the second, which is about all
# that four lams can have.
_WORK, _FEWEST = 1e9, 64
_BEYOND = 10  # in log lam: how far a descent that meets the dual's least lams might have gone on
MOST_PROBES = 128
_SURE, _SLACK = 2.5, 0.01  # standard errors; and the rise in V, for each row, that does not matter
_MOVE = 10  # the least change of a lam that makes another start
_START = 60  # the place of 1 among the `_MULTIPLES` of a term's lam: rounding allows no less
_MULTIPLES = np.exp(np.arange(-_START, 41) / 2)[:, None]
_TOLERANCE = 0.1  # of a descent from another start, and the least gain that counts
_NEAR = 0.15  # in every df: the descent is then on its way to the same minimum
_LOOK_STEPS, _SCOUT_STEPS = 100, 500  # of a solve that looks for signal, and of one that follows it
_BATCHES, _CHANCE = 4, 1e-6  # the most looks, and how often noise alone would pass for signal
_FAR = 0.9  # the share of a slope's squared length that lies along its level's indicator
_HOPEFUL, _MOST_LINES = 20, 8  # the rise in V under which a dip is followed; and how many, singly
_SOME_DF, _WEAK = 0.5, 4  # a term with those df is weak if V rises less without it


def least_share(scorer: Scorer, typical: Array) -> Array | float:
    """The least lams that the route resolves, over the typical ones."""
    system, least = scorer.response.system, reml.LEAST_LAM
    if system.route.is_exact:
        least = _LEAST_ROOTED if system.has_root else _LEAST_EXACT
    return np.maximum(least, least_lams(system) / typical) if system.route.is_dual else least


def _along_lines(scorer: Scorer, lams: Array, lines: Array) -> Array:
    """The criterion, less a constant, at the `_MULTIPLES` of the lams that each line marks.

    Multiplying a part of S by t multiplies det H by ``det(I + M (t - 1))``, where M has the
    eigenvalues of `Factor.modes`. So those serve every t.
    """
    factor, values = scorer.factor(lams), []
    coef, whole = map(to_host, scorer.fitted(factor))
    for shares in (lines @ factor.shares).clip(0, 1):
        own, part = np.flatnonzero(shares), shares * factor.shifts
        dropped, vectors = factor.modes(own, part[own])
        gains = 1 - dropped + _MULTIPLES * dropped
        changes = (_MULTIPLES - 1) / gains @ (vectors.T * np.sqrt(part[own]) @ coef[own]) ** 2
        log_dets = np.log(gains / (1 - shares[own] + _MULTIPLES * shares[own])).sum(axis=1)
        wholes = np.maximum(whole + changes, _NEAR_COPY * whole)
        values.append(scorer.value(wholes, log_dets[:, None]))
    return np.array(values)


def _beyond_ridges(rises: Array) -> Array:
    """Whether each point along each line lies in another dip than the line's own start."""
    below, above = (np.maximum.accumulate(rises[:, _START::way], axis=1) for way in (-1, 1))
    return rises < np.hstack([below[:, :0:-1], above]).clip(0) - _TOLERANCE


def _hidden_signal(scorer: Scorer, lams: Array, low: Array) -> Array | None:
    """Lams to suit a short solve at the `low` ones, if that fits more than it could of noise."""
    factor, left = scorer.factor(low), scorer.left_over
    counts = factor.shares @ (factor.system.residual_diagonal > 0) * (low < lams)
    if not 0 < (count := counts.sum()) < 0.9 * left:
        return None
    coef, whole = scorer.fitted(scorer.factor(lams))
    with serial_blas:
        state = Iterate(factor.iteration, factor.masked(scorer.response.rhs), factor.masked(coef))
        state.run(lambda state: state.energy_error * left / whole, _LOOK_STEPS)
    penalties = to_host(state.solution * factor.penalised(state.solution))
    found = scorer.response.rss(state.solution) + penalties.sum(axis=0)
    if (found >= betaincinv((left - count) / 2, count / 2, _CHANCE) * whole).all():
        return None
    sizes = factor.shares @ (penalties / np.maximum(found, _NEAR_COPY * whole)).mean(axis=1)
    return np.where(low < lams, low * np.maximum(quotient(counts, sizes * (left - count)), 1), lams)


class _Merged(Exception):
    """A descent has come to a minimum that is known."""


class Scouts:
    """Rough descents from other starts, which keep the `best` minimum and its `typical` lams."""

    def __init__(self, scorers: Sequence[Scorer], found: reml.Optimum) -> None:
        settings = scorers[0].settings
        self._may_fall_back = settings.may_fall_back
        settings = replace(settings, max_iter=settings.max_iter or _SCOUT_STEPS)
        self.scorers = [replace(scorer, settings=settings) for scorer in scorers]
        self.system, self.best, self.has_others = scorers[0].response.system, found, False
        self.typical, self._left_over = self.system.typical, scorers[0].left_over
        self.is_in_doubt, self._minima, self._gain = False, [found], 0.0
        self._low, self._high = _NEAR_COPY * self.system.halving.least, self.system.halving.total
        self.is_cut_short, self._work = False, round_work(self.system.design, self.system.route)
        self._started: set[bytes] = set()

    @property
    def _has_direct(self) -> bool:
        return patience(self.system.design) < np.inf

    @property
    def _may_have_slopes(self) -> bool:
        return any(basis.may_have_slopes for basis in self.system.design.bases)

    def _new_score(self, lams: Array) -> reml.Score:
        score = joint_score(self.scorers, lams)
        targets = sum(len(scorer.response.total) for scorer in self.scorers)
        for known in (minimum.score for minimum in self._minima):
            is_lower = (score.value or 0) < (known.value or 0) - _TOLERANCE
            if not is_lower and (np.abs(score.df - known.df) < _NEAR * (known.df + targets)).all():
                raise _Merged
        return score

    def _rise(self, other: reml.Optimum) -> float:
        """From the best minimum to another. A far one may need more probes, or the direct route."""
        scorers, probing = (
            [replace(each) for each in self.scorers],
            self.scorers[0].settings.probing,
        )

        def score_at(count: int, lams: Array, way: Array) -> reml.Score:
            for scorer in scorers:
                scorer.n_probes, scorer.way = count, way
            return joint_score(scorers, lams)

        for count in dict.fromkeys([scorers[0].n_probes, min(MOST_PROBES, probing.max_probes)]):
            rise, error = reml.rise(partial(score_at, count), self.best, other)
            if _SURE * error < abs(rise) + max(1, _SLACK * self._left_over * len(scorers)):
                return rise
        self.is_in_doubt |= self._has_direct
        return rise

    def _descend(self, start: Array) -> bool:
        """False if rounding or slow solves rule out so extreme a start."""
        is_free = self.best.is_free
        typical = np.minimum(np.where(is_free, start, np.inf), self.typical)
        least = least_share(self.scorers[0], typical)
        start = np.where(is_free, np.maximum(start, least * typical), self.best.tried)
        if (key := start.tobytes()) in self._started:
            return True
        self._started.add(key)
        options: Any = {"is_free": is_free, "tolerance": _TOLERANCE, "least": least}
        try:
            other = reml.minimise(self._new_score, typical, start=start, **options)
            rise = self._rise(other)
            if rise < 0 and other.score.interpolates and self.system.route.is_exact:
                for scorer in self.scorers:
                    rise += len(scorer.response.total) * scorer.factor(other.tried).doubt
        except (ConvergenceError, _Merged) as end:
            return isinstance(end, _Merged)
        self._minima.append(other)
        self.has_others |= abs(rise) > 1
        fall = _BEYOND * other.score.gradient[other.is_least].sum()
        self.is_cut_short |= fall > max(rise, 0) + 1 and is_cut_short(self.system, other.tried)
        if rise < -_TOLERANCE:
            self.best, self.typical, self._gain = other, typical, self._gain - rise
        return True

    def _blocks(self, *kinds: str) -> Iterator[tuple[Block, slice]]:
        """Those of these kinds of term whose lams are all free, with the numbers of their lams."""
        design = self.system.design
        numbers = {j for t in design.terms if design.bases[t.basis].kind in kinds for j in t.lams}
        for block, own in zip(design.blocks, design.block_lams, strict=True):
            if len(block.spectra) and own.start in numbers and self.best.is_free[own].all():
                yield block, own

    def _lines(self) -> Iterator[Array]:
        """Masks of lams to move together: each of a small term in the core, and all of them."""
        route, numbers = self.system.route, np.arange(len(self.typical))
        for block, own in self._blocks("smooth", "tensor", *("factor", "block") * route.is_exact):
            if block.is_orthogonal and not self._may_have_slopes:  # levels have one scale
                continue
            if block.size <= SMALL_CORE and np.isin(block.columns, route.core).all():
                yield from (masks := numbers[own, None] == numbers)
                yield from [masks.any(axis=0)] * (len(masks) > 1)

    def _scan(self) -> None:
        """Descend from another dip along each line, or from its top, if V is not far higher."""
        if not len(lines := np.array([*self._lines()])):
            return
        first, route = self.best, self.system.route
        if route.is_exact and len(route.core) <= SMALL_CORE:  # the noise's own line
            lines = np.unique(np.vstack([lines, lines.any(axis=0)]), axis=0)
        values = np.sum([_along_lines(s, first.tried, lines) for s in self.scorers], axis=0)
        rises = values - values[:, _START - 1 : _START + 2].min(axis=1, keepdims=True)
        is_open = _beyond_ridges(rises)
        is_open[lines @ first.is_least, :_START] = False
        if _MOST_LINES * self._work < _WORK:  # the others may hold a weak term's signal better
            is_open[:, -1] |= (lines @ first.score.df > _SOME_DF) & (rises[:, -1] < _WEAK)
        rises[~is_open] = np.inf
        lowest, ends = rises.min(axis=1), first.tried * _MULTIPLES[rises.argmin(axis=1)]
        order, together = np.argsort(lowest), first.tried.copy()
        for j in order[lowest[order] < -_TOLERANCE][::-1]:
            together[lines[j]] = ends[j, lines[j]]
        if lowest.min() < -_TOLERANCE:
            self._descend(together)
        for j in order[lowest[order] < _HOPEFUL][:_MOST_LINES]:
            self._descend(np.where(lines[j], ends[j], first.tried))

    def _look_below(self, lowest: Array) -> None:
        """Outside the core a descent from tiny lams is dear, so it needs a sign that it may pay.

        That can be had only from fewer columns than rows, so terms are looked at in batches.
        """
        first, spectra = self.best.tried, self.system.design.spectra
        sizes = spectra.sign() @ (self.system.residual_diagonal > 0)
        numbers = np.flatnonzero((lowest < first) & (sizes < (room := 0.9 * self._left_over)))
        numbers = numbers[np.argsort(sizes[numbers], kind="stable")]
        # The direct route is the quicker way to such signal, and the only sure one across batches.
        is_dear = self._may_fall_back or sizes[numbers].sum() >= room
        for _ in range(_BATCHES):
            batch, numbers = np.split(numbers, [np.searchsorted(sizes[numbers].cumsum(), room)])
            low = np.where(np.isin(np.arange(len(first)), batch), lowest, self.best.tried)
            starts = (_hidden_signal(s, self.best.tried, low) for s in self.scorers if batch.size)
            start = next((start for start in starts if start is not None), None)
            if start is not None and ((is_dear and self._has_direct) or not self._descend(start)):
                self.is_in_doubt = True
                return

    def _has_far_slopes(self) -> bool:
        """Whether levels have slopes on a column such as years, which all but copy their means."""
        system = self.system
        blocks = [block for block, _ in self._blocks("block", "factor") if block.is_orthogonal]
        if len(blocks) < 2 or not self._may_have_slopes:
            return False
        sums, squares = system.design.columns.moments(system.weights)
        shares = quotient(sums**2, squares) * ~np.isclose(sums, squares, 1e-9, 0)
        least = 0 if system.design.is_one_matrix else _FAR * system.total_weight
        return any(shares[block.columns].sum() > least for block in blocks)

    def _search_extremes(self) -> bool:
        """Descend from each end of the lams that may have several minima. True if any is uneven."""
        route, halving, first = self.system.route, self.system.halving, self.best.tried
        is_low, is_exact, is_high, is_matrix = np.zeros((4, len(first)), bool)
        has_far_slopes, is_exact[:] = self._has_far_slopes(), route.is_exact
        for block, own in self._blocks("block", "factor"):
            is_low[own] = has_far_slopes if block.is_orthogonal else block.penalty is None
            if not block.is_orthogonal:
                seen = block.columns[self.system.residual_diagonal[block.columns] > 0]
                is_exact[own] |= np.isin(seen, route.core).all()
                is_matrix[own] = True
        if is_low.any() and not self.best.score.interpolates:
            if (is_low & is_exact).any():
                self._descend(np.where(is_low & is_exact, self._low, first))
            if (is_low & ~is_exact).any():
                self._look_below(np.where(is_low, self._low, first))
        is_high = is_matrix & (is_exact | (halving.most > HEAVY * halving.median))
        if is_high.any() and not self.is_in_doubt:
            self._descend(np.where(is_high, self._high, first))
        is_crowded = 2 * self.system.design.size > self._left_over
        return bool((is_matrix & (is_crowded | (halving.most > _UNEVEN * halving.least))).any())

    def _moved(self, lams: Array) -> Iterator[Array]:
        """These lams with one in turn sent to an end, or to where its shortest column counts."""
        ends = self._low, self._high, self.system.halving.least
        for j, end in product(np.argsort(self._low / self._high), ends):
            if self.best.is_free[j] and not 1 / _MOVE < end[j] / min(lams[j], ends[1][j]) < _MOVE:
                yield np.where(np.arange(len(lams)) == j, end, lams)

    def _mixed_starts(self) -> Iterator[Array]:
        yield from (self._low, self._high)
        for pair in combinations([known.tried for known in self._minima], 2):
            yield np.sqrt(np.prod(np.minimum(pair, self._high), axis=0))
        yield from self._moved((before := self.best).tried)
        if self.has_others:
            yield from chain(self._moved(self._high), self._moved(self._low))
        while before is not self.best:
            yield from self._moved((before := self.best).tried)

    def _search_mixed(self) -> None:
        for count, start in enumerate(self._mixed_starts(), 1):
            if self.is_in_doubt or (count > max(_WORK / self._work, _FEWEST * (self._gain > 1))):
                break
            if not self._descend(start) and not self.system.route.is_exact:
                self.is_in_doubt |= self._has_direct

    def _ends_too_soon(self) -> bool:
        """Whether an iteration has stopped at its least lam, though it sees noise in the data."""
        best, score = self.best, self.best.score
        if self.system.route.is_exact or score.interpolates or score.left_over == np.inf:
            return False
        return bool(best.is_least.any() and score.noise_found > _NO_NOISE)

    def search(self) -> None:
        is_quiet = any(scorer.unexplained.min() < _LITTLE_NOISE for scorer in self.scorers)
        with suppress(ConvergenceError):
            is_uneven = self._search_extremes()
            if is_quiet or is_uneven or self.has_others:
                self._search_mixed()
            self._scan()
        spend(0)  # a limit on the whole search is not to be suppressed
        if (self.is_in_doubt or self._ends_too_soon()) and self._has_direct:
            raise ConvergenceError(
                "the noise, or some directions that hold signal, are too faint for the iteration: "
                "use method='direct', or give lam"
            )
