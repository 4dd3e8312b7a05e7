"""The profile of a ridge smoother, from solves at a few lams.

The response and a few probes are solved roughly, as one block. Galerkin projection on those
solutions, a reduced basis, matches the value and the slope in lam of each quadratic form there.
That gives every criterion at every lam nearby, and bounds it at all the others.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from mfshrink._arrays import contiguous, spans
from mfshrink._types import Array
from mfshrink.engines.criteria import Terms, spectral_terms
from mfshrink.engines.problem import Settings
from mfshrink.engines.profile import Span
from mfshrink.engines.rough_solves import FINE, ROUGH, Columns, MeasureSampler
from mfshrink.engines.smoothers.filters import RIDGE
from mfshrink.engines.surrogate import (
    MOST_PROBES,
    NEGLIGIBLE_DOUBT,
    Surrogate,
    leeway,
    left_reach,
    log_det_reach,
    probes_for_score,
    probes_for_slope,
)
from mfshrink.linalg.effort import at_most, spend
from mfshrink.linalg.measure import Measure
from mfshrink.linalg.pencil import Pencil
from mfshrink.linalg.weighted import WeightedPencil
from mfshrink.probing.loop import ProbeStream
from mfshrink.probing.probes import Probes, UnitProbes

# Ratios of lam: close to a solve, and a step beyond one where df is changing and where it is not.
_NEAR, _STRIDE, _LEAP = 2.0, 10.0, 100.0
_FLAT = 0.02  # the distance of the slope of log(n - df) from 0 or 1
_INTERPOLATES = 1e-3  # in n - df
_UNDER_THE_FLOOR = 1e-20


@dataclass(frozen=True)
class ReducedBasis(Surrogate):
    """Everything solved so far.

    Attributes
    ----------
    n_unit
        The unpenalised directions, with any that centring has taken out of the pencil.
    fine, probed, fitted
        The lams solved: accurately; at least roughly; and at least for the targets.
    extra, extra_lams
        The measures of further probes, and the lams at which those were solved.
    is_complete
        Whether the further probes are the coordinate vectors, so that traces have no random error.
    """

    pencil: Pencil
    n_observed: int
    n_unit: int
    settings: Settings
    blocks: tuple[Columns, ...]
    fine: tuple[float, ...] = ()
    probed: tuple[float, ...] = ()
    fitted: tuple[float, ...] = ()
    extra: tuple[Measure, ...] = ()
    extra_lams: tuple[float, ...] = ()
    is_complete: bool = False

    @classmethod
    def of(
        cls,
        pencil: Pencil,
        whitened: Array,
        n_probes: int,
        n_observed: int,
        n_unit: int,
        settings: Settings,
    ) -> Self:
        """The profile before any solve."""
        n_targets, blocks = whitened.shape[1], []
        for span in spans(n_targets + n_probes, pencil.block):
            first = max(span.start, n_targets)
            probes = Probes(settings.probing.seed, first - n_targets, max(0, span.stop - first))
            blocks.append(Columns.start(pencil, contiguous(whitened[:, span]), probes))
        return cls(pencil, n_observed, n_unit, settings, tuple(blocks))

    def started(self) -> Self:
        return self.solved_at(self.pencil.typical_lam)

    def solved_at(self, lam: float, rtol: float = FINE, *, probes: bool = True) -> Self:
        system, limit = self.pencil.rough_system(lam), self.settings.max_iter
        blocks = tuple(b.solved_at(lam, system, rtol, limit, probes=probes) for b in self.blocks)
        other = replace(self, blocks=blocks, fitted=(*self.fitted, lam))
        if not probes:
            return other
        if self.extra and leeway(self.extra_lams, np.array([lam]))[0] > 1 + _FLAT:
            other = replace(other, extra=(), is_complete=False)
        return replace(other, probed=(*self.probed, lam), fine=self.fine + (lam,) * (rtol == FINE))

    # Measures and terms.

    @cached_property
    def _signal(self) -> Measure:
        parts = [b.measure.columns(slice(b.n_targets)) for b in self.blocks if b.n_targets]
        return Measure.side_by_side(parts)

    @cached_property
    def _probes(self) -> list[Measure]:
        own = [b for b in self.blocks if b.n_targets < len(b.totals) and not self.is_complete]
        return [*(b.measure.columns(slice(b.n_targets, None)) for b in own), *self.extra]

    @property
    def n_probes(self) -> int:
        return sum(measure.weights.shape[1] for measure in self._probes)

    @cached_property
    def modes(self) -> Measure:
        """The estimated eigenvalues of the penalised directions that the probes reach."""
        modes = Measure.mean(self._probes)
        found = modes.weights.sum()
        if not (self.pencil.fits_any_data and found > 0):
            return modes
        # The count is known, and n - df may be smaller than its sampling error.
        return Measure(modes.nodes, modes.weights * (self.n_observed - self.n_unit) / found)

    @property
    def _unreached(self) -> float:
        """The directions that X cannot reach, less any surplus of its columns."""
        surplus = self.n_observed - self.n_unit - self.modes.weights.sum()
        return 0.0 if self.pencil.fits_any_data else surplus

    def shape_at(self, lams: Array | float) -> tuple[Array, Array, Array]:
        """The penalised part of df, n - df, and Var(N), which is the slope of that in log(lam)."""
        nodes, at = self.modes.nodes[:, 0], np.expand_dims(lams, -1)
        kept, dropped, weights = RIDGE.kept(nodes, at), RIDGE.dropped(nodes, at), self.modes.weights
        df, left, spread = ((part @ weights)[..., 0] for part in (kept, dropped, kept * dropped))
        return df, left + self._unreached, spread

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        if "log_det" in needs:
            self.pencil.require_null_space("REML")
        modes = self.modes.with_mass(0, self._unreached).with_mass(np.inf, self.n_unit)
        terms = spectral_terms(RIDGE, self._signal, modes, lams, needs)
        return replace(terms, n_unit=np.full((len(lams), 1), self.n_unit))

    @cached_property
    def floor(self) -> float:
        """A lam below every positive eigenvalue.

        Where n - df is far below 1, the probes have shown that. Each residual is then proportional
        to lam, and nearer to 0 they would all be rounding error.
        """
        lams = np.array(self.probed if self.pencil.fits_any_data else ())
        proven = lams[self.shape_at(lams)[1] < _INTERPOLATES] if lams.size else lams
        return float(proven.max(initial=self.pencil.floor_lam))

    def span(self) -> Span:
        floor, most = self.floor, self.pencil.lam_range[1]
        low = max(floor, min(self.probed) / _STRIDE)
        if min(self.probed) <= floor and not self.pencil.fits_any_data:
            low *= _UNDER_THE_FLOOR  # no eigenvalue lies there, but the best lam for exact data may
        # The top of the range stands for infinity only if nothing is left to shrink there.
        is_limit = self.pencil.knows_null_space and self.shape_at(most)[0] < 1e-2
        is_empty = is_limit or (self.pencil.knows_null_space and most >= self.pencil.saturated_lam)
        return Span(low, most, self._lowest(low), np.inf if is_empty else most, whole=(floor, most))

    def _lowest(self, low: float) -> float:
        """What a minimum at the bottom of the range is reported as."""
        if self.pencil.solves_at_zero:
            return 0.0
        least = max(low, self.pencil.lam_range[0])
        return least if self.shape_at(low)[0] - self.shape_at(least)[0] < 1e-2 else low

    def start(self, lam: float, targets: Array) -> Array | None:
        if not self.pencil.in_range(lam):
            return None
        own = (block for block in self.blocks if block.n_targets)
        guesses = [block.projection.guess(lam)[:, : block.n_targets] for block in own]
        return contiguous(np.hstack(guesses)[:, targets])

    # Accuracy near a minimum.

    def next_lam(self, lam: float) -> float | None:
        """Where to solve so that the terms and their slopes hold at `lam`; None if they do."""
        solved, floor, most = np.array(self.fine), self.floor, self.pencil.lam_range[1]
        lam = max(lam, floor)
        if lam > (end := max(self.probed)):
            df, _, spread = self.shape_at(end)
            if spread < 1e-4 and (df < 1e-2 or not self.pencil.knows_null_space):
                return None
        gaps = np.log(solved / lam)
        if np.abs(gaps).min() > np.log(_NEAR) or lam == floor < solved.min():
            lowest = min(self.probed)
            return float(np.clip(lam, lowest / self._stride(lowest), end * _LEAP))
        for side in (-1, 1):  # a lower solve will be needed anyway, and may move the minimum
            flank = float(np.clip(lam * (1.5 * _NEAR) ** side, floor, most))
            others = side * np.log(np.array(self.probed) / lam)
            covered = (others > np.log(1.2)) & (others < np.log(1.5 * _STRIDE))
            if not covered.any() and np.abs(np.log(np.array(self.probed) / flank)).min() > 0.1:
                return flank
        return None

    def _stride(self, lam: float) -> float:
        """How far below this lam to solve next."""
        df, left, spread = self.shape_at(lam)
        return _LEAP if spread < _FLAT * df or spread > (1 - _FLAT) * left else _STRIDE

    def refined(self, near: Array, needs: Collection[str]) -> Self | None:
        for lam in np.unique(near)[::-1]:
            if (wanted := self.next_lam(lam)) is not None:
                return self.solved_at(wanted, self._rtol_at(wanted))
        return None

    def _rtol_at(self, lam: float) -> float:
        """A long step down is the dearest, and need only show on which side the minimum lies."""
        if lam > min(self.probed) / (2 * _NEAR):
            return FINE
        curvature = self.shape_at(min(self.probed))[2] / self.n_observed
        return float(np.clip(_FLAT * curvature, FINE, ROUGH))

    def with_probes(self, wanted: float) -> Self | None:
        """About so many probes, if that is far more than there are."""
        options, size = self.settings.probing, self.pencil.probe_size
        count = int(min(wanted, options.max_probes))
        if count <= 1.5 * self.n_probes or self.is_complete:
            return None
        lams = self.extra_lams if self.extra else self.probed
        sampler = MeasureSampler(self.pencil, lams, self.settings.max_iter)
        if is_complete := count >= size:
            stream = ProbeStream(sampler, options, size, kind=UnitProbes)
        else:
            stream = ProbeStream(sampler, options, count, self.n_probes)
        spend(self.blocks[-1].steps * (min(count, size) - self.n_probes) / sampler.block)
        with at_most(None), stream:
            extra = (*(() if is_complete else self.extra), *stream)
        return replace(self, extra=extra, extra_lams=lams, is_complete=is_complete)

    # The rest of the range.

    def _least(self, name: str, power: int, lams: Array) -> Array:
        """A lower bound on the RSS or y'We, which rise with lam but no faster than its `power`."""
        solved = np.array(self.fitted)[:, None]
        known, guessed = (getattr(self.terms(at, [name]), name) for at in (solved, lams[:, None]))
        least = guessed / leeway(self.fitted, lams)[:, None] ** power
        for lam, row in zip(self.fitted, known, strict=True):
            least = np.maximum(least, np.minimum(lams[:, None] / lam, 1) ** power * row)
        return least

    def _df_range(self, lams: Array) -> tuple[Array, Array, Array]:
        """The least and most that the penalised part of df can be, and the most that n - df can."""
        solved, factor = np.array(self.probed), leeway(self.probed, lams)
        count, ratios = self.n_observed - self.n_unit, lams[:, None] / solved
        (df, left, _), (dfs, lefts, slopes) = self.shape_at(lams), self.shape_at(solved)
        # n - df is concave in lam, and df is concave in 1 / lam, so tangents bound them.
        least = np.maximum(df / factor, (dfs - slopes * (ratios - 1)).max(axis=1))
        most = np.minimum(df * factor, (dfs + slopes * (1 / ratios - 1)).min(axis=1))
        tangent = (lefts - slopes + slopes * ratios).min(axis=1)
        most_left = np.minimum(np.maximum(left, 0) * factor, np.minimum(tangent, count - least))
        return least, np.minimum(most, count), most_left

    def _effective_probes(self) -> float:
        return np.inf if self.is_complete else self.n_probes

    def _left_reach(self, lams: Array, near: Array) -> Array:
        count = self._effective_probes()
        return left_reach(RIDGE, self.modes, self._unreached, lams, near, count)

    def bounds(self, lams: Array, near: Array, needs: Collection[str]) -> Terms:
        least, most, left = self._df_range(lams)
        if "log_det" not in needs:
            left = left[:, None] * (1 + self._left_reach(lams, near))
            return Terms(self._least("rss", 2, lams), self.n_observed - left, left)
        # The log determinant falls at the rate of df in log(lam).
        points, changes = np.log(lams), []
        for rate in (least, most):
            area = np.append(0, np.cumsum(np.diff(points) * (rate[1:] + rate[:-1]) / 2))
            changes.append(np.interp(np.log(near), points, area) - area[:, None])
        log_det = self._log_det_at(near).T + np.minimum(*changes)
        log_det -= log_det_reach(RIDGE, self.modes, lams, near, self._effective_probes())
        n_unit = np.full((len(lams), 1), self.n_unit)
        return Terms(
            penalised_rss=self._least("penalised_rss", 1, lams), log_det=log_det, n_unit=n_unit
        )

    def _log_det_at(self, lams: Array) -> Array:
        return self.terms(lams[:, None], ["log_det"]).log_det

    def with_least_squares(self) -> Self | None:
        """Where n - df has a floor, the RSS alone can rule out the smaller lams."""
        lam, floor = min(self.fitted), self.floor
        df, left, spread = self.shape_at(min(self.probed))
        is_tall = self._unreached > self.n_observed / 10
        if lam <= floor or not (is_tall or spread < _FLAT * min(df, left)):
            return None
        return self._at_the_floor()

    def _at_the_floor(self) -> Self:
        return self.solved_at(self.pencil.floor_lam, ROUGH, probes=False)

    def least_rss(self) -> Array:
        """Each target's RSS at the least lam."""
        lam = np.array([[self.pencil.floor_lam]])
        signal = self._at_the_floor()._signal
        return spectral_terms(RIDGE, signal, signal, lam, ["rss"]).rss[0]

    def _toward(self, doubtful: Array) -> Self | None:
        """One more solve, where these lams are furthest from those solved."""
        lowest, highest = min(self.probed), max(self.probed)
        if doubtful[0] < lowest / 1.1:
            lam = max(min(doubtful[0], lowest / _NEAR), lowest / self._stride(lowest))
            lam = max(lam, self.floor)
            return self.with_least_squares() or self.solved_at(lam, ROUGH)
        if doubtful[-1] > 1.1 * highest:
            return self.solved_at(min(highest * _LEAP, self.pencil.lam_range[1]), ROUGH)
        factors = leeway(self.probed, doubtful)
        is_open = factors.max() > 1 + NEGLIGIBLE_DOUBT / 8
        return self.solved_at(float(doubtful[factors.argmax()]), ROUGH) if is_open else None

    def explored(self, doubtful: Array, near: Array, needs: Collection[str]) -> Self | None:
        if not doubtful.size:
            spread = self.shape_at(np.array([near.min(), near.max()]))[2].min()
            return self.with_probes(self._probes_for_slope(spread))
        if "log_det" in needs:  # it depends on all the lams between
            ends = min(doubtful[0], near.min()), max(doubtful[-1], near.max())
            between = np.geomspace(*ends, 4 * len(doubtful) + 200)
            gaps = between[(between > min(self.probed)) & (between < max(self.probed))]
            unknown = np.union1d(doubtful, gaps)
        else:
            guess, least = (
                self.terms(doubtful[:, None], ["rss", "df"]),
                self._least("rss", 2, doubtful),
            )
            with np.errstate(divide="ignore", invalid="ignore"):
                left = self._df_range(doubtful)[2][:, None] / guess.residual_df
                slack = np.nan_to_num(np.log(guess.rss / least * left**2), nan=np.inf).max(axis=1)
            reach = 2 * self._left_reach(doubtful, near).max(axis=1)
            unknown = doubtful[reach < np.maximum(slack, NEGLIGIBLE_DOUBT)]
        return (
            (self._toward(unknown) if unknown.size else None)
            or self.with_probes(min(4 * self.n_probes, MOST_PROBES))
            or self._toward(doubtful)
        )

    def _probes_for_slope(self, spread: float) -> float:
        return probes_for_slope(spread)

    # Terms to report.

    def covering(self, lams: Array, rtol: float = ROUGH) -> Self:
        profile = self
        for lam in np.unique(lams)[::-1].tolist():
            while (wanted := profile._gap_near(lam, rtol)) is not None:
                profile = profile.solved_at(wanted, rtol)
        return profile

    def _gap_near(self, lam: float, rtol: float) -> float | None:
        solved = np.array(self.fine if rtol == FINE else self.probed)
        if not solved.size:  # below the usual range, a solve needs a start
            return max(lam, self.pencil.lam_range[0])
        if np.abs(np.log(solved / (lam := max(lam, self.floor)))).min() <= np.log(1.2):
            return None
        if rtol == FINE:
            return self.next_lam(lam)
        return lam if leeway(solved, np.array([lam]))[0] > 1 + NEGLIGIBLE_DOUBT else None

    def resolved_above(self, lam: float) -> Self:
        """With the solves for the log determinant, which sums df over all larger lam."""
        profile, lam = self, max(lam, min(self.probed))
        while lam < self.pencil.lam_range[1] and profile.shape_at(lam)[0] > _FLAT:
            profile = profile.covering(np.array([lam := lam * _STRIDE]))
        return profile

    def resolved(self, lams: Array, needs: Collection[str]) -> Self:
        """After the solves and probes that make the terms at these lams fit to report."""
        least, most = self.pencil.floor_lam, self.pencil.lam_range[1]
        wanted = np.clip(lams, least, np.where(lams < self.pencil.saturated_lam, np.inf, most))
        profile, lam = self.covering(wanted, FINE), float(wanted.min())
        profile = profile.resolved_above(lam) if "log_det" in needs else profile
        lam = max(lam, profile.floor)
        count = probes_for_score(RIDGE, profile.modes, lam, float(profile.shape_at(lam)[1]))
        return profile.with_probes(count) or profile

    def reported(self, lams: Array, needs: Collection[str]) -> Terms:
        profile = self.resolved(lams, needs)
        if "log_det" in needs and not self.pencil.fits_any_data:
            return profile.terms(lams, needs)
        # At lam = 0 the criteria may be 0/0, and the null space of X must not count as df.
        floor = profile.floor
        terms = profile.terms(np.maximum(lams, floor), needs)
        if floor == self.pencil.floor_lam and not isinstance(self.pencil, WeightedPencil):
            return terms
        share = np.clip(lams / floor, _UNDER_THE_FLOOR, 1)
        return terms.nearer_zero(share, self.n_observed - self.n_unit)
