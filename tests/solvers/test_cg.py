"""Conjugate gradients against dense solves."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mfshrink.linalg.cg import NotPositiveDefinite, System, solve


def matrix_with(eigenvalues, seed=0):
    basis = np.linalg.qr(np.random.default_rng(seed).standard_normal((len(eigenvalues),) * 2))[0]
    return basis * eigenvalues @ basis.T


def errors(found, exact):
    return np.linalg.norm(found - exact, axis=0) / np.linalg.norm(exact, axis=0)


SPECTRA = {
    "even": np.linspace(1, 100, 200),
    "decaying": np.geomspace(1e-3, 10, 200),
    "one outlier": np.r_[1e-4, np.linspace(1, 2, 199)],
    "identity": np.ones(200),
}


@pytest.mark.parametrize("name", SPECTRA)
@pytest.mark.parametrize("certified", [False, True])
@pytest.mark.parametrize("rtol", [1e-6, 1e-9])
def test_the_error_of_the_answer_meets_rtol(name, certified, rtol):
    A = matrix_with(SPECTRA[name])
    rhs = np.random.default_rng(1).standard_normal((200, 11))
    system = System(A.__matmul__, floor=certified * SPECTRA[name].min())
    found, report = solve(system, rhs, rtol=rtol)
    assert report.reason == ("certified" if certified else "estimated")
    assert errors(found, np.linalg.solve(A, rhs)).max() <= rtol


def test_columns_do_not_affect_each_other():
    system = System(matrix_with(SPECTRA["even"]).__matmul__)
    rhs = np.random.default_rng(1).standard_normal((200, 1)) * [1, 1e-150, 1e150, 0]
    found, _ = solve(system, rhs, rtol=1e-8)
    alone, _ = solve(system, rhs[:, :1], rtol=1e-8)
    assert errors(found[:, :3] / [1, 1e-150, 1e150], alone).max() < 1e-8
    assert_allclose(found[:, 3], 0)


def test_an_unreachable_tolerance_is_reported():
    A = matrix_with(np.geomspace(1e-9, 1, 30))
    _, report = solve(System(A.__matmul__), A @ np.ones((30, 1)), rtol=1e-13)
    assert not report.converged


def test_no_iterations_is_not_success():
    _, report = solve(System(lambda block: 2 * block), np.ones((3, 1)), rtol=1e-6, max_iter=0)
    assert report.reason == "max_iter"


def test_an_indefinite_matrix_is_refused():
    A = matrix_with(np.linspace(-1, 3, 20))
    with pytest.raises(NotPositiveDefinite):
        solve(System(A.__matmul__), np.ones((20, 1)), rtol=1e-6)
