"""The distribution of N from products alone, whatever its shape.

The logarithm of the generating function, ``tr log(I - A + t A)``, is a trace. Lanczos quadrature
sums it exactly over a basis for the eigenvalues that stand out, random probes estimate the rest,
and inversion gives the pmf. The estimate of the trace is unbiased for any basis. Several filters of
one operator share the basis, the probes and every Lanczos run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mfshrink._arrays import column_products, contiguous, spans
from mfshrink._blocks import orthonormalised
from mfshrink._devices.block import to_device, to_host
from mfshrink._types import Array
from mfshrink.analysis.spectrum.checks import check_range
from mfshrink.analysis.spectrum.distribution import Spectrum
from mfshrink.analysis.spectrum.plan import Plan, Subject
from mfshrink.linalg.lanczos import quadrature
from mfshrink.linalg.limits import MAX_BASIS_BYTES
from mfshrink.operators.base import BlockOperator
from mfshrink.parallel.runner import map_blocks
from mfshrink.probing.loop import MIN_PROBES, ProbeStream, Sampler
from mfshrink.probing.probes import PILOT_STREAM, SUBSPACE_STREAM, ProbeOptions, Probes

_FIRST_RANK = 8
# Both a probe and a basis vector cost about this many products.
_PRODUCTS_EACH = 4
# A filter may cut where the operator's own eigenvalues fall slowly, which powers make up for.
_FILTERED_POWER = 6


@dataclass(frozen=True)
class Job:
    """Smoothers whose spectral forms have one operator: any number with filters, or one without.

    `reflect` says that most eigenvalues are near 1, so that it is the small ones that stand out.
    """

    subjects: Sequence[Subject]
    tol: float
    options: ProbeOptions
    reflect: bool = False

    @property
    def operator(self) -> BlockOperator:
        return self.subjects[0].form.operator

    @property
    def is_filtered(self) -> bool:
        return self.subjects[0].form.filter is not None

    @property
    def size(self) -> int:
        return self.operator.shape[0]

    def in_blocks(self, task: Callable[[Array], Array], vectors: Array) -> Array:
        smoother = self.subjects[0].smoother
        groups = spans(vectors.shape[1], smoother.probe_block)
        blocks = (contiguous(vectors[:, group]) for group in groups)
        results = map_blocks(task, blocks, len(groups), self.options.client, smoother.concurrent)
        return np.concatenate(list(results), axis=-1)

    def pilot(self, basis: Array, variances: Sequence[float]) -> list[Array]:
        """For each smoother, a few samples of the mean and variance outside the basis."""
        plans = [Plan.rough(*pair) for pair in zip(self.subjects, variances, strict=True)]
        # The pilot steers the main run, and so must not share its probes.
        sampler = _Integrals(self, basis, plans, PILOT_STREAM)
        with ProbeStream(sampler, replace(self.options, progress=False), MIN_PROBES) as stream:
            return [part[0] for part in sampler.split(np.concatenate(list(stream), axis=2))]

    def probes_needed(self, pilots: Sequence[Array], variances: Sequence[float]) -> float:
        """A rough forecast, for the smoother that needs most."""
        cases = zip(self.subjects, pilots, variances, strict=True)
        worst = max(subject.error_per_probe(pilot, v) for subject, pilot, v in cases)
        return (2.5 * worst / self.tol) ** 2


class _Integrals(Sampler):
    """z'f(A)z for z outside `basis`, for the functions f of all the plans.

    A block's result has shape (2, functions, probes): the values, and their truncation errors.
    """

    def __init__(self, job: Job, basis: Array, plans: Sequence[Plan], stream: int = 0) -> None:
        self.operator, self.basis, self.stream = job.operator, basis, stream
        self.integrands = [plan.integrand for plan in plans]
        self.atols = [plan.atol for plan in plans]
        self.reflect, self.is_filtered = job.reflect, job.is_filtered
        smoother = job.subjects[0].smoother
        self.block, self.concurrent = smoother.probe_block, smoother.concurrent
        self.device = job.operator.device

    def _functions(self, nodes: Array) -> Array:
        return np.vstack([integrand(nodes) for integrand in self.integrands])

    def split(self, result: Array) -> list[Array]:
        """Each plan's part of a result."""
        return np.split(result, np.cumsum([atol.size for atol in self.atols])[:-1], axis=1)

    def of(self, vectors: Array, share: float = 1.0) -> Array:
        """The integrals for these vectors, to that share of the tolerance."""
        found = quadrature(
            self.operator.apply,
            vectors,
            self._functions,
            atol=share * np.concatenate(self.atols),
            lower=0.0,
            upper=None if self.is_filtered else 1.0,
        )
        least, greatest = found.extremes
        check_range(*((least / max(greatest, 1.0), 0.0) if self.is_filtered else (least, greatest)))
        return np.array([found.values, found.errors])

    def __call__(self, probes: Probes) -> Array:
        vectors = probes.signs(len(self.basis), self.stream)
        if self.basis.size:
            vectors -= self.basis @ (self.basis.T @ vectors)
        lengths = column_products(vectors, vectors)
        # What a complete basis leaves behind is rounding error.
        result = self.of(vectors * (lengths > 1e-20 * len(vectors)))
        if self.reflect:  # the squared length has a known mean, and its noise would count in full
            result[0] += self._functions(np.ones(1)) * (np.subtract(*self.basis.shape) - lengths)
        return result


