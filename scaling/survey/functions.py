"""The functions that measure a smoother."""

import time

import numpy as np
from scipy.sparse.linalg import LinearOperator

import mfshrink as mf
from scaling.survey.designs import correlated, even_sparse, gaussian, mixed


def _users_operator(label, n, pause):
    kernel = np.convolve(np.ones(15), np.ones(15)) / 225

    def product(v):
        if pause:
            time.sleep(pause)
        return np.convolve(v, kernel, "same")

    A = LinearOperator((n, n), product, dtype=float)
    return f"trace, {label}", lambda: mf.trace(A)


def _small(X, y, lam=5.0):
    label, coef, lams = "{:,} x {:,}".format(*X.shape), np.ones(X.shape[1]), np.geomspace(0.1, 1e3)
    jobs = {
        "spectrum": lambda: mf.spectrum(mf.Ridge(X).smoother(lam)),
        "leverage": lambda: mf.leverage(mf.Ridge(X).smoother(lam)),
        "loe": lambda: mf.loe(mf.Ridge(X).smoother(lam)),
        "vif": lambda: mf.vif(X),
        "risk at 50 lams": lambda: mf.risk(mf.Ridge(X).smoother(lam), coef, 1, lams=lams),
    }
    return ((f"{name}, ridge {label}", call) for name, call in jobs.items())


def _submodels(X, y, lam=5.0):
    job = f"submodels, all of {X.shape[1]} predictors"
    return job, lambda: mf.submodels(mf.Ridge(X).smoother(lam)).all_subsets(y)


def _large(label, X, lam=30.0):
    model = mf.Ridge(X, intercept=False)
    for function in mf.trace, mf.spectrum, mf.loe, mf.leverage:
        yield f"{function.__name__}, ridge, {label}", lambda f=function: f(model.smoother(lam))


def rows():
    yield _users_operator("a user's operator, n = 100", 100, 0)
    yield _users_operator("a user's operator, n = 1e6", 10**6, 0)
    yield _users_operator("a 10 ms product", 50_000, 0.01)
    yield from _small(*gaussian(100, 10))
    yield from _small(*correlated(20_000, 1_000))
    yield _submodels(*gaussian(100, 5))
    yield _submodels(*gaussian(100, 14))
    yield from _large("equal column norms", even_sparse(30_000, 6_000, 10)[0])
    yield from _large("a few dense columns", mixed(15_000, 3_000)[0])
