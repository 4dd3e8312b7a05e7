"""One call to smooth a series, many series, or a grid."""

from typing import Any

import numpy as np

from mfshrink._checks import check_integer, check_weights
from mfshrink.labels import axis_of, check_aligned
from mfshrink.models.data import Data
from mfshrink.models.fit import Fit
from mfshrink.models.series.base import SeriesModel
from mfshrink.models.spline import Spline
from mfshrink.models.whittaker import Whittaker


def smooth(
    y: Any,
    lam: Any = None,
    *,
    x: Any = None,
    order: int = 2,
    axis: Any = None,
    weights: Any = None,
    penalty: Any = None,
    ar1: float | str | None = None,
    **options: Any,
) -> Fit:
    """Smooth y and fill its gaps, with a `Whittaker` model or, given `x`, a `Spline`.

    Parameters
    ----------
    y
        An array, Series, DataFrame or DataArray. NaN or masked values are gaps.
    lam
        The amount of smoothing. By default it is chosen from the data: one value for all the
        series, or one for each with ``per_target=True``.
    x
        The position of each point along `axis`, if they are not evenly spaced.
    order
        Of the penalised differences; 2 gives the Hodrick-Prescott filter.
    axis
        Needed if y has several axes. One axis smooths each series along it; a tuple smooths those
        axes jointly. A DataArray's axes may be named.
    weights
        Precisions, with the shape of the smoothed axes or of y.
    penalty, ar1
        As in `Whittaker`.
    **options
        `df`, `cutoff`, `criterion`, `per_target`, `robust` and the rest of `Whittaker.fit`.

    Examples
    --------
    >>> smooth([1.0, 2.0, float("nan"), 4.0]).fitted.round(6)
    array([1., 2., 3., 4.])
    """
    full = np.shape(y)
    axes = read_axes(axis, len(full), getattr(y, "dims", ()))
    shape = tuple([full[position] for position in axes])
    data = Data.read(y, shape, gaps=True, axes=axes)
    if len(axes) == 1:
        for name, value in ("x", x), ("weights", weights):
            if value is not None and np.ndim(value) == 1:
                check_aligned(axis_of(y, axes[0]), value, name)
    like_y = weights is not None and np.ndim(weights) == len(full) > len(shape)
    if weights is not None and len(full) > 1 and np.ndim(weights) == len(full):
        weights = check_weights(weights, full).reshape(full)  # type: ignore[union-attr]
        weights = np.moveaxis(weights, axes, range(len(axes)))
    shared = {"weights": None if like_y else weights, "penalty": penalty, "ar1": ar1}
    model: SeriesModel
    if x is None:
        model = Whittaker(shape, order=order, **shared)
    elif order != 2 or len(shape) > 1:
        raise ValueError("with x, order must be 2 and axis one axis: PSpline has other orders")
    elif (model := Spline(x, **shared)).shape != shape:
        raise ValueError(f"x has {model.shape[0]} points, but y has {shape[0]} along its axis")
    if like_y:
        model = model.reweighted(weights.reshape(data.values.shape))
    return model.fit(data, lam, **options)


def read_axes(axis: Any, ndim: int, names: tuple[Any, ...] = ()) -> tuple[int, ...]:
    """The axes to smooth, as positions counted from the first."""
    if ndim == 0:
        raise ValueError("y must be a series, not a single value")
    if axis is None:
        if ndim > 1:
            raise ValueError(
                f"y has {ndim} axes, so give axis: one axis smooths each series along it, and a "
                "tuple smooths those axes jointly"
            )
        return (0,)
    given = axis if isinstance(axis, tuple | list) else (axis,)
    positions = (
        names.index(each) if isinstance(each, str) and each in names else each for each in given
    )
    axes = tuple(check_integer(each, "axis", -ndim, ndim - 1) % ndim for each in positions)
    if not 1 <= len(axes) <= 3 or len(set(axes)) < len(axes):
        raise ValueError(f"axis must name 1 to 3 different axes, not {axis!r}")
    return axes
