"""Run under release 0.1.0: stores fits and estimators, notes their answers, and converts them."""

import pickle
import runpy
import sys
from pathlib import Path

import dask.array as da
import joblib
import numpy as np
import pandas as pd
import scipy.sparse as sp
import xarray as xr
from scipy.sparse.linalg import aslinearoperator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mfshrink as mf
from mfshrink import estimators as est

assert mf.__version__ == "0.1.0"
rng = np.random.default_rng(0)
X = pd.DataFrame(rng.standard_normal((20, 3)), columns=list("abc")).add([0, 0, 1e6])
Y = pd.DataFrame(rng.standard_normal((20, 2)), [f"r{i}" for i in range(20)], ["u", "v"])
y, x = Y["u"].to_numpy(), rng.uniform(0, 9, 20)
gappy, points = Y.mask(rng.random(Y.shape) < 0.2), np.array([-1, 2.5, 11])
days = np.datetime64("2024-03-01") + np.arange(0, 40, 2).astype("m8[D]")
cube = xr.DataArray(Y.to_numpy().T, {"site": ["p", "q"]}, ("site", "t"))

fits = {
    "ridge": (mf.Ridge(X, weights=x).fit(Y, per_target=True), X.iloc[:3, ::-1]),
    "sparse": (mf.PCR(sp.csr_array(X)).fit(y, n_components=2), X.to_numpy()),
    "spline": (mf.Spline(days).fit(gappy, 3.0), days[:3] + np.timedelta64(1, "D")),
    "boosted": (mf.Boosted(mf.PSpline(x), 2).fit(gappy, 3.0), points),
    "series": (mf.smooth(cube, 3.0, axis="t"), None),
    "grid": (mf.smooth(y.reshape(4, 5), (1.0, 2.0), axis=(0, 1)), None),
}
P, wide = np.diag([2.0, 2, 2]) + 1, sp.random_array((210, 210), density=0.02, rng=0)
made = {
    "factors": (mf.Ridge(X, standardize=True, weights=x, penalty=[0, 2, 3]), y),
    "general": (mf.Ridge(X, standardize=True, penalty=aslinearoperator(P)), y),
    "chunks": (mf.Ridge(da.from_array(X.to_numpy(), (8, 3))), y),
    "steps": (mf.Whittaker(20, penalty=x[2:]), y),
    "intervals": (mf.Spline(x, penalty=x[1:]), y),
    "matrix": (mf.Penalized(P), y[:3]),
    "started": (mf.GradientFlow(X, start=[1, 2, 0]), y),
}
fits |= {name: (model.fit(own, 2.0), None) for name, (model, own) in made.items()}
others = {
    "ridge_cv": (est.RidgeCV([1, 10]).fit(X, y), X),
    "curve": (est.SplineRegressor(1.0, feature=1).fit(X, y), X),
    "pipeline": (make_pipeline(StandardScaler(), est.PCRegressor(n_components=2)).fit(X, y), X),
    "many": ({"fits": [fits["ridge"][0], fits["grid"][0]], "path": mf.Ridge(X).path(y, [1])}, None),
}
others["many"][0]["model"] = mf.Ridge(aslinearoperator(wide))  # its fit would compile kernels
answers = {"wide": wide, "X": X, "y": y, "Y": Y, "x": x, "path": others["many"][0]["path"].coef}
for name, (thing, new) in (fits | others).items():
    if name == "pipeline":
        joblib.dump(thing, "pipeline.pkl", compress=3)
    else:
        Path(f"{name}.pkl").write_bytes(pickle.dumps(thing))
    answers[name] = {"new": new, "predicted": None if new is None else thing.predict(new)}
    if name in fits:
        answers[name] |= {key: getattr(thing, key) for key in ("fitted", "lam", "noise_var")}
        answers[name]["df"] = thing.df.value
Path("answers").write_bytes(pickle.dumps(answers))

script = sys.argv[1]
for name in fits | others:
    sys.argv = [script, f"{name}.pkl"]
    runpy.run_path(script, run_name="__main__")
try:
    runpy.run_path(script, run_name="__main__")
except SystemExit as refusal:
    assert refusal.code == 2
else:
    raise AssertionError("a second run replaced the files of the first")
