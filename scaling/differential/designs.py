"""Columns of the kinds that real tables hold.

Each function gives about p columns, and the part of y that they explain. That part often lies along
their weakest directions, where a search for lam is least likely to look.
"""

import numpy as np

MEAN_WAIT = 3600.0  # in seconds
UNIX_TIME = 1.7e9


def _codes(labels):
    return np.eye(labels.max() + 1)[labels]


def draw_levels(rng, n, count):
    """Labels of even or of Zipf frequencies."""
    shares = 1 / np.arange(1, count + 1) ** rng.choice([0, 1])
    return rng.choice(count, n, p=shares / shares.sum())


def _any_effect(rng, X):
    """An effect of every column or of a few, in like amounts whatever their units."""
    b = rng.standard_normal(X.shape[1]) * (rng.random(X.shape[1]) < rng.choice([0.1, 1]))
    spread = X.std(axis=0)
    return X, (X - X.mean(axis=0)) @ (b / np.where(spread > 0, spread, 1))


def gaussian(rng, n, p):
    return _any_effect(rng, rng.standard_normal((n, p)) * np.geomspace(1, rng.choice([1, 1e-2]), p))


def mixed_units(rng, n, p):
    return _any_effect(rng, rng.standard_normal((n, p)) * 10 ** rng.uniform(-2, 4, p))


def word_counts(rng, n, p):
    return _any_effect(rng, rng.poisson(5 / np.arange(1, p + 1), (n, p)).astype(float))


