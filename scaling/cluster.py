"""Probes and row chunks on worker processes of this machine, which listen on loopback only."""

import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import dask
import dask.array as da
import numpy as np
import psutil
from distributed import Client, LocalCluster
from scipy import sparse

import mfshrink as mf
from mfshrink.parallel.partitioned import read_stored
from mfshrink.parallel.rounds import Rounds
from mfshrink.parallel.threads import thread_limit
from scaling import workloads
from scaling.harness import Timing, duration, peak_megabytes, report, run, timed

FIELDS, LEVELS, CHUNK_ROWS = 40, 1250, 62_500  # 2.5e6 entries a chunk, in 50,000 columns
DENSE_SHAPE = (5_000, 500)


@contextmanager
def cluster(workers, memory_limit="6 GB"):
    with (
        # The manual's setting for glibc. Starting workers also sets thread counts there.
        mock.patch.dict(
            os.environ, MALLOC_MMAP_THRESHOLD_="33554432", MALLOC_TRIM_THRESHOLD_="67108864"
        ),
        # Or the cluster gives up on a killed worker that is still restarting.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            memory_limit=memory_limit,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs="CRITICAL",
        ) as local,
        Client(local) as client,
    ):
        yield client


def note(job, text):
    print(f"| {job} | | | | | | | {text} |", flush=True)


def sparse_chunk(index):
    """Each row has a Normal value in one of the levels of each field, chosen as 1/rank."""
    rng = np.random.default_rng(index)
    levels = ((LEVELS + 1) ** rng.random((CHUNK_ROWS, FIELDS))).astype(np.int32) - 1
    columns = levels + LEVELS * np.arange(FIELDS, dtype=np.int32)
    return [rng.standard_normal(columns.size), columns.ravel()]


def dense_chunk(index):
    return [np.random.default_rng(index).standard_normal(DENSE_SHAPE)]


def load(paths):
    arrays = [np.load(path) for path in paths]
    if len(arrays) == 1:
        return arrays[0]
    starts = np.arange(0, arrays[0].size + 1, FIELDS, dtype=np.int32)
    return sparse.csr_array((*arrays, starts), (CHUNK_ROWS, FIELDS * LEVELS))


def stored_design(make, count):
    """The files of `count` chunks, the dask array that reads them, and a response."""
    folder = workloads.CACHE / make.__name__
    folder.mkdir(parents=True, exist_ok=True)
    files, responses = [], []
    for index in range(count):
        response = folder / f"{index}-y.npy"
        paths = [folder / f"{index}-{k}.npy" for k in range(1 if make is dense_chunk else 2)]
        if not response.exists():
            for path, array in zip(paths, make(index), strict=True):
                np.save(path, array)
            X = load(paths)
            signal = X @ np.random.default_rng(0).normal(0, 0.1, X.shape[1])
            np.save(response, signal + np.random.default_rng([1, index]).normal(size=len(signal)))
        files.append(paths)
        responses.append(np.load(response))
    shape = load(files[0]).shape
    chunks = [da.from_delayed(dask.delayed(load)(paths), shape, float) for paths in files]
    return files, da.concatenate(chunks), np.concatenate(responses)


def automatic(X, y):
    fit = mf.Ridge(X).fit(y)
    return fit.lam, fit.df, fit.coef


@contextmanager
def counted_rounds():
    """Counts them, and keeps none of their arguments."""
    count, one = mock.Mock(), Rounds._round

    def counted(*args, **options):
        count()
        return one(*args, **options)

    with mock.patch.object(Rounds, "_round", counted):
        yield count


def load_kernels(client=None):
    """Imports and compiled kernels are not what is being timed."""

    def warm():
        X = sparse.random_array((40_000, 1100), density=0.01, rng=0, format="csr")
        automatic(X, X @ np.ones(1100) + np.sin(np.arange(40_000)))

    return client.run(warm) if client else warm()


