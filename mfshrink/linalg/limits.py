"""Tolerances, memory caps and crossovers that more than one module relies on."""

# An entry or a length this far below the data's own is rounding error: a transform or a few
# projections leave about 13 digits. The same goes for a singular value beside the largest.
ROUNDING = 1e-13
ROUNDING_SQUARED = 1e-26  # the same, for sums of squares

# One eigendecomposition gives eigenvalues above this share of the largest to about 1e-10. Smaller
# ones are found again, once the larger ones are projected out.
RESOLVED_EIGENVALUE = 1e-6

# An iterative search for lam stops where every filter factor is this close to 0, or to 1: the fit
# hardly changes beyond, and the systems get harder. An exact route goes closer, at no extra cost.
NEAR_LIMIT, NEAR_LIMIT_EXACT = 1e-4, 1e-8

# The memory for a basis that only saves work, of which each thread may hold one. A longer Krylov
# basis is made a second time, and a deflation stops growing.
MAX_BASIS_BYTES = 2**29
# The memory for the one basis that a job cannot do without, such as its leading eigenvectors.
MAX_REQUIRED_BASIS_BYTES = 2**32

# The most entries of a dense array that is made unasked from a sparse or implicit one: 256 MB.
MAX_DENSE_ENTRIES = 2**25
# The longest side that a method with no iterative route decomposes, in about a minute.
MAX_DENSE_SIDE = 5000

# Up to this size an operator's matrix takes fewer products than a Lanczos run to full accuracy.
DENSE_OPERATOR = 200

# The most points of a signal that are factorised as a dense matrix: by default, where that beats
# iterating, and on request, where it takes a minute or two.
DENSE_SIGNAL, MAX_DENSE_SIGNAL = 400, 4000

# A spectral measure with more nodes than this is binned, which leaves about as many.
MAX_UNBINNED = 8192
