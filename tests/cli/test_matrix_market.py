import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from scipy.io import mmwrite

from mfshrink.cli.matrix_market import read_matrix

A = np.array([[0, 2, -3], [0, 5, 0], [1, 0, 7]])


def dense(data):
    return sparse.coo_array(read_matrix(data)).toarray()


@pytest.mark.parametrize("layout", [np.asarray, sparse.coo_array])
@pytest.mark.parametrize("matrix", [A, A[:2] / 7e20, A + A.T, (A - A.T) / 2])
def test_what_scipy_writes_is_read(layout, matrix):
    mmwrite(file := io.BytesIO(), layout(matrix), comment="a, b")
    assert_array_equal(dense(file.getvalue()), matrix)
    as_saved = b"\xef\xbb\xbf" + file.getvalue().replace(b"\n", b" \r\n").rstrip()
    assert_array_equal(dense(as_saved), matrix)


def test_a_pattern_of_either_triangle():
    for entry in (b"2 1", b"1\t2"):
        data = b"%%MatrixMarket matrix coordinate pattern symmetric\n2 2 1\n\n  " + entry
        assert_array_equal(dense(data), [[0, 1], [1, 0]])


BROKEN = {
    "coordinate integer general/2 2 1/1 1 2.7": "line 3 is '1 1 2.7'.*a whole number",
    "coordinate integer general/2 2 1/1 1 1e3": "line 3",
    **{
        f"coordinate real general/% note/2 2 2/1 2 1/{entry}": f"line 5 is '{entry}'"
        for entry in ("1 1 2,5", "1 1 2 5", "1 1 1.2.3", "1 1 2-1", "1 1 1D2", "1 1.5 2", "1 1")
    },
    "coordinate pattern general/2 2 1/1 1 4": "line 3",
    "coordinate complex general/2 2 1/1 1 4 1": "real numbers are needed",
    "coordinate real symmetric/2 2 2/2 1 4/1 2 4": "row 1, column 2 is given twice.*one triangle",
    "coordinate real general/2 2 2/2 1 4/2 1 4": "row 2, column 1 is given twice",
    "coordinate real symmetric/3 2 1/2 1 4": "is 3 x 2",
    "coordinate real skew-symmetric/2 2 1/1 1 4": "on the diagonal",
    "coordinate real general/2 2 2/1 1 4": "Truncated",
    "coordinate real general/2 2 1/1 1 4/2 2 4": "Too many",
    "coordinate real general/2 2 1/0 1 4": "out of bounds",
    "array real general/2 2/1 2/3 4": "line 3",
    "array real general/2 2/1/2/3": "Truncated",
    "array real symmetric/2 2/1/2": "2 values, but one triangle has 3",
    "array real symmetric/2 2/1/2/2/3": "4 values, but one triangle has 3",
}


@pytest.mark.parametrize(("lines", "cause"), BROKEN.items())
def test_broken_files_are_refused(lines, cause):
    with pytest.raises(ValueError, match=cause):
        read_matrix(f"%%MatrixMarket matrix {lines}\n".replace("/", "\n").encode())
