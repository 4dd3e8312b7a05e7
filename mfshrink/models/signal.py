"""What the models of a signal under one penalty share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np

from mfshrink._types import Array
from mfshrink.engines.data import Data
from mfshrink.engines.description import LeastSquares, replaced
from mfshrink.engines.problem import Problem, Settings
from mfshrink.fitting.axis_reml import AxisModes, reml_axis_factors
from mfshrink.models.base import Model

_NO_NOISE = (
    "no noise could be told from the signal, so the fit repeats y and its bands have no width: "
    "if there is some, give lam or df"
)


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
        description = self._description
        if not self._binds_uneven_gaps:
            description = description.reweighted(data.weights(self.weights))
        return self._choose_route(description, data, settings)

    def _with(self, **changes: Any) -> Self:
        """The same model with other fields of its description."""
        return replaced(self, _description=replace(self._description, **changes))

    def _remarks(self, fit: Any) -> list[str]:
        is_copy = np.any(fit._at_boundary & (np.asarray(fit._lam) == 0))
        return [_NO_NOISE] * bool(is_copy)

    def _under(self, weights: Array, last: Any) -> Self:
        return self._with(weights=weights if weights.shape[1] > 1 else weights[:, 0])

    def _with_axis_factors(self, factors: tuple[float, ...]) -> Self:
        (penalty,) = self._description.penalties
        return self._with(penalties=(penalty.with_factors(factors),))

    def _axis_modes(self) -> AxisModes | None:
        """The modes that make each axis's penalty diagonal, if they are cheap."""
        return None

    def _choose_axis_factors(
        self, data: Data, settings: Settings, criterion: str
    ) -> tuple[float, ...]:
        if criterion != "reml" or data.gaps_differ or (modes := self._axis_modes()) is None:
            return super()._choose_axis_factors(data, settings, criterion)
        data = data.moderated()
        return reml_axis_factors(
            lambda f: self._with_axis_factors(f)._problem(data, settings), modes
        )
