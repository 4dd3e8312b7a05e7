"""The diagonal of an operator: for a smoother, the leverages."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mfshrink._arrays import EPS, spans
from mfshrink._blocks import unit_block
from mfshrink._checks import check_integer, check_number
from mfshrink._devices.block import as_users, device_of, to_host
from mfshrink._devices.device import Device
from mfshrink._types import Array
from mfshrink.estimate import Estimate
from mfshrink.labels import label_rows
from mfshrink.operators.base import whitening
from mfshrink.parallel.calls import takes_client
from mfshrink.parallel.passes import map_rows
from mfshrink.probing.handover import by_quicker_route
from mfshrink.probing.loop import (
    Excess,
    Moments,
    ProbeStream,
    Sampler,
    estimate_mean,
    finished,
    gather,
    probes_needed,
    squarable,
)
from mfshrink.probing.probes import ProbeOptions, Probes, fitting_block
from mfshrink.probing.routes import Measurable, as_measurable

USUAL_PROBES = 64  # for a diagonal, by the samplers of a smoother
ALWAYS_EXACT_SIZE = 256  # about the number of probes that any other estimate would take
# The error of an estimate scatters about its standard error, so aim a little under the tolerance.
_MARGIN = 0.85
_VARIANCE_RTOL = 0.125
_LARGE_VARIANCE = 2  # times the median
VARIANCE_BIAS = 1e-2  # the `atol` that keeps solver error out of sight in a variance
_LEAST_OTHERS = 6  # probes from which to fit the coefficient of a control variate
_CONTROLLED_BLOCK = 16
_CONTROL_COST = 2.5  # in plain probes: a second product, and the fit of its coefficient


@takes_client
def leverage(
    A: Any,
    *,
    atol: float = 1e-2,
    n_probes: int | None = None,
    rng: Any = None,
    max_probes: int | None = None,
    client: Any = None,
    progress: bool | None = None,
) -> Estimate:
    """The diagonal of A: the weight of each observation in its own fitted value.

    It is exact where that is cheap, and otherwise estimated from random probes.

    Parameters
    ----------
    A
        A smoother, or any square matrix or operator, on the CPU or on a device.
    atol
        The root-mean-square error allowed over all the entries.
    n_probes
        Use exactly this many probes, unless the smoother knows its diagonal.
    rng, max_probes, client, progress
        As in `trace`.

    Returns
    -------
    Estimate
        Of flat arrays, with a standard error and an interval for each entry.

    Examples
    --------
    >>> from mfshrink import Ridge
    >>> leverage(Ridge([[1, 0, 1], [0, 1, 1]], intercept=False).smoother(1)).value.round(3)
    array([0.625, 0.625])
    """
    operator = as_measurable(A)
    atol, n_probes = read_accuracy(atol, n_probes)
    options = ProbeOptions.read(rng, max_probes, client, progress)
    return _users_diagonal(operator, atol, options, None, n_probes)


@takes_client
def diagonal(
    A: Any,
    *,
    rtol: float = 1e-2,
    atol: float = 0,
    n_probes: int | None = None,
    rng: Any = None,
    max_probes: int | None = None,
    client: Any = None,
    progress: bool | None = None,
) -> Estimate:
    """The diagonal of an operator of any scale. It is `leverage` with a relative tolerance.

    Parameters
    ----------
    A
        Any square matrix or operator, on the CPU or on a device.
    rtol, atol
        The root-mean-square error over all the entries may be `atol`, or `rtol` times the root
        mean square of the diagonal, whichever is larger.
    n_probes, rng, max_probes, client, progress
        As in `leverage`.

    Examples
    --------
    >>> from mfshrink import operator
    >>> diagonal(operator(lambda block: 1e6 * block.cumsum(axis=0), 3)).value
    array([1000000., 1000000., 1000000.])
    """
    operator = as_measurable(A)
    rtol, atol = check_number(rtol, "rtol", 0, 1), check_number(atol, "atol", 0)
    if not (rtol or atol):
        raise ValueError("rtol or atol must be positive")
    bias, n_probes = read_accuracy(rtol or atol, n_probes)
    options = ProbeOptions.read(rng, max_probes, client, progress)

    def excess(estimate: Estimate) -> float:
        # Noise adds to the mean square of the estimate.
        square = max(np.mean(squarable(estimate).value ** 2) - np.mean(estimate.stderr**2), 0)
        least = np.sqrt(np.mean(estimate.stderr**2) / len(estimate) ** 0.5)
        # Where a few entries hold most of the error, it scatters more widely about its mean.
        shares = (estimate.stderr / (estimate.stderr.max() or 1.0)) ** 2
        scatter = 2 * np.sqrt(np.sum(shares**2)) / max(shares.sum(), 1)
        allowed = max(atol, rtol * max(square**0.5, least), 1e-300)
        return rms_within(allowed)(estimate) * max(1, _MARGIN * (1 + scatter))

    found = _users_diagonal(operator, bias, options, excess, n_probes)
    return found.rearranged(
        partial(label_rows, rows=None if operator.result_device else operator.row_labels)
    )


def _users_diagonal(
    operator: Measurable,
    atol: float,
    options: ProbeOptions,
    excess: Excess | None,
    n_probes: int | None,
) -> Estimate:
    measure = partial(
        measure_diagonal, atol=atol, options=options, excess=excess, n_probes=n_probes
    )
    return finished(
        lambda: by_quicker_route(measure, operator, 0 if n_probes else USUAL_PROBES, options),
        lambda found: found.rearranged(partial(as_users, device=operator.result_device)),
    )


def read_accuracy(atol: float, n_probes: int | None) -> tuple[float, int | None]:
    """The `atol` and `n_probes` arguments of a call, checked."""
    count = None if n_probes is None else check_integer(n_probes, "n_probes")
    return check_number(atol, "atol", 0, strict=True), count


def rms_within(atol: float) -> Excess:
    """The root-mean-square error must be under `atol`."""
    return lambda estimate: float(np.sqrt(np.mean(estimate.stderr**2))) / (_MARGIN * atol)


def variances_resolved(estimate: Estimate) -> float:
    """The `Excess` for variances: all but 1% must give standard errors good to about 6%.

    So must all but 1% of the large ones, or a small hole in a large grid would go unresolved.
    """
    if estimate.n_probes < 2:
        return np.inf
    uncertain = estimate.stderr > 0
    if not uncertain.any():
        return 0.0
    sizes = np.maximum(estimate.value[uncertain], 1e-14 * np.abs(estimate.value).max())
    shares = estimate.stderr[uncertain] / np.maximum(sizes, estimate.stderr[uncertain] / 4)
    large = shares[sizes > _LARGE_VARIANCE * np.median(sizes)]
    return max(float(np.quantile(s, 0.99)) for s in (shares, large) if s.size) / _VARIANCE_RTOL


@dataclass(frozen=True)
class SquareMoments(Moments):
    """Moments of squares, whose means lie between two bounds.

    A mean that is too near a bound also has too small a standard error, so a symmetric interval
    would miss on the far side. These are symmetric on the logit scale.
    """

    bounds: tuple[Any, Any] = (0.0, np.inf)

    def __add__(self, other: Moments) -> "SquareMoments":
        return SquareMoments(**vars(super().__add__(other)), bounds=self.bounds)

    def estimate(self, method: str) -> Estimate:
        plain = super().estimate(method)
        above, below = self.mean - self.bounds[0], self.bounds[1] - self.mean
        with np.errstate(all="ignore"):
            reach = plain.half_width - self.bias
            growth, odds = np.exp(np.minimum(reach / above + reach / below, 30)), above / below
            rise = above * (growth - 1) / (1 + odds * growth)
            fall = above * (growth - 1) / (growth + odds)
        inside = (above > 0) & (below > 0)
        fall, rise = (np.where(inside, step, reach) + self.bias for step in (fall, rise))
        return replace(plain, interval=(self.mean - fall, self.mean + rise))


def measure_diagonal(
    operator: Measurable,
    atol: float,
    options: ProbeOptions,
    excess: Excess | None = None,
    n_probes: int | None = None,
) -> Estimate:
    """The diagonal by the cheapest route. `excess` replaces the stopping rule set by `atol`."""
    if (known := operator.exact_diagonal()) is not None:
        return Estimate.exact(known)

    def bounded(estimate: Estimate) -> Estimate:
        return estimate.clipped(0.0, 1.0) if operator.shrinks else estimate

    rule = excess or rms_within(atol)
    return finished(lambda: _probed(operator, atol, options, rule, n_probes), bounded)


def _probed(
    operator: Measurable, atol: float, options: ProbeOptions, excess: Excess, n_probes: int | None
) -> Estimate:
    size = operator.shape[0] if operator.shape[0] <= options.max_probes else np.inf
    if n_probes is None and size <= ALWAYS_EXACT_SIZE:
        return _by_coordinates(operator, options)
    sampler = diagonal_sampler(operator, atol)
    if n_probes is not None:
        return estimate_mean(sampler, options, excess, n_probes=n_probes)

    def needing_more_than(count: float) -> Callable[[Moments, int], bool]:
        return lambda moments, needed: moments.count >= 32 and needed > count

    moments = gather(sampler, options, excess, give_up=needing_more_than(ALWAYS_EXACT_SIZE))
    if moments.count < probes_needed(moments, excess) <= size:
        if isinstance(sampler, SquareSampler):
            sampler = sampler.or_plain(options, excess)
        if np.isfinite(size):
            moments = gather(
                sampler, options, excess, so_far=moments, give_up=needing_more_than(size)
            )
    if np.isfinite(size) and probes_needed(moments, excess) > moments.count:
        return _by_coordinates(operator, options)
    return estimate_mean(sampler, options, excess, so_far=moments)


def diagonal_sampler(operator: Measurable, atol: float) -> Sampler:
    """The operator's own sampler of its diagonal, or else one that only multiplies."""
    sampler = operator.diagonal_sampler(atol)
    if sampler is None:
        is_symmetric = operator.proves_symmetric()
        sampler = SquareSampler(operator, None) if is_symmetric else _PlainSampler(operator)
    least = _CONTROLLED_BLOCK // 2 if isinstance(sampler, SquareSampler) else 1
    sampler.block = max(least, fitting_block(operator.shape[0], sampler.block))
    return sampler


