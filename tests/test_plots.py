"""Each picture draws the right numbers, on the axes that it is given."""

import io

import matplotlib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.backend_bases import MouseEvent
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import mfshrink as mf
from mfshrink import plots

rng = np.random.default_rng(0)
X = pd.DataFrame(rng.standard_normal((30, 3)), columns=["a", "$b^$", "c"])
Y = X @ [1, -3, 0.5] + rng.standard_normal(30)
LAMS = np.array([10.0, 0.1, 100.0, 1.0])
RISING = np.argsort(LAMS)


@pytest.fixture
def ax():
    figure = Figure(figsize=(3, 2), dpi=30)
    yield figure.subplots()
    figure.savefig(io.BytesIO())  # bad labels and scales fail only when they are drawn


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_spectra_are_overlaid(ax):
    spectra = {"positive": [0.75, 0.5], "signed": [1.2, 2.0]}
    plots.spectrum({k: mf.Spectrum.from_eigenvalues(q) for k, q in spectra.items()}, ax=ax)
    assert legend(ax) == list(spectra)
    assert_allclose(ax.lines[0].get_xydata(), [[0, 0.125], [1, 0.5], [2, 0.375], [3, 0]])
    assert_allclose(ax.lines[1].get_ydata(), [0.2, -1.6, 2.4, 0])


def test_a_spline_is_drawn_in_the_order_of_x(ax):
    fit, order = mf.Spline(X["a"]).fit(Y, 1.0), np.argsort(X["a"].to_numpy())
    curve, data = plots.fit(fit, level=0.5, ax=ax).lines
    assert_allclose(curve.get_xydata().T, [X["a"][order], fit.fitted[order]])
    assert_allclose(data.get_ydata(), Y[order])
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == fit.band(0.5)[1].max()


@pytest.mark.parametrize("make", [pd.date_range, pd.period_range])
def test_a_series_is_drawn_against_its_index(ax, make):
    y = pd.Series(Y.to_numpy(), make("2024-01-01", periods=30, freq="D", name="day"), name="tide")
    plots.fit(mf.smooth(y, 1.0), ax=ax)
    assert_array_equal(
        ax.lines[0].get_xdata(), np.arange("2024-01-01", "2024-01-31", dtype="M8[D]")
    )
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("day", "tide")


def test_series_along_rows(ax):
    fit = mf.smooth(X.to_numpy().T, 1.0, axis=1)
    curves = plots.fit(fit, level=None, ax=ax).lines[::2]
    assert_allclose([curve.get_ydata() for curve in curves], fit.fitted)


@pytest.mark.parametrize("north", [1, -1])
def test_an_image_lies_on_its_coordinates(ax, north):
    coords = {"lat": np.arange(40.0, 46)[::north], "lon": np.arange(-9, 5, 2)}
    fit = mf.smooth(xr.DataArray(rng.random((6, 7)), coords), 1.0, axis=(0, 1))
    panel = plots.image(fit, ax=ax.figure.subplots(1, 2))[1]
    assert (panel.get_xlim(), panel.get_ylim()) == ((-10, 4), (39.5, 45.5))
    pointer = MouseEvent("", ax.figure.canvas, *panel.transData.transform((-7, 44)))
    assert panel.images[0].get_cursor_data(pointer) == fit.fitted.sel(lat=44, lon=-7)


def test_an_image_shows_its_gaps(ax):
    values = np.where(rng.random((6, 7)) < 0.2, np.nan, rng.random((6, 7)))
    fit = mf.smooth(values, 1.0, axis=(0, 1))
    before, after = (panel.images[0] for panel in plots.image(fit, ax=ax.figure.subplots(1, 2)))
    assert_allclose(before.get_array().filled(np.nan), values)
    assert_allclose(after.get_array(), fit.fitted)
    assert before.get_clim() == after.get_clim()
    with pytest.raises(ValueError, match="pair of axes"):
        plots.image(fit, ax=ax)
    with pytest.raises(ValueError, match=r"plots\.image"):
        plots.fit(fit, ax=ax)


def test_a_path_shows_its_criterion_and_df(ax):
    path = mf.Ridge(X).path(Y, LAMS)
    score, best = plots.path(path, ax=ax).lines
    assert_allclose(score.get_xydata().T, [LAMS[RISING], path.score[RISING]])
    assert best.get_xdata() == LAMS[path.score.argmin()]
    assert_allclose(ax.figure.axes[1].lines[0].get_ydata(), path.df.value[RISING])


def test_coefficients_are_named_from_the_largest_down(ax):
    path = mf.Ridge(X).path(Y, [np.inf, 1, 0, -1])
    plots.coefficients(path, ax=ax)
    assert legend(ax) == ["$b^$", "a", "c"]
    assert_allclose(ax.lines[1].get_xydata().T, [[-1, 0, 1], path.coef["a"].iloc[:0:-1]])


def test_what_matters_does_not_depend_on_units(ax):
    scaled = X * [1, 1000, 1e-3]
    plots.coefficients(mf.Ridge(scaled, standardize=True).path(Y), ax=ax)
    assert legend(ax) == ["$b^$", "a", "c"]


