"""Problem i, which depends on the seed i alone."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.interpolate import BSpline
from scipy.linalg import block_diag
from scipy.sparse.linalg import aslinearoperator

import mfshrink as mf
from scaling.differential.dense import Dense, Filter, split_root
from scaling.differential.designs import UNIX_TIME, draw_design, draw_response, draw_weights
from scaling.differential.signals import (
    differences,
    draw_gaps,
    draw_graph,
    draw_signal,
    incidence,
)
from scaling.differential.splines import DenseSpline

# The share of the problems that each family gets.
FAMILIES = {
    "ridge": 0.24,
    "ridge-penalty": 0.08,
    "flow": 0.07,
    "boosted-ridge": 0.07,
    "soft-pcr": 0.05,
    "sharp-pcr": 0.06,
    "series": 0.03,
    "spline": 0.02,
    "pspline": 0.02,
    "grid": 0.10,
    "circulant": 0.06,
    "graph": 0.09,
    "penalized": 0.05,
    "boosted-signal": 0.06,
}
CRITERIA = ("gcv", "reml", "aicc", "loo")
FORMS = {"array": np.asarray, "sparse": sp.csr_array, "operator": aslinearoperator}
_HUGE = 0.04  # the share of large designs that are past the threshold for a sparse X


@dataclass
class Problem:
    """A model, its data and the true answers.

    Attributes
    ----------
    model
        Builds the model afresh. It is a `partial`, so its `args` and `keywords` can be read.
    X, units
        For a regression: X as an array, and what a standard coefficient is in the units of X.
    """

    model: Callable[[], Any]
    y: np.ndarray
    reference: Callable[..., Dense] = field(repr=False)
    words: list[str]
    shrink: Filter = field(default_factory=Filter)
    X: np.ndarray | None = None
    units: np.ndarray | None = None
    intercept: bool = True
    can_iterate: bool = True
    seed: int = 0
    family: str = ""
    criterion: str = "gcv"
    method: str = "auto"

    @cached_property
    def dense(self):
        return self.reference(self.y.ravel(), self.shrink)

    @cached_property
    def lam(self):
        """The lam of the checks that need no search: near the best, or anywhere in the spectrum."""
        rng, mu = np.random.default_rng([self.seed, 1]), self.dense.mu
        lam = np.exp(rng.uniform(np.log(mu[-1]), np.log(mu[0])))
        if rng.random() < 0.6:
            best = np.clip(self.dense.best("aicc")[0], mu[-1] / 10, mu[0] * 10)
            lam = best * 10 ** rng.uniform(-1.5, 1.5)
        if self.shrink.kind == "sharp":
            cuts = self.dense.cuts(1e-3)
            return float(cuts[np.argmin(np.abs(np.log(cuts / lam)))])
        if self.X is None:  # below this, the reference itself loses its digits inside gaps
            lam = max(lam, 1e-18 * mu[0])
        if self.shrink != Filter():  # below this a steep filter interpolates to rounding error
            lam = max(lam, mu[-1] * self.shrink.degree ** (self.shrink.kind == "boosting"))
        return float(f"{lam:.3g}")

    def __repr__(self):
        words = ", ".join(word for word in self.words if word)
        return f"{self.seed} {self.family} {self.criterion} {self.method} ({words})"


def _is_determined(free, weights):
    """Whether the observed rows fix the free directions, with room to spare."""
    rows = free[weights > 0] / np.maximum(np.linalg.norm(free, axis=0), 1e-300)
    return len(rows) > 2 * rows.shape[1] and np.linalg.svd(rows, compute_uv=False).min() > 1e-3


def _draw_shape(rng, is_large):
    """The numbers of rows and columns, and the form in which X is given."""
    side, form = rng.integers(40, 150), rng.choice(list(FORMS))
    if is_large:
        side, form = rng.integers(260, 340), "operator"
        if rng.random() < _HUGE:
            side, form = rng.integers(1050, 1100), "sparse"
    longer = int(side * rng.uniform(1.3, 1.5 if form == "sparse" and is_large else 3))
    return *[(longer, side), (side + rng.integers(-3, 4), side), (side, longer)][
        rng.choice(3, p=[0.5, 0.2, 0.3])
    ], form


def _draw_penalty(rng, p, is_determined):
    """A penalty on p coefficients, its Z and R, and its kind."""
    kind, units = rng.choice(["factors", "free columns", "differences", "laplacian"]), np.eye(p)
    if kind in ("differences", "laplacian"):
        root = differences((p,), rng.integers(1, 3))
        if kind == "laplacian":
            root = incidence(draw_graph(rng, rng.random((p, 2)))[0])
        root = np.vstack([root, 0.1 * units[rng.random(p) < rng.choice([0, 0.1])]])
        Z, R = split_root(root)
        Z[np.linalg.norm(Z, axis=1) < 1e-9] = 0
        if is_determined(Z):
            return sp.csr_array(root.T @ root), Z, R, kind
    factors = 10 ** rng.uniform(-2, 2, p)
    free = rng.choice(p, rng.integers(1, 5), replace=False)
    if kind == "free columns" and is_determined(units[:, free]):
        factors[free] = 0
    R = units[:, factors > 0] / np.sqrt(factors[factors > 0])
    return factors, units[:, factors == 0], R, "factors" if factors.all() else kind


def _boosted(build, rounds):
    return mf.Boosted(build(), rounds)


def _boost(rng, case):
    rounds = int(rng.choice([2, 3, 10, 100]))
    return replace(
        case,
        model=partial(_boosted, case.model, rounds),
        shrink=Filter("boosting", rounds),
        words=[*case.words, f"{rounds} rounds"],
    )


def _regression(rng, family, is_large):
    n, p, form = _draw_shape(rng, is_large)
    X, mean, columns = draw_design(rng, n, p)
    weights, weighting = draw_weights(rng, n)
    w = np.ones(n) if weights is None else weights
    intercept, standardize = bool(rng.random() < 0.85), bool(rng.random() < 0.25)
    has_penalty = family == "ridge-penalty" or (family == "boosted-ridge" and rng.random() < 0.2)
    varies = np.ptp(X[w > 0], axis=0) > 0
    if has_penalty:
        X, varies = X[:, varies], varies[varies]
    X, p = np.ascontiguousarray(X), X.shape[1]
    units = np.ones(p)
    if standardize:
        norms = np.sqrt(w @ (X - intercept * np.average(X, axis=0, weights=w)) ** 2)
        units = np.divide(1, norms, out=np.zeros(p), where=varies if intercept else norms > 0)

    options = {"intercept": intercept, "standardize": standardize, "weights": weights}
    ones, penalty = np.ones((n, int(intercept))), ""
    Z, R = np.empty((p, 0)), None
    if has_penalty:

        def is_determined(Z):
            return not Z.size or _is_determined(np.hstack([X * units @ Z, ones]), w)

        options["penalty"], Z, R, penalty = _draw_penalty(rng, p, is_determined)

    def reference(y, shrink):
        # The intercept is the last coefficient. Centring first keeps the digits of Unix times.
        M = np.hstack([X - intercept * np.average(X, axis=0, weights=w), ones])
        free = block_diag(units[:, None] * Z, np.eye(ones.shape[1]))
        root = np.diag(units) if R is None else units[:, None] * R
        return Dense(M, free, np.pad(root, ((0, ones.shape[1]), (0, 0))), w, y, shrink)

    words = [f"{n} x {p} {form}", columns, weighting, penalty]
    words += ["standardize" * standardize, "no intercept" * (not intercept)]
    model, shrink = mf.Ridge, Filter()
    if family == "flow":
        model, shrink = mf.GradientFlow, Filter("flow")
    elif family == "sharp-pcr":
        model, shrink = mf.PCR, Filter("sharp")
    elif family == "soft-pcr":
        options["degree"] = degree = int(rng.choice([2, 4, 10, 40]))
        model, shrink, words = mf.PCR, Filter("soft", degree), [*words, f"degree {degree}"]
    build, y = partial(model, FORMS[form](X), **options), draw_response(rng, mean, weights)
    case = Problem(build, y, reference, words, shrink, X, units, intercept)
    return _boost(rng, case) if family == "boosted-ridge" else case


def _signal(rng, build, shape, points, Z, R, words, M=None):
    """A problem with weights and gaps, for a model whose other arguments are settled."""
    (mean, kind), (gaps, missing) = draw_signal(rng, points), draw_gaps(rng, points)
    weights, weighting = draw_weights(rng, len(points))
    w = np.ones(len(points)) if weights is None else weights
    if not _is_determined(Z if M is None else M @ Z, w * ~gaps):
        gaps, missing = np.zeros_like(gaps), ""
        w = weights = w + (w == 0)
    y = np.where(gaps, np.nan, draw_response(rng, mean, weights)).reshape(shape)
    build = partial(build, weights=None if weights is None else weights.reshape(shape))
    words = [" x ".join(map(str, shape)), *words, kind, missing, weighting]
    return Problem(build, y, partial(Dense, M, Z, R, w * ~gaps), words)


def _lattice(rng, family, size):
    axes = {"series": 1, "grid": rng.choice([2, 2, 2, 3]), "circulant": rng.choice([1, 2, 2])}[
        family
    ]
    shape = (size,)
    if axes > 1:
        sides = [max(4, round(size ** (1 / axes) * rng.uniform(0.5, 1))) for _ in range(axes - 1)]
        shape = (*sides, max(4, -(-size // int(np.prod(sides)))))
    order, is_periodic = int(rng.choice([1, 2, 2, 3])), family == "circulant"
    points = np.indices(shape).reshape(axes, -1).T / shape
    build = partial(mf.Circulant if is_periodic else mf.Whittaker, shape, order=order)
    Z, R = split_root(differences(shape, order, is_periodic))
    case = _signal(rng, build, shape, points, Z, R, [family, f"order {order}"])
    return replace(case, can_iterate=family != "series")


def _curve(rng, family, size):
    kind = rng.choice(["uniform", "clustered", "tied"])
    t = rng.random(size) ** (4 if kind == "clustered" else 1)
    t = np.round(t * size / 3) / (size / 3) if kind == "tied" else t
    x = [t, 24 * t, UNIX_TIME + 3e7 * t][rng.integers(3)]
    since = x - x.min()
    if family == "spline":
        # The prior is integrated white noise, which moves the slope and the value in each interval.
        knots = np.unique(since)
        steps, is_past = np.diff(knots), since[:, None] >= knots[1:]
        slopes = np.sqrt(steps) * (since[:, None] - knots[1:] + steps / 2)
        R = np.hstack([is_past * slopes, is_past * np.sqrt(steps**3 / 12)])
        build, M, Z = partial(mf.Spline, x), None, np.vander(since / since.max(), 2)
    else:
        count, order = int(rng.integers(8, 50)), int(rng.integers(1, 4))
        M = BSpline.design_matrix(since / since.max() * (count - 1), np.arange(-3.0, count + 3), 3)
        build, M = partial(mf.PSpline, x, n_knots=count, order=order), M.toarray()
        Z, R = split_root(differences((count + 2,), order))
    case = _signal(rng, build, (size,), t[:, None], Z, R, [family, f"{kind} x"], M)
    if family == "spline":
        case.reference = partial(DenseSpline, x, *case.reference.args)
    return replace(case, can_iterate=False)


def _graph(rng, family, size):
    points = rng.random((size, 2))
    adjacency, kind = draw_graph(rng, points)
    root, order = incidence(adjacency), int(rng.choice([1, 1, 2]))
    if family == "graph":
        build, words = partial(mf.Graph, adjacency, order=order), [kind, f"order {order}"]
        return _signal(rng, build, (size,), points, *split_root(root, order), words)
    penalty, form = rng.choice(["normalised", "chain", "seasons"]), rng.choice(list(FORMS))
    if penalty == "normalised":
        degrees = adjacency.sum(axis=1)
        root, penalty = root / np.sqrt(np.where(degrees > 0, degrees, 1)), f"normalised {kind}"
    else:
        root, points = differences((size,), order), np.linspace(0, 1, size)[:, None]
        if penalty == "seasons":
            root = np.vstack([root, np.eye(size)[7:] - np.eye(size)[:-7]])
        penalty = f"{penalty} of order {order}"
    build = partial(mf.Penalized, FORMS[form](root.T @ root))
    case = _signal(rng, build, (size,), points, *split_root(root), [f"{form} P", penalty])
    return replace(case, intercept="normalised" not in penalty)  # which penalises a constant


_SIGNALS = {
    **dict.fromkeys(("series", "grid", "circulant"), _lattice),
    **dict.fromkeys(("spline", "pspline"), _curve),
    **dict.fromkeys(("graph", "penalized"), _graph),
}


def draw_kind(seed):
    """The family, criterion and method of a problem, without the cost of building it."""
    rng = np.random.default_rng([seed, 2])
    family = str(rng.choice(list(FAMILIES), p=list(FAMILIES.values())))
    criterion = str(rng.choice(CRITERIA, p=[0.4, 0.2, 0.2, 0.2]))
    method = str(rng.choice(["iterative", "auto", "direct"], p=[0.82, 0.12, 0.06]))
    return family, "gcv" if (family, criterion) == ("sharp-pcr", "reml") else criterion, method


def problem(seed):
    """The problem with this seed. One whose method is "auto" is past the size of a direct route."""
    rng, (family, criterion, method) = np.random.default_rng(seed), draw_kind(seed)
    is_large, base = method == "auto", family
    if family == "boosted-signal":
        base = str(rng.choice(["series", "spline", "grid", "grid", "circulant", "graph", "graph"]))
    if base in _SIGNALS:
        size = int(rng.integers(405, 480) if is_large else rng.integers(40, 300))
        case = _SIGNALS[base](rng, base, size)
        case = _boost(rng, case) if family == "boosted-signal" else case
    else:
        case = _regression(rng, family, is_large)
    method = method if case.can_iterate else "auto"
    case = replace(case, seed=seed, family=family, criterion=criterion, method=method)
    if criterion == "loo" and not case.dense.can_leave_out:
        case.criterion = "gcv"
    return case
