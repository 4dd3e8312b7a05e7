"""A table in partitions of rows, which stay where they are."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from mfshrink._frames import is_a
from mfshrink._types import Array
from mfshrink.labels import axis_of
from mfshrink.operators.matrix import Matrix
from mfshrink.operators.sparse_matrix import SparseMatrix
from mfshrink.parallel.calls import dask_array_in
from mfshrink.structures.additive.levels import Levels
from mfshrink.structures.additive.margins import Product, design_rows, size_of
from mfshrink.structures.additive.table import Names, Table

_AT_ONCE = 8  # columns: a block of probes takes as much memory


def open_table(data: Any) -> Table:
    """A table to build a model on."""
    is_lazy = is_a(data, "dask.dataframe", "DataFrame") or dask_array_in(data) is not None
    return ChunkedTable(data) if is_lazy else Table(data)


def fetched(data: Any, names: Sequence[Hashable]) -> Any:
    """These columns of a dask frame, joined here and not on one worker."""
    import pandas as pd

    from mfshrink.parallel.tables import first_rows, over_partitions, partitions

    Table(first_rows(data)).survey(list(names), [])  # refuses a name that it lacks
    return pd.concat(over_partitions(pd.DataFrame, partitions(data[list(dict.fromkeys(names))])))


def design_of(products: Sequence[Product], table: Table) -> Matrix:
    """The products' columns, side by side, held as the table is."""
    if not isinstance(table, ChunkedTable):
        return SparseMatrix(design_rows(products, table))
    from mfshrink.parallel.partitioned import read_stored
    from mfshrink.parallel.tables import stacked

    rows, width = partial(_rows, products), sum(map(size_of, products))
    return read_stored(stacked(rows, table.partitions, table.lengths, width))


def _rows(products: Sequence[Product], partition: Any) -> Any:
    return design_rows(products, Table(partition))


def _summary(numeric: list[Hashable], level_sets: list[Names], partition: Any) -> Any:
    if not (table := Table(partition)).n_rows:
        return None
    try:
        return table.n_rows, *map(table.extent, numeric), *map(table.levels, level_sets)
    except ValueError as error:
        raise ValueError(f"in a partition of the table, {error}") from None


def _numbers(names: list[Hashable], partition: Any) -> Any:
    return list(map(table.numbers, names)) if (table := Table(partition)).n_rows else None


class ChunkedTable(Table):
    """One pass over the partitions finds every range and set of levels.

    Knots that follow a column need all of it, so such columns are fetched, a few at a time.
    """

    def __init__(self, data: Any) -> None:
        from mfshrink.parallel.tables import first_rows, partitions

        super().__init__(first_rows(data))
        self.partitions, self.rows, self.length = partitions(data), axis_of(data, 0), None

    def survey(self, numeric: list[Hashable], level_sets: list[Names]) -> None:
        from mfshrink.parallel.tables import over_partitions

        super().survey(numeric, level_sets)
        found = over_partitions(partial(_summary, numeric, level_sets), self.partitions)
        self.lengths = [summary[0] if summary else 0 for summary in found]
        self.length, parts = sum(self.lengths), list(zip(*filter(None, found), strict=True))[1:]
        self._known = dict(zip([*numeric, *level_sets], parts, strict=False))
        self._numeric = numeric

    def numbers(self, name: Hashable) -> Array:
        from mfshrink.parallel.tables import over_partitions

        if name not in self._numbers:
            names = self._numeric[self._numeric.index(name) :][:_AT_ONCE]
            found = filter(None, over_partitions(partial(_numbers, names), self.partitions))
            columns = map(np.concatenate, zip(*found, strict=True))
            self._numbers = dict(zip(names, columns, strict=True))
        return self._numbers[name]

    def extent(self, name: Hashable) -> Array:
        ends = np.concatenate(self._known[name])
        return np.array([ends.min(), ends.max()])

    def levels(self, names: Names) -> Levels:
        columns = zip(*(levels.values for levels in self._known[names]), strict=True)
        return Levels.of([np.concatenate(parts) for parts in columns])[0]
