import pickle
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import mfshrink as mf
from mfshrink.analysis.spectrum.pmf import bernoulli_sum

from_eigenvalues = mf.Spectrum.from_eigenvalues


def by_recursion(chances, one=1.0):
    table = np.array([one])
    for q in chances:
        table = np.append(table * (1 - q), 0) + np.append(0, table * q)
    return table


def binomial_pmf(k, n, p):
    with mpmath.workdps(40):
        return float(mpmath.binomial(n, k) * mpmath.mpf(p) ** k * (1 - mpmath.mpf(p)) ** (n - k))


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(-8, 24), max_size=10))
def test_matches_rational_arithmetic_for_any_sign(sixteenths):
    expected = by_recursion([Fraction(k, 16) for k in sixteenths], Fraction(1)).astype(float)
    N, sizes = from_eigenvalues(np.array(sixteenths) / 16), np.arange(len(expected))
    np.testing.assert_allclose(N.pmf(sizes), expected, atol=1e-12)
    np.testing.assert_allclose(N.cdf(sizes), expected.cumsum(), atol=1e-11)
    np.testing.assert_allclose(N.sf(sizes), 1 - expected.cumsum(), atol=1e-11)
    assert N.var() == pytest.approx(expected @ (sizes - N.mean()) ** 2, abs=1e-9)


def test_the_tiny_ridge_case():
    model = mf.Ridge([[1, 0, 1], [0, 1, 1]], intercept=False)
    plain, signed, ridgeless = mf.spectrum([model.smoother(lam) for lam in (1, -0.5, 0)])
    np.testing.assert_allclose(plain.pmf(range(4)), np.array([1, 4, 3, 0]) / 8)
    np.testing.assert_allclose(signed.pmf(range(4)), [0.2, -1.6, 2.4, 0])
    assert (signed.signed, signed.mean(), ridgeless.pmf(2)) == (True, pytest.approx(3.2), 1)
    assert signed.var() < 0
    assert "signed" in signed.summary()
    with pytest.raises(ValueError, match="negative"):
        signed.ppf(0.5)


def test_the_gamma_spectrum_under_ridge():
    mu = stats.gamma.ppf(np.arange(1, 101) / 101, 0.1)
    mu *= 100 / mu.sum()

    def ridge(lam):
        return from_eigenvalues(mu / (mu + lam))

    lam = optimize.brentq(lambda lam: ridge(lam).mean() - 40, 1e-3, 1)
    assert (lam, ridge(lam).var()) == pytest.approx((0.036586, 5.922110), abs=1e-6)
    means = [ridge(k / 14.371704).mean() for k in (100, 1000)]
    assert means == pytest.approx([7.491780, 1.286270], abs=1e-6)


@pytest.mark.parametrize("size", [65, 3000, 100_000])
def test_tails_keep_their_relative_accuracy(size):
    N, reference = from_eigenvalues(np.full(size, 0.3)), stats.binom(size, 0.3)
    levels = np.array([1e-30, 1e-24, 1e-9, 0.025, 0.5])
    np.testing.assert_array_equal(N.ppf(levels[2:]), reference.ppf(levels[2:]))
    for level in levels:
        k = int(N.isf(level))
        assert reference.sf(k) <= level < reference.sf(k - 1)
        assert N.sf(k - 1) == pytest.approx(reference.sf(k - 1), rel=1e-9, abs=0)
        for at in (k, int(N.ppf(level))):
            assert N.pmf(at) == pytest.approx(binomial_pmf(at, size, 0.3), rel=1e-9, abs=0)


@pytest.mark.parametrize("power", [1, 8, 60])
def test_the_compiled_tree_matches_the_recursion(power, monkeypatch):
    monkeypatch.setattr("mfshrink.analysis.spectrum.pmf._COMPILE_FROM", 1000)
    chances = np.random.default_rng(power).random(4321) ** power
    chances[::100], chances[1::100] = 1, 0
    expected = by_recursion(chances)
    sizes = np.flatnonzero(expected > 1e-30)
    np.testing.assert_allclose(from_eigenvalues(chances).pmf(sizes), expected[sizes], rtol=1e-9)


def test_counts_and_complements():
    rests, counts = np.array([1e-20, 0.25, 0.9]), np.array([3, 5, 2])
    start, table = bernoulli_sum(1 - rests, counts, rests)
    assert start == 0
    np.testing.assert_allclose(table, by_recursion(np.repeat(rests, counts))[::-1], rtol=1e-13)


def test_behaves_as_a_frozen_scipy_distribution():
    N, reference = pickle.loads(pickle.dumps(from_eigenvalues([0.4] * 12))), stats.binom(12, 0.4)
    points = np.array([[-np.inf, -1, 0, 2.5], [7, 12, 13, np.nan]])
    for name in ("pmf", "cdf", "sf", "logpmf", "logcdf", "logsf"):
        np.testing.assert_allclose(
            getattr(N, name)(points), getattr(reference, name)(points), atol=1e-12
        )
    levels = [-0.1, 0, 1e-9, 0.3, 1, 1.1]
    np.testing.assert_array_equal(N.ppf(levels), reference.ppf(levels))
    np.testing.assert_array_equal(N.isf(levels), reference.isf(levels))
    np.testing.assert_allclose(N.stats("mvsk"), reference.stats("mvsk"))
    for name in ("median", "std", "entropy", "support"):
        np.testing.assert_allclose(getattr(N, name)(), getattr(reference, name)())
    assert N.interval(0.9) == reference.interval(0.9)
    assert N.moment(3) == pytest.approx(reference.moment(3))
    assert N.rvs(4000, 0).mean() == pytest.approx(4.8, abs=4 * N.std() / 4000**0.5)
    assert "2 to 8" in N.summary()


def test_approximations_and_their_errors():
    small = np.linspace(0, 0.01, 500)
    sizes = np.arange(510)
    cases = [
        (np.append(small, [1, 1]), "poisson", stats.poisson.pmf(sizes - 2, 2.5)),
        (1 - small, "poisson", stats.poisson.pmf(500 - sizes, 2.5)),
        (np.full(400, 0.5), "normal", np.diff(stats.norm.cdf(np.arange(511) - 0.5, 200, 10))),
    ]
    for chances, method, expected in cases:
        N, exact = from_eigenvalues(chances, method=method), from_eigenvalues(chances)
        np.testing.assert_allclose(N.pmf(sizes), expected, atol=1e-12)
        assert N.error == pytest.approx(np.abs(expected - exact.pmf(sizes)).sum() / 2, rel=1e-6)


def test_declared_unit_eigenvalues_shift_the_distribution():
    N = from_eigenvalues([1 - 1e-7, 1 + 1e-7, 0.5], n_unit=2)
    assert (N.support(), N.pmf(1), N.pmf(2)) == ((2, 3), 0, 0.5)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([0.5, np.nan], {}, "finite"),
        ([[0.5]], {}, "1 axis"),
        ([0.5], {"n_unit": 1}, "only 0"),
        ([0.5], {"method": "lanczos"}, "method"),
        ([1.5], {"method": "normal"}, "negative"),
        ([5.0] * 500, {}, "overflow"),
    ],
)
def test_bad_input(values, options, message):
    with pytest.raises(ValueError, match=message):
        from_eigenvalues(values, **options)
