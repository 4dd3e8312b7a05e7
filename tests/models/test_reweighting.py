"""A regression under new weights reuses its set-up, and can start from the last solution."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import mfshrink as mf
from mfshrink._kernels.sparse import Rows
from mfshrink.engines.data import Data
from mfshrink.engines.problem import Settings
from mfshrink.engines.smoothers.filters import RIDGE
from mfshrink.operators.sparse_matrix import SparseMatrix
from mfshrink.structures.design import routes

LAM = 0.5


def bound(regression, y):
    data = Data.blank(y.shape).with_values(y[:, None])
    return routes.choose(regression, RIDGE, data, Settings(method="iterative"))


def exact(X, y, w):
    centred = X - w @ X / w.sum()
    gram = centred.T @ (w[:, None] * centred)
    return np.linalg.solve(gram + LAM * np.eye(len(gram)), centred.T @ (w * y))


@pytest.mark.parametrize("form", ["csr", "csc"])
@pytest.mark.parametrize(("shape", "is_dual"), [((400, 150), False), ((150, 400), True)])
def test_a_reweighted_solver_starts_warm(monkeypatch, shape, is_dual, form):
    rng = np.random.default_rng(0)
    X = sp.random_array(shape, density=0.1, format=form, rng=rng, data_sampler=rng.normal)
    y, w = rng.standard_normal(shape[0]), 1 + rng.random(shape[0])
    regression = mf.Ridge(X, weights=w).regression
    last = bound(regression, y).solve(LAM)

    def refuse(*_):
        raise AssertionError("X was read or converted again")

    for kind in SparseMatrix, Rows:
        monkeypatch.setattr(kind, "__init__", refuse)
    w = w * (1 + 1e-4 * rng.standard_normal(len(w)))
    problem = bound(regression.reweighted(w), y)
    assert problem.regression.pencil_at(LAM).is_dual == is_dual
    cold, warm = problem.solve(LAM), problem.solve(LAM, last)
    assert 0 < warm.report.iterations < 0.75 * cold.report.iterations
    expected = exact(X.toarray(), y, w)
    for solution in cold, warm:
        assert_allclose(solution.coef[:, 0], expected, atol=1e-6 * np.linalg.norm(expected))
