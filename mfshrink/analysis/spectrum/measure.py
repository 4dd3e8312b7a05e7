"""The distribution of a smoother's model size N, by the cheapest route that is accurate enough."""

from dataclasses import replace
from functools import partial
from typing import Any, overload

import numpy as np

from mfshrink._checks import check_choice, check_integer, check_number
from mfshrink.analysis.spectrum.checks import (
    as_chances,
    check_extremes,
    check_symmetry,
    dense_eigenvalues,
    symmetric_form,
)
from mfshrink.analysis.spectrum.distribution import UNIT_SLACK, Spectrum, exact_spectrum
from mfshrink.analysis.spectrum.inversion import by_inversion
from mfshrink.analysis.spectrum.lanczos import Job, by_lanczos
from mfshrink.analysis.spectrum.normal import (
    by_traces,
    has_own_sampler,
    normal_error,
    normal_spectrum,
)
from mfshrink.analysis.spectrum.plan import Subject
from mfshrink.errors import ConvergenceError
from mfshrink.parallel.calls import takes_client
from mfshrink.probing.handover import by_quicker_route
from mfshrink.probing.probes import ProbeOptions
from mfshrink.probing.routes import Eigenvalues, Measurable, Opaque, SpectralForm, as_measurable

# The operator's matrix is decomposed always, if that saves products, and on request.
_ALWAYS_DENSE, _CHEAP_DENSE, _LARGEST_DENSE = 300, 4000, 10_000
# Up to this size a generating function is inverted to full accuracy even if the Normal would do.
_ALWAYS_INVERT = 100_000
_USUAL_PRODUCTS = 64


