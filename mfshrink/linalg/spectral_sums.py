"""Sums over z * f(A) z by Lanczos quadrature, for any function and spectrum.

The Gauss rule is compared with rivals, and the largest gap is taken as its error. While A may be
positive definite, one rival is the Gauss-Radau rule with a node near 0. For log, powers and any
other function whose derivatives alternate in sign, those two bracket the truth (Golub and Meurant,
2010). So small eigenvalues that no node has reached yet still count.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import eigh_tridiagonal, eigvalsh_tridiagonal, lapack

from mfshrink._arrays import EPS, column_peaks, quotient
from mfshrink._devices.block import to_host
from mfshrink._types import Array, BlockMap
from mfshrink.linalg.cg import NotPositiveDefinite
from mfshrink.linalg.lanczos import MAX_DEGREE, Lanczos

MAX_SMOOTH_DEGREE = 100_000  # for a function that lets T be condensed
_CONDENSED_FROM = 160
# Without a proven bound, eigenvalues are allowed for down to the lower of these shares of the
# largest node and of the smallest.
_FLOOR, _BELOW_NODES = 1e-9, 1e-3
# The earlier degrees that are rivals, and the margin that covers an error falling as 1 / degree.
_EARLIER, _MARGIN = (0.6, 0.75, 0.9), 1.5
_FIRST_DEGREE = 12  # by then, a node has found any eigenvalue that stands well apart
_UNSEEN = 4  # eigenvalues
UNSEEN_IN_LOGARITHM = 2 * _UNSEEN * np.log(_FLOOR) ** 2  # what those add to a probe's variance
_ZERO = 16 * EPS  # times the largest eigenvalue

Rule = tuple[Array, Array]  # eigenvalues of T, and its eigenvectors as columns


@dataclass(frozen=True)
class Integrand:
    """f, less a polynomial `control`, for an operator with products of relative error `accuracy`.

    `is_log` and `is_reciprocal` say what f is. `bounds` on the eigenvalues are proven.
    """

    function: Callable[[Array], Array]
    is_log: bool = False
    is_reciprocal: bool = False
    accuracy: float = 0.0
    bounds: tuple[float, float] | None = None
    control: Callable[[Array], Array] | None = None

    def unchecked(self, nodes: Array) -> Array:
        with np.errstate(all="ignore"):
            values = self.function(nodes)
        return values if self.control is None else values - self.control(nodes)

    def __call__(self, nodes: Array) -> Array:
        """At computed eigenvalues, which rounding can take across 0."""
        scale = np.abs(nodes).max()
        is_zero = (nodes <= _ZERO * scale) & (nodes >= -(_ZERO + self.accuracy) * scale)
        values = self.unchecked(nodes := np.where(is_zero, 0.0, nodes))
        if (is_limit := is_zero & np.isnan(values)).any():  # as of x log(x)
            values = self.unchecked(np.where(is_limit, 1e-300, nodes))
        if np.isfinite(values).all():
            return values
        at = np.argmin(np.isfinite(values))
        if self.is_log:
            found = "a negative eigenvalue" if nodes[at] else "an eigenvalue of 0, to rounding"
            raise NotPositiveDefinite(
                f"a log determinant needs a positive definite matrix, but this one has {found}: "
                "add a multiple of the identity"
            )
        raise ValueError(
            f"function must be finite over the range of the eigenvalues of A, but is {values[at]} "
            f"at {nodes[at]:.6g}"
        )

    def blur(self, nodes: Array, error: float) -> Array:
        """How far an error in each eigenvalue moves f."""
        moved = self.unchecked(np.array([nodes - error, nodes + error]).ravel()).reshape(2, -1)
        changes = np.abs(moved - self(nodes))
        return np.where(np.isfinite(changes), changes, 0).max(axis=0)


@dataclass(frozen=True)
class Sums:
    """For each part of the rows and each column: a sum, its truncation error, and its `blur`.

    `variances` bound that of z' f(A) z over random signs, or are infinite.
    """

    values: Array
    errors: Array
    blur: Array
    variances: Array


class Quadratures:
    """One Lanczos run from each column z of a block.

    `parts` maps a block of vectors v to the sums of z * v over some groups of rows. Without it, the
    one sum is z' f(A) z, which converges twice as fast. With a preconditioner M, a logarithm is
    that of AM, and any other function must be the reciprocal.
    """

    def __init__(
        self,
        apply: BlockMap,
        block: Array,
        integrand: Integrand,
        parts: BlockMap | None = None,
        precondition: BlockMap | None = None,
        keep: int | None = None,
    ) -> None:
        self.integrand, self._parts, self._precondition = integrand, parts, precondition
        self._overlaps: list[Array] = []
        self._scaled = np.empty(0)
        # The run hands each new vector to its preconditioner, so that is where they are met.
        self.run = Lanczos(apply, block, keep, precondition if parts is None else self._met)
        self._first_lengths = (
            None if parts is None else quotient(self.run.norms, column_peaks(block))
        )
        self._is_bracketed = parts is None and (integrand.is_log or integrand.is_reciprocal)
        self._is_smooth = False

    def _met(self, vectors: Array) -> Array:
        assert self._parts is not None
        image = vectors if self._precondition is None else self._precondition(vectors)
        self._overlaps.append(self._parts(vectors if self.integrand.is_log else image))
        return image.copy() if len(self._overlaps) == 1 else image  # the first two are both scaled

    def _on_basis(self, column: int, couplings: Array) -> Array:
        """The sums of z * v for each basis vector v, and the next: shape (parts, vectors)."""
        norm = self.run.norms[column]
        if self._first_lengths is None:
            return norm * np.eye(1, len(couplings) + 1)
        if len(self._scaled) < len(self._overlaps):
            self._scaled = to_host(np.stack(self._overlaps))
        lengths = np.append(self._first_lengths[column], couplings)
        return self._scaled[: len(lengths), :, column].T / np.where(lengths > 0, lengths, np.inf)

    def _poles(self, diagonal: Array, couplings: Array) -> Array | None:
        """Shifts t for which sums of 1 / (x + t) fit f, if there are any and T is long."""
        if len(diagonal) < _CONDENSED_FROM:
            return None
        least = eigvalsh_tridiagonal(diagonal, couplings[:-1], "i", (0, 0), check_finite=False)[0]
        top = diagonal.max() + 2 * couplings.max()
        self._is_smooth = False
        if least <= 1e3 * _ZERO * top:
            return None
        low = self._floor(least, top)
        poles = np.geomspace(low / 8, 8 * top, int(np.log2(64 * top / low)))
        points = np.geomspace(low, top, 8 * len(poles))[:, None]
        values = self.integrand.unchecked(points[:, 0])
        if not np.isfinite(values).all():
            return None
        sizes = np.abs(values) + np.median(np.abs(values)) + 1e-300
        terms = (
            np.hstack([poles / (points + poles), (points / top) ** np.arange(3)]) / sizes[:, None]
        )
        terms /= np.linalg.norm(terms, axis=0)
        misfit = terms @ np.linalg.lstsq(terms, values / sizes)[0] - values / sizes
        self._is_smooth = bool(np.abs(misfit).max() < 1e-5)
        return poles if self._is_smooth else None

    def _floor(self, least: float, greatest: float) -> float:
        guess = min(_FLOOR * greatest, _BELOW_NODES * least)
        proven = self.integrand.bounds or (0.0,)
        return max(guess, (1 - 1e-6) * min(proven[0], least))

    def _column(self, column: int) -> tuple[Array, Array, Array, float]:
        run, integrand = self.run, self.integrand
        diagonal, couplings = run.tridiagonal(column)
        overlaps, poles = self._on_basis(column, couplings), self._poles(diagonal, couplings)

        def rule(diagonal: Array, off_diagonal: Array) -> tuple[Array, Array]:
            """Nodes, and each part's weights."""
            nodes, vectors = _eigenpairs(diagonal, off_diagonal, poles)
            return nodes, overlaps[:, : len(diagonal)] @ vectors * (run.norms[column] * vectors[0])

        nodes, weights = rule(diagonal, couplings[:-1])
        at_nodes = integrand(nodes)
        value, rules = weights @ at_nodes, [(at_nodes, weights[0])]
        error, scale = np.zeros(len(value)), np.abs(nodes).max()
        if not run.exhausted[column] and nodes[0] > _ZERO * scale:
            floor = self._floor(nodes[0], scale)
            # One more row, whose diagonal entry makes the floor an eigenvalue.
            pivot = lapack.dpttrf(np.append(diagonal - floor, np.inf), couplings)[0][-2]
            last = floor + couplings[-1] ** 2 / max(pivot, EPS * scale)
            bound, shares = rule(np.append(diagonal, last), couplings)
            at_bound = integrand.unchecked(np.maximum(bound, floor))
            if np.isfinite(at_bound).all():  # or else f is not meant for small eigenvalues
                error = np.abs(shares @ at_bound - value)
                rules.append((at_bound, shares[0]))
        if not (run.exhausted[column] or (self._is_bracketed and len(rules) > 1)):
            for degree in {max(1, int(share * len(diagonal))) for share in _EARLIER}:
                earlier, shares = rule(diagonal[:degree], couplings[: degree - 1])
                error = np.maximum(error, _MARGIN * np.abs(shares @ integrand(earlier) - value))
        # Errors in the products are spread over all the directions, and not gathered in one.
        typical = np.sqrt(diagonal[0] ** 2 + couplings[0] ** 2)
        blur = integrand.blur(nodes, integrand.accuracy * typical + EPS * scale)
        blur = np.abs(weights) @ (blur + 8 * EPS * np.abs(at_nodes))
        return value, error, blur, self._variance(rules)

    def _variance(self, rules: list[tuple[Array, Array]]) -> float:
        """It is at most ``2 tr (f(A) - c)^2`` for any c, and a rule for f gives that too.

        A probe can miss a few eigenvalues altogether, so f must be bounded wherever they may lie.
        """
        integrand, (values, weights) = self.integrand, rules[0]
        if self._parts is not None or self._precondition is not None or not weights.any():
            return np.inf
        centre = weights @ values / weights.sum()
        if (bounds := integrand.bounds) and (bounds[0] > 0 or not integrand.is_log):
            points = np.append(
                np.linspace(*bounds, 64), np.clip(0, *bounds)
            )  # poles tend to be at 0
            with np.errstate(invalid="ignore"):
                reach = np.ptp(np.append(integrand.unchecked(points), values))
        else:
            reach = -np.log(_FLOOR) if integrand.is_log else np.inf
        square = max(weights @ (values - centre) ** 2 for values, weights in rules)
        return 2 * float(square + _UNSEEN * reach**2) if np.isfinite(reach) else np.inf

    def sums(self, columns: range) -> Sums:
        """At the present degree."""
        found = zip(*map(self._column, columns), strict=True)
        return Sums(*(np.stack(part, axis=-1) for part in found))

    def converged(self, allowed: Callable[[Array, Sums], Array], limit: float) -> tuple[Sums, bool]:
        """The sums, and whether their mean errors became small enough by that degree.

        `allowed` is given their means, and the last sums that were found for all the columns.
        """
        run, every, last = self.run, range(len(self.run.norms)), int(min(limit, MAX_SMOOTH_DEGREE))
        found: Any = None

        def ratio(sums: Sums) -> float:
            room = allowed(sums.values.mean(axis=1), found) + sums.blur.mean(axis=1)
            return float(np.max(sums.errors.mean(axis=1) / np.maximum(room, 1e-300)))

        def is_last() -> bool:
            return run.degree >= (last if self._is_smooth else min(last, MAX_DEGREE))

        def excess() -> float:
            nonlocal found
            # The rules can cost more than the products, so one column shows when to look at all.
            live = np.flatnonzero(~run.exhausted)
            if live.size > 1 and found is not None:
                scout = ratio(self.sums(range(live[0], live[0] + 1)))
                if scout > 1.3 and not is_last():
                    return scout
            found = self.sums(every)
            return 0.0 if is_last() else ratio(found)

        is_quick = self._is_bracketed or self._precondition is not None
        run.converge(excess, last, first=3 if is_quick else _FIRST_DEGREE, growth=1.3)
        return found, ratio(found) <= 1

    def images(self) -> Array:
        """f(A) z at the present degree, for a run that was given `keep`."""
        run = self.run
        weights = np.zeros((len(run.norms), 1, run.degree))
        for column, norm in enumerate(run.norms):
            diagonal, couplings = run.tridiagonal(column)
            nodes, vectors = _eigenpairs(diagonal, couplings[:-1], self._poles(diagonal, couplings))
            weights[column, 0, : len(diagonal)] = vectors @ (
                self.integrand(nodes) * vectors[0] * norm
            )
        images = run.combined(weights)[0].copy()
        return images if self._precondition is None else self._precondition(images)


def _eigenpairs(diagonal: Array, off_diagonal: Array, poles: Array | None) -> Rule:
    """Of T; or with `poles` t, of its projection on the vectors ``inv(T + t) e_1``.

    That takes linear time, and keeps the rule exact for the squares of such rational functions.
    """
    if poles is None:
        return eigh_tridiagonal(diagonal, off_diagonal, check_finite=False)
    units = np.eye(len(diagonal), 3)  # which span the polynomials of degree 2
    solutions = (lapack.dptsv(diagonal + t, off_diagonal, units[:, :1])[2] for t in poles)
    basis = np.linalg.qr(np.hstack([units, *solutions]))[0]
    image = diagonal[:, None] * basis
    image[1:] += off_diagonal[:, None] * basis[:-1]
    image[:-1] += off_diagonal[:, None] * basis[1:]
    nodes, rotation = np.linalg.eigh(basis.T @ image)
    return nodes, basis @ rotation
