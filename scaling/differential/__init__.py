"""A differential tester: awkward but ordinary problems, compared with dense algebra.

``python -m scaling.differential --help`` lists the options. To study one problem::

    from scaling.differential import check, problem

    case = problem(17)
    fit = case.model().fit(case.y, criterion=case.criterion, method=case.method)
    print(case, fit.lam, case.dense.best(case.criterion), case.dense.df(fit.lam))
    print(check(case).findings)
"""

from scaling.differential.checks import check
from scaling.differential.problems import FAMILIES, problem

__all__ = ["FAMILIES", "check", "problem"]
