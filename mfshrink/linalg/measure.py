"""Spectral measures: eigenvalues, exact or approximate, with a weight on each."""

from dataclasses import dataclass

import numpy as np

from mfshrink._devices.block import to_host
from mfshrink._types import Array


@dataclass(frozen=True)
class Measure:
    """Weights at nodes, for several vectors: v' f(M) v is about ``sum(weights * f(nodes))``.

    `weights` has shape (nodes, vectors), and `nodes` that shape or (nodes, 1). For a pencil the
    nodes are generalised eigenvalues: 0 where there is no data, infinite where there is no penalty.
    """

    nodes: Array
    weights: Array

    @classmethod
    def of_eigenvalues(cls, values: Array, counts: Array | None = None) -> "Measure":
        """The measure whose integrals are traces."""
        weights = np.ones(len(values)) if counts is None else np.asarray(counts, np.float64)
        return cls(np.reshape(values, (-1, 1)), weights.reshape(-1, 1))

    @classmethod
    def of_rules(cls, rules: list[tuple[Array, Array]]) -> "Measure":
        """From the nodes and weights of a quadrature rule for each vector."""
        return cls.side_by_side([cls(nodes[:, None], weights[:, None]) for nodes, weights in rules])

    @classmethod
    def side_by_side(cls, parts: "list[Measure]") -> "Measure":
        """The vectors of all the parts, which may differ in their number of nodes."""
        shape = max(len(part.weights) for part in parts), sum(p.weights.shape[1] for p in parts)
        nodes, weights, first = np.zeros(shape), np.zeros(shape), 0
        for part in parts:
            own = np.s_[: len(part.weights), first : (first := first + part.weights.shape[1])]
            nodes[own], weights[own] = part.nodes, part.weights
        return cls(nodes, weights)

    def with_mass(self, node: Array | float, weight: Array | float) -> "Measure":
        """This measure plus a weight at one more node."""
        nodes = np.vstack([self.nodes, np.full(self.nodes.shape[1], node)])
        return Measure(nodes, np.vstack([self.weights, np.full(self.weights.shape[1], weight)]))

    def shifted(self, side: int) -> "Measure":
        """With each weight moved to the next node above (side 1) or below (-1), or to the end."""
        order = np.argsort(np.where(self.weights == 0, np.inf, self.nodes), axis=0)
        nodes, weights = (np.take_along_axis(a, order, axis=0) for a in (self.nodes, self.weights))
        nodes = np.roll(np.where(weights == 0, np.inf, nodes), -side, axis=0)
        nodes[-1 if side > 0 else 0] = np.inf if side > 0 else 0
        return Measure(nodes, weights)

    def columns(self, index: slice) -> "Measure":
        """The measures of some of the vectors."""
        nodes = self.nodes[:, index] if self.nodes.shape == self.weights.shape else self.nodes
        return Measure(nodes, self.weights[:, index])

    @classmethod
    def mean(cls, parts: "list[Measure]") -> "Measure":
        """The average over all the vectors of all the parts."""
        nodes = [np.broadcast_to(part.nodes, part.weights.shape).ravel() for part in parts]
        weights = np.concatenate([part.weights.ravel() for part in parts])
        vectors = sum(part.weights.shape[1] for part in parts)
        return cls.of_eigenvalues(np.concatenate(nodes), weights / vectors)

    def integrate(self, values: Array) -> Array:
        """Sum `values`, of shape (..., nodes, 1 or vectors), against the weights."""
        if not np.isfinite(values).all():  # a node without weight must not make a NaN
            with np.errstate(invalid="ignore"):
                return np.where(self.weights == 0, 0.0, values * self.weights).sum(axis=-2)
        if values.shape[-1] == 1:
            return to_host(values[..., 0] @ self.weights)
        return np.einsum("...ij,ij->...j", values, self.weights)


def relative_to(weight: float, costs: Array) -> Array:
    """The eigenvalues of one weight relative to the penalty: infinite for a free direction."""
    with np.errstate(divide="ignore", over="ignore"):
        return weight / costs
