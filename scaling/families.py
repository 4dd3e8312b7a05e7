"""Other families, beside scikit-learn, glmnet, gpboost, lme4, mgcv and pybaselines.

Our times include building the model. The rows that use R need `Rscript` with glmnet, lme4 and mgcv.
All the rows take about four minutes, and half of that without `chosen_lam` and `glmer`.
"""

import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import scipy.io

import mfshrink as mf
from mfshrink import terms
from scaling import additive_workloads as tables
from scaling import workloads
from scaling.harness import report, run, timed

LATE = 15  # minutes
R_GLMNET = """
suppressMessages(library(glmnet)); given <- commandArgs(TRUE); setwd(given[1]); set.seed(1)
X <- as(Matrix::readMM("X.mtx"), "CsparseMatrix"); d <- read.csv("data.csv"); train <- d$held == 0
A <- X[train, ]; lams <- 10^seq(as.numeric(given[2]), as.numeric(given[3]), length.out = 10)
seconds <- system.time(fit <- cv.glmnet(A, d$y[train], family = "binomial", alpha = 0, nfolds = 5,
  lambda = lams / nrow(A), standardize = FALSE))[["elapsed"]]
p <- predict(fit, X[!train, ], s = "lambda.min", type = "response")
cat(seconds, -mean(log(ifelse(d$y[!train] > 0, p, 1 - p))))
"""
R_GLMER = """
suppressMessages(library(lme4)); setwd(commandArgs(TRUE)[1]); d <- read.csv("data.csv")
formula <- y ~ (1 | tailnum) + (1 | dest) + (1 | date) + (1 | hour)
control <- glmerControl(calc.derivs = FALSE)
seconds <- system.time(fit <- glmer(formula, d, binomial, control, nAGQ = 0))[["elapsed"]]
cat(seconds, unlist(VarCorr(fit))[c("tailnum", "dest", "date", "hour")])
"""
R_BAM = """
suppressMessages(library(mgcv)); given <- commandArgs(TRUE); setwd(given[1])
d <- read.csv("data.csv", stringsAsFactors = TRUE)
train <- d[d$held == 0, ]; test <- d[d$held == 1, ]
formula <- y ~ s(day, bs = "ps", k = 40) + s(minute, bs = "ps", k = 20) +
  s(distance, bs = "ps", k = 20) + ti(day, minute, bs = "ps", k = c(10, 10)) +
  s(carrier, bs = "re") + s(dest, bs = "re")
fitted <- function(rows) bam(formula, binomial, rows, discrete = TRUE,
  nthreads = as.integer(given[2]), drop.unused.levels = FALSE)
invisible(suppressWarnings(fitted(test)))
seconds <- system.time(fit <- fitted(train))[["elapsed"]]
p <- predict(fit, test, type = "response")
cat(seconds, -mean(log(ifelse(test$y > 0, p, 1 - p))))
"""


def in_r(script, table, *arguments, X=None):
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(Path(folder, "data.csv"), index=False)
        if X is not None:
            scipy.io.mmwrite(Path(folder, "X.mtx"), X)
        (code := Path(folder, "peer.R")).write_text(script)
        serial = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # bam has threads of its own
        output = subprocess.check_output(
            ["Rscript", code, folder, *map(str, arguments)], env=serial
        )
    return [float(word) for word in output.split()]


def _binary(name):
    X, y = getattr(workloads, name)()
    return X, 1.0 * (y > LATE) if name == "flights" else y


def _log_loss(chances, y):
    return -np.mean(np.log(np.where(np.asarray(y) > 0, chances, 1 - chances)))


def _given_lam(name, lam, target):
    from sklearn.linear_model import LogisticRegression

    X, y = _binary(name)
    exact = mf.Ridge(X).fit(y, lam, family="binomial", rtol=1e-8).coef

    def error(coef):
        return np.linalg.norm(coef - exact) / np.linalg.norm(exact)

    ours = timed(lambda: mf.Ridge(X).fit(y, lam, family="binomial", rtol=1e-4).coef)
    for tol in 1e-6, 3e-7, 1e-7, 3e-8, 1e-8:  # the loosest that reaches 1e-4
        model = LogisticRegression(C=1 / lam, solver="newton-cg", tol=tol)
        if error(model.fit(X, y).coef_[0]) <= 1e-4:
            break
    theirs = timed(lambda: model.fit(X, y).coef_[0], repeat=2, warm_up=False)
    notes = f"errors {error(ours.result):.0e} and {error(theirs.result):.0e}"
    job = f"{name}, logistic at lam {lam:g}"
    report(job, ours, "scikit-learn `newton-cg`", theirs, target=target, notes=notes)


def given_lam():
    _given_lam("flights", 30.0, 3)
    _given_lam("reviews", 0.1, 2)


