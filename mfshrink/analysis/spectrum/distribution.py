"""The distribution of the model size N."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtr

from mfshrink._arrays import EPS
from mfshrink._checks import check_choice, check_integer, finite_array, real_array
from mfshrink._types import Array
from mfshrink.analysis.spectrum.pmf import bernoulli_sum, poisson_table
from mfshrink.probing.routes import Eigenvalues

# An eigenvalue this near to 0 or 1, on the outside, has been pushed there by rounding.
_OVERSHOOT = 1e-12
# How far from 1 an eigenvalue that is declared to be 1 may have been computed.
UNIT_SLACK = 1e-4


@dataclass(frozen=True, eq=False, repr=False)
class Spectrum:
    """The distribution of the model size N, with the methods of a frozen SciPy distribution.

    N is a sum of independent Bernoulli variables whose chances are the smoother's eigenvalues
    (Keith Knight, "Shrinkage estimation, model averaging, and degrees of freedom"). Its mean is
    the degrees of freedom. Get one from `spectrum` or `Spectrum.from_eigenvalues`.

    Attributes
    ----------
    sizes, probabilities
        Consecutive values of N and their probabilities. All others are negligible.
    method
        "exact", "inversion", "lanczos", "normal" or "poisson".
    error
        The estimated total variation distance from the true distribution. Where probes were
        drawn it holds with 95% confidence.
    n_probes
        The number of random probes behind it.
    """

    _start: int
    probabilities: Array
    _moments: tuple[float, float]
    _support: tuple[int, int]
    method: str = field(kw_only=True)
    error: float = field(kw_only=True)
    n_probes: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        self.probabilities.flags.writeable = False  # every other result is computed from them

    @classmethod
    def from_eigenvalues(
        cls, eigenvalues: Any, *, n_unit: int = 0, method: str = "exact"
    ) -> "Spectrum":
        """The distribution for a smoother with these eigenvalues.

        Parameters
        ----------
        eigenvalues
            In any order; zeros may be left out. Any outside [0, 1], as for negative ``lam``,
            give signed probabilities, which still sum to 1.
        n_unit
            How many of those given are known to be exactly 1.
        method
            "exact", or the approximation "normal" or "poisson".

        Notes
        -----
        Exact probabilities have a relative error under 1e-9 down to 1e-30 (1e-280 for fewer than
        2,000 eigenvalues). Time is O(r log r) for r eigenvalues.

        Examples
        --------
        >>> Spectrum.from_eigenvalues([0.75, 0.5]).pmf([0, 1, 2])
        array([0.125, 0.5  , 0.375])
        """
        check_choice(method, "method", ("exact", "normal", "poisson"))
        values = finite_array(eigenvalues, "eigenvalues")
        if values.ndim != 1:
            raise ValueError(f"eigenvalues must have 1 axis, not shape {values.shape}")
        exact = exact_spectrum(Eigenvalues(values), check_integer(n_unit, "n_unit", 0))
        return exact if method == "exact" else exact.approximated(method)

    def approximated(self, method: str) -> "Spectrum":
        """The "normal" or "poisson" approximation; its `error` adds its distance from this one.

        Of the two Poisson forms the closer is taken: N less its unit eigenvalues is Poisson when
        the others are small, and ``rank - N`` is when they are near 1. The rank is then the
        whole number nearest to the mean plus the variance.
        """
        check_choice(method, "method", ("normal", "poisson"))
        self._refuse_signed(f"the {method} approximation")
        (mean, variance), (low, high) = self._moments, self._support
        if method == "normal":
            tables = [normal_table(mean, variance)]
        else:
            top = max(math.ceil(mean - 1e-9), min(round(mean + variance), high))
            (few, rising), (lost, falling) = poisson_table(mean - low), poisson_table(top - mean)
            tables = [(low + few, rising), (top - lost - falling.size + 1, falling[::-1])]
        candidates = []
        for table in tables:
            start, values = confined(*table, low, high)
            shared = np.minimum(values, self.pmf(start + np.arange(values.size))).sum()
            error = min(1.0, self.error + max(0.0, 1 - float(shared)))
            candidates.append(
                replace(self, _start=start, probabilities=values, method=method, error=error)
            )
        return min(candidates, key=lambda candidate: candidate.error)

    @property
    def sizes(self) -> Array:
        return self._start + np.arange(self.probabilities.size)

    @property
    def signed(self) -> bool:
        """Whether any probability is negative."""
        return bool(self.probabilities.min() < 0)

    def pmf(self, k: Any) -> Any:
        """The probability that N equals k."""
        k = real_array(k, "k")
        return self._look_up(np.pad(self.probabilities, 1), np.where(np.floor(k) < k, np.inf, k))

    def cdf(self, k: Any) -> Any:
        """The probability that N is at most k."""
        return self._look_up(self._tails[0], real_array(k, "k"))

    def sf(self, k: Any) -> Any:
        """The probability that N exceeds k, accurate far into the tail."""
        return self._look_up(self._tails[1], real_array(k, "k"))

    def logpmf(self, k: Any) -> Any:
        return self._log(self.pmf(k))

    def logcdf(self, k: Any) -> Any:
        return self._log(self.cdf(k))

    def logsf(self, k: Any) -> Any:
        return self._log(self.sf(k))

    def ppf(self, q: Any) -> Any:
        """The least k with ``cdf(k) >= q``."""
        q = real_array(q, "q")
        return self._quantile(np.searchsorted(self._tails[0], q), q, bottom=0.0)

    def isf(self, q: Any) -> Any:
        """The least k with ``sf(k) <= q``."""
        q = real_array(q, "q")
        return self._quantile(np.searchsorted(-self._tails[1], -q), q, bottom=1.0)

    def interval(self, confidence: Any = 0.95) -> tuple[Any, Any]:
        """The values that leave equal tails outside them."""
        level = real_array(confidence, "confidence")
        if not np.all((level >= 0) & (level <= 1)):
            raise ValueError(f"confidence must lie in [0, 1], not {confidence}")
        return self.ppf((1 - level) / 2), self.ppf((1 + level) / 2)

    def mean(self) -> float:
        """E(N) = tr A, the degrees of freedom."""
        return self._moments[0]

    def var(self) -> float:
        """Var(N) = tr A - tr A^2, which negative ``lam`` can make negative."""
        return self._moments[1]

    def std(self) -> float:
        return math.sqrt(self.var()) if self.var() >= 0 else math.nan

    def median(self) -> float:
        return float(self.ppf(0.5))

    def support(self) -> tuple[int, int]:
        """Bounds on N: the number of eigenvalues known to be 1, and of those that may not be 0."""
        return self._support

    def expect(self, func: Any = None) -> float:
        """The mean of ``func(N)``; `func` takes an array."""
        return self.mean() if func is None else float(self.probabilities @ func(self.sizes))

    def moment(self, order: int) -> float:
        power = check_integer(order, "order", 0)
        return self.expect(lambda k: k.astype(float) ** power)

    def stats(self, moments: str = "mv") -> Any:
        """Those of the mean, variance, skewness and excess kurtosis whose letters are given."""

        def standardised(power: int) -> float:
            central = self.expect(lambda k: (k - self.mean()) ** power)
            return central / self.std() ** power if self.var() > 0 else math.nan

        values = self.mean(), self.var(), standardised(3), standardised(4) - 3
        chosen = [value for letter, value in zip("mvsk", values, strict=True) if letter in moments]
        return chosen[0] if len(chosen) == 1 else tuple(chosen)

    def entropy(self) -> float:
        self._refuse_signed("the entropy")
        positive = self.probabilities[self.probabilities > 0]
        return float(-positive @ np.log(positive))

    def rvs(self, size: Any = None, random_state: Any = None) -> Any:
        """Random values of N."""
        self._refuse_signed("sampling")
        return np.random.default_rng(random_state).choice(self.sizes, size, p=self.probabilities)

    def _source(self) -> str:
        source = f"{self.method}, error {self.error:.2g}" if self.error else self.method
        return source + f", {self.n_probes} probes" * bool(self.n_probes) + ", signed" * self.signed

    def summary(self) -> str:
        """A few lines for a person to read."""
        rows = {"mean (df)": f"{self.mean():.6g}", "variance": f"{self.var():.6g}"}
        if not self.signed:
            low, high = self.interval()
            rows |= {
                "std deviation": f"{self.std():.4g}",
                "95% of models": f"{low:.0f} to {high:.0f}",
            }
        rows["method"] = self._source()
        return "\n".join(["Model size N", *(f"  {name:15}{text}" for name, text in rows.items())])

    def __repr__(self) -> str:
        return f"Spectrum(mean {self.mean():.6g}, variance {self.var():.6g}, {self._source()})"

    @cached_property
    def _tails(self) -> tuple[Array, Array]:
        """The cdf and sf from one below the table to one above, each summed from its small end."""
        padded = np.pad(self.probabilities, 1)
        below, above = np.cumsum(padded), np.append(np.cumsum(padded[::-1])[-2::-1], 0.0)
        magnitude = np.cumsum(np.abs(padded))
        lower = magnitude <= magnitude[-1] / 2
        return np.where(lower, below, 1 - above), np.where(lower, 1 - below, above)

    def _look_up(self, table: Array, k: Array) -> Any:
        index = np.clip(np.floor(np.nan_to_num(k)) - self._start + 1, 0, table.size - 1)
        return np.where(np.isnan(k), np.nan, table[index.astype(np.intp)])[()]

    def _quantile(self, index: Any, q: Array, bottom: float) -> Any:
        self._refuse_signed("a quantile")
        ends = [q == bottom, q == 1 - bottom, (q > 0) & (q < 1)]
        values = [self._support[0] - 1, self._support[1], self._start - 1 + index]
        return np.select(ends, values, np.nan)[()]

    def _log(self, probability: Any) -> Any:
        self._refuse_signed("a logarithm")
        with np.errstate(divide="ignore"):
            return np.log(probability)

    def _refuse_signed(self, what: str) -> None:
        if self.signed:
            raise ValueError(
                f"{what} is undefined: eigenvalues outside [0, 1] make some probabilities "
                "negative. Use pmf, cdf, sf, mean or var of the exact distribution"
            )


def normal_table(mean: float, variance: float) -> tuple[int, Array]:
    """The Normal integrated over k +- 1/2: the first k, and the probabilities from there on."""
    deviation = math.sqrt(max(variance, 1e-30))
    start = math.floor(mean - 14 * deviation)
    edges = (np.arange(start, math.ceil(mean + 14 * deviation) + 2) - 0.5 - mean) / deviation
    return start, np.where(edges[1:] < 0, np.diff(ndtr(edges)), -np.diff(ndtr(-edges)))


def confined(start: int, table: Array, low: int, high: int) -> tuple[int, Array]:
    """The table with the probability of impossible values moved to `low` and `high`."""
    sizes = np.clip(start + np.arange(table.size), low, high)
    return int(sizes[0]), np.bincount(sizes - sizes[0], table)


def exact_spectrum(known: Eigenvalues, n_unit: int) -> Spectrum:
    """The exact distribution, once the `n_unit` eigenvalues nearest to 1 have been set to 1."""
    chances = np.ravel(known.values)
    counts = None if known.counts is None else np.ravel(known.counts)
    if counts is not None and counts.dtype.kind != "i":
        counts = np.rint(counts).astype(np.intp)
    given = None if known.complements is None else np.ravel(known.complements)
    if given is None and (chances.min(initial=0) < 0 or chances.max(initial=0) > 1):
        inside = np.clip(chances, 0, 1)
        chances = np.where(np.abs(chances - inside) <= _OVERSHOOT, inside, chances)
    rests = 1 - chances if given is None else given

    def count(mask: Array) -> int:
        return int(np.count_nonzero(mask) if counts is None else np.sum(counts, where=mask))

    if (ones := count(rests == 0)) < n_unit:
        if (found := count(np.abs(rests) <= UNIT_SLACK)) < n_unit:
            raise ValueError(f"n_unit is {n_unit}, but only {found} eigenvalues are 1")
        if counts is not None:
            chances, rests, counts = np.repeat(chances, counts), np.repeat(rests, counts), None
        nearest = np.argpartition(np.abs(rests), n_unit - 1)[:n_unit]
        chances, rests, ones = chances.copy(), rests.copy(), n_unit
        chances[nearest], rests[nearest] = 1.0, 0.0
    with np.errstate(over="ignore", invalid="ignore"):
        start, table = bernoulli_sum(chances, counts, None if given is None else rests)
    repeated = chances if counts is None else chances * counts
    moments = float(repeated.sum()), float(np.einsum("i,i", repeated, rests))
    # Signed probabilities cancel in sums, which then keep only this absolute accuracy.
    error = EPS * float(np.abs(table).sum()) if table.min() < 0 else 0.0
    return Spectrum(start, table, moments, (ones, count(chances != 0)), method="exact", error=error)
