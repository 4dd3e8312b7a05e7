"""twice, bernstein, ensemble, distance and symmetrize, against dense algebra."""

import pickle

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
from numpy.linalg import norm
from numpy.testing import assert_allclose
from scipy.sparse.linalg import LinearOperator
from scipy.special import betainc

import mfshrink as mf
from mfshrink.linalg import matrix_function
from reference import boosted

N = 260


def counted(matrix):
    def product(v):
        operator.count += 1
        return matrix @ v

    operator = LinearOperator(
        matrix.shape, matvec=product, rmatvec=lambda v: matrix.T @ v, dtype=float
    )
    operator.count = 0
    return operator


def dense(A):
    return A @ np.eye(A.shape[0])


def with_spectrum(q, seed=0):
    vectors = np.linalg.qr(np.random.default_rng(seed).standard_normal((len(q), len(q))))[0]
    return (vectors * q) @ vectors.T, vectors


def kernel_smoother(n, width=0.02):
    x = np.sort(np.random.default_rng(0).random(n))
    kernel = np.exp(-0.5 * ((x[:, None] - x) / width) ** 2)
    return kernel / kernel.sum(axis=1, keepdims=True)


@pytest.mark.parametrize("n", [30, N])
@pytest.mark.parametrize("rounds", [1, 2, 7, 1000])
def test_twicing_a_users_operator(n, rounds):
    matrix, _ = with_spectrum(np.geomspace(1e-6, 1, n))
    y = np.random.default_rng(1).standard_normal((n, 2))
    assert_allclose(mf.twice(counted(matrix), rounds) @ y, boosted(matrix, rounds) @ y, atol=1e-8)


def test_a_thousand_rounds_cost_one_krylov_run():
    q = np.linspace(0, 1, 5000)
    operator, y = counted(sp.diags_array(q)), np.ones(5000)
    assert_allclose(mf.twice(operator, 1000) @ y, 1 - (1 - q) ** 1000, atol=1e-8)
    assert operator.count < 220


@pytest.mark.parametrize("degree", [2, 6, 40, 1000])
def test_bernstein_is_stable(degree):
    q = np.linspace(0, 1, N)
    matrix, vectors = with_spectrum(q)
    y = np.random.default_rng(1).standard_normal(N)
    expected = vectors @ (betainc(degree / 2, degree / 2 + 1, q) * (vectors.T @ y))
    assert_allclose(mf.bernstein(counted(matrix), degree) @ y, expected, atol=1e-8)


@pytest.mark.parametrize("n", [40, N])
def test_operators_that_are_not_symmetric(n):
    rng, q = np.random.default_rng(0), np.linspace(0, 1, n)
    basis = np.eye(n) + 0.3 * rng.standard_normal((n, n)) / np.sqrt(n)
    matrix, y = (basis * q) @ np.linalg.inv(basis), rng.standard_normal(n)
    soft = (basis * betainc(500, 501, q)) @ np.linalg.inv(basis)
    for A, expected in [
        (mf.bernstein(matrix, 1000), soft),
        (mf.twice(matrix, 50), boosted(matrix, 50)),
    ]:
        assert_allclose(A @ y, expected @ y, atol=1e-8)
        assert_allclose(A.T @ y, expected.T @ y, atol=1e-8)


def test_many_rounds_of_a_kernel_smoother_cost_far_fewer_products():
    matrix = kernel_smoother(600, 0.004)
    operator, y = counted(matrix), np.random.default_rng(0).standard_normal(600)
    assert_allclose(mf.twice(operator, 1000) @ y, boosted(matrix, 1000) @ y, atol=1e-7)
    assert operator.count < 250


def test_eigenvalues_beyond_the_unit_interval():
    matrix, _ = with_spectrum(np.linspace(-0.05, 1.8, N))
    y = np.ones(N)
    assert_allclose(mf.twice(matrix, 31) @ y, boosted(matrix, 31) @ y, atol=1e-8)


