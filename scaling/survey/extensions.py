"""Several penalties, other responses, seasons, determinants and saved models."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.special import expit

import mfshrink as mf
from mfshrink import estimators
from scaling.survey.designs import correlated, even_sparse, gaussian
from scaling.survey.signals import small_world, walk


def table(n, curves=3):
    """Skewed numbers, two factors of uneven levels, and a signal of variance about 1."""
    rng = np.random.default_rng(0)
    numbers = rng.gamma(3, 1, (n, curves))
    frame, signal = pd.DataFrame(numbers).add_prefix("x"), np.sin(numbers).sum(axis=1) / curves
    for name, levels in ("shop", int(n**0.5)), ("customer", n // 10):
        codes = (levels * rng.random(n) ** 2).astype(int)
        frame[name] = codes.astype(str)
        signal += rng.normal(0, 0.6, levels)[codes]
    return frame, signal


def response(signal, family):
    rng = np.random.default_rng(1)
    signal = (signal - signal.mean()) / signal.std()
    if family == "binomial":
        return rng.binomial(1, expit(signal - 1))
    if family == "poisson":
        return rng.poisson(np.exp(signal))
    return rng.gamma(2, np.exp(signal)) if family == "gamma" else rng.normal(signal)


def seasonal(shape, periods, missing=0.0):
    t = np.arange(np.atleast_1d(shape)[0])
    season = sum(5 * np.abs(np.sin(np.pi * t / period)) ** 3 for period in periods)
    noise = np.random.default_rng(2).standard_normal(shape)
    return (0.1 * walk(shape, missing).T + season).T + noise


def shifted_laplacian(n):
    return sp.csr_array(sp.csgraph.laplacian(small_world(n)) + 0.1 * sp.eye_array(n))


def _additive(n, curves):
    frame, signal = table(n, curves)
    label = f"{n:,} rows, {curves} curves, 2 factors"
    for family in "gaussian", "binomial", "poisson":
        y = response(signal, family)
        yield (
            f"Additive, {family}, {label}",
            lambda y=y, f=family: mf.Additive(frame).fit(y, family=f),
        )
    y, estimator = response(signal, "gaussian"), estimators.AdditiveRegressor()
    yield f"AdditiveRegressor, {label}", lambda: estimator.fit(frame, y).predict(frame)
    fit = mf.Additive(frame).fit(y)
    yield f"Additive's summary, {label}", lambda: mf.Additive(frame).fit(y).summary()
    yield f"Additive's errors in new rows, {label}", lambda: fit.predict(frame, return_stderr=True)
    with TemporaryDirectory() as folder:
        path = Path(folder) / "model.mfs"
        yield f"Additive, saved, {label}", lambda: fit.save(path)
        yield f"Additive, loaded to predict, {label}", lambda: mf.load(path).predict(frame)


def _ridge(label, X, y):
    groups = np.arange(X.shape[1]) * 5 // X.shape[1]
    yield f"Ridge, 5 groups, {label}", lambda: mf.Ridge(X, groups=groups).fit(y)
    for family in "binomial", "poisson":
        z = response(y, family)
        yield (
            f"Ridge, {family}, lam chosen, {label}",
            lambda z=z, f=family: mf.Ridge(X).fit(z, family=f),
        )


def _signals(label, model, shape):
    for family in "binomial", "poisson", "gamma":
        y = response(walk(shape), family)
        yield f"{label}, {family}, lam chosen", lambda y=y, f=family: model().fit(y, family=f)


def _seasons(shape, periods, missing, **options):
    y = seasonal(shape, periods, missing)
    label = f"Seasons of {periods}, shape {y.shape}, {missing:.0%} missing, {options}"
    yield (
        label,
        lambda: mf.smooth(y, period=periods, axis=0, **options).forecast(10, return_stderr=True),
    )


def _functions(n):
    A = shifted_laplacian(n)
    yield f"logdet, a small world of {n:,}", lambda: mf.logdet(A)
    yield f"trace of a root, a small world of {n:,}", lambda: mf.trace(A, function=np.sqrt)
    operator = sp.linalg.aslinearoperator(A) ** 2
    yield f"diagonal of a square, a small world of {n:,}", lambda: mf.diagonal(operator)


def rows():
    for n, curves in (200, 3), (5_000, 20), (100_000, 3):
        yield from _additive(n, curves)
    yield from _ridge("100 x 10", *gaussian(100, 10))
    yield from _ridge("correlated 10,000 x 500", *correlated(10_000, 500))
    yield from _ridge("wide 300 x 20,000", *gaussian(300, 20_000))
    yield from _ridge("sparse 100,000 x 20,000", *even_sparse(100_000, 20_000, 10))
    for shape in (100,), (300_000,), (30, 30), (300, 300):
        yield from _signals(f"Whittaker, shape {shape}", lambda s=shape: mf.Whittaker(s), shape)
    edges = small_world(30_000)
    yield from _signals("Graph of 30,000", lambda: mf.Graph(edges), 30_000)
    yield from _seasons(60, (12,), 0)
    yield from _seasons(3_000, (7, 365.25), 0.1)
    yield from _seasons(200_000, (96, 672), 0.1)
    yield from _seasons(20_000, (24,), 0, robust=True)
    yield from _seasons((200, 1_000), (12,), 0.1)
    yield from _seasons((200, 30), (12,), 0, per_target=True)
    for n in 100, 3_000, 30_000:
        yield from _functions(n)
