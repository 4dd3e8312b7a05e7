"""What every model promises, checked against its dense formula on drawn inputs.

Set MFSHRINK_EXAMPLES for a longer, random search.
"""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial, reduce
from unittest.mock import patch

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy.interpolate import BSpline
from scipy.stats import binom

import mfshrink as mf
from mfshrink.operators.matrix import Matrix
from reference import differences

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


def design(rng):
    n, p = rng.integers(8, 50, 2)
    return rng.normal(size=(n, p)) * (rng.random((n, p)) < 0.5) * rng.lognormal(size=p)


def regress(name, X, iterative, weights=None):
    with patch.object(Matrix, "exact_limit", 0 if iterative else 100):
        return REGRESSIONS[name][0](sp.csr_array(X) if iterative else X, weights=weights)


def regression(name, iterative, rng):
    X = design(rng)
    build = partial(regress, name, X, iterative)
    return X.shape[:1], build, partial(filtered, X, REGRESSIONS[name][1])


def lattice(kind, axes, sides, rng):
    shape, order = tuple(rng.integers(*sides, axes).tolist()), int(rng.integers(1, 4))
    root = differences(shape, order, periodic=kind is mf.Circulant)
    return shape, lambda w: kind(shape, order=order, weights=w), partial(penalised, root)


def boosted_series(rng):
    shape, build, dense = lattice(mf.Whittaker, 1, (12, 80), rng)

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


