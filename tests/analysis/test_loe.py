from itertools import combinations

import mpmath
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.sparse.linalg import aslinearoperator

import mfshrink as mf
from mfshrink.analysis.loe import pooling

TINY = np.array([[1.0, 0, 1], [0, 1, 1]])


def design(n, p, seed=0):
    rng = np.random.default_rng(seed)
    return (rng.standard_normal((n, p)) + rng.standard_normal((n, 1))) * rng.uniform(0.2, 2, p)


def gram(X, weights=None, intercept=True):
    w = np.ones(len(X)) if weights is None else weights
    centred = X - intercept * (w @ X) / w.sum()
    return centred.T * w @ centred


def by_definition(G, P, subset):
    """det(I - C S), with C the Schur complement of the penalty."""
    J = list(subset)
    K = np.setdiff1d(np.arange(len(G)), J)
    C = P[np.ix_(J, J)] - P[np.ix_(J, K)] @ np.linalg.pinv(P[np.ix_(K, K)], 1e-11) @ P[np.ix_(K, J)]
    return np.linalg.det(np.eye(len(J)) - C @ np.linalg.inv(G + P)[np.ix_(J, J)])


def penalties(p):
    rng = np.random.default_rng(1)
    root, steps = rng.standard_normal((p + 2, p)), np.diff(np.eye(p), axis=0)
    partly = np.eye(p)
    partly[:3, :3] = steps[:2, :3].T @ steps[:2, :3]
    return {
        "identity": np.ones(p),
        "factors": rng.uniform(0.5, 3, p),
        "some free": np.r_[0, rng.uniform(0.5, 3, p - 1)],
        "general": root.T @ root,
        "differences": steps.T @ steps,
        "partly singular": partly,
    }


@pytest.mark.parametrize(
    ("model", "lam", "first", "third"),
    [
        (lambda: mf.Ridge(TINY, intercept=False), 1, 0.375, 0.5),
        (lambda: mf.Ridge(TINY, intercept=False), 0, 2 / 3, 2 / 3),
        (lambda: mf.Ridge(TINY, intercept=False), -0.5, 1.2, 0.8),
        (lambda: mf.Ridge(TINY, intercept=False), np.inf, 0, 0),
        (lambda: mf.Boosted(mf.Ridge(TINY, intercept=False)), 1, 0.635417, 0.78125),
        (lambda: mf.Boosted(mf.Ridge(TINY, intercept=False)), 0, 1, 1),
        (lambda: mf.GradientFlow(TINY, intercept=False), 1, 0.688304, 0.880974),
        (lambda: mf.GradientFlow(TINY, intercept=False), 1e-6, 1, 1),
        (lambda: mf.PCR(TINY, intercept=False, degree=4), 1, 0.814594, 0.949219),
        (lambda: mf.PCR(TINY, intercept=False), 2, 1, 1),
        (lambda: mf.PCR(TINY, intercept=False), 4, 0, 0),
    ],
)
def test_worked_example(model, lam, first, third):
    A = model().smoother(lam)
    assert_allclose(mf.loe(A), [first, first, third], atol=1e-6)
    assert_allclose([mf.loe(A, [j]).value for j in range(3)], [first, first, third], atol=1e-6)


def test_correlated_penalty():
    A = mf.Ridge(np.eye(2), intercept=False, penalty=[[1, 0.9], [0.9, 1]]).smoother(1)
    assert_allclose([*mf.loe(A).value, mf.loe(A, [0, 1]).value], [0.880878] * 2 + [0.31348], 2e-6)


@pytest.mark.parametrize("shape", [(9, 5), (4, 6)])
@pytest.mark.parametrize("lam", [0.7, -0.01])
def test_is_the_weight_of_the_subsets_that_hold_them(shape, lam):
    X, p = design(*shape), shape[1]
    G, A = gram(X), mf.Ridge(X).smoother(lam)
    subsets = [J for k in range(min(p, shape[0] - 1) + 1) for J in combinations(range(p), k)]
    weights = {J: np.linalg.det(G[np.ix_(J, J)]) * lam ** (p - len(J)) for J in subsets}
    for chosen in [(), (1,), (0, 3), (0, 2, 4), (0, 1, 2, 3, 4)]:
        total = sum(weight for J, weight in weights.items() if set(chosen) <= set(J))
        assert_allclose(mf.loe(A, chosen).value, total / sum(weights.values()), atol=1e-10)
    assert_allclose(mf.loe(A).value.sum() + 1, mf.trace(A).value)


