"""How each large job scales with threads, and with worker processes on loopback.

Times and speed-ups need a quiet machine. The other columns come from processor time, memory and
bytes, so they show on two cores what would hold back sixteen. Memory is read as on Linux.
"""

import argparse
import ctypes
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest import mock

import dask
import dask.array as da
import numpy as np
import psutil
from scipy import sparse
from threadpoolctl import threadpool_limits

import mfshrink as mf
from mfshrink.parallel import threads
from mfshrink.parallel.partitioned import read_stored
from scaling import workloads
from scaling.cores_jobs import JOBS, automatic
from scaling.harness import duration, resident_peak, timed

MANY = 16  # threads, whatever the machine has
TWO_CORES = 1.7  # the target, or else 90% of what two separate processes reach
CHUNKS = 32


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


@contextmanager
def on_threads(count, blas=None):
    with threads.thread_limit(count), threadpool_limits(blas or count):
        yield


class Clock(threading.local):
    """A thread's processor time in parallel regions, and the longest path through those."""

    inside = path = 0.0

    def of(self, call):
        """The call's time outside parallel regions, and its longest path."""
        outer, self.inside, self.path = (self.inside, self.path), 0.0, 0.0
        start = time.thread_time()
        call()
        serial = time.thread_time() - start - self.inside
        found, (self.inside, self.path) = (serial, serial + self.path), outer
        return found

    def region(self, run, calls):
        paths, start = [], time.thread_time()
        run([lambda call=call: paths.append(self.of(call)[1]) for call in calls])
        self.inside += time.thread_time() - start
        self.path += max(paths)