class _PlainSampler(Sampler):
    """z * Az (Bekas, Kokiopoulou and Saad, 2007)."""

    def __init__(self, operator: Measurable) -> None:
        self.operator = operator
        self.block = fitting_block(operator.shape[0], operator.probe_block)
        self.concurrent = operator.concurrent
        self.device = operator.device

    def __call__(self, probes: Probes) -> Moments:
        signs = probes.signs(self.operator.shape[0])
        return self._moments(signs * self.operator.apply(signs))

    def _moments(self, samples: Array) -> Moments:
        return Moments.of(samples, (self.operator.accuracy + 8 * EPS) * np.abs(samples).mean())


class SquareSampler(_PlainSampler):
    """z * Az with the control variate (Az)^2 - z * AAz, for A symmetric under `weights`.

    Near a projection the control removes nearly all the variance of entries close to 0 or 1. Its
    coefficient is fitted for each entry from the block's other probes, which adds no bias.
    """

    method = "control variate"
    _is_controlled = True

    def __init__(self, operator: Measurable, weights: Array | None) -> None:
        super().__init__(operator)
        self.block = _CONTROLLED_BLOCK
        self._whitened = whitening(operator.apply, None if weights is None else np.sqrt(weights))

    def or_plain(self, options: ProbeOptions, excess: Excess) -> "SquareSampler":
        """Itself; or without the control, if a trial shows that it does not repay its product."""
        plain, trial = copy(self), Probes(options.seed, 0, self.block, self.device)
        plain._is_controlled, plain.method = False, Sampler.method
        own, other = (probes_needed(sampler(trial), excess) for sampler in (self, plain))
        return self if _CONTROL_COST * own < other else plain

    def __call__(self, probes: Probes) -> Moments:
        groups = spans(probes.count, fitting_block(self.operator.shape[0], probes.count))
        parts = (
            replace(probes, start=probes.start + g.start, count=g.stop - g.start) for g in groups
        )
        has_control = self._is_controlled and probes.count > _LEAST_OTHERS
        terms = [term for part in parts for term in self._terms(part, has_control)]
        # The fit has a dozen temporaries, so it takes a few rows at a time.
        pieces = map_rows(self._controlled if has_control else self._joined, *terms, cost=40)
        means, squares = (
            np.concatenate(a) for a in zip(*((p.mean, p.squares) for p in pieces), strict=True)
        )
        bias = sum(piece.bias * len(piece.mean) for piece in pieces) / len(means)
        return Moments(probes.count, means, squares, bias)

    def _terms(self, probes: Probes, has_control: bool) -> list[Array]:
        signs = probes.signs(self.operator.shape[0])
        image = self._whitened(signs)
        if not has_control:
            return [signs * image]
        return [signs * image, image**2 - signs * self._whitened(image)]

    def _joined(self, *plains: Array) -> Moments:
        return self._moments(np.hstack(plains))

    def _controlled(self, *terms: Array) -> Moments:
        plain, control = np.hstack(terms[::2]), np.hstack(terms[1::2])
        unit = float(np.abs(plain).max()) or 1.0  # fourth powers would overflow
        plain, control, others = plain / unit, control / unit / unit, plain.shape[1] - 1
        mean = _over_others(control) / others
        covariance = _over_others(control * plain) - mean * _over_others(plain)
        variance = _over_others(control**2) - others * mean**2
        # The floor keeps a control that is constant by chance, or only solver error, harmless.
        floor = 0.2 * others * mean**2 + 1e-9 * _over_others((plain**2) ** 2) + 1e-300
        fitted = covariance / (np.maximum(variance, 0) + floor) * control
        return self._moments(unit * (plain - fitted))


