"""Arrays and designs from files. Nothing here unpickles."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from mfshrink._extras import needs_extra
from mfshrink._types import Array
from mfshrink.cli.sources import open_bytes, reading

if TYPE_CHECKING:
    from mfshrink.cli.tables import Table


@dataclass(frozen=True)
class Design:
    """A matrix with its column names, and the response and weights that its file holds."""

    X: Any
    names: Sequence[Any]
    y: Array | None = None
    weights: Array | None = None


def read_npy(path: Path) -> Array:
    """The array in a .npy file."""
    with reading(path, ".npy"), open_bytes(path) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _numbered(path: Path, X: Any, first: int = 0, **others: Any) -> Design:
    if X.ndim != 2:
        raise ValueError(f"{path} must hold a matrix, but holds an array of shape {X.shape}")
    return Design(X, range(first, first + X.shape[1]), **others)


def _read_npz(path: Path) -> Design:
    with reading(path, ".npz"), open_bytes(path) as file:
        stored = np.lib.npyio.NpzFile(file, allow_pickle=False)
        y, weights = stored.get("y"), stored.get("weights")
        if "format" in stored:
            file.seek(0)
            X = sparse.load_npz(file)
            if hasattr(X, "check_format"):
                X.check_format(full_check=True)  # compiled loops trust the indices
        elif "X" in stored:
            X = stored["X"]
        else:
            raise ValueError(f"it holds {stored.files}, but needs an array X or a sparse matrix")
    return _numbered(path, X, y=y, weights=weights)


def _read_matrix_market(path: Path) -> Design:
    from mfshrink.cli.matrix_market import read_matrix

    with reading(path, "Matrix Market"), open_bytes(path) as file:
        X = read_matrix(file.read())
    return _numbered(path, X, 1)


def _read_svmlight(path: Path) -> Design:
    with needs_extra("cli"):
        from sklearn.datasets import load_svmlight_file
    with reading(path, "svmlight"), open_bytes(path) as file:
        X, y = load_svmlight_file(file, zero_based=True)
        if not X.shape[0]:
            raise ValueError("it has no rows")
    # Predictors keep the numbers they have in the file, whether those start at 0 or at 1.
    first = int(0 not in X.indices)
    return _numbered(path, X[:, first:], first, y=y)


MATRIX_READERS = {
    ".npy": lambda path: _numbered(path, read_npy(path)),
    ".npz": _read_npz,
    ".mtx": _read_matrix_market,
    **dict.fromkeys((".svm", ".svmlight", ".libsvm"), _read_svmlight),
}


def table_design(
    table: "Table",
    target: str | None,
    weights: str | None,
    predictors: Sequence[str] | None,
    categorical: Sequence[str],
) -> Design:
    """Numeric predictors, by default all other columns, then the categorical ones one-hot."""
    roles = [table.find(name) for name in (target, weights, *categorical) if name]
    if predictors is None:
        predictors = [name for name in table.frame.column_names if name not in roles]
    if "" in predictors:
        raise ValueError(
            f"{table.path} has a column with no name, perhaps row numbers; "
            "name it, or choose the columns with --predictors"
        )
    numeric = [table.find(name) for name in predictors]
    used = roles + numeric
    if repeated := [name for name in roles if used.count(name) > 1]:
        raise ValueError(f"column {repeated[0]!r} is given more than one role")
    if not numeric and not categorical:
        raise ValueError(f"{table.path} has no predictors: its columns are {roles}")

    y = table.numbers(target) if target else None
    advice = "; correct it, list the column in --categorical, or leave it out of --predictors"
    blocks, names = [table.matrix(numeric, advice)] if numeric else [], list(numeric)
    for name in categorical:
        codes, levels = table.levels(name)
        blocks.append(sparse.eye_array(len(levels), format="csr")[codes])
        names += [f"{table.find(name)}={level}" for level in levels]
    X = sparse.hstack(blocks, format="csr") if categorical else blocks[0]
    return Design(X, names, y, table.numbers(weights) if weights else None)
