"""What it costs to decompose a regression, and the sizes up to which that is done."""

from dataclasses import dataclass

from mfshrink.linalg.limits import MAX_DENSE_SIDE
from mfshrink.structures.design.standard_form import StandardForm

PRODUCTS_PER_STEP = 8  # the columns of a search's usual block
_OPERATOR_ENTRIES = 100  # an operator's product is taken to cost that of so many entries a row


@dataclass(frozen=True)
class Sizes:
    """The most that is decomposed: min(n, p), and p under a general penalty."""

    side: float
    general: int = 1000  # this takes a second or two

    def exceeded_by(self, form: StandardForm) -> str | None:
        """The limit that the regression is past, in words, if there is one."""
        side, p = min(form.shape), form.shape[1]
        if side > self.side:
            return f"min(n, p) up to {self.side:,}"
        if form.has_general_penalty:
            limit = f"up to {self.general:,} predictors under a general penalty"
            return limit if p > self.general else None
        return None


LARGEST = Sizes(8000, 4000)  # on request or as a last resort, in a minute or two
ANALYSED = Sizes(MAX_DENSE_SIDE, 3000)  # an analysis holds several such arrays


def products_to_decompose(form: StandardForm) -> float:
    """About how many products of D'D with a vector take as long as the decomposition of D.

    The unit of time is a quarter of a nanosecond. An operator must first be read, a column a
    product.
    """
    (n, p), matrix = form.shape, form.design.matrix
    side = p if form.has_general_penalty else min(n, p)
    entries = n * p / 4 if matrix.nnz is None else matrix.nnz
    if not matrix.is_stored:
        entries = min(entries, _OPERATOR_ENTRIES * max(n, p))
    step = 10 * entries + 5e5  # on a block; even an empty step has the interpreter's cost
    return PRODUCTS_PER_STEP * (side**3 + 4 * n * p) / step + side * (not matrix.is_stored)
