"""Models with several penalties, beside lme4, mixedlm, gpboost, mgcv and himalaya.

Our times include reading the table. The rows that use R need `Rscript` with lme4 and mgcv.
"""

import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import mfshrink as mf
from mfshrink import terms
from scaling import additive_workloads as workloads
from scaling.harness import peak_megabytes, report, run, timed

R_LMER = """
library(lme4); d <- read.csv(commandArgs(TRUE)[1])
control <- lmerControl(calc.derivs = FALSE)
formula <- arr_delay ~ (1 | tailnum) + (1 | dest) + (1 | date) + (1 | hour)
cat(system.time(lmer(formula, d, control = control))[["elapsed"]])
"""
R_BAM = """
library(mgcv); given <- commandArgs(TRUE); d <- read.csv(given[1], stringsAsFactors = TRUE)
formula <- arr_delay ~ s(day, bs = "ps", k = 40) + s(minute, bs = "ps", k = 20) +
  s(distance, bs = "ps", k = 20) + ti(day, minute, bs = "ps", k = c(10, 10)) +
  s(carrier, bs = "re") + s(dest, bs = "re")
if (given[2] == "tailnum") formula <- update(formula, . ~ . + s(tailnum, bs = "re"))
train <- d[d$held == 0, ]; test <- d[d$held == 1, ]
fitted <- function() bam(formula, data = train, discrete = TRUE, nthreads = as.integer(given[3]),
  drop.unused.levels = FALSE)
if (given[2] != "tailnum") invisible(fitted())
seconds <- system.time(fit <- fitted())[["elapsed"]]
cat(seconds, sqrt(mean((predict(fit, test) - test$arr_delay)^2)))
"""


