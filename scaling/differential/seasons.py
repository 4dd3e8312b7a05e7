"""Seasonal series with a known truth, which is seldom of the model's own form.

The default fit is judged against that truth, and then against dense algebra at the lams it chose.
"""

from dataclasses import dataclass
from functools import cached_property
from unittest import mock

import numpy as np
from scipy.signal import lfilter

import mfshrink as mf
from mfshrink.structures.seasonal import spread
from scaling.differential.process import Process

FIRST_SEED = 200_000
FAMILIES = {"seasons": 1.0}
_PERIODS = (2,), (4,), (7,), (12,), (12,), (24,), (52.18,), (7, 30.4), (24, 168), (7, 365.25)
_MOST_DENSE, _MOST_POINTS = 400, 40_000
_FAR = 3.3  # standard errors
_SHAPES = {
    "sine": lambda rng, u: np.sin(2 * np.pi * u),
    "peak": lambda rng, u: np.exp(4 * np.cos(2 * np.pi * u)),
    "square": lambda rng, u: np.tanh(8 * np.sin(2 * np.pi * u)),
    "rough": lambda rng, u: np.interp(u, np.arange(12) / 12, rng.normal(size=12), period=1),
}
_TRENDS = {
    "line": lambda rng, u: 3 * u,
    "wave": lambda rng, u: np.sin(5 * u + rng.uniform(0, 6)),
    "walk": lambda rng, u: rng.normal(size=len(u)).cumsum() / len(u) ** 0.5,
    "ramp": lambda rng, u: 2 * np.clip(10 * u - 4, 0, 1),
}
_NOISES = {
    "white": lambda rng, u: rng.normal(size=len(u)),
    "correlated": lambda rng, u: lfilter([0.7], [1, -0.7], rng.normal(size=len(u))),
    "heavy": lambda rng, u: rng.standard_t(4, len(u)) / 2**0.5,
    "restless": lambda rng, u: rng.normal(size=len(u)) * np.exp(0.6 * np.sin(2 * np.pi * u) - 0.17),
}
_GAPS = {
    "": lambda rng, u, phase: u < 0,
    "specks": lambda rng, u, phase: rng.random(len(u)) < rng.choice([0.1, 0.5]),
    "holes": lambda rng, u, phase: np.isin((30 * u).astype(int), rng.integers(2, 28, 4)),
    "ends": lambda rng, u, phase: np.abs(u - 0.5) > 0.45,
    "phases": lambda rng, u, phase: phase % 1 < rng.uniform(0.1, 0.5),
    "rare phases": lambda rng, u, phase: (phase % 1 < 0.3) & (rng.random(len(u)) < 0.9),
}


def plain_errors():
    """A context in which standard errors are the Gaussian process's alone."""
    return mock.patch.multiple(spread, _EVIDENCE=np.inf, _LEVEL_PRICE=np.inf, _UNSEEN=0, _FAINT=0)


@dataclass(repr=False)
class SeasonalProblem:
    """`y` and `weights` are the start of the other arrays, which go on into the future."""

    seed: int
    words: list[str]
    periods: tuple[float, ...]
    y: np.ndarray
    weights: np.ndarray
    signal: np.ndarray
    seasons: np.ndarray
    observations: np.ndarray
    noise_sd: np.ndarray
    family, criterion, method, can_iterate, dense = "seasons", "reml", "auto", False, None

    def fit(self, **options):
        return mf.smooth(self.y, period=self.periods, weights=self.weights, **options)

    def __repr__(self):
        return f"{self.seed} seasons ({', '.join(word for word in self.words if word)})"


def draw_kind(seed):
    return "seasons", "reml", "auto"


