"""Workers that come and go, errors on workers, and Ctrl-C."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback

import dask.array as da
import numpy as np
import psutil
import pytest
from distributed import Client
from scipy.sparse.linalg import LinearOperator

import mfshrink as mf
from mfshrink.parallel import tree
from mfshrink.parallel.partitioned import read_stored


def slow_shift(on_call=lambda: None):
    def product(v):
        on_call()
        time.sleep(0.002)
        return v + np.roll(v, 1)

    return LinearOperator((500, 500), matvec=product, dtype=float)


def ridge_that_calls(X, on_step):
    """A model whose preconditioner, which runs in this process, reports each step."""
    steps = iter(range(10**6))

    def identity(v):
        on_step(next(steps))
        return v

    return mf.Ridge(X, preconditioner=LinearOperator((X.shape[1],) * 2, identity, dtype=float))


def test_an_error_in_an_operator_arrives_with_its_traceback(client, eventually):
    def faulty_product(v):
        raise ZeroDivisionError("in the user's code")

    with pytest.raises(ZeroDivisionError, match="user's code") as caught:
        mf.trace(LinearOperator((99, 99), faulty_product, dtype=float), client=client)
    assert "faulty_product" in "".join(traceback.format_tb(caught.tb))
    eventually(lambda: not client.who_has())


def test_a_missing_file_is_reported_and_can_be_put_back(client, in_files, tmp_path_factory):
    X = np.random.default_rng(0).standard_normal((40, 3))
    model = mf.Ridge(in_files(X, [0, 20, 40])[0])
    path = max(tmp_path_factory.getbasetemp().glob("design*/1.npy"), key=os.path.getmtime)
    moved = path.rename(path.with_suffix(".away"))
    with pytest.raises(FileNotFoundError):
        model.fit(X[:, 0], 0.0, client=client)
    moved.rename(path)
    np.testing.assert_allclose(model.fit(X[:, 0], 0.0, client=client).coef, [1, 0, 0], atol=1e-12)


@pytest.mark.parametrize("mode", ["probes", "chunks"])
def test_ctrl_c_frees_the_cluster(client, cluster, in_files, large, eventually, mode):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    X, y, cuts = large
    model = ridge_that_calls(in_files(X, cuts)[0], lambda step: step == 2 and timer.start())
    try:
        # The traceback is kept, as a notebook would keep it.
        with pytest.raises(KeyboardInterrupt) as caught:
            if mode == "probes":
                timer.start()
                mf.trace(slow_shift(), n_probes=20_000, client=client)
            while True:
                model.fit(y, 0.1, client=client)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    eventually(lambda: not cluster.scheduler.tasks)
    assert caught.tb is not None


def test_a_worker_killed_between_iterations(client, in_files, large):
    X, y, cuts = large
    chunked, _ = in_files(X, cuts)
    victim = psutil.Process(min(client.run(os.getpid).values()))
    expected = ridge_that_calls(chunked, lambda step: None).fit(y, 10.0)
    fit = ridge_that_calls(chunked, lambda step: step == 3 and victim.kill()).fit(
        y, 10.0, client=client
    )
    np.testing.assert_allclose(fit.coef, expected.coef, atol=1e-9)
    assert victim.pid not in client.run(os.getpid).values()


@pytest.mark.parametrize("moment", ["before", "during"])
def test_a_worker_killed_in_a_round(client, in_files, large, monkeypatch, moment):
    X, _, cuts = large
    victim, results = min(client.run(os.getpid).values()), tree.Tree._results

    def column_sums(part):
        if os.getpid() == victim:
            os.kill(victim, signal.SIGKILL)
        return (part.matrix.array.sum(axis=0),)

    def too_late(*args):
        psutil.Process(victim).kill()
        return results(*args)

    with client.as_current():
        matrix = read_stored(in_files(X, cuts)[0])
        matrix.moments(None)
        if moment == "before":
            monkeypatch.setattr(tree.Tree, "_results", too_late)
        np.testing.assert_allclose(matrix.rounds.total(column_sums)[0], X.sum(axis=0))
    assert victim not in client.run(os.getpid).values()


def test_a_round_reports_errors_and_finds_parts_that_have_moved(client, cluster, eventually):
    X = np.random.default_rng(0).standard_normal((40, 3))
    with client.as_current():
        matrix = read_stored(da.from_array(X, (10, 3)))
        with pytest.raises(AttributeError, match="absent"):
            matrix.rounds.each(lambda part: part.absent)
        matrix.moments(None)
        home = min(client.nthreads())
        moved = {key for key in client.has_what()[home] if key[0].startswith("mfshrink-part")}
        client.replicate(list(matrix.rounds._placement.parts.values()))
        client.sync(cluster.scheduler.delete_worker_data, home, moved, "test")
        eventually(lambda: moved and moved.isdisjoint(client.has_what()[home]))
        np.testing.assert_allclose(matrix.product(np.eye(3)), X)


def test_a_worker_killed_while_probing(client, tmp_path):
    def die_once():
        try:
            (tmp_path / "died").touch(exist_ok=False)
        except FileExistsError:
            return
        os.kill(os.getpid(), signal.SIGKILL)

    expected = mf.trace(slow_shift())
    found = mf.trace(slow_shift(die_once), client=client)
    assert (tmp_path / "died").exists()
    assert (found.value, found.n_probes) == (expected.value, expected.n_probes)


def test_a_cluster_from_the_command_line_that_gains_a_worker(tmp_path, eventually):
    """The first worker stalls until the second, which has two threads, has joined and probed."""
    address = tmp_path / "scheduler.json"
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    processes = []

    def start(*words):
        command = [sys.executable, "-m", "dask", *words, *local, "--scheduler-file", address]
        processes.append(subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL))

    def wait_for_company():
        busy = tmp_path / f"busy-{os.getpid()}"
        busy.touch(exist_ok=False)  # a user's operator is never run by two threads at once
        (tmp_path / f"seen-{os.getpid()}").touch()
        deadline = time.monotonic() + 60
        while len(list(tmp_path.glob("seen-*"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.02)
        time.sleep(0.001)
        busy.unlink()

    def join_later():
        eventually(lambda: list(tmp_path.glob("seen-*")))
        start("worker", "--no-nanny", "--nthreads", "2")

    joiner = threading.Thread(target=join_later)
    try:
        start("scheduler", "--port", "0")
        start("worker", "--no-nanny", "--nthreads", "1")
        eventually(lambda: address.exists() and address.read_text().rstrip().endswith("}"))
        with Client(json.loads(address.read_text())["address"], set_as_default=False) as client:
            joiner.start()
            found = mf.trace(slow_shift(wait_for_company), n_probes=120, client=client)
    finally:
        if joiner.ident:
            joiner.join()
        for process in processes:
            process.kill()
            process.wait()
    assert len(list(tmp_path.glob("seen-*"))) == 2
    assert found.value == mf.trace(slow_shift(), n_probes=120).value
