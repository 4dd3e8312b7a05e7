"""Filters: the share of each eigen-direction of a base operator that a smoother keeps.

A filter is a function of the eigenvalue mu and of lam, which broadcast together. An infinite mu
is an unpenalised direction, kept whole at every lam; mu = 0 is never kept. lam may be 0 or
infinite, and the answer is then the limit.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.special import betainc, betaln

from mfshrink._checks import check_integer
from mfshrink._types import Array, BlockMap

Lam = Array | float

_TINY = 1e-100
# exp(-t) is nearest to a polynomial of low degree in t / (t + pole) at about this pole.
_EXPONENTIAL_POLE = 8.0


class Filter(ABC):
    """Subclasses give the kept and dropped shares as functions of ``t = mu / lam``.

    Attributes
    ----------
    pole
        The filter is nearly a polynomial of low degree in the ridge filter at ``pole * lam``.
    """

    @property
    def pole(self) -> float:
        return 1.0

    @abstractmethod
    def kept_at(self, t: Array) -> Array:
        """The smoother's eigenvalue."""

    @abstractmethod
    def dropped_at(self, t: Array) -> Array:
        """One minus the smoother's eigenvalue, without cancellation."""

    def log_dropped_at(self, t: Array) -> Array:
        return np.log(self.dropped_at(t))

    def kept(self, mu: Array, lam: Lam) -> Array:
        with np.errstate(divide="ignore", over="ignore"):
            return self.kept_at(scaled(mu, lam))

    def dropped(self, mu: Array, lam: Lam) -> Array:
        with np.errstate(divide="ignore", over="ignore"):
            return self.dropped_at(scaled(mu, lam))

    def log_dropped(self, mu: Array, lam: Lam) -> Array:
        """The logarithm of `dropped`, which stays finite where that underflows."""
        with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
            return self.log_dropped_at(scaled(mu, lam))

    def gain(self, mu: Array, lam: Lam) -> Array:
        """``kept / mu``, with its limit at mu = 0, for a positive and finite lam."""
        t = np.maximum(mu / lam, _TINY)
        return self.kept(t, 1.0) / (t * lam)


@lru_cache(maxsize=256)
def transition(shrink: Filter, share: float) -> tuple[float, float]:
    """The values of mu / lam below which at most `share` is kept, and above which it is dropped."""
    ends = []
    for is_past in (
        lambda t: shrink.kept(t, 1.0) > share,
        lambda t: shrink.dropped(t, 1.0) < share,
    ):
        low, high = _TINY, 1 / _TINY
        for _ in range(4):
            t = np.geomspace(low, high, 33)
            first = np.argmax(is_past(t))
            low, high = t[first - 1], t[first]
        ends.append((float(low), float(high)))
    return ends[0][0], ends[1][1]


def scan_step(shrink: Filter) -> float:
    """The decades of lam between two looks at a criterion: steeper filters need more looks."""
    low, high = transition(shrink, 0.1)
    return float(np.clip(np.log10(high / low) / 4, 0.005, 0.5))


def kept_shares(shrink: Filter, mu: Array, lam: float | Array) -> Array:
    """The filter at each eigenvalue, as (eigenvalues, lams); a pole is refused."""
    with np.errstate(invalid="ignore"):
        kept = shrink.kept(mu[:, None], np.atleast_1d(lam))
    if np.any(lam < 0) and not (np.abs(kept) < 1e12).all():
        raise ValueError(f"lam={lam} is minus an eigenvalue of X'X, where the fit is undefined")
    return kept


