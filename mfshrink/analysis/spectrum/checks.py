"""Whether N exists for an operator: it must be symmetric, with eigenvalues in [0, 1]."""

from functools import partial

import numpy as np
import scipy.linalg

from mfshrink._arrays import EPS, spans
from mfshrink._blocks import unit_block
from mfshrink._devices.block import to_host
from mfshrink._types import Array
from mfshrink.analysis.spectrum.distribution import UNIT_SLACK
from mfshrink.linalg.lanczos import Lanczos
from mfshrink.operators.base import BlockOperator, Symmetric, whitening
from mfshrink.parallel.runner import map_blocks
from mfshrink.probing.probes import CHECK_STREAM, ProbeOptions, Probes
from mfshrink.probing.routes import MOST_ASYMMETRY, Measurable, SpectralForm, asymmetry

# These steps find one eigenvalue of 1.01 above a million that fill [0, 1].
_RANGE_STEPS = 40
_DENSE_BLOCK = 128


def symmetric_form(smoother: Measurable) -> BlockOperator:
    """The operator with any weights taken out. Unless it says so, it may yet not be symmetric."""
    if smoother.self_adjoint and smoother.weights is not None:
        return Symmetric(
            smoother.shape[0], whitening(smoother.apply, np.sqrt(smoother.weights)), smoother.device
        )
    return smoother


def _refuse_asymmetry(share: float) -> None:
    if share > MOST_ASYMMETRY:
        raise ValueError(
            f"A is not symmetric (A - A' is about {share:.2g} of its size), so N is not "
            "defined: pass symmetrize(A, method), or use trace(A) for the degrees of freedom"
        )


def check_symmetry(operator: BlockOperator, seed: int) -> None:
    """Compare x'Ay with y'Ax for three pairs of random vectors."""
    _refuse_asymmetry(asymmetry(operator, seed))


def check_range(least: float, greatest: float) -> None:
    """Refuse eigenvalues that lie outside [0, 1] by more than rounding or a solver's error."""
    if least < -UNIT_SLACK or greatest > 1 + UNIT_SLACK:
        found = f"{greatest:.6g} or more" if greatest - 1 > -least else f"{least:.6g} or less"
        raise ValueError(
            f"A has an eigenvalue of {found}, outside [0, 1], so N has no proper distribution: "
            "rescale A, pass its eigenvalues to Spectrum.from_eigenvalues for the signed one, or "
            "use trace(A, power=(1, 2)) for the moments"
        )


def check_extremes(operator: BlockOperator, seed: int) -> None:
    """Look for eigenvalues outside [0, 1] with a short Lanczos run."""
    run = Lanczos(
        operator.apply, Probes(seed, 0, 1, operator.device).normals(operator.shape[0], CHECK_STREAM)
    )
    # Past a near-breakdown the recurrence would explore only the operator's own noise.
    noise = UNIT_SLACK / np.sqrt(operator.shape[0])
    run.converge(lambda: run.tridiagonal(0)[1][-1] / noise, _RANGE_STEPS, first=1, growth=1)
    nodes = run.ritz(0)[0]
    check_range(nodes[0], nodes[-1])


def _rows(operator: BlockOperator, rows: slice) -> Array:
    return to_host(operator.apply(unit_block(operator.shape[0], rows, operator.device))).T


def dense_eigenvalues(operator: BlockOperator, owner: Measurable, options: ProbeOptions) -> Array:
    """All the eigenvalues, from the operator's matrix."""
    size = operator.shape[0]
    matrix, groups = np.empty((size, size)), spans(size, _DENSE_BLOCK)
    sharing = len(groups), options.client, owner.concurrent
    for rows, part in zip(
        groups, map_blocks(partial(_rows, operator), groups, *sharing), strict=True
    ):
        matrix[rows] = part
    if not operator.symmetric:
        _refuse_asymmetry(float(np.linalg.norm(matrix - matrix.T) / (np.linalg.norm(matrix) or 1)))
    return scipy.linalg.eigvalsh(matrix.T, overwrite_a=True, check_finite=False)


def as_chances(values: Array, form: SpectralForm, accuracy: float, *, signed: bool) -> Array:
    """The smoother's eigenvalues from its form's. Unless `signed` they must lie in [0, 1]."""
    noise = max(accuracy, 8 * np.sqrt(values.size) * EPS)
    values = np.where(np.abs(values) <= min(noise, 1e-12) * np.abs(values).max(), 0.0, values)
    if form.filter is not None:
        check_range(values.min() / max(values.max(), 1.0), 0.0)
        values = form.filter(np.maximum(values, 0))
    if not signed:
        check_range(values.min(), values.max())
    if not signed or (values.min() >= -10 * noise and values.max() <= 1 + 10 * noise):
        values = np.clip(values, 0, 1)
    values = np.where(np.abs(values - 1) <= min(noise, 1e-12), 1.0, values)
    return np.append(values, np.ones(form.n_unit))
