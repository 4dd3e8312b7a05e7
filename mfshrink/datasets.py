"""Public data for the demo, the manual and the benchmarks. Needs the ``data`` extra."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from mfshrink._extras import needs_extra
from mfshrink._types import Array

__all__ = ["flights", "prostate"]

_FLIGHT_FACTORS = (
    "tailnum",
    "carrier+flight",
    "carrier",
    "origin",
    "dest",
    "hour",
    "month+day",
    "origin+month+day+hour",
)


def packaged_table(package: str, file: str, **options: Any) -> Any:
    """A CSV file that ships in a package, found without running that package's code."""
    with needs_extra("data"):
        import pandas as pd

        spec = find_spec(package)
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(name=package)
    return pd.read_csv(Path(spec.origin).parent / file, **options)


def flights(
    factors: Sequence[str] = _FLIGHT_FACTORS, *, n_rows: int | None = None
) -> tuple[sparse.csr_array, Array]:
    """Arrival delays of the flights that left New York City in 2013.

    The data are the US Bureau of Transportation Statistics', from ``nycflights13`` (CC0).

    Parameters
    ----------
    factors
        Columns to code one-hot; ``"a+b"`` has one level for each pair that occurs. The default is
        tail number, flight, carrier, origin, destination, hour, date, and origin by date by hour.
    n_rows
        Keep a fixed random sample of this many flights.

    Returns
    -------
    X, y
        A sparse design, 327,346 x 29,682 by default, and the delays in minutes.
    """
    keys = [factor.split("+") for factor in factors]
    columns = {"arr_delay", "tailnum"}.union(*keys)
    table = packaged_table("nycflights13", "data/flights.csv.zip", usecols=sorted(columns))
    table = table.dropna()
    if n_rows is not None:
        table = table.sample(n_rows, random_state=0)
    levels = np.column_stack([table.groupby(key).ngroup() for key in keys])
    ends = np.cumsum(levels.max(axis=0) + 1)
    levels[:, 1:] += ends[:-1]
    starts = np.arange(0, levels.size + 1, len(keys), dtype=np.int32)
    entries = (np.ones(levels.size), levels.ravel().astype(np.int32), starts)
    X = sparse.csr_array(entries, shape=(len(table), ends[-1]))
    return X, table["arr_delay"].to_numpy(np.float64, copy=True)


def prostate() -> tuple[Any, Any]:
    """Clinical measures of 97 men with prostate cancer (Stamey et al. 1989), from ``faraway``.

    Returns
    -------
    X, y
        A DataFrame of 8 predictors, and a Series of log prostate-specific antigen.
    """
    table = packaged_table("faraway", "datasets/prostate/prostate.csv.bz2")
    return table.drop(columns="lpsa"), table["lpsa"]
