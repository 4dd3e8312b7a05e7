"""Responses of other families for a problem, and the error of a fit to one."""

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import linprog
from scipy.special import expit

import mfshrink as mf

_FAMILIES = "binomial", "poisson", "gamma", mf.Expectile(0.05)
_LEAST_CURVATURE = 1e-10  # the reference would take less for rounding error


def draw(case, families=_FAMILIES, trials=1):
    """A family, and a response that follows the problem's own and has its gaps.

    A binomial or Poisson y is the mean of so many `trials`.
    """
    rng = np.random.default_rng([case.seed, 3])
    family, ranks = families[rng.integers(len(families))], case.y.ravel().argsort().argsort()
    eta = rng.choice([2, 8]) * (ranks / len(ranks) - 0.5) + rng.choice([0, -2, 2])
    if family == "binomial":
        y = rng.random(len(eta)) < expit(eta)
        y = y if np.max(trials) == 1 else rng.binomial(trials, expit(eta)) / trials
    elif family == "poisson":
        y = rng.poisson(trials * np.exp(eta)) / trials
    else:
        y = rng.gamma(2, np.exp(eta)) if family == "gamma" else case.y
    return family, np.where(np.isnan(case.y), np.nan, y.reshape(case.y.shape))


def draw_events(case):
    """Shares or counts. Weights that are whole numbers count the trials."""
    weights = case.dense.weights
    trials = 1 if (weights % 1).any() else np.maximum(weights, 1).astype(int)
    return draw(case, ("binomial", "poisson"), trials)


def newton_step(case, family, y, eta):
    """The relative size of the step from a linear predictor, which near the answer is its error."""
    seen, weights = case.dense.seen, case.dense.weights
    y, eta, unit = np.where(seen, y.ravel(), 1), np.where(seen, np.ravel(eta), 0), 1.0
    if family == "binomial":
        score, curvature = y * expit(-eta) - (1 - y) * expit(eta), expit(eta) * expit(-eta)
    elif family == "poisson":
        score, curvature = y - np.exp(eta), np.exp(eta)
    elif family == "gamma":
        score, curvature = y * np.exp(-eta) - 1, y * np.exp(-eta)
    else:
        curvature, unit = np.abs(family.tau - (y <= eta)), y[seen].std()
        score = curvature * (y - eta)
    curvature = np.maximum(curvature, _LEAST_CURVATURE)
    step = case.dense.reweighted(curvature, eta + score / curvature).fitted(case.lam) - eta
    size = max(unit**2, np.average((eta - eta[seen].mean()) ** 2, weights=weights))
    return np.sqrt(np.average(step**2, weights=weights) / size)


def laplace_parts(dense, family, y, lams):
    """For a binomial or Poisson y at falling lams: loss, determinants, df and events in doubt."""
    B, y, weights = dense.basis, y.ravel()[dense.seen], dense.weights[dense.seen]
    free, coef, found = slice(dense.nullity), np.zeros(B.shape[1]), []

    def objective(coef, shifts):
        eta = B @ coef
        with np.errstate(over="ignore"):
            partition = np.logaddexp(0, eta) if family == "binomial" else np.exp(eta)
        return 2 * weights @ (partition - y * eta) + shifts @ coef**2

    for lam in lams:
        shifts = np.r_[np.zeros(dense.nullity), lam / dense.mu]
        for _ in range(100):
            mean = expit(eta := B @ coef) if family == "binomial" else np.exp(B @ coef)
            working = weights * mean * (expit(-eta) if family == "binomial" else 1)
            gram = B.T * working @ B
            factor = cho_factor(gram + np.diag(shifts + 1e-13 * gram.diagonal() + 1e-14))
            step = cho_solve(factor, pull := B.T @ (weights * (y - mean)) - shifts * coef)
            if step @ pull < 1e-5:
                break
            while not objective(coef + step, shifts) <= objective(coef, shifts):
                step /= 2
            coef = coef + step
        log_det = 2 * np.log(factor[0].diagonal()).sum() - np.linalg.slogdet(gram[free, free])[1]
        log_det -= np.log(shifts[dense.nullity :]).sum()
        df = np.trace(cho_solve(factor, gram))
        found.append((objective(coef, shifts), log_det, df, working.sum() / min(weights.mean(), 1)))
    return np.transpose(found)


def laplace_curve(parts):
    """Laplace's criterion along a path of those parts, and the df there.

    As the manual says, a gain in fit is discounted where few events are left in doubt.
    """
    losses, log_dets, dfs, events = parts
    counted = 1 / (1 + (3 / np.maximum(events, 1)) ** 4)
    gains = np.diff(losses) * (counted[1:] + counted[:-1]) / 2
    return np.r_[0, np.cumsum(gains)] + log_dets, dfs


def is_separated(dense, family, y):
    """Whether a free direction takes some rows towards their bounds, and moves no other."""
    free, y = dense.free[dense.seen], y.ravel()[dense.seen]
    sides = 1.0 * (y == 1) * (family == "binomial") - (y == 0)
    outward, still = sides[:, None] * free / np.abs(free).max(axis=0), free[sides == 0]
    best = linprog(
        -outward.sum(axis=0),
        -outward,
        np.zeros(len(y)),
        still / np.abs(free).max(axis=0),
        np.zeros(len(still)),
        bounds=(-1, 1),
    )
    return best.fun < -1e-3