def _near_copies(rng, n, p, copies):
    shape = n, max(1, p // copies)
    first = 10 * rng.random(shape) * (rng.random(shape) < rng.choice([0.15, 1]))
    changes = first * 10 ** rng.uniform(-4, -1.5) * rng.standard_normal((copies - 1, *shape))
    effect = _any_effect(rng, first)[1] * rng.choice([0, 1]) + _any_effect(rng, changes[-1])[1]
    return np.hstack([first, *(first + np.cumsum(changes, axis=0))]), effect


def pairs(rng, n, p):
    return _near_copies(rng, n, p, 2)


def triples(rng, n, p):
    return _near_copies(rng, n, p, 3)


def crossed_factors(rng, n, p):
    counts = np.maximum(2, p * np.array([0.65, 0.25, 0.1])).astype(int)
    return _any_effect(rng, np.hstack([_codes(draw_levels(rng, n, count)) for count in counts]))


def nested_factors(rng, n, p):
    towns = draw_levels(rng, n, max(4, int(0.8 * p)))
    return _any_effect(rng, np.hstack([_codes(towns // size) for size in (1, 5, 25)]))


def dummies_times_years(rng, n, p):
    codes, years = _codes(draw_levels(rng, n, max(2, p // 2))), rng.integers(2000, 2025, (n, 1))
    effect = _any_effect(rng, np.hstack([codes, codes * (years - 2012)]))[1]
    return np.hstack([codes, codes * years]), effect


def lags(rng, n, p):
    series = rng.standard_normal(n + p)
    for _ in range(rng.integers(1, 3)):
        series = np.cumsum(series)
    X = np.lib.stride_tricks.sliding_window_view(series + 100, p)[:n]
    return X, _any_effect(rng, np.diff(X, rng.integers(0, 2), axis=1))[1]


def spectra(rng, n, p):
    peaks = np.exp(-(((np.linspace(0, 1, p) - rng.random((20, 1))) / rng.uniform(0.02, 0.1)) ** 2))
    amounts = rng.gamma(2, size=(n, 20))
    noise = 10 ** rng.uniform(-4, -2) * rng.standard_normal((n, p))
    return amounts @ peaks + noise, amounts[:, 0]


def low_rank(rng, n, p):
    scores = rng.standard_normal((n, rng.integers(2, 12)))
    noise = 10 ** rng.uniform(-3, 0.5) * rng.standard_normal((n, p))
    X = scores @ rng.standard_normal((scores.shape[1], p)) + noise
    return X, _any_effect(rng, scores if rng.random() < 0.5 else noise)[1]


def money(rng, n, p):
    return _any_effect(rng, np.round(np.exp(rng.normal(rng.uniform(4, 12, p), 1, (n, p))), 2))


def prices(rng, n, p):
    X = 100 * np.exp(rng.normal(0, 0.3, (n, 1)) + rng.normal(0, 0.002, (n, p)))
    return X, _any_effect(rng, X - X.mean(axis=1, keepdims=True))[1]


def times(rng, n, p):
    if rng.random() < 0.5:
        return _any_effect(rng, UNIX_TIME + rng.uniform(0, 3e7, (n, p)))
    waits = np.round(rng.exponential(MEAN_WAIT, (n, p)))  # the stages of an order
    X = UNIX_TIME + rng.integers(0, 3e7, (n, 1)) + np.cumsum(waits, axis=1)
    return X, _any_effect(rng, waits)[1]


def coordinates(rng, n, p):
    """Degrees of latitude and longitude, or metres on a national grid."""
    centre, spread = [((40.7, -74.0), 0.05), ((4.5e6, 5.8e5), 5e3)][rng.integers(2)]
    return _any_effect(rng, np.resize(centre, p) + spread * rng.standard_normal((n, p)))


def totals(rng, n, p):
    amounts = np.round(np.exp(rng.normal(rng.uniform(3, 10), 1, (n, max(1, p // 4), 3))))
    return _any_effect(rng, np.hstack([amounts.reshape(n, -1), amounts.sum(axis=2)]))


BULK = (
    *(gaussian, mixed_units, word_counts, pairs, triples, crossed_factors, nested_factors),
    *(dummies_times_years, lags, spectra, low_rank),
)
EXTRA = (pairs, triples, dummies_times_years, money, prices, times, times, coordinates, totals)


def draw_design(rng, n, p):
    """X of about p columns, the mean of y in units of its noise, and the kinds of column."""
    extras = [(rng.choice(EXTRA), rng.choice([1, 2, 4, 20, 30])) for _ in range(rng.integers(3))]
    bulk = max(20, p - sum(count for _, count in extras))
    kinds = [(rng.choice(BULK), bulk)]
    if rng.random() < 0.3:
        kinds = [(rng.choice(BULK), bulk // 2) for _ in range(2)]
    blocks, mean = [], np.zeros(n)
    for kind, count in kinds + extras:
        block, effect = kind(rng, n, count)
        blocks.append(block)
        strength = 10 ** rng.uniform(-0.7, 2) * rng.choice([0, 1, 1e4], p=[0.2, 0.75, 0.05])
        mean += strength * (effect - effect.mean()) / (effect.std() or 1)
    return np.hstack(blocks), mean, "+".join(kind.__name__ for kind, _ in kinds + extras)


def draw_weights(rng, n):
    """Weights or None, and their kind."""
    kind = rng.choice(["", "counts", "populations", "decay"], p=[0.55, 0.15, 0.15, 0.15])
    if kind == "counts":
        return rng.poisson(rng.uniform(2, 6), n).astype(float), kind
    if kind == "populations":
        return np.round(10 ** rng.uniform(2, rng.uniform(4, 7), n)), kind
    if kind == "decay":
        return np.geomspace(10 ** rng.uniform(-6, -1), 1, n), kind
    return None, kind


def draw_response(rng, mean, weights):
    """The mean plus noise, which may or may not heed the weights, in arbitrary units."""
    noise = rng.standard_normal(len(mean))
    if weights is not None and rng.random() < 0.5:
        noise /= np.sqrt(np.where(weights > 0, weights / np.median(weights), 1))
    return (mean + noise + rng.choice([0, 10, 1e4], p=[0.6, 0.3, 0.1])) * 10 ** rng.uniform(-2, 3)
