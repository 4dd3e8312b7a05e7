"""A design that is known only by its products."""

import numpy as np
from scipy.special import polygamma

from mfshrink._arrays import CHUNK_ENTRIES, resident_totals, scale_by, spans, unit_columns
from mfshrink._blocks import unit_block
from mfshrink._devices.block import beside, to_host
from mfshrink._types import Array
from mfshrink.operators.base import BlockOperator, FromProducts
from mfshrink.operators.dense_matrix import DenseMatrix
from mfshrink.operators.device_matrix import DeviceMatrix
from mfshrink.operators.matrix import Matrix

_READ_IN_FULL = 200  # products, which is about what one solve costs
_MAX_READ_ENTRIES = 2**25  # 256 MB, for an operator that is read in full unasked
_MAX_HELD_ENTRIES = 2**27  # a gigabyte, spent only where digits would otherwise be lost
MAX_NORM_PRODUCTS = 10_000
_SKETCH_PRODUCTS = (3, 21)  # the second lot only if the first shows uneven columns
_EVEN_LOG_VARIANCE = 0.2
_LOG_NOISE = 1.5  # the full sketch is never further off than this


def _groups(n: int, p: int) -> list[slice]:
    """The shorter side, in groups of as many products as are taken at once."""
    return spans(min(n, p), min(64, CHUNK_ENTRIES // max(n, p)))


def implicit_matrix(operator: BlockOperator, norms: Array | None, exact_norms: bool) -> Matrix:
    """The operator as a matrix: read in full if that is cheap."""
    n, p = operator.shape
    if min(n, p) > _READ_IN_FULL or n * p > _MAX_READ_ENTRIES:
        return OperatorMatrix(operator, norms, exact_norms)
    return _read_in_full(operator)


def _read_in_full(operator: BlockOperator) -> Matrix:
    n, p = operator.shape
    product = operator.apply if p <= n else operator.apply_adjoint
    array = np.hstack([product(unit_block(min(n, p), g, operator.device)) for g in _groups(n, p)])
    return (DeviceMatrix if operator.device else DenseMatrix)(array if p <= n else array.T)


class OperatorMatrix(Matrix):
    """An operator minus `shifts` from its columns.

    Column norms only steer the preconditioner, so a sketch serves, unless they set the scale of
    the penalty (`exact_norms`). `norms` are those of the weighted columns, if the user has them.
    """

    exact_limit = _READ_IN_FULL
    concurrent = is_stored = False

    def __init__(
        self,
        operator: BlockOperator,
        norms: Array | None = None,
        exact_norms: bool = False,
        shifts: Array | None = None,
    ) -> None:
        self.operator, self.norms, self.shifts = operator, norms, shifts
        self.shape, self.device, self.rounding = operator.shape, operator.device, operator.rounding
        self.exact_norms = exact_norms or min(self.shape) <= _READ_IN_FULL

    @property
    def hard_job_limit(self) -> float:
        is_held = self.shape[0] * self.shape[1] <= _MAX_READ_ENTRIES
        return DenseMatrix.exact_limit if is_held else self.exact_limit

    def for_decomposing(self) -> Matrix:
        """The same matrix, read in full if there is room, and otherwise with exact norms."""
        if self.shape[0] * self.shape[1] <= _MAX_HELD_ENTRIES:
            return _read_in_full(self.operator)
        return OperatorMatrix(self.operator, self.norms, True)

    def remeasured(self, exact_norms: bool) -> Matrix:
        return OperatorMatrix(self.operator, None, exact_norms)

    def product(self, block: Array) -> Array:
        rows = self.operator.apply(block)
        return rows if self.shifts is None else rows - beside(self.shifts, block) @ block

    def adjoint_product(self, block: Array) -> Array:
        columns = self.operator.apply_adjoint(block)
        if self.shifts is None:
            return columns
        return columns - np.outer(beside(self.shifts, block), resident_totals(None, block))

    def transposed(self) -> Matrix:
        operator = FromProducts(self.shape[::-1], self.adjoint_product, self.product)
        operator.device, operator.rounding = self.device, self.rounding
        return OperatorMatrix(operator)

    def shifted(self, shifts: Array) -> Matrix:
        far = np.flatnonzero(shifts)
        # A decomposition squares the digits that cancel, and takes more products than this anyway.
        is_worth = len(far) <= _READ_IN_FULL or self.exact_norms
        if is_worth and len(far) * self.shape[0] <= _MAX_HELD_ENTRIES:
            return OperatorMatrix(_Recentred(self.operator, far, shifts), None, self.exact_norms)
        return OperatorMatrix(self.operator, None, self.exact_norms, shifts)

    def moments(self, weights: Array | None) -> tuple[Array, Array]:
        n, p = self.shape
        w = np.ones(n) if weights is None else to_host(weights)
        sums = self.adjoint_product(w[:, None])[:, 0]
        if self.norms is not None:
            return sums, self.norms**2
        if not self.exact_norms:
            return sums, self._sketched_squares(w, sums)
        if min(n, p) > MAX_NORM_PRODUCTS:
            raise ValueError(
                f"standardizing an operator with over {MAX_NORM_PRODUCTS} rows and columns "
                "needs column_norms="
            )
        blocks = ((group, unit_columns(min(n, p), group)) for group in _groups(n, p))
        if p <= n:
            return sums, np.concatenate([w @ self.product(units) ** 2 for _, units in blocks])
        return sums, sum(self.adjoint_product(units) ** 2 @ w[rows] for rows, units in blocks)  # type: ignore[return-value]

    def _sketched_squares(self, w: Array, sums: Array) -> Array:
        rng, total, drawn = np.random.default_rng(0), np.zeros(self.shape[1]), 0
        for count in _SKETCH_PRODUCTS:
            noise = rng.standard_normal((len(w), count)) * np.sqrt(w)[:, None]
            noise -= np.outer(w, noise.sum(axis=0) / w.sum())
            total += (self.adjoint_product(noise) ** 2).sum(axis=1)
            drawn += count
            logs = np.log(total[total > 0] / drawn)
            if not logs.size:
                break
            # Noise in a diagonal preconditioner does harm, so keep only differences that are real.
            gaps, real = logs - logs.mean(), logs.var() - 1.1 * polygamma(1, drawn / 2)
            is_even = real < _EVEN_LOG_VARIANCE and gaps.max() < 2 * _LOG_NOISE
            if is_even or drawn == sum(_SKETCH_PRODUCTS):
                noise_share = 1 - real / logs.var() if real > 0 else 1
                noise = gaps if is_even else noise_share * gaps.clip(-_LOG_NOISE, _LOG_NOISE)
                total[total > 0] = np.exp(logs - noise)
                break
        return total + sums**2 / w.sum()


class _Recentred(BlockOperator):
    """An operator whose `far` columns are stored less their shifts, so that nothing cancels."""

    def __init__(self, operator: BlockOperator, far: Array, shifts: Array) -> None:
        super().__init__(operator.shape)
        self.operator, self.far, (n, p) = operator, far, operator.shape
        if len(far) <= n:
            groups = spans(len(far), min(64, CHUNK_ENTRIES // max(n, p)))
            self.columns = np.hstack([operator.apply(unit_columns(p, far[g])) for g in groups])
        else:
            rows = (operator.apply_adjoint(unit_columns(n, g))[far] for g in _groups(n, p))
            self.columns = np.hstack(list(rows)).T
        self.columns -= shifts[far]
        self.device, self.rounding = operator.device, operator.rounding
        self._slots = np.full(p, len(far))
        self._slots[far] = np.arange(len(far))
        self._is_near = (self._slots == len(far)).astype(np.float64)

    def apply(self, block: Array) -> Array:
        rest = self.operator.apply(scale_by(block, self._is_near))
        return rest + beside(self.columns, block) @ block[self.far]

    def apply_adjoint(self, block: Array) -> Array:
        own = beside(self.columns, block).T @ block
        rest = scale_by(self.operator.apply_adjoint(block), self._is_near)
        return rest + np.vstack([own, 0 * own[:1]])[self._slots]