def agreement():
    A = mf.Ridge(workloads.flights_small()[0]).smoother(10.0)
    results = [mf.trace(A, rtol=1e-3, rng=5)]
    for workers in (1, 2, 4):
        with cluster(workers) as client:
            results.append(mf.trace(A, rtol=1e-3, rng=5, client=client))
    spread = np.ptp([result.value for result in results]) / results[0].stderr
    counts = [result.n_probes for result in results]
    note("Local and on 1, 2, 4 workers", f"probes {counts}, spread {spread:.1g} standard errors")


def against_memory(make):
    files, chunked, y = stored_design(make, 20)
    stack = np.vstack if make is dense_chunk else sparse.vstack
    X = stack([load(paths) for paths in files])
    load_kernels()
    in_memory = timed(lambda: automatic(X, y), repeat=2, warm_up=False)
    with counted_rounds() as count:
        streamed = timed(lambda: automatic(chunked, y), repeat=1, warm_up=False)
    with cluster(2) as client:
        load_kernels(client)
        on_workers = timed(lambda: automatic(chunked, y), repeat=2, warm_up=False)
    allowed = 1.5 * in_memory.seconds + 0.1 * count.call_count
    error = np.linalg.norm(on_workers.result[2] - in_memory.result[2])
    error /= np.linalg.norm(in_memory.result[2])
    job = f"5e7 entries, {make.__name__.split('_')[0]}"
    notes = f"{count.call_count} rounds, so {duration(allowed)} allowed; coef differ by {error:.0e}"
    target = in_memory.seconds / allowed
    report(f"{job}, 2 workers", on_workers, "in memory", in_memory, target=target, notes=notes)
    report(f"{job}, no client", streamed, "in memory", in_memory)


def sparse_rows():
    against_memory(sparse_chunk)


def dense_rows():
    against_memory(dense_chunk)


def fit_beyond_memory():
    _, X, y = stored_design(sparse_chunk, 80)
    with cluster(2, "800 MB") as client, counted_rounds() as count:
        pids = client.run(os.getpid)
        timing = timed(lambda: automatic(X, y), repeat=1, warm_up=False)
        assert client.run(os.getpid) == pids, "a worker was restarted"
    lam, df, _ = timing.result
    notes = f"{count.call_count} rounds, lam {lam:.4g}, df {df.value:.0f}"
    report("2e8 entries (2.4 GB), 2 workers of 800 MB", timing, notes=notes)


def beyond_memory():
    stored_design(sparse_chunk, 80)
    note("Its client and scheduler", f"peak {peak_megabytes(fit_beyond_memory):.0f} MB")


def round_costs():
    """The terms of the cost model in processor time, each from a design in which it dominates."""

    def seconds(X, client=None):
        def spent():
            return time.process_time() + (
                sum(client.run(time.process_time).values()) if client else 0
            )

        matrix, block = read_stored(X), np.ones((X.shape[1], 8))
        product = partial(matrix.gram, block, None, None, np.zeros(8))
        product()
        start = spent()
        for _ in range(10):
            product()
        return (spent() - start) / 10

    def nearly_empty(parts, columns):
        chunk, shape = dask.delayed(sparse.eye_array), (8, columns)
        return da.concatenate(
            [da.from_delayed(chunk(*shape, format="csr"), shape, float) for _ in range(parts)]
        )

    files, X, _ = stored_design(sparse_chunk, 20)
    with thread_limit(1):
        multiply = seconds(sparse.vstack([load(paths) for paths in files]))
    with cluster(1) as client, mock.patch("mfshrink.parallel.chunks._PART_BYTES", 0):
        few, many = (seconds(nearly_empty(parts, 8), client) for parts in (1, 129))
        wide, block_bytes = nearly_empty(1, 250_000), 250_000 * 64
        direct = (seconds(wide, client) - few) / (2 * block_bytes)
        with mock.patch.object(client, "direct_to_workers", False):
            relayed = (seconds(wide, client) - few) / (2 * block_bytes)
        per_part, measured = (many - few) / 128, seconds(X, client)
    terms = [
        f"a round {duration(few)}",
        f"a part {duration(per_part)}",
        f"a byte {1e9 * direct:.2g} ns, or {1e9 * relayed:.2g} ns through the scheduler",
        f"an entry {1e9 * multiply / 5e7:.2g} ns",
    ]
    note("Terms", "; ".join(terms))
    model = few + 19 * per_part + 2 * 64 * X.shape[1] * direct + multiply
    report("One round, 5e7 entries", Timing(measured, 0, None), "the model", model)


