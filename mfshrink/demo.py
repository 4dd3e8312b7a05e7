"""``mfshrink demo``: a large regression and a long series, explained as they are fitted."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

import mfshrink as mf
from mfshrink import datasets
from mfshrink._types import Array
from mfshrink.analysis.spectrum.distribution import Spectrum

_BAR_WIDTH = 40
_NOISE = 0.3


@contextmanager
def _step(title: str) -> Iterator[None]:
    print(f"\n{title}", flush=True)
    start = time.perf_counter()
    yield
    print(f"  ({time.perf_counter() - start:.1f} s)", flush=True)


def _describe(N: Spectrum) -> None:
    low, high = N.interval(0.95)
    print(f"  mean {N.mean():,.1f}, standard deviation {N.std():,.1f}")
    print(f"  95% of the weight is on sizes {low:,.0f} to {high:,.0f}")
    first, last = N.interval(0.999)
    width = int(last - first) // 11 + 1
    starts = np.arange(int(first), int(last) + 1, width)
    weights = N.cdf(starts + width - 1) - N.cdf(starts - 1)
    for start, weight in zip(starts, weights, strict=True):
        sizes = f"{start:,}" if width == 1 else f"{start:,} to {start + width - 1:,}"
        print(f"  {sizes:>18} {weight:6.1%} {'#' * round(_BAR_WIDTH * weight / weights.max())}")


def _regression() -> None:
    with _step("1. Arrival delays of the flights that left New York in 2013"):
        X, y = datasets.flights()
        n, p = X.shape
        print(f"  {n:,} flights, {p:,} one-hot predictors (plane, route, hour, date...)")
        print(f"  The smoother matrix would take {8 * n**2 / 1e9:,.0f} GB. It is never formed.")
    with _step("Ridge regression, with lam chosen by generalised cross-validation"):
        fit = mf.Ridge(X).fit(y)
        low, high = fit.df.interval
        print(f"  lam {fit.lam:.3g}")
        print(f"  degrees of freedom {fit.df:,.0f}, 95% interval {low:,.0f} to {high:,.0f}")
        print(f"  error on new flights about {fit.score**0.5:.1f} minutes, down from {y.std():.1f}")
    with _step("That fit is a weighted average of least-squares fits. How many terms have they?"):
        _describe(mf.spectrum(fit.smoother))


def _root_mean_square(values: Array) -> float:
    return float(np.linalg.norm(values) / np.sqrt(values.size))


def _series(size: int) -> None:
    with _step(f"2. A periodic signal at {size:,} points, with noise"):
        angle = np.linspace(0, 2 * np.pi, size, endpoint=False)
        signal = np.sin(3 * angle + 2 * np.sin(5 * angle))
        y = np.random.default_rng(0).normal(signal, _NOISE)
    with _step("A circulant smoother, with lam chosen from the data"):
        fit = mf.Circulant(size).fit(y)
        print(f"  lam {fit.lam:.3g}, degrees of freedom {fit.df:,.1f} ({fit.df.method})")
        error = _root_mean_square(fit.fitted - signal)
        print(f"  distance from the true signal {error:.2g}, down from {_NOISE}")
    with _step("The distribution of its model size"):
        _describe(mf.spectrum(fit.smoother))


def show() -> None:
    """Print both examples."""
    print("The first run also compiles the kernels, so later runs are faster.")
    _regression()
    _series(10_000_000)
