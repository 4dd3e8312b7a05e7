"""The choice of route for a model with several penalties.

Every route holds the unpenalised columns and the small splines in a dense *core*. It is exact if
the core can take all the rest but one factor, or if the rows are few.
"""

import math
from dataclasses import dataclass

import numpy as np

from mfshrink._arrays import quotient
from mfshrink._types import Array
from mfshrink.errors import NoSuchRoute
from mfshrink.linalg.limits import MAX_REQUIRED_BASIS_BYTES
from mfshrink.structures.additive.blocks import Block
from mfshrink.structures.additive.design import AdditiveDesign

# Sizes of a dense factor: one that costs less than a few products with a large design, one that
# takes about half a second for each set of lams, and the most on request.
SMALL_CORE, DENSE_CORE, MAX_CORE = 600, 2500, 8000
WHOLE_CORE = SMALL_CORE  # the most columns for which an exact route puts them all in the core
_LEAST_PATIENCE = 400  # steps
_OVERHEAD = 1.5e7  # Python's, for each set of lams on an exact route, in multiplications
_FEWEST_ITERATED = 1000  # levels besides the largest factor's
MAX_LAMS = 500  # each costs a solve in every round
# A column is heavy at so many times its block's median squared length. The second is for sparse
# rows of up to the third's entries, whose coupling to the core is cheap: those are often codes.
HEAVY, _HEAVY_CODE, _SHORT_ROW = 1e4, 10, 25


@dataclass(frozen=True)
class Route:
    """The coordinates of the core, and of each eliminated factor. Others are iterated on."""

    core: Array
    factors: tuple[Array, ...]
    method: str

    @property
    def is_exact(self) -> bool:
        return self.method.startswith("direct")

    @property
    def is_whole(self) -> bool:
        """Whether the core holds every coordinate."""
        return self.is_exact and not self.is_dual and not self.factors

    @property
    def is_dual(self) -> bool:
        return self.method == _DUAL


_DUAL = "direct: dense factorisation over the rows"


def choose(design: AdditiveDesign, method: str) -> Route:
    """The exact route where it is small enough, and otherwise conjugate gradients."""
    blocks, (n, size) = design.blocks, design.columns.shape
    in_core, is_spline = ~(design.is_penalised | design.unused), np.zeros(size, bool)
    is_level = np.zeros(size, bool)
    for block in blocks:
        is_level[block.columns] = block.is_orthogonal
        if block.rotation is not None:
            is_spline[block.columns] = True
            in_core[block.columns] = block.marginal_penalties is None and block.penalty is None
        elif not block.spectra.size:
            in_core[block.columns] = True
    if in_core.sum() > MAX_CORE:
        raise ValueError(
            f"the model has {in_core.sum():,} unpenalised columns and coefficients of small "
            f"splines, and the limit is {MAX_CORE:,}: use fewer knots, or factor in place of linear"
        )

    def outer_factors() -> tuple[Array, ...]:
        columns = (
            block.columns[~in_core[block.columns]] for block in blocks if block.is_orthogonal
        )
        return tuple(sorted(filter(len, columns), key=len, reverse=True))

    limit = {"auto": max(DENSE_CORE, in_core.sum()), "direct": MAX_CORE, "iterative": -1}[method]
    largest = outer_factors()[:1] if size > WHOLE_CORE else ()
    dense, entries = size - sum(map(len, largest)), _entries(design)
    if method == "auto" and (in_core | design.unused | is_level).all():
        # Such factors take few steps, so iterating pays sooner.
        cheap = np.clip(20 * entries ** (1 / 3), _FEWEST_ITERATED, DENSE_CORE)
        limit = max(min(cheap, limit), in_core.sum())
    if all(block.penalty is None for block in blocks):
        is_wide = dense - is_spline.sum() > max(n, WHOLE_CORE) and is_spline.sum() <= limit
        is_wide &= design.allows_dual
        if is_wide and n <= limit and 8 * n * n * len(blocks) <= MAX_REQUIRED_BASIS_BYTES:
            return Route(_grown(in_core | is_spline, design, HEAVY, SMALL_CORE), (), _DUAL)
        if dense <= limit:
            name = "direct: dense factorisation" + ", a factor eliminated" * len(largest)
            return Route(np.setdiff1d(np.arange(size), [*largest], True), largest, name)
    if method == "direct":
        raise NoSuchRoute(
            f"method='direct' is for up to {MAX_CORE:,} rows, or as many columns besides the "
            f"largest factor, and no large block with a general penalty; "
            f"this model is {n:,} x {size:,}"
        )
    if entries <= _SHORT_ROW * n and all(part.nnz is not None for part in design.columns.parts):
        in_core[_grown(in_core, design, _HEAVY_CODE, SMALL_CORE)] = True
    else:  # a column of long rows meets nearly all the others, and every step reads those products
        in_core[_grown(in_core, design, HEAVY, int(min(entries / size, SMALL_CORE)))] = True
    return Route(np.flatnonzero(in_core), outer_factors(), "iterative: conjugate gradients")


