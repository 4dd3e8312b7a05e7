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
_TIMES = "a time such as 30s, 10min, 6h, 3d or 2w"
_FAMILIES = "gaussian, binomial, poisson, gamma or expectile:TAU"
_TABLE = "a CSV or Parquet table"
_DESIGN = f"{_TABLE}, .npy, .npz, .mtx or .svm"
_BAND = "also write a pointwise 95%% band"
_COLUMNS: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "COLUMN"}
# Options that shared code reads, and that only some commands have.
_UNLESS_GIVEN = (
    *("model", "y", "save", "coef", "plot", "seed", "scheduler", "progress"),
    *("family", "event", "offset", "exposure"),
)


def _delimiter(text: str) -> str:
    text = {"tab": "\t", r"\t": "\t", "space": " "}.get(text.lower(), text)
    if len(text) != 1 or not text.isascii() or text in '"\r\n':
        raise argparse.ArgumentTypeError(f"must be one ASCII character, tab or space, not {text!r}")
    return text


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number from 0 up, not {text!r}")
    return int(text)


def _time(text: str) -> timedelta | None:
    span = re.fullmatch(rf"(\d{{1,8}}(?:\.\d+)?) ?({'|'.join(_TIME_UNITS)})", text.lower())
    return timedelta(**{_TIME_UNITS[span[2]]: float(span[1])}) if span else None


def _gap(text: str) -> float | timedelta:
    if re.fullmatch(r"\d+|inf", text.lower()):
        return float(text)
    if (time := _time(text)) is None:
        raise argparse.ArgumentTypeError(f"must be a count, inf, or {_TIMES}, not {text!r}")
    return time


def _length(text: str) -> float | timedelta:
    if re.fullmatch(r"\d*\.?\d+(?:[eE][-+]?\d+)?", text):
        return int(text) if text.isdecimal() else float(text)
    if (time := _time(text)) is None:
        raise argparse.ArgumentTypeError(f"must be a positive number or {_TIMES}, not {text!r}")
    return time


def _family(text: str) -> Any:
    if (name := text.lower()) in ("gaussian", "binomial", "poisson", "gamma"):
        return name
    if tau := re.fullmatch(r"expectile[:=](0?\.\d*[1-9]\d*)", name):
        from mfshrink.fitting.families import Expectile

        return Expectile(float(tau[1]))
    raise argparse.ArgumentTypeError(f"must be {_FAMILIES}, not {text!r}")


