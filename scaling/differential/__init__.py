"""A differential tester: awkward but ordinary problems, compared with dense algebra.

``python -m scaling.differential --help`` lists the options. To study one problem::

    from scaling.differential import check, problem

    case = problem(17)
    fit = case.model().fit(case.y, criterion=case.criterion, method=case.method)
    print(case, fit.lam, case.dense.best(case.criterion), case.dense.df(fit.lam))
    print(check(case).findings)
"""

from scaling.differential import problems, several
from scaling.differential.checks import check

__all__ = ["FAMILIES", "check", "draw_kind", "problem"]

FAMILIES = [*problems.FAMILIES, *several.FAMILIES]


def draw_kind(seed):
    """The family, criterion and method of a problem, without the cost of building it."""
    return (problems if seed < several.FIRST_SEED else several).draw_kind(seed)


def problem(seed):
    """The problem with this seed. From `several.FIRST_SEED` on, it has several penalties."""
    return (problems if seed < several.FIRST_SEED else several).problem(seed)
