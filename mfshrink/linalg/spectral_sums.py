"""Sums over z * f(A) z by Lanczos quadrature, for any function and spectrum.

The Gauss rule is compared with rivals, and the largest gap is taken as its error. While A may be
positive definite, one rival is the Gauss-Radau rule with a node near 0. For log, powers and any
other function whose derivatives alternate in sign, those two bracket the truth (Golub and Meurant,
2010). So small eigenvalues that no node has reached yet still count. The reciprocal is also bounded
by the residual of conjugate gradients, which needs no such node.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import eigh_tridiagonal, eigvalsh_tridiagonal, lapack, solve_banded

from mfshrink._arrays import EPS, column_peaks, quotient
from mfshrink._devices.block import to_host
from mfshrink._types import Array, BlockMap
from mfshrink.linalg.integrand import ZERO, Integrand
from mfshrink.linalg.lanczos import MAX_DEGREE, Lanczos

MAX_SMOOTH_DEGREE = 100_000  # for a function that lets T be condensed
_CONDENSED_FROM = 160
# Without a proven bound, eigenvalues are allowed for down to the lower of these shares of the
# largest node and of the smallest. For the logarithm it costs little to go down to rounding.
_FLOOR, _BELOW_NODES = 1e-9, 1e-3
# The earlier degrees that are rivals, and the margin that covers an error falling as 1 / degree.
_EARLIER, _MARGIN = (0.6, 0.75, 0.9), 1.5
# The first degree for a rule with a bound. By the second, a node has found any eigenvalue that
# stands well apart.
_FIRST_BOUNDED, _FIRST_DEGREE = 4, 12
_FAINT = 0.1  # of the mean weight of an eigenvalue: nearly all probes give each one more
_POINTS = 2048  # at which f is read between the nodes
_SMALLEST = 1e-145  # of the largest eigenvalue, or the squares in the recurrence underflow

Rule = tuple[Array, Array]  # eigenvalues of T, and its eigenvectors as columns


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
    that of AM, and any other function must be the reciprocal. Without either, `run` may be given.
    """

    def __init__(
        self,
        apply: BlockMap,
        block: Array,
        integrand: Integrand,
        parts: BlockMap | None = None,
        precondition: BlockMap | None = None,
        keep: int | None = None,
        run: Lanczos | None = None,
    ) -> None:
        self.integrand, self._parts, self._precondition = integrand, parts, precondition
        self._overlaps: list[Array] = []
        self._scaled = np.empty(0)
        # The run hands each new vector to its preconditioner, so that is where they are met.
        self.run = run or Lanczos(apply, block, keep, precondition if parts is None else self._met)
        self._first_lengths = (
            None if parts is None else quotient(self.run.norms, column_peaks(block))
        )
        self._is_bounded = parts is None and (integrand.is_log or integrand.is_reciprocal)
        is_quick = self._is_bounded or precondition is not None
        self.first_degree = _FIRST_BOUNDED if is_quick else _FIRST_DEGREE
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
        if least <= 1e3 * ZERO * top:
            return None
        low = self._floor(least, top)
        poles = np.geomspace(low / 8, 8 * top, int(np.log2(64 * top / low)))
        points = np.geomspace(low, top, 8 * len(poles))[:, None]
        values = self.integrand.unchecked(points[:, 0])
        if not (np.isfinite(values).all() and values.any()):
            return None
        values = values / np.abs(values).max()
        sizes = np.abs(values) + np.median(np.abs(values)) + EPS**2
        terms = (
            np.hstack([poles / (points + poles), (points / top) ** np.arange(3)]) / sizes[:, None]
        )
        terms /= np.linalg.norm(terms, axis=0)
        misfit = terms @ np.linalg.lstsq(terms, values / sizes)[0] - values / sizes
        self._is_smooth = bool(np.abs(misfit).max() < 1e-5)
        return poles if self._is_smooth else None

    def _floor(self, least: float, greatest: float) -> float:
        share = ZERO if self.integrand.is_log else _FLOOR
        guess, proven = min(share * greatest, _BELOW_NODES * least), self.integrand.bounds or (0.0,)
        return max(guess, (1 - 1e-6) * min(proven[0], least))

    def _column(self, column: int, length: float) -> tuple[Array, Array, Array, float]:
        """`length` is the squared length of the next basis vector."""
        run, integrand, norm = self.run, self.integrand, self.run.norms[column]
        diagonal, couplings = run.tridiagonal(column)
        overlaps, poles = self._on_basis(column, couplings), self._poles(diagonal, couplings)

        def rule(diagonal: Array, off_diagonal: Array) -> tuple[Array, Array, Array]:
            """Nodes, each part's weights, and the first and last rows of the eigenvectors."""
            nodes, vectors = _eigenpairs(diagonal, off_diagonal, poles)
            weights = overlaps[:, : len(diagonal)] @ vectors * (norm * vectors[0])
            return nodes, weights, vectors[[0, -1]]

        nodes, weights, ends = rule(diagonal, couplings[:-1])
        if 0 < (scale := np.abs(nodes).max()) < _SMALLEST:
            raise ValueError(f"the eigenvalues of A, up to {scale:.2g}, are too small to square")
        at_nodes, is_open = integrand(nodes), not run.exhausted[column]
        value, rules = weights @ at_nodes, [(at_nodes, weights[0])]
        error, gap = np.zeros(len(value)), np.full(len(value), np.inf)
        is_proven = integrand.bounds is not None and integrand.bounds[0] > 0
        has_residual = self._is_bounded and integrand.is_reciprocal and not is_proven
        if is_open and has_residual:
            total = max(weights[0] @ np.abs(1 / nodes), integrand.total)
            error += total * _unsolved(diagonal, couplings, norm**2 * length)
        elif is_open and nodes[0] > ZERO * scale:
            floor = self._floor(nodes[0], scale)
            # One more row, whose diagonal entry makes the floor an eigenvalue.
            pivot = lapack.dpttrf(np.append(diagonal - floor, np.inf), couplings)[0][-2]
            last = floor + couplings[-1] ** 2 / max(pivot, EPS * scale)
            bound, shares, _ = rule(np.append(diagonal, last), couplings)
            at_bound = integrand.unchecked(np.maximum(bound, floor))
            if np.isfinite(at_bound).all():  # or else f is not meant for small eigenvalues
                error = np.abs(gap := shares @ at_bound - value)
                rules.append((at_bound, shares[0]))
        if is_open and self._is_bounded and len(rules) > 1:
            if is_proven:  # the truth may then be as near to one rule as to the other
                value, error = value + gap / 2, error / 2
        elif is_open and not has_residual:
            for degree in {max(1, int(share * len(diagonal))) for share in _EARLIER}:
                earlier, shares, _ = rule(diagonal[:degree], couplings[: degree - 1])
                error = np.maximum(error, _MARGIN * np.abs(shares @ integrand(earlier) - value))
            if poles is None and not (integrand.is_log or integrand.is_reciprocal):
                missed = _missed(integrand, nodes, ends, len(run.upcoming))
                error = np.maximum(error, missed * np.abs(weights.sum(axis=1)))
        # Errors in the products are spread over all the directions, and not gathered in one.
        typical = np.hypot(diagonal[0], couplings[0])
        blur = integrand.blur(nodes, integrand.accuracy * typical + EPS * scale)
        blur = np.abs(weights) @ (blur + 8 * EPS * np.abs(at_nodes))
        is_plain = self._parts is None and self._precondition is None
        return value, error, blur, integrand.variance(rules) if is_plain else np.inf

    def sums(self, columns: range) -> Sums:
        """At the present degree."""
        lengths = to_host(self.run.squares)
        found = zip(*(self._column(at, lengths[at]) for at in columns), strict=True)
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

        run.converge(excess, last, first=self.first_degree, growth=1.3)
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


