"""The result of fitting a trend and seasons."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import stdtrit

from mfshrink._arrays import quotient
from mfshrink._borrowed import computes_later
from mfshrink._checks import check_integer, check_number
from mfshrink._types import Array
from mfshrink.engines.criteria import NEEDS
from mfshrink.estimate import Estimate
from mfshrink.fitting.empty import weight_block
from mfshrink.fitting.summary import brief, summary_text
from mfshrink.models.fit import Fit
from mfshrink.structures.seasonal.future import labels_ahead, skips_dates
from mfshrink.structures.seasonal.lams import as_lams
from mfshrink.structures.seasonal.problem import SeasonalProblem
from mfshrink.structures.seasonal.sources import BEND


@computes_later
class SeasonalFit(Fit):
    """A `Fit` that is the sum of a trend and seasons.

    Attributes
    ----------
    lam
        The one number that was given, or else a mapping by component. The trend has the lams of
        its second differences, its steps, and its waves from slow to fast. A season has three rows,
        with a column for each of its harmonics: the lams of their size, their drift and their
        swings. Infinity leaves one out. If all but the trend's line grows, ``"growth"`` holds the
        rate for each step.
    """

    _problem: SeasonalProblem
    _narrow: "SeasonalFit | None"

    def __init__(
        self, model: Any, problem: SeasonalProblem, criterion: str, lam: Any, per_target: bool
    ) -> None:
        self._one_lam = lam
        self._is_apart = problem.variances.shape[1] > 1 or (per_target and lam is None)
        super().__init__(model, problem, 1.0, problem.solve(1.0), criterion, np.array([False]))

    def _lay_out(self) -> None:
        problem, lam, self.at_boundary = self._problem, self._one_lam, False

        def arrange(block: Array) -> Any:
            is_apart = self._is_apart or block.shape[-1] > 1
            return self._layout.by_target(block) if is_apart else block[..., 0][()]

        if lam is not None:
            self.lam = arrange(lam) if np.ndim(lam) else lam
        else:
            parts = problem.sources, self.model._names, problem.variances, problem.growth
            self.lam = as_lams(*parts, arrange)

    def _sources_of(self, name: Any) -> Array:
        sources, names = self._problem.sources, self.model._names
        if name not in (*names, "long_run"):
            raise ValueError(f"component must be 'long_run' or one of {list(names)}, not {name!r}")
        if name in names:
            return sources.parts == names.index(name)
        return (sources.parts == 0) & ~sources.is_short_run

    def _part(self, chosen: Array) -> Array:
        """The fit of some sources. Those with the trend's bend are what the others leave."""
        if chosen[BEND]:
            return self._fitted - self._part(~chosen)
        return self._problem.by_row(lambda group: group.system.part(group.smoothed.dual, chosen))

    def _df_of(self, chosen: Array) -> Array:
        if chosen[BEND]:
            return np.atleast_1d(self._problem.df(1.0).value) - self._df_of(~chosen)
        return self._problem.by_target(lambda group: [group.system.part_df(chosen)])

    @cached_property
    def _stderrs(self) -> dict[Any, Array]:
        return {}

    def _stderr_of(self, name: Any) -> Array:
        if name not in self._stderrs:
            chosen = self._sources_of(name)
            variance = self._problem.by_row(lambda group: group.system.variance(chosen))
            self._stderrs[name] = np.sqrt(variance * self._noise_var)
        return self._stderrs[name]

    def _seasons(self) -> Array:
        return self._part(self._problem.sources.parts > 0)

    @cached_property
    def components(self) -> dict[Any, Any]:
        """From ``"trend"`` and each period, as it was given, to its part of `fitted`."""
        names = self.model._names
        return {name: self._like_fitted(self._part(self._sources_of(name))) for name in names}

    @cached_property
    def long_run(self) -> Any:
        """The trend without the departures, such as the weather's, that fade within a period."""
        return self._like_fitted(self._part(self._sources_of("long_run")))

    @cached_property
    def component_stderr(self) -> dict[Any, Any]:
        """The posterior standard errors of `components`."""
        return {name: self._layout.like_y(self._stderr_of(name)) for name in self.model._names}

    @cached_property
    def component_df(self) -> dict[Any, Estimate]:
        """The degrees of freedom of each of `components`. They add up to `df`."""
        every = {name: self._df_of(self._sources_of(name)) for name in self.model._names}
        return {
            name: Estimate.exact(self._layout.by_target(df) if len(df) > 1 else df[0])
            for name, df in every.items()
        }

    @cached_property
    def _noise(self) -> tuple[Array, Array]:
        """REML's: a trend that follows the data closely leaves too few residuals to measure it."""
        left_over = np.atleast_1d(self._problem.n_observed) - self._problem.n_unit
        return self._terms(1.0, NEEDS["reml"][:1]).penalised_rss[0] / left_over, left_over

    @cached_property
    def _noise_spreads(self) -> tuple[Array, Array]:
        """One over the weight of a new observation: in each row, and where none is given."""
        if (weights := weight_block(self._given_model)) is None:
            return np.ones(1), np.ones(1)
        spreads = quotient(1, weights)
        usual = spreads.mean(axis=0, where=weights > 0)
        return np.where(weights > 0, spreads, usual), usual

    @cached_property
    def _prediction_sd(self) -> Array:
        problem = self._problem
        scale = problem.by_row(
            lambda group: np.broadcast_to(group.system.scale, group.system.length)
        )
        return np.sqrt((self._variance + scale**2 * self._noise_spreads[0]) * self._noise_var)

    def band(
        self, level: float = 0.95, *, prediction: bool = False, component: Any = None
    ) -> tuple[Any, Any]:
        """As `Fit.band`; or the band for the `component` of this name, or for ``"long_run"``.

        The quantile is Student's, since a few cycles leave little from which to judge the noise.
        """
        level, left_over = check_number(level, "level", 0, 1, strict=True), self._noise[1]
        if component is None:
            values, stderr = self._fitted, self._prediction_sd if prediction else self._stderr
        elif prediction:
            raise ValueError("a component is never observed, so it has no band for a prediction")
        else:
            values, stderr = self._part(self._sources_of(component)), self._stderr_of(component)
        seasons = self._df_of(self._problem.sources.parts > 0)
        reach = stdtrit(np.maximum(left_over - seasons, left_over / 3), (1 + level) / 2) * stderr
        return self._like_fitted(values - reach), self._like_fitted(values + reach)

    def forecast(self, steps: int, return_stderr: bool = False) -> Any:
        """The next `steps` values, laid out as y is, and with its index continued.

        With `return_stderr`, a pair: the values, and the standard errors of the future observations
        about them, which include the noise.
        """
        steps, problem, layout = check_integer(steps, "steps"), self._problem, self._layout
        is_timed = self.model.x is not None
        labels = labels_ahead(layout.labels, layout.axes[0], layout.rows, steps, is_timed)
        arrange = replace(layout, shape=(steps,), labels=labels).like_y
        values = arrange(problem.curve(1.0).forecast(steps))
        if not return_stderr:
            return values
        variance = problem.by_target(lambda group: group.system.variance_ahead(steps)[None])
        time = np.arange(steps)[:, None] + problem.lattice.length / 2
        noise = np.exp(2 * problem.growth * time) * self._noise_spreads[1]
        return values, arrange(np.sqrt((variance + noise) * self._noise_var))

    def _doubts(self) -> Iterator[str]:
        if self.model.x is None and skips_dates(self._layout.rows):
            yield (
                "the dates of y are uneven or out of order, but each period counts rows: to go by "
                "the dates, give the periods as durations, or x=y.index"
            )

    def summary(self) -> str:
        """A few lines for a person to read. This computes `df`."""
        whole, problem = self._narrow or self, self._problem
        rows = {"observations": brief(problem.n_observed), "df": whole.df.summary()}
        for part, (name, df) in enumerate(whole.component_df.items()):
            used = (problem.variances[problem.sources.parts == part] > 0).any(axis=1)
            count = f", {used.reshape(3, -1).any(axis=0).sum()} harmonics" if part else ""
            rows[f"{name} "] = f"df {brief(np.round(df.value, 2))}{count}"
        if problem.growth.any():
            rows["growth"] = f"{brief(problem.growth)} for each step"
        rows |= {"noise variance": brief(self.noise_var), "solve": self.method}
        return summary_text(repr(self.model), rows, self.counts, self.remarks)

    def __repr__(self) -> str:
        return f"Fit({self.model!r})"
