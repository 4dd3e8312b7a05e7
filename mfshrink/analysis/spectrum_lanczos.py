"""The distribution of N from products alone, whatever its shape.

The logarithm of the generating function, ``tr log(I - A + t A)``, is a trace. Lanczos quadrature
sums it exactly over a basis for the eigenvalues that stand out, random probes estimate the rest,
and inversion gives the pmf. The estimate of the trace is unbiased for any basis.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg

from mfshrink._arrays import spans
from mfshrink._types import Array
from mfshrink.analysis.distribution import UNIT_SLACK, Spectrum
from mfshrink.analysis.spectrum_checks import check_range
from mfshrink.analysis.spectrum_inversion import Window, cleaned
from mfshrink.analysis.spectrum_normal import PER_SHIFT, PER_SPREAD, missed
from mfshrink.errors import ConvergenceError
from mfshrink.probing.loop import MIN_PROBES, Moments, ProbeStream, Sampler
from mfshrink.probing.probes import ProbeOptions, Probes
from mfshrink.probing.routes import Measurable, SpectralForm, column_products
from mfshrink.solvers.lanczos import quadrature

_MAX_BASIS_BYTES = 2**30
_FIRST_RANK = 8
_SKETCH_STREAM, _PILOT_STREAM = 1 << 18, 1 << 19
# Both a probe and a basis vector cost about this many products.
_PRODUCTS_EACH = 4
# A filter may cut where the operator's own eigenvalues fall slowly, which powers make up for.
_FILTERED_POWER = 6
_REPLICATES = 400


class _Integrals(Sampler):
    """z'f(A)z for z outside `basis`, where f is q, q(1 - q) and log(1 - q + q t) at each angle.

    A block's result has shape (2, functions, probes): the values, and their truncation errors.
    """

    def __init__(self, job: "Job", basis: Array, angles: Array, atol: Array) -> None:
        self.form, self.basis, self.angles, self.atol = job.form, basis, angles, atol
        self.block, self.concurrent = job.operator.probe_block, job.operator.concurrent
        self.reflect = job.reflect

    def _functions(self, nodes: Array) -> Array:
        chances = nodes if self.form.filter is None else self.form.filter(nodes)
        check_range(chances.min(), chances.max())
        chances = np.clip(chances, 0, 1)
        logs = np.log(1 + np.outer(np.expm1(1j * self.angles), chances))
        return np.vstack([chances, chances * (1 - chances), logs.real, logs.imag])

    def of(self, vectors: Array, share: float = 1.0) -> Array:
        """The integrals for these vectors, to that share of the tolerance."""
        filtered = self.form.filter is not None
        found = quadrature(
            self.form.operator.apply,
            vectors,
            self._functions,
            atol=share * self.atol,
            lower=0.0,
            upper=None if filtered else 1.0,
        )
        least, greatest = found.extremes
        check_range(*((least / max(greatest, 1.0), 0.0) if filtered else (least, greatest)))
        return np.array([found.values, found.errors])

    def __call__(self, probes: Probes) -> Array:
        # The pilot, which takes no angles, steers the main run and so must not share its probes.
        vectors = probes.signs(len(self.basis), 0 if self.angles.size else _PILOT_STREAM)
        vectors -= self.basis @ (self.basis.T @ vectors)
        lengths = column_products(vectors, vectors)
        # What a complete basis leaves behind is rounding error.
        result = self.of(vectors * (lengths > 1e-20 * len(vectors)))
        if self.reflect:  # the squared length has a known mean, and its noise would count in full
            result[0] += self._functions(np.ones(1)) * (np.subtract(*self.basis.shape) - lengths)
        return result


@dataclass(frozen=True)
class Job:
    """One call of `spectrum`. `exact` holds the mean and variance of N, if they are known.

    `reflect` says that most eigenvalues are near 1, so that it is the small ones that stand out.
    """

    operator: Measurable
    form: SpectralForm
    support: tuple[int, int]
    tol: float
    options: ProbeOptions
    exact: tuple[float, float] | None
    reflect: bool = False

    @property
    def size(self) -> int:
        return self.form.operator.shape[0]

    def in_blocks(self, task: Callable[[Array], Array], vectors: Array) -> Array:
        groups = spans(vectors.shape[1], self.operator.probe_block)
        return np.concatenate([task(np.ascontiguousarray(vectors[:, g])) for g in groups], axis=-1)

    def pilot(self, basis: Array, variance: float) -> Array:
        """A few samples of the mean and variance outside the basis."""
        atol = 0.2 * np.sqrt(np.full(2, max(variance, 0.1)))
        sampler = _Integrals(self, basis, np.empty(0), atol)
        with ProbeStream(sampler, replace(self.options, progress=False), MIN_PROBES) as stream:
            return np.concatenate([block[0] for block in stream], axis=1)

    def probes_needed(self, samples: Array, variance: float) -> float:
        """A rough forecast, from a pilot's samples."""
        variance, (of_mean, of_variance) = max(variance, 0.1), samples.std(axis=1, ddof=1)
        per_probe = PER_SPREAD * of_variance / variance
        if self.exact is None:
            per_probe = np.hypot(per_probe, PER_SHIFT * of_mean / np.sqrt(variance))
        return float((2.5 * per_probe / self.tol) ** 2)


