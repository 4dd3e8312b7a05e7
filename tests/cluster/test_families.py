"""A family on a design in row chunks gives the fit of the same design in memory."""

import dask.array as da
import numpy as np
from numpy.testing import assert_allclose

import mfshrink as mf
from family_reference import draw


def test_logistic_ridge_on_row_chunks(client):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((300, 5))
    y, chunks = draw("binomial", X[:, 0], rng), client.persist(da.from_array(X, (170, -1)))
    for lam, method in (None, "auto"), (3.0, "iterative"):
        options = {"family": "binomial", "method": method, "rtol": 1e-4}
        fit = mf.Ridge(chunks, standardize=True).fit(y, lam, client=client, **options)
        assert_allclose(fit.coef, mf.Ridge(X, standardize=True).fit(y, lam, **options).coef, 1e-3)
