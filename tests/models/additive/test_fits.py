"""Additive models against dense algebra, on each route."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.sparse.csgraph import laplacian
from scipy.sparse.linalg import aslinearoperator

import mfshrink as mf
from additive_reference import Dense, indicators, roughness, splines
from mfshrink import terms
from mfshrink.structures.additive import assembly, routes

ROUTES = ["direct", "iterative"]


def rowwise(left, right):
    return (left[:, :, None] * right[:, None, :]).reshape(len(left), -1)


def mixed(t):
    asked = [
        terms.smooth("x", n_knots=12),
        terms.linear("u"),
        terms.factor("g"),
        terms.factor("h"),
        terms.factor("g", by="z"),
    ]
    return asked, [
        (splines(t.x, 12), [roughness(14)]),
        (t[["u"]].to_numpy() - 1e3, []),
        (indicators(t.g), [np.eye(8)]),
        (indicators(t.h), [np.eye(30)]),
        (indicators(t.g) * t[["z"]].to_numpy(), [np.eye(8)]),
    ]


def surface(t):
    penalties = [np.kron(roughness(8), np.eye(7)), np.kron(np.eye(8), roughness(7))]
    parts = [(rowwise(splines(t.x, 6), splines(t.z, 5)), penalties), (indicators(t.g), [np.eye(8)])]
    return [terms.tensor("x", "z", n_knots=(6, 5)), terms.factor("g")], parts


def curves_by(t):
    asked = [terms.smooth("x", n_knots=6, by="g"), terms.smooth("z", n_knots=5, by="w")]
    return asked, [
        (rowwise(indicators(t.g), splines(t.x, 6)), [np.kron(np.eye(8), roughness(8))]),
        (splines(t.z, 5) * t[["w"]].to_numpy(), [roughness(7)]),
    ]


def blocks(t):
    chain = sp.csr_array(laplacian(sp.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(30, 30))))
    dense = np.column_stack([t.u, t.x, t.z**2, np.sin(6 * t.x)])
    asked = [
        terms.block(sp.csr_array(indicators(t.h)), name="region", penalty=chain),
        terms.block(aslinearoperator(dense), name="dense", penalty=[0, 1, 2, 3]),
        terms.factor("g"),
    ]
    return asked, [
        (indicators(t.h), [chain.toarray()]),
        (dense - [1e3, 0, 0, 0], [np.diag([0.0, 1, 2, 3])]),
        (indicators(t.g), [np.eye(8)]),
    ]


@pytest.fixture(params=["as given", "past the dense limits"])
def limits(request, monkeypatch):
    """Small limits send small terms down the routes of large ones."""
    if request.param != "as given":
        for module in assembly, routes:
            monkeypatch.setattr(module, "SMALL_CORE", 10)
        monkeypatch.setattr(assembly, "DENSE_CORE", 10)
    return request.param


def flat(lam):
    return np.hstack(list(lam.values()))


@pytest.mark.parametrize("method", ["auto", "iterative"])
@pytest.mark.parametrize("make", [mixed, surface, curves_by, blocks])
def test_everything_agrees_with_dense_algebra(table, make, method, limits):
    (asked, parts), y, w = make(table), table.y.to_numpy(), table.w.to_numpy()
    fit, dense = mf.Additive(table, asked, weights=w).fit(table.y, method=method), Dense(parts, w)
    lams, is_exact = np.minimum(flat(fit.lam), 1e7), fit.method.startswith("direct")
    best = dense.best(y, lams)
    assert dense.reml(y, lams) - dense.reml(y, best) < (1e-4 if is_exact else 0.2)

    A = dense.smoother(lams)
    assert_allclose(fit.fitted, A @ y, atol=2e-4)
    assert abs(fit.df.value - A.trace()) <= 1e-3 + 1.5 * fit.df.half_width
    assert 1 + sum(term.df.value for term in fit.terms.values()) == pytest.approx(fit.df.value)
    assert_allclose(fit.intercept + sum(term.effect() for term in fit.terms.values()), fit.fitted)
    stderr = np.sqrt(A.diagonal() / w * fit.noise_var)
    assert_allclose(fit.stderr, stderr, rtol=1e-3 if is_exact else 0.25)
    assert_allclose(fit.smoother.T @ y, A.T @ y, rtol=1e-4)

    new = {**table, **{term.name: term.X for term in asked if term.kind == "block"}}
    values, errors = fit.predict(new, return_stderr=True)
    assert_allclose(values, fit.fitted)
    assert_allclose(errors, fit.stderr, rtol=1e-6)


@pytest.mark.parametrize("method", ROUTES)
def test_the_measures_of_its_smoother(table, method):
    (asked, parts), lams = mixed(table), [2.0, 0.3, 1.0, 5.0]
    model, dense = mf.Additive(table, asked), Dense(parts)
    fit = model.fit(table.y, dict(zip(["x", "g", "h", "g:z"], lams, strict=True)), method=method)
    A, H = dense.smoother(lams), dense.inverse(lams)
    first, second = mf.trace(fit.smoother, power=(1, 2))
    assert_allclose([first.value, second.value], [A.trace(), (A @ A).trace()], rtol=0.02)
    assert mf.spectrum(fit.smoother).var() == pytest.approx((A - A @ A).trace(), rel=0.05)
    assert np.std(mf.leverage(fit.smoother).value - A.diagonal()) < 0.015
    levels = 1 - (H @ dense.penalty(lams)).diagonal()
    assert_allclose(mf.loe(fit.smoother).value["h"], levels[24:54], atol=0.05)
    assert_allclose(mf.loe(fit.smoother, predictors=[23, 24]).value, levels[24:26], atol=1e-5)
    minor = (np.eye(len(H)) - H @ dense.penalty(lams))[24:26, 24:26]
    assert mf.loe(fit.smoother, [23, 24]).value == pytest.approx(np.linalg.det(minor), abs=1e-5)
    errors = np.sqrt(H.diagonal()[24:54] * fit.noise_var)
    assert_allclose(fit.terms["h"].coef_stderr, errors, rtol=1e-6 if method == "direct" else 0.25)
    other = model.fit(table.y, 1.0, method=method)
    change = dense.reml(table.y, lams) - dense.reml(table.y, np.ones(4))
    assert fit.score - other.score == pytest.approx(change, abs=1e-6 if method == "direct" else 1)


def test_one_smooth_is_a_pspline_inside_and_beyond_its_bounds(table):
    for periodic in False, True:
        options, new = {"n_knots": 9, "periodic": periodic}, np.linspace(-0.5, 1.5, 9)
        fit = mf.Additive(table, [terms.smooth("x", **options)]).fit(table.y)
        curve = mf.PSpline(table.x, **options).fit(table.y, fit.lam["x"])
        assert_allclose(
            fit.predict({"x": new}, return_stderr=True),
            curve.predict(new, return_stderr=True),
            rtol=1e-6,
        )
        assert fit.terms["x"].effect().sum() == pytest.approx(0, abs=1e-8)
        assert_allclose(fit.terms["x"].effect(new), fit.predict({"x": new}) - fit.intercept)


def test_a_tensor_beside_smooths_is_their_interaction_alone(table, limits):
    asked = [terms.smooth("x"), terms.smooth("z"), terms.tensor("x", "z", n_knots=5)]
    term = mf.Additive(table, asked).fit(table.y - table.u / 2, 1.0).terms["x:z"]
    across = term.effect({"x": np.full(len(table), 0.3), "z": table.z}).mean()
    along = term.effect({"x": table.x, "z": np.full(len(table), 0.9)}).mean()
    assert across == pytest.approx(along, abs=1e-9)  # neither main effect is left
    assert term.effect().std() > 0.05


def test_a_factor_keeps_its_variance_beside_curves_by_its_levels(table):
    asked = [terms.factor("g"), terms.linear("u"), terms.smooth("x", by="g", n_knots=6)]
    assert 0.3 < mf.Additive(table, asked).fit(table.y).terms["g"].variance < 3


def test_a_new_level_has_no_effect_and_its_variance_counts(table):
    fit = mf.Additive(table, [terms.factor("g"), terms.factor("h", by="z")]).fit(table.y)
    value, error = fit.terms["g"].effect(["new", "a"], return_stderr=True)
    assert_allclose(value, [0, fit.terms["g"].coef["a"]])
    assert_allclose(error**2, [fit.terms["g"].variance.value, fit.terms["g"].coef_stderr["a"] ** 2])
    dense = Dense(
        [
            (indicators(table.g), [np.eye(8)]),
            (indicators(table.h) * table[["z"]].to_numpy(), [np.eye(30)]),
        ]
    )
    known = dense.inverse(np.minimum(flat(fit.lam), 1e12))[0, 0] * fit.noise_var
    value, error = fit.predict({"g": ["new"], "h": [99], "z": [2.0]}, return_stderr=True)
    assert value == pytest.approx(fit.intercept)
    assert error**2 == pytest.approx(
        known + fit.terms["g"].variance + 4 * fit.terms["h:z"].variance
    )


@pytest.mark.parametrize("shape", [(60, 700), (150, 40)])
@pytest.mark.parametrize("kind", [np.asarray, sp.csr_array, aslinearoperator])
def test_groups_are_ridge_with_a_penalty_factor_for_each(shape, kind):
    rng, (n, p) = np.random.default_rng(1), shape
    X, groups = rng.normal(size=shape) + np.eye(1, p) * 1e6, np.arange(p) % 3
    y = X @ (rng.normal(size=p) * np.array([2, 0.7, 0])[groups]) / p**0.5 + rng.normal(size=n)
    options = {"weights": rng.random(n) * (np.arange(n) > 2), "standardize": True}
    fit = mf.Ridge(kind(X), groups=groups, **options).fit(y)
    lams = np.minimum(flat(fit.lam), 1e12)
    ridge = mf.Ridge(X, penalty=lams[groups], **options).fit(y, 1.0)
    for name in "coef", "fitted", "stderr", "coef_stderr", "df":
        assert_allclose(getattr(fit, name), getattr(ridge, name), rtol=1e-5, atol=1e-6)
    new = X[:5] + 1
    assert_allclose(
        fit.predict(kind(new), return_stderr=True),
        ridge.predict(new, return_stderr=True),
        rtol=1e-5,
    )
    assert_allclose(mf.loe(fit.smoother).value, mf.loe(ridge.smoother).value, atol=1e-7)
    centred = X - np.average(X, 0, options["weights"])
    standard = centred / np.sqrt(options["weights"] @ centred**2)
    dense = Dense(
        [(standard[:, groups == g], [np.eye((groups == g).sum())]) for g in range(3)],
        options["weights"],
    )
    start = lams.clip(1e-6, 1e6)
    nearby = [dense.reml(y, start * 1.1**step) for step in np.vstack([np.eye(3), -np.eye(3)])]
    assert dense.reml(y, start) < min(nearby) + 1e-6


@pytest.mark.parametrize("method", ROUTES)
def test_targets_share_their_lams_or_have_their_own(table, method):
    rng, asked = np.random.default_rng(2), [terms.factor("g"), terms.factor("h")]
    Y = table[["y"]].to_numpy() * np.arange(1, 11) + 3 * rng.normal(size=(len(table), 10))
    model, parts = mf.Additive(table, asked), mixed(table)[1][2:4]
    lams = flat(model.fit(Y, method=method).lam)
    assert_allclose(lams, Dense(parts).best(Y, lams), rtol=1e-3 if method == "direct" else 0.1)
    Y = pd.DataFrame(Y[:, :2], table.index, ["first", "second"])
    Y.iloc[:50, 1] = np.nan
    fit = model.fit(Y, per_target=True, method=method)
    alone = mf.Additive(table[50:], asked).fit(Y["second"][50:])
    assert_allclose(fit.fitted["second"][50:], alone.fitted, rtol=1e-3)
    assert fit.terms["g"].variance.value[1] == pytest.approx(
        alone.terms["g"].variance.value, rel=0.05
    )
    assert_allclose(model.fit(Y, fit.lam, method=method).fitted, fit.fitted)


def test_a_path_a_df_and_a_pickle(table):
    (asked, parts), y = mixed(table), table.y.to_numpy()
    model, dense = mf.Additive(table, asked), Dense(parts)
    path = model.path(y, [0.5, 20.0], criterion="gcv")
    assert_allclose(path.fitted[1], dense.smoother(np.full(4, 20.0)) @ y)
    assert model.fit(y, df=path.df.value[1]).lam["g"] == pytest.approx(20, rel=1e-3)
    fit = pickle.loads(pickle.dumps(model.fit(y, {"h": 3.0})))
    assert fit.lam["h"] == 3.0
    assert_allclose(model.smoother(fit.lam) @ y, fit.predict(table))
    A = dense.smoother(np.minimum(flat(fit.lam), 1e9))
    assert_allclose(fit.loo_residuals, (y - A @ y) / (1 - A.diagonal()), atol=1e-5)
