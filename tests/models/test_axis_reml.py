"""A lam for each axis of a grid by REML, against the dense criterion."""

import numpy as np
import pytest

import mfshrink as mf
from additive_reference import Dense
from mfshrink.structures.grid import axis_modes


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize(("gaps", "shape"), [(0, (11, 14)), (0.3, (11, 14)), (0.3, (19, 22))])
def test_the_lams_of_the_axes_are_the_dense_optimum(periodic, gaps, shape):
    rng, (height, width) = np.random.default_rng(0), shape
    rows, columns = (
        2 * np.pi * index / n for index, n in zip(np.indices(shape), shape, strict=True)
    )
    y = np.sin(rows) * np.cos(3 * columns) + np.sin(rows + columns) + 0.3 * rng.normal(size=shape)
    weights = 1.0 * (rng.random(shape) >= gaps)

    def penalty(n):
        steps = np.diff(np.eye(n)[np.arange(n + 2 * periodic) % n], 2, axis=0)
        return steps.T @ steps

    penalties = [np.kron(penalty(height), np.eye(width)), np.kron(np.eye(height), penalty(width))]
    dense = Dense([(np.eye(y.size), penalties)], weights.ravel(), intercept=False)
    model = (mf.Circulant if periodic else mf.Whittaker)(shape, weights=weights)
    lams = model.fit(y, criterion="reml", per_axis=True).lam
    nearby = [dense.reml(y, 1.25**step * lams) for step in np.vstack([np.eye(2), -np.eye(2)])]
    assert dense.reml(y, lams) < min(nearby)


def test_an_axis_too_long_for_its_modes_gets_the_same_lams(monkeypatch):
    shapes = (3000, 5), (3001, 5), (4096, 200), (8192, 8192), (8193, 8193)
    assert list(map(axis_modes._are_cheap, shapes)) == [True, False, True, True, False]
    rows, columns = np.indices((20, 12))
    y = np.sin(rows / 5) * np.cos(columns) + 0.3 * np.random.default_rng(1).normal(size=rows.shape)
    lams = mf.Whittaker(y.shape).fit(y, criterion="reml", per_axis=True).lam
    monkeypatch.setattr(axis_modes, "_LONGEST_AXIS", 19)
    assert mf.Whittaker(y.shape).fit(y, criterion="reml", per_axis=True).lam == pytest.approx(
        lams, 0.2
    )
