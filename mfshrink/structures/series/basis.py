"""Penalised B-splines on even knots (Eilers and Marx 1996), as a chain with a step per interval.

The points of each interval are first compressed to degree + 1 rows, so a search for lam never looks
at them again. A step's variables are the newest coefficient's value and signed differences, as in
the Whittaker filter. A periodic spline also carries the state it started from, in front of those;
its level is held there alone, so that no penalty or constraint touches it.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property

import numpy as np

from mfshrink._types import Array
from mfshrink.linalg.limits import ROUNDING_SQUARED
from mfshrink.structures.series.chain import (
    COVARIANCES,
    LIKELIHOOD,
    MEANS,
    Chain,
    Posterior,
    Rows,
    difference_steps,
    penalty_rows,
)
from mfshrink.structures.series.curves import Curve
from mfshrink.structures.series.kernels.chain import CONSTRAINT, DATA, compress
from mfshrink.structures.series.kernels.factor import VAGUE
from mfshrink.structures.series.system import Reach, SeriesSystem

_triangle = cache(np.tril_indices)
_JOINED = 1e150  # of the rows that join the ends of a periodic spline: they hold exactly
_REFINED = 1e-4  # lam over the weight per interval, below which an adjoint with gaps is refined


@cache
def _pieces(degree: int) -> tuple[Array, Array]:
    """The polynomial about an interval's middle, from its coefficients and from its differences.

    The coefficients are taken newest first. Exact fractions keep the zeros exact.
    """
    size = range(degree + 1)

    def entry(power: int, lag: int) -> Fraction:
        bases = [Fraction(2 * (lag - i) + 1, 2) ** (degree - power) for i in range(lag + 1)]
        total = sum((-1) ** i * math.comb(degree + 1, i) * base for i, base in enumerate(bases))
        return total * Fraction(math.comb(degree, power), math.factorial(degree))

    splines = np.array([[entry(power, lag) for lag in size] for power in size])
    binomials = np.array([[math.comb(lag, k) for k in size] for lag in size], object)
    return splines.astype(np.float64), (splines @ binomials).astype(np.float64)


@dataclass(frozen=True)
class Knots:
    """Even intervals from `start` to `stop`, and a weight for each penalised difference."""

    start: float
    stop: float
    intervals: int
    degree: int
    order: int
    periodic: bool
    penalty: Array

    @property
    def width(self) -> float:
        return (self.stop - self.start) / self.intervals

    def locate(self, x: Array) -> tuple[Array, Array]:
        """The interval of each point, and its distance from the middle in widths."""
        position = (x - self.start) / self.width
        if self.periodic:
            position %= self.intervals
        piece = np.clip(position, 0, self.intervals - 1).astype(np.int64)
        return piece, position - piece - 0.5

    def evaluate(self, polynomials: Array, where: tuple[Array, Array], deriv: int = 0) -> Array:
        """Polynomials of shape (intervals, degree + 1, columns), continued by straight lines."""
        piece, offset = where[0], where[1][:, None]
        if deriv > self.degree:
            return np.zeros((len(piece), polynomials.shape[2]))
        inner = np.clip(offset, -0.5, 0.5)
        total = np.take(polynomials[:, -1] * math.perm(self.degree, deriv), piece, axis=0)
        for power in range(self.degree - 1, deriv - 1, -1):
            total *= inner
            total += np.take(polynomials[:, power] * math.perm(power, deriv), piece, axis=0)
        if (beyond := np.flatnonzero(inner != offset)).size:
            if deriv == 0:
                slopes = self.evaluate(polynomials, (piece[beyond], inner[beyond, 0]), 1)
                total[beyond] += slopes * (offset - inner)[beyond]
            elif deriv > 1:
                total[beyond] = 0
        return total

    def coefficients(self, polynomials: Array) -> Array:
        """The B-spline coefficients behind these polynomials."""
        local = np.linalg.inv(_pieces(self.degree)[0]) @ polynomials
        coef = np.vstack([local[0, :0:-1], local[:, 0]])
        return coef[: self.intervals if self.periodic else None]

    def penalty_forces(self, polynomials: Array) -> Array:
        """The penalty, scaled to a largest weight of 1, times polynomials: as forces on them."""
        pulls = self.coefficients(polynomials)
        size = len(pulls)
        for _ in range(self.order):
            pulls = np.roll(pulls, -1, axis=0) - pulls
        shares = self.penalty / self.penalty.max(initial=1e-300)
        pulls *= np.pad(shares, (0, size - len(shares)))[:, None]
        for _ in range(self.order):
            pulls = np.roll(pulls, 1, axis=0) - pulls
        pulls = np.pad(pulls, ((0, self.intervals + self.degree - size), (0, 0)))
        local = np.zeros(polynomials.shape)
        local[0, :0:-1], local[:, 0] = pulls[: self.degree], pulls[self.degree :]
        return np.linalg.inv(_pieces(self.degree)[0]).T @ local


@dataclass(frozen=True, eq=False)
class EvenPieces(Curve):
    """A P-spline, as the polynomials that `Knots.evaluate` takes."""

    knots: Knots
    polynomials: Array
    by_target = ("polynomials",)

    @property
    def max_deriv(self) -> int:
        return self.knots.degree

    @property
    def coef(self) -> Array:
        return self.knots.coefficients(self.polynomials)

    def at(self, x: Array, deriv: int) -> Array:
        knots = self.knots
        return knots.evaluate(self.polynomials, knots.locate(x), deriv) / knots.width**deriv


class Basis(SeriesSystem):
    """`where` is the result of `Knots.locate`. Gaps must have weight 0.

    Prepared data are, from the top: the compressed values, their leftover sum of squares, and y.
    """

    def __init__(self, knots: Knots, where: tuple[Array, Array], weights: Array | None) -> None:
        super().__init__(len(where[0]), weights, 1 / float(knots.penalty.max(initial=1e-300)))
        self.knots, self.where = knots, where
        self.n_unit = 1 if knots.periodic else knots.order
        self._terms = knots.degree + 1
        self._count = knots.intervals * self._terms
        self._factors: Array | None = None

    def _compress(self, y: Array) -> Array:
        """Each interval's factor, as an array of shape (intervals, row, column, targets)."""
        rows, columns = _triangle(self._terms + 1)
        packed = np.empty((self.knots.intervals * len(rows), y.shape[1]))
        compress(
            [y, packed, packed[:1]],
            (*self.where, self.inner_weights[:, 0], (0,) * self._terms),
            cells=len(packed),
            operations=self.size * 12 * self._terms**2,
        )
        factors = np.zeros((self.knots.intervals, self._terms + 1, self._terms + 1, y.shape[1]))
        factors[:, rows, columns] = packed.reshape(self.knots.intervals, len(rows), -1)
        self._factors = factors[:, 1:, 1:, 0].copy()  # these do not depend on y
        return factors

    @cached_property
    def _rows(self) -> tuple[Array, Array]:
        """The compressed rows, in powers of the offset, and their weights."""
        if self._factors is None:
            self._compress(np.zeros((self.size, 1)))
        assert self._factors is not None
        weights = np.diagonal(self._factors, axis1=1, axis2=2).ravel()
        rows = np.tril(self._factors, -1) + np.eye(self._terms)
        return rows.reshape(-1, self._terms), weights

    @cached_property
    def _real(self) -> Array:
        """Which compressed rows are more than rounding error: ties and few points leave fewer."""
        rows, weights = self._rows
        sizes = (weights * (rows**2).sum(axis=1)).reshape(-1, self._terms)
        least = np.maximum(ROUNDING_SQUARED * sizes.sum(axis=1, keepdims=True), 1e10 * VAGUE)
        return (sizes > least).ravel()

    @cached_property
    def _density(self) -> float:
        return float(self.inner_weights.sum()) / self.knots.intervals

    @cached_property
    def limits(self) -> tuple[float, float]:  # type: ignore[override]
        """Where the data leave coefficients free, a smaller lam would let rounding set them."""
        return (1e-40 if self._real.all() else 1e-12 * self._density), 1e100

    def reach(self, wide: bool, seen: Array | None = None) -> Reach:
        knots, share = self.knots, self.size / self.knots.intervals * self.unit / self.weight_unit
        positive = knots.penalty[knots.penalty > 0]
        softest = max(1e-30, positive.min() / positive.max()) if positive.size else 1.0
        low = (1e-10 if wide else 1e-6) / 4.0**knots.order
        high = (1e12 if wide else 1e3) * (knots.intervals + 3) ** (2 * knots.order) / softest
        return low * share, high * share, knots.order / 2

    def prepare(self, y: Array) -> Array:
        factors = self._compress(y)
        values = -factors[:, 1:, 0].reshape(self._count, -1)
        dropped = ~self._real
        with np.errstate(over="ignore"):  # only scores read this, and they refuse so large a y
            squares = self._rows[1][dropped] @ values[dropped] ** 2
            left_over = factors[:, 0, 0].sum(axis=0) + squares
        return np.vstack([values, left_over, y])

    @cached_property
    def _chain(self) -> Chain:
        knots, order = self.knots, self.knots.order
        kept = max(order, knots.degree)
        border = kept * knots.periodic
        basis = np.eye(border + kept + 1)
        start, state = basis[:border], basis[border:]
        back = np.vstack([start, difference_steps(kept) @ state])
        readout = _pieces(knots.degree)[1] @ state[: self._terms]
        steps, penalty = (
            np.arange(knots.intervals),
            knots.penalty / knots.penalty.max(initial=1e-300),
        )
        terms = np.tile(state[order], (knots.intervals, 1))
        groups = []
        if knots.periodic:
            readout[0, 0] = 1
            ends = np.vstack([0 * start[:1], start[1:]])
            groups.append(Rows(np.zeros(kept, np.int64), back[border:] - ends, _JOINED, CONSTRAINT))
            groups.append(Rows(np.full(kept, steps[-1]), state[:kept] - ends, _JOINED, CONSTRAINT))
            # The difference that ends at a step's newest coefficient starts `order` before it.
            groups += penalty_rows(steps, terms, np.roll(penalty, order - knots.degree))
        else:
            # The first step has several differences, or some that start before any coefficient.
            lags = range(kept - order, 0, -1)
            early = [
                sum(math.comb(lag, k) * state[order + k] for k in range(lag + 1)) for lag in lags
            ]
            penalty = np.pad(penalty, (kept - knots.degree, 0), constant_values=1.0)
            groups += penalty_rows(
                np.pad(steps, (len(early), 0)), np.vstack([*early, terms]), penalty
            )
        (rows, weights), real = self._rows, np.flatnonzero(self._real)
        groups.append(Rows(real // self._terms, rows[real] @ readout, weights[real], DATA, real))
        return Chain(np.broadcast_to(back, (knots.intervals, *back.shape)), groups, readout)

    def _read(self, y: Array, lams: Array, depth: int) -> Posterior:
        return self._chain.run(y, self.inner_lams(lams), depth, read=True)

    def terms(self, y: Array, lams: Array, needs: Collection[str]) -> dict[str, Array]:
        if "press" in needs:
            squares = (
                self.loo_residuals(y[:, [j]] if y.strides[1] else y[:, :1], lams[[j]]) ** 2
                for j in range(len(lams))
            )
            weights = self.inner_weights
            return {"press": np.array([np.sum(weights * e, where=weights > 0) for e in squares])}
        depth = COVARIANCES if "df" in needs or "rss" in needs else LIKELIHOOD
        inner, left_over = self.inner_lams(lams), y[self._count]
        result = self._chain.run(y, inner, depth)
        log_det = result.log_det
        if self.knots.periodic and self.knots.penalty.all():  # one of the penalties is redundant
            log_det = log_det + np.log(inner[0])
        return {
            "penalised_rss": result.penalised_rss + left_over,
            "log_det": log_det,
            "df": result.trace,
            "rss": result.rss + left_over,
        }

    def solve(self, y: Array, lams: Array) -> tuple[Array, Array]:
        polynomials = self._read(y, lams, MEANS).means
        return self.knots.evaluate(polynomials, self.where), self.knots.coefficients(polynomials)

    def _moments(self, block: Array) -> Array:
        """Forces on the points, as forces on each interval's polynomial."""
        piece, offset = self.where
        moments = np.zeros((self.knots.intervals, self._terms, block.shape[1]))
        for power in range(self._terms):
            np.add.at(moments[:, power], piece, block * offset[:, None] ** power)
        return moments

    def adjoint(self, block: Array, lam: float) -> Array:
        inner = self.inner_lams(np.array([lam]))
        means = self._chain.respond(self._moments(block), self._count, inner)
        result = self.inner_weights * self.knots.evaluate(means, self.where)
        if inner[0, 0] < _REFINED * self._density and not self.inner_weights.all():
            # In a gap the response is of size 1 / lam. One more solve takes out its rounding.
            left = self._moments(block - result) - inner[0, 0] * self.knots.penalty_forces(means)
            means = self._chain.respond(left, self._count, inner)
            result += self.inner_weights * self.knots.evaluate(means, self.where)
        return result

    def loose_place(self, y: Array, lams: Array) -> str | None:
        step = self._read(y, lams, COVARIANCES).loose_step()
        return None if step is None else f"the interval after knot {step}"

    def _variance_at(self, result: Posterior, where: tuple[Array, Array], deriv: int = 0) -> Array:
        directions = result.directions * np.sqrt(result.variances)[:, None]
        parts = (self.knots.evaluate(part, where, deriv) for part in np.moveaxis(directions, 2, 0))
        return np.asarray(sum(part**2 for part in parts)) / self.weight_unit

    def variance(self, y: Array, lams: Array) -> Array:
        return self._variance_at(self._read(y, lams, COVARIANCES), self.where)

    def loo_residuals(self, y: Array, lams: Array) -> Array:
        result = self._read(y, lams, COVARIANCES)
        rest = 1 - self._variance_at(result, self.where) * self.inner_weights * self.weight_unit
        residuals = y[self._count + 1 :] - self.knots.evaluate(result.means, self.where)
        return residuals / np.where(rest > 1e-13, rest, np.nan)

    def curve(self, y: Array, lams: Array) -> Curve:
        return EvenPieces(self.knots, self._read(y, lams, MEANS).means)

    def prediction_variance(self, y: Array, lams: Array, x: Array, deriv: int) -> Array:
        variance = self._variance_at(self._read(y, lams, COVARIANCES), self.knots.locate(x), deriv)
        return variance / self.knots.width ** (2 * deriv)
