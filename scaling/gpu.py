"""Checks and times the work on a GPU: ``python -m scaling.gpu``.

It needs PyTorch, and for the peers CuPy and linear_operator. A row whose peer is missing times ours
alone. Without a GPU it rehearses on PyTorch's CPU tensors, at small sizes and with no target.
"""

import subprocess
import sys
import warnings
from functools import partial
from importlib.util import find_spec
from inspect import signature
from itertools import product
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import scipy.sparse.linalg
import torch

import mfshrink as mf
from scaling import workloads
from scaling.harness import report, run, timed

HAS_GPU = torch.cuda.is_available()
PLACE = "cuda" if HAS_GPU else "cpu"
LAM, RTOL, LOGDET_RTOL = 10.0, 1e-6, 1e-3
warnings.filterwarnings("ignore", "Sparse .* tensor support is in beta")


def _target(ratio):
    return ratio if HAS_GPU else None


def _goal(seconds):
    return ("the target on an H100", seconds) if HAS_GPU else ()


def _finished(call):
    """A call that returns only when the device is idle."""

    def waited():
        result = call()
        if HAS_GPU:
            torch.cuda.synchronize()
        return result

    return waited


def _tensor(X):
    if not sp.issparse(X):
        return torch.tensor(X, device=PLACE)
    rows = sp.csr_array(X, dtype=float).sorted_indices()
    parts = map(_tensor, (rows.indptr, rows.indices, rows.data))
    return torch.sparse_csr_tensor(*parts, size=rows.shape, check_invariants=False)


def tests():
    folder = Path(__file__).parent.parent / "tests" / "devices"
    chosen = "cuda or cupy" if HAS_GPU else "hessian"
    outcome = subprocess.run([sys.executable, "-m", "pytest", "-q", folder, "-k", chosen])
    if outcome.returncode:
        sys.exit("the tests failed, so the times would mean nothing")


def zipf():
    scale = 50 if HAS_GPU else 0.1
    X, y = map(_tensor, workloads.zipf(scale))
    made = timed(_finished(lambda: mf.Ridge(X)), repeat=1)
    model, job = made.result, f"zipf x {scale:g}"
    report(f"{job}, making the model", made)
    one = timed(_finished(lambda: model.fit(y, LAM).coef))
    report(f"{job}, one fit", one, *_goal(0.2), target=1)
    chosen = timed(_finished(lambda: model.fit(y).df), repeat=2)
    report(f"{job}, lam and df", chosen, *_goal(1.5), target=1)


def _peers_cg(X, y):
    """From a tolerance to the coefficients, by CG with a Jacobi preconditioner."""
    if not HAS_GPU:
        linalg, xp = scipy.sparse.linalg, np
    else:
        import cupy as xp
        import cupyx.scipy.sparse
        import cupyx.scipy.sparse.linalg as linalg

        X, y = cupyx.scipy.sparse.csr_matrix(X.astype(float)), xp.asarray(y)
    (n, p), transpose = X.shape, X.T.tocsr()

    def solve(rtol):
        means = transpose @ xp.ones(n) / n
        diagonal = transpose.power(2) @ xp.ones(n) - n * means**2 + LAM

        def times(v):
            return transpose @ (X @ v) - n * means * (means @ v) + LAM * v

        system, jacobi = (
            linalg.LinearOperator((p, p), matvec=f, dtype=float)
            for f in (times, lambda v: v / diagonal)
        )
        rhs = transpose @ (y - y.mean())
        name = "rtol" if "rtol" in signature(linalg.cg).parameters else "tol"  # by CuPy's version
        coef = linalg.cg(system, rhs, M=jacobi, **{name: rtol})[0]
        return coef.get() if HAS_GPU else coef

    return solve


def flights():
    X, y = workloads.flights() if HAS_GPU else workloads.flights_small()
    truth = mf.Ridge(X).fit(y, LAM, rtol=1e-10).coef
    placed, response = _tensor(X), _tensor(y)

    def error(coef):
        return np.linalg.norm(coef - truth) / np.linalg.norm(truth)

    ours = timed(_finished(lambda: mf.Ridge(placed).fit(response, LAM, rtol=RTOL).coef))
    notes = f"error {error(ours.result.cpu().numpy()):.1g}, with the model's set-up"
    if HAS_GPU and not find_spec("cupy"):
        return report("flights, one fit", ours, notes=notes)
    solve = _peers_cg(X, y)
    rtol = next(t for t in 10.0 ** -np.arange(5, 14, 0.5) if error(solve(t)) <= RTOL)
    peer = "cupyx cg" if HAS_GPU else "SciPy cg"
    report(
        "flights, one fit", ours, peer, timed(partial(solve, rtol)), target=_target(2), notes=notes
    )


def _gpytorch(kernel, noise, rank, degree, probes):
    from linear_operator import settings, to_linear_operator

    with (
        settings.max_cholesky_size(0),
        settings.min_preconditioning_size(0),
        settings.max_preconditioner_size(rank),
        settings.num_trace_samples(probes),
        settings.max_lanczos_quadrature_iterations(degree),
        settings.max_cg_iterations(degree + 1),
        warnings.catch_warnings(action="ignore"),
    ):
        return float(to_linear_operator(kernel).add_jitter(noise).logdet())


def logdet():
    size, noise = 30_000 if HAS_GPU else 600, 0.01
    points = _tensor(np.random.default_rng(0).random((size, 2)))
    distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
    distances *= 3**0.5 / 0.2
    kernel = (1 + distances) * torch.exp(-distances)  # Matern 3/2
    del distances
    A = kernel + noise * torch.eye(size, device=PLACE, dtype=kernel.dtype)
    truth = 2 * float(torch.linalg.cholesky(A).diagonal().log().sum())
    rtol = LOGDET_RTOL if HAS_GPU else 3e-2
    ours = timed(_finished(lambda: mf.logdet(A, rtol=rtol)))
    job, notes = f"logdet, kernel of {size:,}", f"error {abs(ours.result.value / truth - 1):.1g}"
    if not find_spec("linear_operator"):
        return report(job, ours, notes=notes)
    times = {}
    for setting in product((15, 100, 400), (20, 80), (10, 40)):
        peer = partial(_gpytorch, kernel, noise, *setting)
        # Ours holds the tolerance 95% of the time, which is two standard errors.
        if np.sqrt(np.mean([(peer() / truth - 1) ** 2 for _ in range(3)])) <= rtol / 2:
            times[setting] = timed(_finished(peer), repeat=1, warm_up=False).seconds
    if not times:
        return report(job, ours, notes=f"{notes}; no setting of linear_operator was as accurate")
    best = min(times, key=times.get)
    peer = "linear_operator: rank {}, degree {}, {} probes".format(*best)
    report(job, ours, peer, times[best], target=_target(2), notes=notes)


if __name__ == "__main__":
    run(tests, zipf, flights, logdet)
