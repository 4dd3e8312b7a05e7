"""Arrays and designs from files. Nothing here unpickles."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

from mfshrink._extras import needs_extra
from mfshrink._types import Array
from mfshrink.cli.common import Response
from mfshrink.cli.sources import open_bytes, reading

if TYPE_CHECKING:
    from mfshrink.cli.tables import Table


SVMLIGHT = (".svm", ".svmlight", ".libsvm")


@dataclass(frozen=True)
class Design:
    """A matrix with its column names, and the response that its file holds.

    `rule` takes the coefficients and the intercept to the rule that predicts from a like file, if
    that has names. `roles` are saved with it.
    """

    X: Any
    names: Sequence[Any]
    response: Response = field(default_factory=Response)
    roles: dict[str, str] = field(default_factory=dict)
    rule: Callable[[Array, Array], Any] | None = None


def read_npy(path: Path) -> Array:
    """The array in a .npy file."""
    with reading(path, ".npy"), open_bytes(path) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _numbered(path: Path, X: Any, first: int = 0, **others: Any) -> Design:
    if X.ndim != 2:
        raise ValueError(f"{path} must hold a matrix, but holds an array of shape {X.shape}")
    return Design(X, range(first, first + X.shape[1]), Response(**others))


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


def _load_svmlight(path: Path) -> tuple[Any, Array]:
    with needs_extra("cli"):
        from sklearn.datasets import load_svmlight_file
    with reading(path, "svmlight"), open_bytes(path) as file:
        X, y = load_svmlight_file(file, zero_based=True)
        if not X.shape[0]:
            raise ValueError("it has no rows")
    return X, y


def _read_svmlight(path: Path) -> Design:
    X, y = _load_svmlight(path)
    # Predictors keep the numbers they have in the file, whether those start at 0 or at 1.
    first = int(0 not in X.indices)
    return replace(_numbered(path, X[:, first:], first, y=y), roles={"first_feature": str(first)})


def read_features(path: Path, width: int, first: int | None) -> Any:
    """New rows in svmlight form, for a model whose features are numbered from `first`."""
    X = sparse.csr_array(_load_svmlight(path)[0])
    if first is None and 0 not in X.indices:
        raise ValueError(f"{path} may number its features from 0 or from 1: pass --first-feature")
    first = first or 0
    if count := np.count_nonzero((X.indices < first) | (X.indices >= first + width)):
        print(f"{path}: {count:,} entries are of new features, with no effect", file=sys.stderr)
    X.resize(X.shape[0], first + width)
    return X[:, first:]


MATRIX_READERS = {
    ".npy": lambda path: _numbered(path, read_npy(path)),
    ".npz": _read_npz,
    ".mtx": _read_matrix_market,
    **dict.fromkeys(SVMLIGHT, _read_svmlight),
}


def table_design(table: "Table", numeric: Sequence[str], categorical: Sequence[str]) -> Design:
    """The numeric predictors, then the categorical ones one-hot."""
    from mfshrink.cli import columns

    blocks = [table.matrix(numeric, columns.ADVICE)] if numeric else []
    names, levels = list(numeric), {}
    for name in categorical:
        codes, spellings, levels[name] = columns.coded(table, name)
        blocks.append(sparse.eye_array(len(spellings), format="csr")[codes])
        names += [f"{name}={spelling}" for spelling in spellings]
    X = sparse.hstack(blocks, format="csr") if categorical else blocks[0]
    return Design(X, names, rule=partial(_table_rule, numeric, levels))


def _table_rule(numeric: Sequence[str], levels: dict[str, Array], coef: Array, level: Array) -> Any:
    from mfshrink.labels import Axis
    from mfshrink.saved.linear import Linear
    from mfshrink.saved.terms import Terms
    from mfshrink.structures.additive.formula import TableBasis
    from mfshrink.structures.additive.levels import Levels, plain_values
    from mfshrink.structures.additive.margins import Indicators, Slope
    from mfshrink.structures.series.abscissa import Abscissa

    if not levels:
        return Linear(coef, level, Axis.named(numeric))
    slopes = tuple((Slope(name, Abscissa("f", 0.0)),) for name in numeric)
    bases = [TableBasis("linear", "linear", slopes)]
    for name, values in levels.items():
        known = Levels((plain_values(values),))
        bases.append(TableBasis(name, "factor", ((Indicators((name,), known),),)))
    return Terms(tuple(bases), coef, level)