def killed(mode, job, count):
    """Kill a worker at a random moment of each run. Its nanny then starts another."""
    choices = random.Random()
    with cluster(2) as client:
        expected = timed(lambda: job(client), repeat=1)
        right = hits = 0
        while hits < count:
            client.wait_for_workers(2, timeout=60)
            victim = psutil.Process(choices.choice(list(client.run(os.getpid).values())))
            kill = mock.Mock(wraps=victim.kill)
            timer = threading.Timer(choices.uniform(0, expected.seconds), kill)
            timer.start()
            found = job(client)
            timer.cancel()
            hits += kill.called
            right += kill.called and np.allclose(found, expected.result, rtol=1e-9, atol=1e-9)
            time.sleep(0.2)  # for the scheduler to notice a kill that came at the very end
    note(f"A worker killed, {mode}", f"{right} of {hits} answers within 1e-9 of an undisturbed run")


def kill_probes(count=20):
    A = mf.Ridge(workloads.flights_small()[0]).smoother(10.0)
    killed("probes", lambda client: mf.trace(A, rtol=1e-3, client=client).value, count)


def kill_chunks(count=10):
    _, X, y = stored_design(sparse_chunk, 4)

    def job(_):
        fit = mf.Ridge(X).fit(y, 1000.0)
        return np.append(fit.coef, fit.df.value)

    killed("row chunks", job, count)


def command_line():
    _, X, y = stored_design(sparse_chunk, 4)
    A = mf.Ridge(workloads.flights_small()[0]).smoother(10.0)

    def answers(client):
        fit = mf.Ridge(X).fit(y, client=client)
        return np.array([mf.trace(A, rtol=1e-3, client=client).value, fit.lam, fit.df.value])

    with tempfile.TemporaryDirectory() as folder:
        address = Path(folder, "scheduler.json")
        local = ["--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--scheduler-file", address]
        local.append("--no-dashboard")
        roles = [["scheduler", "--port=0"], *[["worker", "--nthreads=1", "--no-nanny"]] * 2]
        commands = [[sys.executable, "-m", "dask", *role, *local] for role in roles]
        started = [subprocess.Popen(c, cwd=folder, stderr=subprocess.DEVNULL) for c in commands]
        try:
            with Client(scheduler_file=str(address), set_as_default=False) as client:
                client.wait_for_workers(2, timeout=60)
                there = answers(client)
        finally:
            for process in started:
                process.kill()
                process.wait()
    difference = np.abs(there / answers(None) - 1).max()
    note("`dask scheduler` and `dask worker`", f"differs from local by {difference:.0e}, relative")


def many_series():
    Y = workloads.batch(40_000)

    def chunks():
        return mf.smooth(da.from_array(Y, (2500, -1)), 100.0, axis=1).fitted.compute()

    whole = timed(lambda: mf.smooth(Y, 100.0, axis=1).fitted)
    report("40,000 series of 500, in 16 chunks on threads", timed(chunks), "in memory", whole)


if __name__ == "__main__":
    run(
        agreement,
        sparse_rows,
        dense_rows,
        beyond_memory,
        round_costs,
        kill_probes,
        kill_chunks,
        command_line,
        many_series,
    )