@pytest.mark.parametrize("scale", [1e-150, 1e150])
def test_extreme_scales_and_exhausted_spaces(scale):
    y = np.random.default_rng(0).standard_normal(N)
    for matrix in np.eye(N), np.zeros((N, N)), np.full((N, N), 0.01 / N):
        assert_allclose(
            mf.twice(matrix, 100) @ (scale * y) / scale, boosted(matrix, 100) @ y, atol=1e-10
        )


def test_a_basis_over_its_cap_is_made_twice(monkeypatch):
    operator = counted(sp.diags_array(np.linspace(0, 1, N)))
    A, y = mf.twice(operator, 100), np.ones(N)
    operator.count, kept = 0, A @ y
    once, operator.count = operator.count, 0
    monkeypatch.setattr(matrix_function, "MAX_BASIS_BYTES", 10 * y.nbytes)
    assert_allclose(A @ y, kept, atol=1e-13)
    assert operator.count > 1.5 * once


@pytest.mark.parametrize("rounds", [3, 200])
def test_weights_gaps_and_a_large_level(rounds):
    rng = np.random.default_rng(0)
    weights = rng.random(N) * (rng.random(N) > 0.3)
    base, y = mf.Whittaker(N, weights=weights).smoother(1e4), rng.standard_normal(N)
    A, expected = pickle.loads(pickle.dumps(mf.twice(base, rounds))), boosted(dense(base), rounds)
    assert_allclose(A @ y, expected @ y, atol=1e-8)
    assert_allclose(A @ (y + 1e7) - 1e7, expected @ y, atol=1e-5)
    assert_allclose(A.T @ y, expected.T @ y, atol=1e-8)


@pytest.mark.parametrize("base", ["series", "circulant", "user"])
@pytest.mark.parametrize("function", [mf.twice, mf.bernstein])
def test_polynomials_can_be_measured(base, function):
    n = 400
    smoother = (mf.Circulant if base == "circulant" else mf.Whittaker)(n).smoother(0.5)
    q = np.linalg.eigvalsh(dense(smoother)).clip(0, 1)
    q = 1 - (1 - q) ** 20 if function is mf.twice else betainc(10, 11, q)
    A = function(dense(smoother) if base == "user" else smoother, 20)
    for estimate, truth in zip(mf.trace(A, power=(1, 2)), [q.sum(), q @ q], strict=True):
        assert abs(estimate.value - truth) <= 2 * estimate.half_width + 1e-9
    k = np.arange(n + 1)
    assert np.abs(mf.spectrum(A).pmf(k) - mf.Spectrum.from_eigenvalues(q).pmf(k)).sum() / 2 < 0.06
    assert abs(mf.leverage(A, n_probes=16).value.mean() - q.mean()) < 0.02


def test_an_ensemble_is_the_weighted_sum():
    rng, n = np.random.default_rng(0), 40
    parts = [
        mf.Whittaker(n, weights=rng.random(n)).smoother(5.0),
        mf.Ridge(rng.standard_normal((n, 4))).smoother(2.0),
        counted(kernel_smoother(n)),
    ]
    expected = sum(w * dense(part) for w, part in zip([0.5, 0.2, 0.1], parts, strict=True))
    A = mf.ensemble(iter(parts), [0.5, 0.2, 0.1])
    assert_allclose(dense(A), expected, atol=1e-12)
    assert_allclose(dense(A.T), expected.T, atol=1e-12)
    assert_allclose(mf.leverage(A).value, expected.diagonal(), atol=1e-12)
    assert_allclose(
        mf.trace(mf.ensemble(parts[:2])).value, np.trace(dense(parts[0]) + dense(parts[1])) / 2
    )


def test_members_with_the_same_weights_have_a_spectrum():
    weights = np.random.default_rng(0).random(50)
    A = mf.ensemble([mf.Whittaker(50, order=k, weights=weights).smoother(9.0) for k in (1, 3)])
    q = np.linalg.eigvals(dense(A)).real
    assert_allclose(mf.spectrum(A).var(), q @ (1 - q), rtol=1e-8)


