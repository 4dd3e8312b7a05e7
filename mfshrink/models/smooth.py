"""One call to smooth a series, many series, or a grid."""

from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np

from mfshrink._checks import check_integer
from mfshrink._frames import in_memory
from mfshrink.engines.data import Data
from mfshrink.fitting.empty import fit_determined
from mfshrink.labels import all_axes, by_dims, check_along, lam_by_name, like
from mfshrink.models.base import options_for
from mfshrink.models.fit import Fit
from mfshrink.models.series import SeriesModel
from mfshrink.models.spline import Spline
from mfshrink.models.whittaker import Whittaker
from mfshrink.parallel.calls import dask_array_in
from mfshrink.structures.series.gaps import LongGaps, vague_fills


def smooth(
    y: Any,
    lam: Any = None,
    *,
    period: Any = None,
    x: Any = None,
    order: int = 2,
    axis: Any = None,
    weights: Any = None,
    penalty: Any = None,
    ar1: float | str | None = None,
    max_gap: Any = None,
    df: float | None = None,
    cutoff: Any = None,
    robust: bool = False,
    family: Any = "gaussian",
    offset: Any = None,
    dispersion: float | None = None,
    criterion: str | None = None,
    per_target: bool = False,
    per_axis: bool = False,
    method: str = "auto",
    rtol: float = 1e-6,
    max_iter: int | None = None,
    rng: Any = None,
    max_probes: int | None = None,
    client: Any = None,
    progress: bool | None = None,
) -> Fit:
    """Smooth y and fill its gaps, by `Whittaker`; or given `x`, `Spline`; or `period`, `Seasonal`.

    Parameters
    ----------
    y
        An array, Series, DataFrame or DataArray. NaN or masked values are gaps. A dask array of
        many series is smoothed lazily, chunk by chunk.
    lam
        The amount of smoothing. By default it is chosen from the data: one value for all the
        series, or one for each with ``per_target=True``.
    period
        The length of a season, or a tuple of several: in points, or as durations if `x` or y's
        index holds dates. The fit then has `components` and `forecast`.
    x
        The position of each point along `axis`, if they are not evenly spaced. Two or three
        columns are scattered points, through which a surface is fitted by `Additive`.
    order
        Of the penalised differences; 2 gives the Hodrick-Prescott filter.
    axis
        Needed if y has several axes. One axis smooths each series along it; a tuple smooths those
        axes jointly. A DataArray's axes may be named.
    weights
        Precisions, with the shape of the smoothed axes or of y.
    penalty, ar1
        As in `Whittaker`.
    max_gap
        Leave runs of more than this many missing points as NaN, at the ends too; ``np.inf`` fills
        all. With dates for `x` it may be a duration. By default, if lam is chosen from the data, a
        missing point stays NaN if its 95% band reaches further from the fit than the observed
        values range.

    The other options are those of `Whittaker.fit`.

    Examples
    --------
    >>> smooth([1.0, 2.0, float("nan"), 4.0]).fitted.round(6)
    array([1., 2., 3., 4.])
    """
    options = options_for(SeriesModel.fit, locals())
    if x is not None and np.shape(x := in_memory(x))[1:] > (1,):
        from mfshrink.models.surface import smooth_points

        unused = {
            "order": order,
            "penalty": penalty,
            "ar1": ar1,
            "max_gap": max_gap,
            "period": period,
        }
        return smooth_points(y, lam, x, weights, axis, **unused, **options)
    y = in_memory(y)
    ndim = len(np.shape(y))
    axes = _read_axes(axis, ndim, getattr(y, "dims", ()))
    if type(y) is not np.ndarray or x is not None or weights is not None:
        x, weights, lam = _paired(y, axes, x=x, weights=weights, penalty=penalty, lam=lam)
    if period is not None:
        from mfshrink.models import seasonal

        x = seasonal.times_of(y, axes, x, period)
    bind = partial(_bind, axes=axes, x=x, order=order, penalty=penalty, ar1=ar1, period=period)
    chosen = lam is None and df is None and cutoff is None
    fit = partial(_fit, max_gap=max_gap, chosen=chosen)
    if len(axes) < ndim and dask_array_in(y) is not None:
        from mfshrink.structures.series.chunked import smooth_chunks

        bind, weights, lam = deepcopy((bind, weights, lam))  # they are read later
        if period is not None:
            from mfshrink.structures.seasonal.chunked import seasonal_chunks

            return seasonal_chunks(bind, fit, y, axes, weights, lam, options)  # type: ignore[return-value]
        return smooth_chunks(bind, fit, y, axes, weights, lam, options)  # type: ignore[return-value]
    return fit(*bind(y, weights), lam, options)


