"""Smoothing a dask array of many series, chunk by chunk."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from mfshrink._checks import check_number, real_array
from mfshrink._types import Array
from mfshrink.engines.criteria import NEEDS, Terms, score
from mfshrink.engines.data import Data, Layout
from mfshrink.engines.problem import Problem, Settings, group_equal
from mfshrink.engines.profile import Profile, Span
from mfshrink.errors import Separated
from mfshrink.estimate import Estimate
from mfshrink.fitting.empty import determined, restricted
from mfshrink.fitting.families import is_plain
from mfshrink.fitting.search import Choice, by_score, pooled
from mfshrink.fitting.summary import brief, summary_text
from mfshrink.labels import Labels, all_axes
from mfshrink.parallel.arrays import aligned, computed, per_chunk, reduced, whole_series
from mfshrink.parallel.calls import dask_array_in, on_one_thread
from mfshrink.probing.probes import ProbeOptions
from mfshrink.structures.series import flattening
from mfshrink.structures.series.abscissa import as_points

if TYPE_CHECKING:
    from mfshrink.models.fit import Fit
    from mfshrink.saved.predictor import Predictor

# From a chunk of y and its weights to the model and data that `smooth` would fit.
Bind = Callable[[Any, Any], tuple[Any, Data]]
# From those, lam and the options, to the fit.
Fitter = Callable[[Any, Data, Any, dict[str, Any]], "Fit"]


@dataclass(frozen=True)
class _Blank:
    """In place of a fit, for a chunk in which no series has enough observations."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]

    @property
    def counts(self) -> dict[str, int]:
        return {
            "empty": int(np.prod(np.delete(self.shape, self.axes))),
            "unfilled": 0,
            "dropped": 0,
        }

    def predictor(self) -> None:
        return None


@dataclass(frozen=True)
class _Job:
    """What every chunk shares. `weights` and `lam` are used where a chunk has none of its own."""

    bind: Bind
    fitter: Fitter
    axes: tuple[int, ...]
    weights: Any
    lam: Any
    options: dict[str, Any]

    def bound(self, y: Any, weights: Any) -> tuple[Any, Data] | None:
        """None if the chunk has no observation at all."""
        y = real_array(y, "y")
        if np.isnan(y.flat[0]) and np.isnan(y).all():
            return None
        if weights is not None and not np.any(weights):
            return None
        return self.bind(y, self.weights if weights is None else weights)

    def fit(self, y: Any, weights: Any, lams: Any) -> "Fit | _Blank":
        blank = _Blank(y.shape, self.axes)
        if (bound := self.bound(y, weights)) is None:
            return blank
        lam = self.lam if lams is None else np.squeeze(lams, self.axes)
        try:
            return self.fitter(*bound, lam, self.options)
        except Separated:
            return blank
        except ValueError:
            if determined(*bound, self.options.get("df")).any():
                raise
            return blank


@dataclass(frozen=True)
class _SharedSearch(Profile):
    """The score of one lam for all series. Each question is a pass over the chunks."""

    job: _Job
    y: Any
    weights: Any
    criterion: str
    settings: Settings
    history: tuple[Array, ...] = ()  # the lams near which it has been refined

    def _ask(self, question: Callable[[Any, Problem, Profile], Any], every: bool) -> list[Any]:
        answer = partial(_answer, self.job, self.history, NEEDS[self.criterion], question)
        chunks = per_chunk(answer, self.y, self.weights).to_delayed().ravel()
        # The range of lam depends on the weights alone.
        groups = [chunks] if every or self.weights is not None else [chunks[:1], chunks[1:]]
        for group in groups:
            answers = computed(*group, client=self.settings.probing.client)
            if given := [answer for answer in answers if answer is not None]:
                return given
        raise ValueError("no series of y has enough observed values to choose lam")

    @cached_property
    def _span(self) -> Span:
        spans = self._ask(lambda model, problem, profile: profile.span(), every=False)
        return replace(spans[0], low=min(s.low for s in spans), high=max(s.high for s in spans))

    def span(self) -> Span:
        return self._span

    def terms(self, lams: Array, needs: Collection[str]) -> Terms:
        raise NotImplementedError("only pooled scores leave the chunks")

    def refined(self, near: Array, needs: Collection[str]) -> "_SharedSearch | None":
        changes = self._ask(lambda *bound: bound[2].refined(near, needs) is not None, every=False)
        return replace(self, history=(*self.history, near)) if any(changes) else None

    def scores(self, points: Array) -> Array:
        means, counts = zip(*self._ask(partial(_score, self.criterion, points), True), strict=True)
        counted = [(mean, count) for mean, count in zip(means, counts, strict=True) if count]
        if not counted:
            return np.mean(means, axis=0)
        return np.sum([mean * (count / sum(counts)) for mean, count in counted], axis=0)

    def best(self) -> Choice:
        return by_score(self, self.settings, NEEDS[self.criterion], _SharedSearch.scores)

    def unflattened(self, choice: Choice) -> Choice:
        """What `flattening.unflattened` does in memory."""
        lam = float(choice.lam[0])
        sums = np.hstack(self._ask(partial(_lag_sums, lam), True)).sum(axis=1)
        if lam == 0 or not flattening.may_hide_signal(sums):
            return choice
        rival = _SharedSearch(self.job, self.y, self.weights, "gcv", self.settings).best()
        measures = np.hstack(self._ask(partial(_measure, lam), True))
        wins = flattening.is_far_better(rival.score, flattening.as_one_target(measures))
        return rival if wins[0] and rival.lam[0] < lam else choice


