"""Dask arrays that come from a shuffle, as after a merge, a sort or a large rechunk."""

from collections import defaultdict
from itertools import pairwise
from typing import Any
from uuid import uuid4

from dask.base import tokenize
from dask.core import flatten
from dask.utils import key_split

from mfshrink.parallel.chunks import Graph
from mfshrink.parallel.rounds import compute


def settled(array: Any, name: str, client: Any) -> Any:
    """The array, in a form whose chunks can be loaded one by one, and alike each time."""
    graph = dict(array.__dask_graph__())
    # The scheduler steers a shuffle between workers by its tasks, so they can't be put in ours.
    if client is not None and any(key_split(key) == "shuffle-barrier" for key in graph):
        return client.persist(array)
    # A shuffle on disk leaves rows in the order that its threads happened to write them.
    writers = defaultdict(list)
    for key in graph:
        if key_split(key) == "shuffle-partition":
            writers[key[0]].append(key)
    if writers:
        forward = list(writers.values())
        backward = [keys[::-1] for keys in forward]
        if _hashes(array, graph, forward, client) != _hashes(array, graph, backward, client):
            raise ValueError(
                f"{name} comes from a dask shuffle on disk, which orders its rows differently "
                "each time it is computed: persist the frame before taking X and y from it, "
                "or merge or sort with shuffle_method='tasks'"
            )
    return array


def _hashes(array: Any, graph: Graph, orders: list[list[Any]], client: Any) -> list[str]:
    """A hash of each chunk, when the tasks in each of `orders` run one after another."""
    waiting = {key: (_after, last, graph[key]) for keys in orders for last, key in pairwise(keys)}
    name = f"mfshrink-hash-{uuid4().hex}"
    hashes = {(name, i): (tokenize, key) for i, key in enumerate(flatten(array.__dask_keys__()))}
    return compute(client, graph | waiting | hashes, list(hashes))


def _after(_: Any, value: Any) -> Any:
    return value
