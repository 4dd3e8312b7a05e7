"""The set-up of an additive model on one route: all that depends on the weights but not on lam."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import (
    CHUNK_ENTRIES,
    column_products,
    column_totals,
    least_positive,
    quotient,
    scale_by,
)
from mfshrink._devices.block import moved_like, to_device, to_host
from mfshrink._types import Array
from mfshrink.engines.description import LeastSquares
from mfshrink.linalg.eigenpairs import HEAVY
from mfshrink.linalg.rank import orthonormal_in_order
from mfshrink.operators.device_matrix import PortableMatrix
from mfshrink.operators.sparse_arrays import scaled_rows
from mfshrink.operators.sparse_matrix import SparseMatrix
from mfshrink.probing.probes import Probes
from mfshrink.structures.additive import routes
from mfshrink.structures.additive.blocks import Rotations
from mfshrink.structures.additive.cholesky import LEAST_ROOTED, LEAST_SHIFT
from mfshrink.structures.additive.coupling import Coupling
from mfshrink.structures.additive.design import AdditiveDesign
from mfshrink.structures.additive.near_copies import (
    NearCopies,
    Whitening,
    are_near_copies,
    gram_root,
)

# Of a column's squared length: what is left of it off the unpenalised columns. The second is for
# near copies, and takes in the rounding of data that were stored in single precision.
_ALIASED, _ALIASED_COPY = 1e-10, 1e-14


class Halving(NamedTuple):
    """For each penalty, a summary of the lams that would halve each of its coordinates alone."""

    least: Array
    median: Array
    most: Array
    total: Array


def _by_method(description: LeastSquares) -> dict[str, "System"]:
    return {}


class System:
    """G = X'WX over the design's coordinates, with its core and the rows that couple to it.

    Attributes
    ----------
    core_gram
        G over the core.
    coupling
        X'W times the core's columns, before any rotation, with the core's own rows empty.
    diagonal
        Of G; only roughly so for a large spline or an operator.
    residual_diagonal
        The same, off the unpenalised columns.
    unused
        The design's unused coordinates, and unpenalised ones that earlier ones span.
    has_root
        Whether `gram_root` may be used: the core is everything, and products are exact.
    least_shifts
        Below these, rounding would outweigh a penalty.
    """

    @classmethod
    def of(cls, description: LeastSquares, method: str) -> "System":
        """The system of a description, made once for each method."""
        known = description.set_up(_by_method)
        if method not in known:
            known[method] = cls(description.design, description.weights, method)
        return known[method]

    def __init__(self, design: AdditiveDesign, weights: Array | None, method: str) -> None:
        self.design, self.route = design, routes.choose(design, method)
        self.weights = weights = to_host(weights) if self.route.is_dual else weights
        (n, size), core = design.columns.shape, self.route.core
        self.n_observed = n if weights is None else int(np.count_nonzero(weights))
        self.total_weight = float(n if weights is None else weights.sum())
        self.core_rotations = Rotations(design.blocks, core)
        if self.route.is_dual:
            gram = design.columns.dense(core)
            self.core_columns = self.core_rotations.adjoint(gram.T).T
            gram = gram.T @ scale_by(gram, weights)
        else:
            gram, self.coupling = design.columns.cross_products(core, weights)
        self.core_gram = self.core_rotations.congruence(gram)
        sums, squares = design.columns.moments(weights) if len(core) < size else np.zeros((2, size))
        squares[core] = gram.diagonal()
        self.squares, self.diagonal = squares, design.rotations.variances(squares).copy()
        self._lengths = lengths = np.maximum(self.diagonal, 1e-300)
        self.has_root = self.route.is_whole and not design.columns.rounding
        self.diagonal[core] = self.core_gram.diagonal()
        centring = design.intercept * sums**2 / self.total_weight
        self.residual_diagonal = self.diagonal - centring * (self.diagonal == squares)
        self.near_copies = self._near_copies()
        self.least_shifts = (LEAST_ROOTED if self.has_root else LEAST_SHIFT) * self.diagonal
        if self.route.is_dual:  # which finds its own
            self.least_shifts[core] = 0
        elif copies := self.near_copies:
            self.least_shifts[core[copies.places]] = copies.least_shifts()
        self.unused = design.unused.copy()
        self._drop_aliased(lengths)
        self.residual_diagonal *= self.residual_diagonal > _ALIASED * lengths
        self.is_free = ~(design.is_penalised | self.unused)
        self.nullity = int(self.is_free.sum())
        self.halving = self._halving_lams(lengths)
        # Where the columns outnumber the rows, few directions hold all their length.
        crowding = np.count_nonzero(self.residual_diagonal) / self.n_observed
        self.typical = self.halving.median * max(1.0, crowding)

    def _near_copies(self) -> NearCopies:
        """Factors and the bends of curves are passed over: each is of one scale, as its lam is."""
        design, core = self.design, self.route.core
        is_open = ~design.unused & (self._lengths > 1e-290) & (not design.columns.rounding)
        is_long = np.zeros(design.size, bool)
        for block in design.blocks:
            is_open[block.columns] &= not block.is_orthogonal
            if (sizes := quotient(self.diagonal[block.columns], block.spectra.sum(axis=0))).any():
                is_long[block.columns] = sizes > HEAVY * least_positive(sizes)
        for term in design.curves:
            own = design.coordinates_of(term)
            is_open[own] &= ~design.is_penalised[own]
        places = np.flatnonzero(is_open[core])

        def of_noise() -> Array:
            signs = Probes(0, 0, 4, design.columns.device).signs(design.columns.shape[0])
            return to_host(design.adjoint(scale_by(signs, self.root_weights)))[core[places]]

        gram, own = self.core_gram[np.ix_(places, places)], core[places]
        places = places[are_near_copies(gram, self._lengths[own], is_long[own], of_noise)]
        return NearCopies(places, self._root(places, 2) if len(places) else np.empty((0, 0)))

    def _root(self, places: Array, passes: int) -> Array:
        own = self.route.core[places]

        def product(block: Array) -> Array:
            whole = np.zeros((self.design.size, block.shape[1]))
            whole[own] = block
            return to_host(self.gram(whole))[own]

        width = max(8, CHUNK_ENTRIES // max(self.design.columns.shape))
        return gram_root(
            self.core_gram[np.ix_(places, places)], self._lengths[own], product, width, passes
        )

    def _drop_aliased(self, lengths: Array) -> None:
        core, design, gram = self.route.core, self.design, self.core_gram
        is_free, lengths = ~(design.is_penalised | design.unused)[core], lengths[core]
        if copies := self.near_copies.among(is_free):  # their root can tell them apart for longer
            whitening = Whitening(copies, _ALIASED_COPY / _ALIASED * lengths, is_free)
            images = copies.root @ whitening.own.root
            gram, lengths[copies.places] = whitening.turned(gram, images.T @ images), 1
        free = np.flatnonzero(is_free)
        scale = lengths[free] ** -0.5
        rows = gram[free] * scale[:, None]
        basis = orthonormal_in_order(rows[:, free] * scale, _ALIASED)
        self.unused[core[free]] = basis.diagonal() == 0
        spanned = basis.T @ rows
        left = gram.diagonal() - column_products(spanned, spanned)
        self.residual_diagonal[core] = np.where(is_free, 0, left)
        self.residual_diagonal *= np.count_nonzero(basis.diagonal()) < self.n_observed

    def null_directions(self, among: Array | slice) -> tuple[Array, Array]:
        """Unpenalised moves of these coordinates that change no observed row, and their sizes.

        Each takes an aliased coordinate against the others. Its size is that column's in a row.
        """
        core, is_among = self.route.core, np.zeros(self.design.size, bool)
        is_among[among] = True
        if not (is_among & self.unused & ~self.design.unused).any():
            return np.empty((self.design.size, 0)), np.empty(0)
        own = np.flatnonzero((is_among & ~(self.design.is_penalised | self.design.unused))[core])
        lengths = np.sqrt(self._lengths[core[own]])
        gram = self.core_gram[np.ix_(own, own)] / np.outer(lengths, lengths)
        basis = orthonormal_in_order(gram, _ALIASED)
        aliased = np.flatnonzero((basis.diagonal() == 0) & self.unused[core[own]])
        moves = np.eye(len(own))[:, aliased] - basis @ (basis.T @ gram[:, aliased])
        directions = np.zeros((self.design.size, len(aliased)))
        directions[core[own]] = moves * lengths[aliased] / lengths[:, None]
        return directions, lengths[aliased] / np.sqrt(self.total_weight)

    def _halving_lams(self, lengths: Array) -> Halving:
        spectra, found = self.design.spectra, np.ones((4, self.design.spectra.shape[0]))
        apart = np.full(self.design.size, np.inf)
        if copies := self.near_copies:
            apart[self.route.core[copies.places]] = copies.distances()
        for j, row in enumerate(map(slice, spectra.indptr, spectra.indptr[1:])):
            own, values = spectra.indices[row], spectra.data[row]
            lams = (self.residual_diagonal[own] / values)[~self.unused[own]]
            lams = lams[lams > 0] if lams.any() else lengths[own] / values
            if len(lams) and (middle := np.partition(lams, half := len(lams) // 2)[half]) > 1e-290:
                found[:, j] = (
                    min(lams.min(), (apart[own] / values).min()),
                    middle,
                    lams.max(),
                    lams.sum(),
                )
        return Halving(*found)

    @cached_property
    def root_weights(self) -> Array | None:
        return None if self.weights is None else np.sqrt(self.weights)

    @cached_property
    def gram_root(self) -> Array:
        return self._root(np.arange(len(self.route.core)), 2 if self.near_copies else 1)

    @cached_property
    def factor_couplings(self) -> list[Coupling]:
        kind = self.core_rotations, not self.route.is_exact, self.design.columns.device
        return [Coupling(self.coupling[rows], *kind) for rows in self.route.factors]

    @cached_property
    def iterated(self) -> Array:
        """The coordinates that are neither in the core nor in an eliminated factor."""
        mask = np.ones(self.design.size, bool)
        mask[np.concatenate([self.route.core, *self.route.factors])] = False
        return np.flatnonzero(mask)

    @cached_property
    def iterated_coupling(self) -> tuple[SparseMatrix, Rotations]:
        """The `coupling` with the factors' rows empty too; and the iterated blocks' rotations."""
        design, is_iterated = self.design, np.bincount(self.iterated, minlength=self.design.size)
        rows = scaled_rows(sp.csr_array(self.coupling), is_iterated).copy()
        rows.eliminate_zeros()
        outside = [block for block in design.blocks if is_iterated[block.span.start]]
        return PortableMatrix(rows), Rotations(outside, np.arange(design.size))

    @cached_property
    def spline_grams(self) -> dict[int, Any]:
        """For each large spline outside the core, the sparse Gram matrix of its columns."""
        blocks, columns = enumerate(self.design.blocks), self.design.columns
        outside = (
            (i, b) for i, b in blocks if b.marginal_penalties and b.span.start in self.iterated
        )
        return {i: columns.sparse_gram(block.span, self.weights) for i, block in outside}

    @cached_property
    def row_grams(self) -> dict[int, Array]:
        """For the dual: ``W^(1/2) X P^-1 X' W^(1/2)`` for each lam outside the core."""
        design, grams = self.design, {}
        root = np.ones(design.columns.shape[0]) if self.weights is None else np.sqrt(self.weights)
        for j in range(design.spectra.shape[0]):
            spectrum = design.spectra[[j]].toarray()[0]
            spectrum[self.route.core], spectrum[self.unused] = 0, 0
            if spectrum.any():
                factors = np.divide(1, spectrum, out=np.zeros(design.size), where=spectrum > 0)
                grams[j] = design.columns.row_gram(factors) * np.outer(root, root)
        return grams

    def gram(self, block: Array) -> Array:
        rotations = self.design.rotations
        return rotations.adjoint(
            self.design.columns.gram(rotations.to_coefficients(block), self.weights)
        )


class Response:
    """Targets less their level, with the sums that every set of lams shares.

    They are kept on the design's device, if it has one, and so are the coordinates that fit them.
    """

    def __init__(self, system: System, y: Array, level: Array | None = None) -> None:
        self.system, self.values = system, to_device(y, system.design.columns.device)
        self.level = np.zeros(y.shape[1]) if level is None else level
        for _ in range(2 * system.design.intercept):  # again, for what rounding left of a large one
            level = column_totals(system.weights, self.values) / system.total_weight
            self.level, self.values = self.level + level, self.values - level
        weighted = scale_by(self.values, system.weights)
        self.rhs, self.total = (
            system.design.adjoint(weighted),
            column_products(weighted, self.values),
        )

    def target(self, place: int) -> "Response":
        return Response(self.system, self.values[:, place : place + 1], self.level[[place]])

    def fitted(self, coordinates: Array) -> Array:
        return self.system.design.values(coordinates) + self.level

    def rss(self, coordinates: Array) -> Array:
        residuals = self.values - self.system.design.values(moved_like(coordinates, self.values))
        return column_products(scale_by(residuals, self.system.weights), residuals)
