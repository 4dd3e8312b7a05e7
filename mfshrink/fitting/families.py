"""The kinds of response: a link and a deviance for each. This needs NumPy alone.

Methods take blocks with a column for each target. `eta` is the linear predictor with its offset,
`weights` are the user's with zeros in the gaps, and other results are for a weight of 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from mfshrink._arrays import column_totals, quotient
from mfshrink._checks import check_number, real_array
from mfshrink._devices.block import to_host
from mfshrink._types import Array
from mfshrink.fitting.totals import (
    are_whole,
    design_effect,
    least_positives,
    seen_count,
    seen_rows,
    total_weight,
    weighted_total,
)

_FAR = 200.0  # a weight of exp(-_FAR) is nothing, but its square is still a number
_PRIOR_COUNT = 3.0  # the events' worth by which a first guess at each mean leans to the average
_SIGNIFICANT = 3.0  # standard errors
_CLOSE_FIT = 4.0  # rows to a degree of freedom
_FEW_DF = 10.0  # are never a close fit
_RARE = 0.02  # a row that expects fewer events counts for less than one


def _y_log(y: Array, ratio: Array) -> Array:
    return y * np.log(np.where(y > 0, ratio, 1))


def are_counts(y: Array, weights: Array | None) -> Array:
    """For each target, whether y times the weights are whole numbers."""
    return are_whole(y if weights is None else y * weights)


class Family:
    """Squared error, and the interface of the others.

    Attributes
    ----------
    name, link
        The link is "identity", "logit" or "log".
    bounds, domain
        The values that a mean can approach but not reach, and the range of y in words.
    expected_curvature
        The mean of the curvature, if that depends on y itself.
    """

    name: ClassVar[str] = "gaussian"
    link: ClassVar[str] = "identity"
    bounds: ClassVar[tuple[float, float]] = (-np.inf, np.inf)
    domain: ClassVar[str] = "a number"
    expected_curvature: ClassVar[float | None] = None

    @property
    def as_given(self) -> "str | Family":
        """What ``family=`` takes."""
        return self.name

    def mean(self, eta: Array) -> Array:
        """The inverse link."""
        return eta

    def slope(self, eta: Array) -> Any:
        """The derivative of the mean."""
        return 1.0

    def bend(self, eta: Array) -> Any:
        """The derivative of the log of `slope`, which under a canonical link is the curvature."""
        return 0.0

    def is_outside(self, y: Array) -> Array:
        """Where y is impossible."""
        return (y < self.bounds[0]) | (y > self.bounds[1])

    def deviance(self, y: Array, eta: Array) -> Array:
        """Each observation's part."""
        return (y - eta) ** 2

    def derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        """New arrays of the score and the curvature: minus the first, and the second, derivative
        of half the deviance.
        """
        return y - eta, np.ones_like(eta)

    def cumulant(self, eta: Array) -> tuple[Array, Array]:
        """Under a canonical link: the log partition function, and its derivative, the mean."""
        return eta**2 / 2, eta

    def trials(self, y: Array, weights: Array) -> Array:
        """For each row of one target, the yes-or-no outcomes that it is worth."""
        return np.full(len(y), 2.0)

    def evened(self, y: Array, offset: Array) -> Array:
        """y without its offset, on a scale where the noise is about normal."""
        return y - offset

    def start(self, y: Array, weights: Array | None, offset: Array | None) -> Array:
        """A first guess at eta, which no model need be able to give."""
        return y.copy()

    def dispersion_range(self, y: Array, eta: Array, weights: Array | None) -> tuple[Any, Any]:
        """The least and most that the dispersion can be."""
        return 0.0, np.inf

    def dispersion(self, y: Array, eta: Array, weights: Array | None, rss: Array, df: Any) -> Array:
        """The variance of the score over the curvature, from Pearson's statistic `rss`."""
        return quotient(rss, seen_count(weights, y) - df + 0 * rss)


