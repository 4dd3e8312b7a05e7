"""Ridge at one lam, and with lam chosen."""

import time

import numpy as np
from scipy.sparse.linalg import LinearOperator

import mfshrink as mf
from scaling.survey.designs import correlated, even_sparse, gaussian, mixed


def _fixed(name, X, y, lam=1.0):
    return f"Ridge, {name}", lambda: mf.Ridge(X).fit(y, lam).coef


def _chosen(name, X, y):
    return f"Ridge, lam chosen, {name}", lambda: mf.Ridge(X).fit(y).coef


def _slow_operator():
    X, y = even_sparse(20_000, 5_000, 10)

    def slowly(matrix):
        return lambda vector: (time.sleep(0.01), matrix @ vector)[1]

    slow = LinearOperator(X.shape, slowly(X), slowly(X.T), dtype=float)
    return _fixed("an operator with a 10 ms product", slow, y)


def rows():
    for name, data in (("100 x 10", gaussian(100, 10)), ("2,000 x 200", gaussian(2000, 200))):
        yield _fixed(name, *data)
        yield _chosen(name, *data)
    yield _fixed("sparse 100 x 50", *even_sparse(100, 50, 5))
    yield _fixed("sparse 5,000 x 1,500", *even_sparse(5000, 1500, 5))
    X, y = gaussian(500_000, 50)
    yield _fixed("500,000 x 50", X, y)
    yield _fixed("float32 500,000 x 50", X.astype(np.float32), y)
    yield _chosen("500,000 x 50", X, y)
    X, y = gaussian(500, 50_000)
    yield _fixed("wide 500 x 50,000", X, y)
    yield _chosen("wide 500 x 50,000", X, y)
    yield _fixed("10,000 x 3,000", *gaussian(10_000, 3_000))
    X, y = correlated(10_000, 3_000)
    yield _fixed("correlated 10,000 x 3,000", X, y)
    yield _chosen("correlated 10,000 x 3,000", X, y)
    X, Y = gaussian(10_000, 300, (1000,))
    yield _fixed("1,000 targets, 10,000 x 300", X, Y)
    yield _chosen("1,000 targets, 10,000 x 300", X, Y)
    yield _fixed("1,000 targets, sparse", *even_sparse(10_000, 2_000, 10, (1000,)))
    X, y = even_sparse(300_000, 60_000, 20)
    for lam in (1e-6, 1, 1e8):
        yield _fixed(f"equal column norms, lam {lam:g}", X, y, lam)
    yield _fixed("sparse 300,000 x 800", *even_sparse(300_000, 800, 20))
    yield _fixed("sparse 20,000 x 1,000,000", *even_sparse(20_000, 10**6, 200))
    yield _fixed("a few dense columns", *mixed(200_000, 30_000))
    yield _chosen("equal column norms", *even_sparse(100_000, 20_000, 20))
    yield _chosen("a few dense columns", *mixed(100_000, 20_000))
    yield _slow_operator()
