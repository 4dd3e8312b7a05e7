"""The seasonal model as a Gaussian process, by dense algebra from its covariances."""

import numpy as np


def harmonics(periods, n):
    """For each period, the numbers of the harmonics that no shorter one has; and then aliases."""
    found, taken = {}, []
    for period in sorted(periods):
        every = np.arange(1, int(period // 2) + 1)
        found[period] = [h for h in every if all(abs(h / period - f) > 0.5 / n for f in taken)]
        taken += [h / period for h in found[period]]
    for period in sorted(periods):
        for h in range(int(period // 2) + 1, min(int(2 * period), 128) + 1):
            alias = np.arccos(np.cos(2 * np.pi * h / period)) / (2 * np.pi)
            if all(abs(alias - f) > 3.0001 / n for f in [0, *taken]):
                found[period].append(h)
                taken.append(alias)
    return {period: np.array(found[period]) for period in periods}


def plain_lams(periods, n, lam):
    """What one number stands for."""
    seasons = {
        period: np.where(2 * h > period, np.inf, [1e-4 + 0 * h, lam * h**2, np.inf * h])
        for period, h in harmonics(periods, n).items()
    }
    return {"trend": np.array([lam, np.inf])} | seasons


def swing_correlations(number, period, lags):
    """From the responses of a damped rotation to a shock in each of its two states."""
    steps = np.arange(int(lags + 20 * period))
    response = np.exp((2j * np.pi * number - 1) * steps / period)
    seen, hidden = (
        np.correlate(r, r, "full")[len(r) - 1 :] for r in (response.real, response.imag)
    )
    covariances = np.sin(np.pi * number / period) ** 4 * seen + hidden
    return covariances / covariances[0]


def drift_covariances(number, period, lag, shared):
    """Those of a rotation whose two states have had the same shocks for `shared` steps."""
    angle, rough = 2 * np.pi * number / period, np.sin(np.pi * number / period) ** 4
    turns = np.exp(2j * angle * np.arange(len(lag))).cumsum()[shared - 1]
    return (np.exp(1j * angle * lag[0])[lag] * (shared + (rough - 1) / (rough + 1) * turns)).real


class Process:
    """The posterior at n observed steps, and at some `ahead`, for lams as a fit gives them."""

    def __init__(self, lams, weights, ahead=0):
        n, t = len(weights), np.arange(len(weights) + ahead)
        lag, shared = np.abs(t[:, None] - t), np.minimum(t[:, None], t) + 1
        bend, walk, *waves = 1 / lams["trend"]
        ramps = np.maximum(t[:, None] - t, 0)
        periods = [name for name in lams if not isinstance(name, str)]
        parts = {"trend": bend * (ramps @ ramps.T) + walk * shared, "noise": 0.0 * lag}
        for variance, memory in zip(waves[::-1], 4.0 ** np.arange(20), strict=False):
            is_noise = memory == 1 or 2 * np.pi * memory <= min(max(periods), n / 8)
            decay, name = np.exp(-1 / memory), "noise" if is_noise else "trend"
            parts[name] += variance * decay**lag * (1 + lag * (1 - decay**2) / (1 + decay**2))
        self.correlated = parts["noise"][0, 0]
        sizes = {"trend": self.correlated / 100} | {p: np.sum(1 / lams[p][0]) for p in periods}
        self._carrier = max(sizes, key=sizes.get)
        for period, numbers in harmonics(periods, n).items():
            parts[period] = sum(
                shape * np.cos(2 * np.pi * h * t / period)[lag]
                + drift * drift_covariances(h, period, lag, shared)
                + swing * swing_correlations(h, period, len(t))[lag]
                for h, (shape, drift, swing) in zip(numbers, 1 / lams[period].T, strict=True)
            )
        self.scale = np.exp(lams.get("growth", 0) * (t - n / 2))
        self.parts = {name: K * np.outer(self.scale, self.scale) for name, K in parts.items()}
        self.seen, self.X = np.flatnonzero(weights), np.column_stack([np.ones(len(t)), t / n])
        noise = np.diag(self.scale[self.seen] ** 2 / weights[self.seen])
        V, X = sum(self.parts.values())[np.ix_(self.seen, self.seen)] + noise, self.X[self.seen]
        self._n, self._bordered = n, np.block([[V, X], [X.T, np.zeros((2, 2))]])

    def posterior(self, name=None):
        """The map from y to a component, or to their sum, and its variance per unit of noise."""
        noise = self.parts["noise"]
        K = sum(self.parts.values()) - noise if name is None else self.parts[name]
        is_carried = np.full((len(K), 1), name in (None, self._carrier))
        is_carried[self.seen] = False
        K = K + is_carried * noise
        cross = np.hstack([K[:, self.seen], self.X * (name in (None, "trend"))])
        solved, A = np.linalg.solve(self._bordered, cross.T).T, np.zeros((len(K), self._n))
        A[:, self.seen] = solved[:, :-2]
        return A, K.diagonal() - (solved * cross).sum(axis=1)

    def reml(self, y):
        """The noise variance, and the criterion."""
        padded, left = np.append(y[self.seen], [0, 0]), len(self.seen) - 2
        squares = padded @ np.linalg.solve(self._bordered, padded)
        return squares / left, left * np.log(squares) + np.linalg.slogdet(self._bordered)[1]
