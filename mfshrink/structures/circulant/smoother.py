"""The iterative smoother of a circulant penalty."""

from mfshrink.engines.smoothers.pencil import PencilSmoother
from mfshrink.structures.circulant.pencil import CirculantPencil


class CirculantSmoother(PencilSmoother):
    """``(W + lam P)^-1 W`` for a grid or a wide stencil, by conjugate gradients."""

    pencil: CirculantPencil

    def _stiffness(self) -> float:
        return super()._stiffness() * self.pencil.penalty_diagonal[0]