@pytest.mark.parametrize("kind", penalties(6))
@pytest.mark.parametrize("n", [12, 5])
@pytest.mark.parametrize("solved", [False, True])
def test_penalties(kind, n, solved):
    X, penalty, w = design(n, 6), penalties(6)[kind], np.linspace(0.5, 2, n)
    G, P = gram(X, w), 2 * (np.diag(penalty) if penalty.ndim == 1 else penalty)
    A = mf.Ridge(X, penalty=penalty, weights=w).smoother(
        2, method="iterative" if solved else "auto"
    )
    singles = np.array([by_definition(G, P, [j]) for j in range(6)])
    tolerance = 1e-5 if solved else 1e-9
    assert_allclose(mf.loe(A), singles, atol=tolerance)
    assert_allclose(mf.loe(A, predictors=[4, 0]), singles[[4, 0]], atol=tolerance)
    for subset in [(0,), (0, 1), (1, 2, 5), range(6)]:
        assert_allclose(mf.loe(A, subset).value, by_definition(G, P, subset), atol=tolerance)


@pytest.mark.parametrize("shape", [(9, 4), (4, 5)])
@pytest.mark.parametrize("lam", [3, 0.05])
def test_filters_against_their_implied_penalty_in_high_precision(shape, lam):
    X, p = np.round(4 * design(*shape)) / 8, shape[1]
    filters = {
        mf.GradientFlow(X, intercept=False): lambda t: -mpmath.expm1(-t),
        mf.Boosted(mf.Ridge(X, intercept=False), 7): lambda t: 1 - (1 + t) ** -7,
    }
    with mpmath.workdps(400):
        mu, V = mpmath.eigsy(mpmath.matrix((X.T @ X).tolist()))
        mu = [max(value, mpmath.mpf(10) ** -100) for value in mu]
        for model, kept in filters.items():
            q, A = [kept(value / lam) for value in mu], model.smoother(lam)
            prior = V * mpmath.diag([a / (1 - a) / m for a, m in zip(q, mu, strict=True)]) * V.T
            posterior = V * mpmath.diag([a / m for a, m in zip(q, mu, strict=True)]) * V.T
            for k in (1, 2, 3, p):
                ratio = mpmath.det((prior - posterior)[:k, :k]) / mpmath.det(prior[:k, :k])
                assert_allclose(mf.loe(A, range(k)).value, float(ratio), atol=1e-9)
            singles = [float(1 - posterior[j, j] / prior[j, j]) for j in range(p)]
            assert_allclose(mf.loe(A), singles, atol=1e-9)


def test_sharp_filters_do_not_magnify_rounding():
    rotation = np.linalg.qr(design(8, 8))[0]
    X = np.zeros((8, 5))
    X[:4, :2], X[4:, 2:4] = 30 * design(4, 2), 0.01 * design(4, 2, 1)
    for model in (mf.PCR, mf.GradientFlow):
        A = model(rotation @ X, intercept=False).smoother(1)
        assert_allclose(mf.loe(A), [1, 1, 0, 0, 0], atol=2e-3)
        assert_allclose([mf.loe(A, J).value for J in ([0, 1], [0, 2])], [1, 0], atol=2e-3)
    one = mf.PCR(design(9, 4), intercept=False).smoother(n_components=1)
    assert_allclose([*mf.loe(one).value, mf.loe(one, [0, 1]).value], [1, 1, 1, 1, 0], atol=1e-12)


def test_expansions_converge_at_their_orders():
    model = mf.Ridge(design(6, 9), standardize=True)
    for method, lams, order in (("small_lam", (1e-3, 1e-4), 2), ("large_lam", (1e2, 1e3), 3)):
        found = [(mf.loe(A, method=method), mf.loe(A).value) for A in map(model.smoother, lams)]
        errors = [np.abs(rough.value - truth).max() for rough, truth in found]
        assert_allclose(np.log10(errors[0] / errors[1]), order, atol=0.05)


def test_awkward_columns():
    X = design(30, 5)
    reference = mf.loe(mf.Ridge(X, standardize=True).smoother(0.3)).value
    moved = np.column_stack([X * [1e7, 1, 1e-6, 1, 1] + [1.7e9, 1e8, 0, 0, 0], np.full(30, 3.0)])
    for form in (moved, sp.csr_array(moved), aslinearoperator(moved)):
        found = mf.loe(mf.Ridge(form, standardize=True).smoother(0.3))
        assert_allclose(found, np.append(reference, 0), atol=1e-7)
    tiny = mf.loe(mf.Ridge(X).smoother(1e30)).value
    assert_allclose(tiny, gram(X).diagonal() / 1e30)


