"""A design in row chunks gives the fit of the same design in memory."""

import gc
import os
import pickle
import weakref
from contextvars import copy_context

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
import xarray
from distributed import Client, LocalCluster

import mfshrink as mf
from mfshrink.parallel import chunks, placement, rounds, tree
from mfshrink.parallel.columns import ColumnBlock
from mfshrink.parallel.partitioned import read_stored
from mfshrink.parallel.threads import thread_limit

# Workers that are threads of this process, but talk over loopback.
HERE = {
    "processes": False,
    "protocol": "tcp://",
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
}


def small(n, p, sparse):
    rng = np.random.default_rng(n)
    X = rng.standard_normal((n, p)) * (rng.random((n, p)) < 0.5)
    X[:, 0] = 1.7e9 + 3e7 * rng.random(n)
    weights = rng.random(n) * (rng.random(n) < 0.8)
    return sp.csr_array(X) if sparse else X, rng.standard_normal(n), weights


def reference(X, y, weights, lam):
    X = X.toarray() if sp.issparse(X) else X
    X = X - weights @ X / weights.sum()
    scale = np.sqrt(weights @ X**2)
    X = X / scale
    gram = X.T @ (weights[:, None] * X)
    inverse = np.linalg.inv(gram + lam * np.eye(len(gram)))
    return inverse @ X.T @ (weights * y) / scale, 1 + np.trace(inverse @ gram)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("shape", [(60, 9), (60, 90)])
def test_small_designs_are_exact(in_files, shape, sparse):
    X, y, weights = small(*shape, sparse)
    chunked, _ = in_files(X, [0, 1, 2, 9, 9, 20, 31, 33, 50, 60])
    fit = mf.Ridge(chunked, weights=weights, standardize=True).fit(y, 0.3)
    coef, df = reference(X, y, weights, 0.3)
    np.testing.assert_allclose(fit.coef, coef, rtol=1e-7)
    assert fit.df.value == pytest.approx(df)
    np.testing.assert_allclose(fit.predict(chunked), fit.fitted, atol=1e-9)


