"""Whittaker on grids, beside preconditioned CG, SciPy's direct solvers, pyamg and imate."""

from contextlib import suppress
from functools import partial
from itertools import product

import numpy as np
from scipy import sparse
from scipy.linalg import solveh_banded
from scipy.sparse.linalg import LinearOperator, cg, splu

import mfshrink as mf
from scaling import workloads
from scaling.harness import peak_megabytes, report, run, timed

LAM, RTOL, DF_RTOL = 1e3, 1e-6, 1e-3
MOST_AMG_STEPS = 100
SIZES = [(256, 2), (1024, 2), (4096, 2), (64, 3), (256, 3)]
LAMS = [1e-2, 1e2, 1e8]
UNEVEN_LAMS = [(1e4, 1e-2, 1e-2), (1e2, 1e8, 1e8)]


def _smooth(y, lam=None, **options):
    return mf.smooth(y, lam, axis=tuple(range(y.ndim)), **options)


def _error(found, expected):
    return np.linalg.norm(found.ravel() - expected.ravel()) / np.linalg.norm(expected)


def _name(side, axes):
    return " x ".join([str(side)] * axes)


def _line_penalty(n):
    differences = sparse.diags_array([1.0, -2.0, 1.0], offsets=range(3), shape=(n - 2, n))
    return sparse.csr_array(differences.T @ differences)


def _assembled(y):
    """W + lam P and W for a square grid, and W y."""
    line = _line_penalty(len(y))
    weights = sparse.diags_array(np.isfinite(y).ravel().astype(float))
    system = weights + LAM * sparse.kronsum(line, line)
    return sparse.csr_array(system), weights, np.nan_to_num(y).ravel()


def _by_lu(system, rhs):
    symmetric = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    return splu(system.T, permc_spec="MMD_AT_PLUS_A", **symmetric).solve(rhs)


def _by_band(system, rhs):
    lower = sparse.tril(system).todia()
    band = np.zeros((1 - lower.offsets.min(), len(rhs)), order="F")
    band[-lower.offsets] = lower.data
    return solveh_banded(band, rhs, overwrite_ab=True, lower=True, check_finite=False)


def _watch(errors, expected, solution):
    errors.append(_error(solution, expected))
    if errors[-1] <= RTOL:
        raise StopIteration


def _by_amg(system, rhs, expected):
    """The steps taken and the error reached. The true error stops it, which no user could do."""
    import pyamg

    side = round(np.sqrt(len(rhs)))
    across, down = np.indices((side, side)).reshape(2, -1) / side
    near_null = np.column_stack([np.ones(len(rhs)), across, down])
    solver, errors = pyamg.smoothed_aggregation_solver(system, B=near_null), []
    watch = partial(_watch, errors, expected)
    with suppress(StopIteration):
        solver.solve(rhs, tol=1e-14, maxiter=MOST_AMG_STEPS, accel="cg", callback=watch)
    return len(errors), errors[-1]


def _by_separable_cg(y, steps, watch=None):
    """CG, preconditioned by the eigenvectors of a complete grid that has the mean weight."""
    line = LAM * _line_penalty(len(y))
    (values, vectors), observed = np.linalg.eigh(line.toarray()), np.isfinite(y)
    gains = 1 / (observed.mean() + values[:, None] + values)

    def product(z):
        z = z.reshape(y.shape)
        return observed * z + line @ z + z @ line

    def precondition(r):
        return vectors @ (gains * (vectors.T @ r.reshape(y.shape) @ vectors)) @ vectors.T

    A, M = (LinearOperator((y.size,) * 2, f, dtype=float) for f in (product, precondition))
    return cg(A, np.nan_to_num(y).ravel(), rtol=0, maxiter=steps, M=M, callback=watch)[0]


def separable():
    """The peer is told how many steps reach RTOL, and checks nothing."""
    for gaps, target, repeat in (("random", 4, 5), ("hole", 20, 1)):
        y, errors = workloads.grid(512, gaps), []
        expected = _smooth(y, LAM, rtol=1e-9).fitted
        ours = timed(lambda y=y: _smooth(y, LAM), repeat=5)
        with suppress(StopIteration):
            _by_separable_cg(y, 1000, partial(_watch, errors, expected))
        theirs = timed(partial(_by_separable_cg, y, len(errors)), repeat=repeat, warm_up=False)
        notes = (
            f"our error {_error(ours.result.fitted, expected):.0e}; "
            f"its error {errors[-1]:.0e} after {len(errors)} steps"
        )
        report(f"512 x 512, {gaps}", ours, "separable `cg`", theirs, target=target, notes=notes)


