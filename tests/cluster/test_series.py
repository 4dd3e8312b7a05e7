"""`smooth` on a dask array gives, lazily, what it gives in memory."""

import os

import dask
import dask.array as da
import numpy as np
import pytest
import xarray

import mfshrink as mf

RNG = np.random.default_rng(0)
Y = np.sin(np.arange(60) / 7) + RNG.uniform(0.1, 1, (11, 1)) * RNG.standard_normal((11, 60))
Y[RNG.random(Y.shape) < 0.2] = np.nan
Y[:4] = 2.0  # a whole chunk that says nothing about lam


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"criterion": "gcv"},
        {"per_target": True},
        {"lam": 30.0},
        {"lam": np.arange(1.0, 12)},
        {"df": 6},
        {"cutoff": 20},
        {"weights": np.linspace(1, 2, 60)},
        {"weights": RNG.uniform(1, 9, Y.shape)},
        {"x": np.arange(60) ** 1.2},
    ],
    ids=lambda options: "-".join(options),
)
def test_it_matches_the_fit_in_memory(options):
    fit = mf.smooth(da.from_array(Y, ((4, 0, 1, 6), 60)), axis=1, **options)
    expected = mf.smooth(Y, axis=1, **options)
    assert isinstance(fit.fitted, da.Array)
    fitted, lam, df = dask.compute(fit.fitted, fit.lam, fit.df)
    np.testing.assert_allclose(fitted, expected.fitted, atol=1e-3 * ("lam" not in options) + 1e-12)
    np.testing.assert_allclose(lam, expected.lam, rtol=5e-3)
    np.testing.assert_allclose(df, expected.df.value, rtol=2e-3)


def test_a_labelled_cube_that_is_chunked_in_time():
    cube = xarray.DataArray(Y[5:].T.reshape(60, 2, 3), dims=("time", "row", "column"))
    fit, expected = (mf.smooth(y, 9.0, axis="time") for y in (cube.chunk(time=25, row=1), cube))
    assert fit.fitted.chunks is not None
    for name in ("fitted", "residuals", "stderr", "loo_residuals"):
        xarray.testing.assert_allclose(getattr(fit, name), getattr(expected, name))
    xarray.testing.assert_allclose(fit.band(0.9)[1], expected.band(0.9)[1])
    np.testing.assert_allclose(fit.noise_var, expected.noise_var)


def test_on_a_cluster(client, in_files):
    chunked, readers = in_files(Y, [0, 5, 8, 11])
    fit, expected = mf.smooth(chunked, axis=1, client=client), mf.smooth(Y, axis=1)
    assert set(readers()) <= set(client.run(os.getpid).values())
    np.testing.assert_allclose(client.compute(fit.fitted).result(), expected.fitted, atol=1e-3)


def test_nothing_is_read_until_it_is_asked_for():
    unreadable = da.from_delayed(dask.delayed(np.load)("no such file"), Y.shape, float)
    assert mf.smooth(unreadable, 1.0, axis=1).fitted.shape == Y.shape


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lam": -1}, "lam must be"),
        ({"lam": np.ones(5)}, r"lam must have shape \(11,\)"),
        ({"lam": 1, "x": np.arange(9)}, "x has 9 points"),
        ({"ar1": "auto"}, "give ar1 as a number"),
        ({"robust": True}, "needs lam"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        mf.smooth(da.from_array(Y, (4, 60)), axis=1, **options)


def test_bad_data_are_located():
    y = Y.copy()
    y[9, 3] = np.inf
    with pytest.raises(ValueError, match=r"index \(1, 3\).* starts at \(8, 0\)"):
        mf.smooth(da.from_array(y, (4, 60)), 1.0, axis=1).fitted.compute()
    with pytest.raises(ValueError, match="unknown size"):
        mf.smooth((A := da.from_array(Y))[A[:, 0] > 0], 1.0, axis=1)
