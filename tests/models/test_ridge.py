"""Ridge against dense algebra, on the exact route and on the iterative one."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.fft import dct, idct, idctn
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import mfshrink as mf
from mfshrink.operators.dense_matrix import DenseMatrix
from reference import score
from routes import Routed

SHAPES = pytest.mark.parametrize("shape", [(150, 60), (60, 150)], ids=["tall", "wide"])


@pytest.fixture(params=["direct", "iterative"])
def route(request):
    return request.param


def ridge(route, X, **options):
    return Routed(mf.Ridge(X, **options), route)


def make(shape, seed=0, noise=1.0, density=0.3):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal(shape) * (rng.random(shape) < density) * rng.uniform(0.5, 2, shape[1])
    return X, 3 + X @ rng.standard_normal(shape[1]) / 3 + noise * rng.standard_normal(shape[0])


class Dense:
    """The same fit by least squares on the stacked system."""

    def __init__(self, X, lam, weights=None, penalty=None, intercept=True):
        n, p = X.shape
        self.w = w = np.ones(n) if weights is None else weights
        self.share = intercept * w / w.sum()
        self.means = self.share @ X
        root = np.eye(p) if penalty is None else penalty
        stacked = np.vstack([np.sqrt(w)[:, None] * (X - self.means), np.sqrt(lam) * root])
        norms = np.linalg.norm(stacked, axis=0) if lam else np.ones(p)
        inverse = np.linalg.pinv(stacked / norms, rcond=1e-12) / norms[:, None]
        self.to_coef = inverse[:, :n] * np.sqrt(w) @ (np.eye(n) - self.share)
        self.A = (X - self.means) @ self.to_coef + self.share
        self.n_unit = intercept + p - np.linalg.matrix_rank(root)

    def score(self, y, criterion):
        return score(criterion, self.A, y, self.w, self.n_unit)


def assert_close(actual, expected, rtol=2e-6):
    assert np.linalg.norm(actual - expected) <= rtol * np.linalg.norm(expected)


def assert_fits(fit, dense, y, rtol=2e-6):
    assert_close(fit.coef, dense.to_coef @ y, rtol)
    assert_close(fit.fitted, dense.A @ y, rtol)
    assert abs(fit.df.value - np.trace(dense.A)) <= 2 * fit.df.half_width + 1e-7


@pytest.mark.parametrize(
    ("lam", "coef", "df"),
    [(1, (0.125, 0.625, 0.75), 1.25), (0, (0, 1, 1), 2), (-0.5, (-0.4, 1.6, 1.2), 3.2)],
)
def test_tiny_case(route, lam, coef, df):
    fit = ridge(route, [[1, 0, 1], [0, 1, 1]], intercept=False).fit([1, 2], lam)
    assert_allclose(fit.coef, coef, atol=1e-6)
    assert fit.df.value == pytest.approx(df, rel=1e-2 if route == "iterative" else 1e-12)


def with_duplicates(X):
    entries = sp.coo_array(X)
    rows, columns = (np.tile(index, 2) for index in entries.coords)
    return sp.coo_array((np.tile(entries.data / 2, 2), (rows, columns)), X.shape)


def with_wide_indices(X):
    X = sp.csr_array(X)
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    return X


def as_products(X):
    return LinearOperator(X.shape, lambda v: X @ v, lambda v: X.T @ v, dtype=float)


def sized(shape, store):
    """An operator with a side of up to 200 is read whole, and is then an array."""
    return tuple(side + 150 for side in shape) if store is as_products else shape


def read_only(X):
    X = np.asfortranarray(X)
    X.flags.writeable = False
    return X


STORAGE = [np.array, read_only, sp.csr_matrix, sp.csc_array, with_duplicates, with_wide_indices]


@SHAPES
@pytest.mark.parametrize("store", [*STORAGE, as_products])
def test_storage_does_not_change_the_fit(route, shape, store):
    X, y = make(sized(shape, store))
    w = np.random.default_rng(1).uniform(0.2, 3, len(y))
    fit, dense = ridge(route, store(X), weights=w).fit(y, 2), Dense(X, 2, w)
    assert_fits(fit, dense, y)
    assert_close(fit.predict(store(X[:7])), dense.A[:7] @ y)


@pytest.mark.parametrize("dtype", [np.int8, bool, np.float32])
@pytest.mark.parametrize("store", [np.array, sp.csr_array])
def test_narrow_types_are_read_as_float64(route, dtype, store):
    X, y = make((150, 30))
    X = (20 * X).astype(dtype)
    assert_fits(ridge(route, store(X)).fit(y, 3), Dense(X.astype(float), 3), y)


@SHAPES
@pytest.mark.parametrize("store", [np.array, sp.csr_array, as_products])
@pytest.mark.parametrize(("level", "spread"), [(1.7e9, 3e7), (1e8, 1)])
def test_a_column_far_from_zero(route, shape, store, level, spread):
    X, y = make(sized(shape, store))
    X[:, 3] = (level + spread * np.random.default_rng(2).random(len(y))) - level
    dense = Dense(X, 1)
    X[:, 3] += level
    fit = ridge(route, store(X)).fit(y, 1)
    assert_fits(fit, dense, y)
    assert_close(fit.predict(X), dense.A @ y)


@SHAPES
def test_weights_scale_against_lam(route, shape):
    X, y = make(shape)
    assert_fits(ridge(route, X, weights=np.full(len(y), 2)).fit(y, 6), Dense(X, 3), y)


@SHAPES
def test_huge_weights_with_small_lam(route, shape):
    X, y = make(shape)
    w = np.geomspace(2e5, 2e11, len(y))
    assert_fits(ridge(route, X, weights=w).fit(y, 1e-3), Dense(X, 1e-3, w), y)


@SHAPES
@pytest.mark.parametrize("store", [np.array, sp.csr_array, as_products])
def test_zero_weights_drop_rows_when_standardised(route, shape, store):
    X, y = make(sized(shape, store))
    X[:, 0], X[:, 1] = 0, 7
    kept = np.arange(len(y)) % 3 > 0
    fit = ridge(route, store(X), standardize=True, weights=kept).fit(y, 0.5)
    norms = np.linalg.norm(X[kept, 2:] - X[kept, 2:].mean(0), axis=0)
    dense = Dense(X[kept, 2:], 0.5, penalty=np.diag(norms))
    assert (fit.coef[:2] == 0).all()
    assert_close(fit.coef[2:], dense.to_coef @ y[kept])
    assert fit.df.value == pytest.approx(np.trace(dense.A), abs=2 * fit.df.half_width + 1e-9)
    tolerance = 1e-9 if route == "direct" else 0.1
    assert fit.score == pytest.approx(dense.score(y[kept], "gcv"), rel=tolerance)


@SHAPES
def test_the_adjoint_with_zero_weights(route, shape):
    X, y = make(shape)
    w = np.random.default_rng(1).integers(0, 3, len(y)).astype(float)
    for lam in (2, 0):
        assert_close(ridge(route, X, weights=w).smoother(lam).T @ y, Dense(X, lam, w).A.T @ y, 1e-5)


@SHAPES
@pytest.mark.parametrize("kind", ["factors", "some free", "differences"])
def test_penalties(route, shape, kind):
    X, y = make(shape)
    factors = np.random.default_rng(1).uniform(0.1, 10, shape[1])
    factors[:3] *= kind != "some free"
    root = np.diff(np.eye(shape[1]), axis=0) if kind == "differences" else np.diag(factors**0.5)
    penalty = sp.csr_array(root.T @ root) if kind == "differences" else factors
    model = ridge(route, sp.csr_array(X), penalty=penalty)
    assert_fits(model.fit(y, 4), Dense(X, 4, penalty=root), y, 1e-5)
    assert model.fit(y, np.inf).df.value == pytest.approx(Dense(X, 4, None, root).n_unit, abs=0.05)


@SHAPES
@pytest.mark.parametrize("collinear", [False, True])
@pytest.mark.parametrize("lam", [0, 1e-15])
def test_ridgeless_is_the_fit_of_least_norm(route, shape, collinear, lam):
    X, y = make(shape)
    if collinear:
        X[:, 1], X[1] = 2 * X[:, 0] - X[:, 2], X[0]
        X[1, 1] = X[0, 1] = 2 * X[0, 0] - X[0, 2]
    assert_fits(ridge(route, sp.csr_array(X)).fit(y, lam), Dense(X, 0), y, 1e-5)


@SHAPES
def test_negative_lam(route, shape):
    X, y = make(shape)
    U, s, Vt = np.linalg.svd(X - X.mean(0), full_matrices=False)
    rank = min(shape[0] - 1, shape[1])
    lam = -(s[rank - 1] ** 2) / 2
    fit = ridge(route, X).fit(y, lam)
    assert_close(fit.coef, Vt[:rank].T @ ((s / (s**2 + lam)) * (U.T @ y))[:rank], 1e-5)
    df = 1 + (s**2 / (s**2 + lam))[:rank].sum()
    assert fit.df.value == pytest.approx(df, abs=2 * fit.df.half_width + 1e-9)
    with pytest.raises(ValueError, match="eigenvalue"):
        ridge(route, X).fit(y, -(s[5] ** 2))


@SHAPES
@pytest.mark.parametrize("criterion", ["gcv", "reml", "aicc"])
def test_automatic_lam_minimises_the_dense_criterion(route, shape, criterion):
    X, y = make(shape, noise=2)
    w = np.random.default_rng(1).uniform(0.5, 2, len(y))
    fit = ridge(route, sp.csr_array(X), weights=w).fit(y, criterion=criterion)
    reached = Dense(X, fit.lam, w).score(y, criterion)
    best = min(Dense(X, lam, w).score(y, criterion) for lam in np.geomspace(1, 1e3, 25))
    unit = {"gcv": best, "aicc": 1, "reml": len(y)}[criterion]
    assert reached <= best + (1e-7 if route == "direct" else 2e-3) * unit
    assert fit.score == pytest.approx(reached, abs=(1e-8 if route == "direct" else 0.04) * unit)


@pytest.mark.parametrize("criterion", ["gcv", "reml", "aicc"])
def test_the_best_lam_may_be_a_limit(route, criterion):
    X, y = make((100, 50), noise=0)
    noiseless = ridge(route, X).fit(y, criterion=criterion)
    assert (noiseless.lam, noiseless.at_boundary) == (0, True)
    assert_close(noiseless.fitted, y)
    noise = np.random.default_rng(3).standard_normal(100)
    noise -= 0.5 * Dense(X, 0).A @ noise
    hopeless = ridge(route, X).fit(noise, criterion=criterion)
    assert (hopeless.lam, hopeless.at_boundary, hopeless.df.value) == (np.inf, True, 1)
    assert_allclose(hopeless.fitted, noise.mean())


@pytest.mark.parametrize("criterion", ["gcv", "reml"])
def test_interpolation_may_be_best_for_a_wide_design(route, criterion):
    X, _ = make((60, 150))
    y = X @ X.T @ np.random.default_rng(4).standard_normal(60)
    fit = ridge(route, X).fit(y, criterion=criterion)
    assert (fit.lam, fit.at_boundary) == (0, True)
    limit = Dense(X, 1e-5).score(y, criterion)
    assert fit.score == pytest.approx(limit, rel=1e-5 if route == "direct" else 0.05)


@pytest.mark.parametrize("criterion", ["gcv", "reml"])
@pytest.mark.parametrize("kind", [mf.Ridge, lambda X, **o: mf.Boosted(mf.Ridge(X, **o))])
def test_repeated_rows_do_not_force_interpolation(route, criterion, kind):
    X, y = make((60, 150), noise=2)
    rows = np.r_[np.arange(60), 7, 7, 30]
    if route == "iterative" and criterion == "reml" and kind is not mf.Ridge:
        fit = kind(X[rows]).fit(y[rows], criterion="reml", method=route)
        assert fit.method.endswith("lam by a direct search")  # it has no iterative REML
        assert fit.lam == pytest.approx(kind(X[rows]).fit(y[rows], criterion="reml").lam)
        return
    # Probes cannot rule out interpolation under a steep filter, so the search may fall back.
    merged = kind(X, weights=np.bincount(rows)).fit(y, criterion=criterion, method=route)
    fit = kind(X[rows]).fit(y[rows], criterion=criterion, method=route)
    assert fit.method.startswith(route)
    assert 1 < fit.lam == pytest.approx(merged.lam, rel=1e-6 if route == "direct" else 0.3)


def test_leave_one_out_equals_refits():
    X, y = make((6, 2), density=1)
    w = np.arange(1.0, 7)
    left_out = np.array([y[i] - Dense(X, 2, w * (np.arange(6) != i)).A[i] @ y for i in range(6)])
    fit = mf.Ridge(X, weights=w).fit(y, 2, criterion="loo")
    assert fit.score == pytest.approx(w @ left_out**2 / 6)
    assert_allclose(fit.loo_residuals, left_out)


@SHAPES
def test_a_path_in_any_order(route, shape):
    X, y = make(shape)
    X[:, :10] *= 10  # uneven columns bring in both pencils of a wide design
    lams = np.array([3, 0, 1e4, 0.02, np.inf, 30, 3, 0.5, 300])
    path = ridge(route, sp.csr_array(X)).path(y, lams)
    assert not np.isnan(path.score).any()
    for row, lam in enumerate(lams):
        dense = Dense(X, min(lam, 1e30))
        assert_allclose(
            path.coef[row], dense.to_coef @ y, atol=1e-5 * abs(path.coef[row]).max() + 1e-20
        )
        assert abs(path.df.value[row] - np.trace(dense.A)) <= 2 * path.df.half_width[row] + 1e-7
        if lam:
            tolerance = 1e-6 if route == "direct" else 0.05
            assert path.score[row] == pytest.approx(dense.score(y, "gcv"), rel=tolerance)


@SHAPES
@pytest.mark.parametrize("unevenness", [0, 1])
def test_a_long_path_of_several_targets(route, shape, unevenness):
    rng = np.random.default_rng(0)
    X, Y = rng.standard_normal(shape), rng.standard_normal((shape[0], 3)) * [1, 0, 1e100]
    X *= rng.lognormal(0, unevenness, shape[1])
    lams = np.r_[np.geomspace(1e-2, 1e3, 20), 0]
    path = ridge(route, X).path(Y, lams)
    for coef, lam in zip(path.coef, lams, strict=True):
        assert_close(coef / [1, 1, 1e100], Dense(X, lam).to_coef @ Y / [1, 1, 1e100])


@SHAPES
def test_given_lams_for_each_target(route, shape):
    X, y = make(shape)
    lams = np.array([2, np.inf, 0.1, 3, 0, 2])
    fit = ridge(route, X).fit(np.outer(y, np.ones(6)), lams)
    expected = [Dense(X, min(lam, 1e30)).to_coef @ y for lam in lams]
    assert_close(fit.coef.T, np.array(expected))
    assert not ridge(route, X).fit(np.outer(y, [1, 2]), [np.inf] * 2).coef.any()


@SHAPES
def test_lam_for_given_df(route, shape):
    X, _ = make(shape)
    model = ridge(route, sp.csr_array(X))
    reached = np.trace(Dense(X, model.smoother(df=25).lam).A)
    assert reached == pytest.approx(25, rel=1e-9 if route == "direct" else 0.015)
    with pytest.raises(ValueError, match="df must be at most"):
        model.smoother(df=70)


def test_many_targets_with_a_lam_each(route):
    X, _ = make((150, 60))
    Y = np.column_stack([make((150, 60), noise=noise)[1] for noise in np.geomspace(0.3, 3, 11)])
    fit = ridge(route, sp.csr_array(X)).fit(Y, per_target=True)
    assert (np.diff(fit.lam) > 0).all()
    for target in (0, 5, 10):
        dense = Dense(X, fit.lam[target])
        assert_close(fit.coef[:, target], dense.to_coef @ Y[:, target])
        assert fit.lam[target] == pytest.approx(ridge(route, X).fit(Y[:, target]).lam, rel=0.15)


@pytest.mark.parametrize("shape", [(2530, 2510), (2510, 2530)])
def test_a_large_array_forms_its_gram_matrix(shape):
    rank, rng = min(shape), np.random.default_rng(0)
    s = np.geomspace(300, 0.1, rank)
    X = np.zeros(shape)
    X[range(rank), range(rank)] = s
    X = idctn(X, norm="ortho")  # so the singular vectors are cosines
    y = X @ rng.standard_normal(shape[1]) + 3 * rng.standard_normal(shape[0])

    def coef(lam):
        return idct(s / (s**2 + lam) * dct(y, norm="ortho")[:rank], n=shape[1], norm="ortho")

    fit = mf.Ridge(X, intercept=False).fit(y, 1.0)
    assert fit.method.startswith("iterative")
    assert fit.solve.iterations <= 3
    assert_close(fit.coef, coef(1.0))


@SHAPES
@pytest.mark.parametrize("steps", [0, 20, 500])
@pytest.mark.parametrize("exact_limit", [0, 100])
def test_a_formed_gram_matrix(monkeypatch, shape, steps, exact_limit):
    # Only "auto" forms it, and at sizes where a search is too slow for a test.
    monkeypatch.setattr(DenseMatrix, "exact_limit", exact_limit)
    monkeypatch.setattr(DenseMatrix, "forming_cost", steps)
    X, y = make(shape, noise=3)
    X = X.cumsum(axis=1)
    model = mf.Ridge(X)
    for lam in (1e-6, 1, 1e9):
        assert_fits(model.fit(y, lam), Dense(X, lam), y)
    if steps != 20:
        assert (model.fit(y, 1e5).solve.iterations > 3) == (steps == 500)
    fit = model.fit(y + X[:, 30])
    assert fit.method.startswith("direct" if exact_limit else "iterative")
    assert_fits(fit, Dense(X, fit.lam), y + X[:, 30])
    assert_close(model.path(y, [3, 2, 1]).coef[2], Dense(X, 1).to_coef @ y)


@pytest.mark.parametrize("shape", [(50_000, 10), (10, 50_000), (1_000, 1_000_000)])
def test_no_square_array_of_the_long_side(shape):
    rng = np.random.default_rng(0)
    X = sp.random_array(shape, density=min(1, 2e5 / np.prod(shape)), format="csr", rng=rng)
    y = rng.standard_normal(shape[0])
    tracemalloc.start()
    fit = mf.Ridge(X).fit(y, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e8
    assert_close(fit.coef, X.T @ fit.residuals, 1e-8)


def test_an_operator_under_a_general_penalty_at_lam_zero():
    rng, steps = np.random.default_rng(0), np.diff(np.eye(210), axis=0)
    X, y = rng.standard_normal((300, 210)), rng.standard_normal(300)
    model = mf.Ridge(aslinearoperator(X), penalty=steps.T @ steps, intercept=False)
    assert_close(model.fit(y, 0.0).coef, np.linalg.lstsq(X, y)[0])


def test_a_missed_tolerance_raises_with_the_best_fit():
    X, y = make((150, 60))
    dense, X = Dense(X, 1), sp.csr_array(X)
    needed = ridge("iterative", X).fit(y, 1).solve.iterations
    assert ridge("iterative", X).fit(y, 1, max_iter=needed).solve.converged
    with pytest.raises(mf.ConvergenceError, match="max_iter") as caught:
        ridge("iterative", X).fit(y, 1, max_iter=needed - 3)
    assert_close(caught.value.result.coef, dense.to_coef @ y, 1e-3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"X": [[1, np.nan], [2, 3]]}, ValueError, r"X must be finite.*\(0, 1\)"),
        ({"X": sp.csr_array([[1, 0], [np.inf, 3]])}, ValueError, r"X must be finite.*\(1, 0\)"),
        ({"X": [1, 2]}, ValueError, "2 axes"),
        ({"X": [["a", "b"], ["c", "d"]]}, TypeError, "real numbers"),
        ({"X": np.eye(2) * 1j}, TypeError, "complex"),
        ({"weights": [1, -1]}, ValueError, "negative"),
        ({"weights": [1, 1, 1]}, ValueError, "shape"),
        ({"penalty": [1, -1]}, ValueError, "semidefinite"),
        ({"penalty": [[1, 1], [0, 1]]}, ValueError, "symmetric"),
        ({"column_norms": [1, 1]}, ValueError, "operator"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        mf.Ridge(**{"X": np.eye(2), **options})


@pytest.mark.parametrize("lam", [1e-8, 1e-11])
def test_aliased_columns_add_nothing_to_the_df_of_a_noise_variance(lam):
    rng, n = np.random.default_rng(0), 900
    finest = rng.integers(0, 300, n)
    factors = finest, finest // 3, finest // 30, rng.integers(0, 120, n)
    X = sp.hstack([sp.csr_array((np.ones(n), (np.arange(n), f))) for f in factors], "csr")
    y = X @ rng.standard_normal(X.shape[1]) + rng.standard_normal(n)
    coef, _, rank, _ = np.linalg.lstsq(X.toarray(), y, 1e-10)
    fit = mf.Ridge(X).fit(y, lam, method="iterative")
    assert fit.noise_var == pytest.approx(np.sum((y - X @ coef) ** 2) / (n - rank), 0.04)
