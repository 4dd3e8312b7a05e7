"""Are the stated errors honest? Coverage of `trace`'s intervals and of `spectrum`'s tolerance.

The tables of terms and of families are of the intervals of fits: variances, df and bands.
Every other smoother is too large for its exact route, and has eigenvalues known by other means.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import scipy.fft
from scipy import sparse, special, stats
from scipy.sparse.linalg import LinearOperator

import mfshrink as mf
from mfshrink._types import Array
from scaling.differential import seasons

Case = tuple[LinearOperator, Array]  # a smoother and its eigenvalues

SIZE, BLOCK, SIDE = 2560, 8, 32
_RANKS = np.arange(1, SIZE + 1)
# Eigenvalues of X'X, in units of lam.
SPECTRA = {
    "flat": np.linspace(0.3, 3, SIZE),
    "spiked": np.where(_RANKS <= 4, 30, 1e-3),
    "clustered": np.select([_RANKS <= 40, _RANKS <= 300], [50, 1], 0.01)
    * (1 + 0.02 * np.sin(_RANKS)),
    "decaying": 100 * 0.6**_RANKS + 1e-6,
}
# Loose tolerances leave few probes, which is where an interval is most likely to fail.
RTOL, TOL = 0.05, 0.15
FEWEST_SEEDS, MOST_SEEDS, DEFAULT_SEEDS = 20, 100, 400


def rotated(values: Array) -> sparse.csr_array:
    """A sparse symmetric matrix with these eigenvalues: random rotations along its diagonal."""
    rng = np.random.default_rng(0)
    rotations = sparse.block_diag(stats.ortho_group.rvs(BLOCK, len(values) // BLOCK, rng), "csr")
    return sparse.csr_array(rotations @ sparse.diags_array(rng.permutation(values)) @ rotations.T)


def ridge_share(mu: Array) -> Array:
    return mu / (mu + 1)


def users_operator(name: str) -> Case:
    """Known only by its products, with eigenvectors that spread over all the entries."""
    shares = ridge_share(SPECTRA[name])

    def product(block: Array) -> Array:
        return scipy.fft.idct(shares * scipy.fft.dct(block.T)).T

    return LinearOperator((SIZE, SIZE), product, product, product, float), shares


def design(name: str, wide: bool = False) -> sparse.csr_array:
    tall = sparse.vstack([rotated(np.sqrt(SPECTRA[name] / 2))] * 2, "csr")
    return tall.T.tocsr() if wide else tall


def regression(model: Callable, share: Callable, name: str, wide: bool = False) -> Case:
    return model(design(name, wide), intercept=False).smoother(1.0), share(SPECTRA[name])


def boosted(rounds: int, name: str) -> Case:
    model = mf.Boosted(mf.Ridge(design(name), intercept=False), rounds)
    return model.smoother(rounds), 1 - (1 + SPECTRA[name] / rounds) ** -rounds


def twiced(name: str) -> Case:
    A, shares = users_operator(name)
    return mf.twice(A), 1 - (1 - shares) ** 2


def symmetrized(name: str) -> Case:
    """A smoother followed by a shuffle, whose singular values are the smoother's eigenvalues."""
    A, shares = users_operator(name)
    shuffle = sparse.eye_array(SIZE, format="csr")[np.random.default_rng(0).permutation(SIZE)]
    return mf.symmetrize(sparse.linalg.aslinearoperator(shuffle) @ A, "singular"), shares


def subsets(name: str) -> Case:
    """Without its intercept, the smoother acts within the 2,560 dimensions that X spans."""
    A = mf.RandomSubsets(design(name), 200, 20, intercept=False).smoother(1.0)
    span = np.vstack([np.eye(SIZE)] * 2) / np.sqrt(2)
    return A, np.linalg.eigvalsh((A @ span)[:SIZE] * np.sqrt(2)).clip(0, 1)


