"""A slice of the differential tester, and checks of the tester itself."""

from contextlib import suppress

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mfshrink as mf
from mfshrink.errors import RouteLimit
from mfshrink.structures.additive import routes
from reference import boosted, differences, score
from scaling.differential import check, designs, problem
from scaling.differential.checks import CHECKS
from scaling.differential.dense import Dense, Filter, split_root

# Quick problems of every family, criterion and route.
SLICE = [2, 4, 10, 13, 15, 18, 23, 27, 29, 33, 38, 48, 52, 57, 59, 60, 65, 66, 79, 82, 85, 100, 148]
SLICE += [100_002, 100_003, 100_004, 100_005, 100_007, 100_008]
SLICE += [200_000, 200_001, 200_041]
# Each of these once missed.
MISSED = [
    (7, "auto", "df"),  # free columns: a rough solve stopped on its Ritz values
    (62, "iterative", "df"),  # the same under a general penalty
    (104, "iterative", "df"),  # eigenvalues under the usual range of lam
    (104, "iterative", "coef_stderr"),
    (132, "iterative", "search"),  # rounding in the reduced basis, near interpolation
    (160, "auto", "search"),  # a boosted series, very near interpolation
    (162, "direct", "fit"),  # a wide X with times, under a general penalty
    (243, "direct", "stderr"),  # rows of weight 0 beside a column of times
    (432, "iterative", "search"),  # a steep filter leaves leverages within rounding of 1
    (588, "auto", "search"),  # the same, in a mixture of ridge filters
    (2193, "iterative", "search"),  # Lanczos changes its view after it has covered a range
    (2242, "iterative", "search"),  # aliased columns, hidden from the probes of a score
    (2431, "iterative", "df"),  # aliased factors, which a Laplacian holds only weakly
    (2666, "iterative", "coef_stderr"),  # columns that lam swamps
    (3067, "iterative", "search"),  # a view that no measured lam has started
    (3883, "iterative", "search"),  # a steep filter all but interpolates before PRESS has settled
    (4017, "auto", "search"),  # a wide design's weak directions hold a trace of the intercept
    (4135, "iterative", "search"),  # levels with one row, whose leverage is within rounding of 1
    (4301, "iterative", "search"),  # a log determinant after a search over 13 decades
    (3932, "auto", "search"),  # a gap beside points that nearly tie
    (41_513, "auto", "loe"),  # times beside a free direction of the penalty
    (43_390, "auto", "fit"),  # times under a Laplacian, which the reference must keep apart
    (43_823, "auto", "search"),  # a boosted spline whose leverages are 1 but for rounding
    (6799, "iterative", "spectrum"),  # near copies, at a lam under the usual range
    (212_320, "auto", "fit"),  # a trend's first bend, under growth
    (113_982, "auto", "family_search"),  # counts so precise that the dual cannot resolve lam
    (262, "iterative", "family_search"),  # a better minimum far above the typical lam
    (658, "direct", "family_search"),  # a lower one, which the working problem understates
    (3199, "iterative", "family_search"),  # three probes agree with the first lam by chance
    (7032, "auto", "family_search"),  # a working problem overrates the fit to an unlikely event
    (7101, "iterative", "family_search"),  # a start hides its error at a tiny lam
    (7203, "auto", "family_search"),  # so many trials that lam lies under the usual range
    (8832, "auto", "family_search"),  # a working problem promises more than the deviance
    (74_618, "auto", "family_search"),  # a leap from the first minimum to a worse one
    (75_122, "auto", "family_search"),
    (77_428, "auto", "family_search"),  # a minimum that the first scan shows as a shoulder
    (7523, "iterative", "family_search"),
    (100_026, "direct", "search"),  # groups whose signal lies between near copies
    (100_118, "direct", "search"),  # times in a group: the best lam is far under the typical one
    (100_166, "direct", "search"),  # and far over it
    (100_244, "direct", "search"),  # a minimum that only a scan along one lam finds
    (103_037, "iterative", "search"),  # one that only the nineteenth start finds
    (118_093, "direct", "search"),  # minima that lie between two others
    (119_456, "direct", "search"),
    (122_233, "direct", "search"),  # a lower one along the lam of slopes
    (123_372, "direct", "search"),  # and of a group
    (115_986, "direct", "search"),  # one that is lower only once the other lams follow
    (141_414, "direct", "search"),
    (142_821, "direct", "search"),  # nested factors: a step is uphill in the logs of the lams
    (160_510, "direct", "search"),  # one along all the lams together
    (137_790, "direct", "search"),  # a weak group whose signal another holds better
    (137_414, "direct", "search"),  # a false one at interpolation, where rounding hides times
    (154_993, "direct", "search"),
    (137_911, "direct", "search"),  # a true one there, beside exact copies
    (103_234, "iterative", "fit"),  # times that are most of their group
    (116_219, "direct", "fit"),  # a dual route with an empty core
    (112_123, "iterative", "search"),  # totals beside their parts
]


@pytest.mark.parametrize("seed", SLICE)
def test_nothing_is_missed(seed):
    assert check(problem(seed)).findings == []


@pytest.mark.parametrize("seed", SLICE[::3])
def test_other_families_are_not_missed(seed):
    assert check(problem(seed), ["family"]).findings == []


@pytest.mark.parametrize(("seed", "method", "name"), MISSED)
def test_earlier_misses(seed, method, name):
    case = problem(seed)
    case.method = method
    assert check(case, [name], max_iter=None).findings == []


@pytest.mark.parametrize("seed", [103_154, 112_007])
def test_a_minimum_that_iteration_cannot_judge_is_not_passed_over(seed):
    verdicts = [finding[0] for finding in check(problem(seed), ["search"]).findings]
    assert verdicts in ([], ["refusal"])


