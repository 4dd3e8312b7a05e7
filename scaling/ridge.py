"""Ridge on large sparse designs, beside scikit-learn, SciPy's preconditioned CG and adelie.

adelie needs NumPy 1, so the `adelie` row runs it in the interpreter named by ADELIE_PYTHON.
"""

import os
import subprocess
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.sparse.linalg import LinearOperator, cg
from threadpoolctl import threadpool_limits

import mfshrink as mf
from scaling import workloads
from scaling.harness import peak_megabytes, report, run, timed

RTOL = 1e-6
LAM = {"flights": 10, "reviews": 1}
FIT_TOL = {"flights": 2e-8, "reviews": 2e-7}  # at which Jacobi CG meets RTOL there
RANGE = {"flights": (1e-1, 1e4), "reviews": (1e-2, 1e3)}


def _errors(coef, exact):
    return np.linalg.norm(coef - exact, axis=-1) / np.linalg.norm(exact, axis=-1)


def _automatic(X, y):
    fit = mf.Ridge(X).fit(y)
    return fit, fit.df


def _automatic_on(name, *scale):
    _automatic(*getattr(workloads, name)(*scale))


def _gcv_by_hand(X, y, name):
    """Brent's method on GCV to 10% of lam, with one fixed probe and warm starts; then the fit.

    It is told the range, gives no interval for df, and does not look for a second minimum.
    """
    n, starts = len(y), [None, None]
    probe, centred = np.random.default_rng(0).choice([-1.0, 1.0], n), y - y.mean()

    def gcv(log_lam):
        for at, (target, tol) in enumerate([(y, 1e-4), (probe, 1e-3)]):
            starts[at] = _jacobi_cg(X, target, np.exp(log_lam), tol, starts[at])
        fitted, smoothed = (values - values.mean() for values in (X @ b for b in starts))
        return np.sum((centred - fitted) ** 2) / (n - 1 - probe @ smoothed) ** 2

    lam = np.exp(minimize_scalar(gcv, bounds=np.log(RANGE[name]), options={"xatol": 0.1}).x)
    _jacobi_cg(X, y, lam, FIT_TOL[name], starts[0])
    return lam


def _search(name, target):
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import GridSearchCV, train_test_split

    X, X_test, y, y_test = train_test_split(
        *getattr(workloads, name)(), test_size=0.1, random_state=0
    )
    ours = timed(lambda: _automatic(X, y), repeat=2)
    grid = GridSearchCV(Ridge(), {"alpha": np.geomspace(*RANGE[name], 10)}, cv=5, n_jobs=2)
    theirs = timed(lambda: grid.fit(X, y), repeat=1, warm_up=False)
    own, other = (np.mean((f.predict(X_test) - y_test) ** 2) for f in (ours.result[0], grid))
    notes = (
        f"lam {ours.result[0].lam:.3g}; held-out error {own / other - 1:+.2%}; "
        f"peak {peak_megabytes(_automatic_on, name):.0f} MB"
    )
    report(
        f"Automatic lam and df, {name}", ours, "GridSearchCV", theirs, target=target, notes=notes
    )
    expert = timed(lambda: _gcv_by_hand(X, y, name), repeat=1, warm_up=False)
    notes = f"its lam {expert.result:.3g}"
    job, peer = f"Automatic lam and df, {name}", "GCV by SciPy's `cg` and Brent"
    report(job, ours, peer, expert, target=2, notes=notes)


def search_flights():
    _search("flights", 15)


def search_reviews():
    _search("reviews", 8)


def _scikit_learn(X, y, lam, tol, start=None):
    from sklearn.linear_model import Ridge

    return Ridge(lam, solver="sparse_cg", tol=tol, max_iter=100_000).fit(X, y).coef_


def _jacobi_cg(X, y, lam, tol, start=None):
    """What an expert would write: the centred normal equations, scaled by their diagonal."""
    (n, p), sums, transposed = X.shape, X.sum(axis=0), X.T
    inverse = 1 / (np.bincount(X.indices, X.data**2, p) - sums**2 / n + lam)

    def product(v):
        return transposed @ (X @ v) - sums * (np.einsum("i,i", sums, v) / n) + lam * v

    A, M = (LinearOperator((p, p), f, dtype=float) for f in (product, inverse.__mul__))
    with threadpool_limits(1):  # BLAS's threads only slow its short dot products
        return cg(A, transposed @ (y - y.mean()), start, rtol=tol, maxiter=100_000, M=M)[0]


PEERS = {"SciPy `cg`, Jacobi": _jacobi_cg, "scikit-learn": _scikit_learn}


def _tuned(peer, X, y, lam, exact, start=None, repeat=1):
    """The peer's time at the loosest tolerance, to half a decade, that meets RTOL."""
    tol = 1e-6
    while True:
        call = partial(peer, X, y, lam, tol, start)
        timing = timed(call, repeat=1, warm_up=False)
        if (error := _errors(timing.result, exact)) <= RTOL:
            seconds = min(timing.seconds, timed(call, repeat=repeat - 1, warm_up=False).seconds)
            # A fit more accurate than needed is charged for the digits that were needed.
            return seconds * min(1, np.log(RTOL) / np.log(max(error, 1e-16)))
        tol *= min(0.3, 0.5 * RTOL / error)