class Binomial(Family):
    name, link, bounds = "binomial", "logit", (0.0, 1.0)
    domain = "0 or 1, or a share between them with the trials as weights"

    def _chances(self, eta: Array) -> tuple[Array, Array]:
        """The mean and 1 less it, each to full precision."""
        odds = np.clip(eta, -_FAR, _FAR)
        np.exp(odds, out=odds)
        against = odds + 1
        np.reciprocal(against, out=against)
        odds *= against
        return odds, against

    def mean(self, eta: Array) -> Array:
        return np.minimum(self._chances(eta)[0], 1)

    def slope(self, eta: Array) -> Array:
        return np.multiply(*self._chances(eta))

    def deviance(self, y: Array, eta: Array) -> Array:
        loss = y * np.logaddexp(0, -eta) + (1 - y) * np.logaddexp(0, eta)
        return 2 * (loss + _y_log(y, y) + _y_log(1 - y, 1 - y)).clip(0)

    def derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        chance, against = self._chances(eta)
        score = y - 1
        score *= chance
        score += y * against
        chance *= against
        return score, chance

    def bend(self, eta: Array) -> Array:
        chance, against = self._chances(eta)
        return against - chance

    def cumulant(self, eta: Array) -> tuple[Array, Array]:
        chance, against = self._chances(eta)
        return -np.log(against), chance

    def trials(self, y: Array, weights: Array) -> Array:
        return weights if self._has_shares(y) else np.ones(len(y))

    def evened(self, y: Array, offset: Array) -> Array:
        raise ValueError("a binomial response is bounded, so it has no outliers: leave robust off")

    def _has_shares(self, y: Array) -> Array:
        return np.asarray(to_host(((y > 0) & (y < 1)).any(axis=0)))

    def start(self, y: Array, weights: Array | None, offset: Array | None) -> Array:
        total = total_weight(weights, y)
        share = np.clip(weighted_total(weights, y) / total, 1e-9, 1 - 1e-9)
        if weights is not None and (self._has_shares(y) & are_counts(y, weights)).any():
            prior = _PRIOR_COUNT / np.minimum(share, 1 - share)
            own = weights / (weights + prior)
            share = share + own * (y - share)
        eta = np.log(share / (1 - share)) + np.zeros(y.shape)
        return eta if offset is None else eta + (offset - weighted_total(weights, offset) / total)

    def dispersion_range(self, y: Array, eta: Array, weights: Array | None) -> tuple[Any, Any]:
        has_shares, plain = self._has_shares(y), design_effect(y, weights)
        least = np.where(has_shares, are_counts(y, weights), plain) if has_shares.any() else plain
        return least, np.where(has_shares, np.inf, plain)

    def dispersion(self, y: Array, eta: Array, weights: Array | None, rss: Array, df: Any) -> Array:
        """1, unless shares are plainly overdispersed, or are not counts over their trials."""
        left = np.maximum(seen_count(weights, y) - df, 1e-9)
        pearson, plain = rss / left, 1 + _SIGNIFICANT * np.sqrt(2 / left)
        ramp = np.minimum(pearson, 1 + _SIGNIFICANT * (pearson - plain))
        least, most = self.dispersion_range(y, eta, weights)
        return np.where(least > 0, np.clip(ramp, least, most), pearson)


