"""What the commands share: reading their table and their response, and the form of a result."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mfshrink._types import Array
from mfshrink.cli.sources import format_of

if TYPE_CHECKING:
    from mfshrink.cli.tables import Table
    from mfshrink.models.fit import Fit

Options = dict[str, Any]
Writer = Callable[[Path], None]

ROLES = ("target", "weights", "offset", "exposure")


@dataclass(frozen=True)
class Result:
    """The ways to show a result. Each is computed only if it is asked for.

    `writers` go by the option that names their file.
    """

    summary: Callable[[], str]
    facts: Callable[[], Options]
    writers: dict[str, Writer]
    draw: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class Response:
    """y and what goes with it, and the facts about the rows that were left out."""

    y: Array | None = None
    weights: Array | None = None
    offset: Array | None = None
    dropped: Options = field(default_factory=dict)


def is_npy(path: Path) -> bool:
    return format_of(path) == ".npy"


def refuse(args: Namespace, reason: str, *options: str) -> None:
    """Raise if any of these options was given."""
    for option in options:
        value = getattr(args, option.replace("-", "_"))
        if value is not None and value is not False and value != []:
            raise ValueError(f"--{option} does not apply to {reason}")


def open_table(args: Namespace, path: Path, *columns: str | None) -> "Table":
    from mfshrink.cli.tables import Spelling, read_table

    said: Options = {own.name: getattr(args, own.name, None) for own in fields(Spelling)}
    return read_table(path, Spelling(**said), [name for name in columns if name])


def complete_rows(args: Namespace, table: "Table", names: Sequence[str]) -> tuple["Table", Options]:
    """The table as ``--drop-incomplete`` leaves it, and the facts about that."""
    if not args.drop_incomplete:
        return table, {}
    from mfshrink.cli.columns import without_incomplete

    table, count = without_incomplete(table, names)
    return table, {"dropped": count}


def role_columns(args: Namespace, table: "Table") -> dict[str, str]:
    """The columns that are no predictors, by their role."""
    named = {role: getattr(args, role) for role in ROLES if role != "target" or not args.y}
    return {role: table.find(name) for role, name in named.items() if name}


def read_offset(table: "Table", roles: dict[str, str]) -> Array | None:
    if "exposure" not in roles:
        return table.numbers(roles["offset"]) if "offset" in roles else None
    with np.errstate(divide="ignore"):
        return np.log(table.amounts(roles["exposure"]))


def read_target(args: Namespace, table: "Table", name: str) -> Array:
    from mfshrink.cli.columns import events

    if args.family != "binomial":
        refuse(args, "any family but binomial", "event")
        return table.numbers(name, advice="; correct it, or for outcomes pass --family binomial")
    return events(table, name, args.event)


def read_response(args: Namespace, table: "Table", dropped: Options) -> Response:
    if args.family not in ("poisson", "gamma"):
        refuse(args, "any family but poisson and gamma", "exposure")
    roles = role_columns(args, table)
    y = read_target(args, table, roles["target"]) if "target" in roles else None
    weights = table.amounts(roles["weights"]) if "weights" in roles else None
    return Response(y, weights, read_offset(table, roles), dropped)


def shrinkage(args: Namespace, offset: Array | None = None) -> Options:
    """The options of `fit` that every model takes."""
    options = {"lam": args.lam, "df": args.df, "criterion": args.criterion}
    options |= {} if args.family is None else {"family": args.family}
    return options | ({} if offset is None else {"offset": offset})


def fit_facts(fit: "Fit") -> Options:
    return {
        "lam": fit.lam,
        "at_boundary": fit.at_boundary,
        "df": fit.df.value,
        "df_interval": fit.df.interval,
        "criterion": fit.criterion,
        "score": fit.score,
        "noise_var": fit.noise_var,
    }


def saver(fit: "Fit", roles: dict[str, str], rule: Callable[[], Any] | None = None) -> Writer:
    """Saves the fit with the names that ``predict`` needs, and any other `rule` than its own."""

    def save(path: Path) -> None:
        from mfshrink.models.saving import predictor_of

        changes: Options = {"_roles": roles} | ({} if rule is None else {"_rule": rule()})
        replace(predictor_of(fit), **changes).save(path)

    return save


def write_columns(path: Path, added: Options, source: "Table | None" = None) -> None:
    from mfshrink.cli.tables import write_table

    write_table(path, added, source)


def plots() -> Any:
    from mfshrink import plots

    return plots
