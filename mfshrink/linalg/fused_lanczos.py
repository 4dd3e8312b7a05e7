"""Lanczos on one vector and a large sparse matrix, whose speed is that of the memory."""

import numpy as np

from mfshrink._arrays import quotient, zeros_like
from mfshrink._kernels.arguments import NOTHING, frozen
from mfshrink._types import Array
from mfshrink.linalg.lanczos import Lanczos
from mfshrink.operators.base import StoredOperator


class FusedLanczos(Lanczos):
    """A step takes two passes in place of five, or of seven if A is scaled to a unit diagonal.

    Its two vectors are overwritten in turn, and are left at their own lengths. So it gives the
    matrix T alone, and cannot be copied.
    """

    def __init__(self, operator: StoredOperator, is_scaled: bool, start: Array) -> None:
        super().__init__(operator.apply, start)
        self._rows, self._previous = operator.rows, zeros_like(start)
        self._weights = frozen(operator.diagonal) if is_scaled else NOTHING
        if is_scaled:  # inv(D) A is similar to the scaled matrix
            self.upcoming /= np.sqrt(self._weights)[:, None]
        self._reciprocals = np.ones(2)  # of the lengths of the upcoming and the previous vector

    def _step(self) -> tuple[Array, Array, Array]:
        from mfshrink._kernels.recurrence import recur, subtract

        basis, image, own = self.upcoming, self._previous, self._reciprocals[0]
        factors = self._reciprocals * np.append(1.0, -self._coupling)
        diagonal = own * recur(self._rows, self._weights, basis, image, factors)
        length = np.sqrt(subtract(self._weights, basis, image, own * diagonal[0]))
        self._couple(diagonal, length)
        self._reciprocals = np.append(quotient(1.0, self._coupling), own)
        self._previous, self.upcoming = basis, image
        self.degree += 1
        return diagonal, self._coupling, length
