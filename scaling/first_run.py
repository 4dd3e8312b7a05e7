"""What a job costs in a process that has no compiled code, after imports, beside its warm time."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from tempfile import TemporaryDirectory

import numpy as np
from scipy import sparse

import mfshrink as mf
from scaling import workloads
from scaling.harness import duration


def _example():
    rng = np.random.default_rng(0)
    X = sparse.random_array((40_000, 8_000), density=1e-3, format="csr", rng=rng)
    return mf.Ridge, X, X @ rng.standard_normal(8_000) + rng.standard_normal(40_000)


def _ring():
    y = workloads.series(100_000)[1]
    y[5:50] = np.nan
    return mf.Circulant, len(y), y


def _mesh():
    line = sparse.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(200, 200))
    return mf.Graph, sparse.kronsum(line, line), workloads.grid(200).ravel()


JOBS = {
    "Ridge, 40,000 x 8,000": _example,
    "Ridge, flights": lambda: (mf.Ridge, *workloads.flights()),
    "Series of 1e6 points": lambda: (mf.Whittaker, 10**6, workloads.series(10**6)[1]),
    "Periodic series with a gap": _ring,
    "Grid, 512 x 512": lambda: (mf.Whittaker, (512, 512), workloads.grid(512)),
    "Graph of 40,000 nodes": _mesh,
}


def _times(name):
    """The wall and processor seconds of the first call, and of a call with every kernel loaded."""
    from mfshrink._kernels.patience import kernels_repay

    model, given, y = JOBS[name]()

    def clocked():
        wall, processor = time.perf_counter(), time.process_time()
        _ = model(given).fit(y).df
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
