"""Later changes to inputs, or to results, never give a wrong number."""

import pickle
from contextlib import suppress

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
from numpy.testing import assert_allclose
from scipy.sparse.linalg import aslinearoperator

import mfshrink as mf
from mfshrink.operators import dense_matrix, sparse_matrix

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(30, 4)), rng.normal(size=(30, 20))
LATER = {
    "fitted": lambda fit: fit.fitted,
    "df": lambda fit: fit.df.value,
    "score": lambda fit: fit.score,
    "loo": lambda fit: fit.loo_residuals,
    "stderr": lambda fit: fit.stderr,
    "coef_stderr": lambda fit: fit.coef_stderr,
    "refit": lambda fit: fit.model.fit(Y[:, 0], 1.0).coef,
    "product": lambda fit: fit.smoother @ Y,
    "leverage": lambda fit: mf.leverage(fit.smoother).value,
    "loe": lambda fit: mf.loe(fit.smoother).value,
    "risk": lambda fit: mf.risk(fit.smoother, [1, 2, 3, 4], 1.0).bias,
    "submodels": lambda fit: mf.submodels(fit.smoother).weight([0, 1]),
    "distance": lambda fit: mf.distance(mf.twice(fit.smoother), np.eye(30) / 2),
    "pickle": lambda fit: pickle.loads(pickle.dumps(fit)).loo_residuals,
}
FORMS = {"dense": np.array, "frame": pd.DataFrame, "sparse": sp.csr_array}


def swap_two_rows(design):
    """This keeps every sum over a column."""
    if sp.issparse(design):
        design.data[:8] = np.roll(design.data[:8], 4)
    else:
        getattr(design, "iloc", design)[:2] = X[1::-1]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("result", LATER.values(), ids=LATER)
def test_a_small_design_may_change(form, result):
    fit = mf.Ridge(design := form(X)).fit(Y, 2.0)
    swap_two_rows(design)
    assert_allclose(result(fit), result(mf.Ridge(X).fit(Y, 2.0)))


@pytest.fixture
def never_copied(monkeypatch):
    for module in dense_matrix, sparse_matrix:
        monkeypatch.setattr(module, "COPIED_BYTES", 0)


@pytest.mark.usefixtures("never_copied")
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("result", LATER.values(), ids=LATER)
def test_a_change_to_a_large_design_is_noticed(form, result):
    expected = result(mf.Ridge(form(X)).fit(Y, 2.0))
    fit = mf.Ridge(design := form(X)).fit(Y, 2.0)
    swap_two_rows(design)
    try:
        assert_allclose(result(fit), expected)
    except ValueError as error:
        assert "X has changed" in str(error)


@pytest.mark.usefixtures("never_copied")
@pytest.mark.parametrize("form", [np.array, sp.csr_array, sp.csc_array])
def test_each_call_checks_afresh(form):
    design = form(X)
    A = mf.Ridge(design).smoother(2.0, method="iterative")
    calls = [
        lambda: A @ Y,
        lambda: A.T @ Y,
        lambda: mf.distance(A, np.eye(30)),
        lambda: mf.submodels(A),
    ]
    for call in calls:
        assert mf.distance(A, mf.Ridge(X).smoother(2.0)) < 1e-5
        design *= -1
        with pytest.raises(ValueError, match="X has changed"):
            call()
        design *= -1


def test_a_change_to_an_operator_is_noticed():
    design, y = rng.normal(size=(210, 205)), rng.normal(size=210)
    A = mf.Ridge(aslinearoperator(design)).smoother(500.0, method="iterative")
    penalty = np.eye(4)
    model = mf.Ridge(X, penalty=aslinearoperator(penalty))
    before = A @ y
    design[3, 4] += 1e-3
    penalty *= 2
    with pytest.raises(ValueError, match="X has changed"):
        A @ y
    with pytest.raises(ValueError, match="penalty has changed"):
        model.fit(Y, 1.0)
    design[3, 4] -= 1e-3
    assert_allclose(A @ y, before)