def by_lanczos(job: Job, dense_cost: float) -> Spectrum | None:
    """The distribution within the tolerance; None if that needs over `dense_cost` products."""
    samples = job.pilot(np.empty((job.size, 0)), job.exact[1] if job.exact else 1.0)
    variance = job.exact[1] if job.exact else float(samples[1].mean())
    job = replace(job, reflect=job.form.filter is None and samples[0].mean() > job.size / 2)
    basis = _outstanding_subspace(job, samples, variance, dense_cost / _PRODUCTS_EACH)
    if basis is None:
        return None
    deviation = np.sqrt(variance)
    least, most = max(0.0, 0.9 * deviation - 0.7) ** 2, (1.2 * deviation + 0.7) ** 2
    window = Window.around(*((variance,) * 2 if job.exact else (least, most)), job.tol / 100)
    # An error in the logarithm matters less where the generating function is small.
    slack = np.exp(np.minimum(least * (1 - np.cos(window.angles)), 3))
    atol = 0.05 * job.tol * np.concatenate([np.full(2, max(1.0, deviation)), slack, slack])
    sampler = _Integrals(job, basis, window.angles, atol)
    fixed = np.zeros((2, atol.size, 1))
    if rank := basis.shape[1]:
        # Ritz vectors are nearly eigenvectors, so their quadrature ends almost at once.
        inner = job.in_blocks(lambda part: basis.T @ job.form.operator.apply(part), basis)
        rotation = np.linalg.eigh(inner)[1]
        fixed = job.in_blocks(lambda part: sampler.of(basis @ part, 1 / rank), rotation)
    return _probe(job, sampler, window, fixed.sum(axis=2, keepdims=True))