def ensemble(name: str) -> Case:
    model, mu = mf.Ridge(design(name), intercept=False), SPECTRA[name]
    A = mf.ensemble([model.smoother(0.5), model.smoother(2.0)])
    return A, (ridge_share(2 * mu) + ridge_share(mu / 2)) / 2


def lasso(name: str) -> Case:
    A = mf.lasso_smoother(design(name), np.ones(SIZE), 2.0, intercept=False)
    return A, ridge_share(SPECTRA[name])


def penalized(name: str) -> Case:
    return mf.Penalized(rotated(1 / SPECTRA[name])).smoother(1.0), ridge_share(SPECTRA[name])


def _differences(order: int, periodic: bool) -> Array:
    """The penalty of a square grid."""
    line = np.diff(np.eye(SIDE)[np.arange(SIDE + order * periodic) % SIDE], order, axis=0)
    return np.kron(line.T @ line, np.eye(SIDE)) + np.kron(np.eye(SIDE), line.T @ line)


def signal(model: Callable, penalty: Array, name: str) -> Case:
    """The penalty is fixed, so lam and the weights shape the spectrum. A third is missing."""
    rng = np.random.default_rng(0)
    weights = (rng.random(SIDE**2) > 0.3).astype(float)
    lam, heavy, factor = {
        "flat": (0.1, 0, 1),
        "spiked": (1e3, 6, 1e5),
        "clustered": (30.0, 100, 1e4),
        "decaying": (30.0, 0, 1),
    }[name]
    weights[rng.choice(np.flatnonzero(weights), heavy, replace=False)] = factor
    roots = np.sqrt(weights)
    whitened = roots[:, None] * np.linalg.solve(np.diag(weights) + lam * penalty, np.diag(roots))
    return model(weights).smoother(lam), np.linalg.eigvalsh(whitened).clip(0, 1)


def grid(model: type, name: str) -> Case:
    penalty = _differences(2, model is mf.Circulant)
    return signal(lambda w: model((SIDE, SIDE), weights=w.reshape(SIDE, SIDE)), penalty, name)


def graph(name: str) -> Case:
    laplacian = _differences(1, False)
    adjacency = sparse.csr_array(np.diag(laplacian.diagonal()) - laplacian)
    return signal(lambda w: mf.Graph(adjacency, weights=w), laplacian, name)


def ring(name: str) -> Case:
    root = np.diff(np.eye(SIDE**2)[np.arange(-2, SIDE**2)], 2, axis=0) * 30
    stencil = [30, -60, 30]
    return signal(lambda w: mf.Circulant(SIDE**2, stencil=stencil, weights=w), root.T @ root, name)


MODELS: dict[str, Callable[[str], Case]] = {
    "operator": users_operator,
    "twice": twiced,
    "ridge-tall": partial(regression, mf.Ridge, ridge_share),
    "ridge-wide": partial(regression, mf.Ridge, ridge_share, wide=True),
    "boosted-2": partial(boosted, 2),
    "boosted-100": partial(boosted, 100),
    "flow": partial(regression, mf.GradientFlow, lambda mu: -np.expm1(-mu)),
    "bernstein-20": partial(
        regression, partial(mf.PCR, degree=20), lambda mu: stats.binom.sf(9, 20, ridge_share(mu))
    ),
    "ensemble": ensemble,
    "subsets": subsets,
    "symmetrize": symmetrized,
    "lasso": lasso,
    "penalized": penalized,
    "graph": graph,
    "whittaker-grid": partial(grid, mf.Whittaker),
    "circulant-grid": partial(grid, mf.Circulant),
    "circulant-series": ring,
}


def relative_error(estimate: mf.Estimate, truth: float) -> float:
    """At most 1 if the interval covers the truth, allowing for the reference's own rounding."""
    return abs(sum(estimate.interval) / 2 - truth) / (estimate.half_width + 1e-9 * abs(truth))


