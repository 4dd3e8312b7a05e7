"""Penalised B-splines."""

from typing import Any

import numpy as np

from mfshrink._checks import check_integer, first_position
from mfshrink._types import Array
from mfshrink.models.series import SeriesModel
from mfshrink.structures.series.abscissa import Abscissa, check_extent
from mfshrink.structures.series.basis import Knots
from mfshrink.structures.series.points import MAX_ORDER, Points

_MAX_DEGREE = 5


class PSpline(SeriesModel):
    """Minimises ``sum w (y - f(x))^2 + lam * sum (differences of f's B-spline coefficients)^2``.

    Time and memory are O(n + n_knots), with no sorting, and each further lam costs O(n_knots).
    `fit.coef` holds the coefficients. Beyond its bounds, f is a straight line unless periodic.

    Parameters
    ----------
    x
        Numbers, dates or durations, in any order and with any ties. Times count in days.
    n_knots
        The number of evenly spaced knots, counting both bounds. The default, the smaller of
        ``n / 4`` and ``20 sqrt(n)`` but at least 8, is meant to leave the smoothness to lam.
    degree
        Of the B-splines, 0 to 5.
    order
        Of the differences, 1 to 6.
    weights
        Precisions of the observations; 0 marks a gap.
    penalty
        A weight for each difference, in the order of ``numpy.diff(coef, order)``. There are
        ``n_knots - 1 + degree`` coefficients, or if periodic ``n_knots - 1`` that wrap round.
    periodic
        Join the two bounds smoothly; x beyond them wraps round.
    bounds
        The first and last knot: by default, the least and greatest x.

    Examples
    --------
    >>> hours = np.arange(48.0)
    >>> model = PSpline(hours, periodic=True, bounds=(0, 24))
    >>> model.fit(np.cos(hours * np.pi / 12), lam=1e-3).predict([72.0]).round(2)
    array([1.])
    """

    _binds_uneven_gaps = False

    def __init__(
        self,
        x: Any,
        *,
        n_knots: int | None = None,
        degree: int = 3,
        order: int = 2,
        weights: Any = None,
        penalty: Any = None,
        periodic: bool = False,
        bounds: Any = None,
    ) -> None:
        abscissa, positions, weights = self._read_points(x, weights)
        self.periodic = bool(periodic)
        self.degree = check_integer(degree, "degree", 0, _MAX_DEGREE)
        self.order = check_integer(order, "order", 1, MAX_ORDER)
        if n_knots is None:
            n_knots = int(max(8, min(positions.size / 4, 20 * np.sqrt(positions.size))))
        fewest = max(2, self.order + 2 - (0 if periodic else self.degree))
        self.n_knots = check_integer(n_knots, "n_knots", fewest)
        intervals = self.n_knots - 1
        differences = intervals if periodic else intervals + self.degree - self.order
        penalty = self._read_penalty(penalty, differences)
        knots = Knots(
            *_read_bounds(bounds, abscissa, positions, self.periodic),
            intervals,
            self.degree,
            self.order,
            self.periodic,
            np.ones(differences) if penalty is None else penalty,
        )
        self._describe(Points.under(knots, abscissa, positions), knots, weights, None)

    def __repr__(self) -> str:
        return (
            f"PSpline({self.shape[0]} points, n_knots={self.n_knots}, degree={self.degree}, "
            f"order={self.order}{', periodic=True' * self.periodic})"
        )


def _read_bounds(bounds: Any, abscissa: Abscissa, x: Array, periodic: bool) -> tuple[float, float]:
    if bounds is None:
        start, stop = float(x.min()), float(x.max())
        check_extent(start, stop, "x")
        return start, stop
    ends = abscissa.read(bounds, "bounds").tolist()
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise ValueError(f"bounds must be a lower and a higher point, not {bounds!r}")
    check_extent(ends[0], ends[1], "bounds")
    if not periodic and (outside := (x < ends[0]) | (x > ends[1])).any():
        raise ValueError(f"x lies outside the bounds at index {first_position(outside)}")
    return ends[0], ends[1]
