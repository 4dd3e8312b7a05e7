"""Spectral measures with millions of nodes, condensed to a few thousand."""

import numpy as np

from mfshrink._arrays import least_positive, spans
from mfshrink._types import Array
from mfshrink.parallel.passes import reduce_rows
from mfshrink.parallel.threads import map_ranges

# A float without this many of its low bits is the lower edge of one of 64 bins to the octave.
_SHIFT = 46
_CHUNK = 2**16


def binned(values: Array, weights: Array) -> tuple[Array, Array]:
    """Fewer values, and weights that give the same smooth integrals to about 1e-5.

    `values` are finite and not negative, and `weights` has a row for each. A weight is shared
    between the two edges of its bin, keeping the mean. The edges depend on `values` alone, and 0
    stays 0.
    """
    largest = reduce_rows(np.maximum, np.max, values)
    least = min(least_positive(values), largest)
    first, last = (np.array([least, largest]).view(np.int64) >> _SHIFT) - [1, 0]
    size = last - first + 2

    def sums(start: int, stop: int) -> Array:
        total = np.zeros((weights.shape[1], size))
        for rows in spans(stop - start, _CHUNK):
            bits = values[start:stop][rows].view(np.int64)
            bins = np.maximum((bits >> _SHIFT) - first, 0)
            upper_share = (bits & (2**_SHIFT - 1)) * 2.0**-_SHIFT
            for out, column in zip(total, weights[start:stop][rows].T, strict=True):
                raised = np.bincount(bins, column * upper_share, size)
                out += np.bincount(bins, column, size) - raised
                out[1:] += raised[:-1]
        return total

    edges = ((first + np.arange(size)) << _SHIFT).view(np.float64)
    edges[0] = 0.0
    return edges, np.sum(map_ranges(sums, len(values), 30 * weights.size), axis=0).T
