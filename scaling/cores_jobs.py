"""The jobs of `scaling.cores`. Each builds its input, and returns the call to be timed."""

import numpy as np

import mfshrink as mf
from mfshrink import terms
from scaling import additive_workloads, graph_workloads, workloads

JOBS = {}


def job(title):
    def listed(build):
        JOBS[build.__name__] = title, build
        return build

    return listed


def automatic(model, y, **options):
    fit = model.fit(y, **options)
    return fit.lam, fit.df


@job("Ridge, flights, automatic lam and df")
def flights():
    X, y = workloads.flights()
    return lambda: automatic(mf.Ridge(X), y)


@job("Ridge, flights, 256 probes")
def probes():
    X, _ = workloads.flights()
    return lambda: mf.trace(mf.Ridge(X).smoother(10.0), n_probes=256)


@job("Ridge, zipf x 10, one fit")
def zipf_fit():
    X, y = workloads.zipf(10)
    return lambda: mf.Ridge(X).fit(y, 10.0).coef


@job("Ridge, zipf x 10, automatic lam and df")
def zipf():
    X, y = workloads.zipf(10)
    return lambda: automatic(mf.Ridge(X), y)


@job("Gradient flow, reviews, automatic lam and df")
def flow():
    X, y = workloads.reviews()
    return lambda: automatic(mf.GradientFlow(X), y)


@job("Sharp PCR, reviews, 200 components")
def pcr():
    X, y = workloads.reviews()
    return lambda: mf.PCR(X).fit(y, n_components=200, rtol=1e-2).coef


@job("Grid of 2048², 30% missing, one fit")
def grid():
    y = workloads.grid(2048)
    return lambda: mf.Whittaker(y.shape).fit(y, 1000.0).fitted


@job("Grid of 1024², 30% missing, automatic lam")
def grid_search():
    y = workloads.grid(1024)
    return lambda: mf.Whittaker(y.shape).fit(y).fitted


@job("Mesh of 1e6 nodes, one fit")
def mesh():
    edges, signal = graph_workloads.mesh(10**6)
    y = signal + workloads.NOISE * np.random.default_rng(0).standard_normal(len(signal))
    return lambda: mf.Graph(edges).fit(y, 1000.0).fitted


@job("Circulant of 1e7, automatic lam")
def circulant():
    _, y = workloads.series(10**7)
    return lambda: mf.Circulant(len(y)).fit(y).fitted


@job("Series of 1e7, lam by REML")
def series():
    _, y = workloads.series(10**7)
    return lambda: mf.Whittaker(len(y)).fit(y, criterion="reml").fitted


@job("20,000 series of 500, a lam for each")
def batch():
    y = workloads.batch(20_000)
    return lambda: mf.smooth(y, axis=1, per_target=True).fitted


@job("Additive, flights, 8 factors by REML")
def additive():
    table, factors = additive_workloads.flights(), additive_workloads.ALL_FACTORS
    return lambda: mf.Additive(table, list(map(terms.factor, factors))).fit(table["arr_delay"]).lam


@job("Logistic ridge, flights, automatic lam")
def logistic():
    X, y = workloads.flights()
    return lambda: mf.Ridge(X).fit(1.0 * (y > 15), family="binomial").coef


@job("Seasons of 24 and 168 in 1e6 points")
def seasons():
    _, y = workloads.hourly(10**6)
    return lambda: mf.smooth(y, period=(24, 168)).fitted


@job("The same in 32 series of 50,000, with lams for each")
def seasons_batch():
    y = workloads.hourly(32 * 50_000)[1].reshape(32, -1)
    return lambda: mf.smooth(y, period=(24, 168), axis=1, per_target=True).fitted
