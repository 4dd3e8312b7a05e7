"""What every model promises on each route, checked against its dense formula on drawn inputs.

Set MFSHRINK_EXAMPLES for a longer, random search.
"""

import os
import pickle
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy.interpolate import BSpline
from scipy.sparse.linalg import aslinearoperator
from scipy.stats import binom

import mfshrink as mf
from additive_reference import indicators
from reference import differences
from routes import Routed
from scaling.differential.process import Process, plain_lams

EXAMPLES = int(os.environ.get("MFSHRINK_EXAMPLES", 0))
drawn = settings(
    max_examples=EXAMPLES or 3,
    derandomize=not EXAMPLES,
    deadline=None,
    database=None,
    phases=[Phase.generate],
)
seeds, log_lams = st.integers(0, 2**31), st.floats(-2, 3)


def penalised(root, lam, w, basis=None):
    """The smoother of a basis whose coefficients cost |root @ b|^2, by stacked least squares."""
    basis = np.eye(len(w)) if basis is None else basis
    q, r = np.linalg.qr(np.vstack([np.sqrt(w)[:, None] * basis, np.sqrt(lam) * root]))
    return basis @ np.linalg.solve(r, q[: len(w)].T * np.sqrt(w))


def filtered(X, shrink, lam, w):
    """The smoother that keeps shrink(mu / lam) of each component of the centred X."""
    share = w / w.sum()
    centred = X - share @ X
    u, s, vt = np.linalg.svd(np.sqrt(w)[:, None] * centred, full_matrices=False)
    gains = np.where(s > 1e-10 * s[0], shrink(s**2 / lam) / np.maximum(s, 1e-100), 0)
    return (centred @ vt.T * gains) @ (u.T * np.sqrt(w)) @ (np.eye(len(w)) - share) + share


# A family maps a generator to (shape, a function from weights to a model, the dense smoother).

REGRESSIONS = {
    "ridge": (mf.Ridge, lambda t: t / (1 + t)),
    "boosted ridge": (lambda X, **o: mf.Boosted(mf.Ridge(X, **o), 3), lambda t: 1 - (1 + t) ** -3),
    "flow": (mf.GradientFlow, lambda t: -np.expm1(-t)),
    "pcr": (mf.PCR, lambda t: t > 1),
    "soft pcr": (partial(mf.PCR, degree=6), lambda t: binom.sf(2, 6, t / (1 + t))),
}


STORES = {"array": np.array, "sparse": sp.csr_array, "operator": aslinearoperator}


def design(rng, form=None, least=8):
    n, p = rng.integers(least, least + 42, 2)
    if form:
        n, p = (max(n, p) + 8, min(n, p))[:: 1 if form == "tall" else -1]
    return rng.normal(size=(n, p)) * (rng.random((n, p)) < 0.5) * rng.lognormal(size=p)


def regression(name, rng):
    X, (kind, shrink) = design(rng), REGRESSIONS[name]
    stored = sp.csr_array(X) if rng.integers(2) else X
    return X.shape[:1], lambda w: kind(stored, weights=w), partial(filtered, X, shrink)


def ridge(form, has_penalty, store, rng):
    store = store or rng.choice(["array", "sparse"])
    X = design(rng, form, 201 if store == "operator" else 8)  # a smaller operator is read whole
    n, p = X.shape
    root = differences((p,), 1) if has_penalty else np.eye(p)
    penalty = sp.csr_array(root.T @ root) if has_penalty else None
    dense = partial(penalised, np.pad(root, [(0, 0), (1, 0)]), basis=np.c_[np.ones(n), X])
    return (n,), lambda w: mf.Ridge(STORES[store](X), weights=w, penalty=penalty), dense


def subsets(rng):
    X = design(rng, "tall")
    build = partial(mf.RandomSubsets, X, 4, 6)

    def dense(lam, w):
        shrink = REGRESSIONS["ridge"][1]
        return np.mean([filtered(X[:, some], shrink, lam, w) for some in build().subsets], axis=0)

    return X.shape[:1], lambda w: build(weights=w), dense


def lattice(kind, axes, sides, rng):
    shape, order = tuple(rng.integers(*sides, axes).tolist()), int(rng.integers(1, 4))
    root = differences(shape, order, periodic=kind is mf.Circulant)
    return shape, lambda w: kind(shape, order=order, weights=w), partial(penalised, root)


def boosted(family, rng):
    shape, build, dense = family(rng)

    def twiced(lam, w):
        once = dense(lam, w)
        return 2 * once - once @ once

    return shape, lambda w: mf.Boosted(build(w), 2), twiced


