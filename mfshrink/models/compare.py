"""Several models side by side, at equal degrees of freedom or each at its best."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mfshrink._checks import check_number
from mfshrink._types import Array
from mfshrink.analysis.spectrum.distribution import Spectrum
from mfshrink.analysis.spectrum.measure import spectrum
from mfshrink.engines.smoothers.base import Smoother
from mfshrink.models.base import Model
from mfshrink.models.fit import Fit
from mfshrink.models.seasonal import Seasonal
from mfshrink.models.several import SeveralPenalties
from mfshrink.parallel.calls import takes_client
from mfshrink.probing.probes import ProbeOptions

_SEVERAL = SeveralPenalties, Seasonal  # their lams only REML can choose


@dataclass(frozen=True, eq=False)
class Comparison:
    """A table with one row for each model. It prints as text, and ``dict(table)`` has its columns.

    Attributes
    ----------
    names
        The models' names.
    lam, mean, var
        The lam (NaN for a model with several), and E(N) and Var(N) there.
    criterion, score
        The criterion's name, and its value averaged over the targets; None without y.
    smoothers, spectra, fits
        By name: each smoother, its distribution of N, and its fit if y was given.
    """

    names: list[str]
    lam: Array
    mean: Array
    var: Array
    criterion: str
    score: Array | None
    smoothers: dict[str, Smoother]
    spectra: dict[str, Spectrum]
    fits: dict[str, Fit]

    def _columns(self) -> dict[str, Any]:
        scores = {} if self.score is None else {self.criterion: self.score}
        return {
            "model": self.names,
            "lam": self.lam,
            "E(N)": self.mean,
            "Var(N)": self.var,
            **scores,
        }

    def keys(self) -> list[str]:
        """The headings of the columns."""
        return list(self._columns())

    def __getitem__(self, heading: str) -> Any:
        return self._columns()[heading]

    def summary(self) -> str:
        """The table as text."""
        width, (_, *headings) = max(map(len, ["model", *self.names])), self.keys()
        lines = ["model".ljust(width) + "".join(f"{heading:>14}" for heading in headings)]
        for name, *cells in zip(*self._columns().values(), strict=True):
            lines.append(name.ljust(width) + "".join(f"{cell:14.6g}" for cell in cells))
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.summary()


def _named(models: Any) -> dict[str, Model]:
    if not isinstance(models, Iterable):
        raise TypeError(f"models must be a list or dict of models, not one {type(models).__name__}")
    if isinstance(models, Mapping):
        named = {str(name): model for name, model in models.items()}
    else:
        listed = list(models)
        texts = [repr(model) for model in listed]
        names = [
            f"{text} #{i + 1}" if texts.count(text) > 1 else text for i, text in enumerate(texts)
        ]
        named = dict(zip(names, listed, strict=True))
    if not named:
        raise ValueError("models is empty")
    for model in named.values():
        if not isinstance(model, Model):
            raise TypeError(f"models must hold models such as Ridge(X), not {type(model).__name__}")
    if len(shapes := {model.shape for model in named.values()}) > 1:
        raise ValueError(f"models must all fit data of one shape, not {sorted(shapes)}")
    return named


def _fit(model: Model, y: Any, df: float | None, criterion: str | None, **options: Any) -> Fit:
    name = model._read_criterion(criterion or "gcv")
    if df is None and criterion is None and model.default_criterion == name:
        return model.fit(y, **options)  # which guards against interpolating
    if df is None and isinstance(model, _SEVERAL) and name != "reml":
        return model.fit(y, model.fit(y, **options).lam, criterion=name, **options)
    return model.fit(y, df=df, criterion=name, **options)


@takes_client
def compare(
    models: Any,
    *,
    df: float | None = None,
    y: Any = None,
    criterion: str | None = None,
    tol: float = 0.05,
    method: str = "auto",
    rtol: float = 1e-6,
    rng: Any = None,
    max_probes: int | None = None,
    client: Any = None,
    progress: bool | None = None,
) -> Comparison:
    """Tune several models, and tabulate their lam, E(N), Var(N) and criterion.

    At equal df, a smaller Var(N) means a sharper cut between what is kept and what is dropped.

    Parameters
    ----------
    models
        A list of models, or a dict from names to models, for data of one shape.
    df
        The degrees of freedom, counting the intercept. Without it, each model gets the lam that is
        best for y by the criterion; or by REML, if it has several.
    y
        Data to fit. Without it, there is no criterion.
    criterion
        As in `Model.fit`, but the default is GCV for every model.
    method, rtol, rng, max_probes, client, progress
        As in `Model.fit`.
    tol
        As in `spectrum`.

    Examples
    --------
    >>> from mfshrink import PCR, Ridge
    >>> X = np.diag([3.0, 2.0, 1.0])
    >>> compare([Ridge(X, intercept=False), PCR(X, intercept=False)], df=2).var.round(2)
    array([0.56, 0.  ])
    """
    named, df = _named(models), None if df is None else check_number(df, "df", 0)
    if df is None and y is None:
        raise ValueError("give df, or y so that each model can have its best lam")
    options = ProbeOptions.read(rng, max_probes, client, progress).keywords()
    fits, smoothers = {}, {}
    for name, model in named.items():
        try:
            if y is None:
                smoothers[name] = model.smoother(df=df, method=method, rtol=rtol, **options)
            else:
                fits[name] = _fit(model, y, df, criterion, method=method, rtol=rtol, **options)
                smoothers[name] = fits[name].smoother
        except ValueError as error:
            error.add_note(f"while fitting {name}")
            raise
    spectra = spectrum(list(smoothers.values()), tol=tol, **options)
    return Comparison(
        list(named),
        np.array(
            [np.nan if isinstance(named[k], _SEVERAL) else A.lam for k, A in smoothers.items()]
        ),
        np.array([N.mean() for N in spectra]),
        np.array([N.var() for N in spectra]),
        criterion or "gcv",
        None if y is None else np.array([np.mean(fit.score) for fit in fits.values()]),
        smoothers,
        dict(zip(named, spectra, strict=True)),
        fits,
    )
