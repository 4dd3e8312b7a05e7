"""The largest eigenpairs of a positive semidefinite operator, and the error of their span.

Block Lanczos with thick restarts (Wu and Simon, 2000; Zhou and Saad, 2008). Unlike the plain
recurrence it keeps an orthogonal basis, so that no eigenvalue is counted twice. The error is the
sine theorem of Davis and Kahan (1970), with Ritz values in place of eigenvalues.
"""

from dataclasses import dataclass, replace

import numpy as np

from mfshrink._arrays import column_products, spans
from mfshrink._devices.block import device_of, moved_like, to_device, to_host
from mfshrink._devices.device import Device
from mfshrink._types import Array, BlockMap
from mfshrink.linalg.limits import MAX_REQUIRED_BASIS_BYTES, RESOLVED_EIGENVALUE, ROUNDING_SQUARED
from mfshrink.parallel.passes import copy_into, elementwise, product
from mfshrink.parallel.threads import map_ranges

TIE = 1e-9  # eigenvalues this close, in relative terms, may differ only by rounding
_BLOCK = 8
_SPARE_ROWS = 96
_LEAST_RESIDUAL = 1e-14  # residuals fall no further below the largest eigenvalue
_NULL = 1e-10  # an eigenvalue this far below a typical diagonal entry is rounding error
_SLAB = 2048


def _most_rows(size: int) -> int:
    return MAX_REQUIRED_BASIS_BYTES // (8 * size)


