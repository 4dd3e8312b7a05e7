"""f(M) b for a symmetric M, from one Lanczos run that serves any number of functions.

After m steps the error is ``beta_m h(M) v``, where v is the next basis vector and h is the divided
difference of f at the Ritz values and one more point (Chen, Greenbaum, Musco and Musco, 2022). The
largest h over the spectrum bounds it, and needs no orthogonality of the basis.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mfshrink._arrays import spans
from mfshrink._types import Array, BlockMap
from mfshrink.linalg.lanczos import Lanczos
from mfshrink.linalg.report import SolveReport, StopReason

MAX_BASIS_BYTES = 2**29  # a longer basis is not kept, but made a second time
MAX_DEGREE = 5000
_COLUMNS = 8
_GROUP_BYTES = 2**23
# An answer this far below the largest that b could give is only wanted to that absolute accuracy.
_NEGLIGIBLE = 1e-7


@dataclass(frozen=True)
class Functions:
    """Some functions of the eigenvalues of M.

    Attributes
    ----------
    values
        Maps m eigenvalues to an array of shape (functions, m).
    points
        Eigenvalues that M may have, close enough together to show the shape of each function.
    norm_powers
        The error is measured in the norms ``|M^power x|``.
    """

    values: Callable[[Array], Array]
    points: Array
    norm_powers: tuple[float, ...]

    def _weighted(self, at: Array, values: Array) -> Array:
        return np.abs(at) ** np.reshape(self.norm_powers, (-1, 1, 1)) * values

    def on_basis(self, run: Lanczos, column: int) -> tuple[Array, float]:
        """A column's answers as (functions, degree) weights on its basis, and the worst error."""
        nodes, vectors = run.ritz(column)
        at_nodes, reach = self.values(nodes), np.abs(nodes).max()
        points, spread = self.points, 1.001 * np.linspace(nodes[0], nodes[-1], 16)
        margin = 1e-2 * np.ptp(points)  # the spectrum may reach further than was foreseen
        points = np.append(points, spread[(spread < -margin) | (spread > points.max() + margin)])
        distances = nodes[:, None] - points
        apart = (np.abs(distances) > 1e-7 * np.abs(points) + 1e-15 * reach).all(axis=0)
        at_points = self.values(points[apart])
        pulls = (vectors[0] * vectors[-1])[:, None] / distances[:, apart]
        missed = run.tridiagonal(column)[1][-1] * (at_nodes @ pulls - at_points * pulls.sum(axis=0))
        errors, largest = (
            np.abs(self._weighted(points[apart], rows)).max(axis=-1) for rows in (missed, at_points)
        )
        amounts = at_nodes * vectors[0]
        sizes = self._weighted(nodes, amounts) / np.maximum(largest, 1e-300)[..., None]
        sizes = np.maximum(np.linalg.norm(sizes, axis=-1), _NEGLIGIBLE) * largest
        weights = np.zeros((len(amounts), run.degree))
        weights[:, : len(nodes)] = run.norms[column] * (amounts @ vectors.T)
        return weights, float((errors / np.maximum(sizes, 1e-300)).max())


def function_times(
    apply: BlockMap, block: Array, functions: Functions, rtol: float, max_iter: int | None
) -> tuple[Array, SolveReport]:
    """Each function of M times the block: shape (functions, size, columns)."""
    limit = MAX_DEGREE if max_iter is None else max(1, max_iter)
    parts = [
        _run(apply, np.ascontiguousarray(block[:, columns]), functions, rtol, limit)
        for columns in spans(block.shape[1], _COLUMNS)
    ]
    answers, reports = zip(*parts, strict=True)
    return np.concatenate(answers, axis=-1), SolveReport.worst(reports)


def _run(
    apply: BlockMap, block: Array, functions: Functions, rtol: float, limit: int
) -> tuple[Array, SolveReport]:
    run, basis = Lanczos(apply, block), []
    columns, room = range(block.shape[1]), MAX_BASIS_BYTES // block.nbytes
    degree, last, worst = min(2, limit), (0, np.inf), 0
    while True:
        while run.degree < degree and not (run.degree and run.exhausted.all()):
            basis.append(run.step())
            if run.degree > room:
                basis.clear()
        # Each look costs an eigendecomposition, so the slowest column is tried first.
        found = {worst: functions.on_basis(run, worst)}
        if found[worst][1] <= rtol or run.degree >= limit:
            found |= {c: functions.on_basis(run, c) for c in columns if c != worst}
        worst = max(found, key=lambda column: found[column][1])
        error = found[worst][1]
        if error <= rtol or run.degree >= limit:
            break
        degree, last = min(limit, _next_look(last, (degree, error), rtol)), (degree, error)
    weights = np.stack([found[column][0] for column in columns])
    again = Lanczos(apply, block)
    answers = _combined(weights, iter(basis).__next__ if basis else again.step, block)
    reason = StopReason.ESTIMATED if error <= rtol else StopReason.MAX_ITER
    return answers, SolveReport(run.degree, error, reason)


def _next_look(last: tuple[int, float], now: tuple[int, float], rtol: float) -> int:
    """The degree at which the error would reach rtol if it fell as it has lately, or sooner."""
    degree, error = now
    steps = degree / 2
    if error < last[1] < np.inf:
        steps = min(
            steps, 0.9 * (degree - last[0]) * np.log(error / rtol) / np.log(last[1] / error)
        )
    return degree + max(1, degree // 24, int(steps))


def _combined(weights: Array, next_vectors: Callable[[], Array], like: Array) -> Array:
    """Sum the basis with weights of shape (columns, functions, degree), a few steps at a time."""
    total = np.zeros((like.shape[1], weights.shape[1], len(like)))
    for steps in spans(weights.shape[2], max(weights.shape[1], _GROUP_BYTES // like.nbytes)):
        total += weights[:, :, steps] @ np.stack(
            [next_vectors().T for _ in range(steps.start, steps.stop)], axis=1
        )
    return np.ascontiguousarray(total.transpose(1, 2, 0))
