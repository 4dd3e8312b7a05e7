"""Times of one event, whose differences hold the signal and are lost in X'X."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import qr
from scipy.special import expit

import mfshrink as mf
from mfshrink import terms
from mfshrink.linalg import cg
from mfshrink.structures.additive import routes

# The levels of each factor, the other columns, the method, and a word of the route that it gives.
ROUTES = [
    ([20], 0, "auto", "dense"),
    ([700], 0, "auto", "eliminated"),
    ([150, 100], 0, "iterative", "conjugate"),
    ([], 650, "auto", "rows"),
]


def stages(rng, n, wait):
    return 1.7e9 + rng.uniform(0, 3e7, (n, 1)) + rng.exponential(wait, (n, 3)).cumsum(axis=1)


@pytest.mark.parametrize("wait", [10, 0.01])
@pytest.mark.parametrize(("levels", "width", "method", "route"), ROUTES)
def test_a_block_of_times(levels, width, method, route, wait):
    rng, n = np.random.default_rng(0), 300 if width else 1800
    times, others = stages(rng, n, wait), rng.standard_normal((n, width))
    table = {f"f{i}": rng.permutation(np.arange(n) % count) for i, count in enumerate(levels)}
    blocks = {"times": times} | ({"others": others} if width else {})
    y = 3 * (times[:, 2] - times[:, 1]) / wait + rng.standard_normal(n)
    y += sum(rng.standard_normal(n)[codes] for codes in table.values())
    listed = [*map(terms.factor, table), *(terms.block(X, name=key) for key, X in blocks.items())]
    fit = mf.Additive(table, listed).fit(y, method=method)
    assert route in fit.method
    assert 0.6 < fit.noise_var < 1.3

    parts = {key: np.eye(codes.max() + 1)[codes] for key, codes in table.items()}
    parts |= {key: X - X.mean(axis=0) for key, X in blocks.items()}
    shifts = np.hstack([0, *([min(fit.lam[key], 1e30)] * X.shape[1] for key, X in parts.items())])
    design = np.hstack([np.ones((n, 1)), *parts.values()])
    basis = qr(np.vstack([design, np.diag(shifts**0.5)]), mode="economic")[0][:n]
    assert_allclose(fit.fitted, basis @ (basis.T @ y), atol=1e-4 if wait > 1 else 1e-3)
    assert fit.df.value == pytest.approx(np.sum(basis**2), abs=1e-3 + 2 * fit.df.half_width)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize("levels", [20, 700])
def test_linear_terms_of_close_times_are_not_taken_for_copies(levels, family):
    rng, n = np.random.default_rng(1), 3000
    start, end, _ = stages(rng, n, 10).T
    table = {"start": start, "end": end, "length": end - start, "site": np.arange(n) % levels}
    y = rng.poisson(np.exp(table["length"] / 30 + rng.normal(0, 0.3, levels)[table["site"]]))

    def fit(*columns):
        model = mf.Additive(table, [terms.linear(*columns, name="x"), terms.factor("site")])
        return model.fit(y, lam=10, family=family)

    found, plain = fit("start", "end"), fit("start", "length")
    assert_allclose(found.fitted, plain.fitted, rtol=1e-5, atol=1e-5)
    assert_allclose(fit("start", "end", "length").fitted, plain.fitted, rtol=1e-5, atol=1e-5)
    stderr = found.terms["x"].coef_stderr["end"]
    assert stderr == pytest.approx(plain.terms["x"].coef_stderr["length"], rel=1e-3)


@pytest.mark.parametrize("method", ["direct", "iterative"])
def test_a_family_finds_the_same_lams_for_times_as_for_their_components(method):
    rng, n = np.random.default_rng(3), 1500
    times, others = stages(rng, n, 1), rng.standard_normal((n, 40))
    y = rng.random(n) < expit(2 * (times[:, 2] - times[:, 1] - 1) + others.sum(axis=1) / 5)
    centred = times - times.mean(axis=0)
    found, plain = (
        mf.Ridge(np.c_[X, others], groups=[0] * 3 + [1] * 40).fit(
            y, family="binomial", method=method
        )
        for X in (times, centred @ np.linalg.svd(centred, full_matrices=False)[2].T)
    )
    assert found.lam == pytest.approx(plain.lam, rel=0.1)


def test_lam_zero_is_least_squares():
    rng = np.random.default_rng(2)
    X = np.c_[stages(rng, 200, 10), rng.standard_normal((200, 2))]
    y = X[:, 1] - X[:, 0] + X[:, 3] + rng.standard_normal(200)
    plain = np.c_[np.ones(200), (X[:, 0] - 1.7e9) / 1e7, np.diff(X[:, :3]), X[:, 3:]]
    fit = mf.Ridge(X, groups=[0, 0, 0, 1, 1]).fit(y, 0)
    assert_allclose(fit.fitted, plain @ np.linalg.lstsq(plain, y)[0], atol=1e-4)


@pytest.mark.parametrize("listed", [None, [terms.smooth("start"), terms.linear("end")]])
def test_the_line_of_a_curve_is_not_taken_for_a_copy(listed):
    rng = np.random.default_rng(4)
    start, end, _ = stages(rng, 500, 15).T
    y = (end - start) / 15 + 0.1 * rng.standard_normal(500)
    assert mf.Additive({"start": start, "end": end}, listed).fit(y).noise_var < 0.012


def test_a_wide_block_that_all_but_interpolates_leaves_its_long_column_unshrunk():
    rng = np.random.default_rng(5)
    start, X = rng.uniform(0, 86_400, 100), rng.standard_normal((100, 700))
    X[:, 0] = start + rng.uniform(0, 600, 100)
    y = X[:, 1:].sum(axis=1) / 10 + (X[:, 0] - start) / 500
    fit = mf.Additive({"start": start}, [terms.linear("start"), terms.block(X, name="X")]).fit(
        y, 1e-6
    )
    plain = mf.Ridge(np.c_[start, X], penalty=np.arange(701) > 0).fit(y, 1e-6)
    assert_allclose(fit.coef, plain.coef, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("levels", [20, 650])
def test_one_time_in_two_units_has_the_priors_error_along_their_difference(levels):
    rng, sites = np.random.default_rng(6), np.arange(1500) % levels
    X = rng.standard_normal((1500, 5))
    X[:, :2] = rng.integers(0, 3e7, (1500, 1)) * [1, 1000]
    model = mf.Additive({"site": sites}, [terms.factor("site"), terms.block(X, name="X")])
    fit = model.fit(X[:, 2] + rng.standard_normal(1500), 10)
    assert fit.terms["X"].coef_stderr[0] == pytest.approx((fit.noise_var / 10) ** 0.5, rel=0.03)


def test_a_family_falls_back_on_the_exact_route(monkeypatch):
    choose = routes.choose
    monkeypatch.setattr(routes, "choose", lambda d, m: choose(d, m.replace("auto", "iterative")))
    monkeypatch.setattr(cg, "DEFAULT_MAX_ITER", 1)
    rng = np.random.default_rng(7)
    X = rng.standard_normal((200, 30))
    y, model = rng.poisson(np.exp(X[:, 0])), mf.Ridge(X, groups=np.arange(30) % 2)
    found, exact = (model.fit(y, family="poisson", method=m) for m in ("auto", "direct"))
    assert found.method == exact.method
    assert_allclose(found.fitted, exact.fitted)
