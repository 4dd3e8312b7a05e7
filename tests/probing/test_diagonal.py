import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import mfshrink as mf


def assert_honest(found, truth):
    low, high = found.interval
    assert np.mean((low <= truth) & (truth <= high)) >= 0.9
    assert 0.6 < np.linalg.norm(found.value - truth) / np.linalg.norm(found.stderr) < 1.4


def test_matrices_and_small_operators_are_exact():
    M = np.random.default_rng(0).standard_normal((40, 40))
    for form in (M, sp.coo_array(M), M.tolist(), aslinearoperator(M)):
        found = mf.leverage(form)
        assert_allclose(found, M.diagonal())
        assert not found.stderr.any()


@pytest.mark.parametrize(
    "values", [np.linspace(0, 3, 500), np.ones(500), np.zeros(500), np.ones(1)]
)
def test_an_operator_with_only_matvec(values):
    A = LinearOperator((len(values),) * 2, matvec=lambda v: values * v)
    assert_allclose(mf.leverage(A), values, atol=1e-12)


def test_the_control_variate_helps_a_projection_and_spares_a_lopsided_matrix():
    rng = np.random.default_rng(0)
    Q = np.linalg.qr(rng.standard_normal((600, 6)))[0]
    for M in (Q @ Q.T, np.eye(600) - Q @ Q.T, Q @ np.roll(Q, 1, 1).T):
        found = mf.leverage(aslinearoperator(M), n_probes=128)
        error = np.sqrt(np.mean((found.value - M.diagonal()) ** 2))
        assert error < (0.003 if found.method == "control variate" else 0.012)
        assert (found.method == "control variate") == np.allclose(M, M.T)


def test_a_long_run_keeps_the_control_variate_only_if_it_repays_its_product():
    rng, size = np.random.default_rng(0), 2000
    Q = np.linalg.qr(rng.standard_normal((size, 6)))[0]
    band = sp.diags_array([1.0, 3.0, 1.0], offsets=[-1, 0, 1], shape=(size, size))
    projection = aslinearoperator(Q) @ aslinearoperator(Q.T)
    for A, truth, rtol, method in (
        (projection, (Q**2).sum(axis=1), 0.08, "control variate"),
        (aslinearoperator(band) ** 2, (band @ band).diagonal(), 0.04, "hutchinson"),
    ):
        found = mf.diagonal(A, rtol=rtol)
        assert found.n_probes > 256 and found.method == method
        assert np.linalg.norm(found.value - truth) < rtol * np.linalg.norm(truth)
        assert_honest(found, truth)


@pytest.mark.parametrize("scale", [1, 1e100])
def test_long_probes_are_multiplied_a_few_at_a_time(monkeypatch, scale):
    monkeypatch.setattr("mfshrink.probing.probes._BLOCK_ENTRIES", 2**18)
    entries, widths = np.linspace(1, 2, 70_000), []

    def times(block):
        widths.append(block.shape[1])
        return scale * (entries[:, None] * block + np.roll(block, 1, 0) + np.roll(block, -1, 0))

    found = mf.diagonal(mf.operator(times, 70_000), n_probes=19)
    assert found.method == "control variate" and max(widths) <= 3
    assert_honest(found, scale * entries)


def test_a_tight_tolerance_turns_exact_or_raises():
    M = np.random.default_rng(0).standard_normal((300, 300))
    assert_allclose(mf.leverage(aslinearoperator(M)), M.diagonal())
    with pytest.raises(mf.ConvergenceError, match="max_probes") as caught:
        mf.leverage(aslinearoperator(M), max_probes=40)
    assert_honest(caught.value.result, M.diagonal())


@pytest.mark.parametrize(
    ("shape", "lam", "options"),
    [
        ((500, 100), 10, {}),
        ((500, 100), 0, {}),
        ((900, 60), -1, {}),
        ((300, 600), 1e-3, {}),
        ((300, 600), 500, {"intercept": False}),
        ((300, 600), 1e8, {}),
        ((400, 200), 30, {"penalty": np.arange(200) % 40}),
        ((400, 200), 30, {"penalty": np.eye(200) + 0.1}),
    ],
)
def test_large_ridge(shape, lam, options):
    rng = np.random.default_rng(0)
    X = rng.standard_normal(shape) + 1
    w = rng.lognormal(size=len(X)) * (np.arange(len(X)) % 7 > 0)
    truth = mf.leverage(mf.Ridge(X, weights=w, **options).smoother(lam)).value
    A = mf.Ridge(X, weights=w, **options).smoother(lam, method="iterative")
    found = mf.leverage(A, n_probes=64)
    assert_honest(found, truth)
    assert not found.value[w == 0].any()
    assert lam < 0 or (found.value.min() >= 0 and found.value.max() <= 1)


def test_bad_input():
    with pytest.raises(ValueError, match="square"):
        mf.leverage(np.ones((2, 3)))
    with pytest.raises(ValueError, match="NaN"):
        mf.leverage(LinearOperator((300, 300), matvec=lambda v: v * np.nan, dtype=float))
    with pytest.raises(ValueError, match="atol"):
        mf.leverage(np.eye(2), atol=-1)
    with pytest.raises(TypeError, match="smoother"):
        mf.leverage(mf.Ridge(np.eye(2)))
