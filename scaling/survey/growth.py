"""How time and memory grow when a job is 10 times as large: ``python -m scaling.survey.growth``."""

import tracemalloc

import numpy as np

import mfshrink as mf
from scaling.harness import duration, timed
from scaling.survey.designs import even_sparse
from scaling.survey.extensions import response, seasonal, shifted_laplacian, table
from scaling.survey.signals import small_world, walk


def _regression(model, **options):
    def job(scale):
        X, y = even_sparse(50_000 * scale, 10_000 * scale, 10)
        return lambda: model(X).fit(y, **options).df

    return job


def _measured(function):
    def job(scale):
        X = even_sparse(30_000 * scale, 6_000 * scale, 10)[0]
        return lambda: function(mf.Ridge(X).smoother(30))

    return job


def _signal(model, shape_at):
    def job(scale):
        y = walk(shape_at(scale), 0.2)
        return lambda: model(y.shape).fit(y).df

    return job


def _spline(model):
    def job(scale):
        x = np.random.default_rng(0).random(200_000 * scale)
        y = np.sin(20 * x) + walk(len(x))[::-1] / len(x) ** 0.5
        return lambda: model(x).fit(y).df

    return job


def _graph(scale):
    edges, y = small_world(40_000 * scale), walk(40_000 * scale, 0.2)
    return lambda: mf.Graph(edges).fit(y, 10).df


def _additive(family):
    def job(scale):
        frame, signal = table(30_000 * scale)
        y = response(signal, family)
        return lambda: mf.Additive(frame).fit(y, family=family).df

    return job


def _counts(model, shape_at):
    def job(scale):
        y = response(walk(shape_at(scale)), "poisson")
        return lambda: model(y.shape).fit(y, family="poisson").df

    return job


def _logistic(scale):
    X, signal = even_sparse(50_000 * scale, 10_000 * scale, 10)
    y = response(signal, "binomial")
    return lambda: mf.Ridge(X).fit(y, family="binomial").df


def _seasons(scale):
    y = seasonal(100_000 * scale, (24, 168), 0.1)
    return lambda: mf.smooth(y, period=(24, 168)).df


def _log_determinant(scale):
    A = shifted_laplacian(300_000 * scale)
    return lambda: mf.logdet(A)


JOBS = {
    "Ridge, lam chosen": _regression(mf.Ridge),
    "GradientFlow, lam chosen": _regression(mf.GradientFlow),
    "Boosted ridge, lam chosen": _regression(lambda X: mf.Boosted(mf.Ridge(X), 10)),
    "PCR of degree 20": _regression(lambda X: mf.PCR(X, degree=20), lam=40),
    "spectrum of ridge": _measured(mf.spectrum),
    "loe of ridge": _measured(mf.loe),
    "leverage of ridge": _measured(mf.leverage),
    "Whittaker series, lam chosen": _signal(mf.Whittaker, lambda scale: 300_000 * scale),
    "Circulant with gaps, lam chosen": _signal(mf.Circulant, lambda scale: 10_000 * scale),
    "Whittaker grid, lam chosen": _signal(mf.Whittaker, lambda scale: (150 * scale, 600)),
    "Spline, lam chosen": _spline(mf.Spline),
    "PSpline, lam chosen": _spline(mf.PSpline),
    "Graph": _graph,
    "Additive": _additive("gaussian"),
    "Additive, binomial": _additive("binomial"),
    "Logistic ridge, lam chosen": _logistic,
    "Poisson series, lam chosen": _counts(mf.Whittaker, lambda scale: 100_000 * scale),
    "Poisson grid, lam chosen": _counts(mf.Whittaker, lambda scale: (100 * scale, 600)),
    "Two seasons, with gaps": _seasons,
    "logdet of a graph": _log_determinant,
}


def _cost(call):
    """Seconds, and the peak bytes of NumPy's arrays."""
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return timed(call, repeat=2, warm_up=False).seconds, peak


if __name__ == "__main__":
    print("| Job | Time | At 10 times the size | Time ratio | Memory ratio |\n" + "|---" * 5 + "|")
    for name, job in JOBS.items():
        job(1)()
        (small, small_peak), (large, large_peak) = _cost(job(1)), _cost(job(10))
        times = f"{duration(small)} | {duration(large)} | {large / small:.1f}"
        print(f"| {name} | {times} | {large_peak / small_peak:.1f} |", flush=True)
