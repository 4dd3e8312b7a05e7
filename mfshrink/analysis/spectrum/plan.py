"""Which traces to sample for the distribution of N, and how their samples become one."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mfshrink._types import Array
from mfshrink.analysis.spectrum.checks import check_range
from mfshrink.analysis.spectrum.distribution import UNIT_SLACK, Spectrum
from mfshrink.analysis.spectrum.inversion import Window, cleaned
from mfshrink.errors import ConvergenceError
from mfshrink.probing.loop import interval_factor
from mfshrink.probing.routes import Measurable, SpectralForm

# The total variation between Normals, per standard deviation of shift and per relative change of
# variance.
PER_SHIFT, PER_SPREAD = 0.4, 0.242
_REPLICATES = 400


@dataclass(frozen=True)
class Subject:
    """A smoother with what is known of its N: bounds, and perhaps the exact mean and variance."""

    smoother: Measurable
    form: SpectralForm
    support: tuple[int, int]
    moments: tuple[float, float] | None

    def error_per_probe(self, pilot: Array, variance: float) -> float:
        """Roughly the total variation of one probe, from samples of the mean and variance."""
        variance, (of_mean, of_variance) = max(variance, 0.1), pilot.std(axis=1, ddof=1)
        shift = 0.0 if self.moments else PER_SHIFT * of_mean / np.sqrt(variance)
        return float(np.hypot(PER_SPREAD * of_variance / variance, shift))


@dataclass(frozen=True)
class Integrand:
    """q, q(1 - q), and the real and imaginary parts of log(1 - q + q t) at each angle of t."""

    filter: Callable[[Array], Array] | None
    angles: Array

    def __call__(self, nodes: Array) -> Array:
        chances = nodes if self.filter is None else self.filter(nodes)
        check_range(chances.min(), chances.max())
        chances = np.clip(chances, 0, 1)
        variances, drop = chances * (1 - chances), 2 * np.sin(self.angles[:, None] / 2) ** 2
        phases = np.arctan2(np.sin(self.angles[:, None]) * chances, 1 - drop * chances)
        return np.vstack([chances, variances, np.log1p(-2 * drop * variances) / 2, phases])


@dataclass(frozen=True)
class Plan:
    """The angles to sample for one smoother, and the truncation error allowed in each function."""

    subject: Subject
    window: Window
    atol: Array
    tol: float = 0.0

    @classmethod
    def rough(cls, subject: Subject, variance: float) -> "Plan":
        """The mean and variance alone, to a fraction of the standard deviation."""
        return cls(subject, Window(0, np.empty(0)), np.full(2, 0.2 * np.sqrt(max(variance, 0.1))))

    @classmethod
    def full(cls, subject: Subject, variance: float, tol: float) -> "Plan":
        """The whole distribution, given its variance or a rough estimate of it."""
        deviation = np.sqrt(variance)
        least, most = max(0.0, 0.9 * deviation - 0.7) ** 2, (1.2 * deviation + 0.7) ** 2
        if subject.moments:
            least = most = variance
        window = Window.around(least, most, tol / 100)
        # An error in the logarithm matters less where the generating function is small.
        slack = np.exp(np.minimum(least * (1 - np.cos(window.angles)), 3))
        of_moments = np.maximum(1.0, [deviation / PER_SHIFT, variance / PER_SPREAD])
        return cls(subject, window, 0.05 * tol * np.concatenate([of_moments, slack, slack]), tol)

    @property
    def integrand(self) -> Integrand:
        return Integrand(self.subject.form.filter, self.window.angles)

    def assemble(self, results: Array) -> Spectrum:
        """The distribution, with the error that sampling, truncation and the solver leave in it.

        `results` has shape (2, functions, probes): the samples, and their truncation errors.
        """
        subject, window, count = self.subject, self.window, results.shape[2]
        centre, truncation = results.mean(axis=2)
        rows = np.vstack([centre, centre + _replicated_errors(results[0] - centre[:, None])])
        means, variances = rows[:, :1] + subject.form.n_unit, rows[:, 1:2]
        real, imaginary = np.split(rows[:, 2:], 2, axis=1)
        shape = np.minimum(real, 0) + 1j * (imaginary - rows[:, :1] * window.angles)
        moments = float(means[0, 0]), max(float(centre[1]), 0.0)
        if subject.moments:  # only the shape is then left to the probes
            moments, means = subject.moments, np.array(subject.moments[0])
            shape *= np.where(variances > 0, moments[1] / np.maximum(variances, 1e-300), 1.0)
        values = np.exp(shape + 1j * means * window.angles)
        start, tables = window.invert(values, moments[0])
        sampling = np.quantile(np.abs(tables[1:] - tables[0]).sum(axis=1) / 2, 0.95)
        # By Parseval's identity, over these angles and their mirror images.
        cut = np.linalg.norm(np.tile(np.abs(values[0]), 2) * truncation[2:]) / np.sqrt(2)
        solver = subject.smoother.accuracy * centre[0] / np.sqrt(max(moments[1], 1.0))
        improper = -tables[0][tables[0] < 0].sum()
        error = min(1.0, float(sampling + cut + solver + improper) + self.tol / 100)
        if tables[0].max() <= 0:
            raise ConvergenceError(
                "the probes gave no distribution for N: use trace(A) for its mean"
            )
        floor = min(UNIT_SLACK * self.tol / window.width, tables[0].max() / 2)
        start, table = cleaned(start, tables[0], floor, subject.support)
        return Spectrum(
            start, table, moments, subject.support, method="lanczos", error=error, n_probes=count
        )


def _replicated_errors(deviations: Array) -> Array:
    """Draws with the covariance of the mean, as widened for an interval from so few samples."""
    count = deviations.shape[1]
    spread = np.linalg.qr(deviations.T, mode="r") / np.sqrt(count * (count - 1))
    normals = np.random.default_rng(0).standard_normal((_REPLICATES, len(spread)))
    return interval_factor(count) / 1.96 * normals @ spread
