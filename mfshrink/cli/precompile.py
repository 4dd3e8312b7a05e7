"""``mfshrink compile``: small jobs that between them run the kernels, and so fill the cache."""

import time
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import scipy.sparse as sp

import mfshrink as mf
from mfshrink._kernels import blocks, jit, patience
from mfshrink._types import Array
from mfshrink.parallel.threads import thread_limit

_TARGETS = (1, 4, 8)  # the widths of block that have kernels of their own
_THREADS = 16  # some kernels serve only many threads, and an image may be built on few
_LOOP = 3  # calls after which a series no longer runs as plain Python


def _noise(*shape: int) -> Array:
    return np.random.default_rng(0).standard_normal(shape)


def _with_gaps(*shape: int) -> Array:
    values = _noise(*shape)
    values[3::7] = np.nan
    return values


def _codes(n: int, levels: tuple[int, ...], index_type: Any) -> sp.csr_array:
    columns = np.random.default_rng(0).integers(levels, size=(n, len(levels)))
    columns += np.cumsum((0, *levels[:-1]))
    starts = np.arange(0, columns.size + 1, len(levels), dtype=index_type)
    return sp.csr_array((np.ones(columns.size), columns.ravel().astype(index_type), starts))


def _regressions() -> None:
    """Column numbers of two bytes and of four, from SciPy's indices of either size."""
    for levels, index_type in product((20_000, 40_000), (np.int32, np.int64)):
        X = _codes(260_000, (5, 50, levels, levels), index_type)
        for count in _TARGETS:
            mf.Ridge(X.tocsc() if count == 1 else X).fit(_noise(X.shape[0], count), 100.0, rtol=0.1)
    A = mf.Ridge(_codes(5000, (1500, 1500), np.int32), standardize=True).smoother(1.0)
    mf.leverage(A, n_probes=8)
    band = sp.diags_array([-1.0, 3.0, -1.0], offsets=[-1, 0, 1], shape=(400_000,) * 2)
    band = band.tocsr()
    for index_type in (np.int32, np.int64):
        band.indices, band.indptr = band.indices.astype(index_type), band.indptr.astype(index_type)
        mf.logdet(band), mf.logdet(band, method="hutchinson"), mf.trace(band, n_probes=8)
    mf.Spectrum.from_eigenvalues(np.linspace(0.1, 0.9, 40_000)).cdf(20_000)


def _series() -> None:
    x = np.cumsum(1 + np.abs(_noise(1000)))
    models: list[Any] = [mf.Whittaker(len(x), order=order) for order in (1, 2, 3)]
    models += [mf.Spline(x), mf.PSpline(x, n_knots=600)]
    models += [mf.Whittaker(len(x), ar1=0.5), mf.Spline(x, ar1=0.5)]
    for model, _ in product(models, range(_LOOP)):
        y = np.sin(x / 100) + _with_gaps(len(x))
        fit = model.fit(y)
        _ = fit.stderr, fit.score, model.fit(y, criterion="gcv").df, mf.spectrum(fit.smoother)
        model.fit(np.column_stack([y, y[::-1]]), 10.0)
    _ = mf.Circulant(len(x)).fit(_with_gaps(len(x)), 10.0).stderr
    _ = mf.Seasonal(len(x), 12).fit(_with_gaps(len(x))).component_stderr


def _grids() -> None:
    for order in (1, 2, 3):
        for lam in (10.0, 1e13):  # in single precision, and in double
            mf.Whittaker((40, 40), order=order).fit(_with_gaps(40, 40), lam)


def _graphs() -> None:
    """A mesh, a strip whose band is narrow, and a tree."""
    line = [sp.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(n, n)) for n in (3, 150, 500)]
    nodes = np.arange(1, 3000)
    tree = sp.coo_array((np.ones(len(nodes)), (nodes, nodes // 3)), (3000, 3000))
    for edges in (sp.kronsum(line[1], line[1]), sp.kronsum(line[0], line[2]), tree + tree.T):
        for count in _TARGETS:
            fit = mf.Graph(edges).fit(_noise(edges.shape[0], count), 1000.0)
        _ = fit.df


_JOBS = {"regressions": _regressions, "series": _series, "grids": _grids, "graphs": _graphs}


def compile_all() -> Iterator[str]:
    """Compile the kernels of each family, and say how long that took."""
    patience.kernels_repay(np.inf)
    for name, jobs in _JOBS.items():
        start = time.perf_counter()
        with thread_limit(_THREADS):
            jobs()
        yield f"{name}: {time.perf_counter() - start:.1f} s"
    if not jit.is_cached(blocks._dots):
        raise OSError("no cache folder is writable: name one in NUMBA_CACHE_DIR")
    yield "The kernels are cached."