def test_labels():
    X = pd.DataFrame(design(10, 3), columns=["a", "b", "c"])
    A = mf.Ridge(X).smoother(2)
    every = mf.loe(A)
    assert list(every.value.index) == list(every.stderr.index) == ["a", "b", "c"]
    assert mf.loe(A, predictors=["c", "a"]).value.to_dict() == pytest.approx(
        every.value[["c", "a"]].to_dict()
    )
    assert mf.loe(A, {"a", "c"}).value == pytest.approx(mf.loe(A, [True, False, True]).value)
    assert mf.loe(A, "b").value == pytest.approx(mf.loe(A, 1).value)


@pytest.mark.parametrize(
    ("shape", "lam", "kind"),
    [
        ((400, 300), 50, "identity"),
        ((400, 300), 1e9, "identity"),
        ((400, 300), 1e-3, "identity"),
        ((150, 400), 1, "identity"),
        ((150, 400), 3000, "identity"),
        ((150, 400), 0, "identity"),
        ((900, 280), -2, "identity"),
        ((300, 280), 100, "some free"),
        ((80, 60), 1, "general"),
        ((120, 100), 100, "partly singular"),
    ],
)
def test_probes_cover_the_truth(shape, lam, kind):
    X, penalty = design(*shape), penalties(shape[1])[kind]
    w = np.random.default_rng(0).uniform(0.5, 2, len(X)) * (np.arange(len(X)) % 9 > 0)
    truth = mf.loe(mf.Ridge(X, penalty=penalty, weights=w).smoother(lam)).value
    A = mf.Ridge(X, penalty=penalty, weights=w).smoother(lam, method="iterative")
    found = mf.loe(A, n_probes=64)
    low, high = found.interval
    assert np.mean((low <= truth) & (truth <= high)) >= 0.9
    error = np.linalg.norm(found.value - truth)
    assert 0.5 < error / np.linalg.norm(found.stderr) < 1.5
    assert lam < 0 or (low.min() >= 0 and high.max() <= 1)
    assert np.sqrt(np.mean((mf.loe(A, atol=0.05).value - truth) ** 2)) < 0.05


def test_pooling_helps_and_still_shows_an_aliased_pair(monkeypatch):
    X = sp.random_array((1200, 1500), density=0.01, rng=0, format="csr")
    X = sp.hstack([X, X[:, [0]]], "csr")
    truth = 1 - 0.5 * np.linalg.inv(gram(X.toarray()) + 0.5 * np.eye(1501)).diagonal()
    found = mf.loe(mf.Ridge(X).smoother(0.5), atol=0.02)
    (low, high), error = found.interval, np.sqrt(np.mean((found.value - truth) ** 2))
    monkeypatch.setattr(pooling, "_LEAST_GROUPS", np.inf)
    unpooled = mf.loe(mf.Ridge(X).smoother(0.5), n_probes=found.n_probes).value
    assert error < 0.02 and error < 0.9 * np.sqrt(np.mean((unpooled - truth) ** 2))
    assert 0.7 < error / np.sqrt(np.mean(found.stderr**2)) < 1.3
    assert np.mean((low <= truth) & (truth <= high)) >= 0.92
    assert ((low <= found.value) & (found.value <= high)).all()
    assert_allclose(found.value[[0, -1]], truth[0], atol=0.1)


def test_probes_repeat_and_report_a_miss():
    A = mf.Ridge(design(150, 400)).smoother(1, method="iterative")
    first, again, other = (mf.loe(A, n_probes=8, rng=seed).value for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    with pytest.raises(mf.ConvergenceError, match="max_probes") as caught:
        mf.loe(A, atol=1e-5, max_probes=16)
    assert caught.value.result.shape == (400,)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"subset": [0, 0]}, ValueError, "repeat"),
        ({"subset": [3]}, ValueError, "from 0 to 2"),
        ({"subset": ["a"]}, TypeError, "no labels"),
        ({"subset": [0.5]}, TypeError, "integers"),
        ({"subset": [True]}, ValueError, "mask"),
        ({"subset": [0], "predictors": [0]}, ValueError, "subset"),
        ({"subset": [0], "method": "small_lam"}, ValueError, "single"),
        ({"method": "fast"}, ValueError, "method"),
        ({"atol": 0}, ValueError, "atol"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        mf.loe(mf.Ridge(TINY).smoother(1), **options)


def test_refusals():
    with pytest.raises(TypeError, match="predictors"):
        mf.loe(np.eye(3))
    with pytest.raises(TypeError, match=r"fit\.smoother"):
        mf.loe(mf.Ridge(TINY))
    large = sp.eye_array(5001, format="csr")
    for call in (
        lambda: mf.loe(mf.Ridge(large).smoother(1), method="exact"),
        lambda: mf.loe(mf.GradientFlow(large).smoother(1)),
        lambda: mf.submodels(mf.Ridge(large).smoother(1)),
        lambda: mf.vif(large),
    ):
        with pytest.raises(ValueError, match="up to 5,000"):
            call()
