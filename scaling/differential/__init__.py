"""A differential tester: awkward but ordinary problems, compared with dense algebra.

``python -m scaling.differential --help`` lists the options. To study one problem::

    from scaling.differential import check, problem

    case = problem(17)
    fit = case.model().fit(case.y, criterion=case.criterion, method=case.method)
    print(case, fit.lam, case.dense.best(case.criterion), case.dense.df(fit.lam))
    print(check(case).findings)
"""

from scaling.differential import problems, seasons, several
from scaling.differential.checks import check

__all__ = ["FAMILIES", "check", "draw_kind", "problem"]

FAMILIES = [*problems.FAMILIES, *several.FAMILIES, *seasons.FAMILIES]


def _source(seed):
    return [problems, several, seasons][(seed >= several.FIRST_SEED) + (seed >= seasons.FIRST_SEED)]


def draw_kind(seed):
    """The family, criterion and method of a problem, without the cost of building it."""
    return _source(seed).draw_kind(seed)


def problem(seed):
    """This seed's problem. From 100,000 it has several penalties, and from 200,000 seasons."""
    return _source(seed).problem(seed)
