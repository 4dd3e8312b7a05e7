"""Standard errors inside a hole, where they are sampled, against a sparse factorisation."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.sparse.linalg import splu

import mfshrink as mf
from mfshrink.probing.diagonal import variances_resolved


def with_hole(side, width):
    y = np.random.default_rng(0).standard_normal((side, side))
    y[10 : 10 + width, 10 : 10 + width] = np.nan
    return y


@pytest.mark.parametrize("lam", [1e-8, 1e-20])
@pytest.mark.parametrize("kind", [mf.Whittaker, mf.Circulant])
def test_they_keep_their_size_as_lam_vanishes(kind, lam):
    y = with_hole(30, 6)
    found, exact = (kind(y.shape).fit(y, lam, method=m).stderr for m in ("iterative", "direct"))
    assert_allclose(found, exact, rtol=0.25)


@pytest.mark.parametrize("method", ["iterative", "direct"])
def test_an_interpolant_has_none_at_its_observations(method):
    y = with_hole(30, 6)
    weights = np.where(np.arange(30) == 3, 0, np.ones(y.shape))
    model, is_seen = mf.Whittaker(y.shape, weights=weights), np.isfinite(y) & (weights > 0)
    found, near = model.fit(y, 0, method=method).stderr, model.fit(y, 1e-9, method="direct").stderr
    assert not found[is_seen].any()
    assert_allclose(found[~is_seen], near[~is_seen], rtol=0.25)


def test_a_hole_of_under_one_cell_in_a_hundred_is_resolved():
    side, y = 150, with_hole(150, 12)
    steps, eye = sp.csr_array(np.diff(np.eye(side), 2, axis=0)), sp.identity(side)
    system = sp.diags(1.0 * np.isfinite(y).ravel()) + sp.kron(steps.T @ steps, eye)
    factor, hole = splu((system + sp.kron(eye, steps.T @ steps)).tocsc()), np.isnan(y).ravel()
    variances = factor.solve(sp.identity(y.size, format="csc")[:, hole].toarray())[hole].diagonal()
    fit = mf.Whittaker(y.shape).fit(y, 1.0, method="iterative")
    errors = fit.stderr.ravel()[hole] / np.sqrt(variances * fit.noise_var) - 1
    assert np.sqrt(np.mean(errors**2)) < 0.07


@pytest.mark.parametrize(("size", "is_excused"), [(1.99, True), (2.01, False)])
def test_a_few_rough_variances_are_excused_only_up_to_twice_the_median(size, is_excused):
    values, errors = np.ones(1000), np.full(1000, 0.01)
    values[:5], errors[:5] = size, 0.4 * size
    estimate = mf.Estimate(values, errors, (values - errors, values + errors), 8, "projection")
    assert (variances_resolved(estimate) <= 1) == is_excused