@pytest.mark.parametrize("seed", [104_049, 104_071, 104_139, 104_170, 111_436, 115_735, 116_156])
def test_close_times_on_the_exact_routes_of_larger_models(seed, monkeypatch):
    monkeypatch.setattr(designs, "MEAN_WAIT", 10)
    monkeypatch.setattr(routes, "WHOLE_CORE", 0)
    case = problem(seed)
    case.method = "direct"
    assert check(case).findings == []


@pytest.mark.parametrize(
    "seed",
    [
        3287,  # an operator whose sketched rows are all lost to centring
        3159,  # leave-one-out error at interpolation, under a Laplacian
        *(12_022, 12_570, 13_217),  # the same, for rows that strong directions alone fit
        *(10_970, 11_403, 11_879, 12_917),  # a penalty, on columns 13 digits apart
        *(12_877, 13_209),  # leave-one-out error dips where the largest residual changes sign
        *(3187, 11_230, 11_456, 11_967, 12_651),  # a wide design with some far longer columns
    ],
)
def test_close_times_under_one_penalty(seed, monkeypatch):
    monkeypatch.setattr(designs, "MEAN_WAIT", 10)
    case = problem(seed)
    case.method = "auto"
    assert check(case).findings == []


@pytest.mark.parametrize("lam", [0, 1e-12, 1e-10, 1e-8])
def test_a_level_with_one_row_is_not_left_out_of_the_leave_one_out_error(lam):
    case = problem(4135)
    with suppress(RouteLimit):
        fit = case.model().fit(case.y, lam, criterion="loo", method="iterative")
        assert fit.score == pytest.approx(case.dense.score("loo", lam), rel=0.01)
        return
    assert lam < 1e-10


def test_a_search_does_not_give_way_to_a_direct_route_that_turns_it_down():
    case = problem(51_559)
    with pytest.raises(mf.ConvergenceError, match="all but interpolates"):
        case.model().fit(case.y, criterion="gcv")


@pytest.mark.parametrize("seed", [781, 875])
def test_a_named_criterion_is_minimised_among_the_nearly_tied_points_of_a_spline(seed):
    case = problem(seed)
    lam = case.model().fit(case.y, criterion="gcv").lam
    assert case.dense.score("gcv", lam) <= 1.01 * case.dense.best("gcv")[1]


def test_a_wrong_model_is_caught_by_every_check():
    case = problem(0)
    X = np.random.default_rng(0).standard_normal((60, 20))
    case.X, case.units, case.y = X, np.ones(20), X.sum(axis=1) + np.cos(np.arange(60))
    case.dense = Dense(X, np.empty((20, 0)), np.eye(20), np.ones(60), case.y, Filter())
    case.lam, case.method, case.criterion, case.family = 30.0, "direct", "gcv", "ridge"
    case.model = lambda: mf.Ridge(X, intercept=False)
    assert check(case).findings == []
    case.model = lambda: mf.Ridge(10 * X, intercept=False)
    found = check(case, CHECKS).findings
    assert [finding[:2] for finding in found] == [("miss", name) for name in CHECKS]


@pytest.mark.parametrize("criterion", ["gcv", "reml", "aicc", "loo"])
def test_the_reference_agrees_with_the_definitions(criterion):
    rng, D = np.random.default_rng(0), differences((5, 6), 2)
    y, w = rng.standard_normal(30), rng.uniform(0.5, 2, 30) * (np.arange(30) % 7 > 0)
    dense = Dense(None, *split_root(D), w, y, Filter("boosting", 3))
    A = boosted(np.linalg.solve(np.diag(w) + 4 * D.T @ D, np.diag(w)), 3)
    assert dense.score(criterion, 4.0) == pytest.approx(score(criterion, A, y, w, 4))
    assert_allclose(dense.fitted(4.0), A @ y)
    assert_allclose(dense.leverages(4.0), A.diagonal(), atol=1e-12)


@pytest.mark.parametrize("lam", [1e-4, 1.0, 1e6])
def test_a_wide_design_with_several_times_to_a_row_and_no_intercept(lam):
    rng = np.random.default_rng(0)
    times = 1.7e9 + rng.uniform(0, 3e7, (40, 1)) + rng.exponential(10, (40, 5)).cumsum(axis=1)
    X = np.c_[times, rng.standard_normal((40, 45)) * np.geomspace(1e-3, 30, 45)]
    y = X[:, -3:].sum(axis=1) + rng.standard_normal(40)
    dense = Dense(X, np.empty((50, 0)), np.eye(50), np.ones(40), y, Filter())
    fit = mf.Ridge(X, intercept=False).fit(y, lam)
    assert_allclose(fit.fitted, dense.fitted(lam), atol=1e-4)
    assert_allclose(fit.coef_stderr**2 / fit.noise_var, dense.coef_variance(lam), 0.02)


def test_the_reference_is_not_fooled_by_times():
    rng = np.random.default_rng(0)
    X = np.c_[1e-3 * rng.standard_normal((12, 18)), 1.7e9 + rng.uniform(0, 3e7, (12, 3))]
    y = rng.standard_normal(12)
    with mpmath.workdps(60):
        M = mpmath.matrix(X.tolist())
        coef = M.T * mpmath.lu_solve(M * M.T + 1e-5 * mpmath.eye(12), y.tolist())
    dense = Dense(X, np.empty((21, 0)), np.eye(21), np.ones(12), y, Filter())
    assert_allclose(dense.coef(1e-5), np.array(coef.tolist(), float)[:, 0], rtol=1e-8)
