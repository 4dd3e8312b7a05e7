"""Samples of z'A^k z from products alone, with or without the dominant subspace taken out.

Hutchinson (1989); deflation as in Hutch++ (Meyer, Musco, Musco and Woodruff, 2021).
"""

import numpy as np
import scipy.linalg

from mfshrink._arrays import EPS, column_products, spans
from mfshrink._types import Array
from mfshrink.operators.base import BlockOperator
from mfshrink.probing.loop import Moments, Sampler
from mfshrink.probing.probes import ProbeOptions, Probes
from mfshrink.probing.routes import Measurable
from mfshrink.probing.runner import map_blocks

_SKETCH_STREAM = 1 << 16  # sketches must be independent of the probes that follow them


class ProductSampler(Sampler):
    """Samples ``offset + z'B^k z``, where B is `operator` and z is orthogonal to `basis`.

    The operator is `owner` or stands for it.
    """

    size: int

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
        images = [vectors]
        values, errors = [], []
        for power in self.powers:
            left = power // 2 if self.operator.symmetric else 0
            while len(images) <= power - left:
                images.append(self.operator.apply(images[-1]))
            first, second = images[left], images[power - left]
            values.append(column_products(first, second))
            lengths = np.linalg.norm(first) * np.linalg.norm(second) / vectors.shape[1]
            rounding = 8 * EPS
            errors.append(
                np.full(vectors.shape[1], (power * self.owner.accuracy + rounding) * lengths)
            )
        return np.array([values, errors])

    def __call__(self, probes: Probes) -> Moments:
        vectors = probes.signs(self.size)
        if self.basis.size:
            vectors -= self.basis @ (self.basis.T @ vectors)
        values, errors = self._forms(vectors) + self._on_basis[:, :, None]
        return Moments.of(values + self.offset, errors.mean(axis=1))

    def _sketch(self, probes: Probes) -> Array:
        return self.operator.apply(probes.signs(self.size, _SKETCH_STREAM))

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
        basis = scipy.linalg.qr(sketch, overwrite_a=True, mode="economic")[0]
        added = (np.ascontiguousarray(basis[:, known:][:, group]) for group in groups)
        on_added = sum(forms.sum(axis=2) for forms in map_blocks(sampler._forms, added, *sharing))
        sampler.method, sampler.basis = "deflated", basis
        sampler._on_basis = self._on_basis + on_added
        return sampler