def network(kind, sizes, rng):
    n = rng.integers(*sizes)
    tails = np.r_[np.arange(1, n), rng.integers(1, n, n // 2)]
    heads, costs = rng.integers(tails), rng.lognormal(size=len(tails))
    root = np.sqrt(costs)[:, None] * (np.eye(n)[tails] - np.eye(n)[heads])
    edges = sp.csr_array((costs, (tails, heads)), (n, n))
    matrix = edges + edges.T if kind is mf.Graph else sp.csr_array(root.T @ root)
    return (n,), lambda w: kind(matrix, weights=w), partial(penalised, root)


FAMILIES = {
    **{name: partial(regression, name, False) for name in REGRESSIONS},
    **{f"iterative {name}": partial(regression, name, True) for name in REGRESSIONS},
    "series": partial(lattice, mf.Whittaker, 1, (12, 80)),
    "boosted series": boosted_series,
    "spline": spline,
    "pspline": pspline,
    "ring": partial(lattice, mf.Circulant, 1, (12, 80)),
    "torus": partial(lattice, mf.Circulant, 2, (7, 12)),
    "small grid": partial(lattice, mf.Whittaker, 2, (6, 12)),
    "grid": partial(lattice, mf.Whittaker, 2, (21, 24)),
    "small graph": partial(network, mf.Graph, (5, 60)),
    "graph": partial(network, mf.Graph, (410, 450)),
    "penalized": partial(network, mf.Penalized, (410, 450)),
}
each_family = pytest.mark.parametrize("family", FAMILIES)


@dataclass
class Case:
    model: object
    y: np.ndarray
    lam: float
    A: np.ndarray
    weights: np.ndarray


def draw(family, seed, log_lam=0.5):
    rng = np.random.default_rng(seed)
    shape, build, dense = FAMILIES[family](rng)
    w, kind = np.ones(shape), rng.integers(3)
    if kind:
        w = rng.lognormal(size=shape)
    if kind == 2:
        w.flat[rng.choice(w.size, w.size // 4, replace=False)] = 0
    y, lam = rng.normal(size=shape).cumsum(axis=0) + rng.normal(size=shape), 10**log_lam
    w.flags.writeable = y.flags.writeable = False
    return Case(build(w if kind else None), y, lam, dense(lam, w.ravel()), w.ravel())


def assert_close(actual, expected, rtol=5e-6):
    error = np.linalg.norm(np.ravel(actual) - np.ravel(expected))
    assert error <= rtol * np.linalg.norm(expected)


def assert_covers(estimate, truth):
    assert abs(estimate.value - truth) <= 2.5 * estimate.half_width + 1e-6 * truth


@each_family
@drawn
@given(seeds, log_lams)
def test_the_smoother_is_its_dense_formula(family, seed, log_lam):
    case = draw(family, seed, log_lam)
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
    case = draw("iterative boosted ridge", 379594, -0.732)
    A = case.model.smoother(case.lam, method="iterative")
    low, high = mf.trace(A, power=2, rtol=0.05).interval
    assert low <= np.trace(case.A @ case.A) <= high


@each_family
@settings(drawn, max_examples=EXAMPLES or 1)
@given(seeds, log_lams)
def test_the_spectrum_and_leverages(family, seed, log_lam):
    case = draw(family, seed + 1, log_lam)
    A = case.model.smoother(case.lam)
    assert np.sqrt(np.mean((mf.leverage(A).value.ravel() - np.diag(case.A)) ** 2)) < 0.02
    if family != "iterative pcr":  # a projection's N is only a count
        pmf = reduce(np.convolve, ([1 - q, q] for q in np.linalg.eigvals(case.A).real))
        assert np.abs(mf.spectrum(A).pmf(np.arange(len(pmf))) - pmf).sum() / 2 < 0.075


@each_family
@settings(drawn, max_examples=EXAMPLES or 1)
@given(seeds, st.sampled_from([1e-150, 1e-3, 1e150]))
def test_a_chosen_lam_ignores_units_and_can_be_refitted(family, seed, scale):
    case = draw(family, seed + 2)
    fit, scaled = case.model.fit(case.y), case.model.fit(scale * case.y)
    assert_close(scaled.fitted / scale, fit.fitted, 5e-3)
    assert_close(case.model.fit(case.y, fit.lam).fitted, fit.fitted)


@each_family
def test_targets_and_paths_equal_separate_fits(family):
    case = draw(family, 3)
    targets, lams = np.stack([case.y, np.sin(case.y)], axis=-1), [case.lam, 100, 0.1]
    path = case.model.path(targets, lams)
    assert path.score.shape == (3, 2)
    assert_close(path.fitted[0], case.A @ targets.reshape(-1, 2))
    assert_close(path.fitted[2][..., 1], case.model.fit(targets[..., 1], 0.1).fitted)
    each = case.model.fit(targets, np.array([100, case.lam]))
    assert_close(each.fitted[..., 1], path.fitted[0][..., 1])


@each_family
def test_pickles_and_threads_give_the_same_fit(family):
    case = draw(family, 4)
    with ThreadPoolExecutor(3) as pool:
        fits = list(pool.map(lambda _: case.model.fit(case.y, case.lam), range(3)))
    assert all((fit.fitted == fits[0].fitted).all() for fit in fits)
    df = fits[0].df.value
    model, fit, A = pickle.loads(pickle.dumps((case.model, fits[1], fits[0].smoother)))
    assert fit.df.value == pytest.approx(df, rel=1e-9)
    assert_close(model.fit(case.y, case.lam).fitted, fits[0].fitted, 1e-9)
    assert_close(A @ case.y.ravel(), fits[0].fitted)


@each_family
def test_bad_input(family):
    case = draw(family, 5)
    with pytest.raises(ValueError, match="shape"):
        case.model.fit(case.y[1:], 1)
    with pytest.raises(ValueError, match="infinite"):
        case.model.fit(np.where(case.y == case.y.max(), np.inf, case.y), 1)
    with pytest.raises(ValueError, match="lam"):
        case.model.fit(case.y, np.nan)
    with pytest.raises(ValueError, match="criterion"):
        case.model.fit(case.y, criterion="bic")
    with pytest.raises(ValueError, match="df"):
        case.model.smoother(df=2 * case.y.size)


@pytest.mark.parametrize("name", REGRESSIONS)
@pytest.mark.parametrize("iterative", [False, True])
@drawn
@given(seeds, log_lams)
def test_shuffled_copies_of_rows_equal_weights(name, iterative, seed, log_lam):
    rng, lam = np.random.default_rng(seed), 10**log_lam
    X = design(rng)
    y, counts = rng.normal(size=len(X)), rng.integers(1, 4, len(X))
    rows = rng.permutation(np.repeat(np.arange(len(X)), counts))
    weighted = regress(name, X, False, counts).fit(y, lam)
    assert_close(regress(name, X[rows], iterative).fit(y[rows], lam).fitted, weighted.fitted[rows])
    assert_close(regress(name, 8 * X, iterative, counts).fit(y, 64 * lam).fitted, weighted.fitted)


@pytest.mark.parametrize("family", ["series", "spline", "pspline", "ring", "grid", "graph"])
def test_gaps_equal_zero_weights(family):
    rng = np.random.default_rng(6)
    shape, build, dense = FAMILIES[family](rng)
    y, seen = rng.normal(size=shape), rng.random(shape) < 0.7
    expected = dense(2, seen.ravel().astype(float)) @ y.ravel()
    for gappy in (np.where(seen, y, np.nan), np.ma.array(np.where(seen, y, -9999), mask=~seen)):
        fit = build(None).fit(gappy, 2)
        assert_close(fit.fitted, expected)
    assert_close(fit.smoother @ y.ravel(), expected)
    assert fit.score == pytest.approx(build(seen).fit(y, 2).score)
    assert np.isfinite(fit.stderr).all()
