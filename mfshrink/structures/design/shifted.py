"""Solutions of (G + lam I) x = b at many lam, from one Lanczos run.

A shift leaves the Krylov space unchanged, so the run for the smallest lam serves all the others.
It allows no preconditioner.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from scipy.linalg import solve_banded

from mfshrink._types import Array, BlockMap
from mfshrink.linalg.lanczos import Lanczos
from mfshrink.linalg.limits import MAX_BASIS_BYTES

# From lam, |b - Ax|^2, b'x and |x|^2 to the error as a multiple of what is allowed.
Excess = Callable[[float, Array, Array, Array], Array]


def _coordinates(run: Lanczos, column: int, lam: float) -> tuple[Array, float]:
    """One solution in the run's basis, and the length of its residual."""
    diagonal, coupling = run.tridiagonal(column)
    first = run.norms[column] * np.eye(len(diagonal), 1)[:, 0]
    found = solve_banded((1, 1), [np.roll(coupling, 1), diagonal + lam, coupling], first)
    return np.pad(found, (0, run.degree - len(found))), coupling[-1] * found[-1]


def _worst(run: Lanczos, lam: float, excess: Excess) -> float:
    pairs = [_coordinates(run, column, lam) for column in range(len(run.norms))]
    found, residuals = map(np.array, zip(*pairs, strict=True))
    return float(excess(lam, residuals**2, run.norms * found[:, 0], (found**2).sum(1)).max())


def shifted_solutions(
    gram: BlockMap,
    rhs: Array,
    lams: Array,
    excess: Excess,
    max_steps: int,
    context: AbstractContextManager[Any],
) -> Array:
    """Unchecked solutions of shape (size, lams, columns); rough ones if the basis fills up.

    The iteration runs inside `context`.
    """
    room = max(1, min(max_steps, MAX_BASIS_BYTES // rhs.nbytes))
    run = Lanczos(gram, rhs, keep=room)
    with context:
        run.converge(lambda: _worst(run, lams.min(), excess), room, first=6)
    columns = range(rhs.shape[1])
    weights = np.array([[_coordinates(run, column, lam)[0] for lam in lams] for column in columns])
    return run.combined(weights).transpose(1, 0, 2)
