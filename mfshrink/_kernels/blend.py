"""Two estimates of each entry of a diagonal, weighed against each other in one pass."""

import numpy as np

from mfshrink._kernels.jit import kernel
from mfshrink._types import Array
from mfshrink.parallel.threads import map_ranges


@kernel(allocates=False, fastmath={"reassoc", "contract"})
def _blend(part: Array, rest: Array, total: Array, mean: Array, squares: Array) -> None:
    count = part.shape[1]
    for row in range(len(part)):
        direct_sum = indirect_sum = first = second = 0.0
        for probe in range(count):
            direct_sum += part[row, probe] ** 2
            indirect_sum += rest[row, probe] ** 2
        # Sums are taken about a value near the mean, so that a small variance keeps its digits.
        centre = total[row] * direct_sum / (direct_sum + indirect_sum + 1e-300)
        for probe in range(count):
            direct, indirect = part[row, probe] ** 2, rest[row, probe] ** 2
            own, other = abs(direct_sum - direct), abs(indirect_sum - indirect)
            own, other = own * np.sqrt(own), other * np.sqrt(other)
            sample = direct + own / (own + other + 1e-300) * (total[row] - indirect - direct)
            first += sample - centre
            second += (sample - centre) ** 2
        mean[row], squares[row] = centre + first / count, max(second - first**2 / count, 0.0)


def blend(part: Array, rest: Array, total: Array) -> tuple[Array, Array]:
    """Estimate E(part^2) in each row, given that E(part^2) + E(rest^2) = total.

    The smaller of the two says more. Each column is weighted by the others in the block, which
    keeps it unbiased. Returns the samples' mean and their sum of squared deviations.
    """
    part, rest, total = (np.ascontiguousarray(array) for array in (part, rest, total))
    mean, squares = np.empty((2, len(part)))

    def rows(start: int, stop: int) -> None:
        _blend(*(array[start:stop] for array in (part, rest, total, mean, squares)))

    map_ranges(rows, len(part), 2 * part.size)
    return mean, squares
