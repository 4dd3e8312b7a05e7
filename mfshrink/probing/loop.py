"""The one probe loop: draw blocks, average them, and stop when the tolerance is met.

The stopping rule sees blocks in index order only, so the probes that count do not depend on how
many threads or workers ran them.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import stdtrit

from mfshrink._devices.block import device_of, to_host
from mfshrink._devices.device import Device
from mfshrink._pickling import DropsCaches
from mfshrink._progress import Progress
from mfshrink._types import Array
from mfshrink.errors import ConvergenceError
from mfshrink.estimate import Estimate
from mfshrink.parallel.runner import run_blocks
from mfshrink.probing.probes import ProbeOptions, Probes

MIN_PROBES = 8
# Quadratic forms can be as skewed as a chi-square with one degree of freedom. Student's interval
# needs widening by about 1 + _SKEW_ALLOWANCE / n to cover them, and to allow for stopping early.
_SKEW_ALLOWANCE = 6
_SQUARABLE = 1e145


def _widening(count: int) -> float:
    return 1 + _SKEW_ALLOWANCE / count


def interval_factor(count: int) -> float:
    """The half-width of the 95% interval for a mean of so many samples, in standard errors."""
    return float(stdtrit(count - 1, 0.975)) * _widening(count)


@dataclass(frozen=True)
class Moments:
    """A summary of one sample per probe. `bias` bounds their mean systematic error."""

    count: int
    mean: Array
    squares: Array  # the sum of squared deviations from the mean
    bias: Array | float = 0.0

    @property
    def least_count(self) -> int:
        """The count from which the interval is to be trusted."""
        return MIN_PROBES

    @classmethod
    def of(cls, samples: Array, bias: Array | float = 0.0) -> "Moments":
        """Summarise samples whose *last* axis runs over the probes."""
        mean = samples.mean(axis=-1)
        deviations = samples - mean[..., None]
        if device_of(samples):
            return cls(samples.shape[-1], to_host(mean), to_host((deviations**2).sum(-1)), bias)
        return cls(samples.shape[-1], mean, np.einsum("...i,...i", deviations, deviations), bias)

    def __add__(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        share, shift = other.count / count, other.mean - self.mean
        squares = self.squares + other.squares + shift**2 * self.count * share
        bias = self.bias + share * (other.bias - self.bias)
        return Moments(count, self.mean + share * shift, squares, bias)

    def estimate(self, method: str) -> Estimate:
        """The mean with its 95% interval."""
        if self.count < 2:
            stderr = half_width = np.full_like(self.mean, np.inf)
        else:
            stderr = np.sqrt(self.squares / (self.count * (self.count - 1)))
            half_width = interval_factor(self.count) * stderr + self.bias
        interval = (self.mean - half_width, self.mean + half_width)
        return Estimate(self.mean, stderr, interval, self.count, method)


class Sampler(DropsCaches):
    """Turns a block of probes into unbiased samples. It must pickle, and be safe in threads.

    Attributes
    ----------
    method
        The name that estimates carry.
    block
        The number of probes worth handling together.
    first_probes
        The number of probes to start on, before any forecast.
    size
        The probe length, if each sample is a quadratic form in ``probes.signs(size)`` plus a
        constant: that many coordinate vectors then give the exact mean. Otherwise None.
    concurrent
        Whether several local threads should run blocks at once.
    device
        Where its probes are to be, if not on the host.
    """

    method = "hutchinson"
    block = 8
    first_probes = MIN_PROBES
    size: int | None = None
    concurrent = True
    device: Device | None = None

    def __call__(self, probes: Probes) -> Any:
        """Usually `Moments`; anything, for a caller that reads a `ProbeStream` itself."""
        raise NotImplementedError


class ProbeStream:
    """The sampler's results for probes `start` to `stop`, block by block. Use in a `with`.

    The reader keeps `expected` at its forecast of the probes needed in all. That sizes the work
    done ahead, and the progress bar.
    """

    def __init__(
        self,
        sampler: Sampler,
        options: ProbeOptions,
        stop: int | None = None,
        start: int = 0,
        kind: type[Probes] = Probes,
    ) -> None:
        self._stop = options.max_probes if stop is None else stop
        self._block, self.drawn = sampler.block, start
        self.expected = sampler.first_probes if stop is None else stop
        blocks = (
            kind(options.seed, first, min(sampler.block, self._stop - first), sampler.device)
            for first in range(start, self._stop, sampler.block)
        )
        self._results = run_blocks(sampler, blocks, self._blocks_wanted, options.client)
        self._progress = Progress(options.progress, "probing", "probe")

    def _blocks_wanted(self) -> int:
        return -((self.drawn - self.expected) // self._block)

    def __iter__(self) -> Iterator[Any]:
        for result in self._results:
            count = min(self._block, self._stop - self.drawn)
            self.drawn += count
            self._progress.advance(count, min(self._stop, max(self.expected, self.drawn)))
            yield result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._progress, closing(self._results):  # type: ignore[type-var]
            pass


# An estimate's error as a multiple of what is allowed: 1 or less is good enough.
Excess = Callable[[Estimate], float]


def within(rtol: float, atol: float = 0.0, sizes: Callable[[Array], Array] = np.abs) -> Excess:
    """Every interval must reach no further than ``max(atol, rtol * size)`` from its value."""

    def excess(estimate: Estimate) -> float:
        allowed = np.maximum(atol, rtol * sizes(estimate.value))
        with np.errstate(over="ignore"):
            return float(np.max(estimate.half_width / np.maximum(allowed, 1e-300)))

    return excess


def probes_needed(moments: Moments, excess: Excess) -> int:
    """A forecast of the probes that will meet the tolerance; at most `count` once it is met."""
    ratio = min(excess(moments.estimate("")), 1e6)
    if ratio <= 1:
        return max(moments.least_count, moments.count)
    return max(moments.count + 1, int(moments.count * (ratio / _widening(moments.count)) ** 2))


def gather(
    sampler: Sampler,
    options: ProbeOptions,
    excess: Excess | None,
    *,
    n_probes: int | None = None,
    so_far: Moments | None = None,
    give_up: Callable[[Moments, int], bool] | None = None,
    kind: type[Probes] = Probes,
) -> Moments:
    """Add probes up to `n_probes`, or until the tolerance is met or `max_probes` are spent.

    ``give_up(moments, forecast)`` may end the loop sooner.
    """
    moments, start = so_far, so_far.count if so_far else 0
    with ProbeStream(sampler, options, n_probes, start, kind) as stream:
        if moments and excess:
            stream.expected = probes_needed(moments, excess)
        for block in stream:
            if not np.isfinite(block.mean).all():
                raise ValueError("a probe gave NaN or infinity: check the operator")
            moments = moments + block if moments else block
            if excess:
                stream.expected = needed = probes_needed(moments, excess)
                if needed <= moments.count or (give_up and give_up(moments, needed)):
                    break
    assert moments is not None
    return moments


def estimate_mean(
    sampler: Sampler,
    options: ProbeOptions,
    excess: Excess,
    *,
    n_probes: int | None = None,
    so_far: Moments | None = None,
) -> Estimate:
    """The sampler's mean, from `n_probes` if that is given, and otherwise to the tolerance."""
    if n_probes is not None:
        return gather(sampler, options, None, n_probes=n_probes).estimate(sampler.method)

    def hopeless(moments: Moments, needed: int) -> bool:
        return moments.count >= 128 and needed > 4 * options.max_probes

    moments = so_far
    if moments is None or probes_needed(moments, excess) > moments.count:
        moments = gather(sampler, options, excess, so_far=so_far, give_up=hopeless)
    estimate = moments.estimate(sampler.method)
    if excess(estimate) > 1:
        raise ConvergenceError(
            f"after {moments.count} probes the error is {excess(estimate):.2g} times the "
            f"tolerance, which needs about {probes_needed(moments, excess)}: raise max_probes "
            f"(now {options.max_probes}), rtol or atol",
            estimate,
        )
    return estimate


def squarable(estimate: Estimate) -> Estimate:
    """Refuse a mean of probes whose variance would have vanished, or overflowed."""
    size = np.abs(estimate.value).max()
    if estimate.n_probes and size and not 1 / _SQUARABLE < size < _SQUARABLE:
        raise ValueError(
            f"the estimate, about {size:.2g}, is too small or large to square, so its error is "
            "unknown: rescale A or the function"
        )
    return estimate


def finished(measure: Callable[[], Estimate], finish: Callable[[Estimate], Any]) -> Any:
    """``finish(measure())``. The best estimate that a failure carries is finished likewise."""
    try:
        return finish(measure())
    except ConvergenceError as error:
        error.result = finish(error.result) if isinstance(error.result, Estimate) else None
        raise
