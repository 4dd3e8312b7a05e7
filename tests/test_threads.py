"""Work that is spread over threads gives what one thread gives."""

import threading
from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp

import mfshrink as mf
from mfshrink._kernels import scatter
from mfshrink._kernels.sparse import Rows
from mfshrink.operators import sparse_arrays
from mfshrink.operators.sparse_matrix import SparseMatrix
from mfshrink.parallel import passes, threads
from mfshrink.parallel.threads import side_by_side, thread_count, thread_limit
from mfshrink.structures.circulant import fourier
from mfshrink.structures.series import halves


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr(threads, "_HANDOVER", 1e-3)
    monkeypatch.setattr(passes, "_PIECE", 50)
    monkeypatch.setattr(passes, "_LARGE", 200)
    monkeypatch.setattr(sparse_arrays, "_FEW_OPERATIONS", 0)
    monkeypatch.setattr(sparse_arrays, "_WORTH_A_KERNEL", 0)
    with thread_limit(7):
        yield


def skewed(seed, n=900, p=700):
    """Columns met as 1 / rank, with empty rows at each end and one row that holds most entries."""
    rng = np.random.default_rng(seed)
    rows = np.concatenate([rng.integers(3, n - 3, 6 * n), np.full(seed % 2 * 8 * n, n // 2)])
    columns = (p ** rng.random(rows.size)).astype(int)
    return sp.csr_array((rng.standard_normal(rows.size), (rows, columns)), (n, p))


def test_calls_within_calls_share_out_the_threads():
    meeting = threading.Barrier(6, timeout=60)

    def inner():
        meeting.wait()
        return thread_count()

    assert side_by_side([partial(side_by_side, [inner] * 3)] * 2) == [[1] * 3] * 2
    assert side_by_side([partial(pow, k, 2) for k in range(40)]) == [k**2 for k in range(40)]
    assert thread_count() == 7


def test_the_first_error_reaches_the_caller_and_the_threads_go_on_working():
    with pytest.raises(ValueError, match="'a'"):
        side_by_side([partial(int, text) for text in "12a4b"])
    assert side_by_side([partial(int, text) for text in "12345"]) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("order", "CF")
def test_passes_match_numpy(order):
    rng = np.random.default_rng(0)
    a = np.asarray(rng.standard_normal((31, 31)), order=order)
    row, column = rng.random(31), rng.random((31, 1))
    np.testing.assert_array_equal(passes.elementwise(np.multiply, a, row), a * row)
    np.testing.assert_array_equal(passes.elementwise(np.greater, a, column), a > column)
    found = passes.elementwise(lambda a, b, c: np.where(a > c, a, b), a, column, 0.3)
    np.testing.assert_array_equal(found, np.where(a > 0.3, a, column))
    np.testing.assert_array_equal(passes.copy_into(a.copy("K"), row), np.tile(row, (31, 1)))
    np.testing.assert_allclose(
        passes.reduce_rows(np.add, np.dot, a.ravel(), a.ravel()), np.sum(a**2)
    )
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        passes.elementwise(np.reciprocal, np.arange(999.0)[::-1])


@pytest.mark.parametrize("most_slots", [20, 60_000])
@pytest.mark.parametrize("seed", range(4))
def test_gram_products_without_an_output_for_each_thread(seed, most_slots, monkeypatch):
    monkeypatch.setattr(scatter, "_MOST_SLOTS", most_slots)
    X, rng = skewed(seed, p=700 if seed < 2 else 150), np.random.default_rng(seed)
    X.data[:] = 1 if seed % 3 == 0 else X.data
    (n, p), rows = X.shape, Rows(X)
    weights, left = rng.random((2, n))
    for width in (1, 3, 11):
        block, offsets = rng.standard_normal((p, width)), rng.standard_normal(width)
        T = weights[:, None] * (X.toarray() @ block - np.outer(left, offsets))
        out, totals, _ = rows.sweep(block, weights, left, offsets)
        np.testing.assert_allclose(out, X.toarray().T @ T, atol=1e-8)
        np.testing.assert_allclose(totals, left @ T)
        for count in (1, 2, 7):
            with thread_limit(count):
                twice = rows.sweep(block, weights, left, offsets, onto=out.copy())[0]
                back, product = (
                    rows.sweep(None, data=T)[0],
                    rows.sweep(block, keeps=True, adds=False),
                )
                summed = rows.sweep(block, weights, left, offsets, data=T, keeps=True)[2]
            np.testing.assert_allclose(twice, 2 * out, atol=1e-8)
            np.testing.assert_allclose(back, out, atol=1e-8)
            np.testing.assert_allclose(product[2], X @ block, atol=1e-8)
            np.testing.assert_allclose(summed, T + weights[:, None] * T, atol=1e-8)
    assert 7 in rows._plans


def test_the_buffer_does_not_grow_with_the_threads_times_the_columns():
    X = skewed(0, n=9000, p=5000)
    rows = Rows(X)
    with thread_limit(16):
        rows.sweep(np.ones((5000, 8)))
    assert rows._plans[16].size <= 9000 + X.nnz / 8


@pytest.mark.parametrize("seed", range(2))
def test_sparse_operations_match_dense_ones(seed):
    X, other = skewed(seed, p=60), skewed(seed + 2, p=60)
    dense, rng = X.toarray(), np.random.default_rng(seed)
    transposed = sparse_arrays.to_csr(X.T)
    assert transposed.format == "csr" and transposed.has_sorted_indices
    np.testing.assert_array_equal(transposed.toarray(), dense.T)
    product = sparse_arrays.sparse_product(transposed, other)
    np.testing.assert_allclose(product.toarray(), dense.T @ other.toarray(), atol=1e-9)
    for array in (X, X.T):
        for width in (1, 5, 40):
            block = rng.standard_normal((array.shape[1], width))
            found = sparse_arrays.sparse_product(array, block)
            np.testing.assert_allclose(found, array.toarray() @ block, atol=1e-9)


@pytest.mark.parametrize("rows", [63, 64, 65, 66, 127, 130])
@pytest.mark.parametrize("columns", [70, 131])
def test_the_four_step_transform_is_the_fft(rows, columns):
    x = np.random.default_rng(rows).standard_normal(rows * columns)
    waves = np.fft.rfft(x)
    np.testing.assert_allclose(fourier.rfft(x, rows), waves, atol=1e-12)
    np.testing.assert_allclose(fourier.irfft(waves, len(x), rows), x, atol=1e-14)


@pytest.mark.parametrize("order", [1, 2, 3, 4, "spline"])
@pytest.mark.parametrize("case", ["plain", "gap at the middle", "empty half", "uneven"])
def test_a_series_in_halves_is_the_series_whole(order, case, monkeypatch):
    monkeypatch.setattr(halves, "_LONG", 0)
    rng, n = np.random.default_rng(0), 61
    y = np.sin(np.arange(n) / 9) + 0.1 * rng.standard_normal(n)
    y[{"gap at the middle": slice(24, 39), "empty half": slice(28, n)}.get(case, slice(0))] = np.nan
    options = {"weights": 10 ** rng.uniform(-3, 3, n)} if case == "uneven" else {}
    if options:
        count = n - (1 if order == "spline" else order)
        options["penalty"] = 10 ** rng.uniform(-2, 2, count)
    x = np.cumsum(rng.random(n))
    model = (
        mf.Spline(x, **options) if order == "spline" else mf.Whittaker(n, order=order, **options)
    )

    def results(lam):
        fit = model.fit(y, lam, criterion="reml")
        return np.r_[fit.score, fit.df.value, fit.fitted, fit.stderr, fit.loo_residuals]

    for lam in (1e-3, 30.0, 1e15):
        with thread_limit(1):
            whole = results(lam)
        np.testing.assert_allclose(results(lam), whole, rtol=1e-9, atol=1e-11)


def test_a_full_sparse_matrix_forms_its_gram_matrix_in_slabs():
    rng = np.random.default_rng(0)
    X, weights = rng.standard_normal((3000, 25)), rng.random(3000)
    found = SparseMatrix(sp.csr_array(X)).dense_gram(weights)
    np.testing.assert_allclose(found, X.T @ (weights[:, None] * X), atol=1e-10)
