"""Series, splines, rings, grids and graphs."""

from functools import reduce

import numpy as np
import scipy.sparse as sp

import mfshrink as mf


def walk(shape, missing=0.0):
    """A noisy random walk along the first axis, with a share of NaN."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal(shape).cumsum(axis=0) / 10 + rng.standard_normal(shape)
    return np.where(rng.random(shape) < missing, np.nan, values)


def _series(label, y, lam):
    return f"Whittaker, {label}", lambda: mf.smooth(y, lam, axis=0).fitted


def _splines(n):
    x, y = np.cumsum(np.random.default_rng(1).uniform(0.5, 1.5, n)), walk(n)
    yield f"Spline, n = {n:,}", lambda: mf.Spline(x).fit(y, 100).fitted
    if n <= 1000:
        yield f"Spline, lam chosen, n = {n:,}", lambda: mf.Spline(x).fit(y).fitted
    yield f"PSpline, n = {n:,}", lambda: mf.PSpline(x, n_knots=min(n // 5, 500)).fit(y, 10).fitted


def _circulant(shape):
    y = walk(shape)
    return f"Circulant, shape {shape}", lambda: mf.Circulant(shape).fit(y, 50).fitted


def _penalty(shape, order):
    def along(axis):
        factors = [sp.eye_array(length, format="csr") for length in shape]
        for _ in range(order):
            factors[axis] = factors[axis][1:] - factors[axis][:-1]
        factors[axis] = factors[axis].T @ factors[axis]
        return reduce(sp.kron, factors)

    return sum(map(along, range(len(shape)))).tocsr()


def _grid(shape, missing, lam):
    y = walk(shape, missing)
    job = f"Whittaker, shape {shape}, {missing:.0%} missing, lam {lam:g}"
    return job, lambda: mf.Whittaker(shape).fit(y, lam).fitted


def small_world(n):
    """A ring with three neighbours a side, and one edge in twenty moved at random."""
    rng, nodes = np.random.default_rng(0), np.tile(np.arange(n), 3)
    hops = np.where(rng.random(3 * n) < 0.05, rng.integers(1, n, 3 * n), np.repeat([1, 2, 3], n))
    edges = sp.csr_array((np.ones(3 * n), (nodes, (nodes + hops) % n)), (n, n))
    return edges + edges.T


def _small_world(n, missing, lam):
    edges, y = small_world(n), walk(n, missing)
    job = f"Graph, a small world of {n:,}, {missing:.0%} missing, lam {lam:g}"
    return job, lambda: mf.Graph(edges).fit(y, lam).fitted


def _tree(n):
    """Each node hangs from one of the 300 before it, as the reaches of a river do."""
    nodes, y = np.arange(1, n), walk(n, 0.5)
    parents = np.maximum(0, nodes - np.random.default_rng(0).integers(1, 300, n - 1))
    edges = sp.csr_array((np.ones(n - 1), (nodes, parents)), (n, n))
    edges = edges + edges.T
    return f"Graph, a tree of {n:,}", lambda: mf.Graph(edges).fit(y, 1e3).fitted


def _penalized(shape, order, lam):
    penalty, y = _penalty(shape, order), walk(shape, 0.2).ravel()
    job = f"Penalized, differences of order {order} on shape {shape}"
    return job, lambda: mf.Penalized(penalty).fit(y, lam).fitted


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
    yield _grid((60, 60), 0.2, 10)
    yield _grid((30_000, 4), 0.3, 100)
    yield _grid((300, 300), 0.95, 10)
    yield _grid((300, 300), 0.3, 1e10)
    yield _grid((700, 700), 0.1, 1e-2)
    yield _grid((70, 70, 70), 0.3, 1)
    yield _small_world(100, 0.2, 1)
    yield _small_world(3_000, 0.2, 1)
    yield _small_world(400_000, 0.2, 0.1)
    yield _small_world(400_000, 0.95, 1e3)
    yield _tree(400_000)
    yield _penalized((100,), 2, 10)
    yield _penalized((500_000,), 2, 1e3)
    yield _penalized((400, 400), 1, 100)
