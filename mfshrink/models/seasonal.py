"""A trend and one or more seasons."""

from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import numpy as np

from mfshrink._checks import check_integer, check_number
from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.engines.description import LeastSquares
from mfshrink.engines.problem import Settings
from mfshrink.engines.smoothers.base import Smoother
from mfshrink.errors import NoSuchRoute
from mfshrink.fitting.empty import skips_empty_targets, weight_block
from mfshrink.fitting.families import is_plain
from mfshrink.fitting.search import by_df
from mfshrink.labels import axis_of
from mfshrink.models.base import Model, options_for
from mfshrink.models.seasonal_fit import SeasonalFit
from mfshrink.models.series import SeriesModel
from mfshrink.observations import read_weights
from mfshrink.parallel.calls import takes_client
from mfshrink.structures.seasonal.future import dates_of, lacks_rows
from mfshrink.structures.seasonal.gaps import vague_fills
from mfshrink.structures.seasonal.lams import from_lams, places_of
from mfshrink.structures.seasonal.lattice import Lattice, is_duration
from mfshrink.structures.seasonal.problem import SeasonalProblem
from mfshrink.structures.seasonal.robust import outliers
from mfshrink.structures.seasonal.sources import Sources
from mfshrink.structures.series.cutoff import observed_weights, of_differences, weight_along
from mfshrink.structures.series.points import Points
from mfshrink.structures.series.robust import fit_robustly
from mfshrink.structures.series.steps import Steps

_FEWEST = 4
_LEAST_SPAN = 1.5  # periods from the first observation to the last


def _listed(periods: Any) -> tuple[Any, ...]:
    return tuple(periods) if np.iterable(periods) and not isinstance(periods, str) else (periods,)


def times_of(y: Any, axes: tuple[int, ...], x: Any, periods: Any) -> Any:
    """x; or else any dates that label y, if a period is a duration or some rows are absent."""
    rows = axis_of(y, axes[0])
    is_needed = x is None and (any(map(is_duration, _listed(periods))) or lacks_rows(rows))
    return dates_of(rows) if is_needed else x


