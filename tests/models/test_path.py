"""The default range of a path, its predictions, and models compared at their best."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfshrink as mf
from mfshrink import terms

rng = np.random.default_rng(0)
X, x = rng.standard_normal((60, 6)), np.sort(rng.uniform(0, 6, 60))
y = X[:, 0] + 2 * np.sin(x) + rng.standard_normal(60)
TABLE = {"x": x, "g": rng.integers(0, 4, 60)}
MODELS = {
    "ridge": (mf.Ridge(1e4 * X), 1e4 * X[:3]),
    "pcr": (mf.PCR(X), X[:3]),
    "flow": (mf.GradientFlow(X), X[:3]),
    "spline": (mf.Spline(x), [-1, 2.5]),
    "boosted": (mf.Boosted(mf.Whittaker(60)), [2.5, 61]),
    "additive": (mf.Additive(TABLE, [terms.smooth("x"), terms.factor("g")]), TABLE),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_default_path_holds_the_best_lam_and_predicts(name):
    model, new = MODELS[name]
    path = model.path(Y := np.column_stack([y, -2 * y]), criterion="gcv")
    assert (np.diff(path.lams) > 0).all()
    assert path.df.value[-1] < 2.1 and path.df.value[0] > 6.8
    if name != "additive":
        assert path.score.mean(1).min() == pytest.approx(model.fit(Y, criterion="gcv").score.mean())
    predicted = path.predict(new)
    for row in 1, len(path.lams) // 2:
        assert_allclose(predicted[row], model.fit(Y, path.lams[row]).predict(new), atol=1e-8)


@pytest.mark.parametrize("method", ["direct", "iterative"])
@pytest.mark.parametrize(
    "response", [y, X @ np.ones(6), np.ones(60)], ids=["noisy", "exact", "flat"]
)
def test_a_default_path_on_each_route_and_at_each_limit(method, response):
    path = mf.Ridge(X).path(response, method=method)
    assert len(path.lams) == 40 and np.isfinite(path.lams).all() and np.ptp(path.df.value) > 1
    assert path.predict(X).shape == path.fitted.shape


def test_without_df_each_model_is_at_its_own_best():
    models = {name: MODELS[name][0] for name in ("ridge", "spline", "additive")}
    table = mf.compare(models, y=y)
    for place, name in enumerate(["ridge", "spline"]):
        best = models[name].fit(y, criterion="gcv")
        found = table.lam[place], table.mean[place], table.score[place]
        assert_allclose(found, [best.lam, best.df.value, best.score], 1e-3)
    best = models["additive"].fit(y)
    assert table.score[2] == pytest.approx(
        60 * np.sum(best.residuals**2) / (60 - best.df.value) ** 2
    )
    waves = y + np.tile([5, 0, 0], 20)
    assert mf.compare([mf.Whittaker(60), mf.Seasonal(60, 3)], y=waves).score.argmin() == 1
    with pytest.raises(ValueError, match="give df, or y"):
        mf.compare(models)
