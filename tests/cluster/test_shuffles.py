"""Designs that come from a merge, a sort or a rechunk, which dask does by shuffling."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import mfshrink as mf

rng = np.random.default_rng(0)
SALES = pd.DataFrame(rng.standard_normal((400, 2)), columns=["a", "b"]).assign(
    store=rng.integers(0, 30, 400), rank=rng.permutation(400)
)
STORES = pd.DataFrame({"store": np.arange(30), "c": rng.standard_normal(30)})


def merged(**options):
    sales, stores = dd.from_pandas(SALES, npartitions=4), dd.from_pandas(STORES, npartitions=3)
    return sales.merge(stores, on="store", broadcast=False, **options)


def by_rank():
    return dd.from_pandas(SALES.assign(c=SALES.a**2), npartitions=4).set_index("rank")


def recovers_the_coefficients(frame):
    X = frame[["a", "b", "c"]].to_dask_array(lengths=True)
    y = (frame.a + 2 * frame.b + 3 * frame.c).compute().to_numpy()
    fit = mf.Ridge(X).fit(y, 0.0)
    assert_allclose(fit.coef, [1, 2, 3])
    assert_allclose(fit.predict(X), y, atol=1e-10)


@pytest.mark.parametrize("make", [merged, by_rank])
def test_shuffle_between_workers(client, make):
    with dask.config.set({"scheduler": client, "dataframe.shuffle.method": "p2p"}):
        recovers_the_coefficients(make())


def test_rechunk_between_workers(client):
    X = SALES.to_numpy()
    lazy = da.from_array(X, (-1, 1)).rechunk((100, -1), method="p2p")
    with client.as_current():
        assert_allclose(mf.Ridge(lazy).fit(X @ [1, 2, 3, 4], 0.0).coef, [1, 2, 3, 4])


def test_shuffle_on_disk_is_refused_only_if_it_leaves_the_order_open():
    with dask.config.set({"dataframe.shuffle.method": "disk"}):
        with pytest.raises(ValueError, match="X comes from a dask shuffle on disk"):
            recovers_the_coefficients(merged())
        for frame in by_rank(), merged().persist(), merged(shuffle_method="tasks"):
            recovers_the_coefficients(frame)
