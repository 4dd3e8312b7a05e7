"""Iterating on sparse designs whose columns differ widely in length, or are aliased."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import mfshrink as mf
from routes import Routed
from scaling.differential import problem as differential_problem


def routed(model, X, **options):
    """Iterate on a sparse X, and decompose its dense copy."""
    return Routed(model(X, **options), "iterative" if sp.issparse(X) else "direct")


def one_hot(rng, n, levels):
    return sp.eye_array(levels, format="csr")[rng.integers(levels, size=n)]


def with_columns(*columns, n=1200, levels=300):
    rng = np.random.default_rng(0)
    codes = one_hot(rng, n, levels)
    y = codes @ rng.standard_normal(levels) + rng.standard_normal(n)
    return sp.hstack([codes, np.column_stack(columns)], "csr"), y


def two_scales(scale):
    rng = np.random.default_rng(0)
    amounts = sp.csr_array(rng.random((1500, 300)) * (rng.random((1500, 300)) < 0.03))
    codes = one_hot(rng, 1500, 150)
    y = amounts @ rng.standard_normal(300) + 2 * codes @ rng.standard_normal(150)
    return sp.hstack([scale * amounts, codes], "csr"), y + rng.standard_normal(1500)


@pytest.mark.parametrize("scale", [30, 1e4])
@pytest.mark.parametrize(
    ("model", "criterion"),
    [(mf.Ridge, "gcv"), (mf.Ridge, "reml"), (mf.Ridge, "loo"), (mf.GradientFlow, "gcv")],
)
def test_the_search_passes_a_plateau_to_the_lighter_columns(model, criterion, scale):
    X, y = two_scales(scale)
    exact = routed(model, X.toarray())
    # By leave-one-out, the direct route may choose lam.
    search = (
        partial(model(X).fit, method="iterative") if criterion == "loo" else routed(model, X).fit
    )
    found, best = search(y, criterion=criterion), exact.fit(y, criterion=criterion)
    assert exact.fit(y, found.lam, criterion=criterion).score <= 1.01 * best.score


def test_a_df_beyond_the_plateau():
    X, y = two_scales(1e4)
    lam = routed(mf.Ridge, X).fit(y, df=380).lam
    assert routed(mf.Ridge, X.toarray()).fit(y, lam).df.value == pytest.approx(380, rel=0.02)


@pytest.mark.parametrize("top", [6, 10])
def test_scores_along_a_path_beside_unix_times(top):
    X, y = with_columns(1.7e9 + np.random.default_rng(1).uniform(0, 3e7, 1200))
    lams = np.logspace(-3, top, top + 4)
    found, exact = (routed(mf.Ridge, design).path(y, lams).score for design in (X, X.toarray()))
    assert_allclose(found, exact, rtol=0.03)


def test_the_noise_of_a_wide_design_with_one_heavy_column():
    rng = np.random.default_rng(0)
    X = sp.hstack([*(one_hot(rng, 400, 500) for _ in range(3)), rng.lognormal(10, 1, (400, 1))])
    y = rng.standard_normal(400)
    found = [routed(mf.Ridge, X).fit(y, 0.01, rng=seed).noise_var for seed in range(4)]
    assert_allclose(found, routed(mf.Ridge, X.toarray()).fit(y, 0.01).noise_var, rtol=0.035)


@pytest.mark.parametrize("repeats", [0, 60])
def test_the_score_of_a_wide_design_with_one_heavy_column_at_lam_zero(repeats):
    rng = np.random.default_rng(0)
    X = sp.hstack([*(one_hot(rng, 300, 500) for _ in range(3)), rng.lognormal(10, 1, (300, 1))])
    X, y = X.tocsr()[np.r_[:300, :repeats]], rng.standard_normal(300 + repeats)
    found, exact = (routed(mf.Ridge, design).fit(y, 0).score for design in (X, X.toarray()))
    assert found == pytest.approx(exact, rel=0.06)


START = 1.7e9 + np.random.default_rng(1).uniform(0, 3e7, 1200)


@pytest.mark.parametrize("model", [mf.Ridge, mf.GradientFlow])
def test_a_response_that_follows_unix_times(model):
    X, y = with_columns(START)
    found, exact = routed(model, X).fit(y + START), routed(model, X.toarray()).fit(y)
    assert found.lam == pytest.approx(exact.lam, rel=0.2)
    assert found.noise_var == pytest.approx(exact.noise_var, rel=0.05)


@pytest.mark.parametrize("lam", [0, 1e-3])
def test_a_solve_beside_unix_times_is_right_or_refused(lam):
    X, y = with_columns(START)
    try:
        found = routed(mf.Ridge, X).fit(100 * y + START, lam)
    except mf.ConvergenceError as error:
        found = error.result
        assert found.solve.error > 1e-6
    else:
        assert_allclose(
            found.residuals, routed(mf.Ridge, X.toarray()).fit(100 * y, lam).residuals, atol=0.1
        )


def test_signal_in_the_difference_of_two_times():
    duration = np.random.default_rng(2).uniform(0, 3600, 1200)
    X, y = with_columns(START, START + duration)
    found, exact = (
        routed(mf.Ridge, design).fit(y + duration / 300, 1.0) for design in (X, X.toarray())
    )
    assert found.noise_var == pytest.approx(exact.noise_var, rel=0.03)


@pytest.mark.parametrize("model", [mf.Ridge, mf.GradientFlow])
def test_the_search_finds_signal_in_the_difference_of_nearly_equal_columns(model):
    price, margin = np.random.default_rng(2).standard_normal((2, 1200))
    X, y = with_columns(price, price + 1e-3 * margin)
    exact, y = routed(model, X.toarray()), y + 3 * margin
    assert exact.fit(y, routed(model, X).fit(y).lam).score <= 1.01 * exact.fit(y).score


def test_the_null_space_is_no_part_of_df_at_lam_zero():
    rng = np.random.default_rng(0)
    nested = np.arange(1200) % 600
    X = sp.hstack([sp.eye_array(600, format="csr")[nested // k] for k in (2, 4)], "csr")
    y = rng.standard_normal(1200)
    found, exact = (routed(mf.Ridge, design).fit(y, 0).score for design in (X, X.toarray()))
    assert found == pytest.approx(exact, rel=0.04)


def test_a_general_penalty_beside_unix_times():
    X, y = with_columns(START, levels=1100)
    steps = sp.diags_array([1.0, -1.0], offsets=[0, 1], shape=(1100, 1101))
    penalty = (steps.T @ steps).tocsr()
    D = X.toarray() - X.mean(axis=0)
    scale = 1 / np.sqrt((D**2).sum(axis=0) + 1)
    system = (D.T @ D + penalty.toarray()) * np.outer(scale, scale)
    exact = scale * np.linalg.solve(system, scale * (D.T @ y))
    assert_allclose(routed(mf.Ridge, X, penalty=penalty).fit(y, 1.0).coef, exact, atol=1e-5)


def aliased(levels=300):
    a, b = np.random.default_rng(1).normal(0, 10, (2, 1200))
    return with_columns(a, b, a + b, levels=levels)


def test_standard_errors_of_rows_that_break_an_alias():
    X, y = aliased()
    new = X[:400].toarray()
    new[:, -1] = 0
    found, exact = (
        routed(mf.Ridge, design).fit(y, 1.0).predict(new, return_stderr=True)[1]
        for design in (X, X.toarray())
    )
    assert_allclose(found, exact, rtol=0.25)


def test_expression_of_aliased_columns():
    assert_allclose(
        mf.loe(routed(mf.Ridge, aliased()[0]).smoother(1.0)).value[-3:], 2 / 3, atol=0.01
    )


def test_coefficients_of_aliased_columns_beside_an_unpenalised_one():
    a, b = np.random.default_rng(1).normal(0, 1e3, (2, 1200))
    X, y = with_columns(a, 3 * b, a + b)
    factors = np.r_[0, np.ones(302)]
    found, exact = (
        routed(mf.Ridge, D, penalty=factors).fit(y + a, 0.1).coef for D in (X, X.toarray())
    )
    assert np.linalg.norm(found - exact) <= 2e-6 * np.linalg.norm(exact)


@pytest.mark.parametrize("levels", [5, 80])
def test_an_unpenalised_category_with_every_level_is_refused(levels):
    X, y = with_columns(*one_hot(np.random.default_rng(1), 1200, levels).toarray().T)
    factors = np.r_[np.ones(300), np.zeros(levels)]
    with pytest.raises(ValueError, match="directions free"):
        routed(mf.Ridge, X, penalty=factors).fit(y, 1.0)
    assert routed(mf.Ridge, X[:, :-1], penalty=factors[:-1]).fit(
        y, np.inf
    ).df.value == pytest.approx(levels)


def test_hard_jobs_of_middling_size_are_decomposed():
    X, y = aliased(levels=1000)
    assert mf.Ridge(X).fit(y, 1.0).method.startswith("iterative")
    X = X @ sp.diags_array(10 ** np.random.default_rng(2).uniform(-2, 2, X.shape[1]))

    def results(design):
        ridgeless, flow = mf.Ridge(design).fit(y, 0), mf.GradientFlow(design)
        many = mf.Ridge(design).fit(np.outer(y, np.arange(1, 102)))
        leverages = mf.leverage(flow.smoother(1.0)).value
        chosen = flow.fit(y, criterion="loo").lam
        return ridgeless.fitted, ridgeless.df.value, many.lam, leverages, chosen

    for found, exact in zip(results(X), results(X.toarray()), strict=True):
        assert_allclose(found, exact, rtol=1e-5, atol=1e-7)


def test_a_short_direction_is_found_under_the_range_of_lam():
    case, lam = differential_problem(330), 2e-8
    fitted = case.model().fit(case.y, lam, method="iterative").fitted
    error = np.linalg.norm(fitted - case.dense.fitted(lam))
    assert error < 1e-6 * np.linalg.norm(case.y - case.y.mean())


@pytest.mark.parametrize("unit", [1e6, 1e9])
def test_a_time_in_fine_units_leaves_a_wide_designs_prediction_errors_alone(unit):
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((43, 100)), rng.standard_normal(40)
    X[:, 0] = unit * rng.uniform(1.7e9, 1.73e9, 43)
    found = mf.Ridge(X[:40]).fit(y, 10).predict(X[40:], return_stderr=True)[1]
    X[:, 0] /= 1e7 * unit  # so long a column is as good as unpenalised
    free = mf.Ridge(X[:40], penalty=np.arange(100) > 0).fit(y, 10)
    assert_allclose(found, free.predict(X[40:], return_stderr=True)[1], rtol=1e-6)
