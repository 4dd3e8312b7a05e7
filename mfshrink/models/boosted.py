"""Any model, refitted to its own residuals."""

from functools import partial
from typing import Any

from mfshrink._types import Array
from mfshrink.engines.boosting import boosted
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Problem, Settings
from mfshrink.engines.smoothers.filters import Twicing
from mfshrink.models.base import Model


class Boosted(Model):
    """A model fitted `rounds` times, each time to what the earlier fits left.

    Where the model's smoother at lam is A, this one's is ``I - (I - A)^rounds``. More rounds
    shrink less, and the cut between what is kept and dropped gets steeper. Any number of rounds
    costs one Lanczos run at most. Coefficients and `predict` work wherever the model's do.

    Parameters
    ----------
    model
        A regression, series, grid or graph model.
    rounds
        At least 1. Two rounds are Tukey's twicing.

    Examples
    --------
    >>> ridge = Ridge([[1, 0, 1], [0, 1, 1]], intercept=False)
    >>> Boosted(ridge, rounds=2).fit([1, 2], lam=1).coef.round(5)
    array([0.09375, 0.84375, 0.9375 ])
    """

    model: Model
    rounds: int

    def __init__(self, model: Model, rounds: int = 2) -> None:
        if not isinstance(model, Model):
            raise TypeError(
                f"model must be a model such as Ridge(X), not {type(model).__name__}: for a "
                "smoother or a matrix, use twice(A, rounds)"
            )
        self.rounds = Twicing(rounds).degree
        if isinstance(model, Boosted):
            self.rounds *= model.rounds
            model = model.model
        self.model, self.shape = model, model.shape
        self._fills_gaps, self._observations = model._fills_gaps, model._observations
        self._device = model._device
        self._filtered = model if self.rounds == 1 else model._boosted(self.rounds)
        self._misled = (self._filtered or model)._misled

    @property
    def regression(self) -> Any:
        """The set-up of a boosted regression."""
        return self.model.regression  # type: ignore[attr-defined]

    @property
    def weights(self) -> Array | None:
        return self.model.weights

    def _read(self, y: Any) -> Data:
        return self.model._read(y)

    def _with_axis_factors(self, factors: tuple[float, ...]) -> Model:
        return Boosted(self.model._with_axis_factors(factors), self.rounds)

    def _for_search(self, data: Data) -> Model:
        base = self.model._for_search(data)
        is_shared = base.weights is None or base.weights.ndim == 1
        return Boosted(base, self.rounds) if base is not self.model and is_shared else self

    def _for_gaps(self, data: Data) -> Model:
        base = self.model._for_gaps(data)
        return self if base is self.model else Boosted(base, self.rounds)

    def _search_method(self, criterion: str) -> str:
        return "auto" if self._filtered is None else self._filtered._search_method(criterion)

    def _may_interpolate(self, n_observed: Any) -> bool:
        return self._filtered is None or self._filtered._may_interpolate(n_observed)

    def _bind(self, data: Data, settings: Settings) -> Problem:
        if self._filtered is not None:
            return self._filtered._bind(data, settings)
        base = self.model._bind(data, settings)
        return base.mapped(partial(boosted, rounds=self.rounds, bind=self.model._bind))

    def __repr__(self) -> str:
        return f"Boosted({self.model!r}, rounds={self.rounds})"
