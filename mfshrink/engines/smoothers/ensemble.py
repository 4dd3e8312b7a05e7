"""Weighted sums of smoothers, and the distance between two."""

from collections.abc import Iterable
from functools import reduce
from operator import iadd
from typing import Any

import numpy as np

from mfshrink._borrowed import users_call
from mfshrink._checks import check_number, finite_array
from mfshrink._devices.block import downloaded
from mfshrink._types import Array
from mfshrink.engines.smoothers.base import Smoother
from mfshrink.labels import check_same_order
from mfshrink.linalg.lanczos import extreme_eigenvalues
from mfshrink.probing.routes import SYMMETRIC, Measurable, as_measurable, asymmetry, held_measurable


def ensemble(smoothers: Iterable[Any], weights: Any = None) -> Smoother:
    """The weighted sum of some smoothers: by default, their mean.

    Its trace and leverages are exact if all of theirs are. For many regressions on subsets of
    the columns of one X, `RandomSubsets` is far quicker.

    Parameters
    ----------
    smoothers
        Smoothers, square matrices or LinearOperators, all of one size.
    weights
        One number each. They need not sum to 1, but `spectrum` needs the sum's eigenvalues to lie
        in [0, 1].

    Examples
    --------
    >>> ensemble([np.eye(2), np.full((2, 2), 0.5)]) @ [1.0, 3.0]
    array([1.5, 2.5])
    """
    if not isinstance(smoothers, Iterable):
        raise TypeError(f"smoothers must be a sequence, not one {type(smoothers).__name__}")
    members = [held_measurable(part, f"smoothers[{i}]") for i, part in enumerate(smoothers)]
    if not members:
        raise ValueError("smoothers is empty: an ensemble needs at least one")
    for index, member in enumerate(members):
        if member.shape != members[0].shape:
            raise ValueError(
                f"smoothers[{index}] has shape {member.shape}, but smoothers[0] has "
                f"{members[0].shape}"
            )
    if weights is None:
        return Ensemble(members, np.full(len(members), 1 / len(members)))
    shares = finite_array(downloaded(weights, "weights"), "weights")
    if shares.shape != (len(members),):
        raise ValueError(f"weights must have shape ({len(members)},), not {shares.shape}")
    return Ensemble(members, shares.copy())


class Ensemble(Smoother):
    """The `members`, times their `shares`."""

    def __init__(self, members: list[Measurable], shares: Array) -> None:
        weights: Any = members[0].weights
        self.self_adjoint = all(
            member.self_adjoint and np.array_equal(member.weights, weights)  # type: ignore[arg-type]
            for member in members
        )
        super().__init__(members[0].shape[0], weights if self.self_adjoint else None)
        self.members, self.shares = members, shares
        for member in members:
            check_same_order(self.row_labels, member.row_labels, "one smoother")
            self.row_labels = self.row_labels or member.row_labels
        self.accuracy = max(member.accuracy for member in members)
        self.concurrent = all(member.concurrent for member in members)
        self.device = next((member.device for member in members if member.device), None)
        self.users_device = next((own for m in members if (own := m.result_device)), None)
        self.portable = all(member.portable for member in members)
        if len({member.device for member in members} - {None}) > 1:
            raise ValueError("the smoothers must be on one device")

    def _sum(self, parts: Iterable[Any]) -> Any:
        """The weighted sum of one answer from each member; None as soon as one has none."""
        total = 0.0
        for share, part in zip(self.shares, parts, strict=True):
            if part is None:
                return None
            total += share * part
        return total

    def _added(self, images: Iterable[Array]) -> Array:
        """As `_sum`, for new blocks, which are overwritten."""
        pairs = zip(images, self.shares, strict=True)
        return reduce(iadd, (np.multiply(image, share, out=image) for image, share in pairs))

    def apply(self, block: Array) -> Array:
        return self._added(member.anywhere(block) for member in self.members)

    def apply_adjoint(self, block: Array) -> Array:
        return self._added(member.T.anywhere(block) for member in self.members)

    def exact_trace(self, power: int) -> float | None:
        return self._sum(member.exact_trace(1) for member in self.members) if power == 1 else None

    def exact_diagonal(self) -> Array | None:
        return self._sum(member.exact_diagonal() for member in self.members)


@users_call()
def distance(A: Any, B: Any, *, rtol: float = 1e-4) -> float:
    """The spectral norm of ``A - B``: the most that their fits to a y of length 1 can differ.

    Parameters
    ----------
    A, B
        Smoothers, square matrices or LinearOperators of one size.
    rtol
        The relative error allowed, beyond that of the smoothers' own products.

    Examples
    --------
    >>> round(distance(np.eye(2), np.diag([1.0, 0.25])), 6)
    0.75
    """
    first, second = as_measurable(A), as_measurable(B, "B")
    if first.shape != second.shape:
        raise ValueError(f"A has shape {first.shape}, but B has {second.shape}")
    rtol = check_number(rtol, "rtol", 0, 1, strict=True)
    gap, size = Ensemble([first, second], np.array([1.0, -1.0])), first.shape[0]
    noise = max(gap.accuracy, 1e-14)
    if gap.symmetric or asymmetry(gap) <= SYMMETRIC:
        return float(np.abs(extreme_eigenvalues(gap.apply, size, rtol, noise, gap.device)).max())
    squares = extreme_eigenvalues(
        lambda x: gap.apply_adjoint(gap.apply(x)), size, rtol, noise**2, gap.device
    )
    return float(np.sqrt(max(squares[1], 0)))
