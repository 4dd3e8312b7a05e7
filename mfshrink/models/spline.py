"""The cubic smoothing spline."""

from typing import Any

from mfshrink.engines.data import Data
from mfshrink.models.series import SeriesModel
from mfshrink.structures.series.abscissa import check_extent
from mfshrink.structures.series.points import Points
from mfshrink.structures.series.routes import with_ties_merged
from mfshrink.structures.series.steps import Steps


class Spline(SeriesModel):
    """Minimises ``sum w (y - f(x))^2 + lam * integral of f''^2``, with a knot at every point.

    After sorting, time and memory are O(n), and the result is exact at any lam and spacing.
    Beyond the data, f is a straight line. `fit.predict(x, deriv)` takes derivatives up to 2.

    Parameters
    ----------
    x
        Numbers, dates or durations, in any order and with any ties. Times count in days.
    weights
        Precisions of the observations; 0 marks a gap.
    penalty
        A weight for each of the ``n - 1`` intervals between the points, in increasing order of x.
        A weight of 0 cuts the curve there.
    ar1
        The correlation of the noise at points that are next in the order of x, or ``"auto"`` to
        estimate it by REML.

    Examples
    --------
    >>> fit = Spline([3.0, 0.0, 1.0, 1.0]).fit([7.0, 1.0, 2.5, 3.5], lam=1)
    >>> fit.predict([2.0], deriv=1).round(6)
    array([2.])
    """

    order = 2

    def __init__(
        self, x: Any, *, weights: Any = None, penalty: Any = None, ar1: float | str | None = None
    ) -> None:
        abscissa, positions, weights = self._read_points(x, weights)
        check_extent(positions.min(), positions.max(), "x")
        steps = Steps.of_spline(positions, self._read_penalty(penalty, len(positions) - 1))
        points = Points(len(positions), 2, abscissa, positions, has_cuts=steps.cuts)
        self._describe(points, steps, weights, ar1)

    def _for_search(self, data: Data) -> "Spline":
        merged = None if self.ar1 else with_ties_merged(self._description, data.values)
        return self if merged is None else self.reweighted(merged)

    def __repr__(self) -> str:
        return f"Spline({self.shape[0]} points{self._noise_repr()})"
