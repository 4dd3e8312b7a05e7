"""The steps of the Whittaker smoother as a square-root-free information filter.

The state at t is (z, -dz, d^2 z, ...), with d the backward difference. With those signs, entry j
one step earlier is ``s_j + s_(j+1)``, and the entry after the last is the penalised difference.
Small differences are held as such and never recovered from values, so the accuracy does not depend
on lam or on the length of a gap.
"""

from typing import Any

from mfshrink.structures.series.kernels.factor import absorb, at
from mfshrink.structures.series.kernels.lanes import Count, Number, filled, registers, step


@step
def _shifted(factor: Any, i: int, j: int) -> Number:
    """Entry j of row i of the factor, written in the next state."""
    if j == i:
        return factor[at(i, j - 1)] + 1.0 if j > 1 else filled(1.0, factor[0])
    return factor[at(i, j)] + factor[at(i, j - 1)] if j > 1 else factor[at(i, j)]


@step
def advance(factor: Any, order: Count, lam: Number, rule: Any) -> Number:
    """Move one step on, and return the ratio by which the determinant falls.

    The best penalised difference, given the new state s, is ``-rule . s``.
    """
    d = len(order)
    row = registers(lam)
    inverse = 1.0 / (factor[at(d, d)] + lam)
    share = factor[at(d, d)] * inverse
    weight = lam * share
    for j in range(d + 1):
        row[j] = _shifted(factor, d, j)
        rule[j] = share * row[j]
    for i in range(d, 1, -1):
        pivot = row[i]
        pull = weight * pivot
        total = factor[at(i - 1, i - 1)] + pull * pivot
        scale = 1.0 / total
        keep, gain = factor[at(i - 1, i - 1)] * scale, pull * scale
        for j in range(i):
            old = _shifted(factor, i - 1, j)
            factor[at(i, j)] = keep * old + gain * row[j]
            row[j] = row[j] - pivot * old
        factor[at(i, i)] = total
        weight = weight * keep
    # The last pivot is always 1 or -1.
    factor[at(1, 0)] = row[0] if d % 2 else -1.0 * row[0]
    factor[at(1, 1)] = weight
    return lam * inverse


@step
def merge(factor: Any, mirror: Any, order: Count) -> None:
    """Add the factor of a filter that ran the other way and holds the same `order` points."""
    d = len(order)
    row = registers(factor[0])
    for i in range(1, d + 1):
        # With x for the step from one entry to the next, entry j of the mirrored state is
        # (-x)^(j-1) (1 + x)^(d-j). Horner's rule gives the row's polynomial in x.
        row[0] = mirror[at(i, 0)]
        for j in range(1, d + 1):
            entry = mirror[at(i, j)] if j < i else filled(1.0 if j == i else 0.0, row[0])
            row[j] = entry if j % 2 else -1.0 * entry
            for k in range(j, 1, -1):
                row[k] = row[k] + row[k - 1]
        absorb(factor, order, row, mirror[at(i, i)])
