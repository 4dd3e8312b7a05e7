"""`robust=True` and `ar1` on real series.

    python -m scaling.real_noise clean|spikes|ar1|plot [tuning|reporting]

`plot` writes dropped.png, which shows each unaltered series that lost a point.
"""

import sys
import time

import numpy as np

import mfshrink as mf
from scaling.real_series.collection import Record, batches, series

# Each spike's height, what that is a multiple of, and the share of the points that get one.
SPIKES = (
    (8, "noise", 0.01),
    (12, "noise", 0.01),
    (20, "noise", 0.01),
    (20, "noise", 0.05),
    (8, "sd", 0.02),
    (20, "sd", 0.1),
)


def _dropped(fit: mf.Fit, y: np.ndarray) -> np.ndarray:
    return (fit.model.weights == 0) & ~np.isnan(y)


def _shift(record: Record) -> tuple[np.ndarray, np.ndarray]:
    """The dropped points; and how far the fit moves at each observed one, in 95% half-bands."""
    plain, robust = mf.smooth(record.y), mf.smooth(record.y, robust=True)
    moved = np.abs(robust.fitted - plain.fitted) / (plain.band()[1] - plain.fitted + 1e-300)
    return _dropped(robust, record.y), moved[~np.isnan(record.y)]


def clean(half: str) -> None:
    records = series(half)
    dropped, moved = zip(*map(_shift, records), strict=True)
    points, count = sum(map(len, moved)), len(records)
    print(f"{count} series, {points} points; {sum(d.sum() for d in dropped)} points dropped")
    print(f"no point dropped: {sum(not d.any() for d in dropped)} series")
    print(f"within the band everywhere: {sum(m.max() < 1 for m in moved)} series")
    print(f"within it in root mean square: {sum(np.mean(m**2) < 1 for m in moved)} series")
    print(f"points within it: {1 - sum((m >= 1).sum() for m in moved) / points:.2%}")
    for record, out, shift in zip(records, dropped, moved, strict=True):
        if shift.max() >= 1:
            print(f"  {record.name}: {out.sum()} dropped, {np.mean(shift >= 1):.1%} moved")


def _found(y: np.ndarray, height: float, unit: str, share: float, seed: int) -> tuple[float, ...]:
    """The share of planted spikes that is dropped, inside and at the ends; and of other points."""
    rng, seen = np.random.default_rng(seed), np.flatnonzero(~np.isnan(y))
    size = np.nanstd(y) if unit == "sd" else np.nanstd(np.diff(y)) / np.sqrt(2)
    inside = rng.choice(seen[1:-1], max(3, int(share * len(seen))), replace=False)
    places, spiked = np.r_[seen[[0, -1]], inside], y.copy()
    spiked[places] += height * size * rng.choice([-1, 1], len(places))
    out = _dropped(mf.smooth(spiked, robust=True), y)
    return out[inside].mean(), out[places[:2]].mean(), out[np.setdiff1d(seen, places)].mean()


def spikes(half: str) -> None:
    print("| Height | Share of points | Dropped | At the ends | Other points dropped |")
    print("|---|---|---|---|---|")
    for height, unit, share in SPIKES:
        rates = [
            _found(record.y, height, unit, share, 1000 * repeat + index)
            for index, record in enumerate(series(half))
            for repeat in range(3)
        ]
        inside, ends, others = np.mean(rates, axis=0)
        print(f"| {height} x {unit} | {share:.0%} | {inside:.1%} | {ends:.1%} | {others:.2%} |")


def ar1(half: str) -> None:
    records = series(half)
    noted = [any("ar1" in line for line in mf.smooth(r.y).remarks) for r in records]
    bounded = sum(mf.smooth(r.y, ar1="auto").model.ar1_at_bound for r in records)
    print(f"{len(records)} series: {sum(noted)} with a note on correlation, {bounded} at the bound")
    ozone = next(batch.y for batch in batches() if batch.name == "plyr/ozone")
    hidden = np.random.default_rng(0).random(ozone.shape) < 0.4
    for name, y in ("complete", ozone), ("40% missing", np.where(hidden, np.nan, ozone)):
        seconds = []
        for _ in range(4):
            start = time.process_time()
            mf.smooth(y, axis=0, ar1="auto")
            seconds.append(time.process_time() - start)
        print(f"ar1='auto' on 576 series of 72, {name}: {min(seconds):.2f} s of processor time")


def plot(half: str) -> None:
    from matplotlib.figure import Figure

    fits = [(record, mf.smooth(record.y, robust=True)) for record in series(half)]
    shown = [(record, fit) for record, fit in fits if _dropped(fit, record.y).any()]
    rows = -(-len(shown) // 3)
    figure = Figure(figsize=(18, 2.6 * rows), layout="constrained")
    for axes, (record, fit) in zip(figure.subplots(rows, 3).flat, shown, strict=False):
        axes.plot(record.y, ".", color="grey", markersize=2)
        axes.plot(fit.fitted, linewidth=0.6)
        axes.plot(np.where(_dropped(fit, record.y), record.y, np.nan), "rx")
        axes.set_title(record.name)
    figure.savefig("dropped.png", dpi=80)


if __name__ == "__main__":
    trials = {trial.__name__: trial for trial in (clean, spikes, ar1, plot)}
    trials[sys.argv[1]](sys.argv[2] if len(sys.argv) > 2 else "reporting")