def _answer(
    job: _Job,
    refined: tuple[Array, ...],
    needs: Collection[str],
    question: Callable[[Any, Problem, Profile], Any],
    y: Any,
    weights: Any,
) -> Any:
    if (bound := job.bound(y, weights)) is None:
        return None
    model, data = bound
    try:
        problem = model._problem(data, Settings())
    except ValueError:
        if not (kept := determined(model, data)).any():
            return None
        model, data = restricted(model, data, kept)
        problem = model._problem(data, Settings())
    profile = problem.profile(needs)
    for lams in refined:
        profile = profile.refined(lams, needs) or profile
    return question(model, problem, profile)


def _score(criterion: str, points: Array, _: Any, problem: Problem, profile: Profile) -> Any:
    terms = profile.terms(np.exp(points), NEEDS[criterion])
    return pooled(criterion, score(criterion, terms, problem.n_observed, problem.n_unit))


def _lag_sums(lam: float, model: Any, problem: Problem, _: Profile) -> Array:
    return flattening.lag_sums(
        model._description, problem.data.values, problem.fitted(problem.solve(lam))
    )


def _measure(lam: float, model: Any, problem: Problem, _: Profile) -> Array:
    return flattening.measure(model._description, problem, lam)


def _plain(read: Callable[["Fit"], Any], fit: "Fit | _Blank") -> Array:
    if isinstance(fit, _Blank):
        return np.full(fit.shape, np.nan)
    return np.asarray(on_one_thread(read, fit))


def _one_each(
    read: Callable[["Fit"], Any], axes: tuple[int, ...], blank: Any, fit: "Fit | _Blank"
) -> Array:
    if isinstance(fit, _Blank):
        return np.expand_dims(np.full(np.delete(fit.shape, axes), blank), axes)
    return np.expand_dims(np.where(fit.empty, blank, _plain(read, fit)), axes)


def _resized(read: Callable[["Fit"], Any], axis: int, size: int, fit: "Fit | _Blank") -> Array:
    if isinstance(fit, _Blank):
        return np.full((*fit.shape[:axis], size, *fit.shape[axis + 1 :]), np.nan)
    return _plain(read, fit)


def _predicted(points: Array, deriv: int, is_stderr: bool, axis: int, fit: "Fit") -> Array:
    found = fit.predict(points, deriv, return_stderr=is_stderr)
    return np.moveaxis(found[1] if is_stderr else found, 0, axis)


def _counts(fit: "Fit | _Blank") -> dict[str, int]:
    return on_one_thread(lambda: fit.counts)


def _predictor(fit: "Fit | _Blank") -> "Predictor | None":
    return on_one_thread(fit.predictor)


def _totals(parts: list[dict[str, int]]) -> dict[str, int]:
    return {name: sum(part[name] for part in parts) for name in parts[0]}