def most_pairs(size: int) -> int:
    """How many pairs fit a basis that is under its cap, and well under the size of the space."""
    by_memory = (_most_rows(size) - _SPARE_ROWS) * 2 // 3
    return max(0, min(size // 8, by_memory)) if size > 2 * _SPARE_ROWS else 0


@dataclass(frozen=True)
class Cut:
    """Which pairs are wanted: at most `count`, and only those above `threshold`."""

    count: int
    threshold: float = 0.0

    def among(self, values: Array) -> int:
        return min(self.count, int(np.count_nonzero(values > self.threshold)))


@dataclass(frozen=True)
class Leading:
    """Eigenpairs in falling order. The other eigenvalues are at most about `next_value`.

    `vectors` has one row for each pair, and `steps` counts the products with a block.
    """

    values: Array
    residuals: Array
    vectors: Array
    next_value: float
    next_residual: float
    steps: int

    @property
    def next_bound(self) -> float:
        return self.next_value + self.next_residual

    def angle(self, count: int) -> float:
        """The sine of the angle between the span of the first `count` vectors and the true one."""
        values = np.append(self.values, self.next_value)
        residuals = np.append(self.residuals, self.next_residual)
        gaps = values[:count] - values[count] - residuals[count]
        return float(np.linalg.norm(residuals[:count] / gaps)) if (gaps > 0).all() else 1.0


def _take_out(block: Array, rows: Array) -> Array:
    """Project the block off orthonormal rows, in place. Returns its coordinates on them."""
    if not len(rows):
        return np.empty((0, block.shape[1]))
    if device_of(block):
        block -= rows.T @ (coordinates := rows @ block)
        return to_host(coordinates)

    def dots(start: int, stop: int) -> Array:
        return sum(rows[:, s] @ block[s] for s in spans(stop, _SLAB, start))  # type: ignore[return-value]

    def subtract(start: int, stop: int) -> None:
        for slab in spans(stop, _SLAB, start):
            block[slab] -= (coordinates.T @ rows[:, slab]).T

    coordinates = np.sum(map_ranges(dots, len(block), 4 * rows.size), axis=0)
    map_ranges(subtract, len(block), 4 * (rows.size + block.size))
    return coordinates


def _orthonormal(block: Array, others: list[Array], rng: np.random.Generator) -> Array:
    """A basis for the block outside the rows of `others`, filled up at random if it lacks rank."""
    least = 0.0
    while True:
        block = product(block, np.linalg.eigh(to_host(product(block.T, block)))[1])
        lengths = np.sqrt(column_products(block, block))
        if (lost := lengths <= least).any():
            noise = np.zeros(block.shape)
            noise[:, lost] = rng.standard_normal((len(block), np.count_nonzero(lost)))
            block = block * ~lost + noise
            lengths[lost] = np.sqrt(len(block))
        elementwise(np.divide, block, lengths, out=block)
        for rows in others:
            _take_out(block, rows)
        squares, rotation = np.linalg.eigh(to_host(product(block.T, block)))
        if squares[0] > 0.25:
            return product(block, rotation / np.sqrt(squares))
        least = _LEAST_RESIDUAL


class _Run:
    """One restarted Krylov space, orthogonal to the `locked` rows."""

    def __init__(self, apply: BlockMap, locked: Array, rng: np.random.Generator) -> None:
        self.apply, self.locked, self.rng, self.steps = apply, locked, rng, 0
        size = locked.shape[1]
        self.pending = _orthonormal(
            moved_like(rng.standard_normal((size, _BLOCK)), locked), [locked], rng
        )
        self.basis, self.values = self.room(0), np.empty(0)
        self.coupling = np.empty((_BLOCK, 0))  # of the Ritz vectors to the pending block
        self._rotation = np.empty((0, 0))

    def room(self, rows: int) -> Array:
        """For so many vectors, where the others are."""
        return np.empty_like(self.pending, shape=(rows, len(self.pending)))

    @property
    def residuals(self) -> Array:
        return np.linalg.norm(self.coupling, axis=0)

    def ritz_vectors(self, count: int, out: Array) -> Array:
        """Write the first Ritz vectors to the first rows of `out`, which may be the basis."""
        rotation = np.ascontiguousarray(self._rotation[:, :count].T)
        if device_of(out):
            out[:count] = rotation @ self.basis[: rotation.shape[1]]
            return out

        def part(start: int, stop: int) -> None:
            for slab in spans(stop, _SLAB, start):
                out[:count, slab] = rotation @ self.basis[: rotation.shape[1], slab]

        map_ranges(part, out.shape[1], self.basis.size)
        return out

    def cycle(self, keep: int, rows: int) -> None:
        """Restart from `keep` Ritz vectors, and extend them to a basis of about `rows`."""
        keep = min(keep, len(self.values))
        room = self.basis if rows <= len(self.basis) else self.room(rows)
        self.basis = basis = self.ritz_vectors(keep, room)
        starts = range(keep, rows - _BLOCK + 1, _BLOCK)
        end = starts[-1] + _BLOCK
        projected = np.zeros((end, end))
        projected[range(keep), range(keep)] = self.values[:keep]
        coupling = self.coupling[:, :keep]
        for start in starts:
            stop, near = start + _BLOCK, start - coupling.shape[1]
            copy_into(basis[start:stop], self.pending.T)
            image = self.apply(self.pending)
            _take_out(image, self.locked)
            projected[start:stop, near:start] = coupling
            projected[start:stop, start:stop] = _take_out(image, basis[near:stop])[-_BLOCK:]
            self.pending = _orthonormal(image, [self.locked, basis[:stop]], self.rng)
            coupling = to_host(product(self.pending.T, image))
        self.steps += len(starts)
        values, rotation = np.linalg.eigh(projected)
        self.values, self._rotation = values[::-1], rotation[:, ::-1]
        self.coupling = coupling @ self._rotation[-_BLOCK:]


def _merged(found: Leading, run: _Run, cut: Cut) -> tuple[Leading, Array]:
    """The best pairs of both, without vectors, and where each stands in the joined lists."""
    values = np.concatenate([found.values, run.values])
    residuals = np.concatenate([found.residuals, run.residuals])
    order = np.argsort(-values, kind="stable")
    order, rest = np.split(order, [min(cut.among(values), len(order) - _BLOCK)])
    # The run's first pair outside the cut may still be rising, even if a locked one is above it.
    rivals = np.concatenate([rest[:1], rest[rest >= len(found.values)][:1]])
    nearest = rivals[np.argmax(values[rivals] + residuals[rivals])]
    following = float(values[nearest]), 2 * float(residuals[nearest])
    steps = found.steps + run.steps
    return Leading(values[order], residuals[order], found.vectors, *following, steps), order


def _may_hide_copies(values: Array, residuals: Array) -> bool:
    """Whether as many eigenvalues coincide as one block can find, so that there may be more."""
    last = _BLOCK - 1
    blur = 10 * (residuals[last:] + residuals[:-last]) + TIE * values[last:]
    return bool((values[:-last] - values[last:] <= blur).any())


def leading_pairs(
    apply: BlockMap,
    diagonal: Array,
    cut: Cut,
    expected: int,
    tolerance: float,
    max_steps: int,
    device: Device | None = None,
) -> Leading:
    """The pairs within the cut, until their `angle` is within the tolerance or can fall no more.

    `expected` forecasts their number. The result depends on no seed, beyond the tolerance.
    The basis is kept on the `device`, if there is one, and the vectors return to the host.
    """
    rng, size = np.random.default_rng(0), len(diagonal)
    noise = _NULL * float(np.median(diagonal[diagonal > 0])) if diagonal.any() else 0.0
    found = Leading(np.empty(0), np.empty(0), to_device(np.empty((0, size)), device), 0.0, 0.0, 0)
    while True:
        run = _Run(apply, found.vectors, rng)
        floored = Cut(cut.count, max(cut.threshold, noise))
        best, order, again = _converge(run, found, floored, expected, tolerance, max_steps)
        fresh = order >= len(found.values)
        if fresh.all():
            vectors = run.ritz_vectors(len(order), run.room(len(order)))
        else:
            new = run.ritz_vectors(fresh.sum(), run.room(fresh.sum()))
            vectors = np.vstack([found.vectors, new])[order]
        if not again:
            best = replace(best, vectors=to_host(vectors))
            is_last = best.next_value <= noise
            return replace(best, next_value=0.0, next_residual=0.0) if is_last else best
        found = replace(best, vectors=vectors, next_value=0.0, next_residual=0.0)
        noise = max(noise, ROUNDING_SQUARED * run.values[0] ** 2 / best.values[-1])
        expected = max(expected - len(order), _BLOCK)


def _converge(
    run: _Run, found: Leading, cut: Cut, count: int, tolerance: float, max_steps: int
) -> tuple[Leading, Array, bool]:
    """Cycle the run. Returns `_merged`, and whether another run must look for further pairs."""
    size, locked = run.basis.shape[1], len(found.values)
    while True:
        rows = min(2 * count + _SPARE_ROWS, _most_rows(size), (size - locked) // 2)
        rows = max(rows, len(run.basis))
        run.cycle(min(count + (rows - count) // 4, rows - 2 * _BLOCK), rows)
        limit = RESOLVED_EIGENVALUE * run.values[0]
        best, order = _merged(found, run, Cut(cut.count, max(cut.threshold, limit)))
        own = int(np.count_nonzero(order >= locked))
        count = max(count, own)
        above = int(np.count_nonzero(run.values[:own] > (1 + TIE) * best.next_value))
        is_graded = len(order) < cut.count and limit > cut.threshold
        again = is_graded or _may_hide_copies(run.values[:above], run.residuals[:above])
        if found.steps + run.steps >= max_steps:
            return best, order, False
        if run.residuals[: own + (not again)].max() <= _LEAST_RESIDUAL * run.values[0]:
            return best, order, again
        # The next eigenvalue must be clear of the threshold, or of a cut halfway to the last.
        bound = cut.threshold
        if len(order) == cut.count:
            bound = max(bound, np.sqrt(best.values[-1] * max(best.next_value, 0)))
        is_accurate = not own or best.angle(len(order)) <= tolerance
        if not again and is_accurate and best.next_bound <= bound:
            return best, order, False