class _Command:
    """A command that reads a file. Each method adds options that several commands share."""

    def __init__(self, commands: Any, name: str, about: str, files: str) -> None:
        self.parser = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        self.parser.set_defaults(**dict.fromkeys(_UNLESS_GIVEN))
        self._groups: dict[str, Any] = {}
        if name == "predict":
            self.parser.add_argument("model", type=Path, help="from --save, or from fit.save")
        source = self.parser.add_argument("input", type=Path, help=f"{files}; - reads from stdin")
        source.required = name != "smooth"  # see `_parse`

    def group(self, title: str) -> Any:
        """The function that adds an option under this title."""
        if title not in self._groups:
            self._groups[title] = self.parser.add_argument_group(title)
        return self._groups[title].add_argument

    def files(self, output: str) -> None:
        add = self.group("results")
        add("-o", "--output", type=Path, metavar="FILE", help=f"{output}: .csv, .tsv or .parquet")
        add("--json", action="store_true", help="print the summary as JSON")
        add = self.group("tables")
        add("--encoding", default="utf-8-sig", metavar="NAME", help="default: UTF-8")
        add("--delimiter", type=_delimiter, metavar="CHAR", help="default: one of , ; | tab space")
        add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark: . or ,")
        add("--date-format", metavar="FORMAT", help="such as %%d/%%m/%%Y, or none for numbers")
        add("--level-case", choices=["ignore", "keep"], help="are North and north one category?")
        add("--hash-rows", choices=["keep", "skip"], help="is a row like #3,675 data or a comment?")
        add("--no-header", action="store_true", help="the columns are called 1, 2 and so on")

    def fits(self) -> Any:
        """Returns the function that adds another way to set the amount of shrinkage."""
        add = self.parser.add_argument_group("amount of shrinkage (chosen by default)")
        either = add.add_mutually_exclusive_group().add_argument
        either("--lam", type=float, help="the weight of the penalty")
        either("--df", type=float, help="the degrees of freedom")
        either("--criterion", type=str.lower, choices=["gcv", "loo", "reml", "aicc"])
        self.group("results")("--plot", type=Path, metavar="FILE", help=".png, .svg or .pdf")
        self.group("model")("--weights", metavar="COLUMN", help="the precision of each row")
        add = self.group("running")
        add("--seed", type=_seed, metavar="N", help="seed of the random probes (default: fixed)")
        add("--scheduler", metavar="ADDRESS", help="run the probes on this dask cluster")
        add(
            "--progress",
            action=argparse.BooleanOptionalAction,
            help="show progress on stderr (default: for long work in a terminal)",
        )
        return either

    def saves(self) -> None:
        self.group("model")("--family", type=_family, help=f"{_FAMILIES} (default: gaussian)")
        self.group("results")("--save", type=Path, metavar="FILE", help="the model, for predict")

    def drops(
        self, about: str = "leave out rows that lack a number or date, and count them"
    ) -> None:
        self.group("tables")("--drop-incomplete", action="store_true", help=about)

    def offsets(self) -> Any:
        self.group("model")
        either = self._groups["model"].add_mutually_exclusive_group().add_argument
        either("--offset", metavar="COLUMN", help="is added to the linear predictor")
        either("--exposure", metavar="COLUMN", help="for counts: its log is the offset")
        return either

    def regresses(self, needs_target: bool) -> None:
        add = self.group("model")
        add("--target", metavar="COLUMN", required=needs_target, help="the response")
        add("--predictors", **_COLUMNS, help="default: all other columns")
        add("--exclude", **_COLUMNS, default=[], help="columns that are none, such as an id")
        add("--categorical", **_COLUMNS, default=[], help="columns that hold levels")
        self.drops()

    def responds(self) -> None:
        self.saves()
        self.offsets()
        self.group("model")("--event", metavar="WORD", help="the binomial outcome that counts as 1")

    def designs(self) -> None:
        self.regresses(False)
        add = self.group("model")
        add("--y", type=Path, metavar="FILE", help="the response of a matrix: .npy or a table")
        add("--standardize", action="store_true", help="penalise columns scaled to norm 1")
        add("--no-intercept", action="store_true", help="fit through the origin")


def _add_smooth(commands: Any) -> None:
    about = "Smooth series or a raster, and fill the gaps."
    command = _Command(commands, "smooth", about, f"{_TABLE}, or .npy")
    add = command.group("model")
    add("--column", "--columns", **_COLUMNS, help="the values (not needed if there is one column)")
    add("--x", metavar="COLUMN", help="times or positions, for a spline (default: even steps)")
    add("--by", **_COLUMNS, help="smooth each group of rows on its own")
    add("--order", type=int, metavar="N", help="of the differences penalised (default: 2)")
    seasons = "of each season: in rows, in units of --x, or a time such as 24h if --x holds dates"
    add("--period", type=_length, nargs="+", action="extend", metavar="N", help=seasons)
    add("--robust", action="store_true", help="leave outliers out, and mark them")
    add(
        "--max-gap",
        type=_gap,
        metavar="N",
        help="leave longer gaps unfilled: a count of points, a time such as 3d if --x holds dates, "
        "or inf to fill all (default: if lam is chosen, leave out fills that are too uncertain)",
    )
    add(
        "--axis",
        type=int,
        nargs="+",
        metavar="N",
        help="of a .npy array, which -o also writes: one for many series, several for a raster",
    )
    halved = "the period of the wave that is halved: in rows, in units of --x, or a time"
    command.fits()("--cutoff", type=_length, metavar="N", help=halved)
    command.files("the table with NAME_smooth")
    command.group("results")("--band", action="store_true", help=_BAND)
    command.saves()
    command.drops("leave out rows that lack their --x, and count them")


