"""What shrinkage costs in bias and saves in variance, if the true coefficients were known."""

from functools import cached_property
from typing import Any

import numpy as np

from mfshrink._borrowed import computes_later
from mfshrink._checks import check_number, finite_array, real_array
from mfshrink._types import Array
from mfshrink.analysis.risk_curves import Curve, ExactCurve, SolvedCurve
from mfshrink.engines.smoothers.filters import RIDGE
from mfshrink.labels import axis_of, by_name, in_order, label_path, label_rows
from mfshrink.parallel.calls import takes_client
from mfshrink.probing.probes import ProbeOptions
from mfshrink.structures.design.components import ComponentsSmoother
from mfshrink.structures.design.decomposed import DecomposedSmoother
from mfshrink.structures.design.directions import regression_smoother
from mfshrink.structures.design.uncertainty import new_rows


@computes_later
class Risk:
    """Errors of each coefficient, or of the prediction at each new point.

    On a path, arrays have a first axis over `lams`. Whatever costs extra is computed on first use.

    Attributes
    ----------
    lams
        The values of lam on a path, and otherwise None.
    """

    def __init__(self, curve: Curve, lams: Array, is_path: bool, labels: Any) -> None:
        self._curve, self._lams, self._labels = curve, lams, labels
        self.lams = lams.copy() if is_path else None
        self._bias, self._variance = curve.at(lams)

    def _each(self, rows: Array) -> Any:
        if self.lams is None:
            return label_rows(rows[0].copy(), self._labels)
        return label_path(rows.copy(), self._lams, self._labels)

    def _summed(self, rows: Array) -> Any:
        return float(rows.sum()) if self.lams is None else rows.sum(axis=1)

    @property
    def bias(self) -> Any:
        """The expected estimate minus the truth."""
        return self._each(self._bias)

    @property
    def variance(self) -> Any:
        """The sampling variance."""
        return self._each(self._variance)

    @property
    def mse(self) -> Any:
        """Squared bias plus variance. Against a fresh response, add the noise variance."""
        return self._each(self._bias**2 + self._variance)

    @property
    def total_squared_bias(self) -> Any:
        return self._summed(self._bias**2)

    @property
    def total_variance(self) -> Any:
        return self._summed(self._variance)

    @property
    def total_mse(self) -> Any:
        return self.total_squared_bias + self.total_variance

    @cached_property
    def best_lam(self) -> float:
        """The lam of least total MSE, from 0 to infinity and not only among `lams`."""
        return self._curve.best()

    @cached_property
    def beats_least_squares(self) -> tuple[float, float]:
        """The range of lam around `best_lam` with total MSE no more than at 0; (0, 0) if none."""
        return self._curve.better_range(self.best_lam)

    def summary(self) -> str:
        """A table of the totals, with a row per lam."""
        totals = (self.total_squared_bias, self.total_variance, self.total_mse)
        rows = [[f"{cell:.6g}" for cell in row] for row in np.column_stack([self._lams, *totals])]
        header = ["lam", "squared bias", "variance", "mse"]
        return "\n".join("".join(cell.rjust(14) for cell in row) for row in [header, *rows])

    def __repr__(self) -> str:
        if self.lams is None:
            return (
                f"Risk(total_mse={self.total_mse:.6g}, total_squared_bias="
                f"{self.total_squared_bias:.6g}, total_variance={self.total_variance:.6g})"
            )
        return f"Risk({len(self.lams)} values of lam, least total_mse={self.total_mse.min():.6g})"


@takes_client
def risk(
    A: Any,
    coef: Any,
    noise_var: float,
    *,
    lams: Any = None,
    new: Any = None,
    rng: Any = None,
    max_probes: int | None = None,
    client: Any = None,
    progress: bool | None = None,
) -> Risk:
    """Bias, variance and mean squared error, if ``y = intercept + X @ coef + noise``.

    A small design gives exact results. For a large one the bias is exact and the variances are
    probed, each to about 12% and their total far better.

    Parameters
    ----------
    A
        The smoother of a regression model or, with `lams`, the model itself.
    coef
        The true coefficients, in the units of X. A fit's own understate the bias.
    noise_var
        The variance of the noise at weight 1.
    lams
        Report a path, with one row per lam.
    new
        Rows of predictors. Report the errors of the predictions there, not of the coefficients.
    rng, max_probes, client, progress
        As in `trace`.

    Examples
    --------
    >>> from mfshrink import Ridge
    >>> errors = risk(Ridge([[1, 0], [0, 1]], intercept=False).smoother(1), [2, 2], noise_var=1)
    >>> errors.bias, errors.variance, round(errors.best_lam, 4)
    (array([-1., -1.]), array([0.25, 0.25]), 0.25)
    """
    options = ProbeOptions.read(rng, max_probes, client, progress)
    family = A if callable(getattr(type(A), "smoother", None)) else None
    values = None if lams is None else real_array(lams, "lams").copy()
    if values is not None and (values.ndim != 1 or not values.size or np.isnan(values).any()):
        raise ValueError(f"lams must be a sequence of numbers, not {lams!r}")
    if family is not None and values is None:
        raise TypeError("with a model, give lams; or pass one smoother, such as fit.smoother")
    member = regression_smoother(
        A if values is None or family is None else A.smoother(values.max()), "risk"
    )
    regression, is_path = member.regression, values is not None
    if values is not None and values.min() < 0 and member.filter != RIDGE:
        raise ValueError(f"lams must be zero or positive, not {values.min():g}")
    truth = finite_array(by_name(coef, [regression.labels], "coef"), "coef").copy()
    if truth.shape != regression.shape[1:]:
        raise ValueError(f"coef must have shape {regression.shape[1:]}, not {truth.shape}")
    if (start := getattr(member, "start", None)) is not None:
        truth = truth - np.ravel(start)
    noise_var = check_number(noise_var, "noise_var", 0, np.finfo(float).max)
    rows = None if new is None else new_rows(regression, in_order(new, regression.labels), "new")
    curve: Curve
    if isinstance(member, DecomposedSmoother) and not isinstance(member, ComponentsSmoother):
        curve = ExactCurve(member, truth, noise_var, rows)
    else:
        curve = SolvedCurve(member, family, options, truth, noise_var, rows)
    labels = regression.labels if new is None else axis_of(new, 0)
    return Risk(curve, np.array([member.lam]) if values is None else values, is_path, labels)
