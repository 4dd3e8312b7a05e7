"""What the models with several penalties share."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np

from mfshrink._arrays import quotient
from mfshrink._types import Array
from mfshrink.engines.data import Data, Layout
from mfshrink.engines.description import LeastSquares, replaced
from mfshrink.engines.problem import Settings
from mfshrink.engines.smoothers.base import Smoother
from mfshrink.errors import NoSuchRoute
from mfshrink.fitting.families import is_plain, read_family
from mfshrink.fitting.likelihood import with_offset
from mfshrink.fitting.rescue import rescued
from mfshrink.fitting.search import by_df
from mfshrink.linalg.repeats import merged_weights
from mfshrink.models.additive_fit import AdditiveFit
from mfshrink.models.base import Model, options_for
from mfshrink.parallel.calls import takes_client
from mfshrink.parallel.threads import serial_blas
from mfshrink.structures.additive import routes
from mfshrink.structures.additive.design import LINES
from mfshrink.structures.additive.lines import with_lines_penalised
from mfshrink.structures.additive.problem import AdditiveProblem


def _chosen_as(fit: AdditiveFit, found: AdditiveFit) -> Any:
    """A fit at the lams that another one chose, with their uncertainty."""
    optima = {t: share.optimum for share in found._problem.shares for t in share.targets}
    shares = [replace(share, optimum=optima[share.targets[0]]) for share in fit._problem.shares]
    return fit._with(_problem=fit._problem.changed(shares=shares), _at_boundary=found._at_boundary)


_RAISED = "GCV raised the lams together: at REML's, a matrix followed the noise"
_RESTRAINED = "there are few rows for so many curves, so each lam was charged one: REML's are lower"


class SeveralPenalties(Model):
    """A model with a lam for each of its terms, which REML chooses together."""

    default_criterion = "reml"
    _fills_gaps, _binds_uneven_gaps = False, True
    _fit_type = AdditiveFit

    def __init__(self, description: LeastSquares) -> None:
        self._description = description
        self.shape = description.design.columns.shape[:1]

    @property
    def weights(self) -> Array | None:
        return self._description.weights

    def _bind(self, data: Data, settings: Settings) -> AdditiveProblem:
        return AdditiveProblem(self._description, data, settings)

    def _boosted(self, rounds: int) -> Model:
        raise TypeError(f"{self!r} cannot be boosted: use twice(fit.smoother, rounds)")

    def _remarks(self, fit: Any) -> list[str]:
        optima = [share.optimum for share in fit._problem.shares if share.optimum]
        return [
            *[_RAISED] * any(optimum.is_raised for optimum in optima),
            *[_RESTRAINED] * any(optimum.is_restrained for optimum in optima),
        ]

    def _with_repeats_merged(self, data: Data) -> Self | None:
        """The same fits from fewer rows, if the design is wide and its replicates all agree."""
        columns, weights = self._description.design.columns, self.weights
        if columns.shape[1] < (self.shape[0] if weights is None else np.count_nonzero(weights)):
            return None
        rng, squares = np.random.default_rng(0), columns.moments(weights)[1]
        mix = rng.standard_normal(len(squares)) * np.sqrt(quotient(1, squares))
        of_x = columns.product(mix[:, None])
        y = np.hstack([data.filled / (data.largest or 1), np.isnan(data.values)])
        merged = merged_weights(np.hstack([of_x, y @ rng.random((y.shape[1], 1))]), weights)
        by_x = merged_weights(of_x, weights)
        if merged is None or by_x is None or np.count_nonzero(merged) > np.count_nonzero(by_x):
            return None
        return replaced(self, _description=self._description.reweighted(merged))

    def _with_lines_penalised(self, lam: Any, family: Any, layout: Layout) -> Self | None:
        """If `lam` names the lines, or under a link leaves the lam of some curve to be chosen."""
        design = self._description.design
        if design.lines or not design.curves:
            return None
        if not (hasattr(lam, "keys") and LINES in list(lam.keys())):
            numbers = [j for term in design.curves for j in term.lams]
            is_chosen = np.isnan(self._given_lams(lam, layout)[numbers]).any()
            if not is_chosen or read_family(family).link == "identity":
                return None
        description = self._description.set_up(with_lines_penalised)
        return None if description is None else replaced(self, _description=description)

    def _or_by_columns(
        self, fit: Any, data: Data, lam: Any, options: dict[str, Any]
    ) -> AdditiveFit:
        """The fit again without the dual, if that could not resolve its lams and the primal can."""
        if any(share.is_cut_short for share in fit._problem.shares):
            design = replace(self._description.design, allows_dual=False)
            with suppress(NoSuchRoute):
                if routes.choose(design, options["method"]).is_exact:
                    primal = replaced(self, _description=replace(self._description, design=design))
                    fit = primal.fit(data, lam, **options)._with(model=self)
        return cast(AdditiveFit, fit)

    def _blas(self, method: str) -> AbstractContextManager[Any]:
        """For a small core, BLAS's threads would only spin where the kernels need to run."""
        design = self._description.design
        route = routes.choose(design, method if method in ("direct", "iterative") else "auto")
        is_sparse = all(part.nnz is not None for part in design.columns.parts)
        is_small = len(route.core) <= 2 * routes.SMALL_CORE and not route.is_dual
        return serial_blas if is_sparse and is_small else nullcontext()

    def _given_lams(self, lam: Any, layout: Layout) -> Array:
        """The lams, of shape (lams, 1 or targets), with NaN for each that is to be chosen."""
        design = self._description.design
        terms = design.named_lams
        if not (
            isinstance(lam, Mapping) or (hasattr(lam, "items") and set(lam.keys()) <= set(terms))
        ):
            lam = {} if lam is None else dict.fromkeys(terms, layout.paired(lam))
        rows: list[Any] = [np.full(1, np.nan)] * design.spectra.shape[0]
        for name, value in lam.items():
            if name not in terms:
                raise ValueError(f"lam names {name!r}, but the penalised terms are {list(terms)}")
            is_per_axis = isinstance(value, tuple | list) and len(value) == len(terms[name]) > 1
            for j, own in zip(terms[name], value if is_per_axis else [value] * 3, strict=False):
                if own is None:
                    continue
                values = self._read_lams(own, f"the lam of {name!r}")
                if values.shape not in ((), layout.targets):
                    raise ValueError(
                        f"lam must be a number, or a mapping from the names of terms to numbers "
                        f"(a tuple for a tensor, an array for several targets), not {value!r}"
                    )
                rows[j] = values.ravel()
        return np.array(np.broadcast_arrays(*rows)) if rows else np.empty((0, 1))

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
        """The smoother with a `lam` for every term, as a LinearOperator. See `fit`."""
        if (lam is None) == (df is None):
            raise ValueError("give either lam or df; to choose lam from data, use fit(y).smoother")
        settings = Settings.read(rtol, max_iter, method, rng, max_probes, client, progress)
        problem = self._bind(Data.blank(self.shape), settings)
        if np.isnan(given := self._asked(problem, lam, df)).any():
            raise ValueError("lam must name every penalised term; fit(y) chooses the others")
        smoother = problem.with_lams(given, False).smoother(1.0)
        smoother.row_labels = self._observations.rows
        return smoother

    def _require_reml(self, criterion: str) -> None:
        if criterion != "reml":
            raise ValueError(f"only REML can choose several lams, and not criterion={criterion!r}")

    def _asked(self, problem: AdditiveProblem, lam: Any, df: float | None) -> Array:
        if df is not None:
            lam = float(by_df(problem, self._read_lams(df, "df").item()).lam[0])
        return self._given_lams(lam, problem.data.layout)

    @takes_client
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
    ) -> AdditiveFit:
        """Fit y, choosing by REML every lam that is not given.

        Parameters
        ----------
        y
            A value for each row, with an optional last axis of targets. Those share their lams,
            unless `per_target`, and each has its own noise variance.
        lam
            A mapping from the names of some terms to their lams, or one number for them all. A
            tensor takes a tuple with one for each axis. Infinity leaves only a term's unpenalised
            part. Under a logit or log link, a choice of any curve's lam includes "(lines)": a
            ridge that the straight lines of three or more curves share.
        df
            The degrees of freedom wanted, from one lam for all the terms.
        criterion
            Only REML chooses several lams. With all of them given, any criterion gives `score`.
            Unless "reml" is named, GCV may raise them all where a matrix would follow the noise.

        The other parameters are those of `Ridge.fit`. A tensor always has a lam for each axis.
        """
        if lam is not None and df is not None:
            raise ValueError("give lam or df, not both")
        options, data = options_for(Model.fit, locals()), self._read(y)
        if df is None and (lined := self._with_lines_penalised(lam, family, data.layout)):
            return cast(AdditiveFit, lined.fit(data, lam, **options)._with(model=self))
        is_chosen = df is None and np.isnan(self._given_lams(lam, data.layout)).any()
        if is_chosen and (merged := self._with_repeats_merged(with_offset(data, offset))):
            found = merged.fit(data, lam, **options)
            return _chosen_as(self.fit(data, found.lam, **options), found)
        if not is_plain(options):
            from mfshrink.models.several_families import fit_several

            with self._blas(method):
                return self._or_by_columns(
                    fit_several(self, data, lam, options), data, lam, options
                )
        name = self._read_criterion(criterion)
        settings = Settings.read(rtol, max_iter, method, rng, max_probes, client, progress)

        def solved(settings: Settings) -> AdditiveFit:
            problem = self._bind(data, settings)
            if np.isnan(given := self._asked(problem, lam, df)).any():
                self._require_reml(name)
            problem = problem.with_lams(given, per_target, may_raise=criterion is None)
            fit = self._fit_type(self, problem, name, per_target or given.shape[1] > 1)
            return fit.solve.require(fit)

        with self._blas(method):
            return self._or_by_columns(rescued(solved, settings), data, lam, options)
