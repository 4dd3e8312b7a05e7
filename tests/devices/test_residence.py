"""Blocks stay on their device: what is read to the host is counted, so a hidden copy fails.

Every length is over 144, which is the count of the scalars that conjugate gradients reads at once.
"""

from itertools import product

import numpy as np
import pytest
import scipy.sparse as sp

import mfshrink as mf

N, P = 450, 150
GPUS = ["cuda", "cupy"]
on_strict = pytest.mark.parametrize("put", ["strict", *GPUS], indirect=True)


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


@on_strict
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


def differences(size, order=1):
    D = sp.csr_array(np.diff(np.eye(size), order, axis=0))
    return D.T @ D


def tree(size):
    nodes = np.arange(1, size)
    parents = (nodes * np.random.default_rng(0).random(size - 1)).astype(int)
    edges = sp.csr_array((np.ones(size - 1), (nodes, parents)), (size, size))
    return sp.csgraph.laplacian(edges + edges.T).tocsr()


PENALTIES = {
    "band": differences(P, 2),
    "multigrid": sp.kronsum(differences(20), differences(20), "csr"),
    "branches": tree(400),
}


@pytest.mark.parametrize(
    ("put", "name"), [("strict", "band"), *product(["torch", *GPUS], PENALTIES)], indirect=["put"]
)
def test_a_penalty_that_is_a_matrix(put, traffic, name, monkeypatch):
    if name != "band":  # which serves any penalty this small
        monkeypatch.setattr("mfshrink.structures.graph.penalty._BAND_WORK", 0)
    p = (penalty := PENALTIES[name]).shape[0]
    X, y = regression(N, p)
    model, placed, lam = mf.Ridge(put(X), penalty=penalty), put(y), 1e5
    model.fit(placed, lam, method="iterative", rtol=0.1)
    forget(traffic)
    found = model.fit(placed, lam, method="iterative")
    assert len(traffic["upload"]) < found.solve.iterations / 3 + 20
    centred = X - X.mean(axis=0)
    inverse = np.linalg.inv(centred.T @ centred + lam * penalty)
    assert_close(put, found.coef, inverse @ centred.T @ y)
    assert [size for size in traffic["download"] if size >= p] == [p]
    if name == "band":
        assert found.df.value == pytest.approx(1 + np.vdot(inverse, centred.T @ centred), rel=2e-2)
        assert max(traffic["download"]) < 8 * p  # a block of probes
    on_host = mf.Ridge(X, penalty=penalty).fit(y, lam, method="iterative")
    assert found.solve.iterations <= on_host.solve.iterations + 3


@pytest.mark.parametrize("rounds", [1, 20])
@on_strict
def test_a_periodic_grid_with_weights(put, traffic, rounds):
    rng, shape = np.random.default_rng(0), (20, 22)
    y = np.sin(np.linspace(0, 2 * np.pi, shape[1])) + rng.normal(0, 0.3, shape)
    weights = rng.uniform(1, 2, shape) * (rng.random(shape) > 0.1)
    ours, theirs = (
        mf.Boosted(mf.Circulant(shape, weights=f(weights)), rounds) for f in (put, np.array)
    )
    forget(traffic)
    found, expected = (
        model.fit(f(y), 5.0, rtol=1e-4) for model, f in ((ours, put), (theirs, np.array))
    )
    assert_close(put, found.fitted, expected.fitted, 1e-3)
    assert count(traffic["download"], y.size) == 0 and count(traffic["upload"], y.size) <= 4
    if rounds == 1:
        found, expected = ours.fit(put(y)), theirs.fit(y)
        assert found.lam == pytest.approx(expected.lam, rel=2e-2)
        assert found.df.value == pytest.approx(expected.df.value, rel=1e-2)
        assert count(traffic["download"], y.size) <= 2  # the local weights of the control variate


FUNCTIONS = {
    "recurrence": lambda A, X: mf.twice(A, 3),
    "lanczos": lambda A, X: mf.bernstein(A, 60),
    "arnoldi": lambda A, X: mf.twice(X[:, :1] @ X[:, 1:2].T / 1e4 + A, 200),
    "subsets": lambda A, X: mf.twice(mf.RandomSubsets(X, 10, n_models=4).smoother(1.0)),
    "ensemble": lambda A, X: mf.ensemble([A, mf.Ridge(X).smoother(1.0)]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@on_strict
def test_functions_of_a_smoother(put, traffic, name):
    X, y = regression(250)
    A = np.diag(np.linspace(0.2, 0.9, len(y)))
    found, expected = FUNCTIONS[name](put(A), put(X)), FUNCTIONS[name](A, X)
    forget(traffic)
    assert_close(put, found @ put(y), expected @ y)
    assert_close(put, found.T @ put(y), expected.T @ y)
    assert count(traffic["download"], P) == 0


@pytest.mark.parametrize("shape", [(N, P), (P, N)])
@on_strict
def test_the_direct_route(put, traffic, shape):
    X, y = regression(*shape)
    options = {"penalty": 1.0 * (np.arange(shape[1]) > 2)}
    found, expected = (mf.Ridge(f(X), **options).fit(f(y), 50.0) for f in (put, np.array))
    forget(traffic)
    assert_close(put, found.smoother @ put(y), expected.fitted)
    assert count(traffic["download"], P) == 0
    for name in "coef_stderr", "stderr", "loo_residuals":
        assert_close(put, getattr(found, name), getattr(expected, name))
    assert_close(put, mf.loe(found.smoother).value, mf.loe(expected.smoother).value)
    assert max(traffic["download"]) <= 3 * N  # three sums for each predictor


@on_strict
@pytest.mark.parametrize(
    ("family", "lam", "options"),
    [
        ("poisson", None, {}),
        ("binomial", 3.0, {"groups": np.arange(10) % 2}),
        (mf.Expectile(0.2), 3.0, {"penalty": np.arange(10.0)}),
    ],
)
def test_families(put, traffic, family, lam, options):
    X, y = regression(N, 10)
    y, weights = 1.0 * (y > y.mean()), np.arange(N) % 3
    ours, theirs = (mf.Ridge(f(X), weights=weights, **options) for f in (put, np.array))
    options = {"family": family, "method": "iterative" if lam is None else "direct"}
    placed, expected = put(y), theirs.fit(y, lam, **options)
    forget(traffic)
    found = ours.fit(placed, lam, **options)
    assert count(traffic["download"], N) <= 3  # y, and the last linear predictor
    assert traffic["upload"].count(N) <= 10
    assert_close(put, found.fitted, expected.fitted, 1e-2 if lam is None else 1e-5)
