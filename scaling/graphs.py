"""Graphs of a million nodes, beside SciPy's conjugate gradients, pyamg and imate."""

import os
import time
from contextlib import suppress
from functools import cache, partial

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import cg

import mfshrink as mf
from scaling import graph_workloads
from scaling.harness import duration, report, run, timed
from scaling.workloads import NOISE

SIZE, LAMS, RTOL, DF_RTOL = 10**6, (1, 1000), 1e-6, 1e-2
GRAPHS = {
    "mesh": graph_workloads.mesh,
    "neighbours": graph_workloads.neighbours,
    "power law": graph_workloads.power_law,
}
CORES = os.cpu_count()


@cache
def _graph(name, size=SIZE):
    edges, signal = GRAPHS[name](size)
    return edges, signal + NOISE * np.random.default_rng(1).standard_normal(len(signal))


def _system(edges, lam):
    return sparse.diags_array(1 + lam * edges.sum(axis=1), format="csr") - lam * edges


def _error(found, expected):
    return np.sqrt(np.sum((found - expected) ** 2) / np.sum(expected**2))


class _Stop(Exception):
    pass


def _until_accurate(edges, y, lam, truth, preconditioner, give_up=np.inf):
    """The time at which CG first comes within RTOL of the truth; looking at that is not timed."""
    start = time.perf_counter()
    system, steps, spent = _system(edges, lam), 0, 0.0

    def look(solution):
        nonlocal start, steps, spent
        steps, spent = steps + 1, spent + time.perf_counter() - start
        if _error(solution, truth) <= RTOL or spent > give_up:
            raise _Stop
        start = time.perf_counter()

    with suppress(_Stop):
        cg(system, y, rtol=0, M=preconditioner(system), callback=look)
    return spent, steps


def _jacobi(system):
    return sparse.diags_array(1 / system.diagonal())


def _multigrid(system):
    import pyamg

    return pyamg.smoothed_aggregation_solver(system).aspreconditioner()


def _fit(edges, y, lam, order=1):
    return mf.Graph(edges, order=order).fit(y, lam)


def _fits(name, size=SIZE, with_pyamg=True):
    edges, y = _graph(name, size)
    for lam in LAMS:
        ours = timed(partial(_fit, edges, y, lam), repeat=2)
        truth = ours.result.model.fit(y, lam, rtol=1e-9).fitted
        race, peers = partial(_until_accurate, edges, y, lam, truth), {}
        if with_pyamg:
            peers["pyamg"] = race(_multigrid)
        limit = peers["pyamg"][0] if with_pyamg else np.inf
        peers["Jacobi CG"] = min(race(_jacobi, limit) for _ in range(1 if lam > 1 else 2))
        best = min(peers, key=peers.get)
        notes = [
            f"{ours.result.solve.iterations} steps, error {_error(ours.result.fitted, truth):.0e}"
        ]
        for peer, (seconds, steps) in peers.items():
            end = "stopped after " * (seconds > limit)
            notes.append(f"{peer} {end}{steps} steps" + f" in {duration(seconds)}" * (peer != best))
        job = f"Fit, {name}, lam {lam}" + f", {size:,} nodes" * (size != SIZE)
        target = 1 if size == SIZE else None
        report(job, ours, best, peers[best][0], target=target, notes="; ".join(notes))


def _cheapest_quadrature(system, smoother, df, spread):
    """The Lanczos degree and probe count of least product that meet DF_RTOL in 95% of seeds."""
    probe = np.random.default_rng(0).choice([-1.0, 1.0], system.shape[0])
    exact, biases = probe @ (smoother @ probe), []

    def look(solution):  # m steps of CG give the same quadratic form as m of Lanczos
        biases.append(exact - probe @ solution)
        if biases[-1] < DF_RTOL * df / 10:
            raise _Stop

    with suppress(_Stop):
        cg(system, probe, rtol=0, callback=look)
    room = np.maximum(DF_RTOL * df - np.array(biases), 1e-9)
    counts, degrees = np.ceil((1.65 * spread / room) ** 2), np.arange(1, len(room) + 1)
    best = np.argmin(degrees * np.ceil(counts / CORES))
    return int(degrees[best]), int(counts[best])


def _dfs(name):
    import imate

    edges, _ = _graph(name)
    for lam in LAMS:
        smoother = mf.Graph(edges).smoother(lam)
        df, square = map(float, mf.trace(smoother, power=(1, 2), n_probes=8, rtol=DF_RTOL))
        spread = np.sqrt(2 * (square - df**2 / SIZE))
        system = timed(lambda lam=lam: sparse.csr_matrix(_system(edges, lam)), warm_up=False)
        degree, count = _cheapest_quadrature(system.result, smoother, df, spread)
        drawn = min(count, CORES)
        options = {"min_num_samples": drawn, "max_num_samples": drawn, "num_threads": drawn}
        theirs = timed(
            partial(imate.traceinv, system.result, method="slq", lanczos_degree=degree, **options),
            repeat=2 if degree < 20 else 1,
            warm_up=False,
        )
        seconds = system.seconds + theirs.seconds * np.ceil(count / CORES)
        peer = f"imate: degree {degree}, probes {count}" + f", timed on {drawn}" * (count > drawn)
        ours = timed(lambda lam=lam: mf.trace(mf.Graph(edges).smoother(lam)), repeat=1)
        notes = f"df {ours.result.value:,.0f}, probes {ours.result.n_probes}; {peer}"
        report(f"df, {name}, lam {lam}", ours, "imate", seconds, target=5, notes=notes)


def fits():
    _fits("mesh")
    _fits("neighbours")
    # Around hubs pyamg's coarse matrix is nearly dense, so it can only be run on a small network.
    _fits("power law", with_pyamg=False)
    _fits("power law", 30_000)


def dfs():
    for name in GRAPHS:
        _dfs(name)


def others():
    for name in GRAPHS:
        edges, y = _graph(name)
        gappy = np.where(np.random.default_rng(2).random(SIZE) < 0.3, np.nan, y)
        ours = timed(partial(_fit, edges, gappy, None), repeat=1, warm_up=False)
        report(f"Automatic lam, {name}, 30% missing", ours, notes=f"lam {ours.result.lam:.3g}")
    edges, y = _graph("mesh")
    ours = timed(partial(_fit, edges, y, 1e4, order=2), repeat=1, warm_up=False)
    report("Fit, mesh, order 2, lam 1e4", ours, notes=f"{ours.result.solve.iterations} steps")


if __name__ == "__main__":
    for name in GRAPHS:  # load every kernel
        for lam in (None, *LAMS):
            _fit(*_graph(name, 140_000), lam).df  # noqa: B018
    run(fits, dfs, others)
