"""Whittaker smoothers and splines beside their peers. Needs SciPy 1.18, and R for `spline`."""

import math
import subprocess
import tempfile
import warnings
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from scipy.signal import lfilter

import mfshrink as mf
from scaling import workloads
from scaling.harness import Timing, duration, peak_megabytes, report, run, timed

LAM = 1600.0
CRITERIA = None, "reml", "gcv", "loo", "aicc"
R_SPLINE = """
data <- matrix(readBin(commandArgs(TRUE), "double", 1e8), ncol = 2)
times <- replicate(3, system.time(fit <<- smooth.spline(data[, 1], data[, 2]))[["elapsed"]])
cat(min(times), fit$df)
"""


def _repeats(n: int) -> int:
    return int(np.clip(1e7 / n, 3, 300))


def _ours(call, n: int) -> Timing:
    """Short jobs run uncompiled twice, so the warm-up makes three calls."""
    return timed(call, repeat=_repeats(n), warm_up=lambda: [call() for _ in range(3)])


def _fixed_peers(y, order: int, lam: float = LAM, weights=None) -> dict:
    from pybaselines.utils import whittaker_smooth
    from scipy.signal import whittaker_henderson
    from whitsmooth_rust import whittaker_solve_f64
    from whittaker_eilers import WhittakerSmoother

    x, row = np.arange(len(y), dtype=float), None if weights is None else weights[None]
    # whitsmooth-rust penalises divided differences, which are smaller by order factorial.
    scaled = lam * math.factorial(order) ** 2
    return {
        "pybaselines": lambda: whittaker_smooth(y, lam, order, weights),
        "SciPy": lambda: whittaker_henderson(y, lamb=lam, order=order, weights=weights).x,
        "whitsmooth-rust": lambda: whittaker_solve_f64(x, y[None], row, scaled, order, 0.0)[0],
        "whittaker-eilers": lambda: WhittakerSmoother(lam, order, len(y), None, weights).smooth(y),
    }


def accuracy() -> None:
    """The largest error over the largest value, against elimination with 90 digits."""
    from tests.models.series.conftest import precise_whittaker

    print("\n| Case | mfshrink | pybaselines | SciPy | whitsmooth-rust | whittaker-eilers |")
    print("|---" * 6 + "|")
    cases = (2, 1600 * 2190.0**4, 200_000, 0), (3, 1e14, 4000, 0), (4, 1e16, 4000, 0)
    for order, lam, n, gap in *cases, (3, 100.0, 4000, 2000), (6, 100.0, 4000, 2000):
        y, weights = workloads.series(n)[1], np.ones(n)
        weights[1000 : 1000 + gap] = 0
        exact, cells = precise_whittaker(y, lam, order, weights), []
        ours = mf.smooth(y, lam, order=order, weights=weights).fitted
        for call in ours.copy, *_fixed_peers(y, order, lam, weights).values():
            try:
                with warnings.catch_warnings(action="error"):
                    cells.append(f"{np.abs(call() - exact).max() / np.abs(exact).max():.0e}")
            except Warning:
                cells.append("warns")
            except Exception:
                cells.append("raises")
        case = f"Order {order}, lam {lam:.2g}, n = {n:,}" + f", gap of {gap:,}" * (gap > 0)
        print(f"| {case} | {' | '.join(cells)} |", flush=True)


def fixed() -> None:
    for n, order, target in (
        (10**3, 2, 1),
        (10**6, 2, 2),
        (10**7, 2, 2),
        (10**6, 1, 1),
        (10**6, 3, 1),
    ):
        y = workloads.series(n)[1]
        ours = _ours(partial(mf.smooth, y, LAM, order=order), n)
        peers = {
            name: timed(call, repeat=1 if "eilers" in name else _repeats(n), warm_up=False)
            for name, call in _fixed_peers(y, order).items()
        }
        best, *others = sorted(peers, key=lambda name: peers[name].seconds)
        gap = max(np.abs(ours.result.fitted - peer.result).max() for peer in peers.values())
        notes = "; ".join(f"{name} {duration(peers[name].seconds)}" for name in others)
        job = f"Order {order}, n = {n:,}"
        report(job, ours, best, peers[best], target=target, notes=f"{notes}; agree to {gap:.0e}")


def reml() -> None:
    from scipy.signal import whittaker_henderson

    for n in 10**4, 10**5, 10**6:
        y = workloads.series(n)[1]
        ours = _ours(partial(mf.smooth, y), 10 * n)
        theirs = timed(partial(whittaker_henderson, y), repeat=3 if n < 10**6 else 1, warm_up=False)
        excess = round(mf.smooth(y, theirs.result.lamb).score - ours.result.score, 2) + 0.0
        notes = f"lam {ours.result.lam:.3g}; SciPy's {theirs.result.lamb:.3g} scores {excess:+.3g}"
        report(f"REML, n = {n:,}", ours, "SciPy", theirs, target=10, notes=notes)


