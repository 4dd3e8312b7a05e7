"""Arguments and exit codes."""

import argparse
import gc
import re
import sys
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import mfshrink as mf

FAILED, BAD_INPUT, NOT_CONVERGED, INTERRUPTED = 1, 2, 3, 130
_TIME_UNITS = {"s": "seconds", "min": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def _delimiter(text: str) -> str:
    text = {"tab": "\t", r"\t": "\t", "space": " "}.get(text.lower(), text)
    if len(text) != 1 or not text.isascii() or text in '"\r\n':
        raise argparse.ArgumentTypeError(f"must be one ASCII character, tab or space, not {text!r}")
    return text


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number from 0 up, not {text!r}")
    return int(text)


def _gap(text: str) -> float | timedelta:
    if re.fullmatch(r"\d+|inf", text.lower()):
        return float(text)
    if span := re.fullmatch(rf"(\d{{1,8}}(?:\.\d+)?) ?({'|'.join(_TIME_UNITS)})", text.lower()):
        return timedelta(**{_TIME_UNITS[span[2]]: float(span[1])})
    raise argparse.ArgumentTypeError(
        f"must be a count, inf, or a time such as 30s, 10min, 6h, 3d or 2w, not {text!r}"
    )


def _add_command(commands: Any, name: str, about: str, files: str) -> argparse.ArgumentParser:
    """A command that reads a file, with the options that all such commands share."""
    parser = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
    parser.add_argument("input", type=Path, help=f"{files}; - reads text from stdin")

    add = parser.add_argument_group("amount of shrinkage (chosen from the data by default)")
    either = add.add_mutually_exclusive_group().add_argument
    either("--lam", type=float, help="the weight of the penalty")
    either("--df", type=float, help="the degrees of freedom")
    either("--criterion", type=str.lower, choices=["gcv", "loo", "reml", "aicc"])

    add = parser.add_argument_group("results").add_argument
    add("-o", "--output", type=Path, metavar="FILE", help=".csv, .tsv or .parquet")
    add("--plot", type=Path, metavar="FILE", help="draw a picture: .png, .svg or .pdf")
    add("--json", action="store_true", help="print the summary as JSON")

    add = parser.add_argument_group("running").add_argument
    add("--seed", type=_seed, metavar="N", help="seed of the random probes (default: fixed)")
    add("--scheduler", metavar="ADDRESS", help="run the probes on this dask cluster")
    add(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show progress on stderr (default: for long work in a terminal)",
    )

    add = parser.add_argument_group("tables").add_argument
    add("--weights", metavar="COLUMN", help="precision of each row")
    add("--encoding", default="utf-8-sig", metavar="NAME", help="default: UTF-8")
    add("--delimiter", type=_delimiter, metavar="CHAR", help="default: one of , ; | tab space")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark: . or ,")
    add("--hash-rows", choices=["keep", "skip"], help="is a row such as #3,675 data or a comment?")
    add("--no-header", action="store_true", help="the columns are called 1, 2 and so on")
    parser.set_defaults(date_format=None, level_case=None, y=None)
    return parser


def _add_design_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("design").add_argument
    add("--target", metavar="COLUMN", help="the response, in the table or in the file of --y")
    add("--y", type=Path, metavar="FILE", help="the response of a matrix: .npy or a table")
    add("--predictors", nargs="+", metavar="COLUMN", help="default: all other columns")
    add("--categorical", nargs="+", default=[], metavar="COLUMN", help="columns to code one-hot")
    add("--level-case", choices=["ignore", "keep"], help="are North and north one category?")
    add("--standardize", action="store_true", help="penalise columns scaled to norm 1")
    add("--no-intercept", action="store_true", help="fit through the origin")


def build_parser() -> argparse.ArgumentParser:
    """The parser of the whole command."""
    parser = argparse.ArgumentParser(prog="mfshrink", description="Linear shrinkage and smoothing.")
    parser.add_argument("--version", action="version", version=f"mfshrink {mf.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    about = "Smooth a series or a raster, and fill its gaps."
    smooth = _add_command(commands, "smooth", about, "a CSV or Parquet table, or .npy")
    add = smooth.add_argument_group("series").add_argument
    add("--column", help="the values (not needed if there is one column)")
    add("--x", metavar="COLUMN", help="times or positions, for a spline (default: even steps)")
    add("--date-format", metavar="FORMAT", help="of --x: %%d/%%m/%%Y, or none for numbers")
    add("--order", type=int, metavar="N", help="of the differences penalised (default: 2)")
    add(
        "--max-gap",
        type=_gap,
        metavar="N",
        help="leave longer gaps unfilled: a count of points, a time such as 3d if --x holds dates, "
        "or inf to fill all (default: if lam is chosen, leave out fills that are too uncertain)",
    )
    add("--band", action="store_true", help="also write a pointwise 95%% band")
    add(
        "--axis",
        type=int,
        nargs="+",
        metavar="N",
        help="of a .npy array, which -o also writes: one for many series, several for a raster",
    )

    files = "a CSV or Parquet table, .npy, .npz, .mtx or .svm"
    about = "Fit a ridge regression and write its coefficients."
    _add_design_options(_add_command(commands, "ridge", about, files))

    about = "Find the distribution of the model size N."
    spectrum = _add_command(commands, "spectrum", about, files)
    _add_design_options(spectrum)
    spectrum.add_argument(
        "--kind",
        choices=["design", "smoother", "eigenvalues"],
        default="design",
        help="what the file holds (default: the design of a ridge regression)",
    )
    spectrum.add_argument("--tol", type=float, default=0.05, help="total variation (default: 0.05)")

    about = "Fit 327,346 flights and smooth ten million points."
    commands.add_parser("demo", help=about, description=about)
    return parser


def _run(args: argparse.Namespace) -> None:
    if args.command == "demo":
        from mfshrink.demo import show

        show()
    else:
        from mfshrink.cli.job import run

        run(args)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    args = build_parser().parse_args(argv)
    try:
        _run(args)
    except mf.ConvergenceError as error:
        code, message = NOT_CONVERGED, str(error)
    except (ValueError, TypeError, FileNotFoundError, IsADirectoryError) as error:
        code, message = BAD_INPUT, str(error)
    except (OSError, ImportError, MemoryError) as error:
        code, message = FAILED, str(error) or type(error).__name__
    except KeyboardInterrupt:
        code, message = INTERRUPTED, "interrupted"
    else:
        return 0
    print(f"mfshrink {args.command}: {message}", file=sys.stderr)
    return code


def console() -> int:
    """`main`, in a process of its own."""
    # Collecting among the libraries' objects, on import and on exit, takes a fifth of a small job.
    gc.set_threshold(100_000)
    code = main()
    gc.freeze()
    return code