def _in_r(script, table, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        table.to_csv(data := Path(folder, "data.csv"), index=False)
        (code := Path(folder, "peer.R")).write_text(script)
        serial = os.environ | {"OPENBLAS_NUM_THREADS": "1"} if script is R_BAM else None
        output = subprocess.check_output(["Rscript", code, data, *arguments], env=serial)
    return [float(word) for word in output.split()]


def _variances(table, factors):
    fit = mf.Additive(table, list(map(terms.factor, factors))).fit(table["arr_delay"])
    return np.array([term.variance.value for term in fit.terms.values()])


def _all_factors():
    return _variances(workloads.flights(), workloads.ALL_FACTORS)


def _errors(found, exact):
    return ", ".join(f"{ratio - 1:+.1%}" for ratio in found / np.array(exact))


def eight_factors():
    import gpboost

    table, factors = workloads.flights(), workloads.ALL_FACTORS
    ours = timed(_all_factors, repeat=2)
    notes = (
        f"{peak_megabytes(_all_factors):.0f} MB; {_errors(ours.result, workloads.ALL_VARIANCES)}"
    )
    codes = np.column_stack([table[name].factorize()[0] for name in factors])

    def theirs():
        model = gpboost.GPModel(group_data=codes, matrix_inversion_method="iterative")
        settings = {"num_rand_vec_trace": 10, "cg_delta_conv": 1.0}
        model.fit(table["arr_delay"].to_numpy(), np.ones((len(table), 1)), settings)
        return np.ravel(model.get_cov_pars())[1 : 1 + len(factors)]

    peer = timed(theirs, repeat=1, warm_up=False)
    notes += f"; gpboost's {_errors(peer.result, workloads.ALL_VARIANCES)}"
    report("flights, 8 factors", ours, "gpboost", peer, target=30, notes=notes)


def four_factors():
    import mixedlm

    table, factors = workloads.flights_small(), workloads.SMALL_FACTORS
    ours = timed(partial(_variances, table, factors), repeat=5)
    notes = _errors(ours.result, workloads.SMALL_VARIANCES)
    report("flights-small, 4 factors", ours, "lme4", *_in_r(R_LMER, table), target=15, notes=notes)
    formula = "arr_delay ~ 1 + " + " + ".join(f"(1 | {name})" for name in factors)
    peer = timed(partial(mixedlm.lmer, formula, table), repeat=1, warm_up=False)
    report("The same", ours, "mixedlm", peer, target=15)


def _beside_bam(job, target, *more):
    train, test = workloads.split(table := workloads.flights())
    ours = timed(lambda: mf.Additive(train, workloads.flight_terms(*more)).fit(train["arr_delay"]))
    error = np.sqrt(np.mean((ours.result.predict(test) - test["arr_delay"]) ** 2))
    table = table.assign(held=table.index.isin(test.index).astype(int))
    seconds, theirs = _in_r(R_BAM, table, *more or ["none"], str(os.cpu_count()))
    notes = f"held-out RMSE {error:.3f}, and bam's {theirs:.3f}"
    report(job, ours, "mgcv `bam`", seconds, target=target, notes=notes)


def curves():
    _beside_bam("flights, 3 curves, a surface and 2 factors", 2)


def curves_and_planes():
    _beside_bam("The same with tail number", 30, "tailnum")


def groups():
    from himalaya.ridge import GroupRidgeCV

    X, Y, labels, lams = workloads.dense_groups()
    train, test, draws = slice(2700), slice(2700, None), 2

    def error(predicted):
        return f"{np.mean((predicted - Y[test]) ** 2):.4f}"

    ours = timed(lambda: mf.Ridge(X[train], groups=labels).fit(Y[train]), repeat=1)
    true = mf.Ridge(X[train], groups=labels).fit(Y[train], dict(enumerate(lams)))
    peer = GroupRidgeCV(
        labels, solver_params={"n_iter": draws, "progress_bar": False}, random_state=0
    )
    theirs = timed(partial(peer.fit, X[train], Y[train]), repeat=1, warm_up=False)
    errors = [error(fit.predict(X[test])) for fit in (ours.result, true, peer)]
    notes = "held-out MSE {}; the true lams' {}; himalaya's {}".format(*errors)
    notes += f" after {draws} of its 100 draws, whose time is scaled up"
    seconds = theirs.seconds * 100 / draws
    report("4 dense groups, 200 targets", ours, "himalaya", seconds, target=50, notes=notes)


def _crossed():
    table, y = workloads.crossed()
    return mf.Additive(table, [terms.factor("user"), terms.factor("item")]).fit(y)


def _in_fits(job, table, asked, y, describe):
    """Beside a fit at the lams found, on a model that is set up already."""
    mf.Additive({name: column[:20_000] for name, column in table.items()}, asked).fit(y[:20_000], 1)
    ours = timed(lambda: mf.Additive(table, asked).fit(y), repeat=1, warm_up=False)
    lam, notes = ours.result.lam, describe(ours.result)
    again = timed(partial(ours.result.model.fit, y, lam), repeat=1, warm_up=False)
    whole = timed(lambda: mf.Additive(table, asked).fit(y, lam), repeat=1, warm_up=False)
    notes += f"; {ours.seconds / again.seconds:.1f} refits of a model that is set up"
    report(job, ours, "one fit at those lams", whole, target=1 / 15, notes=notes)


def crossed():
    def describe(fit):
        variances = ", ".join(f"{term.variance.value:.4f}" for term in fit.terms.values())
        return f"variances {variances}; {peak:.0f} MB"

    peak, (table, y) = peak_megabytes(_crossed), workloads.crossed()
    asked = [terms.factor("user"), terms.factor("item")]
    _in_fits("1e7 rows, 1e6 x 1e5 levels", table, asked, y, describe)


def scattered():
    def describe(fit):
        return f"RMSE {np.sqrt(np.mean((fit.fitted - truth) ** 2)):.4f}"

    table, truth, y = workloads.scattered()
    asked = [terms.tensor("east", "north", n_knots=198)]
    _in_fits("1e6 points, 200 x 200 B-splines", table, asked, y, describe)


if __name__ == "__main__":
    run(eight_factors, four_factors, curves, curves_and_planes, groups, crossed, scattered)
