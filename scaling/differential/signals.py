"""Signals and gaps at points of the unit cube, and graphs on such points."""

import numpy as np
import scipy.sparse as sp
from scipy.spatial import KDTree


def _wave(rng, points, cycles):
    direction = rng.standard_normal(points.shape[1])
    return np.sin(2 * np.pi * (cycles * points @ direction / np.hypot.reduce(direction) + 0.3))


def smooth(rng, points):
    return _wave(rng, points, rng.uniform(0.3, 2))


def two_scales(rng, points):
    finest = len(points) ** (1 / points.shape[1]) / 2
    fine = _wave(rng, points, finest * rng.uniform(0.2, 0.7))
    return smooth(rng, points) + 10 ** rng.uniform(-1.5, 0) * fine


def steps(rng, points):
    return (points[:, :1] > rng.random(4)) @ rng.standard_normal(4)


def peaks(rng, points):
    distances = np.linalg.norm(points[:, None] - rng.permutation(points)[:4], axis=2)
    return np.exp(-((distances / 10 ** rng.uniform(-2.3, -1, 4)) ** 2)) @ rng.uniform(1, 5, 4)


def stripes(rng, points):
    rank = np.unique(points[:, -1], return_inverse=True)[1]
    return smooth(rng, points) + rng.uniform(0.05, 1) * (rank % rng.integers(2, 8) == 0)


def flat(rng, points):
    return np.zeros(len(points))


def draw_signal(rng, points):
    """The mean of y in units of its noise, and its kind."""
    kind = rng.choice([smooth, two_scales, two_scales, steps, peaks, stripes, flat])
    return 10 ** rng.uniform(-0.3, 2) * kind(rng, points), kind.__name__


def draw_gaps(rng, points):
    """A mask of the missing points, and its kind."""
    kind = rng.choice(["", "specks", "hole", "missing stripes"])
    if kind == "specks":
        return rng.random(len(points)) < rng.uniform(0.03, 0.6), kind
    if kind == "hole":
        distances = np.linalg.norm(points - rng.random(points.shape[1]), axis=1)
        return distances < np.quantile(distances, rng.uniform(0.05, 0.4)), kind
    if kind == "missing stripes":
        return (points[:, 0] * rng.uniform(2, 6)) % 1 > rng.uniform(0.6, 0.9), kind
    return np.zeros(len(points), bool), kind


def neighbours(rng, points):
    nearest = KDTree(points).query(points, rng.integers(3, 9))[1][:, 1:]
    return np.repeat(np.arange(len(points)), nearest.shape[1]), nearest.ravel(), 1.0


def tree(rng, points):
    later = np.arange(1, len(points))
    return later, [np.argmin(np.sum((points[:i] - points[i]) ** 2, axis=1)) for i in later], 1.0


def hubs(rng, points):
    later = np.repeat(np.arange(1, len(points)), rng.integers(1, 4))
    return later, (later * rng.random(len(later)) ** 3).astype(int), 1.0


def loose_clusters(rng, points):
    first, second = rng.integers(0, len(points), (2, 15 * len(points)))
    cluster = (points[:, 0] * rng.integers(2, 7)).astype(int)
    is_inside = cluster[first] == cluster[second]
    is_bridge = rng.random(len(first)) < 10 / len(first)
    return first, second, np.where(is_inside, 1, is_bridge * 10 ** rng.uniform(-4, 0))


def draw_graph(rng, points):
    """A symmetric sparse adjacency matrix, and its kind."""
    kind, n = rng.choice([neighbours, neighbours, tree, hubs, loose_clusters]), len(points)
    first, second, strengths = kind(rng, points)
    strengths = strengths * 10 ** rng.uniform(-rng.choice([0, 1, 4]), 0, len(first))
    edges = sp.csr_array((strengths * (first != second), (first, second)), (n, n))
    edges = edges.maximum(edges.T)
    edges.eliminate_zeros()
    return edges, kind.__name__


def incidence(adjacency):
    """The dense root of the Laplacian, with a row for each edge."""
    edges, units = sp.triu(adjacency).tocoo(), np.eye(adjacency.shape[0])
    return np.sqrt(edges.data)[:, None] * (units[edges.row] - units[edges.col])


def differences(shape, order, periodic=False):
    """The dense differences along every axis of a grid, stacked."""
    size = int(np.prod(shape))
    parts = []
    for axis in range(len(shape)):
        part = np.eye(size).reshape(*shape, size)
        for _ in range(order):
            part = np.roll(part, 1, axis) - part if periodic else np.diff(part, axis=axis)
        parts.append(part.reshape(-1, size))
    return np.vstack(parts)
