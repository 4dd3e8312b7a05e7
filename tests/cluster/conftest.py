"""Real worker processes on loopback, and designs in files."""

import os
import time
from itertools import pairwise
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from distributed import Client, LocalCluster


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with (
        mock.patch.dict(os.environ),  # starting workers sets thread counts there
        # Or the cluster gives up on a killed worker that is still restarting.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            local_directory=str(tmp_path_factory.mktemp("workers")),
        ) as cluster,
    ):
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=60)
        yield client


@pytest.fixture
def eventually():
    def check(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    return check


@pytest.fixture
def in_files(tmp_path_factory):
    """X as a dask array whose rows between `cuts` are a file each, and a log of who reads them."""

    def store(X, cuts):
        folder = tmp_path_factory.mktemp("design")
        log = folder / "readers"

        def load(path):
            with open(log, "a") as file:
                print(os.getpid(), file=file)
            return sp.load_npz(path) if path.suffix == ".npz" else np.load(path)

        chunks = []
        for index, (start, stop) in enumerate(pairwise(cuts)):
            path = folder / f"{index}.{'npz' if sp.issparse(X) else 'npy'}"
            (sp.save_npz if sp.issparse(X) else np.save)(path, X[start:stop])
            shape = (stop - start, X.shape[1])
            chunks.append(da.from_delayed(dask.delayed(load)(path), shape, X.dtype))

        def readers():
            pids = [int(line) for line in log.read_text().split()]
            log.write_text("")
            return pids

        return da.concatenate(chunks), readers

    return store


@pytest.fixture(scope="package")
def large():
    """A sparse design that is too large to decompose, a response, and uneven cuts."""
    rng = np.random.default_rng(0)
    X = sp.random_array((3000, 1100), density=0.01, rng=rng, format="csr")
    y = X @ rng.standard_normal(1100) + rng.standard_normal(3000)
    return X, y, [0, 300, 900, 1500, 1900, 2600, 3000]