class _LogLink(Family):
    link, bounds = "log", (0.0, np.inf)
    _power: float

    def mean(self, eta: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.exp(eta)

    def slope(self, eta: Array) -> Array:
        return self.mean(eta)

    def bend(self, eta: Array) -> float:
        return 1.0

    def evened(self, y: Array, offset: Array) -> Array:
        """The power that takes out the skewness (Wilson and Hilferty 1931)."""
        return (y * np.exp(-offset)) ** self._power


class Poisson(_LogLink):
    name, domain, _power = "poisson", "zero or positive", 2 / 3

    def deviance(self, y: Array, eta: Array) -> Array:
        # In this form counts of 1e9 keep their digits.
        excess = eta - np.log(np.where(y > 0, y, 1))
        return 2 * np.where(y > 0, y * (np.expm1(excess) - excess), self.mean(eta))

    def derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        mean = np.maximum(eta, -_FAR)
        np.exp(mean, out=mean)
        return y - mean, mean

    def cumulant(self, eta: Array) -> tuple[Array, Array]:
        return (self.mean(np.minimum(eta, _FAR)),) * 2

    def start(self, y: Array, weights: Array | None, offset: Array | None) -> Array:
        exposure = np.ones((len(y), 1)) if offset is None else np.exp(offset - offset.max(axis=0))
        least = np.minimum(least_positives(y), 1)
        rate = np.maximum(weighted_total(weights, y), 1e-9 * least) / weighted_total(
            weights, exposure
        )
        prior, expected = _PRIOR_COUNT * least, np.maximum(rate * exposure, 1e-80 * least)
        return np.log((y + prior) / (1 + prior / expected))

    def dispersion_range(self, y: Array, eta: Array, weights: Array | None) -> tuple[Any, Any]:
        """A whole number whose mean has the fraction f has a variance of at least f (1 - f)."""
        mean = self.mean(np.maximum(eta, -_FAR))
        mean = mean if weights is None else mean * weights
        fraction = mean % 1
        least = column_totals(None, quotient(fraction * (1 - fraction), mean))
        return least / seen_count(weights, y) * are_counts(y, weights), np.inf

    def dispersion(self, y: Array, eta: Array, weights: Array | None, rss: Array, df: Any) -> Array:
        """Fletcher's (2012) form, in which ``sum(y / mean)`` counts the rows.

        Rows that expect nothing then do not dilute it, and a lone event there does not inflate it.
        Nor do they bear any of the df.
        """
        mean, scale = self.mean(eta), 1.0 if weights is None else weights
        rows = weighted_total(seen_rows(weights), y / np.maximum(mean, 1e-6 * y + 1e-300))
        event = least_positives(y * scale)
        live = np.maximum(column_totals(None, np.minimum(mean * scale / (_RARE * event), 1)), rows)
        left = rows * np.maximum(1 - quotient(df, live), 0.1 * (1 - df / seen_count(weights, y)))
        least = self.dispersion_range(y, eta, weights)[0]
        # Where the fit follows the counts closely, their residuals are no proof of less noise.
        doubt = np.minimum(_CLOSE_FIT * df / seen_count(weights, y), 1) * are_counts(y, weights)
        return np.maximum(quotient(rss, left), np.maximum(least, doubt))


class Gamma(_LogLink):
    name, domain, expected_curvature, _power = "gamma", "positive", 1.0, 1 / 3

    def is_outside(self, y: Array) -> Array:
        return y <= 0

    def deviance(self, y: Array, eta: Array) -> Array:
        shortfall = np.log(y) - eta
        return 2 * (np.expm1(shortfall) - shortfall)

    def derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        ratio = y * np.exp(-eta)
        return ratio - 1, ratio

    def start(self, y: Array, weights: Array | None, offset: Array | None) -> Array:
        return np.log(y)

    def dispersion(self, y: Array, eta: Array, weights: Array | None, rss: Array, df: Any) -> Array:
        """Pearson's estimate, which assumes no law; but for a close fit, one from the deviance.

        At a leverage of h, Pearson's has the mean ``phi / (1 + phi h)``, so a close fit to skewed
        data would confirm itself. The other is McCullagh and Nelder's (1989, section 8.3).
        """
        pearson, count = super().dispersion(y, eta, weights, rss, df), seen_count(weights, y)
        if not np.any(share := np.clip(3 * _CLOSE_FIT * (df - _FEW_DF) / count - 0.5, 0, 1)):
            return pearson
        mean = quotient(weighted_total(weights, self.deviance(y, eta)), count - df + 0 * rss)
        skew = mean * (1 + df / count)
        skew *= 1 if weights is None else column_totals(None, quotient(1, weights)) / count
        return pearson + share * (mean * (6 + skew) / (6 + 2 * skew) - pearson)


@dataclass(frozen=True)
class Expectile(Family):
    """Asymmetric squared error (Newey and Powell 1987), for ``family=``.

    A point above the fit has the weight `tau`, and any other has ``1 - tau``. A small tau follows
    the foot of the data: with a stiff lam, that is the baseline of a spectrum.

    Examples
    --------
    >>> from mfshrink import smooth
    >>> smooth([0, 0, 9, 0, 0], 1e9, family=Expectile(0.01)).fitted.round(3)
    array([0.023, 0.023, 0.023, 0.023, 0.023])
    """

    tau: float
    name = "expectile"

    def __post_init__(self) -> None:
        object.__setattr__(self, "tau", check_number(self.tau, "tau", 0, 1, strict=True))

    @property
    def as_given(self) -> "Expectile":
        return self

    def deviance(self, y: Array, eta: Array) -> Array:
        return self.derivatives(y, eta)[0] * (y - eta)

    def curvature(self, is_above: Array) -> Array:
        """The weight of each point."""
        weights = is_above.astype(np.float64)  # `where` mispredicts every other branch
        weights *= 2 * self.tau - 1
        weights += 1 - self.tau
        return weights

    def derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        score = y - eta
        curvature = self.curvature(score > 0)
        score *= curvature
        return score, curvature

    def dispersion(self, y: Array, eta: Array, weights: Array | None, rss: Array, df: Any) -> Array:
        """The sandwich estimate. The df are spent on the few points that have most weight."""
        (score, curvature), seen = self.derivatives(y, eta), seen_rows(weights)
        total = weighted_total(seen, curvature)
        rows = total**2 / weighted_total(seen, curvature**2)
        return weighted_total(weights, score**2) / total * rows / np.maximum(rows - df, 0.05 * rows)


GAUSSIAN = Family()
_NAMED = {family.name: family for family in (GAUSSIAN, Binomial(), Poisson(), Gamma())}


def read_family(family: Any) -> Family:
    """The family that a user's argument, or `Fit.family`, stands for."""
    if isinstance(family, Family):
        return family
    if isinstance(family, str) and family.lower() in _NAMED:
        return _NAMED[family.lower()]
    raise ValueError(
        f"family must be one of {', '.join(map(repr, _NAMED))} or an mfshrink.Expectile(tau), "
        f"not {family!r}"
    )


def is_plain(options: dict[str, Any]) -> bool:
    """Whether the options of a fit ask for least squares and nothing more."""
    is_gaussian = read_family(options["family"]) is GAUSSIAN
    return is_gaussian and options["offset"] is None and options["dispersion"] is None


def on_scale_of_y(
    family: Any,
    predictor: Callable[[int], Array],
    deriv: int,
    offset: Any,
    stderr: Array | None = None,
) -> tuple[Array, ...]:
    """Predictions, and by the delta method their standard errors if the predictor's are given.

    ``predictor(deriv)`` is a (points, targets) block of the linear predictor without an offset, or
    of a derivative. `offset` is the user's: None, a number, or one for each point (and target).
    """
    family = read_family(family)
    values = eta = predictor(0 if family.link != "identity" else deriv)
    if offset is not None and (family.link != "identity" or not deriv):
        shift = real_array(offset, "offset")
        if shift.shape not in ((), eta.shape[:1], eta.shape):
            raise ValueError(
                f"offset must be a number or have one entry for each of the {len(eta)} new points, "
                f"not shape {shift.shape}"
            )
        values = eta = eta + (shift[:, None] if shift.ndim == 1 else shift)
    if family.link != "identity" and deriv:
        if deriv > 2 or stderr is not None:
            raise ValueError(
                f"a {family.name} fit has derivatives up to 2, with no standard errors"
            )
        inner = predictor(deriv) + (family.bend(eta) * predictor(1) ** 2 if deriv == 2 else 0)
        values = family.slope(eta) * inner
    elif family.link != "identity":
        values, stderr = family.mean(eta), None if stderr is None else stderr * family.slope(eta)
    return (values,) if stderr is None else (values, stderr)
