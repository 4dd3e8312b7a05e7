"""The Whittaker-Henderson smoother, of which the Hodrick-Prescott filter is the second order."""

from typing import Any

from mfshrink._checks import check_integer, check_shape
from mfshrink.fitting.axis_reml import AxisModes
from mfshrink.models.series import SeriesModel
from mfshrink.observations import read_weights
from mfshrink.structures.series.points import MAX_ORDER, Points
from mfshrink.structures.series.steps import Steps


class Whittaker(SeriesModel):
    """Minimises ``sum w (y - z)^2 + lam * sum (differences of z)^2`` over a series or a grid.

    On a series, time and memory are O(n), and the result is exact to about 12 digits at any lam,
    order and length of gap. On a grid the differences along all axes are summed.

    On a series, `fit.predict(x, deriv)` takes positions counted from 0, between the points or
    beyond them, and derivatives up to 2.

    Parameters
    ----------
    shape
        The length of the series, or the 2 or 3 lengths of a grid.
    order
        Of the differences: 1 to 6 on a series, 1 to 3 on a grid. Polynomials of lower degree
        pass unchanged.
    weights
        Precisions of the observations; 0 marks a gap.
    penalty
        For a series, a weight for each of the ``n - order`` differences, in the order of
        ``numpy.diff(z, order)``. Zeros on all the differences that span a step leave it free.
    ar1
        For a series, the correlation of neighbouring noise, or ``"auto"`` to estimate it by REML.

    Examples
    --------
    >>> fit = Whittaker(5).fit([1.0, 2.0, float("nan"), 4.0, 5.0], lam=1600)
    >>> fit.fitted.round(6)
    array([1., 2., 3., 4., 5.])
    """

    def __init__(
        self,
        shape: Any,
        *,
        order: int = 2,
        weights: Any = None,
        penalty: Any = None,
        ar1: float | str | None = None,
    ) -> None:
        shape = check_shape(shape)
        self.order = check_integer(order, "order", 1, MAX_ORDER)
        weights, self._observations = read_weights(weights, shape)
        if len(shape) == 1:
            penalty = self._read_penalty(penalty, shape[0] - self.order)
            steps = Steps.of_differences(shape[0], self.order, penalty)
            self._describe(Points(shape[0], self.order, has_cuts=steps.cuts), steps, weights, ar1)
            return
        if penalty is not None or ar1 is not None:
            raise ValueError(f"penalty and ar1 are for a series, not a grid of shape {shape}")
        # Imported here, so that a series does not wait for the grids' modules.
        from mfshrink.structures.grid import routes

        order = check_integer(order, "order on a grid", 1, 3)
        self.default_criterion, self._binds_uneven_gaps = "gcv", False
        super().__init__(shape, routes.describe(shape, order, weights), routes.choose)

    def _axis_modes(self) -> AxisModes | None:
        from mfshrink.structures.grid.axis_modes import axis_modes

        return axis_modes(*self._description.penalties)

    def __repr__(self) -> str:
        shape = self.shape[0] if len(self.shape) == 1 else self.shape
        return f"Whittaker({shape}, order={self.order}{self._noise_repr()})"
