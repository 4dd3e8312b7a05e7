"""What a job costs in a process that has no compiled code, after imports, beside its warm time."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
from scipy import sparse

import mfshrink as mf
from scaling import workloads
from scaling.harness import duration
from scaling.survey.extensions import response, seasonal, shifted_laplacian, table
from scaling.survey.signals import walk


def _fit(model, given, y, **options):
    return lambda: model(given).fit(y, **options).df


def _example():
    rng = np.random.default_rng(0)
    X = sparse.random_array((40_000, 8_000), density=1e-3, format="csr", rng=rng)
    return _fit(mf.Ridge, X, X @ rng.standard_normal(8_000) + rng.standard_normal(40_000))


def _ring():
    y = workloads.series(100_000)[1]
    y[5:50] = np.nan
    return _fit(mf.Circulant, len(y), y)


def _mesh():
    line = sparse.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(200, 200))
    return _fit(mf.Graph, sparse.kronsum(line, line), workloads.grid(200).ravel())


def _logistic():
    X, delay = workloads.flights()
    return _fit(mf.Ridge, X, delay > 15, family="binomial")


def _additive():
    frame, signal = table(100_000)
    return _fit(mf.Additive, frame, response(signal, "gaussian"))


def _counts():
    return _fit(mf.Whittaker, 300_000, response(walk(300_000), "poisson"), family="poisson")


def _seasons():
    y = seasonal(100_000, (24, 168), 0.1)
    return lambda smooth=mf.smooth: smooth(y, period=(24, 168)).df


JOBS = {
    "Ridge, 40,000 x 8,000": _example,
    "Ridge, flights": lambda: _fit(mf.Ridge, *workloads.flights()),
    "Logistic ridge, flights": _logistic,
    "Additive, 100,000 rows": _additive,
    "Series of 1e6 points": lambda: _fit(mf.Whittaker, 10**6, workloads.series(10**6)[1]),
    "Series of 300,000 counts": _counts,
    "Two seasons in 100,000 points": _seasons,
    "Periodic series with a gap": _ring,
    "Grid, 512 x 512": lambda: _fit(mf.Whittaker, (512, 512), workloads.grid(512)),
    "Graph of 40,000 nodes": _mesh,
    "`logdet` of 300,000 nodes": lambda: partial(mf.logdet, shifted_laplacian(300_000)),
}


def _times(name):
    """The wall and processor seconds of the first call, and of a call with every kernel loaded."""
    from mfshrink._kernels.patience import kernels_repay

    job = JOBS[name]()

    def clocked():
        wall, processor = time.perf_counter(), time.process_time()
        job()
        return time.perf_counter() - wall, time.process_time() - processor

    first = clocked()
    kernels_repay(np.inf)
    return first, min(clocked(), clocked())


if __name__ == "__main__":
    print("| Automatic lam and df | First | Warm | Processor time, first | Warm |")
    print("|---|---|---|---|---|")
    for name in JOBS:
        with (
            TemporaryDirectory() as os.environ["NUMBA_CACHE_DIR"],
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            times = np.transpose(pool.submit(_times, name).result()).ravel()
        print(f"| {name} | {' | '.join(map(duration, times))} |", flush=True)
