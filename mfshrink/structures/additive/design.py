"""The design of an additive model, and how its coordinates become the terms' coefficients."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._devices.block import beside, moved_to
from mfshrink._devices.device import Device
from mfshrink._types import Array
from mfshrink.labels import Axis
from mfshrink.operators.matrix import Matrix
from mfshrink.structures.additive.blocks import Block, Rotations
from mfshrink.structures.additive.columns import Columns
from mfshrink.structures.additive.formula import Basis, split_coefficients
from mfshrink.structures.additive.table import Table

LINES = "(lines)"  # the name of the lam that the curves' straight lines may share


@dataclass(frozen=True, eq=False)
class Placement:
    """Where a basis lies in the design, and how its columns there differ from its own.

    Attributes
    ----------
    columns
        Those of the design.
    shifts
        What has been subtracted from each column.
    means
        For a curve that is to sum to zero over the data, the mean of each column.
    null_columns, null_vectors
        A large term's unpenalised part has columns of its own, so that the dense factor can hold
        it. These are they, and the map from their coefficients to the term's.
    """

    columns: slice
    shifts: Array | None = None
    means: Array | None = None
    null_columns: slice = field(default_factory=lambda: slice(0, 0))
    null_vectors: Callable[[Array], Array] | None = None


@dataclass(frozen=True, eq=False)
class PlacedTerm:
    """A term: the number of its basis, which of its coefficients, and which of the lams.

    `unseen` is its basis's for the design's own rows: one of weight 0 may hold a new level.
    """

    name: Any
    basis: int
    lams: range
    coefficients: Any = field(default_factory=lambda: slice(None))
    unseen: Array | float = 0.0


@dataclass(frozen=True)
class Readout:
    """Linear functions R of the coordinates, whose values or variances are wanted.

    `squares` gives the diagonal of ``R diag(d) R'``, for a d that is 0 wherever a block rotates.
    `apply` takes its blocks on the `device`.
    """

    apply: Callable[[Array], Array]
    squares: Callable[[Array], Array]
    device: Device | None = None

    def __call__(self, block: Array) -> Array:
        return self.apply(moved_to(block, self.device))


@dataclass(frozen=True, eq=False)
class AdditiveDesign:
    """The intercept, if there is one, is the first column. Lams are numbered block by block.

    `lines`, if there is one, is the last block. It penalises coordinates that curves leave free.
    """

    columns: Columns
    blocks: tuple[Block, ...]
    bases: tuple[Basis, ...]
    placements: tuple[Placement, ...]
    terms: tuple[PlacedTerm, ...]
    intercept: bool
    is_one_matrix: bool = False
    lines: Block | None = None
    allows_dual: bool = True

    @property
    def size(self) -> int:
        return self.columns.shape[1]

    @cached_property
    def rotations(self) -> Rotations:
        return Rotations(self.blocks, np.arange(self.size))

    @cached_property
    def spectra(self) -> sp.csr_array:
        """The diagonal of each penalty: (lams, size)."""
        rows = [
            (block.columns[row > 0], row[row > 0]) for block in self.blocks for row in block.spectra
        ]
        indices, values = (np.concatenate([[], *(row[i] for row in rows)]) for i in (0, 1))
        starts = np.cumsum([0, *(len(row[0]) for row in rows)])
        return sp.csr_array((values, indices.astype(np.intp), starts), (len(rows), self.size))

    @cached_property
    def block_lams(self) -> list[slice]:
        """The numbers of each block's lams."""
        ends = np.cumsum([0, *(len(block.spectra) for block in self.blocks)]).tolist()
        return list(map(slice, ends, ends[1:]))

    @cached_property
    def named_lams(self) -> dict[Any, range]:
        """The numbers of the lams, by the names that a user knows."""
        named, count = {t.name: t.lams for t in self.terms if t.lams}, self.spectra.shape[0]
        return named | ({LINES: range(count - 1, count)} if self.lines else {})

    @property
    def curves(self) -> list[PlacedTerm]:
        """The terms that are curves or surfaces."""
        return [t for t in self.terms if self.bases[t.basis].kind in ("smooth", "tensor")]

    @cached_property
    def unused(self) -> Array:
        mask = np.zeros(self.size, bool)
        for block in self.blocks:
            mask[block.columns] = block.unused
        return mask

    @cached_property
    def is_penalised(self) -> Array:
        return (np.bincount(self.spectra.indices, minlength=self.size) > 0) & ~self.unused

    @cached_property
    def coefficient_columns(self) -> Array:
        """The column of the design behind each coefficient."""
        return np.r_[tuple(placement.columns for placement in self.placements)].astype(np.intp)

    @cached_property
    def _own_coefficients(self) -> list[slice]:
        return split_coefficients(self.bases)

    def coefficients_of(self, term: PlacedTerm) -> Array:
        """The places of a term's coefficients among them all."""
        own = self._own_coefficients[term.basis]
        return np.arange(own.start, own.stop)[term.coefficients]

    def coordinates_of(self, term: PlacedTerm) -> Array:
        own = self.coefficient_columns[self.coefficients_of(term)]
        return np.r_[own, self.placements[term.basis].null_columns].astype(np.intp)

    @cached_property
    def labels(self) -> Axis | None:
        """Of the coefficients: (term, label) pairs, unless a user's matrix is the whole design."""
        if self.is_one_matrix:
            return self.bases[0].axis  # type: ignore[union-attr]
        return Axis.named([(basis.name, label) for basis in self.bases for label in basis.labels()])

    @cached_property
    def predictor_coordinates(self) -> Array:
        """A coordinate for each coefficient: its own, or the mode of a spline with that number."""
        places, starts = (
            self.coefficient_columns.copy(),
            {p.columns.start: p for p in self.placements},
        )
        for block in filter(lambda block: block.marginal_penalties, self.blocks):
            is_null = np.isin(places, block.columns[~block.spectra.any(axis=0)])
            places[is_null] = np.r_[starts[block.span.start].null_columns]
        return places

    def values(self, coordinates: Array) -> Array:
        return self.columns.product(self.rotations.to_coefficients(coordinates))

    def adjoint(self, block: Array) -> Array:
        return self.rotations.adjoint(self.columns.adjoint_product(block))

    def coefficients(self, coordinates: Array) -> tuple[Array, Array]:
        """The intercept, and the coefficients of the bases in order."""
        raw = self.rotations.to_coefficients(coordinates)
        intercept, parts = raw[0] * self.intercept, []
        for placement in self.placements:
            coef = raw[placement.columns]
            if placement.null_vectors is not None:
                coef = coef + placement.null_vectors(raw[placement.null_columns])
            if placement.means is not None:  # B-splines sum to 1
                level = placement.means @ coef
                coef, intercept = coef - level, intercept + level
            if placement.shifts is not None:
                intercept = intercept - beside(placement.shifts, coef) @ coef
            parts.append(coef)
        return intercept, np.vstack(parts)

    # What variances are wanted for.

    def of_fitted(self) -> Readout:
        return Readout(self.values, self.columns.row_squares, self.columns.device)

    def of_coefficients(self, places: Array) -> Readout:
        columns = self.coefficient_columns[places]
        return Readout(
            lambda block: self.coefficients(block)[1][places],
            lambda d: d[columns],
            self.columns.device,
        )

    def _spread(self, term: PlacedTerm, own: Array) -> Array:
        whole = np.zeros_like(own, shape=(self.size, *own.shape[1:]))
        whole[self.coefficient_columns[self.coefficients_of(term)]] = own
        return whole

    def _shifts(self, term: PlacedTerm) -> Array:
        shifts, size = self.placements[term.basis].shifts, self.bases[term.basis].size
        return (np.zeros(size) if shifts is None else shifts)[term.coefficients]

    def effect(self, term: PlacedTerm, coef: Array) -> Array:
        """A term's effect in the rows of the design, from its own coefficients."""
        return self.columns.product(self._spread(term, coef)) + self._shifts(term) @ coef

    def of_effect(self, term: PlacedTerm) -> Readout:
        own, shifts = self.of_coefficients(self.coefficients_of(term)), self._shifts(term)

        def squares(whole: Array) -> Array:
            d = own.squares(whole)
            crossed = 2 * self.effect(term, (d * shifts)[:, None])[:, 0] - d @ shifts**2
            return self.columns.row_squares(self._spread(term, d)) + crossed

        return Readout(lambda block: self.effect(term, own.apply(block)), squares, own.device)

    def of_new(self, table: Table, term: PlacedTerm | None = None) -> Readout:
        """The fit in the rows of another table, or one term's effect there."""
        numbers = range(len(self.bases)) if term is None else [term.basis]
        matrices: dict[int, Matrix] = {i: self.bases[i].rows(table) for i in numbers}
        wanted = np.ones(len(self.coefficient_columns), bool)
        if term is not None:
            wanted = np.isin(np.arange(len(wanted)), self.coefficients_of(term))

        def apply(block: Array) -> Array:
            intercept, coef = self.coefficients(block)
            coef = coef * beside(wanted, coef)[:, None]
            effects = (
                rows.product(coef[self._own_coefficients[i]]) for i, rows in matrices.items()
            )
            return sum(effects, intercept * (term is None))

        def squares(d: Array) -> Array:
            d, total = d[self.coefficient_columns] * wanted, np.zeros(table.n_rows)
            for i, rows in matrices.items():
                if (own := d[self._own_coefficients[i]]).any():
                    shifts = self.placements[i].shifts
                    if term is None and shifts is not None and shifts.any():
                        rows = rows.shifted(shifts)
                    total += Columns([rows]).row_squares(own)
            return total

        is_beside = all(rows.device == self.columns.device for rows in matrices.values())
        return Readout(apply, squares, self.columns.device if is_beside else None)