def scaled(mu: Array, lam: Lam) -> Array:
    """mu / lam, in which mu decides the cases 0/0 and inf/inf."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        t = np.divide(mu, lam)
    return t if np.all((lam != 0) & np.isfinite(lam)) else np.where(np.isnan(t), mu, t)


@dataclass(frozen=True)
class RidgeFilter(Filter):
    """mu / (mu + lam): every quadratic penalty."""

    def kept_at(self, t: Array) -> Array:
        return 1 / (1 + 1 / t)

    def dropped_at(self, t: Array) -> Array:
        return 1 / (1 + t)


@dataclass(frozen=True)
class FlowFilter(Filter):
    """1 - exp(-mu / lam): gradient flow stopped at time 1 / lam."""

    @property
    def pole(self) -> float:
        return _EXPONENTIAL_POLE

    def kept_at(self, t: Array) -> Array:
        return -np.expm1(-t)

    def dropped_at(self, t: Array) -> Array:
        return np.exp(-t)

    def log_dropped_at(self, t: Array) -> Array:
        return -t


@dataclass(frozen=True)
class SharpFilter(Filter):
    """1 where mu > lam, and otherwise 0: principal component regression."""

    def kept_at(self, t: Array) -> Array:
        return np.where(t > 1, 1.0, 0.0)

    def dropped_at(self, t: Array) -> Array:
        return 1 - self.kept_at(t)


RIDGE, FLOW, SHARP = RidgeFilter(), FlowFilter(), SharpFilter()


@dataclass(frozen=True)
class Polynomial(ABC):
    """A polynomial p of a smoother, with p(0) = 0 and p(1) = 1.

    Its methods take the smoother's eigenvalues q, of any sign, together with 1 - q.
    """

    degree: int

    @abstractmethod
    def kept(self, q: Array, rest: Array) -> Array:
        """p(q)."""

    @abstractmethod
    def dropped(self, q: Array, rest: Array) -> Array:
        """1 - p(q)."""

    @abstractmethod
    def log_dropped(self, q: Array, log_rest: Array) -> Array:
        """log(1 - p(q)), for q in [0, 1]."""

    @abstractmethod
    def response(self, apply: BlockMap, block: Array) -> Array:
        """The z for which ``A z = p(A) block``, from ``degree - 1`` products with any A."""

    def of(self, base: Filter) -> Filter:
        """The filter of p(A), where A has the filter `base`."""
        return base if self.degree == 1 or base == SHARP else Composed(self, base)


class Twicing(Polynomial):
    """1 - (1 - q)^rounds: the smoother fitted again and again to its own residuals."""

    def __init__(self, rounds: int) -> None:
        super().__init__(check_integer(rounds, "rounds"))

    def kept(self, q: Array, rest: Array) -> Array:
        near_zero = -np.expm1(self.degree * np.log1p(-np.minimum(q, 0.5)))
        return np.where(q < 0.5, near_zero, 1 - rest**self.degree)

    def dropped(self, q: Array, rest: Array) -> Array:
        near_one = np.exp(self.degree * np.log1p(-np.minimum(q, 0.5)))
        return np.where(q < 0.5, near_one, rest**self.degree)

    def log_dropped(self, q: Array, log_rest: Array) -> Array:
        return self.degree * np.where(q < 0.5, np.log1p(-np.minimum(q, 0.5)), log_rest)

    def response(self, apply: BlockMap, block: Array) -> Array:
        total, residual = block.copy(), block.copy()
        for _ in range(self.degree - 1):
            residual -= apply(residual)
            total += residual
        return total


class Bernstein(Polynomial):
    """The chance that a Binomial(degree, q) is at least half its degree: a soft step at 1/2."""

    def __init__(self, degree: int) -> None:
        super().__init__(check_integer(degree, "degree", 2))
        if degree % 2:
            raise ValueError(f"degree must be even, not {degree}")

    def kept(self, q: Array, rest: Array) -> Array:
        half = self.degree // 2
        inside = betainc(half, half + 1, np.clip(q, 0, 1))
        if not (outside := (q < 0) | (q > 1)).any():
            return inside
        far = np.where(outside, q, 0.0)
        return np.where(outside, far * self.response(far.__mul__, np.ones_like(far)), inside)

    def dropped(self, q: Array, rest: Array) -> Array:
        half = self.degree // 2
        inside = betainc(half + 1, half, np.clip(rest, 0, 1))
        outside = (q < 0) | (q > 1)
        return np.where(outside, 1 - self.kept(q, rest), inside) if outside.any() else inside

    def log_dropped(self, q: Array, log_rest: Array) -> Array:
        half, rest = self.degree // 2, np.exp(log_rest)
        dropped = self.dropped(q, rest)
        # Far in the tail, the Binomial's terms fall as a geometric series.
        first = (half + 1) * log_rest + (half - 1) * np.log(q) - betaln(half + 1, half)
        tail = first - np.log((half + 1) * (1 - (half - 1) / (half + 2) * rest / q))
        return np.where(dropped > 1e-290, np.log(dropped), tail)

    def response(self, apply: BlockMap, block: Array) -> Array:
        # p(q) = q + (2q - 1) sum c_j u^j + c_half u^half, over 0 < j < half, where u = q (1 - q)
        # and c_j = choose(2j, j) / 2. No term exceeds 1 while |4u| <= 1, so nothing cancels.
        total, term = block.copy(), block - apply(block)
        for j in range(1, self.degree // 2):
            image = apply(term)
            term -= image
            total += image
            total -= term
            term = image - apply(image)
            term *= (4 * j + 2) / (j + 1)
        return total + term


@dataclass(frozen=True)
class Composed(Filter):
    """A polynomial of another filter."""

    polynomial: Polynomial
    base: Filter

    @property
    def pole(self) -> float:
        slope = float(self.gain(np.zeros(()), 1.0))
        return min(self.base.pole, _EXPONENTIAL_POLE / max(slope, _TINY))

    def kept_at(self, t: Array) -> Array:
        return self.polynomial.kept(self.base.kept_at(t), self.base.dropped_at(t))

    def dropped_at(self, t: Array) -> Array:
        return self.polynomial.dropped(self.base.kept_at(t), self.base.dropped_at(t))

    def log_dropped_at(self, t: Array) -> Array:
        return self.polynomial.log_dropped(self.base.kept_at(t), self.base.log_dropped_at(t))
