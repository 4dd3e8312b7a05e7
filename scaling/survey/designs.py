"""Seeded designs of several shapes and structures, each with a response."""

import numpy as np
import scipy.signal
import scipy.sparse as sp


def with_response(X, targets=()):
    rng = np.random.default_rng(1)
    signal = X @ rng.standard_normal((X.shape[1], *targets))
    return X, signal / signal.std() + rng.standard_normal(signal.shape)


def gaussian(n, p, targets=()):
    return with_response(np.random.default_rng(0).standard_normal((n, p)), targets)


def correlated(n, p):
    """Neighbouring columns have correlation 0.99."""
    return with_response(scipy.signal.lfilter([0.14], [1, -0.99], gaussian(n, p)[0], axis=1))


def even_sparse(n, p, per_row, targets=()):
    """Columns of nearly equal norm, which leave a diagonal preconditioner nothing to do."""
    rng = np.random.default_rng(0)
    entries = rng.standard_normal(n * per_row), rng.integers(p, size=n * per_row, dtype=np.int32)
    X = sp.csr_array((*entries, np.arange(0, n * per_row + 1, per_row, dtype=np.int32)), (n, p))
    X.sum_duplicates()
    return with_response(X, targets)


def mixed(n, p):
    """Five dense, correlated columns with large means among sparse ones."""
    dense = 50 + 10 * np.random.default_rng(2).standard_normal((n, 5)).cumsum(axis=1)
    sparse, y = even_sparse(n, p, 10)
    return sp.hstack([sparse, dense], "csr"), y + dense[:, 0] / 10
