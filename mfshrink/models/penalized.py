"""Smoothing under the user's own quadratic penalty."""

from abc import abstractmethod
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._checks import finite_array
from mfshrink._types import Array, BlockMap
from mfshrink.engines.criteria import Terms
from mfshrink.engines.data import Data
from mfshrink.engines.iterative import PencilProblem
from mfshrink.engines.problem import Problem, Settings, Span
from mfshrink.engines.profile import Profile
from mfshrink.labels import by_name, square_axis
from mfshrink.linalg.preconditioners import users_preconditioner
from mfshrink.models.base import Model
from mfshrink.models.whittaker import MAX_ORDER, Whittaker
from mfshrink.observations import read_weights
from mfshrink.operators.penalties import dense_penalty, read_penalty
from mfshrink.probing.loop import Sampler
from mfshrink.probing.routes import TraceRequest
from mfshrink.structures.graph.dense import DensePenalty
from mfshrink.structures.graph.null_space import MAX_COUPLED, NullSpace, annihilates
from mfshrink.structures.graph.penalty import Penalty, as_penalty
from mfshrink.structures.graph.pencils import SignalPencil
from mfshrink.structures.graph.routes import SignalRegression, SmallPenaltyProblem, is_dense
from mfshrink.structures.graph.smoother import PenalizedSampler, PenalizedSmoother


class SignalModel(Model):
    """A signal under one penalty. The set-up for the model's own weights is kept between fits."""

    def __init__(self, size: int, matrix: Any, weights: Any) -> None:
        self.shape = (size,)
        self.weights, self._observations = read_weights(weights, self.shape, square_axis(matrix))
        self._without_gaps: dict[bool, SignalRegression | SignalPencil] = {}

    @abstractmethod
    def _is_small(self, method: str) -> bool:
        """Whether the signal is factorised as a dense matrix."""

    @abstractmethod
    def _regression(self, weights: Array | None) -> SignalRegression:
        """The set-up of a short signal."""

    @abstractmethod
    def _pencil(self, weights: Array | None) -> SignalPencil:
        """The set-up of a long one."""

    def _bind(self, data: Data, settings: Settings) -> Problem:
        weights, is_small = data.weights(self.weights), self._is_small(settings.method)
        kept = {} if data.has_gaps else self._without_gaps
        if (set_up := kept.get(is_small)) is None:
            kept[is_small] = set_up = (self._regression if is_small else self._pencil)(weights)
        if isinstance(set_up, SignalRegression):
            return SmallPenaltyProblem(set_up, data, settings)
        return PenalizedProblem(set_up, weights, data, settings)