LAYOUTS = {
    "split by column": lambda X: da.from_array(X, (17, 4)),
    "sparse, split by column": lambda X: da.from_array(X, (17, 4)).map_blocks(sp.coo_array),
    "columns only": lambda X: da.from_array(X, (-1, 2)),
    "unknown sizes": lambda X: (twice := da.from_array(np.vstack([X, X + 999]), (25, -1)))[
        twice[:, 1] < 500
    ],
    "shared tasks": lambda X: (A := da.from_array(X, (17, -1))) - (A.mean(axis=0) - X.mean(axis=0)),
    "one row a chunk": lambda X: da.from_array(X, (1, -1)),
    "int8": lambda X: da.from_array(X.astype(np.int8), (17, -1)),
    "xarray": lambda X: xarray.DataArray(da.from_array(X, (17, -1))),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_same_fit(layout, monkeypatch):
    monkeypatch.setattr(chunks, "_DENSE_BAND_BYTES", 2000)
    rng = np.random.default_rng(0)
    X, y = rng.integers(-99, 99, (60, 9)).astype(float), rng.standard_normal(60)
    fit = mf.Ridge(LAYOUTS[layout](X)).fit(y, 5.0)
    np.testing.assert_allclose(fit.coef, mf.Ridge(X).fit(y, 5.0).coef, rtol=1e-9)


def test_chunks_that_cannot_be_used(monkeypatch):
    X = np.ones((40, 6))
    with pytest.raises(ValueError, match="2 axes"):
        mf.Ridge(da.ones(5))
    with pytest.raises(ValueError, match="empty"):
        mf.Ridge((A := da.ones((5, 2)))[A[:, 0] < 0])
    with pytest.raises(TypeError, match="complex"):
        mf.Ridge(da.from_array(X * 1j))
    with pytest.raises(ValueError, match=r"shape \(40, 6\), but .* declares \(41, 6\)"):
        mf.Ridge(da.from_delayed(dask.delayed(X), (41, 6), float))
    X[27, 3] = np.nan
    with pytest.raises(ValueError, match=r"nan at index \(7, 3\) .* starts at row 20"):
        mf.Ridge(da.from_array(X, (10, 6)))
    monkeypatch.setattr(chunks, "_MAX_SPARSE_BAND_BYTES", 1000)
    with pytest.raises(ValueError, match="chunks of whole rows"):
        mf.Ridge(da.ones((40, 6), chunks=(40, 2)).map_blocks(sp.csr_array))


@pytest.mark.parametrize("wide", [False, True])
def test_large_designs_stream_from_disk(in_files, large, wide, monkeypatch):
    monkeypatch.setattr(placement, "_LOCAL_BYTES", 0)
    X, y, _ = large
    X, y = (X.T.tocsr(), y[:1100]) if wide else (X, y)
    chunked, readers = in_files(X, [0, 400, len(y)])
    weights = np.linspace(0, 2, len(y))
    fit, expected = (mf.Ridge(A, weights=weights).fit(y, 20.0) for A in (chunked, X))
    np.testing.assert_allclose(fit.coef, expected.coef, atol=1e-6)
    assert len(readers()) > 2 * fit.solve.iterations > 0


def test_one_hot_chunks_get_the_heavy_block_preconditioner():
    rng = np.random.default_rng(0)
    fine = rng.integers(0, 1500, 20_000)
    codes = np.column_stack(
        [fine, 1500 + fine % 30, 1530 + fine % 5, rng.integers(1535, 1550, 20_000)]
    )
    X = sp.csr_array((np.ones(codes.size), codes.ravel(), np.arange(0, codes.size + 1, 4)))
    y = rng.standard_normal(20_000)
    chunked = mf.Ridge(da.from_array(sp.csr_matrix(X), (7000, -1), asarray=False))
    fit, expected = chunked.fit(y, 1.0), mf.Ridge(X).fit(y, 1.0)
    assert chunked.regression.primal._heavy_block is not None
    assert abs(fit.solve.iterations - expected.solve.iterations) <= 1
    np.testing.assert_allclose(fit.coef, expected.coef, atol=1e-5)


@pytest.mark.parametrize("last", [2.0, 2.5])
def test_chunks_know_whether_they_hold_whole_numbers(last):
    # That lets a search stop its solve at the least lam sooner.
    X = sp.csr_matrix(np.diag([1.0, 3.0, 1.0, last]))
    matrix = read_stored(da.from_array(X, (1, -1), asarray=False))
    assert matrix.holds_whole_numbers == (last == 2)


def test_workers_load_each_chunk_once_and_give_the_local_answer(
    client, in_files, large, eventually
):
    X, y, cuts = large
    chunked, readers = in_files(X, cuts)
    weights = np.linspace(1, 2, len(y))
    model = mf.Ridge(chunked, weights=weights)
    here = model.fit(y)
    df = here.df.value
    readers()
    there = model.fit(y, client=client)
    assert (there.lam, there.df.value) == pytest.approx((here.lam, df), rel=1e-7)
    assert there.df.n_probes == here.df.n_probes
    np.testing.assert_allclose(there.coef, here.coef, atol=1e-7)
    pids = readers()
    assert len(pids) == len(cuts) - 1
    assert set(pids) == set(client.run(os.getpid).values())
    assert there.lam == pytest.approx(mf.Ridge(X, weights=weights).fit(y).lam, rel=1e-3)
    del model, here, there
    eventually(lambda: gc.collect() >= 0 and not client.who_has())


def test_the_client_of_trace_reaches_the_chunks(client, in_files, large):
    X, _, cuts = large
    chunked, readers = in_files(X, cuts)
    A = mf.Ridge(chunked).smoother(10.0)
    here = mf.trace(A)
    readers()
    assert mf.trace(A, client=client).value == pytest.approx(here.value, rel=1e-9)
    assert set(readers()) == set(client.run(os.getpid).values())


@pytest.mark.parametrize("loads", [3, 2], ids=["by a call", "by tasks"])
def test_chunks_that_do_not_fit_are_loaded_in_every_round(client, in_files, monkeypatch, loads):
    monkeypatch.setattr(placement, "_MOST_LOADS", loads)
    monkeypatch.setattr(placement, "_WORKER_SHARE", 0)
    X, y, weights = small(60, 9, sparse=False)
    chunked, readers = in_files(X, range(0, 61, 10))
    with client.as_current():
        matrix = read_stored(chunked)
        assert os.getpid() not in readers()
        if loads == 3:
            monkeypatch.setattr(rounds, "compute", None)
        for _ in range(2):
            np.testing.assert_allclose(matrix.adjoint_product(y[:, None])[:, 0], y @ X)
            assert len(readers()) == 6
        np.testing.assert_allclose(matrix.moments(weights)[0], weights @ X)


def test_a_persisted_array_is_used_where_it_is(client, in_files):
    X, y, _ = small(60, 9, sparse=False)
    chunked, readers = in_files(X, range(0, 61, 20))
    persisted = client.persist(chunked)
    fit = mf.Ridge(persisted[:, 1:]).fit(y, 1.0)
    np.testing.assert_allclose(fit.coef, mf.Ridge(X[:, 1:]).fit(y, 1.0).coef)
    np.testing.assert_allclose(
        mf.Ridge(persisted).fit(y, 1.0).fitted, mf.Ridge(X).fit(y, 1.0).fitted
    )
    assert len(readers()) == 3


def test_a_fit_pickles_and_outlives_its_client(client):
    X, y, _ = small(60, 9, sparse=False)
    fit = mf.Ridge(da.from_array(X, (20, -1))).fit(y, 1.0, client=client)
    copy = pickle.loads(pickle.dumps(fit))
    client.close()
    for each in (fit, copy):
        np.testing.assert_allclose(each.smoother @ y, fit.fitted)
        assert 1 < each.df.value < 10


@pytest.mark.parametrize("count", [1, 7, 100])
@pytest.mark.parametrize("threads", [1, 3])
def test_sums_hold_every_part_once(count, threads, monkeypatch):
    monkeypatch.setattr(chunks, "_PART_BYTES", 0)
    monkeypatch.setattr(placement, "_LOCAL_BYTES", 1000)
    monkeypatch.setattr(placement, "_MOST_LOADS", 2)
    rng = np.random.default_rng(count)
    X, block = rng.standard_normal((2 * count, 20)), rng.standard_normal((2 * count, 2))
    with thread_limit(threads):
        found = read_stored(da.from_array(X, (2, -1))).adjoint_product(block)
    np.testing.assert_allclose(found, X.T @ block)


@pytest.mark.parametrize("direct", [False, True])
def test_a_tree_of_workers_gets_only_the_columns_that_it_meets(direct, monkeypatch, tmp_path):
    monkeypatch.setattr(chunks, "_PART_BYTES", 0)
    monkeypatch.setattr(tree, "_WORTH_NARROWING", 0)
    monkeypatch.setattr(tree, "FAN", 2)
    rng = np.random.default_rng(0)
    parts = [sp.random_array((9, 30), density=0.5, rng=rng) for _ in range(14)]
    X = sp.hstack([sp.block_diag(parts), rng.random((126, 3))], "csr")
    block, weights, dense = rng.standard_normal((423, 3)), rng.random(126), X.toarray()
    sent, whole = [], ColumnBlock.whole
    monkeypatch.setattr(ColumnBlock, "whole", lambda b: sent.append(len(b.values)) or whole(b))
    with (
        LocalCluster(
            n_workers=7, threads_per_worker=2, local_directory=tmp_path, **HERE
        ) as cluster,
        Client(cluster, direct_to_workers=direct),
    ):
        matrix = read_stored(da.from_array(sp.csr_matrix(X), (9, -1), asarray=False))
        monkeypatch.setattr(rounds, "compute", None)  # no round may fall back on tasks
        np.testing.assert_allclose(matrix.product(block), dense @ block)
        assert len(sent) == 7 and sorted(sent)[2] <= 63
        out, totals = matrix.gram(block, weights, None, np.ones(3))
        rows = weights[:, None] * (dense @ block - 1)
        np.testing.assert_allclose(out, dense.T @ rows, atol=1e-12)
        np.testing.assert_allclose(totals, rows.sum(axis=0))
        np.testing.assert_allclose(matrix.adjoint_product(rows), out, atol=1e-12)


@pytest.mark.parametrize("rows, relays", [(6, 1), (7, 0)])
def test_long_arrays_by_row_pass_through_no_other_worker(client, monkeypatch, rows, relays):
    monkeypatch.setattr(tree, "FAN", 1)
    X, below, ask = np.random.default_rng(0).standard_normal((rows, 3)), [], tree._ask
    monkeypatch.setattr(tree, "_ask", lambda *args: below.extend(args[-1].below) or ask(*args))
    with client.as_current():
        matrix = read_stored(da.from_array(X, (2, 3)))
        np.testing.assert_allclose(matrix.product(np.eye(3)), X)
        np.testing.assert_allclose(matrix.adjoint_product(X), X.T @ X)
    assert len(below) == 2 * relays


def test_rounds_keep_the_scheduler_from_idling(client, cluster, eventually, monkeypatch):
    monkeypatch.setattr(tree, "_PULSE_SECONDS", 0)
    with client.as_current():
        matrix = read_stored(da.ones((40, 3), chunks=(10, 3)))
        matrix.product(np.ones((3, 1)))
        eventually(cluster.scheduler.check_idle)
        matrix.product(np.ones((3, 1)))
        eventually(lambda: cluster.scheduler.check_idle() is None)


def test_workers_get_parts_by_their_threads_and_keep_them_by_their_memory():
    layout = placement.on_workers(np.full(64, 4e7), {"a": 1, "b": 3}, {"a": 1e9, "b": np.inf})
    assert layout.homes == ["a"] * 16 + ["b"] * 48
    assert layout.runs == np.arange(64).reshape(4, 16).tolist()
    assert layout.resident == [*range(5), *range(16, 64)]


def test_a_context_captured_during_a_call_does_not_keep_the_chunks(monkeypatch):
    # The client's event loop captures one with each callback, such as an open connection's.
    contexts, compute = [], rounds.compute

    def capturing(*args):
        contexts.append(copy_context())
        return compute(*args)

    monkeypatch.setattr(rounds, "compute", capturing)
    X, y, _ = small(60, 9, False)
    matrix = read_stored(da.from_array(X[:, 1:], (20, 8)))
    held = weakref.ref(matrix.rounds)
    mf.Ridge(matrix).fit(y)
    del matrix
    gc.collect()
    assert contexts and held() is None
