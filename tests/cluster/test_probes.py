"""Probes on a cluster give what they give locally."""

import os
import threading
import time
import zlib
from functools import partial

import numpy as np
import psutil
import pytest
import scipy.sparse as sp
from distributed import Client
from scipy.sparse.linalg import LinearOperator

import mfshrink as mf
from mfshrink.parallel.runner import map_blocks
from mfshrink.parallel.shipping import _pack
from mfshrink.parallel.threads import thread_count


def rotated(eigenvalues):
    """A symmetric operator from a lambda, with these eigenvalues."""
    from scipy.fft import dct, idct

    def product(v):
        return idct(eigenvalues * dct(v, norm="ortho"), norm="ortho")

    return LinearOperator((len(eigenvalues),) * 2, matvec=lambda v: product(v), dtype=float)


@pytest.mark.parametrize(
    ("eigenvalues", "options", "method"),
    [
        (np.linspace(0, 1, 2000), {"rtol": 3e-3}, "hutchinson"),
        (np.linspace(0, 1, 2000), {"n_probes": 301}, "hutchinson"),
        (0.8 ** np.arange(2000), {"rtol": 1e-3}, "deflated"),
        (np.linspace(0, 1, 30), {}, "exact"),
    ],
)
def test_the_same_probes_count(client, eigenvalues, options, method):
    A = rotated(eigenvalues)
    here, there = (mf.trace(A, rng=3, client=c, **options) for c in (None, client))
    assert (there.method, there.n_probes) == (method, here.n_probes)
    assert there.value == pytest.approx(here.value, rel=1e-12)
    assert abs(there.value - eigenvalues.sum()) <= 4 * there.stderr + 1e-9


def test_an_operator_arrives_once_and_is_set_up_once(client, tmp_path, eventually):
    log = tmp_path / "log"

    def record(event):
        with open(log, "a") as file:
            print(event, os.getpid(), file=file)

    class Decaying(LinearOperator):
        def __init__(self):
            super().__init__(float, (2000, 2000))

        def __reduce__(self):
            return lambda: record("arrived") or Decaying(), ()

        def _matvec(self, v):
            if not hasattr(self, "lock"):
                record("prepared")
                self.lock, self.basis = threading.Lock(), np.fft.rfft
            time.sleep(0.002)
            return np.fft.irfft(0.8 ** np.arange(1001) * self.basis(v))

    # Deflation runs several samplers, and meanwhile dask drops every spare copy it can.
    stop = threading.Event()

    def drop_copies():
        while not stop.wait(0.02):
            client.amm.run_once()

    dropper = threading.Thread(target=drop_copies)
    dropper.start()
    try:
        assert mf.trace(Decaying(), rtol=1e-3, client=client).method == "deflated"
    finally:
        stop.set()
        dropper.join()
    pids = client.run(os.getpid).values()
    expected = [f"{event} {pid}" for event in ("arrived", "prepared") for pid in pids]
    assert sorted(log.read_text().splitlines()) == sorted(expected)
    eventually(lambda: not client.who_has())


def test_a_changed_operator_is_sent_again(client):
    diagonal = np.ones(100)
    A = LinearOperator((100, 100), matvec=lambda v: diagonal * v, dtype=float)
    assert mf.trace(A, client=client).value == 100
    diagonal *= 0.5
    assert mf.trace(A, client=client).value == 50


def test_a_large_operator_draws_no_warning(client, recwarn):
    assert mf.trace(np.eye(1200), client=client).value == 1200
    assert not [warning for warning in recwarn if "large graph" in str(warning.message)]


def test_spectrum_and_leverage_of_a_users_operator(client):
    A = rotated(1 / (1 + np.arange(3000) ** 2 / 100))
    here, there = (mf.spectrum(A, client=c) for c in (None, client))
    assert there.n_probes == here.n_probes > 0
    np.testing.assert_allclose(there.pmf(np.arange(40)), here.pmf(np.arange(40)), atol=1e-8)
    here, there = (mf.leverage(A, client=c) for c in (None, client))
    np.testing.assert_allclose(there.value, here.value, atol=1e-12)


