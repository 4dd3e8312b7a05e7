"""The distribution of a smoother's model size N, by the cheapest route that is accurate enough."""

from dataclasses import replace
from typing import Any

import numpy as np

from mfshrink._checks import check_choice, check_integer, check_number
from mfshrink.analysis.distribution import UNIT_SLACK, Spectrum, exact_spectrum
from mfshrink.analysis.spectrum_checks import check_extremes, check_symmetry, dense_eigenvalues
from mfshrink.analysis.spectrum_inversion import by_inversion
from mfshrink.analysis.spectrum_lanczos import Job, by_lanczos
from mfshrink.analysis.spectrum_normal import (
    by_traces,
    has_own_sampler,
    normal_error,
    normal_spectrum,
)
from mfshrink.errors import ConvergenceError
from mfshrink.probing.probes import ProbeOptions
from mfshrink.probing.routes import Eigenvalues, Measurable, SpectralForm, as_measurable

__all__ = ["Spectrum", "spectrum"]

# The operator's matrix is decomposed always, if that saves products, and on request.
_ALWAYS_DENSE, _CHEAP_DENSE, _LARGEST_DENSE = 300, 4000, 10_000
# Up to this size a generating function is inverted to full accuracy even if the Normal would do.
_ALWAYS_INVERT = 100_000


def spectrum(
    A: Any,
    *,
    tol: float = 0.05,
    n_unit: int = 0,
    method: str = "auto",
    rng: Any = None,
    max_probes: int | None = None,
    client: Any = None,
    progress: bool | None = None,
) -> Spectrum:
    """The distribution of the model size N, whose mean is the degrees of freedom tr A.

    N is a sum of independent Bernoulli variables, one for each eigenvalue of A (Keith Knight,
    "Shrinkage estimation, model averaging, and degrees of freedom").

    Parameters
    ----------
    A
        A smoother, or any symmetric matrix or LinearOperator with eigenvalues in [0, 1].
    tol
        The total variation distance allowed: no event's probability is further out than this,
        with 95% confidence if probes are drawn. Their number grows as ``1 / tol**2``.
    n_unit
        How many eigenvalues are known to be exactly 1. Our smoothers know their own.
    method
        ``"auto"`` takes the cheapest route that meets `tol`. ``"exact"`` uses eigenvalues or a
        generating function, and failing those decomposes A (up to 10,000 rows). ``"lanczos"``
        uses products only. ``"normal"`` and ``"poisson"`` give those approximations however far
        off they are, and report that distance in `error`.
    rng, max_probes, client, progress
        As in `trace`.

    Raises
    ------
    ValueError
        If A is not symmetric, or has eigenvalues outside [0, 1]. A smoother of ours with known
        eigenvalues gets the signed distribution instead.
    ConvergenceError
        If `tol` is missed. Its `result` is the best distribution.

    Examples
    --------
    >>> import mfshrink as mf
    >>> N = mf.spectrum(mf.Circulant(200).smoother(1600))
    >>> round(N.mean(), 3), round(float(N.pmf(11)), 3)
    (11.215, 0.237)
    """
    operator = as_measurable(A)
    tol = check_number(tol, "tol", 0, 1, strict=True)
    n_unit = check_integer(n_unit, "n_unit", 0, operator.shape[0])
    check_choice(method, "method", ("auto", "exact", "lanczos", "normal", "poisson"))
    options = ProbeOptions.read(rng, max_probes, client, progress)
    approximate = method in ("normal", "poisson")
    route = "auto" if approximate else method
    found = _measure(operator, operator is A, route, n_unit, tol, options)
    if found.mean() < n_unit * (1 - UNIT_SLACK) - 3 * found.error * (1 + abs(found.var())) ** 0.5:
        raise ValueError(f"n_unit is {n_unit}, but the eigenvalues sum to only {found.mean():.6g}")
    if approximate:
        return found if found.method == method else found.approximated(method)
    if found.error > tol:
        cause = "the signed probabilities cancel" if found.signed else "of rounding"
        raise ConvergenceError(
            f"the distribution of N is only within {found.error:.2g}, not tol={tol:g}, because "
            f"{cause}: raise tol, or use trace(A, power=(1, 2)) for the moments",
            found,
        )
    return found


def _measure(
    operator: Measurable, ours: bool, method: str, n_unit: int, tol: float, options: ProbeOptions
) -> Spectrum:
    if method != "lanczos" and (known := operator.eigenvalues()) is not None:
        return exact_spectrum(known, n_unit)
    form = operator.spectral_form() or SpectralForm(operator)
    size, n_unit = form.operator.shape[0], max(n_unit, operator.n_unit, form.n_unit)
    support = n_unit, min(operator.shape[0], size + form.n_unit)
    moments = None if method == "lanczos" else _exact_moments(operator)
    if moments and (found := _from_exact_moments(operator, moments, support, method, tol)):
        return found

    def by_decomposition() -> Spectrum:
        values = dense_eigenvalues(form, operator.accuracy, signed=ours)
        found = exact_spectrum(Eigenvalues(values), n_unit)
        return replace(found, error=found.error + operator.accuracy * found.mean() ** 0.5)

    if method == "exact" and size > _LARGEST_DENSE:
        raise ValueError(
            f"method='exact' would have to decompose a matrix of {size} rows, and the limit is "
            f"{_LARGEST_DENSE}: use method='auto' with a smaller tol"
        )
    if method == "exact" or (method == "auto" and size <= _ALWAYS_DENSE):
        return by_decomposition()
    if not form.operator.symmetric:
        check_symmetry(form.operator, options.seed)
    # A smoother with traces of its own is a penalised fit, and its products are too dear to spare.
    if not (moments or form.filter or has_own_sampler(operator, tol)):
        check_extremes(form.operator, options.seed)
    normal_may_do = method == "auto" and not moments
    if normal_may_do and (found := by_traces(operator, form, support, tol, options)):
        return found
    affordable = method == "auto" and size <= min(_CHEAP_DENSE, options.max_probes)
    job = Job(operator, form, support, tol, options, moments)
    return by_lanczos(job, size if affordable else np.inf) or by_decomposition()


def _exact_moments(operator: Measurable) -> tuple[float, float] | None:
    """The mean and variance of N, if they are known and are those of a proper distribution."""
    first = operator.exact_trace(1)
    second = None if first is None else operator.exact_trace(2)
    if first is None or second is None or second - first > 1e-9 * max(first, 1):
        return None
    return first, max(first - second, 0.0)


def _from_exact_moments(
    operator: Measurable,
    moments: tuple[float, float],
    support: tuple[int, int],
    method: str,
    tol: float,
) -> Spectrum | None:
    """The routes that need no products: a generating function, or the Normal."""
    generating_function = getattr(operator, "generating_function", None)
    if generating_function and (method == "exact" or operator.shape[0] <= _ALWAYS_INVERT):
        return by_inversion(generating_function, moments, support, 1e-13, "exact")
    # With almost no variance both N and the Normal sit on the whole number nearest to the mean.
    error = min(normal_error(moments[1]), 2.2 * moments[1] if moments[1] < 1e-3 else 1.0)
    if method == "auto" and error <= tol and operator.shape[0] > _ALWAYS_DENSE:
        return normal_spectrum(moments, support, error)
    if generating_function:
        return by_inversion(generating_function, moments, support, tol / 100, "inversion")
    return None
