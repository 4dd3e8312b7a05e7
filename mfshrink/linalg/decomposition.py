"""The exact route: a singular value decomposition of a design with one small side.

It goes through the Gram matrix of the small side, so the design is never made dense.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np
from scipy.linalg import solve_triangular

from mfshrink._arrays import EPS, resident_products, resident_totals, scale_by, spans, unit_columns
from mfshrink._blocks import unit_block
from mfshrink._devices.block import beside, to_device
from mfshrink._devices.device import Device
from mfshrink._types import Array
from mfshrink.linalg.eigenpairs import HEAVY, eigenpairs, in_chunks, penalised_pairs
from mfshrink.linalg.limits import MAX_DENSE_ENTRIES
from mfshrink.linalg.rank import BESIDES_INTERCEPT, require_determined
from mfshrink.operators.base import BlockOperator, FromProducts
from mfshrink.operators.columns import design_columns
from mfshrink.operators.design import Design, less_outer
from mfshrink.parallel.threads import lapack_threads

_STEEP = 1e12  # a ratio of eigenvalues over which one refinement is not enough


class Decomposition(ABC):
    """D L = U, where U has orthonormal columns and L' P L = diag(1 / eigenvalues).

    For the identity penalty P, U holds the left singular vectors, and L the right ones divided by
    the singular values. A fit keeps a share of each coordinate in U. Eigenvalues are positive and
    in falling order; infinite ones are unpenalised. One of U and L is stored.
    """

    def __init__(
        self, design: BlockOperator, eigenvalues: Array, stored: Array, spread: float
    ) -> None:
        self.design, self.eigenvalues, self._stored = design, eigenvalues, stored
        # The side that is not stored loses digits in proportion; refinement brings them back.
        self._refinements = 0 if spread < 1e4 else 1 if spread < _STEEP else 3

    @property
    def rank(self) -> int:
        return len(self.eigenvalues)

    @abstractmethod
    def project(self, whitened: Array) -> Array:
        """U' @ whitened."""

    @abstractmethod
    def expand(self, coordinates: Array) -> Array:
        """U @ coordinates."""

    @abstractmethod
    def lift(self, coordinates: Array) -> Array:
        """L @ coordinates: the coefficients of least penalty that give U @ coordinates."""

    @abstractmethod
    def lift_adjoint(self, block: Array) -> Array:
        """L' @ block."""

    def lifted(self, group: slice, device: Device | None = None) -> Array:
        """Some columns of L, as a new array."""
        return self.lift(unit_block(self.rank, group, device))

    def _expanded(self, group: slice) -> Array:
        """Some columns of U, which may be on the design's device."""
        return self.expand(unit_columns(self.rank, group))

    @cached_property
    def _whole_left(self) -> Array:
        return self._expanded(slice(0, self.rank))

    def left_vectors(self) -> Iterator[tuple[slice, Array]]:
        """The columns of U, a group at a time, with their positions."""
        if self.design.shape[0] * self.rank <= MAX_DENSE_ENTRIES:
            yield slice(None), self._whole_left
            return
        for group in spans(self.rank, MAX_DENSE_ENTRIES // 4 // self.design.shape[0]):
            yield group, self._expanded(group)


class _ByColumns(Decomposition):
    """L is stored."""

    design: Design

    def project(self, whitened: Array) -> Array:
        coordinates = self.lift_adjoint(self.design.apply_adjoint(whitened))
        for _ in range(self._refinements):
            missed = whitened - self.expand(coordinates)
            coordinates += self.lift_adjoint(self.design.apply_adjoint(missed))
        return coordinates

    def expand(self, coordinates: Array) -> Array:
        return self.design.apply(self.lift(coordinates))

    def lift(self, coordinates: Array) -> Array:
        return beside(self._stored, coordinates) @ coordinates

    def lift_adjoint(self, block: Array) -> Array:
        return beside(self._stored, block).T @ block

    def lifted(self, group: slice, device: Device | None = None) -> Array:
        return to_device(self._stored[:, group].copy(), device)

    def _expanded(self, group: slice) -> Array:
        design = self.design
        vectors = design.apply(self.lifted(group, design.device))
        if self._refinements < 2:
            return vectors
        # A row that strong directions alone fit has a tiny residual. The weak ones' rounding would
        # drown it, so that is taken out where it lies along a stronger one, or the intercept.
        is_stronger = np.arange(self.rank)[:, None] < np.arange(self.rank)[group]
        overlaps = self.lift_adjoint(design.apply_adjoint(vectors))
        vectors -= self.expand(overlaps * beside(is_stronger, overlaps))
        return _off_intercept(design, vectors)


class _ByRows(Decomposition):
    """U is stored."""

    def project(self, whitened: Array) -> Array:
        return beside(self._stored, whitened).T @ whitened

    def expand(self, coordinates: Array) -> Array:
        return beside(self._stored, coordinates) @ coordinates

    def _expanded(self, group: slice) -> Array:
        return self._stored[:, group]

    def _rough_lift(self, coordinates: Array) -> Array:
        return self.design.apply_adjoint(
            self.expand(coordinates / beside(self.eigenvalues, coordinates)[:, None])
        )

    def _missed(self, coordinates: Array, coef: Array) -> Array:
        """Without mere rounding: lifted along a weak direction, it would swamp a strong one."""
        missed = coordinates - self.project(self.design.apply(coef))
        missed *= np.abs(missed) > 16 * EPS * np.abs(coordinates).max(axis=0)
        if self._refinements > 1:  # heavy columns may cancel, which random signs prevent
            signs = np.random.default_rng(0).choice([-1.0, 1.0], len(coef))
            terms = self.design.apply(scale_by(coef, signs))
            missed *= missed**2 > (32 * EPS) ** 2 * resident_products(terms, terms) / len(terms)
        return missed

    def lift(self, coordinates: Array) -> Array:
        coef, mu = self._rough_lift(coordinates), self.eigenvalues
        for _ in range(self._refinements):
            coef += self._rough_lift(self._missed(coordinates, coef))
        if self._refinements > 1:  # mending a weak direction spoils the strong ones again
            missed = self._missed(coordinates, coef)
            coef += self._rough_lift(scale_by(missed, 1.0 * (mu > mu[0] / _STEEP)))
        return coef

    def _rough_lift_adjoint(self, block: Array) -> Array:
        return self.project(self.design.apply(block)) / beside(self.eigenvalues, block)[:, None]

    def lift_adjoint(self, block: Array) -> Array:
        found = self._rough_lift_adjoint(block)
        for _ in range(self._refinements):
            found += self._rough_lift_adjoint(block - self.design.apply_adjoint(self.expand(found)))
        return found


class _BesideFree(_ByRows):
    """Unpenalised columns F, and the decomposition of what their least-squares fit leaves of the
    others (Frisch and Waugh, 1933). ``F @ inverse`` is the orthonormal `basis`.
    """

    def __init__(
        self, design: Design, free: Array, basis: Array, inverse: Array, rest: Decomposition
    ) -> None:
        mu = np.concatenate([np.full(len(free), np.inf), rest.eigenvalues])
        super().__init__(design, mu, np.hstack([basis, rest._stored]), 1.0)
        self._free, self._inverse, self._rest = free, inverse, rest
        self._overlap = in_chunks(
            lambda part: rest.lift_adjoint(design.apply_adjoint(part)), basis, design.shape[1]
        )

    def lift(self, coordinates: Array) -> Array:
        own, others = coordinates[: len(self._free)], coordinates[len(self._free) :]
        coef = self._rest.lift(others)
        coef[self._free] = self._inverse @ (own - self._overlap.T @ others)
        return coef

    def lift_adjoint(self, block: Array) -> Array:
        own = self._inverse.T @ block[self._free]
        return np.vstack([own, self._rest.lift_adjoint(block) - self._overlap @ own])


class _Joined(_ByRows):
    """A `few` heavy or free columns, beside the decomposition by rows of all the others.

    That leaves a small design, whose columns keep their own scales.
    """

    def __init__(self, design: Design, norms: Array, few: Array, is_free: Array) -> None:
        others, is_centred = _without(design, few), int(design.is_centred)
        mu, vectors = _row_pairs(others)
        self._few, self._rest = few, _ByRows(others, mu, vectors, _spread(mu))
        columns = design_columns(design, design.matrix, few).apply(np.eye(len(few)))
        small = np.hstack([columns, vectors * np.sqrt(mu)])
        norms = np.append(norms[few], np.full(len(mu), 100 * mu.max(initial=0)))
        operator = FromProducts(small.shape, small.__matmul__, small.T.__matmul__)
        penalty, rank = np.append(~is_free[few], np.ones(len(mu))), len(small) - is_centred
        values, lift = penalised_pairs(operator, small.T @ small, norms, penalty, rank)
        basis, upper = np.linalg.qr(small @ lift)
        with lapack_threads(len(upper) ** 3 / 3):
            self._lift = solve_triangular(upper, lift.T, "T").T
        self._lift[len(few) :] *= np.sqrt(mu)[:, None]
        super().__init__(design, values, basis, 1.0)

    def lift(self, coordinates: Array) -> Array:
        both = beside(self._lift, coordinates) @ coordinates
        coef = self._rest.lift(both[len(self._few) :])
        coef[self._few] = both[: len(self._few)]
        return coef

    def lift_adjoint(self, block: Array) -> Array:
        both = np.vstack([block[self._few], self._rest.lift_adjoint(block)])
        return beside(self._lift, both).T @ both


def _row_gram(design: Design) -> tuple[Array, Array]:
    """DD', and each row's sum of squares with the means taken out of it, which set its rounding."""
    gram = design.transposed().formed_gram
    means = np.zeros((design.shape[1], 1)) if design.right is None else design.right[:, None]
    centre = (scale_by(means, design.column_scale) ** 2).sum()
    weights = 1 if design.weights is None else design.weights
    return gram, np.abs(gram.diagonal()) + centre * weights


def _off_intercept(design: Design, vectors: Array) -> Array:
    """Columns of U, which this overwrites, less the rounding that lies along the intercept."""
    if not design.is_centred:
        return vectors
    total = design.shape[0] if design.weights is None else float(design.weights.sum())
    root = design.row_scale
    return less_outer(vectors, root, resident_totals(root, vectors) / total)


def _row_pairs(design: Design) -> tuple[Array, Array]:
    """Centring ties the rows together, so one of their eigenvalues is 0."""
    mu, vectors = eigenpairs(design.transposed(), *_row_gram(design), int(design.is_centred))
    return mu, _off_intercept(design, vectors)


def decompose(
    design: Design, uncentred_norms: Array, penalty: Array | None = None
) -> Decomposition:
    """The decomposition under a penalty: the identity, a dense matrix, or a vector of 0 and 1.

    `uncentred_norms` are D's before centring.
    """
    is_wide = design.shape[1] > design.shape[0]
    if is_wide and (penalty is None or penalty.ndim == 1):
        is_free = np.zeros(design.shape[1], bool) if penalty is None else penalty == 0
        if (is_heavy := _are_heavy(uncentred_norms, design.shape[0])).any():
            return _Joined(design, uncentred_norms, np.flatnonzero(is_heavy | is_free), is_free)
        if penalty is not None:
            return _beside_free(design, penalty)
    if penalty is not None:
        rank = design.shape[0] - design.is_centred
        mu, lift = penalised_pairs(design, design.formed_gram, uncentred_norms, penalty, rank)
        cancelled = np.max(uncentred_norms @ lift**2, initial=1e4)
        return _ByColumns(design, mu, lift, max(cancelled, _spread(mu[mu < np.inf])))
    if is_wide:
        mu, vectors = _row_pairs(design)
    else:
        mu, vectors = eigenpairs(design, design.formed_gram, uncentred_norms)
    return from_eigenpairs(design, mu, vectors, of_rows=is_wide)


def _are_heavy(norms: Array, n_rows: int) -> Array:
    """Beside the lower quartile. So many that they could span the rows count as none."""
    is_heavy = norms > HEAVY * np.quantile(norms[norms > 0], 0.25) if norms.any() else norms > 0
    return is_heavy & (is_heavy.sum() <= n_rows)


def _without(design: Design, columns: Array) -> Design:
    scale = np.ones(design.shape[1]) if design.column_scale is None else design.column_scale.copy()
    scale[columns] = 0
    return Design(design.matrix, design.row_scale, scale, None, design.right, design.is_centred)


def _off(basis: Array, block: Array) -> Array:
    basis = beside(basis, block)
    return block - basis @ (basis.T @ block)


def _left_of(basis: Array, design: Design, coef: Array) -> Array:
    return _off(basis, design.apply(coef))


def _left_of_adjoint(basis: Array, design: Design, block: Array) -> Array:
    return design.apply_adjoint(_off(basis, block))


def _beside_free(design: Design, penalised: Array) -> Decomposition:
    """For a wide design with unpenalised columns, at the cost of one without."""
    free = np.flatnonzero(penalised == 0)
    require_determined(len(free), min(len(free), design.shape[0]), BESIDES_INTERCEPT)
    columns = design_columns(design, design.matrix, free).apply(np.eye(len(free)))
    basis, inverse = _least_squares(columns, np.linalg.norm(columns, axis=0))
    gram, squares = _row_gram(others := _without(design, free))
    # The projection spreads the rounding of what it takes out over the rows that it touches.
    squares += (basis**2).sum(axis=1) * np.abs(np.vdot(basis, gram @ basis))
    products = (partial(product, basis, others) for product in (_left_of, _left_of_adjoint))
    left = FromProducts(design.shape, *products)
    left.device = design.device
    gram, n_null = _off(basis, _off(basis, gram).T), len(free) + design.is_centred
    mu, vectors = eigenpairs(left.T, gram, squares, n_null)
    return _BesideFree(design, free, basis, inverse, _ByRows(left, mu, vectors, _spread(mu)))


def _least_squares(columns: Array, lengths: Array) -> tuple[Array, Array]:
    """An orthonormal basis of the unpenalised columns, and the coefficients that give it."""
    basis, singular, right = np.linalg.svd(columns / np.where(lengths > 0, lengths, 1), False)
    require_determined(columns.shape[1], int(np.count_nonzero(singular > 1e-9)), BESIDES_INTERCEPT)
    return basis, right.T / singular / lengths[:, None]


def from_eigenpairs(design: Design, mu: Array, vectors: Array, *, of_rows: bool) -> Decomposition:
    """The part of the decomposition that some eigenpairs of D'D, or `of_rows` of DD', give."""
    if of_rows:
        return _ByRows(design, mu, vectors, _spread(mu))
    return _ByColumns(design, mu, vectors / np.sqrt(mu), _spread(mu))


def _spread(mu: Array) -> float:
    return mu[0] / mu[-1] if mu.size else 1.0