class ChunkedFit:
    """The fits of many series in a dask array. Its arrays are lazy dask arrays.

    It has the attributes of a `Fit` that run over points or over series, with `df` as plain
    values. Compute those you need together, so that each chunk is fitted once.
    """

    _summarised: ClassVar = {"lam": "lam", "df": "df", "noise_var": "noise variance"}

    def __init__(
        self, fits: Any, axes: tuple[int, ...], labels: Labels, known: dict[str, Any]
    ) -> None:
        self._fits, self._axes, self._labels = fits, axes, labels
        vars(self).update(known)

    def _like_y(self, read: Callable[["Fit"], Any]) -> Any:
        meta = np.empty((0,) * self._fits.ndim)
        return self._labels.attach(self._fits.map_blocks(partial(_plain, read), meta=meta))

    def _along(self, read: Callable[["Fit"], Any], size: int) -> Any:
        """As `_like_y` without labels, for results of another size along the smoothed axis."""
        fits, axis = self._fits, self._axes[0]
        chunks = (*fits.chunks[:axis], (size,), *fits.chunks[axis + 1 :])
        each = partial(_resized, read, axis, size)
        return fits.map_blocks(each, chunks=chunks, meta=np.empty((0,) * fits.ndim))

    def _by_series(self, read: Callable[["Fit"], Any], blank: Any = np.nan) -> Any:
        fits, axes = self._fits, self._axes
        chunks = [(1,) if axis in axes else sizes for axis, sizes in enumerate(fits.chunks)]
        meta = np.empty((0,) * fits.ndim, type(blank))
        each = partial(_one_each, read, axes, blank)
        return fits.map_blocks(each, chunks=chunks, meta=meta).squeeze(axes)

    fitted = cached_property(lambda self: self._like_y(lambda fit: fit.fitted))
    linear_predictor = cached_property(lambda self: self._like_y(lambda fit: fit.linear_predictor))
    deviance = cached_property(lambda self: self._by_series(lambda fit: fit.deviance))
    residuals = cached_property(lambda self: self._like_y(lambda fit: fit.residuals))
    loo_residuals = cached_property(lambda self: self._like_y(lambda fit: fit.loo_residuals))
    one_sided = cached_property(lambda self: self._like_y(lambda fit: fit.one_sided))
    stderr = cached_property(lambda self: self._like_y(lambda fit: fit.stderr))
    lam = cached_property(lambda self: self._by_series(lambda fit: fit.lam))
    df = cached_property(lambda self: self._by_series(lambda fit: fit.df.value))
    score = cached_property(lambda self: self._by_series(lambda fit: fit.score))
    noise_var = cached_property(lambda self: self._by_series(lambda fit: fit.noise_var))
    at_boundary = cached_property(lambda self: self._by_series(lambda fit: fit.at_boundary, False))
    empty = cached_property(lambda self: self._by_series(lambda fit: False, True))

    @cached_property
    def counts(self) -> Any:
        """A delayed `Fit.counts`, for the whole array."""
        fits = self._fits.to_delayed(optimize_graph=False).ravel()
        return reduced(_counts, _totals, fits)

    def band(self, level: float = 0.95, *, prediction: bool = False) -> tuple[Any, Any]:
        """As `Fit.band`."""
        check_number(level, "level", 0, 1, strict=True)

        def edge(side: int) -> Any:
            return self._like_y(lambda fit: fit.band(level, prediction=prediction)[side])

        return edge(0), edge(1)

    def predict(self, new: Any, deriv: int = 0, *, return_stderr: bool = False) -> Any:
        """As `Fit.predict`, with the new points in place of those along the smoothed axis."""
        axis, points = self._axes[0], np.array(as_points(new), ndmin=1)
        labels = self._labels.at_points(axis, new) if self._labels.package else self._labels

        def lazy(is_stderr: bool) -> Any:
            each = partial(_predicted, points, deriv, is_stderr, axis)
            return labels.attach(self._along(each, len(points)))

        return (lazy(False), lazy(True)) if return_stderr else lazy(False)

    def predictor(self) -> "Predictor":
        """As `Fit.predictor`. This fits every chunk, and holds every fitted value in memory."""
        fits, axes, like_y = self._fits, self._axes, self.fitted
        each = reduced(_predictor, list, fits.to_delayed(optimize_graph=False).ravel())
        parts, lam, df, noise_var = computed(each, self.lam, self.df, self.noise_var)
        chunks = [sizes for axis, sizes in enumerate(fits.chunks) if axis not in axes]
        owners = np.arange(len(parts)).reshape(list(map(len, chunks)))
        for axis, sizes in enumerate(chunks):
            owners = np.repeat(owners, sizes, axis)
        places = group_equal(owners.ravel())[1]
        if not (found := [pair for pair in zip(parts, places, strict=True) if pair[0]]):
            raise ValueError("no series of y has enough observed values to be fitted")
        layout = Layout((0,), owners.shape, axes, Labels.of(like_y), all_axes(like_y))
        return found[0][0]._joined(found, layout, lam, Estimate.exact(df), noise_var)

    def save(self, path: Any) -> None:
        """As `Fit.save`."""
        self.predictor().save(path)

    def summary(self) -> str:
        """A few lines for a person to read. This fits every chunk."""
        *values, counts = computed(*(getattr(self, name) for name in self._summarised), self.counts)
        rows = dict(zip(self._summarised.values(), map(brief, values), strict=True))
        return summary_text(repr(self), rows, counts, [])

    def __repr__(self) -> str:
        return f"ChunkedFit(shape={self._fits.shape}, chunks={self._fits.npartitions})"


