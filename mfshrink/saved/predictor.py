"""A fit without its data."""

import io
import math
import os
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mfshrink._checks import check_integer
from mfshrink._files import replacing
from mfshrink._pickling import Versioned
from mfshrink._types import Array
from mfshrink.engines.data import Layout
from mfshrink.estimate import Estimate
from mfshrink.fitting.families import Expectile, on_scale_of_y, read_family
from mfshrink.fitting.summary import brief, summary_text
from mfshrink.labels import axis_of, label_rows
from mfshrink.saved import archive
from mfshrink.saved.fields import Document, read_axis, write_axis
from mfshrink.saved.rules import read_rule, write_rule
from mfshrink.saved.targets import Targets
from mfshrink.saved.terms import Terms
from mfshrink.structures.additive.formula import new_table

_NEED_DATA = {"fitted", "residuals", "loo_residuals", "stderr", "coef_stderr", "band", "smoother"}
_NEED_DATA |= {"terms", "score", "model"}


@dataclass(frozen=True, eq=False, repr=False)
class Predictor(Versioned):
    """What prediction needs of a fit. `load` and `Fit.predictor` make one.

    Attributes
    ----------
    description
        The model that was fitted, as text.
    family, lam, df, noise_var
        Those of the fit.
    """

    _rule: Any  # its `predict` gives a block with a column for each target
    _targets: Targets
    description: str
    family: Any
    lam: Any
    df: Estimate
    noise_var: Any
    # The command line's names for the target, x, offset and exposure, where it fitted the model.
    # An offset from Python has the empty name.
    _roles: dict[str, str] = field(default_factory=dict)

    @property
    def coef(self) -> Any:
        """The coefficients; None for a model that has none."""
        if (coef := getattr(self._rule, "coef", None)) is None:
            return None
        layout, labels = self._targets.layout, getattr(self._rule, "labels", None)
        return label_rows(layout.by_target(coef), labels, layout.target_labels)

    @property
    def intercept(self) -> Any:
        """The intercept; None for a model that has none."""
        intercept = getattr(self._rule, "intercept", None)
        return None if intercept is None else self._targets.layout.by_target(intercept)

    def predict(self, new: Any, deriv: int = 0, *, offset: Any = None) -> Any:
        """What `Fit.predict` gives. Standard errors need the data, so there are none."""
        if self._rule is None:
            raise TypeError(f"{self.description} has no values at new points")
        layout, is_table = self._targets.layout, isinstance(self._rule, Terms)
        new = new_table(self._rule.bases, new) if is_table else new
        if offset is not None:
            offset = layout.offset_of_new(offset, new.rows if is_table else axis_of(new, 0))
        (block,) = on_scale_of_y(self.family, partial(self._rule.predict, new), deriv, offset)
        if is_table:
            return label_rows(layout.by_target(block), new.rows, layout.target_labels)
        return layout.like_new(block, new)

    def forecast(self, steps: int) -> Any:
        """For a seasonal fit, the next values: a plain array with a row for each step."""
        if not hasattr(self._rule, "forecast"):
            raise TypeError(f"only a seasonal fit has a forecast: {self.description} has predict")
        return self._targets.layout.by_target(self._rule.forecast(check_integer(steps, "steps")))

    def _joined(
        self, parts: "list[tuple[Predictor, Array]]", layout: Layout, *figures: Any
    ) -> "Predictor":
        """Curves like this one, each at its places among the targets, with the whole's figures."""

        def scattered(arrays: list[Array]) -> Array:
            whole = np.full((*arrays[0].shape[:-1], math.prod(layout.targets)), np.nan)
            for array, (_, places) in zip(arrays, parts, strict=True):
                whole[..., places] = array
            return whole

        rule = self._rule.joined([part._rule for part, _ in parts], scattered)
        return Predictor(rule, Targets.of(layout), self.description, self.family, *figures)

    def save(self, path: Any) -> None:
        """Write a file for `load`, whole or not at all. `path` may also be an open binary file."""
        df, targets, family = self.df, self._targets, read_family(self.family)
        document = {
            "model": self.description,
            "family": {"name": family.name, **vars(family)},
            "lam": self.lam,
            "df": {
                "value": df.value,
                "stderr": df.stderr,
                "interval": list(df.interval),
                "n_probes": df.n_probes,
                "method": df.method,
            },
            "noise_var": self.noise_var,
            "targets": {
                "shape": list(targets.shape),
                "labels": list(map(write_axis, targets.labels)),
                "cube": targets.cube,
            },
            "rule": write_rule(self._rule),
            "roles": self._roles,
        }
        if hasattr(path, "write"):
            archive.write(path, document)
            return
        with replacing(Path(path)) as draft, draft.open("wb") as file:
            archive.write(file, document)

    def summary(self) -> str:
        """A few lines for a person to read."""
        lams = self.lam if isinstance(self.lam, dict) else {"": self.lam}
        rows = {
            "family": str(self.family),
            "df": self.df.summary(),
            "noise variance": brief(self.noise_var),
            **{f"lam {name} ": brief(lam) for name, lam in lams.items()},
        }
        return summary_text(repr(self), rows, {}, [])

    def __getattr__(self, name: str) -> Any:
        why = ": that needs the training data, which only the Fit has" * (name in _NEED_DATA)
        raise AttributeError(f"a Predictor has no attribute {name!r}{why}")

    def __repr__(self) -> str:
        return f"Predictor({self.description})"


def _private(value: Any) -> Any:
    """A number, or an array that may be edited; or a tuple or mapping of those."""
    if isinstance(value, dict):
        return {name: _private(each) for name, each in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_private, value))
    return np.array(value, np.float64) if np.ndim(value) else float(value)


def _read(document: Document) -> Predictor:
    df, fields, family = document["df"], document["targets"], document["family"]
    shape = tuple(fields["shape"])
    labels = (read_axis(own, size) for own, size in zip(fields["labels"], shape, strict=True))
    value, stderr, low, high = _private((df["value"], df["stderr"], *df["interval"]))
    return Predictor(
        read_rule(document["rule"], math.prod(shape)),
        Targets(shape, tuple(labels), fields["cube"]),
        str(document["model"]),
        Expectile(family["tau"]) if "tau" in family else read_family(family["name"]).as_given,
        _private(document["lam"]),
        Estimate(value, stderr, (low, high), int(df["n_probes"]), str(df["method"])),
        _private(document["noise_var"]),
        {role: str(name) for role, name in document["roles"].items()},
    )


def load(path: Any) -> Predictor:
    """Read the file that `Fit.save` wrote. It holds no pickle, so reading it runs no code.

    Parameters
    ----------
    path
        A path, or an open binary file.

    Raises
    ------
    ValueError
        If the file is of another kind, is damaged, or is from a newer version of the format.
    """
    with ExitStack() as stack:
        if isinstance(path, io.TextIOBase):
            raise TypeError("a saved model is binary: open its file with mode 'rb'")
        is_open = hasattr(path, "read")
        name = getattr(path, "name", "the file") if is_open else os.fspath(path)
        file = path if is_open else stack.enter_context(open(name, "rb"))
        file = file if file.seekable() else io.BytesIO(file.read())
        return _read(stack.enter_context(archive.reading(file, name)))
