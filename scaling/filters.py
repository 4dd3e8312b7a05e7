"""Principal component regression, boosting and gradient flow, beside scikit-learn and SciPy."""

from functools import partial

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg
from sklearn.decomposition import PCA

import mfshrink as mf
from mfshrink.engines.smoothers.filters import Bernstein
from scaling import workloads
from scaling.harness import peak_megabytes, report, run, timed

# Near the best ridge penalty of each workload.
LAM = {"flights": 10.0, "reviews": 1.0}
COMPONENTS, DEGREE, ROUNDS = 200, 40, 100


def _error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def _ours(fit, X, y):
    """The time of a whole fit, from the raw X. A few rows warm the kernels up."""
    return timed(lambda: fit(X, y), repeat=2, warm_up=lambda: fit(X[:20_000], y[:20_000]))


def _sharp(name):
    X, y = getattr(workloads, name)()

    def peer():
        scores = PCA(COMPONENTS, svd_solver="arpack", random_state=0).fit_transform(X)
        # The scores are orthogonal, so the normal equations are safe, and quickest.
        return y.mean() + scores @ np.linalg.solve(scores.T @ scores, scores.T @ y)

    ours = _ours(lambda X, y: mf.PCR(X).fit(y, n_components=COMPONENTS, rtol=1e-2), X, y)
    theirs = timed(peer, repeat=1, warm_up=False)
    error = _error(ours.result.fitted - y.mean(), theirs.result - y.mean())
    notes = f"fitted values differ by {error:.0e}; stated error {ours.result.solve.error:.0e}"
    report(f"Sharp PCR, {name}", ours, "ARPACK `PCA`", theirs, target=3, notes=notes)


class _ScipyRidge:
    """Ridge solves by SciPy's `cg` with Jacobi, at the loosest tolerance that gives 1e-6."""

    def __init__(self, X, y, lam):
        self.X, self.transposed, self.lam = X, X.T.tocsr(), lam
        self.means, self.source = X.mean(axis=0), X.T @ (y - y.mean())
        diagonal = X.multiply(X).sum(axis=0) - len(y) * self.means**2 + lam
        self.system = LinearOperator((X.shape[1],) * 2, lambda b: self.gram(b) + lam * b)
        self.jacobi = LinearOperator(self.system.shape, lambda r: r / diagonal)
        exact, self.rtol = mf.Ridge(X).fit(y, lam, rtol=1e-9).coef, 1e-6
        while _error(self.solve(self.source), exact) > 1e-6:
            self.rtol /= 10**0.5

    def gram(self, coef):
        return self.transposed @ (self.X @ coef - self.means @ coef)

    def solve(self, rhs):
        atol = self.rtol * np.linalg.norm(self.source)
        return cg(self.system, rhs, rtol=0, atol=atol, M=self.jacobi)[0]

    def bernstein(self):
        return self.solve(
            Bernstein(DEGREE).response(lambda v: self.gram(self.solve(v)), self.source)
        )

    def boosted(self):
        coef = np.zeros(len(self.source))
        for _ in range(ROUNDS):
            coef += self.solve(self.source - self.gram(coef))
        return coef


def _recurrence(name, job, model, method, factor=1):
    (X, y), lam = getattr(workloads, name)(), factor * LAM[name]
    ours = _ours(lambda X, y: model(X).fit(y, lam), X, y)
    theirs = timed(getattr(_ScipyRidge(X, y, lam), method), repeat=1, warm_up=False)
    exact = model(X).fit(y, lam, rtol=1e-9).coef
    notes = (
        f"{ours.result.solve.iterations} steps; errors {_error(ours.result.coef, exact):.0e} "
        f"and the peer's {_error(theirs.result, exact):.0e}"
    )
    report(f"{job}, {name}, lam {lam:g}", ours, "SciPy `cg`", theirs, target=10, notes=notes)


def _soft_model(X):
    return mf.PCR(X, degree=DEGREE)


def _boosted_model(X):
    return mf.Boosted(mf.Ridge(X), ROUNDS)


_soft = partial(_recurrence, job="Bernstein", model=_soft_model, method="bernstein")
_boost = partial(_recurrence, job="Boosting", model=_boosted_model, method="boosted")


def sharp_flights():
    _sharp("flights")


def sharp_reviews():
    _sharp("reviews")


def soft_flights():
    _soft("flights")


def soft_reviews():
    _soft("reviews")


def boost_flights():
    _boost("flights", factor=ROUNDS)


def boost_reviews():
    _boost("reviews", factor=ROUNDS)


def hard_boost_flights():
    _boost("flights")


def hard_boost_reviews():
    _boost("reviews")


def _spectra(name, lam, degree):
    X, _ = getattr(workloads, name)()
    ridge = mf.Ridge(X)
    smoothers = {
        "ridge": ridge.smoother(lam),
        "twicing": mf.Boosted(ridge).smoother(2 * lam),
        "boosting": mf.Boosted(ridge, ROUNDS).smoother(ROUNDS * lam),
        "flow": mf.GradientFlow(X).smoother(lam),
        "Bernstein": mf.PCR(X, degree=degree).smoother(lam),
    }
    mf.trace(smoothers["flow"], n_probes=8, rtol=0.5)
    alone = {
        key: timed(partial(mf.spectrum, A, tol=0.1), repeat=1, warm_up=False).seconds
        for key, A in smoothers.items()
    }
    together = timed(
        partial(mf.spectrum, list(smoothers.values()), tol=0.1), repeat=1, warm_up=False
    )
    slowest = max(alone, key=alone.get)
    notes = "alone: " + ", ".join(f"{key} {seconds:.2g} s" for key, seconds in alone.items())
    job = f"Five spectra, {name}, degree {degree}"
    report(job, together, f"{slowest} alone", alone[slowest], target=1 / 1.5, notes=notes)


def spectra_reviews():
    _spectra("reviews", LAM["reviews"], 4)
    _spectra("reviews", LAM["reviews"], DEGREE)


def search():
    for name in LAM:
        X, y = getattr(workloads, name)()
        for job, model in ("Gradient flow", mf.GradientFlow), ("Bernstein", _soft_model):
            ours = timed(lambda: model(X).fit(y), repeat=1, warm_up=False)  # noqa: B023
            report(f"{job}, {name}, lam by GCV", ours, notes=f"lam {ours.result.lam:.3g}")


def _fit_flights(job):
    X, y = workloads.flights()
    if job == "sharp PCR":
        mf.PCR(X).fit(y, n_components=COMPONENTS, rtol=1e-2)
    else:
        (mf.Ridge if job == "ridge" else _boosted_model)(X).fit(y, LAM["flights"])


def memory():
    for job in "ridge", "boosting", "sharp PCR":
        print(
            f"| Peak memory, {job}, flights | {peak_megabytes(_fit_flights, job):.0f} MB |"
            + " |" * 6
        )


if __name__ == "__main__":
    run(
        sharp_flights,
        sharp_reviews,
        soft_flights,
        soft_reviews,
        boost_flights,
        boost_reviews,
        hard_boost_flights,
        hard_boost_reviews,
        spectra_reviews,
        search,
        memory,
    )
