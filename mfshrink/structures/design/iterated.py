"""The smoothers of a large regression, which can hand over to its decomposition."""

from typing import Any

from mfshrink._types import Array
from mfshrink.engines.description import replaced
from mfshrink.linalg.cg import DEFAULT_MAX_ITER
from mfshrink.probing.handover import by_quicker_route
from mfshrink.structures.design.decomposed import DecomposedSmoother
from mfshrink.structures.design.direct_cost import products_to_decompose
from mfshrink.structures.design.smoother import RegressionSmoother

_FEWEST_STEPS = 10


class IteratedSmoother(RegressionSmoother):
    """Each product is an iteration of at most `max_iter` steps, if the user has set a limit."""

    max_iter: int | None

    @property
    def _may_hand_over(self) -> bool:
        return self.max_iter is None and self.regression.method == "auto"

    def _matmat(self, block: Any) -> Array:
        return by_quicker_route(lambda A: RegressionSmoother._matmat(A, block), self)

    def _rmatmat(self, block: Any) -> Array:
        return by_quicker_route(lambda A: RegressionSmoother._rmatmat(A, block), self)

    def directly(self) -> DecomposedSmoother | None:
        rescue = self.regression.rescue if self._may_hand_over else None
        return None if rescue is None else DecomposedSmoother(rescue, self.filter, self.lam)

    def hurried(self, n_products: int) -> "IteratedSmoother | None":
        steps = int(products_to_decompose(self.regression) / (2 * n_products))
        if not self._may_hand_over or steps >= DEFAULT_MAX_ITER:
            return self
        return None if steps < _FEWEST_STEPS else replaced(self, max_iter=steps)