def test_other_inputs_may_change():
    def build(ring, x, w, y):
        lazy = da.from_array(np.stack([y, y]))
        fits = [mf.smooth(v, 2.0, x=x, weights=w, axis=-1) for v in (y, lazy)]
        return [*fits, mf.Graph(ring, weights=w).fit(y, 2.0, method="iterative")]

    def inputs():
        ring = sp.csr_array(np.roll(np.eye(30), 1, 0) + np.roll(np.eye(30), -1, 0))
        return ring, X[:, 0].copy(), np.abs(X[:, 1]), Y[:, 0].copy()

    given = inputs()
    fits = build(*given)
    for array in given:
        array *= 3
    for fit, expected in zip(fits, build(*inputs()), strict=True):
        assert_allclose(fit.stderr, expected.stderr)


def arrays_in(value):
    if isinstance(value, mf.Estimate):
        value = (value.value, value.stderr, *value.interval)
    if isinstance(value, tuple):
        return [array for part in value for array in arrays_in(part)]
    return [value] if isinstance(value, np.ndarray) and value.dtype == float else []


def results(owner):
    """Each public array of a result, by name."""
    found = {}
    for name in dir(owner):
        with suppress(AttributeError, ValueError, NotImplementedError):
            if not name.startswith("_") and (arrays := arrays_in(getattr(owner, name))):
                found[name] = arrays
    return found


W = np.abs(X[:, 1])
OWNERS = {
    "ridge": lambda: mf.Ridge(X, weights=W).fit(Y[:, :2], np.array([1.0, 2.0])),
    "spline": lambda: mf.PSpline(X[:, 0], weights=W).fit(Y[:, :2], 2.0),
    "series": lambda: mf.smooth(Y[:, 0], 2.0),
    "path": lambda: mf.Ridge(X).path(Y[:, 0], [1.0, 2.0]),
    "risk": lambda: mf.risk(mf.Ridge(X), [1, 2, 3, 4], 1.0, lams=[1.0, 2.0]),
}


@pytest.mark.parametrize("make", OWNERS.values(), ids=OWNERS)
def test_editing_a_result_changes_no_other(make):
    expected = results(make())
    for edited in expected:
        owner = make()
        for array in arrays_in(getattr(owner, edited)):
            array[...] = 7
        for name, arrays in results(owner).items():
            if name != edited:
                assert_allclose(arrays, expected[name], err_msg=f"{name} after editing {edited}")


def test_the_labels_of_a_cube_are_private():
    cube = xr.DataArray(
        Y[:4], {"height": ("site", np.arange(4.0))}, ("site", "day"), attrs={"k": 1}
    )
    fit = mf.smooth(cube, 2.0, axis="day")
    for array in cube, fit.fitted:
        array.attrs["k"] = 2
        array.height.values[0] = 9
    assert (fit.residuals.attrs, fit.residuals.height[0]) == ({"k": 1}, 0)


def test_robust_weights_and_leverages_may_be_edited():
    y = np.sin(np.arange(30) / 4) + Y[:, 0] / 10 + 9 * (np.arange(30) == 7)
    fit, expected = (mf.smooth(y, 2.0, robust=True) for _ in "ab")
    fit.model.weights[:] = 1
    assert_allclose(fit.stderr, expected.stderr)
    leverage = mf.leverage(fit.smoother)
    leverage.value[:] = 0
    assert_allclose(leverage.interval[0], mf.leverage(expected.smoother).value)


@pytest.mark.parametrize("form", [np.array, sp.csr_array])
@pytest.mark.parametrize(
    "combine", [mf.twice, lambda A: mf.bernstein(A, 4), lambda A: mf.ensemble([A, A])]
)
def test_a_smoother_of_a_matrix_keeps_its_own(form, combine):
    A = form(np.diag(np.linspace(0, 1, 30)))
    smoother = combine(A)
    expected = smoother @ Y
    A *= 0.5
    assert_allclose(smoother @ Y, expected)
