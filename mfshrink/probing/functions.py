"""tr f(A) for a symmetric A: by stochastic Lanczos quadrature, or if quicker from its matrix.

Ubaru, Chen and Saad (2017). The entries of a stored matrix give tr A and tr A^2 exactly, so the
probes need only measure what a quadratic leaves of f. They also give a preconditioner.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg
from numpy.polynomial import Polynomial

from mfshrink._arrays import EPS, column_products, resident_products, spans
from mfshrink._blocks import unit_block
from mfshrink._devices.block import device_of, to_host
from mfshrink._types import Array, BlockMap
from mfshrink.errors import ConvergenceError
from mfshrink.estimate import Estimate
from mfshrink.linalg.lanczos import gauss_rules
from mfshrink.linalg.limits import MAX_BASIS_BYTES, MAX_DENSE_SIDE
from mfshrink.linalg.spectral_sums import UNSEEN_IN_LOGARITHM, Integrand, Quadratures, Sums
from mfshrink.operators.base import StoredOperator, between
from mfshrink.probing import entries
from mfshrink.probing.groups import Groups
from mfshrink.probing.hutchinson import ProductSampler, with_deflation
from mfshrink.probing.loop import (
    MIN_PROBES,
    Moments,
    estimate_mean,
    gather,
    probes_needed,
    within,
)
from mfshrink.probing.probes import (
    DEFAULT_MAX_PROBES,
    PILOT_STREAM,
    SKETCH_STREAM,
    ProbeOptions,
    Probes,
)
from mfshrink.probing.routes import Measurable, TraceRequest

_ALWAYS_EXACT_SIZE = 500  # of a stored matrix: a few hundredths of a second
_FEWEST_STEPS = 16  # that are worth trying before a decomposition
_EVEN_DIAGONAL = 4  # scaling a diagonal of less spread saves less than its two passes cost
# The shares of the tolerance that truncation may take: always, and if the probes leave it unused.
_LEAST_SHARE, _MOST_SHARE = 0.2, 0.9
_NORMAL_QUANTILE = 2.1  # 1.96, and a margin for stopping early


@dataclass(frozen=True)
class Task:
    """``offset + tr f(A)``, for the symmetric A that `apply` multiplies by, and `owner` stands for.

    `stored` is A with its entries, and `block` the number of probes to take together, if not the
    usual. For `precondition`, see `Quadratures`.
    """

    owner: Measurable
    apply: BlockMap
    integrand: Integrand
    request: TraceRequest
    groups: Groups | None = None
    stored: StoredOperator | None = None
    precondition: BlockMap | None = None
    offset: float = 0.0
    block: int | None = None

    @property
    def size(self) -> int:
        return self.owner.shape[0]

    @property
    def is_dense(self) -> bool:
        return self.stored is not None and entries.stored_entries(self.stored) is None

    @property
    def is_determinant(self) -> bool:
        return self.integrand.is_log and self.groups is None

    def scaled(self, scaling: Array) -> "Task":
        """The same log determinant, from that of ``D^(1/2) A D^(1/2)``."""
        apply, offset = between(np.sqrt(scaling), self.apply), self.offset - np.log(scaling).sum()
        return replace(self, apply=apply, offset=float(offset), stored=None)

    def sizes(self, values: Array) -> Array:
        return np.abs(values) if self.groups is None else self.groups.sizes(values)


@dataclass(frozen=True)
class FunctionMoments(Moments):
    """With the highest `degree` taken, and the mean `blur` that rounding may cause.

    Where the rules bound the `variance` of a sample, a few long probes can be enough.
    """

    degree: int = 0
    is_converged: bool = True
    blur: Array | float = 0.0
    variance: float = np.inf

    @property
    def least_count(self) -> int:
        return 1 if self.variance < np.inf else MIN_PROBES

    def __add__(self, other: Moments) -> "FunctionMoments":
        assert isinstance(other, FunctionMoments)
        weights = np.array([self.count, other.count]) / (self.count + other.count)
        return FunctionMoments(
            **vars(super().__add__(other)),
            degree=max(self.degree, other.degree),
            is_converged=self.is_converged and other.is_converged,
            blur=np.maximum(self.blur, other.blur),
            variance=weights @ [self.variance, other.variance],
        )

    def estimate(self, method: str) -> Estimate:
        if self.count >= MIN_PROBES or self.variance == np.inf:
            return super().estimate(method)
        stderr = np.full(1, np.sqrt(self.variance / self.count))
        reach = _NORMAL_QUANTILE * stderr + self.bias
        return Estimate(
            self.mean, stderr, (self.mean - reach, self.mean + reach), self.count, method
        )


class FunctionSampler(ProductSampler):
    """Samples of z' f(A) z, from runs of at most `limit` steps."""

    method = "lanczos"
    stops_early = False  # whether one block that meets the tolerance will be the last

    def __init__(self, task: Task, limit: float) -> None:
        super().__init__(task.owner, task.owner, (1,), task.offset, task.groups)
        self.task, self.limit = task, limit
        if (stored := task.owner.stored) is not None:
            self.block = self.first_probes = task.block or entries.best_block(stored)
            is_sparse = entries.stored_entries(stored) is not None
            self.concurrent = is_sparse and self.device is None and task.precondition is None

    def _quadratures(self, vectors: Array, keep: int | None = None) -> Quadratures:
        task, parts = self.task, None
        if task.groups is not None and keep is None:
            parts = partial(task.groups.resident_sums, vectors)
        elif task.precondition is not None and task.integrand.is_log:
            parts = partial(_whole_sum, vectors)
        return Quadratures(task.apply, vectors, task.integrand, parts, task.precondition, keep)

    def _tolerance(self, means: Array, share: float = 1.0) -> Array:
        """A short vector, as of a basis, gets its `share` of what is known and what is allowed."""
        task, known = self.task, self.offset + self._on_basis[0]
        if len(means) < len(known):
            sizes = np.abs(means + share * known.sum())
        else:
            sizes = task.sizes(means + share * known)
        return np.maximum(share * task.request.atol, task.request.rtol * sizes)

    def _finished(self, runs: Quadratures, vectors: Array) -> Sums:
        share = column_products(vectors, vectors).mean() / self.size

        def allowed(means: Array, _: Sums) -> Array:
            return _LEAST_SHARE * self._tolerance(means, share)

        return runs.converged(allowed, self.limit)[0]

    def _forms(self, vectors: Array) -> Array:
        sums = self._finished(self._quadratures(vectors), vectors)
        return np.array([sums.values, sums.errors + sums.blur])

    def _sketch(self, probes: Probes) -> Array:
        vectors = probes.signs(self.size, SKETCH_STREAM)
        runs = self._quadratures(vectors, MAX_BASIS_BYTES // vectors.nbytes)
        self._finished(runs, vectors)
        return runs.images()

    def _moments(self, sums: Sums) -> FunctionMoments:
        """Without the truncation error."""
        values = sums.values + self._on_basis[0][:, None] + self.offset
        return FunctionMoments(
            **vars(Moments.of(values, self._on_basis[1])),
            blur=sums.blur.mean(axis=1) + 8 * EPS * abs(self.offset),
            variance=np.inf if self.rank else float(sums.variances.mean()),
        )

    def __call__(self, probes: Probes) -> FunctionMoments:
        def allowed(means: Array, sums: Sums) -> Array:
            tolerance, moments = self._tolerance(means), self._moments(sums)
            unused = _MOST_SHARE * tolerance - moments.estimate("").half_width
            is_last = self.stops_early and not probes.start and moments.count >= moments.least_count
            if is_last and (unused >= _LEAST_SHARE * tolerance).all():
                return unused
            return _LEAST_SHARE * tolerance

        runs = self._quadratures(self._vectors(probes))
        sums, is_converged = runs.converged(allowed, self.limit)
        moments = self._moments(sums)
        bias = moments.bias + sums.errors.mean(axis=1)
        return replace(moments, bias=bias, degree=runs.run.degree, is_converged=is_converged)


def _whole_sum(left: Array, right: Array) -> Array:
    return resident_products(left, right)[None]


def function_trace(
    task: Task, options: ProbeOptions, n_probes: int | None, plain: bool
) -> Estimate:
    """One entry, or one for each group. `plain` allows nothing but probes of f itself."""
    is_free = not plain and n_probes is None and options.max_probes >= DEFAULT_MAX_PROBES
    # A decomposition would have to undo the preconditioner, which its giver did not want.
    budget = _products_to_decompose(task) if is_free and task.precondition is None else np.inf
    if (limit := budget / (2 * MIN_PROBES)) < _FEWEST_STEPS:
        return _by_decomposition(task)
    eased = task if plain else _eased(task, options)
    sampler = FunctionSampler(eased if n_probes is None else replace(eased, block=None), limit)
    sampler.stops_early = n_probes is None
    sampler.limit *= max(
        1, MIN_PROBES / sampler.block / 4
    )  # a lone vector costs a quarter of a block
    if n_probes is not None:
        return _blurred(gather(sampler, options, None, n_probes=n_probes), sampler.method)
    excess = within(task.request.rtol, task.request.atol, task.sizes)

    def should_stop(moments: Any, needed: int) -> bool:
        is_dear = needed > min(8 * MIN_PROBES, budget / moments.degree)
        return not moments.is_converged or (moments.count >= MIN_PROBES and is_dear)

    best: Any = sampler
    moments: Any = gather(sampler, options, excess, give_up=should_stop)
    if not moments.is_converged and excess(moments.estimate("")) > 1:
        if budget < np.inf:
            return _by_decomposition(task)
        if excess(replace(moments, squares=0 * moments.squares).estimate("")) > 1:
            raise ConvergenceError(
                f"Lanczos quadrature has not converged at degree {moments.degree}: raise rtol or "
                "atol, smooth the function, or for a logarithm supply a preconditioner",
                _blurred(moments, sampler.method),
            )
    if not plain and not (task.integrand.is_log and task.precondition):
        best, moments = with_deflation(
            sampler, sampler, moments, options, excess, budget / moments.degree
        )
    left = probes_needed(moments, excess) - moments.count
    if budget < np.inf and (left * moments.degree > budget or left > options.max_probes / 2):
        return _by_decomposition(task)
    return _widened(estimate_mean(best, options, excess, so_far=moments), moments.blur)


def _widened(estimate: Estimate, reach: Array | float) -> Estimate:
    """Rounding is no part of the tolerance, since no number of probes could make up for it."""
    return replace(estimate, interval=(estimate.interval[0] - reach, estimate.interval[1] + reach))


def _blurred(moments: Any, method: str) -> Estimate:
    return _widened(moments.estimate(method), moments.blur)


def _eased(task: Task, options: ProbeOptions) -> Task:
    """The same trace, made quicker to converge and less noisy by the entries of a stored A."""
    if (stored := task.stored) is None or task.precondition is not None:
        return task
    if task.is_dense and (task.is_determinant or task.integrand.is_reciprocal):
        with suppress(np.linalg.LinAlgError):
            factor = entries.PartialCholesky(stored)
            if task.integrand.is_reciprocal:
                return replace(task, precondition=factor.solve)
            integrand = replace(task.integrand, accuracy=factor.accuracy)
            own = replace(task, apply=factor.preconditioned, offset=factor.log_determinant)
            return _controlled(replace(own, integrand=integrand), (task.size,), options)
    scaling, diagonal = np.ones(task.size), stored.diagonal
    if task.is_determinant and diagonal.max() > _EVEN_DIAGONAL * diagonal.min():
        task = task.scaled(scaling := 1 / diagonal)
    task = replace(
        task, integrand=replace(task.integrand, bounds=entries.gershgorin(stored, scaling))
    )
    return task if task.groups else _controlled(task, entries.traces(stored, scaling), options)


def _controlled(task: Task, traces: tuple[float, ...], options: ProbeOptions) -> Task:
    """With the nearest polynomial to f taken exactly, given the traces of the first powers of A."""
    start = Probes(options.seed, 0, 1, task.owner.device).signs(task.size, PILOT_STREAM)
    [(nodes, weights)] = gauss_rules(task.apply, start, len(traces) + 2)
    values, is_spread = task.integrand.unchecked(nodes), np.ptp(nodes) > 1e-2 * np.abs(nodes).max()
    if len(nodes) <= len(traces) or not (is_spread and np.isfinite([*values, *traces]).all()):
        return task
    control = Polynomial.fit(nodes, values, len(traces), w=np.sqrt(weights)).convert()
    known = control.coef @ np.array([task.size, *traces])[: len(control.coef)]
    integrand = replace(task.integrand, control=control)
    # Products with a block would be wasted where two probes promise to be enough.
    variance = 2 * weights @ (values - control(nodes)) ** 2 + UNSEEN_IN_LOGARITHM
    tolerance = max(task.request.atol, task.request.rtol * abs(task.offset + weights @ values))
    block = 1 if integrand.is_log and _NORMAL_QUANTILE * np.sqrt(variance) < tolerance else None
    return replace(task, integrand=integrand, offset=task.offset + known, block=block)


def _products_to_decompose(task: Task) -> float:
    """The products with a vector that take as long as the exact route; infinite if it is closed."""
    size, count = task.size, task.stored and entries.stored_entries(task.stored)
    # In products with a dense matrix: a Cholesky factor, eigenvalues, or eigenvectors too.
    work = size * (0.1 if task.is_determinant else 1 if task.groups is None else 2)
    if task.stored is not None and size <= _ALWAYS_EXACT_SIZE:
        return 0
    if task.is_dense:
        return work if task.is_determinant or size <= 2 * MAX_DENSE_SIDE else np.inf
    if size > MAX_DENSE_SIDE:
        return np.inf
    cost = size**2 if count is None else 2 * count + 40 * size + 1e5  # type: ignore[operator]
    return 2 * size + work * max(1, size**2 / cost)


def _matrix_of(task: Task) -> Array:
    if task.stored is not None and task.is_dense:
        return task.stored.matrix
    size, device = task.size, task.owner.device
    groups = spans(size, max(task.owner.probe_block, 32))
    return np.hstack([task.apply(unit_block(size, group, device)) for group in groups])


def _by_decomposition(task: Task) -> Estimate:
    """Exact but for rounding, on the operator's own device."""
    matrix, integrand = _matrix_of(task), task.integrand
    if not np.isfinite(matrix).all():
        raise ValueError("the operator returned NaN or infinity for a finite input")
    if task.is_determinant and not integrand.accuracy:
        diagonal = np.array(to_host(matrix.diagonal()))
        pivots = _pivots(matrix)
        # Each pivot has lost the digits by which it falls short of its diagonal entry.
        if pivots is not None and (lost := task.size * EPS * (diagonal / pivots).sum()) < 1e-2:
            return _exact(task, np.log(pivots).sum(keepdims=True), lost)
    if task.groups is None:
        nodes, weights = to_host(np.linalg.eigvalsh(matrix)), np.ones((1, task.size))
    else:
        nodes, vectors = np.linalg.eigh(matrix)
        nodes, weights = to_host(nodes), task.groups.sums(vectors, vectors)
    values = integrand(nodes)
    error = integrand.accuracy * np.sqrt(np.mean(nodes**2)) + 8 * EPS * np.abs(nodes).max()
    blur = integrand.blur(nodes, error) + 8 * EPS * np.abs(values)
    return _exact(task, weights @ values, weights @ blur)


def _pivots(matrix: Array) -> Array | None:
    """The squared diagonal of the Cholesky factor, if there is one."""
    factorise: Callable[[Array], Array] = np.linalg.cholesky
    if device_of(matrix) is None:
        factorise = partial(scipy.linalg.cholesky, lower=True, check_finite=False)
    try:
        pivots = to_host(factorise(matrix.T).diagonal()) ** 2
    except (np.linalg.LinAlgError, RuntimeError):  # the second is PyTorch's
        return None
    return pivots if (pivots > 0).all() else None


def _exact(task: Task, values: Array, reach: Array | float) -> Estimate:
    return _widened(Estimate.exact(values + task.offset), reach + 8 * EPS * abs(task.offset))
