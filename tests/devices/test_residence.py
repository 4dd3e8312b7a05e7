"""Blocks stay on their device: what is read to the host is counted, so a hidden copy fails.

Every length is over 144, which is the count of the scalars that conjugate gradients reads at once.
"""

import numpy as np
import pytest
import scipy.sparse as sp

import mfshrink as mf

N, P = 450, 150


def regression(n=N, p=P):
    rng = np.random.default_rng(0)
    X = rng.normal(1, 1, (n, p))
    return X, X @ rng.normal(size=p) / 4 + rng.normal(size=n)


def assert_close(put, found, expected, rtol=1e-5):
    assert np.abs(put.read(found) - expected).max() <= rtol * np.abs(expected).max()


def count(sizes, least):
    return sum(size >= least for size in sizes)


def forget(traffic):
    for sizes in traffic.values():
        sizes.clear()


def test_groups(put, traffic):
    (X, y), groups = regression(), np.arange(P) % 2
    model, placed = mf.Ridge(put(X), groups=groups), put(y)
    expected = mf.Ridge(X, groups=groups).fit(y, method="iterative")
    model.fit(placed, expected.lam, method="iterative", rtol=0.1)
    forget(traffic)
    found = model.fit(placed, expected.lam, method="iterative", rtol=1e-9)
    assert len(traffic["upload"]) < found.solve.iterations / 3 + 20
    assert_close(put, found.fitted, expected.fitted)
    found = model.fit(placed, method="iterative")
    assert found.lam == pytest.approx(expected.lam, rel=2e-2)
    assert found.df.value == pytest.approx(expected.df.value, rel=1e-2)
    assert max(traffic["download"] + traffic["upload"]) <= 2 * (P + 1)  # two sums for each column


def test_groups_that_are_factors_are_eliminated(put, traffic):
    rng, n, levels = np.random.default_rng(0), 2000, (5, 300, 400)
    parts = [
        sp.csr_array((np.ones(n), (range(n), rng.integers(k, size=n))), (n, k)) for k in levels
    ]
    X, groups = sp.hstack(parts, "csr"), np.repeat(range(3), levels)
    y = X @ rng.normal(size=X.shape[1]) + rng.normal(size=n)
    model = mf.Ridge(put(X), groups=groups)
    for method in "auto", "iterative":
        expected = mf.Ridge(X, groups=groups).fit(y, 0.5, method=method)
        found = model.fit(put(y), 0.5, method=method)
        assert found.method == expected.method
        assert found.solve.iterations <= expected.solve.iterations + 3
        assert_close(put, found.fitted, expected.fitted)
