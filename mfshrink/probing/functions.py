"""tr f(A) for a symmetric A: by stochastic Lanczos quadrature, or if quicker from its matrix.

Ubaru, Chen and Saad (2017). The entries of a stored matrix give tr A and tr A^2 exactly, so the
probes need only measure what a quadratic leaves of f. They also give a preconditioner.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from mfshrink._arrays import EPS, column_products, resident_products, spans
from mfshrink._blocks import unit_block
from mfshrink._types import Array, BlockMap
from mfshrink.errors import ConvergenceError
from mfshrink.estimate import Estimate
from mfshrink.linalg.cg import Jacobi
from mfshrink.linalg.fused_lanczos import FusedLanczos
from mfshrink.linalg.integrand import Integrand
from mfshrink.linalg.limits import MAX_BASIS_BYTES, MAX_DENSE_SIDE
from mfshrink.linalg.spectral_sums import Quadratures, Sums
from mfshrink.operators.base import between
from mfshrink.probing.decomposed import decomposed_trace, has_factor_route
from mfshrink.probing.elimination import Elimination, eliminated
from mfshrink.probing.entries import Entries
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
    SKETCH_STREAM,
    ProbeOptions,
    Probes,
)
from mfshrink.probing.routes import Measurable, TraceRequest

_ALWAYS_EXACT_SIZE = 500  # of a stored matrix: a few hundredths of a second
_FEWEST_STEPS = 16  # that are worth trying before a decomposition
# The shares of the tolerance that truncation may take: always, and if the probes leave it unused.
_LEAST_SHARE, _MOST_SHARE = 0.2, 0.98
_SAMPLING_SHARE = 0.9  # by which a few long probes are counted
_LONE_PROBES = 2  # more take longer, one by one, than a block
_NORMAL_QUANTILE = 2.0  # for a bound on the variance, which hardly depends on the probes


@dataclass(frozen=True)
class Task:
    """``offset + tr f(A)``, for the symmetric A that `apply` multiplies by, and `owner` stands for.

    `entries` are those of A, and `traces` those of its first powers. For `precondition`, see
    `Quadratures`. With an `elimination`, f is the reciprocal and `apply` multiplies by E'AE.
    `fused` starts a quicker run from a lone vector.
    """

    owner: Measurable
    apply: BlockMap
    integrand: Integrand
    request: TraceRequest
    groups: Groups | None = None
    entries: Entries | None = None
    precondition: BlockMap | None = None
    offset: float = 0.0
    traces: tuple[float, ...] = ()
    elimination: Elimination | None = None
    fused: Callable[[Array], FusedLanczos] | None = None

    @property
    def size(self) -> int:
        return self.owner.shape[0]

    @property
    def is_dense(self) -> bool:
        return self.entries is not None and self.entries.count is None

    @property
    def is_determinant(self) -> bool:
        return self.integrand.is_log and self.groups is None

    def scaled(self, scaling: Array) -> "Task":
        """The same log determinant, from that of ``D^(1/2) A D^(1/2)``."""
        apply, offset = between(np.sqrt(scaling), self.apply), self.offset - np.log(scaling).sum()
        return replace(self, apply=apply, offset=float(offset), entries=None)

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
    _caches = ("_pilot",)
    _pilot: Quadratures | None = None  # the run from the first probe, if it is under way

    def __init__(self, task: Task, eased: Task, limit: float, stops_early: bool) -> None:
        """It runs the `eased` form of the task. `stops_early` means at the tolerance."""
        super().__init__(task.owner, task.owner, (1,), eased.offset, task.groups)
        self.task, self.limit, self.stops_early = eased, limit, stops_early
        if task.entries is not None:
            self.block = self.first_probes = task.entries.best_block
            self.concurrent = not (task.is_dense or self.device or task.precondition)

    def plan(self, first: Probes) -> None:
        """From the first steps of a probe, choose the control variate and the size of a block.

        The control has so few coefficients that what it owes to this probe is within the allowance
        for unseen eigenvalues.
        """
        task, runs = self.task, self._quadratures(self._vectors(first))
        runs.run.advance(runs.first_degree)
        nodes, weights = runs.run.gauss_rule(0)
        values, choices = task.integrand.unchecked(nodes), [(task.integrand, 0.0)]
        if control := _control(nodes, weights, values, (task.size, *task.traces)):
            choices.insert(0, (replace(task.integrand, control=control[0]), control[1]))
        tolerance = self._tolerance(np.array([weights @ values]))

        def is_enough(choice: tuple[Integrand, float]) -> bool:
            variance = choice[0].variance([(choice[0].unchecked(nodes), weights)])
            return self.stops_early and _long_probes(variance, tolerance) <= _LONE_PROBES

        if enough := next(filter(is_enough, choices), None):
            self.block = 1
        runs.integrand, known = enough or choices[0]
        self.task, self.offset = replace(task, integrand=runs.integrand), self.offset + known
        self.first_probes, self._pilot = self.block, runs if self.block == 1 else None

    def _quadratures(self, vectors: Array, keep: int | None = None) -> Quadratures:
        task, parts = self.task, None
        if task.groups is not None and keep is None:
            parts = partial(self._group_sums, task.groups, vectors)
        elif task.precondition is not None and task.integrand.is_log:
            parts = partial(_whole_sum, vectors)
        if task.fused and vectors.shape[1] == 1 and not parts and keep is None:
            return Quadratures(task.apply, vectors, task.integrand, run=task.fused(vectors))
        start = vectors if task.elimination is None else task.elimination.reduced(vectors)
        return Quadratures(task.apply, start, task.integrand, parts, task.precondition, keep)

    def _extended(self, block: Array) -> Array:
        return block if (own := self.task.elimination) is None else own.extended(block)

    def _group_sums(self, groups: Groups, vectors: Array, block: Array) -> Array:
        return groups.resident_sums(vectors, self._extended(block))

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
        return self._extended(runs.images())

    def _moments(self, sums: Sums) -> FunctionMoments:
        """Without the truncation error."""
        values = sums.values + self._on_basis[0][:, None] + self.offset
        return FunctionMoments(
            **vars(Moments.of(values, self._on_basis[1])),
            blur=sums.blur.mean(axis=1) + self.size * EPS * abs(self.offset),  # a sum over rows
            variance=np.inf if self.rank else float(sums.variances.mean()),
        )

    def __call__(self, probes: Probes) -> FunctionMoments:
        def allowed(means: Array, sums: Sums) -> Array:
            tolerance, moments = self._tolerance(means), self._moments(sums)
            count = max(moments.count, _long_probes(moments.variance, tolerance))
            most, least = _MOST_SHARE * tolerance, _LEAST_SHARE * tolerance
            if self.stops_early and count < MIN_PROBES:
                return most - _NORMAL_QUANTILE * np.sqrt(moments.variance / count)
            unused = most - moments.estimate("").half_width
            is_last = self.stops_early and not probes.start and moments.count >= MIN_PROBES
            return unused if is_last and (unused >= least).all() else least

        runs = None if probes.start else vars(self).pop("_pilot", None)
        runs = runs or self._quadratures(self._vectors(probes))
        sums, is_converged = runs.converged(allowed, self.limit)
        moments = self._moments(sums)
        bias = moments.bias + sums.errors.mean(axis=1)
        return replace(moments, bias=bias, degree=runs.run.degree, is_converged=is_converged)


@np.errstate(all="ignore")
def _control(
    nodes: Array, weights: Array, values: Array, traces: tuple[float, ...]
) -> tuple[Polynomial, float] | None:
    """The nearest polynomial under a Gauss rule, and its trace, given those of the first powers."""
    is_spread = len(nodes) >= len(traces) > 1 and np.ptp(nodes) > 1e-2 * np.abs(nodes).max()
    if not (is_spread and np.isfinite(values).all()):
        return None
    control = Polynomial.fit(nodes, values, len(traces) - 1, w=np.sqrt(weights)).convert()
    known = control.coef @ np.array(traces)[: len(control.coef)]
    return (control, known) if np.isfinite(known) else None


def _long_probes(variance: float, tolerance: Array) -> float:
    """The number of probes that a bound on their variance calls for."""
    with np.errstate(all="ignore"):
        count = np.ceil(variance * (_NORMAL_QUANTILE / _SAMPLING_SHARE / tolerance.min()) ** 2)
    return count if count < np.inf else np.inf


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
    eased = task if plain or task.precondition else _eased(task, budget < np.inf)
    if eased is None:
        return _by_decomposition(task)
    sampler = FunctionSampler(task, eased, limit, n_probes is None)
    if task.entries and not (plain or task.groups or eased.precondition):
        sampler.plan(Probes(options.seed, 0, 1, sampler.device))
    sampler.limit *= max(1, MIN_PROBES / sampler.block / 4)  # a lone vector costs a quarter block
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
        total = np.hypot(moments.mean.sum(), np.sqrt(moments.squares.sum() / moments.count))
        sampler.task = replace(sampler.task, integrand=replace(sampler.task.integrand, total=total))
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


def _eased(task: Task, may_decompose: bool) -> Task | None:
    """The same trace, made quicker to converge and less noisy by the entries of a stored A.

    None for a dense determinant that may be 0, which a decomposition would show and probes not.
    """
    if (entries := task.entries) is None:
        return task
    stored, integrand = entries.operator, task.integrand
    is_dense, is_even = entries.count is None, entries.scaling is None
    # Between proven bounds a few plain probes of the reciprocal beat a preconditioned block.
    is_solved = integrand.is_reciprocal and not (entries.is_definite and is_even)
    is_unbounded = task.is_determinant and not entries.is_definite
    if (is_solved or is_unbounded) and (rows := eliminated(entries, is_unbounded)):
        integrand = replace(integrand, accuracy=max(rows.accuracy, integrand.accuracy))
        task = replace(task, apply=rows.apply, integrand=integrand, entries=None)
        if is_solved:
            return replace(task, precondition=Jacobi(rows.diagonal), elimination=rows)
        return replace(task.scaled(1 / rows.diagonal), traces=(task.size,) if is_dense else ())
    if is_dense and is_unbounded and may_decompose:
        return None
    if not is_even and is_solved:
        return replace(task, precondition=Jacobi(stored.diagonal))
    if entries.scaling is not None:
        task = task.scaled(entries.scaling)
    if stored.is_compiled(1):
        task = replace(task, fused=partial(FusedLanczos, stored, entries.scaling is not None))
    traces = () if task.groups else entries.traces
    return replace(task, integrand=replace(integrand, bounds=entries.bounds), traces=traces)


def _products_to_decompose(task: Task) -> float:
    """The products with a vector that take as long as the exact route; infinite if it is closed."""
    size, count = task.size, task.entries and task.entries.count
    if task.entries is not None and size <= _ALWAYS_EXACT_SIZE:
        return 0
    # In products with a dense matrix: eigenvalues, eigenvectors too, a factor, its inverse too.
    work = size * (1.0 if task.groups is None else 2.0)
    if is_factored := has_factor_route(task.integrand, task.groups, task.owner.device is None):
        work = size * (0.1 if task.integrand.is_log else 0.2)
    if task.is_dense:
        return work if is_factored or size <= 2 * MAX_DENSE_SIDE else np.inf
    if size > MAX_DENSE_SIDE:
        return np.inf
    cost = size**2 if count is None else 2 * count + 40 * size + 1e5  # type: ignore[operator]
    return 2 * size + work * max(1, size**2 / cost)


def _by_decomposition(task: Task) -> Estimate:
    if task.entries is not None and task.is_dense:
        matrix = task.entries.operator.matrix
    else:
        size, device = task.size, task.owner.device
        groups = spans(size, max(task.owner.probe_block, 32))
        matrix = np.hstack([task.apply(unit_block(size, group, device)) for group in groups])
    values, reach = decomposed_trace(matrix, task.integrand, task.groups)
    return _widened(Estimate.exact(values + task.offset), reach + 8 * EPS * abs(task.offset))
