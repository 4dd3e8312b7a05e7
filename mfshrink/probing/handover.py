"""Measuring by a direct method, where iteration fails or would take longer."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from mfshrink.errors import ConvergenceError, RouteLimit
from mfshrink.linalg.cg import NotPositiveDefinite
from mfshrink.probing.probes import DEFAULT_MAX_PROBES, ProbeOptions
from mfshrink.probing.routes import Measurable

Result = TypeVar("Result")

# An iteration that loses its accuracy may also find a matrix indefinite.
_FAILURES = (ConvergenceError, NotPositiveDefinite, RouteLimit)


def by_quicker_route(
    measure: Callable[[Any], Result],
    operator: Measurable,
    n_products: int = 0,
    options: ProbeOptions | None = None,
) -> Result:
    """``measure(operator)``, a job of about `n_products`, or the same of its direct twin.

    With `n_products` of 0 the twin takes over only from a failure. A user who has limited the
    probes gets the failure itself.
    """
    if options and options.max_probes < DEFAULT_MAX_PROBES:
        return measure(operator)
    hurried = operator.hurried(n_products) if n_products else operator
    if hurried is operator:
        try:
            return measure(operator)
        except _FAILURES:
            if (direct := operator.directly()) is None:
                raise
        return measure(direct)
    if hurried is not None:
        with suppress(*_FAILURES):
            return measure(hurried)
    direct = operator.directly()
    return measure(operator if direct is None else direct)
