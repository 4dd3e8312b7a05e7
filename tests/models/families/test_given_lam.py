"""Every model and family at a given lam, against dense algebra and peers."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
from numpy.testing import assert_allclose
from scipy.interpolate import BSpline
from scipy.linalg import block_diag
from scipy.sparse.linalg import aslinearoperator
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import mfshrink as mf
from family_reference import draw, newton, parts
from mfshrink import terms
from mfshrink.fitting import irls
from mfshrink.linalg.report import SolveReport, StopReason
from reference import differences, error

FAMILIES = ["gaussian", "binomial", "poisson", "gamma", mf.Expectile(0.1)]
N = 72
rng = np.random.default_rng(0)
X, T, LEVELS = rng.standard_normal((N, 6)), np.sort(rng.random(N)), rng.integers(8, size=N)
WIDE = rng.standard_normal((N, 200)) / 4
WEIGHTS = rng.uniform(0.5, 3, N) * (np.arange(N) % 9 != 4)
OFFSET = 0.3 * rng.standard_normal(N)


def gram(root):
    return root.T @ root


def ridge(columns, factors):
    return np.column_stack([np.ones(N), columns]), block_diag(0, np.diag(factors))


def spline_penalty():
    h, inner = np.diff(T), np.arange(N - 2)
    Q = np.diff(np.diff(np.eye(N), axis=0) / h[:, None], axis=0)
    R = np.diag((h[:-1] + h[1:]) / 3)
    R[inner[:-1], inner[1:]] = R[inner[1:], inner[:-1]] = h[1:-1] / 6
    return Q.T @ np.linalg.solve(R, Q)


def b_splines():
    knots = T[0] + np.ptp(T) * np.arange(-3, 11) / 7
    return BSpline.design_matrix(T, knots, 3, extrapolate=True).toarray()


RING = differences((N,), 1, periodic=True)
SQUARES = WEIGHTS @ (X - WEIGHTS @ X / WEIGHTS.sum()) ** 2
ONE_HOT, EYE, w = np.eye(8)[LEVELS], np.eye(N), {"weights": WEIGHTS}
# Each model, with its design and penalty.
MODELS = {
    "ridge": (mf.Ridge(X, **w), *ridge(X, np.ones(6))),
    "standardised": (mf.Ridge(sp.csr_array(X), standardize=True, **w), *ridge(X, SQUARES)),
    "operator": (mf.Ridge(aslinearoperator(X), **w), *ridge(X, np.ones(6))),
    "free column": (mf.Ridge(X, penalty=np.arange(6), **w), *ridge(X, np.arange(6))),
    "wide": (mf.Ridge(WIDE, **w), *ridge(WIDE, np.ones(200))),
    "groups": (mf.Ridge(X, groups=list("aabbbb"), **w), *ridge(X, np.ones(6))),
    "additive": (
        mf.Additive({"x": X[:, 0], "g": LEVELS}, [terms.linear("x"), terms.factor("g")], **w),
        *ridge(np.column_stack([X[:, 0], ONE_HOT]), np.arange(9) > 0),
    ),
    "whittaker": (mf.Whittaker(N, **w), EYE, gram(differences((N,), 2))),
    "spline": (mf.Spline(100 * T, **w), EYE, spline_penalty() / 1e6),
    "pspline": (mf.PSpline(T, n_knots=8, **w), b_splines(), gram(differences((10,), 2))),
    "grid": (
        mf.Whittaker((8, 9), weights=WEIGHTS.reshape(8, 9)),
        EYE,
        gram(differences((8, 9), 2)),
    ),
    "circulant": (mf.Circulant(N, order=1, **w), EYE, gram(RING)),
    "graph": (mf.Graph(2 * EYE - gram(RING), **w), EYE, gram(RING)),
    "penalized": (mf.Penalized(gram(RING) + EYE / 10, **w), EYE, gram(RING) + EYE / 10),
}


def routes():
    for name in MODELS:
        yield name, "auto"
        if name not in ("whittaker", "spline", "pspline"):
            yield name, "iterative"


@pytest.mark.parametrize("family", FAMILIES, ids=str)
@pytest.mark.parametrize(("name", "method"), list(routes()))
def test_the_fit_and_its_smoother_are_newtons(name, method, family):
    model, B, P = MODELS[name]
    y = draw(family, np.sin(6 * T) + OFFSET, np.random.default_rng(1))
    given = {"family": family, "offset": OFFSET.reshape(model.shape), "method": method}
    fit = model.fit(y.reshape(model.shape), 3.0, rtol=1e-8, **given)
    b, _, weights = newton(B, 3 * P, y, family, WEIGHTS, OFFSET)
    eta = B @ b + OFFSET
    assert_allclose(fit.linear_predictor.ravel(), eta, atol=1e-6)
    assert_allclose(fit.deviance, WEIGHTS @ parts(family, y, eta)[0], 1e-6)
    covariance = B @ np.linalg.solve(B.T * weights @ B + 3 * P, B.T)
    assert error(fit.smoother @ OFFSET, covariance * weights @ OFFSET) < 1e-5
    if method == "auto":
        assert_allclose(fit.df.value, covariance.diagonal() @ weights, 1e-5)
        mean = {"binomial": expit, "poisson": np.exp, "gamma": np.exp}.get(family, np.asarray)
        reach = 1.959963984540054 * np.sqrt(fit.noise_var * covariance.diagonal())
        assert_allclose(np.ravel(fit.band()), mean(np.r_[eta - reach, eta + reach]), 1e-4, 1e-6)
        assert_allclose(fit.residuals.ravel(), y - mean(eta), atol=1e-5)


@pytest.mark.parametrize("rtol", [1e-2, 1e-4, 1e-8])
@pytest.mark.parametrize("family", FAMILIES[1:], ids=str)
def test_rtol_bounds_the_error_of_the_coefficients(family, rtol):
    rng = np.random.default_rng(2)
    levels = [rng.zipf(1.3, 1500) % count for count in (5, 30, 80)]
    design = np.column_stack([np.eye(own.max() + 1)[own] for own in levels])
    y = draw(family, design @ rng.standard_normal(design.shape[1]) - 1, rng)
    fit = mf.Ridge(sp.csr_array(design)).fit(y, 0.2, family=family, method="iterative", rtol=rtol)
    penalty = block_diag(0, 0.2 * np.eye(design.shape[1]))
    exact = newton(np.column_stack([np.ones(1500), design]), penalty, y, family)[0]
    assert error(fit.coef, exact[1:]) <= rtol and fit.solve.error <= rtol


def test_a_gram_matrix_that_is_kept_on_many_rows_does_not_change_the_fit():
    rng = np.random.default_rng(2)
    design = rng.standard_normal((irls._MANY_ROWS + 1, 3))
    y = draw("binomial", 3 * design[:, 0] - 4, rng)
    B = np.c_[np.ones(len(y)), design]
    exact, _, weights = newton(B, penalty := np.diag([0, 2, 2, 2]), y, "binomial")
    df = np.trace(np.linalg.solve((gram := B.T * weights @ B) + penalty, gram))
    for model in mf.Ridge(design), mf.Ridge(design, groups=[0, 0, 1]):
        fit = model.fit(y, 2, family="binomial")
        assert_allclose([*fit.coef, fit.df.value], [*exact[1:], df], 1e-5)


def test_lam_is_one_over_scikit_learns_c():
    y = draw("binomial", X[:, 0], np.random.default_rng(3))
    theirs = LogisticRegression(solver="newton-cholesky", tol=1e-12)
    theirs.fit(X, y, sample_weight=0.25)  # as C=0.25, a name that scikit-learn 1.10 deprecates
    fit = mf.Ridge(X).fit(y > 0, 4, family="binomial")
    assert_allclose(fit.coef, theirs.coef_[0], 1e-6)
    assert_allclose(fit.predict(X[:5] + 1), theirs.predict_proba(X[:5] + 1)[:, 1], 1e-6)


@pytest.mark.parametrize("family", ["binomial", "poisson", "gamma"])
def test_no_penalty_is_statsmodels_glm(family):
    import statsmodels.api as sm

    kinds = {"binomial": sm.families.Binomial(), "poisson": sm.families.Poisson()}
    kind = kinds.get(family, sm.families.Gamma(sm.families.links.Log()))
    y = draw(family, X[:, 0] / 2 + OFFSET, np.random.default_rng(4))
    theirs = sm.GLM(y, sm.add_constant(X), kind, offset=OFFSET).fit(tol=1e-13)
    known = {"dispersion": 1} if family == "poisson" else {}
    fit = mf.Ridge(X).fit(y, 0, family=family, offset=OFFSET, rtol=1e-9, **known)
    assert_allclose(fit.coef, theirs.params[1:], 1e-5)
    assert_allclose(fit.coef_stderr, theirs.bse[1:], 1e-5)
    assert_allclose([fit.deviance, fit.noise_var], [theirs.deviance, theirs.scale], 1e-6)
    new = theirs.get_prediction(sm.add_constant(X)[:4], offset=np.full(4, 0.5))
    found = fit.predict(X[:4], offset=0.5, return_stderr=True)
    assert_allclose(found, [new.predicted_mean, new.se_mean], 1e-5)


@pytest.mark.parametrize("name", ["ridge", "additive", "whittaker", "pspline", "circulant"])
def test_targets_with_their_own_gaps_and_lams_are_fitted_as_if_alone(name):
    model, rng = MODELS[name][0], np.random.default_rng(5)
    offset = 0.3 * rng.standard_normal((N, 3))
    Y = draw("poisson", 1 + offset, rng)
    Y[rng.random(Y.shape) < 0.1 * (name not in ("ridge", "additive"))] = np.nan
    fit = model.fit(Y, np.array([1.0, 10, 100]), family="poisson", offset=offset)
    for j, lam in enumerate([1, 10, 100]):
        alone = model.fit(Y[:, j], lam, family="poisson", offset=offset[:, j])
        assert_allclose(fit.fitted[:, j], alone.fitted, 1e-5)
        assert_allclose(fit.stderr[:, j], alone.stderr, 1e-4)
        assert_allclose(fit.df.value[j], alone.df.value, 1e-5)


def test_a_batch_in_several_groups_and_in_chunks():
    Y = draw("poisson", np.tile(np.sin(np.arange(3000) / 300), (36, 1)), np.random.default_rng(6))
    for family in "poisson", mf.Expectile(0.02):
        fit = mf.smooth(Y, 1e5, axis=1, family=family)
        assert_allclose(fit.fitted[-1], mf.smooth(Y[-1], 1e5, family=family).fitted, atol=1e-5)
    lazy = da.from_array(Y[:4], (2, -1))
    assert_allclose(mf.smooth(lazy, 1e5, axis=1, family=family).fitted, fit.fitted[:4], atol=1e-5)
    with pytest.raises(ValueError, match="needs lam"):
        mf.smooth(lazy, axis=1, family="poisson")


def test_derivatives_are_on_the_scale_of_y():
    for family in "binomial", "gamma":
        y = draw(family, np.sin(6 * T), np.random.default_rng(7))
        fit, x = mf.PSpline(T).fit(y, 1, family=family), 0.43 + 1e-4 * np.arange(-1, 2)
        values = fit.predict(x)
        assert_allclose(fit.predict(x[1:2], 1), (values[2] - values[0]) / 2e-4, 1e-5)
        assert_allclose(fit.predict(x[1:2], 2), np.diff(values, 2) / 1e-8, 1e-4)


def test_labels_pickles_and_saved_fits(tmp_path):
    y = pd.Series(draw("poisson", OFFSET + 1, np.random.default_rng(8)), np.arange(N) * 2)
    offset = pd.Series(OFFSET, y.index)
    for model, new in (mf.Ridge(X), X), (MODELS["additive"][0], {"x": X[:, 0], "g": LEVELS}):
        fit = pickle.loads(pickle.dumps(model.fit(y, 2, family="poisson", offset=offset)))
        assert fit.fitted.index.equals(y.index) and "deviance" in fit.summary()
        fit.save(tmp_path / "fit")
        assert_allclose(mf.load(tmp_path / "fit").predict(new, offset=OFFSET), fit.fitted)
    with pytest.raises(ValueError, match="offset"):
        mf.smooth(y, 2, family="poisson", offset=offset[::-1])
    cube = xr.DataArray(y.to_numpy().reshape(8, 9), dims=("a", "b"))
    shift = cube.copy(data=OFFSET.reshape(8, 9))
    fits = [mf.smooth(cube, 2, axis="b", family="poisson", offset=o) for o in (shift, shift.T)]
    assert_allclose(fits[0].fitted, fits[1].fitted)


def test_leave_one_out_is_near_real_refits():
    y, model = draw("poisson", X[:, 0] / 2 + 1, np.random.default_rng(9)), mf.Ridge(X)
    found = model.fit(y, 5, family="poisson").loo_residuals[:3]
    refits = (mf.Ridge(X, weights=1 - EYE[i]).fit(y, 5, family="poisson") for i in range(3))
    assert_allclose(found, [fit.residuals[i] for i, fit in enumerate(refits)], atol=0.02)


def test_after_one_iteration_has_handed_over_no_later_round_tries_one(monkeypatch):
    tried = []

    def stalled(self, sources, start=None):
        tried.append(self.lam)
        return 0 * sources, SolveReport(1, 1.0, StopReason.STALLED)

    monkeypatch.setattr("mfshrink.structures.design.ridge.RidgeSmoother.solve_rhs", stalled)
    rng = np.random.default_rng(0)
    X = rng.standard_normal((400, 270))
    y = draw("poisson", X[:, 0], rng)
    fit = mf.Ridge(aslinearoperator(X)).fit(y, 30, family="poisson")
    assert len(tried) == 1
    assert_allclose(fit.coef, mf.Ridge(X).fit(y, 30, family="poisson").coef, atol=1e-6)