def _outstanding_subspace(job: Job, samples: Array, variance: float, limit: float) -> Array | None:
    """Grow a basis while it costs less than the probes it may save; None if both pass `limit`."""
    mean = float(samples[0].mean())
    mass = job.size - mean if job.reflect else mean
    best = basis = np.empty((job.size, 0))
    fewest = needed = job.probes_needed(samples, variance)
    largest = min(job.size, _MAX_BASIS_BYTES // (8 * job.size), job.options.max_probes)
    rank = max(_FIRST_RANK, 8 * int(np.ceil(1.2 * mass / 8)))
    while basis.shape[1] < largest and mass < largest and needed > max(rank, 2 * MIN_PROBES):
        if rank > limit:
            break
        basis = _extended(job, basis, min(rank, largest))
        needed = job.probes_needed(job.pilot(basis, variance), variance)
        if needed < fewest:
            best, fewest = basis, needed
        elif rank > 4 * max(best.shape[1], mass, _FIRST_RANK):
            break
        rank = 8 * int(np.ceil(1.5 * rank / 8))
    return None if best.shape[1] + fewest > limit else best


def _extended(job: Job, basis: Array, rank: int) -> Array:
    """The basis with a sketch of the operator's range added, up to `rank` columns."""
    known = basis.shape[1]
    fresh = Probes(job.options.seed, known, rank - known).signs(job.size, _SKETCH_STREAM)
    for _ in range(1 if job.form.filter is None else _FILTERED_POWER):
        image = job.in_blocks(job.form.operator.apply, fresh)
        fresh = fresh - image if job.reflect else image
        # Twice, since a sketch that the basis already holds leaves only rounding error.
        for _ in range(2 if known else 1):
            fresh -= basis @ (basis.T @ fresh)
            fresh = scipy.linalg.qr(fresh, overwrite_a=True, mode="economic")[0]
    joined = np.hstack([basis, fresh])
    if known and np.abs(basis.T @ fresh).max() > 1e-10:
        return scipy.linalg.qr(joined, overwrite_a=True, mode="economic")[0]
    return joined


def _probe(job: Job, sampler: _Integrals, window: Window, fixed: Array) -> Spectrum:
    """Add probes until the distribution is within the tolerance."""
    blocks, limit = [], job.options.max_probes
    with ProbeStream(sampler, job.options) as stream:
        stream.expected = next_look = 2 * MIN_PROBES
        for block in stream:
            blocks.append(block + fixed)
            if stream.drawn < min(next_look, limit):
                continue
            best = _assemble(job, window, np.concatenate(blocks, axis=2))
            if best.error <= job.tol:
                return best
            stream.expected = int(stream.drawn * (best.error / job.tol) ** 2) + 1
            next_look = min(2 * stream.drawn, (stream.drawn + stream.expected) // 2)
            # An error near 1 has saturated, so it forecasts far too few probes.
            if stream.drawn >= 64 and (stream.expected > 2 * limit or best.error > 0.9):
                break
    raise missed(best, job.tol, job.options)


def _assemble(job: Job, window: Window, results: Array) -> Spectrum:
    """The distribution, with the error that sampling, truncation and the solver leave in it."""
    samples, count = results[0], results.shape[2]
    centre, truncation = results.mean(axis=2)
    # Replicates with the covariance of the mean, as widened for an interval from so few samples.
    unit = Moments(count, np.zeros(()), np.array(count * (count - 1.0))).estimate("").half_width
    spread = np.linalg.qr((samples - centre[:, None]).T, mode="r") / np.sqrt(count * (count - 1))
    noise = np.random.default_rng(0).standard_normal((_REPLICATES, len(spread))) @ spread
    rows = np.vstack([centre, centre + unit / 1.96 * noise])
    means, variances = rows[:, :1], rows[:, 1:2]
    real, imaginary = np.split(rows[:, 2:], 2, axis=1)
    shape = np.minimum(real, 0) + 1j * (imaginary - means * window.angles)
    moments = float(centre[0]) + job.form.n_unit, max(float(centre[1]), 0.0)
    if job.exact:  # only the shape is then left to the probes
        moments, means = job.exact, np.array(job.exact[0] - job.form.n_unit)
        shape *= np.where(variances > 0, moments[1] / np.maximum(variances, 1e-300), 1.0)
    values = np.exp(shape + 1j * (means + job.form.n_unit) * window.angles)
    start, tables = window.invert(values, moments[0])
    sampling = np.quantile(np.abs(tables[1:] - tables[0]).sum(axis=1) / 2, 0.95)
    # By Parseval's identity, over these angles and their mirror images.
    cut = np.linalg.norm(np.tile(np.abs(values[0]), 2) * truncation[2:]) / np.sqrt(2)
    solver = job.operator.accuracy * centre[0] / np.sqrt(max(moments[1], 1.0))
    improper = -tables[0][tables[0] < 0].sum()
    error = min(1.0, float(sampling + cut + solver + improper) + job.tol / 100)
    if tables[0].max() <= 0:
        raise ConvergenceError("the probes gave no distribution for N: use trace(A) for its mean")
    floor = min(UNIT_SLACK * job.tol / window.width, tables[0].max() / 2)
    start, table = cleaned(start, tables[0], floor, job.support)
    return Spectrum(
        start, table, moments, job.support, method="lanczos", error=error, n_probes=count
    )
