"""The family of systems G + lam P behind every penalised fit."""

from abc import ABC, abstractmethod
from typing import Protocol, Self

import numpy as np

from mfshrink._arrays import column_products
from mfshrink._devices.device import Device
from mfshrink._pickling import DropsCaches
from mfshrink._types import Array
from mfshrink.errors import RouteLimit
from mfshrink.linalg.cg import Iterate, System, solve
from mfshrink.linalg.measure import Measure
from mfshrink.linalg.report import SolveReport

# Nearly equal columns hide a direction far shorter than themselves. A search allows for one down to
# a ten-millionth of their length, which is all that their squares can show: this is that, squared.
SHORTEST_DIRECTION = 1e-14


class ControlVariate(Protocol):
    """An operator near the smoother, whose trace is known at every lam."""

    def correction(self, probes: Array) -> Measure:
        """For each probe, the mean spectral measure less the probe's own: zero on average."""


class Pencil(DropsCaches, ABC):
    """G + lam P, where G = B'B and B is the design with its rows scaled by root weights.

    B is the diagonal of root weights for a smoother of a signal. Vectors of length `size` are
    coefficients; vectors of length `rows` are *whitened* data: multiplied by the root weights.

    A subclass writes the five abstract methods. Every other member has a default.

    Attributes
    ----------
    nullity
        The dimension of the null space of P, or of a part of it unless it `knows_null_space`.
    typical_lam
        A lam in the middle of the useful range, where the search starts.
    lam_range
        The smallest and largest lam worth searching, or that the solver can handle.
    solves_at_zero
        Whether lam = 0 can be solved, even if G is singular.
    block, concurrent
        The number of columns worth solving together, and whether several threads should solve.
    device
        Where its blocks are best kept. Every method then takes blocks from either side.
    metric
        Each coordinate's share of the squared length of a coefficient vector, if they differ
        widely.
    root_rows
        The rows of a known root R, with R'R = P, or 0. Leverages and variances then need far fewer
        probes.
    probes_penalty, is_dual
        Whether a probe z, and the response, enter through P^(1/2) in place of B'. Usually the
        right-hand side is b = B'z and the solution x gives ``b'x = z'Az``. Through the penalty,
        b = P^(1/2) z and ``lam b'x = z'(I - A)z``, for the matrix A that is similar to the
        smoother in the space of the unknowns.
    """

    size: int
    rows: int
    nullity: int
    typical_lam: float
    lam_range: tuple[float, float]
    knows_null_space = solves_at_zero = concurrent = True
    probes_penalty = is_dual = False
    block = 8
    device: Device | None = None
    metric: Array | None = None
    root_rows = 0

    @abstractmethod
    def matmat(self, coef: Array) -> Array:
        """B @ coef."""

    @abstractmethod
    def rmatmat(self, whitened: Array) -> Array:
        """B' @ whitened."""

    @abstractmethod
    def penalty(self, coef: Array) -> Array:
        """P @ coef."""

    @abstractmethod
    def system(self, lam: float) -> System:
        """G + lam P with its preconditioner. Set-up that lam does not affect is shared."""

    @abstractmethod
    def penalised_part(self, whitened: Array) -> Array:
        """The projection off B times the null space of P, with zeros in unobserved rows."""

    def gram(self, coef: Array) -> Array:
        """G @ coef."""
        return self.rmatmat(self.matmat(coef))

    def accurate_gram(self, coef: Array) -> Array:
        """The same through B itself, which keeps the digits of small eigenvalues."""
        return self.gram(coef)

    # Solves

    def solve(
        self, rhs: Array, lam: float, rtol: float, max_iter: int | None, start: Array | None = None
    ) -> tuple[Array, SolveReport]:
        """(G + lam P)^-1 rhs."""
        return solve(self.system(lam), rhs, rtol=rtol, max_iter=max_iter, start=start)

    def rough_system(self, lam: float) -> System:
        """As `system`, for a solve whose error along the null space of G does not matter."""
        return self.system(lam)

    def response_rhs(self, whitened: Array) -> Array:
        """The right-hand sides that fit whitened data."""
        return whitened if self.is_dual else self.rmatmat(whitened)

    def coefficients(self, solution: Array) -> Array:
        """The coefficients that a solution stands for."""
        return solution

    def hold(self, lam: float) -> float:
        """A lower bound on the eigenvalues that Ritz values can miss, as those that lam alone sets.

        The squared residual over this then shows the error in energy that they would hide.
        """
        return np.inf

    def hidden_error(self, state: Iterate, lam: float) -> Array:
        """A bound on e'(G + lam P)e for the error e, if G has eigenvalues that CG has not met."""
        return state.residual_square / self.hold(lam)

    # The ends of the range of lam

    @property
    def floor_lam(self) -> float:
        """A lam below every positive eigenvalue that a search allows for."""
        return self.lam_range[0]

    @property
    def saturated_lam(self) -> float:
        """A lam past which the smoother hardly changes; it may lie beyond `lam_range`."""
        return self.lam_range[1]

    def in_range(self, lams: Array | float) -> Array:
        """Which lams need no special treatment as a limit."""
        return (lams >= self.lam_range[0]) & np.isfinite(lams)

    @property
    def fits_any_data(self) -> bool:
        """Whether lam = 0 is taken to interpolate: all but a regression in its primal form."""
        return self.is_dual or not self.probes_penalty

    @property
    def completed(self) -> Self:
        """The same pencil with the whole null space of P, if a short search finds it."""
        return self

    def require_null_space(self, purpose: str) -> None:
        if not self.knows_null_space:
            raise RouteLimit(
                f"{purpose} needs the null space of the penalty, which a short search could not "
                "find: give it to Penalized as null_space=, or choose a finite lam by GCV"
            )

    # Probes

    @property
    def probe_size(self) -> int:
        """The length of a probe."""
        return self.size if self.probes_penalty else self.rows

    def probe_rhs(self, probes: Array) -> tuple[Array, Array]:
        """The right-hand side for each probe, and the squared length of its penalised part."""
        part = self.penalised_part(probes)
        return self.rmatmat(part), column_products(part, part)

    def control(self, lam: float) -> ControlVariate | None:
        """A control variate for traces, if one is worth its set-up at this lam."""
        return None

    def root_adjoint(self, block: Array) -> Array:
        """R' @ block."""
        raise NotImplementedError
