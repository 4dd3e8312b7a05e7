"""The commands ``ridge`` and ``spectrum``."""

from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import mfshrink as mf
from mfshrink._types import Array
from mfshrink.cli import common
from mfshrink.cli.common import Options, Result, refuse
from mfshrink.cli.matrices import MATRIX_READERS, Design, read_npy, table_design
from mfshrink.cli.sources import STDIN, format_of

if TYPE_CHECKING:
    from mfshrink.models.fit import Fit

_OF_TABLES = "predictors", "exclude", "categorical", "drop-incomplete"


def _column(args: Namespace, path: Path, name: str | None) -> Array:
    if common.is_npy(path):
        return read_npy(path)
    table = common.open_table(args, path, name)
    return common.read_target(args, table, name or table.only_column("--target"))


def _from_table(args: Namespace) -> Design:
    named = [getattr(args, role) for role in common.ROLES if role != "target" or not args.y]
    table = common.open_table(args, args.input, *named, *(args.predictors or ()), *args.categorical)
    roles, categorical = common.role_columns(args, table), list(map(table.find, args.categorical))
    taken = [*roles.values(), *categorical, *map(table.find, args.exclude)]
    numeric = list(map(table.find, args.predictors or table.other_columns(taken)))
    table.require_one_role([*taken, *dict.fromkeys(numeric)])
    if not numeric and not categorical:
        raise ValueError(f"{table.path} has no predictors: its columns are {taken}")
    table, dropped = common.complete_rows(args, table, [*roles.values(), *numeric])
    response = common.read_response(args, table, dropped)
    design = table_design(table, numeric, categorical)
    return replace(design, response=response, roles=roles | table.habits)


def _design(args: Namespace) -> Design:
    if args.input == args.y == STDIN:
        raise ValueError("standard input can be read only once; give the input or --y as a file")
    if args.y:
        refuse(args, "a response in another file", "drop-incomplete")
    if (reader := MATRIX_READERS.get(format_of(args.input))) is None:
        design = _from_table(args)
    else:
        refuse(args, "a matrix", *common.ROLES[1:], *_OF_TABLES)
        if args.y is None:
            refuse(args, "a matrix, unless --y names a table", "target", "event")
        design = reader(args.input)
    y = _column(args, args.y, args.target) if args.y else design.response.y
    if args.family == "binomial" and y is not None and set(np.unique(y)) == {-1, 1}:
        y = (y + 1) / 2  # as svmlight files have them
    return replace(design, response=replace(design.response, y=y))


def _ridge_model(args: Namespace, design: Design) -> Any:
    options = {"standardize": args.standardize, "weights": design.response.weights}
    return mf.Ridge(design.X, intercept=not args.no_intercept, **options)


def _ridge_fit(args: Namespace, design: Design, probing: Options) -> "Fit":
    if (y := design.response.y) is None:
        raise ValueError(
            f"no response for {args.input}: name its column with --target, or its file with --y"
            + "; or give --lam or --df" * (args.command == "spectrum")
        )
    y = y[:, 0] if y.shape[1:] == (1,) else y
    if y.ndim != 1:
        raise ValueError(f"the response must be one column, not of shape {y.shape}")
    options = common.shrinkage(args, design.response.offset)
    return _ridge_model(args, design).fit(y, **options, **probing)


def ridge(args: Namespace, probing: Options) -> Result:
    """Fit a ridge regression."""
    design = _design(args)
    fit = _ridge_fit(args, design, probing)

    def write(path: Path) -> None:
        names = ["(intercept)", *map(str, design.names)]
        common.write_columns(path, {"predictor": names, "coef": np.append(fit.intercept, fit.coef)})

    def draw(figure: Any) -> None:
        if fit.family != "gaussian" or design.response.offset is not None:
            common.plots().fit(fit, ax=figure.subplots(1, 2))
            return
        path = fit.model.path(fit.fitted + fit.residuals, criterion=args.criterion, **probing)
        left, right = figure.subplots(1, 2)
        common.plots().path(path, ax=left)
        common.plots().coefficients(path, design.names, ax=right)

    def facts() -> Options:
        return common.fit_facts(fit) | {"intercept": fit.intercept, **design.response.dropped}

    rule = design.rule and partial(design.rule, fit.coef[:, None], np.array([fit.intercept]))
    writers = {"output": write, "save": common.saver(fit, design.roles, rule)}
    return Result(fit.summary, facts, writers, draw)


def spectrum(args: Namespace, probing: Options) -> Result:
    """Find the distribution of N for a ridge design, a smoother matrix or a list of eigenvalues."""
    setting: Options = {}
    if args.kind != "design":
        shrinkage = ("lam", "df", "criterion", "standardize", "no-intercept", "weights", "y")
        refuse(args, f"--kind {args.kind}", *shrinkage, "categorical")
    if args.kind == "eigenvalues":
        N = mf.Spectrum.from_eigenvalues(_column(args, args.input, args.target))
    elif args.kind == "smoother":
        N = mf.spectrum(_design(args).X, tol=args.tol, **probing)
    else:
        design = _design(args)
        setting |= design.response.dropped
        if args.lam is None and args.df is None:
            A = _ridge_fit(args, design, probing).smoother
        else:
            A = _ridge_model(args, design).smoother(args.lam, df=args.df, **probing)
        N, setting["lam"] = mf.spectrum(A, tol=args.tol, **probing), A.lam

    facts = {**setting, "mean": N.mean(), "variance": N.var(), "method": N.method, "error": N.error}
    columns = {"size": N.sizes, "probability": N.probabilities}
    if not N.signed:
        facts["interval"] = [int(end) for end in N.interval(0.95)]
    return Result(
        lambda: (f"lam {setting['lam']:.6g}\n" if setting else "") + N.summary(),
        lambda: facts,
        {"output": lambda path: common.write_columns(path, columns)},
        lambda figure: common.plots().spectrum(N, ax=figure.subplots()),
    )