def spline() -> None:
    from scipy.interpolate import make_smoothing_spline

    x, y = workloads.series(10**5, even=False)
    ours = _ours(partial(mf.smooth, y, x=x, criterion="gcv"), 10**6)
    with tempfile.TemporaryDirectory() as folder:
        np.concatenate([x, y]).tofile(data := Path(folder, "data"))
        (script := Path(folder, "spline.R")).write_text(R_SPLINE)
        seconds, df = map(float, subprocess.check_output(["Rscript", script, data]).split())
    notes = f"df {float(ours.result.df):.1f}; R, which thins the knots, {df:.1f}"
    report("Spline, GCV, n = 100,000", ours, "R `smooth.spline`", seconds, target=8, notes=notes)

    x, y = workloads.series(10**3, even=False)
    ours = _ours(partial(mf.smooth, y, x=x, criterion="gcv"), 10**4)
    theirs = timed(partial(make_smoothing_spline, x, y), repeat=2, warm_up=False)
    report("Spline, GCV, n = 1,000", ours, "SciPy", theirs, target=100)


def batch() -> None:
    from whitsmooth_rust import whittaker_solve_f64

    y = workloads.batch()
    x = np.arange(y.shape[1], dtype=float)
    ours = timed(partial(mf.smooth, y, 100.0, axis=1), repeat=10)
    theirs = timed(partial(whittaker_solve_f64, x, y, None, 400.0, 2, 0.0), repeat=10)
    notes = f"agree to {np.abs(ours.result.fitted - theirs.result).max():.0e}"
    report("10,000 series of 500", ours, "whitsmooth-rust", theirs, target=3, notes=notes)
    report("The same, REML for each", timed(partial(mf.smooth, y, axis=1, per_target=True)))


def _long_fit() -> None:
    mf.smooth(workloads.series(10**7)[1], LAM)


def extras() -> None:
    x, y = workloads.series(10**6, even=False)
    long = mf.Whittaker(10**7)
    jobs = {
        "GCV, n = 1,000,000": lambda: mf.smooth(y, criterion="gcv"),
        "Fit and band, n = 1,000,000": lambda: mf.smooth(y, LAM).band(),
        "Robust fit with REML, n = 1,000,000": lambda: mf.smooth(y, robust=True),
        "`PSpline` with REML, n = 1,000,000": lambda: mf.PSpline(x).fit(y),
        "`ar1='auto'` with REML, n = 100,000": lambda: mf.smooth(y[::10], ar1="auto"),
        "`spectrum`, n = 10,000,000, df 560,000": lambda: mf.spectrum(long.smoother(LAM)),
        "`spectrum`, n = 10,000,000, df 4.5": lambda: mf.spectrum(long.smoother(1e24)),
    }
    for job, call in jobs.items():
        report(job, timed(call, repeat=1))
    print(f"\nPeak memory of a process that fits 1e7 points: {peak_megabytes(_long_fit):.0f} MB")


def _trial(n: int, noise: float, rho: float) -> list[str]:
    """Per criterion: squared error over the best lam's (mean, 99th percentile), band coverage."""
    rng, t, model = np.random.default_rng(0), np.linspace(0, 1, n), mf.Whittaker(n)
    shapes = np.sin(6 * np.pi * t) + t, np.exp(-(((t - 0.4) / 0.08) ** 2)), np.abs(t - 0.3)
    walks = rng.standard_normal((n, 100)).cumsum(0).cumsum(0)
    truth = np.hstack([np.repeat(np.transpose(shapes), 100, 1), model.fit(walks, np.inf).residuals])
    shocks = lfilter([np.sqrt(1 - rho**2)], [1, -rho], rng.standard_normal(truth.shape), axis=0)
    y = truth + noise * truth.std(0) * shocks
    fits = [model.fit(y, criterion=name, per_target=True) for name in CRITERIA]
    tried = (model.fit(y, lam) for lam in np.geomspace(1e-3, n**4 / 10, 50))
    errors = np.array([((fit.fitted - truth) ** 2).mean(0) for fit in chain(fits, tried)])
    cells = []
    for fit, ratios in zip(fits, errors / errors.min(0), strict=False):
        covered = np.mean(np.abs(fit.fitted - truth) < 1.96 * fit.stderr)
        cells.append(f"{ratios.mean():.2f}, {np.quantile(ratios, 0.99):.1f}, {covered:.0%}")
    return cells


def criteria() -> None:
    print(
        f"\n| Points | Noise | Correlation | default | {' | '.join(CRITERIA[1:])} |\n{'|---' * 8}|"
    )
    independent = [(n, 0.3, 0) for n in (15, 30, 100, 1000, 10_000)]
    for setting in *independent, (100, 0.01, 0), (100, 0.3, 0.3), (1000, 0.3, 0.3):
        print(f"| {' | '.join([*map(str, setting), *_trial(*setting)])} |", flush=True)


if __name__ == "__main__":
    run(fixed, reml, spline, batch, extras, accuracy, criteria)
