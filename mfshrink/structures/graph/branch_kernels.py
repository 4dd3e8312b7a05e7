"""Elimination of a graph's leaves, then of the leaves that this exposes, which causes no fill."""

import numpy as np

from mfshrink._kernels.jit import kernel
from mfshrink._types import Array


@kernel
def peel(starts: Array, indices: Array, values: Array) -> tuple[Array, Array, Array]:
    """The nodes outside every cycle, leaves first; the parent of each, and the edge's magnitude.

    The last node of a tree is its own parent, by an edge of 0.
    """
    size = starts.size - 1
    degrees, is_gone = np.zeros(size, np.int32), np.zeros(size, np.bool_)
    nodes, parents, ties = np.empty(size, np.int32), np.empty(size, np.int32), np.zeros(size)
    count = done = 0
    for row in range(size):
        for at in range(starts[row], starts[row + 1]):
            degrees[row] += indices[at] != row and values[at] != 0
        if degrees[row] <= 1:
            nodes[count], count = row, count + 1
    while done < count:
        row = parent = nodes[done]
        is_gone[row] = True
        for at in range(starts[row], starts[row + 1]):
            if values[at] != 0 and not is_gone[indices[at]]:
                parent, ties[done] = indices[at], abs(values[at])
        parents[done], done = parent, done + 1
        degrees[parent] -= 1
        if parent != row and degrees[parent] == 1:
            nodes[count], count = parent, count + 1
    return nodes[:count].copy(), parents[:count].copy(), ties[:count].copy()


@kernel(allocates=False)
def eliminate(nodes: Array, parents: Array, ties: Array, shifts: Array, inverses: Array) -> None:
    """Hand each node's shift on through its tie, as to springs in series: nothing cancels."""
    for step in range(nodes.size):
        own = shifts[nodes[step]]
        inverses[step] = 1 / (own + ties[step]) if own + ties[step] > 0 else 0.0
        shifts[parents[step]] += own * (ties[step] * inverses[step])


@kernel(allocates=False)
def inwards(nodes: Array, parents: Array, shares: Array, block: Array) -> None:
    """Forward substitution, in place."""
    for step in range(nodes.size):
        for column in range(block.shape[1]):
            block[parents[step], column] += shares[step] * block[nodes[step], column]


@kernel(allocates=False)
def outwards(nodes: Array, parents: Array, shares: Array, inverses: Array, block: Array) -> None:
    """Back substitution, in place."""
    for step in range(nodes.size - 1, -1, -1):
        for column in range(block.shape[1]):
            own = inverses[step] * block[nodes[step], column]
            block[nodes[step], column] = own + shares[step] * block[parents[step], column]
