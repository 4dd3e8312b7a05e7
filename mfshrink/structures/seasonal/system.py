"""A seasonal model at given variances and weights: all that is exact about it, in linear time.

The series is ``X b + s(t) (sources + noise)``, where X is a straight line, which is free, and
``s(t) = exp(growth t)``. The line is filtered beside the data and then fitted to their errors of
prediction (de Jong 1991). V is the covariance of the sum in brackets, and R is its inverse with the
line projected out. Blocks have a series in each row, with any finite value in the gaps.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mfshrink._arrays import CHUNK_ENTRIES, aligned_zeros, spans
from mfshrink._pickling import DropsCaches
from mfshrink._types import Array
from mfshrink.structures.seasonal.filtering import NOTHING, PIECE_GAINS, Dynamics, Gains
from mfshrink.structures.seasonal.states import RUN, States

SHARPEST = 1e13  # signal over noise: the rounding of the covariances would swamp any less noise
_KEPT_GAINS = 2 * CHUNK_ENTRIES  # any more are made again for each pass, from stored covariances


@dataclass(frozen=True)
class _Filtered:
    """What the forward pass leaves that does not depend on y. The line's errors are orthonormal."""

    covariances: list[Array]  # before each piece, and after the last
    gains: Gains | None
    spreads: Array
    line_errors: Array
    line_states: Array
    line_root: Array