def _against_solvers(gaps):
    import pyamg  # noqa: F401  (imports are not timed)

    y, job = workloads.grid(512, gaps), f"512 x 512, {gaps}"
    ours, (system, _, rhs) = timed(lambda: _smooth(y, LAM), repeat=5), _assembled(y)
    once = {"repeat": 1, "warm_up": False}
    direct = {
        "SciPy `splu`": timed(lambda: _by_lu(system, rhs), **once),
        "SciPy `solveh_banded`": timed(lambda: _by_band(system, rhs), **once),
    }
    expected = direct["SciPy `splu`"].result
    notes = f"our error {_error(ours.result.fitted, expected):.0e}"
    for peer, timing in direct.items():
        report(job, ours, peer, timing, target=20, notes=notes)
    amg = timed(lambda: _by_amg(system, rhs, expected), **once)
    notes = "its error {1:.0e} after {0} steps".format(*amg.result)
    report(job, ours, "pyamg", amg, target=20, notes=notes)


def random_gaps():
    _against_solvers("random")


def hole():
    _against_solvers("hole")


def df():
    """imate is timed on a few probes, and charged for as many as its 95% interval would need."""
    import imate

    y, timed_probes = workloads.grid(512), 4
    observed = np.isfinite(y)

    def smoother():
        return mf.Whittaker(y.shape, weights=observed).smoother(LAM)

    ours = timed(lambda: mf.trace(smoother(), rtol=DF_RTOL))
    # One probe of signs has variance 2 (tr A^2 - the sum of squared leverages).
    squares = mf.trace(smoother(), power=2).value - ours.result.value**2 / observed.sum()
    needed = round(2 * squares * (1.96 / (DF_RTOL * ours.result.value)) ** 2)
    system, weights, _ = _assembled(y)
    options = {
        "B": sparse.csr_matrix(weights),
        "assume_matrix": "sym_pos",
        "solver_tol": 1e-2,  # at 3e-2 its bias alone exceeds the tolerance
        "orthogonalize": False,
        "min_num_samples": timed_probes,
        "max_num_samples": timed_probes,
    }
    matrix = sparse.csr_matrix(system)
    theirs = timed(
        lambda: imate.traceinv(matrix, method="hutchinson", **options), repeat=1, warm_up=False
    )
    notes = (
        f"{ours.result.n_probes} probes; imate's time is extrapolated "
        f"from {timed_probes} probes to {needed:,}"
    )
    seconds = theirs.seconds * needed / timed_probes
    report("df to 1e-3, 512 x 512", ours, "imate", seconds, target=20, notes=notes)


def automatic():
    y, truth = workloads.grid(1024), workloads.grid(1024, None)
    truth -= workloads.NOISE * np.random.default_rng(0).standard_normal(y.shape)
    ours = timed(lambda: _smooth(y), repeat=2)
    lam = ours.result.lam
    fixed = timed(lambda: _smooth(y, lam))
    best = min(_error(_smooth(y, lam * r).fitted, truth) for r in np.geomspace(0.25, 4, 13))
    notes = (
        f"{ours.seconds / fixed.seconds:.1f} solves; error against the true surface "
        f"{_error(ours.result.fitted, truth) / best - 1:.1%} above the best lam's"
    )
    report(
        "Automatic lam, 1024 x 1024", ours, "our fixed-lam fit", fixed, target=1 / 15, notes=notes
    )


def _fit_largest():
    _smooth(workloads.grid(4096, "hole"), LAM)


def memory():
    print(f"4096 x 4096 with a hole peaks at {peak_megabytes(_fit_largest):,.0f} MB")


def sizes():
    _smooth(workloads.grid(64), LAM)
    for gaps, (side, axes) in product(("random", "hole"), SIZES):
        y = workloads.grid(side, gaps, axes=axes)
        ours = timed(lambda y=y: _smooth(y, LAM), repeat=2 if y.size > 2**22 else 5, warm_up=False)
        notes = f"{1e9 * ours.seconds / y.size:.0f} ns a cell"
        report(f"{_name(side, axes)}, {gaps}", ours, notes=notes)


def most_iterations(side, axes, order, lams):
    """The worst over these lams, with random gaps and with a hole."""
    grids = [workloads.grid(side, gaps, axes=axes) for gaps in ("random", "hole")]
    return max(_smooth(y, lam, order=order).solve.iterations for y, lam in product(grids, lams))


def iterations():
    for side, axes in SIZES:
        counts = [most_iterations(side, axes, order, LAMS) for order in (1, 2, 3)]
        uneven = most_iterations(side, axes, 2, [lam[:axes] for lam in UNEVEN_LAMS])
        print(f"| {_name(side, axes)} | {' | '.join(map(str, [*counts, uneven]))} |", flush=True)


if __name__ == "__main__":
    run(separable, random_gaps, hole, df, automatic, sizes, memory, iterations)
