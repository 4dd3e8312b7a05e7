"""Where else REML may have a minimum: there is one for each scale at which a term holds signal.

A curve may have a trend and a ripple. A user's matrix can hold directions of very different
lengths, from its units or from columns that nearly repeat. Fisher scoring climbs from tiny lams to
the lowest minimum, and falls from huge ones to the highest. Scans of one term find those between.
A tensor may have one for each axis that takes up the signal.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import combinations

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
from mfshrink.structures.additive.routes import HEAVY, SMALL_CORE, patience
from mfshrink.structures.additive.score import Scorer, joint_score

_NEAR_COPY = 1e-8  # the share of a column's squared length that a near copy of it adds
_UNEVEN = 1e3  # a ratio of squared lengths within which minima seldom part
_SCANNED, _STRIDE = 8, 3.0  # the most matrices that are scanned, and the step in log lam
_MULTIPLES = np.exp(np.arange(-60, 41) / 2)[:, None]  # of a curve's lam: rounding allows no less
_TOLERANCE = 0.1  # of a descent from another start, and the least gain that counts
_NEAR = 0.15  # in every df: the descent is then on its way to the same minimum
_LOOK_STEPS, _SCOUT_STEPS = 100, 500  # of a solve that looks for signal, and of one that follows it
_BATCHES, _CHANCE = 4, 1e-6  # the most looks, and how often noise alone would pass for signal
_FAR = 0.9  # the share of a slope's squared length that lies along its level's indicator
_TILT, _HOPEFUL = (300, 0.01), 3  # a tilt that raises V by less is followed
_DROPPED, _DEPTHS = 1e12, (1e-3, 1e-6)  # multiples of lams


def _tilts(count: int) -> Array:
    """For each axis of a tensor, multiples of the lams that stiffen it and loosen the others."""
    return np.where(np.eye(count, dtype=bool), *_TILT)[: count * (count > 1)]


def _along_blocks(scorer: Scorer, lams: Array, blocks: list[tuple[Block, slice]]) -> list[Array]:
    """The criterion, less a constant, at the `_MULTIPLES` and `_tilts` of each block in the core.

    With M that block of ``S^(1/2) inv(H) S^(1/2)``, multiplying the shifts by t multiplies the
    determinant of H by that of ``I + M (t - 1)``. The eigenvalues of M serve every single number t.
    """
    factor, values = scorer.factor(lams), []
    coef, whole = scorer.fitted(factor)
    for block, numbers in blocks:
        own = block.columns[factor.shifts[block.columns] > 0]
        roots = np.sqrt(factor.shifts[own])[:, None]
        places, scaled = np.searchsorted(factor.system.route.core, own), roots * coef[own]
        halves = [(sign, roots * core.root[places]) for sign, core in factor.signed_cores]
        dropped, vectors = np.linalg.eigh(sum(sign * half @ half.T for sign, half in halves))
        gains = 1 - (dropped := dropped.clip(0, 1)) + _MULTIPLES * dropped
        changes = [*(_MULTIPLES - 1) / gains @ (vectors.T @ scaled) ** 2]
        log_dets = [*np.log(gains / _MULTIPLES).sum(axis=1)]
        for multiples in _tilts(len(block.spectra)) @ factor.shares[numbers][:, own]:
            matrix = np.eye(len(own)) + vectors * dropped @ vectors.T * (multiples - 1)
            changes.append((multiples - 1) @ (scaled * np.linalg.solve(matrix, scaled)))
            log_dets.append(np.linalg.slogdet(matrix)[1] - np.log(multiples).sum())
        wholes = np.maximum(whole + np.array(changes), _NEAR_COPY * whole)
        values.append(scorer.value(wholes, np.array(log_dets)[:, None]))
    return values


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
    """A descent has come to the minimum that is known."""


class Scouts:
    """Rough descents from other starts, which keep the `best` minimum and its `typical` lams."""

    def __init__(self, scorers: Sequence[Scorer], found: reml.Optimum) -> None:
        settings = scorers[0].settings
        self._may_fall_back = settings.may_fall_back
        settings = replace(settings, max_iter=settings.max_iter or _SCOUT_STEPS)
        self.scorers = [replace(scorer, settings=settings) for scorer in scorers]
        self.system, self.best, self.has_others = scorers[0].response.system, found, False
        self.typical, self._left_over = self.system.typical, scorers[0].left_over
        self.is_in_doubt, route = False, self.system.route
        self._is_cheap = max(len(route.core), self.system.n_observed * route.is_dual) <= SMALL_CORE

    @property
    def _has_direct(self) -> bool:
        return patience(self.system.design) < np.inf

    def _new_score(self, lams: Array) -> reml.Score:
        score, known = joint_score(self.scorers, lams), self.best.score.df
        targets = sum(len(scorer.response.total) for scorer in self.scorers)
        is_lower = (score.value or 0) < (self.best.score.value or 0) - _TOLERANCE
        if not is_lower and (np.abs(score.df - known) < _NEAR * (known + targets)).all():
            raise _Merged
        return score

    def _descend(self, start: Array) -> bool:
        """False if rounding or slow solves rule out so extreme a start."""
        score_at, is_free = partial(joint_score, self.scorers), self.best.is_free
        typical = np.minimum(np.where(is_free, start, np.inf), self.typical)
        try:
            other = reml.minimise(
                self._new_score, typical, start=start, is_free=is_free, tolerance=_TOLERANCE
            )
            rise = reml.rise(score_at, self.best, other)
        except (ConvergenceError, _Merged) as end:
            return isinstance(end, _Merged)
        self.has_others |= abs(rise) > 1
        if rise < -_TOLERANCE:
            self.best, self.typical = other, typical
        return True

    def _blocks(self, *kinds: str) -> Iterator[tuple[Block, slice]]:
        """Those of these kinds of term whose lams are all free, with the numbers of their lams."""
        design = self.system.design
        numbers = {j for t in design.terms if design.bases[t.basis].kind in kinds for j in t.lams}
        for block, own in zip(design.blocks, design.block_lams, strict=True):
            if len(block.spectra) and own.start in numbers and self.best.is_free[own].all():
                yield block, own

    def _scan_curves(self) -> None:
        core, first, start = self.system.route.core, self.best.tried, self.best.tried.copy()
        curves = [
            (block, own)
            for block, own in self._blocks("smooth", "tensor")
            if block.size <= SMALL_CORE and block.span.start in core
        ]
        if not curves:
            return
        starts, is_near = [], np.abs(np.log(_MULTIPLES[:, 0])) < 1
        found = zip(*(_along_blocks(s, first, curves) for s in self.scorers), strict=True)
        for (block, own), values in zip(curves, map(sum, found), strict=True):
            along, tilted = np.split(values, [len(_MULTIPLES)])
            if along.min() < (level := along[is_near].min()) - 5 * _TOLERANCE:
                start[own] *= _MULTIPLES[along.argmin()]
            if tilted.min(initial=np.inf) < level + _HOPEFUL and self.best.score.df[own].sum() > 1:
                starts.append(first.copy())
                starts[-1][own] *= _tilts(len(block.spectra))[tilted.argmin()]
        for each in [start] * (start != first).any().item() + starts[:_SCANNED]:
            self._descend(each)

    def _value(self, lams: Array) -> float:
        try:
            pairs = ((scorer, scorer.factor(lams)) for scorer in self.scorers)
            return sum(s.value(s.fitted(factor)[1], factor.log_det) for s, factor in pairs)
        except ConvergenceError:
            return np.inf

    def _scan_matrix(self, j: int, lams: Array) -> None:
        """Descend from the lowest dip along one lam, other than the one that holds the best."""
        logs = np.arange(np.log(_NEAR_COPY * lams.min()), np.log(lams.sum()) + 2 * _STRIDE, _STRIDE)
        points = np.tile(self.best.tried, (len(logs), 1))
        points[:, j] = np.exp(logs)
        values = np.array([np.inf, *map(self._value, points), np.inf])
        is_dip = (values[1:-1] < values[:-2]) & (values[1:-1] <= values[2:])
        is_dip &= np.abs(logs - np.log(self.best.tried[j]).clip(logs[0], logs[-1])) > _STRIDE
        if is_dip.any():
            self._descend(points[is_dip][np.argmin(values[1:-1][is_dip])])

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
        system, bases = self.system, self.system.design.bases
        blocks = [block for block, _ in self._blocks("block", "factor") if block.is_orthogonal]
        if len(blocks) < 2 or not any(basis.may_have_slopes for basis in bases):
            return False
        sums, squares = system.design.columns.moments(system.weights)
        shares = quotient(sums**2, squares) * ~np.isclose(sums, squares, 1e-9, 0)
        least = 0 if system.design.is_one_matrix else _FAR * system.total_weight
        return any(shares[block.columns].sum() > least for block in blocks)

    def _search_matrices(self) -> None:
        route, first, scales = self.system.route, self.best.tried, {}
        low, lowest, high = np.tile(first, (3, 1))
        if self._has_far_slopes():
            for block, own in self._blocks("block", "factor"):
                if block.is_orthogonal:
                    (low if route.is_exact else lowest)[own] = _NEAR_COPY * self.system.typical[own]
        for block, own in self._blocks("block"):
            lengths, spectrum = self.system.residual_diagonal[block.columns], block.spectra[0]
            if block.is_orthogonal or not (is_seen := (lengths > 0) & (spectrum > 0)).any():
                continue
            scales[own.start] = lams = lengths[is_seen] / spectrum[is_seen]
            is_exact = route.is_exact or np.isin(block.columns[is_seen], route.core).all()
            if block.penalty is None:
                (low if is_exact else lowest)[own] = _NEAR_COPY * lams.min()
            if is_exact or lams.max() > HEAVY * np.median(lams):
                high[own] = lams.sum()
        if not self.best.score.interpolates:
            if (low != first).any():
                self._descend(low)
            if (lowest != first).any():
                self._look_below(np.minimum(low, lowest))
        is_crowded = 2 * self.system.design.size > self._left_over
        if scales and route.is_exact and self._is_cheap and is_crowded:
            for depth in _DEPTHS:  # so many columns leave minima between the extremes
                self._descend(np.where(self.best.is_free, depth * self.system.typical, first))
        if (high != first).any() and not self.is_in_doubt:
            self._descend(high)
        numbers = sorted(scales, key=lambda j: scales[j].min() / scales[j].max())[:_SCANNED]
        for j in numbers:
            is_uneven = self._is_cheap and scales[j].max() > _UNEVEN * scales[j].min()
            if route.is_exact and (self.has_others or is_uneven):
                self._scan_matrix(j, scales[j])
        if route.is_exact and self.has_others and self._is_cheap:
            self._drop_pairs(numbers)

    def _drop_pairs(self, numbers: list[int]) -> None:
        """Near copies in two groups are of use only together, so only together can they go."""
        pairs = [np.isin(np.arange(len(self.typical)), p) for p in combinations(numbers, 2)]
        starts = [np.where(pair, _DROPPED, 1) * self.best.tried for pair in pairs]
        if starts and self._value(start := min(starts, key=self._value)) < self.best.score.value:  # type: ignore[operator]
            self._descend(start)

    def _ends_too_soon(self) -> bool:
        """Whether an iteration has stopped at its least lam, though it sees noise in the data."""
        best, score = self.best, self.best.score
        if self.system.route.is_exact or score.interpolates or score.left_over == np.inf:
            return False
        return bool(best.is_least.any() and not score.lacks_noise)

    def search(self) -> None:
        with suppress(ConvergenceError):
            self._search_matrices()
            self._scan_curves()
        spend(0)  # a limit on the whole search is not to be suppressed
        if (self.is_in_doubt or self._ends_too_soon()) and self._has_direct:
            raise ConvergenceError(
                "the noise, or some directions that hold signal, are too faint for the iteration: "
                "use method='direct', or give lam"
            )
