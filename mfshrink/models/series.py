"""What the Whittaker, spline and P-spline models share."""

from functools import partial
from typing import Any, Self

import numpy as np

from mfshrink._checks import check_number, check_weights
from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.engines.description import LeastSquares, replaced
from mfshrink.engines.problem import Problem, Settings
from mfshrink.engines.smoothers.base import Smoother
from mfshrink.fitting.empty import skips_empty_targets
from mfshrink.fitting.families import is_plain
from mfshrink.labels import points_axis
from mfshrink.models.base import Model, options_for
from mfshrink.models.fit import Fit
from mfshrink.models.signal import SignalModel
from mfshrink.observations import read_weights
from mfshrink.structures.series import routes
from mfshrink.structures.series.abscissa import Abscissa, as_points
from mfshrink.structures.series.cutoff import cutoff_lam
from mfshrink.structures.series.flattening import unflattened
from mfshrink.structures.series.noise import estimate_ar1, noise_remarks
from mfshrink.structures.series.points import Points
from mfshrink.structures.series.robust import family_outliers, fit_robustly, outliers


class SeriesModel(SignalModel):
    """A model along one axis, solved exactly in linear time.

    Attributes
    ----------
    weights
        Flat weights, or None. After a robust fit, `fit.model.weights` holds the final ones, with a
        column for each target if there are several.
    x
        A spline's points as they were given, or None.
    ar1
        The correlation of neighbouring noise, or "auto"; `fit.model.ar1` is always a number.
    ar1_at_bound
        Whether "auto" ended on a bound of its search, -0.99 or 0.99.
    """

    default_criterion = "reml"
    order: int
    x: Array | None = None
    ar1_at_bound = False
    _estimates_ar1 = False
    _binds_uneven_gaps = True

    def _describe(self, points: Points, penalty: Any, weights: Array | None, ar1: Any) -> None:
        if isinstance(ar1, str):
            if ar1 != "auto":
                raise ValueError(f"ar1 must be a correlation or 'auto', not {ar1!r}")
            self._estimates_ar1, ar1 = True, None
        rho = 0.0 if ar1 is None else check_number(ar1, "ar1", -1, 1, strict=True)
        description = LeastSquares(points, (penalty,), weights, rho)
        super().__init__((points.size,), description, routes.choose)

    @property
    def ar1(self) -> float | str:
        return "auto" if self._estimates_ar1 else self._description.correlation

    def _with_ar1(self, rho: float, at_bound: bool = False) -> Self:
        return replaced(self._with(correlation=rho), _estimates_ar1=False, ar1_at_bound=at_bound)

    def _read_penalty(self, penalty: Any, count: int) -> Array | None:
        if penalty is not None and count < 1:
            raise ValueError(f"penalty has nothing to weight: order {self.order} needs more points")
        return check_weights(penalty, (count,), "penalty weights")

    def _read_points(self, x: Any, weights: Any) -> tuple[Abscissa, Array, Array | None]:
        """A spline's scale of x, its x as numbers on that scale, and its checked weights."""
        self.x = np.array(as_points(x), subok=True)
        abscissa, positions = Abscissa.of(self.x, x)
        weights, self._observations = read_weights(weights, positions.shape, points_axis(x))
        return abscissa, positions, weights

    def reweighted(self, weights: Array) -> Self:
        """The same model with other checked weights: a block of one column, or one per target."""
        if weights.shape[1] > 1 and not self._binds_uneven_gaps:
            raise ValueError(
                "robust fits and weights for each target need one target at a time on a grid "
                "or with PSpline"
            )
        return self._under(weights, None)

    def _bind(self, data: Data, settings: Settings) -> Problem:
        if self._estimates_ar1:
            raise ValueError("ar1='auto' is estimated by fit: use fit(y).model, or give a number")
        return super()._bind(data, settings)

    def _enough(self, seen: Array) -> Array | None:
        return self._description.design.are_enough(seen) if len(self.shape) == 1 else None

    def _lam_from(self, lam: Any, cutoff: Any, options: dict[str, Any], data: Any = None) -> Any:
        if cutoff is None:
            return lam
        if lam is not None or options.get("df") is not None:
            raise ValueError("give only one of lam, df and cutoff")
        lams = cutoff_lam(self, cutoff, data)
        return lams.item() if lams.size == 1 else lams.reshape(data.layout.targets if data else -1)

    def _noise_repr(self) -> str:
        value = repr(self.ar1) if isinstance(self.ar1, str) else f"{self.ar1:.3g}"
        return f", ar1={value}" if self.ar1 else ""

    def smoother(
        self,
        lam: Any = None,
        *,
        cutoff: Any = None,
        df: float | None = None,
        method: str = "auto",
        rtol: float = 1e-6,
        max_iter: int | None = None,
        rng: Any = None,
        max_probes: int | None = None,
        client: Any = None,
        progress: bool | None = None,
    ) -> Smoother:
        """The smoother with this `lam`, `df` or `cutoff`, as a LinearOperator. See `fit`."""
        options = options_for(Model.smoother, locals())
        return super().smoother(self._lam_from(lam, cutoff, options), **options)

    def _checks_flattening(self, criterion: str | None) -> bool:
        return criterion is None and len(self.shape) == 1 and not self.ar1

    def _remarks(self, fit: Fit) -> list[str]:
        return [*super()._remarks(fit), *(noise_remarks(fit) if len(self.shape) == 1 else ())]

    @skips_empty_targets
    def fit(
        self,
        y: Any,
        lam: Any = None,
        *,
        cutoff: Any = None,
        robust: bool = False,
        df: float | None = None,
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
        """Fit y, choosing lam from the data unless `lam`, `df` or `cutoff` is given.

        On a series the default lam is REML's, or GCV's where REML would flatten a plain signal.

        Parameters
        ----------
        y, lam
            As for every model. NaN or masked values are gaps to fill.
        cutoff
            The period of the wave that is halved: slower ones pass, and faster ones do not. It is
            in points for Whittaker and in the units of x for a spline. Targets that differ in their
            gaps or weights each get their own lam.
        robust
            Give outliers weight 0. `fit.model.weights` shows which they are.

        The other options are those of `Model.fit`.
        """
        options = options_for(Model.fit, locals())
        if not isinstance(robust, bool | np.bool_):
            raise TypeError(f"robust must be True or False, not {robust!r}")
        data = self._read(y)
        if robust:
            find = outliers if is_plain(options) else partial(family_outliers, data, options)
            return fit_robustly(self, data, lam, {"cutoff": cutoff, **options}, find)
        if not is_plain(options):
            return self._fit_generalised(data, lam, {"cutoff": cutoff, **options})
        if self._estimates_ar1:
            model = self._with_ar1(*estimate_ar1(self, data, per_target))
            return model.fit(data, lam, cutoff=cutoff, **options)
        lam = self._lam_from(lam, cutoff, options, data)
        fit = super().fit(data, lam, **options)
        is_default = lam is None and df is None and self._checks_flattening(criterion)
        return unflattened(fit) if is_default else fit
