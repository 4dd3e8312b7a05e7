"""Seeded graphs, each with a smooth signal on its nodes."""

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from mfshrink._types import Array

Workload = tuple[sparse.csr_array, Array]


def _undirected(size: int, first: Array, second: Array) -> sparse.csr_array:
    ends = np.array([first, second], np.int32)[:, first != second]
    edges = sparse.csr_array((np.ones(ends.shape[1]), tuple(ends)), (size, size))
    edges = edges + edges.T
    edges.data[:] = 1
    return edges


def _surface(points: Array) -> Array:
    return np.sin(4 * np.pi * points[:, 0]) * np.cos(3 * np.pi * points[:, 1])


def mesh(size: int) -> Workload:
    """A triangulated square, numbered row by row."""
    side = round(size**0.5)
    node = np.arange(side**2).reshape(side, side)
    pairs = [(node[1:], node[:-1]), (node[:, 1:], node[:, :-1]), (node[1:, 1:], node[:-1, :-1])]
    first, second = (np.concatenate([pair[end].ravel() for pair in pairs]) for end in (0, 1))
    points = np.column_stack(np.divmod(node.ravel(), side)) / side
    return _undirected(side**2, first, second), _surface(points)


def neighbours(size: int, axes: int = 2) -> Workload:
    """Uniform points in no order, each joined to its 8 nearest."""
    points = np.random.default_rng(0).random((size, axes))
    nearest = KDTree(points).query(points, 9, workers=-1)[1][:, 1:]
    return _undirected(size, np.repeat(np.arange(size), 8), nearest.ravel()), _surface(points)


def power_law(size: int) -> Workload:
    """Preferential attachment with 4 edges a node; a node inherits its first neighbour's value."""
    rng = np.random.default_rng(0)
    source = np.repeat(np.arange(size), 4)
    # Copying a random end of an earlier edge picks a node in proportion to its degree.
    earlier = (rng.random(source.size) * 4 * source).astype(int)
    settled = (rng.random(source.size) < 0.5) | (source == 0)
    while not settled.all():
        earlier, settled = np.where(settled, earlier, earlier[earlier]), settled | settled[earlier]
    target = source[earlier]
    ancestor = np.where(np.arange(size) < 100, np.arange(size), target[::4])
    for _ in range(8):
        ancestor = ancestor[ancestor]
    return _undirected(size, source, target), rng.standard_normal(100)[ancestor]
