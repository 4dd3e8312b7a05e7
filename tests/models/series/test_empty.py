"""Targets and components with too few observations are NaN, and leave the others as they were."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import mfshrink as mf

N = 40
EMPTY = np.array([1, 1, 0, 0, 1, 0, 0, 0], bool)
X = np.sort(np.random.default_rng(1).uniform(0, 5, N))


def table():
    rng = np.random.default_rng(0)
    y = np.sin(np.arange(N) / 4)[:, None] + 0.2 * rng.standard_normal((N, 8))
    y[rng.random(y.shape) < 0.1] = np.nan
    y[:, EMPTY] = np.nan
    y[7, 4] = 1.0
    return y


def assert_same_but_empty(fit, alone, names=("fitted", "stderr", "noise_var", "score")):
    for name in names:
        values = np.asarray(getattr(fit, name))
        assert np.isnan(values[..., EMPTY]).all()
        assert_allclose(values[..., ~EMPTY], getattr(alone, name), rtol=1e-6, atol=1e-9)
    assert_array_equal(fit.empty, EMPTY)
    assert "3 with too few observations" in fit.summary()


OPTIONS = [
    {},
    {"lam": 3.0},
    {"per_target": True},
    {"df": 5},
    {"criterion": "gcv"},
    {"x": X},
    {"ar1": 0.3},
    {"lam": 3.0, "robust": True},
    {"penalty": np.r_[np.ones(18), 0, 0, np.ones(18)]},
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
@pytest.mark.parametrize("lazy", [False, True])
def test_empty_series_do_not_change_the_others(options, lazy):
    y = table()
    given = da.from_array(y, (N, 2)) if lazy else y  # the first chunk is wholly empty
    fit, alone = (mf.smooth(each, axis=0, **options) for each in (given, y[:, ~EMPTY]))
    assert_same_but_empty(fit, alone)


def test_a_fit_with_empty_series_can_be_repeated_from_its_lam():
    y = table().T.reshape(2, 4, N)
    fit = mf.smooth(y, axis=2, per_target=True)
    assert_array_equal(np.isnan(fit.lam).ravel(), EMPTY)
    assert_allclose(mf.smooth(y, fit.lam, axis=2).fitted, fit.fitted)


@pytest.mark.parametrize("lazy", [False, True])
def test_weights_of_zero_can_empty_a_series(lazy):
    y = table()
    weights = np.where(np.isnan(y), 0, np.random.default_rng(2).uniform(1, 2, y.shape))
    given = np.nan_to_num(y)
    fit = mf.smooth(da.from_array(given, (N, 2)) if lazy else given, axis=0, weights=weights)
    assert_same_but_empty(fit, mf.smooth(y[:, ~EMPTY], axis=0, weights=weights[:, ~EMPTY]))


def test_robust_weights_have_a_column_for_every_series():
    y = table()
    y[20, 3] = 50
    fit = mf.smooth(y, axis=0, robust=True)
    assert fit.model.weights.shape == y.shape
    assert fit.model.weights[20, 3] == 0
    assert fit.counts["dropped"] == 1


def test_a_series_with_fewer_points_than_df_is_empty():
    y = table()
    y[:4, 4] = 1, 3, 2, 5
    assert_array_equal(mf.smooth(y, axis=0, df=8).empty, EMPTY)
    with pytest.raises(ValueError, match="df must be at most"):
        mf.smooth(y[:, ~EMPTY], axis=0, df=N + 1)


@pytest.mark.parametrize("criterion", [None, "aicc"])
def test_a_series_with_just_enough_points_does_not_sway_lam(criterion):
    y = table()
    y[30, 4] = 2.0
    fit, alone = (mf.smooth(each, axis=0, criterion=criterion) for each in (y, y[:, ~EMPTY]))
    assert_allclose(fit.lam, alone.lam, rtol=1e-6)


def test_one_series_may_be_all_that_is_left():
    y = table()[:, :3]
    fit = mf.smooth(y, axis=0, per_target=True)
    assert_allclose(fit.lam, [np.nan, np.nan, mf.smooth(y[:, 2]).lam])


def test_pspline():
    model, y = mf.PSpline(X), table()
    assert_same_but_empty(model.fit(y), model.fit(y[:, ~EMPTY]), ("fitted", "coef"))


@pytest.mark.parametrize("side", [8, 24])
def test_images_that_are_empty_or_seen_along_one_line(side):
    stack = np.random.default_rng(0).standard_normal((side, side, 8))
    stack[:, :, [0, 1]] = stack[1:, :, 4] = stack[2, 3] = np.nan
    fit, alone = (mf.smooth(y, 2.0, axis=(0, 1)) for y in (stack, stack[..., ~EMPTY]))
    assert_same_but_empty(fit, alone, ["fitted"])


def test_nothing_to_fit_is_an_error():
    y = table()
    for given, options in (y[:, 4], {}), (y[:, EMPTY], {"axis": 0}):
        with pytest.raises(ValueError, match="needs at least 2"):
            mf.smooth(given, **options)
    with pytest.raises(ValueError, match="no series of y has enough"):
        mf.smooth(da.from_array(y[:, EMPTY], (N, 1)), axis=0)


@pytest.mark.parametrize("size", [30, 450])
def test_unobserved_components_of_a_graph(size):
    def path(n):
        return sparse.diags_array([np.ones(n - 1)] * 2, offsets=[1, -1])

    seen = np.sin(np.arange(size) / 5) + 0.3 * np.random.default_rng(0).standard_normal(size)
    seen[5] = np.nan
    graph = mf.Graph(sparse.block_diag([path(4), path(size), np.zeros((1, 1))]))
    fit, alone = graph.fit(np.r_[[np.nan] * 4, seen, np.nan]), mf.Graph(path(size)).fit(seen)
    for name in "fitted", "stderr":
        assert_allclose(getattr(fit, name), np.r_[[np.nan] * 4, getattr(alone, name), np.nan])
    assert_allclose([fit.lam, fit.df.value], [alone.lam, alone.df.value])
    assert fit.counts["empty"] == 2
    with pytest.raises(ValueError, match="component of node 0"):
        fit.smoother  # noqa: B018
