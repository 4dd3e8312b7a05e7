"""The computations behind ``smooth``, ``ridge`` and ``spectrum``."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import mfshrink as mf
from mfshrink._types import Array
from mfshrink.cli.matrices import MATRIX_READERS, Design, read_npy, table_design
from mfshrink.cli.sources import STDIN, format_of

if TYPE_CHECKING:
    from mfshrink.cli.tables import Table
    from mfshrink.models.fit import Fit

Options = dict[str, Any]


@dataclass(frozen=True)
class Result:
    """The ways to show a result. Each is computed only if it is asked for."""

    summary: Callable[[], str]
    facts: Callable[[], Options]
    write: Callable[[Path], None]
    draw: Callable[[Any], Any]


def is_npy(path: Path) -> bool:
    return format_of(path) == ".npy"


def _refuse(args: Namespace, reason: str, *options: str) -> None:
    for option in options:
        value = getattr(args, option.replace("-", "_"))
        if value is not None and value is not False and value != []:
            raise ValueError(f"--{option} does not apply to {reason}")


def _table(args: Namespace, path: Path, *columns: str | None) -> "Table":
    from mfshrink.cli.tables import Spelling, read_table

    spelling = Spelling(**{field.name: getattr(args, field.name) for field in fields(Spelling)})
    return read_table(path, spelling, [name for name in columns if name])


def _column(args: Namespace, path: Path, name: str | None) -> Array:
    if is_npy(path):
        return read_npy(path)
    table = _table(args, path, name)
    return table.numbers(name or table.only_column("--target"))


def _fit_facts(fit: "Fit") -> Options:
    return {
        "lam": fit.lam,
        "at_boundary": fit.at_boundary,
        "df": fit.df.value,
        "df_interval": fit.df.interval,
        "criterion": fit.criterion,
        "score": fit.score,
        "noise_var": fit.noise_var,
    }


def _smoothed(fit: "Fit", write: Callable[[Path], None], draw: Callable[[Any], Any]) -> Result:
    return Result(
        lambda: fit.summary().replace("max_gap=np.inf", "--max-gap inf"),
        lambda: _fit_facts(fit) | {name: fit.counts[name] for name in ("empty", "unfilled")},
        write,
        draw,
    )


def _plots() -> Any:
    from mfshrink import plots

    return plots


def _smooth_array(args: Namespace, options: Options) -> Result:
    _refuse(args, "a .npy file", "column", "x", "weights", "band")
    y = read_npy(args.input)
    axes = args.axis or [0]
    if y.ndim > 1 and args.axis is None:
        raise ValueError(
            f"{args.input} has shape {y.shape}: pass --axis 0 or --axis 1 to smooth each series "
            "along it, or --axis 0 1 to smooth a raster"
        )
    if args.plot and y.ndim > 2:
        raise ValueError(f"--plot draws arrays of 1 or 2 axes, but {args.input} has {y.ndim}")
    fit = mf.smooth(y, axis=axes[0] if len(axes) == 1 else tuple(axes), **options)

    def draw(figure: Any) -> None:
        if y.ndim == 1:
            _plots().fit(fit, ax=figure.subplots())
        else:
            _plots().image(fit, ax=figure.subplots(1, 2))

    return _smoothed(fit, lambda to: np.save(to, fit.fitted), draw)


def smooth(args: Namespace, probing: Options) -> Result:
    """Smooth a column of a table, or an array."""
    options = {"lam": args.lam, "df": args.df, "criterion": args.criterion, **probing}
    options["max_gap"] = args.max_gap
    if args.x:
        _refuse(args, "a spline, which --x asks for", "order")
    elif args.order is not None:
        options["order"] = args.order
    if is_npy(args.input):
        return _smooth_array(args, options)
    _refuse(args, "a table", "axis")
    table = _table(args, args.input, args.column, args.x, args.weights)
    name = table.find(args.column) if args.column else table.only_column("--column")
    y = table.numbers(name, gaps=True)
    x = table.positions(args.x) if args.x else None
    weights = np.nan_to_num(table.numbers(args.weights, gaps=np.isnan(y))) if args.weights else None
    fit = mf.smooth(y, x=x, weights=weights, **options)

    def write(path: Path) -> None:
        from mfshrink.cli.tables import write_table

        added = {f"{name}_smooth": fit.fitted}
        if args.band:
            added[f"{name}_lower"], added[f"{name}_upper"] = fit.band()
        write_table(path, added, table)

    def draw(figure: Any) -> None:
        ax = _plots().fit(fit, x, ax=figure.subplots())
        ax.set_xlabel(args.x or "row", parse_math=False)
        ax.set_ylabel(name, parse_math=False)

    return _smoothed(fit, write, draw)


def _design(args: Namespace) -> Design:
    if args.input == args.y == STDIN:
        raise ValueError("standard input can be read only once; give the input or --y as a file")
    reader = MATRIX_READERS.get(format_of(args.input))
    if reader is None:
        target = None if args.y else args.target
        named = (target, args.weights, *(args.predictors or ()), *args.categorical)
        table = _table(args, args.input, *named)
        design = table_design(table, target, args.weights, args.predictors, args.categorical)
    else:
        _refuse(args, "a matrix", "weights", "predictors", "categorical")
        if args.y is None:
            _refuse(args, "a matrix, unless --y names a table", "target")
        design = reader(args.input)
    return replace(design, y=_column(args, args.y, args.target)) if args.y else design


def _ridge_model(args: Namespace, design: Design) -> Any:
    intercept = not args.no_intercept
    return mf.Ridge(
        design.X, intercept=intercept, standardize=args.standardize, weights=design.weights
    )


def _ridge_fit(args: Namespace, design: Design, probing: Options) -> "Fit":
    if design.y is None:
        raise ValueError(
            f"no response for {args.input}: name its column with --target, or its file with --y"
            + "; or give --lam or --df" * (args.command == "spectrum")
        )
    y = design.y[:, 0] if design.y.shape[1:] == (1,) else design.y
    if y.ndim != 1:
        raise ValueError(f"the response must be one column, not of shape {y.shape}")
    model = _ridge_model(args, design)
    return model.fit(y, args.lam, df=args.df, criterion=args.criterion, **probing)


def _write_columns(path: Path, **columns: Any) -> None:
    from mfshrink.cli.tables import write_table

    write_table(path, columns)


def ridge(args: Namespace, probing: Options) -> Result:
    """Fit a ridge regression."""
    design = _design(args)
    fit = _ridge_fit(args, design, probing)

    def write(path: Path) -> None:
        names = ["(intercept)", *map(str, design.names)]
        _write_columns(path, predictor=names, coef=np.append(fit.intercept, fit.coef))

    def draw(figure: Any) -> None:
        centre = fit.lam if 0 < fit.lam < np.inf else 1.0
        lams = centre * np.logspace(-2, 2, 17)
        path = fit.model.path(fit.fitted + fit.residuals, lams, criterion=args.criterion, **probing)
        left, right = figure.subplots(1, 2)
        _plots().path(path, ax=left)
        _plots().coefficients(path, design.names, ax=right)

    return Result(fit.summary, lambda: {**_fit_facts(fit), "intercept": fit.intercept}, write, draw)


def spectrum(args: Namespace, probing: Options) -> Result:
    """Find the distribution of N for a ridge design, a smoother matrix or a list of eigenvalues."""
    setting: Options = {}
    if args.kind != "design":
        shrinkage = ("lam", "df", "criterion", "standardize", "no-intercept", "weights", "y")
        _refuse(args, f"--kind {args.kind}", *shrinkage, "categorical")
    if args.kind == "eigenvalues":
        N = mf.Spectrum.from_eigenvalues(_column(args, args.input, args.target))
    elif args.kind == "smoother":
        N = mf.spectrum(_design(args).X, tol=args.tol, **probing)
    else:
        design = _design(args)
        if args.lam is None and args.df is None:
            A = _ridge_fit(args, design, probing).smoother
        else:
            A = _ridge_model(args, design).smoother(args.lam, df=args.df, **probing)
        N, setting = mf.spectrum(A, tol=args.tol, **probing), {"lam": A.lam}

    facts = {**setting, "mean": N.mean(), "variance": N.var(), "method": N.method, "error": N.error}
    if not N.signed:
        facts["interval"] = [int(end) for end in N.interval(0.95)]
    return Result(
        lambda: "".join(f"lam {lam:.6g}\n" for lam in setting.values()) + N.summary(),
        lambda: facts,
        lambda path: _write_columns(path, size=N.sizes, probability=N.probabilities),
        lambda figure: _plots().spectrum(N, ax=figure.subplots()),
    )