def _entries(design: AdditiveDesign) -> int:
    return sum(math.prod(p.shape) if p.nnz is None else p.nnz for p in design.columns.parts)


def _step_work(design: AdditiveDesign) -> float:
    return 10 * _entries(design) + 300 * design.size


def round_work(design: AdditiveDesign, route: Route) -> float:
    """About the time that REML takes for each set of lams, in multiplications."""
    if not route.is_exact:
        return _LEAST_PATIENCE * (_step_work(design) + _OVERHEAD / 30)
    if route.is_dual:
        return design.columns.shape[0] ** 3 + 3 * _step_work(design) + _OVERHEAD
    return (len(route.core) ** 2 + 300) * design.size + _OVERHEAD


def patience(design: AdditiveDesign) -> float:
    """The steps after which an iterative search has taken as long as an exact one would."""
    try:
        exact = choose(design, "direct")
    except NoSuchRoute:
        return np.inf
    size = design.columns.shape[0] if exact.is_dual else len(exact.core)
    steps = size**3 / _step_work(design)
    return max(steps, _LEAST_PATIENCE) * (
        1 + design.spectra.shape[0] // 16
    )  # each lam is solved for


def _grown(in_core: Array, design: AdditiveDesign, heavy: float, most: int) -> Array:
    """The core with the smallest blocks, and then the heaviest columns of those that are left.

    Each takes at `most` so many columns that are not a factor's.
    """
    in_core, room, left = in_core.copy(), min(SMALL_CORE, design.size // 10), []
    for block in sorted(design.blocks, key=lambda block: block.size):
        if block.rotation is not None or not block.spectra.size:
            continue
        if block.size <= room and (block.is_orthogonal or block.size <= most):
            in_core[block.columns], room = True, room - block.size
        elif not block.is_orthogonal:
            left.append(block)
    if left:
        in_core[_heaviest(design, left, heavy, min(most, SMALL_CORE // 2))] = True
    return np.flatnonzero(in_core)


def _heaviest(design: AdditiveDesign, blocks: list[Block], heavy: float, most: int) -> Array:
    """Columns over `heavy` times their block's median, or far over the others of every block."""
    squares, (sizes, ratios) = design.columns.moments(None)[1], np.zeros((2, design.size))
    for block in blocks:
        sizes[block.columns] = own = quotient(squares[block.columns], block.spectra[0])
        if own.any():
            ratios[block.columns] = own / np.median(own[own > 0])
    top = np.sort(sizes[sizes > 0])[-most - 1 :]
    if (gaps := np.flatnonzero(top[1:] > HEAVY * top[:-1])).size:
        ratios[sizes > top[gaps[0]]] = np.inf
    columns = np.flatnonzero(ratios > heavy)
    return columns[np.argsort(-ratios[columns])[:most]]
