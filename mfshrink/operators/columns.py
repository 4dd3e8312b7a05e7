"""Some of the columns of a matrix or a design."""

import numpy as np

from mfshrink._types import Array
from mfshrink.operators.base import BlockOperator
from mfshrink.operators.dense_matrix import DenseMatrix
from mfshrink.operators.design import Design
from mfshrink.operators.device_matrix import DeviceMatrix
from mfshrink.operators.implicit import implicit_matrix
from mfshrink.operators.matrix import Matrix
from mfshrink.operators.sparse_matrix import SparseMatrix


class _Columns(BlockOperator):
    """For a matrix that cannot be sliced: each product is one with the whole."""

    def __init__(self, matrix: Matrix, index: Array) -> None:
        super().__init__((matrix.shape[0], len(index)))
        self.matrix, self.index = matrix, index

    def apply(self, block: Array) -> Array:
        padded = np.zeros((self.matrix.shape[1], block.shape[1]))
        padded[self.index] = block
        return self.matrix.product(padded)

    def apply_adjoint(self, block: Array) -> Array:
        return self.matrix.adjoint_product(block)[self.index]


def sliceable(matrix: Matrix) -> Matrix:
    """The matrix in the form from which columns are quickest to take."""
    return SparseMatrix(matrix.array.tocsc()) if isinstance(matrix, SparseMatrix) else matrix


def matrix_columns(matrix: Matrix, index: Array) -> Matrix:
    """The columns with these distinct indices."""
    if isinstance(matrix, DenseMatrix | SparseMatrix):
        return type(matrix)(matrix.array[:, index])
    if isinstance(matrix, DeviceMatrix):
        return matrix.columns(index)
    return implicit_matrix(_Columns(matrix, index), None, False)


def design_columns(design: Design, matrix: Matrix, index: Array) -> Design:
    """The same of a design, given its matrix in `sliceable` form."""
    scale, right = (v if v is None else v[index] for v in (design.column_scale, design.right))
    return Design(matrix_columns(matrix, index), design.row_scale, scale, design.left, right)