@pytest.mark.parametrize("n", [50, 500])
def test_distance_is_the_spectral_norm(n):
    A, B, C = (
        mf.Whittaker(n).smoother(50.0),
        mf.Circulant(n, order=1).smoother(5.0),
        kernel_smoother(n),
    )
    assert_allclose(mf.distance(A, B), norm(dense(A) - dense(B), 2), rtol=2e-4)
    assert_allclose(mf.distance(A, C), norm(dense(A) - C, 2), rtol=2e-4)
    assert mf.distance(A, A) == 0


def symmetrized(matrix, method):
    if method == "average":
        return (matrix + matrix.T) / 2
    if method == "singular":
        return scipy.linalg.polar(matrix, "left")[1]
    return np.eye(len(matrix)) - scipy.linalg.polar(np.eye(len(matrix)) - matrix)[1]


@pytest.mark.parametrize("method", ["average", "singular", "cohen"])
@pytest.mark.parametrize("iterate", [False, True])
def test_symmetrize(method, iterate, monkeypatch):
    if iterate:
        monkeypatch.setattr("mfshrink.engines.smoothers.symmetrize._DENSE_SIZE", 0)
    rng = np.random.default_rng(0)
    matrix = 0.2 * np.eye(N) + 0.6 * kernel_smoother(N)
    A, expected, y = (
        mf.symmetrize(matrix, method),
        symmetrized(matrix, method),
        rng.standard_normal(N),
    )
    assert norm(A @ y - expected @ y) <= (1e-3 if iterate else 1e-12) * norm(y)
    df = mf.trace(A)
    assert abs(df.value - np.trace(expected)) <= 2 * df.half_width + 1e-9
    assert_allclose(mf.spectrum(A).var(), np.trace(expected - expected @ expected), rtol=1e-6)

    matrix = kernel_smoother(N)
    with pytest.raises(ValueError, match=r"outside \[0, 1\]"):
        mf.symmetrize(np.roll(matrix, 9, axis=1), method)
    expected = symmetrized(matrix, method) @ y
    assert norm(mf.symmetrize(matrix, method, check=False) @ y - expected) <= 1e-3 * norm(y)


def test_cohens_root_of_nearest_neighbours_on_smooth_and_rough_data(monkeypatch):
    monkeypatch.setattr("mfshrink.engines.smoothers.symmetrize._DENSE_SIZE", 0)
    rng = np.random.default_rng(0)
    x = np.sort(rng.random(N))
    matrix = (np.abs(x[:, None] - x).argsort(axis=1).argsort(axis=1) < 7) / 7
    Y = np.column_stack([x, rng.standard_normal(N)])
    errors = mf.symmetrize(matrix, "cohen", check=False) @ Y - symmetrized(matrix, "cohen") @ Y
    assert (norm(errors, axis=0) <= 1e-3 * norm(Y, axis=0)).all()


def test_the_published_counterexample():
    for method, values in [("average", [-0.5, 0.5]), ("cohen", [-0.618034, 0.381966])]:
        A = mf.symmetrize([[0, 1], [0, 0]], method, check=False)
        assert_allclose(np.linalg.eigvalsh(dense(A)), values, atol=1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mf.twice(np.eye(2), 0), ValueError, "rounds must be at least 1"),
        (lambda: mf.twice(np.eye(2), 2.5), TypeError, "rounds must be an integer"),
        (lambda: mf.twice(np.ones((2, 3))), ValueError, "square"),
        (lambda: mf.twice(mf.Whittaker(9)), TypeError, "model.smoother"),
        (lambda: mf.bernstein(np.eye(2), 3), ValueError, "degree must be even"),
        (lambda: mf.bernstein(np.eye(2), 0), ValueError, "degree must be at least 2"),
        (lambda: mf.ensemble([]), ValueError, "empty"),
        (lambda: mf.ensemble([np.eye(2), np.eye(3)]), ValueError, r"smoothers\[1\] has shape"),
        (lambda: mf.ensemble([np.eye(2)], [1, 2]), ValueError, "weights must have shape"),
        (lambda: mf.distance(np.eye(2), np.eye(3)), ValueError, "B has"),
        (lambda: mf.symmetrize(np.eye(2), "mean"), ValueError, "method must be one of"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
