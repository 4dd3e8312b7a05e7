"""Samples of z'A^k z from products alone, with or without the dominant subspace taken out.

Hutchinson (1989); deflation as in Hutch++ (Meyer, Musco, Musco and Woodruff, 2021).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg

from mfshrink._arrays import CACHED_ENTRIES, EPS, column_products, spans
from mfshrink._types import Array
from mfshrink.estimate import Estimate
from mfshrink.operators.base import BlockOperator
from mfshrink.parallel.runner import map_blocks
from mfshrink.probing.loop import MIN_PROBES, Moments, Sampler
from mfshrink.probing.probes import SKETCH_STREAM, ProbeOptions, Probes
from mfshrink.probing.routes import Measurable

_FEWEST_PAIRS, _AGREEMENT, _MARGIN = 3, 0.1, 1.15
_MISMATCH = 3  # the ratio past which the samples' own variance contradicts the pairs'


@dataclass(frozen=True)
class Paired(Moments):
    """Samples of z'Bz, and estimates of their variance from each pair of probes.

    That variance is at most twice the sum of those of the terms ``z_i (Bz)_i``, and equals it for a
    symmetric B. Where many terms matter, a few pairs agree on it, and the samples are nearly
    normal. The interval then needs neither Student's factor nor an allowance for skew.
    """

    variances: Moments | None = None

    def __add__(self, other: Moments) -> Moments:
        plain, theirs = super().__add__(other), getattr(other, "variances", None)
        if self.variances is None or theirs is None:
            return plain
        return Paired(**vars(plain), variances=self.variances + theirs)

    @cached_property
    def _pairs_agree(self) -> bool:
        pairs = self.variances
        if pairs is None or pairs.count < _FEWEST_PAIRS:
            return False
        is_tight = pairs.squares <= (pairs.count - 1) * (_AGREEMENT * pairs.mean) ** 2
        seen, least = self.squares / (self.count - 1), (self.count >= 2 * MIN_PROBES) / _MISMATCH
        is_borne_out = (least * pairs.mean <= seen) & (seen <= _MISMATCH * pairs.mean)
        return bool(np.all(is_tight & is_borne_out & (pairs.mean > 0)))

    @property
    def least_count(self) -> int:
        return 2 * _FEWEST_PAIRS if self._pairs_agree else MIN_PROBES

    @property
    def widening(self) -> float:
        return 1.0 if self._pairs_agree else super().widening

    def estimate(self, method: str) -> Estimate:
        if self.variances is None or not self._pairs_agree:
            return super().estimate(method)
        return self.normal(_MARGIN * np.sqrt(self.variances.mean / self.count), method)


def _pair_variances(signs: Array, images: Array) -> Array:
    """From each pair of columns, an estimate of twice the summed variances of signs * images."""
    total = np.zeros(signs.shape[1] // 2)
    for rows in spans(len(signs), CACHED_ENTRIES // signs.shape[1]):
        terms = (signs[rows] * images[rows]).ravel()
        gaps = (terms[::2] - terms[1::2]).reshape(-1, len(total))
        total += column_products(gaps, gaps)
    return total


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

    def _halves(self, vectors: Array) -> list[tuple[Array, Array]]:
        """For each power, two blocks whose columns' products are z'B^k z."""
        images, halves = [vectors], []
        for power in self.powers:
            left = power // 2 if self.operator.symmetric else 0
            while len(images) <= power - left:
                images.append(self.operator.apply(images[-1]))
            halves.append((images[left], images[power - left]))
        return halves

    def _read(self, halves: list[tuple[Array, Array]]) -> Array:
        """z'B^k z for each power and column, and the error that inexact products may cause."""
        values, errors = [], []
        for power, (first, second) in zip(self.powers, halves, strict=True):
            values.append(column_products(first, second))
            lengths = np.sqrt([np.einsum("ij,ij", a, a) / a.shape[1] for a in (first, second)])
            share = power * self.owner.accuracy + 8 * EPS
            errors.append(np.full(first.shape[1], share * lengths.prod()))
        return np.array([values, errors])

    def _forms(self, vectors: Array) -> Array:
        return self._read(self._halves(vectors))

    def __call__(self, probes: Probes) -> Moments:
        vectors = probes.signs(self.size)
        if self.basis.size:
            vectors -= self.basis @ (self.basis.T @ vectors)
        halves = self._halves(vectors)
        values, errors = self._read(halves) + self._on_basis[:, :, None]
        moments = Moments.of(values + self.offset, errors.mean(axis=1))
        are_signs = type(probes) is Probes and not self.basis.size
        if not are_signs or probes.count % 2 or any(first is not vectors for first, _ in halves):
            return moments
        variances = np.array([_pair_variances(*half) for half in halves])
        return Paired(**vars(moments), variances=Moments.of(variances))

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
