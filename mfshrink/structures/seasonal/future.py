"""The labels of the steps that follow a series."""

from dataclasses import replace
from typing import Any

import numpy as np

from mfshrink.labels import Axis, Labels
from mfshrink.structures.seasonal.lattice import Lattice
from mfshrink.structures.series.abscissa import Abscissa, as_points

_LATEST = 24  # labels, from which a calendar's rule is read
_SPANS_A_CHANGE = 10_000  # labels, within which the clocks change if they lie hours apart
_MOST_STRAY = 0.25  # of the dates. More may be absent by design, as if only summers are recorded


def _calendar_rule(dates: Any) -> Any:
    """The frequency of an index of dates, if it has one or keeps to one."""
    import pandas

    if not isinstance(dates, pandas.DatetimeIndex):
        return None
    rule = dates.freq or pandas.DatetimeIndex(dates, freq="infer").freq
    if isinstance(rule, pandas.offsets.WeekOfMonth):  # which pandas infers though months are absent
        every = pandas.date_range(dates[0], dates[-1], freq=rule)
        return rule if len(every) == len(dates) else None
    return rule


def _usual(moves: Any, is_timed: bool) -> Any:
    """The middle one, which a holiday does not change. Timed steps may often be skipped."""
    moves = (moves[moves < 1.5 * moves.min()] if is_timed else moves).sort_values()
    return moves[(len(moves) - 1) // 2]


def _by_pattern(local: Any, steps: int) -> Any:
    """The dates after some that recur after whole months or days, as those of summers do."""
    import pandas

    for lag in range(1, len(local) // 2 + 1):
        first, again = local[0], local[lag]
        months = 12 * (again.year - first.year) + again.month - first.month
        for move in (
            pandas.DateOffset(months=months),
            pandas.DateOffset(days=(again - first).days),
        ):
            if local[lag:].equals(local[:-lag] + move) and local[:-lag].equals(local[lag:] - move):
                rounds = [local[-lag:] + k * move for k in range(1, steps // lag + 2)]
                return rounds[0].append(rounds[1:])[:steps]
    return None


def _by_calendar(local: Any, steps: int, is_timed: bool) -> Any:
    """The dates after some that share a time of day: by whole months, or else whole days."""
    import pandas

    if (local - local.normalize()).nunique() > 1:
        return None
    months, days = np.diff(12 * local.year + local.month).min(), (local[1:] - local[:-1]).days
    day = 31 if local.is_month_end.all() else int(np.median(local.day))
    is_on_day = (local.day == np.minimum(day, local.days_in_month)).all()
    if months and (is_on_day or (days % days.min()).any()):
        moves = (pandas.DateOffset(months=k * months, day=day) for k in range(1, steps + 1))
        return pandas.DatetimeIndex([local[-1] + move for move in moves])
    if is_timed and (single := days[days < 1.5 * days.min()]).nunique() > 1:
        # The values move on by the mean step, from which the middle one would drift away.
        step = np.sum(days.values) / np.rint(days.values / np.mean(single)).sum()
        return local[-1] + pandas.to_timedelta(np.rint(step * np.arange(1, steps + 1)), "D")
    rule = f"{_usual(days, is_timed)}D"
    if not is_timed and rule == "1D":  # as for business days, with holidays
        weekmask = "".join(str(int(day in local.day_of_week)) for day in range(7))
        rule = pandas.offsets.CustomBusinessDay(weekmask=weekmask)
    return pandas.date_range(local[-1], periods=steps + 1, freq=rule)[1:]


def _by_local_time(latest: Any, steps: int, is_timed: bool) -> Any:
    import pandas

    local, dates = latest.tz_localize(None), None
    moves = local[1:] - local[:-1]
    has_absent = is_timed and moves.max() > 1.5 * moves.min()
    # A day later, the ends of the months are alike too.
    for nudge in pandas.to_timedelta([] if has_absent else [0, 1], "D"):
        if dates is None and (found := _by_pattern(local + nudge, steps)) is not None:
            dates = found - nudge
    dates = _by_calendar(local, steps, is_timed) if dates is None else dates
    return dates if dates is None else dates.tz_localize(latest.tz, True, "shift_forward")


def _times_of_day(dates: Any) -> int:
    local = dates[-_SPANS_A_CHANGE:].tz_localize(None)
    return (local - local.normalize()).nunique()


def _continued(index: Any, steps: int, is_timed: bool) -> Any:
    """By the calendar or the index's own step; or if it has neither, as positions.

    If the model `is_timed` by an x, its steps are even in time. Otherwise they are the rows.
    """
    import pandas

    positions = pandas.RangeIndex(len(index), len(index) + steps)
    if not (is_timed or index.is_monotonic_increasing):
        return positions
    if index.inferred_type == "date":
        dates = _continued(pandas.DatetimeIndex(index), steps, is_timed)
        return pandas.Index(getattr(dates, "date", dates), name=index.name)
    if isinstance(index, pandas.PeriodIndex):
        starts = _continued(index.to_timestamp(), steps, is_timed)
        if starts.dtype.kind == "M" and (periods := starts.to_period(index.freq)).is_unique:
            return periods
        return pandas.period_range(index.max(), periods=steps + 1, name=index.name)[1:]
    if index.dtype.kind not in "Mmiuf" or not index.is_unique or index.hasnans:
        return positions
    zone = getattr(index, "tz", None)
    if zone and _times_of_day(even := index.tz_convert("UTC")) < _times_of_day(index):
        return _continued(even, steps, is_timed).tz_convert(zone)
    latest = index.sort_values()[-_LATEST:]
    moves = latest[1:] - latest[:-1]
    step = _usual(moves, is_timed)
    if (rule := _calendar_rule(latest)) and not (is_timed and moves.max() > 1.5 * step):
        dates = pandas.date_range(latest[-1], periods=steps + 1, freq=rule, unit=latest.unit)
        return dates[1:].rename(index.name)
    if index.dtype.kind == "M" and (dates := _by_local_time(latest, steps, is_timed)) is not None:
        return dates.as_unit(latest.unit).rename(index.name)
    return pandas.Index(latest[-1] + step * np.arange(1, steps + 1), name=index.name)


def labels_ahead(
    labels: Labels, position: int, rows: Axis | None, steps: int, is_timed: bool
) -> Labels:
    """The labels of y, with the next steps in place of its `rows`, which lie along this axis."""
    if rows is None or labels.package not in ("pandas", "xarray"):
        return labels
    if labels.package == "xarray":
        return labels.at_points(position, _continued(rows.index, steps, is_timed))
    name = ("index", "columns")[position]
    return replace(
        labels, keywords=labels.keywords | {name: _continued(rows.index, steps, is_timed)}
    )


def dates_of(rows: Axis | None) -> Any:
    """These labels if they are dates or durations, or else None."""
    is_dated = rows is not None and as_points(rows.index[:1]).dtype.kind in "Mm"
    return rows.index if rows and is_dated else None


def _follows_rows(dates: Any) -> bool:
    points = as_points(dates)
    return bool((points[1:] > points[:-1]).all() and _calendar_rule(dates))


def _lattice_of(dates: Any) -> Lattice | None:
    try:
        return Lattice.of(*Abscissa.of(as_points(dates)))
    except ValueError:
        return None


def lacks_rows(rows: Axis | None) -> bool:
    """Whether the labels are even dates, but for a stray few that are absent, or their order."""
    if (dates := dates_of(rows)) is None or _follows_rows(dates):
        return False
    if (lattice := _lattice_of(dates)) is None or lattice.slots is None:
        return False
    return lattice.absent < _MOST_STRAY and not lattice.skips_weekly()


def skips_dates(rows: Axis | None) -> bool:
    """Whether the labels are dates that follow no rule, or do not rise."""
    if (dates := dates_of(rows)) is None or _follows_rows(dates):
        return False
    return (lattice := _lattice_of(dates)) is None or lattice.slots is not None
