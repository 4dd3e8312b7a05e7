"""The command ``predict``."""

import sys
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np

from mfshrink.cli import common
from mfshrink.cli.common import Options, Result, refuse
from mfshrink.cli.matrices import MATRIX_READERS, SVMLIGHT, read_features, read_npy
from mfshrink.cli.sources import format_of
from mfshrink.saved.linear import Linear
from mfshrink.saved.predictor import Predictor, load
from mfshrink.saved.terms import Terms
from mfshrink.structures.additive.formula import MatrixBasis
from mfshrink.structures.additive.margins import Indicators
from mfshrink.structures.additive.table import Table as Columns

if TYPE_CHECKING:
    from mfshrink.cli.tables import Table


def _needs(args: Namespace, model: Predictor) -> tuple[dict[Any, Any], dict[Any, list[Any]]]:
    """The model's columns of quantities with their scales, and of levels with those it knows."""
    rule, scales = model._rule, {}
    levels: dict[Any, list[Any]] = {}
    if not isinstance(rule, Linear | Terms):
        refuse(args, "a curve, whose column --x names", "predictors")
        return {args.x or model._roles.get("x"): getattr(rule, "abscissa", None)}, {}
    refuse(args, "a regression", "x", "deriv")
    if isinstance(rule, Linear) and rule.labels is None:
        return dict.fromkeys(args.predictors or ()), {}
    refuse(args, "a model that knows the names of its columns", "predictors")
    if isinstance(rule, Linear):
        return dict.fromkeys(rule.labels.index.tolist()), {}  # type: ignore[union-attr]
    for basis in rule.bases:
        if isinstance(basis, MatrixBasis):
            raise ValueError(f"term {basis.name!r} needs a matrix: predict with mfshrink.load")
        for margin in basis.margins:
            if not isinstance(margin, Indicators):
                scales[margin.name] = margin.abscissa
                continue
            for name, values in zip(margin.names, margin.levels.values, strict=True):
                levels.setdefault(name, []).extend(dict.fromkeys(values.tolist()))
    return scales, {name: known for name, known in levels.items() if name not in scales}


def _quantity(table: "Table", name: str, scale: Any) -> Any:
    if scale is None or scale.kind == "f":
        return table.numbers(name)
    if scale.kind == "i":  # floats would round them
        return np.array(table.frame[table.find(name)].cast("i8"))
    if (times := table.positions(name)).dtype.kind != scale.kind:
        kind = "dates" if scale.kind == "M" else "durations"
        raise ValueError(f"{table.path}: column {name!r} must hold {kind}, as it did in the fit")
    return times


def _new_levels(model: Predictor, data: Options, path: Path) -> dict[str, int]:
    """For each term, the number of rows whose level the fit did not see. They are reported."""
    table, counts = Columns(data), {}
    for basis in model._rule.bases:
        margins = [margin for margin in basis.margins if isinstance(margin, Indicators)]
        is_new = np.any([table.codes(m.names, m.levels) < 0 for m in margins], axis=0)
        if count := int(np.sum(is_new)):
            counts[basis.name] = count
            rows = f"{count:,} row{'s have' if count > 1 else ' has'}"
            print(f"{path}: {rows} a new level of {basis.name}, with no effect", file=sys.stderr)
    return counts


def _from_table(args: Namespace, model: Predictor) -> tuple["Table", Any, Any, Options]:
    """The table, the new rows as the model takes them, their offset, and facts."""
    from mfshrink.cli import columns

    scales, levels = _needs(args, model)
    given = {"offset": args.offset, "exposure": args.exposure}
    given = given if any(given.values()) or args.no_offset else model._roles
    roles = {role: given[role] for role in ("offset", "exposure") if given.get(role)}
    names = [str(name) for name in scales if name is not None]
    table = common.open_table(args, args.input, *names, *map(str, levels), *roles.values())
    for role, name in roles.items():
        if not table.has(name):
            raise ValueError(
                f"{args.input} has no column {name!r} for the {role}: name another with "
                f"--{role}, or pass --no-offset"
            )
    is_linear = isinstance(model._rule, Linear)
    if not names and not levels:
        names = table.other_columns(list(map(table.find, roles.values()))) if is_linear else []
        names = names or [table.only_column("--x")]
    table, facts = common.complete_rows(args, table, [*names, *roles.values()])
    if is_linear:
        if len(names) != (width := len(model._rule.coef)):
            raise ValueError(
                f"the model has {width} columns without names, but there are {len(names)} here: "
                "name them in order with --predictors"
            )
        new: Any = table.matrix(list(map(table.find, names)))
    elif isinstance(model._rule, Terms):
        new = {name: _quantity(table, str(name), scale) for name, scale in scales.items()}
        new |= {name: columns.as_known(table, str(name), known) for name, known in levels.items()}
        facts["new_levels"] = _new_levels(model, new, args.input)
    else:
        new = _quantity(table, names[0], *scales.values())
    return table, new, common.read_offset(table, roles), facts


def _from_array(args: Namespace, model: Predictor) -> Any:
    refuse(args, "a matrix", "predictors", "x", "offset", "exposure", "drop-incomplete")
    if isinstance(rule := model._rule, Terms):
        raise ValueError(f"the model reads columns by name, so {args.input} must be a table")
    if {"offset", "exposure"} & set(model._roles) and not args.no_offset:
        raise ValueError("the model has an offset, which a matrix lacks: pass --no-offset")
    if not isinstance(rule, Linear):
        return read_npy(args.input)
    if format_of(args.input) not in SVMLIGHT:
        return MATRIX_READERS[format_of(args.input)](args.input).X
    first = model._roles.get("first_feature") if args.first_feature is None else args.first_feature
    return read_features(args.input, len(rule.coef), None if first is None else int(first))


def _headings(model: Predictor) -> list[str]:
    targets = model._targets
    if not targets.shape:
        return [f"{model._roles['target']}_predicted" if "target" in model._roles else "predicted"]
    places = (
        [own.index[at] if own else at for own, at in zip(targets.labels, place, strict=True)]
        for place in np.ndindex(targets.shape)
    )
    return ["_".join(map(str, [*labels, "predicted"])) for labels in places]


def predict(args: Namespace, probing: Options) -> Result:
    """Predict from a saved model. With no output file, the table goes to standard output."""
    if args.model == args.input:
        raise ValueError("the model and the new rows must be two files")
    if (model := load(args.model))._rule is None:
        raise ValueError(f"{args.model} is of {model.description}, which cannot predict")
    table, offset, facts = None, None, dict[str, Any]()
    if format_of(args.input) in MATRIX_READERS:
        new = _from_array(args, model)
    else:
        table, new, offset, facts = _from_table(args, model)
    values = model.predict(new, args.deriv or 0, offset=offset)
    if hasattr(values, "dims"):
        values = np.moveaxis(np.asarray(values), model._targets.layout.axes[0], 0)
    values = np.asarray(values)

    def write(path: Path) -> None:
        if path.suffix == ".npy":
            np.save(path, values)
            return
        added = dict(zip(_headings(model), values.reshape(len(values), -1).T, strict=True))
        common.write_columns(path, added, table)

    def summary() -> str:
        if args.output:
            return f"{len(values):,} rows predicted by {model.description}"
        with TemporaryDirectory() as folder:
            write(path := Path(folder, "predicted.csv"))
            return path.read_bytes().decode().removesuffix("\n")

    def all_facts() -> Options:
        return {"rows": len(values), **facts} | ({} if args.output else {"predicted": values})

    return Result(summary, all_facts, {"output": write})
