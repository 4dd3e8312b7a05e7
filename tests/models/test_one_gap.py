"""One gap sends a grid from the exact route to the iterative one, and should change little."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfshrink as mf

SHAPE = (40, 40)
ROWS, COLUMNS = np.indices(SHAPE)
NOISE = 0.3 * np.random.default_rng(0).standard_normal(SHAPE)


def with_gap(y):
    return np.where((ROWS == 5) & (COLUMNS == 7), np.nan, y)


@pytest.mark.parametrize(
    ("model", "criterion"),
    [
        *((mf.Whittaker(SHAPE, order=3), criterion) for criterion in ("gcv", "reml", "loo")),
        (mf.Circulant(SHAPE, order=3), "gcv"),
        (mf.Boosted(mf.Whittaker(SHAPE), 2), "gcv"),
    ],
)
def test_the_search_finds_a_fine_texture_beneath_a_trend(model, criterion):
    texture = np.sin(2 * np.pi * ROWS / 5) * np.sin(2 * np.pi * COLUMNS / 5)
    y = 3 * np.sin(2 * np.pi * ROWS / 40) + texture + NOISE
    found, exact = (model.fit(values, criterion=criterion).lam for values in (with_gap(y), y))
    assert found == pytest.approx(exact, rel=0.4)


@pytest.mark.parametrize("kind", [mf.Whittaker, mf.Circulant])
def test_scores_near_interpolation(kind):
    y, lams = np.sin(2 * np.pi * ROWS / 8) + NOISE, np.logspace(-8, 0, 9)
    found, exact = (kind(SHAPE).path(values, lams).score for values in (with_gap(y), y))
    assert_allclose(found, exact, rtol=0.04)


def test_leaving_out_a_lone_cell_in_a_hole():
    y = np.sin(ROWS / 3) * np.cos(COLUMNS / 3) + NOISE
    without = y.copy()
    without[7:-7, 7:-7] = np.nan
    alone = np.where((ROWS == 20) & (COLUMNS == 20), 5.0, without)
    found, refit = (mf.Whittaker(SHAPE).fit(values, 0.01) for values in (alone, without))
    assert found.loo_residuals[20, 20] == pytest.approx(5 - refit.fitted[20, 20], rel=0.02)
