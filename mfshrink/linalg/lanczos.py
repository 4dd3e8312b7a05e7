"""The Lanczos recurrence on many vectors at once, and Gauss quadrature built on it.

Reference: Golub and Meurant, *Matrices, Moments and Quadrature with Applications* (2010).
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import eigh_tridiagonal

from mfshrink._arrays import EPS, column_peaks, contiguous, quotient, spans
from mfshrink._blocks import column_dots, combine
from mfshrink._devices.block import device_of, moved_like, to_device, to_host
from mfshrink._devices.device import Device
from mfshrink._types import Array, BlockMap
from mfshrink.errors import ConvergenceError
from mfshrink.linalg.cg import NotPositiveDefinite
from mfshrink.linalg.effort import spend
from mfshrink.linalg.limits import DENSE_OPERATOR, ROUNDING

MAX_DEGREE = 5000  # one look at the error decomposes T, which then takes seconds
# A quadrature's degree grows by the first factor between looks, and is compared over the second.
_GROWTH, _LOOK_BACK = 1.15, 1.3
_GROUP_BYTES = 2**23  # of basis vectors, summed in one product
_STEPS_PER_WAIT = 16  # on a device, where reading a number waits for all the work that is queued
_INDEFINITE = "preconditioner must be positive definite, but is singular or indefinite"


class Lanczos:
    """One three-term recurrence per column of `start`, sharing each product with the operator.

    The basis is not reorthogonalised: quadrature and ``f(A) b`` converge regardless. Memory is
    three blocks at any degree, plus up to `keep` blocks of the basis for `combined`. A column whose
    Krylov space is exhausted stays zero from then on. The blocks live where `start` does.

    With a symmetric positive definite `precondition` M, the run is that of ``M^(1/2) A M^(1/2)``
    from ``M^(1/2) start``.

    Attributes
    ----------
    norms
        The length of each column of `start`.
    degree
        The number of steps taken.
    upcoming
        The next basis vectors, which must not be changed.
    squares
        Their squared lengths, where the blocks are. Only a preconditioner makes them other than 1.
    """

    def __init__(
        self,
        apply: BlockMap,
        start: Array,
        keep: int | None = None,
        precondition: BlockMap | None = None,
    ) -> None:
        self._apply, self._keep, self._start = apply, keep or 0, None if keep is None else start
        self._basis: tuple[Array, ...] = ()
        # Dividing by the largest entry first keeps the squares inside the floating-point range.
        peaks, self._precondition = column_peaks(start), precondition
        current = contiguous(start / np.where(peaks > 0, peaks, 1.0))
        self._search = current if precondition is None else precondition(current)
        squares = to_host(column_dots(current, self._search))
        if ((squares <= 0) & (peaks > 0)).any():
            raise NotPositiveDefinite(_INDEFINITE)
        lengths = np.sqrt(squares)
        self._normalise(current, self._search, moved_like(lengths, start))
        self._previous = self.upcoming = current
        self._diagonals: list[Array] = []
        self._couplings: list[Array] = []
        self._live = peaks > 0
        # Where the blocks are: the largest row sum of T, and the last coupling.
        self._scale = self._coupling = moved_like(np.zeros(start.shape[1]), start)
        self._steps = np.zeros(start.shape[1], np.intp)
        self.norms = peaks * lengths
        self.degree = 0

    def __copy__(self) -> "Lanczos":
        """A run that can go on without changing this one."""
        other = object.__new__(Lanczos)
        vars(other).update(vars(self))
        other._diagonals, other._couplings = self._diagonals[:], self._couplings[:]
        other._steps = self._steps.copy()
        return other

    def on(self, apply: Any) -> "Lanczos":
        """A copy that multiplies by `apply`. With None it can travel without its operator."""
        other = self.__copy__()
        other._apply = apply
        return other

    @property
    def exhausted(self) -> Array:
        """Which columns have spanned an invariant subspace, so that their results are exact."""
        return ~self._live

    def _normalise(self, image: Array, search: Array, lengths: Array) -> None:
        factors = quotient(1.0, lengths)
        self.squares = combine(image, factors, image, 0.0)
        if search is not image:
            combine(search, factors, search, 0.0)

    def _couple(self, diagonal: Array, length: Array) -> None:
        self._scale = np.maximum(self._scale, np.abs(diagonal) + length)
        self._coupling = np.where(length > ROUNDING * self._scale, length, 0.0)

    def _step(self) -> tuple[Array, Array, Array]:
        """The recurrence alone. It reads no number, and returns those that `_record` takes."""
        basis, search = self.upcoming, self._search
        image = contiguous(self._apply(search))
        if np.may_share_memory(image, search):
            image = image.copy()
        if self.degree:
            combine(image, 1.0, self._previous, -self._coupling)
        diagonal = column_dots(image, search)
        square, search = combine(image, 1.0, basis, -diagonal), image
        if self._precondition is not None:
            left, search = quotient(square, self.squares), self._precondition(image)
            square = np.maximum(column_dots(image, search), 0.0)
        self._couple(diagonal, length := np.sqrt(square))
        if self._precondition is not None:  # mark a run that ends on a vector of some length
            is_left = np.where(self._coupling > 0, 0.0, left) > 1e-12 * self._scale**2
            length = np.where(is_left, -1.0, length)
        self._normalise(image, search, self._coupling)
        self._previous, self.upcoming, self._search = basis, image, search
        self.degree += 1
        self._basis = (*self._basis, basis) if self.degree <= self._keep else ()
        return diagonal, self._coupling, length

    def _record(self, numbers: Any) -> None:
        diagonal, coupling, length = numbers
        if not np.isfinite(length).all():
            raise ValueError("the operator returned NaN, infinity or values too large to square")
        if (length < 0).any():
            raise NotPositiveDefinite(_INDEFINITE)
        self._steps += self._live
        self._live = coupling > 0
        self._diagonals.append(diagonal)
        self._couplings.append(coupling)
        spend(-(-len(coupling) // 16))

    def step(self) -> Array:
        """Take one product. Returns this step's basis vectors, which must not be changed."""
        self._record(map(to_host, self._step()))
        return self._previous

    def advance(self, degree: int) -> None:
        """Step until that degree, or until every column is exhausted."""
        while self.degree < degree and (self._live.any() or not self.degree):
            if device_of(self.upcoming) is None:
                self._record(self._step())
                continue
            steps = range(min(_STEPS_PER_WAIT, degree - self.degree))
            for numbers in to_host(np.stack([np.stack(self._step()) for _ in steps])):
                self._record(numbers)

    def _vectors(self) -> Iterator[Array]:
        """The basis. If it has outgrown `keep`, the recurrence is run again."""
        assert self._start is not None
        yield from self._basis
        again = Lanczos(self._apply, self._start, None, self._precondition)
        while True:
            again._step()
            yield again._previous

    def converge(
        self, excess: Callable[[], float], limit: int, *, first: int = 2, growth: float = 1.5
    ) -> bool:
        """Step until ``excess() <= 1``; False if degree `limit` or exhaustion comes sooner.

        `excess` is the error over what is allowed. It can cost more than many steps, so it is read
        at degree `first`, and then where it would reach 1 at its latest rate, but within a factor
        of `growth`. An infinite excess gives no rate.
        """
        degree, last_degree, last = first, 0, np.inf
        while True:
            self.advance(min(degree, limit))
            now = excess()
            if now <= 1 or self.degree >= limit or not self._live.any():
                return bool(now <= 1)
            steps = int(growth * degree) - degree
            if now < last < np.inf:
                rate = np.log(last / now) / (degree - last_degree)
                steps = int(min(steps, 0.9 * np.log(now) / max(rate, EPS)))
            last_degree, last, degree = degree, now, degree + max(1, degree // 24, steps)

    def combined(self, weights: Array) -> Array:
        """The basis times weights of shape (columns, sums, degree), as (sums, size, columns).

        The run needs a `keep`.
        """
        latest, vectors = self._previous, self._vectors()
        total = np.zeros_like(latest, shape=(*weights.shape[:2], len(latest)))
        for steps in spans(self.degree, max(weights.shape[1], _GROUP_BYTES // latest.nbytes)):
            group = [next(vectors).T for _ in range(steps.start, steps.stop)]
            total += weights[:, :, steps] @ np.stack(group, axis=1)
        return total.transpose(1, 2, 0)

    def tridiagonal(self, column: int, degree: int | None = None) -> tuple[Array, Array]:
        """The diagonal and off-diagonal of one column's matrix T, now or at an earlier degree.

        They have equal length: the last off-diagonal entry couples T to the next basis vector.
        """
        steps = max(1, min(self._steps[column], degree or self.degree))
        return (
            np.array([row[column] for row in self._diagonals[:steps]]),
            np.array([row[column] for row in self._couplings[:steps]]),
        )

    def ritz(self, column: int, degree: int | None = None) -> tuple[Array, Array]:
        """The ascending eigenvalues of one column's T, and its eigenvectors as columns."""
        diagonal, coupling = self.tridiagonal(column, degree)
        return _decompose(diagonal, coupling[:-1])

    def gauss_rule(self, column: int, degree: int | None = None) -> tuple[Array, Array]:
        """Nodes and weights with ``weights @ f(nodes)`` close to ``z' f(A) z``."""
        nodes, vectors = self.ritz(column, degree)
        return nodes, (self.norms[column] * vectors[0]) ** 2

    def radau_rule(self, column: int, end: float) -> tuple[Array, Array]:
        """The rule with one more node, fixed at `end`, a bound on the spectrum."""
        diagonal, coupling = self.tridiagonal(column)
        pivot = np.inf
        for entry, link in zip(diagonal - end, np.append(0.0, coupling[:-1]), strict=True):
            pivot = (entry - link**2 / pivot) or EPS
        nodes, vectors = _decompose(np.append(diagonal, end + coupling[-1] ** 2 / pivot), coupling)
        return nodes, (self.norms[column] * vectors[0]) ** 2


def _decompose(diagonal: Array, off_diagonal: Array) -> tuple[Array, Array]:
    return eigh_tridiagonal(diagonal, off_diagonal, check_finite=False)


def gauss_rules(apply: BlockMap, block: Array, degree: int) -> list[tuple[Array, Array]]:
    """The ascending nodes and the weights of each column's Gauss rule of this degree."""
    run = Lanczos(apply, block)
    run.advance(degree)
    return [run.gauss_rule(column) for column in range(block.shape[1])]


@dataclass(frozen=True)
class Quadrature:
    """Quadratic forms ``z' f(A) z``.

    Attributes
    ----------
    values
        The last axis runs over the vectors z, and any others over the functions.
    errors
        The estimated truncation error of each value.
    degree
        The number of products taken per vector.
    extremes
        The least and greatest node. The spectrum reaches at least that far.
    """

    values: Array
    errors: Array
    degree: int
    extremes: tuple[float, float]


def quadrature(
    apply: BlockMap,
    block: Array,
    function: Callable[[Array], Array],
    *,
    rtol: float = 0.0,
    atol: float | Array = 0.0,
    lower: float | None = None,
    upper: float | None = None,
    max_degree: int = MAX_DEGREE,
) -> Quadrature:
    """``z' f(A) z`` for each column z of `block`, at the lowest degree that meets the tolerance.

    Parameters
    ----------
    apply
        Multiplies a block by the symmetric operator A.
    function
        Maps m eigenvalues to an array of shape (m,), or (..., m) for several functions.
    rtol, atol
        For every function, the mean error over the columns must be within `atol` (a number, or
        one per function) plus `rtol` times the mean absolute value.
    lower, upper
        Bounds on the spectrum of A, where known. `function` is never called outside them.

    Notes
    -----
    The Gauss rule is compared with the Gauss-Radau rule at each bound given. If the derivatives
    of f alternate in sign, as for ridge and gradient flow, those at `lower` bracket the truth,
    which shows up small eigenvalues that no node has reached yet. The rule is also compared with
    itself at an earlier degree: at half the degree if no bound is given.
    """
    run = Lanczos(apply, block)
    result: Quadrature

    def suffices(result: Quadrature, share: float = 1.0) -> bool:
        allowed = atol + rtol * np.abs(result.values).mean(axis=-1)
        return bool(np.all(share * result.errors.mean(axis=-1) <= allowed))

    def excess() -> float:
        """0 or infinite: the gaps between rules are too erratic to give a rate."""
        nonlocal result
        # The rules can cost more than the products, so one column shows when to look at all.
        live = np.flatnonzero(~run.exhausted)
        scouting = live.size > 1 and run.degree < max_degree
        if scouting and not suffices(_evaluate(run, live[:1], function, lower, upper), 0.8):
            return np.inf
        result = _evaluate(run, range(block.shape[1]), function, lower, upper)
        return 0.0 if suffices(result) else np.inf

    if not run.converge(excess, max_degree, growth=_GROWTH):
        raise ConvergenceError(
            f"Lanczos quadrature still has an error of {result.errors.mean(axis=-1).max():.2g} at "
            f"degree {run.degree}: loosen the tolerance, or use a smoother filter",
            result,
        )
    return result


def _evaluate(
    run: Lanczos,
    columns: Iterable[int],
    function: Callable[[Array], Array],
    lower: float | None,
    upper: float | None,
) -> Quadrature:
    floor, ceiling = -np.inf if lower is None else lower, np.inf if upper is None else upper

    def integrate(rule: tuple[Array, Array]) -> Array:
        return function(np.clip(rule[0], floor, ceiling)) @ rule[1]

    values, errors, least, greatest = [], [], np.inf, -np.inf
    for column in columns:
        rule = run.gauss_rule(column)
        first, last = rule[0][0], rule[0][-1]
        least, greatest = min(least, first), max(greatest, last)
        # A fixed node must stay clear of the free ones, which rounding can push past a bound.
        margin = ROUNDING * max(abs(first), abs(last))
        ends = [min(floor, first - margin), max(ceiling, last + margin)]
        rivals = []
        if not run.exhausted[column]:
            rivals = [run.radau_rule(column, end) for end in ends if np.isfinite(end)]
            if len(rivals) < 2:
                earlier = int(run.degree / _LOOK_BACK) if rivals else run.degree // 2
                rivals.append(run.gauss_rule(column, max(1, earlier)))
        value = integrate(rule)
        values.append(value)
        gaps = [np.abs(integrate(rival) - value) for rival in rivals]
        errors.append(np.max([np.zeros(np.shape(value)), *gaps], axis=0))
    extremes = (float(least), float(greatest))
    return Quadrature(np.stack(values, axis=-1), np.stack(errors, axis=-1), run.degree, extremes)


def extreme_eigenvalues(
    apply: BlockMap, size: int, rtol: float, atol: float, device: Device | None
) -> tuple[float, float]:
    """The least and greatest, to `atol` plus `rtol` times the larger. The true lie further out."""
    if size <= DENSE_OPERATOR:
        values = np.linalg.eigvalsh(apply(np.eye(size)))
        return float(values[0]), float(values[-1])
    run = Lanczos(apply, to_device(np.random.default_rng(0).standard_normal((size, 1)), device))
    ends = np.empty(2)

    def excess() -> float:
        ends[:] = run.ritz(0)[0][[0, -1]]
        # At the edge of a dense spectrum the error falls as 1 / degree^2, so by more than is left.
        earlier = run.ritz(0, 2 * run.degree // 3)[0][[0, -1]]
        is_settled = np.abs(ends - earlier).max() <= atol + rtol * np.abs(ends).max()
        return 0.0 if run.exhausted[0] or is_settled else np.inf

    if not run.converge(excess, MAX_DEGREE, first=16, growth=1.3):
        raise ConvergenceError(
            f"the extreme eigenvalues were still moving after {run.degree} steps: raise rtol", ends
        )
    return float(ends[0]), float(ends[1])
