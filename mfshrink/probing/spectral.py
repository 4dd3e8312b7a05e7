"""Reading a request for tr f(A), and what can be known of it before any probe."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import scipy.sparse as sp

from mfshrink._arrays import scale_by
from mfshrink._checks import check_number, finite_array, first_position, real_array
from mfshrink._devices.block import as_block, downloaded, to_device, to_host
from mfshrink._devices.device import Device
from mfshrink._types import Array
from mfshrink.errors import ConvergenceError
from mfshrink.estimate import Estimate
from mfshrink.linalg.cg import NotPositiveDefinite
from mfshrink.linalg.integrand import Integrand
from mfshrink.linalg.limits import ROUNDING
from mfshrink.operators.base import BlockOperator, StoredOperator, Symmetric, between, whitening
from mfshrink.probing.entries import Entries
from mfshrink.probing.functions import Task, function_trace
from mfshrink.probing.groups import Groups
from mfshrink.probing.loop import finished
from mfshrink.probing.probes import CHECK_STREAM, ProbeOptions, Probes
from mfshrink.probing.routes import (
    MOST_ASYMMETRY,
    Measurable,
    Opaque,
    TraceRequest,
    as_measurable,
    asymmetry,
)

_SAMPLE = np.append(np.geomspace(1e-12, 1e12, 25), -1.0)
_PRECONDITIONER_SHARE = 0.7  # of the tolerance: with a good one, the rest has little variance
# Scaling a diagonal of less spread saves a logarithm less than its two passes cost. The reciprocal
# would also lose its bounds and its control variate.
_EVEN_FOR_LOG, _EVEN_FOR_RECIPROCAL = 4, 32


def _on_host(function: Any, nodes: Array) -> Array:
    values = real_array(function(nodes.copy()), "the values of function")
    if values.shape != nodes.shape:
        raise ValueError(f"function must map each eigenvalue to a number, not to {values.shape}")
    return values


def _on_device(function: Any, device: Device, nodes: Array) -> Array:
    return to_host(as_block(function(device.upload(nodes)), "the values of function"))


def read_function(function: Any, device: Device | None) -> Callable[[Array], Array]:
    """As a function of NumPy's arrays. The user's may be written for the operator's kind."""
    if not callable(function):
        raise TypeError(f"function must be callable, such as numpy.log, not {function!r}")
    try:
        with np.errstate(all="ignore"):
            function(np.ones(2))
    except (TypeError, AttributeError) as error:
        if device is None:
            raise TypeError(f"function must take an array of eigenvalues: {error}") from None
        return partial(_on_device, function, device)
    return partial(_on_host, function)


def _is_same(function: Callable[[Array], Array], known: Callable[[Array], Array]) -> bool:
    with np.errstate(all="ignore"):
        return np.allclose(function(_SAMPLE), known(_SAMPLE), 1e-14, 0, equal_nan=True)


def spectral_trace(
    operator: Measurable,
    function: Callable[[Array], Array],
    preconditioner: Any,
    groups: Groups | None,
    request: TraceRequest,
    options: ProbeOptions,
    n_probes: int | None = None,
    plain: bool = False,
) -> Estimate:
    """tr f(A): one entry, or one for each group."""
    is_log = _is_same(function, np.log)
    is_determinant, is_reciprocal = is_log and groups is None, _is_same(function, np.reciprocal)
    integrand = Integrand(function, is_log, is_reciprocal, operator.accuracy)
    if preconditioner is not None and not (is_determinant or is_reciprocal):
        raise ValueError(
            "preconditioner can help only the reciprocal, and the logarithm without groups: "
            "no other function of A follows from the preconditioned matrix"
        )
    if not plain and groups is None and (known := operator.eigenvalues()) is not None:
        values = np.ravel(known.values)
        counts = np.ones(len(values)) if known.counts is None else np.ravel(known.counts)
        values, counts = np.append(values, 0), np.append(counts, operator.shape[0] - counts.sum())
        # These are exact, however small.
        shares = integrand.unchecked(values[counts > 0])
        shares = shares if np.isfinite(shares).all() else integrand(values[counts > 0])
        return Estimate.exact(np.array([counts[counts > 0] @ shares]))
    entries, stored = None, operator.stored
    if stored is not None:
        if sp.issparse(stored.matrix) and stored.matrix.format == "csc":  # products go by rows
            operator = Opaque(stored := StoredOperator(stored.matrix.T))
        most = (
            _EVEN_FOR_RECIPROCAL if is_reciprocal else _EVEN_FOR_LOG if is_determinant else np.inf
        )
        entries = Entries(stored, most)
    integrand = replace(integrand, accuracy=_symmetric_to(operator, "A", entries))
    roots = None if operator.weights is None else np.sqrt(operator.weights)
    apply = whitening(operator.apply, roots) if entries is None else entries.product
    task = Task(operator, apply, integrand, request, groups, entries)
    if is_log and not (entries and entries.is_definite):
        _refuse_laplacian(task)
        if stored is not None:
            _positive(stored.diagonal, "A")
    inverse, log_inverse = _read_preconditioner(preconditioner, operator)
    if is_determinant and inverse is not None and (own := _as_diagonal(inverse)) is not None:
        inverse, task = None, task if entries and not plain else task.scaled(own)
    if inverse is None:
        return function_trace(task, options, n_probes, plain)
    product = inverse.anywhere
    if not is_log:
        return function_trace(replace(task, precondition=product), options, n_probes, plain)
    if (scaling := None if stored is None else 1 / stored.diagonal) is not None:
        task, product = task.scaled(scaling), between(1 / np.sqrt(scaling), product)
    task = replace(task, precondition=product)
    measure = partial(function_trace, options=options, n_probes=n_probes, plain=plain)
    if log_inverse is not None:
        return measure(replace(task, offset=-log_inverse))
    # Scaling leaves the spectrum of AM alone, and gives M the conditioning of the scaled A.
    shift = task.offset
    if scaling is None or inverse.stored is not None or inverse.eigenvalues() is not None:
        shift = 0.0
    else:
        inverse = Opaque(Symmetric(task.size, product, operator.device))
    apart = replace(options, seed=options.seed + 1)

    def of_inverse(request: TraceRequest) -> Estimate:
        return spectral_trace(inverse, np.log, None, None, request, apart, n_probes, plain)

    return _less_inverse(task, measure, of_inverse, shift)


