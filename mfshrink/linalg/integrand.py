"""A function of eigenvalues, with what is known of it and of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mfshrink._arrays import EPS
from mfshrink._types import Array
from mfshrink.linalg.cg import NotPositiveDefinite

ZERO = 16 * EPS  # times the largest eigenvalue
# A probe of signs can miss a few eigenvalues altogether. The logarithm of each is taken to be
# this far from the others': that of a condition number of 1e9.
_UNSEEN, _LOG_REACH = 4, 21


@dataclass(frozen=True)
class Integrand:
    """f, less a polynomial `control`, for an operator with products of relative error `accuracy`.

    `is_log` and `is_reciprocal` say what f is. `bounds` on the eigenvalues are proven. The
    reciprocal's `total` is about its whole trace, for runs that leave a subspace out.
    """

    function: Callable[[Array], Array]
    is_log: bool = False
    is_reciprocal: bool = False
    accuracy: float = 0.0
    bounds: tuple[float, float] | None = None
    control: Callable[[Array], Array] | None = None
    total: float = 0.0

    def unchecked(self, nodes: Array) -> Array:
        with np.errstate(all="ignore"):
            values = self.function(nodes)
        return values if self.control is None else values - self.control(nodes)

    def __call__(self, nodes: Array) -> Array:
        """At computed eigenvalues, which rounding can take across 0."""
        scale = np.abs(nodes).max()
        is_zero = (nodes <= ZERO * scale) & (nodes >= -(ZERO + self.accuracy) * scale)
        values = self.unchecked(nodes := np.where(is_zero, 0.0, nodes))
        if (is_limit := is_zero & np.isnan(values)).any():  # as of x log(x)
            values = self.unchecked(np.where(is_limit, 1e-300, nodes))
        if np.isfinite(values).all():
            return values
        at = np.argmin(np.isfinite(values))
        if self.is_log:
            found = "a negative eigenvalue" if nodes[at] else "an eigenvalue of 0, to rounding"
            raise NotPositiveDefinite(
                f"a log determinant needs a positive definite matrix, but this one has {found}: "
                "add a multiple of the identity"
            )
        raise ValueError(
            f"function must be finite over the range of the eigenvalues of A, but is {values[at]} "
            f"at {nodes[at]:.6g}"
        )

    def blur(self, nodes: Array, error: float) -> Array:
        """How far an error in each eigenvalue moves f."""
        moved = self.unchecked(np.array([nodes - error, nodes + error]).ravel()).reshape(2, -1)
        changes = np.abs(moved - self(nodes))
        return np.where(np.isfinite(changes), changes, 0).max(axis=0)

    def variance(self, rules: Sequence[tuple[Array, Array]]) -> float:
        """A bound on that of z' f(A) z, from the values and weights of some rules for one probe.

        It is at most ``2 tr (f(A) - c)^2`` for any c, which a rule for f gives too. For the
        eigenvalues that the probe has missed, f must be bounded wherever they may lie.
        """
        values, weights = rules[0]
        is_bare_log = self.is_log and self.control is None
        if not weights.any() or not (self.bounds or is_bare_log):
            return np.inf
        low, high = self.bounds or (0.0, 0.0)
        reach, reached = 0.0, values
        if self.is_log and low <= 0:
            low, reach = high / 256, _LOG_REACH
        if self.bounds:
            points = np.append(np.linspace(low, high, 256), np.clip(0, low, high))  # for a pole
            reached = np.append(self.unchecked(points), values)
        if not np.isfinite(reached).all():
            return np.inf
        centre = weights @ values / weights.sum()
        with np.errstate(over="ignore"):
            square = max(weights @ (values - centre) ** 2 for values, weights in rules)
            return 2 * float(square + _UNSEEN * max(reach, np.ptp(reached)) ** 2)
