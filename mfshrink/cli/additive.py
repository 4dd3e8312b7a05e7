"""The command ``additive``."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

import mfshrink as mf
from mfshrink import terms
from mfshrink.cli import columns, common
from mfshrink.cli.common import Options, Result
from mfshrink.cli.tables import Table

Request = tuple[str, tuple[str, ...]]  # a kind of term, or "" for the default, and its columns


def _crossed(table: Table, text: str) -> tuple[str, ...]:
    """The columns that a:b stands for, unless that is itself the name of one."""
    return tuple(map(table.find, [text] if table.has(text) else text.split(":")))


def _requests(args: Namespace, table: Table, roles: list[str]) -> list[Request]:
    asked = [
        (kind, (table.find(text),) if kind in ("smooth", "linear") else _crossed(table, text))
        for kind in ("linear", "smooth", "tensor", "factor")
        for text in getattr(args, kind)
    ]
    categorical = list(map(table.find, args.categorical))
    if args.predictors is None and not asked:
        plain = table.other_columns(roles)
    else:
        named = {name for _, names in asked for name in names}
        plain = [*map(table.find, args.predictors or ())]
        plain += [name for name in categorical if name not in {*named, *plain}]
    requests = [*(("", (name,)) for name in plain), *asked]
    if not requests:
        raise ValueError(f"{table.path} has no predictors: its columns are {roles}")
    table.require_one_role([*roles, *{name for _, names in requests for name in names}])
    return requests


def _are_levels(args: Namespace, table: Table, requests: list[Request]) -> dict[str, bool]:
    """For each column that is used, whether it is read as levels and not as quantities."""
    kinds: dict[str, set[str]] = {}
    for kind, names in requests:
        for name in names:
            kinds.setdefault(name, set()).add(kind)
    categorical = set(map(table.find, args.categorical))
    return {
        name: not own & {"smooth", "tensor"}
        and (own == {"factor"} or name in categorical or columns.holds_levels(table, name))
        for name, own in kinds.items()
    }


def _term_facts(term: Any) -> Options:
    facts = {"kind": term.kind, "size": term.size, "df": term.df.value, "lam": term.lam}
    if not term.has_variance:
        return facts
    return facts | {"variance": term.variance.value, "variance_interval": term.variance.interval}


def _write_coefficients(path: Path, fit: Any) -> None:
    def text(label: Any) -> str:
        parts = label if isinstance(label, tuple) else [label]
        return ":".join("" if part is None else str(part) for part in parts)

    rows = [(b.name, text(label)) for b in fit._problem.design.bases for label in b.labels()]
    names, labels = zip(("(intercept)", ""), *rows, strict=True)
    coef = np.append(fit.intercept, fit.coef)
    common.write_columns(path, {"term": names, "level": labels, "coef": coef})


def additive(args: Namespace, probing: Options) -> Result:
    """Fit an additive model to a table."""
    named = [*(args.predictors or ()), *args.categorical, *args.smooth, *args.linear]
    named += [name for text in (*args.factor, *args.tensor) for name in text.split(":")]
    table = common.open_table(args, args.input, *(getattr(args, r) for r in common.ROLES), *named)
    roles = common.role_columns(args, table)
    requests = _requests(args, table, [*roles.values(), *map(table.find, args.exclude)])
    are_levels = _are_levels(args, table, requests)
    numeric = [name for name, is_level in are_levels.items() if not is_level]
    table, dropped = common.complete_rows(args, table, [*roles.values(), *numeric])
    response = common.read_response(args, table, dropped)
    data = {
        name: columns.levels(table, name) if is_level else columns.quantities(table, name)
        for name, is_level in are_levels.items()
    }
    listed = [
        getattr(terms, kind or ("factor" if are_levels[names[0]] else "smooth"))(*names)
        for kind, names in requests
    ]
    model = mf.Additive(data, listed, weights=response.weights)
    fit = model.fit(response.y, **common.shrinkage(args, response.offset), **probing)

    def write(path: Path) -> None:
        outputs = {"fitted": fit.fitted}
        if args.band:
            outputs["lower"], outputs["upper"] = fit.band()
        added = {f"{roles['target']}_{suffix}": values for suffix, values in outputs.items()}
        common.write_columns(path, added, table)

    def facts() -> Options:
        each = {name: _term_facts(term) for name, term in fit.terms.items()}
        return common.fit_facts(fit) | {"intercept": fit.intercept, "terms": each, **dropped}

    def draw(figure: Any) -> None:
        across = min(len(listed), 3)
        down = -(-len(listed) // across)
        figure.set_size_inches(4 * across, 3.2 * down)
        axes = [figure.add_subplot(down, across, place + 1) for place in range(len(listed))]
        common.plots().terms(fit, ax=axes)

    writers = {
        "output": write,
        "coef": lambda path: _write_coefficients(path, fit),
        "save": common.saver(fit, roles | table.habits),
    }
    return Result(fit.summary, facts, writers, draw)
