"""Traces of functions of a symmetric operator, from one Lanczos run per probe."""

from collections.abc import Callable, Sequence

import numpy as np

from mfshrink._devices.block import to_host
from mfshrink._types import Array
from mfshrink.linalg.lanczos import quadrature
from mfshrink.linalg.measure import Measure
from mfshrink.probing.loop import Moments, Sampler
from mfshrink.probing.probes import Probes
from mfshrink.probing.routes import Measurable, SpectralForm, TraceRequest

# The rules of two degrees can agree on a steep filter by chance, but not also on these neighbours.
_NEIGHBOURS = (0.8, 1.25)
_SAFETY = 10


class QuadratureSampler(Sampler):
    """Samples of the traces of some filters of a form's operator, whose eigenvalues are at most
    `top`. Means run over the filters, then the powers. `control` maps probes to a measure over
    those eigenvalues that is 0 on average, and cancels much of their noise.
    """

    method = "lanczos"
    size: int

    def __init__(
        self,
        owner: Measurable,
        form: SpectralForm,
        filters: Sequence[Callable[[Array], Array]],
        top: float,
        request: TraceRequest,
        control: Callable[[Array], Measure] | None = None,
    ) -> None:
        self.control = control
        self.form, self.filters, self.top, self.request = form, filters, top, request
        self.size, self.block = form.operator.shape[0], owner.probe_block
        self.concurrent, self.accuracy = owner.concurrent, owner.accuracy
        self.device = form.operator.device

    def _functions(self, nodes: Array) -> Array:
        """Shape (1 + neighbours, filters, powers, nodes)."""
        shifted = np.minimum(np.outer((1, *_NEIGHBOURS), nodes), self.top)
        kept = np.stack([shrink(shifted) for shrink in self.filters], axis=1)
        return kept[:, :, None] ** np.reshape(self.request.powers, (-1, 1))

    def __call__(self, probes: Probes) -> Moments:
        request, n_unit = self.request, self.form.n_unit
        least = np.full((len(request.powers), 1), float(n_unit))
        signs = probes.signs(self.size)
        found = quadrature(
            self.form.operator.apply,
            signs,
            self._functions,
            rtol=0.1 * request.rtol,
            atol=np.maximum(0.5 * request.bias_allowed(least)[:, 0], 1e-14 * self.size),
            lower=0.0,
            upper=self.top,
        )
        values, errors = (a[0].reshape(-1, probes.count) for a in (found.values, found.errors))
        # The error is estimated, not bounded, so it gets a margin where the tolerance has room.
        margin = np.minimum(_SAFETY * errors, 0.1 * request.rtol * np.abs(values))
        errors = np.maximum(errors, margin) + self.accuracy * np.abs(values)
        if self.control is not None:
            correction = self.control(signs)
            shares = self._functions(correction.nodes[:, 0])[0].reshape(len(values), -1)
            values = values + to_host(shares @ correction.weights)
        return Moments.of(values + n_unit, errors.mean(axis=1))
