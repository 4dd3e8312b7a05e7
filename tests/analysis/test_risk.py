import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.sparse.linalg import aslinearoperator

import mfshrink as mf

MODELS = {
    "ridge": lambda X, **options: mf.Ridge(X, **options),
    "standardized": lambda X, **options: mf.Ridge(X, standardize=True, **options),
    "some free": lambda X, **options: mf.Ridge(X, penalty=np.arange(X.shape[1]), **options),
    "general": lambda X, **options: mf.Ridge(X, penalty=np.eye(X.shape[1]) + 0.3, **options),
    "boosted": lambda X, **options: mf.Boosted(mf.Ridge(X, **options), 3),
    "flow": lambda X, **options: mf.GradientFlow(X, **options),
    "started": lambda X, **options: mf.GradientFlow(X, start=np.ones(X.shape[1]), **options),
    "bernstein": lambda X, **options: mf.PCR(X, degree=6, **options),
    "pcr": lambda X, **options: mf.PCR(X, **options),
}


def problem(n, p):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n + 3, p)) * rng.uniform(0.3, 2, p) + 1
    return X[:n], X[n:], rng.standard_normal(p), rng.uniform(0.5, 2, n)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("shape", [(20, 5), (6, 9)])
def test_against_simulation(name, shape):
    X, new, coef, w = problem(*shape)
    X[:, -1] = 2
    model, runs = MODELS[name](X, weights=w), 20_000
    noise = np.random.default_rng(1).standard_normal((len(X), runs)) * np.sqrt(3 / w)[:, None]
    fit = model.fit((4 + X @ coef)[:, None] + noise, 6.0)
    for points, errors in ((None, fit.coef.T - coef), (new, fit.predict(new).T - 4 - new @ coef)):
        found = mf.risk(fit.smoother, coef, 3, new=points)
        assert (abs(found.bias - errors.mean(0)) <= 4 * errors.std(0) / runs**0.5 + 1e-9).all()
        assert_allclose(found.variance, errors.var(0), 4 * (2 / runs) ** 0.5, 1e-12)
        assert_allclose(found.total_mse, (errors**2).sum(1).mean(), 4 * (2 / runs) ** 0.5)
        path = mf.risk(model, coef, 3, lams=[50, 6, 0], new=points)
        assert_allclose(path.mse[1], found.mse, atol=1e-12)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("shape", [(20, 12), (6, 9)])
def test_best_lam_and_the_range_that_beats_least_squares(name, shape):
    X, _, coef, _ = problem(*shape)
    model, lams = MODELS[name](X), np.geomspace(1e-3, 1e4, 600)
    path = mf.risk(model, coef / 3, 2, lams=lams)
    best, plain = mf.risk(model, coef / 3, 2, lams=[path.best_lam, 0]).total_mse
    assert best <= path.total_mse.min() * (1 + 1e-9)
    low, high = path.beats_least_squares
    assert low <= path.best_lam <= high
    assert (path.total_mse[(low < lams) & (lams < high)] <= plain * (1 + 1e-9)).all()
    assert (path.total_mse[lams > high][:1] > plain).all()


def test_orthonormal_design_has_closed_forms():
    coef = np.array([1.0, 2, 3])
    found = mf.risk(mf.Ridge(np.eye(3), intercept=False).smoother(1), coef, 2)
    assert found.summary().split()[-4:] == ["1", "3.5", "1.5", "5"]
    assert_allclose(found.best_lam, 3 * 2 / 14, 1e-6)
    assert_allclose(found.beats_least_squares, [0, 2 * 6 / (14 - 6)], 1e-6)


def test_limits():
    X, _, coef, _ = problem(20, 5)
    A = mf.Ridge(X).smoother(1e-20)
    clean, empty = mf.risk(A, coef, 0), mf.risk(A, 0 * coef, 1)
    assert (clean.best_lam, clean.beats_least_squares) == (0, (0, 0))
    assert (empty.best_lam, empty.beats_least_squares) == (np.inf, (0, np.inf))
    assert_allclose(clean.bias, -1e-20 * np.linalg.solve(19 * np.cov(X.T), coef))


@pytest.mark.parametrize("name", ["ridge", "flow"])
def test_large_route(name):
    X, new, coef, w = problem(500, 280)
    arguments = {"coef": coef / 5, "noise_var": 9, "lams": [100, 1000]}
    exact = [mf.risk(MODELS[name](X, weights=w), new=rows, **arguments) for rows in (None, new)]
    model = MODELS[name](aslinearoperator(X), weights=w)
    arguments["max_probes"] = 2000  # under a limit of its own, nothing gives way to a decomposition
    found, predicted = (mf.risk(model, new=rows, **arguments) for rows in (None, new))
    assert_allclose(found.bias, exact[0].bias, atol=1e-5)
    assert_allclose(found.variance, exact[0].variance, 0.5)
    assert_allclose(found.total_mse, exact[0].total_mse, 0.02)
    assert_allclose(predicted.mse, exact[1].mse, 1e-4)
    assert_allclose(found.best_lam, exact[0].best_lam, 0.1)
    assert_allclose(found.beats_least_squares, exact[0].beats_least_squares, 0.5)


def test_labels():
    X, new, coef, _ = problem(9, 3)
    model = mf.Ridge(pd.DataFrame(X, columns=list("abc")))
    assert list(mf.risk(model, coef, 1, lams=[1, 2]).bias.columns) == list("abc")
    rows = pd.DataFrame(new, index=list("xyz"), columns=list("abc"))
    found = mf.risk(model.smoother(1), coef, 1, new=rows[list("cab")]).bias
    assert_allclose(found[list("xyz")], mf.risk(model.smoother(1), coef, 1, new=new).bias)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coef": [1, 2]}, "coef must have shape"),
        ({"coef": [1, 2, np.nan]}, "coef must be finite"),
        ({"noise_var": -1}, "noise_var"),
        ({"lams": []}, "lams"),
        ({"lams": [1, np.nan]}, "lams"),
        ({"new": np.ones((2, 2))}, "new must have 3 columns"),
        ({"new": [[1, np.nan, 0]]}, "finite"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        mf.risk(mf.Ridge(np.eye(3)).smoother(1), **{"coef": [1, 2, 3], "noise_var": 1, **options})
