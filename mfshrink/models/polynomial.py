"""Twicing and the Bernstein polynomial of any smoother."""

from typing import Any

from mfshrink.engines.smoothers.base import Smoother
from mfshrink.engines.smoothers.filters import Bernstein, Polynomial, Twicing
from mfshrink.engines.smoothers.function import FunctionSmoother
from mfshrink.probing.routes import Measurable, held_measurable
from mfshrink.structures.design.krylov import KrylovSmoother
from mfshrink.structures.design.ridge import IteratedSmoother


def twice(A: Any, rounds: int = 2) -> Smoother:
    """``I - (I - A)^rounds``: A fitted `rounds` times, each time to what the earlier fits left.

    Many rounds of a symmetric or weighted smoother cost one Lanczos run, of a few times
    ``sqrt(rounds)`` products. They cost nothing extra where its eigenvectors are known.

    Parameters
    ----------
    A
        A smoother, or any square matrix or LinearOperator.
    rounds
        At least 1. Two rounds are Tukey's twicing.

    Examples
    --------
    >>> twice([[0.5, 0.0], [0.0, 0.1]]) @ [1.0, 1.0]
    array([0.75, 0.19])
    """
    return _polynomial_of(A, Twicing(rounds))


def bernstein(A: Any, degree: int) -> Smoother:
    """A polynomial of A that keeps the eigenvalues above 1/2 and drops those below.

    Eigenvalue q becomes the chance that a Binomial(degree, q) is at least ``degree / 2``. For
    ridge, this tends to principal component regression. It is stable at any degree.

    Parameters
    ----------
    A
        A smoother, or any square matrix or LinearOperator.
    degree
        An even number. The step is about ``1 / sqrt(degree)`` wide.

    Examples
    --------
    >>> (bernstein([[0.7, 0.0], [0.0, 0.3]], 100) @ [1.0, 1.0]).round(4)
    array([1., 0.])
    """
    return _polynomial_of(A, Bernstein(degree))


def _polynomial_of(A: Any, polynomial: Polynomial) -> Smoother:
    base = held_measurable(A)
    result = _cheapest_form(base, polynomial)
    result.row_labels = base.row_labels
    return result


def _cheapest_form(base: Measurable, polynomial: Polynomial) -> Smoother:
    if not isinstance(base, Smoother):
        return FunctionSmoother(base, polynomial, None)
    if polynomial.degree == 1:
        return base
    if (same := base.composed(polynomial)) is not None:
        return same
    if isinstance(base, IteratedSmoother) and base.lam >= 0:
        shrink = polynomial.of(base.filter)
        return KrylovSmoother(base.regression, shrink, base.lam, base.accuracy, base.max_iter)
    return FunctionSmoother(base, polynomial, base.self_adjoint)
