"""The fused kernels behind a design, against NumPy."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from mfshrink.operators import dense_matrix, sparse_matrix
from mfshrink.operators.design import Design
from mfshrink.operators.matrix import Matrix
from mfshrink.operators.stored import as_stored
from mfshrink.parallel import threads as _threads


@pytest.mark.parametrize("columns", [1, 3, 8, 11])
@pytest.mark.parametrize("kind", ["C", "F", "csr", "csc", "binary"])
@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("threads", [1, 3])
def test_products_match_the_dense_design(monkeypatch, columns, kind, is_large, threads):
    monkeypatch.setattr(_threads, "_HANDOVER", 1e-3)
    if is_large:
        monkeypatch.setattr(Matrix, "exact_limit", 0)
        monkeypatch.setattr(sparse_matrix, "KERNEL_ENTRIES", 0)
        monkeypatch.setattr(dense_matrix, "CACHED_ENTRIES", 100)
    rng = np.random.default_rng(0)
    X = (rng.random((90, 20)) < 0.3) * (1.0 if kind == "binary" else rng.normal(size=(90, 20)))
    X[[0, 40, 89]] = 0
    rows, scale, means = rng.random(90), rng.random(20), rng.random(20)
    stored = sp.csr_array(X).asformat(kind.replace("binary", "csr")) if kind[1:] else X.copy(kind)
    design = Design(as_stored(stored), rows, scale, None, means)
    with _threads.thread_limit(threads):
        for matrix, array, w in (
            (design.matrix, X, rows),
            (design.matrix.transposed(), X.T, scale),
        ):
            assert_allclose(matrix.moments(w), [w @ array, w @ array**2], atol=1e-12)
    dense = rows[:, None] * (X - means) * scale
    for ours, theirs in ((design, dense), (design.transposed(), dense.T)):
        block = rng.standard_normal((ours.shape[1], columns))
        shifts = rng.random(len(block))
        expected = (theirs.T @ theirs + np.diag(shifts)) @ block
        with _threads.thread_limit(threads):
            assert_allclose(ours.apply(block), theirs @ block, atol=1e-12)
            assert_allclose(
                ours.apply_adjoint(theirs @ block), theirs.T @ theirs @ block, atol=1e-11
            )
            assert_allclose(ours.gram(block, shifts), expected, atol=1e-11)
            assert_allclose(ours.formed_gram, theirs.T @ theirs, atol=1e-11)