def _fit(
    model: SeriesModel, data: Data, lam: Any, options: dict[str, Any], *, max_gap: Any, chosen: bool
) -> Fit:
    rule: Any = getattr(model, "_vague_fills", vague_fills) if chosen else None
    if max_gap is not None:
        rule = LongGaps.read(max_gap, model._description.design)
        rule = rule if rule.limit < np.inf else None
    fit = fit_determined(type(model).fit, model, data, lam, **options)
    return fit if rule is None else fit._with(_gap_rule=rule)


def _bind(
    y: Any,
    weights: Any,
    *,
    axes: tuple[int, ...],
    x: Any,
    order: int,
    penalty: Any,
    ar1: Any,
    period: Any,
) -> tuple[SeriesModel, Data]:
    full = np.shape(y)
    shape = tuple([full[position] for position in axes])
    data = Data.read(y, shape, gaps=True, axes=axes)
    like_y = weights is not None and len(np.shape(weights)) == len(full) > 1
    if like_y:
        weights = data.read_weights(weights)
        if len(full) == len(shape):
            like_y, weights = False, weights.reshape(shape)
    shared = {"weights": None if like_y else weights, "penalty": penalty, "ar1": ar1}
    model: SeriesModel
    if period is not None:
        from mfshrink.models.seasonal import Seasonal

        if len(shape) > 1 or order != 2 or penalty is not None or ar1 is not None:
            raise ValueError(
                "with period, give one axis and no order, penalty or ar1: correlated noise is "
                "always allowed for"
            )
        model = Seasonal(shape[0], period, weights=shared["weights"], x=x)
    elif x is None:
        model = Whittaker(shape, order=order, **shared)
    elif order != 2 or len(shape) > 1:
        raise ValueError("with x, order must be 2 and axis one axis: PSpline has other orders")
    elif (model := Spline(x, **shared)).shape != shape:
        raise ValueError(f"x has {model.shape[0]} points, but y has {shape[0]} along its axis")
    data.require_missing(model._observations.without_weight)
    return model.reweighted(weights) if like_y else model, data


def _read_axes(axis: Any, ndim: int, names: tuple[Any, ...] = ()) -> tuple[int, ...]:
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


def _paired(
    y: Any, axes: tuple[int, ...], *, x: Any, weights: Any, penalty: Any, lam: Any
) -> tuple[Any, Any, Any]:
    """x, weights and lam, such that they pair with y by position. A dask array stays lazy."""
    if x is None and weights is None and penalty is None and not np.ndim(lam):
        return x, weights, lam
    labels, x, weights = all_axes(y), in_memory(x), in_memory(weights)
    if weights is not None:
        dims, smoothed = set(getattr(weights, "dims", ())), [labels[axis] for axis in axes]
        smoothed_dims = {axis.dim for axis in smoothed if axis}
        is_across = dims and dims <= set(getattr(y, "dims", ())) and dims != smoothed_dims
        if is_across or len(np.shape(weights)) == len(labels):
            weights = like(weights, y, axes, "weights")
        else:
            weights = by_dims(weights, smoothed)
            check_along(weights, labels, axes, "weights")
    # A spline's penalty follows the order of x, and not that of the rows.
    check_along(*((penalty, labels, axes, "penalty") if x is None else (x, labels, axes, "x")))
    return x, weights, lam_by_name(lam, labels, axes)
