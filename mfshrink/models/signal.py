"""What the models of a signal under one penalty share."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Self

from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.engines.description import LeastSquares
from mfshrink.engines.problem import Problem, Settings
from mfshrink.models.base import Model


class SignalModel(Model):
    """A description, and the function that chooses its route."""

    def __init__(
        self,
        shape: tuple[int, ...],
        description: LeastSquares,
        choose: Callable[[LeastSquares, Data, Settings], Problem],
    ) -> None:
        self.shape, self._description, self._choose_route = shape, description, choose

    @property
    def weights(self) -> Array | None:
        """The flat weights, or None."""
        return self._description.weights

    def _bind(self, data: Data, settings: Settings) -> Problem:
        return self._choose_route(
            self._description.reweighted(data.weights(self.weights)), data, settings
        )

    def _with_axis_factors(self, factors: tuple[float, ...]) -> Self:
        model, (penalty,) = copy(self), self._description.penalties
        model._description = replace(self._description, penalties=(penalty.with_factors(factors),))
        return model
