"""Samples of z'A^k z from products alone, with or without the dominant subspace taken out.

Hutchinson (1989); deflation as in Hutch++ (Meyer, Musco, Musco and Woodruff, 2021).
"""

from copy import copy
from typing import Any, Self

import numpy as np

from mfshrink._arrays import EPS, column_products, contiguous, spans
from mfshrink._blocks import orthonormalised
from mfshrink._devices.block import to_host
from mfshrink._types import Array
from mfshrink.linalg.limits import MAX_BASIS_BYTES
from mfshrink.operators.base import BlockOperator
from mfshrink.parallel.runner import map_blocks
from mfshrink.probing.groups import Groups
from mfshrink.probing.loop import Excess, Moments, Sampler, gather, probes_needed
from mfshrink.probing.probes import SKETCH_STREAM, ProbeOptions, Probes
from mfshrink.probing.routes import Measurable

FIRST_RANK = 16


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
    that the basis needs to hold the bulk of it. With `groups`, each power has a sample for each,
    of the sum of z * B^k z over its rows.
    """

    size: int
    rank_left = np.inf
    basis: Array | None = None

    def __init__(
        self,
        owner: Measurable,
        operator: BlockOperator,
        powers: tuple[int, ...],
        offset: float = 0,
        groups: Groups | None = None,
    ) -> None:
        self.owner, self.operator, self.powers, self.offset = owner, operator, powers, offset
        self.size, self.block, self.groups = operator.shape[0], owner.probe_block, groups
        self.concurrent, self.device = owner.concurrent, operator.device
        # Traces over the basis, and their errors.
        self._on_basis = np.zeros((2, len(powers) * len(groups or [0])))

    @property
    def rank(self) -> int:
        return 0 if self.basis is None else self.basis.shape[1]

    def _forms(self, vectors: Array) -> Array:
        """z'B^k z for each power and column, and the error that inexact products may cause."""
        images, values, errors, groups = [vectors], [], [], self.groups
        sums = column_products if groups is None else groups.sums
        for power in self.powers:
            left = power // 2 if self.operator.symmetric and groups is None else 0
            while len(images) <= power - left:
                images.append(self.operator.apply(images[-1]))
            first, second = images[left], images[power - left]
            values.append(np.atleast_2d(sums(first, second)))
            lengths = np.sqrt([np.atleast_2d(sums(a, a)).mean(axis=1) for a in (first, second)])
            share = power * self.owner.accuracy + 8 * EPS
            errors.append(np.broadcast_to(share * lengths.prod(axis=0)[:, None], values[-1].shape))
        return np.array([np.vstack(values), np.vstack(errors)])

    def _vectors(self, probes: Probes) -> Array:
        vectors = probes.signs(self.size)
        if self.basis is not None:
            vectors -= self.basis @ (self.basis.T @ vectors)
        return vectors

    def __call__(self, probes: Probes) -> Moments:
        values, errors = self._forms(self._vectors(probes)) + self._on_basis[:, :, None]
        return Moments.of(values + self.offset, errors.mean(axis=1))

    def _sketch(self, probes: Probes) -> Array:
        return self.operator.apply(probes.signs(self.size, SKETCH_STREAM))

    def deflated(self, rank: int, options: ProbeOptions) -> Self:
        """The sampler whose basis has grown to `rank` columns, by a sketch of the range."""
        known, sampler = self.rank, copy(self)
        groups = spans(rank - known, self.block)
        sampler.basis = None  # so that it is light to send to workers
        sharing = len(groups), options.client, self.concurrent
        probes = (
            Probes(options.seed, known + g.start, g.stop - g.start, self.device) for g in groups
        )
        images = map_blocks(sampler._sketch, probes, *sharing)
        basis, upper = orthonormalised(
            np.hstack([*([] if self.basis is None else [self.basis]), *images])
        )
        # The last columns sketch what the earlier ones left of the range.
        last = (rank - known) // 2
        sampler.rank_left = _effective_rank(to_host(upper[-last:, -last:]))
        added = (contiguous(basis[:, known:][:, group]) for group in groups)
        on_added = sum(forms.sum(axis=2) for forms in map_blocks(sampler._forms, added, *sharing))
        sampler.method, sampler.basis = "deflated", basis
        sampler._on_basis = self._on_basis + on_added
        return sampler


def costs_more_than(*limits: float) -> Any:
    """A rule for `gather` to give up by."""
    return lambda moments, needed: moments.count >= 8 and needed > min(limits)


def with_deflation(
    candidate: ProductSampler,
    best: Sampler,
    moments: Moments,
    options: ProbeOptions,
    excess: Excess,
    exact_cost: float,
) -> tuple[Sampler, Moments]:
    """Double the deflated subspace for as long as that promises to save probes."""
    first = slice(len(candidate.groups or [0]))  # the first power
    mean = abs(moments.mean[first].sum())
    variance = moments.squares[first].sum() / max(1, moments.count - 1)
    # A smoother's eigenvalues that matter number about df, and at most 2 mean^2 / variance.
    dominant = min(max(mean, 1), 2 * mean**2 / max(variance, 1e-100))
    rank = max(FIRST_RANK, 8 * int(np.ceil(dominant / 4)))
    most = min(candidate.size, options.max_probes) / 2
    largest = min(MAX_BASIS_BYTES // (8 * candidate.size), exact_cost / 3, most)
    while rank <= largest and (needed := probes_needed(moments, excess)) > max(
        moments.count, 4 * (rank - candidate.rank)
    ):
        candidate = candidate.deflated(rank, options)
        trial = gather(candidate, options, excess, give_up=costs_more_than(2 * rank))
        remaining = probes_needed(trial, excess)
        if remaining < needed:
            best, moments = candidate, trial
        # Where eigenvalues cancel, a basis gains little until it holds nearly all of them.
        is_in_reach = candidate.rank_left <= min(largest - rank, min(needed, remaining) / 8)
        if remaining > needed / 2 and rank > 4 * dominant and not is_in_reach:
            break
        rank = min(2 * rank, max(rank + FIRST_RANK, int(largest)))
    return best, moments
