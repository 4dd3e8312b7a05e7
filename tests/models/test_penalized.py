import pickle

import mpmath
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.sparse.linalg import LinearOperator, splu

import mfshrink as mf
from mfshrink.structures.graph import penalty
from reference import error
from routes import Routed


def differences(size, order):
    root = sp.eye_array(size, format="csr")
    for _ in range(order):
        root = root[1:] - root[:-1]
    return sp.csr_array(root.T @ root)


def plate(side, order):
    along = differences(side, order)
    return sp.csr_array(sp.kronsum(along, along))


def normalised(side):
    scale = sp.diags_array(np.random.default_rng(0).uniform(0.5, 2, side**2))
    return sp.csr_array(scale @ plate(side, 1) @ scale)


def series(size):
    rng = np.random.default_rng(0)
    y = np.sin(np.linspace(0, 12, size)) + 0.3 * rng.standard_normal(size)
    y[rng.random(size) < 0.2] = np.nan
    return y


def by_vectors(matrix):
    return LinearOperator(matrix.shape, matvec=matrix.dot, dtype=float)


# Each penalty, with the dimension of its null space.
PENALTIES = {
    "short": lambda: (differences(50, 2), 2),
    "second differences": lambda: (0.1 * differences(500, 2), 2),
    "third differences": lambda: (differences(450, 3), 3),
    "plate": lambda: (plate(22, 2), 4),
    "scaled laplacian": lambda: (normalised(22), 1),
    "definite": lambda: (plate(22, 2) + 0.01 * sp.eye_array(484), 0),
    "anchored laplacian": lambda: (plate(22, 1) + sp.diags_array(np.eye(484)[0]), 0),
    "two chains": lambda: (sp.block_diag([differences(230, 2)] * 2, "csr"), 4),
}


@pytest.mark.parametrize("kind", PENALTIES)
@pytest.mark.parametrize("store", [sp.csr_array, sp.csr_array.toarray, by_vectors])
def test_matches_dense_algebra(kind, store):
    P, nullity = PENALTIES[kind]()
    y = series(P.shape[0])
    weights, model = 1.0 * np.isfinite(y), mf.Penalized(store(sp.csr_array(P)))
    truth = np.linalg.inv(np.diag(weights) + 30 * P.toarray())
    fit = model.fit(y, 30, criterion="reml")
    assert error(fit.fitted, truth @ np.nan_to_num(y)) < 1e-6
    assert_allclose(fit.df.value, truth.diagonal() @ weights, rtol=1e-6)
    assert_allclose(fit.stderr**2, fit.noise_var * truth.diagonal(), rtol=1e-6)
    limit = model.fit(y, np.inf)
    assert_allclose(limit.df.value, nullity)
    assert np.abs(P @ limit.fitted).max() < 1e-9
    assert abs(np.nansum(limit.residuals * limit.fitted)) < 1e-6


@pytest.mark.parametrize("kind", ["second differences", "plate", "scaled laplacian", "definite"])
def test_reml_counts_the_null_space(kind):
    P, _ = PENALTIES[kind]()
    y = series(P.shape[0])
    found, exact = (
        Routed(mf.Penalized(P), method).fit(y, criterion="reml")
        for method in ("iterative", "direct")
    )
    assert 0.8 < found.lam / exact.lam < 1.25
    assert found.smoother.n_unit == exact.smoother.n_unit


@pytest.mark.parametrize("kind", ["plate", "scaled laplacian", "anchored laplacian"])
def test_multigrid_serves_penalties_that_are_no_laplacian(kind, monkeypatch):
    monkeypatch.setattr(penalty.SparsePenalty, "_band_costs_under", lambda *_: False)
    monkeypatch.setattr(penalty.SparsePenalty, "_mixes_fast", False)
    P, _ = PENALTIES[kind]()
    y = series(P.shape[0])
    truth = np.linalg.inv(np.diag(1.0 * np.isfinite(y)) + 1e3 * P.toarray())
    fit = mf.Penalized(P).fit(y, 1e3, method="iterative")
    assert error(fit.fitted, truth @ np.nan_to_num(y)) < 1e-6
    if kind == "anchored laplacian":
        assert_allclose(fit.stderr**2, fit.noise_var * truth.diagonal(), rtol=0.5)


@pytest.mark.parametrize("lam", [1e-2, 1e6, 1e12, None])
def test_a_long_chain_agrees_with_whittaker(lam):
    y = series(10_000)
    found = mf.Penalized(differences(len(y), 2)).fit(y, lam, criterion="reml")
    assert error(found.fitted, mf.Whittaker(len(y)).fit(y, found.lam).fitted) < 1e-6
    if lam is None:
        assert 0.8 < found.lam / mf.Whittaker(len(y)).fit(y, criterion="reml").lam < 1.25