def _unsolved(diagonal: Array, couplings: Array, square: float) -> float:
    """The error of z' inv(A) z as a share of the trace, from the residual r of A x = z.

    The error is r' inv(A) r, and no eigenvalue of inv(A) exceeds its trace. One that the run has
    not found leaves all its weight in r, so nothing is known until r is fainter than that.
    """
    bands = np.array([np.append(0, couplings[:-1]), diagonal, couplings])
    last = solve_banded((1, 1), bands, np.eye(len(diagonal), 1), check_finite=False)[-1, 0]
    residual = square * (couplings[-1] * last) ** 2
    return residual / max(1 - residual / _FAINT, 1e-3)


def _missed(integrand: Integrand, nodes: Array, ends: Array, size: int) -> float:
    """The most that f may hide between the nodes or beyond them, for a vector of length 1.

    A narrow band, or a step past the last node, is 0 under every rule. At each point this is the
    distance of f from its interpolant, times the most weight that can lie there: the Christoffel
    function. Both come from ``inv(T - x) e_k``.
    """
    low, high = nodes[0], nodes[-1]
    beyond = (high - low) * np.geomspace(1e-6, 1, 64)
    points = np.concatenate([np.linspace(low, high, _POINTS), low - beyond, high + beyond])
    if low > 0:
        points = np.append(points, np.geomspace(_FLOOR * low, high, _POINTS // 8))
        # Where f varies above 0, the Gauss-Radau rule speaks for that end, and a pole may follow.
        if np.ptp(replace(integrand, control=None).unchecked(np.array([_FLOOR * low, low]))) != 0:
            points = points[points > 0]
    if integrand.bounds:
        points = np.clip(points, *integrand.bounds)
    with np.errstate(all="ignore"):
        solutions = ends[1] * (high - low) / (nodes - points[:, None])
        leading, at_nodes = solutions @ ends[0], solutions @ (ends[0] * integrand(nodes))
        shares = leading / np.einsum("ij,ij->i", solutions, solutions)
        errors = np.abs(shares * (leading * integrand.unchecked(points) - at_nodes))
        return errors.max(
            where=np.isfinite(errors) & (shares * leading > _FAINT**2 / size), initial=0
        )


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