class Penalized(SignalModel):
    """Minimises ``sum(w * (y - z)**2) + lam * z'Pz``, so that A = (W + lam P)^-1 W.

    Up to 400 points, or if P is a difference penalty along a chain, every result is exact. Other
    signals are solved by conjugate gradients.

    Parameters
    ----------
    P
        A symmetric positive semidefinite matrix (dense or sparse) or LinearOperator, or a vector
        for a diagonal one. For a difference matrix D, pass ``D.T @ D``.
    weights
        One precision per point. A zero weight, like NaN in y, marks a gap to fill.
    preconditioner
        An approximate inverse of ``W + lam P``, or a function from lam to one. By default it is
        the diagonal, a banded factor or algebraic multigrid, as suits P and lam.
    null_space
        Columns that span the null space of P. Only REML and an infinite lam need it, and only
        where they say that they could not find it.

    Examples
    --------
    >>> D = np.diff(np.eye(4), 2, axis=0)
    >>> Penalized(D.T @ D).fit([0, 1, np.nan, 3], lam=10).fitted.round(3) + 0
    array([0., 1., 2., 3.])
    """

    def __init__(
        self, P: Any, *, weights: Any = None, preconditioner: Any = None, null_space: Any = None
    ) -> None:
        penalty = read_penalty(P, None, "P")
        size = penalty.shape[0]
        super().__init__(size, P, weights)
        self._given = None
        if preconditioner is not None:
            self._given = partial(users_preconditioner, preconditioner, size=size)
        self._matrix = penalty
        if self._is_small("auto"):
            product: BlockMap = self._dense.matrix.__matmul__
            largest = self._dense.matrix.max()
        else:
            product, largest = self._penalty.apply, self._penalty.largest
        self._null_space = None
        if null_space is not None:
            basis = _read_basis(
                by_name(null_space, [square_axis(P)], "null_space", "row of P"), size
            )
            if not annihilates(product, basis, 1e3 * largest):
                raise ValueError(
                    "null_space must hold null vectors of P, but P @ null_space is not 0"
                )
            self._null_space = NullSpace(sp.csc_array(basis), True)

    @cached_property
    def _dense(self) -> DensePenalty:
        return DensePenalty.of_matrix(dense_penalty(self._matrix), "P")

    @cached_property
    def _penalty(self) -> Penalty:
        return as_penalty(self._matrix, keep_operator=self._given is not None)

    def _is_small(self, method: str) -> bool:
        # Iteration checks its answer against P itself, so it serves where a root of P is too rough.
        return is_dense(self.shape[0], method) and self._dense.is_accurate

    @cached_property
    def _chain(self) -> Whittaker | None:
        """The same model, if P is a difference penalty: its root keeps digits that P has lost."""
        if self._is_small("auto") or self._given or (stiffness := self._penalty.stiffness) is None:
            return None
        if (order := self.shape[0] - len(stiffness)) > MAX_ORDER:
            return None
        return Whittaker(self.shape, order=order, weights=self.weights, penalty=stiffness)

    def _bind(self, data: Data, settings: Settings) -> Problem:
        chain = None if settings.method == "iterative" else self._chain
        return chain._bind(data, settings) if chain else super()._bind(data, settings)

    def _regression(self, weights: Array | None) -> SignalRegression:
        return SignalRegression(self._dense, weights)

    def _pencil(self, weights: Array | None) -> SignalPencil:
        return SignalPencil(self._penalty, weights, self._given, self._null_space)


def _read_basis(columns: Any, size: int) -> Array:
    if np.ndim(columns) == 2 and (count := np.shape(columns)[1]) > MAX_COUPLED:
        raise ValueError(f"null_space may have at most {MAX_COUPLED} columns, not {count}")
    basis = finite_array(columns.toarray() if sp.issparse(columns) else columns, "null_space")
    if basis.ndim not in (1, 2) or len(basis) != size:
        raise ValueError(f"null_space must have {size} rows, not shape {basis.shape}")
    basis = basis[:, None] if basis.ndim == 1 else basis
    lengths = np.linalg.norm(basis, axis=0)
    basis, upper = np.linalg.qr(basis / np.where(lengths > 0, lengths, 1))
    if np.count_nonzero(np.abs(upper.diagonal()) > 1e-10) < len(lengths):
        raise ValueError("null_space must have independent columns")
    return np.ascontiguousarray(basis)


class PenalizedProblem(PencilProblem):
    """A long signal. The whole null space of P is sought only by a search for lam, or for REML."""

    pencil: SignalPencil

    def smoother(self, lam: float) -> PenalizedSmoother:
        settings = self.settings
        return PenalizedSmoother(self.pencil, lam, self.weights, settings.rtol, settings.max_iter)

    def _blank(self, lam: float) -> Profile:
        return self._basis(self.pencil if lam else self.pencil.completed)

    def refine(self, lams: Array, needs: Collection[str]) -> bool:
        self.pencil = self.pencil.completed
        return super().refine(lams, needs)

    def span(self) -> Span:
        span, basis = super().span(), self._profile()
        left = basis.terms(np.array([[span.high]]), ["df"]).df.item() - basis.pencil.n_unit
        is_limit = basis.pencil.knows_null_space and left < 1e-2
        return replace(span, above=np.inf if is_limit else span.high)

    def final_terms(self, lams: Array, needs: Collection[str]) -> Terms:
        if self._known is None and ("log_det" in needs or self.pencil.is_limit(lams.max())):
            # Start in the middle of the range, far below its generous end.
            return self._profile(needs).final_terms(lams, needs)
        return super().final_terms(lams, needs)

    def _path_sampler(self, lams: Array, request: TraceRequest) -> Sampler:
        return PenalizedSampler(self.pencil, lams, request, self.settings.max_iter)

    def _variance_at(self, lam: float) -> Array:
        return self.smoother(lam).variance(self.settings.probing)