def _refuse_coupling(job: _Job, model: Any, searches: bool) -> None:
    """Refuse what would tie the series together, other than one lam along one axis."""
    options = job.options
    if isinstance(model.ar1, str):
        raise ValueError("for a dask array, give ar1 as a number: estimate it from a few series")
    if options.get("per_axis"):
        raise ValueError("for a dask array, give lam for each axis in place of per_axis")
    if searches and (options.get("robust") or len(job.axes) > 1 or not is_plain(options)):
        raise ValueError(
            "for a dask array, a robust fit, one over several axes, or one with a family or offset "
            "needs lam, df, cutoff or per_target=True"
        )


def smooth_chunks(
    bind: Bind,
    fitter: Fitter,
    y: Any,
    axes: tuple[int, ...],
    weights: Any,
    lam: Any,
    options: dict[str, Any],
) -> ChunkedFit:
    """`smooth` for a dask array. Only the search for a shared lam is computed here."""
    labels, y = Labels.of(y), whole_series(dask_array_in(y), axes)
    probing = ProbeOptions.read(client=options.get("client"), progress=options.get("progress"))
    job = _Job(bind, fitter, axes, weights, lam, options | {"client": None, "progress": False})
    own_weights = own_lams = None
    if weights is not None and len(np.shape(weights)) == y.ndim:
        own_weights, job = aligned(weights, y, y.chunks, "weights"), replace(job, weights=None)
    if np.ndim(lam) and not (isinstance(lam, tuple) and len(lam) == len(axes) > 1):
        chunks = [sizes for axis, sizes in enumerate(y.chunks) if axis not in axes]
        own_lams = aligned(lam, y, chunks, "lam")
        own_lams = own_lams[tuple(None if axis in axes else slice(None) for axis in range(y.ndim))]
        job = replace(job, lam=1.0)

    # One blank series brings out any bad argument now, and not when the result is computed.
    blank = np.full([size if axis in axes else 1 for axis, size in enumerate(y.shape)], 0.5)
    model, data = bind(
        blank, None if job.weights is None else np.nan_to_num(real_array(job.weights, "weights"))
    )
    is_free = lam is None and options.get("df") is None and options.get("cutoff") is None
    searches = is_free and not options.get("per_target")
    _refuse_coupling(job, model, searches)
    checks = {name: value for name, value in job.options.items() if name != "df"}
    if options["offset"] is not None:
        checks["offset"] = np.broadcast_to(0.0, np.shape(options["offset"]))
    lam_to_check = 1.0 if job.lam is None and options.get("cutoff") is None else job.lam
    trial = fitter(model, data, lam_to_check, checks)

    known: dict[str, Any] = {"criterion": trial.criterion}
    if searches:
        search = _SharedSearch(job, y, own_weights, trial.criterion, Settings(probing=probing))
        choice = search.best()
        if model._checks_flattening(options.get("criterion")):
            choice = search.unflattened(choice)
        job = replace(job, lam=float(choice.lam[0]))
        known |= {"lam": job.lam, "at_boundary": bool(choice.at_boundary[0])}
    elif own_lams is None and lam is not None:
        known |= {"lam": trial.lam, "at_boundary": False}
    return ChunkedFit(per_chunk(job.fit, y, own_weights, own_lams), axes, labels, known)
