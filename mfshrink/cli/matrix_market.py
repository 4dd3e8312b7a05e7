"""Matrix Market files, held to the format's rules. SciPy reads a broken file as best it can."""

import io
import re
from codecs import BOM_UTF8
from itertools import filterfalse
from typing import Any

import numpy as np
from scipy import sparse
from scipy.io import mminfo, mmread

_PREAMBLE = re.compile(rb"(?:\s*+%.*+)*+\s*+.*+")  # up to the end of the line of sizes
_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_WHOLE = rb"-?+\d++"
_REAL = rb"-?+(?:\d++\.?+\d*+|\.\d++)(?:[eE][-+]?+\d++)?+"
_VALUES = {
    **dict.fromkeys(("real", "double"), (_REAL, "a number such as 2.5e-3")),
    **dict.fromkeys(("integer", "unsigned-integer"), (_WHOLE, "a whole number")),
    "pattern": (b"", ""),
}


def _check_entries(data: bytes, layout: str, field: str) -> None:
    """SciPy stops at the first character that it does not expect: 2,5 and 2.7 both become 2."""
    if field not in _VALUES:
        raise ValueError(f"its entries are {field}, but real numbers are needed")
    parts = [(rb"\d++", "a row"), (rb"\d++", "a column")] * (layout == "coordinate")
    patterns, names = zip(*parts, *[_VALUES[field]] * (field != "pattern"), strict=True)
    is_sound = re.compile(rb"\s*+(?:" + rb"[ \t]++".join(patterns) + rb"[ \t\r]*+\n)?").fullmatch
    # Once all digits are alike, millions of lines have a few hundred forms.
    lines, start = io.BytesIO(data.translate(_ZEROS)), _PREAMBLE.match(data).end()  # type: ignore[union-attr]
    lines.seek(start)
    if wrong := set(filterfalse(is_sound, set(lines))):
        lines.seek(start)
        end = next(lines.tell() - len(line) for line in lines if line in wrong)
        line, text = data.count(b"\n", 0, end) + 1, data[end : end + 80].splitlines()[0]
        raise ValueError(
            f"line {line} is {text.decode(errors='replace')!r}, but its first line asks for "
            + ", then ".join(names)
        )


def read_matrix(data: bytes) -> Any:
    """The dense or sparse matrix in the bytes of a file."""
    data = data.removeprefix(BOM_UTF8) + b"\n"
    n_rows, n_columns, _, layout, field, symmetry = mminfo(io.BytesIO(data))
    if symmetry != "general" and n_rows != n_columns:
        raise ValueError(f"it is called {symmetry}, but is {n_rows} x {n_columns}")
    if layout == "array" and (field == "pattern" or not n_rows * n_columns):
        raise ValueError("it is an array with no values")
    _check_entries(data, layout, field)
    if layout == "array" and symmetry != "general":  # SciPy does not count these
        needed = n_rows * (n_rows + (-1 if symmetry == "skew-symmetric" else 1)) // 2
        if (count := len(_PREAMBLE.sub(b"", data, count=1).split())) != needed:
            raise ValueError(f"it has {count} values, but one triangle has {needed}")
    X = mmread(io.BytesIO(data), spmatrix=False)
    if symmetry == "skew-symmetric" and X.diagonal().any():
        raise ValueError("it is called skew-symmetric, but has entries on the diagonal")
    if not sparse.issparse(X):
        return X
    summed = X.tocsr()
    if summed.nnz < X.nnz:
        places, counts = np.unique(np.column_stack(X.coords) + 1, axis=0, return_counts=True)
        row, column = places[counts.argmax()]
        rule = "list each once" if symmetry == "general" else f"a {symmetry} file has one triangle"
        raise ValueError(f"the entry in row {row}, column {column} is given twice; {rule}")
    return summed
