"""Samples of z'A^k z from products alone, with or without the dominant subspace taken out.

Hutchinson (1989); deflation as in Hutch++ (Meyer, Musco, Musco and Woodruff, 2021).
"""

import numpy as np
import scipy.linalg

from mfshrink._arrays import EPS, column_products, spans
from mfshrink._types import Array
from mfshrink.operators.base import BlockOperator
from mfshrink.parallel.runner import map_blocks
from mfshrink.probing.loop import Moments, Sampler
from mfshrink.probing.probes import SKETCH_STREAM, ProbeOptions, Probes
from mfshrink.probing.routes import Measurable


def _effective_rank(sketch: Array) -> float:
    """tr(C)^2 / tr(C^2) for C = B'B, from the product of B with random signs.

    This counts the singular values that matter, whatever their scale and the eigenvalues' signs.
    """
    sketch = sketch / max(np.abs(sketch).max(), 1e-300)
    gram = sketch.T @ sketch
    crossed = np.mean(gram[np.triu_indices(len(gram), 1)] ** 2)
    return float(gram.diagonal().mean() ** 2 / crossed) if crossed else np.inf


class ProductSampler(Sampler):
    """Samples ``offset + z'B^k z``, where B is `operator` and z is orthogonal to `basis`.

    The operator is `owner` or stands for it. `rank_left` is about the number of further columns
    that the basis needs to hold the bulk of it.
    """

    size: int
    rank_left = np.inf

    def __init__(
        self, owner: Measurable, operator: BlockOperator, powers: tuple[int, ...], offset: float = 0
    ) -> None:
        self.owner, self.operator, self.powers, self.offset = owner, operator, powers, offset
        self.size, self.block = operator.shape[0], owner.probe_block
        self.concurrent = owner.concurrent
        self.basis = np.empty((self.size, 0))
        self._on_basis = np.zeros((2, len(powers)))  # traces over the basis, and their errors

    def _forms(self, vectors: Array) -> Array:
        """z'B^k z for each power and column, and the error that inexact products may cause."""
        images, values, errors = [vectors], [], []
        for power in self.powers:
            left = power // 2 if self.operator.symmetric else 0
            while len(images) <= power - left:
                images.append(self.operator.apply(images[-1]))
            first, second = images[left], images[power - left]
            values.append(column_products(first, second))
            lengths = np.sqrt([np.einsum("ij,ij", a, a) / a.shape[1] for a in (first, second)])
            share = power * self.owner.accuracy + 8 * EPS
            errors.append(np.full(first.shape[1], share * lengths.prod()))
        return np.array([values, errors])

    def __call__(self, probes: Probes) -> Moments:
        vectors = probes.signs(self.size)
        if self.basis.size:
            vectors -= self.basis @ (self.basis.T @ vectors)
        values, errors = self._forms(vectors) + self._on_basis[:, :, None]
        return Moments.of(values + self.offset, errors.mean(axis=1))

    def _sketch(self, probes: Probes) -> Array:
        return self.operator.apply(probes.signs(self.size, SKETCH_STREAM))

    def deflated(self, rank: int, options: ProbeOptions) -> "ProductSampler":
        """The sampler whose basis has grown to `rank` columns, by a sketch of the range."""
        known = self.basis.shape[1]
        groups = spans(rank - known, self.block)
        sketch = np.empty((self.size, rank), order="F")
        sketch[:, :known] = self.basis
        # While it has no basis, the new sampler is light to send to workers.
        sampler = ProductSampler(self.owner, self.operator, self.powers, self.offset)
        sharing = len(groups), options.client, self.concurrent
        probes = (Probes(options.seed, known + g.start, g.stop - g.start) for g in groups)
        for group, image in zip(groups, map_blocks(sampler._sketch, probes, *sharing), strict=True):
            sketch[:, known:][:, group] = image
        basis, upper = scipy.linalg.qr(sketch, overwrite_a=True, mode="economic")
        # The last columns sketch what the earlier ones left of the range.
        last = (rank - known) // 2
        sampler.rank_left = _effective_rank(upper[-last:, -last:])
        added = (np.ascontiguousarray(basis[:, known:][:, group]) for group in groups)
        on_added = sum(forms.sum(axis=2) for forms in map_blocks(sampler._forms, added, *sharing))
        sampler.method, sampler.basis = "deflated", basis
        sampler._on_basis = self._on_basis + on_added
        return sampler