def processor_costs(call, count):
    """Processor time, peak memory, time outside parallel regions, and the longest path."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    clock, start = Clock(), time.process_time()
    region = partial(clock.region, threads._run_together)
    with on_threads(count, 1), mock.patch.object(threads, "_run_together", region):
        serial, path = clock.of(call)
    return time.process_time() - start, resident_peak(), serial, path


def two_processes(call):
    context = multiprocessing.get_context("fork")
    with on_threads(1):
        pair = [context.Process(target=call) for _ in range(2)]
        start = time.perf_counter()
        for process in pair:
            process.start()
        for process in pair:
            process.join()
    return time.perf_counter() - start


def thread_row(name, counts, repeat):
    title, build = JOBS[name]
    call, seconds, cells = build(), {}, []
    with on_threads(MANY, 1):
        call()
    alone = timed(partial(processor_costs, call, 1), repeat=1, warm_up=False)
    for count in counts:
        with on_threads(count):
            best = timed(call, repeat=repeat - (count == 1), warm_up=False).seconds
        seconds[count] = min(best, alone.seconds) if count == 1 else best
        cells.append(duration(seconds[count]))
        if count > 1:
            cells[-1] += f", {seconds[1] / seconds[count]:.2f}x"
        if count == 2 and seconds[1] < TWO_CORES * seconds[2]:
            cells[-1] += f" (two processes: {2 * seconds[1] / two_processes(call):.2f}x)"
    (time_of_one, memory, _, _), (total, peak, serial, path) = (
        alone.result,
        processor_costs(call, MANY),
    )
    shares = f"{serial / time_of_one:.1%}", f"{time_of_one / path:.1f}x"
    costs = f"{total / time_of_one:.2f}", f"{peak / memory:.2f}"
    row(title, *cells, duration(time_of_one), *shares, *costs)


def thread_table(names, counts, repeat):
    many = f"of {MANY} threads over 1"
    times = (f"{count} thread{'s' * (count > 1)}" for count in counts)
    costs = f"Processor time {many}", f"Peak memory {many}"
    header("Job", *times, "Processor time", "Serial share", f"Ceiling on {MANY} cores", *costs)
    for name in names:
        with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
            pool.submit(thread_row, name, counts, repeat).result()


def load(paths, columns):
    values, indices, starts = map(np.load, paths)
    return sparse.csr_array((values, indices, starts), (len(starts) - 1, columns))


def in_chunks(name, X):
    """A dask array that reads the rows of X from files."""
    folder, chunks = workloads.CACHE / f"{name}-chunks", []
    folder.mkdir(exist_ok=True)
    for index, (first, last) in enumerate(
        pairwise(np.linspace(0, X.shape[0], CHUNKS + 1, dtype=int))
    ):
        paths = [folder / f"{index}-{part}.npy" for part in ("data", "indices", "indptr")]
        if not paths[-1].exists():
            rows = X[first:last]
            for path, array in zip(paths, (rows.data, rows.indices, rows.indptr), strict=True):
                np.save(path, array)
        shape = last - first, X.shape[1]
        chunks.append(da.from_delayed(dask.delayed(load)(paths, X.shape[1]), shape, float))
    return da.concatenate(chunks)


def warm():
    """Load the kernels, for narrow indices and for wide."""
    X, y = workloads.flights()
    automatic(mf.Ridge(X), y)
    wide = read_stored(sparse.hstack([X[:20_000]] * 3, "csr"))
    wide.moments(None)
    for width in (1, 4, 8):
        wide.gram(np.ones((wide.shape[1], width)), None, None, np.zeros(width))


def probe_jobs():
    X, _ = workloads.flights()

    def smoother():
        return mf.Ridge(X).smoother(10.0)

    return {
        "flights, 896 probes": lambda client: mf.trace(smoother(), n_probes=896, client=client),
        "flights, `spectrum`": lambda client: mf.spectrum(smoother(), client=client),
    }


def chunk_jobs():
    X, y = workloads.zipf(10)
    chunked = in_chunks("zipf-10", X)
    title = f"zipf x 10 in {CHUNKS} row chunks, automatic lam and df"
    return {title: lambda client: automatic(mf.Ridge(chunked if client else X), y)}


ON_WORKERS = {"workers": probe_jobs, "chunks": chunk_jobs}


def worker_table(jobs, counts, repeat):
    from scaling.cluster import cluster

    def measured(job, client):
        def spent():
            workers = client.run(time.process_time).values() if client else ()
            return np.array([time.process_time(), sum(workers)])

        before, seconds = spent(), timed(partial(job, client), repeat=repeat, warm_up=False).seconds
        return seconds, *(spent() - before) / repeat

    with on_threads(1):
        warm()
        found = {title: [measured(job, None)] for title, job in jobs.items()}
    for count in counts:
        with cluster(count) as client:
            client.run(warm)
            for title, job in jobs.items():
                found[title].append(measured(job, client))
    header("Job", "Workers", "Time", "Speed-up", "Processor time: workers", "Client and scheduler")
    for title, ((seconds, total, _), *others) in found.items():
        row(title, "none: 1 thread, in memory", duration(seconds), "", "", duration(total))
        for count, (own, here, there) in zip(counts, others, strict=True):
            against = f"{seconds / own:.2f}x of memory, {others[0][0] / own:.2f}x of 1 worker"
            costs = (f"{duration(cost)}, {cost / total:.2f}" for cost in (there, here))
            row("", count, duration(own), against, *costs)


def bytes_table(counts=(2, 4, 14), width=4):
    """The workers are threads of this process, but talk over loopback, whose bytes are counted."""
    from distributed import Client, LocalCluster

    def sent(call):
        before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        call()
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before

    designs = {"zipf-10": workloads.zipf(10)[0], "flights": workloads.flights()[0]}
    designs = {name: in_chunks(name, X) for name, X in designs.items()}
    found = {name: [f"{8e-6 * width * X.shape[1]:.3g} MB"] for name, X in designs.items()}
    place = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    place["scheduler_kwargs"] = {"dashboard": False}
    options = {"threads_per_worker": 1, "processes": False, "memory_limit": 0, **place}
    for count in counts:
        with LocalCluster(n_workers=count, silence_logs="CRITICAL", **options) as own, Client(own):
            for name, X in designs.items():
                terms = np.ones((X.shape[1], width)), None, None, np.zeros(width)
                product = partial(read_stored(X).gram, *terms)
                found[name].append(f"{min(sent(product) for _ in range(3)) / 1e6:.3g} MB")
    header(
        f"Bytes moved in a round of {width} columns", "One block", *(f"{n} workers" for n in counts)
    )
    for name, cells in found.items():
        row(name, *cells)


def main():
    parts = [*JOBS, *ON_WORKERS, "bytes"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of: {', '.join(parts)}")
    parser.add_argument("--cores", type=int, default=threads.thread_count(), help="the most to use")
    parser.add_argument("--quick", action="store_true", help="time each call once, not three times")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(parts):
        parser.error(f"no part called {unknown.pop()}; choose from {', '.join(parts)}")
    chosen, cores, repeat = given.parts or parts, given.cores, 1 if given.quick else 3

    def up_to(most):
        return sorted({most, *(2**power for power in range(3) if 2**power < most)})

    if names := [name for name in chosen if name in JOBS]:
        thread_table(names, up_to(cores), repeat)
    for name in filter(ON_WORKERS.__contains__, chosen):
        # A large machine keeps two cores for the client and the scheduler.
        worker_table(ON_WORKERS[name](), up_to(cores - 2 * (cores > 5)), repeat)
    if "bytes" in chosen:
        bytes_table()


if __name__ == "__main__":
    main()
