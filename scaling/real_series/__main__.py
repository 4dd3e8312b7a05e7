"""Hide points of real series, and see how the defaults of `smooth` bring them back.

python -m scaling.real_series [tuning] [reporting] [plots]
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pandas as pd

import mfshrink as mf
from scaling.harness import run
from scaling.real_series.collection import Record, batches, series

PATTERNS = "10% scattered", "40% scattered", "20% in runs of 6", "the first third, and a tenth"
REPEATS = 5
FLAT = 2.5  # degrees of freedom


def _hidden(pattern: int, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    size, count = shape
    if pattern == 3:
        place, start = np.arange(size)[:, None] / size, rng.uniform(0.45, 0.8, count)
        return (place < 1 / 3) | ((start < place) & (place < start + 0.1))
    share, length = ((0.1, 1), (0.4, 1), (0.2, 6))[pattern]
    hidden = np.repeat(rng.random((size // length + 1, count)) < share, length, axis=0)[:size]
    hidden[[0, -1]] = False
    return hidden


def _cases(records: list[Record], pattern: int) -> Iterator[tuple[Record, np.ndarray, np.ndarray]]:
    """Each record as a batch, with and without its planted gaps. A single series is repeated."""
    rng = np.random.default_rng(pattern)
    for record in records:
        truth = record.y if record.y.ndim == 2 else np.repeat(record.y[:, None], REPEATS, 1)
        yield record, truth, np.where(_hidden(pattern, truth.shape, rng), np.nan, truth)


def _overshoot(fitted: np.ndarray, y: np.ndarray) -> float:
    """How far the fit strays beyond the observed values, in multiples of their range."""
    low, high = np.fmin.reduce(y), np.fmax.reduce(y)
    return float(np.nanmax(np.fmax(low - fitted, fitted - high) / (high - low), initial=0))


def _measures(record: Record, truth: np.ndarray, y: np.ndarray) -> dict:
    smooth = partial(mf.smooth, y, axis=0, per_target=True)
    fit, reml = smooth(), smooth(criterion="reml", max_gap=np.inf)
    hidden = np.isnan(y) & ~np.isnan(truth)
    filled = hidden & ~np.isnan(fit.fitted)
    linear = pd.DataFrame(y).interpolate(limit_direction="both").to_numpy()
    errors = [np.linalg.norm((f - truth)[filled]) for f in (fit.fitted, reml.fitted, linear)]
    lower, upper = fit.band(prediction=True)
    return {
        "kind": record.kind if record.y.ndim == 1 else "batches",
        "error": errors[0] / errors[2],
        "reml error": errors[1] / errors[2],
        "flat": np.mean(fit.df.value < FLAT),
        "reml flat": np.mean(reml.df.value < FLAT),
        "covered": np.mean(((lower <= truth) & (truth <= upper))[filled]),
        "unfilled": 1 - filled.sum() / hidden.sum(),
        "overshoot": _overshoot(fit.fitted, y),
        "reml overshoot": _overshoot(reml.fitted, y),
        "no band": np.mean(~np.isfinite(upper[~np.isnan(fit.fitted)])),
    }


def _row(name: str, table: pd.DataFrame) -> str:
    mean, most = table.mean(numeric_only=True), table.max(numeric_only=True)
    typical = np.exp(np.log(table[["error", "reml error"]]).mean())
    cells = [
        name,
        f"{typical['error']:.2f} ({typical['reml error']:.2f})",
        f"{most['error']:.2f} ({most['reml error']:.2f})",
        f"{mean['flat']:.0%} ({mean['reml flat']:.0%})",
        f"{mean['covered']:.1%}",
        f"{mean['unfilled']:.1%}",
        f"{most['overshoot']:.1f} ({most['reml overshoot']:.1f})",
    ]
    return f"| {' | '.join(cells)} |"


def _trial(half: str) -> None:
    records = series(half) + batches(half)
    tables = [
        pd.DataFrame(_measures(*case) for case in _cases(records, pattern))
        for pattern in range(len(PATTERNS))
    ]
    every = pd.concat(tables)
    print(f"\n{len(series(half))} series and {len(batches(half))} batches of the {half} half\n")
    print(
        "| Hidden | Error | Worst | Lines | Covered | Unfilled | Overshoot |\n" + "|---" * 7 + "|"
    )
    for name, table in *zip(PATTERNS, tables, strict=True), ("All", every), *every.groupby("kind"):
        print(_row(name, table))
    print(f"\nFits with a band that is not finite: {np.count_nonzero(every['no band'])}")


def tuning() -> None:
    _trial("tuning")


def reporting() -> None:
    _trial("reporting")


def plots() -> None:
    """Draw the tuning half with its last pattern of gaps, to see what a table would not show."""
    import matplotlib.pyplot as plt

    folder, cases = Path(mkdtemp()), list(_cases(series("tuning"), len(PATTERNS) - 1))
    for first in range(0, len(cases), 30):
        figure, axes = plt.subplots(6, 5, figsize=(22, 15), layout="constrained")
        for ax, (record, truth, y) in zip(axes.flat, cases[first:], strict=False):
            fit = mf.smooth(y[:, 0])
            ax.plot(truth[:, 0], ".", color="tab:red", markersize=2)
            ax.plot(y[:, 0], ".", color="black", markersize=2)
            ax.plot(fit.fitted, linewidth=0.8)
            ax.fill_between(range(len(y)), *fit.band(prediction=True), alpha=0.25)
            ax.set_title(f"{record.name}, df {float(fit.df):.0f}")
        figure.savefig(folder / f"{first}.png", dpi=80)
    print(f"The plots are in {folder}")


if __name__ == "__main__":
    run(tuning, reporting, plots)
