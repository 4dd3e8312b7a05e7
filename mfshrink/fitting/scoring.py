"""The derivative of Laplace's criterion for one penalty, and the lam that it points to."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mfshrink._arrays import column_products, contiguous, quotient
from mfshrink._devices.block import moved_like, to_device
from mfshrink._types import Array
from mfshrink.engines.problem import Settings
from mfshrink.linalg.cg import Iterate, approximate, ratio_or_zero
from mfshrink.linalg.pencil import Pencil
from mfshrink.parallel.passes import elementwise, map_rows
from mfshrink.probing.probes import Probes

_ENERGY_RTOL, _HIDDEN = 1e-3, 0.3  # as for the rough solves of a search by least squares
# k probes move log lam by 1 / sqrt(k) of its standard error, which is sqrt(2 / tr A^2). They are
# added until that is 0.03, or small beside the standard error itself.
_PROBES_TIMES_SQUARES, _FEWEST, _MOST, _MOST_IF_LONG, _LONG = 2000, 3, 31, 7, 2**17
_LEAP = np.log(30.0)  # the longest step in log lam
_FAINTEST = 0.02  # the least filter factor that a step allows for
_NO_DF = 1e-2
_FEWEST_STEPS, _MOST_STEPS = 6, 200  # of a solve that looks for signal
_SIGNIFICANT, _DOUBTFUL = 3.0, 0.2  # in standard errors; and as a share of a plain excess


@dataclass(frozen=True)
class Slopes:
    """Sums over a working problem at one lam, with an entry for each target.

    Attributes
    ----------
    rss, penalty
        The two parts of the penalised RSS.
    df, n_unit
        The degrees of freedom that the penalty governs, and the others.
    drift
        The derivative of the determinants in log lam, through the weights.
    information
        The penalty, with each direction's part times its filter factor.
    """

    rss: Array
    penalty: Array
    df: Array
    n_unit: Array
    drift: Array
    information: Array

    @classmethod
    def join(cls, parts: "list[Slopes]") -> "Slopes":
        rows = [np.array(np.broadcast_arrays(*vars(part).values())) for part in parts]
        return cls(*np.hstack(rows))


@dataclass
class RowProbes:
    """Signs over the rows of a large problem. One block of solves gives both df and leverages.

    Each search keeps its probes, and solves them from where they were at the last lam.
    """

    settings: Settings
    count: int = _FEWEST
    _starts: dict[tuple[bool, int], Array] = field(default_factory=dict)
    _last: tuple[Pencil, Array, float, float] | None = None  # see `may_hide_signal`

    def _smoothed(self, pencil: Pencil, lam: float, block: Array, key: int) -> tuple[Array, Array]:
        """The whitened smoother's images of a block, and their products with it."""
        totals = column_products(block, block)

        def forms(state: Iterate) -> Array:
            return totals - lam * state.form if pencil.is_dual else state.form

        def goal(state: Iterate) -> Array:
            hidden = pencil.hidden_error(state, lam) / _HIDDEN
            errors = np.maximum(state.energy_error / _ENERGY_RTOL, hidden)
            sizes = np.maximum(forms(state), 1e-12 * totals)
            return ratio_or_zero(errors * (lam if pencil.is_dual else 1), sizes)

        sources = contiguous(pencil.response_rhs(block))
        start = self._starts.get((pencil.is_dual, key))
        start = start if start is not None and start.shape == sources.shape else None
        system, limit = pencil.rough_system(lam), self.settings.max_iter
        state = approximate(system, sources, goal, max_iter=limit, start=start)
        self._starts[pencil.is_dual, key] = x = state.solution
        return block - lam * x if pencil.is_dual else pencil.matmat(x), forms(state)

    def _penalised(self, pencil: Pencil, block: Array) -> Array:
        block = pencil.penalised_part(block)
        if pencil.nullity and pencil.probes_penalty:  # that leaves in a ridge's free columns
            free, _ = pencil.solve(pencil.rmatmat(block), pencil.lam_range[1], 1e-6, None)
            block = block - pencil.matmat(free)
        return block

    def __call__(self, pencil: Pencil, lam: float, pull: Array) -> tuple[float, Array, Array]:
        """The penalised df and leverages; and the smoother's image of `pull`, a whitened column."""
        options, width = self.settings.probing, min(pencil.block, 8)
        most = min(_MOST if pencil.rows < _LONG else _MOST_IF_LONG, options.max_probes)
        placed = to_device(pull, pencil.device)
        leverages, df, squares = np.zeros_like(placed[:, 0]), 0.0, 0.0
        columns = 0
        while (
            columns <= self.count
        ):  # at once, or the few probes of a first round could end a search
            signs = Probes(options.seed, columns, width, pencil.device).signs(pencil.rows)
            if is_first := int(columns == 0):
                signs[:, :1] = placed
            block = self._penalised(pencil, signs)
            images, forms = self._smoothed(pencil, lam, block, columns)
            if is_first:
                image = elementwise(np.positive, images[:, :1])
                noise = elementwise(np.subtract, block[:, -1:], images[:, -1:])
            own = block[:, is_first:], images[:, is_first:]
            squares += sum(map_rows(_add_products, *own, leverages, cost=4))
            df, columns = df + forms[is_first:].sum(), columns + width
            wanted = _PROBES_TIMES_SQUARES * (columns - 1) / max(squares, 1e-9)
            self.count = max(self.count, int(min(wanted, most)))
        self._last = pencil, np.hstack([placed, noise]), df / (columns - 1), squares / (columns - 1)
        return (
            df / (columns - 1),
            moved_like(leverages[:, None] / (columns - 1), pull),
            moved_like(image, pull),
        )

    def may_hide_signal(self, dispersion: float) -> bool:
        """Whether a short solve at the least lam fits more of the last residuals than of noise.

        Columns that nearly repeat each other can hold signal in their differences, and so make
        another minimum at a far lower lam. It would have to repay about the df.
        """
        if self._last is None or self._last[0].is_dual:
            return False
        pencil, pair, df, squares = self._last

        def excess(state: Iterate) -> float:
            """Above 1 if plain. The model's residuals vary more than a probe's, by A - A^2."""
            expected = state.form[1] + max(df - squares, 0)
            plain = 2 * _SIGNIFICANT * np.sqrt(expected) + df
            return float((state.form[0] / dispersion - expected) / (plain + 1e-300))

        def goal(state: Iterate) -> Array:
            """Until it converges, or is well past the fitted directions and leaves no doubt."""
            is_far = state.steps >= _FEWEST_STEPS and state.form[1] > df / 2
            is_clear = not (_DOUBTFUL if is_far else -np.inf) < excess(state) <= 1
            errors = np.maximum(state.energy_error, pencil.hidden_error(state, least))
            return np.zeros(2) if is_clear else np.minimum(errors, 2)

        system = pencil.rough_system(least := pencil.lam_range[0])
        with system.context:
            state = Iterate(system, to_device(pencil.response_rhs(pair), system.device), None)
            state.run(goal, _MOST_STEPS)
        return excess(state) > 1


def _add_products(probes: Array, images: Array, totals: Array) -> float:
    """Add to each row's total; and return the images' sum of squares."""
    totals += np.einsum("ij,ij->i", probes, images)
    return np.einsum("ij,ij", images, images)


def scoring_step(
    lams: Array, slopes: Slopes, on_fit: Array, on_size: Array, ends: tuple[float, float]
) -> tuple[Array, Array]:
    """The next lams, for each target or for all; and -1 or 1 for those at an end of their range.

    The step is Newton's for ``log(penalty / df)``, whose slope the average information gives.
    `on_fit` and `on_size` multiply the penalty and the df.
    """
    terms: Any = on_fit * slopes.penalty, on_fit * slopes.information, on_size * slopes.df
    penalty, information, df = (
        np.maximum(each if lams.size > 1 else each.sum(keepdims=True), 1e-150) for each in terms
    )
    slope = np.clip(quotient(information, penalty), _FAINTEST, 1)
    step = np.clip(np.log(df / penalty) / slope, -_LEAP, _LEAP)
    found = np.clip(lams * np.exp(step), *ends)
    is_top = (step > 0) & ((df < _NO_DF) | (found == ends[1]))
    return found, is_top.astype(int) - (found == ends[0])