def _inner(of_inverse: Callable[[TraceRequest], Estimate], request: TraceRequest) -> Estimate:
    try:
        return of_inverse(request)
    except ConvergenceError as error:  # whose estimate is not of A
        raise ConvergenceError(f"for the log determinant of the preconditioner, {error}") from None
    except NotPositiveDefinite:
        raise NotPositiveDefinite("preconditioner must be positive definite") from None


def _less_inverse(
    task: Task,
    measure: Callable[[Task], Estimate],
    of_inverse: Callable[[TraceRequest], Estimate],
    shift: float,
) -> Estimate:
    """``log det AM - log det M``, where `of_inverse` measures the second plus `shift`."""
    request, share = task.request, _PRECONDITIONER_SHARE

    def part(share: float) -> TraceRequest:
        return replace(request, rtol=share * request.rtol, atol=share * request.atol)

    first = _inner(of_inverse, part(share))
    rest = replace(task, request=part(1 - share), offset=shift - first.value[0])

    def whole(found: Estimate) -> Estimate:
        allowed, own = share * max(request.atol, request.rtol * abs(found.value[0])), first
        if first.n_probes and first.half_width[0] > allowed:  # the two nearly cancel
            own = _inner(of_inverse, replace(request, rtol=0.0, atol=allowed))
        value, reach = found.value + first.value - own.value, found.half_width + own.half_width
        stderr = np.hypot(found.stderr, own.stderr)
        return replace(found, value=value, stderr=stderr, interval=(value - reach, value + reach))

    return finished(lambda: measure(rest), whole)


def _refuse_laplacian(task: Task) -> None:
    """The commonest null vector is constant, and probes would not find it among many others."""
    ones = to_device(np.ones((task.size, 1)), task.owner.device)
    image = np.abs(task.apply(ones))
    if task.entries is not None:
        sizes = np.abs(task.entries.operator.diagonal)[:, None]
    else:
        sizes = np.abs(task.apply(Probes(0, 0, 1, task.owner.device).signs(task.size))).mean()
    if (image <= ROUNDING * sizes).all():
        raise NotPositiveDefinite(
            "a log determinant needs a positive definite matrix, but this one has an eigenvalue of "
            "0, since its rows sum to 0: add a multiple of the identity"
        )


def _positive(diagonal: Array, name: str) -> Array:
    if not diagonal.min() > 0:
        where = first_position(~(diagonal > 0))
        raise NotPositiveDefinite(
            f"{name} must be positive definite, but its diagonal entry {where} is {diagonal[where]}"
        )
    return diagonal


def _symmetric_to(operator: Measurable, name: str, entries: Entries | None = None) -> float:
    """The error of its products as those of a symmetric operator. Too large a one is refused."""
    if operator.self_adjoint or (entries and entries.is_symmetric):
        return operator.accuracy
    tested: BlockOperator = operator
    if entries and entries.scaling is not None:  # or else the largest rows would hide the others
        product = between(np.sqrt(entries.scaling), operator.apply)
        tested = Symmetric(entries.size, product, operator.device)
    if (share := asymmetry(tested)) > max(MOST_ASYMMETRY, 10 * operator.accuracy):
        raise ValueError(
            f"{name} must be symmetric, but {name} - {name}' is about {share:.2g} of its size: "
            f"for log|det {name}|, halve the log determinant of {name}'{name}"
        )
    return max(operator.accuracy, share if share > ROUNDING else 0.0)


class _Diagonal(BlockOperator):
    symmetric = True

    def __init__(self, entries: Array) -> None:
        super().__init__((len(entries),) * 2)
        self.entries = entries

    def apply(self, block: Array) -> Array:
        return scale_by(block, self.entries)


def _read_preconditioner(given: Any, operator: Measurable) -> tuple[Any, float | None]:
    """An approximate inverse, and its log determinant if that was given with it."""
    if given is None:
        return None, None
    known = None
    if isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], Real):
        given, known = given[0], check_number(given[1], "its log determinant", strict=True)
    if len(getattr(given, "shape", ())) == 1:
        entries = finite_array(downloaded(given, "preconditioner"), "preconditioner").copy()
        given = _Diagonal(_positive(entries, "preconditioner"))
    inverse = as_measurable(given, "preconditioner")
    if inverse.shape != operator.shape:
        raise ValueError(f"preconditioner must have shape {operator.shape}, not {inverse.shape}")
    _symmetric_to(inverse, "preconditioner")
    return inverse, known


def _as_diagonal(inverse: Measurable) -> Array | None:
    """Its entries, if two probes show it to be diagonal. Its determinant is then known."""
    vectors = 2 + Probes(0, 0, 2).normals(inverse.shape[0], CHECK_STREAM) ** 2
    ratios = inverse.apply(vectors) / vectors
    is_diagonal = np.allclose(
        ratios[:, 0], ratios[:, 1], rtol=1e-12 + 10 * inverse.accuracy, atol=0
    )
    return _positive(ratios[:, 0].copy(), "preconditioner") if is_diagonal else None
