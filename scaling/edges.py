"""Start-up times, and what estimators, labels and files add to the core calls."""

import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import xarray as xr

import mfshrink as mf
from mfshrink import estimators
from scaling import workloads
from scaling.harness import Timing, duration, report, run, timed

SMALL_DATA = """
import numpy as np, mfshrink as mf
rng = np.random.default_rng(0)
X, y = rng.standard_normal((100, 10)), np.sin(np.arange(100) / 9) + rng.random(100)
"""
SMALL_CALLS = {
    "Ridge": "mf.Ridge(X).fit(y)",
    "GradientFlow": "mf.GradientFlow(X).fit(y)",
    "PCR": "mf.PCR(X).fit(y)",
    "Boosted": "mf.Boosted(mf.Ridge(X)).fit(y)",
    "Whittaker": "mf.smooth(y)",
    "Whittaker 10 x 10": "mf.smooth(y.reshape(10, 10), axis=(0, 1))",
    "Spline": "mf.smooth(y, x=X[:, 0])",
    "PSpline": "mf.PSpline(X[:, 0]).fit(y)",
    "Circulant": "mf.Circulant(100).fit(y)",
    "Graph": "mf.Graph(np.eye(100, k=1) + np.eye(100, k=-1)).fit(y)",
}


def python(code, folder=None):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def in_a_fresh_copy(code, runs=1):
    """The wall time of each of `runs` processes, starting with no bytecode and no kernel cache."""
    with TemporaryDirectory() as folder:
        caches = shutil.ignore_patterns("__pycache__")
        shutil.copytree(Path(mf.__file__).parent, Path(folder, "mfshrink"), ignore=caches)
        call = lambda: python(code, folder)  # noqa: E731
        return [timed(call, repeat=1, warm_up=False).seconds for _ in range(runs)]


def importing():
    def added(statement):
        clock = "time.perf_counter()"
        code = f"import time, scipy.sparse.linalg; t = {clock}; {statement}; print({clock} - t)"
        return min(float(python(code)) for _ in range(3))

    loaded = added("from mfshrink import Ridge, smooth, spectrum, trace")
    notes = f"target 200 ms; {duration(loaded)} with Ridge, smooth, spectrum and trace loaded"
    job = "`import mfshrink` after `scipy.sparse.linalg`"
    report(job, Timing(added("import mfshrink"), 0, None), notes=notes)


def first_result():
    times = {
        name: in_a_fresh_copy(
            f"{SMALL_DATA}fit = {call}; fit.summary(); mf.spectrum(fit.smoother)"
        )[0]
        for name, call in SMALL_CALLS.items()
    }
    fastest, slowest = min(times, key=times.get), max(times, key=times.get)
    job = f"Fresh install, n = 100: fit, summary and spectrum, slowest of {len(times)} models"
    notes = f"target 3 s; that is {slowest}, and {fastest} takes {duration(times[fastest])}"
    report(job, Timing(times[slowest], 0, None), notes=notes)


def kernel_cache():
    first, second = in_a_fresh_copy(f"{SMALL_DATA}mf.smooth(rng.random(10**6), 1600)", runs=2)
    job = "Second process to smooth 1e6 points"
    report(job, Timing(second, first, None), notes="the warm-up is the first, which compiles")


def against_core(job, edge, core, repeat=7):
    """Alternates the two calls, since a difference of 10% is within the machine's drift."""
    first, _ = timed(edge, repeat=1, warm_up=False).seconds, core()
    times = np.empty((repeat, 2))
    for index in np.ndindex(times.shape):
        start = time.perf_counter()
        (edge, core)[index[1]]()
        times[index] = time.perf_counter() - start
    ours, theirs = times.min(axis=0)
    report(job, Timing(ours, first, None), "the core call", theirs, target=1 / 1.1)


def dense_design():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((200_000, 100))
    return X, X @ rng.standard_normal(100) + rng.standard_normal(len(X))


def wrappers():
    for name, (X, y) in {
        "flights": workloads.flights(),
        "dense 200,000 x 100": dense_design(),
    }.items():
        against_core(
            f"`RidgeRegressor`, {name}, lam 10",
            lambda X=X, y=y: estimators.RidgeRegressor(10).fit(X, y).coef_,
            lambda X=X, y=y: mf.Ridge(X).fit(y, 10).coef,
        )
    x, y = workloads.series(10**6, even=False)
    against_core(
        "`SplineRegressor`, 1e6 points, lam 1",
        lambda: estimators.SplineRegressor(1).fit(x[:, None], y),
        lambda: mf.Spline(x).fit(y, 1),
    )
    rows = workloads.batch()
    against_core(
        "`RowSmoother`, batch, lam 100",
        lambda: estimators.RowSmoother(100).fit_transform(rows),
        lambda: mf.smooth(rows, 100, axis=1).fitted,
    )


def labels():
    X, y = dense_design()
    frame, target = pd.DataFrame(X).add_prefix("x"), pd.Series(y)
    against_core(
        "DataFrame, `Ridge`, 200,000 x 100, lam 10",
        lambda: mf.Ridge(frame).fit(target, 10).coef,
        lambda: mf.Ridge(X).fit(y, 10).coef,
    )
    values = workloads.series(5 * 10**6)[1]
    series = pd.Series(values, pd.date_range("2020", periods=len(values), freq="s"))
    against_core(
        "Series, `smooth`, 5e6 points, lam 1600",
        lambda: mf.smooth(series, 1600).fitted,
        lambda: mf.smooth(values, 1600).fitted,
    )
    rows = workloads.batch()
    cube = xr.DataArray(rows, {"site": range(len(rows)), "time": range(rows.shape[1])})
    against_core(
        "DataArray, `smooth`, batch, lam 100",
        lambda: mf.smooth(cube, 100, axis="time").fitted,
        lambda: mf.smooth(rows, 100, axis=1).fitted,
    )


def files():
    t, y = workloads.series(10**6)
    table = pd.DataFrame({"t": t, "y": y})
    with TemporaryDirectory() as folder:
        table.to_csv(Path(folder, "in.csv"), index=False)
        table.to_parquet(Path(folder, "in.parquet"))
        for kind in ("csv", "parquet"):
            line = f"smooth in.{kind} --column y --lam 1600 -o out.{kind}"
            code = f"from mfshrink.cli.main import main; assert main({line.split()}) == 0"
            timing = timed(lambda code=code: python(code, folder), repeat=1)
            report(f"`mfshrink smooth`, 1e6 rows of .{kind} in and out", timing)


if __name__ == "__main__":
    run(importing, first_result, kernel_cache, wrappers, labels, files)
