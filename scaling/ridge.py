"""Ridge on large sparse designs, beside scikit-learn and adelie.

adelie needs NumPy 1, so the `adelie` row runs it in the interpreter named by ADELIE_PYTHON.
"""

import os
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import mfshrink as mf
from scaling import workloads
from scaling.harness import peak_megabytes, report, run, timed

RTOL = 1e-6
LAM = {"flights": 10, "reviews": 1}
RANGE = {"flights": (1e-1, 1e4), "reviews": (1e-2, 1e3)}


def _errors(coef, exact):
    return np.linalg.norm(coef - exact, axis=-1) / np.linalg.norm(exact, axis=-1)


def _automatic(X, y):
    fit = mf.Ridge(X).fit(y)
    return fit, fit.df


def _automatic_on(name, *scale):
    _automatic(*getattr(workloads, name)(*scale))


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


def search_flights():
    _search("flights", 15)


def search_reviews():
    _search("reviews", 8)


def _scikit_learn(X, y, lam, exact):
    """The time of its CG at the loosest tolerance, to half a decade, that meets RTOL."""
    from sklearn.linear_model import Ridge

    tol = 1e-6
    while True:
        model = Ridge(lam, solver="sparse_cg", tol=tol, max_iter=100_000)
        timing = timed(lambda model=model: model.fit(X, y), repeat=1, warm_up=False)
        error = _errors(model.coef_, exact)
        if error <= RTOL:
            # A fit more accurate than needed is charged for the digits that were needed.
            return timing.seconds * min(1, np.log(RTOL) / np.log(max(error, 1e-16)))
        tol *= min(0.3, 0.5 * RTOL / error)


def one_fit():
    for name, target in (("flights", 5), ("reviews", 2)):
        (X, y), lam = getattr(workloads, name)(), LAM[name]
        exact = mf.Ridge(X).fit(y, lam, rtol=1e-9).coef
        ours = timed(lambda X=X, y=y, lam=lam: mf.Ridge(X).fit(y, lam))
        theirs = _scikit_learn(X, y, lam, exact)
        notes = f"error {_errors(ours.result.coef, exact):.0e}"
        report(f"One fit, {name}", ours, "scikit-learn", theirs, target=target, notes=notes)


def _path(name):
    """The loop is timed at 8 of the 50 values, and interpolated in logs."""
    X, y = getattr(workloads, name)()
    lams, sampled = np.geomspace(*RANGE[name], 50), list(range(0, 50, 7))
    ours = timed(lambda: mf.Ridge(X).path(y, lams).coef, repeat=2)
    exact = np.array([mf.Ridge(X).fit(y, lam, rtol=1e-8).coef for lam in lams[sampled]])
    times = [_scikit_learn(X, y, *pair) for pair in zip(lams[sampled], exact, strict=True)]
    loop = np.exp(np.interp(range(50), sampled, np.log(times))).sum()
    notes = f"error {_errors(ours.result[sampled], exact).max():.0e}"
    report(f"Path of 50, {name}", ours, "scikit-learn loop", loop, target=20, notes=notes)


def path_flights():
    _path("flights")


def path_reviews():
    _path("reviews")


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
    run(search_flights, search_reviews, one_fit, path_flights, path_reviews, adelie, growth)