def test_the_coefficients_of_a_fit_are_grouped(ax):
    fit = mf.Ridge(X, groups=["far", "near", "near"]).fit(Y, 1.0)
    plots.coefficients(fit, ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["$b^$", "c", "a"]
    assert_allclose([bar.get_width() for bar in ax.patches], fit.coef[["$b^$", "c", "a"]])


def test_the_curves_of_a_path_are_named_by_term(ax):
    path = mf.Ridge(X).path(Y, LAMS)
    plots.coefficients(path, ["site=N", "site=S", "age"], ax=ax)
    assert legend(ax) == ["site: S", "age"]


def test_a_regression_is_drawn_against_its_fitted_values(ax):
    fit = mf.Ridge(X).fit(Y > 0, 1.0, family="binomial")
    left, right = plots.fit(fit, ax=ax.figure.subplots(1, 2))
    assert_allclose(left.lines[0].get_xydata().T, [fit.fitted, Y > 0], atol=1e-12)
    assert_allclose(right.lines[0].get_ydata(), (Y > 0) - fit.fitted)
    assert plots.fit(fit, ax=ax).get_ylabel() == "observed"


def test_many_levels_of_expression_are_named_or_grouped(ax):
    values = pd.Series(np.linspace(0, 1, 50), [f"x{j}" for j in range(50)])
    assert legend(plots.loe(values, ax=ax))[:2] == ["x49", "x48"]
    ax.clear()
    plots.loe(values, groups=["odd", "even"] * 25, ax=ax)
    ticks = [label.get_text() for label in ax.get_xticklabels()]
    assert ticks == ["odd\n12.24 of 25", "even\n12.76 of 25"]
    assert [text.get_text() for text in ax.texts] == ["x48", "x49"]


def test_loe_with_thresholds(ax):
    loe = mf.loe(mf.Ridge(X).smoother(20.0))
    points, *thresholds = plots.loe(loe, (0.2, 0.9), ax=ax).lines
    assert_allclose(points.get_ydata(), loe.value)
    assert [line.get_ydata()[0] for line in thresholds] == [0.2, 0.9]
    assert [label.get_text() for label in ax.get_xticklabels()] == list(X)


def test_filter_curves(ax):
    plots.filters([mf.Ridge(X).smoother(2.0), mf.GradientFlow(X).smoother(2.0)], ax=ax)
    mu = ax.lines[0].get_xdata()
    assert_allclose([line.get_ydata() for line in ax.lines], [mu / (mu + 2), -np.expm1(-mu / 2)])
    with pytest.raises(TypeError, match="regression model"):
        plots.filters(mf.Whittaker(9).smoother(1.0), ax=ax)


def test_bias_and_variance_add_up(ax):
    risk = mf.risk(mf.Ridge(X), [1, -3, 0.5], 4.0, lams=LAMS)
    bias, variance, mse, _ = (line.get_ydata() for line in plots.risk(risk, ax=ax).lines)
    assert_allclose(bias + variance, mse)
    assert_allclose(variance, risk.total_variance[RISING])


def test_a_figure_is_made_when_none_is_given():
    matplotlib.use("agg")
    ax = plots.spectrum(mf.Spectrum.from_eigenvalues([0.5]))
    assert ax.figure.axes == [ax]
    matplotlib.pyplot.close(ax.figure)


def test_components_are_drawn_one_above_another():
    t = np.arange(96)
    y = np.sin(2 * np.pi * t / 12) + (t % 4 == 0) + 0.1 * np.random.default_rng(0).normal(size=96)
    fit = mf.smooth(y, period=(4, 12))
    ax = plots.components(fit)
    assert [a.get_ylabel() for a in ax] == ["data", "trend", "period\n4", "period\n12", "remainder"]
    assert sum(a.lines[0].get_ydata() for a in ax[1:]) == pytest.approx(y)
    assert [len(a.collections) for a in ax] == [1, 1, 1, 1, 0]
    with pytest.raises(ValueError, match="period="):
        plots.components(mf.smooth(y))


@pytest.mark.parametrize(
    "index",
    [np.arange(20) % 10, pd.interval_range(0, 20), pd.MultiIndex.from_product([[0, 1], range(10)])],
)
@pytest.mark.parametrize("model", [mf.Whittaker(20), mf.Boosted(mf.Whittaker(20), 2)])
def test_a_fit_by_rows_is_drawn_by_rows(ax, index, model):
    fit = model.fit(pd.Series(np.sin(np.arange(20.0)), index), 1.0)
    assert_allclose(plots.fit(fit, ax=ax).lines[0].get_xydata().T, [np.arange(20), fit.fitted])


def test_a_few_cells_on_a_flat_field_show(ax):
    values = np.zeros((30, 30))
    values[4, 4] = 50
    panels = plots.image(mf.smooth(values, 1.0, axis=(0, 1)), ax=ax.figure.subplots(1, 2))
    assert_allclose([panel.images[0].get_clim() for panel in panels], [[0, 50]] * 2, atol=1e-9)


def test_groups_rank_their_coefficients_whatever_the_units(ax):
    fit = mf.Ridge(X * [1, 1e4, 1], standardize=True, groups=[0, 1, 2]).fit(Y)
    assert plots.coefficients(fit, ax=ax).get_yticklabels()[0].get_text() == "$b^$"


def test_terms_of_times_are_drawn_in_days(ax):
    table = pd.DataFrame({"x": rng.random(99), "age": pd.to_timedelta(np.arange(1, 100), "D")})
    table["day"] = pd.Timestamp("2020") + table.age
    for by, first in ("age", 1), ("day", 0):
        fit = mf.Additive(table, [mf.terms.smooth("x", by=by)]).fit(
            table.x * (np.arange(99) + first)
        )
        x, slopes = plots.terms(fit, level=None, ax=[ax])[0].lines[-1].get_xydata().T
        assert_allclose(slopes, x, atol=1e-6)
    fit = mf.Additive(table, [mf.terms.tensor("age", "x")]).fit(table.x, 1.0)
    panel = plots.terms(fit, ax=[ax.figure.subplots()])[0]
    assert panel.get_xlabel() == "age (days)" and 99 <= panel.get_xlim()[1] < 105
