"""A seasonal model at given variances and weights: all that is exact about it, in linear time.

The series is ``X b + s(t) (sources + noise)``, where X is a straight line, which is free, and
``s(t) = exp(growth t)``. The line is filtered beside the data and then fitted to their errors of
prediction (de Jong 1991). V is the covariance of the sum in brackets, and R is its inverse with the
line projected out. Blocks have a series in each row, with any finite value in the gaps.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from mfshrink._arrays import CACHED_ENTRIES, CHUNK_ENTRIES, aligned_zeros, quotient, spans
from mfshrink._pickling import DropsCaches
from mfshrink._types import Array
from mfshrink.structures.seasonal.filtering import (
    NOTHING,
    PIECE_GAINS,
    Dynamics,
    Gains,
    in_pieces,
    pipeline,
)
from mfshrink.structures.seasonal.states import RUN, States

SHARPEST = 1e13  # signal over noise: the rounding of the covariances would swamp any less noise
_KEPT_GAINS = 2 * CHUNK_ENTRIES  # any more are made again for each pass, from stored covariances
_MOST_AHEAD = 4  # pieces whose gains are made at once: more would only wait for their turn


@dataclass(frozen=True)
class _Filtered:
    """What the forward pass leaves that does not depend on y. The line's errors are orthonormal."""

    covariances: list[Array]  # before each piece, and after the last
    gains: Gains | None
    spreads: Array
    precisions: Array  # of the errors of prediction
    line_errors: Array
    line_states: Array
    line_root: Array


@dataclass(frozen=True)
class Smoothed:
    """All the sources' fit; Ry; the terms of y'Ry, by step; b; and the last states."""

    fitted: Array
    dual: Array
    squares: Array
    line: Array
    states: Array


def _inverse_root(gram: Any) -> Array:
    """The inverse of a 2 x 2 matrix's Cholesky factor. LAPACK's overhead would rule a batch."""
    a, _, b, c = gram.ravel().tolist()
    last = max(c - b / a * b, 1e-15 * c) ** -0.5
    return np.array([[a**-0.5, 0], [-b / a * last, last]])