@overload
def spectrum(A: list[Any] | tuple[Any, ...], **options: Any) -> Any: ...
@overload
def spectrum(A: object, **options: Any) -> Spectrum: ...
@takes_client  # type: ignore[misc]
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
) -> Spectrum | list[Spectrum]:
    """The distribution of the model size N, whose mean is the degrees of freedom tr A.

    N is a sum of independent Bernoulli variables, one for each eigenvalue of A (Keith Knight,
    "Shrinkage estimation, model averaging, and degrees of freedom").

    Parameters
    ----------
    A
        A smoother, or any symmetric matrix or LinearOperator with eigenvalues in [0, 1]. A list
        of them gives a list of results, and filters of one design then share their products.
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
    several = isinstance(A, list | tuple) and all(np.ndim(part) == 2 for part in A)
    given = list(A) if several else [A]
    smoothers = [as_measurable(part) for part in given]
    tol = check_number(tol, "tol", 0, 1, strict=True)
    n_unit = check_integer(n_unit, "n_unit", 0, min((s.shape[0] for s in smoothers), default=None))
    check_choice(method, "method", ("auto", "exact", "lanczos", "normal", "poisson"))
    options = ProbeOptions.read(rng, max_probes, client, progress)
    approximate = method in ("normal", "poisson")
    found = _measure_all(smoothers, "auto" if approximate else method, n_unit, tol, options)
    for N in found:
        if N.mean() < n_unit * (1 - UNIT_SLACK) - 3 * N.error * (1 + abs(N.var())) ** 0.5:
            raise ValueError(f"n_unit is {n_unit}, but the eigenvalues sum to only {N.mean():.6g}")
    if approximate:
        found = [N if N.method == method else N.approximated(method) for N in found]
    result = found if several else found[0]
    if not approximate and (missed := [N for N in found if N.error > tol]):
        raise ConvergenceError(_why_missed(missed[0], tol, options), result)
    return result


def _why_missed(best: Spectrum, tol: float, options: ProbeOptions) -> str:
    fault = f"the distribution of N is only within {best.error:.2g}, not tol={tol:g}"
    if not best.n_probes:
        cause = "the signed probabilities cancel" if best.signed else "of rounding"
        return f"{fault}, because {cause}: raise tol, or use trace(A, power=(1, 2)) for the moments"
    hint = "A is nearly a projection, so N is a count of eigenvalues that could not be resolved; "
    return (
        f"after {best.n_probes} probes {fault}: {hint * (best.var() < 0.05 * best.mean())}raise "
        f"tol or max_probes (now {options.max_probes}), or use trace(A) for the mean alone"
    )


def _measure_all(
    smoothers: list[Measurable], method: str, n_unit: int, tol: float, options: ProbeOptions
) -> list[Spectrum]:
    """By the route that proves the quicker for the first smoother."""
    if method == "lanczos" or not smoothers:
        return _measure(smoothers, method, n_unit, tol, options)

    def measure(first: Measurable) -> list[Spectrum]:
        others = smoothers[1:]
        if type(first) is not type(smoothers[0]):
            others = [other.directly() or other for other in others]
        return _measure([first, *others], method, n_unit, tol, options)

    return by_quicker_route(measure, smoothers[0], _USUAL_PRODUCTS, options)


def _measure(
    smoothers: list[Measurable], method: str, n_unit: int, tol: float, options: ProbeOptions
) -> list[Spectrum]:
    """Whatever needs products goes in groups that share an operator."""
    found: dict[int, Spectrum] = {}
    groups: list[dict[int, Subject]] = []
    for index, smoother in enumerate(smoothers):
        if method != "lanczos" and (known := smoother.eigenvalues()) is not None:
            found[index] = exact_spectrum(known, n_unit)
            continue
        subject = _subject(smoother, n_unit, method != "lanczos")
        if cheap := _from_exact_moments(subject, method, tol):
            found[index] = cheap
            continue
        partners = (g for g in groups if _share_operator(next(iter(g.values())).form, subject.form))
        if group := next(partners, None):
            group[index] = subject
        else:
            groups.append({index: subject})
    for group in groups:
        job = Job(list(group.values()), tol, options)
        found.update(zip(group, _from_products(job, method), strict=True))
    return [found[index] for index in range(len(smoothers))]


def _share_operator(first: SpectralForm, second: SpectralForm) -> bool:
    return bool(first.filter and second.filter and first.operator == second.operator)


def _subject(smoother: Measurable, n_unit: int, with_moments: bool) -> Subject:
    form = smoother.spectral_form() or SpectralForm(symmetric_form(smoother))
    most = min(smoother.shape[0], form.operator.shape[0] + form.n_unit)
    support = max(n_unit, smoother.n_unit, form.n_unit), most
    return Subject(smoother, form, support, _exact_moments(smoother) if with_moments else None)


def _exact_moments(smoother: Measurable) -> tuple[float, float] | None:
    """The mean and variance of N, if they are known and are those of a proper distribution."""
    first = smoother.exact_trace(1)
    second = None if first is None else smoother.exact_trace(2)
    if first is None or second is None or second - first > 1e-9 * max(first, 1):
        return None
    return first, max(first - second, 0.0)


def _from_exact_moments(subject: Subject, method: str, tol: float) -> Spectrum | None:
    """The routes that need no products: a generating function, or the Normal."""
    if subject.moments is None:
        return None
    size, variance = subject.smoother.shape[0], subject.moments[1]
    if variance == 0:  # a projection
        return exact_spectrum(Eigenvalues.of_projection(subject.moments[0]), 0)
    invert = partial(
        by_inversion, subject.smoother.generating_function, subject.moments, subject.support
    )
    if (method == "exact" or size <= _ALWAYS_INVERT) and (found := invert(1e-13, "exact")):
        return found
    # With almost no variance both N and the Normal sit on the whole number nearest to the mean.
    error = min(normal_error(variance), 2.2 * variance if variance < 1e-3 else 1.0)
    if method == "auto" and error <= tol and size > _ALWAYS_DENSE:
        return normal_spectrum(subject.moments, subject.support, error)
    return invert(tol / 100, "inversion")


def _from_products(job: Job, method: str) -> list[Spectrum]:
    first, size, seed = job.subjects[0], job.size, job.options.seed
    if method == "exact" and size > _LARGEST_DENSE:
        raise ValueError(
            f"method='exact' would have to decompose a matrix of {size} rows, and the limit is "
            f"{_LARGEST_DENSE}: use method='auto' with a smaller tol"
        )
    # Only eigenvalues give the signed distribution of a negative lam.
    signed = np.min(first.smoother.lam or 0) < 0
    if method == "exact" or (
        method == "auto" and size <= (_CHEAP_DENSE if signed else _ALWAYS_DENSE)
    ):
        return _by_decomposition(job)
    if not job.operator.symmetric:
        check_symmetry(job.operator, seed)
    if not (job.is_filtered or first.moments):
        # A smoother with its own traces is a penalised fit, whose products are too dear to spare.
        if not has_own_sampler(first.smoother, job.tol):
            check_extremes(job.operator, seed)
        if method == "auto" and (found := by_traces(first, job.tol, job.options)):
            return [found]
    affordable = method == "auto" and size <= min(_CHEAP_DENSE, job.options.max_probes)
    return by_lanczos(job, size if affordable else np.inf) or _by_decomposition(job)


def _by_decomposition(job: Job) -> list[Spectrum]:
    values, found = dense_eigenvalues(job.operator, job.subjects[0].smoother, job.options), []
    for subject in job.subjects:
        accuracy = subject.smoother.accuracy
        ours = not isinstance(subject.smoother, Opaque)
        chances = as_chances(values, subject.form, accuracy, signed=ours)
        N = exact_spectrum(Eigenvalues(chances), subject.support[0])
        found.append(replace(N, error=N.error + accuracy * abs(N.mean()) ** 0.5))
    return found