def _chosen_lam(name, *decades):
    import pandas as pd

    X, y = _binary(name)
    held = np.zeros(len(y), bool)
    held[np.random.default_rng(0).permutation(len(y))[: len(y) // 10]] = True
    train = X[~held]
    ours = timed(lambda: mf.Ridge(train).fit(y[~held], family="binomial"), repeat=2)
    loss = _log_loss(ours.result.predict(X[held]), y[held])
    seconds, theirs = in_r(R_GLMNET, pd.DataFrame({"y": y, "held": 1 * held}), *decades, X=X)
    notes = f"lam {ours.result.lam:.3g}; held-out log loss {loss:.4f}, and glmnet's {theirs:.4f}"
    report(f"{name}, logistic with lam chosen", ours, "`cv.glmnet`", seconds, target=5, notes=notes)


def chosen_lam():
    _chosen_lam("flights", 3, -1)
    _chosen_lam("reviews", 2, -2)


def _mixed(table, factors, family):
    y = table["arr_delay"] > LATE if family == "binomial" else table["arr_delay"]
    fit = mf.Additive(table, list(map(terms.factor, factors))).fit(y, family=family)
    return np.array([term.variance.value for term in fit.terms.values()])


def _excess(ours, theirs):
    return "variances " + ", ".join(f"{ratio - 1:+.1%}" for ratio in ours / np.array(theirs))


def mixed():
    import gpboost

    table, factors = tables.flights_small(), tables.SMALL_FACTORS
    ours = timed(partial(_mixed, table, factors, "binomial"))
    codes = np.column_stack([table[name].factorize()[0] for name in factors])

    def theirs():
        model = gpboost.GPModel(group_data=codes, likelihood="bernoulli_logit")
        model.fit(1.0 * (table["arr_delay"].to_numpy() > LATE), np.ones((len(table), 1)))
        return np.ravel(model.get_cov_pars())[: len(factors)]

    peer = timed(theirs, repeat=1, warm_up=False)
    notes = _excess(ours.result, peer.result)
    report("flights-small, logistic, 4 factors", ours, "gpboost", peer, target=4, notes=notes)


def glmer():
    table = tables.flights_small()
    ours = timed(partial(_mixed, table, tables.SMALL_FACTORS, "binomial"))
    seconds, *theirs = in_r(R_GLMER, table.assign(y=1 * (table["arr_delay"] > LATE)))
    notes = _excess(ours.result, theirs)
    report("flights-small, logistic, 4 factors", ours, "`glmer(nAGQ=0)`", seconds, notes=notes)


def eight_factors():
    job = partial(_mixed, tables.flights(), tables.ALL_FACTORS)
    plain = timed(partial(job, "gaussian"), repeat=1)
    ours = timed(partial(job, "binomial"), repeat=1, warm_up=False)
    report("flights, logistic, 8 factors", ours, "our Gaussian fit", plain, target=1 / 6)


def curves():
    table = tables.flights()
    train, test = tables.split(table := table.assign(y=1 * (table["arr_delay"] > LATE)))
    ours = timed(
        lambda: mf.Additive(train, tables.flight_terms()).fit(train["y"], family="binomial")
    )
    loss = _log_loss(ours.result.predict(test), test["y"])
    threads = os.environ.get("MFSHRINK_THREADS", os.cpu_count())
    seconds, theirs = in_r(R_BAM, table.assign(held=1 * table.index.isin(test.index)), threads)
    notes = f"held-out log loss {loss:.4f}, and bam's {theirs:.4f}"
    report(
        "flights, logistic, curves and factors", ours, "mgcv `bam`", seconds, target=2, notes=notes
    )


def surface(side=2048):
    rng, t = np.random.default_rng(0), np.linspace(0, 1, side)
    exposure = rng.gamma(2, 0.5, (side, side))
    counts = rng.poisson(
        exposure * np.exp(np.sin(4 * np.pi * t)[:, None] * np.cos(3 * np.pi * t) + t)
    )
    model, offset = partial(mf.Whittaker, counts.shape), np.log(exposure)
    plain = timed(lambda: model().fit(counts, 1000).fitted, repeat=1)
    ours = timed(
        lambda: model().fit(counts, 1000, family="poisson", offset=offset).fitted,
        repeat=1,
        warm_up=False,
    )
    report(
        f"Poisson, {side} x {side}, with exposure", ours, "our Gaussian fit", plain, target=1 / 8
    )


def spectra(count=1000, length=2000):
    """Smooth baselines, each under 8 peaks and noise."""
    rng, t = np.random.default_rng(0), np.linspace(0, 1, length)
    each = partial(rng.uniform, size=(count, 1))
    values = each(0, 5) * np.exp(-3 * t) + np.sin(3 * t + each(0, 6))
    for _ in range(8):
        values += each(0.5, 6) * np.exp(-(((t - each(0, 1)) / each(0.003, 0.012)) ** 2))
    return values + 0.05 * rng.standard_normal(values.shape)


def baselines():
    from pybaselines import Baseline

    values, fitter = spectra(), Baseline()
    ours = timed(lambda: mf.smooth(values, 1e6, axis=1, family=mf.Expectile(0.01)).fitted)
    theirs = timed(lambda: np.array([fitter.asls(y, 1e6, 0.01)[0] for y in values]), repeat=2)
    notes = f"the curves differ by {np.abs(ours.result - theirs.result).max():.0e}"
    report(
        "1,000 baselines of 2,000 points", ours, "pybaselines `asls`", theirs, target=5, notes=notes
    )


def picture():
    """Redraw the manual's baseline."""
    from importlib.resources import files

    import matplotlib.pyplot as plt

    shift, spectrum = np.loadtxt(files("spectrapepper") / "datasets/spectras.txt", max_rows=2)
    figure, ax = plt.subplots(figsize=(7, 2.8), layout="constrained")
    ax.plot(shift, spectrum, color="0.3", linewidth=0.8, label="spectrum")
    ax.plot(shift, mf.smooth(spectrum, family=mf.Expectile(0.01)).fitted, label="Expectile(0.01)")
    ax.set(xlabel="Raman shift", ylabel="intensity")
    ax.legend(frameon=False)
    figure.savefig(Path(__file__).parents[1] / "docs/images/baseline.png", dpi=100)


if __name__ == "__main__":
    run(given_lam, chosen_lam, mixed, glmer, eight_factors, curves, surface, baselines, picture)