@pytest.mark.parametrize(("size", "order"), [(60, 4), (400, 2), (400, 4), (450, 3)])
@pytest.mark.parametrize("lam", [100, 1e12, np.inf])
def test_short_chains_of_high_order_keep_their_digits(size, order, lam):
    y = series(size)
    y[size // 3 : size // 2] = np.nan
    truth = mf.Whittaker(size, order=order).fit(y, lam).fitted
    assert error(mf.Penalized(differences(size, order)).fit(y, lam).fitted, truth) < 1e-6


def test_a_short_penalty_with_a_rough_root_is_iterated():
    y, order = series(400), np.random.default_rng(0).permutation(400)
    y[100:220] = np.nan
    fit = mf.Penalized(differences(400, 4)[order][:, order]).fit(y[order], 100)
    assert error(fit.fitted, mf.Whittaker(400, order=4).fit(y, 100).fitted[order]) < 1e-6


def test_a_large_operator_with_and_without_a_preconditioner():
    P, y = plate(48, 2), series(48**2)
    W = sp.diags_array(1.0 * np.isfinite(y))

    def exact_inverse(lam):
        return LinearOperator(P.shape, splu(sp.csc_array(W + lam * P)).solve, dtype=float)

    truth = exact_inverse(20) @ np.nan_to_num(y)
    plain = mf.Penalized(by_vectors(P)).fit(y, 20)
    assert error(plain.fitted, truth) < 1e-6
    for given in (exact_inverse, exact_inverse(20)):
        fit = mf.Penalized(by_vectors(P), preconditioner=given).fit(y, 20)
        assert error(fit.fitted, truth) < 1e-6
        assert fit.solve.iterations <= 2 < plain.solve.iterations
    with pytest.raises(mf.ConvergenceError, match="max_iter"):
        mf.Penalized(by_vectors(P)).fit(y, 20, max_iter=5)


def test_a_null_space_out_of_reach_can_be_given():
    P, y, t = by_vectors(differences(2500, 2)), series(2500), np.arange(2500)
    for options in ({"lam": np.inf}, {"criterion": "reml"}):
        with pytest.raises(ValueError, match="null_space="):
            mf.Penalized(P).fit(y, max_iter=10_000, **options)  # so that nothing rescues it
    line = mf.Penalized(P, null_space=np.vander(t, 2)).fit(y, np.inf).fitted
    seen = np.isfinite(y)
    assert_allclose(line, np.polyval(np.polyfit(t[seen], y[seen], 1), t), atol=1e-10)
    with pytest.raises(ValueError, match="null vectors"):
        mf.Penalized(P, null_space=t**2)
    with pytest.raises(ValueError, match="independent"):
        mf.Penalized(P, null_space=np.ones((2500, 2)))


@pytest.mark.parametrize("size", [40, 500])
def test_a_diagonal_penalty_shrinks_each_point(size):
    factors, y = np.arange(size) % 3, np.linspace(1, 2, size)
    for P in (factors, sp.diags_array(1.0 * factors)):
        fit = mf.Penalized(P).fit(y, 2)
        assert_allclose(fit.fitted, y / (1 + 2 * factors))
        assert_allclose(fit.df.value, np.sum(1 / (1 + 2 * factors)))
        assert_allclose(pickle.loads(pickle.dumps(fit)).smoother @ y, fit.fitted)


@pytest.mark.parametrize("lam", [1e20, 1e30])
def test_a_chain_of_high_order_is_not_at_its_limit_at_a_huge_lam(lam):
    y = np.sin(np.arange(30_000) / 3000)
    fit = mf.Penalized(3 * differences(30_000, 4)).fit(y, lam / 3)
    expected = mf.Whittaker(30_000, order=4).fit(y, lam)
    assert expected.df.value > 4.04
    assert_allclose(fit.fitted, expected.fitted, atol=1e-9)
    assert_allclose(fit.stderr, expected.stderr, rtol=1e-6)


@pytest.mark.parametrize("lam", [1e13, 1e15])
def test_iterated_errors_hold_beyond_the_range_of_the_search(lam):
    size = 10_000
    y, P = np.sin(np.arange(size) / 1000), sp.block_diag([differences(size, 2), [[1.0]]])
    fit = mf.Penalized(P).fit(np.append(y, 0), lam)
    assert fit.solve.iterations
    assert fit.noise_var == pytest.approx(mf.Whittaker(size).fit(y, lam).noise_var, rel=0.01)


@pytest.mark.parametrize("half", [20, 250])
def test_gaps_that_nothing_determines_are_refused(half):
    y = series(2 * half)
    y[half:], y[-3] = np.nan, 1  # one point cannot fix the second chain's slope
    with pytest.raises(ValueError, match="determine"):
        mf.Penalized(sp.block_diag([differences(half, 2)] * 2)).fit(y, 1)
    y[:half] = np.nan
    with pytest.raises(ValueError, match=r"determine|at least 2"):
        mf.Penalized(differences(2 * half, 2)).fit(y, 1)


@pytest.mark.parametrize("size", [30, 500])
def test_bad_penalties_are_refused(size):
    P = differences(size, 1)
    with pytest.raises(ValueError, match="symmetric"):
        mf.Penalized(sp.triu(P))
    with pytest.raises(ValueError, match="shape"):
        mf.Penalized(P[1:])
    with pytest.raises(ValueError, match="semidefinite"):
        mf.Penalized(P - 0.5 * sp.eye_array(size)).fit(series(size), 100)


@pytest.mark.parametrize(
    ("order", "lam", "decades"), [(6, 1e14, 0), (4, 1e-3, 0), (2, 1e-4, 8), (2, 1e6, 8)]
)
def test_a_root_keeps_the_digits_that_its_square_loses(order, lam, decades):
    rng, step = np.random.default_rng(0), np.roll(np.eye(36), 1, axis=1) - np.eye(36)
    root = np.linalg.matrix_power(step, order)
    weights, y = 10 ** rng.uniform(-decades, decades, 36), rng.standard_normal(36)
    weights[10:25] = 0
    with mpmath.workdps(50):
        system = mpmath.diag(weights) + lam * mpmath.matrix(root.T @ root)
        truth = np.array(mpmath.lu_solve(system, mpmath.matrix(weights * y)), float).ravel()
    model = mf.Circulant(36, order=order, weights=weights)
    assert model.fit(y, lam).method == "direct: dense factorisation"
    assert error(model.fit(y, lam).fitted, truth) < 1e-7
    assert error(model.path(y, [lam]).fitted[0], truth) < 1e-7


def regression(rows, columns):
    rng = np.random.default_rng(0)
    X = sp.random_array((rows, columns), density=8 / columns, format="csr", rng=rng)
    X = X @ sp.diags_array(1.0 * (np.arange(columns) != 5))
    y = 3 + X @ np.sin(np.arange(columns) / 9) + 0.3 * rng.standard_normal(rows)
    return X, y, rng.uniform(0.5, 2, rows)


def large_ridge(X, **options):
    return Routed(mf.Ridge(X, **options), "iterative")


@pytest.mark.parametrize("rows", [100, 600])
@pytest.mark.parametrize(
    ("P", "nullity"), [(differences(196, 2), 2), (plate(14, 1), 1), (plate(14, 2), 4)]
)
def test_large_ridge_with_a_general_penalty(rows, P, nullity):
    X, y, weights = regression(rows, 196)
    model, full = (
        large_ridge(X, weights=weights, penalty=P),
        np.column_stack([np.ones(rows), X.toarray()]),
    )
    gram, costs = full.T @ (weights[:, None] * full), scipy.linalg.block_diag(0, P.toarray())
    for lam in (1e-7, 1, 1e5):
        fit, truth = model.fit(y, lam), np.linalg.solve(gram + lam * costs, full.T @ (weights * y))
        assert error(fit.coef, truth[1:]) < 1e-6
        df = np.trace(np.linalg.solve(gram + lam * costs, gram))
        assert abs(fit.df.value - df) <= 2 * fit.df.half_width + 1e-6
    free = scipy.linalg.null_space(costs, 1e-12)
    limit = free @ np.linalg.solve(free.T @ gram @ free, free.T @ full.T @ (weights * y))
    fit = model.fit(y, np.inf)
    assert error(fit.coef, limit[1:]) < 1e-6
    assert_allclose(fit.df.value, 1 + nullity, rtol=1e-3)


@pytest.mark.parametrize("criterion", ["gcv", "reml"])
def test_large_ridge_chooses_the_lam_of_the_exact_route(criterion):
    X, y, _ = regression(600, 196)
    exact = mf.Ridge(X, penalty=differences(196, 2)).fit(y, criterion=criterion)
    model = large_ridge(X, penalty=by_vectors(differences(196, 2)))
    assert 0.7 < model.fit(y, criterion=criterion).lam / exact.lam < 1.4
    found = model.fit(y, exact.lam).smoother
    assert (
        np.sqrt(np.mean((mf.leverage(found).value - mf.leverage(exact.smoother).value) ** 2)) < 0.01
    )


def test_large_ridge_at_lam_zero():
    X, y, _ = regression(600, 196)
    fit = large_ridge(X, penalty=plate(14, 1)).fit(y, 0)
    full = np.column_stack([np.ones(600), X.toarray()])
    assert error(fit.fitted, full @ np.linalg.lstsq(full, y)[0]) < 1e-6
    assert_allclose(fit.coef[5], fit.coef[[4, 6, 19]].mean(), rtol=1e-4)
    with pytest.raises(ValueError, match="too small"):
        large_ridge(X[:100], penalty=plate(14, 1)).fit(y[:100], 0)


def test_large_ridge_refuses_a_free_direction_that_the_intercept_hides():
    one_hot = sp.csr_array((np.ones(600), (np.arange(600), np.arange(600) % 196)))
    with pytest.raises(ValueError, match="determine only 0"):
        large_ridge(one_hot, penalty=plate(14, 1)).fit(np.arange(600), 1)


@pytest.mark.parametrize("order", [1, 2])
def test_a_smooth_coefficient_curve_from_a_few_rows(order):
    rng, P = np.random.default_rng(0), differences(1100, order)
    X, y = rng.standard_normal((20, 1100)), rng.standard_normal(20)
    fit = mf.Ridge(X, intercept=False, penalty=P).fit(y, 10.0, max_iter=200)
    assert error(fit.coef, np.linalg.solve(X.T @ X + 10 * P.toarray(), X.T @ y)) < 1e-5
