"""Boosting, gradient flow, PCR and the functions that combine smoothers."""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, cg, expm_multiply
from scipy.special import betainc
from sklearn.decomposition import PCA
from sklearn.linear_model import Lasso

import mfshrink as mf
from scaling.survey import Row
from scaling.survey.designs import correlated, even_sparse, gaussian, mixed

# Each has its model, and the share that it keeps at mu / lam.
FILTERS = {
    "Boosted": (lambda X: mf.Boosted(mf.Ridge(X), 10), lambda t: 1 - (1 + t) ** -10),
    "GradientFlow": (mf.GradientFlow, lambda t: -np.expm1(-t)),
    "PCR of degree 20": (lambda X: mf.PCR(X, degree=20), lambda t: betainc(10, 11, t / (1 + t))),
}


def _by_eigh(X, y, keep, lam):
    X, y = X - X.mean(axis=0), y - y.mean(axis=0)
    is_tall = len(X) > X.shape[1]
    mu, vectors = np.linalg.eigh(X.T @ X if is_tall else X @ X.T)
    mu = np.maximum(mu, 1e-12 * mu[-1])
    coordinates = vectors.T @ (X.T @ y if is_tall else y)
    solution = vectors @ (coordinates.T * keep(mu / lam) / mu).T
    return solution if is_tall else X.T @ solution


def _dense(label, X, y, lam):
    for name, (model, keep) in FILTERS.items():
        peers = {"NumPy eigh": lambda keep=keep: _by_eigh(X, y, keep, lam)}
        yield Row(f"{name}, {label}", lambda model=model: model(X).fit(y, lam).coef, peers, True)


def _gram(X, shift=0.0):
    means = X.mean(axis=0)

    def product(v):
        v = v.ravel()
        return X.T @ (X @ v - means @ v) + shift * v

    return LinearOperator((X.shape[1],) * 2, product, product, dtype=float)


def _boosted_by_cg(X, y, lam, rounds=10):
    jacobi = sp.diags_array(1 / (X.power(2).sum(axis=0) - len(y) * X.mean(axis=0) ** 2 + lam))
    system, rhs, coef = _gram(X, lam), X.T @ (y - y.mean()), np.zeros(X.shape[1])
    for _ in range(rounds):
        coef = cg(system, rhs + lam * coef, coef, rtol=1e-7, M=jacobi)[0]
    return coef


def _flow_by_expm(X, y, lam):
    """The forcing term rides in one more coordinate."""
    gram, rhs = _gram(X), X.T @ (y - y.mean())
    size, length = len(rhs) + 1, np.linalg.norm(rhs)
    flow = LinearOperator(
        (size, size),
        lambda v: np.append(rhs / length * v[-1] - gram @ v[:-1].ravel(), 0) / lam,
        lambda v: np.append(-(gram @ v[:-1].ravel()), rhs / length @ v[:-1]) / lam,
        dtype=float,
    )
    start = np.append(np.zeros(size - 1), length)
    return expm_multiply(flow, start, traceA=-X.power(2).sum() / lam)[:-1]


def _sharp(label, X, y, count):
    def by_pca(solver):
        scores = PCA(count, svd_solver=solver).fit_transform(X)
        return scores @ (scores.T @ y / (scores**2).sum(axis=0))

    solvers = ["arpack", "covariance_eigh"][: 1 + (X.shape[1] < 4000)]
    peers = {f"scikit-learn {solver}": lambda s=solver: by_pca(s) for solver in solvers}
    job = f"PCR with {count} components, {label}"
    return Row(job, lambda: mf.PCR(X).fit(y, n_components=count).fitted, peers)


def _combined(n):
    rng = np.random.default_rng(0)
    A, y = (
        sp.diags_array([0.25, 0.5, 0.25], offsets=[-1, 0, 1], shape=(n, n)).tocsr(),
        rng.random(n),
    )

    def refits(rounds):
        fitted = A @ y
        for _ in range(rounds - 1):
            fitted += A @ (y - fitted)
        return fitted

    def chebyshev(degree):
        series = np.polynomial.Chebyshev.interpolate(
            lambda q: betainc(degree / 2, degree / 2 + 1, q), degree, [0, 1]
        )
        later = last = 0 * y
        for coefficient in series.coef[:0:-1]:
            later, last = last, coefficient * y + 4 * (A @ last) - 2 * last - later
        return series.coef[0] * y + 2 * (A @ last) - last - later

    unsymmetric = A + sp.diags_array([0.01, -0.01], offsets=[-1, 1], shape=(n, n))
    jobs = {
        "twice": (lambda: mf.twice(A) @ y, lambda: refits(2)),
        "twice, 200 rounds": (lambda: mf.twice(A, 200) @ y, lambda: refits(200)),
        "bernstein, degree 40": (lambda: mf.bernstein(A, 40) @ y, lambda: chebyshev(40)),
        "ensemble of 5": (
            lambda: mf.ensemble([A] * 5) @ y,
            lambda: sum(A @ y for _ in range(5)) / 5,
        ),
        "symmetrize": (
            lambda: mf.symmetrize(unsymmetric, "average", check=False) @ y,
            lambda: (unsymmetric @ y + unsymmetric.T @ y) / 2,
        ),
    }
    for name, (ours, plain) in jobs.items():
        yield Row(f"{name}, a user's matrix, n = {n:,}", ours, {"a plain loop": plain}, True)


def _lasso(X, y, lam):
    coef = Lasso(lam / (2 * len(y))).fit(X, y).coef_

    def plain():
        scaled = (X - X.mean(axis=0))[:, coef != 0] * np.sqrt(abs(coef[coef != 0]))
        nu = np.linalg.eigvalsh(scaled.T @ scaled)
        return (nu / (nu + lam / 2)).sum()

    job = "lasso_smoother and its trace, {:,} x {:,}".format(*X.shape)
    return Row(job, lambda: mf.trace(mf.lasso_smoother(X, coef, lam)), {"NumPy": plain}, True)


def rows():
    yield from _dense("100 x 10", *gaussian(100, 10), 50)
    yield from _dense("wide 500 x 30,000", *gaussian(500, 30_000), 3e4)
    yield from _dense("1,000 targets", *gaussian(10_000, 300, (1000,)), 1e4)
    yield from _dense("correlated 8,000 x 2,600", *correlated(8_000, 2_600), 100)
    yield _sharp("100 x 10", *gaussian(100, 10), 3)
    yield _sharp("correlated 8,000 x 2,600", *correlated(8_000, 2_600), 20)
    even, few = even_sparse(100_000, 20_000, 20), mixed(100_000, 20_000)
    yield _sharp("a few dense columns", *few, 20)
    for label, data in (("equal column norms", even), ("a few dense columns", few)):
        peers = {"SciPy CG": lambda data=data: _boosted_by_cg(*data, 100)}
        model = FILTERS["Boosted"][0]
        yield Row(f"Boosted, {label}", lambda d=data, m=model: m(d[0]).fit(d[1], 100).coef, peers)
    peers = {"SciPy expm_multiply": lambda: _flow_by_expm(*even, 20)}
    yield Row(
        "GradientFlow, equal column norms", lambda: mf.GradientFlow(even[0]).fit(even[1], 20), peers
    )
    yield from _combined(100)
    yield from _combined(1_000_000)
    yield _lasso(*gaussian(100, 10), 20)
    yield _lasso(*gaussian(2_000, 5_000), 200)
