"""Falling back on the direct route where the iterative one fails."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from mfshrink.engines.problem import Problem, Settings, Wrapped
from mfshrink.errors import ConvergenceError, NoSuchRoute, RouteLimit
from mfshrink.linalg.cg import DEFAULT_MAX_ITER
from mfshrink.linalg.effort import OutOfSteps

Result = TypeVar("Result")

_LEAST_PATIENCE = {"auto": 2000, "iterative": 6000, "direct": 0}
_LATER_RESULTS = (
    "coef_variance",
    "df",
    "df_path",
    "terms",
    "near_zero",
    "loo_residuals",
    "prediction_variance",
    "variance",
)


def patience(problem: Problem) -> float | None:
    """The steps after which a search gives way to the direct route, if it may."""
    steps, settings = problem.steps_to_decompose(), problem.settings
    if steps is None or problem.exact or settings.is_limited:
        return None
    return max(2 * steps, _LEAST_PATIENCE[settings.method])


def rescued(
    job: Callable[[Settings], Result], settings: Settings, *, always: bool = False
) -> Result:
    """The job's result, by the direct route if it fails otherwise and that route exists.

    A user who limits the work or names a route gets the failure, the latter unless `always`.
    """
    try:
        return job(settings)
    except (ConvergenceError, RouteLimit) as failure:
        is_overruled = always and settings.method == "iterative" and not settings.is_limited
        if not (settings.may_fall_back or is_overruled):
            raise
        try:
            return job(replace(settings, method="direct"))
        except NoSuchRoute:
            if not isinstance(failure, OutOfSteps):
                raise failure from None
    # It gave way to a route that has turned the problem down. A `max_iter` keeps it from doing so.
    return job(replace(settings, max_iter=DEFAULT_MAX_ITER))


class Rescued(Wrapped):
    """An iterative problem, as a fit holds it: what is computed later is `rescued` too.

    That takes hundreds of solves, so `method` may be "direct" from the start.
    """

    def __init__(self, inner: Problem, bind: Callable[[Settings], Problem], method: str) -> None:
        super().__init__(inner)
        self._bind, self._method = bind, method

    def __getattr__(self, name: str) -> Any:
        return partial(self._ask, name) if name in _LATER_RESULTS else super().__getattr__(name)

    def _ask(self, name: str, *args: Any, **options: Any) -> Any:
        def job(settings: Settings) -> Any:
            problem = self._bind(settings) if settings.method == "direct" else self.inner
            return getattr(problem, name)(*args, **options)

        return rescued(job, replace(self.inner.settings, method=self._method))
