"""The result of fitting a trend and seasons."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.special import ndtri, stdtrit

from mfshrink._arrays import quotient
from mfshrink._borrowed import computes_later
from mfshrink._checks import check_integer, check_number
from mfshrink._types import Array
from mfshrink.estimate import Estimate
from mfshrink.fitting.empty import weight_block
from mfshrink.fitting.summary import brief, summary_text
from mfshrink.models.fit import Fit
from mfshrink.structures.seasonal.filtering import each_series
from mfshrink.structures.seasonal.future import labels_ahead, skips_dates
from mfshrink.structures.seasonal.group import Group
from mfshrink.structures.seasonal.lams import as_lams
from mfshrink.structures.seasonal.problem import SeasonalProblem


@computes_later
class SeasonalFit(Fit):
    """A `Fit` that is the sum of a trend and seasons.

    Attributes
    ----------
    lam
        The one number that was given, or else a mapping by component. The trend has the lams of
        its second differences, its steps, and its waves from slow to fast, of which the last are
        the correlated noise. A season has three rows, with a column for each of its harmonics: the
        lams of their size, their drift and their swings. Infinity leaves one out. If all but the
        trend's line grows, ``"growth"`` holds the rate for each step.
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

    def _part(self, name: Any) -> int:
        if name not in (names := self.model._names):
            raise ValueError(f"component must be one of {list(names)}, not {name!r}")
        return names.index(name)

    def _values(self) -> list[Array]:
        """Of each component. The trend is what the seasons leave."""
        problem, parts = self._problem, range(1, len(self.model._names))

        def season(part: int) -> Array:
            return problem.by_row(partial(Group.season, part=part))

        seasons = each_series(season, parts, problem.lattice.length)
        return [self._fitted - sum(seasons), *seasons]

    def _df_of(self, name: Any) -> Array:
        return self._problem.by_target(lambda group: [group.component_df(self._part(name))])

    @cached_property
    def _stderrs(self) -> dict[Any, Array]:
        return {}

    def _stderr_of(self, name: Any) -> Array:
        if name not in self._stderrs:
            noise_var, read = (
                self._noise_var,
                partial(Group.component_variance, part=self._part(name)),
            )
            self._stderrs[name] = np.sqrt(self._problem.by_row(read) * noise_var)
        return self._stderrs[name]

    @cached_property
    def components(self) -> dict[Any, Any]:
        """From ``"trend"`` and each period, as it was given, to its part of `fitted`."""
        return dict(zip(self.model._names, map(self._like_fitted, self._values()), strict=True))

    @cached_property
    def component_stderr(self) -> dict[Any, Any]:
        """The posterior standard errors of `components`."""
        return {name: self._layout.like_y(self._stderr_of(name)) for name in self.model._names}

    @cached_property
    def component_df(self) -> dict[Any, Estimate]:
        """The degrees of freedom of each of `components`. They add up to `df`."""
        every = {name: self._df_of(name) for name in self.model._names}
        return {
            name: Estimate.exact(self._layout.by_target(df) if len(df) > 1 else df[0])
            for name, df in every.items()
        }

    @cached_property
    def _noise(self) -> tuple[Array, Array]:
        """The white noise's, to which all the variances are relative."""
        self._terms(1.0, ())  # which refuses a y that is too large to square
        left_over = np.atleast_1d(self._problem.n_observed) - self._problem.n_unit
        return self._problem.by_target(lambda group: group.white_noise), left_over

    @property
    def noise_var(self) -> Any:
        """The variance of the noise at weight 1, white and correlated together."""
        correlated = self._problem.by_target(lambda group: [group.system.correlated_variance])
        return self._layout.by_target(self._noise_var * (1 + correlated))

    @cached_property
    def _prediction_sd(self) -> Array:
        problem, noise_var, noise = self._problem, self._noise_var, np.ones(1)
        if (weights := weight_block(self._given_model)) is not None:
            noise = quotient(1, weights)
            noise = np.where(weights > 0, noise, noise.mean(axis=0, where=weights > 0))
        # In a gap, the fit's own variance has that of the correlated noise.
        noise = noise + problem.by_row(
            lambda g: g.system.correlated_variance * (g.system.weights > 0)
        )
        noise = noise * problem.by_row(lambda group: group.levels * group.system.scale**2)
        return np.sqrt((self._variance + noise) * noise_var)

    def _quantile(self, level: float) -> Array:
        """Student's, since a few cycles leave little from which to judge the noise."""
        left_over = self._noise[1]
        spent = self._problem.by_target(lambda group: [group.system.leverages.sum() - 2])
        return stdtrit(np.maximum(left_over - spent, left_over / 3), (1 + level) / 2)

    def band(
        self, level: float = 0.95, *, prediction: bool = False, component: Any = None
    ) -> tuple[Any, Any]:
        """As `Fit.band`, with Student's quantile; or the band for the `component` of this name."""
        level = check_number(level, "level", 0, 1, strict=True)
        if component is None:
            values, stderr = self._fitted, self._prediction_sd if prediction else self._stderr
        elif prediction:
            raise ValueError("a component is never observed, so it has no band for a prediction")
        else:
            values, stderr = self._values()[self._part(component)], self._stderr_of(component)
        reach = self._quantile(level) * stderr
        return self._like_fitted(values - reach), self._like_fitted(values + reach)

    def forecast(self, steps: int, return_stderr: bool = False) -> Any:
        """The next `steps` values, laid out as y is, and with its index continued.

        With `return_stderr`, a pair: the values, and the standard errors of the future observations
        about them, which include the noise. They are widened so that 1.96 of them make a 95% band.
        """
        steps, problem, layout = check_integer(steps, "steps"), self._problem, self._layout
        is_timed = self.model.x is not None
        labels = labels_ahead(layout.labels, layout.axes[0], layout.rows, steps, is_timed)
        arrange = replace(layout, shape=(steps,), labels=labels).like_y
        values = arrange(problem.curve(1.0).forecast(steps))
        if not return_stderr:
            return values
        variance = self._noise_var * problem.by_target(lambda g: g.variance_ahead(steps, True))
        return values, arrange(np.sqrt(variance) * self._quantile(0.95) / ndtri(0.975))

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
