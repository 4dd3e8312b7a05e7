"""The command ``smooth``: of an array, of columns of a table, or of the groups among its rows."""

import math
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import numpy as np

import mfshrink as mf
from mfshrink._types import Array
from mfshrink.cli import common
from mfshrink.cli.common import Options, Result, refuse
from mfshrink.cli.groups import Block, Groups
from mfshrink.cli.matrices import read_npy
from mfshrink.fitting.summary import brief, summary_text
from mfshrink.structures.series.abscissa import Abscissa
from mfshrink.structures.series.gaps import LongGaps
from mfshrink.structures.series.points import Points

if TYPE_CHECKING:
    from mfshrink.cli.tables import Table
    from mfshrink.models.fit import Fit

_UNITS = (86400, "d"), (3600, "h"), (60, "min"), (1, "s")


def _as_options(text: str) -> str:
    return text.replace("max_gap=np.inf", "--max-gap inf").replace("robust=True", "--robust")


def _result(fit: "Fit", writers: Options, draw: Callable[[Any], Any]) -> Result:
    return Result(
        lambda: _as_options(fit.summary()),
        lambda: common.fit_facts(fit) | fit.counts,
        writers,
        draw,
    )


def _of_array(args: Namespace, options: Options) -> Result:
    refuse(args, "a .npy file", "column", "x", "by", "weights", "band", "drop-incomplete")
    y = read_npy(args.input)
    axes = args.axis or [0]
    if y.ndim > 1 and args.axis is None:
        raise ValueError(
            f"{args.input} has shape {y.shape}: pass --axis 0 or --axis 1 to smooth each series "
            "along it, or --axis 0 1 to smooth a raster"
        )
    if args.plot and y.ndim > 2:
        raise ValueError(f"--plot draws arrays of 1 or 2 axes, but {args.input} has {y.ndim}")
    if len(axes) > 1:
        refuse(args, "a raster, which has no new points to predict", "save")
    fit = mf.smooth(y, axis=axes[0] if len(axes) == 1 else tuple(axes), **options)

    def draw(figure: Any) -> None:
        if y.ndim == 1:
            common.plots().fit(fit, ax=figure.subplots())
        else:
            common.plots().image(fit, ax=figure.subplots(1, 2))

    writers = {"output": lambda to: np.save(to, fit.fitted), "save": common.saver(fit, {})}
    return _result(fit, writers, draw)


@dataclass(frozen=True)
class _Columns:
    """What is smoothed in a table. `y` has a column for each of `names`."""

    table: "Table"
    names: list[str]
    y: Array
    x: Array | None
    weights: Array | None

    def write(self, path: Any, outputs: dict[str, Array]) -> None:
        added = {
            f"{name}_{suffix}": values.reshape(self.y.shape)[:, place]
            for place, name in enumerate(self.names)
            for suffix, values in outputs.items()
        }
        common.write_columns(path, added, self.table)


def _period_name(period: Any) -> str:
    if not isinstance(period, timedelta):
        return f"{period:g}"
    if (seconds := period.total_seconds()) > 30 * 86400:
        return f"{seconds / 86400:g}d"
    size, unit = next((s, u) for s, u in _UNITS if seconds % s == 0 or s == 1)
    return f"{seconds / size:g}{unit}"


def _outputs(args: Namespace, fit: Any, y: Array, weights: Array | None) -> dict[str, Array]:
    """Arrays like y, by the suffix of their column's name."""
    outputs = {"smooth": fit.fitted}
    if args.band:
        outputs["lower"], outputs["upper"] = fit.band()
    for period, values in getattr(fit, "components", {}).items():
        outputs["trend" if period == "trend" else f"season_{_period_name(period)}"] = values
    if args.robust:
        is_seen = ~np.isnan(y) & (True if weights is None else weights > 0)
        final = np.broadcast_to(fit.model.weights.reshape(len(y), -1), (len(y), y[0].size))
        outputs["outlier"] = is_seen & (final.reshape(y.shape) == 0) & ~np.asarray(fit.empty)
    return {suffix: np.asarray(values) for suffix, values in outputs.items()}


