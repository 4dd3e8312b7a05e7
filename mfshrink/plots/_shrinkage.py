"""Pictures of how much is shrunk: model size, the criterion, filters and risk."""

from typing import TYPE_CHECKING, Any

import numpy as np

from mfshrink.plots._axes import add_legend, axes_for, lam_axis, set_labels, with_names

if TYPE_CHECKING:
    from mfshrink.models.path import Path


def spectrum(spectra: Any, *, ax: Any = None) -> Any:
    """The distribution of N: one `Spectrum`, or a list or dict of them, overlaid."""
    ax, named, lines = axes_for(ax), with_names(spectra), []
    for _, N in named:
        visible = np.flatnonzero(np.abs(N.probabilities) > 1e-4 * np.abs(N.probabilities).max())
        sizes = np.arange(max(N.sizes[visible[0]] - 1, 0), N.sizes[visible[-1]] + 2)
        (line,) = ax.plot(sizes, N.pmf(sizes), marker="o" * (len(sizes) < 60), markersize=4)
        if len(named) <= 2:
            ax.fill_between(sizes, N.pmf(sizes), color=line.get_color(), alpha=0.12, linewidth=0)
        lines.append(line)
    ax.locator_params("x", nbins=6, integer=True, steps=[1, 2, 5, 10])
    ax.ticklabel_format(axis="x", useOffset=False)
    set_labels(ax, "model size N", "probability")
    add_legend(ax, lines, [name for name, _ in named])
    return ax


def path(path: "Path", *, ax: Any = None) -> Any:
    """The criterion against lam, with its least value marked, and df on a second scale.

    Several targets are averaged.
    """
    ax = axes_for(ax)
    order = lam_axis(ax, path.lams)
    lams = path.lams[order]
    score, df = (np.reshape(a, (len(path.lams), -1)).mean(1)[order] for a in (path.score, path.df))
    ax.plot(lams, np.where(np.isfinite(score), score, np.nan), color="C0")
    ax.plot(lams[score.argmin()], score.min(), "o", color="C0")
    ax.set_xlabel("lam")
    ax.set_ylabel(path.criterion.upper().replace("CC", "Cc"), color="C0")
    right = ax.twinx()
    right.plot(lams, df, "--", color="C1")
    right.set_ylabel("degrees of freedom", color="C1")
    return ax


def filters(smoothers: Any, eigenvalues: Any = (), *, ax: Any = None) -> Any:
    """The share of each principal direction that regression smoothers keep.

    Parameters
    ----------
    smoothers
        One smoother of `Ridge`, `Boosted`, `GradientFlow` or `PCR`, or a list or dict of them.
    eigenvalues
        Those of X'X, to mark on the axis.
    """
    named = with_names(smoothers)
    if unknown := [A for _, A in named if not hasattr(A, "filter")]:
        raise TypeError(f"smoothers must come from a regression model, but one is {unknown[0]!r}")
    ax = axes_for(ax)
    marks = np.extract(np.greater(eigenvalues, 0), eigenvalues)
    lams = np.array([abs(A.lam) for _, A in named if 0 < abs(A.lam) < np.inf] or [1])
    ends = np.concatenate([marks, lams / 30, lams * 30])
    mu = np.geomspace(ends.min(), ends.max(), 1000)
    lines = [ax.semilogx(mu, A.filter.kept(mu, A.lam))[0] for _, A in named]
    ax.scatter(marks, np.full(marks.size, -0.03), marker="|", color="0.3")
    set_labels(ax, "eigenvalue of X'X", "share kept")
    add_legend(ax, lines, [name for name, _ in named])
    return ax


def risk(risk: Any, *, ax: Any = None) -> Any:
    """Squared bias, variance and their sum against lam, for `mfshrink.risk` along a path."""
    ax, lams = axes_for(ax), np.atleast_1d(risk.lams)
    order = lam_axis(ax, lams)
    mse = risk.total_mse
    parts = {"squared bias": risk.total_squared_bias, "variance": risk.total_variance, "MSE": mse}
    lines = [ax.plot(lams[order], np.ravel(part)[order])[0] for part in parts.values()]
    ax.plot(lams[np.argmin(mse)], np.min(mse), "o", color=lines[-1].get_color())
    set_labels(ax, "lam", "squared error")
    add_legend(ax, lines, list(parts))
    return ax
