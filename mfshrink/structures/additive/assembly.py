"""The description of an additive model: from a table and terms, or from grouped columns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import spans
from mfshrink._devices.block import downloaded, to_device
from mfshrink._types import Array
from mfshrink.engines.description import LeastSquares
from mfshrink.labels import Axis, by_name, check_same_order, label_rows
from mfshrink.linalg.limits import ROUNDING
from mfshrink.linalg.rank import inverse_root, require_determined
from mfshrink.observations import Observations, read_weights
from mfshrink.operators.device_matrix import DeviceMatrix, DeviceSparseMatrix
from mfshrink.operators.matrix import Matrix
from mfshrink.operators.penalties import dense_penalty
from mfshrink.operators.sparse_arrays import scaled_rows
from mfshrink.operators.sparse_matrix import SparseMatrix
from mfshrink.structures.additive.bases import basis_of, centred, needs, read_terms
from mfshrink.structures.additive.blocks import Block, Kronecker, Projection
from mfshrink.structures.additive.chunked import ChunkedTable, design_of, open_table
from mfshrink.structures.additive.columns import Columns
from mfshrink.structures.additive.design import AdditiveDesign, PlacedTerm, Placement
from mfshrink.structures.additive.formula import Basis, MatrixBasis, TableBasis
from mfshrink.structures.additive.levels import Levels
from mfshrink.structures.additive.margins import BSplines, Product, size_of
from mfshrink.structures.additive.routes import DENSE_CORE, MAX_CORE, MAX_LAMS, SMALL_CORE
from mfshrink.structures.additive.splines import SplineModes, held_by_others, is_centred
from mfshrink.structures.additive.table import Table
from mfshrink.structures.design.regression import Regression, read_regression
from mfshrink.terms import Term


class _Assembly:
    """Columns, blocks and terms, gathered from left to right."""

    def __init__(self) -> None:
        self.size, self.n_lams = 0, 0
        self.blocks: list[Block] = []
        self.matrices: list[Matrix] = []

    def take(self, count: int) -> slice:
        self.size += count
        return slice(self.size - count, self.size)

    def add(self, block: Block) -> range:
        """Add a block, and return the numbers of its lams."""
        self.blocks += [block] * (block.size > 0)
        self.n_lams += len(block.spectra)
        return range(self.n_lams - len(block.spectra), self.n_lams)

    def add_free(self, columns: slice, unused: Any = False) -> range:
        return self.add(Block(_numbers(columns), np.empty((0, len(_numbers(columns)))), unused))

    def add_matrix(self, regression: Regression) -> Placement:
        design = regression.design
        self.matrices.append(design.matrix)
        return Placement(self.take(design.shape[1]), regression.means - cast(Array, design.right))

    def add_scaled(self, regression: Regression, columns: slice, chosen: Any) -> range:
        """Some columns of a regression with a diagonal penalty, under a lam of their own."""
        # A constant column keeps its prior, for new rows in which it varies.
        scale = (regression.scale + regression.constant_scale)[chosen]
        factors = np.divide(1, scale**2, out=np.ones(len(scale)), where=scale > 0)
        if regression.penalty is not None:
            factors *= regression.penalty[chosen]
        is_free = np.isin(np.arange(regression.shape[1])[chosen], regression.free_constants)
        factors[is_free], is_unused = 0, (scale == 0) & ~is_free
        is_orthogonal = _rows_meet_one(regression.design.matrix, chosen, len(scale))
        own = _numbers(columns)[chosen]
        return self.add(Block(own, factors[None], is_unused, is_orthogonal=is_orthogonal))

    def add_coupled(self, regression: Regression, placement: Placement) -> tuple[Placement, range]:
        """All the columns of a regression whose penalty is not diagonal."""
        columns, name = _numbers(placement.columns), "the penalty of a block"
        if len(columns) <= DENSE_CORE:
            values, vectors = np.linalg.eigh(dense_penalty(regression.penalty))
            if values[0] < -(floor := ROUNDING * values[-1]) * len(values):
                raise ValueError(f"{name} must be positive semidefinite")
            spectra = np.where(values > floor, values, 0)[None]
            _null_images(regression, sp.csc_array(vectors[:, spectra[0] == 0]))
            return placement, self.add(Block(columns, spectra, rotation=Kronecker((vectors,))))
        from mfshrink.structures.graph.penalty import as_penalty
        from mfshrink.structures.graph.pencils import SignalPencil

        penalty = as_penalty(regression.penalty, keep_operator=False)
        alone = SignalPencil(penalty, None).completed
        if not alone.knows_null_space or alone.nullity > MAX_CORE:
            raise ValueError(f"{name} leaves too many directions free: add a ridge to it")
        basis, scale = (
            sp.csc_array(alone.free.basis),
            np.full((1, len(columns)), penalty.diagonal.mean()),
        )
        lams = self.add(
            Block(columns, scale, rotation=Projection(alone.free.solve), penalty=penalty)
        )
        if not alone.nullity:
            return placement, lams
        self.matrices.append(SparseMatrix(_null_images(regression, basis)))
        self.add_free(null_columns := self.take(alone.nullity))
        return replace(placement, null_columns=null_columns, null_vectors=basis.dot), lams


def _null_images(regression: Regression, basis: Any) -> Any:
    """X times the null vectors of its penalty, all of which the observed rows must reach."""
    if not (count := basis.shape[1]):
        return None
    pieces = (basis[:, some].toarray(order="C") for some in spans(count, 8))
    images = sp.hstack([sp.csr_array(regression.design.matrix.product(p)) for p in pieces], "csr")
    gram = (images.T @ scaled_rows(images, regression.weights)).toarray()
    lengths = np.sqrt(basis.power(2).T @ np.full(basis.shape[0], regression.uncentred_norms.mean()))
    hint = ": observe each component of a block's graph, or add a ridge to its penalty"
    require_determined(count, inverse_root(gram, lengths)[1], hint)
    return images


def _numbers(columns: slice) -> Array:
    return np.arange(columns.start, columns.stop)


def _rows_meet_one(matrix: Matrix, chosen: Any, count: int) -> bool:
    """Whether these columns are known to be the indicators, or slopes, of a factor."""
    if not isinstance(matrix, SparseMatrix | DeviceSparseMatrix) or count < 2:
        return False
    is_chosen = np.zeros(matrix.shape[1], bool)
    is_chosen[chosen] = True
    if isinstance(matrix, DeviceSparseMatrix):
        return matrix.entries_by_row(is_chosen).max() <= 1
    entries = np.flatnonzero(is_chosen[matrix.csr.indices])
    return len(entries) <= matrix.shape[0] and bool(
        np.diff(np.searchsorted(entries, matrix.csr.indptr)).max() <= 1
    )


def _ones_beside(matrix: Matrix) -> Matrix:
    ones = np.ones((matrix.shape[0], 1))
    if isinstance(matrix, DeviceSparseMatrix):
        return matrix.alike(ones)
    device = matrix.device
    return DeviceMatrix(to_device(ones, device)) if device else SparseMatrix(sp.csr_array(ones))


def describe_groups(regression: Regression, groups: Any) -> LeastSquares:
    """A regression with a lam for each distinct label among its columns."""
    p, assembly = regression.shape[1], _Assembly()
    if regression.has_general_penalty or regression.preconditioner is not None:
        raise ValueError("with groups, penalty must be a vector and preconditioner must be None")
    if isinstance(groups, Mapping):
        groups = label_rows(np.fromiter(groups.values(), object), Axis.named(list(groups)))
    labels = Table({"groups": by_name(downloaded(groups, "groups"), [regression.labels], "groups")})
    if labels.n_rows != p:
        raise ValueError(f"groups must have a label for each of {p} columns, not {labels.n_rows}")
    levels, codes = Levels.of([labels.column("groups")])
    if len(levels) > MAX_LAMS:
        raise ValueError(f"groups may have {MAX_LAMS} distinct labels, not {len(levels):,}")
    if regression.intercept:
        assembly.matrices.append(_ones_beside(regression.design.matrix))
        assembly.add_free(assembly.take(1))
    placement, placed = assembly.add_matrix(regression), []
    for code, label in enumerate(levels.keys()):
        chosen = np.flatnonzero(codes == code)
        lams = assembly.add_scaled(regression, placement.columns, chosen)
        placed.append(PlacedTerm(label, 0, lams, chosen))
    parts = (MatrixBasis("X", p, regression.labels),), (placement,), tuple(placed)
    design = AdditiveDesign(
        Columns(assembly.matrices), tuple(assembly.blocks), *parts, regression.intercept, True
    )
    return LeastSquares(design, design.blocks, regression.weights)


def describe_terms(data: Any, given: Any, weights: Any) -> tuple[LeastSquares, Observations]:
    """A model of these terms over a table, and what it knows of its rows."""
    table = open_table({} if data is None else data)
    listed = read_terms(given, table)
    in_table = [term for term in listed if term.kind != "block"]
    numeric, level_sets = needs(in_table, table)
    table.survey(numeric, level_sets)
    regressions = {term.name: _read_block(term, weights) for term in listed if term.kind == "block"}
    rows = table.rows
    for name, regression in regressions.items():
        table.check_length(regression.shape[0], f"block {name!r}")
        check_same_order(rows, regression.row_labels, f"block {name!r}")
    if not table.n_rows:
        raise ValueError("the table has no rows")
    weights, known = read_weights(weights, (table.n_rows,), rows)
    dropped = table.dropped = None if weights is None or weights.all() else weights == 0
    n_observed = table.n_rows if dropped is None else int((~dropped).sum())

    if not isinstance(table, ChunkedTable):  # whose survey found them
        table.find_levels(level_sets)
    assembly = _Assembly()
    bases: dict[str, Basis] = {term.name: basis_of(term, table, n_observed) for term in in_table}
    placed = _add_table(assembly, table, list(bases.values()), weights)  # type: ignore[arg-type]
    for name, regression in regressions.items():
        bases[name] = MatrixBasis(name, regression.shape[1], regression.labels)
        placement = assembly.add_matrix(regression)
        if regression.has_general_penalty:
            placed[name] = assembly.add_coupled(regression, placement)
        else:
            placed[name] = (
                placement,
                assembly.add_scaled(regression, placement.columns, slice(None)),
            )
    if assembly.n_lams > MAX_LAMS:
        raise ValueError(f"a model may have {MAX_LAMS} lams, not {assembly.n_lams:,}")
    names = [term.name for term in listed]
    is_held = dropped is not None and not isinstance(table, ChunkedTable)  # which has every level
    design = AdditiveDesign(
        Columns(assembly.matrices),
        tuple(assembly.blocks),
        tuple(bases[name] for name in names),
        tuple(placed[name][0] for name in names),
        tuple(
            PlacedTerm(name, i, placed[name][1], unseen=bases[name].unseen(table) if is_held else 0)
            for i, name in enumerate(names)
        ),
        True,
    )
    lacking = [r.observations.without_predictors for r in regressions.values()]
    lacking += [None if table.incomplete is None else np.flatnonzero(table.incomplete)]
    lacking = [rows for rows in lacking if rows is not None]
    known = replace(
        known, dropped=dropped, without_predictors=np.concatenate(lacking) if lacking else None
    )
    return LeastSquares(design, design.blocks, weights), known


def _read_block(term: Term, weights: Any) -> Regression:
    try:
        return read_regression(term.X, weights=weights, penalty=term.penalty)
    except ValueError as error:
        raise ValueError(f"in block {term.name!r}: {error}") from None


def _add_table(
    assembly: _Assembly, table: Table, bases: list[TableBasis], weights: Array | None
) -> dict[str, tuple[Placement, range]]:
    """The intercept and the table's terms. Linear ones come first, and so win any aliasing."""
    assembly.add_free(assembly.take(1))
    splines = {
        basis.name: SplineModes(basis, bases, _marginal_sums(basis, bases, table, weights))
        for basis in bases
        if basis.kind in ("smooth", "tensor")
    }
    n_observed = table.n_rows if weights is None else np.count_nonzero(weights)
    if sum(modes.nullity for modes in splines.values()) > 0.75 * n_observed:  # they would overfit
        for modes in splines.values():
            modes.penalise_all()
    products: list[Product] = [()]
    placed: dict[str, tuple[Placement, range]] = {}
    for basis in sorted(bases, key=lambda basis: (basis.kind != "linear") * len(basis.margins)):
        columns = assembly.take(basis.size)
        own = [centred(p, table) if basis.kind == "linear" else p for p in basis.products]
        products += own
        if basis.kind == "linear":
            origins = [np.full(size_of(p), getattr(p[0], "origin", 0.0)) for p in own]
            placed[basis.name] = (
                Placement(columns, np.concatenate(origins)),
                assembly.add_free(columns),
            )
        elif basis.kind == "factor":
            block = Block(_numbers(columns), np.ones((1, basis.size)), is_orthogonal=True)
            placed[basis.name] = Placement(columns), assembly.add(block)
        else:
            modes = splines[basis.name]
            is_large = basis.size > SMALL_CORE
            placement, lams = (
                Placement(columns),
                assembly.add(modes.block(_numbers(columns), is_large)),
            )
            if is_large and modes.is_null.any():
                products.append(modes.null_product)
                null_columns = assembly.take(size_of(modes.null_product))
                assembly.add_free(null_columns, modes.unused[modes.is_null])
                placement = Placement(columns, None, None, null_columns, modes.null_vectors)
            placed[basis.name] = placement, lams
    assembly.matrices.append(matrix := design_of(products, table))
    if curves := [basis.name for basis in bases if is_centred(basis)]:
        sums = _column_sums(matrix, weights)
        for name in curves:
            placement, lams = placed[name]
            placed[name] = replace(placement, means=sums[placement.columns] / sums[0]), lams
    return placed


def _column_sums(matrix: Matrix, weights: Array | None) -> Array:
    ones = np.ones(matrix.shape[0]) if weights is None else weights
    return matrix.adjoint_product(ones[:, None])[:, 0]


def _marginal_sums(
    basis: TableBasis, bases: Sequence[TableBasis], table: Table, weights: Array | None
) -> dict[BSplines, Array]:
    if not held_by_others(basis, bases):
        return {}
    splines = [margin for margin in basis.margins if isinstance(margin, BSplines)]
    sums = _column_sums(design_of([(margin,) for margin in splines], table), weights)
    return dict(zip(splines, np.split(sums, np.cumsum([m.size for m in splines])), strict=False))
