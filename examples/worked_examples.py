"""Redraws the worked examples of Keith Knight's "Shrinkage estimation, model averaging, and degrees
of freedom": tables on standard output, and pictures in a folder.

Needs the data, plots and sklearn extras. As in the paper, the intercept is not counted in N.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats
from sklearn.linear_model import lars_path

import mfshrink as mf
from mfshrink import datasets, plots


def show(title, rows, columns=None):
    table = pd.DataFrame.from_dict(rows, orient="index", columns=columns)
    print(f"\n{title}\n{(table.round(6) + 0).to_string()}")


def standardized(X):
    centred = np.asarray(X) - np.asarray(X).mean(axis=0)
    return centred / np.linalg.norm(centred, axis=0)


def correlated_design(seed):
    """50 x 100, with one factor shared by the first 20 columns."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((50, 100))
    X[:, :20] += 1.3 * rng.standard_normal((50, 1))
    return standardized(X)


def tiny(left, right):
    X, y = np.array([[1, 0, 1], [0, 1, 1]]), [1, 2]
    ridge = mf.Ridge(X, intercept=False)
    fits = {
        "ridge, lam 1": ridge.fit(y, 1),
        "ridgeless": ridge.fit(y, 0),
        "ridge, lam -0.5": ridge.fit(y, -0.5),
        "boosted twice, lam 1": mf.Boosted(ridge).fit(y, 1),
        "flow, t 1": mf.GradientFlow(X, intercept=False).fit(y, 1),
        "Bernstein 4, lam 1": mf.PCR(X, intercept=False, degree=4).fit(y, 1),
    }
    rows = {name: [*f.coef, *mf.loe(f.smoother).value, f.df.value] for name, f in fits.items()}
    show("Tiny case", rows, ["b1", "b2", "b3", "LoE1", "LoE2", "LoE3", "E(N)"])

    subsets = mf.submodels(ridge.smoother(1)).all_subsets(y)
    names = [str((np.flatnonzero(mask) + 1).tolist()) for mask in subsets.predictors]
    rows = dict(zip(names, np.column_stack([subsets.weights, subsets.coef]), strict=True))
    show("Its sub-models at lam 1", rows, ["weight", "b1", "b2", "b3"])
    sizes = {f"lam {lam}": mf.spectrum(ridge.smoother(lam)) for lam in (1, -0.5)}
    show("Its model size", {name: N.pmf(range(4)) for name, N in sizes.items()})
    pair = mf.vif(X, intercept=False, standardize=False)
    show("Its VIF pair", {"ridgeless LoE": pair.loe, "variance": pair.variance}, [1, 2, 3])

    A = mf.Ridge(np.eye(2), intercept=False, penalty=[[1, 0.9], [0.9, 1]]).smoother(1)
    row = [*mf.loe(A).value, mf.loe(A, [0, 1]).value, mf.trace(A).value]
    show("A correlated penalty", {"G = I": row}, ["LoE1", "LoE2", "pair", "E(N)"])

    plots.spectrum(sizes, ax=left)
    lams = np.geomspace(1e-3, 1e3, 60)
    levels = [mf.loe(ridge.smoother(lam), predictors=[0, 2]).value for lam in lams]
    right.semilogx(lams, levels, label=["predictors 1 and 2", "predictor 3"])
    right.set(xlabel="lam", ylabel="level of expression")
    right.legend(frameon=False)


def prostate(*axes):
    predictors, response = datasets.prostate()
    X, y = standardized(predictors), (response - response.mean()).to_numpy()
    alphas, _, path = lars_path(X, y, method="lasso")
    for lam, ax in zip((0.164461, 1.341098), axes, strict=True):
        coef = [np.interp(lam / (2 * len(y)), alphas[::-1], knots[::-1]) for knots in path]
        lasso = mf.spectrum(mf.lasso_smoother(X, coef, lam, intercept=False))
        ridge = mf.Ridge(X, intercept=False).smoother(df=lasso.mean())
        sizes = {f"lasso, lam {lam}": lasso, f"ridge, lam {ridge.lam:.6f}": mf.spectrum(ridge)}
        rows = {name: N.pmf(range(9)).round(3) for name, N in sizes.items()}
        show(f"Prostate (Stamey et al. 1989) at E(N) = {lasso.mean():.6f}", rows)
        plots.spectrum(sizes, ax=ax)


