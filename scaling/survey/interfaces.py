"""Estimators, labelled data, the command line and a cluster."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse as sp
from pybaselines.utils import whittaker_smooth
from sklearn import linear_model
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline

import mfshrink as mf
from mfshrink import estimators
from scaling.cluster import cluster
from scaling.survey import Row
from scaling.survey.designs import correlated, gaussian, mixed
from scaling.survey.signals import walk

SMOOTH_SCRIPT = """
import sys, pandas as pd
from pybaselines.utils import whittaker_smooth
table = pd.read_csv(sys.argv[1])
table["y_smooth"] = whittaker_smooth(table["y"].to_numpy(), 100)
table.to_csv(sys.argv[2], index=False)
"""
RIDGE_SCRIPT = """
import sys, numpy as np, scipy.sparse as sp
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
X, y = sp.load_npz(sys.argv[1]), np.load(sys.argv[2])
search = GridSearchCV(Ridge(), {"alpha": np.geomspace(1e-2, 1e5, 10)}).fit(X, y)
np.savetxt(sys.argv[3], search.best_estimator_.coef_)
"""


def _estimators(label, X, y, bound):
    grid, regression = np.geomspace(0.1, 1e4, 10), linear_model.LinearRegression()
    pairs = {
        "RidgeRegressor": (estimators.RidgeRegressor(lam=1), linear_model.Ridge(), bound),
        "RidgeCV": (estimators.RidgeCV(alphas=grid), linear_model.RidgeCV(grid), False),
        "PCRegressor": (
            estimators.PCRegressor(n_components=5),
            make_pipeline(PCA(5, svd_solver="covariance_eigh"), regression),
            bound,
        ),
    }
    for name, (ours, theirs, is_bound) in pairs.items():
        peers = {"scikit-learn": lambda theirs=theirs: theirs.fit(X, y).predict(X)}
        yield Row(f"{name}, {label}", lambda ours=ours: ours.fit(X, y).predict(X), peers, is_bound)


def _frames(shape):
    table = pd.DataFrame(walk(shape))
    peers = {"pybaselines": lambda: table.apply(whittaker_smooth, lam=100)}
    yield Row(f"smooth, a DataFrame {shape}", lambda: mf.smooth(table, 100, axis=0).fitted, peers)
    smoother, rows = estimators.RowSmoother(lam=100), table.to_numpy().T
    peers = {"pybaselines": lambda: [whittaker_smooth(row, 100) for row in rows]}
    yield Row(f"RowSmoother, {shape[1]} rows", lambda: smoother.fit_transform(rows), peers)


def _python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return lambda: subprocess.run(command, check=True, capture_output=True)


def _commands(folder, n, p):
    table, out, X, y = (folder / name for name in ("in.csv", "out.csv", "X.npz", "y.npy"))
    pd.DataFrame({"y": walk(10 * n)}).to_csv(table)
    ours = _python("-m", "mfshrink", "smooth", table, "--column", "y", "--lam", 100, "-o", out)
    peers = {"a pandas and pybaselines script": _python("-c", SMOOTH_SCRIPT, table, out)}
    yield Row(f"mfshrink smooth, {10 * n:,} rows of CSV", ours, peers)
    design, response = mixed(n, p)
    sp.save_npz(X, design, compressed=False)
    np.save(y, response)
    ours = _python("-m", "mfshrink", "ridge", X, "--y", y, "-o", out)
    peers = {"a scikit-learn script": _python("-c", RIDGE_SCRIPT, X, y, out)}
    yield Row(f"mfshrink ridge, {n:,} x {p:,}", ours, peers)


def _on_a_cluster(client):
    X = da.random.default_rng(0).standard_normal((400_000, 200), chunks=(50_000, -1)).persist()
    y = (X @ np.ones(200)).compute()

    def by_dask():
        centred = X - X.mean(axis=0)
        gram, rhs = da.compute(centred.T @ centred, centred.T @ y)
        return X @ np.linalg.solve(gram + np.eye(200), rhs).ravel()

    ours = lambda: mf.Ridge(X).fit(y, 1, client=client).fitted  # noqa: E731
    yield Row(
        "Ridge, a dask array 400,000 x 200", ours, {"dask.array": lambda: by_dask().compute()}, True
    )
    series = da.from_array(walk((2_000, 2_000)), chunks=(250, -1)).persist()
    plain = da.apply_along_axis(whittaker_smooth, 1, series, 100, dtype=float, shape=(2_000,))
    peers = {"dask and pybaselines": lambda: plain.sum().compute()}
    ours = lambda: mf.smooth(series, 100, axis=1).fitted.sum().compute()  # noqa: E731
    yield Row("smooth, a dask array of 2,000 series", ours, peers)


def rows():
    yield from _estimators("100 x 10", *gaussian(100, 10), False)
    yield from _estimators("correlated 30,000 x 500", *correlated(30_000, 500), True)
    yield from _frames((100, 2))
    yield from _frames((5_000, 1_000))
    with TemporaryDirectory() as folder:
        yield from _commands(Path(folder), 100, 20)
        yield from _commands(Path(folder), 100_000, 20_000)
    with cluster(2) as client:
        yield from _on_a_cluster(client)