def _add_additive(commands: Any) -> None:
    about = "Fit an additive model: by default a curve for each number, and a factor for each text."
    command = _Command(commands, "additive", about, _TABLE)
    command.regresses(True)
    command.responds()
    add = command.group("terms (if any is given, other columns need --predictors)")
    add("--smooth", **_COLUMNS, default=[], help="a curve for each")
    add("--linear", **_COLUMNS, default=[], help="an unpenalised slope or contrasts for each")
    add("--factor", **_COLUMNS, default=[], help="random effects of each, or of a crossing a:b")
    add("--tensor", **_COLUMNS | {"metavar": "A:B"}, default=[], help="a surface for each")
    command.fits()
    command.files("the table with TARGET_fitted")
    add = command.group("results")
    add("--band", action="store_true", help=_BAND)
    add("--coef", type=Path, metavar="FILE", help="a table of the coefficients")


def _add_predict(commands: Any) -> None:
    command = _Command(commands, "predict", "Predict new rows from a saved model.", _DESIGN)
    add = command.group("model")
    add("--x", metavar="COLUMN", help="the new points of a curve (default: as in the fit)")
    add("--deriv", type=int, metavar="N", help="predict this derivative of a curve")
    add("--predictors", **_COLUMNS, help="in order, for a model whose columns have no names")
    add("--first-feature", type=int, choices=[0, 1], help="in svmlight (default: as in the fit)")
    command.offsets()("--no-offset", action="store_true", help="leave out the fit's column of it")
    command.files("the table with TARGET_predicted (default: to stdout)")
    command.drops()


def build_parser() -> argparse.ArgumentParser:
    """The parser of the whole command."""
    parser = argparse.ArgumentParser(prog="mfshrink", description="Linear shrinkage and smoothing.")
    parser.add_argument("--version", action="version", version=f"mfshrink {mf.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_smooth(commands)
    _add_additive(commands)

    ridge = _Command(commands, "ridge", "Fit a ridge regression.", _DESIGN)
    ridge.designs()
    ridge.responds()
    ridge.fits()
    ridge.files("the coefficients")
    _add_predict(commands)

    spectrum = _Command(commands, "spectrum", "Find the distribution of model size N.", _DESIGN)
    spectrum.designs()
    spectrum.group("model")(
        "--kind",
        choices=["design", "smoother", "eigenvalues"],
        default="design",
        help="what the file holds (default: the design of a ridge regression)",
    )
    spectrum.fits()
    spectrum.files("the probabilities")
    accuracy = "total variation (default: 0.05)"
    spectrum.group("running")("--tol", type=float, default=0.05, help=accuracy)

    about = "Fit 327,346 flights and smooth ten million points."
    commands.add_parser("demo", help=about, description=about)

    about = "Compile the kernels now, so that no later job waits for them."
    commands.add_parser("compile", help=about, description=about)
    return parser


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    args = (parser := build_parser()).parse_args(argv)
    if args.command == "smooth" and args.input is None:
        if len(args.column or ()) < 2:
            parser.error("smooth needs an input, before any list of columns")
        args.input = Path(args.column.pop())  # in --column y FILE, the list has taken it
    return args


def _run(args: argparse.Namespace) -> None:
    if args.command == "demo":
        from mfshrink.demo import show

        show()
    elif args.command == "compile":
        from mfshrink.cli.precompile import compile_all

        for line in compile_all():
            print(line, flush=True)
    else:
        from mfshrink.cli.job import run

        run(args)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    args = _parse(argv)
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
