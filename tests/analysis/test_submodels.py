from itertools import combinations

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy import stats

import mfshrink as mf

RNG = np.random.default_rng(0)
ROOT = RNG.standard_normal((6, 4))
CASES = {
    "tall": (6, 0.8, {}),
    "wide": (3, 0.8, {"intercept": False}),
    "ridgeless": (4, 0, {}),
    "negative": (4, -0.02, {}),
    "far negative": (6, -2.5, {}),
    "infinite": (5, np.inf, {"penalty": [1, 0, 2, 1]}),
    "weights": (6, 0.8, {"weights": [1, 2, 0, 4, 5, 6], "standardize": True}),
    "some free": (5, 0.8, {"penalty": [1, 0, 2, 3]}),
    "general": (4, 0.8, {"penalty": ROOT.T @ ROOT}),
}


def case(name):
    n, lam, options = CASES[name]
    rng = np.random.default_rng(n)
    X, y = rng.standard_normal((n, 4)) + 2, rng.standard_normal(n)
    return X, y, mf.Ridge(X, **options).fit(y, lam)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("method", ["all_subsets", "elemental"])
def test_fits_average_to_ridge(name, method):
    X, y, fit = case(name)
    fits = getattr(mf.submodels(fit.smoother), method)(y)
    assert_allclose(fits.weights.sum(), 1)
    assert_allclose(fits.weights @ fits.coef, fit.coef, atol=1e-9)
    assert_allclose(fits.weights @ fits.intercept, fit.intercept, atol=1e-9)
    if name != "general":
        assert_allclose(fits.weights @ fits.predictors, mf.loe(fit.smoother), atol=1e-9)
    if method == "elemental":
        assert_allclose((fits.coef @ X.T + fits.intercept[:, None] - y)[fits.rows], 0, atol=1e-8)
        assert_allclose(fits.weights @ fits.rows, mf.leverage(fit.smoother), atol=1e-9)


@pytest.mark.parametrize("name", CASES)
def test_single_weights_and_inclusions_match_the_lists(name):
    average = mf.submodels(case(name)[2].smoother)
    subsets, fits = average.all_subsets(), average.elemental()
    listed = dict(zip(map(tuple, subsets.predictors), subsets.weights, strict=True))
    for mask in np.ndindex(2, 2, 2, 2):
        assert_allclose(average.weight(np.flatnonzero(mask)), listed.get(mask, 0), atol=1e-12)
    for rows, columns in [([0], []), ([], [2]), ([0, 1], [3]), ([1], [0, 1]), ([], [])]:
        through, kept = fits.rows[:, rows], fits.predictors[:, columns]
        inside, outside = through.all(1) & ~kept.any(1), ~through.any(1) & kept.all(1)
        assert_allclose(average.inclusion(rows, columns), fits.weights @ inside, atol=1e-9)
        assert_allclose(average.exclusion(rows, columns), fits.weights @ outside, atol=1e-9)


def test_against_determinants_and_least_squares():
    X, y = np.random.default_rng(0).standard_normal((7, 4)), np.arange(7.0)
    X[:, 3] = X[:, 0] - X[:, 1]
    lams, G = np.array([0.5, 1, 2, 3]), X.T @ X
    fits = mf.submodels(mf.Ridge(X, intercept=False, penalty=lams).smoother(1)).all_subsets(y)
    assert len(fits) == 14
    for J, weight, coef in zip(fits.predictors, fits.weights, fits.coef, strict=True):
        product = np.linalg.det(G[np.ix_(J, J)]) * lams[~J].prod()
        assert_allclose(weight, product / np.linalg.det(G + np.diag(lams)))
        assert_allclose(coef[J], np.linalg.lstsq(X[:, J], y)[0])


def test_elemental_fits_of_a_one_hot_design():
    X, y = np.eye(3)[[0, 0, 1, 1, 2, 2]], np.arange(6.0) ** 2
    fit = mf.Ridge(X).fit(y, 0.5)
    fits = mf.submodels(fit.smoother).elemental(y)
    assert fits.weights.min() > 1e-6
    assert_allclose(fits.weights @ fits.coef, fit.coef)


@pytest.mark.parametrize("name", ["tall", "wide", "ridgeless", "some free", "general"])
def test_samples_follow_the_weights(name):
    average = mf.submodels(case(name)[2].smoother)
    fits, draws = average.all_subsets(), average.sample(1500, rng=3)
    counts = (draws[:, None] == fits.predictors).all(axis=2).sum(axis=0)
    assert counts.sum() == 1500
    assert stats.chisquare(counts, 1500 * fits.weights).pvalue > 1e-3
    assert np.array_equal(draws[:5], average.sample(5, rng=3))


def test_large_p_stays_in_logs():
    X = sp.random_array((150, 20_000), density=0.02, rng=0, format="csr")
    average = mf.submodels(mf.Ridge(X, intercept=False).smoother(1e-3))
    (J,) = average.sample()
    for subset in (np.flatnonzero(J), [5]):
        part = X[:, subset].toarray()
        whole = np.linalg.slogdet((X @ X.T).toarray() / 1e-3 + np.eye(150))[1]
        assert_allclose(
            average.log_weight(subset), np.linalg.slogdet(part.T @ part / 1e-3)[1] - whole
        )
    assert average.weight([5]) == 0
    for method in (average.all_subsets, average.elemental):
        with pytest.raises(ValueError, match="too many"):
            method()


def test_bad_input():
    X, y, fit = case("negative")
    average = mf.submodels(fit.smoother)
    with pytest.raises(ValueError, match="signed"):
        average.sample()
    with pytest.raises(ValueError, match="negative"):
        average.log_weight(next(combinations(range(4), 2)))
    with pytest.raises(ValueError, match="y must have shape"):
        average.all_subsets(y[1:])
    with pytest.raises(ValueError, match="Ridge"):
        mf.submodels(mf.GradientFlow(X).smoother(1))
    with pytest.raises(ValueError, match="positive definite"):
        mf.submodels(mf.Ridge(X, penalty=4 * np.eye(4) - 1).smoother(1))


def test_summaries():
    models = mf.submodels(mf.Ridge([[1, 0, 1], [0, 1, 1]], intercept=False).smoother(1))
    assert models.summary().endswith("1.25 predictors on average")
    assert models.all_subsets().summary().splitlines()[2].split() == ["0.25", "[2]"]