def test_the_search_for_lam(client, large):
    X, y, _ = large
    here, there = (mf.Ridge(X).fit(y, df=8, client=c) for c in (None, client))
    assert there.lam == pytest.approx(here.lam, rel=1e-5)
    assert abs(there.df.value - here.df.value) < 0.01 * here.df.stderr


def test_probes_run_ahead_are_not_run_again(client, tmp_path):
    log, scales = tmp_path / "log", np.linspace(0, 1, 2000)

    def product(block):
        with open(log, "a") as file:
            print(*(zlib.crc32(column.tobytes()) for column in block.T), file=file)
        return scales[:, None] * np.roll(block, 1, axis=0) + block

    A = LinearOperator((2000, 2000), None, matmat=product, dtype=float)
    assert mf.trace(A, rtol=2e-3, client=client).n_probes > 100
    probes = log.read_text().split()
    assert len(set(probes)) == len(probes)


def test_one_hot_codes_travel_in_a_fifth_of_their_bytes():
    codes = np.random.default_rng(0).integers(0, 30_000, 10**5, np.int32)
    arrays = [np.ones(10**5), codes, codes - 1000, np.r_[np.ones(10**5), 2]]
    assert _pack(arrays[:2], None).payload.size < 12 * 10**5 / 5
    for sent, found in zip(arrays, _pack(arrays, None).contents(()), strict=True):
        np.testing.assert_array_equal(found, sent, strict=True)


def test_kernels_keep_to_the_workers_threads(client):
    def threads(_):
        from threadpoolctl import threadpool_info

        blas = [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]
        return max(thread_count(), *blas)

    for concurrent in (True, False):
        assert list(map_blocks(threads, range(4), 4, client, concurrent)) == [1] * 4


def test_clients_and_operators_that_cannot_be_used(client, cluster):
    lock = threading.Lock()
    A = LinearOperator((99, 99), matvec=lambda v: lock and v, dtype=float)
    with pytest.raises(TypeError, match="operator must be picklable"):
        mf.trace(A, client=client)
    with pytest.raises(TypeError, match="client must be"):
        mf.trace(sp.eye_array(99), client=cluster)
    closed = Client(cluster, set_as_default=False)
    closed.close()
    with pytest.raises(ValueError, match="client is closed"):
        mf.trace(sp.eye_array(99), client=closed)


def test_only_the_cluster_listens_and_only_on_loopback(client):
    def listening():
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        sockets = [socket for process in family for socket in process.net_connections()]
        return {socket.laddr for socket in sockets if socket.status == psutil.CONN_LISTEN}

    before = listening()
    assert {address.ip for address in before} == {"127.0.0.1"}
    for each in (None, client):
        mf.trace(sp.eye_array(99), client=each)
    assert listening() == before


@pytest.mark.parametrize(
    "measure",
    [
        partial(mf.logdet, n_probes=24),
        partial(mf.trace, function=lambda x: x**0.5, groups=np.arange(600) % 2, n_probes=24),
        partial(mf.diagonal, rtol=0.1),
    ],
)
def test_functions_groups_and_diagonals(client, measure):
    A = rotated(np.linspace(1, 3, 600))
    there, here = measure(A, client=client), measure(A)
    assert there.n_probes == here.n_probes > 0
    np.testing.assert_allclose(there.value, here.value, rtol=1e-12)


def test_tensors_of_pytorch_travel(client):
    torch = pytest.importorskip("torch")
    X = torch.tensor(sp.random_array((900, 600), density=0.02, rng=0).toarray()).to_sparse()
    A = mf.Ridge(X).smoother(1.0, method="iterative")
    there, here = (mf.leverage(A, n_probes=24, client=own).value for own in (client, None))
    assert torch.allclose(there, here)