class Seasonal(SeriesModel):
    """A trend plus seasons whose shapes drift, for decomposition, filling gaps and forecasts.

    Each season is a sum of harmonics whose amplitudes wander. How many there are, how fast they
    change and how stiff the trend is are all chosen from the data. Given those, a Kalman filter
    makes every result exact. The ends are free, and time is linear in n.

    Parameters
    ----------
    n
        The length of the series: at least two of the longest period.
    periods
        One or several, each of 2 steps or more. They may be fractional, and need not nest.
    weights
        Precisions of the observations; 0 marks a gap.
    x
        The times of the points: evenly spaced, though some may be absent. Periods are then in its
        units; or for dates, durations or numbers of steps.

    Attributes
    ----------
    periods
        As they were given.
    harmonics
        For each period, the cycles in it of the harmonics that its lams refer to. One that two
        periods share belongs to the shorter.

    Examples
    --------
    >>> t = np.arange(48)
    >>> fit = Seasonal(48, 4).fit(0.5 * t + np.tile([3, 0, -1, -2], 12))
    >>> fit.forecast(4).round(3)
    array([27. , 24.5, 24. , 23.5])
    """

    order, _vague_fills = 2, staticmethod(vague_fills)

    def __init__(self, n: int, periods: Any, *, weights: Any = None, x: Any = None) -> None:
        n = check_integer(n, "n")
        if x is None:
            self._lattice, abscissa = Lattice(n), None
            weights, self._observations = read_weights(weights, (n,))
            steps = Steps.of_differences(n, 2, None)
        else:
            abscissa, positions, weights = self._read_points(x, weights)
            if len(positions) != n:
                raise ValueError(f"x has {len(positions)} points, but the series has {n}")
            self._lattice, steps = Lattice.of(abscissa, positions), Steps.of_spline(positions, None)
        self.periods = _listed(periods)
        lengths = [self._lattice.steps_in(period) for period in self.periods]
        if not lengths or len(set(lengths)) < len(lengths):
            raise ValueError(f"give one or more periods, all different, and not {periods!r}")
        if self._lattice.length < int(2 * max(lengths)):  # 730 days are two years
            raise ValueError(
                f"a season needs two periods of data, but {self._lattice.length} steps are only "
                f"{self._lattice.length / max(lengths):.4g} of the period "
                f"{self.periods[np.argmax(lengths)]}: leave it out, and the trend will follow it"
            )
        self._sources = sources = Sources(self._lattice.length, lengths)
        self.harmonics = {
            p: sources.numbers[sources.seasons == i] for i, p in enumerate(self.periods)
        }
        # The description is that of the trend alone, which places the gaps and the outliers.
        self.shape = (n,)
        self._description = LeastSquares(Points(n, 2, abscissa=abscissa), (steps,), weights)

    @property
    def _names(self) -> tuple[Any, ...]:
        return ("trend", *self.periods)

    def _enough(self, seen: Array) -> Array:
        seen = self._lattice.spread(seen.T) > 0
        span = seen.shape[1] - seen.argmax(axis=1) - seen[:, ::-1].argmax(axis=1)
        return (seen.sum(axis=1) >= _FEWEST) & (span >= _LEAST_SPAN * self._sources.periods.max())

    def _bind(self, data: Data, settings: Settings) -> SeasonalProblem:
        if settings.method == "iterative":
            raise NoSuchRoute(f"{self!r} has no iterative route, only '{SeasonalProblem.method}'")
        weights, seen = weight_block(self), data.observed
        if weights is not None:
            if weights.shape[1] not in (1, data.n_targets):
                raise ValueError(
                    f"this model has weights for {weights.shape[1]} targets, not {data.n_targets}"
                )
            seen = weights > 0 if seen is None else seen & (weights > 0)
        if seen is not None and not self._enough(seen).all():
            raise ValueError(
                f"y has too few observed values: a season needs at least {_FEWEST}, spread over "
                "about two periods"
            )
        return SeasonalProblem(self._sources, self._lattice, weights, data, settings)

    def _remarks(self, fit: Any) -> list[str]:
        return list(fit._doubts())

    def _cutoff_lam(self, cutoff: Any, data: Data, per_target: bool) -> Any:
        """The trend's lam, which like the others is shared unless it is `per_target`."""
        steps = check_number(self._lattice.steps_in(cutoff), "cutoff", 2)
        weights = weight_along(self._lattice.slots, observed_weights(self, data), steps)
        lams, sources = of_differences(steps, 2) * weights, self._sources
        if not per_target or lams.size == 1:
            return lams.mean()
        return np.where(sources.plain[places_of(sources, 0), None] > 0, lams, np.inf)

    def _asked(
        self, problem: SeasonalProblem, lam: Any, df: Any, per_target: bool
    ) -> tuple[Any, Any]:
        """The problem at the lams that are given or chosen, and its one lam if it has such."""
        layout = problem.data.layout
        if df is not None:
            lam = by_df(problem, self._read_lams(df, "df").item()).as_given()
        elif lam is None or isinstance(lam, Mapping):
            given = from_lams(self._sources, self._names, lam or {}, problem.data.n_targets)
            return problem.chosen(*given, per_target), None
        else:
            lam = self._read_lam(layout.paired(lam), layout.targets)[1]
        return problem.at(lam), lam

    @takes_client
    def smoother(  # type: ignore[override]
        self,
        lam: Any = None,
        *,
        df: float | None = None,
        method: str = "auto",
        rtol: float = 1e-6,
        max_iter: int | None = None,
        rng: Any = None,
        max_probes: int | None = None,
        client: Any = None,
        progress: bool | None = None,
    ) -> Smoother:
        """The smoother with one `lam` for everything, or with all of a fit's. See `fit`."""
        options = options_for(Model.smoother, locals())
        if not isinstance(lam, Mapping) or df is not None:
            return super().smoother(lam, **options)
        given, growth = from_lams(self._sources, self._names, lam, 1)
        if np.isnan(given).any():
            raise ValueError("lam must hold every lam, as fit.lam does; fit(y) chooses the others")
        settings = Settings.read(rtol, max_iter, method, rng, max_probes, client, progress)
        smoother = (
            self._bind(Data.blank(self.shape), settings).chosen(given, growth, False).smoother(1.0)
        )
        smoother.row_labels = self._observations.rows
        return smoother

    @takes_client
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
    ) -> SeasonalFit:
        """Fit y, choosing from the data every lam that is not given.

        Parameters
        ----------
        y
            A series, with an optional last axis of targets. Those share their lams, unless
            `per_target`. NaN or masked values are gaps to fill.
        lam
            A mapping from some of the components to their lams: arrays as in `fit.lam`, or numbers.
            The trend's number is that of `Whittaker`, and a season's is that of its drift, so
            infinity holds its shape still. One number, or `df`, serves for them all.
        cutoff
            The period of a wave that the trend halves, in place of the trend's lam.
        robust
            Give outliers weight 0. `fit.model.weights` shows which they are.

        The other options are those of `Model.fit`. Only REML chooses lams, and no `family` applies.
        """
        options = options_for(Model.fit, locals())
        if not is_plain(options):
            raise TypeError("Seasonal fits squared error only: it takes no family or offset")
        if not isinstance(robust, bool | np.bool_):
            raise TypeError(f"robust must be True or False, not {robust!r}")
        if lam is not None and df is not None:
            raise ValueError("give lam or df, not both")
        data, name = self._read(y), self._read_criterion(criterion)
        if robust:
            given = {"cutoff": cutoff, **options}
            find = partial(outliers, data=data, per_target=per_target)
            return cast(SeasonalFit, fit_robustly(self, data, lam, given, find))
        if cutoff is not None:
            if lam is not None or df is not None:
                raise ValueError("give only one of lam, df and cutoff")
            lam = {"trend": self._cutoff_lam(cutoff, data, per_target)}
        if name != "reml" and df is None and (lam is None or cutoff is not None):
            raise ValueError(
                f"only REML can choose a season's lams, and not criterion={criterion!r}"
            )
        settings = Settings.read(rtol, max_iter, method, rng, max_probes, client, progress)
        problem, one_lam = self._asked(self._bind(data, settings), lam, df, per_target)
        return SeasonalFit(self, problem, name, one_lam, per_target)

    def __repr__(self) -> str:
        periods = ", ".join(map(str, self.periods))
        return f"Seasonal({self.shape[0]}, {periods if len(self.periods) == 1 else f'({periods})'})"