def spline(rng):
    n = rng.integers(10, 60)
    x, order = np.cumsum(rng.uniform(0.3, 2, n)), rng.permutation(n)
    h = np.diff(x)
    bends = np.diff(np.diff(np.eye(n), axis=0) / h[:, None], axis=0)
    gram = np.diag(h[:-1] + h[1:]) / 3 + (np.diag(h[1:-1], 1) + np.diag(h[1:-1], -1)) / 6
    root = np.linalg.solve(np.linalg.cholesky(gram), bends)[:, order]
    return (n,), lambda w: mf.Spline(x[order], weights=w), partial(penalised, root)


def pspline(rng):
    x = np.r_[0, 1, rng.random(rng.integers(10, 60))]
    basis = BSpline.design_matrix(x, np.arange(-3, 11) / 7, 3).toarray()
    dense = partial(penalised, differences((10,), 2), basis=basis)
    return x.shape, lambda w: mf.PSpline(x, n_knots=8, weights=w), dense


def seasonal(rng):
    n, periods = int(rng.integers(30, 70)), (4, rng.uniform(6, 14))

    def dense(lam, w):
        return Process(plain_lams(periods, n, lam), w).posterior()[0]

    return (n,), lambda w: mf.Seasonal(n, periods, weights=w), dense


def network(kind, sizes, rng):
    n = rng.integers(*sizes)
    tails = np.r_[np.arange(1, n), rng.integers(1, n, n // 2)]
    heads, costs = rng.integers(tails), rng.lognormal(size=len(tails))
    root = np.sqrt(costs)[:, None] * (np.eye(n)[tails] - np.eye(n)[heads])
    edges = sp.csr_array((costs, (tails, heads)), (n, n))
    matrix = edges + edges.T if kind is mf.Graph else sp.csr_array(root.T @ root)
    return (n,), lambda w: kind(matrix, weights=w), partial(penalised, root)


def chain(rng):
    n = int(rng.integers(401, 420))
    root = differences((n,), 2)
    P = sp.csr_array(root.T @ root)
    return (n,), lambda w: mf.Penalized(P, weights=w), partial(penalised, root)


DENSE, FILTER = "direct: dense factorisation", "direct: information filter"
FOURIER, BANDED = "direct: Fourier transform", "direct: banded factorisation"
SEPARABLE, MEMBERS = "direct: separable eigenvectors", "direct: a decomposition of each member"
CG, MULTIGRID = "iterative: conjugate gradients", "iterative: multigrid conjugate gradients"
LANCZOS, BLOCK = "iterative: Lanczos", "iterative: block Lanczos"
EVEN, UNEVEN, ANY = ["none"], ["positive", "gaps"], ["none", "positive", "gaps"]


def additive(rng):
    n = rng.integers(40, 80)
    table = {"x": rng.normal(size=n), "a": rng.integers(6, size=n), "b": rng.integers(20, size=n)}
    asked = [mf.terms.linear("x"), mf.terms.factor("a"), mf.terms.factor("b")]
    X = np.column_stack([np.ones(n), table["x"], indicators(table["a"]), indicators(table["b"])])
    root = np.eye(X.shape[1])[2:]
    return (n,), lambda w: mf.Additive(table, asked, weights=w), partial(penalised, root, basis=X)


def wide_groups(rng):
    X, groups = (
        rng.normal(size=(rng.integers(20, 40), 620)) * 0.9 ** np.arange(620),
        np.arange(620) % 2,
    )
    dense = partial(filtered, X, REGRESSIONS["ridge"][1])
    return X.shape[:1], lambda w: mf.Ridge(X, groups=groups, weights=w), dense


@dataclass(frozen=True)
class Family:
    """A generator of models, and the `fit.method` of each route, or None if it has no such."""

    draw: Callable
    direct: str
    iterative: str | None
    weights: list


series = partial(lattice, mf.Whittaker, 1, (12, 80))
ring, torus = (partial(lattice, mf.Circulant, *size) for size in [(1, (12, 80)), (2, (7, 12))])
grid, graph = partial(lattice, mf.Whittaker, 2, (6, 12)), partial(network, mf.Graph, (8, 60))
FAMILIES = {
    "tall ridge": Family(partial(ridge, "tall", False, None), DENSE, CG, ANY),
    "wide ridge": Family(partial(ridge, "wide", False, None), DENSE, CG, ANY),
    "tall penalised ridge": Family(partial(ridge, "tall", True, None), DENSE, CG, ANY),
    "wide penalised ridge": Family(partial(ridge, "wide", True, None), DENSE, CG, ANY),
    "additive": Family(additive, DENSE, CG, ANY),
    "wide groups": Family(wide_groups, f"{DENSE} over the rows", CG, ANY),
    "boosted ridge": Family(partial(regression, "boosted ridge"), DENSE, LANCZOS, ANY),
    "flow": Family(partial(regression, "flow"), DENSE, LANCZOS, ANY),
    "pcr": Family(partial(regression, "pcr"), DENSE, BLOCK, ANY),
    "soft pcr": Family(partial(regression, "soft pcr"), DENSE, LANCZOS, ANY),
    "subsets": Family(subsets, MEMBERS, None, ANY),
    "series": Family(series, FILTER, None, ANY),
    "spline": Family(spline, FILTER, None, ANY),
    "pspline": Family(pspline, FILTER, None, ANY),
    "seasonal": Family(seasonal, "direct: Kalman filter", None, ANY),
    "complete ring": Family(ring, FOURIER, CG, EVEN),
    "ring": Family(ring, BANDED, CG, UNEVEN),
    "long ring": Family(partial(lattice, mf.Circulant, 1, (401, 420)), BANDED, CG, UNEVEN),
    "complete torus": Family(torus, FOURIER, CG, EVEN),
    "torus": Family(torus, DENSE, CG, UNEVEN),
    "complete grid": Family(grid, SEPARABLE, MULTIGRID, EVEN),
    "grid": Family(grid, DENSE, MULTIGRID, UNEVEN),
    "large grid": Family(partial(lattice, mf.Whittaker, 2, (21, 24)), DENSE, MULTIGRID, UNEVEN),
    "graph": Family(graph, DENSE, CG, ANY),
    "large graph": Family(partial(network, mf.Graph, (410, 450)), DENSE, CG, ANY),
    "penalized": Family(partial(network, mf.Penalized, (8, 60)), DENSE, CG, ANY),
    "chain": Family(chain, FILTER, CG, ANY),
    "boosted series": Family(partial(boosted, series), FILTER, None, ANY),
    "boosted spline": Family(partial(boosted, spline), FILTER, None, ANY),
    "boosted complete ring": Family(partial(boosted, ring), FOURIER, CG, EVEN),
    "boosted ring": Family(partial(boosted, ring), BANDED, CG, UNEVEN),
    "boosted complete grid": Family(partial(boosted, grid), SEPARABLE, MULTIGRID, EVEN),
    "boosted grid": Family(partial(boosted, grid), DENSE, MULTIGRID, UNEVEN),
    "boosted graph": Family(partial(boosted, graph), DENSE, CG, ANY),
}
ROUTES = [
    (name, method)
    for name, family in FAMILIES.items()
    for method in ("direct", "iterative")
    if getattr(family, method)
]
# These share their solver with a neighbour in the table, and skip the slower tests by default.
SAME = {
    *((name, "direct") for name in ("large grid", "large graph", "chain", "boosted spline")),
    *((name, "iterative") for name in FAMILIES if "complete" in name),
    *((name, "iterative") for name in ("long ring", "torus", "large grid", "large graph")),
    *((name, "iterative") for name in ("boosted ring", "boosted grid", "chain")),
}
each_route = pytest.mark.parametrize(
    ("family", "method"), [route for route in ROUTES if EXAMPLES or route not in SAME]
)


@dataclass
class Case:
    model: object
    y: np.ndarray
    lam: float
    A: np.ndarray
    weights: np.ndarray


def draw(family, method, seed, log_lam=0.5):
    rng, family = (
        np.random.default_rng(seed),
        FAMILIES[family] if isinstance(family, str) else family,
    )
    shape, build, dense = family.draw(rng)
    w, kind = np.ones(shape), family.weights[rng.integers(len(family.weights))]
    if kind != "none":
        w = rng.lognormal(size=shape)
    if kind == "gaps":
        w.flat[rng.choice(w.size, w.size // 4, replace=False)] = 0
    y, lam = rng.normal(size=shape).cumsum(axis=0) + rng.normal(size=shape), 10**log_lam
    w.flags.writeable = y.flags.writeable = False
    model = Routed(build(None if kind == "none" else w), method)
    return Case(model, y, lam, dense(lam, w.ravel()), w.ravel())


def assert_close(actual, expected, rtol=5e-6):
    error = np.linalg.norm(np.ravel(actual) - np.ravel(expected))
    assert error <= rtol * np.linalg.norm(expected)


def assert_covers(estimate, truth):
    assert abs(estimate.value - truth) <= 2.5 * estimate.half_width + 1e-6 * truth


@pytest.mark.parametrize(("family", "method"), ROUTES)
def test_a_route_is_named_and_right(family, method):
    case = draw(family, method, 7)
    fit, name = case.model.fit(case.y, case.lam), getattr(FAMILIES[family], method)
    assert fit.method == case.model.path(case.y, [case.lam]).method == name
    assert_close(fit.fitted, case.A @ case.y.ravel())
    assert_covers(fit.df, np.trace(case.A))


def test_every_model_and_every_named_route_is_in_the_table():
    source = "".join(path.read_text("utf-8") for path in Path(mf.__file__).parent.rglob("*.py"))
    named = set(re.findall(r'"((?:direct|iterative): [\w ]+)"', source))
    assert {getattr(FAMILIES[name], method) for name, method in ROUTES} >= named > {DENSE, CG}
    public = {getattr(mf, name) for name in mf.__all__}
    models = {kind for kind in public if isinstance(kind, type) and hasattr(kind, "path")}
    assert {type(draw(name, "direct", 7).model.model) for name in FAMILIES} >= models


@pytest.mark.parametrize("family", [name for name in FAMILIES if not FAMILIES[name].iterative])
def test_a_missing_route_is_refused(family):
    case = draw(family, "iterative", 7)
    model, y = case.model, case.y
    for call in partial(model.fit, y), partial(model.path, y, [1]), partial(model.smoother, 1):
        with pytest.raises(ValueError, match="no iterative route"):
            call()


def test_a_direct_route_that_is_too_large_and_an_unknown_route_are_refused():
    identity, y = sp.eye_array(9000, format="csr"), np.ones(9000)
    for model in mf.Ridge(identity), mf.PCR(identity), mf.Penalized(identity):
        with pytest.raises(ValueError, match="direct"):
            model.fit(y, 2, method="direct")
        with pytest.raises(ValueError, match="method"):
            model.fit(y, 2, method="svd")


@pytest.mark.parametrize("method", ["direct", "iterative"])
@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("has_penalty", [False, True])
@pytest.mark.parametrize("form", ["tall", "wide"])
def test_ridge_in_every_storage(form, has_penalty, store, method):
    family = Family(partial(ridge, form, has_penalty, store), DENSE, CG, UNEVEN)
    case = draw(family, method, 8, 1.5)
    fit = case.model.fit(case.y, case.lam)
    assert fit.method == getattr(family, method)
    assert_close(fit.fitted, case.A @ case.y)
    assert_close(fit.smoother.T @ case.y, case.A.T @ case.y, 2e-5)
    assert_covers(fit.df, np.trace(case.A))


@each_route
@drawn
@given(seeds, log_lams)
def test_the_smoother_is_its_dense_formula(family, method, seed, log_lam):
    case = draw(family, method, seed, log_lam)
    fit, y = case.model.fit(case.y, case.lam), case.y.ravel()
    assert fit.fitted.shape == case.y.shape
    assert_close(fit.fitted, case.A @ y)
    assert_covers(fit.df, np.trace(case.A))
    A, block = case.model.smoother(case.lam), np.column_stack([y, np.cos(y), y[::-1]])
    assert_close(A @ block, case.A @ block)
    assert_close(A @ block[:, 1], case.A @ block[:, 1], 1e-4)
    assert_close(A.T @ block, case.A.T @ block, 2e-5)
    assert_covers(mf.trace(A, power=2, rtol=0.05), np.trace(case.A @ case.A))


def test_an_interval_without_sampling_error_covers_the_quadrature():
    def sparse(rng):
        X, (kind, shrink) = design(rng), REGRESSIONS["boosted ridge"]
        return X.shape[:1], lambda w: kind(sp.csr_array(X), weights=w), partial(filtered, X, shrink)

    family = Family(sparse, DENSE, LANCZOS, ANY)
    case = draw(family, "iterative", 379594, -0.732)
    A = case.model.smoother(case.lam)
    low, high = mf.trace(A, power=2, rtol=0.05).interval
    assert low <= np.trace(case.A @ case.A) <= high


@each_route
@settings(drawn, max_examples=EXAMPLES or 1)
@given(seeds, log_lams)
def test_the_spectrum_and_leverages(family, method, seed, log_lam):
    case = draw(family, method, seed + 1, log_lam)
    A = case.model.smoother(case.lam)
    assert np.sqrt(np.mean((mf.leverage(A).value.ravel() - np.diag(case.A)) ** 2)) < 0.02
    if (family, method) != ("pcr", "iterative"):  # a projection's N is only a count
        pmf = reduce(np.convolve, ([1 - q, q] for q in np.linalg.eigvals(case.A).real))
        assert np.abs(mf.spectrum(A).pmf(np.arange(len(pmf))) - pmf).sum() / 2 < 0.075


@each_route
@settings(drawn, max_examples=EXAMPLES or 1)
@given(seeds, st.sampled_from([1e-150, 1e-3, 1e150]))
def test_a_chosen_lam_ignores_units_and_can_be_refitted(family, method, seed, scale):
    case = draw(family, method, seed + 2)
    fit, scaled = case.model.fit(case.y), case.model.fit(scale * case.y)
    assert_close(scaled.fitted / scale, fit.fitted, 5e-3)
    assert_close(case.model.fit(case.y, fit.lam).fitted, fit.fitted)


@each_route
def test_targets_and_paths_equal_separate_fits(family, method):
    case = draw(family, method, 3)
    targets, lams = np.stack([case.y, np.sin(case.y)], axis=-1), [case.lam, 100, 0.1]
    path = case.model.path(targets, lams)
    assert path.score.shape == (3, 2)
    assert_close(path.fitted[0], case.A @ targets.reshape(-1, 2))
    assert_close(path.fitted[2][..., 1], case.model.fit(targets[..., 1], 0.1).fitted)
    each = case.model.fit(targets, np.array([100, case.lam]))
    assert_close(each.fitted[..., 1], path.fitted[0][..., 1])


@each_route
def test_pickles_and_threads_give_the_same_fit(family, method):
    case = draw(family, method, 4)
    with ThreadPoolExecutor(3) as pool:
        fits = list(pool.map(lambda _: case.model.fit(case.y, case.lam), range(3)))
    assert all((fit.fitted == fits[0].fitted).all() for fit in fits)
    df = fits[0].df.value
    model, fit, A = pickle.loads(pickle.dumps((case.model, fits[1], fits[0].smoother)))
    assert fit.df.value == pytest.approx(df, rel=1e-9)
    assert_close(model.fit(case.y, case.lam).fitted, fits[0].fitted, 1e-9)
    assert_close(A @ case.y.ravel(), fits[0].fitted)


@each_route
def test_bad_input(family, method):
    case = draw(family, method, 5)
    with pytest.raises(ValueError, match="shape"):
        case.model.fit(case.y[1:], 1)
    with pytest.raises(ValueError, match="infinite"):
        case.model.fit(np.where(case.y == case.y.max(), np.inf, case.y), 1)
    with pytest.raises(ValueError, match="lam"):
        case.model.fit(case.y, np.nan)
    with pytest.raises(ValueError, match="criterion"):
        case.model.fit(case.y, criterion="bic")
    with pytest.raises(ValueError, match="df"):
        case.model.model.smoother(df=2 * case.y.size)


@pytest.mark.parametrize("name", REGRESSIONS)
@pytest.mark.parametrize("method", ["direct", "iterative"])
@drawn
@given(seeds, log_lams)
def test_shuffled_copies_of_rows_equal_weights(name, method, seed, log_lam):
    def regress(X, method, weights=None):
        stored = sp.csr_array(X) if method == "iterative" else X
        return Routed(REGRESSIONS[name][0](stored, weights=weights), method)

    rng, lam = np.random.default_rng(seed), 10**log_lam
    X = design(rng)
    y, counts = rng.normal(size=len(X)), rng.integers(1, 4, len(X))
    rows = rng.permutation(np.repeat(np.arange(len(X)), counts))
    weighted = regress(X, "direct", counts).fit(y, lam)
    assert_close(regress(X[rows], method).fit(y[rows], lam).fitted, weighted.fitted[rows])
    assert_close(regress(8 * X, method, counts).fit(y, 64 * lam).fitted, weighted.fitted)


GAPPY = "series", "spline", "pspline", "seasonal", "ring", "long ring", "grid", "graph"


@pytest.mark.parametrize(
    ("family", "method"), [r for r in ROUTES if r[0] in GAPPY and r not in SAME]
)
def test_gaps_equal_zero_weights(family, method):
    rng = np.random.default_rng(6)
    shape, build, dense = FAMILIES[family].draw(rng)
    y, seen = rng.normal(size=shape), rng.random(shape) < 0.7
    expected = dense(2, seen.ravel().astype(float)) @ y.ravel()
    for gappy in (np.where(seen, y, np.nan), np.ma.array(np.where(seen, y, -9999), mask=~seen)):
        fit = Routed(build(None), method).fit(gappy, 2)
        assert_close(fit.fitted, expected)
    assert_close(fit.smoother @ y.ravel(), expected)
    assert fit.score == pytest.approx(Routed(build(seen), method).fit(y, 2).score)
    assert np.isfinite(fit.stderr).all()