def trace_trial(case: Case, seed: int) -> tuple[list[float], str]:
    """The error of tr A and of tr A^2 over the reach of its interval, and the route taken."""
    A, values = case
    traces = mf.trace(A, power=(1, 2), rtol=RTOL, rng=seed)
    errors = [relative_error(found, np.sum(values**k)) for k, found in enumerate(traces, 1)]
    return errors, traces[0].method


def spectrum_trial(case: Case, seed: int) -> tuple[list[float], str]:
    """The total variation error over the tolerance, and the route taken."""
    A, values = case
    N, sizes = mf.spectrum(A, tol=TOL, rng=seed), np.arange(len(values) + 1)
    gaps = N.pmf(sizes) - mf.Spectrum.from_eigenvalues(values).pmf(sizes)
    return [np.abs(gaps).sum() / 2 / TOL], N.method


def cell(trial: Callable, case: Case) -> str:
    """The share of errors within bounds, the seeds, the 95th percentile and the usual route."""
    errors, routes = [], Counter()
    for seed in range(MOST_SEEDS):
        error, route = trial(case, seed)
        errors.append(error)
        routes[route] += 1
        # For Normal errors, stop once 95% coverage is certain at the 1% level.
        spread = np.sqrt(np.sum(np.square(errors), axis=0).max() / stats.chi2.ppf(0.01, seed + 1))
        if seed + 1 >= FEWEST_SEEDS and 1.96 * spread < 1 and np.max(errors) <= 1:
            break
    covered, upper = np.less_equal(errors, 1).mean(axis=0).min(), np.quantile(errors, 0.95, axis=0)
    return f"{covered:.0%} of {len(errors)}, {upper.max():.2f}, {routes.most_common(1)[0][0]}"


def table(trial: Callable, models: list[str]) -> None:
    print(f"| Model | {' | '.join(SPECTRA)} |\n|{'---|' * (len(SPECTRA) + 1)}")
    for model in models:
        cells = [cell(trial, MODELS[model](name)) for name in SPECTRA]
        print(f"| {model} | {' | '.join(cells)} |", flush=True)


def defaults(_: list[str]) -> None:
    """`trace` with nothing but a seed, on five unlike operators."""
    rng = np.random.default_rng(0)
    skew = sparse.random_array((SIZE, SIZE), density=0.005, rng=rng) + 0.3 * sparse.eye_array(SIZE)
    cases = {
        "User's operator, fast decay": users_operator("decaying"),
        "Ridge, sparse, clustered": MODELS["ridge-tall"]("clustered"),
        "Gradient flow, flat": MODELS["flow"]("flat"),
        "Whittaker grid with gaps": MODELS["whittaker-grid"]("flat"),
        "Sparse matrix, not symmetric": (sparse.linalg.aslinearoperator(skew), skew.diagonal()),
    }
    print("| Operator | Coverage | Widest, over tolerance | Median probes | Route |")
    print("|---|---|---|---|---|")
    for label, (A, values) in cases.items():
        found = [mf.trace(A, rng=seed) for seed in range(DEFAULT_SEEDS)]
        coverage = np.mean([relative_error(estimate, values.sum()) <= 1 for estimate in found])
        widest = max(estimate.half_width / (0.01 * abs(estimate.value)) for estimate in found)
        probes = np.median([estimate.n_probes for estimate in found])
        route = Counter(estimate.method for estimate in found).most_common(1)[0][0]
        print(f"| {label} | {coverage:.1%} | {widest:.3f} | {probes:.0f} | {route} |", flush=True)


def _crossed(rng: np.random.Generator) -> tuple[dict[str, Array], list[float]]:
    return {"a": rng.integers(300, size=1500), "b": rng.integers(200, size=1500)}, [1.0, 0.1]