def _of_columns(args: Namespace, given: _Columns, options: Options) -> Result:
    import pandas

    frame = pandas.DataFrame(given.y, columns=given.names)
    y = frame if len(given.names) > 1 else frame.iloc[:, 0]
    x = None if given.x is None else given.table.with_zone(args.x, given.x)
    fit = mf.smooth(y, x=x, axis=0, weights=given.weights, **options)
    weights = None if given.weights is None else given.weights[:, None]
    roles = {"x": given.table.find(args.x)} if args.x else {}
    roles |= {"target": given.names[0]} if y.ndim == 1 else {}

    def draw(figure: Any) -> None:
        if args.period and y.ndim == 1:
            figure.set_size_inches(9, 2 * (len(args.period) + 3))
            common.plots().components(fit, ax=figure.subplots(len(args.period) + 3, sharex=True))
            return
        ax = common.plots().fit(fit, given.x, ax=figure.subplots())
        ax.set_xlabel(args.x or "row", parse_math=False)

    writers = {
        "output": lambda path: given.write(path, _outputs(args, fit, given.y, weights)),
        "save": common.saver(fit, roles | given.table.habits),
    }
    return _result(fit, writers, draw)


class _ByGroup:
    """Each group of each column is smoothed as it would be alone, in blocks of many."""

    abscissa: Any  # the scale of x, and x on that scale; None for even steps
    places: Any

    def __init__(self, args: Namespace, given: _Columns, options: Options) -> None:
        self.args, self.given, self.options = args, given, options
        self.labels, codes = self._read_groups()
        self.groups = groups = Groups(codes, given.x)
        self.abscissa, self.places = (None, None) if given.x is None else Abscissa.of(given.x)
        weights = np.ones(len(codes)) if given.weights is None else given.weights
        seen = ~np.isnan(given.y) & (weights > 0)[:, None]
        enough = self._are_enough(seen)
        self.y = np.where(enough[codes], given.y, np.nan)
        self.outputs: dict[str, Array] = {}
        self.figures: dict[str, Array] = defaultdict(lambda: np.full(enough.shape, np.nan))
        self.counts = Counter(empty=0, unfilled=0, dropped=0)
        pads = not (args.period or args.robust)  # both count rows, whether observed or not
        for block in groups.blocks(np.flatnonzero(enough.any(axis=1)), pads):
            self._fit(block)
        if not self.outputs:
            raise ValueError(f"no group of {', '.join(args.by)} has enough values to smooth")
        is_fitted = ~np.isnan(self.figures["df"])
        if args.max_gap is not None:
            self._leave_long_gaps(~seen)
        self.counts["empty"] = int((~is_fitted).sum())
        self.counts["unfilled"] = int((np.isnan(self.outputs["smooth"]) & is_fitted[codes]).sum())
        self.counts["dropped"] = int(np.sum(self.outputs.get("outlier", 0)))

    def _read_groups(self) -> tuple[dict[str, Array], Array]:
        """Each group's level in each column of --by, and each row's group."""
        table = self.given.table
        found = {table.find(name): table.levels(name) for name in self.args.by}
        codes = np.zeros(len(self.given.y), np.int64)
        for own, levels in found.values():
            _, firsts, codes = np.unique(codes * len(levels) + own, True, True)
        return {name: np.array(v, object)[own[firsts]] for name, (own, v) in found.items()}, codes

    def _are_enough(self, seen: Array) -> Array:
        args = self.args
        least = max(args.order or 2, math.ceil(min(args.df or 0, 1e18)), 4 * bool(args.period))
        return self.groups.distinct_points(seen) >= least

    def _spans_seasons(self, block: Block, y: Array) -> bool:
        from mfshrink.structures.seasonal.lattice import Lattice

        lattice, periods = (
            Lattice(len(y)) if block.x is None else Lattice.of(*Abscissa.of(block.x)),
            self.args.period,
        )
        if lattice.length < 2 * max(map(lattice.steps_in, periods)):
            return False
        model = mf.Seasonal(len(y), periods, x=block.x)
        return bool(model._enough(~np.isnan(y).reshape(len(y), -1)).any())

    def _fit(self, block: Block) -> None:
        args, options, weights = self.args, dict(self.options), self.given.weights
        y = block.laid_out(self.y, np.nan)
        if args.period and not self._spans_seasons(block, y):
            return
        if weights is not None:
            weights = np.broadcast_to(block.laid_out(weights[:, None], 0), y.shape)
        if args.max_gap is not None:  # the block's gaps are not the table's
            options["max_gap"] = np.inf
        fit = mf.smooth(y, x=block.x, axis=0, weights=weights, **options)
        for suffix, values in _outputs(args, fit, y, weights).items():
            if suffix not in self.outputs:
                self.outputs[suffix] = np.full(self.y.shape, values.dtype != bool and np.nan)
            self.outputs[suffix][block.rows] = values[block.places, block.members]
        found = {"df": fit.df.value, "noise_var": fit.noise_var}
        for name, value in (found if args.period else {"lam": fit.lam} | found).items():
            self.figures[name][block.groups] = np.where(fit.empty, np.nan, value)

    def _leave_long_gaps(self, missing: Array) -> None:
        rule = LongGaps.read(self.args.max_gap, Points(0, 2, self.abscissa))
        is_long = self.groups.long_gaps(missing, rule, self.places)
        for values in self.outputs.values():
            values[is_long] = values.dtype != bool and np.nan

    def summary(self) -> str:
        title = f"{len(self.groups.sizes):,} groups of {brief(self.groups.sizes)} rows"
        rows = {name.replace("_var", " variance"): brief(v) for name, v in self.figures.items()}
        return _as_options(summary_text(title, rows, self.counts, []))

    def facts(self) -> Options:
        is_one = len(self.given.names) == 1
        figures = {name: each[:, 0] if is_one else each for name, each in self.figures.items()}
        return {"groups": self.labels, "columns": self.given.names, **figures, **self.counts}

    def draw(self, figure: Any) -> None:
        from mfshrink.plots._axes import MAX_SERIES, add_legend, set_labels

        ax, given, groups, lines, names = figure.subplots(), self.given, self.groups, [], []
        for group in range(min(MAX_SERIES, len(groups.sizes))):
            rows = groups.order[groups.starts[group] :][: groups.sizes[group]]
            x = np.arange(len(rows)) if given.x is None else given.x[rows]
            lines += ax.plot(x, self.outputs["smooth"][rows, 0])
            ax.plot(x, given.y[rows, 0], ".", color=lines[-1].get_color(), markersize=3, alpha=0.5)
            names.append(", ".join(levels[group] for levels in self.labels.values()))
        set_labels(ax, self.args.x or "row", given.names[0])
        add_legend(ax, lines, names)


