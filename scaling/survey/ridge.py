"""Ridge at one lam, and with lam chosen."""

import time

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg
from sklearn.linear_model import Ridge, RidgeCV
from sklearn.model_selection import GridSearchCV

import mfshrink as mf
from scaling.survey import Row
from scaling.survey.designs import correlated, even_sparse, gaussian, mixed

GRID = np.geomspace(1e-2, 1e5, 10)


def _loosest_cg(X, y, lam):
    """scikit-learn's CG at the loosest tolerance, to half a decade, with an error of 1e-6."""
    y = y.reshape(len(y), -1)[:, 0]
    exact = mf.Ridge(X).fit(y, lam, rtol=1e-7).coef
    for tol in np.geomspace(1e-5, 1e-12, 15):
        model = Ridge(lam, solver="sparse_cg", tol=tol, max_iter=10**5)
        if np.linalg.norm(model.fit(X, y).coef_ - exact) <= 1e-6 * np.linalg.norm(exact):
            break
    return model


def _fixed(name, X, y, lam=1.0, *, by_cg=True, bound=False):
    """Solvers that would take far longer than the best are left out."""
    solvers = {"Cholesky": Ridge(lam, solver="cholesky")} if isinstance(X, np.ndarray) else {}
    if by_cg:
        solvers["CG"] = _loosest_cg(X, y, lam)
    peers = {
        f"scikit-learn {solver}": lambda model=model: model.fit(X.astype(float, copy=False), y)
        for solver, model in solvers.items()
    }
    return Row(f"Ridge, {name}", lambda: mf.Ridge(X).fit(y, lam).coef, peers, bound)


def _chosen(name, X, y, *, bound=False):
    is_dense = isinstance(X, np.ndarray)
    peer = RidgeCV(GRID) if is_dense else GridSearchCV(Ridge(), {"alpha": GRID}, cv=5)
    peers = {type(peer).__name__: lambda: peer.fit(X, y)}
    return Row(f"Ridge, lam chosen, {name}", lambda: mf.Ridge(X).fit(y).coef, peers, bound)


def _slow_operator():
    X, y = even_sparse(20_000, 5_000, 10)

    def slowly(matrix):
        return lambda vector: (time.sleep(0.01), matrix @ vector)[1]

    slow = LinearOperator(X.shape, slowly(X), slowly(X.T), dtype=float)
    system = LinearOperator((5_000,) * 2, lambda v: slow.rmatvec(slow @ v) + v, dtype=float)
    return Row(
        "Ridge, an operator with a 10 ms product",
        lambda: mf.Ridge(slow, intercept=False).fit(y, 1).coef,
        {"SciPy CG": lambda: slow @ cg(system, slow.rmatvec(y), rtol=3e-7)[0]},
        bound=True,
    )


def rows():
    for name, data in (("100 x 10", gaussian(100, 10)), ("2,000 x 200", gaussian(2000, 200))):
        yield _fixed(name, *data)
        yield _chosen(name, *data)
    yield _fixed("sparse 100 x 50", *even_sparse(100, 50, 5))
    yield _fixed("sparse 5,000 x 1,500", *even_sparse(5000, 1500, 5))
    X, y = gaussian(500_000, 50)
    yield _fixed("500,000 x 50", X, y, bound=True)
    yield _fixed("float32 500,000 x 50", X.astype(np.float32), y, by_cg=False, bound=True)
    yield _chosen("500,000 x 50", X, y)
    X, y = gaussian(500, 50_000)
    yield _fixed("wide 500 x 50,000", X, y, bound=True)
    yield _chosen("wide 500 x 50,000", X, y, bound=True)
    yield _fixed("10,000 x 3,000", *gaussian(10_000, 3_000), bound=True)
    X, y = correlated(10_000, 3_000)
    yield _fixed("correlated 10,000 x 3,000", X, y, by_cg=False, bound=True)
    yield _chosen("correlated 10,000 x 3,000", X, y)
    X, Y = gaussian(10_000, 300, (1000,))
    yield _fixed("1,000 targets, 10,000 x 300", X, Y, by_cg=False, bound=True)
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
