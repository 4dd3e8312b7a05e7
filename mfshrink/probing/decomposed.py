"""tr f(A) from the whole matrix: exact but for rounding, and found on the matrix's own device."""

from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.linalg

from mfshrink._arrays import EPS, column_products
from mfshrink._devices.block import device_of, to_host
from mfshrink._types import Array
from mfshrink.linalg.integrand import Integrand
from mfshrink.probing.groups import Groups

_MOST_LOST = 1e-2  # of a pivot, or else the matrix may be singular


def has_factor_route(integrand: Integrand, groups: Groups | None, is_on_host: bool) -> bool:
    """Whether a Cholesky factor gives the trace, if A has one."""
    return (integrand.is_log and groups is None) or (integrand.is_reciprocal and is_on_host)


def decomposed_trace(
    matrix: Array, integrand: Integrand, groups: Groups | None
) -> tuple[Array, Array]:
    """The trace, or that of each group, and how far rounding may have moved it."""
    if not np.isfinite(matrix).all():
        raise ValueError("the operator returned NaN or infinity for a finite input")
    if has_factor_route(integrand, groups, device_of(matrix) is None) and (
        found := _by_cholesky(matrix, integrand, groups)
    ):
        return found
    if groups is None:
        nodes, weights = to_host(np.linalg.eigvalsh(matrix)), np.ones((1, len(matrix)))
    else:
        nodes, vectors = np.linalg.eigh(matrix)
        nodes, weights = to_host(nodes), groups.sums(vectors, vectors)
    values, typical = integrand(nodes), scipy.linalg.norm(nodes) / len(nodes) ** 0.5
    error = integrand.accuracy * typical + 8 * EPS * np.abs(nodes).max()
    return weights @ values, weights @ (integrand.blur(nodes, error) + 8 * EPS * np.abs(values))


def _by_cholesky(
    matrix: Array, integrand: Integrand, groups: Groups | None
) -> tuple[Array, Array] | None:
    """Unlike eigenvalues, a factor loses nothing to a bad scaling of the rows and columns."""
    factorise: Callable[[Array], Array] = np.linalg.cholesky
    if device_of(matrix) is None:
        factorise = partial(scipy.linalg.cholesky, lower=True, check_finite=False)
    try:
        factor = factorise(matrix.T)
    except (np.linalg.LinAlgError, RuntimeError):  # the second is PyTorch's
        return None
    pivots = to_host(factor.diagonal()) ** 2
    if not (pivots > 0).all():
        return None
    if integrand.is_log:
        inverses = 1 / pivots
    else:
        factor = scipy.linalg.lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
        inverses = column_products(factor, factor)
    # Each has lost the digits by which it is at odds with its diagonal entry.
    error = len(pivots) * EPS + len(pivots) ** 0.5 * integrand.accuracy
    lost = error * to_host(matrix.diagonal()) * inverses
    if not lost.max() < _MOST_LOST:
        return None
    if integrand.is_log:
        terms = np.log(pivots)
        return terms.sum(keepdims=True), lost.sum() + 8 * EPS * np.abs(terms).sum()
    values = inverses.sum(keepdims=True) if groups is None else groups.indicator @ inverses
    return values, values * np.linalg.norm(lost)
