"""Series, splines, rings, grids and graphs."""

from functools import reduce

import numpy as np
import scipy.fft
import scipy.sparse as sp
from pybaselines.utils import pspline_smooth, whittaker_smooth
from scipy.interpolate import make_smoothing_spline
from scipy.sparse.csgraph import laplacian
from scipy.sparse.linalg import cg, splu
from whitsmooth_rust import whittaker_solve_f64

import mfshrink as mf
from scaling.survey import Row


def walk(shape, missing=0.0):
    """A noisy random walk along the first axis, with a share of NaN."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal(shape).cumsum(axis=0) / 10 + rng.standard_normal(shape)
    return np.where(rng.random(shape) < missing, np.nan, values)


def _series(label, y, lam):
    def rust():
        rows = np.atleast_2d(y.T).astype(float, order="C")
        seen, x = ~np.isnan(rows), np.arange(len(y), dtype=float)
        return whittaker_solve_f64(x, np.where(seen, rows, 0), 1.0 * seen, 4 * lam, 2, 0.0)

    peers = {"whitsmooth-rust": rust}
    if y.ndim == 1:
        seen = ~np.isnan(y)
        peers["pybaselines"] = lambda: whittaker_smooth(np.where(seen, y, 0), lam, 2, 1.0 * seen)
    return Row(f"Whittaker, {label}", lambda: mf.smooth(y, lam, axis=0).fitted, peers)


def _splines(n):
    x, y = np.cumsum(np.random.default_rng(1).uniform(0.5, 1.5, n)), walk(n)
    peers = {"SciPy": lambda: make_smoothing_spline(x, y, lam=100)(x)}
    yield Row(f"Spline, n = {n:,}", lambda: mf.Spline(x).fit(y, 100).fitted, peers)
    if n <= 1000:
        peers = {"SciPy": lambda: make_smoothing_spline(x, y)(x)}
        yield Row(f"Spline, lam chosen, n = {n:,}", lambda: mf.Spline(x).fit(y).fitted, peers)
    knots = min(n // 5, 500)
    peers = {"pybaselines": lambda: pspline_smooth(y, x, 10, num_knots=knots)}
    yield Row(f"PSpline, n = {n:,}", lambda: mf.PSpline(x, n_knots=knots).fit(y, 10).fitted, peers)


def _circulant(shape):
    y = walk(shape)

    def by_fft():
        waves = [*map(np.fft.fftfreq, shape[:-1]), np.fft.rfftfreq(shape[-1])]
        symbol = reduce(np.add.outer, [16 * np.sin(np.pi * wave) ** 4 for wave in waves])
        return scipy.fft.irfftn(
            scipy.fft.rfftn(y, workers=-1) / (1 + 50 * symbol), shape, workers=-1
        )

    job = f"Circulant, shape {shape}"
    return Row(job, lambda: mf.Circulant(shape).fit(y, 50).fitted, {"SciPy FFT": by_fft}, True)


def _penalty(shape, order=2):
    def along(axis):
        factors = [sp.eye_array(length, format="csr") for length in shape]
        for _ in range(order):
            factors[axis] = factors[axis][1:] - factors[axis][:-1]
        factors[axis] = factors[axis].T @ factors[axis]
        return reduce(sp.kron, factors)

    return sum(map(along, range(len(shape)))).tocsr()


def _solvers(penalty, y, lam, direct=True, iterative=False):
    """Peers that are given the assembled penalty."""
    seen, rhs = ~np.isnan(y).ravel(), np.nan_to_num(y).ravel()

    def system():
        return sp.diags_array(1.0 * seen) + lam * penalty

    def by_lu():
        symmetric = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
        return splu(system().tocsc(), "MMD_AT_PLUS_A", **symmetric).solve(rhs)

    def by_cg():
        matrix = system()
        return cg(matrix, rhs, rtol=1e-7, M=sp.diags_array(1 / matrix.diagonal()))[0]

    return ({"SciPy splu": by_lu} if direct else {}) | ({"SciPy CG": by_cg} if iterative else {})


def _grid(shape, missing, lam, **solvers):
    y = walk(shape, missing)
    job = f"Whittaker, shape {shape}, {missing:.0%} missing, lam {lam:g}"
    peers = _solvers(_penalty(shape), y, lam, **solvers)
    return Row(job, lambda: mf.Whittaker(shape).fit(y, lam).fitted, peers)


def small_world(n):
    """A ring with three neighbours a side, and one edge in twenty moved at random."""
    rng, nodes = np.random.default_rng(0), np.tile(np.arange(n), 3)
    hops = np.where(rng.random(3 * n) < 0.05, rng.integers(1, n, 3 * n), np.repeat([1, 2, 3], n))
    edges = sp.csr_array((np.ones(3 * n), (nodes, (nodes + hops) % n)), (n, n))
    return edges + edges.T


def _small_world(n, missing, lam):
    edges, y = small_world(n), walk(n, missing)
    peers = _solvers(laplacian(edges).tocsr(), y, lam, direct=n < 5000, iterative=True)
    job = f"Graph, a small world of {n:,}, {missing:.0%} missing, lam {lam:g}"
    return Row(job, lambda: mf.Graph(edges).fit(y, lam).fitted, peers)


def _tree(n):
    """Each node hangs from one of the 300 before it, as the reaches of a river do."""
    nodes, y = np.arange(1, n), walk(n, 0.5)
    parents = np.maximum(0, nodes - np.random.default_rng(0).integers(1, 300, n - 1))
    edges = sp.csr_array((np.ones(n - 1), (nodes, parents)), (n, n))
    edges = edges + edges.T
    peers = _solvers(laplacian(edges).tocsr(), y, 1e3)
    return Row(f"Graph, a tree of {n:,}", lambda: mf.Graph(edges).fit(y, 1e3).fitted, peers)


def _penalized(shape, order, lam):
    penalty, y = _penalty(shape, order), walk(shape, 0.2).ravel()
    job = f"Penalized, differences of order {order} on shape {shape}"
    peers = _solvers(penalty, y, lam, iterative=True)
    return Row(job, lambda: mf.Penalized(penalty).fit(y, lam).fitted, peers)


def rows():
    yield _series("n = 100", walk(100), 10)
    yield _series("n = 30,000", walk(30_000), 10)
    yield _series("float32, n = 3e6", walk(3_000_000).astype(np.float32), 1e4)
    yield _series("95% missing, n = 3e6", walk(3_000_000, 0.95), 1e4)
    yield _series("lam 1e-6, n = 3e6", walk(3_000_000), 1e-6)
    yield _series("lam 1e12, n = 3e6", walk(3_000_000), 1e12)
    yield _series("1,000 targets of 5,000", walk((5_000, 1_000)), 100)
    for n in (100, 1000, 1_000_000):
        yield from _splines(n)
    for shape in ((100,), (1_000_003,), (2000, 1500), (150, 150, 150)):
        yield _circulant(shape)
    yield _grid((10, 10), 0.2, 1)
    yield _grid((60, 60), 0.2, 10, iterative=True)
    yield _grid((30_000, 4), 0.3, 100, iterative=True)
    yield _grid((300, 300), 0.95, 10)
    yield _grid((300, 300), 0.3, 1e10)
    yield _grid((700, 700), 0.1, 1e-2, direct=False, iterative=True)
    yield _grid((70, 70, 70), 0.3, 1, direct=False, iterative=True)
    yield _small_world(100, 0.2, 1)
    yield _small_world(3_000, 0.2, 1)
    yield _small_world(400_000, 0.2, 0.1)
    yield _small_world(400_000, 0.95, 1e3)
    yield _tree(400_000)
    yield _penalized((100,), 2, 10)
    yield _penalized((500_000,), 2, 1e3)
    yield _penalized((400, 400), 1, 100)