def _nested(rng: np.random.Generator) -> tuple[dict[str, Array], list[float]]:
    pupil = rng.integers(400, size=1500)
    return {"pupil": pupil, "class": pupil // 4}, [0.5, 0.5]


def _few_levels(rng: np.random.Generator) -> tuple[dict[str, Array], list[float]]:
    uneven = (200 * rng.random(1000) ** 3).astype(int)
    return {"few": rng.integers(4, size=1000), "uneven": uneven}, [0.5, 0.02]


def _is_covered(estimate: mf.Estimate, truth: float) -> bool:
    return estimate.interval[0] - 1e-9 <= truth <= estimate.interval[1] + 1e-9


def terms(_: list[str]) -> None:
    """Each seed draws new effects and noise. The worst term's coverage is given."""
    print(
        "| Factors | Variances, direct | Variances, iterative | df, iterative |\n|---|---|---|---|"
    )
    for draw in _crossed, _nested, _few_levels:
        table, variances = draw(rng := np.random.default_rng(0))
        model, covered = mf.Additive(table, list(map(mf.terms.factor, table))), []
        for seed in range(MOST_SEEDS):
            pairs = zip(table.values(), np.sqrt(variances), strict=True)
            y = sum(rng.normal(0, size, codes.max() + 1)[codes] for codes, size in pairs)
            y = y + rng.standard_normal(len(y))
            exact, probed = (model.fit(y, method=m, rng=seed) for m in ("direct", "iterative"))
            dfs = [term.df.value for term in model.fit(y, probed.lam).terms.values()]
            found = [[term.variance for term in fit.terms.values()] for fit in (exact, probed)]
            found.append([term.df for term in probed.terms.values()])
            rows = zip(found, (variances, variances, dfs), strict=True)
            covered.append([list(map(_is_covered, row, truths)) for row, truths in rows])
        shares = np.mean(covered, axis=0).min(axis=1)
        cells = " | ".join(f"{share:.0%}" for share in shares)
        print(f"| {draw.__name__.replace('_', ' ').strip()} | {cells} |", flush=True)


def _response(family: str, eta: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """A draw, and its mean."""
    if family == "binomial":
        return 1.0 * (rng.random(eta.shape) < (mean := special.expit(eta))), mean
    mean = np.exp(eta)
    return rng.poisson(mean) if family == "poisson" else rng.gamma(2, mean / 2), mean


def _factors_of(count: int) -> dict[str, dict[str, Array]]:
    rows, order = np.arange(count), np.random.default_rng(0).permutation(count)
    alone = {f"{size} rows a level": {"a": rows // size} for size in (2, 3, 5, 30)}
    return alone | {
        "crossed, 4 and 4": {"a": rows // 4, "b": order // 4},
        "nested, 3 in 12": {"a": rows // 3, "b": rows // 12},
    }


def families(_: list[str], seeds: int = 25) -> None:
    """Variances of 1: the first's median estimate and coverage. Then the coverage of bands."""
    names, t = ("binomial", "poisson", "gamma"), np.linspace(0, 1, 1200)
    print(f"| Model | {' | '.join(names)} |\n|---|---|---|---|")
    for label, table in _factors_of(len(t)).items():
        model, cells = mf.Additive(table, list(map(mf.terms.factor, table))), []
        for family in names:
            found = []
            for rng in map(np.random.default_rng, range(seeds)):
                eta = sum(rng.standard_normal(len(t))[codes] for codes in table.values()) - 1
                fit = model.fit(_response(family, eta, rng)[0], family=family)
                found.append(fit.terms["a"].variance)
            share = np.mean([_is_covered(variance, 1.0) for variance in found])
            cells.append(f"{np.median([variance.value for variance in found]):.2f}, {share:.0%}")
        print(f"| {label} | {' | '.join(cells)} |", flush=True)
    wave, side = 1.5 * np.sin(9 * t) - 1, np.linspace(0, 4, 20)
    X = np.random.default_rng(0).standard_normal((len(t), 100)) / 10
    for label, model, draw in [
        ("band, series", mf.Whittaker(len(t)), lambda _: wave),
        ("band, grid", mf.Whittaker((20, 20)), lambda _: np.outer(np.sin(side), 2 * np.cos(side))),
        ("band, ridge", mf.Ridge(X), lambda rng: X @ rng.standard_normal(100) - 1),
        ("band, additive", mf.Additive({"t": t, "x": X[:, 0]}), lambda _: wave + 5 * X[:, 0]),
    ]:
        shares = np.zeros(len(names))
        for (j, family), seed in product(enumerate(names), range(seeds)):
            y, mean = _response(family, draw(rng := np.random.default_rng(seed + 1)), rng)
            low, high = model.fit(y, family=family).band()
            shares[j] += np.mean((low <= mean) & (mean <= high)) / seeds
        print(f"| {label} | {' | '.join(f'{share:.0%}' for share in shares)} |", flush=True)


def groups(_: list[str]) -> None:
    """Two groups of Normal columns. New rows are to lie within their prediction intervals."""
    print("| X | Route | Variances | New rows |\n|---|---|---|---|")
    for n, p, method in (400, 100, "direct"), (400, 100, "iterative"), (150, 700, "direct"):
        rng, labels, variances = np.random.default_rng(0), np.arange(p) % 2, np.array([4, 1]) / p
        X = rng.standard_normal((2 * n, p)) * np.geomspace(3, 0.3, p)
        coef = rng.standard_normal((p, MOST_SEEDS)) * np.sqrt(variances)[labels, None]
        y = X @ coef + rng.standard_normal((2 * n, MOST_SEEDS))
        fit = mf.Ridge(X[:n], groups=labels).fit(y[:n], per_target=True, method=method)
        ends = np.array([term.variance.interval for term in fit.terms.values()])
        covered = (ends[:, 0] <= variances[:, None]) & (variances[:, None] <= ends[:, 1])
        values, errors = fit.predict(X[n:], return_stderr=True)
        inside = np.abs(values - y[n:]) < 1.96 * np.sqrt(errors**2 + fit.noise_var)
        shares = covered.mean(axis=1).min(), inside.mean()
        print(f"| {n} x {p} | {method} | {shares[0]:.0%} | {shares[1]:.0%} |", flush=True)


def bands(_: list[str]) -> None:
    """A term beside a factor, with its coverage averaged over the rows."""
    rng, n, count = np.random.default_rng(0), 1000, 40
    x, z, size, level = *rng.random((2, n)), rng.lognormal(8, 2, n), rng.integers(50, size=n)
    table = {"x": x, "z": z, "size": size, "level": level}
    cases = {
        "A wave": (mf.terms.smooth("x"), np.sin(7 * x)),
        "The logarithm of a skewed column": (mf.terms.smooth("size"), np.log(size) / 2),
        "A surface": (mf.terms.tensor("x", "z"), np.sin(5 * x * z)),
    }
    print("| Term | Direct | Iterative |\n|---|---|---|")
    for title, (term, truth) in cases.items():
        noise = rng.normal(0, 0.5, (n, count)) + rng.standard_normal((50, count))[level]
        model, cells = mf.Additive(table, [term, mf.terms.factor("level")]), []
        for method in "direct", "iterative":
            fit = model.fit(truth[:, None] + noise, per_target=True, method=method)
            effect, error = fit.terms[term.name].effect(return_stderr=True)
            misses = np.abs(effect - (truth - truth.mean())[:, None])
            cells.append(f"{np.mean(misses < 1.96 * error):.0%}")
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


TABLES = {
    "families": families,
    "terms": terms,
    "groups": groups,
    "bands": bands,
    "seasons": seasons.coverage,
    "defaults": defaults,
    "trace": partial(table, trace_trial),
    "spectrum": partial(table, spectrum_trial),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    chosen = parser.parse_args()
    for title in chosen.tables:
        print(f"\n{title}\n")
        TABLES[title](chosen.models)
