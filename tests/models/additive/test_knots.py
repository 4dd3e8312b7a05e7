"""Curves of skewed columns."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import BSpline

import mfshrink as mf
from mfshrink import terms
from mfshrink.structures.additive.knots import spread_knots


@pytest.fixture(scope="module")
def towns():
    rng = np.random.default_rng(0)
    size = np.round(np.exp(rng.normal(8, 2, 3000))) + 1
    truth = np.sin(np.log(size)) + np.log(size) / 4
    noisy = truth + rng.normal(size=3000) / 3
    return pd.DataFrame({"size": size, "z": rng.random(3000), "truth": truth, "y": noisy})


def knots_of(term):
    return term._basis.margins[0].knots


def test_a_curve_follows_a_skewed_column_and_its_band_covers(towns):
    fit = mf.Additive(towns[["size"]]).fit(towns.y)
    even = mf.Additive(towns, [terms.smooth("size", even=True)]).fit(towns.y)
    assert np.std(fit.fitted - towns.truth) < 0.06 < 0.4 < np.std(even.fitted - towns.truth)
    truth = towns[["truth"]].to_numpy()
    again = fit.model.fit(truth + np.random.default_rng(2).normal(size=(3000, 30)) / 3)
    assert np.mean(np.abs(again.fitted - truth) < 1.96 * again.stderr) > 0.92
    some = towns[:600]
    surface = mf.smooth(some.y, x=some[["size", "z"]])
    assert np.std(surface.fitted - some.truth) < 0.15


def test_the_basis_is_scipys_and_a_straight_line_is_free(towns):
    model = mf.Additive(towns, [terms.smooth("size", n_knots=9, even=False)])
    term = model.fit(towns.y, 1.0).terms["size"]
    knots, steps = knots_of(term), np.arange(1, 4)
    before, after = (knots[i] + (knots[i] - knots[j]) * steps for i, j in [(0, 1), (-1, -2)])
    spline = BSpline(np.r_[before[::-1], knots, after], term.coef.to_numpy(), 3)
    assert_allclose(term.effect(), spline(towns["size"]), atol=1e-9)
    ends, beyond = knots[[0, -1]], np.array([-5, 1e6])
    assert_allclose(term.effect(ends + beyond), spline(ends) + beyond * spline(ends, 1))
    line = np.polyval(np.polyfit(towns["size"], towns.y, 1), towns["size"])
    assert_allclose(model.fit(towns.y, np.inf).fitted, line)


def test_one_wild_value_spoils_nothing(towns):
    x = np.r_[1e12, towns.z[1:]]
    truth = np.sin(6 * towns.z.to_numpy())
    fit = mf.Additive({"x": x}).fit(truth + (towns.y - towns.truth).to_numpy())
    assert np.std(fit.fitted[1:] - truth[1:]) < 0.04


def test_no_knots_lie_among_the_last_few_rows(towns):
    knots = spread_knots(size := towns["size"].to_numpy(), size.min(), size.max(), 39)
    assert np.histogram(size, knots)[0].min() >= 8 and len(knots) > 30


def test_units_partitions_and_files_change_nothing(towns, tmp_path):
    fit = mf.Additive(table := towns[["z", "size"]]).fit(towns.y)
    for other in dd.from_pandas(table, npartitions=3), table * 1e-6 + 5:
        assert_allclose(mf.Additive(other).fit(towns.y).fitted, fit.fitted, atol=1e-5)
    fit.save(tmp_path / "model.mfs")
    assert_allclose(mf.load(tmp_path / "model.mfs").predict(2 * table), fit.predict(2 * table))


def test_knots_move_only_past_four_times_an_even_share():
    def knots(crowd):
        x = np.r_[np.linspace(0, 0.99, crowd), np.linspace(1, 20, 1000 - crowd)]
        return spread_knots(x, 0, 20, 20)

    assert knots(200) is None
    assert np.count_nonzero(knots(201) < 1) >= 5
    normal = np.random.default_rng(1).normal(size=10**5)
    assert spread_knots(normal, normal.min(), normal.max(), 39) is None
    assert spread_knots(np.r_[np.zeros(900), 1:101], 0, 100, 100) is None  # a spike has no detail