def problem(seed):
    rng, words = np.random.default_rng(seed), []

    def draw(kinds, *arguments):
        words.append(name := str(rng.choice(list(kinds))))
        return kinds[name](rng, *arguments)

    periods = _PERIODS[rng.integers(len(_PERIODS))]
    cycles = rng.choice([2.2, 3, 5, 10, 30, 1000], p=[0.15, 0.15, 0.2, 0.25, 0.17, 0.08])
    n = int(np.clip(cycles * max(periods), 8, _MOST_POINTS))
    t = np.arange(n + min(round(max(periods)), n // 5))
    u, phases = t / n, [t / period + rng.random() for period in periods]
    seasons = [draw(_SHAPES, phase) for phase in phases]
    seasons = sum((own - own.mean()) / max(own.std(), 0.3) for own in seasons)
    seasons *= 1 + (drift := rng.choice([0, 0.3])) * np.sin(4 * u + rng.uniform(0, 6))
    signal, size = seasons + draw(_TRENDS, u), rng.choice([0.01, 0.1, 0.3, 1, 2])
    noise, gaps = draw(_NOISES, phases[-1]), draw(_GAPS, u[:n], phases[-1][:n])
    if np.count_nonzero(~gaps) < 6 or np.ptp(t[:n][~gaps]) < 1.6 * max(periods):
        gaps, words[-1] = u[:n] < 0, ""
    weighting = rng.choice(["", "precisions", "discounts", "growth"], p=[0.6, 0.15, 0.1, 0.15])
    weights, noise_sd, growth = np.ones(len(t)), np.full(len(t), size), np.ones(len(t))
    if weighting == "precisions":
        weights = rng.lognormal(0, 1, len(t))
        noise_sd /= np.sqrt(weights)
    elif weighting == "discounts":
        weights = np.exp(min(cycles / 3, 10) * u)
    elif weighting == "growth":
        growth = np.exp(2 * u)
        signal += 8
    unit, level = rng.choice([1, 1e-9, 1e6]), rng.choice([0, 1e5])
    signal, seasons, noise_sd = (unit * growth * own for own in (signal, seasons, noise_sd))
    signal += unit * level
    observations = signal + noise_sd * noise
    words = [f"{n} points", f"{periods}", *words, f"noise {size}", "drift" * bool(drift), weighting]
    y, weights = np.where(gaps, np.nan, observations[:n]), weights[:n] * rng.choice([1, 1e-15, 1e6])
    return SeasonalProblem(
        seed, words, periods, y, weights, signal, seasons, observations, noise_sd
    )


def _rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


def standard_errors(case, fit):
    """The errors in the gaps, and those of the forecast, over the stated standard errors."""
    n, (low, high) = len(case.y), fit.band(prediction=True)
    gaps = (case.observations[:n] - fit.fitted) / (high - low) * 2 * 1.96
    values, stderr = fit.forecast(len(case.signal) - n, return_stderr=True)
    return gaps[np.isnan(case.y) & ~np.isnan(gaps)], (case.observations[n:] - values) / stderr


def coverage(_=None):
    """Print how often 95% bands hold the truth. Each problem counts equally."""
    print("| Cycles | Problems | Signal | Gaps | Forecasts |\n|---|---|---|---|---|")
    shares = {"under 4": [], "4 or more": []}
    for case in map(problem, range(FIRST_SEED + 10_000, FIRST_SEED + 10_250)):
        if (n := len(case.y)) <= _MOST_DENSE:
            (low, high), signal = (fit := case.fit()).band(), case.signal[:n]
            inside = [((low <= signal) & (signal <= high))[~np.isnan(low)]]
            inside += [np.abs(errors) < 1.96 for errors in standard_errors(case, fit)]
            own = [each.mean() if len(each) else np.nan for each in inside]
            shares["under 4" if n < 4 * max(case.periods) else "4 or more"].append(own)
    for label, rows in shares.items():
        cells = " | ".join(f"{share:.0%}" for share in np.nanmean(rows, axis=0))
        print(f"| {label} | {len(rows)} | {cells} |", flush=True)


class SeasonalChecks:
    """As `Checks`."""

    is_rescued = False

    def __init__(self, case, max_iter):
        self.case, self._seen, self._is_small = case, ~np.isnan(case.y), len(case.y) <= _MOST_DENSE

    @cached_property
    def _given(self):
        return self.case.fit()

    @cached_property
    def _dense(self):
        """The process, the map from y to the fit, its variance, and y less a constant."""
        process = Process(self._given.lam, self.case.weights * self._seen)
        return process, *process.posterior(), np.nan_to_num(self.case.y - np.nanmean(self.case.y))

    def search(self):
        case, fit, n = self.case, self._given, len(self.case.y)
        seen, weights = self._seen, case.weights[self._seen]
        error, noise = (
            np.average(own[:n][seen] ** 2, weights=weights) ** 0.5
            for own in (fit.fitted - case.signal[:n], case.observations - case.signal)
        )
        # Few points cannot tell noise from signal, nor many tell faint noise from a rough trend.
        # Then it is enough for the fit to state its error.
        is_hard = n < 50 or error < 0.1 * _rms(case.seasons)
        stated = 2 * _rms(fit.stderr[seen]) * is_hard
        if not error < max((1.1 + 3 / seen.sum() ** 0.5) * noise, stated):
            return f"the fit is out by {error / noise:.2g} times the noise"
        for name, errors in zip(("fills", "forecasts"), standard_errors(case, fit), strict=True):
            if np.count_nonzero(~(np.abs(errors) < _FAR)) > 2 + 0.25 * len(errors):
                return f"the {name} are out by {_rms(errors):.2g} standard errors"

    def fit(self):
        (process, _, _, y), fit = self._dense, self.case.fit(lam=self._given.lam)
        for name, found in fit.components.items():
            found = found - (name == "trend") * np.nanmean(self.case.y)
            if not (error := _rms(found - process.posterior(name)[0] @ y) / _rms(y)) < 1e-4:
                return f"the component {name} is out by {error:.2g}"

    def df(self):
        if (
            not abs((found := self._given.df.value) - (truth := np.trace(self._dense[1])))
            < 1e-3 * truth
        ):
            return f"it is {truth:.6g}, not {found:.6g}"

    def stderr(self):
        process, _, variance, y = self._dense
        with plain_errors():
            ratios = self.case.fit(lam=self._given.lam).stderr ** 2 / (
                variance * process.reml(y)[0]
            )
        if not np.abs(ratios - 1).max() < 1e-2:
            return f"the variances are {ratios.min():.3g} to {ratios.max():.3g} of the truth"

    def leverage(self):
        found, df = mf.leverage(self._given.smoother).value, self._given.df.value
        if not abs(found.sum() - df) < 1e-3 * df:
            return f"they add up to {found.sum():.6g}, and df is {df:.6g}"
        if self._is_small and not (error := np.abs(found - self._dense[1].diagonal()).max()) < 1e-3:
            return f"out by up to {error:.2g}"

    def spectrum(self):
        N, values = mf.spectrum(self._given.smoother), np.linalg.eigvals(self._dense[1]).real
        sizes, truth = np.arange(len(values) + 1), mf.Spectrum.from_eigenvalues(values.clip(0, 1))
        if (
            not (distance := np.abs(N.pmf(sizes) - truth.pmf(sizes)).sum() / 2)
            < 2.5 * N.error + 2e-3
        ):
            return f"the distance is {distance:.2g}, not {N.error:.2g} ({N.method})"

    def applies(self, name):
        return name in ("search", "leverage") or (self._is_small and hasattr(self, name))
