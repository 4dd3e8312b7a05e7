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
from mfshrink.structures.additive.margins import Indicators
from mfshrink.structures.additive.table import Table as Columns

if TYPE_CHECKING:
    from mfshrink.cli.tables import Table


_KNOWS_NAMES = "a model that knows the names of its columns"


def _factors(basis: Any) -> list[Indicators]:
    return [margin for margin in basis.margins if isinstance(margin, Indicators)]


def _quantity(table: "Table", name: str, scale: Any) -> Any:
    if scale is None or scale.kind == "f":
        return table.matrix([table.find(name)])[:, 0]
    if scale.kind == "i":  # floats would round them
        return np.array(table.frame[table.find(name)].cast("i8"))
    if (times := table.positions(name)).dtype.kind != scale.kind:
        kind, remedy = ("dates", "; see --date-format") if scale.kind == "M" else ("durations", "")
        raise ValueError(f"{table.path}: column {name!r} must hold {kind}, as in the fit{remedy}")
    return table.with_zone(name, times)


class _Reader:
    """Reads the new rows of a curve. A subclass reads those of another rule.

    Attributes
    ----------
    quantities, levels
        The columns that it wants of a table: with their scales, and with the levels that it knows.
    """

    def __init__(self, args: Namespace, model: Predictor) -> None:
        self.args, self.rule, self.roles = args, model._rule, model._roles
        self.quantities: dict[Any, Any] = {}
        self.levels: dict[Any, list[Any]] = {}
        self.facts: Options = {}

    def find_columns(self) -> None:
        refuse(self.args, "a curve, whose column --x names", "predictors")
        if name := self.args.x or self.roles.get("x"):
            self.quantities[name] = self.rule.abscissa

    def default_columns(self, table: "Table", taken: list[str]) -> dict[Any, Any]:
        if (name := table.only_column("--x")) == self.roles.get("target"):
            raise ValueError(f"column {name!r} is what was smoothed: name the new points with --x")
        return {name: self.rule.abscissa}

    def rows(self, table: "Table") -> Any:
        [(name, scale)] = self.quantities.items()
        return _quantity(table, name, scale)

    def array(self) -> Any:
        return read_npy(self.args.input)

    def from_table(self) -> tuple["Table", Any, Any]:
        """The table, the new rows as the model takes them, and their offset."""
        args = self.args
        self.find_columns()
        given = {"offset": args.offset, "exposure": args.exposure}
        given = given if any(given.values()) or args.no_offset else self.roles
        if given.get("offset") == "":
            raise ValueError(
                "the model has an offset: name its column with --offset or --exposure, or pass "
                "--no-offset"
            )
        roles = {role: given[role] for role in ("offset", "exposure") if given.get(role)}
        wanted = list(map(str, self.quantities | self.levels))
        table = common.open_table(args, args.input, *wanted, *roles.values())
        table.commas_expected |= self.roles.get("decimal") == ","
        for role, name in roles.items():
            if not table.has(name):
                raise ValueError(
                    f"{args.input} has no column {name!r} for the {role}: name another with "
                    f"--{role}, or pass --no-offset"
                )
        if not wanted:
            self.quantities = self.default_columns(table, list(map(table.find, roles.values())))
        needed = [*map(str, self.quantities), *roles.values()]
        table, self.facts = common.complete_rows(args, table, needed)
        return table, self.rows(table), common.read_offset(table, roles)

    def from_array(self) -> Any:
        refuse(self.args, "a matrix", "predictors", "x", "offset", "exposure", "drop-incomplete")
        if {"offset", "exposure"} & set(self.roles) and not self.args.no_offset:
            raise ValueError("the model has an offset, which a matrix lacks: pass --no-offset")
        return self.array()


class _LinearReader(_Reader):
    def find_columns(self) -> None:
        refuse(self.args, "a regression", "x", "deriv")
        if self.rule.labels is None:
            self.quantities = dict.fromkeys(self.args.predictors or ())
        else:
            refuse(self.args, _KNOWS_NAMES, "predictors")
            self.quantities = dict.fromkeys(self.rule.labels.index.tolist())

    def default_columns(self, table: "Table", taken: list[str]) -> dict[Any, Any]:
        return dict.fromkeys(table.other_columns(taken))

    def rows(self, table: "Table") -> Any:
        if (count := len(self.quantities)) != (width := len(self.rule.coef)):
            raise ValueError(
                f"the model has {width} columns without names, but there are {count} here: "
                "name them in order with --predictors"
            )
        return table.matrix([table.find(str(name)) for name in self.quantities])

    def array(self) -> Any:
        path, first = self.args.input, self.args.first_feature
        if format_of(path) not in SVMLIGHT:
            return MATRIX_READERS[format_of(path)](path).X
        first = self.roles.get("first_feature") if first is None else first
        return read_features(path, len(self.rule.coef), None if first is None else int(first))


class _TermsReader(_Reader):
    def find_columns(self) -> None:
        refuse(self.args, "a regression", "x", "deriv")
        refuse(self.args, _KNOWS_NAMES, "predictors")
        for basis in self.rule.bases:
            if basis.kind == "block":
                raise ValueError(f"term {basis.name!r} needs a matrix: predict with mfshrink.load")
            factors = _factors(basis)
            self.quantities |= {m.name: m.abscissa for m in basis.margins if m not in factors}
            for margin in factors:
                for name, values in zip(margin.names, margin.levels.values, strict=True):
                    self.levels.setdefault(name, []).extend(dict.fromkeys(values.tolist()))

    def rows(self, table: "Table") -> Any:
        from mfshrink.cli.columns import as_known

        new = {name: _quantity(table, str(name), scale) for name, scale in self.quantities.items()}
        for name in [name for name in self.levels if name not in new]:
            new[name] = as_known(table, str(name), self.levels[name])
        self.facts["new_levels"] = self._count_new_levels(Columns(new))
        return new

    def _count_new_levels(self, table: Columns) -> dict[str, int]:
        """For each term, the number of rows whose level the fit did not see. They are reported."""
        counts = {}
        for basis in self.rule.bases:
            is_new = np.any([table.codes(m.names, m.levels) < 0 for m in _factors(basis)], axis=0)
            if count := int(np.sum(is_new)):
                counts[basis.name] = count
                rows = f"{count:,} row{'s have' if count > 1 else ' has'}"
                said = f"{self.args.input}: {rows} a new level of {basis.name}, with no effect"
                print(said, file=sys.stderr)
        return counts

    def array(self) -> Any:
        raise ValueError(f"the model reads columns by name, so {self.args.input} must be a table")


_READERS = {Linear: _LinearReader, Terms: _TermsReader}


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
    reader = _READERS.get(type(model._rule), _Reader)(args, model)
    is_array = format_of(args.input) in MATRIX_READERS
    table, new, offset = (None, reader.from_array(), None) if is_array else reader.from_table()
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
        facts = {"rows": len(values), **reader.facts}
        return facts if args.output else facts | {"predicted": values}

    return Result(summary, all_facts, {"output": write})