def _over_others(samples: Array) -> Array:
    """For each probe, the sum of the other probes' samples."""
    sums = samples.sum(axis=1) if device_of(samples) else np.einsum("ij->i", samples)
    return sums[:, None] - samples


def entries_at(
    product: Callable[[Array], Array],
    size: int,
    positions: Array,
    block: int,
    device: Device | None = None,
) -> Array:
    """Some diagonal entries of an operator, from one product each."""
    parts = (positions[group] for group in spans(len(positions), block))
    entries = [to_host(product(unit_block(size, at, device))[at]).diagonal() for at in parts]
    return np.concatenate([np.empty(0), *entries])


class _CoordinateSampler(_PlainSampler):
    def __call__(self, probes: Probes) -> Any:
        positions = np.arange(probes.start, probes.start + probes.count)
        return entries_at(
            self.operator.apply, self.operator.shape[0], positions, self.block, self.device
        )


def _by_coordinates(operator: Measurable, options: ProbeOptions) -> Estimate:
    with ProbeStream(_CoordinateSampler(operator), options, operator.shape[0]) as stream:
        values = np.concatenate(list(stream))
    if not np.isfinite(values).all():
        raise ValueError("the operator returned NaN or infinity for a finite input")
    return solved(values, operator.accuracy)


def solved(values: Array, accuracy: float) -> Estimate:
    """Values that have no sampling error, but come from products of this relative accuracy."""
    reach = accuracy * np.sqrt(np.abs(values)) * np.maximum(1, np.sqrt(np.abs(values)))
    return Estimate(values, np.zeros_like(values), (values - reach, values + reach), 0, "exact")
