"""Boosting, gradient flow, PCR and the functions that combine smoothers."""

import numpy as np
import scipy.sparse as sp
from sklearn.linear_model import Lasso

import mfshrink as mf
from scaling.survey.designs import correlated, even_sparse, gaussian, mixed

MODELS = {
    "Boosted": lambda X: mf.Boosted(mf.Ridge(X), 10),
    "GradientFlow": mf.GradientFlow,
    "PCR of degree 20": lambda X: mf.PCR(X, degree=20),
}


def _filter(name, label, X, y, lam):
    return f"{name}, {label}", lambda: MODELS[name](X).fit(y, lam).coef


def _dense(label, X, y, lam):
    return (_filter(name, label, X, y, lam) for name in MODELS)


def _sharp(label, X, y, count):
    job = f"PCR with {count} components, {label}"
    return job, lambda: mf.PCR(X).fit(y, n_components=count).fitted


def _combined(n):
    A = sp.diags_array([0.25, 0.5, 0.25], offsets=[-1, 0, 1], shape=(n, n)).tocsr()
    unsymmetric = A + sp.diags_array([0.01, -0.01], offsets=[-1, 1], shape=(n, n))
    y = np.random.default_rng(0).random(n)
    jobs = {
        "twice": lambda: mf.twice(A) @ y,
        "twice, 200 rounds": lambda: mf.twice(A, 200) @ y,
        "bernstein, degree 40": lambda: mf.bernstein(A, 40) @ y,
        "ensemble of 5": lambda: mf.ensemble([A] * 5) @ y,
        "symmetrize": lambda: mf.symmetrize(unsymmetric, "average", check=False) @ y,
    }
    return ((f"{name}, a user's matrix, n = {n:,}", call) for name, call in jobs.items())


def _lasso(X, y, lam):
    coef = Lasso(lam / (2 * len(y))).fit(X, y).coef_
    job = "lasso_smoother and its trace, {:,} x {:,}".format(*X.shape)
    return job, lambda: mf.trace(mf.lasso_smoother(X, coef, lam))


def rows():
    yield from _dense("100 x 10", *gaussian(100, 10), 50)
    yield from _dense("wide 500 x 30,000", *gaussian(500, 30_000), 3e4)
    yield from _dense("1,000 targets", *gaussian(10_000, 300, (1000,)), 1e4)
    yield from _dense("correlated 8,000 x 2,600", *correlated(8_000, 2_600), 100)
    yield _sharp("100 x 10", *gaussian(100, 10), 3)
    yield _sharp("correlated 8,000 x 2,600", *correlated(8_000, 2_600), 20)
    even, few = even_sparse(100_000, 20_000, 20), mixed(100_000, 20_000)
    yield _sharp("a few dense columns", *few, 20)
    yield _filter("Boosted", "equal column norms", *even, 100)
    yield _filter("Boosted", "a few dense columns", *few, 100)
    yield _filter("GradientFlow", "equal column norms", *even, 20)
    yield from _combined(100)
    yield from _combined(1_000_000)
    yield _lasso(*gaussian(100, 10), 20)
    yield _lasso(*gaussian(2_000, 5_000), 200)
