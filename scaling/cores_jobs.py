"""The jobs of `scaling.cores`. Each builds its input at a share of full size, for a call."""

import numpy as np

import mfshrink as mf
from scaling import graph_workloads, workloads

JOBS = {}


def job(title, target=8):
    """List a job, with its target on 16 cores."""

    def listed(build):
        JOBS[build.__name__] = title, target, build
        return build

    return listed


def first_rows(workload, share):
    X, y = workload
    rows = int(share * len(y))
    return workload if share == 1 else (X[:rows], y[:rows])


def automatic(model, y, **options):
    fit = model.fit(y, **options)
    return fit.lam, fit.df


@job("Ridge, flights, automatic lam and df", 4)
def flights(share):
    X, y = first_rows(workloads.flights(), max(share, 0.2))
    return lambda: automatic(mf.Ridge(X), y)


@job("Ridge, flights, 256 probes")
def probes(share):
    X, _ = first_rows(workloads.flights(), max(share, 0.2))
    return lambda: mf.trace(mf.Ridge(X).smoother(10.0), n_probes=int(256 * share) + 8 * (share < 1))


@job("Ridge, zipf x 10, one fit")
def zipf_fit(share):
    X, y = workloads.zipf(10 if share == 1 else 1)
    return lambda: mf.Ridge(X).fit(y, 10.0).coef


@job("Ridge, zipf x 10, automatic lam and df")
def zipf(share):
    X, y = workloads.zipf(10 if share == 1 else 1)
    return lambda: automatic(mf.Ridge(X), y)


@job("Gradient flow, reviews, automatic lam and df")
def flow(share):
    X, y = first_rows(workloads.reviews(), max(share, 0.2))
    return lambda: automatic(mf.GradientFlow(X), y)


@job("Sharp PCR, reviews, 200 components")
def pcr(share):
    X, y = first_rows(workloads.reviews(), max(share, 0.2))
    return lambda: mf.PCR(X).fit(y, n_components=max(10, int(200 * share)), rtol=1e-2).coef


@job("Grid of 2048², 30% missing, one fit")
def grid(share):
    y = workloads.grid(int(2048 * share**0.5))
    return lambda: mf.Whittaker(y.shape).fit(y, 1000.0).fitted


@job("Grid of 1024², 30% missing, automatic lam")
def grid_search(share):
    y = workloads.grid(int(1024 * share**0.5))
    return lambda: mf.Whittaker(y.shape).fit(y).fitted


@job("Mesh of 1e6 nodes, one fit")
def mesh(share):
    edges, signal = graph_workloads.mesh(int(1e6 * share))
    y = signal + workloads.NOISE * np.random.default_rng(0).standard_normal(len(signal))
    return lambda: mf.Graph(edges).fit(y, 1000.0).fitted


@job("Circulant of 1e7, automatic lam")
def circulant(share):
    _, y = workloads.series(int(1e7 * share))
    return lambda: mf.Circulant(len(y)).fit(y).fitted


@job("Series of 1e7, lam by REML")
def series(share):
    _, y = workloads.series(int(1e7 * share))
    return lambda: mf.Whittaker(len(y)).fit(y, criterion="reml").fitted


@job("20,000 series of 500, a lam for each")
def batch(share):
    y = workloads.batch(int(20_000 * share))
    return lambda: mf.smooth(y, axis=1, per_target=True).fitted