def smooth(args: Namespace, probing: Options) -> Result:
    """Smooth columns of a table, or an array."""
    options = common.shrinkage(args) | probing
    options |= {"max_gap": args.max_gap, "cutoff": args.cutoff, "robust": args.robust}
    if args.period:
        options["period"] = args.period[0] if len(args.period) == 1 else tuple(args.period)
    if args.x:
        refuse(args, "a spline, which --x asks for", "order")
    elif args.order is not None:
        options["order"] = args.order
    if common.is_npy(args.input):
        return _of_array(args, options)
    refuse(args, "a table", "axis")
    named = [*(args.column or ()), args.x, args.weights, *(args.by or ())]
    table = common.open_table(args, args.input, *named)
    names = list(map(table.find, args.column or [table.only_column("--column")]))
    table.require_one_role([*names, *map(table.find, args.by or ())])
    table, _ = common.complete_rows(args, table, [args.x] if args.x else [])
    y = np.column_stack([table.numbers(name, gaps=True) for name in names])
    x = table.positions(args.x) if args.x else None
    weights = None
    if args.weights:
        weights = np.nan_to_num(table.amounts(args.weights, gaps=np.isnan(y).all(axis=1)))
    given = _Columns(table, names, y, x, weights)
    options["per_target"] = bool(args.by) or len(names) > 1
    if not args.by:
        return _of_columns(args, given, options)
    refuse(args, "the groups of --by", "save")
    found = _ByGroup(args, given, options)
    writers: Options = {"output": lambda path: given.write(path, found.outputs)}
    return Result(found.summary, found.facts, writers, found.draw)
