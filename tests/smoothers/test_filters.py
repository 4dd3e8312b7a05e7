"""The scalar filters, against high precision and the published values."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

from mfshrink.engines.smoothers.filters import FLOW, RIDGE, SHARP, Bernstein, Twicing, transition
from mfshrink.engines.smoothers.mixture import mixture


def binomial_below_half(degree, q, rest):
    terms = (mpmath.binomial(degree, j) * q**j * rest ** (degree - j) for j in range(degree // 2))
    return mpmath.fsum(terms)


DROPPED = {
    FLOW: lambda t: mpmath.exp(-t),
    Twicing(2).of(RIDGE): lambda t: (1 + t) ** -2,
    Twicing(1000).of(RIDGE): lambda t: (1 + t) ** -1000,
    Twicing(7).of(FLOW): lambda t: mpmath.exp(-7 * t),
    Bernstein(2).of(RIDGE): lambda t: (1 + t) ** -2,
    Bernstein(40).of(RIDGE): lambda t: binomial_below_half(40, t / (1 + t), 1 / (1 + t)),
}


@pytest.mark.parametrize("shrink", DROPPED, ids=str)
def test_both_tails_keep_their_relative_accuracy(shrink):
    t = np.array([1e-12, 1e-3, 0.4, 1, 3, 1e3, 1e20])
    with mpmath.workdps(400):
        exact = [DROPPED[shrink](mpmath.mpf(value)) for value in t]
        rows = [[float(f(d)) for d in exact] for f in (lambda d: 1 - d, lambda d: d, mpmath.log)]
    assert_allclose(shrink.kept(3 * t, 3.0), rows[0], rtol=1e-11)
    assert_allclose(shrink.dropped(3 * t, 3.0), rows[1], rtol=1e-11, atol=1e-300)
    assert_allclose(shrink.log_dropped(3 * t, 3.0), rows[2], rtol=1e-9, atol=1e-15)


@pytest.mark.parametrize("shrink", [*DROPPED, SHARP], ids=str)
def test_limits(shrink):
    mu = np.array([0, 2, np.inf])
    assert_allclose(shrink.kept(mu, 0.0), [0, 1, 1])
    assert_allclose(shrink.kept(mu, np.inf), [0, 0, 1])
    assert_allclose(shrink.dropped(mu, np.inf), [1, 1, 0])


def test_gain_at_zero_is_the_limit():
    assert_allclose(
        [f.gain(np.zeros(1), 4.0)[0] for f in DROPPED], np.array([1, 2, 1000, 7, 2, 0]) / 4
    )


def test_transition_brackets_the_step():
    assert_allclose(transition(FLOW, 0.1), [-np.log(0.9), np.log(10)], rtol=1e-3)


def test_bernstein_counts_the_tie_in_full_and_extends_beyond_the_unit_interval():
    q = np.array([0.5, -0.1, 1.15])
    with mpmath.workdps(60):
        exact = [float(1 - binomial_below_half(40, mpmath.mpf(x), 1 - mpmath.mpf(x))) for x in q]
    assert_allclose(Bernstein(40).kept(q, 1 - q), exact, atol=1e-14)
    assert_allclose(exact[0], 0.5 + stats.binom.pmf(20, 40, 0.5) / 2)


def test_gamma_spectrum():
    mu = stats.gamma.ppf(np.arange(1, 101) / 101, 0.1)
    mu *= 100 / mu.sum()

    def moments(shrink, lam):
        return shrink.kept(mu, lam).sum(), shrink.kept(mu, lam) @ shrink.dropped(mu, lam)

    ridge, flow = (
        optimize.brentq(lambda lam, f=f: moments(f, lam)[0] - 40, 1e-4, 1, xtol=1e-14)
        for f in (RIDGE, FLOW)
    )
    assert_allclose([ridge, moments(RIDGE, ridge)[1]], [0.036586, 5.922110], atol=1e-6)
    assert_allclose([1 / flow, moments(FLOW, flow)[1]], [14.371704, 4.034690], atol=1e-6)
    assert_allclose(
        [moments(RIDGE, k * flow)[0] for k in (100, 1000)], [7.491780, 1.286270], atol=1e-6
    )
    assert_allclose(moments(Bernstein(40).of(RIDGE), 0.0457), [39.783684, 1.078350], atol=1e-6)
    assert_allclose(moments(Bernstein(100).of(RIDGE), 0.0457), [39.619409, 0.684224], atol=1e-6)


@pytest.mark.parametrize("rounds", [2, 13, 10**6])
@pytest.mark.parametrize("power", [1, 2])
def test_a_mixture_is_within_its_stated_error(rounds, power):
    shrink, t = Twicing(rounds).of(RIDGE), np.geomspace(1e-14, 1e7, 5000)
    mix = mixture(shrink, power)
    mixed, q = RIDGE.kept(t[:, None], mix.ratios) @ mix.weights, RIDGE.kept(t, mix.ratios[-1])
    assert mix.error < 2e-5
    assert (np.abs(mixed - shrink.kept(t, 1.0) ** power) <= 1.1 * mix.error * q).all()
