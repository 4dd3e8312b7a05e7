"""Spectral measures: eigenvalues, exact or approximate, with a weight on each."""

from dataclasses import dataclass

import numpy as np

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

    def with_mass(self, node: float, weight: Array | float) -> "Measure":
        """This measure plus a weight at one more node."""
        nodes = np.vstack([self.nodes, np.full(self.nodes.shape[1], node)])
        return Measure(nodes, np.vstack([self.weights, np.full(self.weights.shape[1], weight)]))

    def plus(self, other: "Measure | None") -> "Measure":
        """The sum of two measures of the same vectors."""
        if other is None:
            return self
        nodes = [np.broadcast_to(part.nodes, part.weights.shape) for part in (self, other)]
        return Measure(np.vstack(nodes), np.vstack([self.weights, other.weights]))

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
            return values[..., 0] @ self.weights
        return np.einsum("...ij,ij->...j", values, self.weights)


def relative_to(weight: float, costs: Array) -> Array:
    """The eigenvalues of one weight relative to the penalty: infinite for a free direction."""
    with np.errstate(divide="ignore", over="ignore"):
        return weight / costs
