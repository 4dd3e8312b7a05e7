"""The functions that measure a smoother."""

import time
from itertools import combinations

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, cg
from scipy.stats import poisson_binom

import mfshrink as mf
from scaling.survey import Row
from scaling.survey.designs import correlated, even_sparse, gaussian, mixed


def _hutchinson(sample, size, is_enough):
    """Samples of z and Az, 8 or more, until the variance of their mean is small enough."""
    rng, count, total, squares = np.random.default_rng(0), 0, 0, 0
    while count < 8 or not is_enough(total / count, (squares - total**2 / count) / count**2):
        value = sample(rng.choice([-1.0, 1.0], size))
        count, total, squares = count + 1, total + value, squares + value**2
    return total / count


def _to_percent(mean, variance):
    return np.all(4 * variance <= (0.01 * mean) ** 2)


def _to_hundredth(_, variance):
    return variance.mean() <= 0.01**2


def _users_operator(label, n, pause):
    kernel = np.convolve(np.ones(15), np.ones(15)) / 225
    product = lambda v: (pause and time.sleep(pause), np.convolve(v, kernel, "same"))[1]  # noqa: E731
    A = LinearOperator((n, n), product, dtype=float)
    peers = {"a plain loop": lambda: _hutchinson(lambda z: z @ (A @ z), n, _to_percent)}
    if n <= 100:
        peers = {"every column": lambda: sum((A @ e)[i] for i, e in enumerate(np.eye(n)))}
    yield Row(f"trace, {label}", lambda: mf.trace(A), peers, True)


def _small(X, y, lam=5.0):
    label, p = "{:,} x {:,}".format(*X.shape), X.shape[1]

    def inverse():
        centred = X - X.mean(axis=0)
        return centred, np.linalg.inv(centred.T @ centred + lam * np.eye(p))

    def leverage():
        centred, S = inverse()
        return np.einsum("ij,ij->i", centred @ S, centred)

    def spectrum():
        centred = X - X.mean(axis=0)
        mu = np.linalg.eigvalsh(centred.T @ centred)
        return poisson_binom.pmf(np.arange(p + 1), mu / (mu + lam))

    def risk():
        centred = X - X.mean(axis=0)
        mu, vectors = np.linalg.eigh(centred.T @ centred)
        return (
            ((lams[:, None] * vectors.sum(axis=0)) ** 2 + mu)
            / (mu + lams[:, None]) ** 2
            @ np.ones(p)
        )

    def A():
        return mf.Ridge(X).smoother(lam)

    lams = np.geomspace(0.1, 1e3, 50)
    jobs = {
        "spectrum": (lambda: mf.spectrum(A()), spectrum),
        "leverage": (lambda: mf.leverage(A()), leverage),
        "loe": (lambda: mf.loe(A()), lambda: 1 - lam * inverse()[1].diagonal()),
        "vif": (
            lambda: mf.vif(X),
            lambda: np.linalg.pinv(np.corrcoef(X.T), hermitian=True).diagonal(),
        ),
        "risk at 50 lams": (lambda: mf.risk(A(), np.ones(p), 1, lams=lams), risk),
    }
    for name, (ours, plain) in jobs.items():
        yield Row(f"{name}, ridge {label}", ours, {"NumPy": plain}, True)


def _submodels(X, y, lam=5.0):
    def plain():
        centred = X - X.mean(axis=0)
        gram, rhs, p = centred.T @ centred, centred.T @ y, X.shape[1]
        subsets = [list(J) for size in range(p + 1) for J in combinations(range(p), size)]
        blocks = ((gram[np.ix_(J, J)], rhs[J]) for J in subsets)
        return [(np.linalg.det(G) / lam ** len(b), np.linalg.solve(G, b)) for G, b in blocks]

    ours = lambda: mf.submodels(mf.Ridge(X).smoother(lam)).all_subsets(y)  # noqa: E731
    return Row(f"submodels, all of {X.shape[1]} predictors", ours, {"a plain loop": plain})


def _large(label, X, lam=30.0):
    n, p = X.shape
    A = mf.Ridge(X, intercept=False).smoother
    system = LinearOperator((p, p), lambda v: X.T @ (X @ v) + lam * v, dtype=float)
    jacobi = sp.diags_array(1 / (X.power(2).sum(axis=0) + lam))

    def solve(rhs):
        return cg(system, rhs, rtol=1e-3, M=jacobi)[0]

    def moments(z):
        image = z - lam * solve(z)
        return np.array([z @ image, image @ image])

    def places_the_mean(mean, variance):  # to the eighth of a deviation that tol = 0.05 allows
        return 4 * variance[0] <= (mean[0] - mean[1]) / 64

    jobs = {
        "trace": (mf.trace, lambda z: moments(z)[0], p, _to_percent),
        "spectrum": (mf.spectrum, moments, p, places_the_mean),
        "loe": (mf.loe, lambda z: 1 - lam * z * solve(z), p, _to_hundredth),
        "leverage": (mf.leverage, lambda z: z * (X @ solve(X.T @ z)), n, _to_hundredth),
    }
    for name, (ours, *plain) in jobs.items():
        peers = {"probes over SciPy CG": lambda plain=plain: _hutchinson(*plain)}
        yield Row(f"{name}, ridge, {label}", lambda ours=ours: ours(A(lam)), peers)


def rows():
    yield from _users_operator("a user's operator, n = 100", 100, 0)
    yield from _users_operator("a user's operator, n = 1e6", 10**6, 0)
    yield from _users_operator("a 10 ms product", 50_000, 0.01)
    yield from _small(*gaussian(100, 10))
    yield from _small(*correlated(20_000, 1_000))
    yield _submodels(*gaussian(100, 5))
    yield _submodels(*gaussian(100, 14))
    yield from _large("equal column norms", even_sparse(30_000, 6_000, 10)[0])
    yield from _large("a few dense columns", mixed(15_000, 3_000)[0])
