"""Where else REML may have a minimum: there is one for each scale at which a term holds signal.

A curve may have a trend and a ripple. A user's matrix can hold directions of very different
lengths, from its units or from columns that nearly repeat. Fisher scoring climbs from tiny lams to
the lowest minimum, and falls from huge ones to the highest. Scans of one term find those between.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from mfshrink._types import Array
from mfshrink.errors import ConvergenceError
from mfshrink.fitting import reml
from mfshrink.linalg.cg import Iterate
from mfshrink.parallel.threads import serial_blas
from mfshrink.structures.additive.blocks import Block
from mfshrink.structures.additive.routes import HEAVY, SMALL_CORE
from mfshrink.structures.additive.score import Scorer, joint_score

_NEAR_COPY = 1e-8  # the share of a column's squared length that a near copy of it adds
_UNEVEN = 1e3  # a ratio of squared lengths within which minima seldom part
_SCANNED, _STRIDE = 8, 3.0  # the most matrices that are scanned, and the step in log lam
_MULTIPLES = np.exp(np.arange(-60, 41) / 2)[:, None]  # of a curve's lam: rounding allows no less
_TOLERANCE = 0.1  # of a descent from another start, and the least gain that counts
_NEAR = 0.15  # in every df: the descent is then on its way to the same minimum
_LOOK_STEPS, _SCOUT_STEPS = 100, 500  # of a solve that looks for signal, and of one that follows it


def _along_blocks(scorer: Scorer, lams: Array, blocks: list[Block]) -> Array:
    """The criterion, less a constant, as the penalty of each block in the core is multiplied.

    The eigenvalues c of that block of ``S^(1/2) inv(H) S^(1/2)`` give it at every multiple t, since
    the determinant of H gains the factors ``1 + (t - 1) c``.
    """
    factor, values = scorer.factor(lams), []
    coef, whole = scorer.fitted(factor)
    for block in blocks:
        own = block.columns[factor.shifts[block.columns] > 0]
        roots = np.sqrt(factor.shifts[own])[:, None]
        places = np.searchsorted(factor.system.route.core, own)
        halves = [(sign, roots * core.root[places]) for sign, core in factor.signed_cores]
        dropped, vectors = np.linalg.eigh(sum(sign * half @ half.T for sign, half in halves))
        gains = 1 - dropped.clip(0, 1) + _MULTIPLES * dropped.clip(0, 1)
        changes = (_MULTIPLES - 1) / gains @ (vectors.T @ (roots * coef[own])) ** 2
        log_dets = np.log(gains / _MULTIPLES).sum(axis=1, keepdims=True)
        values.append(scorer.value(np.maximum(whole + changes, _NEAR_COPY * whole), log_dets))
    return np.array(values)


def _hides_signal(scorer: Scorer, lams: Array, low: Array) -> bool:
    """Whether a short solve at the `low` lams fits more than the columns could of noise."""
    factor, left = scorer.factor(low), scorer.left_over
    if not 0 < (count := np.count_nonzero(factor.shifts)) < 0.9 * left:
        return False
    coef, whole = scorer.fitted(scorer.factor(lams))
    with serial_blas:
        state = Iterate(factor.iteration, factor.masked(scorer.response.rhs), factor.masked(coef))
        state.run(lambda state: state.energy_error * left / whole, _LOOK_STEPS)
    spare = left - count - 5 * np.sqrt(2 * count * (1 - count / left))
    return bool((scorer.response.rss(state.solution) * left < spare * whole).any())


class _Merged(Exception):
    """A descent has come to the minimum that is known."""


class Scouts:
    """Rough descents from other starts, which keep the `best` minimum and its `typical` lams."""

    def __init__(self, scorers: Sequence[Scorer], found: reml.Optimum) -> None:
        settings = scorers[0].settings
        settings = replace(settings, max_iter=settings.max_iter or _SCOUT_STEPS)
        self.scorers = [replace(scorer, settings=settings) for scorer in scorers]
        self.system, self.best, self.has_others = scorers[0].response.system, found, False
        self.typical = self.system.typical

    def _new_score(self, lams: Array) -> reml.Score:
        score, known = joint_score(self.scorers, lams), self.best.score.df
        targets = sum(len(scorer.response.total) for scorer in self.scorers)
        if (np.abs(score.df - known) < _NEAR * (known + targets)).all():
            raise _Merged
        return score

    def _descend(self, start: Array) -> None:
        score_at, is_free = partial(joint_score, self.scorers), self.best.is_free
        typical = np.minimum(np.where(is_free, start, np.inf), self.typical)
        # Rounding or slow solves may rule out so extreme a start.
        with suppress(ConvergenceError, _Merged):
            other = reml.minimise(
                self._new_score, typical, start=start, is_free=is_free, tolerance=_TOLERANCE
            )
            rise = reml.rise(score_at, self.best, other)
            self.has_others |= abs(rise) > 1
            if rise < -_TOLERANCE:
                self.best, self.typical = other, typical

    def _blocks(self, *kinds: str) -> Iterator[tuple[Block, slice]]:
        """Those of these kinds of term whose lams are all free, with the numbers of their lams."""
        design = self.system.design
        numbers = {j for t in design.terms if design.bases[t.basis].kind in kinds for j in t.lams}
        for block, own in zip(design.blocks, design.block_lams, strict=True):
            if len(block.spectra) and own.start in numbers and self.best.is_free[own].all():
                yield block, own

    def _scan_curves(self) -> None:
        core, start = self.system.route.core, self.best.tried.copy()
        curves = [
            (block, own)
            for block, own in self._blocks("smooth", "tensor")
            if block.size <= SMALL_CORE and block.span.start in core
        ]
        if not curves:
            return
        blocks = [block for block, _ in curves]
        values = np.sum([_along_blocks(scorer, start, blocks) for scorer in self.scorers], axis=0)
        for (_, own), row in zip(curves, values, strict=True):
            if row.min() < row[np.abs(np.log(_MULTIPLES[:, 0])) < 1].min() - 5 * _TOLERANCE:
                start[own] *= _MULTIPLES[row.argmin()]
        if (start != self.best.tried).any():
            self._descend(start)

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

    def _search_matrices(self) -> None:
        """Outside the core a descent is dear, so it needs a sign that it may pay."""
        route, first, scales = self.system.route, self.best.tried, {}
        low, lowest, high = np.tile(first, (3, 1))
        for block, own in self._blocks("block"):
            lengths, spectrum = self.system.residual_diagonal[block.columns], block.spectra[0]
            if block.is_orthogonal or not (is_seen := (lengths > 0) & (spectrum > 0)).any():
                continue
            scales[own.start] = lams = lengths[is_seen] / spectrum[is_seen]
            lowest[own] = _NEAR_COPY * lams.min() if block.penalty is None else first[own]
            if is_exact := route.is_exact or np.isin(block.columns[is_seen], route.core).all():
                low[own] = lowest[own]
            if is_exact or lams.max() > HEAVY * np.median(lams):
                high[own] = lams.sum()
        if (lowest != low).any() and any(_hides_signal(s, first, lowest) for s in self.scorers):
            low = lowest
        for start in [high] if self.best.score.interpolates else [low, high]:
            if (start != first).any():
                self._descend(start)
        is_cheap = max(len(route.core), self.system.n_observed * route.is_dual) <= SMALL_CORE
        for j in sorted(scales, key=lambda j: scales[j].min() / scales[j].max())[:_SCANNED]:
            is_uneven = is_cheap and scales[j].max() > _UNEVEN * scales[j].min()
            if route.is_exact and (self.has_others or is_uneven):
                self._scan_matrix(j, scales[j])

    def search(self) -> None:
        with suppress(ConvergenceError):
            self._search_matrices()
            self._scan_curves()
