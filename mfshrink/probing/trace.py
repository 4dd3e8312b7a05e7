"""Traces of an operator, of its powers and of its functions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, overload

import numpy as np

from mfshrink._arrays import spans
from mfshrink._checks import check_choice, check_integer, check_number
from mfshrink.estimate import Estimate
from mfshrink.parallel.calls import takes_client
from mfshrink.probing.groups import Groups
from mfshrink.probing.handover import by_quicker_route
from mfshrink.probing.hutchinson import FIRST_RANK, ProductSampler, costs_more_than, with_deflation
from mfshrink.probing.loop import (
    MIN_PROBES,
    Excess,
    Sampler,
    estimate_mean,
    finished,
    gather,
    probes_needed,
    squarable,
    within,
)
from mfshrink.probing.probes import ProbeOptions, UnitProbes
from mfshrink.probing.routes import Measurable, Opaque, TraceRequest, as_measurable
from mfshrink.probing.spectral import read_function, spectral_trace

_ALWAYS_EXACT_SIZE, _NEARLY_FREE_SIZE = 32, 128


@overload
def trace(A: Any, *, power: int = ..., **options: Any) -> Estimate: ...
@overload
def trace(A: Any, *, power: Sequence[int], **options: Any) -> tuple[Estimate, ...]: ...
@takes_client  # type: ignore[misc]
def trace(
    A: Any,
    *,
    power: int | Sequence[int] = 1,
    function: Callable[[Any], Any] | None = None,
    groups: Any = None,
    preconditioner: Any = None,
    rtol: float = 1e-2,
    atol: float = 0,
    n_probes: int | None = None,
    method: str = "auto",
    rng: Any = None,
    max_probes: int | None = None,
    client: Any = None,
    progress: bool | None = None,
) -> Estimate | tuple[Estimate, ...]:
    """The trace of A, of its powers or of a function of it. A smoother's is its df.

    Parameters
    ----------
    A
        A smoother, or any square matrix or operator, on the CPU or on a device.
    power
        A positive integer, or a tuple of them to be measured by the same probes.
    function
        Maps an array of eigenvalues to an array of the same shape, for a symmetric A. The degree
        of the Lanczos quadrature is chosen to suit the tolerance.
    groups
        A label for each row. The result has the sum of the diagonal over each label's rows, in
        the order of the sorted labels, and ``result[label]`` picks one. A sum under a tenth of the
        mean magnitude gets the tolerance of that size.
    preconditioner
        As in `logdet`. It serves only the logarithm and the reciprocal as `function`.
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
    rtol, atol = check_number(rtol, "rtol", 0, 1), check_number(atol, "atol", 0)
    if not powers or not (rtol or atol):
        raise ValueError("power must not be empty, and rtol or atol must be positive")
    if function is not None and powers != (1,):
        raise ValueError("give power or function, not both")
    if function is None and preconditioner is not None:
        raise ValueError("preconditioner is for a function of A, such as numpy.log")
    if rtol and isinstance(operator, Opaque):  # no more can be had of its precision
        rtol = max(rtol, 100 * max(powers) * operator.accuracy * (function is None))
    request = TraceRequest(powers, rtol, atol)
    parts = None if groups is None else Groups(groups, operator.shape[0], operator.row_labels)
    if n_probes is not None:
        n_probes = check_integer(n_probes, "n_probes")
    plain = check_choice(method, "method", ("auto", "hutchinson")) == "hutchinson"
    options = ProbeOptions.read(rng, max_probes, client, progress)

    def unpack(estimate: Estimate) -> Estimate | tuple[Estimate, ...]:
        rows = [estimate[own] for own in spans(len(estimate), len(parts or [0]))]
        if function is not None or isinstance(operator, Opaque):  # a df of 1e-200 is simply 0
            rows = list(map(squarable, rows))
        each = [parts.labelled(row, operator.result_device) if parts else row[0] for row in rows]
        return tuple(each) if several else each[0]

    asked = {"request": request, "options": options, "n_probes": n_probes, "plain": plain}
    measure = partial(_traces, groups=parts, **asked)  # type: ignore[arg-type]
    if function is not None:
        own = read_function(function, operator.result_device)
        measure = partial(
            spectral_trace,
            function=own,
            preconditioner=preconditioner,
            groups=parts,
            **asked,  # type: ignore[arg-type]
        )
    n_products = 0 if n_probes else MIN_PROBES
    return finished(lambda: by_quicker_route(measure, operator, n_products, options), unpack)


@takes_client
def logdet(
    A: Any,
    *,
    preconditioner: Any = None,
    rtol: float = 1e-2,
    atol: float = 0,
    n_probes: int | None = None,
    method: str = "auto",
    rng: Any = None,
    max_probes: int | None = None,
    client: Any = None,
    progress: bool | None = None,
) -> Estimate:
    """The log determinant of a symmetric positive definite A, which is tr log(A).

    The interval covers the truncation of the quadrature: Gauss and Gauss-Radau rules bracket each
    probe's value, at any condition number. A stored matrix is preconditioned by its own entries.

    Parameters
    ----------
    A
        A matrix or operator, on the CPU or on a device.
    preconditioner
        A symmetric positive definite M near the inverse of A: a matrix, an operator, or the vector
        of a diagonal one. The result is ``log det AM - log det M``. Unless M is diagonal, the
        second is measured too, by products with M: give the pair ``(M, log det M)`` to save them.
    rtol, atol, n_probes, method, rng, max_probes, client, progress
        As in `trace`. Scaling A shifts the value, so where that may be near 0, give `atol`.

    Examples
    --------
    >>> round(logdet([[2, 1], [1, 2]]).value, 4)
    1.0986
    """
    return trace(function=np.log, **locals())


def _traces(
    operator: Measurable,
    request: TraceRequest,
    options: ProbeOptions,
    n_probes: int | None,
    plain: bool,
    groups: Groups | None,
) -> Estimate:
    """One entry per power, or per power and group."""
    if groups is not None:
        return _partial_traces(operator, request, options, n_probes, plain, groups)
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


def _partial_traces(
    operator: Measurable,
    request: TraceRequest,
    options: ProbeOptions,
    n_probes: int | None,
    plain: bool,
    groups: Groups,
) -> Estimate:
    if not plain and request.powers == (1,) and (known := operator.exact_diagonal()) is not None:
        return Estimate.exact(groups.indicator @ known)
    sampler = ProductSampler(operator, operator, request.powers, groups=groups)
    excess = within(request.rtol, request.atol, groups.sizes)
    if plain or n_probes is not None:
        return estimate_mean(sampler, options, excess, n_probes=n_probes)
    return cheapest_mean(sampler, options, excess, sampler)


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
    moments = gather(sampler, options, excess, give_up=costs_more_than(4 * FIRST_RANK, size))
    if size <= _NEARLY_FREE_SIZE and probes_needed(moments, excess) > moments.count:
        return _by_coordinates(sampler, options)
    best = sampler
    if deflatable is not None:
        best, moments = with_deflation(deflatable, sampler, moments, options, excess, size)
    if probes_needed(moments, excess) >= max(size, moments.count + 1):
        return _by_coordinates(sampler, options)
    return estimate_mean(best, options, excess, so_far=moments)


def _by_coordinates(sampler: Sampler, options: ProbeOptions) -> Estimate:
    moments = gather(sampler, options, None, n_probes=sampler.size, kind=UnitProbes)
    interval = (moments.mean - moments.bias, moments.mean + moments.bias)
    return Estimate(moments.mean, np.zeros_like(moments.mean), interval, 0, "exact")
