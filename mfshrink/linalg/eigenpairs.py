"""The eigenpairs of D'D, small ones included.

Squaring loses the small singular values of a badly scaled or collinear design. Those are found
again, a few decades at a time, from products with the design itself. `norms` are the columns' sums
of squares before centring, which set their rounding.
"""

import numpy as np

from mfshrink._arrays import CHUNK_ENTRIES, EPS, least_positive, spans
from mfshrink._devices.block import to_device, to_host
from mfshrink._types import Array, BlockMap
from mfshrink.linalg.limits import RESOLVED_EIGENVALUE
from mfshrink.linalg.rank import BESIDES_INTERCEPT, require_determined
from mfshrink.operators.base import BlockOperator

HEAVY = 1e8  # a ratio of squared lengths at which a column drowns another in DD'
_NO_LOADING = 1e-12
_DETERMINED = 1e-18  # of their squared lengths: the least eigenvalue of unpenalised columns


def in_chunks(product: BlockMap, block: Array, length: int) -> Array:
    groups = spans(block.shape[1], CHUNK_ENTRIES // length)
    return np.hstack([product(np.ascontiguousarray(block[:, group])) for group in groups])


class _Stages:
    """Finds the pairs within the span of some vectors, from the largest eigenvalue down."""

    def __init__(self, design: BlockOperator, gram: Array, norms: Array) -> None:
        # A constant column has a norm of 0, but the vectors that reach it hold rounding errors.
        self.design, self.live = design, (norms > 0)[:, None]
        self.norms = np.maximum(norms, least_positive(norms)) if norms.any() else norms
        self.gram = gram if self.live.all() else gram * (self.live & self.live.T)

    def _through_design(self, block: Array) -> Array:
        design = self.design

        def product(part: Array) -> Array:
            return to_host(design.apply_adjoint(design.apply(to_device(part, design.device))))

        return self.live * in_chunks(product, self.live * block, design.shape[0])

    def __call__(
        self, rest: Array, mu: Array | None = None, free: Array | None = None, rank: float = np.inf
    ) -> tuple[Array, Array]:
        """`mu` are first values for the `rest`, if it has been rotated already.

        The fit of `free` directions, whose images are orthonormal, is taken out of it. No more
        than the `rank` are looked for.
        """
        found = rest[:, :0] if free is None else free
        values, is_formed = np.ones(n_free := found.shape[1]), True
        rank_share = (4 * EPS * max(*self.design.shape, 64)) ** 2
        while rest.size and len(values) < rank:
            if mu is None:
                product: BlockMap = self.gram.__matmul__ if is_formed else self._through_design
                if found.size:
                    rest = rest - found @ (found.T @ product(rest) / values[:, None])
                mu, rotation = np.linalg.eigh(rest.T @ product(rest))
                rest = rest @ rotation
            noise = self.norms @ rest**2
            if is_formed:
                settled = keep = mu > RESOLVED_EIGENVALUE * max(mu.max(), noise.max())
                is_formed = bool(keep.any())
            else:
                settled = mu > RESOLVED_EIGENVALUE * mu.max()
                settled |= mu.max() <= rank_share * noise.min()
                keep = settled & (mu > rank_share * noise)
            values, found = np.concatenate([values, mu[keep]]), np.hstack([found, rest[:, keep]])
            rest, mu = rest[:, ~settled], None
        order = n_free + np.argsort(-values[n_free:])[: int(min(rank, len(values))) - n_free]
        return values[order], found[:, order]


def eigenpairs(
    design: BlockOperator, gram: Array, norms: Array, first: int = 0
) -> tuple[Array, Array]:
    """The positive eigenvalues, largest first, and their vectors. The `first` are known to be 0."""
    if not (live := norms > 0).any():
        return np.empty(0), np.empty((len(gram), 0))
    mu, vectors = np.linalg.eigh(gram if live.all() else gram[np.ix_(live, live)])
    if (
        live.all()
        and first < len(mu)
        and mu[first] > RESOLVED_EIGENVALUE * max(mu[-1], norms.max())
    ):
        return mu[first:][::-1].copy(), vectors[:, first:][:, ::-1].copy()
    rest = np.zeros((len(gram), len(mu)))
    rest[live] = vectors
    return _Stages(design, gram, norms)(rest, mu)


def _axes(penalty: Array, norms: Array) -> tuple[Array, Array]:
    """The directions that a penalty leaves free, and the others, each scaled to cost 1."""
    if penalty.ndim == 1:
        units = np.eye(len(penalty))
        return units[:, penalty == 0], units[:, (penalty > 0) & (norms > 0)]
    balance = 1 / np.sqrt(np.where(penalty.diagonal() > 0, penalty.diagonal(), 1))
    costs, axes = np.linalg.eigh(penalty * np.outer(balance, balance))
    if costs[0] < -1e-10 * costs[-1]:
        raise ValueError("the penalty must be positive semidefinite: it has a negative eigenvalue")
    is_free = costs <= 16 * EPS * costs.max()
    # A long column would magnify its trace of rounding in a free direction.
    axes[:, is_free] *= np.linalg.norm(axes[:, is_free], axis=1, keepdims=True) > _NO_LOADING
    axes *= balance[:, None]
    return axes[:, is_free], axes[:, ~is_free] / np.sqrt(costs[~is_free])


def penalised_pairs(
    design: BlockOperator, gram: Array, norms: Array, penalty: Array, rank: int
) -> tuple[Array, Array]:
    """The same beside a dense penalty, or a vector of 0 and 1, for a design of at most this rank.

    Unpenalised directions come first, as infinite. The vectors' images are orthonormal.
    """
    (free, costly), stages = _axes(penalty, norms), _Stages(design, gram, norms)
    lengths = np.sqrt(norms @ free**2)
    sizes, vectors = stages(free / np.where(lengths > 0, lengths, 1), rank=rank)
    require_determined(free.shape[1], (sizes > _DETERMINED).sum(), BESIDES_INTERCEPT)
    if design.shape[0] < costly.shape[1] and norms.max() < HEAVY * least_positive(norms):
        # Only the row space matters. Beside heavy columns, rounding would blur it.
        images = in_chunks(design.apply, stages.live * costly, design.shape[0])
        costly = costly @ np.linalg.qr(images.T)[0]
    mu, others = stages(costly, None, free := vectors / np.sqrt(sizes), rank)
    return np.append(np.inf * sizes, mu), np.hstack([free, others / np.sqrt(mu)])