def circulant(left, right):
    A = mf.Circulant(200).smoother(1600)
    N, sizes = mf.spectrum(A), range(8, 15)
    show("Circulant, n 200, lam 1600", {"P(N = k)": N.pmf(sizes)}, sizes)
    runs = [mf.trace(A, power=(1, 2), n_probes=50, method="hutchinson", rng=s) for s in range(500)]
    estimates = np.array([(df.value, df.value - square.value) for df, square in runs])
    rows = {
        "exact": [N.mean(), N.var()],
        "50 probes: mean of 500 runs": estimates.mean(axis=0),
        "50 probes: their deviation": estimates.std(axis=0, ddof=1),
    }
    show("Its moments", rows, ["E(N)", "Var(N)"])
    plots.spectrum({"exact": N, "Normal": mf.spectrum(A, method="normal")}, ax=left)
    right.plot(*estimates.T, ".", N.mean(), N.var(), "o")
    right.set(xlabel="E(N) from 50 probes", ylabel="Var(N) from 50 probes")


def gamma_spectrum(left, right):
    mu = stats.gamma.ppf(np.arange(1, 101) / 101, 0.1)
    mu *= 100 / mu.sum()
    X = np.diag(np.sqrt(mu))
    ridge = mf.Ridge(X, intercept=False)
    flow = mf.GradientFlow(X, intercept=False).smoother(df=40)
    drawn = {"ridge": ridge.smoother(df=40), f"flow, t {1 / flow.lam:.6f}": flow}
    for degree in (40, 100):
        drawn[f"Bernstein {degree}"] = mf.PCR(X, intercept=False, degree=degree).smoother(0.0457)
    weak = {f"ridge at lam {k} / t": ridge.smoother(k * flow.lam) for k in (100, 1000)}
    rows = {name: [A.lam, *mf.spectrum(A).stats()] for name, A in (drawn | weak).items()}
    show("Gamma spectrum", rows, ["lam", "E(N)", "Var(N)"])
    plots.filters(drawn, mu[mu > 1e-4], ax=left)
    plots.spectrum({name: mf.spectrum(A) for name, A in drawn.items()}, ax=right)


def thresholds(left, right):
    # The paper's design is unpublished, but the thresholds need only p, the rank and mu_1.
    mu = np.append(13.259586, np.full(48, (100 - 13.259586) / 48))
    angles = 2 * np.pi * np.outer(np.arange(1, 25), np.arange(100)) / 100
    loadings = np.vstack([np.ones(100), 2**0.5 * np.cos(angles), 2**0.5 * np.sin(angles)]) / 10
    stated = mf.vif(np.sqrt(mu)[:, None] * loadings, intercept=False)
    drawn = mf.vif(correlated_design(0))
    rows = {
        f"{name}, {method}": pair.thresholds(method)
        for name, pair in (("mu_1 = 13.259586", stated), ("a random design", drawn))
        for method in ("normal", "beta")
    }
    show("Screening thresholds, p 100, rank 49", rows, ["low", "high"])
    plots.loe(drawn.loe, drawn.thresholds("normal"), ax=left)
    right.plot(drawn.loe, drawn.variance, ".")
    right.set(xlabel="ridgeless level of expression", ylabel="variance component")


def ensemble(left, right):
    results = {}
    for count in (20, 100, 1000):
        draws = []
        for seed in range(20):
            model = mf.RandomSubsets(correlated_design(seed), 10, count, intercept=False, rng=seed)
            A, ridge = model.smoother(0), model.equivalent_ridge()
            sizes = {f"{count} subsets": mf.spectrum(A), "equivalent ridge": mf.spectrum(ridge)}
            draws.append([ridge.lam, *(N.var() for N in sizes.values()), mf.distance(A, ridge)])
        results[count] = np.median(draws, axis=0).round(2)
    columns = ["ridge lam", "Var(N)", "ridge Var(N)", "distance"]
    show("Ensembles of least-squares fits on 10 columns: medians of 20 designs", results, columns)
    plots.spectrum(sizes, ax=left)
    right.semilogx(list(results), [row[-1] for row in results.values()], "o-")
    right.set(xlabel="subsets", ylabel="distance from the equivalent ridge", ylim=0)


def main():
    examples = (tiny, prostate, circulant, gamma_spectrum, thresholds, ensemble)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to put the pictures")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for example in examples:
        figure = Figure(figsize=(10, 4), layout="constrained")
        example(*figure.subplots(1, 2))
        figure.suptitle(example.__name__.replace("_", " ").capitalize())
        figure.savefig(folder / f"{example.__name__}.png")


if __name__ == "__main__":
    main()
