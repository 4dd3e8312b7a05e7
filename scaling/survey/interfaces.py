"""Estimators, labelled data, the command line and a cluster."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse as sp

import mfshrink as mf
from mfshrink import estimators
from scaling.cluster import cluster
from scaling.survey.designs import correlated, gaussian, mixed
from scaling.survey.signals import walk


def _estimators(label, X, y):
    for estimator in (
        estimators.RidgeRegressor(lam=1),
        estimators.RidgeCV(alphas=np.geomspace(0.1, 1e4, 10)),
        estimators.PCRegressor(n_components=5),
    ):
        yield f"{type(estimator).__name__}, {label}", lambda e=estimator: e.fit(X, y).predict(X)


def _frames(shape):
    table = pd.DataFrame(walk(shape))
    yield f"smooth, a DataFrame {shape}", lambda: mf.smooth(table, 100, axis=0).fitted
    smoother, rows = estimators.RowSmoother(lam=100), table.to_numpy().T
    yield f"RowSmoother, {shape[1]} rows", lambda: smoother.fit_transform(rows)


def _command(*arguments):
    command = [sys.executable, "-m", "mfshrink", *map(str, arguments)]
    return lambda: subprocess.run(command, check=True, capture_output=True)


def _commands(folder, n, p):
    table, out, X, y = (folder / name for name in ("in.csv", "out.csv", "X.npz", "y.npy"))
    pd.DataFrame({"y": walk(10 * n)}).to_csv(table)
    smooth = _command("smooth", table, "--column", "y", "--lam", 100, "-o", out)
    yield f"mfshrink smooth, {10 * n:,} rows of CSV", smooth
    design, response = mixed(n, p)
    sp.save_npz(X, design, compressed=False)
    np.save(y, response)
    yield f"mfshrink ridge, {n:,} x {p:,}", _command("ridge", X, "--y", y, "-o", out)


def _on_a_cluster(client):
    X = da.random.default_rng(0).standard_normal((400_000, 200), chunks=(50_000, -1)).persist()
    y = (X @ np.ones(200)).compute()
    yield "Ridge, a dask array 400,000 x 200", lambda: mf.Ridge(X).fit(y, 1, client=client).fitted
    series = da.from_array(walk((2_000, 2_000)), chunks=(250, -1)).persist()
    job = "smooth, a dask array of 2,000 series"
    yield job, lambda: mf.smooth(series, 100, axis=1).fitted.sum().compute()


def rows():
    yield from _estimators("100 x 10", *gaussian(100, 10))
    yield from _estimators("correlated 30,000 x 500", *correlated(30_000, 500))
    yield from _frames((100, 2))
    yield from _frames((5_000, 1_000))
    with TemporaryDirectory() as folder:
        yield from _commands(Path(folder), 100, 20)
        yield from _commands(Path(folder), 100_000, 20_000)
    with cluster(2) as client:
        yield from _on_a_cluster(client)
