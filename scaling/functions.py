"""Log determinants and traces of functions, beside imate and scikit-primate.

The peers need a degree and a number of probes. The `tune` row finds the cheapest pair whose
truncation error and 95% sampling error together meet the tolerance, knowing the true error of each
degree. Short runs give their time for a step, which is scaled up, so their set-up is not counted.
Ours is given only the tolerance.

Times are wall time, and imate is given as many threads as mfshrink. The rows `grid kernel flights`
take about a minute, and `coverage` three.
"""

from functools import cache, partial

import numpy as np
import scipy.sparse as sp
from scipy.fft import dct, idct
from scipy.spatial.distance import cdist

import mfshrink as mf
from mfshrink.linalg.lanczos import Lanczos
from mfshrink.parallel.threads import thread_count
from scaling import workloads
from scaling.harness import report, run, timed

FLIGHTS_LAM = 5.6
FUNCTIONS = {"log": np.log, "inverse": np.reciprocal}

# The peers' degree and probes, by matrix, function and rtol.
TUNED = {
    ("grid", "log", 1e-2): (6, 1),
    ("grid", "log", 1e-3): (20, 6),
    ("grid", "log", 1e-4): (40, 424),
    ("grid", "inverse", 1e-2): (46, 2),
    ("kernel", "log", 1e-2): (79, 2),
    ("kernel", "log", 1e-3): (153, 131),
    ("kernel", "inverse", 1e-2): (153, 2),
    ("flights", "log", 1e-2): (49, 1),
    ("flights", "log", 1e-3): (125, 2),
    ("flights", "log", 1e-4): (154, 207),
    ("flights", "inverse", 1e-2): (113, 1),
    ("flights", "inverse", 1e-3): (190, 37),
}


@cache
def _grid():
    """The Laplacian of a 1,000 x 1,000 grid plus 0.01, as the precision of a Markov field."""
    steps = sp.diags_array([1.0, -1.0], offsets=[0, 1], shape=(999, 1000))
    return sp.csr_matrix(sp.kronsum(steps.T @ steps, steps.T @ steps) + 0.01 * sp.eye_array(10**6))


@cache
def _kernel():
    """A Matern 3/2 kernel of length 0.2 on 5,000 points of a square, plus noise of 0.01."""
    points = np.random.default_rng(0).random((5000, 2))
    distances = cdist(points, points) * (3**0.5 / 0.2)
    return (1 + distances) * np.exp(-distances) + 0.01 * np.eye(5000)


@cache
def _flights():
    X = workloads.flights()[0]
    return sp.csr_matrix(X.T @ X + FLIGHTS_LAM * sp.eye_array(X.shape[1]))


MATRICES = {"grid": _grid, "kernel": _kernel, "flights": _flights}


def _imate(A, name, degree, probes):
    import imate

    counts = {"min_num_samples": probes, "max_num_samples": probes, "num_threads": thread_count()}
    measure = imate.logdet if name == "log" else imate.traceinv
    return lambda: measure(A, method="slq", lanczos_degree=degree, orthogonalize=0, **counts)


def _primate(A, name, degree, probes):
    from primate.operators import MatrixFunction
    from primate.trace import hutch

    def call():
        function = MatrixFunction(A, fun=FUNCTIONS[name], deg=degree, orth=0)
        return hutch(function, converge="count", count=probes, batch=probes, seed=0)

    return call


@cache
def _seconds_per_step(matrix, peer, probes):
    """Of one probe among so many. A short run spares the peers their larger eigenproblems."""
    short, long = (
        timed(peer(MATRICES[matrix](), "log", degree, probes), repeat=3, warm_up=False).seconds
        for degree in (4, 20)
    )
    return (long - short) / 16 / probes


def _compare(matrix):
    A = MATRICES[matrix]()
    for (own, name, rtol), (degree, probes) in TUNED.items():
        if own != matrix:
            continue
        call = partial(mf.trace, A, function=FUNCTIONS[name], rtol=rtol)
        ours = timed(call) if degree * probes < 1000 else timed(call, repeat=1, warm_up=False)
        together = min(probes, thread_count())
        peers = {p.__name__[1:]: _seconds_per_step(matrix, p, together) for p in (_imate, _primate)}
        best = min(peers, key=peers.get)
        report(
            f"{name}, {matrix}, rtol {rtol:g}",
            ours,
            f"{best}, degree {degree}, {probes} probes",
            peers[best] * degree * probes,
            target=2,
            notes=ours.result.summary(),
        )


def grid():
    _compare("grid")


def kernel():
    _compare("kernel")


def flights():
    _compare("flights")


