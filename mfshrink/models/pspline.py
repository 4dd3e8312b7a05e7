"""Penalised B-splines."""

from typing import Any

import numpy as np

from mfshrink._checks import check_integer, first_position
from mfshrink._types import Array
from mfshrink.models.series import SeriesModel, difference_cutoff
from mfshrink.structures.series.abscissa import check_extent
from mfshrink.structures.series.basis import Knots
from mfshrink.structures.series.points import MAX_ORDER, Points, count_distinct

_MAX_DEGREE = 5
_SAMPLE = 8192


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
        points, self.periodic = self._read_points(x, weights), bool(periodic)
        self.degree = check_integer(degree, "degree", 0, _MAX_DEGREE)
        self.order = check_integer(order, "order", 1, MAX_ORDER)
        if n_knots is None:
            n_knots = int(max(8, min(points.size / 4, 20 * np.sqrt(points.size))))
        fewest = max(2, self.order + 2 - (0 if periodic else self.degree))
        self.n_knots = check_integer(n_knots, "n_knots", fewest)
        intervals = self.n_knots - 1
        differences = intervals if periodic else intervals + self.degree - self.order
        penalty = self._read_penalty(penalty, differences)
        self._knots = Knots(
            *self._read_bounds(bounds, points),
            intervals,
            self.degree,
            self.order,
            self.periodic,
            np.ones(differences) if penalty is None else penalty,
        )
        where = self._knots.locate(points)
        # What the penalty leaves free is a polynomial only if the degree allows one.
        positions = points if self.order <= self.degree + 1 else where[0]
        shape = self.has_cuts, self.degree, self.periodic
        self._points = Points(len(points), self.order, self._abscissa, positions, where, *shape)
        needed = self._points.needed
        if not any(
            count_distinct(np.ones((len(part), 1), bool), part, needed)[0] >= needed
            for part in (positions[:64], positions)
        ):
            raise ValueError(f"a penalty of order {self.order} needs {needed} distinct points in x")

    def _read_bounds(self, bounds: Any, points: Array) -> tuple[float, float]:
        if bounds is None:
            start, stop = float(points.min()), float(points.max())
            check_extent(start, stop, "x")
            return start, stop
        ends = self._abscissa.read(bounds, "bounds").tolist()
        if len(ends) != 2 or ends[0] >= ends[1]:
            raise ValueError(f"bounds must be a lower and a higher point, not {bounds!r}")
        check_extent(ends[0], ends[1], "bounds")
        if not self.periodic and (outside := (points < ends[0]) | (points > ends[1])).any():
            raise ValueError(f"x lies outside the bounds at index {first_position(outside)}")
        return ends[0], ends[1]

    def _neighbouring_rows(self) -> Array:
        """Those of a sample of the intervals, since sorting all would take longer than the fit."""
        piece, offset = self._points.where  # type: ignore[misc]
        skipped = 2 ** (len(piece) // _SAMPLE).bit_length() - 1
        rows = np.flatnonzero(piece & min(skipped, 2 ** (self.n_knots // 64).bit_length() - 1) == 0)
        return rows[np.argsort(piece[rows] + offset[rows], kind="stable")]

    @property
    def _penalty(self) -> Knots:
        return self._knots

    def _cutoff_lam(self, period: Any) -> tuple[float, float]:
        knots = self._knots
        steps = self._abscissa.length(period, "cutoff") / knots.width
        if steps < 2:
            raise ValueError(f"cutoff must span 2 intervals, {2 * knots.width:g}: raise n_knots")
        lam, angle = difference_cutoff(steps, self.order)
        # The basis itself damps the wave, which the penalty then meets in larger coefficients.
        damping = np.sinc(1 / steps) ** (2 * self.degree + 2)
        return lam * damping * self.shape[0] / knots.intervals, angle

    def __repr__(self) -> str:
        return (
            f"PSpline({self.shape[0]} points, n_knots={self.n_knots}, degree={self.degree}, "
            f"order={self.order}{', periodic=True' * self.periodic})"
        )