@dataclass(frozen=True)
class Smoothed:
    """The fitted values; Ry, which is the weighted residuals; y'Ry; b; and the last states."""

    fitted: Array
    dual: Array
    squares: Array
    line: Array
    states: Array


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
        self.length, self.n_observed = len(weights), int(np.count_nonzero(weights))
        self.dynamics = Dynamics(
            states.rows, states.turns, states.noise(variances), self.length, growth
        )
        self.scale, entries = self.dynamics.scale(0, self.length), self.length * states.size
        # At this length the stored covariances take less memory than one piece's gains.
        steps = max(PIECE_GAINS // states.size, int(entries**0.5))
        self._keeps_gains = entries * n_series <= _KEPT_GAINS
        self._pieces = spans(self.length, self.length if self._keeps_gains else steps)

    def _first_pass(self, block: Array) -> tuple[_Filtered, Array]:
        dynamics, size = self.dynamics, self.states.size
        covariances, spreads = [np.zeros(size * (size + 4) // 2)], np.empty(self.length)
        states, line = np.zeros((len(block) + 2, size)), np.empty((2, self.length))
        for piece in self._pieces:
            start, stop, weights = piece.start, piece.stop, self.weights[piece]
            gains = dynamics.gains(covariances[-1], start, weights)
            both = np.vstack(
                [dynamics.line(start, stop) / dynamics.scale(start, stop), block[:, piece]]
            )
            errors = dynamics.errors(states, start, gains, weights, both)
            line[:, piece], block[:, piece], spreads[piece] = errors[:2], errors[2:], gains.spreads
            covariances.append(gains.covariance)
        root, precisions = np.eye(2), self.weights / (1 + self.weights * spreads)
        for _ in range(2):  # the second round restores the digits that the Gram matrix loses
            gram = line * precisions @ line.T
            step = np.linalg.inv(np.linalg.cholesky(gram + 1e-15 * np.diag(gram.diagonal())))
            line, root = step @ line, step @ root
        kept = gains if self._keeps_gains else None
        return _Filtered(covariances, kept, spreads, line, root @ states[:2], root), states[2:]

    @property
    def _filtered(self) -> _Filtered:
        if self._known is None:
            self._known = self._first_pass(np.empty((0, self.length)))[0]
        return self._known

    def _gains(self, back: bool, readout: Array = NOTHING) -> Iterator[tuple[slice, Gains]]:
        known = self._filtered
        for piece, before in [*zip(self._pieces, known.covariances, strict=False)][:: 1 - 2 * back]:
            kept = None if len(readout) else known.gains
            yield (
                piece,
                kept or self.dynamics.gains(before, piece.start, self.weights[piece], readout),
            )

    def _pass(self, block: Array, back: bool) -> Array:
        """Overwrite a block by `Dynamics.errors`, and return the last states."""
        if self._known is None and not back:
            self._known, states = self._first_pass(block)
            return states
        states = np.zeros((len(block), self.states.size))
        for piece, gains in self._gains(back):
            known = gains, self.weights[piece], block[:, piece]
            block[:, piece] = self.dynamics.errors(states, piece.start, *known, back)
        return states

    @property
    def _shares(self) -> Array:
        """The noise's share in the variance of each error of prediction."""
        return 1 / (1 + self.weights * self._filtered.spreads)

    @property
    def precisions(self) -> Array:
        """Of the errors of prediction."""
        return self.weights * self._shares

    def innovations(self, block: Array) -> tuple[Array, Array, Array]:
        """Overwrite series that have no growth by their errors of prediction about the best line.

        Returns those, the line's coefficients, and the last states.
        """
        states, known = self._pass(block, False), self._filtered
        along = block * self.precisions @ known.line_errors.T
        block -= along @ known.line_errors
        return block, along @ known.line_root, states - along @ known.line_states

    def smooth(self, y: Array, *, centred: bool = False) -> Smoothed:
        """Both passes. Unless y is `centred`, a rough line comes off first, to save digits."""
        line, seen = self.dynamics.line(0, self.length), self.weights > 0
        ends = [seen.argmax(), self.length - 1 - seen[::-1].argmax()]
        rough = np.linalg.solve(line[:, ends].T, y[:, ends].T).T * (not centred)
        fitted = rough @ line
        del line
        rest = np.where(seen, y - fitted, 0.0)
        fitted += rest
        rest /= self.scale
        # The kernels take what is far below 1 for 0.
        unit = np.maximum(rest.max(axis=1), -rest.min(axis=1))[:, None]
        rest /= np.where(unit > 0, unit, 1)
        rest, line, states = self.innovations(rest)
        squares = np.einsum("ij,ij,j->i", rest, rest, self.precisions) * unit[:, 0] ** 2
        self._pass(rest, True)
        rest *= self._shares
        rest *= unit
        fitted -= rest * self.scale
        rest *= self.weights
        return Smoothed(fitted, rest, squares, rough + line * unit, states * unit)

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
        return rest * self._shares

    @property
    def line_duals(self) -> Array:
        """The two rows U for which R is ``V^-1 - U'U``."""
        return self._line_rest * self.weights

    def _backward(self, readout: Array = NOTHING) -> tuple[Array, Array]:
        """Given the line: the variance at each step, of the signal or a readout; and N's tiles."""
        from mfshrink.structures.seasonal.kernels import smooth_covariance

        size, dynamics, shares = self.states.size, self.dynamics, self._shares
        packed, tiles = aligned_zeros((size * (size + 4) // 2,)), np.zeros((RUN + 1, size, 4))
        variances = np.empty(self.length)
        for piece, gains in self._gains(True, readout):
            forms, share = variances[piece], shares[piece]
            model = dynamics.rows, dynamics.turns[1], gains.vectors, self.weights[piece] * share
            scratch = np.zeros((2, size)), np.zeros(size)
            smooth_covariance(packed, piece.start, *model, gains.read, forms, tiles, *scratch)
            if len(readout):
                own = readout[np.arange(piece.start, piece.stop) % RUN]
                forms[:] = np.einsum("ij,ij->i", gains.read, own) - forms
            else:
                forms[:] = share * (gains.spreads - share * forms)
        return np.maximum(variances, 0), tiles

    @cached_property
    def _inverse(self) -> tuple[Array, Array]:
        return self._backward()

    def source_traces(self) -> Array:
        """tr(V^-1 K) for the covariance K of each source at a variance of 1."""
        return self.states.by_source(self._inverse[1])

    @property
    def leverages(self) -> Array:
        return self.weights * (self._inverse[0] + (self._line_rest**2).sum(axis=0))

    def variance(self, chosen: Array | None = None) -> Array:
        """The posterior variance per unit of noise: of the signal, or of some sources' sum.

        The line goes with the first source.
        """
        if chosen is None:
            own, line = self._inverse[0], self._line_rest
        else:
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
            line = known.line_root @ dynamics.line(start, stop) / scale
            line, covariance = dynamics.errors(states, start, gains, unseen, line), gains.covariance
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
