"""The search for lam on awkward inputs, against dense algebra."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.signal import argrelmin
from scipy.sparse.linalg import aslinearoperator

import mfshrink as mf
from reference import differences, error, score
from routes import Routed

LAMS = np.logspace(-16, 22, 761)
# Each model, with the share of a component that it drops, as a function of mu / lam.
MODELS = {
    "ridge": (mf.Ridge, lambda t: 1 / (1 + t)),
    "flow": (mf.GradientFlow, lambda t: np.exp(-t)),
    "boost": (lambda X, **o: mf.Boosted(mf.Ridge(X, **o), 10), lambda t: (1 + t) ** -10.0),
    "pcr": (mf.PCR, lambda t: 1.0 * (t <= 1)),
}
methods = pytest.mark.parametrize("method", ["direct", "iterative"])


def build(name, X, method="iterative", **options):
    return Routed(MODELS[name][0](X, **options), method)


class Dense:
    """Criteria from the SVD of the centred X, which must have full rank."""

    def __init__(self, name, X, y):
        self.n, self.drop, y = len(y), MODELS[name][1], y - y.mean()
        U, s, _ = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)
        self.U, self.mu = U[:, : self.n - 1], s[: self.n - 1] ** 2
        self.c, self.spare = self.U.T @ y, self.n - 1 - len(self.mu)
        self.unfitted = np.sum((y - self.U @ self.c) ** 2) * (self.spare > 0)

    def dropped(self, lams):
        return self.drop(self.mu / np.maximum(lams, 1e-100)[..., None])

    def df(self, lams):
        return self.n - self.spare - self.dropped(lams).sum(axis=-1)

    def gcv(self, lams):
        dropped = self.dropped(lams)
        rss, left = self.unfitted + dropped**2 @ self.c**2, self.spare + dropped.sum(axis=-1)
        return np.where(left > 1e-9, self.n * rss / np.maximum(left, 1e-9) ** 2, np.inf)

    def reml(self, lams):
        """On the scale of a variance, like GCV."""
        dropped = self.dropped(lams)
        log_det = -np.log(dropped).sum(axis=-1)
        return (self.unfitted + dropped @ self.c**2) * np.exp(log_det / (self.n - 1))

    def assert_minimised_by(self, fit):
        criterion = getattr(self, fit.criterion)
        assert criterion(fit.lam) <= 1.01 * criterion(LAMS).min()
        if fit.criterion == "gcv":
            assert fit.score == pytest.approx(self.gcv(fit.lam), rel=0.05)


@pytest.mark.parametrize(
    ("name", "criterion", "gap"),
    [
        *(("ridge", "gcv", gap) for gap in (1e-2, 1e-4, 1e-6)),
        ("ridge", "reml", 1e-4),
        ("flow", "gcv", 1e-2),
    ],
)
def test_signal_in_the_differences_of_many_nearly_equal_pairs(name, criterion, gap):
    rng = np.random.default_rng(0)
    first, change, others = np.hsplit(rng.standard_normal((500, 100)), [25, 50])
    X = np.hstack([first, first + gap * change, others])
    y = (first + change) @ rng.standard_normal(25) + 0.5 * rng.standard_normal(500)
    Dense(name, X, y).assert_minimised_by(build(name, X).fit(y, criterion=criterion))


@pytest.mark.parametrize("name", ["ridge", "flow"])
@pytest.mark.parametrize("count", [17, 40])
def test_a_response_that_follows_many_columns_of_unix_times(name, count):
    rng = np.random.default_rng(1)
    plain, times = rng.standard_normal((500, 60)), rng.uniform(1.6e9, 1.63e9, (500, count))
    y = 0.3 * plain @ rng.standard_normal(60) + rng.standard_normal(500)
    X, y = np.hstack([plain, times]), y + times @ rng.standard_normal(count)
    Dense(name, X, y).assert_minimised_by(build(name, X).fit(y))


@pytest.mark.parametrize(("levels", "multiple"), [(1, 1000), (300, 1)])
def test_signal_in_the_one_row_by_which_a_heavy_column_differs_from_light_ones(levels, multiple):
    rng, n = np.random.default_rng(0), 12_000
    codes = rng.integers([3, 10, 130, 400], size=(n, 4)) + np.array([0, 3, 13, 143])
    X = sp.csr_array((np.ones(codes.size), codes.ravel(), np.arange(0, codes.size + 1, 4)))
    nested = multiple * (codes[:, 3] < 143 + levels).astype(float)
    y = rng.standard_normal(n)
    nested[0], y[0] = nested[0] + 1, 60
    X = sp.hstack([X, nested[:, None]], "csr")
    direct, iterative = (mf.Ridge(X).fit(y, method=method) for method in ("direct", "iterative"))
    assert abs(direct.residuals[0]) < 6
    assert iterative.score == pytest.approx(direct.score, rel=0.01)


def test_a_best_lam_far_below_every_column_norm():
    rows, rng = 400, np.random.default_rng(2)
    quotes = rng.lognormal(5, 0.5, (rows, 1)) + 0.01 * rng.standard_normal((rows, 30))
    X = np.hstack([quotes, rng.normal(0, 50, (rows, 8)) @ rng.standard_normal((8, 70))])
    X[:, 30:] += 0.001 * rng.standard_normal((rows, 70))
    y = 100 * np.diff(quotes) @ rng.standard_normal(29) + rng.standard_normal(rows)
    fit, dense = build("ridge", X).fit(y), Dense("ridge", X, y)
    assert 0 < fit.lam < 1e-8 * rows * X.var(axis=0).min()
    assert not fit.at_boundary
    dense.assert_minimised_by(fit)


def test_leave_one_out_is_minimised_far_from_the_minimum_of_gcv():
    rng, shape = np.random.default_rng(0), (13, 14)
    w = np.round(10 ** rng.uniform(0, 6, 182))
    y = np.cos(np.arange(182) // 14 / 4) + 0.4 * rng.standard_normal(182)
    model = mf.Whittaker(shape, weights=w.reshape(shape))
    root, lams = differences(shape, 2), np.logspace(-2, 10, 37)

    def dense(criterion, lam):
        return score(criterion, np.linalg.inv(np.diag(w) + lam * root.T @ root) * w, y, w, 4)

    loo, gcv = ([dense(criterion, lam) for lam in lams] for criterion in ("loo", "gcv"))
    assert loo[np.argmin(gcv)] > 1.2 * min(loo)
    fit = Routed(model, "iterative").fit(y.reshape(model.shape), criterion="loo")
    assert dense("loo", min(fit.lam, 1e12)) <= 1.01 * min(loo)
    assert fit.score == pytest.approx(dense("loo", min(fit.lam, 1e12)), rel=0.01)


@pytest.mark.parametrize("method", ["auto", "direct", "iterative"])
@pytest.mark.parametrize(
    ("shape", "far"), [((300, 201), 1), ((201, 300), 1), ((300, 230), 201), ((210, 330), 201)]
)
def test_components_of_an_operator_with_columns_far_from_zero(method, shape, far):
    rng = np.random.default_rng(4)
    X, y = rng.standard_normal(shape), rng.standard_normal(shape[0])
    X[:, :far] = np.round(X[:, :far] * (1e7 if far == 1 else 30))
    dense = Dense("pcr", X, y)
    X[:, :far] += 1.7e9
    model = mf.PCR(aslinearoperator(X))
    for count in (10, 150):
        fit = model.fit(y, n_components=count, method=method)
        assert error(fit.fitted - y.mean(), dense.U[:, :count] @ dense.c[:count]) < 1e-5


@methods
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("store", [np.array, sp.csr_array])
def test_standardised_weights_are_repeats(method, name, store):
    rng = np.random.default_rng(5)
    X, y = rng.normal(2, np.arange(1, 9), (40, 8)), rng.standard_normal(40)
    counts = rng.integers(0, 5, 40)
    rows = np.repeat(np.arange(40), counts)
    centred = X[rows] - X[rows].mean(axis=0)
    norms = np.linalg.norm(centred, axis=0)
    U, s, Vt = np.linalg.svd(centred / norms, full_matrices=False)
    expected = Vt.T @ ((1 - MODELS[name][1](s**2 / 0.9)) / s * (U.T @ y[rows])) / norms
    weighted = build(name, store(X), method, weights=counts, standardize=True).fit(y, 0.9)
    repeated = build(name, store(X[rows]), method, standardize=True).fit(y[rows], 0.9)
    assert error(weighted.coef, expected) < 2e-6
    assert error(repeated.coef, expected) < 2e-6


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("lam", [30.0, None])
def test_results_depend_neither_on_what_was_read_before_nor_on_threads(name, lam):
    rng = np.random.default_rng(6)
    X = rng.standard_normal((120, 40)) * np.geomspace(2, 0.1, 40)
    y = X[:, :10].sum(axis=1) + rng.standard_normal(120)
    names = ["score", "noise_var", "df", *["stderr"] * (name == "ridge")]

    def read(fit, name):
        return fit.df.value if name == "df" else getattr(fit, name)

    model = build(name, X)
    first = model.fit(y, lam)
    expected = {name: read(first, name) for name in names}
    assert first.score == pytest.approx(Dense(name, X, y).gcv(first.lam), rel=0.03)
    model.fit(y[::-1], 3.0).score  # noqa: B018
    backwards, shared = model.fit(y, lam), model.fit(y, lam)
    np.testing.assert_equal({name: read(backwards, name) for name in names[::-1]}, expected)
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(read, [shared] * len(names), names)
    np.testing.assert_equal(dict(zip(names, found, strict=True)), expected)


@pytest.mark.parametrize("name", ["ridge", "flow"])
@pytest.mark.parametrize(("strong", "faint"), [(1.5, 1.2), (2, 1.3)])
def test_the_deeper_of_two_minima_of_nearly_equal_depth(name, strong, faint):
    rng = np.random.default_rng(7)
    U = np.linalg.qr(np.column_stack([np.ones(400), rng.standard_normal((400, 399))]))[0][:, 1:]
    sizes = np.r_[np.geomspace(1e4, 2e4, 40), np.geomspace(1, 2, 100)]
    X = U[:, :140] * sizes @ np.linalg.qr(rng.standard_normal((140, 140)))[0]
    y = U @ np.repeat([strong, faint, 1], [40, 100, 259])
    dense = Dense(name, X, y)
    scores = dense.gcv(LAMS)
    low, high = np.sort(scores[argrelmin(scores.round(6))])
    assert 1.015 < high / low < 1.03
    dense.assert_minimised_by(build(name, X).fit(y))


@methods
@pytest.mark.parametrize("noise", [1e-3, 1e-5, 1e-7])
def test_reml_on_almost_exact_data_is_not_at_lam_zero(method, noise):
    rng = np.random.default_rng(8)
    X = rng.standard_normal((300, 80))
    y = X @ rng.standard_normal(80) + noise * rng.standard_normal(300)
    fit = build("ridge", X, method).fit(y, criterion="reml")
    assert fit.lam > 0
    assert not fit.at_boundary
    Dense("ridge", X, y).assert_minimised_by(fit)


def weak_and_wide(seed, rows=50):
    rng = np.random.default_rng(seed)
    factors = rng.standard_normal((rows + 200, 5))
    X = factors @ rng.standard_normal((5, 600)) + 3 * rng.standard_normal((rows + 200, 600))
    y = 0.3 * factors[:, 0] + rng.standard_normal(rows + 200)
    return X[:rows], y[:rows], X[rows:], y[rows:]


@pytest.mark.parametrize(
    ("name", "method"), [("pcr", "direct"), ("pcr", "iterative"), ("boost", "direct")]
)
def test_a_named_criterion_is_minimised_where_the_default_is_guarded(method, name):
    X, y, *_ = weak_and_wide(22)
    dense = Dense(name, X, y)
    scores = dense.gcv(np.geomspace(dense.mu[-1] / 100, 100 * dense.mu[0], 3000))
    model = build(name, X, method)
    named, default = model.fit(y, criterion="gcv"), model.fit(y)
    assert default.df.value < 40 < named.df.value
    assert named.lam == 0 or dense.gcv(named.lam) <= 1.01 * scores.min()
    assert named.score <= 1.05 * scores.min()


@pytest.mark.parametrize("name", ["boost", "flow"])
def test_a_minimum_that_probes_cannot_measure_is_found_directly_or_refused(name):
    X, y, *_ = weak_and_wide(22)
    model = MODELS[name][0](X)
    fit = model.fit(y, criterion="gcv", method="iterative")
    assert fit.lam == model.fit(y, criterion="gcv", method="direct").lam == 0
    with pytest.raises(mf.ConvergenceError, match="all but interpolates"):
        model.fit(y, criterion="gcv", method="iterative", max_iter=10_000)


@pytest.mark.parametrize("name", ["ridge", "boost", "flow"])
def test_rows_that_nearly_repeat_do_not_lead_the_default_to_interpolate(name):
    X, y, new, held = weak_and_wide(3)
    rng = np.random.default_rng(0)
    X = np.vstack([X, X[:10] + 1e-2 * rng.standard_normal((10, 600))])
    y = np.append(y, y[:10] + 1e-4 * rng.standard_normal(10))
    model = MODELS[name][0](X)
    named, default = model.fit(y, criterion="gcv"), model.fit(y)
    assert default.df.value < 45 < named.df.value
    assert np.mean((held - default.predict(new)) ** 2) < np.mean((held - named.predict(new)) ** 2)


def test_a_sharp_cut_keeps_few_components_only_where_they_hold_the_signal():
    rng, ratios = np.random.default_rng(0), []
    for _ in range(20):
        X = rng.standard_normal((250, 600)) / np.arange(1, 601) ** 0.7
        y = X @ rng.standard_normal(600) + 0.2 * rng.standard_normal(250)
        model = mf.PCR(X[:50])
        fits = model.fit(y[:50]), model.fit(y[:50], 0)
        ratios.append(np.divide(*(np.mean((y[50:] - f.predict(X[50:])) ** 2) for f in fits)))
    assert np.mean(ratios) < 1.09  # GCV alone has 1.12
    X = weak_and_wide(0)[0]
    y = np.linalg.svd(X - X.mean(axis=0))[0][:, :2].sum(axis=1) + 0.02 * rng.standard_normal(50)
    assert mf.PCR(X).fit(y).df.value < 8


@pytest.mark.parametrize("name", MODELS)
def test_the_default_predicts_a_weak_signal_in_wide_data_about_as_well_as_the_best_lam(name):
    ratios = []
    for seed in range(12):
        X, y, new, held = weak_and_wide(seed)
        model = MODELS[name][0](X)
        path = model.path(y, np.geomspace(1e2, 1e7, 40))
        best = min(np.mean((held - (new - X.mean(axis=0)) @ b - y.mean()) ** 2) for b in path.coef)
        ratios.append(np.mean((held - model.fit(y).predict(new)) ** 2) / best)
    assert np.mean(ratios) < 1.1