def tune():
    for matrix, make in MATRICES.items():
        A = make()
        signs = np.random.default_rng(0).choice(
            [-1.0, 1.0], (A.shape[0], 1 if matrix == "grid" else 16)
        )
        lanczos = Lanczos(lambda block: A @ block, signs)  # noqa: B023
        lanczos.advance(last := {"grid": 150, "kernel": 250, "flights": 900}[matrix])
        degrees = np.unique(np.geomspace(2, last, 60).astype(int))
        rules = [lanczos.gauss_rule(0, degree) for degree in degrees]
        ends = [lanczos.gauss_rule(column) for column in range(signs.shape[1])]
        for name, f in FUNCTIONS.items():
            values = np.array([weights @ f(nodes) for nodes, weights in rules])
            nodes, weights = rules[-1]
            if matrix == "grid":  # the diagonal is all but constant, so one rule gives the variance
                deviation = np.sqrt(2 * weights @ (f(nodes) - values[-1] / len(signs)) ** 2)
            else:
                deviation = np.std([weights @ f(nodes) for nodes, weights in ends], ddof=1)
            for rtol in (1e-2, 1e-3, 1e-4) if name == "log" else (1e-2, 1e-3):
                room = rtol * abs(values[-1]) - np.abs(values - values[-1])
                probes = np.ceil((1.96 * deviation / np.maximum(room, 1e-9)) ** 2)
                best = np.argmin(degrees * probes)
                print(f"    {(matrix, name, rtol)}: ({degrees[best]}, {probes[best]:.0f}),")


def _rotated(values):
    def times(block):
        return idct(values[:, None] * dct(block, axis=0, norm="ortho"), axis=0, norm="ortho")

    return mf.operator(times, len(values))


def _covered(name, A, truth, seeds, **options):
    runs = [mf.trace(A, rng=seed, **options) for seed in range(seeds)]
    hits = sum(run.interval[0] <= truth <= run.interval[1] for run in runs)
    probes = np.median([run.n_probes for run in runs])
    print(f"| {name} | {hits} of {seeds} | {probes:g} probes |", flush=True)


def coverage():
    """How often the interval holds the truth, where nothing is decomposed."""
    for condition in 1e4, 1e8:
        spectra = {
            "geometric": np.geomspace(1 / condition, 1, 512),
            "a tail of 5%": np.r_[np.geomspace(1 / condition, 1, 26), np.linspace(0.3, 1, 486)],
            "3 outliers": np.r_[np.arange(1, 4) / condition, np.linspace(0.01, 1, 509)],
        }
        for name, values in spectra.items():
            options = {"function": np.log, "rtol": 0.1, "method": "hutchinson"}
            truth, seeds = np.log(values).sum(), 25 if name == "geometric" else 50
            _covered(f"log, {name}, {condition:.0e}", _rotated(values), truth, seeds, **options)
        # A sparse matrix of small blocks, whose eigenvectors a few long probes can miss.
        values = np.r_[
            np.arange(1, 31) / 30 / condition**0.5, 9 / condition, np.linspace(2, 9, 6113)
        ]
        turns = np.linalg.qr(np.random.default_rng(0).normal(size=(768, 8, 8)))[0]
        blocks = turns * values.reshape(8, -1).T[:, None] @ turns.transpose(0, 2, 1)
        A = sp.block_diag(list(blocks), "csr")
        for function, rtol in (np.log, 0.03), (np.reciprocal, 0.3):
            name = f"{function.__name__}, blocks of 8, {condition:.0e}"
            _covered(name, A, function(values).sum(), 50, function=function, rtol=rtol)
        points = np.random.default_rng(0).random((600, 2))
        A = np.exp(-25 * cdist(points, points, "sqeuclidean"))
        A += np.linalg.norm(A, 2) / condition * np.eye(600)
        for function in FUNCTIONS.values():
            truth = function(np.linalg.eigvalsh(A)).sum()
            name = f"{function.__name__}, Gaussian kernel, {condition:.0e}"
            _covered(name, A, truth, 50, function=function, rtol=0.1, max_probes=1000)
    line = 2 - 2 * np.cos(np.pi * np.arange(364) / 364)
    steps = sp.diags_array([1.0, -1.0], offsets=[0, 1], shape=(363, 364))
    for shift, function, rtol in (
        (8e-8, np.log, 1e-2),
        (0.1, np.log, 1.5e-3),
        (0.1, np.reciprocal, 1e-2),
    ):
        A = sp.csr_array(
            sp.kronsum(steps.T @ steps, steps.T @ steps) + shift * sp.eye_array(364**2)
        )
        truth = function(np.add.outer(line, line) + shift).sum()
        name = f"{function.__name__}, grid of 364 x 364, {8 / shift:.0e}"
        _covered(name, A, truth, 50, function=function, rtol=rtol)


if __name__ == "__main__":
    run(grid, kernel, flights, tune, coverage)
