"""Leave-one-out residuals and their sum of squares (PRESS), where leverages must be estimated.

A search or path measures PRESS at two values of lam per decade. Between them it follows GCV, which
is known everywhere, times a spline through the ratio of the two. Where the leverages hardly change
with lam, a few probes measure that change, and the rest is borrowed from another value.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.criteria import NEEDS, Terms, score
from mfshrink.engines.description import replaced
from mfshrink.engines.left_out import NO_ROOM, LeftOut, Reference
from mfshrink.engines.profile import Span
from mfshrink.engines.smoothers.filters import RIDGE
from mfshrink.engines.surrogate import Surrogate
from mfshrink.errors import RouteLimit
from mfshrink.linalg.pencil import Pencil

if TYPE_CHECKING:
    from mfshrink.engines.iterative import IterativeProblem

_GCV = NEEDS["gcv"]
_STEP = 10**0.5  # between knots
_DECADE_ERROR = 0.03  # of the curve between knots that are two steps apart
_NEAR_INTERPOLATION, _SETTLED_DF = 3e-3, 0.05  # a share of n, and a number
_FAR_ERROR = 0.1
_MOST_REFERENCES = 6  # each holds four vectors
# The relative standard error of PRESS: the first if it is cheap, the second at most.
_BEST_ERROR, _WORST_ERROR = 3e-4, 1.5e-3
_CHEAP_SOLVES = 64
_SHARE_OF_EXCESS = 0.1  # far above its minimum, PRESS need only be right beside that gap
_RESIDUAL_ERROR = 0.02  # the relative error of the residuals themselves, as a vector


def _solvable(problem: "IterativeProblem", lams: Array) -> Array:
    """A limit of lam, where the residuals may be 0/0, gives way to the end of the range."""
    pencil = problem.pencil
    is_wide = pencil.fits_any_data and pencil.size + problem.n_removed >= problem.n_observed
    is_limit = (lams >= 0) & (lams <= pencil.floor_lam) & is_wide
    return np.where(is_limit, pencil.lam_range[0], lams)


def loo_residuals(problem: "IterativeProblem", lam: float | Array) -> Array:
    """Each observation minus its prediction from the others, to about 2% as a vector."""
    if (moderate := problem.data.moderated()) is not problem.data:
        return problem.data.largest * loo_residuals(replaced(problem, data=moderate), lam)
    residuals = np.empty(problem.data.filled.shape)
    lams = _solvable(problem, np.broadcast_to(lam, problem.data.n_targets))
    for value in np.unique(lams):
        left_out = LeftOut(problem, float(value))
        left_out.improve(left_out.residual_error, lambda: _RESIDUAL_ERROR)
        residuals[:, lams == value] = left_out.values()[:, lams == value]
    return np.where(np.isnan(problem.data.values), np.nan, residuals)


@dataclass(frozen=True)
class PressProfile(Surrogate):
    """The `base` profile, and PRESS as measured at some lams: at `knots` on a lattice, by index.

    `references` are from the latest lams that took many probes.
    """

    base: Surrogate
    problem: "IterativeProblem"
    knots: dict[int, Array] = field(default_factory=dict)
    references: tuple[Reference, ...] = ()

    def plain(self) -> Surrogate:
        return self.base

    @property
    def pencil(self) -> Pencil:  # type: ignore[override]
        return self.base.pencil

    def started(self) -> Self:
        return replace(self, base=self.base.started())

    def covering(self, lams: Array) -> Self:
        return replace(self, base=self.base.covering(lams))

    def _best(self) -> Array:
        return np.fmin.reduce([np.full(self.problem.data.n_targets, np.inf), *self.knots.values()])

    def _measured(self, lam: float, best: Array, loosest: float) -> tuple[Array, Self]:
        """PRESS at this lam, and the profile with what other lams may borrow from it."""
        left_out, references = LeftOut(self.problem.after(self.base), lam), self.references

        def allowed(left_out: LeftOut = left_out) -> float:
            excess = np.min(left_out.press() / np.maximum(best, 1e-300)) - 1
            by_effort = _BEST_ERROR * left_out.solves / _CHEAP_SOLVES
            by_effort = np.clip(by_effort, _BEST_ERROR, _WORST_ERROR)
            return float(np.fmax(by_effort, min(_SHARE_OF_EXCESS * excess, loosest)))

        if left_out.room.min() > NO_ROOM and left_out.press_error()[0] > allowed():
            for reference in (r for r in references if r.method == left_out.sampler.method):
                other = left_out.beside(reference)
                if max(reference.error, 2 * other.press_error()[0]) <= allowed(other):
                    return other.press(), self
            left_out.improve(left_out.press_error, allowed)
            references = (left_out.as_reference(), *references[: _MOST_REFERENCES - 1])
        # Under ridge, a row with no room is one that no lam can predict. A steep filter leaves
        # none to many a row.
        is_extreme = 0 < lam < self.pencil.lam_range[0] or self.problem.filter != RIDGE
        if is_extreme and left_out.room.min() <= NO_ROOM:
            raise RouteLimit(f"lam={lam:g} is too small for leave-one-out error at this size")
        return left_out.press(), replace(self, references=references)

    def _settled(self, index: int) -> Array | None:
        """PRESS, if a knot has the same df. Leverages move one way, so they are the same too."""
        if not self.knots:
            return None
        (own, by_gcv), (_, press, terms, gcv) = self._gcv_terms(_lams([[index]])), self._at_knots
        nearest = (changes := np.abs(terms.df - own.df)[:, 0]).argmin()
        is_same = changes[nearest] < _SETTLED_DF * min(1, _SETTLED_DF * own.residual_df.item())
        return press[nearest] * by_gcv[0] / gcv[nearest] if is_same and gcv.all() else None

    def _with_knots(self, indices: Iterable[int], loosest: float) -> Self:
        profile = self
        for index in sorted(set(indices) - set(self.knots), reverse=True):
            profile = profile.covering(_lams([index]))
            if (press := profile._settled(index)) is None:
                press, profile = profile._measured(float(_lams(index)), profile._best(), loosest)
            profile = replace(profile, knots=profile.knots | {index: press})
        return profile

    def _gcv_terms(self, lams: Array) -> tuple[Terms, Array]:
        """The base's terms, and what PRESS would be if all leverages were equal."""
        terms, n = self.base.terms(lams, _GCV), self.problem.n_observed
        return terms, n * score("gcv", terms, n, 0)

    @cached_property
    def _at_knots(self) -> tuple[Array, Array, Terms, Array]:
        """The ascending lams, PRESS there, and `_gcv_terms` there."""
        lams = _lams(order := sorted(self.knots))
        return lams, np.array([self.knots[i] for i in order]), *self._gcv_terms(lams[:, None])

    @property
    def _interpolating_lam(self) -> float:
        """A knot so near interpolation that PRESS has all but reached its limit; or 0."""
        if not self.knots:
            return 0.0
        lams, press, terms, _ = self._at_knots
        is_limit = terms.residual_df[:, 0] < _NEAR_INTERPOLATION * self.problem.n_observed
        # A steep filter comes so near while PRESS is still falling.
        is_limit[:-1] &= ~(press[:-1] < (1 - _DECADE_ERROR) * press[1:]).any(axis=1)
        return float(lams[is_limit].max(initial=0))

    def span(self) -> Span:
        span, end = self.base.span(), self._interpolating_lam
        if not end:
            return span
        assert span.whole is not None
        return replace(span, low=end, below=end, whole=(end, span.whole[1]))

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        if "press" not in needs:
            return self.base.terms(lams, needs)
        by_gcv = self._gcv_terms(lams)[1]
        if not self.knots:
            return Terms(press=by_gcv)
        knots, press, _, gcv = self._at_knots
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = np.log(press / gcv)
        for row in reversed(range(len(knots))):  # a ratio that is lost keeps the one above it
            above = ratios[row + 1] if row + 1 < len(knots) else 0
            ratios[row] = np.where(np.isfinite(ratios[row]), ratios[row], above)
        if len(knots) == 1:
            return Terms(press=by_gcv * np.exp(ratios))
        from scipy.interpolate import Akima1DInterpolator  # slow to import, and few fits need it

        points = np.log(np.clip(np.broadcast_to(lams, by_gcv.shape), *knots[[0, -1]]))
        curves = (
            Akima1DInterpolator(np.log(knots), c, method="makima", extrapolate=True)
            for c in ratios.T
        )
        factors = np.exp([curve(at) for curve, at in zip(curves, points.T, strict=True)]).T
        return Terms(press=by_gcv * factors)

    def _lattice(self, low: float = 1e-300, high: float = 1e300) -> range:
        """The knots that span these lams, as far as the range goes: by default, all of it."""
        ends = self.base.span().whole if self.knots else self.pencil.lam_range
        assert ends is not None
        least, most = _positions(np.array(ends))
        first, last = np.clip(_positions(np.array([low, high])), np.ceil(least), np.floor(most))
        return range(int(np.floor(first + 1e-9)), int(np.ceil(last - 1e-9)) + 1)

    def refined(self, near: Array, needs: Collection[str]) -> Self | None:
        """A knot beside each of these lams, if one is missing."""
        if base := self.base.refined(near, _GCV):
            return replace(self, base=base)
        missing = set()
        for lam in np.unique(near):
            # The second knot on either side matters only to a lam well on its way there.
            close = self._lattice(max(lam / 2, self._interpolating_lam), 2 * lam)
            if wanted := [index for index in close if index not in self.knots]:
                missing.add(min(wanted, key=lambda index: abs(index - _positions(lam))))
        return self._with_knots(missing, _FAR_ERROR) if missing else None

    def bounds(self, lams: Array, near: Array, needs: Collection[str]) -> Terms:
        """No left-out residual is smaller than the residual, and the gap grows as lam falls."""
        hopeful = self.base.bounds(lams, near, _GCV)
        knots, press, terms, gcv = self._at_knots
        with np.errstate(divide="ignore", invalid="ignore"):
            last = np.nan_to_num(press / terms.rss, nan=1)[-1]
            inflation = np.nan_to_num(np.minimum(press, gcv) / terms.rss, nan=1, posinf=1)
        above = np.searchsorted(knots, lams * (1 - 1e-9))
        least = hopeful.rss * np.vstack([inflation, np.ones(press.shape[1])])[above]
        # Past the last knot, the leverages stay as they are if their sum does.
        if self._gcv_terms(knots[-1:, None])[0].df.item() < self.problem.n_unit + _SETTLED_DF:
            least[above == len(knots)] *= last
        # Between two knots that are close enough, the curve through them holds.
        # So it does beyond a knot at an end of the lattice.
        whole, order = self._lattice(), sorted(self.knots)
        gaps = np.diff([whole[0] - 1, *order, whole[-1] + 1])[above]
        share = np.select(
            [gaps <= 1, (gaps == 2) & (above > 0) & (above < len(knots))], [1, 1 - _DECADE_ERROR]
        )
        served = np.where(share > 0, np.clip(lams, *knots[[0, -1]]), knots[0])
        curve = self.terms(served[:, None], needs).press
        least = np.fmax(least, share[:, None] * np.where(share[:, None] > 0, curve, 0))
        is_undefined = np.isnan(press).all()  # a row that cannot be predicted at any lam
        return Terms(press=np.full(least.shape, np.inf) if is_undefined else least)

    def explored(self, doubtful: Array, near: Array, needs: Collection[str]) -> Self | None:
        if not doubtful.size:
            return None
        known, places = np.array(sorted(self.knots)), _positions(doubtful)
        if places[0] < known[0] and (base := self.base.with_least_squares()):
            return replace(self, base=base)
        # A decade at a time, outward from the best lam.
        middle, whole = _positions(near).mean(), self._lattice()
        for place in sorted(places, key=lambda place: abs(place - middle)):
            lower, upper = (
                known[known <= place].max(initial=-999),
                known[known > place].min(initial=999),
            )
            step = 2 if upper - lower > 2 else 1
            index = np.clip(upper - step if place < middle else lower + step, whole[0], whole[-1])
            if index not in self.knots:
                return self._with_knots([int(index)], _FAR_ERROR)
        return None

    def reported(self, lams: Array, needs: Collection[str]) -> Terms:
        """PRESS is measured at each lam, unless the knots that span them are fewer."""
        problem, (least, most) = self.problem, self.pencil.lam_range
        lams = _solvable(problem, np.broadcast_to(lams, (len(lams), problem.data.n_targets)))
        between, press = (lams >= _STEP * least) & (lams <= most / _STEP), np.empty(lams.shape)
        profile = replace(self, knots={})
        knots = profile._lattice(lams[between].min(), lams[between].max()) if between.any() else []
        if len(np.unique(lams[between])) > max(len(knots), 4):
            knots = range(knots[0] - 1, knots[-1] + 2) if len(knots) < 4 else knots
            profile = profile._with_knots(knots, 10 * _WORST_ERROR)
            press = profile.terms(np.where(between, lams, _lams(knots[0])), needs).press
        else:
            between[:] = False
        best = profile._best()
        for lam in np.unique(lams[~between])[::-1]:
            found, profile = profile._measured(float(lam), best, 10 * _WORST_ERROR)
            press, best = np.where(lams == lam, found, press), np.fmin(best, found)
        return Terms(press=press)


def _lams(indices: Any) -> Array:
    return _STEP ** np.array(indices, float)


def _positions(lams: Array) -> Array:
    return np.log(lams) / np.log(_STEP)
