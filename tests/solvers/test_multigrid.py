"""The grid penalty, its modes and its multigrid cycle, as matrices."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mfshrink.parallel.threads import thread_limit
from mfshrink.structures.grid.modes import axis_modes
from mfshrink.structures.grid.penalty import GridPenalty
from mfshrink.structures.grid.pencil import GridPencil, GridSetup

orders = pytest.mark.parametrize("order", [1, 2, 3])
shapes = pytest.mark.parametrize("shape", [(13, 10), (2, 37), (5, 6, 7)], ids=str)


def penalty_of(shape, order):
    return GridPenalty(shape, order, (1.0, 0.01, 0.3)[: len(shape)])


@orders
@shapes
def test_the_stencil_is_the_square_of_the_differences(shape, order):
    penalty = penalty_of(shape, order)
    identity = np.eye(penalty.shape[0])
    root = penalty.root(identity)
    assert_allclose(penalty @ identity, root.T @ root, atol=1e-12)
    assert_allclose(penalty.root_adjoint(np.eye(penalty.root_rows)), root.T, atol=1e-12)
    assert_allclose(penalty.diagonal(), (root**2).sum(axis=0))
    assert penalty.nullity == len(identity) - np.linalg.matrix_rank(root)


@orders
@shapes
@pytest.mark.parametrize("lam", [1e-2, 1e4])
def test_the_cycle_is_symmetric_and_positive_definite(shape, order, lam):
    penalty, rng = penalty_of(shape, order), np.random.default_rng(0)
    size = penalty.shape[0]
    weights = rng.lognormal(size=size) * (rng.random(size) < 0.7)
    cycle = GridPencil(GridSetup(penalty), weights).system(lam).precondition(np.eye(size))
    assert_allclose(cycle, cycle.T, atol=1e-9 * np.abs(cycle).max())
    assert np.linalg.eigvalsh(cycle)[0] > 0


def test_threads_do_not_change_the_cycle():
    rng = np.random.default_rng(0)
    pencil = GridPencil(GridSetup(penalty_of((501, 450), 2)), rng.random(501 * 450))
    rhs, results = rng.standard_normal((pencil.size, 1)), []
    for threads in (1, 3):
        with thread_limit(threads):
            results.append(pencil.system(10.0).precondition(rhs))
    assert np.array_equal(*results)


@orders
@pytest.mark.parametrize("length", [4, 200, 201])
def test_modes_keep_the_small_eigenvalues(length, order):
    differences = np.diff(np.eye(length), order, axis=0)
    values, vectors = axis_modes(length, order, length)
    expected = np.linalg.svd(differences, compute_uv=False)[::-1] ** 2
    assert_allclose(np.sort(values), np.concatenate([np.zeros(order), expected]), rtol=1e-8)
    assert_allclose(vectors.T @ vectors, np.eye(length), atol=1e-12)
    assert_allclose(((differences @ vectors) ** 2).sum(axis=0), values, rtol=1e-7, atol=1e-24)
