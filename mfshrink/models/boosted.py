"""Any model, refitted to its own residuals."""

from copy import copy

from mfshrink.models.base import Model
from mfshrink.models.data import Data
from mfshrink.models.filtered import FilteredModel
from mfshrink.models.problem import Problem, Settings
from mfshrink.models.ridge import Ridge
from mfshrink.smoothers.filters import RIDGE, Twicing


class Boosted(Model):
    """`model` fitted `rounds` times, each time to what the earlier fits left."""

    def __init__(self, model: Model, rounds: int = 2) -> None:
        self.model, self.rounds, self.shape = model, rounds, model.shape
        self._fills_gaps, self._row_labels = model._fills_gaps, model._row_labels
        if isinstance(model, Ridge):
            model = FilteredModel(model.regression, RIDGE)
        assert isinstance(model, FilteredModel)
        self._filtered = copy(model)
        self._filtered.filter = Twicing(rounds).of(model.filter)

    def _bind(self, data: Data, settings: Settings) -> Problem:
        return self._filtered._bind(data, settings)