class System(DropsCaches):
    """`variances` are relative to the noise at weight 1. A weight of 0 is a gap.

    `n_series` is the most systems that will share the memory.
    """

    _caches = ("_known", "_line_rest", "_inverse")
    _known: _Filtered | None = None

    def __init__(
        self, states: States, variances: Array, weights: Array, growth: float = 0, n_series: int = 1
    ) -> None:
        if weights.max() * variances.sum() > SHARPEST:
            weights = np.minimum(weights, SHARPEST / variances.sum())
        self.states, self.variances, self.weights = states, variances, weights
        self.sources, self.is_noise = states.sources, states.sources.is_noise & (variances > 0)
        self.correlated_variance = float(variances[self.is_noise].sum())
        self.length, self.n_observed = len(weights), int(np.count_nonzero(weights))
        self.dynamics = Dynamics(
            states.rows, states.turns, states.noise(variances), self.length, growth
        )
        self.scale, entries = self.dynamics.scale(0, self.length), self.length * states.size
        # At this length the stored covariances take less memory than one piece's gains.
        steps = max(PIECE_GAINS // states.size, int(entries**0.5))
        self._keeps_gains = entries * n_series <= _KEPT_GAINS
        self._pieces = spans(self.length, self.length if self._keeps_gains else steps)

    def _by_pieces(self, task: Callable[[slice], Any]) -> list[Any]:
        return in_pieces(task, self._pieces, 10 * self.length)

    def _first_pass(self, block: Array) -> tuple[_Filtered, Array]:
        dynamics, size, weights = self.dynamics, self.states.size, self.weights
        covariances, kept = [np.zeros(size * (size + 4) // 2)], []
        states, line = np.zeros((len(block) + 2, size)), np.empty((2, self.length))
        spreads, precisions = np.empty(self.length), np.empty(self.length)

        def advance(piece: slice) -> Gains:
            gains = dynamics.gains(covariances[-1], piece.start, weights[piece])
            covariances.append(gains.covariance)
            return gains

        def follow(piece: slice, gains: Gains) -> None:
            own = dynamics.line(piece) / dynamics.scale(piece.start, piece.stop)
            errors = dynamics.errors(states, piece.start, gains, np.vstack([own, block[:, piece]]))
            line[:, piece], block[:, piece] = errors[:2], errors[2:]
            spreads[piece], precisions[piece] = gains.spreads, gains.precisions
            kept.extend([gains] * self._keeps_gains)

        def gram_after(step: Array, piece: slice) -> Array:
            line[:, piece] = own = step @ line[:, piece]
            return own * precisions[piece] @ own.T

        pipeline(advance, follow, self._pieces, 1)
        root = step = np.eye(2)
        for _ in range(2):  # the second round restores the digits that the Gram matrix loses
            step = _inverse_root(sum(self._by_pieces(partial(gram_after, step))))
            root = step @ root
        self._by_pieces(partial(gram_after, step))
        found = covariances, kept[0] if kept else None, spreads, precisions, line
        return _Filtered(*found, root @ states[:2], root), states[2:]

    @property
    def _filtered(self) -> _Filtered:
        if self._known is None:
            self._known = self._first_pass(np.empty((0, self.length)))[0]
        return self._known

    def _replay(
        self, use: Callable[[slice, Gains], None], back: bool, readout: Array = NOTHING
    ) -> None:
        """Use the gains of each piece in turn. Other threads make those of the next pieces."""
        known, width = self._filtered, self._pieces[0].stop

        def make(piece: slice) -> Gains:
            if known.gains and not len(readout):
                return known.gains
            before = known.covariances[piece.start // width]
            return self.dynamics.gains(before, piece.start, self.weights[piece], readout)

        pipeline(make, use, self._pieces[:: 1 - 2 * back], _MOST_AHEAD)

    def _pass(self, block: Array, back: bool) -> Array:
        """Overwrite a block by `Dynamics.errors`, and return the last states."""
        if self._known is None and not back:
            self._known, states = self._first_pass(block)
            return states
        states = np.zeros((len(block), self.states.size))

        def use(piece: slice, gains: Gains) -> None:
            block[:, piece] = self.dynamics.errors(
                states, piece.start, gains, block[:, piece], back
            )

        self._replay(use, back)
        return states

    def _shares(self, piece: slice = slice(None)) -> Array:
        """The noise's share in the variance of each error of prediction."""
        return 1 / (1 + self.weights[piece] * self._filtered.spreads[piece])

    @property
    def precisions(self) -> Array:
        """Of the errors of prediction."""
        return self._filtered.precisions

    def innovations(self, block: Array) -> tuple[Array, Array, Array]:
        """Overwrite series that have no growth by their errors of prediction about the best line.

        Returns those, the line's coefficients, and the last states.
        """
        states, known = self._pass(block, False), self._filtered
        line, precisions = known.line_errors, known.precisions
        along = sum(self._by_pieces(lambda p: block[:, p] @ (line[:, p] * precisions[p]).T))
        self._by_pieces(lambda p: np.subtract(block[:, p], along @ line[:, p], out=block[:, p]))
        return block, along @ known.line_root, states - along @ known.line_states

    def smooth(self, y: Array, *, centred: bool = False) -> Smoothed:
        """Both passes. Unless y is `centred`, a rough line comes off first, to save digits."""
        arrays = [np.empty((len(y), size)) for size in (*[self.length] * 3, 2, self.states.size)]
        rows = spans(len(y), CACHED_ENTRIES // self.length if self._keeps_gains else len(y))
        if len(rows) > 1:
            _ = self._filtered  # which they share

        def smooth_rows(own: slice) -> None:
            self._smooth(y[own], centred, *(array[own] for array in arrays))

        in_pieces(smooth_rows, rows, y.size * self.states.size)
        return Smoothed(*arrays)

    def _smooth(self, y: Array, centred: bool, *results: Array) -> None:
        (fitted, rest, squares, line, states), dynamics = results, self.dynamics
        seen = self.weights > 0
        ends = np.array([seen.argmax(), self.length - 1 - seen[::-1].argmax()])
        slope = (y[:, ends[1]] - y[:, ends[0]]) * (self.length / (ends[1] - ends[0]))
        level = y[:, ends[0]] - slope * (ends[0] / self.length - 0.5)
        rough = np.column_stack([level, slope]) * (not centred)

        def centre(p: slice) -> Array:
            fitted[:, p] = own = rough @ dynamics.line(p)
            own = np.where(seen[p], y[:, p] - own, 0.0)
            fitted[:, p] += own
            rest[:, p] = own = own / dynamics.scale(p.start, p.stop)
            return np.abs(own).max(axis=1, keepdims=True)

        def square(p: slice) -> None:
            with np.errstate(over="ignore"):  # what reads them refuses so large a y
                squares[:, p] = (rest[:, p] * np.sqrt(self.precisions[p]) * unit) ** 2

        def finish(p: slice) -> None:
            residuals = rest[:, p] * self._shares(p) * unit
            fitted[:, p] -= residuals * dynamics.scale(p.start, p.stop)
            rest[:, p] = residuals * self.weights[p]

        unit = np.max(self._by_pieces(centre), axis=0)  # the kernels take what is far below 1 for 0
        self._by_pieces(lambda p: np.divide(rest[:, p], unit + (unit == 0), out=rest[:, p]))
        _, own_line, own_states = self.innovations(rest)
        line[:], states[:] = rough + own_line * unit, own_states * unit
        self._by_pieces(square)
        self._pass(rest, True)
        self._by_pieces(finish)

    def fitted(self, smoothed: Smoothed) -> Array:
        """The fit, which leaves out the correlated noise except in the gaps."""
        if not self.is_noise.any():
            return smoothed.fitted
        return smoothed.fitted - self.part(smoothed.dual, self.is_noise) * (self.weights > 0)

    def whitened(self, block: Array, adjoint: bool = False) -> Array:
        """The product with the inverse of V's Cholesky factor, or its transpose."""
        roots = np.sqrt(self.precisions)
        block = block * quotient(1, roots) if adjoint else block.copy()
        self._pass(block, adjoint)
        return block * roots ** (1 + adjoint)

    @property
    def log_det(self) -> float:
        """That of V and of X'V^-1 X, with growth, and less a constant that the weights fix."""
        known, seen = self._filtered, self.weights > 0
        growth = np.log(self.scale[seen]).sum() if isinstance(self.scale, np.ndarray) else 0
        line = np.log(known.line_root.diagonal()).sum()
        return float(np.log1p(self.weights * known.spreads).sum() + 2 * (growth - line))

    @cached_property
    def _line_rest(self) -> Array:
        """What smoothing by V alone leaves of the orthonormal line."""
        rest = self._filtered.line_errors.copy()
        self._pass(rest, True)
        return rest * self._shares()

    @property
    def line_duals(self) -> Array:
        """The two rows U for which R is ``V^-1 - U'U``."""
        return self._line_rest * self.weights

    def _backward(self, readout: Array = NOTHING) -> tuple[Array, Array]:
        """Given the line: the variance at each step, of the signal or a readout; and N's tiles."""
        from mfshrink.structures.seasonal.kernels import smooth_covariance

        size, dynamics, variances = self.states.size, self.dynamics, np.empty(self.length)
        packed, tiles = aligned_zeros((size * (size + 4) // 2,)), np.zeros((RUN + 1, size, 4))

        def use(piece: slice, gains: Gains) -> None:
            forms, share = variances[piece], self._shares(piece)
            model = dynamics.rows, dynamics.turns[1], gains.vectors, gains.precisions
            scratch = np.zeros((2, size)), np.zeros(size)
            smooth_covariance(packed, piece.start, *model, gains.read, forms, tiles, *scratch)
            if len(readout):
                own = readout[np.arange(piece.start, piece.stop) % RUN]
                forms[:] = np.einsum("ij,ij->i", gains.read, own) - forms
            else:
                forms[:] = share * (gains.spreads - share * forms)

        self._replay(use, True, readout)
        return np.maximum(variances, 0), tiles

    @cached_property
    def _inverse(self) -> tuple[Array, Array]:
        return self._backward()

    def source_traces(self) -> Array:
        """tr(V^-1 K) for the covariance K of each source at a variance of 1."""
        return self.states.by_source(self._inverse[1])

    @property
    def whole_variance(self) -> Array:
        """That of all the sources' sum, before any growth."""
        return self._inverse[0] + (self._line_rest**2).sum(axis=0)

    @property
    def leverages(self) -> Array:
        """Those of all the sources' fit."""
        return self.weights * self.whole_variance

    @property
    def df(self) -> float:
        """That of `fitted`."""
        return self.leverages.sum() - (self.part_df(self.is_noise) if self.is_noise.any() else 0)

    def variance(self, chosen: Array) -> Array:
        """The posterior variance of some sources' sum, per unit of noise.

        The line goes with the first source.
        """
        if chosen.all():
            return self.whole_variance * self.scale**2
        own = self._backward(self.states.readout(chosen))[0]
        without_line = ~chosen if chosen[0] else chosen
        line = self.states.covariance(self.variances * without_line)(self.line_duals)
        line += chosen[0] * self._line_rest
        return (own + (line**2).sum(axis=0)) * self.scale**2

    def variance_bound(self) -> Array:
        """On the signal's, from the forward pass alone."""
        known = self._filtered
        return (self.scale * (np.sqrt(known.spreads) + np.hypot(*known.line_errors))) ** 2

    def variance_ahead(self, steps: int) -> Array:
        """That of the signal at the next steps."""
        dynamics, known, found = self.dynamics, self._filtered, []
        covariance, states = known.covariances[-1], known.line_states.copy()
        for piece in spans(self.length + steps, PIECE_GAINS // self.states.size, self.length):
            start, stop, unseen = piece.start, piece.stop, np.zeros(piece.stop - piece.start)
            gains, scale = dynamics.gains(covariance, start, unseen), dynamics.scale(start, stop)
            line = known.line_root @ dynamics.line(piece) / scale
            line, covariance = dynamics.errors(states, start, gains, line), gains.covariance
            found.append(scale**2 * (gains.spreads + (line**2).sum(axis=0)))
        return np.concatenate([np.empty(0), *found])

    def part(self, dual: Array, chosen: Array) -> Array:
        """The fit of some sources, other than the trend's bend."""
        unit = np.maximum(np.abs(dual).max(axis=1, keepdims=True), 1e-300)  # as in `smooth`
        return self.states.covariance(self.variances * chosen)(dual / unit) * unit * self.scale

    def part_df(self, chosen: Array) -> float:
        """The trace of the map from y to `part`."""
        variances, duals = self.variances * chosen, self.line_duals
        return float(
            self.source_traces() @ variances
            - np.vdot(duals, self.states.covariance(variances)(duals))
        )
