"""Traces of an operator and its powers."""

from collections.abc import Sequence
from typing import Any, overload

import numpy as np

from mfshrink._checks import check_choice, check_integer, check_number
from mfshrink.estimate import Estimate
from mfshrink.linalg.limits import MAX_BASIS_BYTES
from mfshrink.parallel.calls import takes_client
from mfshrink.probing.handover import by_quicker_route
from mfshrink.probing.hutchinson import ProductSampler
from mfshrink.probing.loop import (
    MIN_PROBES,
    Excess,
    Moments,
    Sampler,
    estimate_mean,
    finished,
    gather,
    probes_needed,
    within,
)
from mfshrink.probing.probes import ProbeOptions, UnitProbes
from mfshrink.probing.routes import Measurable, TraceRequest, as_measurable

_ALWAYS_EXACT_SIZE, _NEARLY_FREE_SIZE = 32, 128
_FIRST_RANK = 16


@overload
def trace(A: Any, *, power: int = ..., **options: Any) -> Estimate: ...
@overload
def trace(A: Any, *, power: Sequence[int], **options: Any) -> tuple[Estimate, ...]: ...
@takes_client  # type: ignore[misc]
def trace(
    A: Any,
    *,
    power: int | Sequence[int] = 1,
    rtol: float = 1e-2,
    atol: float = 0,
    n_probes: int | None = None,
    method: str = "auto",
    rng: Any = None,
    max_probes: int | None = None,
    client: Any = None,
    progress: bool | None = None,
) -> Estimate | tuple[Estimate, ...]:
    """The trace of A or of its powers. For a smoother, tr(A) is the degrees of freedom.

    Parameters
    ----------
    A
        A smoother, or any square matrix or LinearOperator.
    power
        A positive integer, or a tuple of them to be measured by the same probes.
    rtol, atol
        Probing stops when the 95% interval reaches no further than ``max(atol, rtol * |value|)``
        from the value.
    n_probes
        Use exactly this many probes. `rtol` then only sets how accurate each solve is.
    method
        ``"auto"`` is exact where that is cheap, and otherwise probes with the variance reduction
        that suits A. ``"hutchinson"`` averages z'Az over random signs.
    rng
        A seed or Generator. The default seed is fixed.
    max_probes
        The most probes to spend before raising `ConvergenceError`.
    client
        A ``dask.distributed.Client`` to run the probes. By default they run on local threads.
    progress
        Show a bar always, never, or (None) on long work in a terminal or notebook.

    Returns
    -------
    Estimate, or one per power for a tuple.
    """
    operator = as_measurable(A)
    several = isinstance(power, Sequence)
    powers = tuple(check_integer(k, "power") for k in (power if several else [power]))  # type: ignore[union-attr]
    request = TraceRequest(powers, check_number(rtol, "rtol", 0, 1), check_number(atol, "atol", 0))
    if not powers or not (rtol or atol):
        raise ValueError("power must not be empty, and rtol or atol must be positive")
    if n_probes is not None:
        n_probes = check_integer(n_probes, "n_probes")
    plain = check_choice(method, "method", ("auto", "hutchinson")) == "hutchinson"
    options = ProbeOptions.read(rng, max_probes, client, progress)

    def unpack(estimate: Estimate) -> Estimate | tuple[Estimate, ...]:
        return tuple(estimate[i] for i in range(len(powers))) if several else estimate[0]

    def measure(operator: Measurable) -> Estimate:
        return _traces(operator, request, options, n_probes, plain)

    n_products = 0 if n_probes else MIN_PROBES
    return finished(lambda: by_quicker_route(measure, operator, n_products, options), unpack)


def _traces(
    operator: Measurable,
    request: TraceRequest,
    options: ProbeOptions,
    n_probes: int | None,
    plain: bool,
) -> Estimate:
    """One entry per power."""
    excess = within(request.rtol, request.atol)
    by_products = ProductSampler(operator, operator, request.powers)
    if plain:
        return estimate_mean(by_products, options, excess, n_probes=n_probes)
    exact = [operator.exact_trace(power) for power in request.powers]
    if None not in exact:
        return Estimate.exact(np.array(exact))
    form = operator.spectral_form()
    if form is not None and form.filter is None:
        by_products = ProductSampler(operator, form.operator, request.powers, form.n_unit)
    sampler = (max(request.powers) <= 2 and operator.trace_sampler(request)) or by_products
    if n_probes is not None:
        return estimate_mean(sampler, options, excess, n_probes=n_probes)
    return cheapest_mean(sampler, options, excess, by_products)


def cheapest_mean(
    sampler: Sampler,
    options: ProbeOptions,
    excess: Excess,
    deflatable: ProductSampler | None = None,
) -> Estimate:
    """The mean of quadratic forms: by probes, deflation or coordinate vectors, as costs least."""
    size = sampler.size if sampler.size and sampler.size <= options.max_probes else np.inf
    if size <= _ALWAYS_EXACT_SIZE:
        return _by_coordinates(sampler, options)
    # A few probes forecast the cost. Go on with them while no other route could be cheaper.
    moments = gather(sampler, options, excess, give_up=_costs_more_than(4 * _FIRST_RANK, size))
    if size <= _NEARLY_FREE_SIZE and probes_needed(moments, excess) > moments.count:
        return _by_coordinates(sampler, options)
    best = sampler
    if deflatable is not None:
        best, moments = _deflate(deflatable, sampler, moments, options, excess, size)
    if probes_needed(moments, excess) >= max(size, moments.count + 1):
        return _by_coordinates(sampler, options)
    return estimate_mean(best, options, excess, so_far=moments)


def _costs_more_than(*limits: float) -> Any:
    return lambda moments, needed: moments.count >= 8 and needed > min(limits)


def _by_coordinates(sampler: Sampler, options: ProbeOptions) -> Estimate:
    moments = gather(sampler, options, None, n_probes=sampler.size, kind=UnitProbes)
    interval = (moments.mean - moments.bias, moments.mean + moments.bias)
    return Estimate(moments.mean, np.zeros_like(moments.mean), interval, 0, "exact")


def _deflate(
    candidate: ProductSampler,
    best: Sampler,
    moments: Moments,
    options: ProbeOptions,
    excess: Excess,
    exact_cost: float,
) -> tuple[Sampler, Moments]:
    """Double the deflated subspace for as long as that promises to save probes."""
    mean, variance = abs(moments.mean[0]), moments.squares[0] / max(1, moments.count - 1)
    # A smoother's eigenvalues that matter number about df, and at most 2 mean^2 / variance.
    dominant = min(max(mean, 1), 2 * mean**2 / max(variance, 1e-100))
    rank = max(_FIRST_RANK, 8 * int(np.ceil(dominant / 4)))
    largest = min(MAX_BASIS_BYTES // (8 * candidate.size), exact_cost / 3, options.max_probes / 2)
    while rank <= largest and (needed := probes_needed(moments, excess)) > max(
        moments.count, 4 * (rank - candidate.basis.shape[1])
    ):
        candidate = candidate.deflated(rank, options)
        trial = gather(candidate, options, excess, give_up=_costs_more_than(2 * rank))
        remaining = probes_needed(trial, excess)
        if remaining < needed:
            best, moments = candidate, trial
        # Where eigenvalues cancel, a basis gains little until it holds nearly all of them.
        is_in_reach = candidate.rank_left <= min(largest - rank, min(needed, remaining) / 8)
        if remaining > needed / 2 and rank > 4 * dominant and not is_in_reach:
            break
        rank = min(2 * rank, max(rank + _FIRST_RANK, int(largest)))
    return best, moments
