"""Solutions of (G + lam I) x = b at many lam, from one Lanczos run.

A shift leaves the Krylov space unchanged, so the run for the smallest lam serves all the others.
It allows no preconditioner.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from scipy.linalg import solve_banded

from mfshrink._arrays import spans
from mfshrink._types import Array, BlockMap
from mfshrink.linalg.lanczos import Lanczos
from mfshrink.linalg.limits import MAX_BASIS_BYTES

_STEPS_PER_LOOK = 6
_SLAB_STEPS = 64

# From lam, |b - Ax|^2, b'x and |x|^2 to the error as a multiple of what is allowed.
Excess = Callable[[float, Array, Array, Array], Array]


def _coordinates(run: Lanczos, column: int, lam: float) -> tuple[Array, float]:
    """One solution in the run's basis, and the length of its residual."""
    diagonal, coupling = run.tridiagonal(column)
    first = run.norms[column] * np.eye(len(diagonal), 1)[:, 0]
    found = solve_banded((1, 1), [np.roll(coupling, 1), diagonal + lam, coupling], first)
    return np.pad(found, (0, run.degree - len(found))), coupling[-1] * found[-1]


def _is_enough(run: Lanczos, lam: float, excess: Excess) -> bool:
    pairs = [_coordinates(run, column, lam) for column in range(len(run.norms))]
    found, residuals = map(np.array, zip(*pairs, strict=True))
    return bool(excess(lam, residuals**2, run.norms * found[:, 0], (found**2).sum(1)).max() <= 1)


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
    run, slabs = Lanczos(gram, rhs), []
    with context:
        for step in range(room):
            if step % _SLAB_STEPS == 0:
                slabs.append(np.empty((rhs.shape[1], _SLAB_STEPS, len(rhs))))
            slabs[-1][:, step % _SLAB_STEPS] = run.step().T
            if (step + 1) % _STEPS_PER_LOOK == 0 and _is_enough(run, lams.min(), excess):
                break
    columns = range(rhs.shape[1])
    weights = np.array([[_coordinates(run, column, lam)[0] for lam in lams] for column in columns])
    solutions = np.zeros((len(columns), len(lams), len(rhs)))
    for slab, steps in zip(slabs, spans(run.degree, _SLAB_STEPS), strict=True):
        solutions += weights[:, :, steps] @ slab[:, : steps.stop - steps.start]
    return solutions.T
