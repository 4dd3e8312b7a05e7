"""The coordinates and penalties of curves and surfaces."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import least_positive
from mfshrink._types import Array
from mfshrink.structures.additive.blocks import Block, Kronecker, along_axes, spline_modes
from mfshrink.structures.additive.formula import TableBasis
from mfshrink.structures.additive.margins import BSplines, Combinations, Indicators, Product, Slope


class SplineModes:
    """Products of a mode along each axis, less those that other terms of the model hold.

    A mode that is constant along some axes is a function of the other columns alone. To tell such
    functions from interactions, the other modes are made to sum to zero over the data.
    """

    def __init__(
        self, basis: TableBasis, others: Sequence[TableBasis], sums: dict[BSplines, Array]
    ):
        self.margins = [m for m in basis.margins if not isinstance(m, Slope)]
        self.slopes = tuple(m for m in basis.margins if isinstance(m, Slope))
        held = [] if self.slopes else held_by_others(basis, others)
        modes = [
            spline_modes(m.differences(), sums[m] if held else np.ones(m.size))
            if isinstance(m, BSplines)
            else (m.size, m.size)
            for m in self.margins
        ]
        self.rotation = Kronecker(tuple(vectors for vectors, _ in modes))
        self.spectra = along_axes([values for _, values in modes])
        splines = [m for m in self.margins if isinstance(m, BSplines)]
        varies = (
            along_axes([np.arange(m.size) if m in splines else m.size for m in self.margins]) > 0
        )
        self.unused = np.zeros(basis.size, bool)
        for names in held:
            self.unused |= ~varies[[m.name not in names for m in splines]].any(axis=0)

    @property
    def nullity(self) -> int:
        """The unpenalised modes, besides a constant."""
        return int((self.is_null & ~self.unused).sum()) - (not self.slopes and not self.unused[0])

    def penalise_all(self) -> None:
        """Treat the unpenalised modes as a little smoother than the smoothest."""
        least = np.array([[least_positive(spectrum)] for spectrum in self.spectra])
        self.spectra = np.where(self.is_null, least / 10, self.spectra)

    def block(self, columns: Array, is_large: bool) -> Block:
        """A large term leaves its unpenalised modes to the columns of `null_product`."""
        if not is_large:
            return Block(columns, self.spectra, self.unused, self.rotation)
        penalties = tuple(
            sp.csr_array(m.differences().T @ m.differences()) if isinstance(m, BSplines) else m.size
            for m in self.margins
        )
        unused = self.unused | self.is_null
        return Block(columns, self.spectra, unused, self.rotation, marginal_penalties=penalties)

    @property
    def is_null(self) -> Array:
        return self.spectra.sum(axis=0) == 0

    @property
    def null_vectors(self) -> Kronecker:
        pairs = zip(self.margins, self.rotation.factors, strict=True)
        return Kronecker(
            tuple(f if isinstance(f, int) else f[:, : 2 - m.periodic] for m, f in pairs)
        )

    @property
    def null_product(self) -> Product:
        pairs = zip(self.margins, self.null_vectors.factors, strict=True)
        return (*self.slopes, *(m if isinstance(f, int) else Combinations(m, f) for m, f in pairs))


def held_by_others(basis: TableBasis, others: Sequence[TableBasis]) -> list[set]:
    """The sets of a spline's numeric columns whose functions another term of the model holds."""
    own, held = set(basis.column_names), list[set]()
    by = {name for m in basis.margins if isinstance(m, Indicators) for name in m.names}
    for other in others:
        theirs = set(other.column_names)
        if any(isinstance(margin, Slope) for margin in other.margins):
            continue
        if by and other.kind == "factor" and theirs == by:  # it holds each level's constant
            held.append(set())
        elif not by and other.kind in ("smooth", "tensor") and theirs < own:
            held.append(theirs)
    return held


def is_centred(basis: TableBasis) -> bool:
    """Whether a term is a curve or surface that a constant can be taken out of."""
    has_slope = any(isinstance(margin, Slope) for margin in basis.margins)
    return basis.kind in ("smooth", "tensor") and not has_slope
