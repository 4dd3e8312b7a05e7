"""The choice of several lams, on the designs that trouble optimisers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import mfshrink as mf
from additive_reference import Dense, indicators, roughness, splines
from mfshrink import terms

ROUTES = ["direct", "iterative"]


@pytest.mark.parametrize("levels", [2, 6, 700])
def test_a_balanced_factor_has_the_analysis_of_variance_and_its_interval(levels):
    rng, size = np.random.default_rng(levels), 3000 // levels
    y = 3 * rng.normal(size=(levels, 1)) + rng.normal(size=(levels, size))
    fit = mf.Additive({"g": np.arange(y.size) // size}, [terms.factor("g")]).fit(y.ravel())
    within, means = y.var(axis=1, ddof=1).mean(), y.mean(axis=1).var(ddof=1)
    variance, quantiles = fit.terms["g"].variance, stats.chi2(levels - 1).ppf([0.975, 0.025])
    assert_allclose([fit.noise_var, variance.value], [within, means - within / size], rtol=1e-4)
    assert_allclose(variance.interval, means * (levels - 1) / quantiles - within / size, rtol=0.02)


@pytest.mark.parametrize("method", ROUTES)
def test_a_term_without_signal_ends_at_infinity_in_a_few_rounds(method):
    rng, g, x = np.random.default_rng(3), np.arange(400) // 10, np.tile(np.arange(10.0), 40)
    noise = rng.normal(size=(40, 10))
    noise += noise.mean() - noise.mean(axis=0) - noise.mean(axis=1, keepdims=True)
    table = {"g": g, "x": x, "one": np.zeros(400, int), "flat": np.full(400, 7.0)}
    asked = [terms.factor("g"), terms.smooth("x"), terms.factor("one"), terms.smooth("flat")]
    fit = mf.Additive(table, asked).fit(2 * x + noise.ravel(), method=method)
    assert set(fit.lam.values()) == {np.inf}
    assert fit.at_boundary and fit.df.value == 2 and fit.terms["g"].variance == 0
    assert 0 < fit.terms["g"].variance.interval[1] < 0.2
    assert_allclose(fit.fitted, 2 * x, atol=1e-5)
    assert fit._problem.shares[0].optimum.rounds <= 6


@pytest.mark.parametrize("method", ROUTES)
def test_nested_and_identical_factors(method):
    rng = np.random.default_rng(4)
    pupil = rng.integers(60, size=300)
    table = {"class": pupil, "same": -pupil, "school": pupil // 5, "half": pupil // 30}
    y = rng.normal(size=60)[pupil] + 2 * rng.normal(size=12)[pupil // 5] + rng.normal(size=300)
    fit = mf.Additive(table, list(map(terms.factor, table))).fit(y, method=method)
    once = mf.Additive(table, list(map(terms.factor, ["class", "school", "half"]))).fit(y)
    both = fit.terms["class"].variance + fit.terms["same"].variance
    assert both == pytest.approx(once.terms["class"].variance.value, rel=0.03)
    assert_allclose(fit.fitted, once.fitted, atol=1e-4 if method == "direct" else 0.03)


@pytest.mark.parametrize("seed", range(12))
def test_random_models_reach_the_least_of_the_dense_criterion(seed):
    rng, n = np.random.default_rng(seed), 70
    table, asked, parts, y = {}, [], [], rng.normal(size=n)
    for name in "abc":
        strength = rng.choice([0, 0.3, 30])
        if rng.random() < 0.5:
            table[name] = codes = rng.integers(count := rng.choice([2, 5, 40]), size=n)
            asked.append(terms.factor(name))
            parts.append((indicators(codes), [np.eye(len(set(codes)))]))
            y += strength * rng.normal(size=count)[codes]
        else:
            table[name] = x = rng.random(n) ** rng.choice([1, 3])
            asked.append(terms.smooth(name, n_knots=9))
            parts.append((splines(x, 9), [roughness(11)]))
            y += strength * np.sin(rng.uniform(1, 12) * x)
    dense, lams = Dense(parts), np.minimum(list(mf.Additive(table, asked).fit(y).lam.values()), 1e8)
    assert dense.reml(y, lams) - dense.reml(y, dense.best(y, lams)) < 1e-3


def test_fifty_terms():
    rng, n = np.random.default_rng(5), 1500
    table = {f"f{i}": rng.integers(8, size=n) for i in range(50)}
    y = sum(i % 2 * rng.normal(size=8)[codes] for i, codes in enumerate(table.values()))
    fit = mf.Additive(table, list(map(terms.factor, table))).fit(y + rng.normal(size=n))
    variances = np.array([term.variance.value for term in fit.terms.values()])
    assert variances[::2].max() < 0.03 and 0.7 < variances[1::2].mean() < 1.3
    assert np.isinf(list(fit.lam.values())).sum() > 8


@pytest.mark.parametrize("method", ROUTES)
@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_no_noise_no_signal_and_any_scale(table, method, scale):
    model = mf.Additive(table, [terms.factor("h"), terms.smooth("x")])
    exact = scale * np.sin(table.h)
    assert_allclose(model.fit(exact, method=method).fitted, exact, atol=1e-5 * scale)
    assert set(model.fit(0 * exact + scale, method=method).lam.values()) == {np.inf}
    assert model.fit(scale * table.y, method=method).lam == pytest.approx(
        model.fit(table.y, method=method).lam, rel=1e-3
    )


def test_bands_of_terms_cover():
    rng, n, covered = np.random.default_rng(6), 300, []
    table = {"x": rng.random(n), "z": rng.random(n), "g": rng.integers(10, size=n)}
    truths = {"x": np.sin(7 * table["x"]), "z": np.exp(2 * table["z"]) / 3}
    model = mf.Additive(table, [terms.smooth("x"), terms.smooth("z"), terms.factor("g")])
    noise = rng.normal(size=(n, 40)) / 2 + rng.normal(size=(10, 40))[table["g"]]
    fit = model.fit(sum(truths.values())[:, None] + noise, per_target=True)
    for name, truth in truths.items():
        effect, error = fit.terms[name].effect(return_stderr=True)
        covered.append(np.mean(np.abs(effect - (truth - truth.mean())[:, None]) < 1.96 * error))
    assert min(covered) > 0.92 and max(covered) < 0.98


def test_large_factors_that_meet_few_levels_of_the_core():
    rng, counts = np.random.default_rng(7), {"core": 50, "a": 300, "b": 250}
    table = {name: rng.integers(count, size=2000) for name, count in counts.items()}
    y = rng.normal(size=2000) + sum(rng.normal(size=300)[codes] for codes in table.values())
    exact, probed = (
        mf.Additive(table, list(map(terms.factor, table))).fit(y, method=m) for m in ROUTES
    )
    assert probed.lam == pytest.approx(exact.lam, rel=0.03)
    assert_allclose(probed.model.fit(y, exact.lam, method="iterative").coef, exact.coef, atol=1e-5)
