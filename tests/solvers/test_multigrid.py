"""The grid penalty, its modes and its multigrid cycle, as matrices."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mfshrink.parallel.threads import thread_limit
from mfshrink.structures.grid import multigrid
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


def in_double(monkeypatch):
    monkeypatch.setattr(multigrid, "_SINGLE_WEIGHT", 0.0)


@orders
@shapes
@pytest.mark.parametrize("lam", [1e-2, 1e4])
def test_the_cycle_is_symmetric_and_positive_definite(shape, order, lam, monkeypatch):
    penalty, rng = penalty_of(shape, order), np.random.default_rng(0)
    size = penalty.shape[0]
    pencil = GridPencil(GridSetup(penalty), rng.lognormal(size=size) * (rng.random(size) < 0.7))
    single = pencil.system(lam).precondition(np.eye(size))
    in_double(monkeypatch)
    cycle = pencil.system(lam).precondition(np.eye(size))
    assert_allclose(cycle, cycle.T, atol=1e-9 * np.abs(cycle).max())
    assert np.linalg.eigvalsh(cycle)[0] > 0
    assert_allclose(single, cycle, atol=1e-5 * np.abs(cycle).max())


@pytest.mark.parametrize("lam", [1e10, 3e10])  # either side of the limit of single precision
def test_single_precision_costs_hardly_a_step(lam, monkeypatch):
    rng = np.random.default_rng(0)
    pencil = GridPencil(
        GridSetup(GridPenalty((150, 140), 2, (1, 1))), 1.0 * (rng.random(21000) < 0.7)
    )
    rhs = pencil.gram(rng.standard_normal((pencil.size, 1)))
    found, report = pencil.solve(rhs, lam, 1e-6, None)
    in_double(monkeypatch)
    expected, reference = pencil.solve(rhs, lam, 1e-6, None)
    assert report.converged
    assert report.iterations <= reference.iterations + 1
    assert_allclose(found, expected, atol=1e-6 * np.abs(expected).max())


@pytest.mark.parametrize("unit", [1e-60, 1e60])
def test_the_cycle_is_the_same_in_units_beyond_single_precision(unit):
    rng, setup = np.random.default_rng(0), GridSetup(penalty_of((40, 50), 2))
    weights, rhs = rng.random(2000), rng.standard_normal((2000, 2))
    expected = GridPencil(setup, weights).system(10.0).precondition(rhs)
    found = GridPencil(setup, unit * weights).system(10.0 * unit).precondition(rhs * [1, unit])
    assert_allclose(found * [unit, 1], expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("shape", [(501, 450), (50, 90, 60)], ids=str)
def test_threads_change_neither_the_product_nor_the_cycle(shape):
    rng = np.random.default_rng(0)
    pencil = GridPencil(GridSetup(penalty_of(shape, 2)), rng.random(np.prod(shape)))
    rhs, results = rng.standard_normal((pencil.size, 1)), []
    for threads in (1, 3):
        with thread_limit(threads):
            system = pencil.system(10.0)
            results.append([system.apply(rhs), system.precondition(rhs)])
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
