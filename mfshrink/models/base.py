"""The three methods that every model has."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from inspect import unwrap
from typing import Any

import numpy as np

from mfshrink._checks import check_choice, check_number, real_array
from mfshrink._devices.block import downloaded
from mfshrink._devices.device import Device
from mfshrink._pickling import Versioned
from mfshrink._types import Array
from mfshrink.engines.criteria import NEEDS
from mfshrink.engines.data import Data
from mfshrink.engines.device_data import read_anywhere
from mfshrink.engines.problem import Problem, Settings
from mfshrink.engines.smoothers.base import Smoother
from mfshrink.errors import NoSuchRoute
from mfshrink.fitting.axis_search import best_axis_factors
from mfshrink.fitting.empty import skips_empty_targets
from mfshrink.fitting.families import is_plain
from mfshrink.fitting.rescue import Rescued, patience, rescued
from mfshrink.fitting.search import Choice, by_criterion, by_df, by_guarded_gcv
from mfshrink.fitting.split import SplitProblem
from mfshrink.labels import lam_by_name
from mfshrink.linalg.effort import at_most
from mfshrink.models.fit import Fit
from mfshrink.models.path import Path, default_lams
from mfshrink.observations import Observations
from mfshrink.parallel.calls import takes_client


def options_for(method: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """The keyword-only options of a method, from the `locals` of a caller that passes them on."""
    return {name: arguments[name] for name in unwrap(method).__kwdefaults__}


class Model(Versioned, ABC):
    """A family of linear smoothers with one parameter: more `lam`, more shrinkage.

    A model holds the set-up that depends on neither lam nor y. A subclass sets `shape` and writes
    `_bind`.
    """

    shape: tuple[int, ...]
    default_criterion = "gcv"
    _fills_gaps = True  # NaN in y is a missing value, not an error
    _binds_uneven_gaps = False  # `_bind` itself takes targets whose gaps differ
    _least_lam = 0.0
    _misled: float | None = None  # see `by_guarded_gcv`
    _observations = Observations()
    _takes_devices = False  # y may be on one
    _device: Device | None = None  # where the model's own arrays are

    @property
    def weights(self) -> Array | None:
        """The flat precisions of the observations, or None for ones."""
        return None

    @abstractmethod
    def _bind(self, data: Data, settings: Settings) -> Problem:
        """This model with this data. It must be cheap: leave work until it is asked for."""

    def _with_axis_factors(self, factors: tuple[float, ...]) -> "Model":
        """The model whose penalty along each axis is multiplied by its factor, from 0 to 1."""
        raise TypeError(f"{type(self).__name__} takes one lam, not one per axis")

    def _boosted(self, rounds: int) -> "Model | None":
        """A model that gives the boosted fits by itself, if there is one."""
        return None

    def _for_search(self, data: Data) -> "Model":
        """The model whose criterion chooses lam. It has the same fits as this one."""
        return self

    def _search_method(self, criterion: str) -> str:
        """ "direct" if a search by this criterion repays that route, and otherwise "auto"."""
        return "auto"

    def _may_interpolate(self, n_observed: Any) -> bool:
        """Whether GCV could be fooled by a fit that all but interpolates: see `by_guarded_gcv`."""
        return False

    def _enough(self, seen: Array) -> Array | None:
        """Which columns of the mask fix a fit; None where counting cannot tell."""
        return None

    def _remarks(self, fit: Fit) -> list[str]:
        """What a reader of this fit should know."""
        return []

    def _for_gaps(self, data: Data) -> "Model":
        """The model that `_bind` is called on, for targets that share their gaps."""
        return self

    def _under(self, weights: Array, last: Any) -> "Model":
        """The model under working weights, with the same penalty, for a fit with a family.

        It may reuse the set-up of the `last` such model, which is otherwise None.
        """
        raise TypeError(f"{type(self).__name__} fits squared error only, and takes no family")

    def _fit_generalised(self, data: Data, lam: Any, options: dict[str, Any]) -> Fit:
        from mfshrink.models.generalised import fit_generalised

        return fit_generalised(self, data, lam, options)

    def _problem(self, data: Data, settings: Settings) -> Problem:
        if data.has_gaps and not self._binds_uneven_gaps and data.gaps_differ:
            return SplitProblem(self._routed, data, settings)
        return self._routed(data, settings)

    def _routed(self, data: Data, settings: Settings) -> Problem:
        problem = self._for_gaps(data)._bind(data, settings)
        if settings.method != "auto" and not problem.method.startswith(settings.method):
            raise NoSuchRoute(
                f"{self!r} has no {settings.method} route for this data, only '{problem.method}'"
            )
        return problem

    def _held(self, problem: Problem, data: Data) -> Problem:
        """The problem as a result holds it."""
        if problem.exact or not problem.settings.may_fall_back:
            return problem
        return Rescued(
            problem, partial(self._problem, data), self._search_method("gcv")
        ).as_problem()

    def _read(self, y: Any) -> Data:
        if isinstance(y, Data):
            return y
        read = partial(Data.read, shape=self.shape, gaps=self._fills_gaps, known=self._observations)
        if not self._takes_devices:
            return read(y)
        return read_anywhere(y, self.shape, self._observations, self._device, read)

    def _read_criterion(self, criterion: str | None) -> str:
        name = self.default_criterion if criterion is None else criterion
        return check_choice(name.lower() if isinstance(name, str) else name, "criterion", NEEDS)

    def _read_lams(self, lams: Any, name: str) -> Array:
        if lams is None or isinstance(lams, str | bool):
            raise TypeError(f"{name} must be numeric, not {lams!r}")
        values = real_array(downloaded(lams, name), name)
        if not (values >= self._least_lam).all() or np.isneginf(values).any():
            kind = "zero or positive" if self._least_lam == 0 else "a number"
            raise ValueError(f"{name} must be {kind}, not {lams}")
        return values

    def _read_lam(self, lam: Any, targets: tuple[int, ...]) -> "tuple[Model, Any, Any]":
        """The model to use, its lam (a float, or one per target), and its factors per axis."""
        if isinstance(lam, float) and lam > self._least_lam:
            return self, float(lam), None
        values, axes = self._read_lams(lam, "lam"), len(self.shape)
        if values.ndim == 0:
            return self, float(values), None
        is_tuple = isinstance(lam, tuple)
        if values.shape == (axes,) and (values.shape != targets or (is_tuple and axes > 1)):
            if (values == values[0]).all():
                return self, float(values[0]), (1.0,) * axes
            if np.isinf(values).any():
                raise ValueError(f"lam must be finite on every axis or on none, not {lam}")
            factors = tuple((values / values.max()).tolist())
            return self._with_axis_factors(factors), float(values.max()), factors
        if values.shape != targets:
            raise ValueError(
                f"lam must be a number, or have one entry per target {targets}"
                + (f" or per axis ({axes},)" if axes > 1 else "")
                + f", not shape {values.shape}"
            )
        return self, values.flatten(), None

    def _searched(
        self, data: Data, criterion: str | None, per_target: bool, settings: Settings
    ) -> tuple[Problem, Choice]:
        """The problem, and its best lam by a named criterion or else by the default."""
        name, moderate = self._read_criterion(criterion), data.moderated()
        if criterion is not None:
            settings = replace(settings, is_criterion_named=True)
        if settings.may_fall_back:
            settings = replace(settings, method=self._search_method(name))
        problem, judge = self._problem(data, settings), self
        if name != "loo":
            judge = self._for_search(moderate)
        is_same = moderate is data and judge is self
        searched = problem if is_same else judge._problem(moderate, settings)
        with at_most(patience(searched)):
            if criterion is None and judge._may_interpolate(searched.n_observed):
                choice = by_guarded_gcv(searched, per_target, self._misled)
            else:
                choice = by_criterion(searched, name, per_target)
        has_rows = np.all(searched.n_observed > searched.n_unit)
        if name == "loo" and has_rows and np.isposinf(choice.score).any():
            raise ValueError("some row cannot be predicted from the others: use criterion='gcv'")
        return problem.after(choice.profile) if is_same else problem, choice

    def _with_df(self, data: Data, df: float, settings: Settings) -> tuple[Problem, Choice]:
        problem = self._problem(moderate := data.moderated(), settings)
        choice = by_df(problem, check_number(df, "df", 0))
        if moderate is not data:
            return self._problem(data, settings), choice
        return problem if choice.profile is None else problem.after(choice.profile), choice

    def _choose_axis_factors(
        self, data: Data, settings: Settings, criterion: str
    ) -> tuple[float, ...]:
        """The ratios between the axes' lams that minimise the criterion."""

        def best(factors: tuple[float, ...], guess: float | None) -> Choice:
            rival = replace(settings, rival_lam=np.nan if guess is None else guess)
            problem = self._with_axis_factors(factors)._problem(data.moderated(), rival)
            return by_criterion(problem, criterion, False)

        return best_axis_factors(best, len(self.shape))

    @takes_client
    def smoother(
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
        """The smoother with this `lam`, or with `df` degrees of freedom, as a LinearOperator.

        The other parameters are those of `fit`.
        """
        if (lam is None) == (df is None):
            raise ValueError("give either lam or df; to choose lam from data, use fit(y).smoother")
        settings = Settings.read(rtol, max_iter, method, rng, max_probes, client, progress)
        if len(labels := self._observations.labels) > 1:
            lam = lam_by_name(lam, labels, range(len(labels)))
        model, value, _ = (self, 0.0, None) if lam is None else self._read_lam(lam, ())

        def at(settings: Settings) -> Smoother:
            problem = model._problem(Data.blank(self.shape), settings)
            found = value if df is None else by_df(problem, check_number(df, "df", 0)).lam[0]
            return problem.smoother(float(found))

        smoother = rescued(at, settings)
        smoother.row_labels, smoother.users_device = self._observations.rows, self._device
        return smoother

    @takes_client
    @skips_empty_targets
    def fit(
        self,
        y: Any,
        lam: Any = None,
        *,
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
        """Fit y, choosing lam from the data unless `lam` or `df` is given.

        Parameters
        ----------
        y
            An array of the model's shape, with an optional last axis of targets. In a series, grid
            or graph, NaN or masked values are gaps to fill. In a regression with several targets,
            each drops that row for that target.
        lam
            A number; an array with one per target; or on a grid a tuple with one per axis.
        df
            The degrees of freedom wanted, counting the intercept.
        family
            ``"gaussian"``, ``"binomial"``, ``"poisson"``, ``"gamma"`` or an `Expectile`. Its
            deviance takes the place of the squared error. A binomial y is 0 or 1, or a share with
            the trials as the model's weights.
        offset
            A known part of the linear predictor, such as the log exposure of counts.
        dispersion
            The family's noise variance, if that is known. Otherwise `Fit.noise_var` estimates it.
        criterion
            ``"gcv"``, ``"reml"``, ``"aicc"`` or ``"loo"``: by default `default_criterion`, or with
            a family REML by Laplace's approximation.
        per_target, per_axis
            Choose one lam for each target, or for each axis of a grid.
        method
            ``"direct"`` for a factorisation, ``"iterative"`` for products alone, or ``"auto"`` for
            whichever is quicker. A model that lacks the route raises ValueError.
        rtol
            The relative error allowed in the answer.
        max_iter
            The most iterations for one solve.
        rng, max_probes, client, progress
            As in `trace`.

        Raises
        ------
        ConvergenceError
            If `rtol` is missed. Its `result` is the best fit.
        """
        if lam is not None and df is not None:
            raise ValueError("give lam or df, not both")
        if per_axis and (per_target or df is not None):
            raise ValueError("per_axis cannot be combined with per_target or df")
        if not is_plain({"family": family, "offset": offset, "dispersion": dispersion}):
            options = options_for(Model.fit, locals())
            return self._fit_generalised(self._read(y), lam, options)
        data, name = self._read(y), self._read_criterion(criterion)
        settings = Settings.read(rtol, max_iter, method, rng, max_probes, client, progress)
        model, factors, at_boundary = self, None, np.array([False])
        if lam is not None:
            model, lam, factors = self._read_lam(data.layout.paired(lam), data.layout.targets)
        elif per_axis and len(self.shape) > 1:
            factors = self._choose_axis_factors(data, settings, name)
            model = self._with_axis_factors(factors)
        found = None
        if lam is None:
            search = partial(model._searched, data, criterion, per_target)
            search = search if df is None else partial(model._with_df, data, df)
            found, choice = rescued(search, settings, always=True)
            lam, at_boundary = choice.as_given(), choice.at_boundary
            if method == "iterative" and found.settings.method == "direct":
                found = model._problem(data, settings)
                found.method += "; lam by a direct search"

        def solved(settings: Settings) -> Fit:
            is_found = found is not None and settings is found.settings
            problem = found if found and is_found else model._problem(data, settings)
            solution, held = problem.solve(lam), model._held(problem, data)
            fit = Fit(self, held, lam, solution, name, at_boundary, factors)
            return solution.report.require(fit)

        return rescued(solved, settings if found is None else found.settings)

    @takes_client
    def path(
        self,
        y: Any,
        lams: Any = None,
        *,
        criterion: str | None = None,
        method: str = "auto",
        rtol: float = 1e-6,
        max_iter: int | None = None,
        rng: Any = None,
        max_probes: int | None = None,
        client: Any = None,
        progress: bool | None = None,
    ) -> Path:
        """Fit y at each of `lams`, sharing the work. The other parameters are those of `fit`.

        By default there are 40, which rise through the best lam and over the range of df. On an
        iterative route they span at most four decades.
        """
        given = None if lams is None else self._read_lams(lams, "lams")
        if given is not None and (given.ndim != 1 or given.size == 0):
            raise ValueError(f"lams must be a sequence of numbers, not of shape {given.shape}")
        name = self._read_criterion(criterion)
        settings = Settings.read(rtol, max_iter, method, rng, max_probes, client, progress)
        data = self._read(y)
        search = partial(self._searched, data, criterion, False)
        values = default_lams(*rescued(search, settings, always=True)) if given is None else given

        def solved(settings: Settings) -> Path:
            problem = self._problem(data, settings)
            solutions = problem.solve_path(values)
            path = Path(self._held(problem, data), values.copy(), solutions, name)
            return path.solve.require(path)

        return rescued(solved, settings)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape})"
