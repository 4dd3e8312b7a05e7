"""Levels of expression, leverages and leave-one-out, beside SciPy and scikit-learn."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import scipy.linalg
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg
from threadpoolctl import threadpool_limits

import mfshrink as mf
from scaling import workloads
from scaling.harness import peak_megabytes, report, run, timed

ERROR = 0.01
LAM = {"flights": 5.6, "reviews": 1.8}
CG_RTOL = {"flights": 0.1, "reviews": 0.03}  # about the loosest that can reach ERROR
LAMS = np.geomspace(1e-1, 1e4, 50)


def _rms(errors):
    return np.sqrt(np.mean(errors**2))


def _accuracy(found, truth, chosen=slice(None)):
    low, high = (end[chosen] for end in found.interval)
    return (
        f"error {_rms(found.value[chosen] - truth):.4f}; {found.n_probes} probes; "
        f"intervals cover {np.mean((low <= truth) & (truth <= high)):.1%}"
    )


def scipy_sampler(X, lam, rtol):
    """One sample of 1 - lam * diag(inv(G + lam I)) per seed, for centred X."""
    (n, p), transposed = X.shape, X.T.tocsr()
    means = X.mean(axis=0)
    diagonal = X.power(2).sum(axis=0) - n * means**2 + lam

    def product(v):
        return transposed @ (X @ v) - n * np.einsum("i,i", means, v) * means + lam * v

    system = LinearOperator((p, p), product, dtype=float)
    jacobi = LinearOperator((p, p), lambda v: v / diagonal, dtype=float)

    def sample(seed):
        signs = np.random.default_rng(seed).choice([-1.0, 1.0], p)
        return 1 - lam * signs * cg(system, signs, rtol=rtol, M=jacobi)[0]

    return sample


def _hutchinson(X, lam, rtol, chosen, truth):
    """The probes needed. The peer uses every core, and is told the moment that it is right."""
    sample, cores, total = scipy_sampler(X, lam, rtol), os.cpu_count(), 0
    with ThreadPoolExecutor(cores) as pool, threadpool_limits(1):
        for first in count(0, cores):
            total = total + sum(pool.map(sample, range(first, first + cores)))[chosen]
            if _rms(np.clip(total / (first + cores), 0, 1) - truth) <= ERROR:
                return first + cores


def _loe_of(name):
    return mf.loe(mf.Ridge(getattr(workloads, name)()[0]).smoother(LAM[name]))


def _expression(name):
    X, lam = getattr(workloads, name)()[0], LAM[name]
    chosen = np.random.default_rng(0).choice(X.shape[1], 200, replace=False)
    ours = timed(lambda: mf.loe(mf.Ridge(X).smoother(lam)), repeat=2)
    truth = mf.loe(mf.Ridge(X).smoother(lam), predictors=chosen).value
    theirs = timed(
        lambda: _hutchinson(X, lam, CG_RTOL[name], chosen, truth), repeat=1, warm_up=False
    )
    notes = (
        f"{_accuracy(ours.result, truth, chosen)}; peak {peak_megabytes(_loe_of, name):.0f} MB; "
        f"the peer takes {theirs.result} probes"
    )
    report(
        f"LoE of all of {name}", ours, "Hutchinson on SciPy `cg`", theirs, target=10, notes=notes
    )


def flights():
    _expression("flights")


def reviews():
    _expression("reviews")


def _dense_inverse(X, lam):
    """X with a column of ones, and the inverse of its penalised Gram matrix."""
    Z = sparse.hstack([X, np.ones((X.shape[0], 1))], "csr")
    system = (Z.T @ Z).toarray() + np.diag(np.append(np.full(X.shape[1], lam), 0))
    return Z, scipy.linalg.cho_solve(scipy.linalg.cho_factor(system), np.eye(len(system)))


def _dense_leverages(Z, inverse):
    slabs = (Z[start : start + 5000] for start in range(0, Z.shape[0], 5000))
    return np.concatenate([rows.multiply(rows @ inverse).sum(axis=1) for rows in slabs])


def diagonals():
    X, lam = workloads.flights_small()[0], 10.0
    Z, inverse = _dense_inverse(X, lam)
    truths = {mf.leverage: _dense_leverages(Z, inverse), mf.loe: 1 - lam * inverse.diagonal()[:-1]}
    for function, truth in truths.items():
        ours = timed(lambda function=function: function(mf.Ridge(X).smoother(lam)))
        report(f"`{function.__name__}` of flights-small", ours, notes=_accuracy(ours.result, truth))


def leave_one_out():
    from sklearn.linear_model import RidgeCV

    X, y = workloads.flights_small()
    ours = timed(lambda: mf.Ridge(X).path(y, LAMS, criterion="loo").score)
    # The peer takes seconds for each lam, so it is given a quarter of them, with the best one.
    peer = RidgeCV(LAMS[::4], store_cv_results=True)
    theirs = timed(lambda: peer.fit(X, y).cv_results_.mean(axis=0), repeat=1, warm_up=False)
    errors, best = ours.result[::4] / theirs.result - 1, theirs.result.argmin()
    notes = (
        f"{errors[best]:+.3%} at the best lam, at most {np.abs(errors).max():.2%} elsewhere; "
        f"picks lam {LAMS[ours.result.argmin()]:.3g}, the peer {LAMS[::4][best]:.3g}"
    )
    report(
        "Leave-one-out, 50 lams", ours, "`RidgeCV`, 13 of the lams", theirs, target=50, notes=notes
    )


def uneven_design(seed=0, n=12_000, p=2_000):
    """Sparse rows of log-normal length, so that a few have leverages near 1."""
    rng = np.random.default_rng(seed)
    X = sparse.random_array((n, p), density=10 / p, rng=rng, data_sampler=rng.standard_normal)
    X = (sparse.diags_array(rng.lognormal(0, 1, n)) @ X).tocsr()
    return X, X @ rng.standard_normal(p) / 5 + rng.standard_normal(n)


def dense_scores(X, y, lam):
    """The exact leave-one-out error and GCV."""
    Z, inverse = _dense_inverse(X, lam)
    residuals, room = y - Z @ (inverse @ (Z.T @ y)), 1 - _dense_leverages(Z, inverse)
    return np.mean((residuals / room) ** 2), np.mean(residuals**2) / room.mean() ** 2


def uneven():
    X, y = uneven_design()

    def search():
        fit = mf.Ridge(X).fit(y, criterion="loo")
        return fit.lam, fit.score

    ours = timed(search, repeat=1)
    lam, score = ours.result
    exact, gcv = dense_scores(X, y, lam)
    notes = f"{score / exact - 1:+.2%} at the lam chosen, {lam:.3g}; GCV {gcv / exact - 1:+.0%}"
    report("Leave-one-out search, uneven leverages", ours, notes=notes)


if __name__ == "__main__":
    run(flights, reviews, diagonals, leave_one_out, uneven)
