"""f(M) b for a symmetric M, from one Lanczos run that serves any number of functions.

After m steps the error is ``beta_m h(M) v``, where v is the next basis vector and h is the divided
difference of f at the Ritz values and one more point (Chen, Greenbaum, Musco and Musco, 2022). The
largest h over the spectrum bounds it, and needs no orthogonality of the basis.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mfshrink._arrays import contiguous, spans
from mfshrink._devices.block import moved_like, to_device
from mfshrink._devices.device import Device
from mfshrink._types import Array, BlockMap
from mfshrink.linalg.lanczos import MAX_DEGREE, Lanczos
from mfshrink.linalg.limits import MAX_BASIS_BYTES
from mfshrink.linalg.report import SolveReport, StopReason

_COLUMNS = 8
# An answer this far below the largest that b could give is only wanted to that absolute accuracy.
_LEAST_ANSWER = 1e-7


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
        sizes = np.maximum(np.linalg.norm(sizes, axis=-1), _LEAST_ANSWER) * largest
        weights = np.zeros((len(amounts), run.degree))
        weights[:, : len(nodes)] = run.norms[column] * (amounts @ vectors.T)
        return weights, float((errors / np.maximum(sizes, 1e-300)).max())


def function_times(
    apply: BlockMap,
    block: Array,
    functions: Functions,
    rtol: float,
    max_iter: int | None,
    device: Device | None = None,
) -> tuple[Array, SolveReport]:
    """Each function of M times the block: shape (functions, size, columns).

    The run is on the `device`, if there is one, and the answers return to where the block is.
    """
    limit = MAX_DEGREE if max_iter is None else max(1, max_iter)
    placed = to_device(block, device)
    parts = [
        _run(apply, contiguous(placed[:, columns]), functions, rtol, limit)
        for columns in spans(block.shape[1], _COLUMNS)
    ]
    answers, reports = zip(*parts, strict=True)
    return moved_like(np.concatenate(answers, axis=-1), block), SolveReport.worst(reports)


def _run(
    apply: BlockMap, block: Array, functions: Functions, rtol: float, limit: int
) -> tuple[Array, SolveReport]:
    run, columns = Lanczos(apply, block, MAX_BASIS_BYTES // block.nbytes), range(block.shape[1])
    found, worst = dict[int, tuple[Array, float]](), 0

    def excess() -> float:
        nonlocal found, worst
        # Each look costs an eigendecomposition, so the slowest column is tried first.
        found = {worst: functions.on_basis(run, worst)}
        if found[worst][1] <= rtol or run.degree >= limit:
            found |= {c: functions.on_basis(run, c) for c in columns if c != worst}
        worst = max(found, key=lambda column: found[column][1])
        return found[worst][1] / rtol

    reason = StopReason.ESTIMATED if run.converge(excess, limit) else StopReason.MAX_ITER
    answers = run.combined(np.stack([found[column][0] for column in columns]))
    return contiguous(answers), SolveReport(run.degree, found[worst][1], reason)
