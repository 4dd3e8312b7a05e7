"""Compare what the package returns with the true answers.

A random estimate misses only if it is about 5 standard errors out, or 2.5 times the reach of its
95% interval, so that chance alone should give no miss in tens of thousands of checks.
"""

import time
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

import mfshrink as mf
from mfshrink.errors import RouteLimit, Separated
from scaling.differential import responses
from scaling.differential.dense import Filter
from scaling.differential.seasons import SeasonalChecks, SeasonalProblem
from scaling.differential.several import SeveralProblem

SEARCH_SLACK = 0.01
_REML_SLACK = 1.0  # in twice the log likelihood: one standard error of one lam
MAX_ITER = 500  # several times the size of a problem that is forced to iterate
_RTOL = 1e-5  # ten times the default `rtol`
_EXACT = 2e-5  # what a result with no interval may be out by: a boosted series states 1e-5
_CHANCE = 2.5
_ATOL = 1e-2  # the default root-mean-square error of leverages and LoE
_FORCED_PROBES = 32


@dataclass
class Outcome:
    """The verdict on each check of a problem, and the processor time that it took.

    A finding is a verdict (see `check`), the check's name and a sentence. `is_rescued` says that
    an iterative search gave way to the direct route.
    """

    title: str
    findings: list[tuple[str, str, str]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    is_rescued: bool = False


def _excess(case, criterion, score, least):
    """How far one score is above another, as a share of a variance."""
    if criterion == "reml":
        return (score - least) / (case.dense.n - case.dense.nullity)
    return score - least if criterion == "aicc" else score / least - 1


def _residual_df_error(case, lam):
    """The stated relative standard error of n - df: 1%, unless n - df is under 80."""
    return np.clip(0.8 / max(case.dense.residual_df(lam), 1e-300), 0.01, 0.1)


def _fitted_fault(case, fit, lam):
    dense = case.dense
    truth, root = dense.fitted(lam), dense.root_weights[:, 0]
    y, error = case.y.ravel()[dense.seen], np.ravel(fit.fitted) - truth
    level = case.intercept * np.average(y, weights=root**2)
    allowed = _RTOL * np.linalg.norm(root * (y - level)) + 1e-9 * np.linalg.norm(root * y)
    if not (size := np.linalg.norm(root * error[dense.seen])) <= allowed:
        return f"the fitted values are out by {size / allowed * _RTOL:.2g} of y"
    if case.X is None and not (share := np.linalg.norm(error) / np.linalg.norm(truth)) <= _RTOL:
        return f"with the gaps, the fit is out by {share:.2g}"


def _score_fault(case, fit, lam):
    truth, criterion = case.dense.score(case.criterion, lam), case.criterion
    allowed = 5 * 2 * _residual_df_error(case, lam)
    if criterion == "aicc":  # its pole magnifies an error in df
        left = case.dense.residual_df(lam) - 2
        allowed *= max(1, case.dense.n * (left + 2) / max(left**2, 1e-300))
    if criterion == "reml":  # its log determinant has the sampling error of a few probes
        allowed += 5 * np.linalg.norm(case.dense.log_dropped(lam)) / case.dense.n
    if criterion == "loo" and (case.shrink != Filter() or case.X is not None):
        # So little can be left of 1 - leverage that rounding decides the score.
        least = 100 * _EXACT if case.X is None else 1e-10
        if 1 - case.dense.leverages(lam).max() < least:
            return None
    if np.isfinite(truth) and not abs(_excess(case, criterion, fit.score, truth)) <= allowed:
        return f"the score at lam {lam:.3g} is {truth:.6g}, not {fit.score:.6g}"


def _entries_fault(found, truth, is_forced=False):
    """For leverages or LoE. The truth is NaN where rounding decides it."""
    known = ~np.isnan(truth)
    value, low, high = (np.asarray(a)[known] for a in (found.value, *found.interval))
    truth = truth[known]
    errors, outside = np.abs(value - truth), np.maximum(low - truth, truth - high)
    if not known.any():
        return None
    if not found.n_probes:
        if not (outside <= 5 * (high - low) + _EXACT).all():
            return f"labelled exact, but out by up to {errors.max():.2g}"
    elif not is_forced and not (rms := np.sqrt(np.mean(errors**2))) <= 2 * _ATOL:
        return f"the root-mean-square error is {rms:.2g}, from {found.n_probes} probes"
    # Neighbours share their sampling errors, so many may leave their intervals together.
    elif (share := np.mean(~(outside <= (_CHANCE - 1) * (high - low) / 2 + 1e-3))) > 0.05:
        return f"{share:.0%} are far outside their intervals, by up to {outside.max():.2g}"


def _stderr_fault(found, variance):
    """99% of standard errors are stated to be good to about 6%."""
    truth = np.sqrt(variance)
    is_real = truth > 1e-25 * truth.max()  # the others are 0 but for rounding
    floor = 1e-6 * np.median(truth[is_real]) if truth.any() else 1e-300
    with np.errstate(invalid="ignore"):
        errors = np.abs(np.log((np.ravel(found) + floor) / (truth + floor)))
    if not (np.mean(errors > 0.25) <= 0.02 and errors.max() <= np.log(2)):
        return (
            f"{np.mean(~(errors <= 0.25)):.0%} are 25% out, up to {np.exp(errors.max()):.3g}-fold"
        )


class Checks:
    """Each public method is a check, which returns a sentence if it finds a miss."""

    _df_atol = 0.0

    def __init__(self, case, max_iter):
        self._max_iter = max_iter if case.method == "iterative" else None
        self.case, self.dense, self.is_rescued = case, case.dense, False
        # Small problems would get many answers from coordinate vectors, so half must sample.
        self._samples = case.method == "iterative" and case.seed % 2 == 1

    def _fit(self, lam, y=None, **options):
        case = self.case
        options |= {"criterion": case.criterion, "method": case.method}
        return case.model().fit(case.y if y is None else y, lam, **options)

    @cached_property
    def _given(self):
        return self._fit(self.case.lam, max_iter=self._max_iter)

    def search(self):
        case, dense, fit = self.case, self.dense, self._fit(None)
        self.is_rescued = "lam by" in fit.method
        (best, least), score = dense.best(case.criterion), dense.score(case.criterion, fit.lam)
        if (excess := _excess(case, case.criterion, score, least)) > SEARCH_SLACK:
            return (
                f"{excess:.1%} over the minimum: lam {fit.lam:.3g} (df {dense.df(fit.lam):.1f}), "
                f"not {best:.3g} (df {dense.df(best):.1f})"
            )
        return _fitted_fault(case, fit, fit.lam) or _score_fault(case, fit, fit.lam)

    def fit(self):
        return _fitted_fault(self.case, self._given, self.case.lam)

    def coef(self):
        units = self.case.units
        truth = self.dense.coef(self.case.lam)[: len(units)] / np.where(units > 0, units, 1)
        error = np.linalg.norm(self._given.coef / np.where(units > 0, units, 1) - truth)
        if not error <= _RTOL * np.linalg.norm(truth) + 1e-300:
            return f"out by {error / np.linalg.norm(truth):.2g}, {self._given.solve.reason}"

    def df(self):
        found, truth = self._given.df, self.dense.df(self.case.lam)
        stated = max(0.01 * found.value, self._df_atol)
        allowed = _CHANCE * min(found.half_width, stated) + _EXACT * max(truth, 1)
        if not abs(found.value - truth) <= allowed:
            return f"it is {truth:.6g}, not {found.summary()}"

    def score(self):
        return _score_fault(self.case, self._given, self.case.lam)

    def noise_var(self):
        found, truth = self._given.noise_var, self.dense.noise_var(self.case.lam)
        if not abs(found / truth - 1) <= 5 * _residual_df_error(self.case, self.case.lam):
            return f"it is {truth:.4g}, not {found:.4g}"

    def stderr(self):
        found = self._given.stderr / np.sqrt(self._given.noise_var)
        return _stderr_fault(found, self.dense.variance(self.case.lam))

    def coef_stderr(self):
        units = np.where(self.case.units > 0, self.case.units, 1)
        found = self._given.coef_stderr / np.sqrt(self._given.noise_var) / units
        return _stderr_fault(
            found, self.dense.coef_variance(self.case.lam)[: len(units)] / units**2
        )

    def _entries(self, measure, truth):
        found = measure(self._given.smoother, n_probes=_FORCED_PROBES if self._samples else None)
        return _entries_fault(found, truth, self._samples)

    def leverage(self):
        return self._entries(mf.leverage, self.dense.leverages(self.case.lam))

    def loe(self):
        lam, p = self.case.lam, len(self.case.units)
        # A steep filter magnifies tiny loadings, so skip the predictors whose level rests on them.
        levels = np.array([self.dense.loe(lam, zero)[:p] for zero in (1e-13, 1e-10, 1e-8, 1e-6)])
        is_clear = np.ptp(levels, axis=0) < _EXACT / 10
        return self._entries(mf.loe, np.where(is_clear, levels[0], np.nan))

    def spectrum(self):
        is_forced = self._samples and self.case.seed % 4 == 1 and self.case.shrink.kind != "sharp"
        N = mf.spectrum(self._given.smoother, method="lanczos" if is_forced else "auto")
        truth = self.dense.pmf(self.case.lam)
        found = N.pmf(np.arange(len(truth)))
        distance = (np.abs(found - truth).sum() + abs(1 - found.sum())) / 2
        if not distance <= _CHANCE * N.error + 10 * _EXACT:
            return f"the distance is {distance:.2g}, not {N.error:.2g} ({N.method})"

    def family(self):
        """The fit to a response of another family."""
        case, (family, y) = self.case, responses.draw(self.case)
        try:
            fit = self._fit(case.lam, y, family=family, max_iter=self._max_iter)
        except Separated:
            return None if responses.is_separated(case.dense, family, y) else "it is not separated"
        if not (error := responses.newton_step(case, family, y, fit.linear_predictor)) <= _RTOL:
            return f"the {family} fit is out by {error:.2g}, {fit.solve.reason}"

    def family_search(self):
        """The lam chosen for yes or no, or for counts, if there are enough events to trust."""
        case = self.case
        family, y = responses.draw_events(case)
        seen = y.ravel()[self.dense.seen]
        if min(np.sum(seen > 0), np.sum(seen < 1) if family == "binomial" else np.inf) < 15:
            return None
        try:
            lam = case.model().fit(y, family=family, dispersion=1, method=case.method).lam
        except Separated:
            return None if responses.is_separated(case.dense, family, y) else "it is not separated"
        return self._laplace_fault(family, y, lam, max(2 * _REML_SLACK, SEARCH_SLACK * len(seen)))

    def _laplace_fault(self, family, y, lam, slack):
        mu = self.dense.mu
        ends = 1e5 * mu[0], 1e-6 * mu[-1]
        lam = float(np.clip(lam, ends[1], ends[0]))
        lams = np.sort(np.r_[np.geomspace(*ends, 36), lam])[::-1]
        values, dfs = responses.laplace_curve(responses.laplace_parts(self.dense, family, y, lams))
        own, best = np.argmax(lams == lam), np.argmin(values)
        if (excess := values[own] - values[best]) > slack:
            return (
                f"{family}, {excess:.3g} over the minimum: lam {lam:.3g} (df {dfs[own]:.1f}), "
                f"not {lams[best]:.3g} (df {dfs[best]:.1f})"
            )

    def applies(self, name):
        """Whether the manual offers this result for this problem."""
        case = self.case
        if name.startswith("family"):
            return case.shrink == Filter()
        if name in ("coef", "coef_stderr", "loe") and case.X is None:
            return False
        if name in ("noise_var", "stderr", "coef_stderr") and not self.dense.residual_df(case.lam):
            return False
        is_boosted_grid = case.family == "boosted-signal" and case.can_iterate
        return not (name == "stderr" and is_boosted_grid and not self.dense.seen.all())


class SeveralChecks(Checks):
    """For a model with several penalties, whose lam of 1 stands for the problem's `lams`."""

    _df_atol = 0.25

    def _fit(self, lam, y=None, **options):
        return super()._fit(lam and self.case.by_name(self.case.lams), y, **options)

    def search(self):
        case, fit = self.case, self._fit(None)
        lams, (best, least) = case.in_order(fit.lam), case.mixed.best
        value, df, _ = case.mixed.measures(lams)
        if (excess := value - least) > max(_REML_SLACK, SEARCH_SLACK * case.mixed.left_over):
            is_local = value - case.mixed.descend(np.log(lams))[1] < _REML_SLACK
            return (
                f"{excess:.3g} over the minimum{', at another' * int(is_local)}: "
                f"df {df.round(1)}, not {case.mixed.measures(best)[1].round(1)}"
            )

    def df(self):
        """Of the whole, and then of each term beyond what no lam takes from it."""
        case = self.case
        truths = case.by_name(case.mixed.measures(case.lams)[1])
        free = case.model().fit(case.y, np.inf).terms
        for name, parts in truths.items():
            found, truth = self._given.terms[name].df, np.sum(parts) + free[name].df.value
            reach = max(found.half_width, 2 * found.stderr)  # the interval is cut off at 0
            if not abs(found.value - truth) <= _CHANCE * reach + _EXACT * max(truth, 1):
                return f"that of {name} is {truth:.6g}, not {found.summary()}"
        return super().df()

    def _laplace_fault(self, family, y, lam, slack):
        """Whether the criterion falls as any one lam moves, by up to a factor of 30."""
        mixed, multiples = self.case.mixed, np.geomspace(30, 1 / 30, 7)
        lams = np.minimum(self.case.in_order(lam), np.exp(mixed.range[:, 1] + 7))
        for j, is_own in enumerate(np.eye(len(lams), dtype=bool)):
            members = (mixed.family(lams * np.where(is_own, t, 1)) for t in multiples)
            parts = [responses.laplace_parts(each, family, y, [1.0]) for each in members]
            values, dfs = responses.laplace_curve(np.hstack(parts))
            if (excess := values[3] - values[best := values.argmin()]) > slack:
                return (
                    f"{family}, {excess:.3g} over that at {multiples[best]:.2g} times lam {j}: "
                    f"df {dfs[3]:.1f}, not {dfs[best]:.1f}"
                )

    def applies(self, name):
        if name == "family_search":  # a factor's variance is corrected beyond Laplace's criterion
            return self.case.family == "groups"
        return name not in ("coef", "coef_stderr", "loe") and super().applies(name)


def _checks(case, max_iter):
    kinds = {SeveralProblem: SeveralChecks, SeasonalProblem: SeasonalChecks}
    return kinds.get(type(case), Checks)(case, max_iter)


_CHEAP = ("search", "fit", "coef", "df", "score", "noise_var")
_DEAR = ("stderr", "coef_stderr", "leverage", "loe", "spectrum")
CHECKS = (*_CHEAP, *_DEAR, "family", "family_search")  # the last two run only on request


def usual_checks(case):
    """All that apply; but where each of the dear ones takes hundreds of solves, one of those."""
    applies = _checks(case, None).applies
    cheap, dear = (list(filter(applies, names)) for names in (_CHEAP, _DEAR))
    turn = case.seed // 4 % len(dear)
    return cheap + (dear[turn : turn + 1] if case.method == "iterative" else dear)


def check(case, names=None, max_iter=MAX_ITER):
    """Run these checks, or the usual ones. `max_iter` is for a forced iteration at a given lam.

    Every problem has an answer, so an exception is a needless "error". But method="iterative"
    forbids a rescue by the direct route, so there a failure to converge is only a "refusal". A
    wrong answer is a "miss", and a TimeoutError is "slow".
    """
    outcome, checks = Outcome(repr(case)), _checks(case, max_iter)
    for name in usual_checks(case) if names is None else filter(checks.applies, names):
        start = time.process_time()
        try:
            if fault := getattr(checks, name)():
                outcome.findings.append(("miss", name, fault))
        except Exception as error:
            verdict = "slow" if isinstance(error, TimeoutError) else "error"
            if isinstance(error, mf.ConvergenceError | RouteLimit) and case.method == "iterative":
                verdict = "refusal"
            outcome.findings.append((verdict, name, f"{type(error).__name__}: {error}"[:160]))
            if verdict == "slow" or (
                name not in ("search", *CHECKS[-2:]) and "_given" not in vars(checks)
            ):
                break
        finally:
            outcome.seconds[name] = time.process_time() - start
    outcome.is_rescued = checks.is_rescued
    return outcome