def by_lanczos(job: Job, dense_cost: float) -> list[Spectrum] | None:
    """The best distributions the probes allow; None if they take over `dense_cost` products."""
    known = [subject.moments[1] if subject.moments else None for subject in job.subjects]
    pilots = job.pilot(np.empty((job.size, 0)), [1.0 if v is None else v for v in known])
    variances = [p[1].mean() if v is None else v for p, v in zip(pilots, known, strict=True)]
    job = replace(job, reflect=not job.is_filtered and pilots[0][0].mean() > job.size / 2)
    basis = _outstanding_subspace(job, pilots, variances, dense_cost / _PRODUCTS_EACH)
    if basis is None:
        return None
    plans = [Plan.full(*pair, job.tol) for pair in zip(job.subjects, variances, strict=True)]
    sampler = _Integrals(job, basis, plans)
    fixed = np.zeros((2, sum(plan.atol.size for plan in plans), 1))
    if rank := basis.shape[1]:
        # Ritz vectors are nearly eigenvectors, so their quadrature ends almost at once.
        rotation = np.linalg.eigh(to_host(basis.T @ job.in_blocks(job.operator.apply, basis)))[1]
        fixed = job.in_blocks(partial(sampler.of, share=1 / rank), basis @ rotation)
    return _probe(job, basis, plans, sampler.split(fixed.sum(axis=2, keepdims=True)))


def _outstanding_subspace(
    job: Job, pilots: Sequence[Array], variances: Sequence[float], limit: float
) -> Array | None:
    """Grow a basis while it costs less than the probes it may save; None if both pass `limit`."""
    mean = max(float(pilot[0].mean()) for pilot in pilots)
    mass = job.size - mean if job.reflect else mean
    best = basis = to_device(np.empty((job.size, 0)), job.operator.device)
    fewest = needed = job.probes_needed(pilots, variances)
    largest = min(job.size, MAX_BASIS_BYTES // (8 * job.size), job.options.max_probes)
    rank = max(_FIRST_RANK, 8 * int(np.ceil(1.2 * mass / 8)))
    while basis.shape[1] < largest and mass < largest and rank <= limit:
        # A few dominant eigenvalues skew the samples, and a pilot then often forecasts too few.
        skewed = not basis.size and rank <= 2 * MIN_PROBES and needed > 1
        if needed <= max(rank, 2 * MIN_PROBES) and not skewed:
            break
        basis = _extended(job, basis, min(rank, largest))
        needed = job.probes_needed(job.pilot(basis, variances), variances)
        if needed < fewest:
            best, fewest = basis, needed
        elif rank > 4 * max(best.shape[1], mass, _FIRST_RANK):
            break
        rank = 8 * int(np.ceil(1.5 * rank / 8))
    return None if best.shape[1] + fewest > limit else best


def _extended(job: Job, basis: Array, rank: int) -> Array:
    """The basis with a sketch of the operator's range added, up to `rank` columns."""
    known = basis.shape[1]
    fresh = Probes(job.options.seed, known, rank - known, job.operator.device).signs(
        job.size, SUBSPACE_STREAM
    )
    for _ in range(_FILTERED_POWER if job.is_filtered else 1):
        image = job.in_blocks(job.operator.apply, fresh)
        fresh = fresh - image if job.reflect else image
        # Twice, since a sketch that the basis already holds leaves only rounding error.
        for _ in range(2 if known else 1):
            fresh -= basis @ (basis.T @ fresh)
            fresh = orthonormalised(fresh)[0]
    joined = np.hstack([basis, fresh])
    if known and np.abs(basis.T @ fresh).max() > 1e-10:
        return orthonormalised(joined)[0]
    return joined


def _probe(job: Job, basis: Array, plans: list[Plan], fixed: list[Array]) -> list[Spectrum]:
    """Add probes until every distribution is within the tolerance, or has no hope of that."""
    limit, drawn, next_look = job.options.max_probes, 0, 2 * MIN_PROBES
    blocks: list[list[Array]] = [[] for _ in plans]
    found: dict[int, Spectrum] = {}

    def forecast(index: int) -> int:
        """The probes wanted in all; no more than those drawn, if there is no call for more."""
        best = found[index] = plans[index].assemble(np.concatenate(blocks[index], axis=2))
        wanted = int(np.ceil(drawn * (best.error / job.tol) ** 2))
        # An error near 1 has saturated, so it forecasts far too few probes.
        hopeless = drawn >= 64 and (wanted > 2 * limit or best.error > 0.9)
        return 0 if hopeless else min(wanted, limit)

    # A finished smoother leaves the run, since it may be the one that needs the highest degree.
    active, expected = list(range(len(plans))), next_look
    while active:
        sampler = _Integrals(job, basis, [plans[index] for index in active])
        with ProbeStream(sampler, job.options, start=drawn) as stream:
            stream.expected = expected
            for block in stream:
                drawn = stream.drawn
                for index, part in zip(active, sampler.split(block), strict=True):
                    blocks[index].append(part + fixed[index])
                if drawn < min(next_look, limit):
                    continue
                wanted = {index: forecast(index) for index in active}
                stream.expected = expected = max(wanted.values())
                active = [index for index in active if wanted[index] > drawn]
                soonest = min((wanted[index] for index in active), default=0)
                next_look = min(2 * drawn, (drawn + soonest) // 2)
                if len(active) < len(wanted):
                    break
    return [found[index] for index in range(len(plans))]
