"""tr(A) and tr(A^2) of ridge to 1e-3, beside imate, scikit-primate and pylops.

Every side probes the space of coefficients with random signs, so all need the same number of
probes. The `tune` row finds that number, and the cheapest setting of each peer whose systematic
error stays under a fifth of the tolerance. Peers run a few probes, and their time is scaled up.
"""

import time
from dataclasses import dataclass

import numpy as np
from scipy.sparse import diags_array
from scipy.sparse.linalg import LinearOperator, cg

import mfshrink as mf
from scaling import workloads
from scaling.harness import report, run, timed

RTOL = 1e-3
TIMED_PROBES = 4


@dataclass(frozen=True)
class Case:
    lam: float
    probes: int
    degree: int  # of the peers' Lanczos quadrature
    cg_rtol: float
    target: float


CASES = {
    "zipf": Case(10, 15, 131, 0.03, 10),
    "flights": Case(5.6, 13, 221, 0.03, 3),
    "reviews": Case(1.8, 525, 21, 1e-3, 3),
}


def _gram(X, shift=0.0):
    shape = (X.shape[1],) * 2
    return LinearOperator(shape, lambda v: X.T @ (X @ v) + shift * v, dtype=float)


def _by_cg(X, lam, rtol):
    """z to Az, by SciPy's CG with a Jacobi preconditioner."""
    system, jacobi = _gram(X, lam), diags_array(1 / (X.power(2).sum(axis=0) + lam))
    return lambda z: z - lam * cg(system, z, rtol=rtol, M=jacobi)[0]


def _by_lanczos(X, lam, power, degree):
    from primate.operators import MatrixFunction

    return MatrixFunction(_gram(X), fun=lambda mu: (mu / (mu + lam)) ** power, deg=degree, orth=0)


def _pylops(X, case, probes):
    """One solve a probe serves both traces."""
    from pylops import FunctionOperator
    from pylops.utils.estimators import trace_hutchinson

    smooth, squares = _by_cg(X, case.lam, case.cg_rtol), []

    def product(z):
        image = smooth(z)
        squares.append(image @ image)
        return image

    first = trace_hutchinson(FunctionOperator(product, product, X.shape[1]), neval=probes)
    return first, np.mean(squares)


def _primate(X, case, probes):
    """Charged for tr(A^2) alone."""
    from primate.trace import hutch

    function = _by_lanczos(X, case.lam, 2, case.degree)
    return hutch(function, converge="count", count=probes, batch=probes, seed=0)


def _imate(gram, case, probes):
    """Charged for tr(A) alone."""
    import imate

    counts = {"min_num_samples": probes, "max_num_samples": probes}
    coeff = [1, 0, 1, case.lam]
    return imate.trlinfrac(gram, coeff=coeff, method="slq", lanczos_degree=case.degree, **counts)


def _ours(X, case, **options):
    smoother = mf.Ridge(X, intercept=False).smoother(case.lam)
    return mf.trace(smoother, power=(1, 2), rtol=RTOL, **options)


def _scaled(peer, matrix, case):
    once = timed(lambda: peer(matrix, case, TIMED_PROBES), repeat=1, warm_up=False)
    return once.seconds * case.probes / TIMED_PROBES


def _compare(name):
    import imate  # noqa: F401  (imports are not timed)
    import primate.trace  # noqa: F401
    import pylops  # noqa: F401

    X, case = getattr(workloads, name)()[0], CASES[name]
    ours = timed(lambda: _ours(X, case, n_probes=case.probes), repeat=2)
    quadratures = {"primate": _scaled(_primate, X, case)}
    if name != "reviews":  # imate needs X'X formed, and for reviews that is nearly dense
        start = time.perf_counter()
        gram = (X.T @ X).tocsr()
        quadratures["imate"] = time.perf_counter() - start + _scaled(_imate, gram, case)
    best = min(quadratures, key=quadratures.get)
    adaptive = timed(lambda: _ours(X, case), repeat=1, warm_up=False)
    notes = f"{case.probes} probes; stopping by itself, ours takes {adaptive.seconds:.2g} s"
    report(f"Traces, {name}", ours, best, quadratures[best], target=case.target, notes=notes)
    report(f"Traces, {name}", ours, "pylops", _scaled(_pylops, X, case), target=2)


def zipf():
    _compare("zipf")


def flights():
    _compare("flights")


def reviews():
    _compare("reviews")


def _tuned(X, case):
    pilot = _ours(X, case, n_probes=64)
    probes = max((1.96 * 8 * trace.stderr / (0.8 * RTOL * trace.value)) ** 2 for trace in pilot)
    z = np.random.default_rng(0).choice([-1.0, 1.0], X.shape[1])

    def forms(rtol):
        image = _by_cg(X, case.lam, rtol)(z)
        return np.array([z @ image, image @ image])

    def quadratures(degree):
        return np.ravel([_by_lanczos(X, case.lam, k, degree).quad(z) for k in (1, 2)])

    def cheapest(estimate, settings):
        return next(s for s in settings if abs(estimate(s) / exact - 1).max() < 0.2 * RTOL)

    exact = forms(1e-7)
    degree = cheapest(quadratures, (round(16 * 1.3**k) for k in range(20)))
    cg_rtol = cheapest(forms, (0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4))
    return Case(case.lam, int(np.ceil(probes)), degree, cg_rtol, case.target)


def tune():
    for name, case in CASES.items():
        print(name, _tuned(getattr(workloads, name)()[0], case), flush=True)


if __name__ == "__main__":
    run(zipf, flights, reviews, tune)
