"""Additive and mixed models, from a table."""

from collections.abc import Sequence
from typing import Any

from mfshrink.models.several import SeveralPenalties
from mfshrink.structures.additive.assembly import describe_terms
from mfshrink.terms import Term


class Additive(SeveralPenalties):
    """Minimises ``sum(w * (y - intercept - sum of terms)**2) + sum of lam * penalty``.

    Each factor has its variance, and each curve its smoothness. A model is exact if it has up to
    2,500 coefficients besides its largest factor, or that few rows. A larger one is solved by
    conjugate gradients, and its traces are probed.

    Parameters
    ----------
    table
        A pandas, polars, Arrow or dask frame, or a mapping of columns. The columns of an array are
        named 0, 1, 2, ... Later changes to it have no effect, unless it is lazy.
    terms
        From `mfshrink.terms`. By default each column of numbers or times gets a smooth, and each
        of text, categories or truth values a factor.
    weights
        One precision per row. A zero weight drops the row.

    Examples
    --------
    >>> from mfshrink import terms
    >>> table = {"batch": list("aabbcc")}
    >>> fit = Additive(table, [terms.factor("batch")]).fit([1, 3, 5, 7, 9, 11])
    >>> round(fit.terms["batch"].variance.value, 2), round(fit.noise_var, 2)
    (15.0, 2.0)
    """

    def __init__(
        self, table: Any, terms: Sequence[Term] | None = None, *, weights: Any = None
    ) -> None:
        description, self._observations = describe_terms(table, terms, weights)
        super().__init__(description)

    def __repr__(self) -> str:
        design = self._description.design
        size = len(design.coefficient_columns)
        return f"Additive({self.shape[0]} rows, {len(design.terms)} terms, {size} coefficients)"
