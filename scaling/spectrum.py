"""The distribution of N, and the circulant smoother."""

import numpy as np
import scipy.fft
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg, splu

import mfshrink as mf
from scaling import workloads
from scaling.harness import report, run, timed


def _tail_error(pmf: np.ndarray, chances: np.ndarray) -> float:
    """The worst relative error at probabilities from 1e-30 up, by exponential tilting.

    Tilting moves a tail to the centre, where inverting the generating function is accurate.
    """
    sizes, worst = (
        np.flatnonzero(mf.Spectrum.from_eigenvalues(chances).pmf(range(len(pmf))) > 1e-30),
        0,
    )
    for k in sizes[[0, len(sizes) // 4, len(sizes) // 2, -1]]:
        tilt, tilted = 0.0, chances
        for _ in range(40):
            variance = tilted @ (1 - tilted)
            tilt += np.clip((max(k, 0.5) - tilted.sum()) / variance, -1, 1)
            tilted = chances * np.exp(tilt) / (1 + chances * np.expm1(tilt))
        width = 2 * int(5 * variance**0.5) + 41
        angles = 2 * np.pi * np.arange(1, min(width // 2 + 1, 60)) / width
        logs = [
            np.log1p(-4 * tilted * (1 - tilted) * np.sin(a / 2) ** 2).sum() / 2
            + 1j * np.arctan2(tilted * np.sin(a), 1 - 2 * tilted * np.sin(a / 2) ** 2).sum()
            for a in angles
        ]
        centre = (1 + 2 * np.exp(logs - 1j * k * angles).real.sum()) / width
        truth = centre * np.exp(np.log1p(chances * np.expm1(tilt)).sum() - k * tilt)
        worst = max(worst, abs(pmf[k] / truth - 1))
    return worst


def _pmf_row(label: str, chances: np.ndarray, target: float | None = None) -> None:
    from fast_poibin import PoiBin

    sizes = np.arange(chances.size + 1)
    ours = timed(lambda: mf.Spectrum.from_eigenvalues(chances), repeat=5)
    theirs = timed(lambda: PoiBin(chances).pmf, warm_up=lambda: PoiBin(chances[:5000]).pmf)
    errors = [_tail_error(pmf, chances) for pmf in (ours.result.pmf(sizes), theirs.result)]
    notes = "relative error to 1e-30: {:.0e}; the peer's {:.0e}".format(*errors)
    report(f"Exact pmf, {label}", ours, "fast-poibin", theirs, target=target, notes=notes)


def pmf() -> None:
    rng = np.random.default_rng(0)
    _pmf_row("1e6 uniform chances", rng.random(10**6), 2)
    _pmf_row("1e6 decaying chances", 1 / (1 + (np.arange(1, 10**6 + 1) / 1000) ** 2), 2)
    for size in (100_000, 10_000, 100):
        _pmf_row(f"{size:,} uniform chances", rng.random(size))


def _fit_and_spectrum(y: np.ndarray) -> tuple[mf.Fit, mf.Spectrum]:
    fit = mf.Circulant(y.shape).fit(y)
    return fit, mf.spectrum(fit.smoother)


def circulant() -> None:
    cases = {
        "n = 1e7": workloads.series(10**7)[1],
        "n = 1,000,003 (prime)": workloads.series(1_000_003)[1],
        "2048 x 2048": workloads.grid(2048, None),
        "160^3": workloads.grid(160, None, axes=3),
    }
    for label, y in cases.items():
        ours = timed(lambda y=y: _fit_and_spectrum(y))
        pair = timed(
            lambda y=y: scipy.fft.irfftn(scipy.fft.rfftn(y, workers=-1), y.shape, workers=-1)
        )
        notes = f"{ours.seconds / pair.seconds:.2g} times the FFTs; df {ours.result[1].mean():.0f}"
        job, target = f"Circulant, {label}: lam, fit, spectrum", 1 / 4 if y.size == 10**7 else None
        report(job, ours, "SciPy rfft and irfft", pair, target=target, notes=notes)


def _ring_penalty(n: int) -> sparse.csc_array:
    taps = [1.0, -2.0, 1.0, 1.0, 1.0]
    root = sparse.diags_array(taps, offsets=[-1, 0, 1, n - 1, 1 - n], shape=(n, n))
    return (root @ root).tocsc()


def _by_splu(y: np.ndarray, lam: float) -> np.ndarray:
    system = sparse.diags_array(1.0 * np.isfinite(y)) + lam * _ring_penalty(y.size)
    factor = splu(system.tocsc(), "NATURAL", diag_pivot_thresh=0, options={"SymmetricMode": True})
    return factor.solve(np.nan_to_num(y))


def _by_fft_cg(y: np.ndarray, lam: float, rtol: float) -> np.ndarray:
    """SciPy's conjugate gradients, preconditioned by the smoother of the mean weight."""
    weights, waves = np.isfinite(y).ravel(), 16 * np.sin(np.pi * np.fft.fftfreq(len(y))) ** 4
    symbol = lam * np.add.outer(waves, waves[: len(y) // 2 + 1])
    inverse = 1 / (weights.mean() + symbol)

    def convolve(v: np.ndarray, gains: np.ndarray) -> np.ndarray:
        amounts = scipy.fft.rfft2(v.reshape(y.shape), workers=-1)
        return scipy.fft.irfft2(gains * amounts, y.shape, workers=-1).ravel()

    system = LinearOperator((y.size,) * 2, lambda v: weights * v + convolve(v, symbol), dtype=float)
    M = LinearOperator(system.shape, lambda v: convolve(v, inverse), dtype=float)
    return cg(system, np.nan_to_num(y).ravel(), rtol=rtol, M=M)[0].reshape(y.shape)


def gaps() -> None:
    y = workloads.series(10**6)[1]
    y[np.random.default_rng(1).random(y.size) < 0.3] = np.nan
    ours = timed(lambda: mf.Circulant(y.size).fit(y, 1e4))
    report(
        "Circulant, n = 1e6, 30% missing, lam 1e4",
        ours,
        "SciPy splu",
        timed(lambda: _by_splu(y, 1e4)),
    )
    short = y[::10]
    report(
        "Circulant, n = 1e5, 30% missing, GCV", timed(lambda: mf.Circulant(short.size).fit(short))
    )
    # The peer stops on its residual, so each case has the tolerance that gives it an error of 1e-6.
    for kind, lam, rtol in ("random", 1e3, 1e-4), ("hole", 1e3, 2e-7), ("hole", 10.0, 5e-9):
        z = workloads.grid(512, kind)
        truth = mf.Circulant(z.shape).fit(z, lam, rtol=1e-8).fitted
        ours = timed(
            lambda z=z, lam=lam: mf.Circulant(z.shape).fit(z, lam), repeat=1, warm_up=False
        )
        theirs = timed(lambda z=z, a=(lam, rtol): _by_fft_cg(z, *a), repeat=1, warm_up=False)
        errors = [
            np.linalg.norm(x - truth) / np.linalg.norm(truth)
            for x in (ours.result.fitted, theirs.result)
        ]
        notes = (
            f"{ours.result.solve.iterations} iterations; errors {errors[0]:.0e} and {errors[1]:.0e}"
        )
        job = f"Circulant, 512 x 512, 30% missing ({kind}), lam {lam:g}"
        report(job, ours, "SciPy cg with FFT", theirs, notes=notes)


def ridge() -> None:
    for name, lam in ("flights", 5.6), ("flights", 1e5), ("reviews", 1.8):
        model = mf.Ridge(getattr(workloads, name)()[0])
        A = model.smoother(lam)
        ours = timed(lambda A=A: mf.spectrum(A), repeat=1, warm_up=lambda A=A: mf.trace(A))
        report(f"spectrum, ridge on {name}, lam {lam:g}", ours, notes=repr(ours.result))


if __name__ == "__main__":
    run(pmf, circulant, gaps, ridge)
