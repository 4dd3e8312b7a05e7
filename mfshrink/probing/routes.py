"""What an operator can tell those who measure it. Every hook is optional."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from mfshrink._devices.block import to_host
from mfshrink._types import Array
from mfshrink.linalg.measure import Measure
from mfshrink.operators.base import BlockOperator, StoredOperator, UserOperator, as_operator
from mfshrink.probing.loop import Sampler
from mfshrink.probing.probes import CHECK_STREAM, Probes, fitting_block

_LONG = 10_000
SYMMETRIC = 2e-8  # an operator of less `asymmetry` may be treated as symmetric
# An operator that wraps an iterative solver or single precision is symmetric only to about this.
MOST_ASYMMETRY = 1e-3


@dataclass(frozen=True)
class Eigenvalues:
    """Eigenvalues, each `counts` times (once if None). Zeros may be left out.

    `complements`, if given, holds 1 - values without the cancellation.
    """

    values: Array
    counts: Array | None = None
    complements: Array | None = None

    @classmethod
    def of_projection(cls, rank: float) -> "Eigenvalues":
        return cls(np.ones(1), np.array([rank]))


@dataclass(frozen=True)
class SpectralForm:
    """The smoother's nonzero eigenvalues: `n_unit` ones, and `filter` of those of `operator`.

    The operator is symmetric; no filter means the identity.
    """

    operator: BlockOperator
    filter: Callable[[Array], Array] | None = None
    n_unit: int = 0


@dataclass(frozen=True)
class TraceRequest:
    """Traces of these powers are wanted, to ``max(atol, rtol * |trace|)``."""

    powers: tuple[int, ...]
    rtol: float
    atol: float

    def bias_allowed(self, values: Array) -> Array:
        """The share of the tolerance that solver or quadrature error may take."""
        return 0.2 * np.maximum(self.atol, self.rtol * np.abs(values))


class Measurable(BlockOperator):
    """A square operator that may know cheaper ways to be measured than plain probes.

    Attributes
    ----------
    lam, weights, self_adjoint
        As for a `Smoother`, if it is one.
    n_unit
        How many eigenvalues are known to be exactly 1.
    accuracy
        The relative error of a product.
    probe_block
        The number of columns worth multiplying together.
    concurrent
        Whether several threads may multiply at once.
    stored
        The same operator with its entries, if they are at hand.
    """

    lam: float | tuple[float, ...] | None = None
    weights: Array | None = None
    self_adjoint = False
    n_unit = 0
    accuracy = 0.0
    probe_block = 8
    concurrent = True
    stored: StoredOperator | None = None

    @property
    def shrinks(self) -> bool:
        """Whether the diagonal is known to lie in [0, 1]."""
        return self.self_adjoint and self.lam is not None and bool(np.min(self.lam) >= 0)

    def proves_symmetric(self) -> bool:
        """Whether A is symmetric. An operator that does not know may spend products to find out."""
        return self.symmetric

    def with_accuracy(self, accuracy: float) -> Self:
        """The same operator, with products of another accuracy."""
        other = copy(self)
        other.accuracy = accuracy
        return other

    def eigenvalues(self) -> Eigenvalues | None:
        """All the eigenvalues, if they are cheap."""
        return None

    def exact_trace(self, power: int) -> float | None:
        """tr(A^power), if it is cheap."""
        known = self.eigenvalues()
        if known is None:
            return None
        terms = np.ravel(known.values) ** power
        return float(terms.sum() if known.counts is None else terms @ np.ravel(known.counts))

    def generating_function(self, points: Array) -> Array | None:
        """The product of ``1 - q + q t`` over the eigenvalues q, at complex t, if it is cheap."""
        return None

    def exact_diagonal(self) -> Array | None:
        """The diagonal, if it is cheap."""
        return None

    def spectral_form(self) -> SpectralForm | None:
        """A symmetric, and if possible smaller, operator that gives the same eigenvalues."""
        return SpectralForm(self) if self.symmetric else None

    def trace_sampler(self, request: TraceRequest) -> Sampler | None:
        """A sampler with less variance or cost than z'Az. Its means have one entry per power."""
        return None

    def diagonal_sampler(self, atol: float) -> Sampler | None:
        """A sampler of the diagonal with less variance or cost than z * Az, and bias under atol."""
        return None

    def control(self, widening: float) -> Callable[[Array], Measure] | None:
        """A control variate for `QuadratureSampler`, for a filter that passes so much more."""
        return None

    def directly(self) -> "Measurable | None":
        """The same operator by a direct method, if this one iterates and may give way to it."""
        return None

    def hurried(self, n_products: int) -> "Measurable | None":
        """The same operator, but it fails once so many products would cost more than `directly`.

        None if they are sure to.
        """
        return self


class Opaque(Measurable):
    """An operator known only by its products. It may hold state, so threads take turns."""

    concurrent = False

    def __init__(self, operator: BlockOperator) -> None:
        super().__init__(operator.shape)
        self.operator, self.symmetric = operator, operator.symmetric
        self.self_adjoint, self.row_labels = operator.symmetric, operator.row_labels
        self.device, self.accuracy = operator.device, operator.rounding
        self.stored = operator if isinstance(operator, StoredOperator) else None
        # Long columns that are multiplied one by one share nothing, so spend no more than needed.
        is_columnwise = isinstance(operator, UserOperator) and not operator.takes_blocks
        most = 2 if is_columnwise and self.shape[0] >= _LONG else 8
        self.probe_block = fitting_block(self.shape[0], most)

    def apply(self, block: Array) -> Array:
        return self.operator.apply(block)

    def apply_adjoint(self, block: Array) -> Array:
        return self.operator.apply_adjoint(block)

    def exact_diagonal(self) -> Array | None:
        return None if self.stored is None else self.stored.diagonal.copy()

    def proves_symmetric(self) -> bool:
        return self.symmetric or asymmetry(self) <= max(SYMMETRIC, 10 * self.accuracy)


def asymmetry(operator: BlockOperator, seed: int = 0) -> float:
    """About ``|A - A'| / |A|`` in the Frobenius norm, from x'Ay - y'Ax for three random pairs."""
    vectors = Probes(seed, 0, 3, operator.device).normals(operator.shape[0], CHECK_STREAM)
    images = operator.apply(vectors)
    forms = to_host(vectors.T @ images)
    return float(np.abs(forms - forms.T).max() * 3**0.5 / (np.linalg.norm(images) or 1.0))


def as_measurable(operator: Any, name: str = "A") -> Measurable:
    """Our smoothers unchanged; any other square matrix or operator, wrapped."""
    if isinstance(operator, Measurable):
        return operator
    if hasattr(operator, "smoother"):
        raise TypeError(f"{name} must be a smoother: pass fit.smoother or model.smoother(lam)")
    return Opaque(as_operator(operator, name))


def held_measurable(operator: Any, name: str = "A") -> Measurable:
    """The same for a smoother that outlives the call, so that a matrix must be copied."""
    measurable = as_measurable(operator, name)
    if measurable is not operator and (stored := measurable.stored) and stored is not operator:
        stored.matrix = stored.matrix.copy()
    return measurable