def one_fit():
    for name, targets in (("flights", (8, 5)), ("reviews", (2, 2))):
        (X, y), lam = getattr(workloads, name)(), LAM[name]
        exact = mf.Ridge(X).fit(y, lam, rtol=1e-9).coef
        ours = timed(lambda X=X, y=y, lam=lam: mf.Ridge(X).fit(y, lam))
        notes = f"error {_errors(ours.result.coef, exact):.0e}"
        for (label, peer), target in zip(PEERS.items(), targets, strict=True):
            theirs = _tuned(peer, X, y, lam, exact, repeat=3 if peer is _jacobi_cg else 1)
            report(f"One fit, {name}", ours, label, theirs, target=target, notes=notes)


def _path(name, label, target):
    """The loop is timed at 8 of the 50 values, and interpolated in logs.

    Where the peer takes a start, it gets the solution at the next larger lam.
    """
    X, y = getattr(workloads, name)()
    lams, sampled = np.geomspace(*RANGE[name], 50), list(range(0, 50, 7))
    ours = timed(lambda: mf.Ridge(X).path(y, lams).coef, repeat=2)
    exact = np.array([mf.Ridge(X).fit(y, lam, rtol=1e-8).coef for lam in lams[sampled]])
    starts = [*ours.result[1:], None]
    cases = zip(sampled, exact, strict=True)
    times = [_tuned(PEERS[label], X, y, lams[at], coef, starts[at]) for at, coef in cases]
    loop = np.exp(np.interp(range(50), sampled, np.log(times))).sum()
    notes = f"error {_errors(ours.result[sampled], exact).max():.0e}"
    report(f"Path of 50, {name}", ours, f"{label}, in a loop", loop, target=target, notes=notes)


def paths():
    for name in LAM:
        _path(name, "SciPy `cg`, Jacobi", 2)


def scikit_learn_paths():
    for name in LAM:
        _path(name, "scikit-learn", 20)


_ADELIE = """
import sys, time, adelie as ad, numpy as np, scipy.sparse as sp
X, y = sp.csc_matrix(sp.load_npz(sys.argv[1])), np.load(sys.argv[1])["y"]
lams, times = np.geomspace(float(sys.argv[2]), float(sys.argv[3]), 50)[::-1] / len(y), []
for threads in (1, 2):
    start = time.perf_counter()
    state = ad.grpnet(ad.matrix.sparse(X, n_threads=threads), ad.glm.gaussian(y), alpha=0,
                      lmda_path=lams, early_exit=False, progress_bar=False, n_threads=threads)
    times.append(time.perf_counter() - start)
np.savez(sys.argv[4], seconds=min(times), coef=state.betas.toarray()[::-1])
"""


def _beside_adelie(name):
    """adelie keeps its default tolerance. Ours is the loosest at which errors are no larger."""
    (X, y), lams = getattr(workloads, name)(), np.geomspace(*RANGE[name], 50)
    with TemporaryDirectory() as folder:
        out = Path(folder) / "path.npz"
        arguments = map(str, (workloads.CACHE / f"{name}.npz", *RANGE[name], out))
        subprocess.run([os.environ["ADELIE_PYTHON"], "-c", _ADELIE, *arguments], check=True)
        theirs = dict(np.load(out))
    exact = mf.Ridge(X).path(y, lams, rtol=1e-4).coef

    def summary(coef):
        return np.quantile(_errors(coef, exact), [0.5, 1])

    goal = summary(theirs["coef"])
    for matched, which in (("worst", slice(1, 2)), ("worst and median", slice(2))):
        for rtol in (0.9, 0.3, 0.1, 0.03, 0.02, 0.01, 3e-3, 1e-3):
            ours = timed(lambda rtol=rtol: mf.Ridge(X).path(y, lams, rtol=rtol).coef, repeat=1)
            if (summary(ours.result) <= goal)[which].all():
                break
        errors = (summary(ours.result), goal)
        own, other = (" and ".join(f"{error:.2%}" for error in pair) for pair in errors)
        job = f"Path of 50, {name}, matching the {matched} error"
        notes = f"median and worst error {own}, against {other}"
        report(job, ours, "adelie", float(theirs["seconds"]), target=2, notes=notes)


def adelie():
    for name in LAM:
        _beside_adelie(name)


def growth():
    small, large = (
        timed(lambda d=d: _automatic(*d), repeat=1) for d in map(workloads.zipf, (1, 10))
    )
    peaks = [peak_megabytes(_automatic_on, "zipf", scale) for scale in (1, 10)]
    notes = f"peak {peaks[1]:.0f} MB against {peaks[0]:.0f} MB"
    report("Automatic lam and df, zipf x 10", large, "zipf", small, target=1 / 13, notes=notes)


if __name__ == "__main__":
    run(search_flights, search_reviews, one_fit, paths, scikit_learn_paths, adelie, growth)
